"""Moves values between Arrow and TensorFlow. Strings go as one block, never an object each."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import tensorflow as tf

from fullcount.kernels.buffers import binary_parts


def array_to_tensor(values: pa.Array, shape: Sequence[int] = (-1,)) -> tf.Tensor:
    """Takes numbers or large binary, with no nulls."""
    if not pa.types.is_large_binary(values.type):
        return tf.constant(values.to_numpy().reshape(shape))
    offsets, data = binary_parts(values)
    if not len(values):
        return tf.zeros([max(0, size) for size in shape], tf.string)
    block = tf.constant(data[offsets[0] : offsets[-1]].tobytes())
    strings = tf.raw_ops.Substr(input=block, pos=offsets[:-1] - offsets[0], len=np.diff(offsets))
    return strings if len(shape) == 1 else tf.raw_ops.Reshape(tensor=strings, shape=np.array(shape))


def tensor_to_array(tensor: tf.Tensor) -> pa.Array:
    """A tensor's values in row-major order."""
    if tensor.dtype != tf.string:
        return pa.array(np.ravel(tensor))
    strings = tf.reshape(tensor, [-1])
    offsets = np.zeros(strings.shape[0] + 1, np.int64)
    np.cumsum(tf.raw_ops.StringLength(input=strings), dtype=np.int64, out=offsets[1:])
    block = tf.raw_ops.ReduceJoin(inputs=strings, reduction_indices=0).numpy()
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(block)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
