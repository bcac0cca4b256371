"""The tables in memory, for a Predictor and the server. They follow their files."""

import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa

from fullcount.data.column_formats import ColumnFormats
from fullcount.data.conversion import ConversionError
from fullcount.data.ingest.time_split import NO_TIME
from fullcount.data.odd_cells import check_odd_cells
from fullcount.data.readers.tables import find_input
from fullcount.data.related.index import EventIndex, Found, RecentEvents
from fullcount.data.related.keys import KeyedBatch, spelled_time
from fullcount.data.related.matching import note_stale
from fullcount.data.related.plan import JoinPlan, TablePlan
from fullcount.data.related.reading import Batches, Progress, TableReader, no_rows, open_table
from fullcount.data.times import DAY
from fullcount.engine import Parallelism, Unit
from fullcount.engine.kernels.columns import make_batch, named_columns
from fullcount.errors import naming, quote
from fullcount.storage.digests import file_state
from fullcount.storage.files import work_area
from fullcount.storage.paths import is_remote


@dataclass(frozen=True)
class LoadedTable:
    """One table, as its files were.

    Attributes:
        states: Of each file, in order, and then what else decides their rows.
        newest: When its latest row became known.
        oldest_moment: The earliest one for which it has every event that a window needs.
        changed_at: When its files last changed or, in a store, when that was noticed.
    """

    plan: TablePlan
    indexes: Sequence[EventIndex]
    lookups: Sequence["LoadedTable"]
    states: Sequence[Any]
    newest: int = NO_TIME
    oldest_moment: int = NO_TIME
    changed_at: float = 0

    @property
    def age_seconds(self) -> float:
        has_events = self.plan.table.time and self.newest != NO_TIME
        return time.time() - (self.newest / 10**6 if has_events else self.changed_at)

    def with_lookups(self) -> Iterator["LoadedTable"]:
        yield self
        yield from (inner for lookup in self.lookups for inner in lookup.with_lookups())

    def find(self, rows: KeyedBatch, column: str | None) -> list[Found]:
        moments = rows.moments(column, self.plan)
        may_be_too_old = moments.min(initial=self.oldest_moment) < self.oldest_moment
        if (
            may_be_too_old
            and (is_too_old := (moments < self.oldest_moment) & (moments != NO_TIME)).any()
        ):
            error = ConversionError(
                f"column {quote(str(column))} holds {spelled_time(moments[is_too_old][0])}, but "
                f"the server keeps {quote(self.plan.name)} only for moments from "
                f"{spelled_time(self.oldest_moment)} on. Use `fullcount predict`, or raise "
                "--history."
            )
            error.column = str(column)
            raise error
        if len(moments) > 1 and self.newest != NO_TIME:
            late = int((moments > self.plan.stale_after(self.newest)).sum())
            note_stale(self.plan, self.newest, late, len(moments))
        pairs = zip(self.indexes, self.plan.groupings, strict=True)
        return [index(rows.keys(grouping.row_columns), moments) for index, grouping in pairs]


class LoadedTables:
    """Threads may share these. Each call sees one state of each table."""

    def __init__(self, plan: JoinPlan) -> None:
        self._plan, self._refreshing = plan, threading.Lock()
        self._history: int | None = None
        self.tables: Sequence[LoadedTable] = ()

    def keep_only(self, history: int | None) -> None:
        """Keeps the events for moments up to `history` microseconds before a table's newest one.

        By default that is the longest window, and at least a day.
        """
        windows = (g.longest_window for table in self._plan.tables for g in table.groupings)
        self._history = history or max([DAY, *windows])

    def refresh(self) -> bool:
        """Takes in what has changed, and says if anything had. After an error, all stays as is."""
        with self._refreshing:
            before = self.tables
            self.tables = _refreshed(self._plan.tables, before, self._history)
            return [*map(id, before)] != [*map(id, self.tables)]

    def find(
        self, rows: pa.RecordBatch, plain: Mapping[str, list[bytes]] | None = None
    ) -> list[Found]:
        keyed = KeyedBatch(rows, self._plan.formats, plain)
        return [found for table in self.tables for found in table.find(keyed, self._plan.time)]


