"""Findings from TFDV's anomalies and its distances between distributions."""

from collections.abc import Iterator
from typing import Any

import tensorflow_data_validation as tfdv
from tensorflow_metadata.proto.v0 import anomalies_pb2, schema_pb2

from fullcount.validation.findings import Finding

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
    schema = schema_pb2.Schema.FromString(schema.SerializeToString())
    for feature in schema.feature:
        if not feature.HasField(f"{kind}_comparator"):
            comparator = getattr(feature, f"{kind}_comparator")
            if feature.type == schema_pb2.BYTES or feature.int_domain.is_categorical:
                comparator.infinity_norm.threshold = threshold
            else:
                comparator.jensen_shannon_divergence.threshold = threshold
    role = {"serving_statistics" if kind == "skew" else "previous_statistics": other}
    for info in tfdv.validate_statistics(train, schema, **role).drift_skew_info:
        for measured in getattr(info, f"{kind}_measurements"):
            if measured.value > measured.threshold:
                description = (
                    f"differs from {_COMPARED_WITH[kind]} by {measured.value:.3g} "
                    f"({_DISTANCES.get(measured.type, 'distance')}); the limit is "
                    f"{measured.threshold:g}."
                )
                feature = ".".join(info.path.step)
                yield Finding(kind, split, feature, description, measured.value, measured.threshold)
