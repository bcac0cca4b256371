"""Kernels on the bytes of JSON Lines, which run before any parser.

They find the lines, and any that would make a parser run out of memory or stack. They also put
numbers in place of Python's NaN and Infinity.
"""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fullcount.data.readers.streams import BATCH_CELLS, MAX_COLUMNS, MAX_NESTING, Source, Window
from fullcount.engine.kernels.buffers import (
    bitmap,
    byte_at,
    copy_bytes,
    list_array,
    offsets_of,
    scratch,
    validity,
    view,
    word_at,
)
from fullcount.engine.kernels.columns import as_floats, is_list, list_parts
from fullcount.engine.kernels.compiler import kernel

# What a line is. Arrow's parser may round a long number, and accepts some irregular lines.
BLANK, OBJECT, LONG_NUMBER, IRREGULAR, TOO_DEEP, TOO_WIDE = range(6)
_KEY_SLOTS = 2**16  # A power of two, over twice MAX_COLUMNS.
_LF, _QUOTE, _BACKSLASH, _COLON, _DOT, _ZERO, _NINE, _OPEN, _CLOSE = b'\n"\\:.09{}'
_EXACT_DIGITS = 15
_UPPER_I, _UPPER_N = b"IN"
_NAN, _INF, _INFINITY = (int.from_bytes(word, "little") for word in (b"NaN", b"Inf", b"Infinity"))
# For NaN and for Infinity. The space keeps a digit after the word from joining the number.
_STAND_INS = (b"1.73205e-291 ", b"2.64575e-291 ")
_STAND_IN_TEXT = np.array([list(text) for text in _STAND_INS], np.uint8)


@dataclass(frozen=True)
class Lines:
    """Consecutive lines: line i is `data[starts[i]:starts[i + 1]]`.

    `non_finite` counts the Ns and Is outside strings, and so bounds the NaNs and Infinities.
    """

    data: np.ndarray
    starts: np.ndarray
    kinds: np.ndarray
    non_finite: int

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
            count, non_finite = _scan_lines(data, np.zeros(_KEY_SLOTS, np.int64), starts, kinds)
            yield Lines(data[: starts[count]], starts[: count + 1], kinds[:count], non_finite)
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
def _scan_lines(
    data: np.ndarray, keys: np.ndarray, starts: np.ndarray, kinds: np.ndarray
) -> tuple[int, int]:
    """`data` ends with a line feed, which stops every inner loop."""
    at = lines = width = non_finite = 0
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
            else:
                non_finite += (byte == _UPPER_N) | (byte == _UPPER_I)
        at += 1
        kinds[lines] = max(kind, IRREGULAR) if depth else kind
        lines += 1
        starts[lines] = at
    return lines, non_finite


def with_stand_ins(lines: Lines) -> tuple[np.ndarray, int]:
    """Their bytes with rare numbers for NaN and Infinity, and how many those are."""
    rewritten = scratch(len(lines.data) + lines.non_finite * _STAND_IN_TEXT.shape[1], np.uint8)
    size, replaced = _replace_non_finite(lines.data, rewritten)
    return rewritten[:size], replaced


@kernel
def _replace_non_finite(data: np.ndarray, out: np.ndarray) -> tuple[int, int]:
    """Copies JSON with stand-ins for those words. Returns the copy's size, and how many it has."""
    at = copied = size = replaced = 0
    while at < len(data):
        byte = byte_at(data, at)
        if byte == _QUOTE:  # Strings end as in `_scan_lines`, whose count sized `out`.
            at += 1
            while byte_at(data, at) != _QUOTE and byte_at(data, at) != _LF:
                at += 1 + (byte_at(data, at) == _BACKSLASH and byte_at(data, at + 1) != _LF)
        elif byte in (_UPPER_I, _UPPER_N) and at and not _DOT <= byte_at(data, at - 1) <= _NINE:
            word = np.int64(word_at(data, at, min(8, len(data) - at)))
            length = 8 if word == _INFINITY else 3
            if (length == 8 or word & 0xFFFFFF in (_INF, _NAN)) and at + length < len(data):
                stand_in = _STAND_IN_TEXT[int(byte == _UPPER_I)]
                size = copy_bytes(data, copied, out, size, at - copied)
                size = copy_bytes(stand_in, 0, out, size, len(stand_in))
                at, copied, replaced = at + length - 1, at + length, replaced + 1
        at += 1
    return copy_bytes(data, copied, out, size, len(data) - copied), replaced


def without_stand_ins(column: pa.Array) -> tuple[pa.Array, int]:
    """The column without stand-ins, and how many it had."""
    if is_list(column.type):
        lengths, values = list_parts(column)
        values, count = without_stand_ins(values)
        return list_array(offsets_of(lengths), values, validity(column)), count
    numbers = as_floats(column)
    is_nan, is_infinite = (np.abs(numbers) == float(text) for text in _STAND_INS)
    numbers[is_nan], numbers[is_infinite] = np.nan, np.copysign(np.inf, numbers[is_infinite])
    buffers = [bitmap(validity(column)), pa.py_buffer(numbers)]
    return pa.Array.from_buffers(column.type, len(column), buffers), int(
        (is_nan | is_infinite).sum()
    )
