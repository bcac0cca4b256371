"""Proposes a related table's keys and time for a first config, from samples of it and the input."""

import re
from collections.abc import Mapping, Sequence
from os.path import abspath
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fullcount.cli.sample import InputSample, take_sample
from fullcount.cli.time_choice import EventTime, event_times, known_at
from fullcount.data.column_formats import ColumnFormats, with_all_digits
from fullcount.data.names import is_named_as_id, name_key, words
from fullcount.data.related.keys import KeyedBatch, key_kind
from fullcount.data.times import DAY
from fullcount.engine.kernels.columns import as_floats, is_list
from fullcount.engine.kernels.hash_table import TextIndex, count_values
from fullcount.errors import InputError, naming, quote
from fullcount.read_options import ReadOptions

_MOST_GROUPINGS = 5
# Columns of other names are one key if this share of the rows match, in at least so many values.
_MOSTLY, _FEWEST_KEYS = 0.5, 3
# Up to this share of a lookup's rows may seem to come too late by mistake.
_SELDOM = 0.05
# A time zone gives no more different delays than this.
_MOST_OFFSETS = 2
# A label whose name has such a word is about more than its own day.
_AHEAD = re.compile(
    r"\b(next|future|ahead|within|following|tomorrow|until|left|remaining|target)\b"
)
_TIMES = ("date", "time", "clock")


class TableChoice(NamedTuple):
    """`by` is as a config has it.

    Attributes:
        same_time_by: With this in its place, the events could be a lookup.
        columns: Those to use, unless that is all.
    """

    path: str
    sample: InputSample
    by: Any
    time: str | None
    same_time_by: Any = None
    columns: Sequence[str] | None = None


class _Keys:
    """A sample's columns that could be keys, with the values of each and their counts."""

    def __init__(self, sample: InputSample, formats: ColumnFormats, besides: Sequence[str]) -> None:
        self.keyed = KeyedBatch(
            sample.rows, {name: with_all_digits(formats[name]) for name in formats}
        )
        scalars = (f.name for f in sample.rows.schema if not is_list(f.type))
        self.kinds = {
            n: key_kind(formats[n])
            for n in scalars
            if n not in besides and formats[n].type != "bool" and not self._has_fractions(n)
        }
        self.counts = {name: count_values([self.keyed.keys([name])]) for name in self.kinds}

    def _has_fractions(self, name: str) -> bool:
        values = self.keyed.values(name)
        return pa.types.is_floating(values.type) and bool(np.nansum(as_floats(values) % 1))

    def is_code(self, name: str) -> bool:
        """Whether its values are times, or tell apart all rows, or the rows of each time."""
        values, counts = self.counts[name]
        times = [time for time, kind in self.kinds.items() if kind == "times"]
        if name in times or self.is_unique([name]):
            return True
        return len(values) > 1 and any(
            counts.sum() >= _MOSTLY * len(values) * len(self.counts[time][0])
            and not self.is_unique([time])
            and self.is_unique([name, time])
            for time in times
        )

    def is_unique(self, names: Sequence[str]) -> bool:
        return count_values([self.keyed.keys(names)])[1].max(initial=0) == 1


class _Pair(NamedTuple):
    """Sorts by how likely it is a key."""

    is_named_alike: bool
    shared_values: int
    in_rows: str
    in_table: str

    @property
    def spelled(self) -> Any:
        return self.in_rows if self.in_rows == self.in_table else {self.in_rows: self.in_table}


def choose_tables(
    paths: Mapping[str, str],
    rows: InputSample,
    formats: ColumnFormats,
    labels: Sequence[str],
    is_amount: bool,
    moment: EventTime | None,
) -> dict[str, TableChoice]:
    """`labels` are the label and what it is made from, and `moment` is the rows' time.

    A lookup for several columns, such as origin and destination, gets an entry for each.
    """
    ours, choices = _Keys(rows, formats, labels) if paths else None, {}
    for name, path in paths.items():
        assert ours is not None
        with naming(f"--table {name}"):
            table = _Table(name, path, rows, ours)
            if lookups := table.lookups(moment):
                choices[name] = lookups.pop(next(iter(lookups)))
                choices |= {f"{name}_{_plain(key)}": lookup for key, lookup in lookups.items()}
            else:
                choices[name] = table.by_recurring_keys(labels, is_amount)
    return choices


def _plain(name: str) -> str:
    return re.sub(r"\W+", "_", name)


