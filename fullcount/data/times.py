"""Time zones: a time as an instant, which orders rows, and as the clock showed it."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.engine.kernels.buffers import bitmap, validity, words_of
from fullcount.engine.kernels.columns import count_true, unit_of

# A format's `zone`, for times that have none, and for times that each have their own offset.
PLAIN, WRITTEN = "plain", "written"
UTC = "UTC"
# The offset of a time that does not say.
NO_OFFSET = np.iinfo(np.int64).min
PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
DAY = 86_400 * 10**6  # In microseconds, as times are.
_OFFSET = re.compile(r"([-+])(\d\d):?(\d\d)?$")
_DAY_SECONDS, _WEEK_SECONDS = 86_400, 7 * 86_400
# 0001-01-01 and 9999-12-31, which databases without an infinity use for it.
_FIRST_DAY, _LAST_DAY = -719_162, 2_932_896


def may_be_infinite(kind: pa.DataType) -> bool:
    """In nanoseconds, the extreme integers are real times, which pandas uses as its bounds."""
    return kind == pa.date32() or (pa.types.is_timestamp(kind) and kind.unit != "ns")


def made_finite(times: pa.Array) -> pa.Array:
    """DuckDB stores infinity as the extreme integer. It becomes the last or first day there is."""
    is_date = times.type == pa.date32()
    ticks = times.view(pa.int32() if is_date else pa.int64())
    greatest = 2 ** (ticks.type.bit_width - 1) - 1
    per_day = 1 if is_date else _DAY_SECONDS * PER_SECOND[times.type.unit]
    for infinity, day in (greatest, _LAST_DAY), (-greatest, _FIRST_DAY):
        if count_true(is_infinite := pc.equal(ticks, pa.scalar(infinity, ticks.type))):
            ticks = pc.if_else(is_infinite, pa.scalar(day * per_day, ticks.type), ticks)
    return ticks.view(times.type)


def offset_in(text: str) -> int | None:
    """The seconds east of UTC that a text ends with, such as `+05:30`."""
    if not (match := _OFFSET.search(text)):
        return None
    return (int(match[2]) * 3600 + int(match[3] or 0) * 60) * int(f"{match[1]}1")


def zone_name(offset: int) -> str:
    hours, minutes = divmod(abs(offset) // 60, 60)
    return f"{'-' if offset < 0 else '+'}{hours:02}:{minutes:02}" if offset else UTC


def is_utc_name(zone: str) -> bool:
    return zone.upper() in ("UTC", "ETC/UTC", "GMT", "Z", "+00:00")


@dataclass(frozen=True)
class Times:
    """Times as a `clock`, a timestamp without a zone, and its `offsets` east of UTC in seconds."""

    clock: pa.Array
    offsets: np.ndarray

    @classmethod
    def of(cls, column: pa.Array) -> "Times":
        """Of an Arrow column of dates or timestamps."""
        if pa.types.is_date(column.type):
            column = column.cast(pa.timestamp("s"), safe=False)
        if not column.type.tz:
            return cls(column, np.full(len(column), NO_OFFSET))
        return cls.at(column.view(pa.timestamp(column.type.unit)), column.type.tz)

    @classmethod
    def at(cls, instants: pa.Array, zone: str) -> "Times":
        offsets = _offsets_at(instants, zone)
        return cls(_shifted(instants, offsets), offsets)

    @property
    def instants(self) -> pa.Array:
        """In UTC, as a timestamp without a zone. A time without an offset is taken as it is."""
        return _shifted(self.clock, -np.where(self.offsets == NO_OFFSET, 0, self.offsets))

    def in_zone(self, zone: str | None, home_zone: str | None = None) -> "Times":
        """These times as a column of that `zone` has them. Without a `zone`, all are in UTC.

        A column with a fixed offset other than UTC's keeps the clock of a time with another, since
        the offset of one place changes with the season. So does one with WRITTEN offsets. Times in
        UTC or without a zone are put in that fixed offset, or in the `home_zone`.
        """
        is_plain = self.offsets == NO_OFFSET
        if zone == PLAIN:
            return Times(self.clock, np.zeros(len(is_plain), np.int64))
        if zone == WRITTEN:
            is_moved = is_plain | (self.offsets == 0)
            if not (home_zone and is_moved.any()):
                return Times(self.clock, np.where(is_plain, 0, self.offsets))
            at_home = self.in_zone(home_zone)
            clock = pc.if_else(pa.array(is_moved), at_home.clock, self.clock)
            return Times(clock, np.where(is_moved, at_home.offsets, self.offsets))
        if zone is None or is_utc_name(zone):
            return Times(self.instants, np.zeros(len(is_plain), np.int64))
        if (fixed := offset_in(zone)) is not None:
            clock = _shifted(self.clock, np.where(self.offsets == 0, fixed, 0))
            return Times(clock, np.where(is_plain | (self.offsets == 0), fixed, self.offsets))
        instants = self.instants
        if is_plain.any():
            local = pc.assume_timezone(self.clock, zone, ambiguous="earliest", nonexistent="latest")
            instants = pc.if_else(pa.array(is_plain), local.view(instants.type), instants)
        return Times.at(instants, zone)


def offset_changes(zone: str) -> tuple[np.ndarray, np.ndarray]:
    """The seconds since 1970 at which a zone's offset changes, and the offset before each and after
    the last. It covers the years 1900 to 2100."""

    def offsets(seconds: np.ndarray) -> np.ndarray:
        return _offsets_at(pa.array(seconds, pa.timestamp("s")), zone)

    days = np.arange("1900", "2100", dtype="M8[D]").astype("M8[s]").view(np.int64)
    changing = days[:-1][np.diff(offsets(days)) != 0]
    minutes = np.append(days[0], changing[:, None] + np.arange(0, 86_401, 60))
    by_minute = offsets(minutes)
    steps = np.flatnonzero(np.diff(by_minute)) + 1
    return minutes[steps], by_minute[[0, *steps]]


def _shifted(times: pa.Array, seconds: np.ndarray) -> pa.Array:
    if not seconds.any() or times.null_count == len(times):
        return times
    ticks = words_of(times) + seconds * PER_SECOND[str(unit_of(times.type))]
    return pa.Array.from_buffers(
        times.type, len(times), [bitmap(validity(times)), pa.py_buffer(ticks)]
    )


def _offsets_at(instants: pa.Array, zone: str) -> np.ndarray:
    """From the second of the week there and in UTC, since pyarrow 10 has no `local_timestamp`."""
    fixed = 0 if is_utc_name(zone) else offset_in(zone)
    if fixed is not None:
        return np.full(len(instants), fixed)

    def second_of_week(times: pa.Array) -> np.ndarray:
        parts = (pc.day_of_week, pc.hour, pc.minute, pc.second)
        day, hour, minute, second = (part(times).fill_null(0).to_numpy() for part in parts)
        return ((day * 24 + hour) * 60 + minute) * 60 + second

    there = second_of_week(instants.view(pa.timestamp(instants.type.unit, zone)))
    half = _WEEK_SECONDS // 2
    return (there - second_of_week(instants) + half) % _WEEK_SECONDS - half
