"""Inspects traced graphs: what a tensor depends on, how rows are filtered, and what is computed."""

import functools
import hashlib
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow_transform import TFTransformOutput

from fullcount.storage.digests import digest_of, folder_digests
from fullcount.tensorflow.tf_internals import saved_graph_def
from fullcount.tensorflow.transform.tft_internals import graph_tools

Summary = TypeVar("Summary")

# Their results depend on something that the graph does not hold.
_READS_OUTSIDE = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc", "ReadFile"})
_OPAQUE_OPS = _READS_OUTSIDE | {"Placeholder"}
_RESHAPES = ("Identity", "Reshape", "Squeeze", "ExpandDims", "StridedSlice")
_GATHERS = ("GatherV2", "GatherNd")
# The rows of these operations' outputs are not those of their inputs.
_REBUILDS = ("SparseToDense", "Scatter", "Segment", "RaggedTensorToTensor", "Shape", "Size")
_WHOLE_RESHAPES = ("Identity", "Reshape", "Squeeze", "ExpandDims")
# These differ from one trace to the next.
_NAMING_ATTRIBUTES = ("_", "shared_name", "debug_name")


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
        self._summaries = {
            tensor.op: frozenset([name]) for name in inputs for tensor in components(inputs[name])
        }

    def __call__(self, value: Any) -> list[str]:
        input_sets = _fold(components(value), self._parents, _union, self._summaries)
        names = _union(None, input_sets)
        return [name for name in self._order if name in names]

    def _parents(self, op: tf.Operation) -> list[tf.Operation]:
        return _data_parents(op) + (op.control_inputs if self._control else [])


class Fingerprinter:
    """Hashes the computation behind tensors, or gives None where that would not tell the whole.

    tf.Transform's own hash leaves out operation types and captured values, so it can match after
    the function was edited.
    """

    def __init__(self, graph: tf.Graph, inputs: Iterable[tuple[tf.Tensor, bytes]]) -> None:
        self._summaries: dict[tf.Operation, bytes | None] = {t.op: _hash([n]) for t, n in inputs}
        for value, placeholder in getattr(graph, "captures", ()):
            if hasattr(value, "numpy") and value.dtype not in (tf.resource, tf.variant):
                self._summaries[placeholder.op] = _hash([tf.io.serialize_tensor(value).numpy()])

    def __call__(self, tensors: Sequence[tf.Tensor]) -> bytes | None:
        digests = _fold(tensors, _data_parents, _fingerprint_op, self._summaries)
        return _hash([*digests, *(b"%d" % tensor.value_index for tensor in tensors)])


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
    """Hashes a function by its body, since its name differs from trace to trace."""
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
    summaries: dict[tf.Operation, Summary],
) -> list[Summary]:
    """Summarizes each operation from its parents' summaries, once, without recursion."""
    for op in _parents_first([tensor.op for tensor in tensors], parents_of, summaries):
        # Only a TF1 loop has a parent that is not yet summarized: its own next iteration.
        summaries[op] = summarize(
            op, [summaries[parent] for parent in parents_of(op) if parent in summaries]
        )
    return [summaries[tensor.op] for tensor in tensors]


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


def row_filters(output: Any, inputs: Mapping[str, Any], chain: bool = False) -> list[tf.Tensor]:
    """The row numbers that each `tf.boolean_mask`, or its like, lets through to a dense output.

    With `chain`, only those on one path, the last to apply first.
    """
    find, filters, seen = InputFinder(inputs), [], set()
    pending = [output] if isinstance(output, tf.Tensor) else []
    while pending:
        op = pending.pop().op
        if op in seen or any(word in op.type for word in _REBUILDS):
            continue
        seen.add(op)
        if (kept := _kept_rows(op)) is not None and find(op.inputs[0]) and find(kept):
            filters.append(kept)
            pending = [op.inputs[0]] if chain else [*pending, op.inputs[0]]
        else:
            pending += op.inputs
    return filters


def named_filters(outputs: Mapping[str, Any], inputs: Mapping[str, Any]) -> dict[str, tf.Tensor]:
    """The filters of all these outputs, under names that no feature has."""
    filters = (kept for output in outputs.values() for kept in row_filters(output, inputs))
    return {f"\0{kept.name}": kept for kept in filters}


