"""Turns anomalies, and distances between two splits' distributions, into findings.

The default distance for numbers is not TFDV's. That one moves equal-width buckets to shared edges,
so one outlier shows skew that is not there.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from tensorflow_metadata.proto.v0 import schema_pb2
from tensorflow_metadata.proto.v0.anomalies_pb2 import AnomalyInfo, DriftSkewInfo
from tensorflow_metadata.proto.v0.statistics_pb2 import Histogram

from fullcount.statistics.anomalies import validate
from fullcount.statistics.changes import changed_columns
from fullcount.statistics.distances import l_infinity
from fullcount.statistics.feature_view import FeatureView, feature_views
from fullcount.statistics.files import is_in_use
from fullcount.statistics.findings import DRIFT_THRESHOLD, Finding, Topic

# The lowest and highest value that it can hold, and its count.
Bucket = tuple[float, float, float]

_MEASUREMENT = DriftSkewInfo.Measurement
_DISTANCES = {
    _MEASUREMENT.L_INFTY: "largest difference in a value's share",
    _MEASUREMENT.JENSEN_SHANNON_DIVERGENCE: "Jensen-Shannon divergence",
    _MEASUREMENT.NORMALIZED_ABSOLUTE_DIFFERENCE: "largest difference in a value's count",
}
_COMPARED_WITH = {"skew": "the train split", "drift": "the previous run"}
_KOLMOGOROV_1_PERCENT = 1.63


def anomalies_in(anomalies: Any, split: str) -> Iterator[Finding]:
    if anomalies.HasField("dataset_anomaly_info"):
        yield Finding("anomaly", split, None, anomalies.dataset_anomaly_info.description)
    for _, info in sorted(anomalies.anomaly_info.items()):
        yield Finding("anomaly", split, ".".join(info.path.step), info.description.strip())


def shifts_between(
    train: Any,
    other: Any,
    schema: Any,
    kind: str,
    split: str,
    threshold: float,
    ignored: Collection[str] = (),
    contents: tuple[Mapping[str, str], Mapping[str, str]] = ({}, {}),
) -> list[Finding]:
    """Columns that changed between `train` and `other`, or moved further than `threshold`.

    `kind` is "skew" or "drift". A feature's comparator of that kind in the schema takes the place
    of the default distance, and applies even to a column in `ignored`. `contents` say what each
    side's columns hold, where that is known.
    """
    if not (train.datasets[0].num_examples and other.datasets[0].num_examples):
        return []
    findings = list(_by_comparators(train, other, schema, kind, split))
    train_views, other_views = feature_views(train), feature_views(other)
    now, before = (train_views, other_views) if kind == "drift" else (other_views, train_views)
    unused = {feature.name for feature in schema.feature if not is_in_use(feature)}
    unused |= {finding.feature for finding in findings if finding.value is None}
    changed = {
        name: Finding(kind, split, name, text, topic=topic)
        for name, topic, text in changed_columns(
            now, before, contents, _COMPARED_WITH[kind], ignored, threshold
        )
        if name not in unused
    }
    for feature in filter(is_in_use, schema.feature):
        first, second = (views.get(feature.name) for views in (train_views, other_views))
        if first is None or second is None:
            continue
        if (limit := _limit(feature, first, second, kind, threshold, ignored)) is None:
            continue
        distance, value = _distance(feature, first, second)
        if value <= limit:
            continue
        if change := changed.get(feature.name):
            changed[feature.name] = replace(change, value=value, threshold=limit)
        else:
            findings.append(_shift(kind, split, feature.name, distance, value, limit))
    return sorted([*findings, *changed.values()], key=lambda finding: finding.feature or "")


def _are_numbers(*views: FeatureView) -> bool:
    return all(view.proto.HasField("num_stats") for view in views)


def _limit(
    feature: Any,
    first: FeatureView,
    second: FeatureView,
    kind: str,
    threshold: float,
    ignored: Collection[str],
) -> float | None:
    """Of the default distance. None if that does not apply."""
    stated = getattr(feature, f"{kind}_comparator").infinity_norm
    if _are_numbers(first, second) and stated.HasField("threshold"):
        return stated.threshold
    if feature.name in ignored or feature.HasField(f"{kind}_comparator"):
        return None
    return max(threshold, _chance(first, second)) if threshold >= DRIFT_THRESHOLD else threshold


def _distance(feature: Any, first: FeatureView, second: FeatureView) -> tuple[str, float]:
    """The default distance's name and value, which is 0 where statistics cannot tell."""
    if _are_numbers(first, second):
        gap = distribution_gap(first.proto.num_stats, second.proto.num_stats)
        return "gap between the cumulative distributions", gap
    if feature.type != schema_pb2.BYTES or first.has_merged_values or second.has_merged_values:
        return "", 0
    return _DISTANCES[_MEASUREMENT.L_INFTY], l_infinity(first, second)[0]


