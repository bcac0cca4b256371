"""The `data_accessor` of a user's run_fn: Parquet or TFRecord, sharded and counted."""

import functools
import secrets
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from fullcount.engine import Parallelism
from fullcount.kernels.columns import has_any_value
from fullcount.readers.feature_types import to_tfx_batch
from fullcount.sharding import worker_shard
from fullcount.sharding.counted import CountedInput, RowFilter
from fullcount.sharding.shard import Shard, ShardOptions
from fullcount.sharding.tf_data import to_dataset


def labelled_only(label: str | None) -> RowFilter | None:
    if label is None:
        return None
    return RowFilter(label, functools.partial(has_any_value, name=label), "missing_label")


class Accessor:
    """Stands behind the two factories of TFX's DataAccessor.

    Args:
        known: For "train" and "eval", the file patterns in FnArgs and their rows. Other patterns
            are opened when asked for, and counted as "other".

    Attributes:
        rows_read: Rows handed to this worker so far, repeats included.
        fault: A fault in the data, as it was before TensorFlow wrapped it.
    """

    def __init__(
        self,
        known: Mapping[str, tuple[Sequence[str], CountedInput]],
        parallelism: Parallelism,
        keep: RowFilter | None = None,
    ) -> None:
        self._known = known
        self._parallelism = parallelism
        self._keep = keep
        self._lock = threading.Lock()
        self.rows_read: Counter[str] = Counter()
        self.fault: Exception | None = None

    def tf_dataset_factory(self, file_pattern: Any, options: Any, schema: Any = None) -> Any:
        name, counted = self._counted(file_pattern)
        count = functools.partial(self._count, name)
        note_fault = functools.partial(setattr, self, "fault")
        return to_dataset(counted, _settings(options), schema, options.label_key, count, note_fault)

    def record_batch_factory(
        self, file_pattern: Any, options: Any, schema: Any = None
    ) -> Iterator[pa.RecordBatch]:
        name, counted = self._counted(file_pattern)
        for batch in Shard(counted, _settings(options)).batches():
            self._count(name, batch.num_rows)
            yield to_tfx_batch(batch, schema)

    def _counted(self, file_pattern: str | Sequence[str]) -> tuple[str, CountedInput]:
        patterns = [file_pattern] if isinstance(file_pattern, str) else list(file_pattern)
        for name, (own, counted) in self._known.items():
            if patterns == list(own):
                return name, counted
        return "other", CountedInput.open(patterns, parallelism=self._parallelism, keep=self._keep)

    def _count(self, name: str, rows: int) -> None:
        with self._lock:
            self.rows_read[name] += rows


def _settings(options: Any) -> ShardOptions:
    """Each worker gets batches of `options.batch_size`, and as many of them as every other."""
    workers, index = worker_shard()
    seed = secrets.randbits(63) if options.shuffle_seed is None else options.shuffle_seed % 2**64
    return ShardOptions(
        workers,
        index,
        "balanced",
        global_batch_size=options.batch_size * workers,
        drop_remainder=options.drop_final_batch,
        shuffle=options.shuffle,
        shuffle_rows=options.shuffle_buffer_size or 1,
        seed=seed,
        epochs=options.num_epochs,
    )
