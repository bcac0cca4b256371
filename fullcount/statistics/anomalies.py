"""Validates statistics against a schema. The result is TFDV's Anomalies proto, in TFDV's words."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tensorflow_metadata.proto.v0 import schema_pb2
from tensorflow_metadata.proto.v0.anomalies_pb2 import Anomalies, AnomalyInfo, DriftSkewInfo
from tensorflow_metadata.proto.v0.statistics_pb2 import CommonStatistics, Histogram

from fullcount.statistics import distances
from fullcount.statistics.constraints import domain_of, global_domains, is_validated, paired_columns
from fullcount.statistics.domains import Reason, check_domain
from fullcount.statistics.feature_view import FeatureView, feature_views, serialized_path

# What TFDV calls the validated data and the data that it is compared with.
_SIDES = {"drift": ("current", "previous"), "skew": ("training", "serving")}
_DISTANCE_FIELDS = ("infinity_norm", "normalized_abs_difference", "jensen_shannon_divergence")
_DROPPED = "Column dropped"
_NEW_COLUMN = Reason(
    AnomalyInfo.SCHEMA_NEW_COLUMN, "New column", "New column (column in data but not in schema)"
)
_MISSING_COLUMN = Reason(
    AnomalyInfo.SCHEMA_MISSING_COLUMN, _DROPPED, "Column is completely missing"
)


def validate(
    statistics: Any,
    schema: schema_pb2.Schema,
    previous: Any = None,
    serving: Any = None,
    environment: str | None = None,
) -> Anomalies:
    """The anomalies, with drift from `previous` and skew from `serving` if they are given.

    The schema must be one in which `constraints.uncheckable` finds nothing.
    """
    anomalies = Anomalies(baseline=schema)
    _record(anomalies.dataset_anomaly_info, _check_rows(schema, statistics, previous))
    if not statistics.datasets[0].num_examples:
        anomalies.data_missing = True
        return anomalies
    anomalies.anomaly_name_format = Anomalies.SERIALIZED_PATH
    views, domains = feature_views(statistics), global_domains(schema)
    sides = {"drift": previous, "skew": serving}
    controls = {kind: feature_views(side) for kind, side in sides.items() if side is not None}
    reasons = {name: [_NEW_COLUMN] for name in views.keys() - {f.name for f in schema.feature}}
    for feature in sorted(filter(is_validated, schema.feature), key=lambda f: f.name):
        name, excluded_from = feature.name, _excluded_from(environment, feature, schema)
        if (view := views.get(name)) is None:
            reasons[name] = [_MISSING_COLUMN] if is_required(feature) and not excluded_from else []
            continue
        reasons[name] = list(check_feature(feature, view, domains, excluded_from))
        if controls and view.common.num_non_missing:
            info = DriftSkewInfo(path={"step": [name]})
            for kind, control in controls.items():
                reasons[name] += _compare(feature, kind, view, control.get(name), info)
            if info.drift_measurements or info.skew_measurements:
                anomalies.drift_skew_info.append(info)
    for paired in filter(is_validated, [*schema.sparse_feature, *schema.weighted_feature]):
        reasons.setdefault(paired.name, []).extend(_check_paired(paired, views))
    for name in filter(reasons.get, sorted(reasons)):
        anomaly = anomalies.anomaly_info[serialized_path(name)]
        anomaly.path.step.append(name)
        _record(anomaly, reasons[name])
    return anomalies


def is_required(feature: schema_pb2.Feature) -> bool:
    return feature.presence.min_count > 0 or feature.presence.min_fraction > 0


def check_feature(
    feature: schema_pb2.Feature,
    view: FeatureView,
    domains: Mapping[str, Any],
    excluded_from: str | None = None,
) -> Iterator[Reason]:
    """`excluded_from` is the data's environment, if the feature should not be in it."""
    if not view.common.num_non_missing:
        if is_required(feature) and not excluded_from:
            description = "The feature was not present in any examples."
            yield Reason(AnomalyInfo.FEATURE_TYPE_NOT_PRESENT, _DROPPED, description)
        return
    if excluded_from:
        yield Reason(
            AnomalyInfo.SCHEMA_NEW_COLUMN,
            "Column missing in environment",
            f"New column {serialized_path(feature.name)} found in data but not in the environment "
            f"{excluded_from} in the schema.",
        )
    yield from _check_lengths(feature, view)
    yield from _check_presence(feature.presence, view)
    if view.type != feature.type:
        expected = schema_pb2.FeatureType.Name(feature.type)
        actual = view.proto.Type.Name(view.proto.type)
        description = f"Expected data of type: {expected} but got {actual}"
        yield Reason(AnomalyInfo.UNEXPECTED_DATA_TYPE, "Unexpected data type", description)
    if (domain := domain_of(feature, domains)) is not None:
        yield from check_domain(domain, view, feature.distribution_constraints.min_domain_mass)
    if feature.HasField("unique_constraints"):
        yield from _check_unique(feature.unique_constraints, view)


