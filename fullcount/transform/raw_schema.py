"""The raw schema for rows whose columns were converted on their way to TensorFlow."""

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
