"""The first pass over delimited text: counts rows, finds bad ones and gathers evidence on types.

The reader classifies records with the same code, so the two passes agree on what is a row.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from fullcount.data.readers.bad_rows import BadRow, UnitScan
from fullcount.data.readers.dataset import Planning
from fullcount.data.readers.sniff import find_invalid_utf8, first_accented_line
from fullcount.data.readers.streams import RecordTooLarge, Window
from fullcount.data.readers.text import tokenizer
from fullcount.data.readers.text.cells import (
    EVIDENCE_FIELDS,
    find_invalid_numbers,
    gather_evidence,
    merge_evidence,
)
from fullcount.data.readers.text.dialect import Dialect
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
_REPEATED_HEADER, _WRONG_WIDTH, _NOT_UTF8, _INVALID_NUMBER = range(10, 14)


def null_words(options: ReadOptions) -> tuple[str, ...]:
    if options.null_values is not None:
        return tuple(options.null_values)
    return () if options.inference == "stock" else DEFAULT_NULLS


def read_tokens(dialect: Dialect, start: int, end: int) -> Iterator[tokenizer.Tokens]:
    window, rest = Window(dialect.source, start, end), view(b"")
    skip = dialect.skipped_bytes if start == 0 else 0
    while not window.finished:
        data = window.advance(rest)
        data, skip = data[skip:], max(0, skip - len(data))
        tokens = tokenizer.tokenize(data, dialect.syntax, final=window.finished)
        if tokens.consumed:
            yield tokens
        rest = data[tokens.consumed :]


@dataclass
class _ClassifiedRecords:
    """A chunk's records, each with its kind."""

    dialect: Dialect
    tokens: tokenizer.Tokens
    kinds: np.ndarray
    invalid: dict[int, tuple[int, str]] = field(default_factory=dict)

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
        kind, names = self.kinds[record], self.dialect.names
        if kind == tokenizer.OPEN_QUOTE:
            return UNCLOSED_QUOTE
        if kind == tokenizer.STRAY_QUOTE:
            return "text follows a closing quote (see the `quote` and `escape` settings)"
        if kind == _NOT_UTF8:
            return "the row holds a NUL or a byte that is not UTF-8 (see the `encoding` setting)"
        if kind == _INVALID_NUMBER:
            position, declared = self.invalid[record]
            cell = self.tokens.texts(record, self.dialect.syntax)[position]
            return (
                f"column {quote(names[position])} is {declared} but holds {quote(cell)} "
                "(if that marks a missing value, add it to `null_values`)"
            )
        width = self.tokens.first_cells[record + 1] - self.tokens.first_cells[record]
        return (
            f"found {width} cells separated by {chr(self.dialect.syntax.delimiter)!r} where the "
            f"file has {len(names)} columns: {quote(self.tokens.raw(record))}"
        )


def classify_records(
    tokens: tokenizer.Tokens, dialect: Dialect, options: ReadOptions
) -> _ClassifiedRecords:
    kinds, fits = tokens.kinds.copy(), tokens.widths == len(dialect.names)
    keep_all = options.keep_all_rows or (
        options.keep_all_rows is None and options.inference == "stock"
    )
    if keep_all:
        kinds[(kinds == tokenizer.ONLY_DELIMITERS) & fits] = tokenizer.ROW
    if options.keep_all_rows:
        kinds[(kinds == tokenizer.EMPTY_LINE) & fits] = tokenizer.ROW
    elif dialect.header is not None and len(dialect.names) > 1:
        kinds[_copies_of(dialect.header, tokens)] = _REPEATED_HEADER
    kinds[(kinds == tokenizer.ROW) & ~fits] = _WRONG_WIDTH

    suspect = tokens.data[: 0 if tokens.is_ascii else tokens.consumed]
    damaged = np.searchsorted(tokens.starts, find_invalid_utf8(suspect), side="right") - 1
    kinds[damaged[kinds[damaged] != tokenizer.OPEN_QUOTE]] = _NOT_UTF8
    records = _ClassifiedRecords(dialect, tokens, kinds)

    nulls, mark = spellings(null_words(options)), ord(options.decimal or "\0")
    for name, kind in options.types.items():
        if kind in ("int", "float") and name in dialect.names:
            position = dialect.names.index(name)
            invalid = find_invalid_numbers(tokens, records.rows, position, kind, mark, nulls)
            kinds[invalid] = _INVALID_NUMBER
            records.invalid.update(dict.fromkeys(invalid.tolist(), (position, kind)))
    return records


