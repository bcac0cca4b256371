"""Unifies the schemas of files that differ, and flattens nested fields into columns."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from pyarrow import types

from fullcount.data.column_formats import DECLARED
from fullcount.data.names import name_key
from fullcount.data.readers import streams
from fullcount.engine.kernels.buffers import binary_parts, list_array, offsets_of, validity, view
from fullcount.engine.kernels.columns import (
    cast,
    conform,
    is_bytes,
    is_list,
    is_text,
    list_parts,
    make_batch,
    map_values,
    single_batch,
    unit_of,
    value_type,
    with_values,
)
from fullcount.errors import InputError, listing, notify, quote

_Kind = TypeVar("_Kind")
_Leaves = Iterator[tuple[str, pa.Array]]

ITEMS = "\0items"
_DAY_MILLISECONDS = 86_400_000
_PLAIN_TYPES = {kind.id for kind in (pa.int64(), pa.float32(), pa.float64(), pa.string())}
# Later stages, and many of Arrow's own kernels, take only the usual form of these types.
_USUAL_TYPES = {
    "fixed_size_binary": pa.binary(),
    "binary_view": pa.binary(),
    "string_view": pa.string(),
    "halffloat": pa.float32(),
}


def common_schema(by_file: Mapping[str, pa.Schema]) -> pa.Schema:
    """Unifies the files' schemas, and says where they differ in a way that shows in the result."""
    common = unify(by_file.values())
    differing = {path: schema for path, schema in by_file.items() if schema != common}
    texts = {field.name for field in common if _is_textual(field.type)}
    lacking: Counter[str] = Counter()
    for path, schema in differing.items():
        keys = set(map(name_key, schema.names))
        lacking.update(name for name in common.names if keys and name_key(name) not in keys)
        for field in schema:
            kind = value_type(field.type)
            if field.name in texts and not _is_textual(kind) and not types.is_null(kind):
                texts.remove(field.name)
                notify(
                    f"Column {quote(field.name)} is {kind} in {path} but not in every file, "
                    "so its type is inferred as for text."
                )
    if lacking:
        notify(f"Columns that some files lack, and are missing there: {listing(sorted(lacking))}.")
    return common


def _is_textual(kind: pa.DataType) -> bool:
    return is_text(value_type(kind)) or is_bytes(value_type(kind))


