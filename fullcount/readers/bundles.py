"""Small files, read many to a work unit. A unit costs the same in Python whatever its rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import pyarrow as pa

from fullcount.engine import Unit
from fullcount.readers.dataset import runs
from fullcount.readers.schemas import concatenate

# Up to this many units stay apart: they cost little, and spread better over the workers.
FEW_UNITS = 64
_BUNDLE_BYTES = 16 * 2**20
# Opening a file costs about as much as parsing this much of it.
_FILE_BYTES = 2**16
_JOINED_ROWS, _SHORT_ROWS = 2**15, 2**13
_JOINED_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Bundle(Unit):
    """Consecutive units. A bundle of one has that unit's key and source."""

    units: Sequence[Any] = ()

    def batches(self, read: Callable[[Any], Iterable[pa.RecordBatch]]) -> Iterator[pa.RecordBatch]:
        """What `read` gives for each unit, with the short batches of small or wide files joined."""
        batches = (batch for unit in self.units for batch in read(unit))
        return joined(batches, _JOINED_ROWS if len(self.units) > 1 else _SHORT_ROWS)


def bundled(units: Sequence[Any], apart: Callable[[Any], object] = lambda _: None) -> list[Bundle]:
    """Bundles the units, in order. Those for which `apart` differs are never together."""
    if len(units) <= FEW_UNITS:
        return [_bundle([unit]) for unit in units]
    bundles = []
    for (_, is_small), group in groupby(units, lambda u: (apart(u), 2 * u.size < _BUNDLE_BYTES)):
        alike = list(group)
        sizes = [unit.size + _FILE_BYTES if is_small else _BUNDLE_BYTES for unit in alike]
        bundles += [_bundle(alike[start:end]) for start, end in runs(sizes, _BUNDLE_BYTES)]
    return bundles


def _bundle(units: Sequence[Unit]) -> Bundle:
    first, last, counts = units[0], units[-1], [unit.rows for unit in units]
    source = first.source if first.source == last.source else f"{first.source} to {last.source}"
    rows = None if None in counts else sum(filter(None, counts))
    return Bundle(first.key, source, sum(unit.size for unit in units), rows, units)


def joined(batches: Iterable[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
    """Joins consecutive batches of one schema, as far as they stay within `rows`."""
    held: list[pa.RecordBatch] = []
    held_rows = held_bytes = 0
    for batch in batches:
        if not held and 2 * batch.num_rows > rows:
            yield batch
            continue
        size = batch.nbytes
        held_rows, held_bytes = held_rows + batch.num_rows, held_bytes + size
        is_full = held_rows > rows or held_bytes > _JOINED_BYTES
        if held and (is_full or not batch.num_columns or batch.schema != held[0].schema):
            yield concatenate(held)
            held, held_rows, held_bytes = [], batch.num_rows, size
        held.append(batch)
    if held:
        yield concatenate(held)
