"""Finds rows that are the same but for an id of their own, without a pass over the input."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.data.column_formats import ColumnFormat
from fullcount.data.names import is_named_as_id
from fullcount.engine.kernels.columns import as_floats, is_list, is_text, make_batch
from fullcount.engine.kernels.hashing import hash_cells, hash_rows

_SKETCH_ROWS = 2048
# Nearly every column that is no id repeats a value within this many rows.
_FIRST_ROWS = 512
# A wide table has its ids near an end. Looking at 1,000 columns took 5% of ExampleGen's time.
_END_COLUMNS = 32
_ROW_NUMBERS_SPAN = 2
_NEARLY_ALL = 0.995
# In fewer rows, any column may happen to differ.
_FEWEST_ROWS = 30


@dataclass
class CopySketch:
    """Of some rows, those with the lowest hashes. A sample by hash has all copies of its rows.

    Attributes:
        ids: The columns that differ in every row of the first batch.
        lowest: Each row's hash without the `ids`, in ascending order, and its hash with them.
    """

    ids: tuple[str, ...] = ()
    rows: int = 0
    lowest: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), np.uint64))

    def add(self, batch: pa.RecordBatch, hashes: np.ndarray, derived: Collection[str]) -> None:
        """`hashes` are those of the whole rows."""
        if not self.rows:
            self.ids = _ids_in(batch, hashes, derived)
        self.rows += len(batch)
        if not self.ids:
            return
        ids = make_batch({name: batch.column(name) for name in self.ids}, len(batch))
        # A row's hash is the sum of its cells' hashes.
        pairs = np.concatenate([self.lowest, np.column_stack([hashes - hash_rows(ids), hashes])])
        if len(pairs) > _SKETCH_ROWS:
            pairs = pairs[pairs[:, 0] <= np.partition(pairs[:, 0], _SKETCH_ROWS)[_SKETCH_ROWS]]
        self.lowest = np.unique(pairs, axis=0)[:_SKETCH_ROWS]


def share_of_copies(sketches: Sequence[CopySketch]) -> tuple[tuple[str, ...], float]:
    """The ids of most rows, and about what share of the rows repeat another in all but those."""
    rows_by_ids = Counter[tuple[str, ...]]()
    for sketch in sketches:
        rows_by_ids[sketch.ids] += sketch.rows
    if not (ids := rows_by_ids.most_common(1)[0][0]):
        return (), 0.0
    parts = [sketch.lowest for sketch in sketches if sketch.ids == ids]
    pairs = np.concatenate(parts)
    if limits := [part[-1, 0] for part in parts if len(part) == _SKETCH_ROWS]:
        pairs = pairs[pairs[:, 0] <= min(limits)]
    without_ids, with_ids = (len(np.unique(hashes)) for hashes in pairs.T)
    return ids, 1 - without_ids / with_ids


def _ids_in(batch: pa.RecordBatch, hashes: np.ndarray, derived: Collection[str]) -> tuple[str, ...]:
    names = [f.name for f in batch.schema if not (f.name in derived or is_list(f.type))]
    columns = {name: batch.column(name) for name in names[:_END_COLUMNS] + names[-_END_COLUMNS:]}
    for rows in _FIRST_ROWS, len(batch):
        fewest = max(_FEWEST_ROWS, _NEARLY_ALL * _distinct(hashes[:rows]))
        columns = {
            name: column
            for name, column in columns.items()
            if _distinct(hash_cells(column.slice(0, rows))) >= fewest
        }
    return tuple(name for name, column in columns.items() if _may_be_id(name, column))


def _distinct(hashes: np.ndarray) -> int:
    return int(np.count_nonzero(np.diff(np.sort(hashes)))) + 1


def _may_be_id(name: str, column: pa.Array) -> bool:
    """Amounts and prose may differ in every row too, but are data, or even the label."""
    if is_text(column.type):
        has_words = pc.match_substring_regex(column.slice(0, _FIRST_ROWS), r"\pL\PL*\s\PL*\pL")
        return bool(pc.mean(has_words.cast(pa.int8())).as_py() <= 0.5)
    if ColumnFormat().typed_as(column.type).type not in ("int", "float"):
        return True
    numbers = as_floats(column.drop_null())
    is_dense = np.ptp(numbers) < _ROW_NUMBERS_SPAN * len(numbers)
    return bool((np.floor(numbers) == numbers).all() and (is_dense or is_named_as_id(name)))
