"""Moves strings between Arrow and TensorFlow as one block of bytes, never an object per string."""

import numpy as np
import pyarrow as pa
import tensorflow as tf


def strings_to_tensor(strings: pa.LargeBinaryArray) -> tf.Tensor:
    if not len(strings):
        return tf.zeros([0], tf.string)
    _, offset_buffer, data = strings.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(strings) + 1, strings.offset * 8)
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
