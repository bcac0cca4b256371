"""Packs each row's cells into one string of bytes, and back.

Rows are then partitioned, spilled and shuffled whole, at the cost of one column and not of each. A
cell is a byte for its length, and then its text or its number without the leading zero bytes.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from fullcount.engine.kernels.buffers import (
    binary_array,
    binary_parts,
    byte_at,
    copy_bytes,
    offsets_of,
    scratch,
    word_at,
)
from fullcount.engine.kernels.compiler import (
    array_at,
    kernel,
    leading_zeros,
    load_word,
    move,
    prefetch,
    store_word,
)

_PACKED = "\0packed"
# With fewer columns it saves nothing.
_FEWEST_COLUMNS = 4
# In place of a length: 255 for a null, and this before a length in eight bytes.
_LONG = 254
# Short cells are copied this many bytes at a time, so rows and columns end in as much padding.
_SLACK = 16
# A column's entry: a value's width or 0 for text, its first row, and where its buffers are.
_WIDTH, _FIRST, _BITS, _BITS_BYTES, _BOUNDS, _DATA, _DATA_BYTES = range(7)
# This many rows stay in the cache while each column in turn visits them. A word has a bit for each.
_TILE = 64
_MASKS = np.array([2 ** (8 * length) - 1 for length in range(9)], np.uint64)


class Packer:
    """For batches of one schema. Columns of other types stay beside the packed one."""

    def __init__(self, schema: pa.Schema) -> None:
        widths = {index: _width(kind) for index, kind in enumerate(schema.types)}
        self._widths = {index: width for index, width in widths.items() if width is not None}
        if len(self._widths) < _FEWEST_COLUMNS:
            self._widths = {}
        self._others = [index for index in widths if index not in self._widths]
        self._schema, self._types = schema, schema.types
        packed = [pa.field(_PACKED, pa.large_binary())] * bool(self._widths)
        self.schema = pa.schema([*packed, *map(schema.field, self._others)])

    def pack(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        if not self._widths:
            return batch
        columns, rows = batch.columns, batch.num_rows
        table = np.array([_entry(columns[index], width) for index, width in self._widths.items()])
        cursors = np.full(rows, _SLACK, np.int64)
        _measure_rows(table, cursors)
        offsets = offsets_of(cursors)
        data, cursors[:] = scratch(offsets[-1], np.uint8), offsets[:-1]
        _pack(table, cursors, data)
        arrays = [
            binary_array(pa.large_binary(), offsets, data),
            *(columns[index] for index in self._others),
        ]
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)

    def unpack(self, batch: pa.RecordBatch, most_bytes: int) -> Iterator[pa.RecordBatch]:
        """In equal slices of about `most_bytes` at most."""
        if not self._widths:
            yield batch
            return
        growth = sum(max(3, width - 1) for width in self._widths.values()) * batch.num_rows
        count = min(batch.num_rows, -(-(batch.nbytes + growth) // most_bytes))
        for number in range(count):
            first, end = (batch.num_rows * step // count for step in (number, number + 1))
            yield self._unpacked(batch.slice(first, end - first))

    def _unpacked(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        (offsets, data), rows = binary_parts(batch.column(0)), batch.num_rows
        widths = np.fromiter(self._widths.values(), np.int64)
        sizes, nulls = np.zeros((2, len(widths)), np.int64)
        _measure_columns(data, offsets[:-1].copy(), sizes, nulls)
        # Each column's bits, bounds and values, all on boundaries of 64 bytes.
        values = np.where(widths > 0, widths * rows, sizes) + _SLACK
        lengths = np.column_stack(
            [(nulls > 0) * (rows // 8 + 1), (widths == 0) * 4 * (rows + 1), values]
        )
        starts = offsets_of(-(-lengths.ravel() // 64) * 64)
        memory = scratch(starts[-1], np.uint8)
        layout = starts[:-1].reshape(-1, 3)
        _unpack(data, offsets[:-1].copy(), widths, nulls, layout, memory)
        whole = pa.py_buffer(memory)
        arrays = dict(zip(self._others, batch.columns[1:], strict=True))
        for (index, width), missing, begins, counts in zip(
            self._widths.items(), nulls.tolist(), layout.tolist(), lengths.tolist(), strict=True
        ):
            buffers = [
                whole.slice(b, n) if n else None for b, n in zip(begins, counts, strict=True)
            ]
            del buffers[1 : 2 if width else 1]
            arrays[index] = pa.Array.from_buffers(self._types[index], rows, buffers, missing)
        return pa.RecordBatch.from_arrays(
            [arrays[index] for index in sorted(arrays)], schema=self._schema
        )


def _width(kind: pa.DataType) -> int | None:
    if kind in (pa.string(), pa.binary()):
        return 0
    is_fixed = pa.types.is_primitive(kind) and not pa.types.is_null(kind)
    return kind.bit_width // 8 if is_fixed and 8 <= kind.bit_width <= 64 else None


def _entry(column: pa.Array, width: int) -> tuple[int, ...]:
    bits, *bounds, data = column.buffers()
    return (
        width,
        column.offset,
        *((bits.address, bits.size) if column.null_count else (0, 0)),
        bounds[0].address if bounds and bounds[0] else 0,
        *((data.address, data.size) if data else (0, 0)),
    )


@kernel
def _word_length(word: Any) -> int:
    return 8 - (leading_zeros(np.int64(word)) >> 3)


@kernel
def _measure_rows(table: np.ndarray, sizes: np.ndarray) -> None:
    """Adds each row's bytes. A null counts as what lies under it, which is seldom anything."""
    for column in range(len(table)):
        width, first = table[column, _WIDTH], table[column, _FIRST]
        if width == 8:
            words = array_at(table[column, _DATA] + 8 * first, len(sizes), np.uint64)
            for row in range(len(sizes)):
                sizes[row] += 1 + _word_length(words[row])
        elif width:
            for row in range(len(sizes)):
                sizes[row] += 1 + width
        else:
            bounds = array_at(table[column, _BOUNDS] + 4 * first, len(sizes) + 1, np.int32)
            for row in range(len(sizes)):
                length = bounds[row + 1] - bounds[row]
                sizes[row] += 1 + length + 8 * (length >= _LONG)


