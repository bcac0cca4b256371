"""Shards a user's own tf.data pipeline with TensorFlow's rewrite, refusing where it goes wrong."""

from collections.abc import Iterator

import tensorflow as tf

from fullcount.errors import InputError, notify
from fullcount.sharding import arithmetic
from fullcount.tensors.tf_internals import flat_structure, graph_def_of, rebatched

_POLICIES = ("file", "data", "auto", "off", "hint")
# These hand on their input's elements, so a list of files is as long after them as before.
_ONE_FOR_ONE = ("Shuffle", "Map", "ParallelMap", "Prefetch", "Options", "Cache", "Repeat", "Assert")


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
    arithmetic.check_shard(num_shards, index)
    policy = arithmetic.parse_policy(policy, _POLICIES)
    batches = dataset
    if global_batch_size is not None:
        arithmetic.check_count("global_batch_size", global_batch_size)
        dataset = dataset.rebatch(arithmetic.rotating_sizes(global_batch_size, num_shards, index))
    if policy == "off":
        return marked_as_sharded(dataset)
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
    files = _Graph(sharded).fewest_files()
    if files is None or files >= num_shards:
        return sharded
    shortage = f"{files} files cannot be shared by {num_shards} workers"
    if policy == "auto" or global_batch_size is not None:
        raise InputError(f"{shortage}. Use policy 'data', or write more files.")
    if index < files:
        return _rewrite(dataset, "file", files, index)
    notify("%s: shard %d is empty.", shortage, index)
    return sharded.take(0)


def marked_as_sharded(dataset: tf.data.Dataset) -> tf.data.Dataset:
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
            f"Policy {policy!r} deals out elements by position, but {step} comes first, so workers "
            "would repeat some rows and miss others. Make that step repeatable (list_files takes "
            "`seed=` or `shuffle=False`), or move it after shard_dataset."
        )
    return marked_as_sharded(sharded)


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

    def unrepeatable_step(self, in_order: bool) -> str | None:
        """A step ahead of a shard point whose order differs from worker to worker."""
        for point in self._shard_points:
            for node, scope in self._upstream(point, self._nodes, set()):
                if node.op.startswith("Shuffle") and "Dataset" in node.op:
                    seeds = [scope.get(name.partition(":")[0]) for name in node.input[2:4]]
                    if all(map(_is_zero, seeds)):
                        return "a shuffle without a seed"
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
