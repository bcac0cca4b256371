"""The hash table for text that counting and looking up share.

It is several times faster than Arrow's: a slot holds a short value itself, and slots are fetched
from memory ahead of their use.

The distinct values of a column, and how often each occurs.

Finds each value's position in a list of distinct texts.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.engine.kernels import buffers
from fullcount.engine.kernels.buffers import scratch
from fullcount.engine.kernels.columns import is_bytes, is_text
from fullcount.engine.kernels.compiler import kernel, load_word, lowest_bit, prefetch
from fullcount.engine.kernels.hashing import mix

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


_FIRST_SLOTS = 4 * RUN
# Clearing and scanning this many counters takes less time than sorting or hashing a value.
_SPAN_PER_VALUE = 6


def count_values(
    chunks: Sequence[pa.Array], weights: Sequence[np.ndarray] | None = None
) -> tuple[pa.Array, np.ndarray]:
    """The distinct values in order of appearance, and each one's count or sum of weights.

    Text comes back as large binary, and its nulls are skipped. Other types must have no nulls.
    Totals are float64 for floating weights, and int64 otherwise.
    """
    floating = weights is not None and any(part.dtype.kind == "f" for part in weights)
    kind = np.float64 if floating else np.int64
    parts = weights and [np.ascontiguousarray(part, kind) for part in weights]
    if is_text(chunks[0].type) or is_bytes(chunks[0].type):
        return _count_text(chunks, parts, kind)
    encoded = pc.dictionary_encode(pa.concat_arrays(chunks))
    totals = np.zeros(len(encoded.dictionary), kind)
    np.add.at(totals, encoded.indices.to_numpy(), np.concatenate(parts) if parts else 1)
    return encoded.dictionary, totals


def _count_text(
    chunks: Sequence[pa.Array], weights: Sequence[np.ndarray] | None, kind: type
) -> tuple[pa.Array, np.ndarray]:
    parts = [buffers.binary_parts(chunk) for chunk in chunks]
    most = sum(map(len, chunks))
    bounds, totals = buffers.scratch(most + 1, np.int64), buffers.scratch(most, kind)
    letters = buffers.scratch(sum(int(offsets[-1] - offsets[0]) for offsets, _ in parts), np.uint8)
    slots, run = free_slots(_FIRST_SLOTS), np.zeros((RUN + AHEAD, 2), np.uint64)
    bounds[0] = distinct = 0
    for index, (offsets, data) in enumerate(parts):
        chunk, row = chunks[index], 0
        column = (
            data,
            offsets,
            buffers.validity(chunk),
            buffers.view(weights[index] if weights else None, kind),
        )
        while True:
            row, distinct = _count(*column, row, run, slots, bounds, letters, totals, distinct)
            if row == len(chunk):
                break
            slots, full = free_slots(len(slots) * (4 if len(slots) < SMALL_SLOTS else 2)), slots
            _rehash(full, slots)
            del full
    del slots
    # Copied, to free the room that was kept in case every value was distinct.
    values = buffers.binary_array(pa.large_binary(), bounds[: distinct + 1], letters)
    return pa.concat_arrays([values]), totals[:distinct].copy()


@kernel
def _add_known(
    run: np.ndarray,
    index: int,
    held: int,
    weights: np.ndarray,
    slots: np.ndarray,
    totals: np.ndarray,
) -> int:
    """The tight loop: goes on while values are short, and found in the first slot tried."""
    while index < held:
        prefetch(slots, np.int64(home(run[np.uint64(index + AHEAD), KEY], slots)) * SLOT_BYTES)
        key, waiting = run[np.uint64(index), KEY], run[np.uint64(index), TAG]
        slot = home(key, slots)
        tag = slots[slot, TAG]
        if (slots[slot, KEY] ^ key) | ((tag ^ waiting) & SIZE_MASK) or tag & SIZE_MASK == LONG:
            break
        totals[tag >> SIZE_BITS] += weights[waiting >> SIZE_BITS] if len(weights) else 1
        index += 1
    return index


@kernel
def _count(
    data: np.ndarray,
    offsets: np.ndarray,
    valid: np.ndarray,
    weights: np.ndarray,
    first: int,
    run: np.ndarray,
    slots: np.ndarray,
    bounds: np.ndarray,
    letters: np.ndarray,
    totals: np.ndarray,
    distinct: int,
) -> tuple[int, int]:
    """Adds rows from `first` until the table is half full. Returns the next row and `distinct`.

    With no `weights`, each row counts once.
    """
    rows = len(offsets) - 1
    while first < rows and 2 * distinct < len(slots):
        stop = min(first + RUN, rows)
        held, index = line_up(data, offsets, valid, first, stop, run), 0
        while True:
            index = _add_known(run, index, held, weights, slots, totals)
            if index == held:
                break
            key, waiting = run[np.uint64(index), KEY], run[np.uint64(index), TAG]
            row, size, slot = waiting >> SIZE_BITS, waiting & SIZE_MASK, home(key, slots)
            start, length = offsets[row], offsets[row + ONE] - offsets[row]
            while slots[slot, TAG] and not (
                slots[slot, KEY] == key
                and slots[slot, TAG] & SIZE_MASK == size
                and (
                    size != LONG
                    or is_stored(data, start, length, slots[slot, TAG], bounds, letters)
                )
            ):
                slot = (slot + ONE) & np.uint64(len(slots) - 1)
            number = slots[slot, TAG] >> SIZE_BITS
            if not slots[slot, TAG]:
                number = np.uint64(distinct)
                slots[slot, KEY], slots[slot, TAG] = key, number << SIZE_BITS | size
                bounds[number + ONE] = buffers.copy_bytes(
                    data, start, letters, bounds[number], length
                )
                totals[number] = 0
                distinct += 1
            totals[number] += weights[row] if len(weights) else 1
            index += 1
        first = stop
    return first, distinct


@kernel
def _rehash(full: np.ndarray, slots: np.ndarray) -> None:
    for index in range(len(full)):
        if full[index, TAG]:
            slot = home(full[index, KEY], slots)
            while slots[slot, TAG]:
                slot = (slot + ONE) & np.uint64(len(slots) - 1)
            slots[slot, KEY], slots[slot, TAG] = full[index, KEY], full[index, TAG]


def count_integers(
    numbers: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray] | None:
    """The distinct values in order, and their counts. None unless they are int64, and close."""
    if (
        numbers.dtype != np.int64
        or not len(numbers)
        or (weights is not None and weights.dtype != np.int64)
    ):
        return None
    lowest = int(numbers.min())
    if (span := int(numbers.max()) - lowest) > _SPAN_PER_VALUE * len(numbers):
        return None
    totals = buffers.scratch(span + 1, np.int64)
    totals.fill(0)
    _tally(buffers.view(numbers, np.int64), lowest, buffers.view(weights, np.int64), totals)
    (found,) = (totals != 0).nonzero()
    return found + lowest, totals[found]


@kernel
def _tally(numbers: np.ndarray, lowest: int, weights: np.ndarray, totals: np.ndarray) -> None:
    for row in range(len(numbers)):
        totals[np.uint64(numbers[row] - lowest)] += weights[row] if len(weights) else 1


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