def _refreshed(
    plans: Sequence[TablePlan], earlier: Sequence[LoadedTable], history: int | None
) -> list[LoadedTable]:
    by_key = {table.plan.key: table for table in earlier}
    return [_load(plan, by_key.get(plan.key), history) for plan in plans]


def _load(plan: TablePlan, earlier: LoadedTable | None, history: int | None) -> LoadedTable:
    """Of a table that has only gained files after its others, those alone are read."""
    needed = [lookup for whole in plan.lookups if (lookup := whole.only(plan.columns)).groupings]
    lookups = _refreshed(needed, earlier.lookups if earlier else (), None)
    with naming(plan.key):
        listing = find_input(plan.table.path, quiet=True)
    states = [(file, file_state(file), listing.logged.get(file)) for file in listing.files]
    if earlier and (
        [*map(id, lookups)] != [*map(id, earlier.lookups)]
        or states[: len(earlier.states)] != earlier.states
    ):
        earlier = None
    if earlier and len(states) == len(earlier.states):
        return earlier
    unread = replace(listing, files=listing.files[len(earlier.states) if earlier else 0 :])
    with work_area() as work_dir:
        reader = open_table(plan, plan.columns, Parallelism(workers=1), work_dir, unread)
        reader = replace(reader, add_lookups=partial(_with_lookups, lookups, plan.formats))
        loaded = _read(reader, earlier, history)
    changed_at = max(time.time() if is_remote(f) else os.path.getmtime(f) for f in listing.files)
    return replace(loaded, lookups=lookups, states=states, changed_at=changed_at)


def _with_lookups(
    lookups: Sequence[LoadedTable], formats: ColumnFormats, _: Unit, batches: Batches
) -> Batches:
    for batch in batches:
        keyed, columns = KeyedBatch(batch, formats), named_columns(batch)
        for found in (found for lookup in lookups for found in lookup.find(keyed, None)):
            columns |= found.as_arrow()
        yield make_batch(columns, len(batch))


def _read(reader: TableReader, earlier: LoadedTable | None, history: int | None) -> LoadedTable:
    plan, newest = reader.plan, earlier.newest if earlier else NO_TIME
    kept, oldest_moment = [RecentEvents() for _ in plan.groupings], NO_TIME
    no_events = KeyedBatch(no_rows(reader), plan.formats)
    for at, grouping in enumerate(plan.groupings):
        kept[at].extend(
            [earlier.indexes[at].events if earlier else no_events.events(plan, grouping)]
        )
    progresses, now = [Progress() for _ in reader.dataset.units], time.time_ns() // 1000
    for unit, progress in zip(reader.dataset.units, progresses, strict=True):
        for keyed in (KeyedBatch(batch, plan.formats) for batch in reader.read(unit, progress)):
            with naming(unit.source):
                times = keyed.known_at(plan)
                # A row from the future must not make today's moments too old.
                newest = int(times.max(initial=newest, where=times <= now))
                if history is not None and plan.table.time and newest != NO_TIME:
                    oldest_moment = max(NO_TIME, (newest - history) // DAY * DAY)
                for recent, grouping in zip(kept, plan.groupings, strict=True):
                    recent.start = max(NO_TIME, oldest_moment - grouping.longest_window)
                    recent.extend([keyed.events(plan, grouping)])
    rows = sum(progress.rows for progress in progresses)
    check_odd_cells(reader.dataset, [progress.odd for progress in progresses], rows, plan.formats)
    indexes = [EventIndex(r.events(), plan, g) for r, g in zip(kept, plan.groupings, strict=True)]
    if not any(recent.has_dropped for recent in kept):
        oldest_moment = earlier.oldest_moment if earlier else NO_TIME
    return LoadedTable(plan, indexes, (), (), newest, oldest_moment)
