"""Reshapes streams of Arrow batches: joining, cutting to size, interleaving and shuffling."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from fullcount.kernels.columns import take
from fullcount.readers.schemas import concatenate

Batches = Iterator[pa.RecordBatch]

_INTERLEAVED_ROWS = 4096


class Cutter:
    """Hands out a stream's rows in batches of any size."""

    def __init__(self, batches: Batches, schema: pa.Schema | None = None) -> None:
        self._batches = batches
        self._held = pa.RecordBatch.from_pylist([], schema=schema or pa.schema([]))

    def take(self, size: int) -> pa.RecordBatch:
        """The next `size` rows, or as many as are left."""
        parts, rows = [self._held], self._held.num_rows
        while rows < size and (batch := next(self._batches, None)) is not None:
            parts.append(batch)
            rows += batch.num_rows
        parts = [part for part in parts if part.num_rows] or [self._held]
        # Only the rows that are needed are copied; the rest of the last part stays a view.
        used = parts[-1].num_rows - max(0, rows - size)
        self._held = parts[-1].slice(used)
        return concatenate([*parts[:-1], parts[-1].slice(0, used)])


def evenly(batches: Batches, size: int) -> Batches:
    return itertools.takewhile(len, map(Cutter(batches).take, itertools.repeat(size)))


def in_slot(batches: Batches, position: int, period: int, slot: range) -> Batches:
    """The rows whose number, counted from `position`, falls in `slot` of each `period`."""
    for batch in batches:
        places = np.arange(position, position + batch.num_rows) % period
        position += batch.num_rows
        if (rows := np.flatnonzero((places >= slot.start) & (places < slot.stop))).size:
            yield take(batch, rows)


def interleave(streams: Iterable[Batches], width: int) -> Batches:
    """A row from each of `width` streams in turn. When all have ended, the next `width` start."""
    streams = iter(streams)
    while group := [evenly(s, _INTERLEAVED_ROWS) for s in itertools.islice(streams, width)]:
        for turn in itertools.zip_longest(*group):
            parts = [part for part in turn if part is not None]
            places = np.concatenate([np.arange(part.num_rows) for part in parts])
            yield take(concatenate(parts), np.argsort(places, kind="stable"))


def shuffled(batches: Batches, buffer_rows: int, rng: np.random.Generator) -> Batches:
    for batch in evenly(batches, buffer_rows):
        yield take(batch, rng.permutation(batch.num_rows))
