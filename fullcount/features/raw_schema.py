"""The raw schema, for rows whose columns are converted before they are transformed."""

from collections.abc import Collection
from dataclasses import replace

from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount.readers.readings import Reading, Readings


def fitted_to(schema: schema_pb2.Schema, readings: Readings) -> schema_pb2.Schema:
    """A copy. The statistics that it was inferred from saw the columns as they are stored."""
    fitted = schema_pb2.Schema.FromString(schema.SerializeToString())
    for feature in fitted.feature:
        reading = readings.get(feature.name, Reading())
        is_filled = reading.has_gaps and reading.fills_gaps
        if (
            feature.type == schema_pb2.INT
            and reading.type == "float"
            and (is_filled or reading.is_huge)
        ):
            feature.type = schema_pb2.FLOAT
            feature.ClearField("int_domain")
        if is_filled and len(feature.shape.dim) == 1:
            feature.shape.dim[0].size = reading.width
        elif is_filled and feature.HasField("value_count"):
            feature.value_count.min = feature.value_count.max = reading.width
    return fitted


def holds_one_value(feature: schema_pb2.Feature) -> bool:
    if feature.HasField("shape"):
        return all(dimension.size == 1 for dimension in feature.shape.dim)
    return feature.value_count.max == 1


def for_plans(readings: Readings) -> dict[str, Reading]:
    """Each value in one spelling, and as a float where int64 could not hold it."""

    def converted(reading: Reading) -> Reading:
        kind = "float" if reading.is_huge else reading.type
        fills = bool(reading.width) and kind in ("float", "string")
        return replace(reading, type=kind, respells=True, fills_gaps=fills)

    return {name: converted(own) for name, own in readings.items()}


def allowing_gaps(schema: schema_pb2.Schema, scalars: Collection[str]) -> schema_pb2.Schema:
    """A copy for a graph, since new data may have gaps in a column that had none in training."""
    relaxed = schema_pb2.Schema.FromString(schema.SerializeToString())
    relaxed.ClearField("represent_variable_length_as_ragged")
    for feature in (feature for feature in relaxed.feature if feature.name in scalars):
        feature.value_count.min = feature.value_count.max = 1
        feature.presence.ClearField("min_fraction")
    return relaxed
