"""Divides examples between training workers, so that each row is read exactly once."""

from typing import TYPE_CHECKING

from fullcount.data.shard_policy import worker_shard
from fullcount.imports import on_first_use

if TYPE_CHECKING:
    from fullcount.data.shards import read_examples
    from fullcount.tensorflow.tf_data import make_dataset, shard_dataset


# These import Arrow or TensorFlow, so they are loaded on first use.
_HOMES = {"data.shards": ["read_examples"], "tensorflow.tf_data": ["make_dataset", "shard_dataset"]}
__all__ = ["make_dataset", "read_examples", "shard_dataset", "worker_shard"]
__getattr__ = on_first_use(__name__, _HOMES)
