"""Hashes of values that no library upgrade, file format or widened type changes.

They decide which split a row is in, so they are part of the stored format: tests pin them.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from fullcount.engine.kernels import buffers, numbers
from fullcount.engine.kernels.columns import (
    MAX_EXACT_FLOAT,
    cast,
    is_bytes,
    is_list,
    is_present,
    is_text,
    list_parts,
    value_type,
)
from fullcount.engine.kernels.compiler import kernel

_MISSING = np.uint64(0)
_SPACE = ord(" ")
_FNV_START, _FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)
# 2**64 over the golden ratio: SplitMix64's increment, and a multiplier that spreads numbers.
GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_CELLS_AT_ONCE = 2**16
_JOINABLE = {kind.id for kind in (pa.int64(), pa.float64(), pa.string())}


def hash_bytes(array: pa.Array) -> np.ndarray:
    """A 64-bit hash of each element of a text or binary array."""
    offsets, data = buffers.binary_parts(array)
    hashes = np.empty(len(array), np.uint64)
    _hash_all(data, offsets, hashes)
    return hashes


def hash_rows(batch: pa.RecordBatch, besides: Collection[str] = ()) -> np.ndarray:
    """A hash of each row's names and values. Column order and missing cells play no part."""
    total, columns = np.zeros(batch.num_rows, np.uint64), batch.columns
    names = hash_bytes(pa.array(batch.schema.names, pa.string()))
    for group in _hashed_together(batch, besides):
        cells = pa.concat_arrays([columns[at] for at in group]) if group[1:] else columns[group[0]]
        _add_cells(hash_cells(cells).reshape(len(group), len(total)), names[group], total)
    return total


