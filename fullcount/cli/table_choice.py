"""Proposes a related table's keys and time for a first config, from samples of it and the input."""

from collections.abc import Mapping, Sequence
from os.path import abspath
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fullcount.cli.sample import InputSample, take_sample
from fullcount.cli.time_choice import EventTime, event_times, known_at
from fullcount.data.column_formats import ColumnFormats, with_all_digits
from fullcount.data.names import is_named_as_id, name_key
from fullcount.data.related.keys import KeyedBatch, key_kind
from fullcount.engine.kernels.columns import as_floats, is_list
from fullcount.engine.kernels.hash_table import TextIndex, count_values
from fullcount.errors import InputError, naming, quote
from fullcount.features.encodings import MICROSECONDS_A_DAY
from fullcount.read_options import ReadOptions

_MOST_GROUPINGS = 5
# Columns of other names are one key if this share of the rows match, in at least so many values.
_MOSTLY, _FEWEST_KEYS = 0.5, 3
# Up to this share of a lookup's rows may seem to come too late by mistake.
_SELDOM = 0.05
# A time zone gives no more different delays than this.
_MOST_OFFSETS = 2


class TableChoice(NamedTuple):
    """`by` is as a config has it. Events may also be a lookup by `same_time_by`."""

    sample: InputSample
    by: Any
    time: str | None
    same_time_by: Any = None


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
    besides: Sequence[str],
    moment: EventTime | None,
) -> dict[str, TableChoice]:
    """`besides` are the label and what it is made from, and `moment` is the rows' time."""
    ours, choices = _Keys(rows, formats, besides) if paths else None, {}
    for name, path in paths.items():
        assert ours is not None
        with naming(f"--table {name}"):
            choices[name] = _choose(name, take_sample(path, ReadOptions()), rows, ours, moment)
    return choices


def _choose(
    name: str, table: InputSample, rows: InputSample, ours: _Keys, moment: EventTime | None
) -> TableChoice:
    formats = table.formats(ReadOptions())
    theirs = _Keys(table, formats, ())
    pairs = sorted(_pairs(name, ours, theirs, rows.is_whole and table.is_whole), reverse=True)
    if is_the_input := {*map(abspath, table.files)} == {*map(abspath, rows.files)}:
        # By its own number, a row would find only itself.
        pairs = [p for p in pairs if p.in_rows != p.in_table or not theirs.is_unique([p.in_table])]
    all_times = event_times(columns := table.columns(formats), table.for_training)
    times = [time for time in all_times if time.is_time]
    entities = [pair for pair in pairs if theirs.kinds[pair.in_table] != "times"]
    unique = [pair for pair in entities if theirs.is_unique([pair.in_table])]
    # A table of events may number its rows as the input does.
    if unique and (not times or unique[0] == entities[0]):
        time = moment and _time_of_later_rows(unique[0], ours, theirs, all_times, moment)
        return TableChoice(table, unique[0].spelled, time)
    named = [pair for pair in pairs if pair.is_named_alike and not is_the_input]
    is_lookup = named and theirs.is_unique([pair.in_table for pair in named])
    lookup_by = [pair.spelled for pair in named] if is_lookup else None
    if times and (recurring := [pair for pair in entities if pair not in unique]):
        best = list({pair.in_rows: pair for pair in reversed(recurring)}.values())
        by = [pair.spelled for pair in sorted(best, reverse=True)[:_MOST_GROUPINGS]]
        time = known_at(times, columns, table.for_training).name
        same_time_by = lookup_by if any(pair.in_table == time for pair in named) else None
        return TableChoice(table, by if len(by) > 1 else by[0], time, same_time_by)
    if lookup_by:
        return TableChoice(table, lookup_by, None)
    fault = "no column of it holds the values of one of the input's keys"
    if is_the_input:
        fault = "it is the input, which serves as its own history only by a time and a key"
    elif entities:
        fault = f"its {quote(entities[0].in_table)} repeats, and no column says when a row happened"
    raise InputError(f"{fault}. Leave the table out here, and describe it under `tables`.")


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
    is_copy = not (np.abs(delays) > MICROSECONDS_A_DAY).any()
    return None if is_copy else float(np.mean(delays > MICROSECONDS_A_DAY))


def _pairs(table: str, ours: _Keys, theirs: _Keys, is_whole: bool) -> Any:
    """Numbers overlap by chance, so they are keys only by their names."""
    for in_table, (values, _) in theirs.counts.items():
        index, kind = TextIndex(values), theirs.kinds[in_table]
        spellings = {name_key(f"{stem}{in_table}") for stem in ("", f"{table}_", f"{table[:-1]}_")}
        for in_rows in (name for name in ours.kinds if ours.kinds[name] == kind):
            row_values, counts = ours.counts[in_rows]
            is_shared, is_alike = index(row_values) >= 0, name_key(in_rows) in spellings
            if kind == "text":
                is_mostly = counts[is_shared].sum() >= _MOSTLY * counts.sum()
                is_key = is_alike or (is_mostly and is_shared.sum() >= _FEWEST_KEYS)
            else:
                is_key = is_alike and in_rows.casefold() != "id"
                is_key = is_key and (is_named_as_id(in_rows) or theirs.is_code(in_table))
            if is_key and (is_shared.any() or not is_whole):
                yield _Pair(is_alike, int(np.sum(is_shared)), in_rows, in_table)
