"""Plans Avro container files as runs of blocks, and reads them.

A kernel decodes the usual schemas. fastavro reads the header, and other schemas a row at a time.
"""

import io
import struct
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import accumulate, chain, islice
from typing import Any, BinaryIO

import cramjam
import fastavro
import pyarrow as pa
from isal import isal_zlib

from fullcount.data.readers import streams
from fullcount.data.readers.avro_decoder import LOGICAL_TYPES, PRIMITIVE_TYPES, Decoder
from fullcount.data.readers.dataset import Columns, Dataset, InputUnit, Planning
from fullcount.data.readers.schemas import (
    common_schema,
    flatten,
    milliseconds_of,
    report_joined,
    widen,
)
from fullcount.data.readers.streams import Source, open_file, seekable_path
from fullcount.engine import map_in_order
from fullcount.engine.fingerprints import DERIVED
from fullcount.engine.kernels.columns import empty_batch, single_batch
from fullcount.engine.ledger import ranges_by_size
from fullcount.errors import InputError, naming, notify, quote
from fullcount.storage.remote import changed

_SYNC_BYTES = 16
_CODECS = ("null", "deflate", "snappy", "zstandard", "bzip2", "xz")
# Blocks are compressed, so fewer bytes of them than of text make a batch.
_BATCH_BYTES = streams.CHUNK_BYTES // 4
# Some writers put a whole table in one block.
_MAX_INFLATED_BYTES = 2**30
_PART_BYTES = 2**20
# Snappy's densest element copies 64 bytes for 3.
_MAX_SNAPPY_RATIO = 22
_OTHER_TYPES = {"null": pa.null(), "enum": pa.string(), "fixed": pa.binary()}


def _arrow_schema(schema: Any, exclude: Collection[str]) -> pa.Schema:
    if not isinstance(schema, dict) or schema["type"] != "record":
        raise InputError("Avro rows that are not records are not supported. Export records.")
    named = {schema["name"]: schema}
    return pa.schema(
        (name, pa.null() if name in exclude else _arrow_type(kind, name, named, 1))
        for name, kind in ((field["name"], field["type"]) for field in schema["fields"])
    )


def _arrow_value(value: Any, kind: pa.DataType) -> Any:
    """One of fastavro's values in the form that Arrow takes for `kind`."""
    if value is None or kind == pa.null():
        return None
    if pa.types.is_map(kind):
        return [(key, _arrow_value(item, kind.item_type)) for key, item in value.items()]
    if pa.types.is_struct(kind):
        return {field.name: _arrow_value(value[field.name], field.type) for field in kind}
    if pa.types.is_list(kind):
        return [_arrow_value(item, kind.value_type) for item in value]
    if pa.types.is_duration(kind):
        return int(milliseconds_of(*struct.unpack("<3I", value)))
    return value


