"""Which of a schema's constraints validation can check, so that none is skipped in silence."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from google.protobuf.message import Message
from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount.errors import listing, quote
from fullcount.statistics.feature_view import feature_views

# The environment that a run's data is in, if the schema has one of this name.
TRAINING = "TRAINING"
_UNVALIDATED_STAGES = (
    schema_pb2.PLANNED,
    schema_pb2.ALPHA,
    schema_pb2.DEPRECATED,
    schema_pb2.DEBUG_ONLY,
    schema_pb2.DISABLED,
)
# By message, the fields that are checked or that only describe the data. Any other is refused,
# including one that a later tensorflow-metadata adds.
_KNOWN_FIELDS = {
    "Schema": "feature sparse_feature weighted_feature string_domain float_domain int_domain "
    "default_environment dataset_constraints represent_variable_length_as_ragged",
    "Feature": "name type deprecated lifecycle_stage in_environment not_in_environment presence "
    "shape value_count value_counts distribution_constraints unique_constraints skew_comparator "
    "drift_comparator domain string_domain int_domain float_domain bool_domain "
    "natural_language_domain image_domain audio_domain video_domain content_chunk_domain "
    "mid_domain url_domain time_domain time_of_day_domain",
    "FeaturePresence": "min_fraction min_count",
    "FixedShape": "dim",
    "Dim": "name size",
    "ValueCountList": "value_count",
    "ValueCount": "min max",
    "DistributionConstraints": "min_domain_mass",
    "UniqueConstraints": "min max",
    "StringDomain": "name value is_categorical",
    "IntDomain": "name min max is_categorical",
    "FloatDomain": "name min max disallow_nan disallow_inf is_categorical is_embedding "
    "embedding_type",
    "BoolDomain": "name true_value false_value",
    "NaturalLanguageDomain": "vocabulary",
    "TimeDomain": "string_format integer_format",
    "TimeOfDayDomain": "string_format integer_format",
    "FeatureComparator": "infinity_norm jensen_shannon_divergence normalized_abs_difference",
    "InfinityNorm": "threshold",
    "JensenShannonDivergence": "threshold source",
    "HistogramSelection": "type",
    "NormalizedAbsoluteDifference": "threshold",
    "SparseFeature": "name deprecated lifecycle_stage index_feature value_feature is_sorted",
    "IndexFeature": "name",
    "ValueFeature": "name",
    "WeightedFeature": "name lifecycle_stage feature weight_feature",
    "Path": "step",
    "DatasetConstraints": "min_examples_count max_examples_count num_examples_drift_comparator",
    "NumericValueComparator": "min_fraction_threshold max_fraction_threshold",
}
_KNOWN = {(message, name) for message, names in _KNOWN_FIELDS.items() for name in names.split()}
# Nothing inside these constrains the data.
_DESCRIPTIVE_FIELDS = ("annotation", "tensor_representation_group")
_FEATURE_FIELDS = ("feature", "sparse_feature", "weighted_feature")
_FLATTEN = "Nested fields are read as columns named `parent.child`; describe each as a feature."
_REMEDIES = {
    "struct_domain": _FLATTEN,
    "group_presence": "Use `presence`.",
    "embedding_dim": "Use the feature's `shape`.",
    "dense_shape": "Give each index feature an `int_domain`.",
    "num_examples_version_comparator": "Use `num_examples_drift_comparator`.",
}
# The types that each kind of domain can describe. Any other kind describes BYTES.
_DOMAIN_TYPES = {
    "BoolDomain": (schema_pb2.BYTES, schema_pb2.INT, schema_pb2.FLOAT),
    "IntDomain": (schema_pb2.BYTES, schema_pb2.INT),
    "FloatDomain": (schema_pb2.BYTES, schema_pb2.FLOAT),
    "NaturalLanguageDomain": (schema_pb2.BYTES, schema_pb2.INT),
    "TimeDomain": (schema_pb2.BYTES, schema_pb2.INT),
    "TimeOfDayDomain": (schema_pb2.BYTES, schema_pb2.INT),
}


def is_validated(feature: Any) -> bool:
    """For a plain, sparse or weighted feature."""
    is_deprecated = getattr(feature, "deprecated", False)
    return not is_deprecated and feature.lifecycle_stage not in _UNVALIDATED_STAGES


def global_domains(schema: schema_pb2.Schema) -> dict[str, Any]:
    """The domains that a feature's `domain` can name."""
    return {d.name: d for d in (*schema.float_domain, *schema.int_domain, *schema.string_domain)}


def domain_of(feature: schema_pb2.Feature, domains: Mapping[str, Any]) -> Any:
    kind = feature.WhichOneof("domain_info")
    return domains.get(feature.domain) if kind == "domain" else kind and getattr(feature, kind)


def paired_columns(feature: Any) -> list[str]:
    """A sparse or weighted feature's column of values, then those of its indices or weights."""
    if isinstance(feature, schema_pb2.SparseFeature):
        return [part.name for part in (feature.value_feature, *feature.index_feature)]
    return [".".join(path.step) for path in (feature.feature, feature.weight_feature)]


def uncheckable(schema: schema_pb2.Schema) -> Iterator[str]:
    """A line for each constraint that is malformed or cannot be checked, with its remedy."""
    yield from _unknown_fields(schema, "")
    domains = global_domains(schema)
    features = [*schema.feature, *schema.sparse_feature, *schema.weighted_feature]
    named = {
        "feature": list(filter(is_validated, features)),
        "domain": [*schema.string_domain, *schema.int_domain, *schema.float_domain],
    }
    for kind, entries in named.items():
        for name, count in Counter(entry.name for entry in entries).items():
            if count > 1:
                yield f"{kind} {quote(name)} is described {count} times. Keep one."
    for feature in named["feature"]:
        problems = list(_unknown_fields(feature, ""))
        if isinstance(feature, schema_pb2.Feature) and not problems:
            problems = [*_malformed_counts(feature), *_mismatched_to_type(feature, domains)]
        yield from (f"feature {quote(feature.name)}: {problem}" for problem in problems)


