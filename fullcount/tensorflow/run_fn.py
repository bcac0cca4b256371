"""Runs a user's run_fn under stock Trainer's contract, and counts the rows it was offered.

Its `data_accessor` reads Parquet and TFRecord alike, and gives each worker its shard.
"""

import functools
import glob
import secrets
import sys
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import tensorflow as tf

from fullcount.data.feature_types import to_tfx_batch
from fullcount.data.readers.dataset import Dataset
from fullcount.data.shard_policy import worker_shard
from fullcount.data.shards import CountedInput, RowFilter, Shard, ShardOptions
from fullcount.engine import Counts, Ledger, Parallelism
from fullcount.engine.kernels.columns import has_any_value
from fullcount.engine.user_modules import UserModule, function_in, reported_at, source_file
from fullcount.errors import InputError, quote, require_known
from fullcount.tensorflow.tf_data import to_dataset


def call_run_fn(
    module: UserModule,
    function: str,
    fn_args: Any,
    datasets: Mapping[str, Sequence[Dataset]] | None,
    label: str | None,
    parallelism: Parallelism,
) -> tuple[Ledger, dict[str, Any]]:
    """Returns the ledger of the train and eval rows, and how many were offered and read.

    Args:
        fn_args: Has the fields of TFX's FnArgs. A module that loads TFX gets that very class.
        datasets: The "train" and "eval" rows. None keeps the stock accessor, for records that
            are not tf.Examples.
        label: Leave out rows with no value in this column.
    """
    patterns = {"train": fn_args.train_files, "eval": fn_args.eval_files}
    keep = _labelled_only(label)
    inputs = {
        name: CountedInput(parts, parallelism, keep) for name, parts in (datasets or {}).items()
    }
    if label is not None:
        _check_label(label, inputs.get("train"))
    accessor = _Accessor({n: (patterns[n], s) for n, s in inputs.items()}, parallelism, keep)
    if inputs:
        ledgers = {name: counted.ledger for name, counted in inputs.items()}
        fn_args.data_accessor = (fn_args.data_accessor or _DataAccessor())._replace(
            tf_dataset_factory=accessor.tf_dataset_factory,
            record_batch_factory=accessor.record_batch_factory,
        )
    else:
        ledgers = {name: _count_records(files) for name, files in patterns.items()}
    with module.loaded() as code:
        run_fn = function_in(code, function, fn_args.custom_config or {})
        if stock := sys.modules.get("tfx.components.trainer.fn_args_utils"):
            plain_args, fn_args = fn_args, stock.FnArgs()
            vars(fn_args).update(vars(plain_args))
        try:
            with reported_at(source_file(run_fn)):
                run_fn(fn_args)
        except Exception:
            if accessor.fault is not None:
                raise accessor.fault from None
            raise
    if worker_shard()[1] == 0 and not Path(fn_args.serving_model_dir).exists():
        raise InputError(
            f"{code.__file__}: {function} returned without writing a model. Save it to "
            "fn_args.serving_model_dir."
        )
    ledger = ledgers["train"] + ledgers["eval"]
    return ledger, {
        "rows_offered": ledger.total.rows_out,
        # Reads that go round the accessor cannot be counted.
        "rows_read": accessor.rows_read.total() if accessor.rows_read else None,
        "rows_offered_by_split": {name: part.total.rows_out for name, part in ledgers.items()},
        "rows_read_by_split": dict(accessor.rows_read),
    }


def _labelled_only(label: str | None) -> RowFilter | None:
    if label is None:
        return None
    return RowFilter(label, functools.partial(has_any_value, name=label), "missing_label")


class _Accessor:
    """Implements the two factories of TFX's DataAccessor.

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
        return to_dataset(
            counted, _shard_options(options), schema, options.label_key, count, note_fault
        )

    def record_batch_factory(
        self, file_pattern: Any, options: Any, schema: Any = None
    ) -> Iterator[pa.RecordBatch]:
        name, counted = self._counted(file_pattern)
        for batch in Shard(counted, _shard_options(options)).batches():
            self._count(name, batch.num_rows)
            yield to_tfx_batch(batch, schema)

    def _counted(self, file_pattern: str | Sequence[str]) -> tuple[str, CountedInput]:
        patterns = [file_pattern] if isinstance(file_pattern, str) else list(file_pattern)
        for name, (known_patterns, counted) in self._known.items():
            if patterns == list(known_patterns):
                return name, counted
        return "other", CountedInput.open(patterns, parallelism=self._parallelism, keep=self._keep)

    def _count(self, name: str, rows: int) -> None:
        with self._lock:
            self.rows_read[name] += rows


def _shard_options(options: Any) -> ShardOptions:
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


class _DataAccessor(NamedTuple):
    """Has the fields of TFX's DataAccessor, for a run that has not loaded TFX."""

    tf_dataset_factory: Any = None
    record_batch_factory: Any = None
    data_view_decode_fn: Any = None


def _check_label(label: str, train: CountedInput | None) -> None:
    if train is None:
        raise InputError("Trainer label: only tf.Examples and Parquet have columns. Remove it.")
    if train.schema is not None:
        require_known(label, train.schema.names, "Trainer label: the examples have no column {}")
    if not train.ledger.total.rows_out:
        raise InputError(
            f"None of the {train.ledger.total.rows_in:,} training rows has a value for label "
            f"{quote(label)}. Check the label and the splits."
        )


def _count_records(patterns: Sequence[str]) -> Ledger:
    files = {}
    for pattern in patterns:
        for file in sorted(glob.glob(glob.escape(pattern.removesuffix("*")) + "*")):
            records = tf.data.TFRecordDataset(file, "GZIP" if file.endswith(".gz") else "")
            rows = sum(len(batch) for batch in records.batch(4096))
            files[file] = Counts(rows, rows)
    return Ledger(files)
