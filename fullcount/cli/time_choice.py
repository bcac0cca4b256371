"""Finds, in a sample, the columns that say when each row happened."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from fullcount.data.names import is_named_as_birth, is_named_as_deadline, words
from fullcount.data.times import DAY
from fullcount.engine.kernels.columns import as_floats
from fullcount.engine.kernels.hashing import hash_cells
from fullcount.features.automatic import Sample
from fullcount.features.columns import Column

# These match a name's words, in lower case and with spaces between them.
NAMED_AS_TIME = re.compile(
    r"(?<!life)(?<!over)time|(?<!candi)(?<!vali)date|epoch|yyyy(mm|ww)|year(month|week)|"
    r"\b(ts|at|dt|ds|utc|created( on)?)( [mun]?s)?$"
)
_PERIOD = re.compile(
    r"(?<!per )(?<!last )(?<!of )\b(year|yr|fy|season|quarter|qtr|month|week|wk|day|period|step|"
    r"wave|era(?= )|date block|(?:time|date)(?= id| index| key))"
    r"( (num|number|no|nr|id|idx|index|key))?$"
)
_BOOKKEEPING = re.compile(r"\b(updat|modif|edit|chang|load|sync)")
_CLOSING = re.compile(r"\b(closed|resolved|cancel|status)")
_CLOSED = re.compile(r"(?i)closed|resolved")
_END = re.compile(r"\bends?\b")
_JOINING = re.compile(r"\b(sign ?up|signed up|regist|join|enrol|hire)")
# These may as well be durations, or steps of a row's own.
_STEP = re.compile(r"t|time|trend|time ?step|tick|round|hour|era")

# Whole numbers that spell a day or a month, a spreadsheet's days, and seconds since 1970.
_DAYS, _MONTHS = (19_000_101, 21_001_231), (190_001, 210_053)
YEARS = 1800, 2100
_SERIALS, _SERIAL_OF_1970, _SECONDS = (20_000, 60_000), 25_569, (10**8, 42 * 10**8)
# The greatest value of each part of a year.
_GREATEST = {"quarter": 4, "qtr": 4, "season": 4, "month": 12, "week": 53, "wk": 53, "day": 366}
# So many numbered steps are more than a day's hours.
_FEWEST_STEPS = 25
# A few may stand for an unknown time, as 0 and 1970-01-01 do.
_USUAL_QUANTILES = 0.01, 0.99
# Fewer times than this leave none for eval.
_FEWEST_TIMES = 5
# Times that span more years than this describe people or things, unless the file follows them.
_MOST_YEARS, _IN_ORDER = 40, 0.9
_YEAR = 365 * DAY
# The share of steps that rise, in a file with five periods or more of each entity in turn.
_MOSTLY_RISING = 0.75
# In any order, a panel has this share of its entities' periods, and nearly none twice.
_LEAST_FILLED, _NEARLY_ALL = 0.5, 0.99
# A row without a time is dropped. These shares of the rows may lack it: always, and at most.
_FEW_MISSING, _MOST_MISSING = 0.02, 0.2
# This share of a related table's rows may lack their closing time, as open tickets do.
_MOST_OPEN = 0.5


class EventTime(NamedTuple):
    """A column's `numbers` are NaN where missing, and microseconds if it `is_time`.

    With `sql`, the column has to be derived.
    """

    name: str
    numbers: np.ndarray
    is_time: bool
    is_in_order: bool
    sql: str | None = None

    @property
    def has_gaps(self) -> bool:
        return bool(np.isnan(self.numbers).mean() > _FEW_MISSING)

    @property
    def median(self) -> float:
        return float(np.nanmedian(self.numbers))

    @property
    def microseconds(self) -> np.ndarray | None:
        """None for periods that are only numbered."""
        return self.numbers if self.is_time else _as_microseconds(self.numbers)

    @property
    def has_clock(self) -> bool:
        """Whether any is not a midnight."""
        times = self.microseconds
        return times is not None and bool(np.nansum(times % DAY))

    @property
    def is_deadline(self) -> bool:
        return is_named_as_deadline(self.name)

    @property
    def may_be_any_time(self) -> bool:
        """A deadline, or a record's last change, does not say when the row came about."""
        return self.is_deadline or bool(_BOOKKEEPING.search(words(self.name)))

    @property
    def may_be_moment(self) -> bool:
        """Nor does the time at which a row reached its final state."""
        return not (self.may_be_any_time or _CLOSING.search(words(self.name)))

    def follows(self, other: "EventTime") -> bool:
        """Whether the two put the rows in much the same order."""
        both = np.isfinite(self.numbers + other.numbers)
        return _correlation(self.numbers[both], other.numbers[both]) > _IN_ORDER


