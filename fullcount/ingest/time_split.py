"""Where a split by time draws its boundaries."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from fullcount.errors import InputError, quote
from fullcount.ingest.periods import REST, Duration, parse_period
from fullcount.ingest.settings import TIME, IngestSettings
from fullcount.ingest.timeline import NO_TIME, TimeColumn, Timeline

MISSING_TIME, TOO_OLD = "missing_time", "too_old"
_OLDEST = NO_TIME + 1


@dataclass(frozen=True)
class TimeSplit:
    """Each split has its `rows` from its key in `starts`, up to but without the next split's."""

    column: TimeColumn
    starts: Sequence[int]
    rows: Sequence[int]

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
    if settings.periods:
        refuse_periods_of_numbers(settings, column)
        starts = _by_periods([text for _, text in settings.periods], *timeline.span)
    else:
        starts = [_OLDEST, *_by_shares(list(settings.shares.values()), timeline)]
    rows = np.diff(timeline.rows_before(starts), append=timeline.rows).tolist()
    for split, count, (start, end) in zip(
        settings.shares, rows, pairwise([*starts, np.inf]), strict=True
    ):
        if start > end or (count <= 0 and split in ("train", "eval")):
            first, last = map(column.spell, timeline.span)
            raise InputError(
                f"splits: {quote(split)} would have no rows, since {name} runs from {first} to "
                f"{last} and equal times stay together. Give splits that fit, oldest first."
            )
    return TimeSplit(column, starts, rows)


def refuse_periods_of_numbers(settings: IngestSettings, column: TimeColumn) -> None:
    if settings.periods and column.is_number:
        raise InputError(
            f"{TIME}: {quote(column.name)} holds numbers, so it has no dates or durations. Give "
            "the splits shares, or derive a time from it, as with to_timestamp() for seconds."
        )


def _by_shares(shares: Sequence[int], timeline: Timeline) -> Iterator[int]:
    """The rows of one time all go to the side that has the larger part of them."""
    for share in accumulate(shares[:-1]):
        wanted = timeline.rows * share / sum(shares)
        key = timeline.key_at(int(wanted))
        before, through = timeline.rows_before([key, key + 1])
        is_nearer = before and (wanted - before <= through - wanted or through == timeline.rows)
        yield key if is_nearer else key + 1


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
        yield _months_on(anchor, direction * total.months) + direction * total.microseconds


def _months_on(key: int, months: int) -> int:
    """A day that the other month lacks becomes its last."""
    day = np.datetime64(key, "us").astype("M8[D]")
    month = day.astype("M8[M]")
    start, end = ((month + months + step).astype("M8[D]") for step in (0, 1))
    moved = min(start + (day - month.astype("M8[D]")), end - 1)
    return key + int((moved - day).astype("m8[us]").astype(np.int64))
