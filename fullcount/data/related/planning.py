"""Looks at the tables before training: their columns, their keys' types, and a sample of rows."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.data.column_formats import UNNAMED_INDEX, ColumnFormats, typed
from fullcount.data.ingest.time_split import NO_TIME
from fullcount.data.names import is_named_as_deadline, is_named_as_past
from fullcount.data.readers.dataset import group_units
from fullcount.data.related.join import Match, with_lookups
from fullcount.data.related.keys import KeyedBatch, key_kind
from fullcount.data.related.plan import (
    DISTINCT,
    LAST,
    OF_NUMBERS,
    Feature,
    Grouping,
    TablePlan,
)
from fullcount.data.related.reading import Batches, TableReader, inspect_table, no_rows
from fullcount.data.related.settings import Table
from fullcount.data.sampling import evenly_spaced, sample_rows
from fullcount.data.times import DAY, UTC
from fullcount.engine import Parallelism, Unit
from fullcount.engine.kernels.columns import cast, conform, is_list
from fullcount.errors import InputError, listing, notify, quote, require_known

_SAMPLED_UNITS = 16
_PERIOD_NAME = re.compile(r"(?i)month|quarter|year|period")
# With this share of its dates after the rows' moments, a lookup's column is no slip.
_OFTEN_LATER = 0.05
# Fewer times may be midnights by chance, and so is half of those that come every 12 hours.
_FEWEST_DAYS, _MOSTLY = 10, 0.6
_HOUR = DAY // 24
# In UTC, of the Americas and Europe. In winter each is an hour later.
_SUMMER_MIDNIGHTS = (*range(3, 9), 21, 22, 23)


@dataclass(frozen=True)
class Sample:
    """Some `rows` of about `total`."""

    rows: pa.RecordBatch
    formats: ColumnFormats
    total: float = 0

    @cached_property
    def keyed(self) -> KeyedBatch:
        return KeyedBatch(self.rows, self.formats)


@dataclass
class Inspector:
    """Keeps each table's reader by its key, and the `matches` of the tables' own lookups."""

    parallelism: Parallelism
    work_dir: Path
    readers: dict[str, TableReader] = field(default_factory=dict)
    matches: list[Match] = field(default_factory=list)

    def inspect(self, key: str, table: Table) -> tuple[TablePlan, Sample]:
        """A plan without features, but for a lookup, which has one for each column."""
        reader = inspect_table(key, table, self.parallelism, self.work_dir)
        plan, lookups = reader.plan, []
        own_rows = self._sample(reader) if table.tables else None
        for name, inner in table.tables.items():
            lookup, looked_up = self.inspect(f"{key}.tables.{name}", inner)
            assert own_rows is not None
            check_keys(lookup, looked_up, own_rows, quote(plan.name))
            refuse_clashes([lookup], plan.formats)
            formats = {f.name: lookup.format_of(f) for f in lookup.features}
            lists = [f.name for f in lookup.features if f.column in lookup.lists]
            plan = replace(plan, formats={**plan.formats, **formats}, lists=[*plan.lists, *lists])
            lookups.append(lookup)
        plan = replace(plan, lookups=lookups, groupings=[Grouping(keys) for keys in table.by])
        _check_columns(plan)
        reader = replace(reader, plan=plan, names=list(plan.formats))
        self.readers[key], matches = with_lookups(
            reader, self.readers, self.parallelism, self.work_dir
        )
        self.matches += matches
        return plan if table.time else _as_lookup(plan), self._sample(self.readers[key])

    def _sample(self, reader: TableReader) -> Sample:
        rows: Any = _Uncounted(reader)
        sample, count = sample_rows(
            rows, reader.names, self.parallelism, self.work_dir, 0, _SAMPLED_UNITS
        )
        read = sum(group.size for group in evenly_spaced(group_units(rows.units), _SAMPLED_UNITS))
        total = count * sum(unit.size for unit in rows.units) / max(1, read)
        return Sample(conform(sample, no_rows(reader).schema), reader.plan.formats, total)


class _Uncounted:
    """A table as a Chain, whose units do not know how many rows a filter leaves."""

    def __init__(self, reader: TableReader) -> None:
        self._reader, self._inner = reader, {unit.key: unit for unit in reader.dataset.units}
        self.units = [Unit(unit.key, unit.source, unit.size) for unit in self._inner.values()]

    def read(self, unit: Unit, names: Sequence[str]) -> Batches:
        return filter(len, self._reader.read(self._inner[unit.key]))


def _check_columns(plan: TablePlan) -> None:
    table, keys = plan.table, [name for g in plan.groupings for name in g.key_columns]
    named = {"by": keys, "time": [table.time] if table.time else [], "columns": table.columns or ()}
    for setting, names in named.items():
        for name in names:
            require_known(
                name, plan.formats, f"{plan.key}.{setting}: {table.path} has no column {{}}"
            )
            if name in plan.lists and (table.time or setting != "columns"):
                raise InputError(
                    f"{plan.key}.{setting}: {quote(name)} holds lists. Derive one value from it."
                )
    if table.time:
        require_times(f"{plan.key}.time", table.time, plan.formats)


def require_times(setting: str, name: str, formats: ColumnFormats) -> None:
    """Text passes, so that the error is about the first cell that is no time."""
    if (kind := typed(formats[name]).type) not in ("date", "time", "string"):
        raise InputError(
            f"{setting}: {quote(name)} holds values of type {kind}, and windows need dates or "
            "times. Derive one, as with to_timestamp() for seconds, or DATE '2000-01-01' + "
            "n::INTEGER for days."
        )


def _as_lookup(plan: TablePlan) -> TablePlan:
    (grouping,), columns = plan.groupings, plan.table.columns
    if columns is None:
        columns = [name for name in usable_columns(plan) if name not in grouping.key_columns]
    if not columns:
        raise InputError(f"{plan.key}: {plan.table.path} has no column to add beside its key.")
    features = [Feature(f"{plan.name}_{name}", LAST, name) for name in dict.fromkeys(columns)]
    return replace(plan, groupings=[grouping._replace(features=features)])


def usable_columns(plan: TablePlan) -> Iterator[str]:
    """All but a data frame's row numbers."""
    for name, column_format in plan.formats.items():
        is_unnamed = UNNAMED_INDEX.fullmatch(name) or name.startswith(("Unnamed: 0", "column_"))
        yield from [] if column_format.is_index and is_unnamed else [name]


