"""From raw tables to a judged, served model, on every core, with every row accounted for."""

from typing import TYPE_CHECKING

from fullcount.engine.parallelism import Parallelism
from fullcount.errors import InputError, LedgerError
from fullcount.imports import on_first_use
from fullcount.read_options import ReadOptions

if TYPE_CHECKING:
    from fullcount.api.fitted import Model
    from fullcount.api.fitting import fit
    from fullcount.api.running import run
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
    "api.fitting": ["fit"],
    "api.fitted": ["Model"],
    "api.running": ["run"],
    "pipeline.generate_statistics": [
        f"generate_statistics{end}" for end in ("", "_from_csv", "_from_tfrecord")
    ],
    "model.batch_prediction": ["predict"],
    "model.predictor": ["Predictor"],
    "data.shards": ["read_examples"],
}
# Spelled out, since type checkers read it.
__all__ = [
    "InputError",
    "LedgerError",
    "Model",
    "Parallelism",
    "Predictor",
    "ReadOptions",
    "fit",
    "generate_statistics",
    "generate_statistics_from_csv",
    "generate_statistics_from_tfrecord",
    "predict",
    "read_examples",
    "run",
]
__getattr__ = on_first_use(__name__, _HOMES)
