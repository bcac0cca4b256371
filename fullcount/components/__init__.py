"""TFX components with their stock namesakes' arguments and outputs, plus `parallelism=`."""

from typing import TYPE_CHECKING

from fullcount.lazy import on_first_use

if TYPE_CHECKING:
    from fullcount.components.example_gen import CsvExampleGen, ExampleGen, ImportExampleGen
    from fullcount.components.statistics_gen import StatisticsGen
    from fullcount.components.trainer import Trainer
    from fullcount.components.transform import Transform

__all__ = [
    "CsvExampleGen",
    "ExampleGen",
    "ImportExampleGen",
    "StatisticsGen",
    "Trainer",
    "Transform",
]

# Loaded on first use, so that running one component does not import the others' libraries.
_HOMES = {
    "CsvExampleGen": "example_gen",
    "ExampleGen": "example_gen",
    "ImportExampleGen": "example_gen",
    "StatisticsGen": "statistics_gen",
    "Trainer": "trainer",
    "Transform": "transform",
}
__getattr__ = on_first_use(__name__, _HOMES)
