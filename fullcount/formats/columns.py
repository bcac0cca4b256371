"""The one table shape all formats share: flat columns of scalars or of lists of scalars."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from fullcount.errors import InputError, quote
from fullcount.formats import limits
from fullcount.formats.kernels import list_array, offsets_of, validity
from fullcount.formats.selection import without_nulls

Kind = TypeVar("Kind")

# The largest integer that a double holds together with all smaller ones.
MAX_EXACT_FLOAT = 2**53
NAMED_TYPES = {"int": pa.int64(), "float": pa.float64(), "string": pa.string()}


def is_list(kind: pa.DataType) -> bool:
    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def is_text(kind: pa.DataType) -> bool:
    return types.is_string(kind) or types.is_large_string(kind)


def is_bytes(kind: pa.DataType) -> bool:
    return types.is_binary(kind) or types.is_large_binary(kind)


def value_type(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if is_list(kind) else kind


def list_parts(column: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """How many values each row holds, and those values. A scalar is a list of one."""
    if types.is_null(column.type):
        return np.zeros(len(column), np.int64), column.slice(0, 0)
    if not is_list(column.type):
        return validity(column).astype(np.int64), without_nulls(column)
    if len(column) and not types.is_fixed_size_list(column.type):
        offsets = column.offsets.to_numpy()
        lengths = np.diff(offsets).astype(np.int64, copy=False)
        if not (
            column.null_count and (lengths * ~validity(column)).any()
        ):  # No values under a null.
            return lengths, column.values[offsets[0] : offsets[-1]]
    lengths = pc.list_value_length(column).fill_null(0).to_numpy().astype(np.int64, copy=False)
    return lengths, column.flatten()


def make_batch(columns: Mapping[str, pa.Array], rows: int) -> pa.RecordBatch:
    """A batch that knows its row count even with no columns."""
    if columns:
        return pa.RecordBatch.from_arrays(list(columns.values()), list(columns))
    return pa.RecordBatch.from_struct_array(pa.Array.from_buffers(pa.struct([]), rows, [None]))


def empty_batch(schema: pa.Schema) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([pa.nulls(0, kind) for kind in schema.types], schema.names)


def named_columns(batch: pa.RecordBatch) -> dict[str, pa.Array]:
    return dict(zip(batch.schema.names, batch.columns, strict=True))


def single_array(column: pa.ChunkedArray) -> pa.Array:
    if column.num_chunks == 1:
        return column.chunk(0)
    return pa.concat_arrays(column.chunks or [pa.nulls(0, column.type)])


def single_batch(table: pa.Table) -> pa.RecordBatch:
    arrays = [single_array(column) for column in table.columns]
    if not arrays:
        return make_batch({}, table.num_rows)
    return pa.RecordBatch.from_arrays(arrays, table.schema.names)


def flatten(batch: pa.RecordBatch, exclude: Collection[str] = ()) -> pa.RecordBatch:
    """Turns nested fields into columns named `parent.child`, and decodes dictionaries."""
    columns: dict[str, pa.Array] = {}
    for parent, column in zip(batch.schema.names, batch.columns, strict=True):
        for name, leaf in _leaves(parent, column, exclude, depth=1):
            if name in columns:
                raise InputError(f"two columns are named {quote(name)}. Rename one.")
            columns[name] = leaf
    if len(columns) > limits.MAX_COLUMNS:
        raise InputError(f"{limits.TOO_MANY_COLUMNS}. Export fewer.")
    return make_batch(columns, batch.num_rows)


def _leaves(
    name: str, column: pa.Array, exclude: Collection[str], depth: int
) -> Iterator[tuple[str, pa.Array]]:
    kind = column.type
    if depth > limits.MAX_NESTING:
        raise InputError(f"in column {quote(name)}, {limits.TOO_DEEP}. Flatten it.")
    if name in exclude:
        yield name, pa.nulls(len(column))  # Still named, so that a mistyped exclusion is noticed.
    elif isinstance(kind, pa.BaseExtensionType):
        yield from _leaves(name, column.storage, exclude, depth)
    elif types.is_dictionary(kind):
        yield from _leaves(name, column.dictionary_decode(), exclude, depth)
    elif types.is_struct(kind):
        for field, child in zip(kind, column.flatten(), strict=True):
            yield from _leaves(f"{name}.{field.name}", child, exclude, depth + 1)
    elif types.is_map(kind):
        entries = pa.struct([kind.key_field, kind.item_field])
        yield from _leaves(name, column.view(pa.list_(entries)), exclude, depth)
    elif is_list(kind):
        lengths, values = list_parts(column)
        for leaf_name, leaf in _leaves(name, values, exclude, depth + 1):
            if is_list(leaf.type):
                raise InputError(
                    f"column {quote(leaf_name)} holds lists of lists, which tf.Example cannot "
                    "express. Flatten it, or name it in `exclude`."
                )
            yield leaf_name, list_array(offsets_of(lengths), leaf, validity(column))
    elif types.is_fixed_size_binary(kind):
        yield name, column.cast(pa.binary())
    else:
        yield name, column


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
    if all(types.is_integer(kind) or types.is_floating(kind) for kind in both):
        return pa.float64()
    if all(map(types.is_timestamp, both)) and first.tz == second.tz:
        return max(both, key=lambda kind: ["s", "ms", "us", "ns"].index(kind.unit))
    return pa.binary() if any(map(is_bytes, both)) else pa.string()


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


def conform(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """The batch with exactly the schema's columns: absent ones as nulls, others cast."""
    if batch.schema == schema:
        return batch
    present = named_columns(batch)
    columns = {}
    for name, kind in zip(schema.names, schema.types, strict=True):
        try:
            found = present.get(name)
            columns[name] = pa.nulls(batch.num_rows, kind) if found is None else cast(found, kind)
        except pa.ArrowException as error:
            raise InputError(
                f"column {quote(name)} cannot be read as {kind} without loss "
                f"({str(error)[:120]}). Set its entry in `types` to string."
            ) from None
    return make_batch(columns, batch.num_rows)


