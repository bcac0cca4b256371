"""Finds a token in a vocabulary as a person would: as it is written, or else by its keys."""

import string
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.engine.kernels.buffers import binary_parts, byte_at, validity
from fullcount.engine.kernels.columns import wrapped
from fullcount.engine.kernels.compiler import kernel
from fullcount.engine.kernels.hash_table import Table, TextIndex, count_values, position_in
from fullcount.features.token_keys import token_keys, write_ascii_key

UNKNOWN, AMBIGUOUS = -1, -2
# Only this many of the commonest tokens get aliases, which bounds their time and memory.
_MOST_ALIASES = 2**18
_KEY_BYTES = 256
_UNDECODABLE = "\N{REPLACEMENT CHARACTER}"
_SMALL_LETTER, _CHANGED_IN_KEYS, _BEYOND_ASCII = 1, 2, 4
_BYTE_CLASSES = np.zeros(256, np.uint8)
_BYTE_CLASSES[list(string.ascii_lowercase.encode())] = _SMALL_LETTER
_BYTE_CLASSES[list(f"{string.ascii_uppercase}{string.whitespace}".encode())] = _CHANGED_IN_KEYS
_BYTE_CLASSES[0x80:] = _BEYOND_ASCII


class Aliases:
    """The keys of a vocabulary's tokens. A token that is its own key needs no entry.

    Attributes:
        owners: For each of `keys`, the position of the token that has it, or AMBIGUOUS.
    """

    def __init__(self, tokens: pa.Array, exact: TextIndex, is_loose: bool) -> None:
        keys = token_keys(tokens := tokens[:_MOST_ALIASES], is_loose)
        is_alias = pc.and_not(pc.not_equal(keys, tokens), pc.match_substring(keys, _UNDECODABLE))
        (positions,) = is_alias.to_numpy(zero_copy_only=False).nonzero()
        keys = keys.take(wrapped(positions))
        self.keys, counts = count_values([keys])
        self.index, self._exact = TextIndex(self.keys), exact
        self.owners = np.empty(len(self.keys), np.int64)
        self.owners[self.index(keys)] = positions
        self.owners[(counts > 1) | (exact(self.keys) >= 0)] = AMBIGUOUS

    def __call__(self, keys: pa.Array) -> np.ndarray:
        """The position of the one token with each key, or else UNKNOWN or AMBIGUOUS."""
        if not len(self.owners):
            return self._exact(keys)
        entries = self.index(keys)
        return np.where(entries >= 0, self.owners[entries], self._exact(keys))


class Matcher:
    """A loaded vocabulary. Its aliases are made when a value first needs them."""

    def __init__(self, tokens: pa.Array) -> None:
        self.tokens, self._exact = tokens, TextIndex(tokens)

    @cached_property
    def loose(self) -> Aliases:
        return Aliases(self.tokens, self._exact, is_loose=True)

    @cached_property
    def tidy(self) -> Aliases:
        return Aliases(self.tokens, self._exact, is_loose=False)

    def __call__(self, values: pa.Array, loosely: bool, unseen: int) -> np.ndarray:
        """Each value's position: -1 if it is missing or blank, and `unseen` if it has none."""
        (offsets, data), valid = binary_parts(values), validity(values)
        positions = self._exact.find(offsets, data, valid)
        if not len(misses := np.flatnonzero((positions < 0) & valid)):
            return positions
        if not loosely:
            positions[misses] = unseen
            return positions
        tables = self._exact.table, self.loose.index.table, self.loose.owners
        key = np.empty(_KEY_BYTES, np.uint8)
        if left := _match_ascii(data, offsets, misses, *tables, unseen, key, positions):
            positions[misses[:left]] = self._near(_taken(values, misses[:left]), unseen)
        return positions

    def _near(self, values: pa.Array, unseen: int) -> np.ndarray:
        positions = self.loose(keys := token_keys(values, is_loose=True))
        if len(unclear := np.flatnonzero(positions == AMBIGUOUS)):
            positions[unclear] = self.tidy(token_keys(_taken(values, unclear), False))
        positions[positions < 0] = unseen
        positions[np.diff(binary_parts(keys)[0]) == 0] = -1
        return positions


@kernel
def _match_ascii(
    data: np.ndarray,
    offsets: np.ndarray,
    rows: np.ndarray,
    tokens: Table,
    aliases: Table,
    owners: np.ndarray,
    unseen: int,
    key: np.ndarray,
    positions: np.ndarray,
) -> int:
    """As `_near` does, in half the time, for ASCII values that fit `key` and are not ambiguous.

    The other `rows` move to the start of that array. Returns how many they are.
    """
    left = 0
    for row in rows:
        start, size = offsets[row], offsets[row + 1] - offsets[row]
        classes, found = 0, AMBIGUOUS
        for at in range(start, start + size):
            classes |= _BYTE_CLASSES[byte_at(data, at)]
        if classes == _SMALL_LETTER:  # It is its own key, and is known to be no token.
            entry = position_in(aliases, data, start, size)
            found = owners[entry] if entry >= 0 else UNKNOWN
        elif size <= len(key) and not classes & _BEYOND_ASCII:
            length = write_ascii_key(data, start, start + size, True, key, 0)
            if not length:
                continue
            entry = position_in(aliases, key, 0, length)
            found = owners[entry] if entry >= 0 else position_in(tokens, key, 0, length)
        positions[row], rows[left] = unseen if found == UNKNOWN else found, row
        left += found == AMBIGUOUS
    return left


def _taken(values: pa.Array, rows: np.ndarray) -> pa.Array:
    return values if len(rows) == len(values) else values.take(wrapped(rows))
