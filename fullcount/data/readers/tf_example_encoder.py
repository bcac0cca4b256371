"""Arrow to tf.Example records."""

import numpy as np
import pyarrow as pa

from fullcount.data.readers.tf_example_decoder import BYTES, FIELD_1, FIELD_2, FLOAT, INT64, NO_KIND
from fullcount.engine.kernels import buffers
from fullcount.engine.kernels.buffers import field_size, put_field, put_varint, varint_size
from fullcount.engine.kernels.columns import list_parts, named_columns
from fullcount.engine.kernels.compiler import kernel, move

_KINDS = {pa.int64(): INT64, pa.float32(): FLOAT, pa.large_binary(): BYTES, pa.null(): NO_KIND}
# The fields of a row in the table of features.
_NAME_START, _NAME_SIZE, _KIND, _WORDS, _BYTES = range(5)
# Records are written feature by feature, this many at a time, so that they stay in the cache.
_TILE_ROWS = 128
_SHORT = 16


def encode_examples(batch: pa.RecordBatch, missing_as_empty: bool = False) -> pa.Array:
    """One serialised tf.Example for each row of a batch from `to_tfx_batch`.

    A null becomes a feature with no kind, as in tfx-bsl, or with `missing_as_empty` an empty list.
    """
    columns = sorted(named_columns(batch).items())
    features = np.zeros((len(columns), 5), np.int64)
    offsets = buffers.scratch((len(columns), batch.num_rows + 1), np.int64)
    valid = np.empty((len(columns), batch.num_rows), bool)
    # Two pools hold every column: 8-byte words (integers, or string offsets) and bytes.
    words, payload = [np.empty(0, np.int64)], [np.empty(0, np.uint8)]
    word_count = byte_count = 0
    for index, (name, column) in enumerate(columns):
        lengths, values = list_parts(column)
        kind = _KINDS[values.type]
        offsets[index] = buffers.offsets_of(lengths)
        valid[index] = (missing_as_empty and kind != NO_KIND) or buffers.validity(column)
        column_words, column_bytes = _buffers(values, kind)
        encoded = np.frombuffer(name.encode(), np.uint8)
        features[index] = byte_count, len(encoded), kind, word_count, byte_count + len(encoded)
        words.append(column_words)
        payload += [encoded, column_bytes]
        word_count += len(column_words)
        byte_count += len(encoded) + len(column_bytes)

    pools = np.concatenate(words), np.concatenate([*payload, np.zeros(_SHORT, np.uint8)])
    values_sizes = buffers.scratch(valid.shape, np.int64)
    body_sizes = np.zeros(batch.num_rows, np.int64)
    record_offsets = np.zeros(batch.num_rows + 1, np.int64)
    _measure(features, offsets, valid, pools[0], values_sizes, body_sizes, record_offsets)
    records = buffers.scratch(record_offsets[-1], np.uint8)
    _write(features, offsets, *pools, values_sizes, body_sizes, record_offsets, records)
    return buffers.binary_array(pa.large_binary(), record_offsets, records)


def _buffers(values: pa.Array, kind: int) -> tuple[np.ndarray, np.ndarray]:
    no_words, no_bytes = np.empty(0, np.int64), np.empty(0, np.uint8)
    if kind == BYTES:
        bounds, data = buffers.binary_parts(values)
        return bounds - bounds[0], data[bounds[0] : bounds[-1]]
    if kind == NO_KIND or not len(values):
        return no_words, no_bytes
    numbers = values.to_numpy()
    return (numbers, no_bytes) if kind == INT64 else (no_words, numbers.view(np.uint8))


@kernel
def _nested_sizes(kind: int, values_size: int, name_size: int) -> tuple[int, int, int]:
    """The sizes of the list, the feature and the map entry around values (-1 for a null)."""
    list_size = values_size if kind == BYTES or values_size <= 0 else field_size(values_size)
    feature_size = 0 if values_size < 0 else field_size(list_size)
    return list_size, feature_size, field_size(name_size) + field_size(feature_size)


@kernel
def _measure(
    features: np.ndarray,
    offsets: np.ndarray,
    valid: np.ndarray,
    words: np.ndarray,
    values_sizes: np.ndarray,
    body_sizes: np.ndarray,
    record_offsets: np.ndarray,
) -> None:
    for column in range(len(features)):
        kind, base = features[column, _KIND], features[column, _WORDS]
        for row in range(len(body_sizes)):
            size = 0 if valid[column, row] else -1
            for value in range(base + offsets[column, row], base + offsets[column, row + 1]):
                if kind == INT64:
                    size += varint_size(words[value])
                else:
                    size += 4 if kind == FLOAT else field_size(words[value + 1] - words[value])
            values_sizes[column, row] = size
            body_sizes[row] += field_size(
                _nested_sizes(kind, size, features[column, _NAME_SIZE])[2]
            )
    for row in range(len(body_sizes)):
        record_offsets[row + 1] = record_offsets[row] + field_size(body_sizes[row])


@kernel
def _put_bytes(
    payload: np.ndarray, start: int, out: np.ndarray, at: int, size: int, end: int
) -> int:
    """May write on up to `end`, the end of the record, which later features overwrite."""
    if size <= _SHORT and at + _SHORT <= end:
        move(payload, start, out, at, _SHORT)
        return at + size
    return buffers.copy_bytes(payload, start, out, at, size)


@kernel
def _write(
    features: np.ndarray,
    offsets: np.ndarray,
    words: np.ndarray,
    payload: np.ndarray,
    values_sizes: np.ndarray,
    cursors: np.ndarray,
    record_offsets: np.ndarray,
    out: np.ndarray,
) -> None:
    """`cursors` starts as the sizes of the records' bodies."""
    one = np.uint64(1)
    for row in range(len(cursors)):
        cursors[row] = put_field(out, record_offsets[row], FIELD_1, cursors[row])
    for tile in range(0, len(cursors), _TILE_ROWS):
        for column in range(len(features)):
            kind, name_size = features[column, _KIND], features[column, _NAME_SIZE]
            base, column_bytes = features[column, _WORDS], features[column, _BYTES]
            name = features[column, _NAME_START]
            sizes, bounds = values_sizes[column], offsets[column]
            for place in range(np.uint64(tile), np.uint64(min(tile + _TILE_ROWS, len(cursors)))):
                size, end = sizes[place], record_offsets[place + one]
                list_size, feature_size, entry_size = _nested_sizes(kind, size, name_size)
                at = put_field(out, cursors[place], FIELD_1, entry_size)
                at = put_field(out, at, FIELD_1, name_size)
                at = _put_bytes(payload, name, out, at, name_size, end)
                at = put_field(out, at, FIELD_2, feature_size)
                if size >= 0:
                    at = put_field(out, at, kind, list_size)
                if size > 0 and kind != BYTES:
                    at = put_field(out, at, FIELD_1, size)
                first, last = bounds[place], bounds[place + one]
                if kind == FLOAT and size > 0:
                    at = _put_bytes(payload, column_bytes + 4 * first, out, at, size, end)
                elif kind == INT64:
                    for value in range(np.uint64(base + first), np.uint64(base + last)):
                        at = put_varint(out, at, words[value])
                elif kind == BYTES:
                    for value in range(np.uint64(base + first), np.uint64(base + last)):
                        length = words[value + one] - words[value]
                        at = put_field(out, at, FIELD_1, length)
                        at = _put_bytes(payload, column_bytes + words[value], out, at, length, end)
                cursors[place] = at