def _record(anomaly: AnomalyInfo, reasons: Iterable[Reason]) -> None:
    if not (reasons := list(reasons)):
        return
    for reason in reasons:
        anomaly.reason.add(**reason._asdict())
    anomaly.severity = AnomalyInfo.ERROR
    anomaly.short_description = "Multiple errors" if reasons[1:] else reasons[0].short_description
    anomaly.description = " ".join(reason.description for reason in reasons)


def _excluded_from(
    environment: str | None, feature: schema_pb2.Feature, schema: schema_pb2.Schema
) -> str | None:
    """The environment, unless the feature is in it."""
    if environment is None or environment in feature.in_environment:
        return None
    is_default = environment in schema.default_environment
    return None if is_default and environment not in feature.not_in_environment else environment


def _check_lengths(feature: schema_pb2.Feature, view: FeatureView) -> Iterator[Reason]:
    match feature.WhichOneof("shape_type"):
        case "value_count":
            yield from _check_value_count(feature.value_count, view, "")
        case "value_counts" if len(feature.value_counts.value_count) == 1:
            limits = feature.value_counts.value_count[0]
            yield from _check_value_count(limits, view, " at nestedness level 0")
        case "value_counts":
            yield Reason(
                AnomalyInfo.VALUE_NESTEDNESS_MISMATCH,
                "Mismatched value nest level",
                "The values have a different nest level than expected. Value counts will not be "
                "checked.",
            )
        case "shape" if view.fixed_length != math.prod(dim.size for dim in feature.shape.dim):
            description = (
                f"The feature has fixed value length {view.fixed_length} but it's not compatible "
                "with the specified shape."
                if view.fixed_length
                else "The feature has a shape, but it's not always present (if the feature is "
                "nested, then it should always be present at each nested level) or its value "
                "lengths vary."
            )
            yield Reason(AnomalyInfo.INVALID_FEATURE_SHAPE, "Feature shape dropped", description)


def _check_value_count(limits: Any, view: FeatureView, level: str) -> Iterator[Reason]:
    if view.common.min_num_values < limits.min:
        description = f"Some examples have fewer values than expected{level}."
        yield Reason(AnomalyInfo.FEATURE_TYPE_LOW_NUMBER_VALUES, "Missing values", description)
    if limits.HasField("max") and view.common.max_num_values > limits.max:
        description = f"Some examples have more values than expected{level}."
        yield Reason(AnomalyInfo.FEATURE_TYPE_HIGH_NUMBER_VALUES, "Superfluous values", description)


def _check_presence(presence: Any, view: FeatureView) -> Iterator[Reason]:
    fewer = "The feature was present in fewer examples than expected: minimum"
    if (present := view.common.num_non_missing) < presence.min_count:
        description = f"{fewer} count = {presence.min_count}, actual = {present}"
        yield Reason(AnomalyInfo.FEATURE_TYPE_LOW_NUMBER_PRESENT, _DROPPED, description)
    if (fraction := view.fraction_present) < presence.min_fraction:
        description = f"{fewer} fraction = {presence.min_fraction:f}, actual = {fraction:f}"
        yield Reason(AnomalyInfo.FEATURE_TYPE_LOW_FRACTION_PRESENT, _DROPPED, description)


def _check_unique(limits: Any, view: FeatureView) -> Iterator[Reason]:
    unique = view.proto.string_stats.unique
    if not view.proto.HasField("string_stats"):
        yield Reason(
            AnomalyInfo.FEATURE_TYPE_NO_UNIQUE,
            "No unique values",
            "UniqueConstraints specified for the feature, but unique values were not counted "
            "(i.e., feature is not string or categorical).",
        )
        return
    if unique < limits.min:
        description = f"Expected at least {limits.min} unique values but found only {unique}."
        yield Reason(
            AnomalyInfo.FEATURE_TYPE_LOW_UNIQUE, "Low number of unique values", description
        )
    if limits.HasField("max") and unique > limits.max:
        description = f"Expected no more than {limits.max} unique values but found {unique}."
        yield Reason(
            AnomalyInfo.FEATURE_TYPE_HIGH_UNIQUE, "High number of unique values", description
        )


