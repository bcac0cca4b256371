"""One worker's share of the data as a tf.data.Dataset.

`shard_dataset` shards a user's pipeline with TensorFlow's rewrite, and refuses where that would
lose or repeat rows. `make_dataset` reads the worker's rows itself.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount.data import shard_policy, shards
from fullcount.data.feature_types import BYTES, feature_type
from fullcount.data.shards import CountedInput, Shard, ShardOptions
from fullcount.errors import InputError, LedgerError, notify, require_known
from fullcount.read_options import ReadOptions
from fullcount.storage.paths import Paths
from fullcount.tensorflow.tensors import RawFeatures
from fullcount.tensorflow.tf_internals import flat_structure, graph_def_of, rebatched

_POLICIES = ("file", "data", "auto", "off", "hint")
# These hand on their input's elements, so a list of files is as long after them as before.
_ONE_FOR_ONE = ("Shuffle", "Map", "ParallelMap", "Prefetch", "Options", "Cache", "Repeat", "Assert")
# After these, the order within an element decides which worker gets its rows.
_SPLITTING = ("Unbatch", "Rebatch")
# Python converts this many rows at a time and TensorFlow cuts them into batches, so that a small
# batch size does not mean a Python call for every column of every batch.
_CHUNK_ROWS = 4096


def shard_dataset(
    dataset: tf.data.Dataset,
    num_shards: int,
    index: int,
    policy: str = "auto",
    *,
    global_batch_size: int | None = None,
) -> tf.data.Dataset:
    """Worker `index`'s share of `dataset`. A distribution strategy will not shard it again.

    Args:
        policy: "file", "data", "auto", "off" or "hint", as in tf.data's AutoShardPolicy.
        global_batch_size: The size `dataset` is batched to, if each batch is to be divided
            between the workers.

    Raises:
        InputError: If rows would be lost or repeated, or some workers left with nothing.
    """
    shard_policy.check_shard(num_shards, index)
    policy = shard_policy.parse_policy(policy, _POLICIES)
    batches = dataset
    if global_batch_size is not None:
        shard_policy.check_count("global_batch_size", global_batch_size)
        dataset = dataset.rebatch(shard_policy.rotating_sizes(global_batch_size, num_shards, index))
    if policy == "off":
        return _marked_as_sharded(dataset)
    if policy == "hint":
        return _rewrite(dataset, "hint", num_shards, index)
    if policy == "data":
        return _by_position(batches, num_shards, index, global_batch_size)
    try:
        sharded = _rewrite(dataset, "file", num_shards, index)
    except tf.errors.NotFoundError:
        if policy == "auto":
            return _by_position(batches, num_shards, index, global_batch_size)
        raise InputError(
            "Policy 'file' found no files behind this dataset. Use policy 'data'."
        ) from None
    if (graph := _Graph(sharded)).counts_within_shards() and num_shards > 1:
        if policy == "auto":
            return _by_position(batches, num_shards, index, global_batch_size)
        raise InputError(
            "Under policy 'file', each worker would take or skip that many elements of its own "
            "files. Use policy 'data', or move that step after shard_dataset."
        )
    files = graph.fewest_files()
    if files is None or files >= num_shards:
        return sharded
    shortage = f"{files} files cannot be shared by {num_shards} workers"
    if policy == "auto" or global_batch_size is not None:
        raise InputError(f"{shortage}. Use policy 'data', or write more files.")
    if index < files:
        return _rewrite(dataset, "file", files, index)
    notify(f"{shortage}: shard {index} is empty.")
    return sharded.take(0)


def _marked_as_sharded(dataset: tf.data.Dataset) -> tf.data.Dataset:
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return dataset.with_options(options)


def _rewrite(dataset: tf.data.Dataset, policy: str, num_shards: int, index: int) -> tf.data.Dataset:
    variant = tf.raw_ops.AutoShardDataset(
        input_dataset=tf.data.experimental.to_variant(dataset),
        num_workers=num_shards,
        index=index,
        auto_shard_policy=int(tf.data.experimental.AutoShardPolicy[policy.upper()]),
        num_replicas=num_shards,
        **flat_structure(dataset),
    )
    sharded = tf.data.experimental.from_variant(variant, dataset.element_spec)
    sharded.unsharded = dataset  # Keeps alive the Python functions that its steps call.
    return _checked(sharded, policy, num_shards)


def _by_position(
    dataset: tf.data.Dataset, num_shards: int, index: int, global_batch_size: int | None
) -> tf.data.Dataset:
    """The steps of TensorFlow's DATA rewrite, which itself fails on fewer elements than shards."""
    if global_batch_size is not None:
        dataset = rebatched(dataset, num_shards)
    return _checked(dataset.shard(num_shards, index), "data", num_shards)


def _checked(sharded: tf.data.Dataset, policy: str, num_shards: int) -> tf.data.Dataset:
    in_order = sharded.options().deterministic is not False
    if num_shards > 1 and (step := _Graph(sharded).unrepeatable_step(in_order)):
        raise InputError(
            f"Policy {policy!r} assigns elements by position, but {step} comes first, so workers "
            "would repeat some rows and miss others. Make that step repeatable (list_files takes "
            "`seed=` or `shuffle=False`), or move it after shard_dataset."
        )
    return _marked_as_sharded(sharded)