def _chance(first: FeatureView, second: FeatureView) -> float:
    """The distance that two samples of one distribution seldom exceed."""
    variance = sum(1 / max(1, view.common.tot_num_values) for view in (first, second))
    return min(1.0, round(_KOLMOGOROV_1_PERCENT * math.sqrt(variance), 2))


def _by_comparators(
    train: Any, other: Any, schema: Any, kind: str, split: str
) -> Iterator[Finding]:
    compared = schema_pb2.Schema(
        feature=[feature for feature in schema.feature if feature.HasField(f"{kind}_comparator")]
    )
    row_limits = schema.dataset_constraints.num_examples_drift_comparator
    if not (compared.feature or row_limits.ListFields()):
        return
    compared.dataset_constraints.num_examples_drift_comparator.CopyFrom(row_limits)
    anomalies = validate(train, compared, **{"serving" if kind == "skew" else "previous": other})
    if anomalies.HasField("dataset_anomaly_info"):
        yield Finding(kind, split, None, anomalies.dataset_anomaly_info.description)
    for anomaly in anomalies.anomaly_info.values():
        if anomaly.reason[-1].type == AnomalyInfo.COMPARATOR_CONTROL_DATA_MISSING:
            lacking = "this split" if kind == "skew" else _COMPARED_WITH[kind]
            description = f"has a {kind}_comparator, but {lacking} lacks the column."
            yield Finding(kind, split, anomaly.path.step[0], description)
    for info in anomalies.drift_skew_info:
        for measured in getattr(info, f"{kind}_measurements"):
            if measured.value > measured.threshold:
                name, distance = info.path.step[0], _DISTANCES[measured.type]
                yield _shift(kind, split, name, distance, measured.value, measured.threshold)


def _shift(kind: str, split: str, name: str, distance: str, value: float, limit: float) -> Finding:
    description = (
        f"differs from {_COMPARED_WITH[kind]} by {value:.3g} ({distance}); the limit is {limit:g}."
    )
    return Finding(kind, split, name, description, value, limit, topic=Topic.VALUES)


def distribution_gap(first: Any, second: Any) -> float:
    """The least that two splits' cumulative distributions must differ by, given their deciles."""
    left, right = (finite_buckets(n, Histogram.QUANTILES, False) for n in (first, second))
    return max(_gap_at_edges(left, right), _gap_at_edges(right, left)) if left and right else 0


def _gap_at_edges(buckets: Sequence[Bucket], others: Sequence[Bucket]) -> float:
    """At each edge of `buckets` their share is exact, and that of `others` is within a bucket."""
    edges, shares = [high for _, high, _ in others], [0, *_cumulative(others), 1]
    gap = 0.0
    for (_, edge, _), share in zip(buckets, _cumulative(buckets), strict=True):
        least = shares[bisect_right(edges, edge)]
        most = shares[bisect_left(edges, edge) + 1] if edge >= others[0][0] else 0
        gap = max(gap, least - share, share - most)
    return gap


def _cumulative(buckets: Sequence[Bucket]) -> list[float]:
    counts = list(accumulate(count for _, _, count in buckets))
    return [count / (counts[-1] or 1) for count in counts]


def finite_buckets(numbers: Any, kind: int, is_integer: bool) -> list[Bucket]:
    """The finite buckets. Those that end on the same value, and so share its count, are joined."""
    joined: list[Bucket] = []
    for bucket in stored_buckets(numbers, kind):
        low, high, count = bucket.low_value, bucket.high_value, bucket.sample_count
        if not (math.isfinite(low) and math.isfinite(high)):
            continue
        if is_integer:  # Only the first bucket holds its lower edge.
            low, high = low // 1 + bool(joined), high // 1
        if joined and joined[-1][1] == high:
            low, _, earlier = joined.pop()
            count += earlier
        joined.append((low, high, count))
    return joined


def stored_buckets(numbers: Any, kind: int) -> Sequence[Any]:
    return next((h.buckets for h in numbers.histograms if h.type == kind), [])
