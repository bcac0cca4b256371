"""From raw tables to a judged, served model, on every core, with every row accounted for."""

from itertools import chain
from typing import TYPE_CHECKING

from fullcount.engine.parallelism import Parallelism
from fullcount.errors import InputError, LedgerError
from fullcount.imports import on_first_use
from fullcount.read_options import ReadOptions

if TYPE_CHECKING:
    from fullcount.data.shards import read_examples
    from fullcount.model.batch_prediction import predict
    from fullcount.model.predictor import Predictor
    from fullcount.pipeline.generate_statistics import (
        generate_statistics,
        generate_statistics_from_csv,
        generate_statistics_from_tfrecord,
    )

__version__ = "0.2.0"

# Loaded on first use, so that `import fullcount` and `fullcount --help` are instant.
_HOMES = {
    "pipeline.generate_statistics": [
        f"generate_statistics{end}" for end in ("", "_from_csv", "_from_tfrecord")
    ],
    "model.batch_prediction": ["predict"],
    "model.predictor": ["Predictor"],
    "data.shards": ["read_examples"],
}
__all__ = ["InputError", "LedgerError", "Parallelism", "ReadOptions", *chain(*_HOMES.values())]
__getattr__ = on_first_use(__name__, _HOMES)