def check_keys(plan: TablePlan, table: Sample, rows: Sample, owner: str = "the input") -> None:
    """`owner` is whose `rows` the table is joined to."""
    for in_rows, in_table in (pair for grouping in plan.groupings for pair in grouping.keys):
        require_known(in_rows, rows.formats, f"{plan.key}.by: {owner} has no column {{}}")
        sides = (rows, in_rows), (table, in_table)
        kinds = [key_kind(side.formats[name]) for side, name in sides]
        examples = [_example(side.rows, name) for side, name in sides]
        if kinds[0] != kinds[1] and None not in examples:
            raise InputError(
                f"{plan.key}.by: {quote(in_rows)} holds {kinds[0]} in {owner}, such as "
                f"{examples[0]}, but {quote(in_table)} holds {kinds[1]} in {plan.table.path}, such "
                f"as {examples[1]}. Give both the same type under `types`."
            )


def _example(rows: pa.RecordBatch, name: str) -> str | None:
    column = rows[name] if name in rows.schema.names else pa.nulls(0)
    present = (column.flatten() if is_list(column.type) else column).drop_null()
    if pa.types.is_temporal(present.type):  # Without pandas, Python cannot hold nanoseconds.
        present = cast(present[:1], pa.string())
    return quote(str(present[0])) if len(present) else None


def with_float_amounts(plan: TablePlan, read_by_sql: Collection[str]) -> TablePlan:
    """Whole numbers that are summed or averaged become floats, so later ones may have fractions."""
    amounts = {str(f.column) for f in plan.features if f.aggregate in OF_NUMBERS}
    amounts -= {f.column for f in plan.features if f.aggregate == DISTINCT}
    amounts -= {*read_by_sql, *(name for g in plan.groupings for name in g.key_columns)}
    whole = (name for name in amounts if plan.formats[name].type == "int")
    floats = {name: replace(plan.formats[name], type="float") for name in whole}
    return replace(plan, formats={**plan.formats, **floats})


def with_clocks(plan: TablePlan, table: Sample, time: str, row_formats: ColumnFormats) -> TablePlan:
    """Settles how the table's times compare with the rows' moments."""
    events, moments = typed(plan.formats[str(plan.table.time)]), typed(row_formats[time])
    has_dates = events.type == "date" or _are_midnights(table, str(plan.table.time))
    on_clock = has_dates or moments.type == "date"
    if events.is_utc != moments.is_utc and events.type == moments.type == "time" and not has_dates:
        zoned, plain = (plan.table.time, time)[:: 1 if events.is_utc else -1]
        raise InputError(
            f"{plan.key}.time: the times in {quote(str(zoned))} have a time zone and those in "
            f"{quote(str(plain))} have none, so their order is unknown. If the second are in UTC, "
            "give them the type `time` under `types`, and otherwise derive them with timezone()."
        )
    by_day = has_dates and plan.table.delay is None
    on_clock &= events.is_utc != moments.is_utc or (events.is_utc and by_day)
    times = np.unique(table.keyed.times(str(plan.table.time), on_clock))
    times = times[times != NO_TIME]
    return replace(
        plan,
        on_clock=on_clock,
        by_day=by_day,
        by_months=_months_a_period(plan, times) if by_day else 0,
        longest_pause=int(np.diff(times).max(initial=0)),
    )


