"""Adapts the raw schema to the columns' formats, and lists the columns that a plan can read."""

import math
from collections.abc import Collection
from dataclasses import replace

import pyarrow as pa
from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount.data.column_formats import ColumnFormat, ColumnFormats, typed
from fullcount.data.feature_types import BY_CODE, BYTES
from fullcount.engine.kernels.columns import value_type
from fullcount.features.columns import Column
from fullcount.statistics.files import is_in_use


def with_formats(schema: schema_pb2.Schema, formats: ColumnFormats) -> schema_pb2.Schema:
    """A copy of the schema for converted columns. It was inferred from the columns as stored."""
    fitted = schema_pb2.Schema.FromString(schema.SerializeToString())
    for feature in fitted.feature:
        column_format = formats.get(feature.name, ColumnFormat())
        is_filled = column_format.has_gaps and column_format.fills_gaps
        is_converted = column_format.is_huge or (is_filled and column_format.type == "float")
        if feature.type == schema_pb2.INT and is_converted and column_format.type != "int":
            feature.type = schema_pb2.FLOAT if column_format.type == "float" else schema_pb2.BYTES
            feature.ClearField("int_domain")
        if feature.type == schema_pb2.BYTES and column_format.type == "duration":
            feature.type = schema_pb2.INT
            feature.ClearField("domain_info")
        if is_filled and len(feature.shape.dim) == 1:
            feature.shape.dim[0].size = column_format.width
        elif is_filled and feature.HasField("value_count"):
            feature.value_count.min = feature.value_count.max = column_format.width
    return fitted


def _holds_one_value(feature: schema_pb2.Feature) -> bool:
    if feature.HasField("shape"):
        return all(dimension.size == 1 for dimension in feature.shape.dim)
    return feature.value_count.max == 1


def of_unknown_length(schema: schema_pb2.Schema) -> list[str]:
    """TFDV infers no length for a feature that some rows lack, even if no row has two values."""
    features = filter(is_in_use, schema.feature)
    return [f.name for f in features if not (f.HasField("shape") or f.HasField("value_count"))]


def plan_formats(
    formats: ColumnFormats,
    stored: pa.Schema | None,
    targets: Collection[str | None],
    has_graph: bool,
) -> dict[str, ColumnFormat]:
    """The formats that a plan reads with, which give a value one spelling.

    Whole numbers beyond int64 may be codes, and keep their digits as text. In lists, in `targets`
    and in a graph they are floats. A duration in `targets` is an amount, even if it was text.
    `stored` is the examples' own schema.
    """
    flat = {field.name for field in stored or () if not pa.types.is_nested(field.type)}

    def converted(name: str, column_format: ColumnFormat) -> ColumnFormat:
        kind = column_format.type
        if name in flat and name in targets and column_format.meaning == "duration":
            return column_format if has_graph else typed(column_format)
        if column_format.is_huge:
            kind = "string" if name in flat and name not in targets and not has_graph else "float"
        fills = bool(column_format.width) and kind in ("float", "string")
        return replace(column_format, type=kind, respells=True, fills_gaps=fills)

    return {name: converted(name, column_format) for name, column_format in formats.items()}


def allowing_gaps(schema: schema_pb2.Schema, scalars: Collection[str]) -> schema_pb2.Schema:
    """A copy of the schema in which `scalars` may be missing, as they can be in new data."""
    relaxed = schema_pb2.Schema.FromString(schema.SerializeToString())
    relaxed.ClearField("represent_variable_length_as_ragged")
    for feature in (feature for feature in relaxed.feature if feature.name in scalars):
        feature.value_count.min = feature.value_count.max = 1
        feature.presence.ClearField("min_fraction")
    return relaxed


def columns_of(
    schema: schema_pb2.Schema, stored: pa.Schema | None, formats: ColumnFormats | None
) -> dict[str, Column]:
    """The schema's features. `stored` is the examples' own schema, where their format has one."""
    fields = {field.name: field.type for field in stored or ()}
    columns = {}
    for feature in filter(is_in_use, schema.feature):
        name, kind = feature.name, BY_CODE.get(feature.type, BYTES).name
        column_format = (formats or {}).get(name)
        if column_format is None:  # Nothing has looked at the values.
            column_format = ColumnFormat(kind, has_line_breaks=True)
            column_format = (
                column_format.typed_as(fields[name]) if name in fields else column_format
            )
        is_flat = name in fields and not pa.types.is_nested(fields[name])
        is_list = not (is_flat or _holds_one_value(feature))
        if is_list and feature.HasField("shape"):
            column_format = replace(
                column_format, width=math.prod(dimension.size for dimension in feature.shape.dim)
            )
        values = value_type(fields.get(name, pa.null()))
        is_wide = values in (pa.float64(), pa.int64(), pa.uint64()) or pa.types.is_decimal(values)
        if kind == "float" and (values == pa.float32() or stored is None):
            column_format = replace(column_format, keeps_float32=True)
        columns[name] = Column(name, kind, column_format, is_list, is_wide)
    return columns
