"""Finds the records and cells in delimited text.

A parser library would give the cells, but not what the ledger needs as well: where each record
starts and ends, which line a fault is on, and whether a byte range ends inside a quoted cell.
"""

from dataclasses import dataclass

import numpy as np

from fullcount.engine.kernels.buffers import byte_at, scratch
from fullcount.engine.kernels.compiler import (
    BLOCK,
    count_bits,
    high_bits,
    kernel,
    lowest_bit,
    matches,
)

# What a record is.
ROW, EMPTY_LINE, ONLY_DELIMITERS, STRAY_QUOTE, OPEN_QUOTE = range(5)
NO_BYTE = -1
_LF, _CR, _SPACE, _END_OF_FILE_MARK = 10, 13, 32, 26


@dataclass(frozen=True)
class Syntax:
    """Bytes with a special meaning. `trim` drops spaces around cells."""

    delimiter: int
    quote: int = ord('"')
    escape: int = NO_BYTE
    trim: bool = False


@dataclass(frozen=True)
class Tokens:
    """The whole records at the start of `data`.

    Attributes:
        cells: For each cell its start and its end. The start is inverted (`~`) if it has escapes.
        first_cells, starts: For each record, and one past the last, its first cell and byte.
        kinds: For each record, ROW or what else it is.
        is_ascii: Whether all of `data` is, with no NUL.
        first_record: How many records of the byte range come before these.
    """

    data: np.ndarray
    cells: np.ndarray
    first_cells: np.ndarray
    starts: np.ndarray
    kinds: np.ndarray
    is_ascii: bool
    first_record: int = 0

    @property
    def consumed(self) -> int:
        return int(self.starts[-1])

    @property
    def widths(self) -> np.ndarray:
        return np.diff(self.first_cells)

    def raw(self, record: int) -> bytes:
        return self.data[self.starts[record] : self.starts[record + 1]].tobytes().rstrip(b"\r\n")

    def texts(self, record: int, syntax: Syntax) -> list[str]:
        """One record's cells. For headers and messages; columns are built by kernels."""
        first = int(self.starts[record])
        line, texts = self.data[first : self.starts[record + 1]].tobytes(), []
        cells = self.cells[self.first_cells[record] : self.first_cells[record + 1]]
        for start, end in cells.tolist():
            if start >= 0:
                cell = line[start - first : end - first]
            else:
                plain = np.empty(end - ~start, np.uint8)
                size = unescape(self.data, ~start, end, syntax.quote, syntax.escape, plain, 0)
                cell = plain[:size].tobytes()
            texts.append(cell.decode(errors="replace"))
        return texts


def tokenize(data: np.ndarray, syntax: Syntax, final: bool) -> Tokens:
    """Unless `final`, a record that may continue past the end of `data` is left unconsumed."""
    separators, line_ends, is_ascii = _count_separators(data, syntax.delimiter)
    cells = scratch((separators + 1, 2), np.int32)
    first_cells, starts = np.empty((2, line_ends + 2), np.int32)
    kinds = np.empty(line_ends + 1, np.int8)
    stops = np.zeros(256, bool)
    stops[[syntax.delimiter, _LF, _CR]] = True
    special = syntax.delimiter, syntax.quote, syntax.escape
    count = _tokenize(data, stops, *special, syntax.trim, final, cells, first_cells, starts, kinds)
    return Tokens(
        data, cells, first_cells[: count + 1], starts[: count + 1], kinds[:count], is_ascii
    )


@kernel
def count_lines(data: np.ndarray, start: int, end: int) -> int:
    """Line ends in a range: LF, CRLF or a lone CR."""
    lines = 0
    while start + BLOCK < end:
        lone_returns = matches(data, start, _CR) & ~matches(data, start + 1, _LF)
        lines += count_bits(matches(data, start, _LF) | lone_returns)
        start += BLOCK
    for at in range(start, end - 1):
        here = byte_at(data, at)
        lines += (here == _LF) | ((here == _CR) & (byte_at(data, at + 1) != _LF))
    if end > start:
        lines += (data[end - 1] == _LF) | (data[end - 1] == _CR)
    return lines


@kernel
def unescape(
    data: np.ndarray, at: int, end: int, quote: int, escape: int, out: np.ndarray, cursor: int
) -> int:
    while at < end:
        byte = byte_at(data, at)
        if at + 1 < end and (
            byte == quote or (byte == escape and _is_escapable(data, at + 1, quote, escape))
        ):
            at += 1
        out[cursor] = data[at]
        cursor += 1
        at += 1
    return cursor


@kernel
def _is_escapable(data: np.ndarray, at: int, quote: int, escape: int) -> bool:
    return at < len(data) and (data[at] == quote or data[at] == escape)


