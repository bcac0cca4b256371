"""Splits text into tokens. A transform graph does the same with the patterns here."""

import unicodedata
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.engine.kernels.buffers import (
    binary_array,
    binary_parts,
    byte_at,
    copy_bytes,
    scratch,
    validity,
)
from fullcount.engine.kernels.columns import is_present
from fullcount.engine.kernels.compiler import kernel

# The scripts that put no spaces between words: Thai and Lao, Tibetan, Myanmar, Khmer, kana, Han,
# half-width kana, and the rarer Han.
_UNSPACED_CODES = (
    *((0x0E00, 0x0EFF), (0x0F00, 0x0FFF), (0x1000, 0x109F), (0x1780, 0x17FF), (0x3040, 0x30FF)),
    *((0x3400, 0x9FFF), (0xF900, 0xFAFF), (0xFF66, 0xFF9F), (0x20000, 0x3FFFF)),
)
UNSPACED = "[" + "".join(f"{chr(low)}-{chr(high)}" for low, high in _UNSPACED_CODES) + "]"
# Between words: anything but letters, digits and the marks that go on letters.
BETWEEN_WORDS = r"[^\pL\pN\pM]+"
# Replacements that leave plain spaces between tokens. A symbol loses its variation marks, and is
# defined by what it is not, so that an emoji newer than the library is one too.
SPACING = {r"[\pZ\p{Cc}\p{Cf}]": " ", rf"([^\pL\pN\pM ])\pM*|({UNSPACED}\pM*)": r" \1\2 "}

# A character's kind, to which the last is added in a script without spaces.
_SYMBOL, _SPACE, _LETTER, _MARK, _IS_UNSPACED = 0, 1, 2, 3, 4
_KINDS = {"L": _LETTER, "N": _LETTER, "M": _MARK, "Z": _SPACE, "Cc": _SPACE, "Cf": _SPACE}


def words_in(text: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Every word in lower case, and the position of the text that it is in."""
    pieces = pc.split_pattern_regex(pc.utf8_lower(text), BETWEEN_WORDS)
    words, row_ids = pieces.flatten(), pc.list_parent_indices(pieces).to_numpy()
    is_word = is_present(words)
    return words.filter(pa.array(is_word)), row_ids[is_word]


def tokens_in(text: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """As `words_in`, with each symbol too. Text without spaces gives letters and their pairs."""
    offsets, data = binary_parts(lowered := pc.utf8_lower(text))
    column = data, offsets, validity(lowered), _character_kinds()
    count, size = _split(
        *column, np.empty(0, np.int64), np.empty(0, np.int64), scratch(0, np.uint8)
    )
    row_ids, bounds = scratch(count, np.int64), scratch(count + 1, np.int64)
    _split(*column, row_ids, bounds, letters := scratch(size, np.uint8))
    return binary_array(pa.large_string(), bounds, letters), row_ids


@cache
def _character_kinds() -> np.ndarray:
    codes = np.r_[0:0x20000, 0xE0000:0xE01F0]  # The other planes hold only Han, or nothing.
    categories = list(map(unicodedata.category, map(chr, codes.tolist())))
    kind_of = {name: _KINDS.get(name, _KINDS.get(name[0], _SYMBOL)) for name in set(categories)}
    kinds = np.full(0x110000, _SYMBOL, np.uint8)
    kinds[codes], kinds[0x20000:0x40000] = [kind_of[name] for name in categories], _LETTER
    for low, high in _UNSPACED_CODES:
        kinds[low : high + 1] += _IS_UNSPACED
    return kinds


@kernel
def _character(data: np.ndarray, at: int, kinds: np.ndarray) -> tuple[Any, int]:
    """The kind of the character that starts here in valid UTF-8, and where it ends."""
    code, size = byte_at(data, at), 1
    if code >= 0x80:
        size = 2 + (code >= 0xE0) + (code >= 0xF0)
        code &= 0x7F >> size
        for place in range(at + 1, at + size):
            code = code << 6 | byte_at(data, place) & 0x3F
    return np.int64(kinds[min(code, len(kinds) - 1)]), at + size


@kernel
def _split(
    data: np.ndarray,
    offsets: np.ndarray,
    valid: np.ndarray,
    kinds: np.ndarray,
    row_ids: np.ndarray,
    bounds: np.ndarray,
    letters: np.ndarray,
) -> tuple[int, int]:
    """Returns the number of tokens and of their bytes. It writes them if there are `bounds`."""
    count = size = 0
    bounds[:1] = 0
    for row in range(len(valid)):
        at, last = offsets[row], offsets[row + 1] if valid[row] else 0
        before = before_end = at  # The last token, if it can start a pair.
        while at < last:
            start = at
            first, at = _character(data, at, kinds)
            if first == _SPACE:
                continue
            end, is_word = at, first in (_LETTER, _MARK)
            while at < last:
                kind, after = _character(data, at, kinds)
                if not (kind in (_LETTER, _MARK) if is_word else kind % _IS_UNSPACED == _MARK):
                    break
                at = after
            end = end if first % _IS_UNSPACED == _SYMBOL else at
            for is_pair in range(1 + (first >= _IS_UNSPACED and before < before_end)):
                prefix = is_pair * (before_end - before)
                if len(bounds):
                    middle = copy_bytes(data, before, letters, size, prefix)
                    bounds[count + 1] = copy_bytes(data, start, letters, middle, end - start)
                    row_ids[count] = row
                count, size = count + 1, size + prefix + end - start
            before, before_end = start, end if first >= _IS_UNSPACED else start
    return count, size