def _months_a_period(plan: TablePlan, times: np.ndarray) -> int:
    """1, 3 or 12 if the dates are the starts of such periods, and are named or written as that."""
    name, months = str(plan.table.time), times.view("M8[us]").astype("M8[M]")
    spelling = plan.formats[name].spelling or "d"
    is_period = _PERIOD_NAME.search(name) or "d" not in spelling
    if not (is_period and len(times) > 1 and (months == times.view("M8[us]")).all()):
        return 0
    return next(count for count in (12, 3, 1) if not (months.view(np.int64) % count).any())


def _are_midnights(table: Sample, name: str) -> bool:
    """pandas and spreadsheets hold a date as its midnight."""
    if typed(table.formats[name]).type != "time":
        return False
    times = table.keyed.times(name, on_clock=True)
    midnights = (times := times[times != NO_TIME])[times % DAY == 0]
    return len(np.unique(midnights)) >= _FEWEST_DAYS and len(midnights) >= _MOSTLY * len(times)


def check_hidden_dates(plan: TablePlan, table: Sample) -> None:
    """One time of day in UTC may be a local midnight, or else the hour of a daily export."""
    name = str(plan.table.time)
    if plan.by_day or plan.table.delay or typed(table.formats[name]).zone != UTC:
        return
    times = np.unique(table.keyed.times(name, on_clock=False))
    if len(times := times[times != NO_TIME]) < _FEWEST_DAYS:
        return
    hours = {*(np.unique(times % DAY)[:3] / _HOUR).tolist()}
    doubt = (
        f"{plan.key}.time: {quote(name)} has one local time of day, written in UTC. If it is a "
        "midnight that stands for the whole day, add `delay: 1d`, and otherwise `delay: 1s`."
    )
    if any(hours == {hour, (hour + 1) % 24} for hour in _SUMMER_MIDNIGHTS):
        raise InputError(doubt)
    if len(hours) == 1:
        notify(doubt)


def refuse_clashes(tables: Iterable[TablePlan], columns: Collection[str]) -> None:
    names = Counter(list(columns))
    for table in tables:
        names.update(feature.name for feature in table.features)
        if taken := [feature.name for feature in table.features if names[feature.name] > 1]:
            raise InputError(
                f"{table.key}: its column would be {quote(taken[0])}, and there is one of that "
                "name already. Rename the table, or leave the column out of its `columns`."
            )


def note_days(plan: TablePlan, rows: Sample, time: str) -> None:
    moments = rows.keyed.times(time, plan.on_clock)
    if plan.by_day and (moments != rows.keyed.moments(time, plan)).any():
        unit = {0: "day", 1: "month", 3: "quarter", 12: "year"}[plan.by_months]
        notify(
            f"{plan.key} has only {unit}s, so a row sees the {unit}s before its own. If its rows "
            f"are known at another time than the {unit}'s end, say when with `delay`."
        )


def without_later_dates(
    plan: TablePlan, table: Sample, time: str, sample_of: Callable[[Sequence[str]], Sample]
) -> TablePlan:
    """A lookup without the dates of what happened after the rows' moments, such as a cancellation.

    A date that is planned, or that every row has and no name puts in the past, may be known ahead.
    """
    (grouping,) = plan.groupings
    dated = [
        name
        for name in grouping.value_columns
        if key_kind(plan.formats[name]) == "times" and name not in plan.lists
        if not is_named_as_deadline(name)
        if is_named_as_past(name) or table.rows[name].null_count > _OFTEN_LATER * len(table.rows)
    ]
    if plan.table.columns is not None or not dated:
        return plan
    rows = sample_of([*dict.fromkeys([*grouping.row_columns, time])]).keyed
    places, moments = places_in(table, grouping, rows), rows.times(time, on_clock=True)
    is_matched = (places >= 0) & (moments != NO_TIME)

    def is_often_later(name: str) -> bool:
        dates = table.keyed.times(name, on_clock=True)[places[is_matched]]
        later = dates > moments[is_matched] + DAY  # Whatever the zones are.
        return bool(later.sum() > _OFTEN_LATER * (dates != NO_TIME).sum())

    if not (future := list(filter(is_often_later, dated))):
        return plan
    fault = f"{plan.key} has dates after the rows' moments in {listing(future)}"
    if not (kept := [feature for feature in grouping.features if feature.column not in future]):
        raise InputError(f"{fault}. Give it a `time`, or name them in `columns` if they are plans.")
    notify(
        f"{fault}, which are left out. Its other columns may show the future too, so name those "
        "that never change in `columns`, or give it a `time`."
    )
    return replace(plan, groupings=[grouping._replace(features=kept)])


def places_in(lookup: Sample, grouping: Grouping, rows: KeyedBatch) -> np.ndarray:
    """Each row's place among the lookup's, or -1."""
    keys = rows.keys(grouping.row_columns), lookup.keyed.keys(grouping.key_columns)
    return pc.index_in(*keys, skip_nulls=True).fill_null(-1).to_numpy()
