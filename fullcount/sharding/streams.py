"""Reshapes streams of Arrow batches: joining, cutting to size, interleaving and shuffling."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from fullcount.formats.columns import make_batch

Batches = Iterator[pa.RecordBatch]

_INTERLEAVED_ROWS = 4096


def join(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    """One batch of all the rows. Batches of tf.Examples may each lack some of the columns."""
    if len(batches) == 1:
        return batches[0]
    schema = pa.unify_schemas([batch.schema for batch in batches])
    if not schema.names:
        return make_batch({}, sum(batch.num_rows for batch in batches))
    columns = [pa.concat_arrays([_column(batch, field) for batch in batches]) for field in schema]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def take(batch: pa.RecordBatch, rows: np.ndarray) -> pa.RecordBatch:
    return batch.take(pa.array(rows)) if batch.num_columns else make_batch({}, len(rows))


def _column(batch: pa.RecordBatch, field: pa.Field) -> pa.Array:
    position = batch.schema.get_field_index(field.name)
    if position < 0 or pa.types.is_null(batch.schema.field(position).type):
        return pa.nulls(batch.num_rows, field.type)
    return batch.column(position)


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
        return join([*parts[:-1], parts[-1].slice(0, used)])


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
            yield take(join(parts), np.argsort(places, kind="stable"))


def shuffled(batches: Batches, buffer_rows: int, rng: np.random.Generator) -> Batches:
    for batch in evenly(batches, buffer_rows):
        yield take(batch, rng.permutation(batch.num_rows))
