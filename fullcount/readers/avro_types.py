"""An Avro schema as Arrow types."""

import struct
from collections.abc import Collection
from functools import reduce
from typing import Any

import pyarrow as pa

from fullcount.errors import InputError, quote
from fullcount.readers import limits
from fullcount.readers.nesting import milliseconds_of
from fullcount.readers.schemas import widen

_PLAIN = {
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "bytes": pa.binary(),
    "string": pa.string(),
}
_OTHER = {"null": pa.null(), "enum": pa.string(), "fixed": pa.binary()}
_LOGICAL = {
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
_NATIVE_LOGICAL = (None, "date", "timestamp-millis", "timestamp-micros")


def arrow_schema(schema: Any, exclude: Collection[str]) -> pa.Schema:
    if not isinstance(schema, dict) or schema["type"] != "record":
        raise InputError("Avro rows that are not records are not supported. Export records.")
    named = {schema["name"]: schema}
    return pa.schema(
        (name, pa.null() if name in exclude else _arrow_type(kind, name, named, 1))
        for name, kind in ((field["name"], field["type"]) for field in schema["fields"])
    )


def polars_can_read(schema: Any) -> bool:
    """Polars decodes the common types natively. fastavro, a row at a time, decodes the rest."""
    if isinstance(schema, list):
        values = [branch for branch in schema if branch != "null"]
        return len(schema) == 2 and len(values) == 1 and polars_can_read(values[0])
    if isinstance(schema, str):
        return schema in _PLAIN
    if schema["type"] == "record":
        return all(polars_can_read(field["type"]) for field in schema["fields"])
    if schema["type"] == "array":
        return polars_can_read(schema["items"])
    return schema["type"] in _PLAIN and schema.get("logicalType") in _NATIVE_LOGICAL


def arrow_value(value: Any, kind: pa.DataType) -> Any:
    """One of fastavro's values in the form that Arrow takes for `kind`."""
    if value is None or kind == pa.null():
        return None
    if pa.types.is_map(kind):
        return [(key, arrow_value(item, kind.item_type)) for key, item in value.items()]
    if pa.types.is_struct(kind):
        return {field.name: arrow_value(value[field.name], field.type) for field in kind}
    if pa.types.is_list(kind):
        return [arrow_value(item, kind.value_type) for item in value]
    if pa.types.is_duration(kind):
        return int(milliseconds_of(*struct.unpack("<3I", value)))
    return value


def without_logical_types(schema: Any) -> Any:
    """fastavro then gives the stored numbers. Its own times end with the year 9999."""
    if isinstance(schema, list):
        return list(map(without_logical_types, schema))
    if not isinstance(schema, dict):
        return schema
    dropped = () if schema.get("logicalType") == "decimal" else ("logicalType",)
    return {
        key: value if key == "default" else without_logical_types(value)
        for key, value in schema.items()
        if key not in dropped and not key.startswith("__")
    }


def _arrow_type(schema: Any, column: str, named: dict[str, Any], depth: int) -> pa.DataType:
    def inner(child: Any) -> pa.DataType:
        return _arrow_type(child, column, named, depth + 1)

    if depth > limits.MAX_NESTING:
        raise InputError(f"in column {quote(column)}, {limits.TOO_DEEP}. Name it in `exclude`.")
    if isinstance(schema, list):
        kinds = [kind for kind in map(inner, schema) if kind != pa.null()] or [pa.null()]
        numeric = all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in kinds)
        if len(kinds) > 1 and not numeric:
            raise InputError(
                f"column {quote(column)} is a union of unlike types, which is not supported. "
                "Name it in `exclude`."
            )
        return reduce(widen, kinds)
    if isinstance(schema, str):
        return inner(named[schema]) if schema in named else (_PLAIN | _OTHER)[schema]
    if "name" in schema:
        named[schema["name"]] = schema
    if schema.get("logicalType") == "decimal":
        if schema["precision"] > 76:
            raise InputError(f"column {quote(column)}: decimals over 76 digits are not supported.")
        decimal = pa.decimal128 if schema["precision"] <= 38 else pa.decimal256
        return decimal(schema["precision"], schema.get("scale", 0))
    if schema.get("logicalType") in _LOGICAL:
        return _LOGICAL[schema["logicalType"]]
    if schema["type"] == "record":
        return pa.struct((field["name"], inner(field["type"])) for field in schema["fields"])
    if schema["type"] == "array":
        return pa.list_(inner(schema["items"]))
    if schema["type"] == "map":
        return pa.map_(pa.string(), inner(schema["values"]))
    return inner(schema["type"])
