"""Chooses which of a numeric feature's stored buckets to draw, and compares splits by them.

Each split keeps its own buckets. Moving them to shared edges would have to guess where in a bucket
its values lie, and would show skew that is not there.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from tensorflow_metadata.proto.v0.statistics_pb2 import Histogram

# When the middle 80% of the values spans less of the range, equal buckets would show one bar.
_LONG_TAILED = 0.12

# The lowest and highest value that it can hold, and its count.
Bucket = tuple[float, float, float]


def deciles(numbers: Any) -> list[float]:
    """The inner edges of a NumericStatistics' quantiles histogram."""
    return [bucket.high_value for bucket in _stored(numbers, Histogram.QUANTILES)[:-1]]


def histograms(splits: Sequence[Any], whole: bool) -> dict[str, Any] | None:
    """Each split's `buckets`, their `range`, and the part of it to `show`. None without values."""
    buckets = [_buckets(numbers, Histogram.STANDARD, whole) for numbers in splits]
    if not any(buckets):
        return None
    start = low = min(own[0][0] for own in buckets if own)
    end = high = max(own[-1][1] for own in buckets if own)
    middle = next(filter(None, map(deciles, splits)), [low, high])
    first, last = middle[0], middle[-1]
    is_finite = all(math.isfinite(numbers.max - numbers.min) for numbers in splits)
    if is_finite and 0 < last - first < _LONG_TAILED * (high - low):
        buckets = [_buckets(numbers, Histogram.QUANTILES, whole) for numbers in splits]
        start, end = max(low, first - (last - first) / 4), min(high, last + (last - first) / 4)
    return {"buckets": buckets, "range": [low, high], "show": [start, end]}


def distribution_gap(first: Any, other: Any) -> float:
    """The least that two splits' cumulative distributions must differ by, given their deciles."""
    own, theirs = (_buckets(numbers, Histogram.QUANTILES, False) for numbers in (first, other))
    return max(_gap_at_edges(own, theirs), _gap_at_edges(theirs, own)) if own and theirs else 0


def _gap_at_edges(own: Sequence[Bucket], theirs: Sequence[Bucket]) -> float:
    edges, shares = [high for _, high, _ in theirs], [0, *_cumulative(theirs), 1]
    gap = 0.0
    for (_, edge, _), share in zip(own, _cumulative(own), strict=True):
        least = shares[bisect_right(edges, edge)]
        most = shares[bisect_left(edges, edge) + 1] if edge >= theirs[0][0] else 0
        gap = max(gap, least - share, share - most)
    return gap


def _cumulative(buckets: Sequence[Bucket]) -> list[float]:
    counts = list(accumulate(count for _, _, count in buckets))
    return [count / (counts[-1] or 1) for count in counts]


def _buckets(numbers: Any, kind: int, whole: bool) -> list[Bucket]:
    """The finite buckets. Those that end on the same value, and so share its count, are joined."""
    joined: list[Bucket] = []
    for bucket in _stored(numbers, kind):
        low, high, count = bucket.low_value, bucket.high_value, bucket.sample_count
        if not (math.isfinite(low) and math.isfinite(high)):
            continue
        if whole:  # Only the first bucket holds its lower edge.
            low, high = low // 1 + bool(joined), high // 1
        if joined and joined[-1][1] == high:
            low, _, earlier = joined.pop()
            count += earlier
        joined.append((low, high, count))
    return joined


def _stored(numbers: Any, kind: int) -> Sequence[Any]:
    return next((found.buckets for found in numbers.histograms if found.type == kind), [])
