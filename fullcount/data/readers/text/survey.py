"""Streams a byte range of delimited text and sorts its records into rows and everything else.

The survey and the reader share this, so they always agree on what is a row.

The first pass over delimited text: counts rows, finds faults and gathers evidence on types.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from fullcount.data.readers.bad_rows import BadRow, UnitSurvey
from fullcount.data.readers.dataset import Planning
from fullcount.data.readers.sniff import find_invalid_utf8, first_accented_line
from fullcount.data.readers.streams import RecordTooLarge, Window
from fullcount.data.readers.text import tokenizer
from fullcount.data.readers.text.cells import (
    EVIDENCE_FIELDS,
    find_misfits,
    gather_evidence,
    merge_evidence,
)
from fullcount.data.readers.text.dialect import Layout
from fullcount.data.readers.text.tokenizer import Tokens, count_lines
from fullcount.engine import Receipt, Unit, map_in_order
from fullcount.engine.kernels.buffers import view
from fullcount.engine.kernels.numbers import DEFAULT_NULLS, spellings
from fullcount.errors import quote
from fullcount.read_options import ReadOptions

UNCLOSED_QUOTE = (
    "a quote opens in this row and is never closed. If the file is not cut, close it, "
    "or set `quote` to none"
)
_REPEATED_HEADER, _WRONG_WIDTH, _NOT_UTF8, _MISFIT = range(10, 14)


def null_words(options: ReadOptions) -> tuple[str, ...]:
    if options.null_values is not None:
        return tuple(options.null_values)
    return () if options.inference == "stock" else DEFAULT_NULLS


def read_tokens(layout: Layout, start: int, end: int) -> Iterator[tokenizer.Tokens]:
    window, rest = Window(layout.source, start, end), view(b"")
    skip = layout.skipped_bytes if start == 0 else 0
    while not window.finished:
        data = window.advance(rest)
        data, skip = data[skip:], max(0, skip - len(data))
        tokens = tokenizer.tokenize(data, layout.syntax, final=window.finished)
        if tokens.consumed:
            yield tokens
        rest = data[tokens.consumed :]


@dataclass
class SortedRecords:
    """A chunk's records, each with its kind."""

    layout: Layout
    tokens: tokenizer.Tokens
    kinds: np.ndarray
    misfits: dict[int, tuple[int, str]] = field(default_factory=dict)

    @property
    def rows(self) -> np.ndarray:
        return np.flatnonzero(self.kinds == tokenizer.ROW)

    @property
    def dropped(self) -> dict[str, int]:
        reasons = {"blank": tokenizer.ONLY_DELIMITERS, "repeated_header": _REPEATED_HEADER}
        return {reason: int((self.kinds == kind).sum()) for reason, kind in reasons.items()}

    @property
    def empty_lines(self) -> int:
        return int((self.kinds == tokenizer.EMPTY_LINE).sum())

    def bad_rows(self) -> Iterator[BadRow]:
        harmless = (self.kinds <= tokenizer.ONLY_DELIMITERS) | (self.kinds == _REPEATED_HEADER)
        line = position = 0
        for record in np.flatnonzero(~harmless).tolist():
            start = int(self.tokens.starts[record])
            line, position = line + tokenizer.count_lines(self.tokens.data, position, start), start
            fatal = self.kinds[record] == tokenizer.OPEN_QUOTE
            yield BadRow(line, self._cause(record), self.tokens.raw(record), fatal)

    def _cause(self, record: int) -> str:
        kind, names = self.kinds[record], self.layout.names
        if kind == tokenizer.OPEN_QUOTE:
            return UNCLOSED_QUOTE
        if kind == tokenizer.STRAY_QUOTE:
            return "text follows a closing quote (see the `quote` and `escape` settings)"
        if kind == _NOT_UTF8:
            return "the row holds a NUL or a byte that is not UTF-8 (see the `encoding` setting)"
        if kind == _MISFIT:
            position, wanted = self.misfits[record]
            cell = self.tokens.texts(record, self.layout.syntax)[position]
            return (
                f"column {quote(names[position])} is {wanted} but holds {quote(cell)} "
                "(if that marks a missing value, add it to `null_values`)"
            )
        width = self.tokens.first_cells[record + 1] - self.tokens.first_cells[record]
        return (
            f"found {width} cells separated by {chr(self.layout.syntax.delimiter)!r} where the "
            f"file has {len(names)} columns: {quote(self.tokens.raw(record))}"
        )


