"""Findings from TFDV's anomalies and from distances between distributions."""

from collections.abc import Iterator
from typing import Any

from tensorflow_metadata.proto.v0 import anomalies_pb2, schema_pb2

from fullcount.validation.buckets import distribution_gap
from fullcount.validation.findings import Finding
from fullcount.validation.tfdv_core import validate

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
    schema = schema_pb2.Schema.FromString(schema.SerializeToString())
    own, theirs = _numeric_features(train), _numeric_features(other)
    for feature in (f for f in schema.feature if not f.HasField(f"{kind}_comparator")):
        if feature.name in own and feature.name in theirs:
            gap = distribution_gap(own[feature.name], theirs[feature.name])
            yield feature.name, "gap between the cumulative distributions", gap, threshold
        elif feature.type == schema_pb2.BYTES:
            getattr(feature, f"{kind}_comparator").infinity_norm.threshold = threshold
    role = {"serving" if kind == "skew" else "previous": other}
    for info in validate(train, schema, **role).drift_skew_info:
        for measured in getattr(info, f"{kind}_measurements"):
            distance = _DISTANCES.get(measured.type, "distance")
            yield ".".join(info.path.step), distance, measured.value, measured.threshold


def _numeric_features(statistics: Any) -> dict[str, Any]:
    features = statistics.datasets[0].features
    return {".".join(f.path.step): f.num_stats for f in features if f.HasField("num_stats")}