@kernel
def _closing_quote(data: np.ndarray, at: int, quote: int, escape: int) -> tuple[int, bool]:
    """Where the quoted text that starts at `at` ends, and whether it has escapes."""
    escaped = False
    while at < len(data):
        byte = byte_at(data, at)
        if byte == quote:
            if at + 1 == len(data) or byte_at(data, at + 1) != quote:
                break
        elif byte != escape or not _is_escapable(data, at + 1, quote, escape):
            at += 1
            continue
        escaped = True
        at += 2
    return at, escaped


@kernel
def _skip_spaces(data: np.ndarray, at: int, delimiter: int) -> int:
    while delimiter != _SPACE and at < len(data) and data[at] == _SPACE:
        at += 1
    return at


@kernel
def _is_blank(data: np.ndarray, start: int, end: int, delimiter: int) -> bool:
    for at in range(start, end):
        byte = byte_at(data, at)
        if byte != delimiter and byte != _SPACE and byte != _END_OF_FILE_MARK:
            return False
    return True


@kernel
def _count_separators(data: np.ndarray, delimiter: int) -> tuple[int, int, bool]:
    """Also tells, while it has the bytes at hand, whether all are ASCII and none is NUL."""
    delimiters = line_ends = odd = 0
    whole = len(data) - len(data) % BLOCK
    for at in range(0, whole, BLOCK):
        delimiters += count_bits(matches(data, at, delimiter))
        line_ends += count_bits(matches(data, at, _LF) | matches(data, at, _CR))
        odd += count_bits(matches(data, at, 0) | high_bits(data, at))
    for byte in data[whole:]:
        odd += (byte == 0) | (byte > 0x7F)
        delimiters += byte == delimiter
        line_ends += (byte == _LF) | (byte == _CR)
    return delimiters + line_ends, line_ends, odd == 0


@kernel
def _plain_cells(
    data: np.ndarray, start: int, delimiter: int, quote: int, cells: np.ndarray, cell: int
) -> tuple[int, int]:
    """Takes, a block at a time, the cells that end before the next quote or line end.

    Returns the start and the number of the first cell that is left.
    """
    one = np.uint64(1)
    for at in range(start, len(data) - BLOCK + 1, BLOCK):
        stops = matches(data, at, _LF) | matches(data, at, _CR) | matches(data, at, quote)
        ends = matches(data, at, delimiter) & (stops - one) & ~stops
        while ends:
            place, end = np.uint64(cell), at + lowest_bit(ends)
            cells[place, 0], cells[place, 1] = start, end
            start, cell = end + 1, cell + 1
            ends &= ends - one
        if stops:
            break
    return start, cell


@kernel
def _tokenize(
    data: np.ndarray,
    stops: np.ndarray,
    delimiter: int,
    quote: int,
    escape: int,
    trim: bool,
    final: bool,
    cells: np.ndarray,
    first_cells: np.ndarray,
    starts: np.ndarray,
    kinds: np.ndarray,
) -> int:
    size = len(data)
    at = cell = record = 0
    first_cells[0] = starts[0] = 0
    while at < size:
        begin, kind = at, ROW
        while True:
            if trim:
                at = _skip_spaces(data, at, delimiter)
            elif at < size and byte_at(data, at) != quote:
                at, cell = _plain_cells(data, at, delimiter, quote, cells, cell)
            start, escaped = at, False
            if at < size and byte_at(data, at) == quote:
                start += 1
                end, escaped = _closing_quote(data, start, quote, escape)
                at = _skip_spaces(data, min(end + 1, size), delimiter)
                if end == size:
                    kind = OPEN_QUOTE
                elif at < size and data[at] != delimiter and data[at] != _LF and data[at] != _CR:
                    # The quote may have swallowed good rows, so the record ends with its own line.
                    kind, at = STRAY_QUOTE, start
                    while at < size and data[at] != _LF and data[at] != _CR:
                        at += 1
            else:
                while at < size and not stops[byte_at(data, at)]:
                    at += 1
                end = at
                while trim and end > start and data[end - 1] == _SPACE:
                    end -= 1
            place = np.uint64(cell)
            cells[place, 0], cells[place, 1] = ~start if escaped else start, end
            cell += 1
            if at == size or byte_at(data, at) != delimiter:
                break
            at += 1
        if not final and (at == size or (at + 1 == size and data[at] == _CR)):
            break
        if kind == ROW and _is_blank(data, begin, at, delimiter):
            kind = EMPTY_LINE if cell - first_cells[record] == 1 else ONLY_DELIMITERS
        if at < size:
            at += 2 if data[at] == _CR and at + 1 < size and data[at + 1] == _LF else 1
        kinds[record] = kind
        record += 1
        first_cells[record], starts[record] = cell, at
    return record
