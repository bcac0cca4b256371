"""TFDV's two histograms, from a table of values instead of a sketch."""

from typing import Any

import numpy as np
from tensorflow_metadata.proto.v0.statistics_pb2 import Histogram

from fullcount.statistics.distribution import Distribution


def quantile_histogram(numbers: Distribution, buckets: int) -> Any:
    """Buckets of equal weight. Those that end on the same value share its weight."""
    histogram = Histogram(type=Histogram.QUANTILES)
    if not numbers.weight:
        return histogram
    edges, ranks = numbers.quantiles(buckets)
    run = edges[1:].searchsorted(edges[1:])
    weights = np.bincount(run, _steps(ranks[1:]))[run] / np.bincount(run)[run]
    _add_buckets(histogram, edges, weights)
    return histogram


def standard_histogram(numbers: Distribution, buckets: int) -> Any:
    """Buckets of equal width, each closed at the top, with the infinities in their own."""
    histogram = Histogram(type=Histogram.STANDARD)
    if numbers.minus_infinities:
        _add_buckets(histogram, np.full(2, -np.inf), np.array([numbers.minus_infinities]))
    if len(numbers.values):
        values = numbers.values.astype(np.float64)
        buckets = 1 if values[0] == values[-1] else buckets
        # Halved, so that the widest range of doubles does not overflow.
        edges = 2 * np.linspace(values[0] / 2, values[-1] / 2, buckets + 1)
        edges[[0, -1]] = values[[0, -1]]
        ranks = np.cumsum(numbers.weights)[values.searchsorted(edges[1:], "right").clip(1) - 1]
        _add_buckets(histogram, edges, _steps(ranks))
    if numbers.plus_infinities:
        _add_buckets(histogram, np.full(2, np.inf), np.array([numbers.plus_infinities]))
    return histogram


def _steps(ranks: np.ndarray) -> np.ndarray:
    return np.concatenate([ranks[:1], ranks[1:] - ranks[:-1]])


def _add_buckets(histogram: Any, edges: np.ndarray, weights: np.ndarray) -> None:
    for low, high, weight in zip(
        edges.tolist(), edges[1:].tolist(), weights.tolist(), strict=False
    ):
        histogram.buckets.add(low_value=low, high_value=high, sample_count=weight)
