"""Turns tokenized rows into evidence about each column's type, and then into Arrow columns.

The `_short` kernels are tight loops over a column's usual cells. Each stops at the first cell that
needs the general code. `firsts` has each row's first cell, and `position` is the column's index.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from fullcount.data.readers.text.tokenizer import Syntax, Tokens, unescape
from fullcount.engine.kernels import numbers
from fullcount.engine.kernels.buffers import (
    binary_array,
    bitmap,
    byte_at,
    copy_bytes,
    offsets_of,
    scratch,
)
from fullcount.engine.kernels.columns import cast
from fullcount.engine.kernels.compiler import kernel, load_word, move
from fullcount.engine.kernels.numbers import Spellings, digits_in, may_be_spelled

# Short text is copied this many bytes at a time whatever its length, so it needs this much slack.
_SHORT_TEXT = 16
_SHORT_DIGITS = 7  # More set BEYOND_FLOAT32.
_ZERO = ord("0")
# The kernels go column by column, so that their branches are predictable, through this many cells
# at a time, so that the rows stay in the cache.
_TILE_CELLS = 2**13

# A row of evidence: number flags under each decimal mark, the null words seen bare and in quotes,
# the styles of the other words, and cell counts.
WITH_DOT, WITH_COMMA, BARE_NULLS, QUOTED_NULLS, STYLES, NUMBERS, TEXTS = range(7)
EVIDENCE_FIELDS = 7
# How a word may be written.
BARE, QUOTED, TWO_LETTERS, NOT_CAPITALS, CAPITALISED, ONLY_SYMBOLS = (1 << bit for bit in range(6))
_AS_TEXT = 0
# With this many more words than numbers, nothing further can change what is said of a column.
_PLAINLY_TEXT = 100
_MINUS, _UPPER_A, _UPPER_Z, _LOWER_A, _LOWER_Z = b"-AZaz"
_TOTAL = np.frombuffer(b"total", np.uint8).copy()
# A row of totals says so in one of its first cells, in a few words.
_LABEL_CELLS, _LONGEST_LABEL = 3, 48


@kernel
def _tile_rows(columns: int) -> int:
    return max(32, _TILE_CELLS // max(1, columns))


@kernel
def _cell_bounds(cells: np.ndarray, cell: Any) -> tuple[Any, Any]:
    start = np.int64(cells[np.uint64(cell), 0])
    return start ^ (start >> 63), np.int64(cells[np.uint64(cell), 1])


@kernel
def _has_escapes(cells: np.ndarray, cell: Any) -> bool:
    return cells[np.uint64(cell), 0] < 0


@kernel
def _is_quoted(data: np.ndarray, start: int, quote: int) -> bool:
    return start > 0 and byte_at(data, start - 1) == quote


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
def _count_short_integers(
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
        start, end = _cell_bounds(cells, firsts[np.uint64(row)] + position)
        if _short_integer(data, start, end, nulls) < 0:
            break
        row, count = row + 1, count + (end > start)
    return row, count


@kernel
def _parse_short_integers(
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
        start, end = _cell_bounds(cells, firsts[np.uint64(row)] + position)
        value = _short_integer(data, start, end, nulls)
        if value < 0:
            break
        values[np.uint64(row)], valid[np.uint64(row)] = value, end > start
        row += 1
    return row


@kernel
def _copy_short_texts(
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
        start, end = _cell_bounds(cells, cell)
        if (
            end - start > _SHORT_TEXT
            or start + _SHORT_TEXT > len(data)
            or _has_escapes(cells, cell)
        ):
            break
        if may_be_spelled(byte_at(data, start), end - start, nulls):
            break
        move(data, start, text, cursor, _SHORT_TEXT)
        row, cursor = row + 1, cursor + end - start
        offsets[np.uint64(row)] = cursor
    return row


@dataclass(frozen=True)
class ColumnPlan:
    """How to read one column. The nulls have a bit for each word that means missing in it."""

    position: int
    type: pa.DataType
    mark: int
    nulls: int = 0
    quoted_nulls: int = 0


def gather_evidence(
    tokens: Tokens, rows: np.ndarray, width: int, quote: int, nulls: numbers.Spellings
) -> np.ndarray:
    """A row of evidence for each column. The number flags leave out the cells that are words."""
    evidence = np.zeros((width, EVIDENCE_FIELDS), np.int64)
    _gather(tokens.data, tokens.cells, tokens.first_cells[rows], quote, nulls, evidence)
    return evidence


def find_labels(tokens: Tokens, rows: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows that say "total" in one of their first cells, and the positions of those cells."""
    found = np.full(len(rows), -1)
    _find_labels(tokens.data, tokens.cells, tokens.first_cells[rows], width, found)
    return rows[found >= 0], found[found >= 0]


