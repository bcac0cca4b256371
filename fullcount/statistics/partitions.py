"""Compares each new partition with those before it.

Each measure is a distance to the nearest earlier partition, so that what has happened before,
such as a quiet Sunday, passes. Its limit allows for chance, and for how far apart the earlier
partitions were.
"""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fullcount.data import partition_profiles as stored
from fullcount.data.partition_profiles import POINTS, Partition, Profile, Profiles
from fullcount.errors import notify, quote
from fullcount.statistics.findings import Finding

# Four weeks of days.
_WINDOW = 28
# The least differences that matter: in the logarithm of the rows, and in the arcsine of the root
# of the missing share, on which chance is the same for any share. That is 0% to 9%, or 50% to 78%.
_LEAST_ROWS_GAP, _LEAST_MISSING_GAP = math.log(1.4), 0.3
# A limit is at least this many times as far as three in four earlier ones were from their nearest.
_NOVELTIES = 4
_FEWEST_TO_JUDGE_BY = 30


class _Seen(NamedTuple):
    partition: Partition
    profiles: Profiles
    is_known: bool


def partition_findings(
    examples: Path, known: Collection[Partition], columns: Sequence[str], threshold: float
) -> Iterator[Finding]:
    """`known` partitions were in an earlier run. They come first, and are not judged again."""
    index = stored.read_index(examples / stored.INDEX_FILE)
    if len(index) == 1:
        notify(f"The input has one partition, {quote(index[0].name)}, so none is compared.")
    old = [at for at, own in enumerate(index) if own in known][-2 * _WINDOW :]
    if not (new := [at for at, own in enumerate(index) if own not in known]):
        return
    comparer = _Comparer(columns, threshold)
    with stored.open_profiles(stored.profiles_path(examples)) as profiles:
        for at in (*old, *new):
            seen = _Seen(index[at], profiles[at], index[at] in known)
            found = list(comparer.findings(seen))
            comparer.history.append(seen)
            yield from () if seen.is_known else found