def _copies_of(header: bytes, tokens: tokenizer.Tokens) -> np.ndarray:
    """The records equal to the header, as where files were joined end to end."""
    copies = []
    for variant in (header, "\ufeff".encode() + header):
        excess = np.diff(tokens.starts) - len(variant)
        records = np.flatnonzero((excess >= 0) & (excess <= 2))
        for index, byte in enumerate(variant[:16]):
            if not len(records):
                break
            records = records[tokens.data[tokens.starts[records] + index] == byte]
        copies += [record for record in records.tolist() if tokens.raw(record) == variant]
    return np.array(copies, int)


@dataclass(frozen=True)
class TextRange(Unit):
    start: int = 0
    end: int = 0
    dialect: Dialect = field(kw_only=True, compare=False)


@dataclass
class TextScan(UnitScan):
    """What the prescan found in one range.

    Attributes:
        first_texts: By column, the line and text of the first cell that is no number.
        spanning: The line of the first row with a quoted line break.
    """

    evidence: np.ndarray = field(kw_only=True)
    first_texts: dict[int, tuple[int, str]] = field(default_factory=dict)
    last_row: bytes = b""
    empty_lines: int = 0
    accented_line: bytes = b""
    spanning: int | None = None


def scan_range(unit: TextRange, planning: Planning) -> Receipt:
    dialect = unit.dialect
    scan = TextScan(evidence=np.zeros((len(dialect.names), EVIDENCE_FIELDS), np.int64))
    scan.places = dialect.skipped_lines if unit.start == 0 else 0
    examine = partial(_examine, dialect=dialect, options=planning.options)
    try:
        for examined in map_in_order(examine, read_tokens(dialect, unit.start, unit.end)):
            _add(scan, *examined, planning.quarantine_path(unit))
            if scan.fault:
                break
    except RecordTooLarge as error:
        cause = f"{error}. Look for a quote that is never closed"
        scan.reject([BadRow(0, cause, fatal=True)], None)
    return scan.receipt(unit)


def _examine(
    tokens: Tokens, dialect: Dialect, options: ReadOptions
) -> tuple[_ClassifiedRecords, np.ndarray, np.ndarray]:
    records = classify_records(tokens, dialect, options)
    nulls = spellings(null_words(options))
    return records, *gather_evidence(tokens, records.rows, len(dialect.names), nulls)


def _add(
    scan: TextScan,
    records: _ClassifiedRecords,
    evidence: np.ndarray,
    first_texts: np.ndarray,
    spill: Path | None,
) -> None:
    tokens = records.tokens
    scan.reject(records.bad_rows(), spill)
    rows = records.rows
    scan.rows += len(rows)
    scan.last_row = tokens.raw(rows[-1])[:80] if len(rows) else scan.last_row
    scan.dropped.update(records.dropped)
    scan.empty_lines += records.empty_lines
    if not (scan.accented_line or tokens.is_ascii):
        scan.accented_line = first_accented_line(tokens.data[: tokens.consumed].data)
    scan.evidence = merge_evidence(scan.evidence, evidence)
    for position in np.flatnonzero(first_texts >= 0).tolist():
        if position not in scan.first_texts:
            record = first_texts[position]
            start, end = tokens.cells[tokens.first_cells[record] + position]
            start = max(start, ~start)
            line = scan.places + count_lines(tokens.data, 0, int(tokens.starts[record]))
            text = tokens.data[start : min(end, start + 80)].tobytes().decode(errors="replace")
            scan.first_texts[position] = line, text
    lines = count_lines(tokens.data, 0, tokens.consumed)
    if scan.spanning is None and (record := _first_spanning(tokens, lines)) >= 0:
        scan.spanning = scan.places + record
    scan.places += lines


def _first_spanning(tokens: Tokens, lines: int) -> int:
    """The first record of several lines, or -1. The records before it are a line each."""
    ended = len(tokens.kinds) - (tokens.data[tokens.consumed - 1] not in b"\r\n")
    if lines <= ended:
        return -1
    numbers = range(len(tokens.kinds) - 1)
    return bisect_left(
        numbers, True, key=lambda n: count_lines(tokens.data, 0, int(tokens.starts[n + 1])) > n + 1
    )
