"""The shuffle: spills rows to disk by bucket, then gathers each output file's and writes it.

Memory stays bounded, since a bucket that is too large is first split into smaller ones.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from fullcount.data.column_formats import ColumnFormats
from fullcount.data.conversion import converted
from fullcount.data.examples import ExamplesWriter
from fullcount.data.ingest.blocks import Block, read_block, spill_file, write_buckets
from fullcount.data.ingest.settings import IngestSettings
from fullcount.data.readers import streams
from fullcount.data.readers.dataset import joined
from fullcount.data.readers.schemas import concatenate
from fullcount.engine import Receipt, Unit
from fullcount.engine.kernels.packing import Packer
from fullcount.engine.kernels.selection import reordered
from fullcount.engine.ledger import ranges_by_size
from fullcount.storage.byte_ranges import ByteRange
from fullcount.storage.files import temporary_name

# The most that is permuted at once. It is fixed, so that no setting changes the order of rows.
SHUFFLE_BYTES = 64 * 2**20
_MAX_FAN_OUT = 64
_SLICE_BYTES = 16 * 2**20

_UNPACKED_BYTES = 40 * 2**20
_JOINED_ROWS = 2**14


def shuffled(
    blocks: Sequence[Block], schema: pa.Schema, random: np.random.Generator, scratch: Path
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
    buckets: list[list[Block]] = [[] for _ in range(count)]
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


def _joined(blocks: Iterable[Block], schema: pa.Schema) -> pa.RecordBatch:
    return concatenate([read_block(block, schema) for block in blocks])


@dataclass(frozen=True)
class OutputUnit(Unit):
    """One output file, `source`. Unshuffled, it starts `skip` rows into its first block."""

    blocks: Sequence[Block] = ()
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


def equal_ranges(blocks: Sequence[Block], count: int) -> Iterator[tuple[Sequence[Block], int, int]]:
    """Cuts rows in order into `count` ranges: the blocks each touches, rows to skip, and rows."""
    starts = np.cumsum([0, *(block.rows for block in blocks)])
    for index in range(count):
        first, last = starts[-1] * index // count, starts[-1] * (index + 1) // count
        begin, end = np.searchsorted(starts, first, "right") - 1, np.searchsorted(starts, last)
        yield blocks[begin:end], int(first - starts[begin]), int(last - first)