def feature_passed_on(output: Any, inputs: Mapping[str, Any]) -> str | None:
    """The input whose values these are, at most cast once, filled in or filtered."""
    casts = 0
    while isinstance(output, tf.Tensor) and casts <= 1:
        for name, value in inputs.items():
            if output is (value.values if isinstance(value, tf.SparseTensor) else value):
                return name
        op = output.op
        if op.type not in (*_RESHAPES, "Cast", "SparseToDense") and _kept_rows(op) is None:
            break
        casts += op.type == "Cast"
        output = op.inputs[2 if op.type == "SparseToDense" else 0]
    return None


def _kept_rows(op: tf.Operation) -> tf.Tensor | None:
    if op.type not in _GATHERS or (op.type == "GatherV2" and tf.get_static_value(op.inputs[2])):
        return None
    rows = op.inputs[1]
    while rows.op.type in _RESHAPES:
        rows = rows.op.inputs[0]
    return rows if rows.op.type == "Where" and rows.shape[1:].is_compatible_with([1]) else None


def feature_behind(tokens: tf.Tensor, inputs: Mapping[str, Any], skips_empty: bool) -> str | None:
    """The input whose values `tokens` holds, each once and with nothing else, if there is one.

    With `skips_empty`, the gaps of a sparse input may have been filled with empty strings.
    """
    tokens = _unshaped(tokens)
    if tokens.op.type == "SparseToDense" and skips_empty and not tokens.op.control_inputs:
        _, _, values, blank = tokens.op.inputs
        is_empty = blank.shape.rank == 0 and tf.get_static_value(blank) == b""
        # Unchecked indices may repeat, and then values are lost.
        if not (tokens.op.get_attr("validate_indices") and is_empty):
            return None
        tokens = _unshaped(values)
    for name, value in inputs.items():
        if tokens is (value.values if isinstance(value, tf.SparseTensor) else value):
            return name
    return None


def _unshaped(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type in _WHOLE_RESHAPES and not tensor.op.control_inputs:
        tensor = tensor.op.inputs[0]
    return tensor


def graph_key(folder: Path) -> str:
    """A digest of what a saved transform graph computes, so that only its own work is resumed.

    The module's code would not do: it may read a file, the clock or the environment while it is
    traced. A graph that reads a file or calls Python as it runs gets a new key every time.
    """
    saved_model = folder / TFTransformOutput.TRANSFORM_FN_DIR
    graph = saved_graph_def(saved_model)
    functions = {function.signature.name: function for function in graph.library.function}

    @functools.cache
    def function_key(name: str) -> str:
        function = functions[name]
        arguments = [argument.name for argument in function.signature.input_arg]
        results = [function.ret[result.name] for result in function.signature.output_arg]
        return nodes_key(function.node_def, arguments, results)

    def nodes_key(nodes: Sequence[Any], arguments: Sequence[str], results: Iterable[str]) -> str:
        positions = {name: i for i, name in enumerate([*arguments, *(node.name for node in nodes)])}

        def wired(inputs: Iterable[str]) -> list[Any]:
            parts = (name.partition(":") for name in inputs if not name.startswith("^"))
            return [(positions[node], output) for node, _, output in parts]

        described = [(operation(node), wired(node.input), attributes(node)) for node in nodes]
        return digest_of([described, wired(results)])

    def operation(node: Any) -> str:
        if node.op in _READS_OUTSIDE:
            return uuid.uuid4().hex
        return function_key(node.op) if node.op in functions else node.op

    def attributes(node: Any) -> dict[str, Any]:
        values = {}
        for name, value in node.attr.items():
            called = [value.func] if value.HasField("func") else value.list.func
            if name.startswith(_NAMING_ATTRIBUTES):
                continue
            keys = [function_key(function.name) for function in called]
            values[name] = keys or value.SerializeToString(deterministic=True).hex()
        return values

    # The variables' file also lists objects by their names, so it counts only if there are some.
    has_variables = any(node.op in ("VarHandleOp", "VariableV2") for node in graph.node)
    kept = ("assets", "variables") if has_variables else ("assets",)
    files = [folder_digests(saved_model / name) for name in kept]
    schemas = folder_digests(folder / TFTransformOutput.TRANSFORMED_METADATA_DIR)
    return digest_of([nodes_key(graph.node, (), ()), files, schemas])
