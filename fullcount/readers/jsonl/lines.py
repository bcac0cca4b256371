"""Finds the lines of JSON text, and what would make a parser run out of memory or stack."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fullcount.kernels.buffers import byte_at, view
from fullcount.kernels.compiler import kernel
from fullcount.readers.limits import BATCH_CELLS, MAX_COLUMNS, MAX_NESTING
from fullcount.readers.streams import Source, Window

# What a line is. Arrow's parser may round a LONG_NUMBER, and accepts some IRREGULAR lines.
BLANK, OBJECT, LONG_NUMBER, IRREGULAR, TOO_DEEP, TOO_WIDE = range(6)
_KEY_SLOTS = 2**16  # A power of two, over twice MAX_COLUMNS.
_LF, _QUOTE, _BACKSLASH, _COLON, _DOT, _ZERO, _NINE, _OPEN, _CLOSE = b'\n"\\:.09{}'
_EXACT_DIGITS = 15


@dataclass(frozen=True)
class Lines:
    """Consecutive lines: line i is `data[starts[i]:starts[i + 1]]`."""

    data: np.ndarray
    starts: np.ndarray
    kinds: np.ndarray

    def raw(self, line: int) -> bytes:
        return self.data[self.starts[line] : self.starts[line + 1]].tobytes().strip()


def read_lines(source: Source, start: int, end: int) -> Iterator[Lines]:
    """Runs of lines, each few enough that its rows times its keys fit in one batch."""
    window, rest, first = Window(source, start, end), view(b""), start == 0
    while not window.finished:
        data = window.advance(rest)
        if first and data[:3].tobytes() == codecs.BOM_UTF8:
            data = data[3:]
        if window.finished and len(data) and data[-1] != _LF:
            data = view(data.tobytes() + b"\n")
        whole, first = _after_last_line_feed(data), False
        data, rest = data[:whole], data[whole:]
        while len(data):
            starts, kinds = np.empty(len(data) + 1, np.int32), np.empty(len(data), np.int8)
            count = _scan(data, np.zeros(_KEY_SLOTS, np.int64), starts, kinds)
            yield Lines(data[: starts[count]], starts[: count + 1], kinds[:count])
            data = data[starts[count] :]


@kernel
def _after_last_line_feed(data: np.ndarray) -> int:
    at = len(data)
    while at and data[at - 1] != _LF:
        at -= 1
    return at


@kernel
def _is_new(keys: np.ndarray, code: int) -> bool:
    slot = (code >> 40) & (_KEY_SLOTS - 1)
    while keys[slot] != 0 and keys[slot] != code | 1:
        slot = (slot + 1) & (_KEY_SLOTS - 1)
    new = keys[slot] == 0
    keys[slot] = code | 1
    return new


@kernel
def _scan(data: np.ndarray, keys: np.ndarray, starts: np.ndarray, kinds: np.ndarray) -> int:
    """`data` ends with a line feed, which stops every inner loop."""
    at = lines = width = 0
    starts[0] = 0
    while at < len(data) and lines * width <= BATCH_CELLS:
        kind, depth, digits, code = BLANK, 0, 0, 0
        while byte_at(data, at) != _LF:
            byte = byte_at(data, at)
            at += 1
            if byte > 0x20 and depth <= 0:
                kind = max(kind, OBJECT if kind == BLANK and byte == _OPEN else IRREGULAR)
            # Digits after a decimal point are no integer that a double would round.
            digits = digits + 1 if _ZERO <= byte <= _NINE else -(2**30) if byte == _DOT else 0
            if digits > _EXACT_DIGITS:
                kind = max(kind, LONG_NUMBER)
            if byte == _QUOTE:
                code = depth
                while byte_at(data, at) != _QUOTE and byte_at(data, at) != _LF:
                    code = (code + byte_at(data, at)) * 0x5851F42D4C957F2D
                    at += (
                        2 if byte_at(data, at) == _BACKSLASH and byte_at(data, at + 1) != _LF else 1
                    )
                at += byte_at(data, at) == _QUOTE
            elif byte == _COLON and kind != TOO_DEEP:
                width += width <= MAX_COLUMNS and _is_new(keys, code)
                kind = TOO_WIDE if width > MAX_COLUMNS else kind
            elif byte | 0x20 == _OPEN:  # Either bracket.
                depth += 1
                kind = max(kind, TOO_DEEP) if depth > MAX_NESTING else kind
            elif byte | 0x20 == _CLOSE:
                depth -= 1
        at += 1
        kinds[lines] = max(kind, IRREGULAR) if depth else kind
        lines += 1
        starts[lines] = at
    return lines
