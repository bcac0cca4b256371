"""Parquet files, planned as runs of row groups."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.parquet as pq

from fullcount.errors import InputError, naming
from fullcount.kernels.columns import empty_batch, make_batch
from fullcount.readers import limits
from fullcount.readers.dataset import Columns, Dataset, InputUnit, Planning
from fullcount.readers.nesting import flatten
from fullcount.readers.schemas import common_schema
from fullcount.readers.streams import Source, random_access, seekable_path


@dataclass(frozen=True)
class ParquetReader:
    path: str
    group_rows: Sequence[int]
    batch_rows: int
    exclude: Sequence[str]

    def read(self, unit: InputUnit, columns: Columns) -> Iterator[pa.RecordBatch]:
        with _opened(self.path, unit.source, f"row groups {unit.start}-{unit.end - 1}") as file:
            stored = None if columns is None else _stored_names(file.schema_arrow, columns)
            for group in range(unit.start, unit.end):
                rows = self.group_rows[group]
                if stored == [] or rows == 0:
                    yield make_batch({}, rows)
                    continue
                batch_rows = -(-rows // -(-rows // self.batch_rows))
                for batch in file.iter_batches(batch_rows, [group], stored, use_threads=False):
                    rows -= batch.num_rows
                    yield flatten(batch, self.exclude)
                if rows:
                    raise OSError(f"row group {group} is {rows:,} rows short")

    def narrow(self, unit: InputUnit, first: int, count: int) -> tuple[InputUnit, int]:
        """The unit without the row groups before its row `first`, and that row's new number."""
        start = unit.start
        while start < unit.end and first >= self.group_rows[start]:
            first -= self.group_rows[start]
            start += 1
        return replace(unit, start=start), first


def plan(sources: Sequence[Source], planning: Planning) -> Dataset:
    units: list[InputUnit] = []
    schemas = {}
    exclude = planning.options.exclude
    for number, source in enumerate(sources):
        path = seekable_path(source, planning.work_dir)
        with _opened(path, source.path, "footer") as file:
            groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
            stored = file.schema_arrow
            schemas[source.path] = flatten(empty_batch(stored), exclude).schema
        rows = [group.num_rows for group in groups]
        # Encoded sizes understate decoded ones, so a cell counts as 8 bytes at least.
        sizes = [max(group.total_byte_size, 8 * group.num_rows * len(stored)) for group in groups]
        batch_rows = max(1, 4 * limits.CHUNK_BYTES * sum(rows) // max(1, sum(sizes)))
        reader = ParquetReader(path, rows, batch_rows, exclude)
        units += planning.block_units(number, source.path, sizes, rows, reader)
    return Dataset("parquet", units, common_schema(schemas))


def _stored_names(schema: pa.Schema, columns: Sequence[str]) -> list[str]:
    """The top-level fields that hold the wanted columns, nested ones included."""
    wanted = set(columns)
    wanted.update(name[:at] for name in columns for at, char in enumerate(name) if char == ".")
    return [name for name in schema.names if name in wanted]


@contextmanager
def _opened(path: str, source: str, place: str) -> Iterator[pq.ParquetFile]:
    try:
        with naming(source), random_access(path) as file:
            # Buffered, so that a huge row group streams instead of being loaded whole.
            yield pq.ParquetFile(file, buffer_size=2**16)
    except (OSError, UnicodeDecodeError, pa.ArrowException) as error:
        raise InputError(
            f"{source}, {place}: the Parquet file is cut or corrupt ({str(error)[:160].strip()}). "
            "Copy or export it again."
        ) from None
