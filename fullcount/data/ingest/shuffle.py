"""The shuffle: spills rows to disk by bucket, then gathers each output file's and writes it.

Memory stays bounded, since a bucket that is too large is first split into smaller ones.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fullcount.data.column_formats import ColumnFormats
from fullcount.data.conversion import converted
from fullcount.data.examples import ExamplesWriter
from fullcount.data.ingest.settings import IngestSettings
from fullcount.data.readers import streams
from fullcount.data.readers.dataset import joined
from fullcount.data.readers.schemas import concatenate
from fullcount.engine import Receipt, Unit
from fullcount.engine.kernels.columns import conform
from fullcount.engine.kernels.packing import Packer
from fullcount.engine.kernels.selection import reordered
from fullcount.engine.ledger import ranges_by_size
from fullcount.errors import LedgerError
from fullcount.storage.byte_ranges import ByteRange, local_range
from fullcount.storage.files import temporary_name

# The most that is permuted at once. It is fixed, so that no setting changes the order of rows.
SHUFFLE_BYTES = 64 * 2**20
_MAX_FAN_OUT = 64
_SLICE_BYTES = 16 * 2**20

_UNPACKED_BYTES = 40 * 2**20
_JOINED_ROWS = 2**14


class ShuffleBlock(NamedTuple):
    """One batch in a spill file. `source` is the input file that its rows came from."""

    source: str
    path: str
    offset: int
    size: int
    rows: int

    @property
    def byte_range(self) -> ByteRange:
        return ByteRange(self.path, self.offset, self.size)


def spill_file(path: Path) -> pa.NativeFile:
    """Buffered, since Arrow writes every column's buffers one by one."""
    return pa.output_stream(str(path), compression=None, buffer_size=2**18)


def write_buckets(
    batch: pa.RecordBatch, buckets: np.ndarray, file: pa.NativeFile, source: str, path: Path
) -> Iterator[tuple[int, ShuffleBlock]]:
    """Appends each bucket's rows to `file`, which will be renamed to `path`."""
    counts = np.bincount(buckets)
    if np.count_nonzero(counts) > 1:
        small = buckets.astype(np.min_scalar_type(len(counts)))  # Sorted in linear time.
        batch = reordered(batch, np.argsort(small, kind="stable"))
    first = 0
    for bucket in np.flatnonzero(counts).tolist():
        offset, rows = file.tell(), int(counts[bucket])
        with pa.ipc.new_stream(file, batch.schema) as stream:
            stream.write_batch(batch.slice(first, rows))
        yield bucket, ShuffleBlock(source, str(path), offset, file.tell() - offset, rows)
        first += rows


def read_block(block: ShuffleBlock, schema: pa.Schema | None = None) -> pa.RecordBatch:
    try:
        path, offset = local_range(*block.byte_range)
        with pa.OSFile(path) as file:
            batch = pa.ipc.open_stream(file.read_at(block.size, offset)).read_next_batch()
        if batch.num_rows != block.rows:
            raise OSError(f"found {batch.num_rows:,}")
    except (OSError, StopIteration, pa.ArrowInvalid) as error:
        raise LedgerError(
            f"{block.source}: {block.rows:,} of its rows were lost from the work area ({error}). "
            "Nothing was published. Run again."
        ) from None
    return batch if schema is None else conform(batch, schema)


def shuffled(
    blocks: Sequence[ShuffleBlock], schema: pa.Schema, random: np.random.Generator, scratch: Path
) -> Iterator[pa.RecordBatch]:
    """The blocks' rows in a uniformly random order. If too many, a bucket at a time."""
    sizes = [streams.weight(block.size, block.rows) for block in blocks]
    size, rows = sum(sizes), sum(block.rows for block in blocks)
    if size <= SHUFFLE_BYTES or rows <= 2:
        if blocks:
            batch, order = _joined(blocks, schema), random.permutation(rows)
            for rows_of_slice in np.array_split(order, max(1, size // _SLICE_BYTES)):
                yield reordered(batch, rows_of_slice)
        return
    count = min(_MAX_FAN_OUT, 2 * size // SHUFFLE_BYTES + 1)
    buckets: list[list[ShuffleBlock]] = [[] for _ in range(count)]
    path = temporary_name(scratch / "buckets")
    try:
        with spill_file(path) as file:
            for start, end in ranges_by_size(sizes, SHUFFLE_BYTES // 2):
                batch, source = _joined(blocks[start:end], schema), blocks[start].source
                chosen = random.integers(len(buckets), size=batch.num_rows)
                for bucket, block in write_buckets(batch, chosen, file, source, path):
                    buckets[bucket].append(block)
        for bucket_blocks in buckets:
            yield from shuffled(bucket_blocks, schema, random, scratch)
    finally:
        path.unlink(missing_ok=True)


def _joined(blocks: Iterable[ShuffleBlock], schema: pa.Schema) -> pa.RecordBatch:
    return concatenate([read_block(block, schema) for block in blocks])


@dataclass(frozen=True)
class OutputUnit(Unit):
    """One output file, `source`. Unshuffled, it starts `skip` rows into its first block."""

    blocks: Sequence[ShuffleBlock] = ()
    skip: int = 0
    seed: Sequence[int] = ()

    def reads(self) -> Iterator[ByteRange]:
        return (block.byte_range for block in self.blocks)


@dataclass(frozen=True)
class Gather:
    """Called with each output file. `packer` is the one that packed the blocks, if any."""

    schema: pa.Schema
    packer: Packer | None
    settings: IngestSettings
    copies_records: bool
    missing_as_empty: bool
    conversions: ColumnFormats
    folder: Path

    def __call__(self, output: OutputUnit) -> Receipt:
        spilled = self.packer.schema if self.packer else self.schema
        if self.settings.shuffle:
            random = np.random.default_rng(output.seed)
            batches = shuffled(output.blocks, spilled, random, self.folder)
        else:
            batches = joined(self._in_order(output, spilled), _JOINED_ROWS)
        if packer := self.packer:
            batches = (part for batch in batches for part in packer.unpack(batch, _UNPACKED_BYTES))
        rows = 0
        with ExamplesWriter(output.source, self.settings.format, self.schema) as writer:
            for batch in batches:
                rows += batch.num_rows
                if self.copies_records:
                    writer.write_records(batch.column(0))
                else:
                    writer.write(converted(batch, self.conversions), self.missing_as_empty)
            return Receipt(output.key, rows, rows, outputs=[writer.close()])

    def _in_order(self, output: OutputUnit, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        skip, left = output.skip, output.rows or 0
        for block in output.blocks:
            batch = read_block(block, schema).slice(skip, left)
            skip, left = 0, left - batch.num_rows
            yield batch


def equal_ranges(
    blocks: Sequence[ShuffleBlock], count: int
) -> Iterator[tuple[Sequence[ShuffleBlock], int, int]]:
    """Cuts rows in order into `count` ranges: the blocks each touches, rows to skip, and rows."""
    starts = np.cumsum([0, *(block.rows for block in blocks)])
    for index in range(count):
        first, last = starts[-1] * index // count, starts[-1] * (index + 1) // count
        begin, end = np.searchsorted(starts, first, "right") - 1, np.searchsorted(starts, last)
        yield blocks[begin:end], int(first - starts[begin]), int(last - first)
