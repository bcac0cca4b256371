"""Reading several datasets as one plan, in batches that suit a transform graph."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from fullcount.engine import Unit
from fullcount.readers.bundles import joined
from fullcount.readers.dataset import Columns, Dataset, InputUnit

# Large enough that the fixed cost of a graph call is a few percent for a graph of 2,500 operations.
BATCH_ROWS = 2**15


@dataclass(frozen=True, kw_only=True)
class ChainUnit(Unit):
    """The unit at `position` in the dataset at index `dataset`."""

    dataset: int
    position: int


class Chain:
    """Datasets end to end, with only `columns` unless `read` names others."""

    def __init__(self, datasets: Sequence[Dataset], columns: Columns = None) -> None:
        self.datasets, self._columns = datasets, columns
        self.units = [
            ChainUnit(f"{i}-{unit.key}", unit.source, unit.size, unit.rows, dataset=i, position=p)
            for i, dataset in enumerate(datasets)
            for p, unit in enumerate(dataset.units)
        ]

    def inner_unit(self, unit: ChainUnit) -> InputUnit:
        return self.datasets[unit.dataset].units[unit.position]

    def read(
        self, unit: ChainUnit, columns: Columns = None, rows: int = BATCH_ROWS
    ) -> Iterator[pa.RecordBatch]:
        """Batches of 1 to `rows` rows. Their bounds depend on the data alone."""
        columns = self._columns if columns is None else columns
        for batch in joined(self.datasets[unit.dataset].read(self.inner_unit(unit), columns), rows):
            slices = -(-batch.num_rows // rows)
            for number in range(slices):
                first = batch.num_rows * number // slices
                yield batch.slice(first, batch.num_rows * (number + 1) // slices - first)
