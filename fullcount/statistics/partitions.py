"""Compares each new partition with those before it.

Each measure is a distance to the nearest earlier partition, so that what has happened before,
such as a quiet Sunday, passes. Its limit allows for sampling noise, and for how far apart the
earlier partitions were.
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
from fullcount.statistics.changes import LEAST_MISSING_JUMP, LEAST_RESCALING, MOSTLY
from fullcount.statistics.findings import Finding, Topic
from fullcount.storage.layout import PARTITIONS_FILE

# Four weeks of days.
_WINDOW = 28
# The smallest difference that counts, in the logarithm of the rows.
_MIN_ROWS_GAP = math.log(1.4)
# A limit is at least this multiple of the upper quartile of earlier nearest-neighbour distances.
_OUTLIER_FACTOR = 4
_MIN_SAMPLE_SIZE = 30
# Quantiles show a column as constant if under 0.5% differ, which this share does not fall to.
_LEAST_MINORITY = 0.03
# The median of a sparse column's other values needs this many quantiles, and this many values.
_FEWEST_POINTS, _FEWEST_AMOUNTS = 3, 10
# Columns with this many distinct values do not repeat by chance. Snapshots that stand still at
# weekends repeat by design, and leave under this share of the partitions distinct.
_MANY_VALUES, _USUALLY_DISTINCT = 20, 0.8


class _Profiled(NamedTuple):
    partition: Partition
    profiles: Profiles
    is_known: bool
    fingerprint: int


def partition_findings(
    examples: Path, known: Collection[Partition], columns: Sequence[str], threshold: float
) -> Iterator[Finding]:
    """`known` partitions are history. They come first, and are not judged."""
    index = stored.read_index(examples / PARTITIONS_FILE)
    if len(index) == 1:
        notify(f"The input has one partition, {quote(index[0].name)}, so none is compared.")
    old = [at for at, partition in enumerate(index) if partition in known][-2 * _WINDOW :]
    if not (new := [at for at, partition in enumerate(index) if partition not in known]):
        return
    comparer = _Comparer(columns, threshold)
    with stored.open_profiles(stored.profiles_path(examples)) as profiles:
        for at in (*old, *new):
            profiled = profiles[at]
            fingerprint = _fingerprint(profiled, _MANY_VALUES)
            current = _Profiled(index[at], profiled, index[at] in known, fingerprint)
            findings = list(comparer.findings(current))
            comparer.history.append(current)
            yield from () if current.is_known else findings


class _Comparer:
    def __init__(self, columns: Sequence[str], threshold: float) -> None:
        self._columns, self._threshold = columns, threshold
        self.history = deque[_Profiled](maxlen=2 * _WINDOW)
        # By measure, each partition's distance to its nearest less the noise, and its median one.
        self._past = defaultdict[tuple[str | None, str], deque[tuple[float, float]]](
            lambda: deque(maxlen=_WINDOW)
        )

    def findings(self, current: _Profiled) -> Iterator[Finding]:
        earlier = list(self.history)[-_WINDOW:]
        if earlier and (
            finding := self._check_rows(current, earlier) or _check_repeat(current, earlier)
        ):
            yield finding
        if current.partition.rows and (
            filled := [other for other in earlier if other.partition.rows]
        ):
            for column in self._columns:
                yield from filter(None, self._check_column(column, current, filled))

    def _check_column(
        self, column: str, current: _Profiled, earlier: Sequence[_Profiled]
    ) -> Iterator[Finding | None]:
        yield self._check_missing(column, current, earlier)
        earlier = [other for other in earlier if column in other.profiles]
        if column in current.profiles and earlier:
            yield (
                _check_kind(column, current, earlier)
                or self._check_values(column, current, earlier)
                or self._check_scale(column, current, earlier)
            )

    def _exceeded(
        self,
        measure: tuple[str | None, str],
        gaps: np.ndarray,
        earlier: Sequence[_Profiled],
        chance: float,
        least: float,
    ) -> tuple[float, float] | None:
        """The distance to the nearest earlier partition and its limit, if that is exceeded.

        A nearest partition that is itself new is passed over, since both may be at fault.
        """
        order = np.argsort(gaps, kind="stable")
        nearest = order[int(len(order) > 3 and not earlier[order[0]].is_known)]
        past = list(self._past[measure])
        self._past[measure].append((gaps[nearest] - chance, gaps[order[(len(order) - 1) // 2]]))
        # One earlier partition is enough for a missing share. Other measures vary naturally.
        if not past and measure[1] != "missing":
            return None
        nearest_gaps, median_gaps = map(sorted, zip(*past or [(0, 0)], strict=True))
        last = len(median_gaps) - 1
        limit = chance + max(
            least + median_gaps[last // 2], _OUTLIER_FACTOR * nearest_gaps[last * 3 // 4]
        )
        return (float(gaps[nearest]), limit) if gaps[nearest] > limit else None

    def _check_rows(self, current: _Profiled, earlier: Sequence[_Profiled]) -> Finding | None:
        rows, counts = current.partition.rows, np.array([other.partition.rows for other in earlier])
        gaps, chance = np.abs(np.log((rows + 1) / (counts + 1))), 3 / np.sqrt(np.median(counts) + 1)
        if exceeded := self._exceeded((None, "rows"), gaps, earlier, chance, _MIN_ROWS_GAP):
            before = _describe_earlier(earlier)
            text = f"has {rows:,} rows, where {before} had about {np.median(counts):,.0f}."
            return _finding(
                Topic.ROWS, current, None, text, math.exp(exceeded[0]), math.exp(exceeded[1])
            )
        return None

    def _check_missing(
        self, column: str, current: _Profiled, earlier: Sequence[_Profiled]
    ) -> Finding | None:
        rows = np.array([other.partition.rows for other in (current, *earlier)])
        present = [
            o.profiles[column].present if column in o.profiles else 0 for o in (current, *earlier)
        ]
        angles = np.arcsin(np.sqrt(shares := (1 - present / rows).clip(0, 1)))
        gaps, chance = np.abs(angles[1:] - angles[0]), 1.5 * _noise(rows[0], rows[1:])
        if exceeded := self._exceeded(
            (column, "missing"), gaps, earlier, chance, LEAST_MISSING_JUMP
        ):
            text = (
                f"is missing in {shares[0]:.1%} of the rows, and in about "
                f"{np.median(shares[1:]):.1%} in {_describe_earlier(earlier)}."
            )
            return _finding(
                Topic.MISSING if present[0] else Topic.LOST, current, column, text, *exceeded
            )
        return None

    def _check_values(
        self, column: str, current: _Profiled, earlier: Sequence[_Profiled]
    ) -> Finding | None:
        profile = current.profiles[column]
        field = "points" if len(profile.points) else "shares"
        earlier = [o for o in earlier if len(getattr(o.profiles[column], field))]
        if profile.kind == stored.TIMES or not earlier or not len(getattr(profile, field)):
            return None
        others = [o.profiles[column] for o in earlier]
        if _is_constant(profile) and 2 * sum(map(_is_constant, others)) > len(others):
            return self._check_constant(column, current, field)
        # A rare label or amount that is gone moves the distribution too little to show below.
        if _is_constant(profile) and len(others) >= 3:
            rarest = min(map(_minority_share, others))
            if rarest * profile.sampled >= _MIN_SAMPLE_SIZE and rarest >= _LEAST_MINORITY:
                value = f"{profile.points[0]:g}" if field == "points" else quote(profile.example)
                text = f"is nearly always {value}, and varied in {_describe_earlier(earlier)}."
                return _finding(Topic.VALUES, current, column, text, 1.0, self._threshold)
        noise = _noise(profile.sampled, np.array([o.sampled for o in others]))
        stacked = np.array([getattr(o, field) for o in others])
        if field == "points":
            gaps, chance = _cumulative_gaps(profile.points, stacked), 2 * noise + 1 / POINTS
            measure = "gap between the cumulative distributions"
            measure += (
                f"; its median is {_median(profile.points):.6g}, and theirs {_median(stacked):.6g}"
            )
        else:
            gaps, usual = np.abs(stacked - profile.shares).sum(axis=1) / 2, stacked.mean(axis=0)
            chance = noise * (1.5 + 0.4 * float(np.sqrt(usual * (1 - usual)).sum()))
            measure = "share of the values that would have to change"
        if exceeded := self._exceeded((column, "values"), gaps, earlier, chance, self._threshold):
            distance, limit = exceeded
            text = (
                f"differs from {_describe_earlier(earlier)} by {distance:.3g} ({measure}); "
                f"the limit is {limit:.3g}."
            )
            return _finding(Topic.VALUES, current, column, text, distance, limit)
        return None

    def _check_scale(
        self, column: str, current: _Profiled, earlier: Sequence[_Profiled]
    ) -> Finding | None:
        if not (amounts := _sparse_amounts(current.profiles[column])):
            return None
        found = [(o, theirs) for o in earlier if (theirs := _sparse_amounts(o.profiles[column]))]
        if not found:
            return None
        earlier, (medians, counts) = [o for o, _ in found], np.transpose([a for _, a in found])
        gaps, chance = np.abs(np.log(medians / amounts.median)), 2 * _noise(amounts.sampled, counts)
        if self._exceeded((column, "scale"), gaps, earlier, chance, math.log(LEAST_RESCALING)):
            text = (
                f"has values other than 0 of about {amounts.median:.3g}, against "
                f"{np.median(medians):.3g} in {_describe_earlier(earlier)}."
            )
            return _finding(Topic.VALUES, current, column, text)
        return None

    def _check_constant(self, column: str, current: _Profiled, field: str) -> Finding | None:
        """For a column that is constant in each partition, only its first change is reported."""
        profile = current.profiles[column]
        others = [o.profiles[column] for o in self.history if column in o.profiles]
        values = {getattr(o, field).tobytes() for o in others}
        needed = 2 * _WINDOW if field == "points" else 3
        if len(others) < needed or len(values) > 1 or getattr(profile, field).tobytes() in values:
            return None
        if profile.sampled < _MIN_SAMPLE_SIZE:
            return None
        now, then = (
            f"{o.points[0]:g}" if len(o.points) else quote(o.example) for o in (profile, others[0])
        )
        text = f"is always {now}, and was always {then} in {_describe_earlier(others)}."
        return _finding(Topic.VALUES, current, column, text, 1.0, self._threshold)


class _Amounts(NamedTuple):
    """The median size of a column's values other than zero, and how many were sampled."""

    median: float
    sampled: int


