"""Decodes tf.Example records to Arrow.

    Example { 1: Features { repeated 1: entry { 1: name, 2: Feature } } }
    Feature { one of 1, 2, 3: list { 1: values } }

The kernels take the encoding that protobuf libraries write, in which every field is
length-delimited, and check each length against its enclosing message. Protobuf itself parses
anything else (unknown fields, repeated keys, unpacked numbers, damage) and writes it that way.
"""

from collections.abc import Collection
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from fullcount.data.readers import streams
from fullcount.engine.kernels.buffers import (
    binary_array,
    byte_at,
    copy_bytes,
    list_array,
    offsets_of,
    scratch,
    view,
    word_at,
)
from fullcount.engine.kernels.columns import make_batch
from fullcount.engine.kernels.compiler import kernel
from fullcount.errors import InputError

# The tags of length-delimited fields.
FIELD_1 = 0x0A
FIELD_2 = 0x12

# A Feature's kind is the tag of the list it holds.
NO_KIND = 0
BYTES = 0x0A
FLOAT = 0x12
INT64 = 0x1A

_DONE, _UNUSUAL, _TOO_WIDE = range(3)
# The fields of a row in the table of features seen.
_NAME_START, _NAME_END, _KIND, _VALUES, _SIZE, _LAST_ROW = range(6)
# Those of an entry, which is one feature of one record.
_COLUMN, _ROW, _START, _END = range(4)
_SLOTS = 2**16  # A power of two, over twice MAX_COLUMNS.
_SMALLEST_ENTRY = 8
_BATCH_CELLS = streams.BATCH_CELLS
# Records that are rewritten along with an unusual one, since its neighbours are often alike.
_REWRITTEN_ROWS = 1024


class InvalidExample(Exception):
    """Some record is not a tf.Example, or records disagree on a feature's type."""


def decode_examples(
    data: np.ndarray, starts: np.ndarray, ends: np.ndarray, columns: Collection[str] | None = None
) -> list[pa.RecordBatch]:
    """The records `data[start:end]`, as batches with a list column for each feature they hold."""
    return _decode(data, starts, ends, columns, is_rewritten=False)


