"""Counts distinct values and looks up tokens, with one open-addressing hash table for text.

It is about twice as fast as Arrow's: a slot holds a short value itself, and slots are prefetched.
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
from fullcount.engine.kernels.hashing import GOLDEN_GAMMA, mix

# A value's key is its bytes, if it has up to eight, or else their hash. Its size is one more than
# its length, or _LONG. A slot has the key and a tag: 0 if the slot is free, or else the value's
# number and then four bits of size. A value waiting for its look-up has its row there instead.
_KEY, _TAG = range(2)
_SLOT_BYTES = 16
_LONG, _SIZE_BITS, _SIZE_MASK = np.uint64(10), np.uint64(4), np.uint64(15)
_ONE = np.uint64(1)
# How many values wait at once, and how far ahead of its look-up a slot is fetched.
_RUN, _AHEAD = 1024, 12
# Up to here the table grows fourfold, which saves rehashing. Beyond, memory matters more.
_SMALL_SLOTS = 2**19
_FIRST_SLOTS = 4 * _RUN
# Clearing and scanning this many counters takes less time than sorting or hashing a value.
_SPAN_PER_VALUE = 6
# The most that the table and the bounds take for each token, beside its letters.
BYTES_PER_TOKEN = 4 * _SLOT_BYTES + 8

# The slots, and the tokens' bounds and letters.
Table = tuple[np.ndarray, np.ndarray, np.ndarray]


def _empty_slots(count: int) -> np.ndarray:
    # NumPy asks for huge pages for a large array, which random access needs.
    allocate: Any = np.empty if count >= _SMALL_SLOTS else scratch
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
def _key_of(data: np.ndarray, start: int, length: int) -> tuple[Any, Any]:
    """A value's key and size."""
    if length <= 8:
        return buffers.word_at(data, start, length), np.uint64(length + 1)
    return _long_key(data, start, start + length), _LONG


@kernel
def _home(key: Any, slots: np.ndarray) -> Any:
    spread = (key ^ key >> np.uint64(29)) * GOLDEN_GAMMA
    return spread >> np.uint64(64 - lowest_bit(np.uint64(len(slots))))


@kernel
def _queue_keys(
    data: np.ndarray, offsets: np.ndarray, valid: np.ndarray, first: int, stop: int, run: np.ndarray
) -> Any:
    """Puts the keys of the valid rows in `run`, and returns their number."""
    queued = np.uint64(0)
    for row in range(np.uint64(first), np.uint64(stop)):
        key, size = _key_of(data, offsets[row], offsets[row + _ONE] - offsets[row])
        run[queued, _KEY], run[queued, _TAG] = key, row << _SIZE_BITS | size
        queued += np.uint64(valid[row])
    return np.int64(queued)


@kernel
def _look_ahead(run: np.ndarray, index: Any, slots: np.ndarray) -> tuple[Any, Any, Any]:
    """A waiting value's key, tag and first slot. Starts to fetch a later one's slot."""
    prefetch(slots, np.int64(_home(run[index + np.uint64(_AHEAD), _KEY], slots)) * _SLOT_BYTES)
    return run[index, _KEY], run[index, _TAG], _home(run[index, _KEY], slots)


@kernel
def _is_alike(slots: np.ndarray, slot: Any, key: Any, tag: Any) -> Any:
    """Whether the slot has this key and size, which for a short value means that it is the same."""
    return not (slots[slot, _KEY] ^ key) | ((slots[slot, _TAG] ^ tag) & _SIZE_MASK)


@kernel
def _is_stored(
    data: np.ndarray, start: int, length: int, number: Any, bounds: np.ndarray, letters: np.ndarray
) -> bool:
    """Whether a long value is the one with this number."""
    at = bounds[number]
    if bounds[number + _ONE] - at != length:
        return False
    for offset in range(0, length - 8, 8):
        if load_word(data, start + offset) != load_word(letters, at + offset):
            return False
    return load_word(data, start + length - 8) == load_word(letters, at + length - 8)


@kernel
def _slot_for(table: Table, key: Any, size: Any, data: np.ndarray, start: int, length: int) -> Any:
    """The slot that has a value, or else the free one that it would take."""
    slots, bounds, letters = table
    slot = _home(key, slots)
    while slots[slot, _TAG]:
        number = slots[slot, _TAG] >> _SIZE_BITS
        if _is_alike(slots, slot, key, size) and (
            size != _LONG or _is_stored(data, start, length, number, bounds, letters)
        ):
            break
        slot = (slot + _ONE) & np.uint64(len(slots) - 1)
    return slot


