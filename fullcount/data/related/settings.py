"""The `tables` and `outcome` settings. Light enough for a config's checks."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache
from typing import Any

from fullcount.data.ingest.settings import Duration, IngestSettings, parse_period
from fullcount.errors import InputError, quote, suggestion
from fullcount.read_options import ReadOptions

# The column of an outcome's rows that says when each is predicted.
MOMENT = "moment"
# The gap takes moments from train too, and the latest are worth most.
OUTCOME_SPLITS = {"train": 4, "eval": 1}
ALL_TIME = "all"
# Longer than any history, and short enough to subtract from a time.
_FOREVER = 2**62
_NAME = re.compile(r"\w[\w-]*")
_UNITS = "s, min, h, d or w"

# A key's columns. Each is a pair of its name in the rows and its name in the table.
Keys = Sequence[Sequence[str]]
_Entry = str | Mapping[str, str]
By = _Entry | Sequence[_Entry | Sequence[_Entry]]


def duration_of(text: str) -> Duration:
    """Of a setting that has been checked."""
    length = parse_period(text)
    assert isinstance(length, Duration)
    return length


@lru_cache
def fixed_length(text: str) -> int | None:
    """A window or a delay in microseconds. None for months, and for what is no duration."""
    if text == ALL_TIME:
        return _FOREVER
    length = parse_period(text)
    return length.microseconds if isinstance(length, Duration) and not length.months else None


@dataclass(frozen=True)
class Table:
    """A table of events if it has a `time`, and otherwise a lookup. The manual has the fields.

    An empty `path` stands for the input's.
    """

    path: str = ""
    by: Sequence[Keys] = ()
    time: str | None = None
    delay: str | None = None
    columns: Sequence[str] | None = None
    windows: Sequence[str] | None = None
    options: ReadOptions = field(default_factory=ReadOptions)
    derive: Mapping[str, str] = field(default_factory=dict)
    where: str | None = None
    tables: Mapping[str, "Table"] = field(default_factory=dict)
    embed: bool = False

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Table":
        """From the keys of a config, where `column_names` is the input setting `columns`."""
        given = {key: value for key, value in settings.items() if key in _TABLE_KEYS}
        read = {key: value for key, value in settings.items() if key not in _TABLE_KEYS}
        options = ReadOptions(columns=read.pop("column_names", None), **read)
        for key in ("columns", "windows"):
            given[key] = [given[key]] if isinstance(given.get(key), str) else given.get(key)
        given["path"] = os.fspath(given.get("path", ""))
        given["by"] = _groupings(given["by"], bool(given.get("time"))) if "by" in given else ()
        given["tables"] = {name: cls.of(inner) for name, inner in given.get("tables", {}).items()}
        return cls(**given, options=options)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Table":
        tables = {name: cls.from_stored(inner) for name, inner in stored["tables"].items()}
        return cls(**{**stored, "options": ReadOptions(**stored["options"]), "tables": tables})

    @property
    def delay_length(self) -> int:
        return (self.delay and fixed_length(self.delay)) or 0

    @property
    def sql(self) -> IngestSettings:
        return IngestSettings(derive=self.derive, where=self.where)

    def problems(self, key: str, is_nested: bool = False) -> Iterator[str]:
        """`key` is the table's place in the config."""
        if not _NAME.fullmatch(key.rpartition("tables.")[2]):
            yield f"{key} starts its columns' names, so it may hold only letters, digits, - and _."
        if not self.by:
            yield f"{key}.by is required. Name the column that it shares with the rows."
        if self.time == "":
            yield f"{key}.time is empty. Name a column, or remove it."
        if self.time is None:
            timed = (name for name in ("delay", "windows") if getattr(self, name) is not None)
            yield from (f"{key}.{name} needs {key}.time." for name in timed)
            if self.by and not self.by[0]:
                yield f"{key}.by needs a column, since a table without `time` is a lookup."
        elif is_nested:
            yield f"{key}.time cannot be set: a table's own tables are lookups."
        if self.delay is not None and (self.delay == ALL_TIME or not fixed_length(self.delay)):
            yield f"{key}.delay cannot be {quote(self.delay)}. Give a duration in {_UNITS}."
        for window in (window for window in self.windows or () if not fixed_length(window)):
            yield (
                f"{key}.windows cannot hold {quote(window)}. Give `all`, or a duration in "
                f"{_UNITS}, such as 30d for a month."
            )
        yield from (f"{key}.{problem}" for problem in self.options.problems())
        yield from self.sql.sql_problems(key)
        for name, lookup in self.tables.items():
            yield from lookup.problems(f"{key}.tables.{name}", is_nested=True)


