"""Tight loops over a column's usual cells. Each stops at the first that needs the general code.

`firsts` has each row's first cell, and `position` is the column's place in a row.
"""

from typing import Any

import numpy as np

from fullcount.kernels.buffers import byte_at
from fullcount.kernels.compiler import kernel, load_word, move
from fullcount.kernels.numbers import Spellings, digits_in, may_be_spelled

# Short text is copied this many bytes at a time whatever its length, so it needs this much slack.
SHORT_TEXT = 16
_SHORT_DIGITS = 7  # More set BEYOND_FLOAT32.
_ZERO = ord("0")
# The kernels go column by column, so that their branches are predictable, through this many cells
# at a time, so that the rows stay in the cache.
_TILE_CELLS = 2**13


@kernel
def tile_rows(columns: int) -> int:
    return max(32, _TILE_CELLS // max(1, columns))


@kernel
def cell_bounds(cells: np.ndarray, cell: Any) -> tuple[Any, Any]:
    start = np.int64(cells[np.uint64(cell), 0])
    return start ^ (start >> 63), np.int64(cells[np.uint64(cell), 1])


@kernel
def has_escapes(cells: np.ndarray, cell: Any) -> bool:
    return cells[np.uint64(cell), 0] < 0


@kernel
def _short_integer(data: np.ndarray, start: int, end: int, nulls: Spellings) -> int:
    """0 for an empty cell, and -1 for any but a few digits with no leading zero."""
    length = end - start
    if length > _SHORT_DIGITS or start + 8 > len(data):
        return -1
    first = byte_at(data, start)
    if ((first == _ZERO) & (length > 1)) | may_be_spelled(first, length, nulls):
        return -1
    return digits_in(load_word(data, start), length)


@kernel
def count_integers(
    data: np.ndarray,
    cells: np.ndarray,
    firsts: np.ndarray,
    position: int,
    row: int,
    nulls: Spellings,
) -> tuple[int, int]:
    """Returns the row it stopped at, and how many cells before that were not empty."""
    count = 0
    while row < len(firsts):
        start, end = cell_bounds(cells, firsts[np.uint64(row)] + position)
        if _short_integer(data, start, end, nulls) < 0:
            break
        row, count = row + 1, count + (end > start)
    return row, count


@kernel
def parse_integers(
    data: np.ndarray,
    cells: np.ndarray,
    firsts: np.ndarray,
    position: int,
    row: int,
    nulls: Spellings,
    values: np.ndarray,
    valid: np.ndarray,
) -> int:
    while row < len(firsts):
        start, end = cell_bounds(cells, firsts[np.uint64(row)] + position)
        value = _short_integer(data, start, end, nulls)
        if value < 0:
            break
        values[np.uint64(row)], valid[np.uint64(row)] = value, end > start
        row += 1
    return row


@kernel
def copy_texts(
    data: np.ndarray,
    cells: np.ndarray,
    firsts: np.ndarray,
    position: int,
    row: int,
    nulls: Spellings,
    text: np.ndarray,
    offsets: np.ndarray,
) -> int:
    """Appends short text at `offsets[row]`, and notes where each cell ends."""
    cursor = np.int64(offsets[row])
    while row < len(firsts):
        cell = np.uint64(firsts[np.uint64(row)] + position)
        start, end = cell_bounds(cells, cell)
        if end - start > SHORT_TEXT or start + SHORT_TEXT > len(data) or has_escapes(cells, cell):
            break
        if may_be_spelled(byte_at(data, start), end - start, nulls):
            break
        move(data, start, text, cursor, SHORT_TEXT)
        row, cursor = row + 1, cursor + end - start
        offsets[np.uint64(row)] = cursor
    return row
