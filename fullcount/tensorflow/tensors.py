"""Converts between Arrow columns and the tensors that a preprocessing_fn or a run_fn receives.

Strings cross as one block of bytes, never as a Python object each.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
from tensorflow_metadata.proto.v0 import schema_pb2
from tfx_bsl.coders.example_coder import ExamplesToRecordBatchDecoder
from tfx_bsl.tfxio import tensor_representation_util as representation_util
from tfx_bsl.tfxio.tensor_adapter import TensorAdapter, TensorAdapterConfig

from fullcount.data.feature_types import to_feature, to_tfx_batch
from fullcount.engine.kernels.buffers import binary_parts, offsets_of, validity
from fullcount.engine.kernels.columns import is_list, list_parts, named_columns, value_type
from fullcount.engine.kernels.selection import without_nulls
from fullcount.errors import InputError, quote


def array_to_tensor(values: pa.Array, shape: Sequence[int] = (-1,)) -> tf.Tensor:
    """Takes numbers or large binary, with no nulls."""
    if not pa.types.is_large_binary(values.type):
        return tf.constant(values.to_numpy().reshape(shape))
    offsets, data = binary_parts(values)
    if not len(values):
        return tf.zeros([max(0, size) for size in shape], tf.string)
    block = tf.constant(data[offsets[0] : offsets[-1]].tobytes())
    strings = tf.raw_ops.Substr(input=block, pos=offsets[:-1] - offsets[0], len=np.diff(offsets))
    return strings if len(shape) == 1 else tf.raw_ops.Reshape(tensor=strings, shape=np.array(shape))


def tensor_to_array(tensor: tf.Tensor) -> pa.Array:
    """A tensor's values in row-major order."""
    if tensor.dtype != tf.string:
        return pa.array(np.ravel(tensor))
    strings = tf.reshape(tensor, [-1])
    offsets = np.zeros(strings.shape[0] + 1, np.int64)
    np.cumsum(tf.raw_ops.StringLength(input=strings), dtype=np.int64, out=offsets[1:])
    block = tf.raw_ops.ReduceJoin(inputs=strings, reduction_indices=0).numpy()
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(block)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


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
        self._by_name = {
            f.name: schema_pb2.Feature(name=f.name, type=f.type) for f in schema.feature
        }
        self._adapters: dict[str, _Adapter] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return RawFeatures, (self.schema,)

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

    def is_plain(self, name: str) -> bool:
        """Whether the feature's tensor holds its column's values and no others."""
        return self.is_required(name) or self.representations[name].HasField("varlen_sparse_tensor")

    def select(self, batch: pa.RecordBatch, columns: Iterable[str]) -> pa.RecordBatch:
        """These columns with values of the schema's types. An absent one is all missing."""
        schema = schema_pb2.Schema(feature=[self._by_name[column] for column in columns])
        return to_tfx_batch(batch, schema, keep_flat=True)

    def tensors(self, batch: pa.RecordBatch, names: Iterable[str]) -> dict[str, Any]:
        """Converts a batch from `select`."""
        columns = named_columns(batch)
        tensors = {}
        for name in names:
            representation = self.representations[name]
            if representation.HasField("varlen_sparse_tensor"):
                tensors[name] = _sparse(columns[representation.varlen_sparse_tensor.column_name])
            elif self.is_required(name):
                shape = [batch.num_rows, *self._row_shape(name)]
                tensors[name] = array_to_tensor(self.values(batch, name), shape)
            else:
                if name not in self._adapters:
                    fields = [self._types.field(column) for column in self.columns([name])]
                    self._adapters[name] = _Adapter(name, representation, fields)
                tensors[name] = self._adapters[name].convert(columns)
        return tensors

    def values(self, batch: pa.RecordBatch, name: str) -> pa.Array:
        """What the tensor of a plain feature would hold."""
        representation = self.representations[name]
        column = batch.column(
            getattr(representation, representation.WhichOneof("kind")).column_name
        )
        if not self.is_required(name):
            return list_parts(column)[1]
        required = math.prod(self._row_shape(name))
        if required == 1 and not is_list(column.type) and not column.null_count:
            return column
        lengths, values = list_parts(column)
        if (wrong := lengths[lengths != required]).size:
            raise InputError(
                f"a row has {wrong[0]} values for {quote(name)}, where the schema requires "
                f"{required}. Correct the data, or remove the feature's shape from the schema "
                "so that the preprocessing_fn receives a sparse tensor and can fill the gaps."
            )
        return values

    def _row_shape(self, name: str) -> list[int]:
        return self.type_specs[name].shape.as_list()[1:]


