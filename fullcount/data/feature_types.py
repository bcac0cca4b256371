"""TensorFlow's three feature types, and converting Arrow columns to lists of them."""

from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import types

from fullcount.engine.kernels.buffers import list_array, offsets_of, validity
from fullcount.engine.kernels.columns import (
    cast,
    is_list,
    is_whole_decimal,
    list_parts,
    make_batch,
    named_columns,
    value_type,
)
from fullcount.errors import InputError, quote


class FeatureType(NamedTuple):
    """One feature type, as each library names it.

    Attributes:
        code: In tf.Metadata's schema.
        name: In the `types` setting.
        dtype: In TensorFlow.
        kind: In TFDV's statistics.
    """

    code: int
    arrow: pa.DataType
    name: str
    dtype: str
    kind: str


BYTES = FeatureType(1, pa.large_binary(), "string", "string", "STRING")
INT = FeatureType(2, pa.int64(), "int", "int64", "INT")
FLOAT = FeatureType(3, pa.float32(), "float", "float32", "FLOAT")
BY_CODE = {known.code: known for known in (BYTES, INT, FLOAT)}
BY_DTYPE = {known.dtype: known for known in (BYTES, INT, FLOAT)}


def feature_type(kind: pa.DataType) -> FeatureType | None:
    """None for a column of nulls. Dates and times become text, as they are in CSV."""
    kind = value_type(kind)
    is_whole = types.is_integer(kind) or is_whole_decimal(kind)
    if is_whole or types.is_boolean(kind) or types.is_duration(kind):
        return INT
    if types.is_floating(kind) or types.is_decimal(kind):
        return FLOAT
    return None if types.is_null(kind) else BYTES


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
    return cast(values, kind, exact=kind != pa.float32())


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
        inferred = {name: feature_type(column.type) for name, column in columns.items()}
        kinds = {name: known.arrow if known else pa.null() for name, known in inferred.items()}
    else:
        kinds = {f.name: BY_CODE.get(f.type, BYTES).arrow for f in schema.feature}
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
