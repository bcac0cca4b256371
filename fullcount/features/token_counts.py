"""Counts tokens, and passes the counts from one job to the next through spill files.

Counts are stored by hash bucket, so that a later unit can read only its partition of them.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.data.readers.schemas import concatenate
from fullcount.engine import Parallelism, Receipt, Unit, always, reconcile, run_units
from fullcount.engine.kernels.hash_table import count_values
from fullcount.engine.kernels.hashing import hash_bytes
from fullcount.engine.kernels.selection import reordered
from fullcount.engine.ledger import ranges_by_size
from fullcount.errors import LedgerError
from fullcount.storage.byte_ranges import ByteRange, local_range
from fullcount.storage.files import atomic_path

BUCKETS = 2**16
_BUCKET_COLUMN = "$bucket"
COUNT, TOKEN = "count", "token"
# Rows in memory during a merge, over all runs.
_MERGE_ROWS = 2**18
_MIN_ROWS_PER_RUN = 256
_UNIT_BYTES = 256 * 2**20


@dataclass(frozen=True)
class SpillBlock:
    """A block in a spill file. `path` is filled in by the reader, since files get moved."""

    offset: int
    size: int
    rows: int = 0
    path: Path = Path()

    @property
    def byte_range(self) -> ByteRange:
        return ByteRange(str(self.path), self.offset, self.size)

    def read_bytes(self) -> bytes:
        with self._mapped() as block:
            return block.to_pybytes()

    def read_rows(self, first: int, count: int) -> pa.RecordBatch:
        with self._mapped() as block:
            return copied(pa.ipc.open_stream(block).read_next_batch().slice(first, count))

    def read_buckets(self, buckets: range) -> pa.RecordBatch:
        """The rows that `append_bucketed` put in these buckets."""
        with self._mapped() as block:
            batch = pa.ipc.open_stream(block).read_next_batch()
            ordered = batch.column(_BUCKET_COLUMN).to_numpy()
            first = ordered.searchsorted(np.uint16(buckets[0]))
            end = ordered.searchsorted(np.uint16(buckets[-1]), side="right")
            rows = batch.slice(first, end - first)
            return copied(pa.RecordBatch.from_arrays(rows.columns[:-1], rows.schema.names[:-1]))

    @contextmanager
    def _mapped(self) -> Iterator[pa.Buffer]:
        path, offset = local_range(*self.byte_range)
        with pa.memory_map(path) as file:
            if file.size() < offset + self.size:
                raise LedgerError(f"{self.path} is shorter than it was written. Run again.")
            file.seek(offset)
            yield file.read_buffer(self.size)


class SpillWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def append_bytes(self, block: bytes) -> SpillBlock:
        return SpillBlock(self._file.tell(), self._file.write(block + bytes(-len(block) % 8)))

    def append(self, batch: pa.RecordBatch) -> SpillBlock:
        offset = self._file.tell()
        with pa.ipc.new_stream(self._file, batch.schema) as stream:
            stream.write_batch(batch)
        return SpillBlock(offset, self._file.tell() - offset, batch.num_rows)

    def append_bucketed(self, batch: pa.RecordBatch, buckets: np.ndarray) -> SpillBlock:
        """Stores rows by 16-bit bucket, so that readers choose later how finely to partition."""
        order = np.argsort(buckets, kind="stable")
        columns = [*reordered(batch, order).columns, pa.array(buckets[order], pa.uint16())]
        return self.append(
            pa.RecordBatch.from_arrays(columns, [*batch.schema.names, _BUCKET_COLUMN])
        )


def bucket_ranges(size: int, size_each: int) -> list[range]:
    """Covers all buckets with as many equal ranges as it takes to hold `size` bytes."""
    count = min(max(1, -(-size // size_each)), BUCKETS)
    return [range(BUCKETS * i // count, BUCKETS * (i + 1) // count) for i in range(count)]


def copied(batch: pa.RecordBatch) -> pa.RecordBatch:
    """A copy, since a view would keep a larger batch or a mapped file in memory."""
    arrays = [pa.concat_arrays([column]) for column in batch.columns]
    return pa.RecordBatch.from_arrays(arrays, schema=batch.schema)


def count_tokens(
    tokens: Sequence[pa.Array], weights: Sequence[pa.Array] | None = None
) -> pa.RecordBatch:
    """Each distinct token as bytes, with its count or the sum of its weights, in 64 bits."""
    distinct, counts = count_values(tokens, weights and [part.to_numpy() for part in weights])
    if pa.types.is_integer(distinct.type):
        distinct = distinct.cast(pa.large_string()).cast(pa.large_binary())
    return pa.RecordBatch.from_arrays([counts, distinct], [COUNT, TOKEN])


def without_line_breaks(counts: pa.RecordBatch) -> pa.RecordBatch:
    """Leaves out what cannot be a line of a text file: empty tokens and those with CR or LF."""
    tokens = counts.column(TOKEN)
    unfit = pc.equal(pc.binary_length(tokens), 0)
    text = np.frombuffer(tokens.buffers()[2] or b"", np.uint8)
    for line_break in "\r\n":
        if np.any(text == ord(line_break)):
            unfit = pc.or_(unfit, pc.match_substring(tokens, line_break))
    return counts.filter(pc.invert(unfit))


def token_buckets(counts: pa.RecordBatch) -> np.ndarray:
    return (hash_bytes(counts.column(TOKEN)) >> np.uint64(48)).astype(np.uint16)


def descending(batch: pa.RecordBatch, keys: Sequence[str]) -> pa.RecordBatch:
    return batch.take(pc.sort_indices(batch, sort_keys=[(key, "descending") for key in keys]))


def merge_descending(runs: Sequence[SpillBlock], keys: Sequence[str]) -> Iterator[pa.RecordBatch]:
    """Merges runs that are each in descending order of `keys`, a block at a time."""
    positions = {run: 0 for run in runs if run.rows}
    while positions:
        rows_each = max(_MIN_ROWS_PER_RUN, _MERGE_ROWS // len(positions))
        blocks = {run: run.read_rows(first, rows_each) for run, first in positions.items()}
        # No unread row comes before the end of its run's block.
        ends = [
            [block.column(key)[-1].as_py() for key in keys]
            for run, block in blocks.items()
            if positions[run] + block.num_rows < run.rows
        ]
        ready = []
        for run, block in blocks.items():
            rows = _rows_at_least(block, keys, max(ends)) if ends else block.num_rows
            ready.append(block.slice(0, rows))
            positions[run] += rows
            if positions[run] == run.rows:
                del positions[run]
        yield ready[0] if len(ready) == 1 else descending(concatenate(ready), keys)


def _rows_at_least(block: pa.RecordBatch, keys: Sequence[str], limit: Sequence[object]) -> int:
    def compare(later_keys_pass: pa.Array | bool, position: int) -> pa.Array:
        column = block.column(keys[position])
        value = pa.scalar(limit[position], column.type)
        return pc.or_(pc.greater(column, value), pc.and_(pc.equal(column, value), later_keys_pass))

    return pc.sum(reduce(compare, reversed(range(len(keys))), True)).as_py()


@dataclass(frozen=True, kw_only=True)
class _Counts(Unit):
    blocks: Sequence[SpillBlock]
    ranges: Sequence[range]
    path: Path

    def reads(self) -> Iterator[ByteRange]:
        return (block.byte_range for block in self.blocks)


def partition_counts(
    vocabularies: Mapping[str, tuple[Sequence[SpillBlock], Sequence[range]]],
    parallelism: Parallelism,
    work_dir: Path,
) -> dict[tuple[str, range], list[SpillBlock]]:
    """Rewrites each vocabulary's counts by range of buckets, and returns each range's blocks.

    It is for workers that share only a store. Otherwise each partition would download all counts.
    """
    units: list[_Counts] = []
    for name, (counts, ranges) in vocabularies.items():
        for start, end in ranges_by_size([block.size for block in counts], _UNIT_BYTES):
            group, key = counts[start:end], f"partitioned-{len(units)}"
            totals = sum(block.size for block in group), sum(block.rows for block in group)
            units.append(
                _Counts(key, name, *totals, blocks=group, ranges=ranges, path=work_dir / key)
            )
    receipts = run_units(
        _partition_unit, units, parallelism, work_dir, label="Partitioning tokens", stays=always
    )
    reconcile(units, receipts)
    partitioned = defaultdict(list)
    for unit, receipt in zip(units, receipts, strict=True):
        for buckets, block in zip(unit.ranges, receipt.value, strict=True):
            partitioned[unit.source, buckets].append(block)
    return partitioned


def _partition_unit(unit: _Counts) -> Receipt:
    with atomic_path(unit.path) as path, path.open("wb") as file:
        parts = ([block.read_buckets(buckets) for block in unit.blocks] for buckets in unit.ranges)
        written = [SpillWriter(file).append(concatenate(batches)) for batches in parts]
    rows = sum(block.rows for block in written)
    return Receipt(
        unit.key, rows, rows, value=[replace(block, path=unit.path) for block in written]
    )
