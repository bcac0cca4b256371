"""Moves values between Arrow and TensorFlow. Strings go as one block, never an object each."""

import numpy as np
import pyarrow as pa
import tensorflow as tf


def array_to_tensor(values: pa.Array) -> tf.Tensor:
    """Takes numbers or large binary, with no nulls."""
    if not pa.types.is_large_binary(values.type):
        return tf.constant(values.to_numpy())
    if not len(values):
        return tf.zeros([0], tf.string)
    _, offset_buffer, data = values.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(values) + 1, values.offset * 8)
    block = data[offsets[0] : offsets[-1]].to_pybytes() if data else b""
    return tf.raw_ops.Substr(
        input=tf.constant(block), pos=offsets[:-1] - offsets[0], len=np.diff(offsets)
    )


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
