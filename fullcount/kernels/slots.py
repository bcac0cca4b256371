"""The hash table for text that counting and looking up share.

It is several times faster than Arrow's: a slot holds a short value itself, and slots are fetched
from memory ahead of their use.
"""

from typing import Any

import numpy as np

from fullcount.kernels import buffers
from fullcount.kernels.buffers import scratch
from fullcount.kernels.compiler import kernel, load_word, lowest_bit
from fullcount.kernels.hashing import mix

# A value's key is its bytes, if it has up to eight, or else their hash. Its size is one more than
# its length, or LONG. A slot has the key and a tag: 0 if the slot is free, or else the value's
# number and then four bits of size. A value waiting for its look-up has its row in that place.
KEY, TAG = range(2)
SLOT_BYTES = 16
LONG, SIZE_BITS, SIZE_MASK = np.uint64(10), np.uint64(4), np.uint64(15)
ONE = np.uint64(1)
# How many values wait at once, and how far ahead of its look-up a slot is fetched.
RUN, AHEAD = 1024, 12
# Up to here the table grows fourfold, which saves rehashing. Beyond, memory matters more.
SMALL_SLOTS = 2**19


def free_slots(count: int) -> np.ndarray:
    # NumPy asks for huge pages for a large array, which random access needs.
    allocate: Any = np.empty if count >= SMALL_SLOTS else scratch
    slots = allocate((count, 2), np.uint64)
    slots.fill(0)
    return slots


@kernel
def _long_key(data: np.ndarray, start: int, end: int) -> Any:
    key = np.uint64(end - start)
    for at in range(start, end - 8, 8):
        key = mix(key) ^ load_word(data, at)
    return mix(key) ^ load_word(data, end - 8)


@kernel
def home(key: Any, slots: np.ndarray) -> Any:
    spread = (key ^ key >> np.uint64(29)) * np.uint64(0x9E3779B97F4A7C15)
    return spread >> np.uint64(64 - lowest_bit(np.uint64(len(slots))))


@kernel
def line_up(
    data: np.ndarray, offsets: np.ndarray, valid: np.ndarray, first: int, stop: int, run: np.ndarray
) -> Any:
    """Puts the keys of the valid rows in `run`, and returns their number."""
    held = np.uint64(0)
    for row in range(np.uint64(first), np.uint64(stop)):
        start, length = offsets[row], offsets[row + ONE] - offsets[row]
        if length <= 8:
            key, size = buffers.word_at(data, start, length), np.uint64(length + 1)
        else:
            key, size = _long_key(data, start, start + length), LONG
        run[held, KEY], run[held, TAG] = key, row << SIZE_BITS | size
        held += np.uint64(valid[row])
    return np.int64(held)


@kernel
def is_stored(
    data: np.ndarray, start: int, length: int, tag: Any, bounds: np.ndarray, letters: np.ndarray
) -> bool:
    """Whether a long value is the one with this tag."""
    at = bounds[tag >> SIZE_BITS]
    if bounds[(tag >> SIZE_BITS) + ONE] - at != length:
        return False
    for offset in range(0, length - 8, 8):
        if load_word(data, start + offset) != load_word(letters, at + offset):
            return False
    return load_word(data, start + length - 8) == load_word(letters, at + length - 8)
