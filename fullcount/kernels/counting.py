"""The distinct values of a column, and how often each occurs."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.kernels import buffers
from fullcount.kernels.columns import is_bytes, is_text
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
