"""Reading several datasets as one plan, in batches that suit a transform graph."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from fullcount.engine import Unit
from fullcount.transform.spill import concatenate

# Large enough that the fixed cost of a graph call is a few percent for a graph of 2,500 operations.
BATCH_ROWS = 2**15
_JOINED_BYTES = 32 * 2**20


@dataclass(frozen=True, kw_only=True)
class Part(Unit):
    """The unit at `position` in the dataset at index `dataset`."""

    dataset: int
    position: int


class Sources:
    """Datasets end to end. Each is anything with `.units` and `.read(unit, columns)`."""

    def __init__(self, datasets: Sequence[Any]) -> None:
        self.datasets = datasets
        self.units = [
            Part(f"{i}-{unit.key}", unit.source, unit.size, unit.rows, dataset=i, position=position)
            for i, dataset in enumerate(datasets)
            for position, unit in enumerate(dataset.units)
        ]

    def inner_unit(self, part: Part) -> Any:
        return self.datasets[part.dataset].units[part.position]

    def read(
        self, part: Part, columns: Sequence[str] | None = None, rows: int = BATCH_ROWS
    ) -> Iterator[pa.RecordBatch]:
        """Batches of 1 to `rows` rows. Their bounds depend on the data alone."""
        for batch in _joined(
            self.datasets[part.dataset].read(self.inner_unit(part), columns), rows
        ):
            pieces = -(-batch.num_rows // rows)
            for piece in range(pieces):
                first = batch.num_rows * piece // pieces
                yield batch.slice(first, batch.num_rows * (piece + 1) // pieces - first)


def _joined(batches: Iterable[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
    """Joins small batches, since each costs the same in Python however few rows it has."""
    held: list[pa.RecordBatch] = []
    held_rows = held_bytes = 0
    for batch in batches:
        held_rows, held_bytes = held_rows + batch.num_rows, held_bytes + batch.nbytes
        if held and (
            held_rows > rows or held_bytes > _JOINED_BYTES or not _can_join(held[0], batch)
        ):
            yield concatenate(held) if len(held) > 1 else held[0]
            held, held_rows, held_bytes = [], batch.num_rows, batch.nbytes
        held.append(batch)
    if held:
        yield concatenate(held) if len(held) > 1 else held[0]


def _can_join(first: pa.RecordBatch, second: pa.RecordBatch) -> bool:
    return first.num_columns > 0 and first.schema == second.schema
