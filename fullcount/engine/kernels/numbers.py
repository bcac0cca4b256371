"""Kernels that tell how a piece of text spells a number, or a missing value."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from fullcount.engine.kernels.buffers import byte_at, offsets_of, view, word_at
from fullcount.engine.kernels.compiler import kernel, load_word

# What a cell can be. A column's flags are the union of its cells'.
NUMBER = 1
TEXT = 2
FRACTION = 4
LEADING_ZERO = 8
BEYOND_FLOAT = 16  # A double would change its value.
BEYOND_INT = 32
DECIMAL_MARK = 64
GROUPED = 128  # Thousands are separated by the other mark.
SPACED = 256  # Thousands are separated by spaces or apostrophes.
BEYOND_FLOAT32 = 512  # More digits than a float32 is sure to keep.

DOT, COMMA = ord("."), ord(",")
# What programs write for a missing value, and then what people also write for other things.
PROGRAM_NULLS = ("NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NULL", "null", "Null", "\\N")
DEFAULT_NULLS = (
    *PROGRAM_NULLS,
    *("na", "None", "none", "-", "--", "?", ".", "\N{EN DASH}", "\N{EM DASH}"),
)
_ZERO, _NINE, _SPACE, _PLUS, _MINUS, _APOSTROPHE = b"09 +-'"
_EACH_BYTE = np.uint64(0x0101010101010101)
_INT64_LIMIT = np.frombuffer(b"9223372036854775807", np.uint8).copy()
_FLOAT_LIMIT = np.frombuffer(b"9007199254740992", np.uint8).copy()
_INFINITY = np.frombuffer(b"infinity", np.uint8).copy()
_NAN = np.frombuffer(b"nan", np.uint8).copy()

_DIGIT, _LETTER, _OTHER_LETTER, _SYMBOL = 1, 2, 4, 8
BYTE_CLASSES = np.full(256, _SYMBOL, np.uint8)
BYTE_CLASSES[list(b"0123456789")] = _DIGIT
BYTE_CLASSES[list(b"afintyAFINTY")] = _LETTER  # Those of "nan" and "infinity".
BYTE_CLASSES[list(b"bcdghjklmopqrsuvwxzBCDGHJKLMOPQRSUVWXZ")] = _OTHER_LETTER

Spellings = tuple[np.ndarray, np.ndarray, np.ndarray]


@cache
def spellings(words: Sequence[str]) -> Spellings:
    """Words for `find_spelling`: their bytes, their offsets, and their lengths by first byte."""
    encoded = [word.encode() for word in words]
    lengths = np.zeros(256, np.int64)
    for word in filter(None, encoded):
        lengths[word[0]] |= 1 << min(len(word), 62)
    return view(b"".join(encoded)), offsets_of(np.array(list(map(len, encoded)), int)), lengths


@kernel
def may_be_spelled(first_byte: int, length: int, words: Spellings) -> bool:
    return (words[2][np.uint64(first_byte)] >> min(length, 62)) & 1 != 0


@kernel
def find_spelling(data: np.ndarray, start: int, end: int, words: Spellings) -> int:
    """The bit of the word that equals this non-empty cell, or 0."""
    letters, offsets, _ = words
    if not may_be_spelled(byte_at(data, start), end - start, words):
        return 0
    for word in range(len(offsets) - 1):
        if offsets[word + 1] - offsets[word] == end - start:
            same = 0
            while same < end - start and data[start + same] == letters[offsets[word] + same]:
                same += 1
            if same == end - start:
                return 1 << word
    return 0


@kernel
def strip(data: np.ndarray, start: int, end: int) -> tuple[int, int]:
    while start < end and byte_at(data, start) == _SPACE:
        start += 1
    while start < end and byte_at(data, end - 1) == _SPACE:
        end -= 1
    return start, end


@kernel
def _is_digit(data: np.ndarray, at: int, end: int) -> bool:
    return at < end and _ZERO <= byte_at(data, at) <= _NINE


@kernel
def _is_three(data: np.ndarray, at: int, end: int, first: int, second: int, third: int) -> bool:
    return at + 3 <= end and data[at] == first and data[at + 1] == second and data[at + 2] == third


@kernel
def _sign_width(data: np.ndarray, at: int, end: int) -> int:
    if data[at] == _PLUS or data[at] == _MINUS:
        return 1
    return 3 if _is_three(data, at, end, 0xE2, 0x88, 0x92) else 0  # The typographic minus.


@kernel
def _space_width(data: np.ndarray, at: int, end: int) -> int:
    """The width of a space, no-break space, narrow space or apostrophe at `at`."""
    if data[at] == _SPACE or data[at] == _APOSTROPHE:
        return 1
    if at + 2 <= end and data[at] == 0xC2 and data[at + 1] == 0xA0:
        return 2
    wide = _is_three(data, at, end, 0xE2, 0x80, 0xAF) or _is_three(data, at, end, 0xE2, 0x80, 0x99)
    return 3 if wide else 0


@kernel
def _spells(data: np.ndarray, at: int, end: int, word: np.ndarray, length: int) -> bool:
    same = end - at == length
    for index in range(length if same else 0):
        same &= data[at + index] | 0x20 == word[index]
    return same


@kernel
def _exceeds(
    data: np.ndarray, at: int, end: int, digits: int, limit: np.ndarray, slack: int
) -> bool:
    """Whether the integer with this many significant digits is over `limit` plus `slack`."""
    if digits != len(limit):
        return digits > len(limit)
    digit = 0
    for position in range(at, end):
        if _is_digit(data, position, end) and (digit or data[position] != _ZERO):
            bound = limit[digit] + (slack if digit == digits - 1 else 0)
            if data[position] != bound:
                return data[position] > bound
            digit += 1
    return False


@kernel
def digits_in(word: Any, length: int) -> Any:
    """The value of a word's first `length` bytes, or -1 unless all are digits. No bytes are 0."""
    half = np.uint64(32 - 4 * length)  # A single shift by 64 is undefined.
    digits = (word ^ _EACH_BYTE * np.uint64(_ZERO)) << half << half
    if (digits | (digits + _EACH_BYTE * np.uint64(6))) & _EACH_BYTE * np.uint64(0xF0):
        return -1
    pairs = (digits * np.uint64(10) + (digits >> np.uint64(8))) & np.uint64(0x00FF00FF00FF00FF)
    fours = (pairs * np.uint64(100) + (pairs >> np.uint64(16))) & np.uint64(0x0000FFFF0000FFFF)
    return np.int64((fours * np.uint64(10_000) + (fours >> np.uint64(32))) & np.uint64(0xFFFFFFFF))


