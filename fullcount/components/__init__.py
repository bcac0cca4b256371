"""TFX components with their stock namesakes' arguments and outputs, plus `parallelism=`."""

from itertools import chain
from typing import TYPE_CHECKING

from fullcount.imports import on_first_use

if TYPE_CHECKING:
    from fullcount.components.evaluator import Evaluator
    from fullcount.components.example_gen import CsvExampleGen, ExampleGen, ImportExampleGen
    from fullcount.components.join import Join, OutcomeGen
    from fullcount.components.pusher import Pusher
    from fullcount.components.statistics_gen import StatisticsGen
    from fullcount.components.trainer import Trainer
    from fullcount.components.transform import Transform


# Loaded on first use, so that running one component does not import the others' libraries.
_HOMES = {
    "components.evaluator": ["Evaluator"],
    "components.join": ["Join", "OutcomeGen"],
    "components.pusher": ["Pusher"],
    "components.example_gen": ["CsvExampleGen", "ExampleGen", "ImportExampleGen"],
    "components.statistics_gen": ["StatisticsGen"],
    "components.trainer": ["Trainer"],
    "components.transform": ["Transform"],
}
__all__ = [*chain(*_HOMES.values())]
__getattr__ = on_first_use(__name__, _HOMES)
