"""Columns as floating-point numbers, and the buckets that those fall in."""

import numpy as np
import pyarrow as pa

from fullcount.kernels import buffers
from fullcount.kernels.columns import cast
from fullcount.kernels.compiler import kernel

_DOUBLE = pa.float64().id
WORD_TYPES = (pa.int64().id, _DOUBLE)
_TYPES = {np.dtype(np.int64): pa.int64(), np.dtype(np.float32): pa.float32()}
# Up to here, comparing with every boundary is faster than a search with its branches.
_FEW_BOUNDARIES = 64


def as_floats(column: pa.Array, fill: float = np.nan) -> np.ndarray:
    """Doubles, with `fill` for each null and NaN."""
    if column.null_count == len(column):
        return np.full(len(column), float(fill))
    if column.type.id not in WORD_TYPES:
        column = cast(column, pa.float64(), exact=False)
    words, floats = buffers.words_of(column), buffers.scratch(len(column), np.float64)
    numbers = words.view(np.float64) if column.type.id == _DOUBLE else words
    _convert(numbers, buffers.validity(column), float(fill), floats)
    return floats


def bucket_numbers(numbers: np.ndarray, boundaries: np.ndarray) -> np.ndarray:
    """How many boundaries are not above each number as a float32, or -1 for NaN."""
    if len(boundaries) > _FEW_BOUNDARIES:
        with np.errstate(over="ignore"):
            found = boundaries.searchsorted(numbers.astype(np.float32), "right")
        return np.where(np.isnan(numbers), -1, found)
    found = buffers.scratch(len(numbers), np.int64)
    _count_below(numbers, boundaries, found)
    return found


def wrapped(numbers: np.ndarray) -> pa.Array:
    """Contiguous int64 or float32. `pa.array` would load pandas, and hold the GIL for longer."""
    return pa.Array.from_buffers(_TYPES[numbers.dtype], len(numbers), [None, pa.py_buffer(numbers)])


@kernel
def _convert(numbers: np.ndarray, valid: np.ndarray, fill: float, floats: np.ndarray) -> None:
    for row in range(len(floats)):
        number = np.float64(numbers[row])
        floats[row] = number if valid[row] & (number == number) else fill


@kernel
def _count_below(numbers: np.ndarray, boundaries: np.ndarray, found: np.ndarray) -> None:
    for first in range(0, len(numbers), 1024):  # A tile stays in the cache for every boundary.
        tile, counts = numbers[first : first + 1024], found[first : first + 1024]
        for row in range(len(tile)):
            counts[row] = -1 if np.isnan(tile[row]) else 0
        for boundary in boundaries:
            for row in range(len(tile)):
                counts[row] += np.float32(tile[row]) >= boundary
