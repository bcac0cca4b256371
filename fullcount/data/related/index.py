"""Events in memory, which give any key's features at any moment.

Training, batch prediction and the server all use this, and so agree.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fullcount.data.ingest.time_split import NO_TIME
from fullcount.data.readers.schemas import concatenate
from fullcount.data.related import kernels
from fullcount.data.related.keys import KEY, TIME, as_key, spelled_key
from fullcount.data.related.plan import (
    COUNT,
    DISTINCT,
    LAST,
    OF_NUMBERS,
    SHARE,
    SHARE_OVER,
    SINCE_FIRST,
    SINCE_LAST,
    Feature,
    Grouping,
    TablePlan,
)
from fullcount.engine.kernels.buffers import bitmap, offsets_of, validity, view, words_of
from fullcount.engine.kernels.columns import as_floats, make_batch, named_columns
from fullcount.engine.kernels.hash_table import TextIndex, count_values
from fullcount.errors import InputError, listing, quote

_FEWEST_TO_THIN = 2**18
# A column of thinned events: how many of its key's were dropped in this one's place.
_DROPPED = "\0dropped"


class SortedEvents:
    """`order` lists the events by key and time. Those of one time keep the order of the files."""

    def __init__(self, events: pa.RecordBatch) -> None:
        self.keys, counts = count_values([events[KEY]]) if len(events) else (events[KEY], [])
        self.codes_of, self.starts = TextIndex(self.keys), offsets_of(np.asarray(counts, np.int64))
        self.order, times = np.empty(len(events), np.int64), words_of(events[TIME])
        by_time, codes = times.argsort(kind="stable"), self.codes_of(events[KEY])
        kernels.group_by_key(codes, by_time, self.starts.copy(), self.order)
        self.times = times[self.order]

    def totals(self, numbers: np.ndarray) -> np.ndarray:
        """Each key's sum of its events' numbers."""
        return np.diff(offsets_of(numbers[self.order])[self.starts])


class Found(NamedTuple):
    """Some rows' features.

    Attributes:
        numbers: By feature and row, with NaN where one is missing.
        last: The features that are values of the last event.
        bounds: Of each row's events, as the kernels have them.
    """

    features: Sequence[Feature]
    numbers: np.ndarray
    last: dict[str, pa.Array]
    bounds: np.ndarray

    @property
    def matched(self) -> int:
        """How many rows have any earlier event."""
        return int((self.bounds[:, kernels.END] > self.bounds[:, kernels.FIRST]).sum())

    def as_arrow(self) -> dict[str, pa.Array]:
        columns = dict(self.last)
        for feature, numbers in zip(self.features, self.numbers, strict=True):
            is_known, kind = numbers == numbers, pa.float64()
            if feature.aggregate in (COUNT, DISTINCT):
                numbers, kind = np.where(is_known, numbers, 0).astype(np.int64), pa.int64()
            buffers = [bitmap(is_known), pa.py_buffer(numbers)]
            columns[feature.name] = pa.Array.from_buffers(kind, len(numbers), buffers)
        return columns

    def as_values(self) -> dict[str, list[Any]]:
        """For a few rows, this is faster than Arrow."""
        numbers = zip(map(attrgetter("name"), self.features), self.numbers.tolist(), strict=True)
        return dict(numbers) | {name: column.to_pylist() for name, column in self.last.items()}


class EventIndex:
    """Of the events that `KeyedBatch.events` gives. Threads may share one."""

    def __init__(self, events: pa.RecordBatch, table: TablePlan, grouping: Grouping) -> None:
        self.events, self._sorted = events, SortedEvents(events)
        if table.table.time is None and len(self._sorted.keys) < len(events):
            raise _repeated_key(self._sorted, table, grouping)
        self._features = [f for f in grouping.features if f.aggregate != LAST]
        last = {f.name: events[f.column] for f in grouping.features if f.aggregate == LAST}
        self._last, self._last_names = make_batch(last, len(events)), list(last)
        self._lengths = np.array(sorted({0, *(f.length for f in self._features)}), np.int64)
        self._windows = {length: at for at, length in enumerate(self._lengths[1:].tolist())}
        origins = {SINCE_FIRST: kernels.FIRST, SINCE_LAST: kernels.END}
        counted = [
            (at, origins.get(f.aggregate, kernels.WINDOWS + self._windows.get(f.length, 0)))
            for at, f in self._of_kinds(COUNT, *origins)
        ]
        self._counted = np.array(counted, np.int64).reshape(-1, 2)
        self._index_numbers()
        self._index_tallies()
        self._counts_of_all = [at for at, f in enumerate(self._features) if f.counts_all]
        if self._counts_of_all:  # The zero at the end is for an unknown key, whose code is -1.
            self._dropped = np.append(self._sorted.totals(_dropped_for(events)), 0)

    def _of_kinds(self, *aggregates: str) -> list[tuple[int, Feature]]:
        return [(at, f) for at, f in enumerate(self._features) if f.aggregate in aggregates]

    def _index_numbers(self) -> None:
        features, count = self._of_kinds(*OF_NUMBERS), len(self.events)
        columns = {name: at for at, name in enumerate({f.column: 0 for _, f in features})}
        self._numbers = np.empty((len(columns), count))
        self._trees = np.empty((len(columns), 2 * (count // kernels.LEAF), kernels.NODE))
        for name, at in columns.items():
            self._numbers[at] = _SortedColumn(self.events[name], self._sorted).numbers
            kernels.build_tree(self._numbers[at], self._trees[at])
        self._slots = np.full((len(columns), len(self._windows), len(OF_NUMBERS)), -1)
        for at, feature in features:
            window, result = self._windows[feature.length], OF_NUMBERS.index(feature.aggregate)
            self._slots[columns[feature.column], window, result] = at

    def _index_tallies(self) -> None:
        """Makes the running totals that shares and distinct counts are differences of."""
        features, specs = self._of_kinds(DISTINCT, SHARE, SHARE_OVER), []
        marks, places = list[np.ndarray](), dict[Any, int]()
        for name in dict.fromkeys(feature.column for _, feature in features):
            column = _SortedColumn(self.events[name], self._sorted)
            for at, feature in (entry for entry in features if entry[1].column == name):
                if feature.aggregate == DISTINCT:
                    totals = len(marks), len(marks) + 1, -1
                    marks += column.run_ends(feature.length)
                else:
                    if (share := (name, feature.aggregate, feature.value)) not in places:
                        places[share] = len(marks)
                        marks += column.part_and_whole(feature)
                    totals = places[share], places[share], places[share] + 1
                specs.append((at, self._windows[feature.length], *totals))
        self._tallies = np.zeros((len(marks), len(self.events) + 1), np.uint32)
        for running, marked in zip(self._tallies, marks, strict=True):
            np.cumsum(marked, out=running[1:])
        self._specs = np.array(specs, np.int64).reshape(-1, 5)

    def __call__(self, keys: pa.Array, moments: np.ndarray) -> Found:
        """A row without a key or a moment has no features."""
        events, moments = self._sorted, view(moments, np.int64)
        codes, bounds = (
            events.codes_of(keys),
            np.empty((len(keys), 1 + len(self._lengths)), np.int64),
        )
        kernels.find_bounds(events.starts, events.times, codes, moments, self._lengths, bounds)
        numbers = np.empty((len(self._features), len(keys)))
        if self._slots.size:
            kernels.summarize(self._numbers, self._trees, bounds, self._slots, numbers)
        if self._counted.size:
            kernels.count_events(events.times, moments, bounds, self._counted, numbers)
        for at in self._counts_of_all:
            numbers[at] += self._dropped[codes]
        if self._specs.size:
            kernels.count_between(self._tallies, bounds, self._specs, numbers)
        if keys.null_count or NO_TIME in moments:
            numbers[:, ~validity(keys) | (moments == NO_TIME)] = np.nan
        return Found(
            self._features, numbers, self._taken(bounds) if self._last_names else {}, bounds
        )

    def _taken(self, bounds: np.ndarray) -> dict[str, pa.Array]:
        places = bounds[:, kernels.END] - 1
        has_event = places >= bounds[:, kernels.FIRST]
        rows = self._sorted.order[places] if len(self._sorted.order) else places
        if len(rows) == 1 and has_event[0]:  # As for most requests.
            taken = self._last.slice(rows[0], 1)
        else:
            buffers = [bitmap(has_event), pa.py_buffer(rows)]
            taken = self._last.take(pa.Array.from_buffers(pa.int64(), len(rows), buffers))
        return dict(zip(self._last_names, taken.columns, strict=True))


class _SortedColumn:
    """One column's values in the order of the events, and marks on them that can be counted."""

    def __init__(self, column: pa.Array, events: SortedEvents) -> None:
        self._column, self._events = column, events

    @cached_property
    def numbers(self) -> np.ndarray:
        """A duration is in seconds."""
        numbers = as_floats(self._column)[self._events.order]
        return numbers / 10**6 if pa.types.is_duration(self._column.type) else numbers

    @cached_property
    def _encoded(self) -> tuple[pa.Array, np.ndarray]:
        """The distinct values, and each event's place among them, or -1."""
        column = self._column
        is_whole = pa.types.is_timestamp(column.type) or pa.types.is_integer(column.type)
        encoded = (column.cast(pa.int64()) if is_whole else as_key(column)).dictionary_encode()
        codes = encoded.indices.fill_null(-1).to_numpy()[self._events.order]
        return encoded.dictionary, codes

    @cached_property
    def _gaps(self) -> np.ndarray:
        (distinct, codes), events = self._encoded, self._events
        gaps, last_seen = np.zeros((2, len(codes)), np.int64), np.full(len(distinct), -1)
        kernels.find_gaps(events.starts, events.times, codes, last_seen, gaps)
        return gaps

    def run_ends(self, window: int) -> list[np.ndarray]:
        """Marks the first and the last event of each run of a value with no gap over `window`.

        The values in a window are the runs that start before its end, less those that end before
        its start.
        """
        return [gaps > window for gaps in self._gaps]

    def part_and_whole(self, share: Feature) -> list[np.ndarray]:
        if share.aggregate == SHARE_OVER:
            return [self.numbers > float(str(share.value)), ~np.isnan(self.numbers)]
        distinct, codes = self._encoded
        code = as_key(distinct).index(str(share.value).encode()).as_py()
        return [(codes == code) & (codes >= 0), codes >= 0]


