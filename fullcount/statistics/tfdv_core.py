"""TFDV's compiled core, loaded by its path: importing the package would load TensorFlow and Beam.

The tests hold these calls to TFDV's own functions.
"""

import copy
import importlib.util
import math
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from tensorflow_metadata.proto.v0 import anomalies_pb2, schema_pb2
from tensorflow_metadata.proto.v0.statistics_pb2 import DatasetFeatureStatistics

_NAME = "tensorflow_data_validation.pywrap.tensorflow_data_validation_extension"
# TFDV's default: a text column with more distinct values gets no list of them.
_MAX_DOMAIN_SIZE = 100
_FEATURES_AT_ONCE = 100
_COMPARATORS = ("skew_comparator", "drift_comparator")


def _load() -> Any:
    if _NAME not in sys.modules:
        package: Any = importlib.util.find_spec(_NAME.partition(".")[0])
        spec: Any = PathFinder.find_spec(_NAME, [str(Path(package.origin).with_name("pywrap"))])
        sys.modules[_NAME] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[_NAME])
    return sys.modules[_NAME].validation


_core = _load()


def infer_schema(splits: Sequence[Any]) -> schema_pb2.Schema:
    """From the first split's statistics, relaxed to fit the others', as stock SchemaGen does.

    A split without rows is left out, since TFDV would take it for every feature having gone.
    """
    first, *others = [s for s in splits if s.datasets[0].num_examples] or splits
    schema = schema_pb2.Schema.FromString(
        _core.InferSchema(*_dealt(first, [schema_pb2.Schema()]), _MAX_DOMAIN_SIZE, True)
    )
    if hasattr(schema, "generate_legacy_feature_spec"):
        schema.generate_legacy_feature_spec = False
    for other in others:
        schema.ParseFromString(
            _core.UpdateSchema(
                schema.SerializeToString(), *_dealt(other, [schema]), _MAX_DOMAIN_SIZE
            )
        )
    _keep_in_use(schema)
    return schema


def _keep_in_use(schema: schema_pb2.Schema) -> None:
    """TFDV retires a column that is empty in one split, which would let `test` steer training.

    It becomes optional instead, and its absence stays an anomaly.
    """
    for feature in schema.feature:
        if feature.lifecycle_stage == schema_pb2.DEPRECATED:
            feature.ClearField("lifecycle_stage")
            feature.presence.ClearField("min_fraction")
            if feature.HasField("shape"):
                size = math.prod(own.size for own in feature.shape.dim)
                feature.value_count.min = feature.value_count.max = size


def validate(statistics: Any, schema: Any, previous: Any = None, serving: Any = None) -> Any:
    """The Anomalies, with drift from `previous` and skew from `serving` if they are given."""
    parts, anomalies = _parts(schema), anomalies_pb2.Anomalies()
    sides = [
        [b""] * len(parts) if given is None else _dealt(given, parts)
        for given in (statistics, previous, serving)
    ]
    for part, own, *compared in zip(parts, *sides, strict=True):
        # Left empty: the environment, the previous version, the needed features and the config.
        found = _core.ValidateFeatureStatistics(
            own, part.SerializeToString(), b"", *compared, b"", b"", b"", False
        )
        anomalies.MergeFromString(found)
    if len(parts) > 1:
        anomalies.baseline.CopyFrom(schema)
    return anomalies


def _parts(schema: Any) -> list[Any]:
    """TFDV's time grows with the square of the features, so it gets some of them at a time."""
    if schema.sparse_feature or schema.weighted_feature or schema.HasField("dataset_constraints"):
        return [schema]
    parts, rest = [], copy.deepcopy(schema)
    rest.ClearField("feature")
    for start in range(0, len(schema.feature) or 1, _FEATURES_AT_ONCE):
        parts.append(copy.deepcopy(rest))
        parts[-1].feature.extend(schema.feature[start : start + _FEATURES_AT_ONCE])
    return parts


def _dealt(statistics: Any, schemas: Sequence[Any]) -> list[bytes]:
    """Each schema's features, in the slice of all rows. The first also gets those that none has.

    TFDV's time also follows the values that are listed. It needs none of a feature whose schema
    says nothing of them, and of a new one only enough to see that they are too many for a domain.
    """
    whole = statistics.datasets[0]
    counts = {key: getattr(whole, key) for key in ("name", "num_examples", "weighted_num_examples")}
    datasets = [DatasetFeatureStatistics(**counts) for _ in schemas]
    known = {f.name: (own, f) for own, s in zip(datasets, schemas, strict=True) for f in s.feature}
    for feature in whole.features:
        dataset, expected = known.get(feature.path.step[0], (datasets[0], None))
        dataset.features.add().CopyFrom(feature)
        if feature.HasField("string_stats") and not (expected and _constrains_values(expected)):
            buckets = dataset.features[-1].string_stats.rank_histogram.buckets
            del buckets[0 if expected else _MAX_DOMAIN_SIZE + 1 :]
    return [dataset.SerializeToString() for dataset in datasets]


def _constrains_values(feature: Any) -> bool:
    return bool(feature.WhichOneof("domain_info")) or any(map(feature.HasField, _COMPARATORS))
