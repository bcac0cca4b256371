"""TFX components that use every core, handle data larger than memory, and count every row."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from fullcount.engine.parallelism import Parallelism
from fullcount.errors import InputError, LedgerError

if TYPE_CHECKING:
    from fullcount.sharding import read_examples
    from fullcount.statistics.api import (
        generate_statistics,
        generate_statistics_from_csv,
        generate_statistics_from_tfrecord,
    )
    from fullcount.training import predict

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "LedgerError",
    "Parallelism",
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
    "generate_statistics": "fullcount.statistics.api",
    "generate_statistics_from_csv": "fullcount.statistics.api",
    "generate_statistics_from_tfrecord": "fullcount.statistics.api",
    "predict": "fullcount.training",
    "read_examples": "fullcount.sharding",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fullcount' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
