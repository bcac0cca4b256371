"""Files through which one job hands bulk data to the next.

Arrow kernels over batches of tokens and their counts.

Sorts token counts by partition, for workers that cannot map each other's spill files.

Without this job, every partition of a vocabulary would fetch all of that vocabulary's counts.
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

from fullcount.data.readers.dataset import runs
from fullcount.data.readers.schemas import concatenate
from fullcount.engine import Parallelism, Receipt, Unit, always, reconcile, run_units
from fullcount.engine.kernels.hash_table import count_values
from fullcount.engine.kernels.hashing import hash_bytes
from fullcount.engine.kernels.selection import reordered
from fullcount.errors import LedgerError
from fullcount.storage.files import atomic_path
from fullcount.storage.spans import Span, located

BUCKETS = 2**16
_BUCKET_COLUMN = "$bucket"


@dataclass(frozen=True)
class Extent:
    """A block in a spill file. `path` is filled in by the reader, since files get moved."""

    offset: int
    size: int
    rows: int = 0
    path: Path = Path()

    @property
    def span(self) -> Span:
        return Span(str(self.path), self.offset, self.size)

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
        path, offset = located(*self.span)
        with pa.memory_map(path) as file:
            if file.size() < offset + self.size:
                raise LedgerError(f"{self.path} is shorter than it was written. Run again.")
            file.seek(offset)
            yield file.read_buffer(self.size)


class SpillWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def append_bytes(self, block: bytes) -> Extent:
        return Extent(self._file.tell(), self._file.write(block + bytes(-len(block) % 8)))

    def append(self, batch: pa.RecordBatch) -> Extent:
        offset = self._file.tell()
        with pa.ipc.new_stream(self._file, batch.schema) as stream:
            stream.write_batch(batch)
        return Extent(offset, self._file.tell() - offset, batch.num_rows)

    def append_bucketed(self, batch: pa.RecordBatch, buckets: np.ndarray) -> Extent:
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
    """A view would hold on to all of a larger batch, or to the pages of a mapped file."""
    arrays = [pa.concat_arrays([column]) for column in batch.columns]
    return pa.RecordBatch.from_arrays(arrays, schema=batch.schema)


COUNT, TOKEN = "count", "token"
# Rows in memory during a merge, over all runs.
_MERGE_ROWS = 2**18
_MIN_ROWS_PER_RUN = 256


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


def merge_descending(runs: Sequence[Extent], keys: Sequence[str]) -> Iterator[pa.RecordBatch]:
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


_UNIT_BYTES = 256 * 2**20


@dataclass(frozen=True, kw_only=True)
class _Counts(Unit):
    extents: Sequence[Extent]
    ranges: Sequence[range]
    path: Path

    def reads(self) -> Iterator[Span]:
        return (extent.span for extent in self.extents)


def deal_counts(
    vocabularies: Mapping[str, tuple[Sequence[Extent], Sequence[range]]],
    parallelism: Parallelism,
    work_dir: Path,
) -> dict[tuple[str, range], list[Extent]]:
    """From each vocabulary's counts and ranges of buckets, to the counts in each range."""
    units: list[_Counts] = []
    for name, (counts, ranges) in vocabularies.items():
        for start, end in runs([extent.size for extent in counts], _UNIT_BYTES):
            own, key = counts[start:end], f"dealt-{len(units)}"
            totals = sum(extent.size for extent in own), sum(extent.rows for extent in own)
            units.append(
                _Counts(key, name, *totals, extents=own, ranges=ranges, path=work_dir / key)
            )
    receipts = run_units(_deal, units, parallelism, work_dir, label="Dealing tokens", stays=always)
    reconcile(units, receipts)
    dealt = defaultdict(list)
    for unit, receipt in zip(units, receipts, strict=True):
        for buckets, extent in zip(unit.ranges, receipt.value, strict=True):
            dealt[unit.source, buckets].append(extent)
    return dealt


def _deal(unit: _Counts) -> Receipt:
    with atomic_path(unit.path) as path, path.open("wb") as file:
        parts = ([own.read_buckets(buckets) for own in unit.extents] for buckets in unit.ranges)
        written = [SpillWriter(file).append(concatenate(own)) for own in parts]
    rows = sum(extent.rows for extent in written)
    return Receipt(unit.key, rows, rows, value=[replace(own, path=unit.path) for own in written])