def _sparse_amounts(profile: Profile) -> _Amounts | None:
    """None unless the column is mostly zero, and has enough other values."""
    sizes = np.abs(profile.points[np.isfinite(profile.points) & (profile.points != 0)])
    count = profile.sampled * len(sizes) // POINTS
    if _FEWEST_POINTS <= len(sizes) <= (1 - MOSTLY) * POINTS and count >= _FEWEST_AMOUNTS:
        return _Amounts(_median(sizes), count)
    return None


def _fingerprint(profiles: Profiles, fewest_values: int) -> int:
    """A hash of the columns that have so many distinct values, times aside. 0 if none has."""
    described = frozenset(
        (name, profile.present, profile.points.tobytes(), profile.shares.tobytes())
        for name, profile in profiles.items()
        if profile.kind != stored.TIMES
        and len(np.unique(profile.points)) + np.count_nonzero(profile.shares) >= fewest_values
    )
    return hash(described) if described else 0


def _check_repeat(current: _Profiled, earlier: Sequence[_Profiled]) -> Finding | None:
    """An export that failed may deliver old rows again, even under a new date."""
    distinct = len({other.fingerprint for other in earlier})
    if not current.fingerprint or distinct <= max(1, _USUALLY_DISTINCT * len(earlier)):
        return None
    for other in (other for other in earlier if other.fingerprint == current.fingerprint):
        if _fingerprint(other.profiles, 2) == _fingerprint(current.profiles, 2):
            text = f"seems to repeat {quote(other.partition.name)}, since it has the same values."
            return _finding(Topic.ROWS, current, None, text)
    return None