def sort_records(tokens: tokenizer.Tokens, layout: Layout, options: ReadOptions) -> SortedRecords:
    kinds, fits = tokens.kinds.copy(), tokens.widths == len(layout.names)
    keep_all = options.keep_all_rows or (
        options.keep_all_rows is None and options.inference == "stock"
    )
    if keep_all:
        kinds[(kinds == tokenizer.ONLY_DELIMITERS) & fits] = tokenizer.ROW
    if options.keep_all_rows:
        kinds[(kinds == tokenizer.EMPTY_LINE) & fits] = tokenizer.ROW
    elif layout.header is not None and len(layout.names) > 1:
        kinds[_copies_of(layout.header, tokens)] = _REPEATED_HEADER
    kinds[(kinds == tokenizer.ROW) & ~fits] = _WRONG_WIDTH

    suspect = tokens.data[: 0 if tokens.is_ascii else tokens.consumed]
    damaged = np.searchsorted(tokens.starts, find_invalid_utf8(suspect), side="right") - 1
    kinds[damaged[kinds[damaged] != tokenizer.OPEN_QUOTE]] = _NOT_UTF8
    records = SortedRecords(layout, tokens, kinds)

    nulls, mark = spellings(null_words(options)), ord(options.decimal or "\0")
    for name, kind in options.types.items():
        if kind in ("int", "float") and name in layout.names:
            position = layout.names.index(name)
            misfits = find_misfits(tokens, records.rows, position, kind, mark, nulls)
            kinds[misfits] = _MISFIT
            records.misfits.update(dict.fromkeys(misfits.tolist(), (position, kind)))
    return records


def _copies_of(header: bytes, tokens: tokenizer.Tokens) -> np.ndarray:
    """The records equal to the header, as where files were joined end to end."""
    found = []
    for wanted in (header, "\ufeff".encode() + header):
        excess = np.diff(tokens.starts) - len(wanted)
        records = np.flatnonzero((excess >= 0) & (excess <= 2))
        for index, byte in enumerate(wanted[:16]):
            if not len(records):
                break
            records = records[tokens.data[tokens.starts[records] + index] == byte]
        found += [record for record in records.tolist() if tokens.raw(record) == wanted]
    return np.array(found, int)


@dataclass(frozen=True)
class TextRange(Unit):
    start: int = 0
    end: int = 0
    layout: Layout = field(kw_only=True, compare=False)


@dataclass
class TextSurvey(UnitSurvey):
    """`first_texts` has, by column, the line and text of the first cell that is no number.

    `spanning` is the line of the first row with a quoted line break.
    """

    evidence: np.ndarray = field(kw_only=True)
    first_texts: dict[int, tuple[int, str]] = field(default_factory=dict)
    last_row: bytes = b""
    empty_lines: int = 0
    accented_line: bytes = b""
    spanning: int | None = None


def survey_range(unit: TextRange, planning: Planning) -> Receipt:
    layout = unit.layout
    survey = TextSurvey(evidence=np.zeros((len(layout.names), EVIDENCE_FIELDS), np.int64))
    survey.places = layout.skipped_lines if unit.start == 0 else 0
    examine = partial(_examine, layout=layout, options=planning.options)
    try:
        for examined in map_in_order(examine, read_tokens(layout, unit.start, unit.end)):
            _add(survey, *examined, planning.quarantine_path(unit))
            if survey.fault:
                break
    except RecordTooLarge as error:
        cause = f"{error}. Look for a quote that is never closed"
        survey.reject([BadRow(0, cause, fatal=True)], None)
    return survey.receipt(unit)


def _examine(
    tokens: Tokens, layout: Layout, options: ReadOptions
) -> tuple[SortedRecords, np.ndarray, np.ndarray]:
    records = sort_records(tokens, layout, options)
    nulls = spellings(null_words(options))
    return records, *gather_evidence(tokens, records.rows, len(layout.names), nulls)


def _add(
    survey: TextSurvey,
    records: SortedRecords,
    evidence: np.ndarray,
    first_texts: np.ndarray,
    spill: Path | None,
) -> None:
    tokens = records.tokens
    survey.reject(records.bad_rows(), spill)
    rows = records.rows
    survey.rows += len(rows)
    survey.last_row = tokens.raw(rows[-1])[:80] if len(rows) else survey.last_row
    survey.dropped.update(records.dropped)
    survey.empty_lines += records.empty_lines
    if not (survey.accented_line or tokens.is_ascii):
        survey.accented_line = first_accented_line(tokens.data[: tokens.consumed].data)
    survey.evidence = merge_evidence(survey.evidence, evidence)
    for position in np.flatnonzero(first_texts >= 0).tolist():
        if position not in survey.first_texts:
            record = first_texts[position]
            start, end = tokens.cells[tokens.first_cells[record] + position]
            start = max(start, ~start)
            line = survey.places + count_lines(tokens.data, 0, int(tokens.starts[record]))
            text = tokens.data[start : min(end, start + 80)].tobytes().decode(errors="replace")
            survey.first_texts[position] = line, text
    lines = count_lines(tokens.data, 0, tokens.consumed)
    if survey.spanning is None and (record := _first_spanning(tokens, lines)) >= 0:
        survey.spanning = survey.places + record
    survey.places += lines


def _first_spanning(tokens: Tokens, lines: int) -> int:
    """The first record of several lines, or -1. Those before it are a line each."""
    ended = len(tokens.kinds) - (tokens.data[tokens.consumed - 1] not in b"\r\n")
    if lines <= ended:
        return -1
    numbers = range(len(tokens.kinds) - 1)
    return bisect_left(
        numbers, True, key=lambda n: count_lines(tokens.data, 0, int(tokens.starts[n + 1])) > n + 1
    )
