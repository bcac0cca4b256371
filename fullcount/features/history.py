"""Proposes the features of a table of events, from a sample of it and one of the rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fullcount.data.column_formats import typed
from fullcount.data.ingest.settings import Duration
from fullcount.data.ingest.time_split import NO_TIME
from fullcount.data.names import is_named_as_id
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
from fullcount.data.related.planning import Sample, usable_columns
from fullcount.data.related.settings import ALL_TIME, fixed_length
from fullcount.data.times import DAY
from fullcount.engine.kernels.columns import as_floats
from fullcount.engine.kernels.hash_table import TextIndex, count_values
from fullcount.errors import listing, notify

_LADDER = ("1min", "10min", "1h", "3h", "12h", "1d", "7d", "30d", "90d", "365d")
# Tried only in place of windows that training never fills.
_LONGEST_WINDOW = "1095d"
# A window is tried if a usual key has this many events in it. Events come in bursts.
_FEWEST_EVENTS = 0.05
# With fewer events than this, a key needs all of its history, though that grows as time passes.
_SPARSE = 10
# With fewer than this, forgetting one costs more than sums that grow beyond those of training.
_VERY_SPARSE = 4
# A window's features must take this many independent states, over all keys and times. With fewer,
# a model would learn them as dates.
_FEWEST_STATES, _FEWEST_WINDOWS = 100, 3
# Windows much shorter than an outcome say little about it.
_SHORTEST_OF_HORIZON = 0.1
# Beyond this many features for a table, fewer windows are tried.
_MOST_FEATURES = 3000
# The values with a share of their own: how many, and how common each must be.
_COMMON_VALUES, _COMMON_SHARE, _COMMON_EVENTS, _LONGEST_VALUE = 4, 0.02, 5, 40
# A number is skewed if its mean is this many standard deviations from its median.
_SKEWED, _THRESHOLD_QUANTILES = 0.15, (0.5, 0.75)
# A value that recurs this often on average is a category, and not an event's own name or text.
_RECURRENCES, _FEWEST_VALUES = 1.2, 30
# Trees would group more values than this by chance, so only a common one's share is given.
_FEW_CODES = 32


class _Summaries(NamedTuple):
    """What is made of a column: its last value, aggregates, and some shares."""

    has_last: bool
    aggregates: Sequence[str] = ()
    common: Sequence[str] = ()
    thresholds: Sequence[str] = ()


class _Windows(NamedTuple):
    """With `counts_all`, all of history gets a count too, which needs no old events in memory."""

    names: Sequence[str]
    counts_all: bool = False

    def joined(self, other: "_Windows") -> "_Windows":
        return _Windows([*self.names, *other.names], self.counts_all or other.counts_all)

    def thinned(self) -> "_Windows":
        """Every other one, with the longest."""
        count = len(self.names)
        return self._replace(names=self.names[(count - 1) % 2 :: 2]) if count > 2 else self


def with_history(
    plan: TablePlan,
    table: Sample,
    rows: Sample,
    last_moment: int,
    horizon: Duration | None,
    named: Sequence[str],
) -> TablePlan:
    """The plan with its features. `horizon` is how far ahead an outcome looks.

    `last_moment` is that of the training `rows`. The windows of the features that a config has
    `named` are tried whatever the data says.
    """
    asked = _named_windows(plan, named)
    is_named, time = plan.table.columns is not None, str(plan.table.time)
    names = plan.table.columns if plan.table.columns is not None else usable_columns(plan)
    summaries = {name: _summaries(name, plan, table, is_named) for name in names if name != time}
    if unused := [name for name, made in summaries.items() if made is None]:
        notify(
            f"{plan.key} makes nothing of {listing(unused)}: lists, other times, and text that "
            "differs in every row. To use one, `derive` a number or a category from it."
        )
    times = np.unique(known := table.keyed.known_at(plan))
    times = times[times != NO_TIME]
    columns = {name: made for name, made in summaries.items() if made is not None}
    if len(times) < (known != NO_TIME).sum():  # Such as the lines of one order.
        columns[time] = _Summaries(False, [DISTINCT])
    if plan.table.windows is None:
        counts = (_events_a_key(grouping, table, rows) for grouping in plan.groupings)
        windows = [_windows(times, last_moment, count, table.total, horizon) for count in counts]
    else:
        windows = [_Windows(plan.table.windows)] * len(plan.groupings)
    while True:
        groupings = [
            grouping._replace(features=[*_features(plan, grouping, columns, tried.joined(asked))])
            for grouping, tried in zip(plan.groupings, windows, strict=True)
        ]
        proposed, fewer = replace(plan, groupings=groupings), [w.thinned() for w in windows]
        is_fixed = plan.table.windows is not None or fewer == windows
        if is_fixed or len(proposed.features) <= _MOST_FEATURES:
            return proposed
        windows = fewer


def _named_windows(plan: TablePlan, named: Sequence[str]) -> _Windows:
    if plan.table.windows is not None:
        return _Windows([])
    names = [name for name in named if name.startswith(plan.name)]
    totals = [name for name in names if name.endswith(f"_{COUNT}_{ALL_TIME}")]
    ends = (name.rpartition("_")[2] for name in names if name not in totals)
    return _Windows([end for end in ends if fixed_length(end)], bool(totals))


def _summaries(name: str, plan: TablePlan, table: Sample, is_named: bool) -> _Summaries | None:
    kind = typed(plan.formats[name]).type
    if name in plan.lists:
        return None
    if kind in ("date", "time", "clock"):
        return _Summaries(True, [DISTINCT]) if is_named else None
    if kind != "string" and not (kind == "int" and is_named_as_id(name)):
        aggregates = OF_NUMBERS[:2] if kind == "bool" and not is_named else OF_NUMBERS
        is_plain = kind in ("int", "float")
        return _Summaries(True, aggregates, (), _thresholds(table, name) if is_plain else ())
    values, counts = (
        count_values([table.keyed.keys([name])]) if len(table.rows) else ([], np.zeros(0))
    )
    # In a sample of a large table, values that recur in all of it seldom do.
    recurrences = 1 + (_RECURRENCES - 1) * len(table.rows) / max(1, table.total)
    if not is_named and counts.sum() >= _FEWEST_VALUES and counts.mean() < recurrences:
        return None
    least = max(_COMMON_EVENTS, _COMMON_SHARE * counts.sum())
    commonest = np.argsort(-counts, kind="stable")[: min(_COMMON_VALUES, max(0, len(counts) - 1))]
    spelled = (
        values[at].as_py().decode(errors="replace") for at in commonest if counts[at] >= least
    )
    common = [text for text in spelled if len(text) <= _LONGEST_VALUE and text.isprintable()]
    has_last = is_named or len(counts) <= _FEW_CODES or _is_nearly_a_lookup(plan, table)
    numeric = OF_NUMBERS if is_named and kind == "int" else ()
    return _Summaries(has_last, [DISTINCT, *numeric], sorted(common))


def _is_nearly_a_lookup(plan: TablePlan, table: Sample) -> bool:
    """With one row for nearly every key, the last values are all that the table says."""
    counts = (count_values([table.keyed.keys(g.key_columns)])[1] for g in plan.groupings)
    return all(len(each) * _RECURRENCES > table.total for each in counts)


def _thresholds(table: Sample, name: str) -> list[str]:
    """Round quantiles of a skewed number, whose mean follows its few extreme values."""
    numbers = as_floats(table.keyed.values(name))
    if len(numbers := numbers[np.isfinite(numbers)]) < _FEWEST_VALUES:
        return []
    with np.errstate(all="ignore"):
        is_skewed = abs(numbers.mean() - np.median(numbers)) > _SKEWED * numbers.std()
    quantiles = np.quantile(numbers, _THRESHOLD_QUANTILES, method="lower") if is_skewed else ()
    rounded = {float(f"{quantile:.2g}") + 0.0 for quantile in quantiles}
    return [f"{number:g}" for number in sorted(rounded) if number < numbers.max()]


def _events_a_key(grouping: Grouping, table: Sample, rows: Sample) -> float:
    """How many events a usual row's key has in all. A hot key must not speak for the others."""
    if not (len(table.rows) and len(rows.rows)):
        return 0
    keys, counts = count_values([table.keyed.keys(grouping.key_columns)])
    found = np.append(counts, 0)[TextIndex(keys)(rows.keyed.keys(grouping.row_columns))]
    return float(np.minimum(found, max(3, np.median(found))).mean()) * table.total / len(table.rows)


