"""Presents lossless columns as the lists of int64, float32 or bytes that TensorFlow expects."""

from typing import Any

import pyarrow as pa
from pyarrow import types

from fullcount.errors import InputError, quote
from fullcount.formats.columns import (
    cast,
    is_list,
    list_parts,
    make_batch,
    named_columns,
    value_type,
)
from fullcount.formats.kernels import list_array, offsets_of, validity

# By tf.Metadata's FeatureType: BYTES, INT, FLOAT.
_SCHEMA_TYPES = {1: pa.large_binary(), 2: pa.int64(), 3: pa.float32()}


def feature_type(kind: pa.DataType) -> pa.DataType:
    """The tf.Example type of a column. Dates and times become text, as they are in CSV."""
    kind = value_type(kind)
    if types.is_integer(kind) or types.is_boolean(kind) or types.is_duration(kind):
        return pa.int64()
    if types.is_floating(kind) or types.is_decimal(kind):
        return pa.float32()
    return kind if types.is_null(kind) else pa.large_binary()


def feature_parts(column: pa.Array) -> tuple[Any, pa.Array]:
    """Like `list_parts`, without the nulls inside lists, which tf.Example cannot hold."""
    lengths, values = list_parts(column)
    if is_list(column.type) and values.null_count:
        kept_before = offsets_of(validity(values))[offsets_of(lengths)]
        return kept_before[1:] - kept_before[:-1], values.filter(values.is_valid())
    return lengths, values


def to_feature(column: pa.Array, kind: pa.DataType) -> pa.Array:
    """One column as `large_list<kind>`. A missing scalar becomes a null list."""
    if types.is_null(kind):
        return pa.nulls(len(column))
    lengths, values = feature_parts(column)
    return list_array(offsets_of(lengths), _as_values(values, kind), validity(column))


def _as_values(values: pa.Array, kind: pa.DataType) -> pa.Array:
    rounded = kind == pa.float32() and not types.is_float16(values.type)
    if rounded and len(values) > values.null_count:
        return values.cast(kind, safe=False)
    return cast(values, kind)


def to_tfx_batch(
    batch: pa.RecordBatch, schema: Any = None, keep_flat: bool = False
) -> pa.RecordBatch:
    """The batch as tfx-bsl would decode it from tf.Examples.

    Args:
        schema: A tf.Metadata schema. The result then has exactly its features, in its types.
        keep_flat: Leaves a column of scalars flat, which saves making a list of each.
    """
    columns = named_columns(batch)
    if schema is None:
        kinds = {name: feature_type(column.type) for name, column in columns.items()}
    else:
        kinds = {f.name: _SCHEMA_TYPES.get(f.type, pa.large_binary()) for f in schema.feature}
    features = {}
    for name, kind in kinds.items():
        column = columns[name] if name in columns else pa.nulls(batch.num_rows)
        try:
            convert = _as_values if keep_flat and not is_list(column.type) else to_feature
            features[name] = convert(column, kind)
        except pa.ArrowException as error:
            raise InputError(
                f"Column {quote(name)} holds {column.type}, which TensorFlow cannot take as {kind} "
                f"({str(error)[:120]}). Correct the schema, or the column's entry in `types`."
            ) from None
    return make_batch(features, batch.num_rows)
