"""Finds, in a sample, the columns that say when each row happened."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from fullcount.engine.kernels.columns import as_floats
from fullcount.features.automatic import Sample
from fullcount.features.columns import Column
from fullcount.features.encodings import MICROSECONDS_A_DAY

_BIRTH = re.compile(r"(?i)birth|born|(^|[\W_])dob($|[\W_])")
_TIME_NAME = re.compile(r"(?i)time|date|epoch|(^|[\W_])(ts|at|dt)$")
_PERIOD_NAME = re.compile(r"(?i)(^|[\W_])(year|quarter|month|week|day|period|step|wave)s?$")
_AFTERWARDS = re.compile(r"(?i)updat|modif|edited|chang|closed|resolved|cancel|loaded|synced")
_DEADLINE = re.compile(r"(?i)expir|until|renew|matur|deadline|(^|[\W_])(due|ends?|to)($|[\W_])")
# Whole numbers that spell a day or a month, or count from 1970 in seconds or less.
_DAYS, _MONTHS, _FIRST_EPOCH = (19_000_101, 21_001_231), (190_001, 210_053), 10**8
# A spreadsheet counts the days from 1900. These are those of 1954 to 2064.
_SERIALS = (20_000, 60_000)
# The greatest value of each part of a year.
_PARTS = {"quarter": 4, "month": 12, "week": 53, "day": 366}
# Text such as 2024-W05 or 2024Q1, and the weeks that pandas writes as 2024-01-01/2024-01-07.
_SQL_BY_SPELLING = {
    r"^\d{4}[- ]?[WQM]\d\d?$": (
        "TRY_CAST(left({0}, 4) AS INTEGER) * 100"
        " + TRY_CAST(regexp_extract({0}, '[WQM](\\d+)', 1) AS INTEGER)"
    ),
    r"^\d{4}-\d\d-\d\d/\d{4}-\d\d-\d\d$": "TRY_CAST(left({0}, 10) AS DATE)",
}
# Fewer times than this leave none for eval.
_FEWEST_TIMES = 5
# Times that span more years than this describe people or things, unless the file follows them.
_MOST_YEARS, _IN_ORDER = 40, 0.9
# The share of steps that rise, in a file with five periods or more of each entity in turn.
_MOSTLY_RISING = 0.75
# A row without a time is dropped. These shares of the rows may lack it: always, and at most.
_FEW_MISSING, _MOST_MISSING = 0.02, 0.2


class EventTime(NamedTuple):
    """A column's `numbers` are NaN where missing, and microseconds if it `is_time`."""

    name: str
    numbers: np.ndarray
    is_time: bool
    is_in_order: bool

    @property
    def has_gaps(self) -> bool:
        return bool(np.isnan(self.numbers).mean() > _FEW_MISSING)

    @property
    def median(self) -> float:
        return float(np.nanmedian(self.numbers))

    @property
    def is_deadline(self) -> bool:
        """Such a time is known before it comes."""
        return bool(_DEADLINE.search(self.name))


def event_times(columns: Mapping[str, Column], sample: Sample) -> list[EventTime]:
    """Those with gaps count only if there are no others."""
    found = (_as_event_time(column, sample) for column in columns.values() if not column.is_list)
    times = [time for time in found if time]
    return [time for time in times if not time.has_gaps] or times


def latest(times: list[EventTime]) -> EventTime:
    """The time by which all of a row is known. Earlier ones may be those of its customer."""
    return max(times, key=lambda time: (time.is_time, time.is_in_order, time.median))


def moment_among(times: list[EventTime]) -> EventTime:
    """When a row is predicted: the first of its own times, as an order comes before shipping."""
    own = [time for time in times if not (_AFTERWARDS.search(time.name) or time.is_deadline)]
    last = latest(own or times)
    return min(
        [last, *(time for time in own if _precedes(time, last))], key=lambda time: time.median
    )


def _precedes(time: EventTime, other: EventTime) -> bool:
    """Whether it comes shortly before the other in nearly all rows, and is more than its day."""
    if not (time.is_time and other.is_time):
        return False
    both = np.isfinite(time.numbers + other.numbers)
    first, second = time.numbers[both], other.numbers[both]
    if np.median(second - first) < MICROSECONDS_A_DAY and not (first % MICROSECONDS_A_DAY).any():
        return False
    return bool(np.mean(first <= second) > _IN_ORDER and _correlation(first, second) > _IN_ORDER)


def _as_event_time(column: Column, sample: Sample) -> EventTime | None:
    values, is_time = column.values(sample.rows)[0], column.meaning in ("date", "time")
    if _BIRTH.search(column.name) or not (is_time or column.meaning in ("int", "float")):
        return None
    numbers = as_floats(column.times(values)) if is_time else column.numbers(values)
    known = numbers[np.isfinite(numbers)]
    fewest = _FEWEST_TIMES if sample.is_whole else 2
    if len(known) < (1 - _MOST_MISSING) * len(numbers) or len(np.unique(known)) < fewest:
        return None
    is_in_order = abs(_correlation(known, np.arange(len(known)))) > _IN_ORDER
    if is_time:
        is_event = is_in_order or np.ptp(known) < _MOST_YEARS * 365 * MICROSECONDS_A_DAY
    else:
        low, high, period = known.min(), known.max(), _PERIOD_NAME.search(column.name)
        is_moment = low >= _FIRST_EPOCH or any(a <= low <= high <= b for a, b in (_DAYS, _MONTHS))
        is_event = is_moment and bool(period or _TIME_NAME.search(column.name))
        is_event |= "date" in column.name.lower() and _SERIALS[0] <= low <= high <= _SERIALS[1]
        if period:  # Each store's weeks may be in order, but months that recur are seasons.
            steps, recurs = np.diff(known), high <= _PARTS.get(period[2].lower(), -np.inf)
            is_event |= is_in_order or (
                np.mean(steps[steps != 0] > 0) > _MOSTLY_RISING and not recurs
            )
    return EventTime(column.name, numbers, is_time, is_in_order) if is_event else None


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Of their ranks."""
    ranks, others = (np.sort(numbers).searchsorted(numbers) for numbers in (first, second))
    return float(np.corrcoef(ranks, others)[0, 1]) if ranks.any() and others.any() else 0.0


def derivable_times(columns: Mapping[str, Column], sample: Sample) -> Iterator[str]:
    """SQL for the times that are spread over columns, or written as a week or a quarter."""
    single = {n: c for n, c in columns.items() if not (c.is_list or _BIRTH.search(n))}
    whole = {name.lower(): name for name, column in single.items() if column.meaning == "int"}
    for year in (name for name in whole if name.endswith("year")):
        names = {part: whole.get(year.removesuffix("year") + part) for part in ("year", *_PARTS)}
        parts = {part: _quoted(name) for part, name in names.items() if name}
        if "month" in parts:
            yield f"TRY(make_date({parts['year']}, {parts['month']}, {parts.get('day', 1)}))"
        elif part := parts.get("week") or parts.get("quarter"):
            yield f"{parts['year']} * 100 + {part}"
    for name in (name for name, column in single.items() if column.meaning == "string"):
        texts = single[name].tokens(single[name].values(sample.rows)[0])
        for spelling, sql in _SQL_BY_SPELLING.items():
            if pc.all(pc.match_substring_regex(texts, spelling)).as_py():
                yield sql.format(_quoted(name))


def _quoted(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))
