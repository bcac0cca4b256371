"""An Avro schema as Arrow types.

Avro container files, planned as runs of blocks.
"""

import io
import struct
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from typing import Any, BinaryIO

import fastavro
import polars
import pyarrow as pa

from fullcount.data.readers import streams
from fullcount.data.readers.dataset import Columns, Dataset, InputUnit, Planning, runs
from fullcount.data.readers.schemas import (
    common_schema,
    flatten,
    milliseconds_of,
    report_joined,
    widen,
)
from fullcount.data.readers.streams import Source, open_file, seekable_path
from fullcount.engine import map_in_order
from fullcount.engine.kernels.columns import empty_batch, single_batch
from fullcount.errors import InputError, naming, notify, quote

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

    if depth > streams.MAX_NESTING:
        raise InputError(f"in column {quote(column)}, {streams.TOO_DEEP}. Name it in `exclude`.")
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


_SYNC_BYTES = 16
_CODECS = ("null", "deflate", "snappy", "zstandard", "bzip2", "xz")
# Blocks are compressed, so fewer bytes of them than of text make a batch.
_BATCH_BYTES = streams.CHUNK_BYTES // 4


@dataclass(frozen=True)
class AvroReader:
    """A unit is a range of `spans`, which give each batch's start, end and rows."""

    path: str
    header: bytes
    spans: Sequence[tuple[int, int, int]]
    stored: pa.Schema
    native: bool
    exclude: Sequence[str]

    def read(self, unit: InputUnit, columns: Columns) -> Iterator[pa.RecordBatch]:
        return map_in_order(
            lambda span: self._decode(unit.source, *span), self.spans[unit.start : unit.end]
        )

    def _decode(self, source: str, start: int, end: int, rows: int) -> pa.RecordBatch:
        with open_file(self.path) as file:
            file.seek(start)
            blocks = io.BytesIO(self.header + file.read(end - start))
        try:
            if self.native:
                table = polars.read_avro(blocks).to_arrow(compat_level=polars.CompatLevel.oldest())
            else:
                table = pa.Table.from_pylist(list(self._records(blocks)), self.stored)
            table.validate(full=True)
            if table.num_rows != rows:
                raise ValueError(f"{table.num_rows:,} of {rows:,} rows")
        except (Exception, polars.exceptions.PanicException) as error:  # Damage raises anything.
            raise _damaged(source, start, error) from None
        return flatten(single_batch(table), self.exclude)

    def _records(self, blocks: BinaryIO) -> Iterator[Any]:
        container, row_type = fastavro.block_reader(blocks), pa.struct(self.stored)
        schema = fastavro.parse_schema(without_logical_types(container.writer_schema))
        block: Any
        for block in container:
            for _ in range(block.num_records):
                yield arrow_value(fastavro.schemaless_reader(block.bytes_, schema, None), row_type)


def plan(sources: Sequence[Source], planning: Planning) -> Dataset:
    units: list[InputUnit] = []
    schemas, joined = {}, set[str]()
    for number, source in enumerate(sources):
        with naming(source.path):
            reader = _open(source, planning)
            schemas[source.path] = flatten(
                empty_batch(reader.stored), reader.exclude, joined
            ).schema
        sizes = [4 * (end - start) for start, end, _ in reader.spans]
        rows = [rows for _, _, rows in reader.spans]
        units += planning.block_units(number, source.path, sizes, rows, reader)
    report_joined(joined)
    return Dataset("avro", units, common_schema(schemas))


def _open(source: Source, planning: Planning) -> AvroReader:
    path = seekable_path(source, planning.work_dir)
    with open_file(path) as file:
        try:
            container = fastavro.block_reader(file)
        except InputError:  # The store failed, not the file.
            raise
        except Exception as error:
            raise _damaged(source.path, 0, error) from None
        header_size = file.tell()
        file.seek(0)
        header = file.read(header_size)
        blocks = list(_blocks(file, header[-_SYNC_BYTES:], source.path))
    bounds = list(accumulate((size for size, _ in blocks), initial=header_size))
    spans = [
        (bounds[start], bounds[end], sum(rows for _, rows in blocks[start:end]))
        for start, end in runs([size for size, _ in blocks], _BATCH_BYTES)
        if start < end
    ]
    schema, exclude = container.writer_schema, planning.options.exclude
    if container.codec not in _CODECS:
        raise InputError(f"the Avro codec {quote(container.codec)} is not supported. Use deflate.")
    native = container.codec in ("null", "deflate", "snappy") and polars_can_read(schema)
    if not native:
        notify(f"{source.path}: its Avro codec or types need the slower, row-by-row decoder.")
    return AvroReader(path, header, spans, arrow_schema(schema, exclude), native, exclude)


def _blocks(file: BinaryIO, sync: bytes, source: str) -> Iterator[tuple[int, int]]:
    """Each block's size and row count, without decompressing it."""
    while file.peek(1):  # type: ignore[attr-defined]
        start = file.tell()
        try:
            rows: Any = fastavro.schemaless_reader(file, "long", None)
            size: Any = fastavro.schemaless_reader(file, "long", None)
            if not (
                0 <= size <= 4 * streams.MAX_RECORD_BYTES and 0 <= rows <= max(1024 * size, 2**20)
            ):
                raise ValueError(f"a block of {rows:,} rows in {size:,} bytes")
            file.seek(size, io.SEEK_CUR)
            if file.read(_SYNC_BYTES) != sync:
                raise ValueError("the block's end marker is missing")
        except InputError:
            raise
        except (EOFError, IndexError, OverflowError, TypeError, ValueError) as error:
            raise _damaged(source, start, error) from None
        yield file.tell() - start, rows


def _damaged(source: str, position: int, error: BaseException) -> InputError:
    return InputError(
        f"{source}, byte {position:,}: the Avro file is cut or corrupt ({str(error)[:120]}). "
        "Copy or export it again."
    )
