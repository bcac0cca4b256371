"""The preprocessing_fn for a pipeline that has none: numbers as they are, text as indices."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
import tensorflow_transform as tft
from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount.errors import InputError, quote, require_known

# Keeps a column of identifiers from filling memory with its lookup table.
MAX_TOKENS = 100_000


@dataclass(frozen=True)
class DerivedFunction:
    """`schema` is the one to trace it with. `scalars` are the features of one value at most."""

    schema: schema_pb2.Schema
    scalars: Collection[str]
    label: str | None
    exclude: Collection[str]

    def __call__(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return {
            name: self._output(name, inputs[name], position)
            for position, name in enumerate(sorted(inputs))
            if name not in self.exclude
        }

    def _output(self, name: str, values: Any, position: int) -> Any:
        is_scalar = name in self.scalars and isinstance(values, tf.SparseTensor)
        if name == self.label:
            blank = {tf.string: "", tf.float32: np.nan, tf.int64: 0}[values.dtype]
            return _one_per_row(values, blank) if is_scalar else values
        if values.dtype != tf.string:
            return _one_per_row(tf.cast(values, tf.float32), np.nan) if is_scalar else values
        is_safe = re.fullmatch(r"\w{1,100}", name, re.ASCII)
        return tft.compute_and_apply_vocabulary(
            _one_per_row(values, "") if is_scalar else values,
            top_k=MAX_TOKENS,
            vocab_filename=name if is_safe else f"column-{position}",
        )


def derive_function(
    schema: schema_pb2.Schema,
    stored: pa.Schema | None,
    label: str | None,
    exclude: Sequence[str],
) -> DerivedFunction:
    """`stored` is the Arrow schema of the examples, where their format has one."""
    names = [feature.name for feature in schema.feature]
    for setting, name in [("label", label), *(("exclude", name) for name in exclude)]:
        if name is not None:
            require_known(name, names, f"{setting}: the data has no column {{}}")
    if label in exclude:
        raise InputError(f"exclude: {quote(str(label))} is the label. Take it off the list.")
    flat = {field.name for field in stored or () if not pa.types.is_nested(field.type)}
    relaxed = schema_pb2.Schema()
    relaxed.CopyFrom(schema)
    relaxed.ClearField("represent_variable_length_as_ragged")
    scalars = set()
    for feature in relaxed.feature:
        if feature.name in flat or _holds_one_value(feature):
            # New data may have gaps in a column that had none in training.
            feature.value_count.min = feature.value_count.max = 1
            feature.presence.ClearField("min_fraction")
            scalars.add(feature.name)
    return DerivedFunction(relaxed, scalars, label, set(exclude))


def _holds_one_value(feature: schema_pb2.Feature) -> bool:
    if feature.HasField("shape"):
        return all(dimension.size == 1 for dimension in feature.shape.dim)
    return feature.value_count.max == 1


def _one_per_row(values: tf.SparseTensor, blank: Any) -> tf.Tensor:
    return tf.raw_ops.SparseToDense(
        sparse_indices=values.indices[:, 0],
        output_shape=values.dense_shape[:1],
        sparse_values=values.values,
        default_value=tf.constant(blank, values.dtype),
    )
