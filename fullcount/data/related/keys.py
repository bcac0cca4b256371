"""The keys and times by which rows meet a table, in a form that no file format changes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.data.column_formats import ColumnFormat, ColumnFormats, as_time, typed
from fullcount.data.conversion import read_as, single_values, wall_clock
from fullcount.data.ingest.time_split import NO_TIME
from fullcount.data.related.plan import Grouping, TablePlan
from fullcount.engine.kernels.buffers import binary_array, binary_parts, validity, view, words_of
from fullcount.engine.kernels.columns import (
    count_true,
    is_bytes,
    is_present,
    is_text,
    make_batch,
    named_columns,
    text_or_hex,
)

# In a batch of events or of rows. No file's column has such a name.
KEY, TIME = "\0key", "\0time"
_KINDS = {"int": "numbers", "float": "numbers", "bool": "numbers", "date": "times", "time": "times"}
# UTF-8 never has this byte, so two keys of several columns cannot run together.
_SEPARATOR_BYTE = b"\xff"
_SEPARATOR = binary_array(pa.large_binary(), np.arange(2), view(_SEPARATOR_BYTE))[0]
_POINT = binary_array(pa.large_binary(), np.arange(2), view(b"."))[0]
_TEXT = ColumnFormat()


def key_kind(column_format: ColumnFormat) -> str:
    """Only keys of one kind can match."""
    return "numbers" if column_format.is_huge else _KINDS.get(typed(column_format).type, "text")


def as_key(values: pa.Array) -> pa.Array:
    """Typed values as bytes, the same for 7 and 7.0. Empty text and NaN are null."""
    kind = values.type
    if is_text(kind) or is_bytes(kind):
        values = text_or_hex(values) if is_bytes(kind) else values
        (offsets, data), is_valid = binary_parts(values), validity(values)
        return binary_array(
            pa.large_binary(), offsets, data, is_valid & (offsets[1:] > offsets[:-1])
        )
    if pa.types.is_date(kind):
        values = values.cast(pa.timestamp("us"))
    if pa.types.is_temporal(kind) or pa.types.is_boolean(kind):
        values = values.cast(pa.int64())
    elif pa.types.is_floating(kind):
        values = pc.if_else(pc.is_nan(values), None, pc.add(values, 0))  # Which makes -0 be 0.
        values = _as_written(values.cast(pa.float64()))
    return as_key(read_as(values, _TEXT, "key"))


def _as_written(numbers: pa.Array) -> pa.Array:
    """A fraction that was once a float32, such as 0.10000000149, is the 0.1 that it stood for."""
    narrowed = numbers.cast(pa.float32())
    was_narrow = pc.and_(pc.equal(narrowed, numbers), pc.not_equal(pc.floor(numbers), numbers))
    if not count_true(was_narrow):
        return numbers
    return pc.if_else(was_narrow, narrowed.cast(pa.string()).cast(pa.float64()), numbers)


def plain_keys(values: Sequence[Any], column_format: ColumnFormat) -> list[bytes] | None:
    """What `as_key` gives for Python's values, if they need no conversion. That spares Arrow."""
    kind = {"int": int, "string": str}.get(column_format.type)
    if column_format.meaning or column_format.is_huge or {*map(type, values)} != {kind}:
        return None
    texts = [*map(str, values)]
    if not all(texts) or not {*texts}.isdisjoint(column_format.nulls or ()):
        return None
    return [text.encode(errors="surrogatepass") for text in texts]


class KeyedBatch:
    """A batch's keys and times. Each column is converted once, however many tables use it.

    `plain` has further columns, as `plain_keys` gives them.
    """

    def __init__(
        self,
        batch: pa.RecordBatch,
        formats: ColumnFormats,
        plain: Mapping[str, list[bytes]] | None = None,
    ) -> None:
        self._plain = plain or {}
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
        if names and self._plain.keys() >= {*names}:
            parts = zip(*(self._plain[name] for name in names), strict=True)
            return pa.array([*map(_SEPARATOR_BYTE.join, parts)], pa.large_binary())
        for name in (name for name in names if name not in self._keys):
            self._keys[name] = self.keys([name]) if name in self._plain else self._key(name)
        if len(names) == 1:
            return self._keys[names[0]]
        if not names:
            return pa.repeat(_SEPARATOR, self._rows)
        return pc.binary_join_element_wise(*map(self._keys.get, names), _SEPARATOR)

    def _key(self, name: str) -> pa.Array:
        """Any nanoseconds follow the microseconds, so that times of every unit match."""
        key, column_format = as_key(self.values(name)), self._formats[name]
        if column_format.unit != "ns" or key.null_count == len(key):
            return key
        nanoseconds = np.fmod(words_of(read_as(self._column(name), column_format, name)), 1000)
        fractions = as_key(pa.array(nanoseconds, mask=nanoseconds == 0))
        return pc.coalesce(pc.binary_join_element_wise(key, fractions, _POINT), key)

    def joined_values(self, names: Sequence[str]) -> pa.Array:
        """Like `keys`, but one missing value equals another."""
        columns = (self.keys([name]).fill_null(b"") for name in names)
        return pc.binary_join_element_wise(*columns, _SEPARATOR)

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
            elif column.type == pa.timestamp("us", "UTC" if column_format.is_utc else None):
                times = column
            else:
                times = read_as(column, as_time(column_format), name)
            self._times[name, on_clock] = _microseconds(times)
        return self._times[name, on_clock]

    def moments(self, name: str | None, table: TablePlan) -> np.ndarray:
        """The time before which each row sees the table. All of a lookup lies before it."""
        if table.table.time is None:
            return np.ones(self._rows, np.int64)
        if (dates := table.local_dates) and typed(self._formats[str(name)]).is_utc:
            # Its days end on its own clock, in whatever zone the rows give their times.
            instants = self.times(str(name), on_clock=False)
            in_utc = pa.array(instants, pa.timestamp("us", "UTC"), mask=instants == NO_TIME)
            moments = _microseconds(wall_clock(in_utc, dates, str(name)))
        else:
            moments = self.times(str(name), table.on_clock)
        if not table.by_day:
            return moments
        return np.where(moments == NO_TIME, NO_TIME, table.seen_until(moments))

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


def _microseconds(times: pa.Array) -> np.ndarray:
    return np.where(validity(times), words_of(times), NO_TIME)


def spelled_time(microseconds: int) -> str:
    return str(np.datetime64(int(microseconds), "us").astype("M8[s]")).replace("T", " ")


def spelled_key(key: bytes, table: TablePlan, grouping: Grouping) -> str:
    """As a user would find it in the files."""
    parts = [part.decode(errors="replace") for part in key.split(_SEPARATOR_BYTE)]
    for at, name in enumerate(grouping.key_columns):
        if key_kind(table.formats[name]) == "times":
            with suppress(ValueError):  # The rows' key may be of another kind.
                parts[at] = spelled_time(int(parts[at].partition(".")[0])).removesuffix(" 00:00:00")
    return ", ".join(parts)