@kernel
def _pack(table: np.ndarray, cursors: np.ndarray, data: np.ndarray) -> None:
    for tile in range(0, len(cursors), _TILE):
        tile_cursors = cursors[tile : tile + _TILE]
        for column in range(len(table)):
            width, first = table[column, _WIDTH], table[column, _FIRST] + tile
            bits = array_at(table[column, _BITS], table[column, _BITS_BYTES], np.uint8)
            values = array_at(table[column, _DATA], table[column, _DATA_BYTES], np.uint8)
            valid = _validity(bits, first, len(tile_cursors))
            if width:
                _pack_numbers(values, first, width, valid, tile_cursors, data)
            else:
                bounds = array_at(
                    table[column, _BOUNDS] + 4 * first, len(tile_cursors) + 1, np.int32
                )
                _pack_texts(values, bounds, valid, tile_cursors, data)


@kernel
def _validity(bits: np.ndarray, first: int, rows: int) -> Any:
    """A bit for each row of a tile."""
    if not len(bits):
        return ~np.uint64(0)
    start, shift = first >> 3, first & 7
    length = (shift + rows + 7) >> 3
    word = word_at(bits, start, min(length, 8)) >> np.uint64(shift)
    return (
        word | np.uint64(byte_at(bits, start + 8)) << np.uint64(64 - shift) if length > 8 else word
    )


@kernel
def _pack_numbers(
    values: np.ndarray, first: int, width: int, valid: Any, cursors: np.ndarray, data: np.ndarray
) -> None:
    for row in range(len(cursors)):
        at, cursor = (first + row) * width, cursors[row]
        is_valid = np.int64(valid >> np.uint64(row)) & 1
        word = load_word(values, at) if width == 8 else word_at(values, at, width)
        length = _word_length(word) & -is_valid
        data[np.uint64(cursor)] = length | is_valid - 1
        store_word(data, cursor + 1, word)
        cursors[row] = cursor + 1 + length


