"""Turns transformed tensors into the Arrow columns that the transformed schema names."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount.errors import InputError, quote
from fullcount.readers.feature_types import BY_DTYPE
from fullcount.tensors.bridge import tensor_to_array
from fullcount.transform.tft_internals import schema_utils

_INDEX_LIST = pa.large_list(pa.int64())


class OutputColumns:
    """Dense outputs of one value become flat columns, and everything else list columns.

    Sparse and ragged outputs are spread over the same features as in stock's tf.Examples, such as
    `x$ragged_values` and `x$row_lengths_1`, so that one schema describes both file formats.
    """

    def __init__(self, schema: schema_pb2.Schema) -> None:
        self._specs = schema_utils.schema_as_feature_spec(schema).feature_spec
        self.fields = {name: _fields(name, self._specs[name]) for name in sorted(self._specs)}

    @property
    def dense_values_per_row(self) -> int:
        dense = (s for s in self._specs.values() if isinstance(s, tf.io.FixedLenFeature))
        return sum(math.prod(spec.shape) for spec in dense)

    def convert(self, tensors: Mapping[str, Any]) -> dict[str, list[pa.Array]]:
        """Each output's columns, in the order of `fields`."""
        return {name: list(self._arrays(name, tensor)) for name, tensor in tensors.items()}

    def batch(self, outputs: Mapping[str, list[pa.Array]]) -> pa.RecordBatch:
        rows = {name: len(arrays[0]) for name, arrays in outputs.items()}
        shortest, longest = min(rows, key=rows.__getitem__), max(rows, key=rows.__getitem__)
        if rows[shortest] != rows[longest]:
            raise InputError(
                f"the preprocessing_fn gave {rows[shortest]} rows for {quote(shortest)} and "
                f"{rows[longest]} for {quote(longest)}. Every output needs the batch as its first "
                "dimension."
            )
        schema = pa.schema([field for name in outputs for field in self.fields[name]])
        arrays = [array for arrays in outputs.values() for array in arrays]
        return pa.RecordBatch.from_arrays(arrays, schema=schema)

    def _arrays(self, name: str, tensor: Any) -> Iterator[pa.Array]:
        spec = self._specs[name]
        if isinstance(spec, tf.io.FixedLenFeature):
            values, width = tensor_to_array(tensor), math.prod(spec.shape)
            yield values if width == 1 else _lists(np.arange(tensor.shape[0] + 1) * width, values)
        elif isinstance(spec, tf.io.RaggedFeature):
            yield from _ragged_arrays(tensor, spec)
        else:
            indices = np.asarray(tensor.indices)
            rows = np.asarray(tensor.dense_shape)[0]
            if len(indices) and (np.any(np.diff(indices[:, 0]) < 0) or indices[-1, 0] >= rows):
                raise InputError(
                    f"the sparse output {quote(name)} has rows out of order or out of range. "
                    "Pass it through tf.sparse.reorder and check its dense_shape."
                )
            offsets = np.searchsorted(indices[:, 0], np.arange(rows + 1))
            if isinstance(spec, tf.io.SparseFeature):
                for axis in range(1, indices.shape[1]):
                    yield _lists(offsets, pa.array(indices[:, axis]))
            yield _lists(offsets, tensor_to_array(tensor.values))


def _fields(name: str, spec: Any) -> list[pa.Field]:
    value_type = BY_DTYPE[spec.dtype.name].arrow
    if isinstance(spec, tf.io.FixedLenFeature) and math.prod(spec.shape) == 1:
        return [pa.field(name, value_type)]
    index_keys: list[str] = []
    if isinstance(spec, tf.io.SparseFeature):
        name, index_keys = spec.value_key, spec.index_key
    elif isinstance(spec, tf.io.RaggedFeature):
        name = spec.value_key
        index_keys = [p.key for p in spec.partitions if isinstance(p, spec.RowLengths)]
    indices = [pa.field(key, _INDEX_LIST) for key in index_keys]
    return [*indices, pa.field(name, pa.large_list(value_type))]


def _ragged_arrays(tensor: tf.RaggedTensor, spec: tf.io.RaggedFeature) -> Iterator[pa.Array]:
    offsets, *inner_splits = (np.asarray(splits, np.int64) for splits in tensor.nested_row_splits)
    for partition, splits in zip(spec.partitions, inner_splits, strict=False):
        if isinstance(partition, spec.RowLengths):
            yield _lists(offsets, pa.array(np.diff(splits)))
        offsets = splits[offsets]
    values = tensor.flat_values
    yield _lists(offsets * math.prod(values.shape[1:]), tensor_to_array(values))


def _lists(offsets: np.ndarray, values: pa.Array) -> pa.Array:
    return pa.LargeListArray.from_arrays(offsets.astype(np.int64), values)
