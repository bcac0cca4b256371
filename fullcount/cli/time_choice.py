"""Finds, in a sample, the columns that say when each row happened."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from fullcount.data.names import is_named_as_birth, is_named_as_deadline, quoted, words
from fullcount.engine.kernels.columns import as_floats
from fullcount.engine.kernels.hashing import hash_cells
from fullcount.features.automatic import Sample
from fullcount.features.columns import Column
from fullcount.features.encodings import MICROSECONDS_A_DAY

# These match a name's words, in lower case and with spaces between them.
_TIME = re.compile(
    r"(?<!life)(?<!over)time|(?<!candi)(?<!vali)date|epoch|yyyymm|yearmonth|"
    r"\b(ts|at|dt|ds|utc|created( on)?)( [mun]?s)?$"
)
_PERIOD = re.compile(
    r"(?<!per )(?<!last )(?<!of )\b(year|quarter|month|week|wk|day|period|step|wave|date block|"
    r"time(?= id| index))( (num|number|no|nr|id|idx|index))?$"
)
_BOOKKEEPING = re.compile(r"\b(updat|modif|edit|chang|load|sync)")
_CLOSING = re.compile(r"\b(closed|resolved|cancel|status)")
_CLOSED = re.compile(r"(?i)closed|resolved")
_END = re.compile(r"\bends?\b")
_JOINING = re.compile(r"\b(sign ?up|signed up|regist|join|enrol|hire)")
# A year in the middle of a name is more often a thing's, as in year_built, than the row's.
_OF_THE_ROW = re.compile(r"year$|sold|sale|order|purchas")

# Whole numbers that spell a day or a month, a spreadsheet's days, and seconds since 1970.
_DAYS, _MONTHS = (19_000_101, 21_001_231), (190_001, 210_053)
_YEARS = 1800, 2100
_SERIALS, _SERIAL_OF_1970, _SECONDS = (20_000, 60_000), 25_569, (10**8, 42 * 10**8)
# The greatest value of each part of a year, and SQL for the day on which the part `n` starts.
_GREATEST = {"quarter": 4, "month": 12, "week": 53, "wk": 53, "day": 366}
_STARTS = {
    "month": "TRY(make_date({year}, {n}, {day}))",
    "week": "TRY(make_date({year}, 1, 1) + 7 * ({n} - 1))",
    "quarter": "TRY(make_date({year}, 3 * {n} - 2, 1))",
}
# Text that features do not read as a time, and its format for strptime.
_RARE_FORMS = {
    r"\d\d/[A-Z][a-z]{2}/\d{4}:[\d:]{8} [-+]\d{4}": "%d/%b/%Y:%H:%M:%S %z",
    r"([A-Z][a-z]{2} ){2}\d\d [\d:]{8} [-+]\d{4} \d{4}": "%a %b %d %H:%M:%S %z %Y",
    r"\d{8}T\d{6}": "%Y%m%dT%H%M%S",
}
# The same for a column that is named as a month or a date. Any other may be a card's expiry.
_MONTH_NAME = re.compile(r"\b(month|date|d|period)$")
_MONTH_FORMS = {r"\d\d?/\d{4}": "%m/%Y", r"[A-Za-z]{3}-\d\d": "%b-%y"}
# A few may stand for an unknown time, as 0 and 1970-01-01 do.
_USUAL_QUANTILES = 0.01, 0.99
# Fewer times than this leave none for eval.
_FEWEST_TIMES = 5
# Times that span more years than this describe people or things, unless the file follows them.
_MOST_YEARS, _IN_ORDER = 40, 0.9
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
        return times is not None and bool(np.nansum(times % MICROSECONDS_A_DAY))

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
    is_day = np.nanmedian(delays) < MICROSECONDS_A_DAY and not time.has_clock
    return not is_day and bool(np.mean(delays < 0) < 1 - _IN_ORDER)


def _as_event_time(
    column: Column, sample: Sample, most_missing: float = _MOST_MISSING
) -> EventTime | None:
    name, is_time = words(column.name), column.meaning in ("date", "time")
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
    is_in_order = abs(_correlation(known, np.arange(len(known)))) > _IN_ORDER
    if is_time:
        span = np.ptp(np.quantile(known, _USUAL_QUANTILES))
        is_event = is_in_order or span < _MOST_YEARS * 365 * MICROSECONDS_A_DAY
    else:
        is_event = _is_numbered_time(name, known, is_in_order, partial(_is_panel, column, sample))
    return EventTime(column.name, numbers, is_time, is_in_order) if is_event else None


def _is_numbered_time(
    name: str, numbers: np.ndarray, is_in_order: bool, is_panel: Callable[[], bool]
) -> bool:
    days = _spelled_days(numbers)
    is_spelled = days is not None or _within(numbers, _MONTHS)
    if days is not None and is_in_order and len(np.unique(days)) > 31:
        return True  # Days of several months, which the file follows, need no telling name.
    if period := _PERIOD.search(name):
        # Each store's weeks may be in order, but months that recur are seasons.
        steps, recurs = np.diff(numbers), numbers.max() <= _GREATEST.get(period[1], -np.inf)
        rises = np.mean(steps[steps != 0] > 0) > _MOSTLY_RISING
        return bool(is_spelled or is_in_order or (not recurs and (rises or is_panel())))
    if _within(numbers, _YEARS):  # With fractions, as R's time series have them.
        return is_in_order and name in ("time", "date")
    if _within(numbers, _SERIALS):
        return "date" in name.split()
    return bool(_TIME.search(name)) and (is_spelled or _as_microseconds(numbers) is not None)


def _is_panel(period: Column, sample: Sample) -> bool:
    """Whether some other column's values each have one row in most of the periods."""
    periods = hash_cells(sample.rows.column(period.name))
    count = len(np.unique(periods))
    for keys in map(hash_cells, sample.rows.columns):
        is_filled = len(keys) >= _LEAST_FILLED * count * len(np.unique(keys))
        if is_filled and len(np.unique(3 * keys + periods)) >= _NEARLY_ALL * len(keys):
            return True
    return False


