"""Finds the time zone whose changes of the clocks explain a column's offsets from UTC."""

import datetime as dt
import zoneinfo
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from fullcount.data.times import Times

_DAY, _PERIOD = 86_400, 14 * 86_400
_DAYS_AHEAD = 730
# Names outside these are aliases, which not every system has.
_REGIONS = ("Africa/", "America/", "Asia/", "Atlantic/", "Australia/", "Europe/", "Pacific/")


@dataclass(frozen=True)
class Sightings:
    """By offset and fortnight, the first and last time with it, in seconds since 1970."""

    bounds: Mapping[tuple[int, int], tuple[int, int]] = field(default_factory=dict)

    @classmethod
    def of(cls, offset: int, seconds: np.ndarray) -> "Sightings":
        seconds = np.sort(seconds)
        periods, starts = np.unique(seconds // _PERIOD, return_index=True)
        firsts, lasts = seconds[starts], np.maximum.reduceat(seconds, starts)
        rows = np.column_stack([periods, firsts, lasts]).tolist()
        return cls({(offset, period): (first, last) for period, first, last in rows})

    def __add__(self, other: "Sightings") -> "Sightings":
        bounds = dict(self.bounds)
        for key, pair in other.bounds.items():
            both = (*pair, *bounds.get(key, ()))
            bounds[key] = min(both), max(both)
        return Sightings(bounds)

    def home_zone(self) -> str | None:
        """Of the zones that had these offsets, one that goes on as most of them do."""
        last = max((last for _, last in self.bounds.values()), default=0)
        ahead = pa.array(last + _DAY * np.arange(_DAYS_AHEAD), pa.timestamp("s"))
        alike = defaultdict(list)
        for zone in self._fitting_zones() if self.bounds else ():
            with suppress(pa.ArrowInvalid):  # Arrow may have another database than Python.
                alike[Times.at(ahead, zone).offsets.tobytes()].append(zone)
        return max(alike.values(), key=len)[0] if alike else None

    def _fitting_zones(self) -> Iterator[str]:
        for name in sorted(n for n in zoneinfo.available_timezones() if n.startswith(_REGIONS)):
            zone = zoneinfo.ZoneInfo(name)
            with suppress(OverflowError, ValueError):  # Beyond Python's years.
                if all(
                    dt.datetime.fromtimestamp(second, zone).utcoffset() == dt.timedelta(0, offset)
                    for (offset, _), pair in self.bounds.items()
                    for second in pair
                ):
                    yield name
