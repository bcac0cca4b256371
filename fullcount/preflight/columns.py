"""What a sample says about the label and the other columns."""

from collections.abc import Sequence

import pyarrow as pa
from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount.errors import InputError, listing, notify, quote, suggestion
from fullcount.features.values import values_of
from fullcount.kernels.columns import is_present, list_parts, named_columns
from fullcount.preflight.sample import Sample
from fullcount.readers.feature_types import BYTES, feature_type
from fullcount.training.options import TreeOptions
from fullcount.training.target import LabelReader, Target, settle_target


def require_column(setting: str, name: str, known: Sequence[str]) -> None:
    if name not in known:
        same = [column for column in known if column.strip().casefold() == name.casefold()]
        hint = suggestion(same[0] if same else name, known)
        raise InputError(f"{setting}: the data has no column {quote(name)}. {hint}")


def sample_target(sample: Sample, options: TreeOptions) -> Target | None:
    """What the trees would predict. None if the sample, as of a sorted file, cannot tell."""
    name, reader = quote(options.label), LabelReader(options.label)
    if list_parts(sample.rows.column(options.label))[0].max() > 1:
        raise InputError(f"label {name} holds several values a row. Name a column with one.")
    labels = values_of(sample.rows, options.label)
    if pa.types.is_boolean(labels.type):  # As Transform writes them.
        labels = labels.cast(pa.int64())
    reader.read(labels.filter(pa.array(is_present(labels))))
    if len(reader.seen) < 2 and not sample.is_whole:
        notify(f"Label {name} does not vary in {sample.extent}, so it was not checked.")
        return None
    if not reader.seen:
        raise InputError(f"label {name} is missing in every row. Name another column.")
    return settle_target([reader], [], options)


def describe_target(target: Target) -> str:
    if not target.classes:
        return "regression"
    return f"classification into {listing(map(str, target.classes))}"


def sample_schema(sample: Sample) -> schema_pb2.Schema:
    """The types and shapes that SchemaGen would infer from these rows."""
    schema = schema_pb2.Schema()
    for name, column in named_columns(sample.rows).items():
        lengths = list_parts(column)[0]
        feature = schema.feature.add(name=name, type=(feature_type(column.type) or BYTES).code)
        if 0 < lengths.min() == lengths.max():
            feature.presence.min_fraction = 1
            feature.shape.dim.add(size=int(lengths[0]))
    return schema


def schema_problems(pinned: schema_pb2.Schema, sample: Sample) -> list[str]:
    """Where the sample's types or columns cannot be those of the schema."""
    found = {feature.name: feature for feature in sample_schema(sample).feature}
    name_of, problems = schema_pb2.FeatureType.Name, []
    for feature in pinned.feature:
        name, own = quote(feature.name), found.get(feature.name)
        if feature.deprecated or feature.not_in_environment or feature.in_environment:
            continue
        if own is None:
            if feature.HasField("shape"):
                problems.append(f"it requires {name}, which the data lacks. Remove the feature.")
        elif own.type != feature.type and len(list_parts(sample.rows.column(own.name))[1]):
            # Later rows may turn whole numbers into floats, or numbers into text.
            may_widen = own.type != schema_pb2.BYTES and feature.type != schema_pb2.INT
            if sample.is_whole or not may_widen:
                problems.append(
                    f"{name} is {name_of(feature.type)} there and {name_of(own.type)} in the data. "
                    "Correct the schema, or set `input.types`."
                )
    return problems