def _spelled_days(numbers: np.ndarray) -> np.ndarray | None:
    """As 20240131, if the numbers spell days. Hours, minutes and seconds may follow."""
    for days in (np.floor(numbers / 100**parts) for parts in range(4)):
        if _within(known := days[np.isfinite(days)], _DAYS):
            is_valid = _within(known // 100 % 100, (1, 12)) and _within(known % 100, (1, 31))
            return days if is_valid else None
    return None


def _as_microseconds(numbers: np.ndarray) -> np.ndarray | None:
    known = numbers[np.isfinite(numbers)]
    if (days := _spelled_days(numbers)) is not None:
        digits = np.nan_to_num(days, nan=_DAYS[0]).astype(np.int64)
        months = ((digits // 10_000 - 1970) * 12 + digits // 100 % 100 - 1).astype("M8[M]")
        return (months.astype("M8[D]").astype(np.int64) + days % 100 - 1) * MICROSECONDS_A_DAY
    if _within(known, _SERIALS):
        return (numbers - _SERIAL_OF_1970) * MICROSECONDS_A_DAY
    units = (unit for unit in (1, 10**3, 10**6, 10**9) if _within(known / unit, _SECONDS))
    return numbers / unit * 10**6 if (unit := next(units, None)) else None


def _within(numbers: np.ndarray, bounds: tuple[int, int]) -> bool:
    lowest, highest = np.quantile(numbers, _USUAL_QUANTILES, method="nearest")
    return bool(bounds[0] <= lowest and highest <= bounds[1])


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Of their ranks."""
    ranks, others = (np.sort(numbers).searchsorted(numbers) for numbers in (first, second))
    return float(np.corrcoef(ranks, others)[0, 1]) if ranks.any() and others.any() else 0.0


def derivable_dates(columns: Mapping[str, Column], sample: Sample) -> Iterator[str]:
    """SQL for what may be dates: spread over columns, or in text of an unusual form."""
    single = {n: c for n, c in columns.items() if not (c.is_list or is_named_as_birth(n))}
    parts = {n.lower(): c for n, c in single.items() if c.meaning in ("int", "float", "string")}
    for name in (name for name in parts if re.search("year|yr", name) and _OF_THE_ROW.search(name)):
        names = {part: name.replace("year", part) for part in _GREATEST} if "year" in name else {}
        names = {"year": name} | (names or {"month": name.replace("yr", "mo")})
        found = {p: _as_integer(parts[n], sample) for p, n in names.items() if n in parts}
        for part in (part for part in _STARTS if part in found):
            yield _STARTS[part].format(year=found["year"], n=found[part], day=found.get("day", 1))
    for column in (column for column in single.values() if column.meaning == "string"):
        text = quoted(column.name)
        year, number = (
            f"TRY_CAST(regexp_extract({text}, '{p}') AS INTEGER)" for p in (r"^\d{4}", r"\d\d?$")
        )
        for part in _STARTS:  # Such as 2024-W05 or 2024Q1.
            if _is_spelled(column, sample, rf"\d{{4}}[- ]?{part[0].upper()}\d\d?"):
                yield _STARTS[part].format(year=year, n=number, day=1)
        # A week of pandas, or a time in a zone that has no standard spelling.
        if _is_spelled(column, sample, r"\d{4}[-/]\d\d[-/]\d\d[/ T]\d.*"):
            yield f"TRY_CAST(left({text}, 10) AS DATE)"
        name = words(column.name)
        may_be_month = _MONTH_NAME.search(name) and not is_named_as_deadline(column.name)
        for pattern, form in (_RARE_FORMS | (_MONTH_FORMS if may_be_month else {})).items():
            if _is_spelled(column, sample, pattern):
                yield f"try_strptime({text}, '{form}')"
        if _TIME.search(name) and _is_spelled(column, sample, r"\d{8}"):
            yield f"try_strptime({text}, '%Y%m%d')::DATE"
        if _TIME.search(name) and _is_spelled(column, sample, r"1\d{9}(\d{3})?"):
            yield f"to_timestamp(TRY_CAST(left({text}, 10) AS BIGINT))"


def _as_integer(column: Column, sample: Sample) -> str:
    """SQL for a part of a date, which may be a month's name."""
    if column.meaning == "string" and _is_spelled(column, sample, r"[A-Za-z]{3,9}"):
        return f"month(try_strptime(left({quoted(column.name)}, 3), '%b'))"
    return f"TRY_CAST({quoted(column.name)} AS INTEGER)"


def _is_spelled(column: Column, sample: Sample, pattern: str) -> bool:
    texts = column.tokens(column.values(sample.rows)[0])
    return bool(pc.all(pc.match_substring_regex(texts, f"^{pattern}$")).as_py())
