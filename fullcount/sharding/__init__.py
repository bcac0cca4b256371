"""Divides examples between training workers, so that each row is read exactly once."""

import importlib
from typing import TYPE_CHECKING, Any

from fullcount.sharding.cluster import worker_shard
from fullcount.sharding.reader import read_examples

if TYPE_CHECKING:
    from fullcount.sharding.autoshard import shard_dataset
    from fullcount.sharding.tensors import make_dataset

__all__ = ["make_dataset", "read_examples", "shard_dataset", "worker_shard"]

# These import TensorFlow, so they are loaded on first use.
_HOMES = {"make_dataset": "tensors", "shard_dataset": "autoshard"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
