"""The distances between two features' distributions that a schema's comparators can limit."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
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
    if not (first.common.tot_num_values and second.common.tot_num_values):
        return None
    left, right = _histogram(first, source), _histogram(second, source)
    if left is None or right is None:
        _, counts = _aligned(first.counts, second.counts)
        if not counts.sum(axis=1).all():
            return None
    else:
        _, counts = _aligned(*_on_shared_edges(left, right))
        if not counts.sum(axis=1).all():
            return 1.0  # One side holds only NaN. TFDV would skip the comparison.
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


def _on_shared_edges(*histograms: Histogram) -> Iterator[dict[Any, float]]:
    """Each side's counts by interval, with a bucket's values spread evenly over its intervals.

    A threshold must mean what it does in TFDV. So infinities never match the other side's. Nor do
    NaNs, but they only count if both sides have the same edges.
    """
    ranges = (filter(_is_range, histogram.buckets) for histogram in histograms)
    left_edges, right_edges = (
        {edge for b in buckets for edge in (b.low_value, b.high_value)} for buckets in ranges
    )
    edges = sorted(left_edges | right_edges)
    for side, histogram in enumerate(histograms):
        counts: dict[Any, float] = defaultdict(float)
        counts[side] = histogram.num_nan if left_edges == right_edges else 0
        for bucket in histogram.buckets:
            low, high = bucket.low_value, bucket.high_value
            if _is_range(bucket):
                for start, end in pairwise(edges[edges.index(low) : edges.index(high) + 1]):
                    counts[start, end] += bucket.sample_count * (end - start) / (high - low)
            else:
                is_point = low == high and math.isfinite(low)
                counts[(low, high) if is_point else side] += bucket.sample_count
        yield counts


def _is_range(bucket: Any) -> bool:
    return -math.inf < bucket.low_value < bucket.high_value < math.inf