def _check_kind(column: str, current: _Profiled, earlier: Sequence[_Profiled]) -> Finding | None:
    """One word turns a column into text. Any other change of kind needs many values."""
    profile, others = current.profiles[column], [o.profiles[column] for o in earlier]
    alike = [o for o in earlier if o.profiles[column].kind == profile.kind]
    kinds = [o.kind for o in others]
    usual = max(kinds, key=kinds.count)
    if len(alike) > 1 or any(o.is_known for o in alike) or profile.kind == usual:
        return None
    if (profile.kind, usual) == (stored.NUMBERS, stored.WHOLE):
        has_fractions = np.mean(profile.points != np.floor(profile.points)) > 0.5
        if not has_fractions or sum(o.sampled for o in others) < _MIN_SAMPLE_SIZE:
            return None
    elif profile.kind != stored.TEXT:
        is_same = (profile.kind, usual) == (stored.WHOLE, stored.NUMBERS)
        if is_same or profile.sampled < _MIN_SAMPLE_SIZE or len(others) < 3:
            return None
    example = f", such as {quote(profile.example)}" if profile.example else ""
    contents = (
        "fractions" if (profile.kind, usual) == (stored.NUMBERS, stored.WHOLE) else profile.kind
    )
    text = f"holds {contents}{example}, where {_describe_earlier(earlier)} held {usual}."
    return _finding(Topic.TYPE, current, column, text)


def _cumulative_gaps(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The Kolmogorov-Smirnov distance from `points` to each row of `others`, all sorted."""
    at_theirs = np.arange(1, POINTS + 1) - points.searchsorted(others, "right")
    before_theirs = points.searchsorted(others, "left") - np.arange(POINTS)
    return np.maximum(at_theirs, before_theirs).max(axis=1).clip(0) / POINTS


def _noise(count: int, counts: np.ndarray) -> float:
    """The scale of the sampling noise between `count` values and the median of `counts`."""
    return math.sqrt(1 / count + 1 / np.median(counts))


def _is_constant(profile: Profile) -> bool:
    if len(profile.points):
        return bool(profile.points[0] == profile.points[-1])
    return bool(profile.shares.max() == 1)


def _minority_share(profile: Profile) -> float:
    """Of the values other than the commonest."""
    if len(profile.points):
        return 1 - np.unique(profile.points, return_counts=True)[1].max() / POINTS
    return 1 - float(profile.shares.max())


def _median(points: np.ndarray) -> float:
    return float(np.sort(points, axis=None)[points.size // 2])


def _describe_earlier(earlier: Collection[object]) -> str:
    return "the partition before it" if len(earlier) == 1 else f"the {len(earlier)} before it"


def _finding(
    topic: Topic,
    current: _Profiled,
    column: str | None,
    text: str,
    value: float | None = None,
    limit: float | None = None,
) -> Finding:
    kind, limit = "drift" if topic is Topic.VALUES else "anomaly", limit and float(limit)
    return Finding(kind, None, column, text, value, limit, current.partition.name, topic)