def _windows(
    times: np.ndarray, last_moment: int, events: float, total: float, horizon: Duration | None
) -> _Windows:
    """A usual key has this many `events` of the `total`."""
    start, end = np.quantile(times, [0.001, 0.999]) if len(times) else (0, 0)
    span, history = max(1, int(end - start)), last_moment - int(start)
    windows = _fitting_windows(times, span, events, total, horizon)
    filled = [window for window in windows if _length(window) < history]
    if events * history / span < _VERY_SPARSE and filled != windows:
        # Training cannot tell the unfilled ones apart. Later they would forget a key's few events,
        # and a model would take a lapsed regular for a newcomer.
        lasting = next((w for w in _LADDER if _length(w) >= 2 * span), _LONGEST_WINDOW)
        windows = [*filled, max(windows[-1], lasting, key=_length)]
    return _Windows(windows, events * min(1, _length(windows[-1]) / span) < _SPARSE)


def _fitting_windows(
    times: np.ndarray, span: int, events: float, total: float, horizon: Duration | None
) -> list[str]:
    """Those that the times can tell apart, and that neither stay empty nor outlast the history."""
    shortest = int(np.diff(times).min()) if len(times) > 1 and not (times % 60_000_000).any() else 0
    candidates = {*_LADDER}
    if horizon is not None:
        ahead = horizon.microseconds + horizon.months * 30 * DAY
        shortest = max(shortest, int(_SHORTEST_OF_HORIZON * ahead))
        candidates |= {f"{ahead // DAY}d"} if ahead % DAY == 0 and ahead <= span else set()
    if len(times) and not (times % DAY).any():
        shortest = max(shortest, DAY)
    windows, shorter = list[str](), 0
    for window in sorted(candidates, key=_length):
        length = _length(window)
        is_within = length <= span / 2 or (shorter < span and events * shorter / span < _SPARSE)
        is_within &= (
            len(windows) < _FEWEST_WINDOWS or total * span >= _FEWEST_STATES * events * length
        )
        if is_within and length >= shortest and events * length / span >= _FEWEST_EVENTS:
            windows.append(window)
        shorter = length
    return windows or [next((w for w in _LADDER if _length(w) >= span), _LADDER[-1])]


