"""`make_dataset`: one worker's rows as a tf.data.Dataset."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount.errors import InputError, LedgerError, require_known
from fullcount.read_options import ReadOptions
from fullcount.readers.feature_types import BYTES, feature_type
from fullcount.sharding import streams
from fullcount.sharding.autoshard import marked_as_sharded
from fullcount.sharding.counted import CountedInput
from fullcount.sharding.shard import Shard, ShardOptions
from fullcount.storage.paths import Paths
from fullcount.tensors.raw_features import RawFeatures

# Python converts this many rows at a time and TensorFlow cuts them into batches, so that a small
# batch size does not mean a Python call for every column of every batch.
_CHUNK_ROWS = 4096


def make_dataset(
    path: Paths,
    num_shards: int = 1,
    index: int = 0,
    policy: str = "balanced",
    *,
    schema: schema_pb2.Schema | None = None,
    label_key: str | None = None,
    options: ReadOptions | None = None,
    **settings: Any,
) -> tf.data.Dataset:
    """`read_examples` as batches of tensors. A distribution strategy will not shard it again.

    Args:
        schema: The features and their shapes, as TFX reads them. TFRecord needs one. Without it
            each column becomes a sparse tensor, since any row may lack a value.
        label_key: Yield `(features, label)` instead of `features`.
        settings: `batch_size` or `global_batch_size`, and optionally `epochs` (None repeats for
            ever), `hint`, `columns`, `drop_remainder`, `interleave`, `shuffle` and `seed`. Each
            epoch, and each new pass over the dataset, is shuffled afresh.
    """
    wanted = ShardOptions(num_shards, index, policy, **settings)
    return to_dataset(CountedInput.open(path, options), wanted, schema, label_key)


def to_dataset(
    counted: CountedInput,
    options: ShardOptions,
    schema: schema_pb2.Schema | None,
    label_key: str | None,
    on_batch: Callable[[int], None] | None = None,
    on_fault: Callable[[Exception], None] | None = None,
) -> tf.data.Dataset:
    """`on_batch` is told each batch's rows, and `on_fault` any error before TensorFlow wraps it."""
    batch_size = options.batch_size or options.global_batch_size
    if batch_size is None:
        raise InputError("A tf.data.Dataset needs batch_size or global_batch_size.")
    features = RawFeatures(schema if schema is not None else _schema_of(counted))
    names = list(options.columns or features.type_specs)
    for name in [*names, *filter(None, [label_key])]:
        known = names if name == label_key else features.type_specs
        require_known(name, known, "There is no feature {}")
    columns = features.columns(names)
    stored = [name for name in columns if counted.schema is None or name in counted.schema.names]
    shard = Shard(counted, replace(options, columns=stored))
    sizes = set(itertools.islice(shard.sizes(), options.num_shards))
    full_size = sizes.pop() if options.drop_remainder and len(sizes) == 1 else None
    passes = itertools.count(0, options.epochs or 1)

    def chunks() -> Iterator[tuple[dict[str, Any], np.ndarray]]:
        rows, steps = streams.Cutter(shard.stream(next(passes))), shard.sizes()
        try:
            while group := list(itertools.islice(steps, max(1, _CHUNK_ROWS // batch_size))):
                chunk = rows.take(sum(group))
                bounds = np.minimum(np.cumsum([0, *group]), chunk.num_rows)
                yield features.tensors(features.select(chunk, columns), names), bounds
        except (InputError, LedgerError) as error:
            if on_fault is not None:
                on_fault(error)
            raise

    def cut(tensors: dict[str, Any], bounds: tf.Tensor) -> tf.data.Dataset:
        def batch(start: tf.Tensor, end: tf.Tensor) -> tuple[dict[str, Any], tf.Tensor]:
            return {name: _rows(tensors[name], start, end) for name in names}, end - start

        return tf.data.Dataset.from_tensor_slices((bounds[:-1], bounds[1:])).map(batch)

    def finish(tensors: dict[str, Any], rows: tf.Tensor) -> Any:
        if on_batch is not None:
            tf.numpy_function(lambda count: on_batch(int(count)), [rows], [])
        tensors = dict(tensors)
        if full_size is not None:
            for name, tensor in tensors.items():
                if isinstance(tensor, tf.Tensor):
                    tensors[name] = tf.ensure_shape(tensor, [full_size, *tensor.shape[1:]])
        return tensors if label_key is None else (tensors, tensors.pop(label_key))

    specs = {name: features.type_specs[name] for name in names}
    signature = (specs, tf.TensorSpec([None], tf.int64))
    dataset = tf.data.Dataset.from_generator(chunks, output_signature=signature)
    dataset = dataset.prefetch(1).flat_map(cut).map(finish)
    steps = tf.data.INFINITE_CARDINALITY if shard.steps is None else shard.steps
    return marked_as_sharded(dataset.apply(tf.data.experimental.assert_cardinality(steps)))


def _schema_of(counted: CountedInput) -> schema_pb2.Schema:
    if counted.schema is None:
        raise InputError("TFRecord files do not list their features. Give a `schema`.")
    codes = {field.name: (feature_type(field.type) or BYTES).code for field in counted.schema}
    return schema_pb2.Schema(feature=[{"name": name, "type": code} for name, code in codes.items()])


def _rows(tensor: Any, start: tf.Tensor, end: tf.Tensor) -> Any:
    if not isinstance(tensor, tf.SparseTensor):
        return tensor[start:end]
    first, last = tf.unstack(
        tf.searchsorted(tensor.indices[:, 0], tf.stack([start, end]), out_type=tf.int64), 2
    )
    rank = tensor.shape.rank
    indices = tensor.indices[first:last] - start * tf.one_hot(0, rank, dtype=tf.int64)
    # A variable-length feature is as wide as the longest row of its own batch.
    widest = tf.maximum(tf.reduce_max(indices, axis=0), -1) + 1
    shape = [widest[axis] if size is None else size for axis, size in enumerate(tensor.shape)]
    return tf.SparseTensor(indices, tensor.values[first:last], tf.stack([end - start, *shape[1:]]))
