"""Divides examples between training workers, so that each row is read exactly once."""

from typing import TYPE_CHECKING

from fullcount.lazy import on_first_use
from fullcount.sharding.cluster import worker_shard
from fullcount.sharding.reader import read_examples

if TYPE_CHECKING:
    from fullcount.sharding.autoshard import shard_dataset
    from fullcount.sharding.tensors import make_dataset

__all__ = ["make_dataset", "read_examples", "shard_dataset", "worker_shard"]

# These import TensorFlow, so they are loaded on first use.
_HOMES = {"make_dataset": "tensors", "shard_dataset": "autoshard"}
__getattr__ = on_first_use(__name__, _HOMES)