class _Table:
    """A related table's sample, and the `pairs` of columns that may join it to the input's."""

    def __init__(self, name: str, path: str, rows: InputSample, ours: _Keys) -> None:
        self._path, self._sample = path, (table := take_sample(path, ReadOptions()))
        formats = table.formats(ReadOptions())
        self._ours, self._theirs = ours, (theirs := _Keys(table, formats, ()))
        self._columns = table.columns(formats)
        self._times = event_times(self._columns, table.for_training)
        self._is_the_input = {*map(abspath, table.files)} == {*map(abspath, rows.files)}
        names = name, Path(rows.files[0]).name.partition(".")[0]
        pairs = sorted(_pairs(*names, ours, theirs, rows.is_whole and table.is_whole), reverse=True)
        self._pairs = [pair for pair in pairs if not self._finds_itself(pair)]
        self._entities = [pair for pair in self._pairs if theirs.kinds[pair.in_table] != "times"]
        self._unique = [pair for pair in self._entities if theirs.is_unique([pair.in_table])]

    def _finds_itself(self, pair: _Pair) -> bool:
        is_same = self._is_the_input and pair.in_rows == pair.in_table
        return is_same and self._theirs.is_unique([pair.in_table])

    def _choice(self, by: Any, time: str | None, *others: Any) -> TableChoice:
        return TableChoice(self._path, self._sample, by, time, *others)

    def lookups(self, moment: EventTime | None) -> dict[str, TableChoice]:
        """By each of the input's columns that holds the table's own key."""
        unique, has_times = self._unique, any(time.is_time for time in self._times)
        # A table of events may number its rows as the input does.
        if not unique or (has_times and unique[0] != self._entities[0]):
            return {}
        sides = self._ours, self._theirs, self._times
        return {
            pair.in_rows: self._choice(
                pair.spelled, moment and _time_of_later_rows(pair, *sides, moment)
            )
            for pair in unique[:_MOST_GROUPINGS]
            if pair.in_table == unique[0].in_table
        }

    def by_recurring_keys(self, labels: Sequence[str], is_amount: bool) -> TableChoice:
        """As events, or else as a lookup by several columns."""
        named = [pair for pair in self._pairs if pair.is_named_alike and not self._is_the_input]
        is_lookup = named and self._theirs.is_unique([pair.in_table for pair in named])
        lookup_by = [pair.spelled for pair in named] if is_lookup else None
        times, keys = [time for time in self._times if time.is_time], self._recurring_keys()
        if not (times and keys):
            if lookup_by:
                return self._choice(lookup_by, None)
            raise InputError(self._why_unjoined())
        time = known_at(times, self._columns, self._sample.for_training)
        by = [pair.spelled for pair in keys]
        ids = [pair for pair in keys if is_named_as_id(pair.in_rows)][:2]
        if len(ids) == 2 and self._are_independent(*ids):
            by.append([pair.spelled for pair in ids])
        is_at_same_time = any(pair.in_table == time.name for pair in named)
        columns = None
        if self._is_the_input and not (is_amount and self._is_daily(keys, time, labels[0])):
            columns = self._summarized(besides=[*labels, time.name])
        by_one = by if len(by) > 1 else by[0]
        return self._choice(by_one, time.name, lookup_by if is_at_same_time else None, columns)

    def _recurring_keys(self) -> list[_Pair]:
        """The best pair for each of the input's columns."""
        recurring = [pair for pair in self._entities if pair not in self._unique]
        best = {pair.in_rows: pair for pair in reversed(recurring)}.values()
        return sorted(best, reverse=True)[:_MOST_GROUPINGS]

    def _are_independent(self, first: _Pair, second: _Pair) -> bool:
        """Whether the two keys together recur, and say more than either."""
        names = [first.in_table, second.in_table]
        both = count_values([self._theirs.keyed.keys(names)])[1]
        each = max(len(self._theirs.counts[name][1]) for name in names)
        return bool(each < len(both) < both.sum())

    def _is_daily(self, keys: Sequence[_Pair], time: EventTime, label: str) -> bool:
        """Whether each row sums up one date, so that its label is known once that is over."""
        is_panel = self._theirs.is_unique([*(pair.in_table for pair in keys), time.name])
        is_full = len(self._sample.rows) >= _MOSTLY * len(np.unique(time.numbers)) * max(
            len(self._theirs.counts[pair.in_table][1]) for pair in keys
        )
        return is_panel and is_full and not (time.has_clock or _AHEAD.search(words(label)))

    def _summarized(self, besides: Sequence[str]) -> list[str]:
        """The columns whose earlier values could say something."""
        return [
            name
            for name, column in self._columns.items()
            if name not in besides and not column.is_list and column.meaning not in _TIMES
            if name not in self._theirs.counts or not self._theirs.is_unique([name])
        ]

    def _why_unjoined(self) -> str:
        remedy = "Leave the table out here, and describe it under `tables`."
        if self._is_the_input:
            return f"it is the input, which is its own history only by a time and a key. {remedy}"
        if self._entities:
            return (
                f"its {quote(self._entities[0].in_table)} repeats, and no column says when a row "
                "happened. Give it a time, or sum it up to one row for each key."
            )
        return f"no column of it has the name or the text of one of the input's keys. {remedy}"


