"""Streams a byte range of delimited text and sorts its records into rows and everything else.

The survey and the reader share this, so they always agree on what is a row.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from fullcount.errors import quote
from fullcount.kernels.buffers import view
from fullcount.kernels.numbers import DEFAULT_NULLS, spellings
from fullcount.read_options import ReadOptions
from fullcount.readers.bad_rows import BadRow
from fullcount.readers.sniff import find_invalid_utf8
from fullcount.readers.streams import Window
from fullcount.readers.text import tokenizer
from fullcount.readers.text.cells import find_misfits
from fullcount.readers.text.layout import Layout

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