def merge_evidence(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    flags, counts = first[..., :NUMBERS] | second[..., :NUMBERS], (first + second)[..., NUMBERS:]
    return np.concatenate([flags, counts], axis=-1)


def find_invalid_numbers(
    tokens: Tokens, rows: np.ndarray, position: int, kind: str, mark: int, nulls: numbers.Spellings
) -> np.ndarray:
    """The rows whose cell is not the "int" or "float" that the user said the column holds."""
    refused = (
        numbers.TEXT | numbers.FRACTION | numbers.BEYOND_INT if kind == "int" else numbers.TEXT
    )
    invalid = np.zeros(len(rows), bool)
    cells = tokens.cells[tokens.first_cells[rows] + position]
    _find_invalid(
        tokens.data, cells, refused, mark or numbers.DOT, mark or numbers.COMMA, nulls, invalid
    )
    return rows[invalid]


def build_columns(
    tokens: Tokens,
    rows: np.ndarray,
    plans: Sequence[ColumnPlan],
    syntax: Syntax,
    nulls: numbers.Spellings,
) -> list[pa.Array]:
    first_cells = tokens.first_cells[rows]
    built = _plain_integers(tokens, first_cells, [p for p in plans if p.type == pa.int64()], nulls)
    others = [plan for plan in plans if plan.position not in built]
    arrays = _via_text(tokens, first_cells, others, syntax, nulls)
    built.update((plan.position, array) for plan, array in zip(others, arrays, strict=True))
    return [built[plan.position] for plan in plans]


def _plain_integers(
    tokens: Tokens, first_cells: np.ndarray, plans: Sequence[ColumnPlan], nulls: numbers.Spellings
) -> dict[int, pa.Array]:
    """By position, the columns in which every cell is missing, or digits after at most a minus."""
    table = np.array([(plan.position, plan.nulls) for plan in plans], np.int64).reshape(-1, 2)
    shape = len(plans), len(first_cells)
    values, valid, plain = scratch(shape, np.int64), scratch(shape, bool), np.ones(len(plans), bool)
    _parse_integers(tokens.data, tokens.cells, first_cells, table, nulls, values, valid, plain)
    return {
        plan.position: pa.Array.from_buffers(
            plan.type, shape[1], [bitmap(valid[i]), pa.py_buffer(values[i])]
        )
        for i, plan in enumerate(plans)
        if plain[i]
    }


def _via_text(
    tokens: Tokens,
    first_cells: np.ndarray,
    plans: Sequence[ColumnPlan],
    syntax: Syntax,
    nulls: numbers.Spellings,
) -> list[pa.Array]:
    table = np.zeros((len(plans), 5), np.int64)
    for entry, plan in zip(table, plans, strict=True):
        mark = _AS_TEXT if plan.type == pa.string() else plan.mark
        entry[:] = plan.position, mark, plan.nulls, 0, plan.quoted_nulls
    _measure(tokens.cells, first_cells, table)
    bounds = offsets_of(table[:, 3] + _SHORT_TEXT)
    table[:, 3] = bounds[:-1]
    text = scratch(bounds[-1], np.uint8)
    offsets = scratch((len(plans), len(first_cells) + 1), np.int32)
    offsets[:, 0] = 0
    special = syntax.quote, syntax.escape
    _copy(tokens.data, tokens.cells, first_cells, table, *special, nulls, text, offsets)
    valid = offsets[:, 1:] != offsets[:, :-1]
    return [
        cast(binary_array(pa.string(), offsets[i], text[start:end], valid[i]), plan.type)
        for i, (plan, (start, end)) in enumerate(zip(plans, pairwise(bounds), strict=True))
    ]


@kernel
def _gather(
    data: np.ndarray,
    cells: np.ndarray,
    first_cells: np.ndarray,
    quote: int,
    nulls: numbers.Spellings,
    evidence: np.ndarray,
) -> None:
    step = _tile_rows(len(evidence))
    for tile in range(0, len(first_cells), step):
        firsts = first_cells[tile : tile + step]
        for column in range(len(evidence)):
            seen, row = evidence[column], -1
            while seen[TEXTS] <= seen[NUMBERS] + _PLAINLY_TEXT:
                row, count = _count_short_integers(data, cells, firsts, column, row + 1, nulls)
                if count:
                    seen[NUMBERS] += count
                    seen[WITH_DOT] |= numbers.NUMBER
                    seen[WITH_COMMA] |= numbers.NUMBER
                if row == len(firsts):
                    break
                start, end = _cell_bounds(cells, firsts[row] + column)
                is_quoted = _is_quoted(data, start, quote)
                start, end = numbers.strip(data, start, end)
                if start == end:
                    continue
                null = numbers.find_spelling(data, start, end, nulls)
                if null:
                    seen[QUOTED_NULLS if is_quoted else BARE_NULLS] |= null
                    continue
                with_dot = with_comma = numbers.quick_flags(data, start, end)
                if not with_dot:
                    with_dot = with_comma = numbers.classify(data, start, end, numbers.DOT)
                    if with_dot & (numbers.TEXT | numbers.DECIMAL_MARK | numbers.GROUPED):
                        with_comma = numbers.classify(data, start, end, numbers.COMMA)
                if with_dot & with_comma & numbers.TEXT:
                    seen[TEXTS] += 1
                    seen[STYLES] |= _style(data, start, end) | (QUOTED if is_quoted else BARE)
                else:
                    seen[NUMBERS] += 1
                    seen[WITH_DOT] |= with_dot
                    seen[WITH_COMMA] |= with_comma


@kernel
def _style(data: np.ndarray, start: int, end: int) -> int:
    capitals = letters = 0
    for byte in data[start:end]:
        capitals += _UPPER_A <= byte <= _UPPER_Z
        letters += _LOWER_A <= byte | 0x20 <= _LOWER_Z or _ZERO <= byte <= _ZERO + 9 or byte > 0x7F
    is_capitalised = _UPPER_A <= byte_at(data, start) <= _UPPER_Z and capitals < letters
    style = NOT_CAPITALS if capitals < end - start else TWO_LETTERS if capitals == 2 else 0
    return style | (CAPITALISED if is_capitalised else 0) | (0 if letters else ONLY_SYMBOLS)


@kernel
def _find_labels(
    data: np.ndarray, cells: np.ndarray, first_cells: np.ndarray, width: int, found: np.ndarray
) -> None:
    for row in range(len(first_cells)):
        for column in range(min(width, _LABEL_CELLS)):
            start, end = _cell_bounds(cells, first_cells[row] + column)
            for at in range(start, end - 4 if end - start <= _LONGEST_LABEL else start):
                same = 0
                while same < 5 and byte_at(data, at + same) | 0x20 == _TOTAL[same]:
                    same += 1
                if same == 5:
                    found[row] = column


@kernel
def _find_invalid(
    data: np.ndarray,
    cells: np.ndarray,
    refused: int,
    mark: int,
    other_mark: int,
    nulls: numbers.Spellings,
    invalid: np.ndarray,
) -> None:
    for row in range(len(cells)):
        start, end = _cell_bounds(cells, row)
        start, end = numbers.strip(data, start, end)
        if start < end and not numbers.find_spelling(data, start, end, nulls):
            invalid[row] = (numbers.classify(data, start, end, mark) & refused != 0) and (
                numbers.classify(data, start, end, other_mark) & refused != 0
            )


@kernel
def _parse_integers(
    data: np.ndarray,
    cells: np.ndarray,
    first_cells: np.ndarray,
    table: np.ndarray,
    nulls: numbers.Spellings,
    values: np.ndarray,
    valid: np.ndarray,
    plain: np.ndarray,
) -> None:
    step = _tile_rows(len(table))
    for tile in range(0, len(first_cells), step):
        firsts = first_cells[tile : tile + step]
        for column in range(len(table)):
            position, missing = table[column, 0], table[column, 1]
            tile_values, tile_valid, row = values[column, tile:], valid[column, tile:], -1
            while plain[column]:
                row = _parse_short_integers(
                    data, cells, firsts, position, row + 1, nulls, tile_values, tile_valid
                )
                if row == len(firsts):
                    break
                start, end = _cell_bounds(cells, firsts[row] + position)
                if start == end or numbers.find_spelling(data, start, end, nulls) & missing:
                    tile_values[row], tile_valid[row] = 0, False
                    continue
                negative = byte_at(data, start) == _MINUS
                value = numbers.plain_digits(data, start + negative, end)
                plain[column] = value >= 0
                tile_values[row], tile_valid[row] = -value if negative else value, True


@kernel
def _measure(cells: np.ndarray, first_cells: np.ndarray, table: np.ndarray) -> None:
    for first in first_cells:
        for column in range(len(table)):
            start, end = _cell_bounds(cells, first + table[column, 0])
            table[column, 3] += end - start


@kernel
def _copy(
    data: np.ndarray,
    cells: np.ndarray,
    first_cells: np.ndarray,
    table: np.ndarray,
    quote: int,
    escape: int,
    nulls: numbers.Spellings,
    text: np.ndarray,
    offsets: np.ndarray,
) -> None:
    """Copies each column's cells to its part of `text`. A missing cell takes no bytes."""
    step = _tile_rows(len(table))
    for tile in range(0, len(first_cells), step):
        firsts = first_cells[tile : tile + step]
        for column in range(len(table)):
            position, mark = table[column, 0], table[column, 1]
            column_text, ends, row = text[table[column, 3] :], offsets[column, tile:], 0
            while row < len(firsts):
                if mark == _AS_TEXT:
                    row = _copy_short_texts(
                        data, cells, firsts, position, row, nulls, column_text, ends
                    )
                    if row == len(firsts):
                        break
                cell = np.uint64(firsts[row] + position)
                cursor: Any = np.int64(ends[row])
                start, end = _cell_bounds(cells, cell)
                missing = table[column, 4 if _is_quoted(data, start, quote) else 2]
                if mark != _AS_TEXT:
                    start, end = numbers.strip(data, start, end)
                if start == end or (
                    missing and numbers.find_spelling(data, start, end, nulls) & missing
                ):
                    pass
                elif mark != _AS_TEXT:
                    cursor = numbers.normalize(data, start, end, mark, column_text, cursor)
                elif _has_escapes(cells, cell):
                    cursor = unescape(data, start, end, quote, escape, column_text, cursor)
                else:
                    cursor = copy_bytes(data, start, column_text, cursor, end - start)
                row += 1
                ends[row] = cursor
