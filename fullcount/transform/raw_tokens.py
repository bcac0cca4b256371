"""Recognises tokens that are a raw feature's values, and so can be counted without TensorFlow."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

_RESHAPES = ("Identity", "Reshape", "Squeeze", "ExpandDims")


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
    while tensor.op.type in _RESHAPES and not tensor.op.control_inputs:
        tensor = tensor.op.inputs[0]
    return tensor
