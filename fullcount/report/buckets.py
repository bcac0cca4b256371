"""Chooses which of a numeric feature's stored buckets to draw.

Each split keeps its own buckets. Moving them to shared edges would have to guess where in a bucket
its values lie, and would show skew that is not there.
"""

import math
from collections.abc import Sequence
from typing import Any

from tensorflow_metadata.proto.v0.statistics_pb2 import Histogram

from fullcount.validation.buckets import finite_buckets, stored_buckets

# When the middle 80% of the values spans less of the range, equal buckets would show one bar.
_LONG_TAILED = 0.12


def deciles(numbers: Any) -> list[float]:
    """The inner edges of a NumericStatistics' quantiles histogram."""
    return [bucket.high_value for bucket in stored_buckets(numbers, Histogram.QUANTILES)[:-1]]


def histograms(splits: Sequence[Any], whole: bool) -> dict[str, Any] | None:
    """Each split's `buckets`, their `range`, and the part of it to `show`. None without values."""
    buckets = [finite_buckets(numbers, Histogram.STANDARD, whole) for numbers in splits]
    if not any(buckets):
        return None
    start = low = min(own[0][0] for own in buckets if own)
    end = high = max(own[-1][1] for own in buckets if own)
    middle = next(filter(None, map(deciles, splits)), [low, high])
    first, last = middle[0], middle[-1]
    is_finite = all(math.isfinite(numbers.max - numbers.min) for numbers in splits)
    if is_finite and 0 < last - first < _LONG_TAILED * (high - low):
        buckets = [finite_buckets(numbers, Histogram.QUANTILES, whole) for numbers in splits]
        start, end = max(low, first - (last - first) / 4), min(high, last + (last - first) / 4)
    return {"buckets": buckets, "range": [low, high], "show": [start, end]}
