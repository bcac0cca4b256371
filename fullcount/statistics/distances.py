"""The distances between two features' distributions that a schema's comparators can limit."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise, repeat
from typing import Any

import numpy as np
from tensorflow_metadata.proto.v0.statistics_pb2 import Histogram

from fullcount.statistics.feature_view import FeatureView


def l_infinity(first: FeatureView, second: FeatureView) -> tuple[float, str]:
    """The largest difference in a value's share, and that value."""
    values, counts = _aligned(first.counts, second.counts)
    return _largest_difference(values, counts / counts.sum(axis=1, keepdims=True).clip(1))


def normalized_difference(first: FeatureView, second: FeatureView) -> tuple[float, str]:
    """The largest difference in a value's count, as a share of both totals, and that value."""
    values, counts = _aligned(first.counts, second.counts)
    return _largest_difference(values, counts / max(counts.sum(), 1))


def jensen_shannon(first: FeatureView, second: FeatureView, source: int) -> float | None:
    """In bits, from the `source` type of histogram. None if the two cannot be compared."""
    histograms = [_histogram(view, source) for view in (first, second)]
    if None in histograms:
        _, counts = _aligned(first.counts, second.counts)
    else:
        buckets = [bucket for histogram in histograms for bucket in histogram.buckets]
        edges = sorted({edge for b in buckets for edge in (b.low_value, b.high_value)})
        _, counts = _aligned(*(_rebucketed(histogram, edges) for histogram in histograms))
    if not counts.sum(axis=1).all():
        return None
    shares = counts / counts.sum(axis=1, keepdims=True)
    ratios = np.divide(shares, shares.mean(axis=0), out=np.ones_like(shares), where=shares > 0)
    return float((shares * np.log2(ratios)).sum() / 2)


def _aligned(first: Mapping[Any, float], second: Mapping[Any, float]) -> tuple[list[Any], Any]:
    """All keys, and a row of counts for each side."""
    keys = list({**first, **second})
    return keys, np.array([list(map(side.get, keys, repeat(0))) for side in (first, second)], float)


def _largest_difference(values: Sequence[str], shares: np.ndarray) -> tuple[float, str]:
    differences = np.abs(shares[0] - shares[1])
    largest = float(differences.max(initial=0))
    tied = np.flatnonzero(differences == largest).tolist()
    return largest, max(map(values.__getitem__, tied), default="")


def _histogram(view: FeatureView, source: int) -> Any:
    return next((h for h in view.proto.num_stats.histograms if h.type == source), None)


def _rebucketed(histogram: Histogram, edges: Sequence[float]) -> Mapping[Any, float]:
    """Counts by interval between `edges`, taking values to be spread evenly in each bucket."""
    counts: Counter[Any] = Counter(nan=histogram.num_nan)
    for bucket in histogram.buckets:
        low, high = bucket.low_value, bucket.high_value
        if low == high or math.isinf(high - low):
            counts[low, high] += bucket.sample_count
            continue
        for start, end in pairwise(edges[edges.index(low) : edges.index(high) + 1]):
            counts[start, end] += bucket.sample_count * (end - start) / (high - low)
    return counts