def event_times(columns: Mapping[str, Column], sample: Sample) -> list[EventTime]:
    """Those with gaps count only if there are no others."""
    found = (_as_event_time(column, sample) for column in columns.values())
    times = [time for time in found if time]
    return [time for time in times if not time.has_gaps] or times


def numbered_steps(columns: Mapping[str, Column], sample: Sample) -> list[EventTime]:
    """Columns such as `t` or one year's `week`, which count down the file or in a panel.

    They may also count from each patient's own start, so a key comes before them.
    """
    steps = []
    names = [name for name in columns if not _PERIOD.search(words(name))]
    for name, column in columns.items():
        if column.meaning != "int" or (name in names and not _STEP.fullmatch(words(name))):
            continue
        numbers = column.numbers(column.values(sample.rows)[0])
        count, fewest = len(np.unique(numbers)), _FEWEST_STEPS if name in names else _FEWEST_TIMES
        if count >= fewest and count > _IN_ORDER * np.ptp(numbers):
            is_in_order = _is_in_order(numbers)
            if is_in_order or _is_panel(name, sample, names):
                steps.append(EventTime(name, numbers, False, is_in_order))
    return steps


def latest(times: Sequence[EventTime]) -> EventTime:
    """The time by which all of a row is known. Earlier ones may be those of its customer."""
    return max(times, key=lambda time: (time.is_time, time.is_in_order, time.median))


def known_at(
    times: Sequence[EventTime], columns: Mapping[str, Column], sample: Sample
) -> EventTime:
    """The `latest` of a related table's `times`, or a later one that the open rows still lack.

    A deadline says nothing of that, but an end may be that of a trip, whose fare is known then.
    """
    last = latest([t for t in times if not t.is_deadline or _END.search(words(t.name))] or times)
    found = (
        _as_event_time(column, sample, _MOST_OPEN if _CLOSED.search(name) else _MOST_MISSING)
        for name, column in columns.items()
    )
    later = [
        time
        for time in found
        if time and time.is_time and time.has_gaps and not time.is_deadline
        if np.sum(time.numbers < last.numbers)
        < (1 - _IN_ORDER) * np.sum(time.numbers > last.numbers)
    ]
    return latest(later or [last])


def moment_among(times: Sequence[EventTime]) -> EventTime:
    """When a row is predicted: the first of its own times, as an order comes before shipping."""
    own = [time for time in times if time.may_be_moment]
    own = [time for time in own if not _JOINING.search(words(time.name))] or own
    last = latest(own or times)
    return min([last, *(time for time in own if _precedes(time, last))], key=lambda t: t.median)


def _precedes(time: EventTime, other: EventTime) -> bool:
    """Whether it comes shortly before the other in nearly all rows, and is more than its day."""
    if not (time.is_time and other.is_time and time.follows(other)):
        return False
    delays = other.numbers - time.numbers
    is_day = np.nanmedian(delays) < DAY and not time.has_clock
    return not is_day and bool(np.mean(delays < 0) < 1 - _IN_ORDER)


def _as_event_time(
    column: Column, sample: Sample, most_missing: float = _MOST_MISSING
) -> EventTime | None:
    is_time = column.meaning in ("date", "time")
    if (
        column.is_list
        or is_named_as_birth(column.name)
        or not (is_time or column.meaning in ("int", "float"))
    ):
        return None
    values = column.values(sample.rows)[0]
    numbers = as_floats(column.times(values)) if is_time else column.numbers(values)
    known, fewest = numbers[np.isfinite(numbers)], _FEWEST_TIMES if sample.is_whole else 2
    if len(known) < (1 - most_missing) * len(numbers) or len(np.unique(known)) < fewest:
        return None
    is_in_order = _is_in_order(known)
    if is_time:
        is_recent = np.ptp(np.quantile(known, _USUAL_QUANTILES)) < _MOST_YEARS * _YEAR
        is_event = is_in_order or is_recent or _rises(known) or _is_panel(column.name, sample)
    else:
        is_event = _is_numbered_time(column, known, is_in_order, sample)
    return EventTime(column.name, numbers, is_time, is_in_order) if is_event else None