def _length(window: str) -> int:
    return fixed_length(window) or 0


def _features(
    plan: TablePlan, grouping: Grouping, columns: Mapping[str, _Summaries], tried: _Windows
) -> Iterator[Feature]:
    """Those that say most come first."""
    prefix = "_".join([plan.name, *["by"] * bool(grouping.keys), *grouping.row_columns])
    columns = {name: made for name, made in columns.items() if name not in grouping.key_columns}
    windows = list(dict.fromkeys(window.replace(" ", "") for window in tried.names))
    for window in dict.fromkeys([*windows, *[ALL_TIME] * tried.counts_all]):
        yield Feature(f"{prefix}_{COUNT}_{window}", COUNT, None, window)
    yield from (Feature(f"{prefix}_{since}", since) for since in (SINCE_LAST, SINCE_FIRST))
    for name in (name for name, made in columns.items() if made.has_last):
        yield Feature(f"{prefix}_{name}_{LAST}", LAST, name)
    for window in windows:
        for name, made in columns.items():
            for aggregate in made.aggregates:
                yield Feature(f"{prefix}_{name}_{aggregate}_{window}", aggregate, name, window)
            for limit in made.thresholds:
                full_name = f"{prefix}_{name}_over_{limit}_{SHARE}_{window}"
                yield Feature(full_name, SHARE_OVER, name, window, limit)
            for value in made.common:
                yield Feature(
                    f"{prefix}_{name}_{value}_{SHARE}_{window}", SHARE, name, window, value
                )
