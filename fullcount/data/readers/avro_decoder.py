"""Decodes Avro's binary records to Arrow columns with a kernel.

The schema becomes a list of nodes, parents first, which the kernel steps through for each record.
A first pass checks the data and counts each node's values, and a second writes them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from fullcount.data.readers import streams
from fullcount.engine.kernels import buffers
from fullcount.engine.kernels.compiler import kernel, load_word

PRIMITIVE_TYPES = {
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "bytes": pa.binary(),
    "string": pa.string(),
}
LOGICAL_TYPES = {
    "date": pa.date32(),
    "time-millis": pa.time32("ms"),
    "time-micros": pa.time64("us"),
    "timestamp-millis": pa.timestamp("ms", "UTC"),
    "timestamp-micros": pa.timestamp("us", "UTC"),
    "timestamp-nanos": pa.timestamp("ns", "UTC"),
    "duration": pa.duration("ms"),
    "local-timestamp-nanos": pa.timestamp("ns"),
    "local-timestamp-millis": pa.timestamp("ms"),
    "local-timestamp-micros": pa.timestamp("us"),
}
# What a node reads. An array's nodes end with a _NEXT_ITEM, which loops back to its item.
_VARINT, _BYTES, _FIXED, _RECORD, _ARRAY, _NEXT_ITEM = range(6)
_WIDTHS = {"boolean": 1, "float": 4, "double": 8}
_NOT_NULLABLE = -1
_DAMAGED, _TOO_LARGE = -1, -2
# Zeros after the data. A node reads less than this before the kernel next checks its position.
_PADDING = bytes(32)
# A batch ends with the record that takes it past this many bytes of data and of decoded values.
_BATCH_BYTES = streams.MAX_RECORD_BYTES
# A record of floats that is within the limit on bytes holds up to this many.
_MAX_RECORD_VALUES = streams.MAX_RECORD_BYTES // 4


@dataclass
class _Node:
    """`argument` is a _FIXED's width, or a _NEXT_ITEM's array. `end` follows its descendants."""

    name: str
    schema: Any
    action: int
    null_branch: int = _NOT_NULLABLE
    argument: int = 0
    end: int = 0


class _UnusualSchema(Exception):
    pass


class Decoder:
    def __init__(self, schema: Any) -> None:
        self._nodes: list[_Node] = []
        self._add("", schema, depth=0)

    @classmethod
    def for_schema(cls, schema: Any) -> "Decoder | None":
        """None if it has a decimal, a fixed, a type used by name, or a union of several types."""
        try:
            return cls(schema)
        except _UnusualSchema:
            return None

    def _add(self, name: str, schema: Any, depth: int) -> None:
        null_branch = _NOT_NULLABLE
        if isinstance(schema, list) and len(schema) == 2 and "null" in schema:
            null_branch = schema.index("null")
            schema = schema[1 - null_branch]
        schema = schema if isinstance(schema, dict) else {"type": schema}
        kind, logical, index = str(schema["type"]), schema.get("logicalType"), len(self._nodes)
        is_unusual = logical == "decimal" or (
            logical in LOGICAL_TYPES and kind not in ("int", "long")
        )
        if is_unusual or depth > streams.MAX_NESTING:
            raise _UnusualSchema
        node = _Node(name, schema, _VARINT, null_branch)
        self._nodes.append(node)
        if kind in _WIDTHS:
            node.action, node.argument = _FIXED, _WIDTHS[kind]
        elif kind in ("bytes", "string"):
            node.action = _BYTES
        elif kind == "record" and schema["fields"]:  # So every value takes at least one byte.
            node.action = _RECORD
            for field in schema["fields"]:
                self._add(field["name"], field["type"], depth + 1)
        elif kind in ("array", "map"):
            node.action = _ARRAY
            entry = [
                {"name": "key", "type": "string"},
                {"name": "value", "type": schema.get("values")},
            ]
            item = schema["items"] if kind == "array" else {"type": "record", "fields": entry}
            self._add("item", item, depth + 1)
            self._nodes.append(_Node("", None, _NEXT_ITEM, argument=index))
        elif kind not in ("int", "long", "enum"):
            raise _UnusualSchema
        node.end = len(self._nodes)

    def decode(self, blocks: Sequence[bytes], rows: int) -> Iterator[pa.RecordBatch]:
        """Raises ValueError unless the inflated blocks hold exactly `rows` sound records."""
        data, start = buffers.view(b"".join([*blocks, _PADDING])), 0
        program = np.array([(n.action, n.null_branch, n.argument, n.end) for n in self._nodes])
        size = len(data) - len(_PADDING)
        while rows:
            counts, text_sizes, items_left = np.zeros((3, len(program)), np.int64)
            unused = np.empty(0, np.int64), np.empty(0, bool), np.empty(0, np.uint8)
            state = counts, text_sizes, items_left
            done, end = _decode(data, start, size, rows, program, False, *state, *unused)
            if end == _TOO_LARGE:
                raise streams.RecordTooLarge(streams.record_too_large(streams.MAX_RECORD_BYTES))
            if end == _DAMAGED:
                raise ValueError("a record does not fit the schema")
            if done == rows and end != size:
                break
            firsts, text_firsts = buffers.offsets_of(counts), buffers.offsets_of(text_sizes)
            values = _Values(firsts, text_firsts)
            state = firsts[:-1].copy(), text_firsts[:-1].copy(), items_left
            _decode(
                data,
                start,
                size,
                done,
                program,
                True,
                *state,
                values.words,
                values.valid,
                values.text,
            )
            yield pa.RecordBatch.from_struct_array(self._array(0, values))
            rows, start = rows - done, end
        if rows or start != size:
            raise ValueError("a block holds more than its rows")

    def _array(self, index: int, values: "_Values") -> pa.Array:
        node = self._nodes[index]
        words, valid, text = values.of_node(index)
        kind = node.schema["type"]
        if node.action == _BYTES:
            arrow_type = pa.large_string() if kind == "string" else pa.large_binary()
            return buffers.binary_array(arrow_type, buffers.offsets_of(words), text, valid)
        if node.action == _ARRAY:
            return buffers.list_array(
                buffers.offsets_of(words), self._array(index + 1, values), valid
            )
        if node.action == _RECORD:
            fields, children, child = [], [], index + 1
            while child < node.end:
                children.append(self._array(child, values))
                fields.append((self._nodes[child].name, children[-1].type))
                child = self._nodes[child].end
            bitmaps = [buffers.bitmap(valid)]
            return pa.Array.from_buffers(pa.struct(fields), len(words), bitmaps, children=children)
        if kind == "boolean" and (words > 1).any():
            raise ValueError("a boolean is neither 0 nor 1")
        stored = words.astype(np.uint32) if kind == "float" else words
        arrow_type = PRIMITIVE_TYPES[kind] if kind in ("float", "double") else pa.int64()
        array = pa.Array.from_buffers(
            arrow_type, len(words), [buffers.bitmap(valid), pa.py_buffer(stored)]
        )
        if kind == "enum":
            return pa.array(node.schema["symbols"], pa.string()).take(array)
        arrow_type = LOGICAL_TYPES.get(node.schema.get("logicalType"), PRIMITIVE_TYPES[kind])
        if pa.types.is_temporal(arrow_type) and arrow_type.bit_width == 32:
            array = array.cast(pa.int32())
        return array.cast(arrow_type)


class _Values:
    """Room for every node's values, end to end. A word is a number, or a length."""

    def __init__(self, firsts: np.ndarray, text_firsts: np.ndarray) -> None:
        self._firsts, self._text_firsts = firsts, text_firsts
        self.words, self.valid = buffers.scratch(firsts[-1], np.int64), np.empty(firsts[-1], bool)
        self.text = buffers.scratch(text_firsts[-1], np.uint8)

    def of_node(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        slots, text = (
            slice(*ends[index : index + 2]) for ends in (self._firsts, self._text_firsts)
        )
        return self.words[slots], self.valid[slots], self.text[text]


@kernel
def _varint(data: np.ndarray, at: int) -> tuple[int, int]:
    """A zigzag integer, and where it ends. One that is over 64 bits ends beyond the data."""
    value = shift = 0
    while True:
        byte = buffers.byte_at(data, at)
        if shift == 63 and byte > 1:
            return 0, len(data)
        value, shift, at = value | (byte & 0x7F) << shift, shift + 7, at + 1
        if byte < 0x80:
            return (value >> 1 & 0x7FFFFFFFFFFFFFFF) ^ -(value & 1), at


@kernel
def _decode(
    data: np.ndarray,
    start: int,
    size: int,
    rows: int,
    program: np.ndarray,
    writes: bool,
    slots: np.ndarray,
    text_ends: np.ndarray,
    items_left: np.ndarray,
    words: np.ndarray,
    valid: np.ndarray,
    text: np.ndarray,
) -> tuple[int, int]:
    """Returns how many records make a batch, and where they end or else what is wrong.

    `slots` and `text_ends` say where each node's next value goes. From zero, they count.
    """
    at, total = start, 0
    for row in range(rows):
        if at - start + 8 * total > _BATCH_BYTES:
            return row, at
        index, most = 0, total + _MAX_RECORD_VALUES
        while index < len(program):
            node = np.uint64(index)
            action, null_branch, argument = program[node, 0], program[node, 1], program[node, 2]
            if action == _NEXT_ITEM:
                if not items_left[argument]:  # Items come in blocks, and an empty one is the last.
                    count, at = _varint(data, at)
                    if count < 0 and at <= size:  # The block's size in bytes follows.
                        count, at = -count, _varint(data, at)[1]
                    if at > size or not 0 <= count <= size - at:
                        return row, _DAMAGED
                    items_left[argument] = count
                    if writes:
                        words[slots[argument] - 1] += count
                if total > most:
                    return row, _TOO_LARGE
                index = argument + 1 if items_left[argument] else index + 1
                items_left[argument] -= items_left[argument] > 0
                continue
            if null_branch != _NOT_NULLABLE:
                byte, at = buffers.byte_at(data, at), at + 1
                if at > size or byte & ~2:  # The branch is 0 or 1, as a zigzag integer.
                    return row, _DAMAGED
                if byte >> 1 == null_branch:  # A null record's fields are null too.
                    while index < program[node, 3]:
                        if writes:
                            words[slots[index]], valid[slots[index]] = 0, False
                        slots[index], total = slots[index] + 1, total + 1
                        index = program[index, 3] if program[index, 0] == _ARRAY else index + 1
                    continue
            word: Any = 0
            index += 1
            if action == _FIXED:
                unused_bits = np.uint64(64 - 8 * argument)
                word = np.int64(load_word(data, at) << unused_bits >> unused_bits)
                at += argument
            elif action == _ARRAY:
                index = program[node, 3] - 1
            elif action != _RECORD:
                word, at = _varint(data, at)
            if at > size:
                return row, _DAMAGED
            if action == _BYTES:
                if not 0 <= word <= size - at:
                    return row, _DAMAGED
                if writes:
                    buffers.copy_bytes(data, at, text, text_ends[node], word)
                text_ends[node], at = text_ends[node] + word, at + word
            if writes:
                slot = np.uint64(slots[node])
                words[slot], valid[slot] = word, True
            slots[node], total = slots[node] + 1, total + 1
    return rows, at
