"""One schema for files that do not all have the same columns and types."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import pyarrow as pa
from pyarrow import types

from fullcount.errors import InputError, listing, notify, quote
from fullcount.kernels.columns import (
    conform,
    is_bytes,
    is_list,
    is_text,
    single_batch,
    unit_of,
    value_type,
    with_values,
)
from fullcount.readers.readings import DECLARED

Kind = TypeVar("Kind")


def common_schema(by_file: Mapping[str, pa.Schema]) -> pa.Schema:
    """Unifies the files' schemas, and says where they differ in a way that shows in the result."""
    common = unify(by_file.values())
    differing = {path: schema for path, schema in by_file.items() if schema != common}
    texts = {field.name for field in common if _is_textual(field.type)}
    lacking: Counter[str] = Counter()
    for path, schema in differing.items():
        lacking.update(set(common.names) - set(schema.names))
        for field in schema:
            kind = value_type(field.type)
            if field.name in texts and not _is_textual(kind) and not types.is_null(kind):
                texts.remove(field.name)
                notify(
                    f"Column {quote(field.name)} is {kind} in {path} but not in every file, "
                    "so it is read as text."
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


def one_type(name: str, kinds: Iterable[Kind | None]) -> Kind | None:
    """The type of a feature, from those of its parts that have one. As in TFDV, they must agree."""
    found = list(dict.fromkeys(kind for kind in kinds if kind is not None))
    if len(found) > 1:
        raise InputError(
            f"feature {quote(name)} is {found[0]} in some records and {found[1]} in others. "
            "Export it with one type, or give it one in `types`."
        )
    return found[0] if found else None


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
