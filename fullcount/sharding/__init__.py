"""Divides examples between training workers, so that each row is read exactly once."""

from typing import TYPE_CHECKING

from fullcount.lazy import on_first_use
from fullcount.sharding.cluster import worker_shard

if TYPE_CHECKING:
    from fullcount.sharding.autoshard import shard_dataset
    from fullcount.sharding.reader import read_examples
    from fullcount.sharding.tf_data import make_dataset


# These import Arrow or TensorFlow, so they are loaded on first use.
_HOMES = {"reader": ["read_examples"], "tf_data": ["make_dataset"], "autoshard": ["shard_dataset"]}
__all__ = ["make_dataset", "read_examples", "shard_dataset", "worker_shard"]
__getattr__ = on_first_use(__name__, _HOMES)
