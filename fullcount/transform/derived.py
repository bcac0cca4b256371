"""The preprocessing_fn for a pipeline that has none: numbers as they are, text as indices."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
import tensorflow_transform as tft
from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount.errors import InputError, quote, require_known
from fullcount.readers.readings import UNNAMED_INDEX, Reading, Readings, unused_indexes
from fullcount.transform.raw_schema import fitted_to

# Keeps a column of identifiers from filling memory with its lookup table.
MAX_TOKENS = 100_000
_LINE_BREAKS = {"\n": "\N{SYMBOL FOR LINE FEED}", "\r": "\N{SYMBOL FOR CARRIAGE RETURN}"}


@dataclass(frozen=True)
class DerivedFunction:
    """`schema` is the one to trace it with, and `readings` give the rows the form that it takes.

    Attributes:
        scalars: The features of one value at most.
        readings: None where the examples have none. Any text may then hold line breaks.
    """

    schema: schema_pb2.Schema
    scalars: Collection[str]
    label: str | None
    exclude: Collection[str]
    readings: Readings | None

    def __call__(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return {
            name: self._output(name, inputs[name], position)
            for position, name in enumerate(sorted(inputs))
            if name not in self.exclude
        }

    def _output(self, name: str, values: Any, position: int) -> Any:
        is_sparse, reading = isinstance(values, tf.SparseTensor), (self.readings or {}).get(name)
        is_scalar, is_text = is_sparse and name in self.scalars, values.dtype == tf.string
        if name == self.label:
            blank = {tf.string: "", tf.float32: np.nan, tf.int64: 0}[values.dtype]
            return _one_per_row(values, blank) if is_scalar else values
        if is_scalar:
            values = (
                _one_per_row(values, "")
                if is_text
                else _one_per_row(tf.cast(values, tf.float32), np.nan)
            )
        elif is_sparse and reading and reading.width:
            values = _of_width(values if is_text else tf.cast(values, tf.float32), reading.width)
        if not is_text:
            return values
        is_safe = re.fullmatch(r"\w{1,100}", name, re.ASCII)
        return tft.compute_and_apply_vocabulary(
            _on_one_line(values) if reading is None or reading.has_line_breaks else values,
            top_k=MAX_TOKENS,
            vocab_filename=name if is_safe else f"column-{position}",
        )


def derive_function(
    schema: schema_pb2.Schema,
    stored: pa.Schema | None,
    label: str | None,
    exclude: Sequence[str],
    readings: Readings | None = None,
) -> DerivedFunction:
    """`stored` is the Arrow schema of the examples, where their format has one."""
    names = [feature.name for feature in schema.feature]
    for setting, name in [("label", label), *(("exclude", name) for name in exclude)]:
        if name is not None and not UNNAMED_INDEX.fullmatch(name):
            require_known(name, names, f"{setting}: the data has no column {{}}")
    if label in exclude:
        raise InputError(f"exclude: {quote(str(label))} is the label. Take it off the list.")
    flat = {field.name for field in stored or () if not pa.types.is_nested(field.type)}
    readings = readings and {name: _for_trees(own) for name, own in readings.items()}
    relaxed = fitted_to(schema, readings or {})
    relaxed.ClearField("represent_variable_length_as_ragged")
    scalars = set()
    for feature in relaxed.feature:
        if feature.name in flat or _holds_one_value(feature):
            # New data may have gaps in a column that had none in training.
            feature.value_count.min = feature.value_count.max = 1
            feature.presence.ClearField("min_fraction")
            scalars.add(feature.name)
    left_out = {*exclude, *unused_indexes(readings or {}, [label, *exclude])}
    return DerivedFunction(relaxed, scalars, label, left_out, readings)


def _for_trees(reading: Reading) -> Reading:
    """Each value in one spelling, and as a float where int64 could not hold it."""
    kind = "float" if reading.is_huge else reading.type
    fills = bool(reading.width) and kind in ("float", "string")
    return replace(reading, type=kind, respells=True, fills_gaps=fills)


def _on_one_line(text: Any) -> Any:
    """A vocabulary file has a line for each token, so tf.Transform drops those with line breaks."""
    if isinstance(text, tf.SparseTensor):
        return text.with_values(_on_one_line(text.values))
    for line_break, symbol in _LINE_BREAKS.items():
        text = tf.strings.regex_replace(text, line_break, symbol)
    return text


def _of_width(values: tf.SparseTensor, width: int) -> tf.Tensor:
    shape = tf.stack([values.dense_shape[0], width])
    blank = "" if values.dtype == tf.string else np.nan
    dense = tf.sparse.to_dense(tf.SparseTensor(values.indices, values.values, shape), blank)
    return tf.ensure_shape(dense, [None, width])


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