def _repeated_key(events: SortedEvents, table: TablePlan, grouping: Grouping) -> InputError:
    counts = np.diff(events.starts)
    key = spelled_key(events.keys[int(counts.argmax())].as_py(), table, grouping)
    return InputError(
        f"{table.key}: {table.table.path} has {counts.max():,} rows with {quote(key)} in "
        f"{listing(grouping.key_columns)}, and a lookup may have one for each key. Remove the "
        "repeats, add a column to `by`, or set `time` if the rows are events."
    )


class RecentEvents:
    """Collects the events that the windows from `start` on need.

    Of each key's earlier events, those are the first and the last. The others are only counted.
    """

    def __init__(self, start: int = NO_TIME) -> None:
        self.start, self._held, self._thinned = start, list[pa.RecordBatch](), 0
        self.has_dropped = False

    def extend(self, batches: Iterable[pa.RecordBatch]) -> None:
        for batch in batches:
            self._held.append(batch)
            if self.start != NO_TIME and (
                sum(map(len, self._held)) > 2 * self._thinned + _FEWEST_TO_THIN
            ):
                self._held = [self.events()]
                self._thinned = len(self._held[0])

    def events(self) -> pa.RecordBatch:
        events = concatenate(self._held)
        self._held, is_kept = [events], words_of(events[TIME]) >= self.start
        if is_kept.all():
            return events
        earlier = np.flatnonzero(~is_kept)
        keyed = make_batch({name: events[name].take(earlier) for name in (KEY, TIME)}, len(earlier))
        by_key = SortedEvents(keyed)
        firsts, lasts = earlier[by_key.order[[by_key.starts[:-1], by_key.starts[1:] - 1]]]
        is_kept[firsts] = is_kept[lasts] = True
        self.has_dropped |= not is_kept.all()
        dropped = _dropped_for(events)
        dropped[firsts] += by_key.totals(((1 + dropped) * ~is_kept)[earlier])
        events = make_batch(named_columns(events) | {_DROPPED: pa.array(dropped)}, len(events))
        self._held = [events.filter(pa.array(is_kept))]
        return self._held[0]


def _dropped_for(events: pa.RecordBatch) -> np.ndarray:
    if _DROPPED not in events.schema.names:
        return np.zeros(len(events), np.int64)
    return events[_DROPPED].fill_null(0).to_numpy().copy()
