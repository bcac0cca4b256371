"""The first pass over delimited text: counts rows, finds bad ones and gathers evidence on types.

The reader classifies records with the same code, so the two passes agree on what is a row.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fullcount.data.readers.bad_rows import (
    BLANK,
    NOTES,
    REPEATED_HEADER,
    TOTALS,
    UNITS,
    BadRow,
    UnitScan,
)
from fullcount.data.readers.dataset import Planning
from fullcount.data.readers.sniff import accented_words, find_invalid_utf8
from fullcount.data.readers.streams import RecordTooLarge, Window
from fullcount.data.readers.text import tokenizer
from fullcount.data.readers.text.cells import (
    EVIDENCE_FIELDS,
    find_invalid_numbers,
    find_labels,
    gather_evidence,
    merge_evidence,
)
from fullcount.data.readers.text.dialect import Dialect
from fullcount.data.readers.text.header import is_value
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
_WRONG_WIDTH, _NOT_UTF8, _INVALID_NUMBER = range(10, 13)
# The kinds of the records that are dropped and counted, by reason.
_DROPPED = {BLANK: tokenizer.ONLY_DELIMITERS, REPEATED_HEADER: 20, TOTALS: 21, NOTES: 22}
_TAIL_RECORDS, _TAIL_BYTES = 24, 2**18
_MOST_LABELLED, _MOST_SPANNING = 10_000, 100


def null_words(options: ReadOptions) -> tuple[str, ...]:
    if options.null_values is not None:
        return tuple(options.null_values)
    return () if options.inference == "stock" else DEFAULT_NULLS


class RowRules(NamedTuple):
    """What decides which records are rows. In scoring, a blank row gets a prediction too."""

    options: ReadOptions
    is_scoring: bool

    @classmethod
    def of(cls, planning: Planning) -> "RowRules":
        return cls(planning.options, planning.scoring is not None)


def read_tokens(dialect: Dialect, start: int, end: int) -> Iterator[tokenizer.Tokens]:
    window, rest = Window(dialect.source, start, end), view(b"")
    skip, records = dialect.skipped_bytes if start == 0 else 0, 0
    while not window.finished:
        data = window.advance(rest)
        data, skip = data[skip:], max(0, skip - len(data))
        tokens = tokenizer.tokenize(data, dialect.syntax, final=window.finished)
        if tokens.consumed:
            yield replace(tokens, first_record=records)
        rest, records = data[tokens.consumed :], records + len(tokens.kinds)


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
        return {reason: int((self.kinds == kind).sum()) for reason, kind in _DROPPED.items()}

    @property
    def empty_lines(self) -> int:
        return int((self.kinds == tokenizer.EMPTY_LINE).sum())

    def bad_rows(self) -> Iterator[BadRow]:
        harmless = (self.kinds <= tokenizer.ONLY_DELIMITERS) | (
            self.kinds >= _DROPPED[REPEATED_HEADER]
        )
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
        hint = " (if the first line is a title, set `skip_rows`)" if len(names) == 1 else ""
        return (
            f"found {width} cells separated by {chr(self.dialect.syntax.delimiter)!r} where the "
            f"file has {len(names)} columns: {quote(self.tokens.raw(record))}{hint}"
        )


def classify_records(
    tokens: Tokens, dialect: Dialect, rules: RowRules, left_out: Mapping[int, str]
) -> _ClassifiedRecords:
    kinds, fits = tokens.kinds.copy(), tokens.widths == len(dialect.names)
    options = rules.options
    keeps_blanks = options.keep_all_rows or rules.is_scoring
    if keeps_blanks or (options.keep_all_rows is None and options.inference == "stock"):
        kinds[(kinds == tokenizer.ONLY_DELIMITERS) & fits] = tokenizer.ROW
    if keeps_blanks:
        kinds[(kinds == tokenizer.EMPTY_LINE) & fits] = tokenizer.ROW
    if not options.keep_all_rows and dialect.header is not None and len(dialect.names) > 1:
        kinds[_copies_of(dialect.header, tokens)] = _DROPPED[REPEATED_HEADER]
    kinds[(kinds == tokenizer.ROW) & ~fits] = _WRONG_WIDTH
    for record, reason in left_out.items():
        if 0 <= record - tokens.first_record < len(kinds):
            kinds[record - tokens.first_record] = _DROPPED[reason]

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
    """`left_out` has the numbers of the records that are no data, with the reason for each."""

    start: int = 0
    end: int = 0
    dialect: Dialect = field(kw_only=True, compare=False)
    left_out: Mapping[int, str] = field(kw_only=True, compare=False, default_factory=dict)


@dataclass
class TextScan(UnitScan):
    """What the prescan found in one range.

    Attributes:
        tail: The last of its `records`, unless a fault came well before them.
        labelled: By record, the cells that say "total". None if there are too many to be totals.
        accented_words: The first words that are not ASCII.
        swallowing: The line of the first quoted cell that seems to hold rows of the table.
        has_line_breaks: Some other quoted cell has line breaks, so quotes are meant here.
    """

    evidence: np.ndarray = field(kw_only=True)
    records: int = 0
    tail: bytes = b""
    labelled: dict[int, str] | None = field(default_factory=dict)
    empty_lines: int = 0
    accented_words: bytes = b""
    swallowing: int | None = None
    has_line_breaks: bool = False


Scanned = list[tuple[TextRange, TextScan]]


def scan_range(unit: TextRange, planning: Planning) -> Receipt:
    dialect = unit.dialect
    scan = TextScan(evidence=np.zeros((len(dialect.names), EVIDENCE_FIELDS), np.int64))
    if unit.start == 0:
        scan.places, scan.dropped[UNITS] = dialect.skipped_lines, dialect.unit_rows
    examine = partial(_examine, unit=unit, planning=planning)
    try:
        for examined in map_in_order(examine, read_tokens(dialect, unit.start, unit.end)):
            if scan.fault:
                scan.tail = b""
                break
            _add(scan, *examined, planning.quarantine_path(unit))
    except RecordTooLarge as error:
        cause = f"{error}. Look for a quote that is never closed"
        scan.reject([] if scan.fault else [BadRow(0, cause, fatal=True)], None)
    return scan.receipt(unit)


def _examine(
    tokens: Tokens, unit: TextRange, planning: Planning
) -> tuple[_ClassifiedRecords, np.ndarray, tuple[np.ndarray, np.ndarray]]:
    records = classify_records(tokens, unit.dialect, RowRules.of(planning), unit.left_out)
    rows, width = records.rows, len(unit.dialect.names)
    nulls = spellings(null_words(planning.options))
    evidence = gather_evidence(tokens, rows, width, unit.dialect.syntax.quote, nulls)
    return records, evidence, find_labels(tokens, rows, width)


def _add(
    scan: TextScan,
    records: _ClassifiedRecords,
    evidence: np.ndarray,
    labels: tuple[np.ndarray, np.ndarray],
    spill: Path | None,
) -> None:
    tokens, syntax = records.tokens, records.dialect.syntax
    scan.reject(records.bad_rows(), spill)
    scan.rows += len(records.rows)
    scan.dropped.update(records.dropped)
    scan.empty_lines += records.empty_lines
    scan.evidence = merge_evidence(scan.evidence, evidence)
    if not (scan.accented_words or tokens.is_ascii):
        scan.accented_words = accented_words(tokens.data[: tokens.consumed].data)
    if scan.labelled is not None and len(scan.labelled) + len(labels[0]) <= _MOST_LABELLED:
        for record, position in zip(*(part.tolist() for part in labels), strict=True):
            scan.labelled[scan.records + record] = tokens.texts(record, syntax)[position].strip()
    else:
        scan.labelled = None
    tail = tokens.data[tokens.starts[max(0, len(tokens.kinds) - _TAIL_RECORDS)] : tokens.consumed]
    is_short = len(tokens.kinds) < _TAIL_RECORDS
    scan.tail = (scan.tail * is_short + tail.tobytes()) if len(tail) <= _TAIL_BYTES else b""
    scan.records += len(tokens.kinds)
    lines = count_lines(tokens.data, 0, tokens.consumed)
    for record in _spanning(tokens, lines) if not scan.has_line_breaks else ():
        if not _holds_rows(tokens.raw(record), records.dialect):
            scan.has_line_breaks = True
            break
        if scan.swallowing is None:
            scan.swallowing = scan.places + count_lines(tokens.data, 0, int(tokens.starts[record]))
    scan.places += lines


def _spanning(tokens: Tokens, lines: int) -> list[int]:
    """The first few records that have several lines."""
    if lines <= len(tokens.kinds) - (tokens.data[tokens.consumed - 1] not in b"\r\n"):
        return []
    feeds = np.flatnonzero(tokens.data[: tokens.consumed] == ord("\n"))
    inner = feeds.searchsorted(tokens.starts[1:] - 1) - feeds.searchsorted(tokens.starts[:-1])
    return np.flatnonzero((inner > 0) & (tokens.kinds == tokenizer.ROW))[:_MOST_SPANNING].tolist()


def _holds_rows(record: bytes, dialect: Dialect) -> bool:
    """Whether each line is a row if quotes are plain text. In CSV, where commas are common in text,
    some column must also hold numbers in all of them."""
    delimiter = chr(dialect.syntax.delimiter)
    rows = [line.split(delimiter) for line in re.split(r"\r?\n", record.decode(errors="replace"))]
    if len(dialect.names) < 2 or any(len(row) != len(dialect.names) for row in rows):
        return False
    has_numbers = any(all(map(is_value, column)) for column in zip(*rows, strict=True))
    return has_numbers or delimiter not in ",; "
