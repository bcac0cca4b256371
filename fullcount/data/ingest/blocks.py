"""Where the scatter job puts rows: in a spill file to be gathered, or in finished Parquet parts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fullcount.data.examples import ExamplesWriter
from fullcount.engine import OutputFile, map_in_order
from fullcount.engine.kernels.columns import conform, single_batch
from fullcount.engine.kernels.selection import reordered
from fullcount.errors import LedgerError
from fullcount.storage.byte_ranges import ByteRange, local_range
from fullcount.storage.files import atomic_path


class Block(NamedTuple):
    """One batch in a spill file or, if it has a `digest`, a whole part.

    `source` is the input file that its rows came from.
    """

    source: str
    path: str
    offset: int
    size: int
    rows: int
    digest: str = ""

    @property
    def byte_range(self) -> ByteRange:
        return ByteRange(self.path, self.offset, self.size)

    @property
    def part(self) -> OutputFile:
        return OutputFile(self.path, self.rows, self.size, self.digest)


# The blocks of some consecutive rows, each with its bucket.
BucketBlocks = Sequence[tuple[int, Block]]
# Takes the rows in batches, and the bucket of each row.
BlockWriter = Callable[[Sequence[pa.RecordBatch], np.ndarray], BucketBlocks]


@contextmanager
def block_writer(path: Path, source: str, part_schema: pa.Schema | None) -> Iterator[BlockWriter]:
    """Spills to `path` or, with a `part_schema`, writes a part for each bucket beside it."""
    source, numbers = str(source), count()  # A URL's subclass of str would carry its token.

    def write_parts(batches: Sequence[pa.RecordBatch], buckets: np.ndarray) -> BucketBlocks:
        by_batch = np.split(buckets, np.cumsum([len(batch) for batch in batches])[:-1])
        names = {
            bucket: f"{path}-{next(numbers)}.parquet"
            for bucket in np.flatnonzero(np.bincount(buckets)).tolist()
        }

        def write_part(bucket: int) -> tuple[int, Block]:
            with ExamplesWriter(names[bucket], "parquet", part_schema) as writer:
                for batch, theirs in zip(batches, by_batch, strict=True):
                    rows = np.flatnonzero(theirs == bucket)
                    writer.hold(batch if len(rows) == len(batch) else reordered(batch, rows))
                part = writer.close()
            return bucket, Block(source, part.path, 0, part.size, part.rows, part.digest)

        return list(map_in_order(write_part, names))

    if part_schema is not None:
        yield write_parts
        return
    with atomic_path(path) as temporary, spill_file(temporary) as file:
        yield lambda batches, buckets: list(write_buckets(batches[0], buckets, file, source, path))


def parts_in(batches: Sequence[BucketBlocks]) -> list[OutputFile]:
    return [block.part for blocks in batches for _, block in blocks if block.digest]


def spill_file(path: Path) -> pa.NativeFile:
    """Buffered, since Arrow writes every column's buffers one by one."""
    return pa.output_stream(str(path), compression=None, buffer_size=2**18)


def write_buckets(
    batch: pa.RecordBatch, buckets: np.ndarray, file: pa.NativeFile, source: str, path: Path
) -> Iterator[tuple[int, Block]]:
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
        yield bucket, Block(source, str(path), offset, file.tell() - offset, rows)
        first += rows


def read_block(block: Block, schema: pa.Schema | None = None) -> pa.RecordBatch:
    try:
        path, offset = local_range(*block.byte_range)
        with pa.OSFile(path) as file:
            stored = file.read_at(block.size, offset)
        if block.digest:
            batch = single_batch(pq.ParquetFile(pa.BufferReader(stored)).read(use_threads=False))
        else:
            batch = pa.ipc.open_stream(stored).read_next_batch()
        if batch.num_rows != block.rows:
            raise OSError(f"found {batch.num_rows:,}")
    except (OSError, StopIteration, pa.ArrowInvalid) as error:
        raise LedgerError(
            f"{block.source}: {block.rows:,} of its rows were lost from the work area ({error}). "
            "Nothing was published. Run again."
        ) from None
    return batch if schema is None else conform(batch, schema)
