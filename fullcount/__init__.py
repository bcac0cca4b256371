"""TFX components that use every core, handle data larger than memory, and count every row."""

from itertools import chain
from typing import TYPE_CHECKING

from fullcount.engine.parallelism import Parallelism
from fullcount.errors import InputError, LedgerError
from fullcount.lazy import on_first_use

if TYPE_CHECKING:
    from fullcount.serving.prediction import predict
    from fullcount.serving.predictor import Predictor
    from fullcount.sharding import read_examples
    from fullcount.statistics.api import (
        generate_statistics,
        generate_statistics_from_csv,
        generate_statistics_from_tfrecord,
    )

__version__ = "0.1.0"

# Loaded on first use, so that `import fullcount` and `fullcount --help` are instant.
_HOMES = {
    "statistics.api": [f"generate_statistics{end}" for end in ("", "_from_csv", "_from_tfrecord")],
    "serving.prediction": ["predict"],
    "serving.predictor": ["Predictor"],
    "sharding": ["read_examples"],
}
__all__ = ["InputError", "LedgerError", "Parallelism", *chain(*_HOMES.values())]
__getattr__ = on_first_use(__name__, _HOMES)