def _time_of_later_rows(
    pair: _Pair, ours: _Keys, theirs: _Keys, times: Sequence[EventTime], moment: EventTime
) -> str | None:
    """The time of a table with one row for each key, if its rows often come after the input's.

    As a lookup, such a table would show what happened later.
    """
    if (moments := moment.microseconds) is None:
        return None
    places = TextIndex(theirs.keyed.keys([pair.in_table]))(ours.keyed.keys([pair.in_rows]))
    delays, later = {}, dict[str, float]()
    for time in times:
        if time.is_deadline or (microseconds := time.microseconds) is None:
            continue
        delay = delays[time.name] = (microseconds[places] - moments)[places >= 0]
        share = _later_share(delay[np.isfinite(delay)], moment.has_clock)
        if share is None:
            continue
        # A record's last change or export may come later, but keeps step only if the row causes it.
        is_caused = share >= 1 - _SELDOM and np.nanstd(delay) < np.nanstd(moments) / 2
        if is_caused or not time.may_be_any_time:
            later[time.name] = share
    if not later or later[last := max(later, key=later.__getitem__)] <= _SELDOM:
        return None
    if later[first := min(later, key=later.__getitem__)] <= _SELDOM:
        raise InputError(
            f"its {quote(last)} is often after the input's {quote(moment.name)}, so its other "
            "columns may show the future too. Leave the table out here, and describe it under "
            "`tables` with only the `columns` that never change."
        )
    is_never_known = not (delays[first] < 0).any()
    if is_never_known or first not in (time.name for time in times if time.is_time):
        remedy = "out" if is_never_known else "out here, and derive its `time` under `tables`"
        raise InputError(
            f"its {quote(first)} is {'never' if is_never_known else 'not always'} before the "
            f"input's {quote(moment.name)}, so it would show the future. Leave the table {remedy}."
        )
    return first


def _later_share(delays: np.ndarray, has_clock: bool) -> float | None:
    """None for a copy of the rows' own time, which may be its date or in another time zone."""
    if has_clock and len(np.unique(delays)) > _MOST_OFFSETS and np.mean(delays > 0) >= 1 - _SELDOM:
        return float(np.mean(delays > 0))
    is_copy = not (np.abs(delays) > DAY).any()
    return None if is_copy else float(np.mean(delays > DAY))


def _pairs(table: str, input: str, ours: _Keys, theirs: _Keys, is_whole: bool) -> Any:
    """Numbers overlap by chance, so they are keys only by their names."""
    for in_table, (values, _) in theirs.counts.items():
        index, kind = TextIndex(values), theirs.kinds[in_table]
        for in_rows in (name for name in ours.kinds if ours.kinds[name] == kind):
            row_values, counts = ours.counts[in_rows]
            is_shared = index(row_values) >= 0
            is_alike = name_key(in_rows) in _spellings(in_table, table)
            is_referred_to = in_rows != in_table and name_key(in_table) in _spellings(
                in_rows, input
            )
            if kind == "text":
                is_mostly = counts[is_shared].sum() >= _MOSTLY * counts.sum()
                is_key = (
                    is_alike or is_referred_to or (is_mostly and is_shared.sum() >= _FEWEST_KEYS)
                )
            else:
                is_key = is_referred_to or (is_alike and in_rows.casefold() != "id")
                is_key = is_key and (is_named_as_id(in_rows) or theirs.is_code(in_table))
            if is_key and (is_shared.any() or not is_whole):
                yield _Pair(is_alike or is_referred_to, int(np.sum(is_shared)), in_rows, in_table)


def _spellings(column: str, table: str) -> set[str]:
    """What another table may call this column, such as `order_id` for the `id` of `orders`."""
    return {name_key(f"{stem}{column}") for stem in ("", f"{table}_", f"{table[:-1]}_")}