def cast(column: pa.Array, kind: pa.DataType) -> pa.Array:
    """A checked cast that also turns scalars into lists of one, and such lists into scalars."""
    if column.type == kind:
        return column
    if column.null_count == len(column):
        return pa.nulls(len(column), kind)
    if is_list(kind):
        lengths, values = list_parts(column)
        return list_array(offsets_of(lengths), cast(values, kind.value_type), validity(column))
    if is_list(column.type):
        lengths, values = list_parts(column)
        if lengths.max() > 1:
            raise pa.ArrowInvalid("a row holds several values")
        if not lengths.all():
            values = values.take(pa.array(offsets_of(lengths)[:-1], mask=lengths == 0))
        return cast(values, kind)
    if types.is_float16(column.type):
        widened = column.to_numpy(zero_copy_only=False).astype(np.float32)
        return cast(pa.array(widened, mask=~validity(column)), kind)
    if (is_text(kind) or is_bytes(kind)) and not (is_text(column.type) or is_bytes(column.type)):
        return _as_text(column).cast(kind)
    return column.cast(kind)


def _as_text(column: pa.Array) -> pa.Array:
    if types.is_timestamp(column.type) and column.type.tz:  # As UTC: needs no time zone database.
        naive = column.view(pa.timestamp(column.type.unit)).cast(pa.string())
        return pc.binary_join_element_wise(naive, "Z", "")
    if types.is_decimal(column.type):  # pyarrow 10 has no cast for this.
        import polars

        return polars.Series(column).cast(polars.String).to_arrow().cast(pa.string())
    return column.cast(pa.string())


def with_types(schema: pa.Schema, named: Mapping[str, str], exclude: Sequence[str]) -> pa.Schema:
    """Applies the user's `types` and `exclude`. A column with no value at all becomes text."""
    fields = []
    for name, kind in zip(schema.names, schema.types, strict=True):
        values = NAMED_TYPES[named[name]] if name in named else value_type(kind)
        values = pa.string() if types.is_null(values) else values
        if name not in exclude:
            fields.append((name, pa.large_list(values) if is_list(kind) else values))
    return pa.schema(fields)