def _decode(
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    columns: Collection[str] | None,
    is_rewritten: bool,
) -> list[pa.RecordBatch]:
    batches = []
    entries = scratch((len(data) // _SMALLEST_ENTRY + 1, 4), np.int32)
    while len(starts):
        features = np.empty((streams.MAX_COLUMNS, 6), np.int64)
        slots = np.full(_SLOTS, -1, np.int32)
        status, rows, width, count = _index(data, starts, ends, slots, features, entries)
        if status == _TOO_WIDE:
            raise InputError(f"{streams.TOO_MANY_COLUMNS}. Export fewer features.")
        try:
            names = [data[a:b].tobytes().decode() for a, b in features[:width, :2].tolist()]
        except UnicodeDecodeError:
            status = _UNUSUAL
        if status == _DONE:
            batches.append(_build(data, rows, names, features[:width], entries[:count], columns))
        elif is_rewritten:
            raise InvalidExample("records disagree on a feature's type")
        else:
            rows = min(len(starts), rows + _REWRITTEN_ROWS)
            rewritten, offsets = _rewrite(data, starts[:rows], ends[:rows])
            batches += _decode(rewritten, offsets[:-1], offsets[1:], columns, is_rewritten=True)
        starts, ends = starts[rows:], ends[rows:]
    return batches


def _build(
    data: np.ndarray,
    rows: int,
    names: list[str],
    features: np.ndarray,
    entries: np.ndarray,
    columns: Collection[str] | None,
) -> pa.RecordBatch:
    selected = np.array([columns is None or name in columns for name in names], bool)
    kinds = np.where(selected, features[:, _KIND], NO_KIND)
    values = features[:, _VALUES]
    # Columns share two pools: 8-byte words (integers, or string offsets) and bytes (or floats).
    word_counts = np.select([kinds == INT64, kinds == BYTES], [values, values + 1], 0)
    byte_counts = np.where((kinds == BYTES) | (kinds == FLOAT), features[:, _SIZE], 0)
    word_starts, byte_starts = offsets_of(word_counts), offsets_of((byte_counts + 7) & ~7)
    words, payload = scratch(word_starts[-1], np.int64), scratch(byte_starts[-1], np.uint8)
    words[word_starts[:-1][kinds == BYTES]] = 0
    places = np.cumsum(kinds != NO_KIND) - 1
    offsets = scratch((int(np.count_nonzero(kinds)), rows + 1), np.int64)
    offsets.fill(0)
    valid = np.zeros((len(offsets), rows), bool)
    cursors = np.stack([word_starts[:-1], byte_starts[:-1], kinds, places], axis=1)
    _fill(data, entries, cursors, words, payload, offsets, valid)

    arrays = {}
    for column in sorted(np.flatnonzero(selected), key=names.__getitem__):
        column_words = words[word_starts[column] : word_starts[column + 1]]
        column_bytes = payload[byte_starts[column] :][: byte_counts[column]]
        if kinds[column] == NO_KIND:
            arrays[names[column]] = pa.nulls(rows)
            continue
        if kinds[column] == BYTES:
            flat = binary_array(pa.large_binary(), column_words, column_bytes)
        else:
            flat = pa.array(column_words if kinds[column] == INT64 else column_bytes.view("<f4"))
        arrays[names[column]] = list_array(offsets[places[column]], flat, valid[places[column]])
    return make_batch(arrays, rows)


def _rewrite(
    data: np.ndarray, starts: np.ndarray, ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The records in the usual encoding, and their offsets."""
    from google.protobuf.message import DecodeError

    # Parsed as a map, an entry with an unknown field is dropped whole. So such fields are removed
    # while the entries are a plain list, and the map then keeps the last entry of each name.
    as_list, as_map = _example_class(is_map=False), _example_class(is_map=True)
    records, content = [], data.data
    try:
        for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
            example = as_list.FromString(content[start:end].tobytes())
            example.DiscardUnknownFields()
            records.append(as_map.FromString(example.SerializeToString()).SerializeToString())
    except (DecodeError, UnicodeDecodeError) as error:
        raise InvalidExample(str(error)) from None
    return view(b"".join(records)), offsets_of(np.array(list(map(len, records))))


@cache
def _example_class(is_map: bool) -> Any:
    """tf.Example's message class, built here because TensorFlow may not be installed."""
    from google.protobuf import descriptor_pb2, message_factory

    package = "fullcount_map" if is_map else "fullcount_list"
    file = descriptor_pb2.FileDescriptorProto(name=package, package=package, syntax="proto3")
    feature = file.message_type.add(name="Feature", oneof_decl=[{"name": "kind"}])
    for number, kind in enumerate(("BYTES", "FLOAT", "INT64"), 1):
        values = file.message_type.add(name=kind)
        values.field.add(name="value", number=1, type=f"TYPE_{kind}", label="LABEL_REPEATED")
        feature.field.add(name=kind.lower(), number=number, type_name=kind, oneof_index=0)
    features = file.message_type.add(name="Features")
    features.field.add(name="feature", number=1, type_name="FeatureEntry", label="LABEL_REPEATED")
    entry = features.nested_type.add(name="FeatureEntry", options={"map_entry": is_map})
    entry.field.add(name="key", number=1, type="TYPE_STRING")
    entry.field.add(name="value", number=2, type_name="Feature")
    example = file.message_type.add(name="Example")
    example.field.add(name="features", number=1, type_name="Features")
    return message_factory.GetMessages([file])[f"{package}.Example"]


@kernel
def _field(data: np.ndarray, at: int, end: int, tag: int) -> tuple[int, int]:
    """The bounds of the field at `at`, or (-1, -1) if it is not `tag` or runs past `end`."""
    if at + 2 > end or byte_at(data, at) != tag:
        return -1, -1
    length = byte_at(data, at + 1)
    at += 2
    if length > 0x7F:
        length &= 0x7F
        shift, byte = 7, 0x80
        while byte > 0x7F:
            if at >= end or shift > 28:
                return -1, -1
            byte = byte_at(data, at)
            length |= (byte & 0x7F) << shift
            shift += 7
            at += 1
    if at + length > end:
        return -1, -1
    return at, at + length


@kernel
def _measure(data: np.ndarray, at: int, end: int, kind: int) -> tuple[int, int, int]:
    """Where a list's values start, their count (-1 if it is unusual) and their size."""
    if at == end:
        return at, 0, 0
    count = size = 0
    if kind == BYTES:
        value_end = at
        while value_end < end:
            value, value_end = _field(data, value_end, end, FIELD_1)
            if value < 0:
                return at, -1, 0
            count += 1
            size += value_end - value
        return at, count, size
    at, packed_end = _field(data, at, end, FIELD_1)
    if packed_end != end:
        return at, -1, 0
    if kind == FLOAT:
        return at, -1 if (end - at) & 3 else (end - at) >> 2, end - at
    pending = 0
    for position in range(at, end):
        byte = byte_at(data, position)
        if pending == 9 and byte > 1:  # The varint overflows 64 bits.
            return at, -1, 0
        pending = pending + 1 if byte > 0x7F else 0
        count += byte <= 0x7F
    return at, -1 if pending else count, 0


@kernel
def _is_named(data: np.ndarray, start: int, end: int, features: np.ndarray, column: int) -> bool:
    known = features[column, _NAME_START]
    if features[column, _NAME_END] - known != end - start:
        return False
    for offset in range(0, end - start, 8):
        size = min(8, end - start - offset)
        if word_at(data, start + offset, size) != word_at(data, known + offset, size):
            return False
    return True


@kernel
def _slot(data: np.ndarray, start: int, end: int, slots: np.ndarray, features: np.ndarray) -> int:
    """The hash table slot that holds this name, or the empty one where it belongs."""
    code: Any = 0
    for at in range(start, end, 8):
        code = (
            (code >> 29) ^ code ^ np.int64(word_at(data, at, min(8, end - at)))
        ) * 0x5851F42D4C957F2D
    slot = (code >> 48) & (_SLOTS - 1)
    while slots[slot] >= 0 and not _is_named(data, start, end, features, slots[slot]):
        slot = (slot + 1) & (_SLOTS - 1)
    return slot


@kernel
def _index(
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    slots: np.ndarray,
    features: np.ndarray,
    entries: np.ndarray,
) -> tuple[int, int, int, int]:
    """Validates records and lists their entries. Returns status, rows, features and entries."""
    width = count = 0
    for row in range(len(starts)):
        if row * width > _BATCH_CELLS:
            return _DONE, row, width, count
        at, end = starts[row], ends[row]
        if at == end:
            continue
        at, features_end = _field(data, at, end, FIELD_1)
        if features_end != end:
            return _UNUSUAL, row, width, count
        while at < end:
            entry, at = _field(data, at, end, FIELD_1)
            name, name_end = _field(data, entry, at, FIELD_1)
            if name < 0:
                return _UNUSUAL, row, width, count
            feature, feature_end = _field(data, name_end, at, FIELD_2)
            if feature_end != at:
                return _UNUSUAL, row, width, count
            slot = _slot(data, name, name_end, slots, features)
            if slots[slot] < 0:
                if width == len(features):
                    return _TOO_WIDE, row, width, count
                features[width, _NAME_START], features[width, _NAME_END] = name, name_end
                features[width, _KIND] = NO_KIND
                features[width, _VALUES] = features[width, _SIZE] = 0
                features[width, _LAST_ROW] = -1
                slots[slot] = width
                width += 1
            column = slots[slot]
            if features[column, _LAST_ROW] == row:
                return _UNUSUAL, row, width, count
            features[column, _LAST_ROW] = row
            if feature == at:
                continue
            kind = byte_at(data, feature)
            first, list_end = _field(data, feature, at, kind)
            expected = features[column, _KIND]
            if expected == NO_KIND and (kind == BYTES or kind == FLOAT or kind == INT64):  # noqa: SIM109
                features[column, _KIND] = expected = kind
            if list_end != at or kind != expected or kind == NO_KIND:
                return _UNUSUAL, row, width, count
            first, values, size = _measure(data, first, at, kind)
            if values < 0:
                return _UNUSUAL, row, width, count
            features[column, _VALUES] += values
            features[column, _SIZE] += size
            entries[count, _COLUMN], entries[count, _ROW] = column, row
            entries[count, _START], entries[count, _END] = first, at
            count += 1
    return _DONE, len(starts), width, count


@kernel
def _fill(
    data: np.ndarray,
    entries: np.ndarray,
    cursors: np.ndarray,
    words: np.ndarray,
    payload: np.ndarray,
    offsets: np.ndarray,
    valid: np.ndarray,
) -> None:
    """Copies the values of entries that `_index` validated into the pools it measured."""
    for entry in range(len(entries)):
        column, row = entries[entry, _COLUMN], entries[entry, _ROW]
        kind, place = cursors[column, 2], cursors[column, 3]
        if kind == NO_KIND:
            continue
        at: Any = np.int64(entries[entry, _START])
        end: Any = np.int64(entries[entry, _END])
        word, byte = cursors[column, 0], cursors[column, 1]
        if kind == FLOAT:
            byte = copy_bytes(data, at, payload, byte, end - at)
        elif kind == BYTES:
            while at < end:
                value, at = _field(data, at, end, FIELD_1)
                byte = copy_bytes(data, value, payload, byte, at - value)
                words[word + 1] = words[word] + at - value
                word += 1
        else:
            number = shift = 0
            for position in range(at, end):
                number |= (byte_at(data, position) & 0x7F) << shift
                shift += 7
                if byte_at(data, position) <= 0x7F:
                    words[word] = number
                    word += 1
                    number = shift = 0
        offsets[place, row + 1] = (end - at) >> 2 if kind == FLOAT else word - cursors[column, 0]
        valid[place, row] = True
        cursors[column, 0], cursors[column, 1] = word, byte
    for place in range(len(offsets)):
        total = 0
        for row in range(offsets.shape[1]):
            total += offsets[place, row]
            offsets[place, row] = total
