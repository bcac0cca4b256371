"""Infers a schema from statistics, as stock SchemaGen does with TFDV."""

import math
from collections.abc import Sequence
from itertools import chain, count
from typing import Any

from tensorflow_metadata.proto.v0 import schema_pb2
from tensorflow_metadata.proto.v0.anomalies_pb2 import AnomalyInfo

from fullcount.statistics.anomalies import check_feature, is_required
from fullcount.statistics.feature_view import (
    FeatureView,
    feature_views,
    integer_bounds,
    is_int64,
    non_integers,
    serialized_path,
)

# TFDV's default: a text column with more distinct values gets no list of them.
_MAX_DOMAIN_SIZE = 100
_TRUE_VALUES = {"TRUE", "true", "SET", "set", "1", ""}
_FALSE_VALUES = {"FALSE", "false", "CLEAR", "clear", "0"}


def infer_schema(splits: Sequence[Any]) -> schema_pb2.Schema:
    """From the first split's statistics, relaxed to fit the others'.

    It departs from TFDV in two ways. A split without rows is left out, since TFDV would take it
    for every feature having gone. And where a column is empty or of another type in one split,
    TFDV deprecates it, which would let `test` steer training. Here it becomes optional instead,
    and its absence stays an anomaly.
    """
    schema = schema_pb2.Schema()
    features: dict[str, schema_pb2.Feature] = {}
    domains: dict[str, schema_pb2.StringDomain] = {}
    mismatched: set[str] = set()
    with_rows = [statistics for statistics in splits if statistics.datasets[0].num_examples]
    for position, statistics in enumerate(with_rows or splits):
        views = feature_views(statistics)
        mismatched |= {n for n, f in features.items() if n not in views and is_required(f)}
        for name, view in views.items():
            if name not in features:
                features[name] = schema.feature.add(name=name, type=view.type)
                _infer_presence_and_shape(features[name], view, is_in_first=not position)
                _infer_domain(features[name], view, domains)
            elif name not in mismatched and not _relax(features[name], view, domains):
                mismatched.add(name)
    for name in mismatched:
        _make_optional(features[name])
    schema.string_domain.extend(domains.values())
    return schema


def _infer_presence_and_shape(
    feature: schema_pb2.Feature, view: FeatureView, is_in_first: bool
) -> None:
    common = view.common
    feature.presence.min_count = min(common.num_non_missing, 1)
    if common.num_non_missing and not common.num_missing:
        feature.presence.min_fraction = 1.0
    if view.fixed_length and is_in_first:
        feature.shape.dim.add(size=view.fixed_length)
    elif common.min_num_values == common.max_num_values > 0:
        feature.value_count.min = feature.value_count.max = common.min_num_values
    elif common.min_num_values:
        feature.value_count.min = 1


def _infer_domain(feature: schema_pb2.Feature, view: FeatureView, domains: dict[str, Any]) -> None:
    numbers, strings = view.proto.num_stats, view.proto.string_stats
    if view.type == schema_pb2.INT and numbers.min >= 0 and numbers.max == 1:
        feature.bool_domain.SetInParent()
    buckets = strings.rank_histogram.buckets
    if not buckets or strings.invalid_utf8_count:
        return
    is_text = view.type == schema_pb2.BYTES
    values = set(view.values()) if len(buckets) <= _MAX_DOMAIN_SIZE else set()
    true, false = values & _TRUE_VALUES, values & _FALSE_VALUES
    if is_text and values and len(true) <= 1 and len(false) <= 1 and values == true | false:
        domain = schema_pb2.BoolDomain(
            true_value=min(true, default=None), false_value=min(false, default=None)
        )
        feature.bool_domain.CopyFrom(domain)
    elif is_text and is_int64(buckets[0].label) and not non_integers(view.values()):
        feature.int_domain.SetInParent()
    elif values:
        path = serialized_path(feature.name)
        names = chain([path], (f"{path}{number}" for number in count(2)))
        feature.domain = next(name for name in names if name not in domains)
        domains[feature.domain] = schema_pb2.StringDomain(name=feature.domain, value=sorted(values))


def _relax(feature: schema_pb2.Feature, view: FeatureView, domains: dict[str, Any]) -> bool:
    """Loosens each constraint that the split breaks. False if it is empty or of another type."""
    fits, common = True, view.common
    for reason in list(check_feature(feature, view, domains)):
        match reason.type:
            case AnomalyInfo.FEATURE_TYPE_NOT_PRESENT | AnomalyInfo.UNEXPECTED_DATA_TYPE:
                fits = False
            case AnomalyInfo.FEATURE_TYPE_LOW_FRACTION_PRESENT:
                feature.presence.min_fraction = view.fraction_present
            case AnomalyInfo.INVALID_FEATURE_SHAPE:
                feature.ClearField("shape")
            case AnomalyInfo.FEATURE_TYPE_LOW_NUMBER_VALUES if common.min_num_values:
                feature.value_count.min = common.min_num_values
            case AnomalyInfo.FEATURE_TYPE_LOW_NUMBER_VALUES:
                feature.value_count.ClearField("min")
            case AnomalyInfo.FEATURE_TYPE_HIGH_NUMBER_VALUES:
                feature.value_count.max = common.max_num_values
            case AnomalyInfo.ENUM_TYPE_UNEXPECTED_STRING_VALUES:
                values = domains[feature.domain].value
                values.extend(sorted(set(view.values()).difference(values)))
            case AnomalyInfo.BOOL_TYPE_SMALL_INT | AnomalyInfo.BOOL_TYPE_BIG_INT:
                feature.int_domain.min, feature.int_domain.max = integer_bounds(view)
            case AnomalyInfo.INT_TYPE_SMALL_INT:
                feature.int_domain.min = integer_bounds(view)[0]
            case AnomalyInfo.INT_TYPE_BIG_INT:
                feature.int_domain.max = integer_bounds(view)[1]
            case _:  # The values do not belong in this kind of domain at all.
                domains.pop(feature.domain, None)
                feature.ClearField("domain_info")
    return fits


def _make_optional(feature: schema_pb2.Feature) -> None:
    feature.presence.ClearField("min_fraction")
    if feature.HasField("shape"):
        size = math.prod(dim.size for dim in feature.shape.dim)
        feature.value_count.min = feature.value_count.max = size
