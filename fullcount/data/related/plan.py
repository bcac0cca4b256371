"""A join plan: plain data that says which columns the tables add to each row. A model keeps it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fullcount.credentials import redacted
from fullcount.data.column_formats import (
    ColumnFormat,
    ColumnFormats,
    from_stored,
    stored_form,
    typed,
)
from fullcount.data.related.settings import ALL_TIME, Keys, Outcome, Table, fixed_length
from fullcount.data.times import DAY, UTC, WRITTEN
from fullcount.errors import InputError, require_known
from fullcount.storage.digests import digest_of

_VERSION = 1
# A lookup is the last, and only, row of its key.
LAST, COUNT, DISTINCT, SHARE = "last", "count", "distinct", "share"
SHARE_OVER = "share_over"
SINCE_LAST, SINCE_FIRST = "seconds_since_last", "seconds_since_first"
OF_NUMBERS = ("mean", "sum", "min", "max")

_WORDS = {
    LAST: "last {column} {key}",
    COUNT: "number of {table} {key} {window}",
    DISTINCT: "different values of {column} {key} {window}",
    SHARE: "share with {column} = {value} {key} {window}",
    SHARE_OVER: "share with {column} over {value} {key} {window}",
    SINCE_LAST: "seconds since the last of {table} {key}",
    SINCE_FIRST: "seconds since the first of {table} {key}",
    "mean": "mean {column} {key} {window}",
    "sum": "total {column} {key} {window}",
    "min": "lowest {column} {key} {window}",
    "max": "highest {column} {key} {window}",
}
_UNIT_SECONDS = {"day": 86_400, "hour": 3600, "minute": 60, "second": 1}
NEVER = np.iinfo(np.int64).max
# A nightly export is up to a day old.
_STALE_PAUSES = 2


class Feature(NamedTuple):
    """A column that a table adds. `value` is the category, or the threshold, of a share."""

    name: str
    aggregate: str
    column: str | None = None
    window: str | None = None
    value: str | None = None

    @property
    def length(self) -> int:
        return (self.window and fixed_length(self.window)) or 0

    @property
    def counts_all(self) -> bool:
        return (self.aggregate, self.window) == (COUNT, ALL_TIME)


class Grouping(NamedTuple):
    """One key of a table, with the features of the table's rows that share it."""

    keys: Keys
    features: Sequence[Feature] = ()

    @property
    def row_columns(self) -> list[str]:
        return [in_rows for in_rows, _ in self.keys]

    @property
    def key_columns(self) -> list[str]:
        return [in_table for _, in_table in self.keys]

    @property
    def value_columns(self) -> list[str]:
        return list(dict.fromkeys(f.column for f in self.features if f.column is not None))

    @property
    def longest_window(self) -> int:
        """Of those whose events are needed one by one."""
        return max((f.length for f in self.features if not f.counts_all), default=0)

    def only(self, names: Collection[str]) -> "Grouping":
        return self._replace(features=[f for f in self.features if f.name in names])


