"""Reading several datasets as one plan, in batches that suit a transform graph."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from fullcount.engine import Unit
from fullcount.formats.bundles import joined

# Large enough that the fixed cost of a graph call is a few percent for a graph of 2,500 operations.
BATCH_ROWS = 2**15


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
        for batch in joined(self.datasets[part.dataset].read(self.inner_unit(part), columns), rows):
            pieces = -(-batch.num_rows // rows)
            for piece in range(pieces):
                first = batch.num_rows * piece // pieces
                yield batch.slice(first, batch.num_rows * (piece + 1) // pieces - first)
