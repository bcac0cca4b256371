"""Passes Arrow's buffers in and out of kernels without copying, and reads and writes their bytes.

That includes protobuf's varints and fields, for messages too many to build in Python.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow_hotfix  # noqa: F401  Old pyarrow would unpickle code stored in a Parquet file.

from fullcount.engine.kernels.compiler import kernel, leading_zeros, load_word, move

# Arrow 10's default, jemalloc, hands large blocks back at once and faults in new pages.
_POOL = pa.mimalloc_memory_pool() if "mimalloc" in pa.supported_memory_backends() else None


def scratch(shape: int | tuple[int, ...], dtype: Any) -> np.ndarray:
    """Like `np.empty`, from a pool that reuses pages where malloc would fault in new ones."""
    size = int(math.prod(shape) if isinstance(shape, tuple) else shape) * np.dtype(dtype).itemsize
    return np.frombuffer(pa.allocate_buffer(size, _POOL), dtype).reshape(shape)


def concatenated(parts: Sequence[np.ndarray]) -> np.ndarray:
    """`np.concatenate` into `scratch` memory."""
    shape = sum(map(len, parts)), *parts[0].shape[1:]
    return np.concatenate(parts, out=scratch(shape, parts[0].dtype))


def view(buffer: Any, dtype: type = np.uint8) -> np.ndarray:
    """A view that is always read-only, since Numba would compile again for a writable one."""
    data = memoryview(b"" if buffer is None else buffer).toreadonly()
    return np.frombuffer(data, dtype, data.nbytes // np.dtype(dtype).itemsize)


def words_of(array: pa.Array) -> np.ndarray:
    """The elements of a 64-bit array as integers, with whatever lies under its nulls."""
    return view(array.buffers()[1], np.int64)[array.offset : array.offset + len(array)]


def binary_parts(array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The int64 offsets and the bytes of a text or binary array."""
    if len(array) == 0:
        return view(bytes(8), np.int64), view(b"")
    large = pa.types.is_large_binary(array.type) or pa.types.is_large_string(array.type)
    _, offsets, data = array.buffers()
    bounds = view(offsets, np.int64 if large else np.int32)
    bounds = bounds[array.offset : array.offset + len(array) + 1]
    return view(bounds.astype(np.int64, copy=False), np.int64), view(data)


def binary_array(
    kind: pa.DataType, offsets: np.ndarray, data: np.ndarray, valid: np.ndarray | None = None
) -> pa.Array:
    buffers = [bitmap(valid), pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(kind, len(offsets) - 1, buffers)


def list_array(offsets: np.ndarray, values: pa.Array, valid: np.ndarray | None) -> pa.Array:
    buffers = [bitmap(valid), pa.py_buffer(offsets.astype(np.int64, copy=False))]
    kind = pa.large_list(values.type)
    return pa.Array.from_buffers(kind, len(offsets) - 1, buffers, children=[values])


def bitmap(valid: np.ndarray | None) -> pa.Buffer | None:
    if valid is None or valid.all():
        return None
    return pa.py_buffer(np.packbits(valid, bitorder="little"))


def validity(array: pa.Array) -> np.ndarray:
    """Which elements are not null."""
    if (nulls := array.null_count) in (0, len(array)):
        (valid := np.empty(len(array), bool)).fill(nulls == 0)  # np.full takes four times as long.
        return valid
    bits = np.unpackbits(
        view(array.buffers()[0]), count=array.offset + len(array), bitorder="little"
    )
    return bits[array.offset :].view(bool)


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def first_words(array: pa.Array) -> np.ndarray:
    """The first eight bytes of each text, as numbers that sort as those bytes do."""
    (offsets, data), words = binary_parts(array), np.empty(len(array), np.uint64)
    _first_words(data, offsets, words)
    return words.byteswap(inplace=True)


@kernel
def _first_words(data: np.ndarray, offsets: np.ndarray, words: np.ndarray) -> None:
    for row in range(len(words)):
        words[row] = word_at(data, offsets[row], min(8, offsets[row + 1] - offsets[row]))


@kernel
def byte_at(data: np.ndarray, at: int) -> Any:
    """`data[at]` as a signed integer, without the check for a negative index."""
    return np.int64(data[np.uint64(at)])


@kernel
def word_at(data: np.ndarray, at: int, length: int) -> Any:
    """Up to eight bytes as one word, padded with zeros."""
    if at + 8 <= len(data):
        half = np.uint64(4 * length)  # A single shift by 64 is undefined.
        return load_word(data, at) & ~(~np.uint64(0) << half << half)
    word = np.uint64(0)
    for index in range(length - 1, -1, -1):
        word = word << np.uint64(8) | np.uint64(byte_at(data, at + index))
    return word


@kernel
def copy_bytes(source: np.ndarray, start: int, target: np.ndarray, at: int, length: int) -> int:
    """Returns where the copy ends in `target`."""
    if 8 <= length <= 16:  # Two overlapping words cost less than a call.
        move(source, start, target, at, 8)
        move(source, start + length - 8, target, at + length - 8, 8)
    elif length > 0:
        move(source, start, target, at, length)
    return at + length


@kernel
def varint_size(value: int) -> int:
    if value < 0:
        return 10
    return (70 - leading_zeros(value | 1)) // 7


@kernel
def field_size(length: int) -> int:
    return length + (2 if length <= 0x7F else 1 + varint_size(length))


@kernel
def put_varint(out: np.ndarray, at: int, value: int) -> int:
    rest: Any = np.uint64(value)
    while rest > np.uint64(0x7F):
        out[np.uint64(at)] = rest | np.uint64(0x80)
        rest >>= np.uint64(7)
        at += 1
    out[np.uint64(at)] = rest
    return at + 1


@kernel
def put_field(out: np.ndarray, at: int, tag: int, length: int) -> int:
    out[np.uint64(at)] = tag
    if length <= 0x7F:
        out[np.uint64(at + 1)] = length
        return at + 2
    return put_varint(out, at + 1, length)