@dataclass(frozen=True)
class TablePlan:
    """How one table is read, and what it adds.

    Attributes:
        key: Its place in the config.
        formats: Of its columns, with those that are derived or looked up.
        lists: Which of those hold lists.
        derivation: The stored form of its derived columns.
        on_clock: One side has only dates, so times are compared as the clock showed them.
        by_day: It has only dates, so an event counts from the end of its day.
        by_months: If those dates stand for periods of this many months, from the end of one.
        longest_pause: Between its events in training, in microseconds.
    """

    key: str
    table: Table
    formats: ColumnFormats
    lists: Sequence[str] = ()
    derivation: Mapping[str, Any] | None = None
    groupings: Sequence[Grouping] = ()
    lookups: Sequence["TablePlan"] = ()
    on_clock: bool = False
    by_day: bool = False
    by_months: int = 0
    longest_pause: int = 0

    @property
    def name(self) -> str:
        return self.key.rpartition(".")[2]

    @property
    def features(self) -> list[Feature]:
        return [feature for grouping in self.groupings for feature in grouping.features]

    @property
    def local_dates(self) -> ColumnFormat | None:
        """The format of its time, if that holds dates as the midnights of one local zone."""
        times = typed(self.formats[str(self.table.time)]) if self.by_day else None
        return times if times and times.is_utc and times.zone not in (UTC, WRITTEN) else None

    @property
    def columns(self) -> list[str]:
        """Those that its features need."""
        named = (name for g in self.groupings for name in (*g.key_columns, *g.value_columns))
        return list(dict.fromkeys([*filter(None, [self.table.time]), *named]))

    def seen_until(self, moments: np.ndarray) -> np.ndarray:
        """The start of each moment's day or period, if events are known only by that."""
        if not self.by_months:
            return moments // DAY * DAY if self.by_day else moments
        months = moments.view("M8[us]").astype("M8[M]").view(np.int64)
        return (months - months % self.by_months).view("M8[M]").astype("M8[us]").view(np.int64)

    def stale_after(self, newest: int) -> int:
        """The moment from which its silence since the `newest` event is unlike any in training."""
        if not self.longest_pause:
            return NEVER
        return newest + _STALE_PAUSES * max(self.longest_pause, DAY)

    def only(self, names: Collection[str]) -> "TablePlan":
        groupings = (grouping.only(names) for grouping in self.groupings)
        return replace(self, groupings=[grouping for grouping in groupings if grouping.features])

    def type_of(self, column: str) -> pa.DataType:
        kind = self.formats[column].arrow_type
        return pa.large_list(kind) if column in self.lists else kind

    def format_of(self, feature: Feature) -> ColumnFormat:
        if feature.aggregate != LAST:
            return ColumnFormat("int" if feature.aggregate in (COUNT, DISTINCT) else "float")
        column_format = self.formats[str(feature.column)]
        return typed(column_format) if self.table.time else replace(column_format, is_index=False)

    def descriptions(self) -> Iterator[tuple[str, str]]:
        """Each feature's name, and what it is in words."""
        for grouping in self.groupings:
            key = " and ".join(grouping.row_columns)
            for feature in grouping.features:
                words = _WORDS[feature.aggregate] if self.table.time else "{column} {key}"
                parts = feature._asdict() | {"window": _window_in_words(feature)}
                text = words.format(**parts, table=self.name, key=key and f"for this {key}")
                yield feature.name, " ".join(text.split())

    @property
    def definition(self) -> tuple[Any, ...]:
        """What decides a feature's values, beside its name and the files."""
        table = replace(self.table, path="", columns=None, windows=None, tables={}, embed=False)
        lookups = [lookup.definition for lookup in self.lookups]
        return digest_of(asdict(table)), self.on_clock, self.by_day, self.by_months, lookups

    def with_prefix(self, prefix: str) -> "TablePlan":
        groupings = [
            grouping._replace(
                features=[f._replace(name=prefix + f.name) for f in grouping.features]
            )
            for grouping in self.groupings
        ]
        return replace(self, groupings=groupings)

    def with_paths(self, paths: Mapping[str, str]) -> "TablePlan":
        table = replace(self.table, path=paths.get(self.name, self.table.path))
        return replace(self, table=table, lookups=[t.with_paths(paths) for t in self.lookups])

    def with_lookups(self) -> Iterator["TablePlan"]:
        yield self
        yield from (inner for lookup in self.lookups for inner in lookup.with_lookups())

    def stored_form(self) -> dict[str, Any]:
        table = replace(self.table, path=redacted(self.table.path), tables={})
        return {
            **vars(self),
            "table": asdict(table),
            "formats": stored_form(self.formats),
            "lookups": [lookup.stored_form() for lookup in self.lookups],
        }

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "TablePlan":
        parsed = {
            "table": Table.from_stored(stored["table"]),
            "formats": from_stored(stored["formats"]),
            "groupings": [
                Grouping(keys, [Feature(*feature) for feature in features])
                for keys, features in stored["groupings"]
            ],
            "lookups": [cls.from_stored(lookup) for lookup in stored["lookups"]],
        }
        return cls(**{**stored, **parsed})


