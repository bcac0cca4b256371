"""The keys under which spellings of one value meet.

A tidy key disregards padding and Unicode normal forms. A loose key also disregards letter case,
and the zeros that a number can be written with. Both map each character by itself, so that a
transform graph can do the same with a table.
"""

import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.engine.kernels.buffers import binary_array, binary_parts, scratch, validity
from fullcount.engine.kernels.columns import as_floats, cast
from fullcount.engine.kernels.compiler import kernel
from fullcount.features.columns import LINE_BREAKS

# The loose key of a number.
NUMBER_KEY = r"^-?\d+(\.\d+)?$"
_INVISIBLE = "\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}\N{WORD JOINER}\N{SOFT HYPHEN}"
# Turkish pairs these with plain letters in the other case.
_TURKISH_I = "\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}\N{LATIN SMALL LETTER DOTLESS I}"
_CACHED_CODES = 2**16
_TAB, _LINE_FEED, _RETURN, _SPACE, _PLUS, _MINUS, _POINT = b"\t\n\r +-."
_ZERO, _NINE, _UPPER_A, _UPPER_Z, _LOWER_A = b"09AZa"


def character_key(character: str, is_loose: bool) -> str:
    if character.isspace() or character in LINE_BREAKS.values():
        return " "
    if character in _INVISIBLE:
        return ""
    if is_loose and character in _TURKISH_I:
        return "i"
    decomposed = unicodedata.normalize("NFKD", character)
    return unicodedata.normalize("NFKD", decomposed.casefold()) if is_loose else decomposed


class _Translation(dict[int, str]):
    """`character_key` for `str.translate`. Line feeds stay, to separate tokens."""

    def __init__(self, is_loose: bool) -> None:
        super().__init__({_LINE_FEED: "\n"})
        self._is_loose = is_loose

    def __missing__(self, code: int) -> str:
        key = character_key(chr(code), self._is_loose)
        return self.setdefault(code, key) if code < _CACHED_CODES else key


_TRANSLATIONS = {is_loose: _Translation(is_loose) for is_loose in (False, True)}


def text_key(text: str, is_loose: bool) -> str:
    """The key of one text, with its numbers as they are written."""
    return " ".join(text.translate(_TRANSLATIONS[is_loose]).split())


def token_keys(tokens: pa.Array, is_loose: bool) -> pa.Array:
    """Each token's key, as bytes. It is empty for a null or a blank."""
    offsets, data = binary_parts(tokens)
    if data[offsets[0] : offsets[-1]].max(initial=0) < 0x80:
        return _ascii_keys(tokens, is_loose)
    encoded = cast(tokens, pa.large_binary()).fill_null(b"").dictionary_encode()
    # The distinct tokens pass through Python as one text, with a line for each.
    offsets, data = binary_parts(_ascii_keys(encoded.dictionary, is_loose=False))
    text = np.insert(data[: offsets[-1]], offsets[1:], _LINE_FEED).tobytes()
    translated = text.decode(errors="replace").translate(_TRANSLATIONS[is_loose]).encode()
    return _ascii_keys(lines_of(np.frombuffer(translated, np.uint8)), is_loose).take(
        encoded.indices
    )


def spelled_numbers(tokens: pa.Array) -> np.ndarray:
    """The number that each token spells in plain digits, or NaN."""
    keys = token_keys(tokens, is_loose=True)
    return as_floats(pc.if_else(pc.match_substring_regex(keys, NUMBER_KEY), keys, None))


def lines_of(text: np.ndarray) -> pa.Array:
    """The lines in these bytes, each of which ends in a line feed."""
    ends = np.flatnonzero(text == _LINE_FEED)
    offsets = np.append(0, ends - np.arange(len(ends)))
    return binary_array(pa.large_binary(), offsets, text[text != _LINE_FEED])


def _ascii_keys(tokens: pa.Array, is_loose: bool) -> pa.Array:
    """Keys in which every character beyond ASCII is left as it is."""
    offsets, data = binary_parts(tokens)
    bounds, letters = scratch(len(offsets), np.int64), scratch(offsets[-1] - offsets[0], np.uint8)
    _write_keys(data, offsets, validity(tokens), is_loose, bounds, letters)
    return binary_array(pa.large_binary(), bounds, letters)


@kernel
def _write_keys(
    data: np.ndarray,
    offsets: np.ndarray,
    valid: np.ndarray,
    is_loose: bool,
    bounds: np.ndarray,
    letters: np.ndarray,
) -> None:
    bounds[0] = at = 0
    for row in range(len(valid)):
        end = offsets[row + 1] if valid[row] else 0
        bounds[row + 1] = at = write_ascii_key(data, offsets[row], end, is_loose, letters, at)


@kernel
def write_ascii_key(
    data: np.ndarray, first: int, end: int, is_loose: bool, letters: np.ndarray, at: int
) -> int:
    """Writes one token's key from `at` on, and returns where it ends."""
    start, follows_space = at, False
    for place in range(first, end):
        byte = np.int64(data[np.uint64(place)])
        if byte == _SPACE or _TAB <= byte <= _RETURN:
            follows_space = at > start
            continue
        if follows_space:
            letters[np.uint64(at)], at, follows_space = _SPACE, at + 1, False
        is_capital = is_loose & (byte >= _UPPER_A) & (byte <= _UPPER_Z)
        letters[np.uint64(at)], at = byte + is_capital * (_LOWER_A - _UPPER_A), at + 1
    return _shorten_number(letters, start, at) if is_loose else at


@kernel
def _shorten_number(letters: np.ndarray, start: int, end: int) -> int:
    """If the letters spell a number, drops its plus and its idle zeros. Returns its new end."""
    if start == end:
        return end
    is_negative = letters[start] == _MINUS
    first, point = start + (is_negative or letters[start] == _PLUS), end
    for at in range(first, end):
        if letters[at] == _POINT and point == end:
            point = at
        elif not _ZERO <= letters[at] <= _NINE:
            return end
    if point == first:
        return end
    while first + 1 < point and letters[first] == _ZERO:
        first += 1
    while end > point and (letters[end - 1] == _ZERO or end - 1 == point):
        end -= 1
    start += is_negative
    for at in range(end - first):
        letters[start + at] = letters[first + at]
    return start + end - first
