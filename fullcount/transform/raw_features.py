"""The tensors a preprocessing_fn receives, and how Arrow columns become them."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf
from tensorflow_metadata.proto.v0 import schema_pb2
from tfx_bsl.coders.example_coder import ExamplesToRecordBatchDecoder
from tfx_bsl.tfxio import tensor_representation_util as representation_util
from tfx_bsl.tfxio.tensor_adapter import TensorAdapter, TensorAdapterConfig

from fullcount.errors import InputError, quote
from fullcount.formats import to_tfx_batch
from fullcount.transform.strings import strings_to_tensor


class RawFeatures:
    """The features of a schema, typed exactly as stock Transform types them."""

    def __init__(self, schema: schema_pb2.Schema) -> None:
        self.schema = schema
        try:
            self.representations = representation_util.InferTensorRepresentationsFromMixedSchema(
                schema
            )
            self._types = ExamplesToRecordBatchDecoder(schema.SerializeToString()).ArrowSchema()
            adapter = TensorAdapter(TensorAdapterConfig(self._types, self.representations))
        except (ValueError, RuntimeError) as error:
            raise InputError(f"The schema cannot be read as tensors: {error}") from None
        self.type_specs: dict[str, tf.TypeSpec] = adapter.TypeSpecs()
        if not self.type_specs:
            raise InputError("The schema has no features. Check that the input has rows.")
        self._by_name = {feature.name: feature for feature in schema.feature}
        self._converters: dict[str, _Converter] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_serialized, (self.schema.SerializeToString(),)

    def columns(self, names: Iterable[str]) -> list[str]:
        """The columns that these features are made of."""
        source_paths = representation_util.GetSourceColumnsFromTensorRepresentation
        paths = (path for name in names for path in source_paths(self.representations[name]))
        return list(dict.fromkeys(path.initial_step() for path in paths))

    def is_required(self, name: str) -> bool:
        """Whether the feature's tensor has no way to express a missing value."""
        representation = self.representations[name]
        return representation.HasField("dense_tensor") and not (
            representation.dense_tensor.HasField("default_value")
        )

    def select(self, batch: pa.RecordBatch, columns: Iterable[str]) -> pa.RecordBatch:
        """These columns as lists of the schema's types. An absent one is all missing."""
        schema = schema_pb2.Schema(feature=[self._by_name[column] for column in columns])
        return to_tfx_batch(batch, schema)

    def tensors(self, batch: pa.RecordBatch, names: Iterable[str]) -> dict[str, Any]:
        """Converts a batch from `select`."""
        return dict(self._convert(batch, names))

    def _convert(self, batch: pa.RecordBatch, names: Iterable[str]) -> Iterator[tuple[str, Any]]:
        for name in names:
            if name not in self._converters:
                fields = [self._types.field(column) for column in self.columns([name])]
                self._converters[name] = _Converter(name, self.representations[name], fields)
            converter = self._converters[name]
            columns = [batch.column(column) for column in converter.schema.names]
            if self.is_required(name):
                _check_lengths(name, columns[0], self.type_specs[name].shape[1:].num_elements())
            try:
                yield name, converter.convert(columns)
            except ValueError as error:
                raise InputError(
                    f"feature {quote(name)} does not fit its tensor representation in the "
                    f"schema: {error.__cause__ or error}"
                ) from None


class _Converter:
    """tfx-bsl's adapter for one feature. It lays out integers in place of strings, since it would
    make a Python object of each; the strings are put in afterwards."""

    def __init__(
        self, name: str, representation: schema_pb2.TensorRepresentation, fields: list[pa.Field]
    ) -> None:
        self._name = name
        self._is_ragged = representation.HasField("ragged_tensor")
        self._text_column = None
        if not representation.dense_tensor.HasField("default_value"):
            for index, field in enumerate(fields):
                if field.type == pa.large_list(pa.large_binary()):
                    self._text_column = index
                    fields[index] = field.with_type(pa.large_list(pa.int8()))
        self.schema = pa.schema(fields)
        self._adapter = TensorAdapter(TensorAdapterConfig(self.schema, {name: representation}))

    def convert(self, columns: list[pa.Array]) -> Any:
        if self._is_ragged:  # The adapter reads a ragged column's buffers, ignoring any slicing.
            columns = [pa.concat_arrays([column]) for column in columns]
        if self._text_column is None:
            return self._adapt(columns)
        text = columns[self._text_column]
        strings = strings_to_tensor(text.flatten())
        offsets = np.concatenate([[0], np.cumsum(_lengths(text))])
        stand_ins = pa.array(np.zeros(offsets[-1], np.int8))
        columns[self._text_column] = pa.LargeListArray.from_arrays(offsets, stand_ins)
        layout = self._adapt(columns)
        if isinstance(layout, tf.SparseTensor):
            return tf.SparseTensor(layout.indices, strings, layout.dense_shape)
        if isinstance(layout, tf.RaggedTensor):
            return layout.with_flat_values(tf.reshape(strings, layout.flat_values.shape))
        return tf.reshape(strings, layout.shape)

    def _adapt(self, columns: list[pa.Array]) -> Any:
        batch = pa.RecordBatch.from_arrays(columns, schema=self.schema)
        return self._adapter.ToBatchTensors(batch, produce_eager_tensors=True)[self._name]


def rows_without_values(column: pa.LargeListArray) -> np.ndarray:
    """Marks the rows that hold nothing but NaN or empty strings, or nothing at all."""
    values = column.flatten()
    if pa.types.is_floating(values.type):
        blank = np.isnan(values.to_numpy(zero_copy_only=False))
    elif pa.types.is_large_binary(values.type):
        blank = pc.binary_length(values).to_numpy() == 0
    else:
        return _lengths(column) == 0
    rows = np.repeat(np.arange(len(column)), _lengths(column))
    return np.bincount(rows[~blank], minlength=len(column)) == 0


def _lengths(column: pa.LargeListArray) -> np.ndarray:
    return pc.list_value_length(column).fill_null(0).to_numpy()


def _check_lengths(name: str, column: pa.LargeListArray, expected: int) -> None:
    lengths = _lengths(column)
    if (wrong := lengths[lengths != expected]).size:
        raise InputError(
            f"a row has {wrong[0]} values for {quote(name)}, where the schema requires "
            f"{expected}. Correct the data, or remove the feature's shape from the schema so that "
            "the preprocessing_fn receives a sparse tensor and can fill the gaps."
        )


def _from_serialized(schema: bytes) -> RawFeatures:
    return RawFeatures(schema_pb2.Schema.FromString(schema))
