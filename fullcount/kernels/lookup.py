"""Finds each value's position in a list of distinct texts."""

import numpy as np
import pyarrow as pa

from fullcount.kernels import buffers
from fullcount.kernels.compiler import kernel, prefetch
from fullcount.kernels.slots import (
    AHEAD,
    KEY,
    LONG,
    ONE,
    RUN,
    SIZE_BITS,
    SIZE_MASK,
    SLOT_BYTES,
    SMALL_SLOTS,
    TAG,
    free_slots,
    home,
    is_stored,
    line_up,
)

# The most that the table and the bounds take for each token, beside its letters.
BYTES_PER_TOKEN = 4 * SLOT_BYTES + 8


class TextIndex:
    """Threads may share one."""

    def __init__(self, tokens: pa.Array) -> None:
        self._bounds, self._letters = buffers.binary_parts(tokens)
        # A small table can afford to be emptier, so that fewer look-ups try a second slot.
        least = max(16, 2 * len(tokens), min(8 * len(tokens), SMALL_SLOTS // 16))
        self._slots = free_slots(1 << (least - 1).bit_length())
        _insert(self._letters, self._bounds, buffers.validity(tokens), _new_run(), self._slots)

    def __call__(self, values: pa.Array) -> np.ndarray:
        """-1 for a null, and for a value that is no token."""
        (offsets, data), found = (
            buffers.binary_parts(values),
            buffers.scratch(len(values), np.int64),
        )
        table = self._slots, self._bounds, self._letters
        _find(data, offsets, buffers.validity(values), _new_run(), *table, found)
        return found


def _new_run() -> np.ndarray:
    return np.zeros((RUN + AHEAD, 2), np.uint64)


@kernel
def _insert(
    data: np.ndarray, offsets: np.ndarray, valid: np.ndarray, run: np.ndarray, slots: np.ndarray
) -> None:
    for first in range(0, len(valid), RUN):
        for index in range(line_up(data, offsets, valid, first, min(first + RUN, len(valid)), run)):
            slot = home(run[index, KEY], slots)
            while slots[slot, TAG]:
                slot = (slot + ONE) & np.uint64(len(slots) - 1)
            slots[slot, KEY], slots[slot, TAG] = run[index, KEY], run[index, TAG]


@kernel
def _find(
    data: np.ndarray,
    offsets: np.ndarray,
    valid: np.ndarray,
    run: np.ndarray,
    slots: np.ndarray,
    bounds: np.ndarray,
    letters: np.ndarray,
    found: np.ndarray,
) -> None:
    for row in range(len(found)):
        found[row] = -1
    for first in range(0, len(valid), RUN):
        for index in range(line_up(data, offsets, valid, first, min(first + RUN, len(valid)), run)):
            prefetch(slots, np.int64(home(run[np.uint64(index + AHEAD), KEY], slots)) * SLOT_BYTES)
            key, waiting = run[np.uint64(index), KEY], run[np.uint64(index), TAG]
            own, size, slot = waiting >> SIZE_BITS, waiting & SIZE_MASK, home(key, slots)
            while slots[slot, TAG]:
                tag = slots[slot, TAG]
                if not (slots[slot, KEY] ^ key) | ((tag ^ waiting) & SIZE_MASK) and (
                    size != LONG
                    or is_stored(
                        data, offsets[own], offsets[own + ONE] - offsets[own], tag, bounds, letters
                    )
                ):
                    found[own] = np.int64(tag >> SIZE_BITS)
                    break
                slot = (slot + ONE) & np.uint64(len(slots) - 1)