@kernel
def _pack_texts(
    values: np.ndarray, bounds: np.ndarray, valid: Any, cursors: np.ndarray, data: np.ndarray
) -> None:
    for row in range(len(cursors)):
        start, cursor = np.int64(bounds[row]), cursors[row]
        is_valid = np.int64(valid >> np.uint64(row)) & 1
        length = bounds[row + 1] - start & -is_valid
        data[np.uint64(cursor)] = length | is_valid - 1
        if length <= _SLACK and start + _SLACK <= len(values):
            move(values, start, data, cursor + 1, _SLACK)
        else:
            if length >= _LONG:
                data[np.uint64(cursor)] = _LONG
                store_word(data, cursor + 1, np.uint64(length))
                cursor += 8
            copy_bytes(values, int(start), data, cursor + 1, length)
        cursors[row] = cursor + 1 + length


@kernel
def _measure_columns(
    data: np.ndarray, cursors: np.ndarray, sizes: np.ndarray, nulls: np.ndarray
) -> None:
    for tile in range(0, len(cursors), _TILE):
        tile_cursors = cursors[tile : tile + _TILE]
        _fetch(data, tile_cursors)
        for column in range(len(sizes)):
            size = missing = 0
            for row in range(len(tile_cursors)):
                cursor = tile_cursors[row]
                length = byte_at(data, cursor)
                is_null = length + 1 >> 8
                length &= is_null - 1
                if length == _LONG:
                    length, cursor = np.int64(load_word(data, cursor + 1)), cursor + 8
                tile_cursors[row], size, missing = (
                    cursor + 1 + length,
                    size + length,
                    missing + is_null,
                )
            sizes[column] += size
            nulls[column] += missing


@kernel
def _fetch(data: np.ndarray, cursors: np.ndarray) -> None:
    """The processor does not foresee reads that jump from row to row."""
    for at in range(cursors[0], min(cursors[len(cursors) - 1], cursors[0] + 2**15), 64):
        prefetch(data, at)


@kernel
def _unpack(
    data: np.ndarray,
    cursors: np.ndarray,
    widths: np.ndarray,
    nulls: np.ndarray,
    layout: np.ndarray,
    memory: np.ndarray,
) -> None:
    """`layout` has where each column's bits, bounds and values go in `memory`."""
    for tile in range(0, len(cursors), _TILE):
        tile_cursors = cursors[tile : tile + _TILE]
        _fetch(data, tile_cursors)
        for column in range(len(widths)):
            width, values = widths[column], layout[column, 2]
            if width:
                missing = _unpack_numbers(data, tile_cursors, width, memory, values + tile * width)
            else:
                address = np.int64(memory.ctypes.data) + layout[column, 1] + 4 * tile
                bounds = array_at(address, len(tile_cursors) + 1, np.int32)
                bounds[0] = bounds[0] if tile else 0
                missing = _unpack_texts(data, tile_cursors, bounds, memory, values)
            if nulls[column]:
                store_word(memory, layout[column, 0] + tile // 8, ~missing)


@kernel
def _unpack_numbers(
    data: np.ndarray, cursors: np.ndarray, width: int, memory: np.ndarray, at: int
) -> Any:
    """Returns a bit for each null."""
    missing = np.uint64(0)
    for row in range(len(cursors)):
        cursor = cursors[row]
        length = byte_at(data, cursor)
        is_null = length + 1 >> 8
        length &= is_null - 1
        store_word(
            memory, at + row * width, load_word(data, cursor + 1) & _MASKS[np.uint64(length)]
        )
        cursors[row] = cursor + 1 + length
        missing |= np.uint64(is_null) << np.uint64(row)
    return missing


@kernel
def _unpack_texts(
    data: np.ndarray, cursors: np.ndarray, bounds: np.ndarray, memory: np.ndarray, at: int
) -> Any:
    """Returns a bit for each null."""
    missing, end = np.uint64(0), np.int64(bounds[0])
    for row in range(len(cursors)):
        cursor = cursors[row]
        length = byte_at(data, cursor)
        is_null = length + 1 >> 8
        length &= is_null - 1
        if length <= _SLACK:
            move(data, cursor + 1, memory, at + end, _SLACK)
        else:
            if length == _LONG:
                length, cursor = np.int64(load_word(data, cursor + 1)), cursor + 8
            copy_bytes(data, cursor + 1, memory, int(at + end), length)
        end += length
        cursors[row], bounds[row + 1] = cursor + 1 + length, end
        missing |= np.uint64(is_null) << np.uint64(row)
    return missing
