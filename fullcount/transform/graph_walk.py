"""What a tensor in a traced graph depends on, and a fingerprint of how it is computed."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from fullcount.transform.tft_internals import graph_tools

Summary = TypeVar("Summary")

# Their results depend on something that the graph does not hold.
READS_OUTSIDE = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc", "ReadFile"})
_OPAQUE_OPS = READS_OUTSIDE | {"Placeholder"}


def components(value: Any) -> list[tf.Tensor]:
    """The plain tensors in a dense, sparse or ragged tensor, or in a collection of them."""
    return tf.nest.flatten(value, expand_composites=True)


class InputFinder:
    """Names the input features that tensors are computed from.

    With `control`, that includes the inputs of assertions which must run beforehand.
    """

    def __init__(self, inputs: Mapping[str, Any], *, control: bool = False) -> None:
        self._order = list(inputs)
        self._control = control
        self._found = {
            tensor.op: frozenset([name]) for name in inputs for tensor in components(inputs[name])
        }

    def __call__(self, value: Any) -> list[str]:
        found = _fold(components(value), self._parents, _union, self._found)
        names = _union(None, found)
        return [name for name in self._order if name in names]

    def _parents(self, op: tf.Operation) -> list[tf.Operation]:
        return _data_parents(op) + (op.control_inputs if self._control else [])


class Fingerprinter:
    """Hashes the computation behind tensors, or gives None where that would not tell the whole.

    tf.Transform's own hash leaves out operation types and captured values, so it can match after
    the function was edited.
    """

    def __init__(self, graph: tf.Graph, inputs: Iterable[tuple[tf.Tensor, bytes]]) -> None:
        self._found: dict[tf.Operation, bytes | None] = {t.op: _hash([n]) for t, n in inputs}
        for value, placeholder in getattr(graph, "captures", ()):
            if hasattr(value, "numpy") and value.dtype not in (tf.resource, tf.variant):
                self._found[placeholder.op] = _hash([tf.io.serialize_tensor(value).numpy()])

    def __call__(self, tensors: Sequence[tf.Tensor]) -> bytes | None:
        found = _fold(tensors, _data_parents, _fingerprint_op, self._found)
        return _hash([*found, *(b"%d" % tensor.value_index for tensor in tensors)])


def _fingerprint_op(op: tf.Operation, parents: list[bytes | None]) -> bytes | None:
    if op.type in _OPAQUE_OPS or any(output.dtype == tf.resource for output in op.outputs):
        return None
    parts = [op.type.encode(), *parents, *(b"%d" % tensor.value_index for tensor in op.inputs)]
    for name, attribute in sorted(op.node_def.attr.items()):
        if name.startswith("_"):
            continue
        functions = [attribute.func] if attribute.HasField("func") else attribute.list.func
        parts.append(name.encode())
        parts += [_fingerprint_function(op.graph, function.name) for function in functions]
        if not functions:
            parts.append(attribute.SerializeToString(deterministic=True))
    return _hash(parts)


def _fingerprint_function(graph: tf.Graph, name: str) -> bytes | None:
    """By its body, since its name differs from trace to trace."""
    body = graph_tools.get_func_graph_for_name(graph, name)
    if not hasattr(body, "inputs"):
        return None
    arguments = [(tensor, b"%d" % position) for position, tensor in enumerate(body.inputs)]
    return Fingerprinter(body, arguments)(body.outputs)


def _hash(parts: Iterable[bytes | None]) -> bytes | None:
    digest = hashlib.sha256()
    for part in parts:
        if part is None:
            return None
        digest.update(b"%d:" % len(part) + part)
    return digest.digest()


def _union(_: Any, sets: Iterable[frozenset[str]]) -> frozenset[str]:
    return frozenset().union(*sets)


def _data_parents(op: tf.Operation) -> list[tf.Operation]:
    return [tensor.op for tensor in op.inputs]


def _fold(
    tensors: Sequence[tf.Tensor],
    parents_of: Callable[[tf.Operation], list[tf.Operation]],
    summarize: Callable[[tf.Operation, list[Summary]], Summary],
    found: dict[tf.Operation, Summary],
) -> list[Summary]:
    """Summarizes each operation from its parents' summaries, once, without recursion."""
    for op in _parents_first([tensor.op for tensor in tensors], parents_of, found):
        # Only a TF1 loop has a parent that is not yet summarized: its own next iteration.
        found[op] = summarize(op, [found[parent] for parent in parents_of(op) if parent in found])
    return [found[tensor.op] for tensor in tensors]


def _parents_first(
    ops: list[tf.Operation],
    parents_of: Callable[[tf.Operation], list[tf.Operation]],
    known: Mapping[tf.Operation, Any],
) -> Iterator[tf.Operation]:
    entered = set()
    stack = [(op, False) for op in ops]
    while stack:
        op, parents_done = stack.pop()
        if parents_done:
            yield op
        elif op not in known and op not in entered:
            entered.add(op)
            stack += [(op, True), *((parent, False) for parent in parents_of(op))]