def partly_checked(schema: schema_pb2.Schema, statistics: Any) -> Iterator[str]:
    """A notice for each kind of constraint that these statistics cannot settle."""
    views, domains = feature_views(statistics), global_domains(schema)
    features = [f for f in schema.feature if is_validated(f) and f.name in views]
    stages = (schema_pb2.ALPHA, schema_pb2.DEBUG_ONLY)
    if names := [f.name for f in schema.feature if f.lifecycle_stage in stages]:
        yield f"{listing(names)}: ALPHA and DEBUG_ONLY features are not validated, as in TFDV."
    if TRAINING not in schema.default_environment and (
        names := [f.name for f in schema.feature if f.in_environment or f.not_in_environment]
    ):
        yield (
            f"{listing(names)}: their environments are not applied, since the schema has no "
            f'`default_environment: "{TRAINING}"`.'
        )
    times = (f for f in features if f.time_domain.ListFields() or f.time_of_day_domain.ListFields())
    if names := [feature.name for feature in times]:
        yield f"{listing(names)}: values are not checked against the time format, as in TFDV."
    numeric = (f for f in features if views[f.name].proto.HasField("num_stats"))
    if names := [
        f.name
        for f in numeric
        if any(c.HasField("infinity_norm") for c in (f.skew_comparator, f.drift_comparator))
    ]:
        yield (
            f"{listing(names)}: on numbers, `infinity_norm` limits the gap between the cumulative "
            "distributions."
        )
    cut = (feature for feature in features if views[feature.name].has_unlisted_values)
    if names := [f.name for f in cut if _limits_values(domain_of(f, domains))]:
        yield f"{listing(names)}: only the most frequent values are checked against the domain."
    for feature in filter(is_validated, [*schema.sparse_feature, *schema.weighted_feature]):
        columns = paired_columns(feature)
        if not all(name in views and views[name].fixed_length for name in columns):
            yield (
                f"{quote(feature.name)}: the lengths of {listing(columns)} are compared in total, "
                "not row by row."
            )
        if getattr(feature, "is_sorted", False):
            yield f"{quote(feature.name)}: `is_sorted` is not checked, as in TFDV."


def _limits_values(domain: Any) -> bool:
    if isinstance(domain, schema_pb2.IntDomain):  # An empty one is inferred, and limits little.
        return domain.HasField("min") or domain.HasField("max")
    return isinstance(domain, schema_pb2.StringDomain | schema_pb2.FloatDomain)


def _unknown_fields(message: Any, prefix: str) -> Iterator[str]:
    """A schema's features are left to the caller, which names them."""
    kind = message.DESCRIPTOR.name
    for field, value in message.ListFields():
        if field.name in _DESCRIPTIVE_FIELDS or (
            kind == "Schema" and field.name in _FEATURE_FIELDS
        ):
            continue
        if (kind, field.name) not in _KNOWN:
            remedy = _REMEDIES.get(field.name, "Remove it from the schema.")
            yield f"`{prefix}{field.name}` cannot be checked. {remedy}"
        elif field.message_type:
            for child in [value] if isinstance(value, Message) else value:
                yield from _unknown_fields(child, f"{prefix}{field.name}.")


def _malformed_counts(feature: schema_pb2.Feature) -> Iterator[str]:
    shares = {
        "presence.min_fraction": feature.presence.min_fraction,
        "distribution_constraints.min_domain_mass": (
            feature.distribution_constraints.min_domain_mass
        ),
    }
    for field, share in shares.items():
        if not 0 <= share <= 1:
            yield f"`{field}` is {share:g}. Give a number from 0 to 1."
    for limits in (feature.value_count, *feature.value_counts.value_count):
        if limits.min < 0 or (limits.HasField("max") and limits.max < limits.min):
            yield "`value_count` needs a `min` of 0 or more, and no `max` below it."
    if any(dim.size <= 0 for dim in feature.shape.dim):
        yield "`shape` needs sizes of 1 or more. Use `value_count` for lists that vary in length."


def _mismatched_to_type(feature: schema_pb2.Feature, domains: Mapping[str, Any]) -> Iterator[str]:
    if feature.type == schema_pb2.STRUCT:
        yield f"`type: STRUCT` cannot be checked. {_FLATTEN}"
        return
    if not (feature.HasField("name") and feature.type):
        yield "it needs a `name`, and a `type` of INT, FLOAT or BYTES."
        return
    field, domain = feature.WhichOneof("domain_info"), domain_of(feature, domains)
    type_name = schema_pb2.FeatureType.Name(feature.type)
    if field and domain is None:
        yield f"`domain` names {quote(feature.domain)}, which the schema lacks. Add that domain."
    elif field and feature.type not in _DOMAIN_TYPES.get(
        domain.DESCRIPTOR.name, [schema_pb2.BYTES]
    ):
        yield f"its `{field}` cannot describe the type {type_name}. Change one of them."
    elif feature.HasField("distribution_constraints") and not isinstance(
        domain, schema_pb2.StringDomain
    ):
        yield "`distribution_constraints` needs a string domain. Add one, or remove it."
    for name in ("skew_comparator", "drift_comparator"):
        for distance, _ in getattr(feature, name).ListFields():
            if feature.type != schema_pb2.BYTES and distance.name == "normalized_abs_difference":
                yield (
                    f"`{name}.{distance.name}` compares text, and is always 0 for the type "
                    f"{type_name}. Use `jensen_shannon_divergence`."
                )