@kernel
def plain_digits(data: np.ndarray, start: int, end: int) -> int:
    """The value of one to sixteen digits with nothing else among them, or -1."""
    if 0 < end - start <= 8:
        return digits_in(word_at(data, start, end - start), end - start)
    if not 8 < end - start <= 16:
        return -1
    high = digits_in(load_word(data, start), end - start - 8)
    low = digits_in(load_word(data, end - 8), 8)
    return -1 if high < 0 or low < 0 else high * 10**8 + low


@kernel
def quick_flags(data: np.ndarray, start: int, end: int) -> int:
    """The flags of a short plain integer or an evident word, or 0 if `classify` has to tell."""
    length = end - start
    no_leading_zero = (length == 1) | (byte_at(data, start) != _ZERO)
    if length <= 15 and no_leading_zero and plain_digits(data, start, end) >= 0:
        return NUMBER | (BEYOND_FLOAT32 if length > 7 else 0)
    seen = 0
    for at in range(start, end):
        seen |= BYTE_CLASSES[byte_at(data, at)]
    return TEXT if is_word(seen) else 0


@kernel
def is_word(classes: int) -> bool:
    """Whether text with these BYTE_CLASSES cannot be a number."""
    return (classes & _OTHER_LETTER != 0) | (classes & (_DIGIT | _LETTER) == _DIGIT | _LETTER)


@kernel
def classify(data: np.ndarray, start: int, end: int, mark: int) -> int:
    """The flags of a non-empty, stripped cell, if `mark` is the decimal mark."""
    first = at = start + _sign_width(data, start, end)
    flags, digits, significant, run = NUMBER, 0, 0, 0
    while at < end:
        byte = byte_at(data, at)
        if _ZERO <= byte <= _NINE:
            significant += (significant > 0) | (byte != _ZERO)
            digits, run, at = digits + 1, run + 1, at + 1
            continue
        width = 1 if byte == DOT + COMMA - mark else _space_width(data, at, end)
        if not width:
            break
        is_group = run == 3 or (run == 2 and byte == COMMA)  # India writes 1,23,456.
        if not (is_group if digits > run else 0 < run <= 3 and data[first] != _ZERO):
            return TEXT
        flags |= GROUPED if byte == DOT + COMMA - mark else SPACED
        run, at = 0, at + width
    if flags != NUMBER and run != 3:
        return TEXT
    if digits > 1 and data[first] == _ZERO:
        flags |= LEADING_ZERO
    if at == end:
        flags |= BEYOND_FLOAT32 if significant > 7 else 0
        if _exceeds(data, first, end, significant, _FLOAT_LIMIT, 0):
            negative = int(first > start and data[start] != _PLUS)
            beyond = _exceeds(data, first, end, significant, _INT64_LIMIT, negative)
            flags |= BEYOND_FLOAT | (BEYOND_INT if beyond else 0)
        return flags if digits else TEXT
    if at == first and (
        _spells(data, at, end, _NAN, 3)
        or _spells(data, at, end, _INFINITY, 3)
        or _spells(data, at, end, _INFINITY, 8)
    ):
        return NUMBER | FRACTION
    if data[at] == mark:
        flags, at = flags | DECIMAL_MARK, at + 1
        while _is_digit(data, at, end):
            significant += (significant > 0) | (data[at] != _ZERO)
            digits, at = digits + 1, at + 1
    flags |= BEYOND_FLOAT32 if significant > 7 else 0
    if at + 1 < end and data[at] | 0x20 == ord("e"):
        at += 2 if data[at + 1] == _PLUS or data[at + 1] == _MINUS else 1
        if not _is_digit(data, at, end):
            return TEXT
        exponent = 0
        while _is_digit(data, at, end):
            exponent, at = min(10 * exponent + byte_at(data, at) - _ZERO, 9999), at + 1
        if exponent > 324:  # An identifier such as 12e4567.
            flags |= BEYOND_FLOAT
    return flags | FRACTION if digits and at == end else TEXT


@kernel
def normalize(data: np.ndarray, at: int, end: int, mark: int, out: np.ndarray, cursor: int) -> int:
    """Writes a cell that `classify` took for a number the way Arrow parses it."""
    width = _sign_width(data, at, end)
    if width and data[at] != _PLUS:
        out[cursor] = _MINUS
        cursor += 1
    for position in range(at + width, end):
        byte = byte_at(data, position)
        if (byte == mark) | (_ZERO <= byte < 0x80) | (byte == _MINUS):
            out[np.uint64(cursor)] = DOT if byte == mark else byte
            cursor += 1
    return cursor
