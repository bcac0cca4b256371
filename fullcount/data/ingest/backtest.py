"""Moves a split by time back to one of the last periods, and leaves out all later rows."""

from typing import Any

from fullcount.data.ingest.settings import (
    Duration,
    EmptyPeriod,
    IngestSettings,
    parse_gap,
    parse_period,
)
from fullcount.data.ingest.time_split import NO_TIME, TimeColumn, Timeline, TimeSplit
from fullcount.errors import InputError, quote

# A week, a day, an hour, a minute and a second.
_ROUND_LENGTHS = [seconds * 10**6 for seconds in (7 * 86_400, 86_400, 3600, 60, 1)]


def moved_back(
    settings: IngestSettings, split: TimeSplit, timeline: Timeline
) -> tuple[TimeSplit, dict[str, Any]]:
    """Train and eval, and where that period starts and ends. `split` is the config's own.

    The last period ends where eval does, so that a later split stays unseen.
    """
    assert settings.backtest
    (number, periods, _), column = settings.backtest, split.column
    at = list(settings.shares).index("eval")
    last = [*split.starts, timeline.span[1] + 1][at + 1]
    length = _length(settings, column, timeline, split.starts[at], last)
    start, end = (_back(column, last, length, periods - number - step) for step in (0, 1))
    first = split.starts[0]
    if first > NO_TIME + 1 and isinstance(parse_period(settings.periods[0][1]), Duration):
        first -= split.starts[at] - start  # Train keeps its length.
    ends = [column.before(start, settings.gap), end]
    moved = TimeSplit.between(column, [first, start], ends, timeline)
    if not moved.rows[0]:
        raise InputError(
            f"The first of {periods:,} periods starts at {column.spell(start)}, which leaves no "
            f"rows to train on: {quote(column.name)} starts at {column.spell(timeline.span[0])}. "
            "Ask for fewer --periods, or a shorter --period."
        )
    bounds = {"start": _spelled(column, timeline, start), "end": _spelled(column, timeline, end)}
    if not moved.rows[1]:
        empty = EmptyPeriod(f"Period {number + 1}, up to {bounds['end']}, has no rows.")
        empty.bounds = bounds
        raise empty
    return moved, bounds


def _back(column: TimeColumn, key: int, length: Duration | float, times: int) -> int:
    """`key` is just beyond a time. A number of its own would be rounded to that time."""
    return (
        column.earlier(key - 1, length * times) + 1
        if column.is_number
        else column.earlier(key, length * times)
    )


def _length(
    settings: IngestSettings, column: TimeColumn, timeline: Timeline, start: int, end: int
) -> Duration | float:
    """As asked, or eval's duration, or else eval's span, as far as that leaves half to train on."""
    assert settings.backtest
    _, periods, asked = settings.backtest
    if asked is not None:
        length = parse_gap(asked)
        if column.column_format.type == "int" and isinstance(length, float):
            length = length // 1
        if not length or isinstance(length, Duration) == column.is_number:
            wanted = "a number, as the column holds" if column.is_number else "a duration, as 7d"
            raise InputError(f"--period cannot be {quote(asked)}. Give {wanted}.")
        return length
    stated = next((text for name, text in settings.periods if name == "eval"), "")
    if isinstance(duration := parse_period(stated), Duration):
        return duration
    keys = timeline.span[0], _first_from(timeline, start, -1), _first_from(timeline, end, -1)
    oldest, before, newest = (float(column.spell(k)) if column.is_number else k for k in keys)
    span = min(newest - before, (newest - oldest) / (2 * periods))
    if column.is_number:
        return max(1, span // 1) if column.column_format.type == "int" else span
    # Times that are whole days, say, must not give periods of hours.
    unit = max(_resolution(timeline), next((n for n in _ROUND_LENGTHS if n <= span), 1))
    return Duration(0, max(1, int(span // unit)) * unit)


def _first_from(timeline: Timeline, key: int, offset: int = 0) -> int:
    """The key of the first row from `key` on, or of the one that is `offset` from it."""
    return timeline.key_at(int(timeline.rows_before([key])[0]) + offset)


def _resolution(timeline: Timeline) -> int:
    """The longest of a day, an hour, a minute and a second that some of the times differ by."""
    keys = [timeline.key_at(timeline.rows * tenth // 10) for tenth in range(10)]
    steps = [key - timeline.span[1] for key in keys]
    return next((n for n in _ROUND_LENGTHS[1:] if not any(step % n for step in steps)), 1)


def _spelled(column: TimeColumn, timeline: Timeline, boundary: int) -> Any:
    """As the first time from there on, so that it reads as the column's own times do."""
    if boundary <= timeline.span[1]:
        return column.spell(_first_from(timeline, boundary))
    return column.spell(timeline.span[1] + (1 if column.is_number else _resolution(timeline)))