_TABLE_KEYS = {entry.name for entry in fields(Table)} - {"options"}


def _groupings(by: By, has_time: bool) -> list[Keys]:
    """Each entry of a list is a key of its own. A lookup has one key, of all the entries."""
    entries = [by] if isinstance(by, str | Mapping) or not by or not has_time else by
    return [[*map(list, keys)] for keys in dict.fromkeys(tuple(_pairs(e)) for e in entries)]


def _pairs(entry: By) -> Iterator[tuple[str, str]]:
    if isinstance(entry, str):
        yield entry, entry
    elif isinstance(entry, Mapping):
        yield from entry.items()
    else:
        yield from (pair for inner in entry for pair in _pairs(inner))


def all_tables(tables: Mapping[str, Table], key: str = "tables") -> Iterator[tuple[str, Table]]:
    """These tables and their lookups, each with its place in the config."""
    for name, table in tables.items():
        yield f"{key}.{name}", table
        yield from all_tables(table.tables, f"{key}.{name}.tables")


def with_paths(tables: Mapping[str, Table], paths: Mapping[str, str]) -> dict[str, Table]:
    """A copy in which the tables of these names, lookups too, are read from other places."""
    return {
        name: replace(
            table, path=paths.get(name, table.path), tables=with_paths(table.tables, paths)
        )
        for name, table in tables.items()
    }


def paths_of(tables: Mapping[str, Table]) -> dict[str, str]:
    return {key.rpartition(".")[2]: table.path for key, table in all_tables(tables)}


def table_problems(tables: Mapping[str, Table], time: str | None) -> Iterator[str]:
    """`time` is the rows' column of moments."""
    for name, table in tables.items():
        yield from table.problems(f"tables.{name}")
        if table.time and time is None:
            yield f"tables.{name}.time needs input.time, the column with each row's moment."
    paths = paths_of(tables)
    for key, table in all_tables(tables):
        if paths[key.rpartition(".")[2]] != table.path:
            yield f"{key} has the name of another table, with other files. Rename one."


@dataclass(frozen=True)
class Outcome:
    """Makes a row for each entity and moment, and its `label` from the events that follow."""

    table: str = ""
    each: Sequence[str] = ()
    every: str = ""
    within: str = ""
    value: str = ""
    active: str | None = None
    label: str = ""

    @classmethod
    def of(cls, settings: Mapping[str, Any], label: str) -> "Outcome":
        each = settings.get("each", [])
        return cls(
            **{**settings, "each": [each] if isinstance(each, str) else each, "label": label}
        )

    def keys(self, table: Table) -> Keys:
        """`each` may use either of the names that the table's `by` gives a column."""
        pairs = [pair for keys in table.by for pair in keys]
        return [next((pair for pair in pairs if name in pair), [name, name]) for name in self.each]

    @property
    def is_amount(self) -> bool:
        """If so, even a label of a few whole numbers has no classes."""
        from fullcount.data.sql import is_amount, vet

        try:
            return is_amount(vet("outcome.value", self.value, is_aggregate=True))
        except InputError:  # `problems` names it.
            return False

    def problems(self, tables: Mapping[str, Table]) -> Iterator[str]:
        required = ("table", "each", "every", "within", "value")
        yield from (f"outcome.{key} is required." for key in required if not getattr(self, key))
        for key in ("every", "within", "active"):
            if (text := getattr(self, key)) and not isinstance(parse_period(text), Duration):
                yield (
                    f"outcome.{key} cannot be {quote(text)}. Give a duration in s, min, h, d, w, "
                    "mo or y."
                )
        if self.table and self.table not in tables:
            hint = suggestion(self.table, tables) if tables else "Describe it there."
            yield f"outcome.table {quote(self.table)} is not under `tables`. {hint}"
        elif self.table and tables[self.table].time is None:
            yield f"outcome.table needs events. Set tables.{self.table}.time."
        if len({*self.each, MOMENT, self.label}) < len(self.each) + 2:
            yield f"outcome.each, trainer.label and {MOMENT!r} name the rows' columns. Rename one."
        if self.value:
            from fullcount.data.sql import vet

            try:
                vet("outcome.value", self.value, is_aggregate=True)
            except InputError as error:
                yield str(error)
