"""How an output's rows come from the input's: through which filters, and whether unchanged."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from fullcount.transform.graph_walk import InputFinder

_RESHAPES = ("Identity", "Reshape", "Squeeze", "ExpandDims", "StridedSlice")
_GATHERS = ("GatherV2", "GatherNd")
# The rows of these operations' outputs are not those of their inputs.
_REBUILDS = ("SparseToDense", "Scatter", "Segment", "RaggedTensorToTensor", "Shape", "Size")


def row_filters(output: Any, inputs: Mapping[str, Any], chain: bool = False) -> list[tf.Tensor]:
    """The row numbers that each `tf.boolean_mask`, or its like, lets through to a dense output.

    With `chain`, only those on one path, the last to apply first.
    """
    find, found, seen = InputFinder(inputs), [], set()
    pending = [output] if isinstance(output, tf.Tensor) else []
    while pending:
        op = pending.pop().op
        if op in seen or any(word in op.type for word in _REBUILDS):
            continue
        seen.add(op)
        if (kept := _kept_rows(op)) is not None and find(op.inputs[0]) and find(kept):
            found.append(kept)
            pending = [op.inputs[0]] if chain else [*pending, op.inputs[0]]
        else:
            pending += op.inputs
    return found


def named_filters(outputs: Mapping[str, Any], inputs: Mapping[str, Any]) -> dict[str, tf.Tensor]:
    """The filters of all these outputs, under names that no feature has."""
    found = (kept for output in outputs.values() for kept in row_filters(output, inputs))
    return {f"\0{kept.name}": kept for kept in found}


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