def _sparse(column: pa.Array) -> tf.SparseTensor:
    if is_list(column.type):
        lengths, values = list_parts(column)
    else:
        lengths, values = validity(column), without_nulls(column)
    width = int(lengths.max(initial=0))
    if width == 1 and len(values) == len(column):
        layout = _one_value_each(len(column))
    else:
        indices = np.zeros((len(values), 2), np.int64)
        if width <= 1:
            indices[:, 0] = np.flatnonzero(lengths)
        else:
            indices[:, 0] = np.repeat(np.arange(len(column)), lengths)
            indices[:, 1] = np.arange(len(values)) - offsets_of(lengths)[indices[:, 0]]
        layout = tf.constant(indices), tf.constant(np.array([len(column), width]))
    return tf.SparseTensor(layout[0], array_to_tensor(values), layout[1])


@functools.lru_cache(maxsize=8)
def _one_value_each(rows: int) -> tuple[tf.Tensor, tf.Tensor]:
    """The indices and shape that most columns of a batch share."""
    indices = np.stack([np.arange(rows), np.zeros(rows, np.int64)], axis=1)
    return tf.constant(indices), tf.constant(np.array([rows, 1]))


class _Adapter:
    """tfx-bsl's adapter, for the rarer representations. It lays out integers in place of strings,
    since it would make a Python object of each; the strings are put in afterwards."""

    def __init__(
        self, name: str, representation: schema_pb2.TensorRepresentation, fields: list[pa.Field]
    ) -> None:
        self._name = name
        self._text_column = None
        if not representation.HasField("dense_tensor"):  # Its default has to be of the same type.
            for index, field in enumerate(fields):
                if field.type == pa.large_list(pa.large_binary()):
                    self._text_column = index
                    fields[index] = field.with_type(pa.large_list(pa.int8()))
        self._schema = pa.schema(fields)
        self._adapter = TensorAdapter(TensorAdapterConfig(self._schema, {name: representation}))

    def convert(self, by_name: Mapping[str, pa.Array]) -> Any:
        lists = (to_feature(by_name[n], value_type(by_name[n].type)) for n in self._schema.names)
        # Copied, since the adapter reads a ragged column's buffers whole, however it is sliced.
        columns = [pa.concat_arrays([column]) for column in lists]
        if self._text_column is None:
            return self._adapt(columns)
        lengths, text = list_parts(columns[self._text_column])
        stand_ins = pa.array(np.zeros(len(text), np.int8))
        columns[self._text_column] = pa.LargeListArray.from_arrays(offsets_of(lengths), stand_ins)
        layout, strings = self._adapt(columns), array_to_tensor(text)
        if isinstance(layout, tf.SparseTensor):
            return tf.SparseTensor(layout.indices, strings, layout.dense_shape)
        return layout.with_flat_values(tf.reshape(strings, layout.flat_values.shape))

    def _adapt(self, columns: list[pa.Array]) -> Any:
        batch = pa.RecordBatch.from_arrays(columns, schema=self._schema)
        try:
            return self._adapter.ToBatchTensors(batch, produce_eager_tensors=True)[self._name]
        except ValueError as error:
            raise InputError(
                f"feature {quote(self._name)} does not fit its tensor representation in the "
                f"schema: {error.__cause__ or error}"
            ) from None
