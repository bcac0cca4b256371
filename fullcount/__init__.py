"""TFX components that use every core, handle data larger than memory, and count every row."""

import os
from typing import TYPE_CHECKING

from fullcount.engine.parallelism import Parallelism
from fullcount.errors import InputError, LedgerError
from fullcount.lazy import on_first_use

if TYPE_CHECKING:
    from fullcount.sharding import read_examples
    from fullcount.statistics.api import (
        generate_statistics,
        generate_statistics_from_csv,
        generate_statistics_from_tfrecord,
    )
    from fullcount.training.prediction import predict
    from fullcount.training.predictor import Predictor

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "LedgerError",
    "Parallelism",
    "Predictor",
    "generate_statistics",
    "generate_statistics_from_csv",
    "generate_statistics_from_tfrecord",
    "predict",
    "read_examples",
]

# TFX's own example modules are written for Keras 2.
os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")

# Loaded on first use, so that `import fullcount` and `fullcount --help` are instant.
_HOMES = {
    "generate_statistics": "statistics.api",
    "generate_statistics_from_csv": "statistics.api",
    "generate_statistics_from_tfrecord": "statistics.api",
    "predict": "training.prediction",
    "Predictor": "training.predictor",
    "read_examples": "sharding",
}
__getattr__ = on_first_use(__name__, _HOMES)