def _check_paired(feature: Any, views: Mapping[str, FeatureView]) -> Iterator[Reason]:
    """The columns of a sparse or weighted feature must have the same length in each row.

    Statistics of single columns can prove only some mismatches, and lower bounds of their counts.
    """
    is_sparse = isinstance(feature, schema_pb2.SparseFeature)
    kind, role = ("SPARSE", "index") if is_sparse else ("WEIGHTED", "weight")
    columns = paired_columns(feature)
    counts = [views[name].common if name in views else CommonStatistics() for name in columns]
    lengths = [(c.tot_num_values, c.max_num_values) for c in counts]
    rows = max(common.num_non_missing for common in counts)
    for position, (name, common) in enumerate(zip(columns, counts, strict=True)):
        part = role if position else "value"
        if missing := rows - common.num_non_missing:
            yield Reason(
                AnomalyInfo.Type.Value(f"{kind}_FEATURE_MISSING_{part.upper()}"),
                f"Missing {part} feature",
                f"Found at least {missing} examples missing {part} feature: {name}.",
            )
        if lengths[position] != lengths[0]:
            yield Reason(
                AnomalyInfo.Type.Value(f"{kind}_FEATURE_LENGTH_MISMATCH"),
                f"Length mismatch between value and {role} feature",
                f"Some examples have a different number of values in {name} than in {columns[0]}.",
            )


def _compare(
    feature: schema_pb2.Feature,
    kind: str,
    view: FeatureView,
    control: FeatureView | None,
    info: DriftSkewInfo,
) -> Iterator[Reason]:
    """Applies the feature's drift or skew comparator, and adds its measurements to `info`."""
    comparator, (side, control_side) = getattr(feature, f"{kind}_comparator"), _SIDES[kind]
    limits = {field: getattr(comparator, field) for field in _DISTANCE_FIELDS}
    limits = {field: limit for field, limit in limits.items() if limit.HasField("threshold")}
    if control is None:
        if limits:
            missing = f"{control_side} data missing", f"{control_side} data is missing."
            yield Reason(AnomalyInfo.COMPARATOR_CONTROL_DATA_MISSING, *missing)
        return
    for field, limit in limits.items():
        distance: float | None
        if field == "infinity_norm":
            code, name = "L_INFTY", "Linfty distance"
            distance, value = distances.l_infinity(view, control)
        elif field == "normalized_abs_difference":
            code, name = "NORMALIZED_ABSOLUTE_DIFFERENCE", "normalized absolute difference"
            distance, value = distances.normalized_difference(view, control)
        else:
            code, name = "JENSEN_SHANNON_DIVERGENCE", "approximate Jensen-Shannon divergence"
            by_quantiles = limit.source.type == schema_pb2.HistogramSelection.QUANTILES
            source = Histogram.QUANTILES if by_quantiles else Histogram.STANDARD
            distance, value = distances.jensen_shannon(view, control, source), None
        if distance is None:
            continue
        measurements = getattr(info, f"{kind}_measurements")
        measurements.add(type=code, value=distance, threshold=limit.threshold)
        if distance > limit.threshold:
            subject = f"{name} between {side} and {control_side}"
            where = (
                "" if value is None else f" The feature value with maximum difference is: {value}"
            )
            yield Reason(
                AnomalyInfo.Type.Value(f"COMPARATOR_{code}_HIGH"),
                f"High {subject}",
                f"The {subject} is {distance:g} (up to six significant digits), above the "
                f"threshold {limit.threshold:g}.{where}",
            )


def _check_rows(schema: schema_pb2.Schema, statistics: Any, previous: Any) -> Iterator[Reason]:
    limits, rows = schema.dataset_constraints, statistics.datasets[0].num_examples
    if previous is not None and rows and (previous_rows := previous.datasets[0].num_examples):
        yield from _check_row_ratio(limits.num_examples_drift_comparator, rows / previous_rows)
    if rows < limits.min_examples_count:
        description = f"The dataset has {rows:g} examples, which is fewer than expected."
        yield Reason(
            AnomalyInfo.DATASET_LOW_NUM_EXAMPLES, "Low num examples in dataset.", description
        )
    if limits.HasField("max_examples_count") and rows > limits.max_examples_count:
        description = f"The dataset has {rows:g} examples, which is more than expected."
        yield Reason(
            AnomalyInfo.DATASET_HIGH_NUM_EXAMPLES, "High num examples in dataset.", description
        )


def _check_row_ratio(limits: Any, ratio: float) -> Iterator[Reason]:
    subject = "num examples in current dataset versus the previous span."
    measured = (
        "The ratio of num examples in the current dataset versus the previous span is "
        f"{ratio:g} (up to six significant digits), which is"
    )
    if limits.HasField("max_fraction_threshold") and ratio > limits.max_fraction_threshold:
        description = f"{measured} above the threshold {limits.max_fraction_threshold:g}."
        yield Reason(AnomalyInfo.COMPARATOR_HIGH_NUM_EXAMPLES, f"High {subject}", description)
    if ratio < limits.min_fraction_threshold:
        description = f"{measured} below the threshold {limits.min_fraction_threshold:g}."
        yield Reason(AnomalyInfo.COMPARATOR_LOW_NUM_EXAMPLES, f"Low {subject}", description)