class _Comparer:
    def __init__(self, columns: Sequence[str], threshold: float) -> None:
        self._columns, self._threshold = columns, threshold
        self.history = deque[_Seen](maxlen=2 * _WINDOW)
        # By measure, each partition's distance beyond chance to its nearest, and its median one.
        self._past = defaultdict[tuple[str | None, str], deque[tuple[float, float]]](
            lambda: deque(maxlen=_WINDOW)
        )

    def findings(self, seen: _Seen) -> Iterator[Finding]:
        earlier = list(self.history)[-_WINDOW:]
        found = self._of_rows(seen, earlier) if earlier else None
        yield from filter(None, [found])
        if seen.partition.rows and (filled := [own for own in earlier if own.partition.rows]):
            for column in self._columns:
                yield from filter(None, self._of_column(column, seen, filled))

    def _of_column(
        self, column: str, seen: _Seen, earlier: Sequence[_Seen]
    ) -> Iterator[Finding | None]:
        yield self._of_missing(column, seen, earlier)
        earlier = [own for own in earlier if column in own.profiles]
        if column in seen.profiles and earlier:
            yield _of_kind(column, seen, earlier) or self._of_values(column, seen, earlier)

    def _beyond(
        self,
        measure: tuple[str | None, str],
        gaps: np.ndarray,
        earlier: Sequence[_Seen],
        chance: float,
        least: float,
    ) -> tuple[int, float, float] | None:
        """The nearest earlier partition, its distance and the limit, if that is exceeded.

        One other new partition does not make a thing ordinary, since both may be at fault.
        """
        order = np.argsort(gaps, kind="stable")
        nearest = order[int(len(order) > 3 and not earlier[order[0]].is_known)]
        past = list(self._past[measure])
        self._past[measure].append((gaps[nearest] - chance, gaps[order[(len(order) - 1) // 2]]))
        # Only a missing share can be judged by one partition: the rest may differ by nature.
        if not past and measure[1] != "missing":
            return None
        novelties, spreads = map(sorted, zip(*past or [(0, 0)], strict=True))
        last = len(spreads) - 1
        limit = chance + max(least + spreads[last // 2], _NOVELTIES * novelties[last * 3 // 4])
        return (nearest, float(gaps[nearest]), limit) if gaps[nearest] > limit else None

    def _of_rows(self, seen: _Seen, earlier: Sequence[_Seen]) -> Finding | None:
        rows, counts = seen.partition.rows, np.array([own.partition.rows for own in earlier])
        gaps, chance = np.abs(np.log((rows + 1) / (counts + 1))), 3 / np.sqrt(np.median(counts) + 1)
        if found := self._beyond((None, "rows"), gaps, earlier, chance, _LEAST_ROWS_GAP):
            text = f"has {rows:,} rows, where {_those(earlier)} had about {np.median(counts):,.0f}."
            return _finding("anomaly", seen, None, text, math.exp(found[1]), math.exp(found[2]))
        return None

    def _of_missing(self, column: str, seen: _Seen, earlier: Sequence[_Seen]) -> Finding | None:
        rows = np.array([own.partition.rows for own in (seen, *earlier)])
        present = [
            o.profiles[column].present if column in o.profiles else 0 for o in (seen, *earlier)
        ]
        angles = np.arcsin(np.sqrt(shares := (1 - present / rows).clip(0, 1)))
        gaps, chance = np.abs(angles[1:] - angles[0]), 1.5 * _noise(rows[0], rows[1:])
        if found := self._beyond((column, "missing"), gaps, earlier, chance, _LEAST_MISSING_GAP):
            text = (
                f"is missing in {shares[0]:.1%} of the rows, and in about "
                f"{np.median(shares[1:]):.1%} in {_those(earlier)}."
            )
            return _finding("anomaly", seen, column, text, *found[1:])
        return None

    def _of_values(self, column: str, seen: _Seen, earlier: Sequence[_Seen]) -> Finding | None:
        own = seen.profiles[column]
        field = "points" if len(own.points) else "shares"
        earlier = [o for o in earlier if len(getattr(o.profiles[column], field))]
        if own.kind == stored.TIMES or not earlier or not len(getattr(own, field)):
            return None
        others = [o.profiles[column] for o in earlier]
        if _is_constant(own) and 2 * sum(map(_is_constant, others)) > len(others):
            return self._of_constant(column, seen, field)
        noise = _noise(own.sampled, np.array([o.sampled for o in others]))
        stacked = np.array([getattr(o, field) for o in others])
        if field == "points":
            gaps, chance = _cumulative_gaps(own.points, stacked), 2 * noise + 1 / POINTS
            what = "gap between the cumulative distributions"
            what += f"; its median is {_median(own.points):.6g}, and theirs {_median(stacked):.6g}"
        else:
            gaps, usual = np.abs(stacked - own.shares).sum(axis=1) / 2, stacked.mean(axis=0)
            chance = noise * (1.5 + 0.4 * float(np.sqrt(usual * (1 - usual)).sum()))
            what = "share of the values that would have to change"
        if found := self._beyond((column, "values"), gaps, earlier, chance, self._threshold):
            text = f"differs from {_those(earlier)} by {found[1]:.3g} ({what}); the limit is"
            return _finding("drift", seen, column, f"{text} {found[2]:.3g}.", *found[1:])
        return None

    def _of_constant(self, column: str, seen: _Seen, field: str) -> Finding | None:
        """It belongs to the partition, as a month does. Only a first change is worth a word."""
        own = seen.profiles[column]
        others = [o.profiles[column] for o in self.history if column in o.profiles]
        values = {getattr(o, field).tobytes() for o in others}
        needed = 2 * _WINDOW if field == "points" else 3
        if len(others) < needed or len(values) > 1 or getattr(own, field).tobytes() in values:
            return None
        if own.sampled < _FEWEST_TO_JUDGE_BY:
            return None
        now, then = (
            f"{o.points[0]:g}" if len(o.points) else quote(o.example) for o in (own, others[0])
        )
        text = f"is always {now}, and was always {then} in {_those(others)}."
        return _finding("drift", seen, column, text, 1.0, self._threshold)


def _of_kind(column: str, seen: _Seen, earlier: Sequence[_Seen]) -> Finding | None:
    """One word makes text of a whole column. The other way round, few values prove nothing."""
    own, others = seen.profiles[column], [o.profiles[column] for o in earlier]
    alike = [o for o in earlier if o.profiles[column].kind == own.kind]
    kinds = [o.kind for o in others]
    usual = max(kinds, key=kinds.count)
    if len(alike) > 1 or any(o.is_known for o in alike) or own.kind == usual:
        return None
    if (own.kind, usual) == (stored.NUMBERS, stored.WHOLE):
        has_fractions = np.mean(own.points != np.floor(own.points)) > 0.5
        if not has_fractions or sum(o.sampled for o in others) < _FEWEST_TO_JUDGE_BY:
            return None
    elif own.kind != stored.TEXT:
        is_same = (own.kind, usual) == (stored.WHOLE, stored.NUMBERS)
        if is_same or own.sampled < _FEWEST_TO_JUDGE_BY or len(others) < 3:
            return None
    example = f", such as {quote(own.example)}" if own.example else ""
    held = "fractions" if (own.kind, usual) == (stored.NUMBERS, stored.WHOLE) else own.kind
    text = f"holds {held}{example}, where {_those(earlier)} held {usual}."
    return _finding("anomaly", seen, column, text)


def _cumulative_gaps(own: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The Kolmogorov-Smirnov distance to each line of sorted points."""
    at_theirs = np.arange(1, POINTS + 1) - own.searchsorted(others, "right")
    before_theirs = own.searchsorted(others, "left") - np.arange(POINTS)
    return np.maximum(at_theirs, before_theirs).max(axis=1).clip(0) / POINTS


def _noise(count: int, counts: np.ndarray) -> float:
    """The scale of a chance difference between a sample of `count`, and a usual one of `counts`."""
    return math.sqrt(1 / count + 1 / np.median(counts))


def _is_constant(profile: Profile) -> bool:
    if len(profile.points):
        return bool(profile.points[0] == profile.points[-1])
    return bool(profile.shares.max() == 1)


def _median(points: np.ndarray) -> float:
    return float(np.sort(points, axis=None)[points.size // 2])


def _those(earlier: Collection[object]) -> str:
    return "the partition before it" if len(earlier) == 1 else f"the {len(earlier)} before it"


def _finding(
    kind: str,
    seen: _Seen,
    column: str | None,
    text: str,
    value: float | None = None,
    limit: float | None = None,
) -> Finding:
    return Finding(kind, None, column, text, value, limit and float(limit), seen.partition.name)