def count_values(
    chunks: Sequence[pa.Array], weights: Sequence[np.ndarray] | None = None, expected: int = 0
) -> tuple[pa.Array, np.ndarray]:
    """The distinct values in order of appearance, and each one's count or sum of weights.

    Text comes back as large binary, and its nulls are skipped. Other types must have no nulls.
    Totals are float64 for floating weights, and int64 otherwise. A guess at the number of distinct
    values, `expected`, saves growing the table.
    """
    floating = weights is not None and any(part.dtype.kind == "f" for part in weights)
    kind = np.float64 if floating else np.int64
    parts = weights and [np.ascontiguousarray(part, kind) for part in weights]
    if is_text(chunks[0].type) or is_bytes(chunks[0].type):
        return _count_text(chunks, parts, kind, expected)
    encoded = pc.dictionary_encode(pa.concat_arrays(chunks))
    totals = np.zeros(len(encoded.dictionary), kind)
    np.add.at(totals, encoded.indices.to_numpy(), np.concatenate(parts) if parts else 1)
    return encoded.dictionary, totals


def _count_text(
    chunks: Sequence[pa.Array], weights: Sequence[np.ndarray] | None, kind: type, expected: int
) -> tuple[pa.Array, np.ndarray]:
    parts = [buffers.binary_parts(chunk) for chunk in chunks]
    most = sum(map(len, chunks))
    bounds, totals = buffers.scratch(most + 1, np.int64), buffers.scratch(most, kind)
    letters = buffers.scratch(sum(int(offsets[-1] - offsets[0]) for offsets, _ in parts), np.uint8)
    slots, run = _empty_slots(max(_FIRST_SLOTS, 2 << expected.bit_length())), _new_run()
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
            slots, full = _empty_slots(len(slots) * (4 if len(slots) < _SMALL_SLOTS else 2)), slots
            _rehash(full, slots)
            del full
    del slots
    # Copied, to free the room that was kept in case every value was distinct.
    values = buffers.binary_array(pa.large_binary(), bounds[: distinct + 1], letters)
    return pa.concat_arrays([values]), totals[:distinct].copy()


@kernel
def _add_known(
    run: np.ndarray, queued: int, weights: np.ndarray, slots: np.ndarray, totals: np.ndarray
) -> Any:
    """Counts the short values that are in the first slot tried, without a branch.

    The others stay in `run`, in their order. Returns how many they are.
    """
    left = np.uint64(0)
    for index in range(np.uint64(queued)):
        key, waiting, slot = _look_ahead(run, index, slots)
        tag = slots[slot, _TAG]
        is_known = _is_alike(slots, slot, key, waiting) & (tag & _SIZE_MASK != _LONG)
        weight = weights[waiting >> _SIZE_BITS] if len(weights) else 1
        totals[tag >> _SIZE_BITS] += weight if is_known else 0
        run[left, _KEY], run[left, _TAG] = key, waiting
        left += np.uint64(not is_known)
    return left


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
        stop = min(first + _RUN, rows)
        queued = _queue_keys(data, offsets, valid, first, stop, run)
        for index in range(_add_known(run, queued, weights, slots, totals)):
            key, waiting = run[index, _KEY], run[index, _TAG]
            row, size = waiting >> _SIZE_BITS, waiting & _SIZE_MASK
            start, length = offsets[row], offsets[row + _ONE] - offsets[row]
            slot = _slot_for((slots, bounds, letters), key, size, data, start, length)
            number = slots[slot, _TAG] >> _SIZE_BITS
            if not slots[slot, _TAG]:
                number = np.uint64(distinct)
                slots[slot, _KEY], slots[slot, _TAG] = key, number << _SIZE_BITS | size
                bounds[number + _ONE] = buffers.copy_bytes(
                    data, start, letters, bounds[number], length
                )
                totals[number] = 0
                distinct += 1
            totals[number] += weights[row] if len(weights) else 1
        first = stop
    return first, distinct


@kernel
def _rehash(full: np.ndarray, slots: np.ndarray) -> None:
    for index in range(len(full)):
        if full[index, _TAG]:
            slot = _home(full[index, _KEY], slots)
            while slots[slot, _TAG]:
                slot = (slot + _ONE) & np.uint64(len(slots) - 1)
            slots[slot, _KEY], slots[slot, _TAG] = full[index, _KEY], full[index, _TAG]