class _Graph:
    """A dataset as TensorFlow rewrote it, which shows where the shards are really taken."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        graph = graph_def_of(dataset)
        self._nodes = {node.name: node for node in graph.node}
        self._functions = {function.signature.name: function for function in graph.library.function}
        self._shard_points = [node for node in graph.node if node.op == "ShardDataset"]

    def fewest_files(self) -> int | None:
        """The length of the shortest list of files that is sharded, where the graph shows it."""
        lengths = []
        for node in self._shard_points:
            if not node.attr["require_non_empty"].b:  # The user's own call of shard().
                continue
            node = self._nodes[node.input[0]]
            while node.op.startswith(_ONE_FOR_ONE):
                node = self._nodes[node.input[0]]
            if node.op == "TensorSliceDataset":
                names = self._nodes[node.input[0]].attr["value"].tensor
                lengths += [dimension.size for dimension in names.tensor_shape.dim[:1]]
        return min(lengths, default=None)

    def counts_within_shards(self) -> bool:
        """Whether `take` or `skip` follows a shard point. After `repeat`, they only count steps."""
        for node in (n for n in self._nodes.values() if n.op in ("TakeDataset", "SkipDataset")):
            before = [step for step, _ in self._upstream(node, self._nodes, set())]
            shard_points = (step for step in before if step.op == "ShardDataset")
            is_sharded = any(point.attr["require_non_empty"].b for point in shard_points)
            if is_sharded and not any("Repeat" in step.op for step in before):
                return True
        return False

    def unrepeatable_step(self, in_order: bool) -> str | None:
        """A step ahead of a shard point whose order differs from worker to worker."""
        for point in self._shard_points:
            steps = list(self._upstream(point, self._nodes, set()))
            splits_elements = any(node.op.startswith(_SPLITTING) for node, _ in steps)
            for node, scope in steps:
                if node.op.startswith(("Shuffle", "Random")) and "Dataset" in node.op:
                    names = node.input[2:4] if node.op.startswith("Shuffle") else node.input[:2]
                    if all(_is_zero(scope.get(name.partition(":")[0])) for name in names):
                        return "a shuffle or a random choice without a seed"
                is_reordering = splits_elements and node.op == "RandomShuffle"
                if is_reordering and not (node.attr["seed"].i or node.attr["seed2"].i):
                    return "tf.random.shuffle without a seed"
                if "deterministic" in node.attr:
                    setting = node.attr["deterministic"].s
                    if setting == b"false" or (setting == b"default" and not in_order):
                        return "a parallel step with deterministic=False"
        return None

    def _upstream(
        self, last: tf.compat.v1.NodeDef, scope: dict[str, tf.compat.v1.NodeDef], seen: set[str]
    ) -> Iterator[tuple[tf.compat.v1.NodeDef, dict[str, tf.compat.v1.NodeDef]]]:
        """`last` and all that feeds it, with the insides of the functions they call."""
        pending = [last]
        while pending:
            node = pending.pop()
            if node.name in seen:
                continue
            seen.add(node.name)
            yield node, scope
            names = (name.lstrip("^").partition(":")[0] for name in node.input)
            pending += [scope[name] for name in names if name in scope]
            for value in node.attr.values():
                if function := self._functions.get(value.func.name):
                    inner, visited = {step.name: step for step in function.node_def}, set[str]()
                    for step in function.node_def:
                        yield from self._upstream(step, inner, visited)


def _is_zero(node: tf.compat.v1.NodeDef | None) -> bool:
    return (
        node is not None and node.op == "Const" and not tf.make_ndarray(node.attr["value"].tensor)
    )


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
    shard_options = ShardOptions(num_shards, index, policy, **settings)
    return to_dataset(CountedInput.open(path, options), shard_options, schema, label_key)


def to_dataset(
    source: CountedInput,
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
    features = RawFeatures(schema if schema is not None else _schema_of(source))
    names = list(options.columns or features.type_specs)
    for name in [*names, *filter(None, [label_key])]:
        known = names if name == label_key else features.type_specs
        require_known(name, known, "There is no feature {}")
    columns = features.columns(names)
    stored = [name for name in columns if source.schema is None or name in source.schema.names]
    shard = Shard(source, replace(options, columns=stored))
    sizes = set(itertools.islice(shard.sizes(), options.num_shards))
    full_size = sizes.pop() if options.drop_remainder and len(sizes) == 1 else None
    passes = itertools.count(0, options.epochs or 1)

    def chunks() -> Iterator[tuple[dict[str, Any], np.ndarray]]:
        rows, steps = shards.Cutter(shard.stream(next(passes))), shard.sizes()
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
    return _marked_as_sharded(dataset.apply(tf.data.experimental.assert_cardinality(steps)))


def _schema_of(source: CountedInput) -> schema_pb2.Schema:
    if source.schema is None:
        raise InputError("TFRecord files do not list their features. Give a `schema`.")
    codes = {field.name: (feature_type(field.type) or BYTES).code for field in source.schema}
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