def _hashed_together(batch: pa.RecordBatch, besides: Collection[str]) -> Iterator[list[int]]:
    """Short columns of one type, since each call takes turns at the GIL with the other threads."""
    by_type, size = defaultdict(list), max(1, _CELLS_AT_ONCE // max(1, batch.num_rows))
    for at, (name, kind) in enumerate(zip(batch.schema.names, batch.schema.types, strict=True)):
        if name not in besides:
            by_type[kind.id if kind.id in _JOINABLE else -1 - at].append(at)
    for places in by_type.values():
        yield from (places[first : first + size] for first in range(0, len(places), size))


def hash_keys(column: pa.Array) -> np.ndarray:
    """Like `hash_cells`, but text that only spells a missing value, as NA does, is a key too."""
    hashes, kind = hash_cells(column), value_type(column.type)
    if (is_text(kind) or is_bytes(kind)) and not hashes.all():
        rows = np.flatnonzero(hashes == 0)
        lengths, words = list_parts(column.take(rows))
        words = pc.replace_substring(words, " ", "")
        spelled = np.zeros(len(rows), np.uint64)
        _fold_lists(hash_bytes(words) * is_present(words), buffers.offsets_of(lengths), spelled)
        hashes[rows] = spelled
    return hashes


def hash_copies(hashes: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """A hash for each row that has `ranks` copies before it. The first keeps its own."""
    later = mix.py_func(hashes + ranks.astype(np.uint64) * GOLDEN_GAMMA)  # type: ignore[attr-defined]
    return np.where(ranks == 0, hashes, later)


def hash_cells(column: pa.Array) -> np.ndarray:
    """A hash of each cell, 0 if it is missing. 7, 7.0, "7" and [7] are all the same."""
    if not is_list(column.type):
        hashes = _hash_values(column)
        return (
            np.multiply(hashes, buffers.validity(column), hashes) if column.null_count else hashes
        )
    lengths, values = list_parts(column)
    hashes = np.zeros(len(column), np.uint64)
    _fold_lists(hash_cells(values), buffers.offsets_of(lengths), hashes)
    return hashes


def _hash_values(values: pa.Array) -> np.ndarray:
    kind = values.type
    if values.null_count == len(values):
        return np.zeros(len(values), np.uint64)
    if is_text(kind) or is_bytes(kind):
        return _hash_text(values)
    if types.is_timestamp(kind):
        return _hash_text(cast(values.cast(pa.timestamp("us", kind.tz), safe=False), pa.string()))
    if types.is_boolean(kind) or types.is_duration(kind):
        return _hash_values(values.cast(pa.int64()))
    if types.is_floating(kind):
        return _hash_doubles(cast(values, pa.float64()).to_numpy(zero_copy_only=False))
    if not types.is_integer(kind):
        return _hash_text(cast(values, pa.string()))
    hashes = np.empty(len(values), np.uint64)
    integers = buffers.words_of(values.cast(pa.int64(), safe=False))
    if _mix_integers(integers, hashes) or kind == pa.uint64():  # Whose largest have wrapped.
        doubles = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        large = np.flatnonzero(np.abs(doubles) >= MAX_EXACT_FLOAT)
        hashes[large] = _hash_text(values.take(large).cast(pa.string()))
    return hashes


def _hash_doubles(doubles: np.ndarray) -> np.ndarray:
    doubles = doubles + 0.0  # Turns -0.0 into 0.0.
    hashes = np.empty(len(doubles), np.uint64)
    _mix_doubles(doubles, doubles.view(np.uint64), hashes)
    return hashes


def _hash_text(values: pa.Array) -> np.ndarray:
    """Text that spells a number, or a missing value, hashes as it did before its column widened."""
    offsets, data = buffers.binary_parts(values)
    hashes = np.empty(len(values), np.uint64)
    numeric = np.empty(len(values), np.int64)
    digits = np.empty(offsets[-1] - offsets[0], np.uint8)
    bounds = np.zeros(len(values) + 1, np.int64)
    nulls = numbers.spellings(numbers.DEFAULT_NULLS)
    if count := _hash_words(data, offsets, nulls, hashes, numeric, digits, bounds):
        doubles = buffers.binary_array(pa.large_string(), bounds[: count + 1], digits).cast(
            pa.float64()
        )
        hashes[numeric[:count]] = _hash_doubles(doubles.to_numpy())
    return hashes


@kernel
def mix(value: Any) -> Any:
    """SplitMix64's output function."""
    value += GOLDEN_GAMMA
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@kernel
def _hash_span(data: np.ndarray, start: int, end: int) -> Any:
    """FNV-1a, mixed, and the classes of the bytes it passed."""
    state, classes = _FNV_START, 0
    for at in range(start, end):
        state = (state ^ np.uint64(buffers.byte_at(data, at))) * _FNV_PRIME
        classes |= numbers.BYTE_CLASSES[buffers.byte_at(data, at)]
    return mix(state), classes


@kernel
def _hash_all(data: np.ndarray, offsets: np.ndarray, hashes: np.ndarray) -> None:
    for index in range(len(hashes)):
        hashes[index] = _hash_span(data, offsets[index], offsets[index + 1])[0]


@kernel
def _hash_evident_words(
    data: np.ndarray, offsets: np.ndarray, nulls: numbers.Spellings, index: int, hashes: np.ndarray
) -> int:
    """The tight loop. It stops at a cell that is padded, or may be a number or a null spelling."""
    while index < len(hashes):
        start, end = offsets[np.uint64(index)], offsets[np.uint64(index + 1)]
        hashed = _MISSING
        if start < end:
            first, last = buffers.byte_at(data, start), buffers.byte_at(data, end - 1)
            hashed, classes = _hash_span(data, start, end)
            padded = (first == _SPACE) | (last == _SPACE)
            if (
                padded
                | numbers.may_be_spelled(first, end - start, nulls)
                | (not numbers.is_word(classes))
            ):
                break
        hashes[np.uint64(index)] = hashed
        index += 1
    return index


@kernel
def _hash_words(
    data: np.ndarray,
    offsets: np.ndarray,
    nulls: numbers.Spellings,
    hashes: np.ndarray,
    numeric: np.ndarray,
    digits: np.ndarray,
    bounds: np.ndarray,
) -> int:
    """Hashes words, and lists and normalises the cells that are numbers. Returns their count."""
    count, index = 0, -1
    while True:
        index = _hash_evident_words(data, offsets, nulls, index + 1, hashes)
        if index == len(hashes):
            return count
        start, end = numbers.strip(data, offsets[index], offsets[index + 1])
        if start == end or numbers.find_spelling(data, start, end, nulls):
            hashes[index] = _MISSING
            continue
        hashes[index], classes = _hash_span(data, start, end)
        if numbers.is_word(classes):
            continue
        for mark in (numbers.DOT, numbers.COMMA):
            if not numbers.classify(data, start, end, mark) & (numbers.TEXT | numbers.BEYOND_FLOAT):
                numeric[count] = index
                bounds[count + 1] = numbers.normalize(data, start, end, mark, digits, bounds[count])
                count += 1
                break


@kernel
def _mix_integers(integers: np.ndarray, hashes: np.ndarray) -> bool:
    """Hashes each as the equal double. Returns whether some may have none."""
    large: Any = False
    for index in range(len(hashes)):
        double = np.float64(integers[index])
        hashes[index] = mix(np.float64(double).view(np.uint64))
        large |= abs(double) >= MAX_EXACT_FLOAT
    return large


@kernel
def _mix_doubles(doubles: np.ndarray, bits: np.ndarray, hashes: np.ndarray) -> None:
    for index in range(len(hashes)):
        hashes[index] = _MISSING if np.isnan(doubles[index]) else mix(bits[index])


@kernel
def _fold_lists(values: np.ndarray, offsets: np.ndarray, hashes: np.ndarray) -> None:
    for row in range(len(hashes)):
        for index in range(offsets[row], offsets[row + 1]):
            hashes[row] = (
                values[index] if index == offsets[row] else mix(hashes[row]) ^ values[index]
            )


@kernel
def _add_cells(columns: np.ndarray, names: np.ndarray, total: np.ndarray) -> None:
    for column in range(len(names)):
        cells, name = columns[column], names[column]
        for row in range(len(total)):
            if cells[row] != _MISSING:
                total[row] += mix(cells[row] ^ name)