def _is_numbered_time(
    column: Column, numbers: np.ndarray, is_in_order: bool, sample: Sample
) -> bool:
    name, is_panel = words(column.name), partial(_is_panel, column.name, sample)
    days = _spelled_days(numbers)
    is_spelled = days is not None or within(numbers, _MONTHS)
    if days is not None and len(np.unique(days)) > 31:
        years = np.ptp(np.quantile(days, _USUAL_QUANTILES)) / 10**4
        if is_in_order or years < _MOST_YEARS:
            return True  # Days of several months need no telling name.
    if period := _PERIOD.search(name):
        # Each store's weeks may be in order, but months that recur are seasons.
        recurs = numbers.max() <= _GREATEST.get(period[1], -np.inf)
        return is_spelled or is_in_order or (not recurs and (_rises(numbers) or is_panel()))
    if is_in_order and name == "date":
        return True
    if within(numbers, YEARS):
        # R's time series have years with fractions. A panel's may be named in any language.
        return (is_in_order and name == "time") or (" " not in name and is_panel())
    if within(numbers, _SERIALS):
        return "date" in name.split()
    may_be_time = is_spelled or _as_microseconds(numbers) is not None
    return may_be_time and bool(NAMED_AS_TIME.search(name))


def _is_in_order(numbers: np.ndarray) -> bool:
    return abs(_correlation(numbers, np.arange(len(numbers)))) > _IN_ORDER


def _rises(numbers: np.ndarray) -> bool:
    """As each store's weeks do, if the stores take turns."""
    steps = np.diff(numbers)
    return bool(np.mean(steps[steps != 0] > 0) > _MOSTLY_RISING)


def _is_panel(period: str, sample: Sample, entities: Sequence[str] | None = None) -> bool:
    """Whether some column's values each have one row in most of the periods."""
    periods = hash_cells(sample.rows.column(period))
    count = len(np.unique(periods))
    for name in sample.rows.schema.names if entities is None else entities:
        keys = hash_cells(sample.rows.column(name))
        is_filled = len(keys) >= _LEAST_FILLED * count * len(np.unique(keys))
        if is_filled and len(np.unique(3 * keys + periods)) >= _NEARLY_ALL * len(keys):
            return True
    return False


def _spelled_days(numbers: np.ndarray) -> np.ndarray | None:
    """As 20240131, if the numbers spell days. Hours, minutes and seconds may follow."""
    for days in (np.floor(numbers / 100**parts) for parts in range(4)):
        if within(known := days[np.isfinite(days)], _DAYS):
            is_valid = within(known // 100 % 100, (1, 12)) and within(known % 100, (1, 31))
            return days if is_valid else None
    return None


def _as_microseconds(numbers: np.ndarray) -> np.ndarray | None:
    known = numbers[np.isfinite(numbers)]
    if (days := _spelled_days(numbers)) is not None:
        digits = np.nan_to_num(days, nan=_DAYS[0]).astype(np.int64)
        months = ((digits // 10_000 - 1970) * 12 + digits // 100 % 100 - 1).astype("M8[M]")
        return (months.astype("M8[D]").astype(np.int64) + days % 100 - 1) * DAY
    if within(known, _SERIALS):
        return (numbers - _SERIAL_OF_1970) * DAY
    units = (unit for unit in (1, 10**3, 10**6, 10**9) if within(known / unit, _SECONDS))
    return numbers / unit * 10**6 if (unit := next(units, None)) else None


def within(numbers: np.ndarray, bounds: tuple[int, int]) -> bool:
    lowest, highest = np.quantile(numbers, _USUAL_QUANTILES, method="nearest")
    return bool(bounds[0] <= lowest and highest <= bounds[1])


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Of their ranks."""
    ranks, others = (np.sort(numbers).searchsorted(numbers) for numbers in (first, second))
    return float(np.corrcoef(ranks, others)[0, 1]) if ranks.any() and others.any() else 0.0
