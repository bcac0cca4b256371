"""Groups texts that differ only in their digits, so that Python parses one of each group."""

import unicodedata
from collections.abc import Iterator
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.engine.kernels.buffers import binary_array, binary_parts, validity

_DIGITS_AS_ZERO = np.frombuffer(bytes.maketrans(b"123456789", b"0" * 9), np.uint8)
# The full-width forms of ASCII, and the signs that Arabic script and typesetters use in numbers.
_SIGNS = {chr(code + 0xFEE0): chr(code) for code in range(0x21, 0x7F)} | {
    "\N{ARABIC DECIMAL SEPARATOR}": ".",
    "\N{ARABIC THOUSANDS SEPARATOR}": ",",
    "\N{ARABIC PERCENT SIGN}": "%",
    "\N{MINUS SIGN}": "-",
    "\N{EN DASH}": "-",
}


def rows_by_shape(text: pa.Array) -> Iterator[np.ndarray]:
    """The rows of each shape, in ascending order. Nulls are in none."""
    offsets, data = binary_parts(text)
    zeroed = _DIGITS_AS_ZERO[data[offsets[0] : offsets[-1]]]
    shapes = binary_array(pa.large_binary(), offsets - offsets[0], zeroed).dictionary_encode()
    rows = np.flatnonzero(validity(text))
    numbers = shapes.indices.to_numpy()[rows]
    order = np.argsort(numbers, kind="stable")
    yield from filter(len, np.split(rows[order], np.flatnonzero(np.diff(numbers[order])) + 1))


def with_plain_digits(text: pa.Array) -> pa.Array:
    """The text without padding, and with ASCII for other scripts' digits, signs and spaces."""
    offsets, data = binary_parts(text)
    data = data[offsets[0] : offsets[-1]]
    if data.max(initial=0) > 0x7F:
        for character in set(str(data.data, "utf-8", "ignore")):
            if (plain := _plain(character)) != character:
                text = pc.replace_substring(text, character, plain)
    return pc.ascii_trim_whitespace(text)


@cache
def _plain(character: str) -> str:
    if unicodedata.category(character) == "Zs":
        return " "
    return str(unicodedata.decimal(character, _SIGNS.get(character, character)))