def _without_logical_types(schema: Any) -> Any:
    """fastavro then gives the stored numbers. Its own times end with the year 9999."""
    if isinstance(schema, list):
        return list(map(_without_logical_types, schema))
    if not isinstance(schema, dict):
        return schema
    dropped = () if schema.get("logicalType") == "decimal" else ("logicalType",)
    return {
        key: value if key == "default" else _without_logical_types(value)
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
        return inner(named[schema]) if schema in named else (PRIMITIVE_TYPES | _OTHER_TYPES)[schema]
    if "name" in schema:
        named[schema["name"]] = schema
    if schema.get("logicalType") == "decimal":
        if schema["precision"] > 76:
            raise InputError(f"column {quote(column)}: decimals over 76 digits are not supported.")
        decimal = pa.decimal128 if schema["precision"] <= 38 else pa.decimal256
        return decimal(schema["precision"], schema.get("scale", 0))
    if schema.get("logicalType") in LOGICAL_TYPES:
        return LOGICAL_TYPES[schema["logicalType"]]
    if schema["type"] == "record":
        return pa.struct((field["name"], inner(field["type"])) for field in schema["fields"])
    if schema["type"] == "array":
        return pa.list_(inner(schema["items"]))
    if schema["type"] == "map":
        return pa.map_(pa.string(), inner(schema["values"]))
    return inner(schema["type"])


@dataclass(frozen=True)
class _AvroReader:
    """Reads one file. A unit is a range of `spans`: the start and end of a run of blocks each.

    Attributes:
        schema, stored: The file's schema, as Avro and as Arrow has it.
        decoder: None if only fastavro can decode that schema.
    """

    path: str
    codec: str
    sync: bytes
    spans: Sequence[tuple[int, int]]
    schema: Any
    stored: pa.Schema
    decoder: Decoder | None = field(metadata=DERIVED)
    exclude: Sequence[str]

    def read(self, unit: InputUnit, columns: Columns) -> Iterator[pa.RecordBatch]:
        def start(span: tuple[int, int]) -> Iterator[pa.RecordBatch]:
            """Idle cores decode only a span's first batch. It has more if it inflates hugely."""
            batches = self._batches(unit.source, *span)
            return chain(list(islice(batches, 1)), batches)

        return chain.from_iterable(map_in_order(start, self.spans[unit.start : unit.end]))

    def _batches(self, source: str, start: int, end: int) -> Iterator[pa.RecordBatch]:
        with open_file(self.path) as file:
            file.seek(start)
            if len(stored := file.read(end - start)) != end - start:
                raise changed(source)
        decode = self.decoder.decode if self.decoder else self._decode_by_row
        try:
            for blocks, rows in self._inflated(stored):
                for batch in decode(blocks, rows):
                    batch.validate(full=True)
                    yield flatten(batch, self.exclude)
        except streams.RecordTooLarge as error:
            raise InputError(f"byte {start:,}: {error}. Export less in each.") from None
        except (InputError, MemoryError):
            raise
        except Exception as error:  # In fastavro and the codecs, damage raises anything.
            raise _damaged(source, start, error) from None

    def _inflated(self, stored: bytes) -> Iterator[tuple[list[bytes], int]]:
        """Runs of inflated blocks, and the rows in each run."""
        file, blocks, rows, size = io.BytesIO(stored), [], 0, 0
        while file.tell() < len(stored):
            rows += _read_long(file)
            blocks.append(_inflate(file.read(_read_long(file)), self.codec))
            size += len(blocks[-1])
            if file.read(_SYNC_BYTES) != self.sync:
                raise ValueError("the block's end marker is missing")
            if size >= streams.MAX_RECORD_BYTES or file.tell() == len(stored):
                yield blocks, rows
                blocks, rows, size = [], 0, 0

    def _decode_by_row(self, blocks: Sequence[bytes], rows: int) -> Iterator[pa.RecordBatch]:
        file, row_type = io.BytesIO(b"".join(blocks)), pa.struct(self.stored)
        schema = fastavro.parse_schema(_without_logical_types(self.schema))
        step = max(1, streams.BATCH_CELLS // max(1, len(self.stored)))
        for first in range(0, rows, step):
            records = [
                _arrow_value(fastavro.schemaless_reader(file, schema, None), row_type)
                for _ in range(min(step, rows - first))
            ]
            if first + step >= rows and file.read(1):
                raise ValueError("a block holds more than its rows")
            yield single_batch(pa.Table.from_pylist(records, self.stored))


def _read_long(file: BinaryIO) -> Any:
    return fastavro.schemaless_reader(file, "long", None)


def _inflate(block: bytes, codec: str) -> bytes:
    if codec == "null":
        return block
    if codec == "snappy":  # It starts with its inflated size, and ends with a CRC-32.
        size = cramjam.snappy.decompress_raw_len(block)
        if size > _MAX_SNAPPY_RATIO * len(block):
            raise ValueError("a block's size is impossible")
        if size <= _MAX_INFLATED_BYTES:
            inflated = bytes(cramjam.snappy.decompress_raw(block[:-4]))
            if isal_zlib.crc32(inflated) != int.from_bytes(block[-4:], "big"):
                raise ValueError("a block fails its checksum")
            return inflated
    else:
        parts, size = [], 0
        for part in _inflated_parts(block, codec):
            parts.append(part)
            if (size := size + len(part)) > _MAX_INFLATED_BYTES:
                break
        else:
            return b"".join(parts)
    raise streams.RecordTooLarge(
        f"an Avro block inflates to over the limit of {_MAX_INFLATED_BYTES // 2**20:,} MiB"
    )


def _inflated_parts(block: bytes, codec: str) -> Iterator[bytes]:
    if codec == "deflate":
        inflater = isal_zlib.decompressobj(wbits=-15)
        while not inflater.eof and (part := inflater.decompress(block, _PART_BYTES)):
            yield part
            block = inflater.unconsumed_tail
    else:
        with streams.DECOMPRESSORS[codec.replace("zstandard", "zstd")](io.BytesIO(block)) as file:
            yield from iter(partial(file.read, _PART_BYTES), b"")


def plan(sources: Sequence[Source], planning: Planning) -> Dataset:
    units: list[InputUnit] = []
    schemas, joined = {}, set[str]()
    for number, source in enumerate(sources):
        with naming(source.path):
            reader, rows = _open(source, planning)
            schemas[source.path] = flatten(
                empty_batch(reader.stored), reader.exclude, joined
            ).schema
        sizes = [4 * (end - start) for start, end in reader.spans]
        units += planning.block_units(number, source.path, sizes, rows, reader)
    report_joined(joined)
    return Dataset("avro", units, common_schema(schemas), file_schemas=schemas)


def _open(source: Source, planning: Planning) -> tuple[_AvroReader, list[int]]:
    """The file's reader, and the rows in each of its spans."""
    path = seekable_path(source, planning.work_dir)
    with open_file(path) as file:
        try:
            container = fastavro.block_reader(file)
        except InputError:  # The store failed, not the file.
            raise
        except Exception as error:
            raise _damaged(source.path, 0, error) from None
        header_size = file.tell()
        file.seek(header_size - _SYNC_BYTES)
        sync = file.read(_SYNC_BYTES)
        blocks = list(_blocks(file, sync, source.path))
    if container.codec not in _CODECS:
        raise InputError(f"the Avro codec {quote(container.codec)} is not supported. Use deflate.")
    sizes = [size for size, _ in blocks]
    bounds = list(accumulate(sizes, initial=header_size))
    groups = [(first, last) for first, last in ranges_by_size(sizes, _BATCH_BYTES) if first < last]
    spans = [(bounds[first], bounds[last]) for first, last in groups]
    schema, exclude = container.writer_schema, planning.options.exclude
    stored, decoder = _arrow_schema(schema, exclude), Decoder.for_schema(schema)
    if decoder is None:
        notify(f"{source.path}: its Avro types need the slower, row-by-row decoder.")
    reader = _AvroReader(path, container.codec, sync, spans, schema, stored, decoder, exclude)
    return reader, [sum(rows for _, rows in blocks[first:last]) for first, last in groups]


def _blocks(file: BinaryIO, sync: bytes, source: str) -> Iterator[tuple[int, int]]:
    """Each block's size and row count, without decompressing it."""
    while file.peek(1):  # type: ignore[attr-defined]
        start = file.tell()
        try:
            rows, size = _read_long(file), _read_long(file)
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
