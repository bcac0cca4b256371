"""A numeric feature's stored buckets, and a distance between two distributions.

TFDV's distance moves equal-width buckets to shared edges. One outlier then shows skew that is
not there.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from tensorflow_metadata.proto.v0.statistics_pb2 import Histogram

# The lowest and highest value that it can hold, and its count.
Bucket = tuple[float, float, float]


def distribution_gap(first: Any, other: Any) -> float:
    """The least that two splits' cumulative distributions must differ by, given their deciles."""
    own, theirs = (
        finite_buckets(numbers, Histogram.QUANTILES, False) for numbers in (first, other)
    )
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


def finite_buckets(numbers: Any, kind: int, whole: bool) -> list[Bucket]:
    """The finite buckets. Those that end on the same value, and so share its count, are joined."""
    joined: list[Bucket] = []
    for bucket in stored_buckets(numbers, kind):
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


def stored_buckets(numbers: Any, kind: int) -> Sequence[Any]:
    return next((found.buckets for found in numbers.histograms if found.type == kind), [])
