"""Compiling kernels, and passing Arrow's buffers in and out of them without copying."""

import logging
import math
import os
from collections.abc import Callable
from typing import Any, TypeVar

import numba
import numpy as np
import pyarrow as pa
from numba.core import event

from fullcount.formats.intrinsics import load_word, move

log = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])


class _CompileNotice(event.Listener):
    """Explains the silence of a first run. Loading a kernel from the cache is no such event."""

    given = False

    def on_start(self, started: Any) -> None:
        if not self.given and started.data["dispatcher"].__module__.startswith("fullcount."):
            self.given = True
            log.warning("Compiling kernels. This takes about a minute, and happens once.")

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _CompileNotice())


def kernel(function: Function) -> Function:
    """Compiles to GIL-free machine code, cached on disk.

    Kernels allocate nothing, which lets Numba leave out its atomic reference counting.
    They are inlined into each other, since a call passes every array as seven arguments.
    """
    options = {"nogil": True, "error_model": "numpy", "forceinline": True, "_nrt": False}
    return numba.njit(cache=True, **options)(function)


def _reusing_pool() -> pa.MemoryPool:
    """Arrow 10's default, jemalloc, hands large blocks back at once and faults in new pages."""
    if (
        "ARROW_DEFAULT_MEMORY_POOL" in os.environ
        or "mimalloc" not in pa.supported_memory_backends()
    ):
        return pa.default_memory_pool()
    return pa.mimalloc_memory_pool()


pa.set_memory_pool(_reusing_pool())


def scratch(shape: int | tuple[int, ...], dtype: Any) -> np.ndarray:
    """Like `np.empty`, from Arrow's pool. It reuses pages, where malloc would fault in new ones."""
    size = int(math.prod(shape) if isinstance(shape, tuple) else shape) * np.dtype(dtype).itemsize
    return np.frombuffer(pa.allocate_buffer(size), dtype).reshape(shape)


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
    if array.null_count in (0, len(array)):
        return np.full(len(array), array.null_count == 0)
    bits = np.unpackbits(
        view(array.buffers()[0]), count=array.offset + len(array), bitorder="little"
    )
    return bits[array.offset :].view(bool)


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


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
