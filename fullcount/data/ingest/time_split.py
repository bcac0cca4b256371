"""Finds the boundaries of a split by time, and those of the periods within its train split.

All the rows' times are kept in sorted runs on disk, so that any quantile takes little memory.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fullcount.data.column_formats import ColumnFormat, as_time, stored_form, typed
from fullcount.data.conversion import read_as
from fullcount.data.ingest.prescan import InputSql
from fullcount.data.ingest.settings import (
    GAP,
    REST,
    TIME,
    Duration,
    IngestSettings,
    parse_gap,
    parse_period,
)
from fullcount.data.readers.dataset import Dataset, InputUnit, UnitGroup, group_units
from fullcount.data.times import DAY
from fullcount.engine import Parallelism, Receipt, reconcile
from fullcount.engine.kernels.buffers import validity, words_of
from fullcount.engine.kernels.columns import cast, is_list
from fullcount.engine.unit_cache import run_cached
from fullcount.errors import InputError, naming, notify, quote
from fullcount.storage.files import atomic_path

# The key of a row without a time. It is below every other.
NO_TIME = np.iinfo(np.int64).min
_RUN_ROWS = 2**20
_PROBES = 1024

MISSING_TIME, TOO_OLD, IN_GAP = "missing_time", "too_old", "in_gap"
_OLDEST, _NEVER = NO_TIME + 1, np.iinfo(np.int64).max
# Microseconds in 64 bits reach only about twice as far back.
_MOST_MONTHS = 12 * 140_000
# The bounds of the latest rows' share of train, and how many periods come before them.
_LATEST_SHARES, _PERIODS = (0.1, 0.5), 7


@dataclass(frozen=True)
class TimeColumn:
    """Gives each row an int64 key in the order of its time: microseconds, unless it is a number."""

    name: str
    column_format: ColumnFormat

    @classmethod
    def of(
        cls, name: str, kind: pa.DataType, column_format: ColumnFormat, order: str | None
    ) -> "TimeColumn":
        meant = typed(column_format).type
        if is_list(kind) or meant not in ("int", "float", "date", "time", "string"):
            held = "lists" if is_list(kind) else f"values of type {meant}"
            raise InputError(
                f"{TIME}: {quote(name)} holds {held}. Name a column of dates or times."
            )
        return cls(
            name,
            ColumnFormat(meant) if meant in ("int", "float") else as_time(column_format, order),
        )

    @property
    def is_number(self) -> bool:
        return self.column_format.type != "time"

    def keys(self, batch: pa.RecordBatch) -> np.ndarray:
        values = read_as(batch.column(self.name), self.column_format, self.name)
        if values.null_count == len(values):
            return np.full(len(values), NO_TIME)
        if self.column_format.type != "float":
            return np.where(validity(values), words_of(values), NO_TIME)
        numbers = cast(values, pa.float64()).to_numpy(zero_copy_only=False) + 0.0
        return np.where(np.isfinite(numbers), _sortable_bits(numbers.view(np.int64)), NO_TIME)

    def before(self, key: int, gap: str | None) -> int:
        """The key of the moment that is `gap` earlier."""
        return self.earlier(key, length) if (length := gap and parse_gap(gap)) else key

    def earlier(self, key: int, length: Duration | float) -> int:
        if isinstance(length, Duration):
            months = min(length.months, _MOST_MONTHS)
            return max(_OLDEST, months_on(key, -months) - length.microseconds)
        if self.column_format.type == "int":
            return max(_OLDEST, key - int(length))
        earlier = np.array([float(self.spell(key)) - length])
        return int(_sortable_bits(earlier.view(np.int64))[0])

    def spell(self, key: int) -> str | int | float:
        if self.column_format.type == "float":
            return _sortable_bits(np.array([key])).view(np.float64).item()
        if self.is_number:
            return key
        return (
            str(np.datetime64(key, "us")).removesuffix(".000000") + "Z" * self.column_format.is_utc
        )


def _sortable_bits(bits: np.ndarray) -> np.ndarray:
    """Puts the bits of doubles in their order as integers. It is its own inverse."""
    return bits ^ (bits >> 63 & np.iinfo(np.int64).max)


@dataclass(frozen=True)
class _Run:
    """`rows` sorted keys, from `first` to `last`, at `offset` in `path`."""

    path: Path
    offset: int
    rows: int
    first: int
    last: int


@dataclass(frozen=True)
class Timeline:
    """Every row's key, in sorted runs on disk, by group of units."""

    by_group: Mapping[str, Sequence[_Run]]

    @cached_property
    def runs(self) -> list[_Run]:
        return [run for runs in self.by_group.values() for run in runs]

    @property
    def rows(self) -> int:
        return sum(run.rows for run in self.runs)

    @property
    def span(self) -> tuple[int, int]:
        return min(run.first for run in self.runs), max(run.last for run in self.runs)

    def rows_before(self, keys: Sequence[int]) -> np.ndarray:
        probes, total = np.array(keys, np.int64), np.zeros(len(keys), np.int64)
        for run in self.runs:
            if ((run.first < probes) & (probes <= run.last)).any():
                total += np.memmap(run.path, np.int64, "r", run.offset, run.rows).searchsorted(
                    probes
                )
            else:
                total += run.rows * (probes > run.last)
        return total

    def key_at(self, rank: int) -> int:
        """The key of the row with `rank` rows before it."""
        low, high = self.span
        while low < high:
            probes = [low + (high + 1 - low) * step // _PROBES for step in range(_PROBES)]
            place = int(np.searchsorted(self.rows_before(probes), rank, "right"))
            low, high = probes[place - 1], probes[place] - 1 if place < _PROBES else high
        return low


def scan_times(
    dataset: Dataset, sql: InputSql, column: TimeColumn, parallelism: Parallelism, work_dir: Path
) -> Timeline:
    """The times of the rows that pass the filter."""
    groups, folder = group_units(dataset.units), work_dir / "times"
    work = partial(_sort_times, dataset=dataset, sql=sql, column=column, folder=folder)
    receipts = run_cached(
        work,
        groups,
        parallelism,
        work_dir,
        label="Finding times",
        decided_by=lambda group: (dataset.reading(group.units), sql, column),
    )
    reconcile(groups, receipts)
    return Timeline({receipt.unit: receipt.value for receipt in receipts})


def _sort_times(
    group: UnitGroup, dataset: Dataset, sql: InputSql, column: TimeColumn, folder: Path
) -> Receipt:
    receipt, path = Receipt(group.key, value=[]), folder / group.key

    def keys_of(unit: InputUnit) -> Iterator[np.ndarray]:
        for batch in dataset.read(unit, sql.sources([column.name])):
            receipt.rows_in = receipt.rows_out = receipt.rows_in + batch.num_rows
            with naming(unit.source):
                keys = column.keys(sql(batch, [column.name]))
            yield keys[keys != NO_TIME]

    with atomic_path(path) as temporary, temporary.open("wb") as file:
        for keys in _sorted_runs(part for unit in group.units for part in keys_of(unit)):
            receipt.value.append(_Run(path, file.tell(), len(keys), *keys[[0, -1]].tolist()))
            file.write(keys.data)
    return receipt


def _sorted_runs(parts: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    held: list[np.ndarray] = []
    for part in filter(len, parts):
        held.append(part)
        if sum(map(len, held)) >= _RUN_ROWS:
            yield np.sort(np.concatenate(held))
            held = []
    if held:
        yield np.sort(np.concatenate(held))


class _Cuts(NamedTuple):
    """How many of a group's rows come before each start, and each end, that some row follows."""

    starts: Sequence[int]
    ends: Sequence[int]

    @classmethod
    def of(cls, group: Timeline, starts: Sequence[int], ends: Sequence[int]) -> "_Cuts":
        ranks = (group.rows_before(keys) for keys in (starts, ends))
        return cls(*(before[before < group.rows].tolist() for before in ranks))


@dataclass(frozen=True)
class TimeSplit:
    """Each split has its `rows` from its key in `starts`, up to but without that in `ends`.

    `cuts` are by group of units.
    """

    column: TimeColumn
    starts: Sequence[int]
    ends: Sequence[int]
    rows: Sequence[int]
    cuts: Mapping[str, _Cuts]

    @classmethod
    def between(
        cls, column: TimeColumn, starts: Sequence[int], ends: Sequence[int], timeline: Timeline
    ) -> "TimeSplit":
        rows = (timeline.rows_before(ends) - timeline.rows_before(starts)).clip(0).tolist()
        groups = timeline.by_group.items()
        cuts = {key: _Cuts.of(Timeline({key: runs}), starts, ends) for key, runs in groups}
        return cls(column, starts, ends, rows, cuts)

    def cuts_in(self, group: str) -> list[Sequence[int]]:
        """From its first split on. They stay the same while no boundary passes one of its rows."""
        return [ranks[self.first_split_in(group) :] for ranks in self.cuts[group]]

    def first_split_in(self, group: str) -> int:
        return max(0, self.cuts[group].starts.count(0) - 1)

    def splits_of(self, keys: np.ndarray) -> np.ndarray:
        return np.searchsorted(np.array(self.starts), keys, side="right") - 1

    def describe(self, names: Sequence[str], timeline: Timeline) -> list[dict[str, Any]]:
        """The first and last time that each split holds."""
        firsts = timeline.rows_before(self.starts).tolist()
        return [
            {"split": name, "rows": rows}
            | {
                end: self.column.spell(timeline.key_at(rank)) if rows else None
                for end, rank in (("from", first), ("to", first + rows - 1))
            }
            for name, first, rows in zip(names, firsts, self.rows, strict=True)
        ]


def draw_boundaries(settings: IngestSettings, column: TimeColumn, timeline: Timeline) -> TimeSplit:
    name = quote(column.name)
    if not timeline.rows:
        kept = " that `where` keeps" if settings.where else ""
        raise InputError(f"{TIME}: no row{kept} has a time in {name}. Name another column.")
    refuse_periods_of_numbers(settings, column)
    if settings.periods:
        starts = _by_periods([text for _, text in settings.periods], *timeline.span)
    else:
        starts = [_OLDEST, *_by_shares(list(settings.shares.values()), timeline)]
    ends = [*(column.before(start, settings.gap) for start in starts[1:]), _NEVER]
    rows = TimeSplit.between(column, starts, ends, timeline).rows
    for split, count, (start, end) in zip(
        settings.shares, rows, pairwise([*starts, np.inf]), strict=True
    ):
        if start > end or (count <= 0 and split in ("train", "eval")):
            first, last = map(column.spell, timeline.span)
            given = "splits and a gap" if settings.gap else "splits"
            raise InputError(
                f"splits: {quote(split)} would have no rows, since {name} runs from {first} to "
                f"{last} and equal times stay together. Give {given} that fit, oldest first."
            )
    if settings.is_whole:
        ends = [*starts[1:], _NEVER]
    return TimeSplit.between(column, starts, ends, timeline)


def refuse_periods_of_numbers(settings: IngestSettings, column: TimeColumn) -> None:
    if (gap := settings.gap and parse_gap(settings.gap)) and (
        isinstance(gap, Duration) == column.is_number
    ):
        held, wanted = (
            ("numbers", "a number") if column.is_number else ("times", "a unit, as in 7d")
        )
        raise InputError(f"{GAP}: {quote(column.name)} holds {held}. Give the gap {wanted}.")
    if settings.periods and column.is_number:
        raise InputError(
            f"{TIME}: {quote(column.name)} holds numbers, so it has no dates or durations. Give "
            "the splits shares, or derive a time from it, as with to_timestamp() for seconds."
        )


def _by_shares(shares: Sequence[int], timeline: Timeline) -> Iterator[int]:
    """The rows of one time all go to the side that has the larger part of them."""
    for share in accumulate(shares[:-1]):
        target = timeline.rows * share / sum(shares)
        key = timeline.key_at(int(target))
        before, through = timeline.rows_before([key, key + 1])
        is_nearer = before and (target - before <= through - target or through == timeline.rows)
        yield (
            key if is_nearer else key + 1 if through == timeline.rows else timeline.key_at(through)
        )


def _by_periods(texts: Sequence[str], first: int, last: int) -> list[int]:
    """The splits before the rest say where they end, and the others where they start."""
    rest = texts.index(REST) if REST in texts else -1
    later = list(_edges(reversed(texts[rest + 1 :]), last + 1, -1))[::-1]
    return later if rest < 0 else [_OLDEST, *_edges(texts[:rest], first, 1), *later]


def _edges(texts: Any, anchor: int, direction: int) -> Iterator[int]:
    """Durations add up from the data's end or the last date, so that months keep their day."""
    total = Duration()
    for period in map(parse_period, texts):
        if isinstance(period, int):
            anchor, total = period, Duration()
        elif period is not None:
            total += period
        yield months_on(anchor, direction * total.months) + direction * total.microseconds


def months_on(key: int, months: int) -> int:
    """A day that the other month lacks becomes its last."""
    # NumPy 2.5 would refuse to convert the oldest keys from microseconds.
    day = np.datetime64(key // DAY, "D")
    month = day.astype("M8[M]")
    start, end = ((month + months + step).astype("M8[D]") for step in (0, 1))
    moved = min(start + (day - month.astype("M8[D]")), end - 1)
    return key + int((moved - day).astype(np.int64)) * DAY


def describe_latest(
    settings: IngestSettings, split: TimeSplit, timeline: Timeline
) -> dict[str, Any] | None:
    """The first split's periods, as a Folding has them. None if all its rows have one time.

    The last period is as long as eval, so that what is learned has to last as long on both.
    """
    first = int(timeline.rows_before(split.starts[:1])[0])
    rows = sum(split.rows) if settings.is_whole else split.rows[0]
    if not rows:
        return None
    names = replace(settings, is_whole=None).split_names(())
    eval_rows = dict(zip(names, split.rows, strict=True)).get("eval", 0)
    early = 1 - float(np.clip(eval_rows / rows, *_LATEST_SHARES))
    oldest, newest, least = (
        timeline.key_at(first + rank) for rank in (0, rows - 1, int(rows * _LATEST_SHARES[0]))
    )
    ranks = (int(rows * early * period / _PERIODS) for period in range(1, _PERIODS + 1))
    starts = sorted({max(oldest + 1, timeline.key_at(first + rank)) for rank in ranks})
    if starts[-1] > newest:
        return None
    ends = [split.column.before(start, settings.gap) for start in starts]
    if ends[-1] < (end := min(starts[-1], least + 1)):
        notify(f"{GAP}: train is too short to keep all of the gap before its own latest rows.")
        ends[-1] = end
    reading = stored_form({"": split.column.column_format})[""]
    return {"starts": starts, "ends": ends, "reading": reading}