def widen(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """The narrowest type that holds the values of both. Text holds anything."""
    if first == second or types.is_null(second):
        return first
    if types.is_null(first):
        return second
    if is_list(first) or is_list(second):
        return pa.large_list(widen(value_type(first), value_type(second)))
    both = (first, second)
    if all(types.is_integer(kind) and kind != pa.uint64() for kind in both):
        return pa.int64()
    if all(types.is_integer(kind) or types.is_decimal(kind) for kind in both):
        scale = max(getattr(kind, "scale", 0) for kind in both)
        digits = max(getattr(k, "precision", 20) - getattr(k, "scale", 0) for k in both)
        return (pa.decimal128 if digits + scale <= 38 else pa.decimal256)(
            min(digits + scale, 76), scale
        )
    if all(types.is_integer(k) or types.is_floating(k) or types.is_decimal(k) for k in both):
        return pa.float64()
    if all(types.is_date(kind) for kind in both):
        return pa.date32()
    if all(types.is_timestamp(kind) or types.is_date(kind) for kind in both):
        zones = {getattr(kind, "tz", None) for kind in both}
        return pa.timestamp(_finest(both).unit, zones.pop() if len(zones) == 1 else "UTC")
    if all(map(types.is_duration, both)) or all(map(types.is_time, both)):
        return _finest(both)
    return pa.binary() if any(map(is_bytes, both)) else pa.string()


def _finest(kinds: Iterable[pa.DataType]) -> pa.DataType:
    units = [None, "s", "ms", "us", "ns"]
    return max(kinds, key=lambda kind: units.index(unit_of(kind)))


def one_type(name: str, kinds: Iterable[_Kind | None]) -> _Kind | None:
    """A feature's type, from its type in each part of the data. As in TFDV, they must agree."""
    distinct = list(dict.fromkeys(kind for kind in kinds if kind is not None))
    if len(distinct) > 1:
        raise InputError(
            f"feature {quote(name)} is {distinct[0]} in some records and {distinct[1]} in others. "
            "Export it with one type, or give it one in `types`."
        )
    return distinct[0] if distinct else None


def unify(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Every column of any schema, in order of first appearance, wide enough for all."""
    kinds: dict[str, pa.DataType] = {}
    previous = None
    for schema in schemas:
        if previous is None or schema != previous:
            for name, kind in zip(schema.names, schema.types, strict=True):
                kinds[name] = widen(kinds.get(name, kind), kind)
        previous = schema
    return pa.schema(kinds.items())


def with_types(schema: pa.Schema, named: Mapping[str, str], exclude: Sequence[str]) -> pa.Schema:
    """Applies the user's `types` and `exclude`. A column with no value at all becomes text."""
    fields = []
    for name, kind in zip(schema.names, schema.types, strict=True):
        values = DECLARED[named[name]].arrow_type if name in named else value_type(kind)
        values = pa.string() if types.is_null(values) else values
        if name not in exclude:
            fields.append((name, with_values(kind, values)))
    return pa.schema(fields)


def concatenate(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    """One batch of all the rows. Batches of tf.Examples may each lack some of the columns."""
    if any(batch.schema != batches[0].schema for batch in batches[1:]):
        schema = unify(batch.schema for batch in batches)
        batches = [conform(batch, schema) for batch in batches]
    if len(batches) == 1 or not any(batch.num_rows for batch in batches):
        return batches[0]
    return single_batch(pa.Table.from_batches(batches).combine_chunks())


def coalesced(first: pa.Array, second: pa.Array) -> pa.Array:
    """The values of `first` or, where it has none, of `second`."""
    kind, rows = widen(first.type, second.type), np.arange(len(first))
    both = pa.concat_arrays([cast(column, kind) for column in (first, second)])
    return both.take(np.where(validity(first), rows, len(first) + rows))


def flatten(
    batch: pa.RecordBatch,
    exclude: Collection[str] = (),
    joined: set[str] | None = None,
    keeps_lists: bool = False,
) -> pa.RecordBatch:
    """Turns nested fields into columns named `parent.child`, and decodes dictionaries.

    A row's lists of lists become one list. `joined` receives the names of such columns. With
    `keeps_lists`, a list of structs also gives the column `name + ITEMS`, with a null for each.
    """
    flattener = _Flattener(exclude, set() if joined is None else joined, keeps_lists)
    columns: dict[str, pa.Array] = {}
    for parent, column in zip(batch.schema.names, batch.columns, strict=True):
        for name, leaf in flattener.leaves(parent, column, depth=1):
            if name in columns:
                raise InputError(f"two columns are named {quote(name)}. Rename one.")
            columns[name] = leaf
    if len(columns) > streams.MAX_COLUMNS:
        raise InputError(f"{streams.TOO_MANY_COLUMNS}. Export fewer.")
    return make_batch(columns, batch.num_rows)


def is_plain(schema: pa.Schema) -> bool:
    """Whether it has only the usual numbers and text, so that no column needs a closer look."""
    return {kind.id for kind in schema.types} <= _PLAIN_TYPES


def report_joined(names: Iterable[str]) -> None:
    if names := sorted(names):
        notify(f"The lists of lists in {listing(names)} are read as one list for each row.")


def packed_intervals(batch: pa.RecordBatch, names: Collection[str]) -> pa.RecordBatch:
    """Makes durations of these columns, which hold months, days and milliseconds in 12 bytes."""
    return map_values(batch, names, _unpacked)


def _unpacked(column: pa.Array) -> pa.Array:
    if not is_bytes(column.type):
        return column
    offsets, data = binary_parts(column.fill_null(bytes(12)))
    parts = data[offsets[0] : offsets[-1]].copy().view("<u4").reshape(-1, 3).T
    return _durations(parts, validity(column))


def milliseconds_of(months: Any, days: Any, milliseconds: Any) -> Any:
    """Of an interval. A month counts as 30 days, as it does when SQL compares them."""
    return (np.int64(months) * 30 + days) * _DAY_MILLISECONDS + milliseconds


def _durations(parts: Iterable[np.ndarray], valid: np.ndarray) -> pa.Array:
    return pa.array(np.atleast_1d(milliseconds_of(*parts)), mask=~valid).view(pa.duration("ms"))


@dataclass(frozen=True)
class _Flattener:
    """Holds the arguments of `flatten`."""

    exclude: Collection[str]
    joined: set[str]
    keeps_lists: bool

    def leaves(self, name: str, column: pa.Array, depth: int) -> _Leaves:
        kind = column.type
        if depth > streams.MAX_NESTING:
            raise InputError(f"in column {quote(name)}, {streams.TOO_DEEP}. Flatten it.")
        if name in self.exclude:  # Still named, so that a mistyped exclusion is noticed.
            yield name, pa.nulls(len(column))
        elif kind.id in _PLAIN_TYPES:
            yield name, column
        elif isinstance(kind, pa.BaseExtensionType):
            is_json = kind.extension_name == "arrow.json"  # Bytes, as pyarrow 10 reads it.
            storage = column.storage.cast(pa.binary()) if is_json else column.storage
            yield from self.leaves(name, storage, depth)
        elif types.is_dictionary(kind):
            yield from self.leaves(name, column.dictionary_decode(), depth)
        elif types.is_struct(kind):
            for field, child in zip(kind, column.flatten(), strict=True):
                yield from self.leaves(f"{name}.{field.name}", child, depth + 1)
        elif types.is_map(kind):
            offsets = column.offsets.to_numpy() if len(column) else np.zeros(1, np.int64)
            entries = list_array(offsets, column.values, validity(column))
            yield from self.leaves(name, entries, depth)
        elif is_list(kind) or _family(kind).endswith("list_view"):
            yield from self._list_leaves(name, column, depth)
        elif types.is_interval(kind):
            parts = view(column.buffers()[1], np.int64)[2 * column.offset :][: 2 * len(column)]
            months, days = parts[::2].copy().view(np.int32).reshape(-1, 2).T
            yield name, _durations([months, days, parts[1::2] // 10**6], validity(column))
        elif types.is_decimal(kind) and kind.bit_width < 128:
            yield name, column.cast(pa.decimal128(kind.precision, kind.scale))
        else:
            yield name, cast(column, _USUAL_TYPES.get(_family(kind), kind))

    def _list_leaves(self, name: str, column: pa.Array, depth: int) -> _Leaves:
        lengths, values = list_parts(column) if is_list(column.type) else _list_view_parts(column)
        if self.keeps_lists and (types.is_struct(values.type) or types.is_null(values.type)):
            items = list_array(offsets_of(lengths), pa.nulls(len(values)), validity(column))
            yield name + ITEMS, items
            if values.type == pa.struct([]):
                yield name, items
        for leaf_name, leaf in self.leaves(name, values, depth + 1):
            offsets = offsets_of(lengths)
            if is_list(leaf.type):
                self.joined.add(leaf_name)
                inner_lengths, leaf = list_parts(leaf)
                offsets = offsets_of(inner_lengths)[offsets]
            yield leaf_name, list_array(offsets, leaf, validity(column))


def _family(kind: pa.DataType) -> str:
    """The type's name without its parameters. pyarrow 10 has no test for the newer types."""
    return re.split(r"[<\[(]", str(kind), maxsplit=1)[0]


def _list_view_parts(column: pa.Array) -> tuple[np.ndarray, pa.Array]:
    return column.sizes.to_numpy() * validity(column), column.flatten()
