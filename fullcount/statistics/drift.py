"""A numeric feature's stored buckets, and a distance between two distributions.

TFDV's distance moves equal-width buckets to shared edges. One outlier then shows skew that is
not there.

Findings from TFDV's anomalies and from distances between distributions.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, repeat
from typing import Any

import numpy as np
from tensorflow_metadata.proto.v0 import anomalies_pb2, schema_pb2
from tensorflow_metadata.proto.v0.statistics_pb2 import Histogram

from fullcount.statistics.anomalies import validate
from fullcount.statistics.files import is_in_use
from fullcount.statistics.findings import Finding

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


_MEASUREMENT = anomalies_pb2.DriftSkewInfo.Measurement
_DISTANCES = {
    _MEASUREMENT.L_INFTY: "largest difference in a value's share",
    _MEASUREMENT.JENSEN_SHANNON_DIVERGENCE: "Jensen-Shannon divergence",
}
_COMPARED_WITH = {"skew": "the train split", "drift": "the previous run"}


def anomalies_in(anomalies: Any, split: str) -> Iterator[Finding]:
    if anomalies.HasField("dataset_anomaly_info"):
        yield Finding("anomaly", split, None, anomalies.dataset_anomaly_info.description)
    for _, info in sorted(anomalies.anomaly_info.items()):
        yield Finding("anomaly", split, ".".join(info.path.step), info.description.strip())


def shifts_between(
    train: Any, other: Any, schema: Any, kind: str, split: str, threshold: float
) -> Iterator[Finding]:
    """Columns whose distribution in `other` is further from that in `train` than `threshold`.

    A feature's own `skew_comparator` or `drift_comparator` in the schema takes its place.
    """
    if not (train.datasets[0].num_examples and other.datasets[0].num_examples):
        return
    distances = sorted(_distances(train, other, schema, kind, threshold))
    for feature, distance, value, limit in distances:
        if value > limit:
            description = (
                f"differs from {_COMPARED_WITH[kind]} by {value:.3g} ({distance}); the limit is "
                f"{limit:g}."
            )
            yield Finding(kind, split, feature, description, value, limit)


def _distances(
    train: Any, other: Any, schema: Any, kind: str, threshold: float
) -> Iterator[tuple[str, str, float, float]]:
    """Each feature's name, the kind of distance, its value and its limit."""
    own, theirs = _features(train), _features(other)
    usual = [feature for feature in schema.feature if not feature.HasField(f"{kind}_comparator")]
    for feature in (f for f in usual if is_in_use(f) and f.name in own and f.name in theirs):
        first, second = own[feature.name], theirs[feature.name]
        if first.HasField("num_stats") and second.HasField("num_stats"):
            gap = distribution_gap(first.num_stats, second.num_stats)
            yield feature.name, "gap between the cumulative distributions", gap, threshold
        elif feature.type == schema_pb2.BYTES:
            yield (
                feature.name,
                _DISTANCES[_MEASUREMENT.L_INFTY],
                _share_gap(first, second),
                threshold,
            )
    if len(usual) == len(schema.feature):
        return
    role = {"serving" if kind == "skew" else "previous": other}
    for info in validate(train, schema, **role).drift_skew_info:
        for measured in getattr(info, f"{kind}_measurements"):
            distance = _DISTANCES.get(measured.type, "distance")
            yield ".".join(info.path.step), distance, measured.value, measured.threshold


def _share_gap(*features: Any) -> float:
    """TFDV's L-infinity distance, for which TFDV would validate every feature again."""
    own, theirs = (
        {bucket.label: bucket.sample_count for bucket in f.string_stats.rank_histogram.buckets}
        for f in features
    )
    labels = list(own | theirs)
    counts = np.array([list(map(side.get, labels, repeat(0))) for side in (own, theirs)], float)
    shares = counts / counts.sum(axis=1, keepdims=True).clip(1)
    return float(np.abs(shares[0] - shares[1]).max(initial=0))


def _features(statistics: Any) -> dict[str, Any]:
    return {".".join(feature.path.step): feature for feature in statistics.datasets[0].features}
