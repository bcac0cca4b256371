"""What `splits` may say beside `split_by_time`. Light enough for a config's checks."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone

from dateutil.parser import isoparse

from fullcount.errors import quote

REST = "rest"
_SECONDS = {
    "s|sec|seconds?": 1,
    "min|minutes?": 60,
    "h|hours?": 3600,
    "d|days?": 86400,
    "w|weeks?": 7 * 86400,
}
_MONTHS = {"mo|months?": 1, "y|years?": 12}
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)


@dataclass(frozen=True)
class Duration:
    months: int = 0
    microseconds: int = 0

    def __add__(self, other: "Duration") -> "Duration":
        return Duration(self.months + other.months, self.microseconds + other.microseconds)


def parse_period(text: str) -> Duration | int | None:
    """A duration, or a moment in microseconds since 1970. None for anything else."""
    if found := re.fullmatch(r"([1-9]\d{0,4}) ?([a-z]+)", text):
        for units, seconds in _SECONDS.items():
            if re.fullmatch(units, found[2]):
                return Duration(0, int(found[1]) * seconds * 10**6)
        for units, months in _MONTHS.items():
            if re.fullmatch(units, found[2]):
                return Duration(int(found[1]) * months)
    try:
        moment = isoparse(text) if re.match(r"\d{4}-", text) else None
    except (ValueError, OverflowError):
        return None
    return moment and (moment.replace(tzinfo=moment.tzinfo or timezone.utc) - _EPOCH) // timedelta(
        microseconds=1
    )


def period_problems(periods: Sequence[Sequence[str]]) -> Iterator[str]:
    """`periods` pair each split's name with what it covers."""
    for name, text in periods:
        if text != REST and parse_period(text) is None:
            yield (
                f"splits.{name} cannot be {quote(text)}. Give every split a whole share, or else "
                "`rest`, a date such as 2024-06-01, or a duration in s, min, h, d, w, mo or y."
            )
    if [text for _, text in periods].count(REST) > 1:
        yield "splits can give the rest to one split only."


def order_problems(names: Sequence[str]) -> Iterator[str]:
    if "train" in names and names[0] != "train":
        yield "splits go from oldest to newest when splitting by time, so put train first."
