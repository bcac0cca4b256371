"""The keys and times by which rows meet a table, in a form that no file format changes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.data.column_formats import ColumnFormat, ColumnFormats, as_time, typed
from fullcount.data.conversion import read_as, single_values, wall_clock
from fullcount.data.ingest.time_split import NO_TIME
from fullcount.data.related.plan import Grouping, TablePlan
from fullcount.engine.kernels.buffers import binary_parts, validity, words_of
from fullcount.engine.kernels.columns import (
    is_bytes,
    is_present,
    is_text,
    make_batch,
    named_columns,
)

# In a batch of events or of rows. No file's column has such a name.
KEY, TIME = "\0key", "\0time"
DAY = 86_400 * 10**6
_KINDS = {"int": "numbers", "float": "numbers", "bool": "numbers", "date": "times", "time": "times"}
# UTF-8 never has this byte, so two keys of several columns cannot run together.
_SEPARATOR = b"\xff"
_TEXT = ColumnFormat()


def key_kind(column_format: ColumnFormat) -> str:
    """Only keys of one kind can match."""
    return "numbers" if column_format.is_huge else _KINDS.get(typed(column_format).type, "text")


def key_format(column_format: ColumnFormat) -> ColumnFormat:
    """Whole numbers beyond int64 are read as their digits, since a float would merge some."""
    return replace(column_format, type="string") if column_format.is_huge else column_format


def as_key(values: pa.Array) -> pa.Array:
    """Typed values as bytes, the same for 7 and 7.0. Empty text and NaN are null."""
    kind = values.type
    if pa.types.is_date(kind):
        values = values.cast(pa.timestamp("us"))
    if pa.types.is_temporal(kind) or pa.types.is_boolean(kind):
        values = values.cast(pa.int64())
    elif pa.types.is_floating(kind):
        values = pc.if_else(pc.is_nan(values), None, values)
    elif (is_text(kind) or is_bytes(kind)) and not np.diff(binary_parts(values)[0]).all():
        values = pc.if_else(pc.equal(pc.binary_length(values), 0), None, values)
    return read_as(values, _TEXT, "key").cast(pa.large_binary())


class KeyedBatch:
    """A batch's keys and times. Each column is converted once, however many tables use it."""

    def __init__(self, batch: pa.RecordBatch, formats: ColumnFormats) -> None:
        self._columns, self._formats, self._rows = named_columns(batch), formats, len(batch)
        self._keys, self._times = dict[str, pa.Array](), dict[tuple[str, bool], np.ndarray]()

    def _column(self, name: str) -> pa.Array:
        """A batch of tf.Examples lacks a column that none of its rows has."""
        column = self._columns.get(name)
        return pa.nulls(self._rows) if column is None else single_values(column, name)

    def values(self, name: str) -> pa.Array:
        """A column's parsed values."""
        column_format = self._formats[name]
        values = read_as(self._column(name), column_format, name)
        is_parsed = column_format.meaning is None and column_format.unit in (None, "us")
        return values if is_parsed else read_as(values, typed(column_format), name)

    def keys(self, names: Sequence[str]) -> pa.Array:
        """Null where any of these columns is missing."""
        for name in (name for name in names if name not in self._keys):
            self._keys[name] = as_key(self.values(name))
        if len(names) == 1:
            return self._keys[names[0]]
        separator = pa.scalar(_SEPARATOR, pa.large_binary())
        if not names:
            return pa.repeat(separator, self._rows)
        return pc.binary_join_element_wise(*map(self._keys.get, names), separator)

    def has_key(self, names: Sequence[str]) -> np.ndarray:
        """Quicker than making the keys."""
        present = (is_present(self.values(name)) for name in names)
        return np.logical_and.reduce([np.ones(self._rows, bool), *present])

    def times(self, name: str, on_clock: bool) -> np.ndarray:
        """In microseconds, or NO_TIME."""
        if (name, on_clock) not in self._times:
            column, column_format = self._column(name), self._formats[name]
            if on_clock:
                times = wall_clock(column, column_format, name)
            else:
                times = read_as(column, as_time(column_format), name)
            self._times[name, on_clock] = np.where(validity(times), words_of(times), NO_TIME)
        return self._times[name, on_clock]

    def moments(self, name: str | None, table: TablePlan) -> np.ndarray:
        """The time before which each row sees the table. All of a lookup lies before it."""
        if table.table.time is None:
            return np.ones(self._rows, np.int64)
        moments = self.times(str(name), table.on_clock)
        return (
            np.where(moments == NO_TIME, NO_TIME, moments // DAY * DAY) if table.by_day else moments
        )

    def known_at(self, table: TablePlan) -> np.ndarray:
        """When each of the table's own rows became known."""
        if table.table.time is None:
            return np.zeros(self._rows, np.int64)
        times = self.times(table.table.time, table.on_clock)
        return np.where(times == NO_TIME, NO_TIME, times + table.table.delay_length)

    def events(self, table: TablePlan, grouping: Grouping) -> pa.RecordBatch:
        """The table's rows that have a key and a time, with the columns that the features read."""
        keys, times = self.keys(grouping.key_columns), self.known_at(table)
        read = self.values if table.table.time else self._columns.__getitem__
        columns = {name: read(name) for name in grouping.value_columns}
        events = make_batch({KEY: keys, TIME: pa.array(times), **columns}, self._rows)
        is_usable = validity(keys) & (times != NO_TIME)
        return events if is_usable.all() else events.filter(pa.array(is_usable))


def spelled_time(microseconds: int) -> str:
    return str(np.datetime64(int(microseconds), "us").astype("M8[s]")).replace("T", " ")


def spelled_key(key: bytes) -> str:
    return ", ".join(part.decode(errors="replace") for part in key.split(_SEPARATOR))
