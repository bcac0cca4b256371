"""How ExampleGen selects, splits and writes its rows. Light enough for a config's checks."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta, timezone
from typing import Any, NamedTuple

from dateutil.parser import isoparse

from fullcount.errors import InputError, quote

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

WHERE, TIME, GAP = "input.where", "examples.split_by_time", "examples.gap"


@dataclass(frozen=True)
class Duration:
    months: int = 0
    microseconds: int = 0

    def __add__(self, other: "Duration") -> "Duration":
        return Duration(self.months + other.months, self.microseconds + other.microseconds)

    def __mul__(self, times: int) -> "Duration":
        return Duration(self.months * times, self.microseconds * times)


class Backtest(NamedTuple):
    """The period with this `number` among the last `periods`, oldest first, is eval."""

    number: int
    periods: int
    length: str | None


class EmptyPeriod(InputError):
    """A backtest's period has no rows. `bounds` has its start and end."""

    bounds: Mapping[str, Any]


def parse_period(text: str) -> Duration | int | None:
    """A duration, or a moment in microseconds since 1970. None for anything else."""
    if match := re.fullmatch(r"([1-9]\d{0,4}) ?([a-z]+)", text):
        for units, seconds in _SECONDS.items():
            if re.fullmatch(units, match[2]):
                return Duration(0, int(match[1]) * seconds * 10**6)
        for units, months in _MONTHS.items():
            if re.fullmatch(units, match[2]):
                return Duration(int(match[1]) * months)
    try:
        moment = isoparse(text) if re.match(r"\d{4}-", text) else None
    except (ValueError, OverflowError):
        return None
    return moment and (moment.replace(tzinfo=moment.tzinfo or timezone.utc) - _EPOCH) // timedelta(
        microseconds=1
    )


def parse_gap(text: str) -> Duration | float | None:
    """A number is for a column of numbers."""
    if re.fullmatch(r"\d{1,18}(\.\d+)?", text):
        return float(text)
    return period if isinstance(period := parse_period(text), Duration) else None


def _period_problems(periods: Sequence[Sequence[str]]) -> Iterator[str]:
    """`periods` pair each split's name with what it covers."""
    for name, text in periods:
        if text != REST and parse_period(text) is None:
            yield (
                f"splits.{name} cannot be {quote(text)}. Give every split a whole share, or else "
                "`rest`, a date such as 2024-06-01, or a duration in s, min, h, d, w, mo or y."
            )
    if [text for _, text in periods].count(REST) > 1:
        yield "splits can give the rest to one split only."


def _order_problems(names: Sequence[str]) -> Iterator[str]:
    if "train" in names and names[0] != "train":
        yield "splits go from oldest to newest when splitting by time, so put train first."


@dataclass(frozen=True)
class IngestSettings:
    """None of these depends on the machine, so neither does the artifact.

    Attributes:
        shares: Each split's share of the rows. Empty if the input comes already split.
        split_by: The column whose value decides the split, instead of the whole row.
        num_files: Files in each split. By default they follow the input's size.
        opaque_records: The TFRecords are not tf.Examples, and are copied without being decoded.
        derive, where: SQL for further columns, and for the rows to keep.
        split_by_time: The column that puts the splits in order, oldest first.
        gap: The time before each later split whose rows are dropped, as a duration or a number.
        periods: Each split's name and the time that it covers, in place of its share.
        profile_per: Describe each "partition" or each "file" of the input, for validation.
        is_whole: Put the rows of all splits, and those of their gaps, into train.
        backtest: Makes train and eval those of an earlier time.
    """

    shares: Mapping[str, int] = field(default_factory=dict)
    split_by: str | None = None
    shuffle: bool = True
    seed: int = 0
    num_files: int | None = None
    format: str = "parquet"
    opaque_records: bool = False
    derive: Mapping[str, str] = field(default_factory=dict)
    where: str | None = None
    split_by_time: str | None = None
    periods: Sequence[Sequence[str]] = ()
    profile_per: str | None = None
    gap: str | None = None
    is_whole: bool | None = None
    backtest: Backtest | None = None

    @property
    def links_parts(self) -> bool:
        """Whether each unit's rows can stay in files of their own, which later runs then share."""
        return self.format == "parquet" and not self.shuffle and self.num_files is None

    def split_names(self, given: Iterable[str]) -> list[str]:
        """Where each split's rows go. `given` are the splits of input that comes already split."""
        names = ["train", "eval"] if self.backtest else list(self.shares or given)
        return ["train"] * len(names) if self.is_whole else names

    def divided_as(self, splits: Mapping[str, int | str]) -> "IngestSettings":
        """A copy with the shares or periods in the config's `splits`. File patterns are neither."""
        shares = {name: share for name, share in splits.items() if isinstance(share, int)}
        if self.split_by_time is None or len(shares) == len(splits):
            return replace(self, shares=shares)
        periods = [[name, str(period)] for name, period in splits.items()]
        return replace(self, shares=dict.fromkeys(splits, 1), periods=periods)

    def problems(self) -> Iterator[str]:
        if self.seed < 0:
            yield "seed cannot be negative."
        if self.num_files is not None and self.num_files < 1:
            yield "num_files must be at least 1."
        if self.split_by is not None and self.split_by_time is not None:
            yield "split_by_time and split_by exclude each other. Remove one."
        if self.gap is not None and self.split_by_time is None:
            yield "gap needs split_by_time."
        elif self.gap is not None and parse_gap(self.gap) is None:
            yield f"gap cannot be {quote(self.gap)}. Give a duration in s, min, h, d, w, mo or y."

    def time_problems(self) -> Iterator[str]:
        if self.split_by_time is not None:
            yield from (*_period_problems(self.periods), *_order_problems(list(self.shares)))

    def sql_problems(self, section: str = "input") -> Iterator[str]:
        """The problems that show without the data's columns."""
        texts = {f"{section}.derive.{name}": text for name, text in self.derive.items()}
        texts |= {} if self.where is None else {f"{section}.where": self.where}
        for key, text in texts.items():
            from fullcount.data.sql import vet

            try:
                vet(key, text)
            except InputError as error:
                yield str(error)
