"""Avro container files, planned as runs of blocks."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, BinaryIO

import fastavro
import polars
import pyarrow as pa

from fullcount.engine import map_in_order
from fullcount.errors import InputError, naming, notify, quote
from fullcount.kernels.columns import empty_batch, single_batch
from fullcount.readers import limits
from fullcount.readers.avro_types import (
    arrow_schema,
    arrow_value,
    polars_can_read,
    without_logical_types,
)
from fullcount.readers.dataset import Columns, Dataset, InputUnit, Planning, runs
from fullcount.readers.nesting import flatten, report_joined
from fullcount.readers.schemas import common_schema
from fullcount.readers.streams import Source, open_file, seekable_path

_SYNC_BYTES = 16
_CODECS = ("null", "deflate", "snappy", "zstandard", "bzip2", "xz")
# Blocks are compressed, so fewer bytes of them than of text make a batch.
_BATCH_BYTES = limits.CHUNK_BYTES // 4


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
                0 <= size <= 4 * limits.MAX_RECORD_BYTES and 0 <= rows <= max(1024 * size, 2**20)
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
