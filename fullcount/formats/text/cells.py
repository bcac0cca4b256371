"""From tokenized rows to evidence about each column's type, and then to Arrow columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from fullcount.formats.columns import cast
from fullcount.formats.kernels import binary_array, copy_bytes, kernel, offsets_of, scratch
from fullcount.formats.text.numbers import (
    BEYOND_INT,
    COMMA,
    DECIMAL_MARK,
    DOT,
    FRACTION,
    GROUPED,
    TEXT,
    Spellings,
    classify,
    find_spelling,
    normalize,
    quick_flags,
    strip,
)
from fullcount.formats.text.tokenizer import ESCAPED, Syntax, Tokens, unescape

# A row of evidence: number flags under each decimal mark, null spellings seen, and cell counts.
WITH_DOT, WITH_COMMA, NULLS, NUMBERS, TEXTS = range(5)
EVIDENCE_FIELDS = 5
_AS_TEXT = 0
# With this many more words than numbers, nothing further can change what is said of a column.
_PLAINLY_TEXT = 100


@dataclass(frozen=True)
class ColumnPlan:
    """How to read one column. `nulls` has a bit for each spelling that means missing in it."""

    position: int
    type: pa.DataType
    mark: int
    nulls: int


def gather_evidence(
    tokens: Tokens, rows: np.ndarray, width: int, nulls: Spellings
) -> tuple[np.ndarray, np.ndarray]:
    """Evidence for each column, and the record of its first cell that is no number, or -1."""
    evidence = np.zeros((width, EVIDENCE_FIELDS), np.int64)
    first_texts = np.full(width, -1, np.int64)
    _gather(tokens.data, tokens.cells, tokens.first_cells, rows, nulls, evidence, first_texts)
    return evidence, first_texts


def merge_evidence(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    flags, counts = first[..., :NUMBERS] | second[..., :NUMBERS], (first + second)[..., NUMBERS:]
    return np.concatenate([flags, counts], axis=-1)


def find_misfits(
    tokens: Tokens, rows: np.ndarray, position: int, kind: str, mark: int, nulls: Spellings
) -> np.ndarray:
    """The rows whose cell is not the "int" or "float" that the user said the column holds."""
    refused = TEXT | FRACTION | BEYOND_INT if kind == "int" else TEXT
    misfit = np.zeros(len(rows), bool)
    cells = tokens.cells[tokens.first_cells[rows] + position]
    _find_misfits(tokens.data, cells, refused, mark or DOT, mark or COMMA, nulls, misfit)
    return rows[misfit]


def build_columns(
    tokens: Tokens, rows: np.ndarray, plans: Sequence[ColumnPlan], syntax: Syntax, nulls: Spellings
) -> list[pa.Array]:
    first_cells = tokens.first_cells[rows]
    table = np.zeros((len(plans), 4), np.int64)
    for entry, plan in zip(table, plans, strict=True):
        entry[:3] = plan.position, _AS_TEXT if plan.type == pa.string() else plan.mark, plan.nulls
    _measure(tokens.cells, first_cells, table)
    bounds = offsets_of(table[:, 3])
    table[:, 3] = bounds[:-1]
    text = scratch(bounds[-1], np.uint8)
    offsets = scratch((len(plans), len(rows) + 1), np.int32)
    offsets[:, 0] = 0
    special = syntax.quote, syntax.escape
    _copy(tokens.data, tokens.cells, first_cells, table, *special, nulls, text, offsets)
    valid = offsets[:, 1:] != offsets[:, :-1]
    return [
        cast(binary_array(pa.string(), offsets[i], text[start:end], valid[i]), plan.type)
        for i, (plan, (start, end)) in enumerate(zip(plans, pairwise(bounds), strict=True))
    ]


@kernel
def _bounds(cells: np.ndarray, cell: np.uint64) -> tuple[Any, Any]:
    return np.int64(cells[cell, 0]), np.int64(cells[cell, 1])


@kernel
def _gather(
    data: np.ndarray,
    cells: np.ndarray,
    first_cells: np.ndarray,
    rows: np.ndarray,
    nulls: Spellings,
    evidence: np.ndarray,
    first_texts: np.ndarray,
) -> None:
    for row in rows:
        for column in range(len(evidence)):
            if evidence[column, TEXTS] > evidence[column, NUMBERS] + _PLAINLY_TEXT:
                continue
            cell = np.uint64(first_cells[row] + column)
            start, end = _bounds(cells, cell)
            start, end = strip(data, start, end)
            if start == end:
                continue
            null = find_spelling(data, start, end, nulls)
            if null:
                evidence[column, NULLS] |= null
                continue
            with_dot = with_comma = quick_flags(data, start, end)
            if not with_dot:
                with_dot = with_comma = classify(data, start, end, DOT)
                if with_dot & (TEXT | DECIMAL_MARK | GROUPED):
                    with_comma = classify(data, start, end, COMMA)
            evidence[column, WITH_DOT] |= with_dot
            evidence[column, WITH_COMMA] |= with_comma
            is_text = with_dot & with_comma & TEXT
            evidence[column, TEXTS if is_text else NUMBERS] += 1
            if first_texts[column] < 0 and is_text:
                first_texts[column] = row


@kernel
def _find_misfits(
    data: np.ndarray,
    cells: np.ndarray,
    refused: int,
    mark: int,
    other_mark: int,
    nulls: Spellings,
    misfit: np.ndarray,
) -> None:
    for row in range(len(cells)):
        start, end = _bounds(cells, np.uint64(row))
        start, end = strip(data, start, end)
        if start < end and not find_spelling(data, start, end, nulls):
            misfit[row] = (classify(data, start, end, mark) & refused != 0) and (
                classify(data, start, end, other_mark) & refused != 0
            )


@kernel
def _measure(cells: np.ndarray, first_cells: np.ndarray, table: np.ndarray) -> None:
    for first in first_cells:
        for column in range(len(table)):
            cell = np.uint64(first + table[column, 0])
            table[column, 3] += cells[cell, 1] - cells[cell, 0]


@kernel
def _copy(
    data: np.ndarray,
    cells: np.ndarray,
    first_cells: np.ndarray,
    table: np.ndarray,
    quote: int,
    escape: int,
    nulls: Spellings,
    text: np.ndarray,
    offsets: np.ndarray,
) -> None:
    """Copies each column's cells to its part of `text`. A missing cell takes no bytes."""
    for row in range(len(first_cells)):
        for column in range(len(table)):
            cell = np.uint64(first_cells[row] + table[column, 0])
            start, end = _bounds(cells, cell)
            mark, missing, cursor = table[column, 1], table[column, 2], table[column, 3]
            if mark != _AS_TEXT:
                start, end = strip(data, start, end)
            if start == end or (missing and find_spelling(data, start, end, nulls) & missing):
                moved = cursor
            elif mark != _AS_TEXT:
                moved = normalize(data, start, end, mark, text, cursor)
            elif cells[cell, 2] == ESCAPED:
                moved = unescape(data, start, end, quote, escape, text, cursor)
            else:
                moved = copy_bytes(data, start, text, cursor, end - start)
            table[column, 3] = moved
            offsets[column, row + 1] = offsets[column, row] + moved - cursor