def _window_in_words(feature: Feature) -> str:
    if feature.window in (None, ALL_TIME):
        return "so far"
    seconds = feature.length // 10**6
    unit, count = next((u, seconds // n) for u, n in _UNIT_SECONDS.items() if seconds % n == 0)
    return f"in the last {unit}" if count == 1 else f"in the last {count} {unit}s"


@dataclass(frozen=True)
class JoinPlan:
    """All tables, with every feature that was considered.

    Attributes:
        time: The rows' column of moments.
        formats: Of the rows' keys and moments.
        derivation: The stored form of those among them that are derived.
        chosen: The features that the examples hold.
        matched: By table, the share of the training rows that found something in it.
    """

    tables: Sequence[TablePlan]
    time: str | None
    formats: ColumnFormats
    derivation: Mapping[str, Any] | None = None
    outcome: Outcome | None = None
    chosen: Sequence[str] = ()
    matched: Mapping[str, float] = field(default_factory=dict)

    @cached_property
    def feature_formats(self) -> dict[str, ColumnFormat]:
        return {f.name: table.format_of(f) for table in self.tables for f in table.features}

    @property
    def history(self) -> set[str]:
        """The features that come from events."""
        return {f.name for table in self.tables if table.table.time for f in table.features}

    @property
    def recencies(self) -> set[str]:
        return {
            f.name for table in self.tables for f in table.features if f.aggregate == SINCE_LAST
        }

    @property
    def recency_and_frequency(self) -> set[str]:
        """How lately and how often an outcome's entity had the events that make its label.

        They are always of use, but a test on few moments often fails them by chance.
        """
        if not (outcome := self.outcome):
            return set()
        return {
            feature.name
            for table in self.tables
            if table.name == outcome.table
            for grouping in table.groupings
            if {*map(tuple, grouping.keys)} == {*map(tuple, outcome.keys(table.table))}
            for feature in grouping.features
            if feature.aggregate in (COUNT, SINCE_LAST)
        }

    @property
    def amounts(self) -> set[str]:
        """The features that count or measure, and so are never codes."""
        return {
            feature.name
            for table in self.tables
            for measured in [{f.column for f in table.features if f.aggregate in OF_NUMBERS}]
            for feature in table.features
            if feature.aggregate != LAST or feature.column in measured
        }

    @property
    def row_columns(self) -> list[str]:
        """The rows' columns that the features follow from."""
        keys = [name for t in self.tables for g in t.groupings for name in g.row_columns]
        times = [str(self.time) for table in self.tables if table.table.time]
        return list(dict.fromkeys([*keys, *times]))

    @property
    def paths(self) -> dict[str, str]:
        return {t.name: t.table.path for table in self.tables for t in table.with_lookups()}

    @property
    def embedded(self) -> dict[str, str]:
        """The paths of the tables that a model keeps a copy of."""
        tables = (inner for table in self.tables for inner in table.with_lookups())
        return {table.name: table.table.path for table in tables if table.table.embed}

    def table(self, name: str) -> TablePlan:
        return next(table for table in self.tables if table.name == name)

    def only(self, names: Collection[str]) -> "JoinPlan":
        """The part that gives those of these columns which are its features."""
        tables = (table.only(set(names)) for table in self.tables)
        return replace(self, tables=[table for table in tables if table.groupings])

    def with_paths(self, paths: Mapping[str, str]) -> "JoinPlan":
        for name in paths:
            require_known(name, self.paths, "The model has no table {}")
        return replace(self, tables=[table.with_paths(paths) for table in self.tables])

    def update_schema(self, pinned: Any, inferred: Any) -> None:
        """Makes a pinned schema list just those of the features that were chosen this time."""
        for at in reversed(range(len(pinned.feature))):
            if (
                name := pinned.feature[at].name
            ) in self.feature_formats and name not in self.chosen:
                del pinned.feature[at]
        added = set(self.chosen) - {feature.name for feature in pinned.feature}
        pinned.feature.extend(feature for feature in inferred.feature if feature.name in added)
        pinned.string_domain.extend(d for d in inferred.string_domain if d.name in added)

    def stored_form(self) -> dict[str, Any]:
        return {
            "version": _VERSION,
            "tables": [table.stored_form() for table in self.tables],
            "formats": stored_form(self.formats),
            "outcome": self.outcome and asdict(self.outcome),
            **{key: getattr(self, key) for key in ("time", "derivation", "chosen", "matched")},
        }

    @classmethod
    def among(cls, details: Mapping[str, Any]) -> "JoinPlan":
        """That in a manifest's details, or else one without tables."""
        return cls.from_stored(details["join"]) if details.get("join") else cls((), None, {})

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "JoinPlan":
        values = dict(stored)
        if values.pop("version") > _VERSION:
            raise InputError("A later release joined these tables. Upgrade fullcount.")
        values["tables"] = [TablePlan.from_stored(table) for table in stored["tables"]]
        values["formats"] = from_stored(stored["formats"])
        values["outcome"] = stored["outcome"] and Outcome(**stored["outcome"])
        return cls(**values)
