"""Arrow's `drop_null` and `take`, two to five times faster for text and nullable 64-bit numbers."""

import numpy as np
import pyarrow as pa

from fullcount.engine.kernels import buffers
from fullcount.engine.kernels.compiler import kernel, move

# Types are compared by number, since hashing one formats it as text.
_WORDS = {kind.id for kind in (pa.int64(), pa.float64())}
_SMALL_TEXT = {kind.id for kind in (pa.string(), pa.binary())}
_TEXT = _SMALL_TEXT | {kind.id for kind in (pa.large_string(), pa.large_binary())}
# Below this, Python's cost for each column outweighs Arrow's for each value.
_FEW_ROWS = 4096


def without_nulls(column: pa.Array) -> pa.Array:
    kind, kept = column.type, len(column) - column.null_count
    if kept == len(column):
        return column
    if kept and kind.id in _WORDS:
        values = buffers.scratch(kept + 1, np.int64)
        _keep(buffers.words_of(column), buffers.validity(column), values)
        return pa.Array.from_buffers(kind, kept, [None, pa.py_buffer(values[:kept])])
    if kept and kind.id in _TEXT:
        (offsets, data), valid = buffers.binary_parts(column), buffers.validity(column)
        if not ((offsets[1:] != offsets[:-1]) & ~valid).any():  # No bytes under a null.
            starts = buffers.scratch(kept + 1, np.int64)
            _keep(offsets, valid, starts)
            starts[kept] = offsets[-1]
            return _text(kind, starts, data, None)
    return column.drop_null()


def reordered(batch: pa.RecordBatch, rows: np.ndarray) -> pa.RecordBatch:
    """The batch's `rows`, of which none may be repeated or out of range."""
    if not batch.num_columns:
        return batch.slice(0, len(rows))
    if len(rows) < _FEW_ROWS:
        return batch.take(rows)
    rows = rows.astype(np.uint64)
    columns = [_taken(column, rows) for column in batch.columns]
    return pa.RecordBatch.from_arrays(columns, schema=batch.schema)


def _taken(column: pa.Array, rows: np.ndarray) -> pa.Array:
    kind = column.type
    if kind.id not in _WORDS and kind.id not in _TEXT:
        return column.take(rows)
    valid = buffers.validity(column).take(rows.view(np.int64)) if column.null_count else None
    if kind.id in _WORDS:
        values = buffers.scratch(len(rows), np.int64)
        gather(buffers.words_of(column), rows, values)
        return pa.Array.from_buffers(kind, len(rows), [buffers.bitmap(valid), pa.py_buffer(values)])
    offsets, data = buffers.binary_parts(column)
    starts, bounds = buffers.scratch(len(rows), np.int64), buffers.scratch(len(rows) + 1, np.int64)
    _find_texts(offsets, rows, starts, bounds)
    text = buffers.scratch(bounds[-1], np.uint8)
    _take_texts(data, starts, bounds, text)
    return _text(kind, bounds, text, valid)


def _text(
    kind: pa.DataType, offsets: np.ndarray, data: np.ndarray, valid: np.ndarray | None
) -> pa.Array:
    if kind.id in _SMALL_TEXT:
        offsets = offsets.astype(np.int32)
    return buffers.binary_array(kind, offsets, data, valid)


@kernel
def _keep(words: np.ndarray, valid: np.ndarray, kept: np.ndarray) -> None:
    """`kept` needs room for one more: every word is written, as a branch would be mispredicted."""
    count = np.uint64(0)
    for index in range(len(valid)):
        kept[count] = words[index]
        count += np.uint64(valid[index])


@kernel
def gather(values: np.ndarray, rows: np.ndarray, taken: np.ndarray) -> None:
    for index in range(len(rows)):
        taken[index] = values[rows[index]]


@kernel
def _find_texts(
    offsets: np.ndarray, rows: np.ndarray, starts: np.ndarray, bounds: np.ndarray
) -> None:
    bounds[0] = total = 0
    for index in range(len(rows)):
        start = offsets[rows[index]]
        total += offsets[rows[index] + np.uint64(1)] - start
        starts[index], bounds[index + 1] = start, total


@kernel
def _take_texts(data: np.ndarray, starts: np.ndarray, bounds: np.ndarray, text: np.ndarray) -> None:
    for index in range(len(starts)):
        at, length = bounds[index], bounds[index + 1] - bounds[index]
        if length <= 16 and starts[index] + 16 <= len(data) and at + 16 <= len(text):
            move(data, starts[index], text, at, 16)  # The excess is overwritten by what follows.
        else:
            buffers.copy_bytes(data, starts[index], text, at, length)