def count_integers(
    numbers: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray] | None:
    """The sorted distinct values and their counts. None unless they are int64 in a small range."""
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
    (present,) = (totals != 0).nonzero()
    return present + lowest, totals[present]


@kernel
def _tally(numbers: np.ndarray, lowest: int, weights: np.ndarray, totals: np.ndarray) -> None:
    for row in range(len(numbers)):
        totals[np.uint64(numbers[row] - lowest)] += weights[row] if len(weights) else 1


class TextIndex:
    """Finds each value's position in a list of distinct tokens. Threads may share one.

    `table` has its arrays, for `position_in`.
    """

    def __init__(self, tokens: pa.Array) -> None:
        bounds, letters = buffers.binary_parts(tokens)
        # A small table can afford to be emptier, so that fewer look-ups try a second slot.
        least = max(16, 2 * len(tokens), min(8 * len(tokens), _SMALL_SLOTS // 16))
        # Not from the pool, where a table that outlasts its thread would pin all the pages near it.
        slots = np.zeros((1 << (least - 1).bit_length(), 2), np.uint64)
        _insert(letters, bounds, buffers.validity(tokens), _new_run(), slots)
        self.table: Table = slots, bounds, letters

    def __call__(self, values: pa.Array) -> np.ndarray:
        """Each value's position, or -1 for a null or an unknown value."""
        return self.find(*buffers.binary_parts(values), buffers.validity(values))

    def find(self, offsets: np.ndarray, data: np.ndarray, valid: np.ndarray) -> np.ndarray:
        positions = buffers.scratch(len(valid), np.int64)
        _find(data, offsets, valid, _new_run(), self.table, positions)
        return positions


def _new_run() -> np.ndarray:
    return np.zeros((_RUN + _AHEAD, 2), np.uint64)


@kernel
def _insert(
    data: np.ndarray, offsets: np.ndarray, valid: np.ndarray, run: np.ndarray, slots: np.ndarray
) -> None:
    for first in range(0, len(valid), _RUN):
        for index in range(
            _queue_keys(data, offsets, valid, first, min(first + _RUN, len(valid)), run)
        ):
            slot = _home(run[index, _KEY], slots)
            while slots[slot, _TAG]:
                slot = (slot + _ONE) & np.uint64(len(slots) - 1)
            slots[slot, _KEY], slots[slot, _TAG] = run[index, _KEY], run[index, _TAG]


@kernel
def _find(
    data: np.ndarray,
    offsets: np.ndarray,
    valid: np.ndarray,
    run: np.ndarray,
    table: Table,
    positions: np.ndarray,
) -> None:
    """All of a run's values try one slot before any tries the next, which needs no branch."""
    slots, bounds, letters = table
    for row in range(len(positions)):
        positions[row] = -1
    for first in range(0, len(valid), _RUN):
        stop, tried = min(first + _RUN, len(valid)), np.uint64(0)
        left = np.uint64(_queue_keys(data, offsets, valid, first, stop, run))
        while left:
            queued, left = left, np.uint64(0)
            for index in range(queued):
                key, waiting, home = _look_ahead(run, index, slots)
                slot = (home + tried) & np.uint64(len(slots) - 1)
                tag, is_found = slots[slot, _TAG], _is_alike(slots, slot, key, waiting)
                positions[waiting >> _SIZE_BITS] = (
                    np.int64(tag >> _SIZE_BITS) | np.int64(is_found) - 1
                )
                run[left, _KEY], run[left, _TAG] = key, waiting
                left += np.uint64((tag != 0) & (not is_found))
            tried += _ONE
        for at in range(np.uint64(first), np.uint64(stop)):  # Long values may share a key.
            start, length = offsets[at], offsets[at + _ONE] - offsets[at]
            if length <= 8 or positions[at] < 0:
                continue
            if not _is_stored(data, start, length, np.uint64(positions[at]), bounds, letters):
                positions[at] = position_in(table, data, start, length)


@kernel
def position_in(table: Table, data: np.ndarray, start: int, length: int) -> Any:
    """Of one value, or -1."""
    key, size = _key_of(data, start, length)
    tag = table[0][_slot_for(table, key, size, data, start, length), _TAG]
    return np.int64(tag >> _SIZE_BITS) if tag else -1
