"""Applies a finished transform graph to Arrow batches, and turns its outputs into Arrow columns."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
import tensorflow_transform as tft
from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount.data.feature_types import BY_DTYPE
from fullcount.data.readers.dataset import BATCH_ROWS
from fullcount.data.readers.schemas import concatenate
from fullcount.engine.kernels.buffers import offsets_of
from fullcount.engine.kernels.columns import (
    cast,
    empty_batch,
    has_any_value,
    list_parts,
    value_type,
)
from fullcount.errors import InputError, quote, require_known
from fullcount.features.columns import is_number
from fullcount.storage.paths import StrPath
from fullcount.tensorflow.tensors import RawFeatures, tensor_to_array
from fullcount.tensorflow.transform.graph import InputFinder, components, named_filters
from fullcount.tensorflow.transform.program import KEPT, Graph, Program
from fullcount.tensorflow.transform.tft_internals import schema_utils

_INDEX_LIST = pa.large_list(pa.int64())
# Caps the batch size for a function whose outputs are far wider than its inputs.
_OUTPUT_VALUES_PER_BATCH = 2**22


class _OutputColumns:
    """Turns output tensors into columns: flat for a dense single value, and otherwise lists.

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


@dataclass(frozen=True)
class LabelRepair:
    """Keeps the label `name` true to the data, where the graph fills it in or rounds it.

    Attributes:
        sources: It is written as missing on the rows where all these raw columns are, so that a
            value which the function filled in is not taken for a real label.
        exact_from: The raw column that it only passes on, whose digits it gets back.
    """

    name: str
    sources: Sequence[str] = ()
    exact_from: str | None = None

    def field(self, field: pa.Field) -> pa.Field:
        is_widened = self.exact_from and field.name == self.name and field.type == pa.float32()
        return field.with_type(pa.float64()) if is_widened else field

    def __call__(
        self, columns: list[pa.Array], raw: pa.RecordBatch, kept: Sequence[np.ndarray]
    ) -> tuple[list[pa.Array], int]:
        """The label's columns, and how many of its rows were set to missing."""
        rows = _rows_left(raw.num_rows, kept if len(columns[0]) != raw.num_rows else ())
        present = [has_any_value(raw, name) for name in self.sources]
        unlabeled = ~np.logical_or.reduce(present) if present else np.zeros(raw.num_rows, bool)
        if len(rows) != len(columns[0]):
            if unlabeled.any():
                raise InputError(
                    "the preprocessing_fn changes the number of rows in a way that cannot be "
                    "followed, so its labels cannot be matched with the data's. Filter with "
                    "tf.boolean_mask, or set transform.keep_filled_labels."
                )
            is_widened = self.exact_from and columns[0].type == pa.float32()
            return [columns[0].cast(pa.float64())] if is_widened else columns, 0
        if self.exact_from:
            columns = [_with_all_digits(columns[0], raw.column(self.exact_from).take(rows))]
        if (unlabeled := unlabeled[rows]).any():
            labeled = pa.array(np.arange(len(rows)), mask=unlabeled)
            columns = [column.take(labeled) for column in columns]
        return columns, int(unlabeled.sum())


def _rows_left(count: int, kept: Sequence[np.ndarray]) -> np.ndarray:
    """The input rows that pass all filters. `kept` has each filter's rows, the last one first."""
    rows = np.arange(count)
    for numbers in reversed(kept):
        rows = rows.take(np.ravel(numbers), mode="clip")
    return rows


def _with_all_digits(output: pa.Array, raw: pa.Array) -> pa.Array:
    """The raw value, wherever the output is what float32 leaves of it."""
    lengths, values = list_parts(raw)
    exact = np.full(len(raw), np.nan)
    doubles = cast(values, pa.float64(), exact=False).to_numpy(zero_copy_only=False)
    exact[lengths > 0] = doubles[offsets_of(lengths)[:-1][lengths > 0]]
    computed = output.to_numpy()
    with np.errstate(invalid="ignore", over="ignore"):
        is_rounded = exact.astype(np.float32).astype(computed.dtype) == computed
        wide = np.int64 if computed.dtype.kind == "i" else np.float64
        return pa.array(np.where(is_rounded & ~np.isnan(exact), exact.astype(wide), computed))


class BatchTransform:
    """Raw batch in, transformed batch out. The program's inputs in `filters` let every row pass."""

    def __init__(
        self,
        program: Program,
        features: RawFeatures,
        schema: schema_pb2.Schema,
        label: LabelRepair | None = None,
        filters: Collection[str] = (),
    ) -> None:
        self._program, self._features, self._label = program, features, label
        self._filters, self._inputs = filters, [n for n in program.inputs if n not in filters]
        self.output_columns = _OutputColumns(schema)
        if label:
            fields = self.output_columns.fields
            fields[label.name] = [label.field(field) for field in fields[label.name]]
        self.input_columns = features.columns(self._inputs)

    @property
    def batch_rows(self) -> int:
        width = max(1, self.output_columns.dense_values_per_row)
        return max(1, min(BATCH_ROWS, _OUTPUT_VALUES_PER_BATCH // width))

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([f for output in self.output_columns.fields.values() for f in output])

    def __call__(
        self, batch: pa.RecordBatch, first: int | None = None
    ) -> tuple[pa.RecordBatch, int]:
        """The transformed batch, and how many of its labels were set to missing."""
        return self.with_filters(batch)[:2]

    def with_filters(self, batch: pa.RecordBatch) -> tuple[pa.RecordBatch, int, list[np.ndarray]]:
        """As a call, and also the row numbers that each of the label's filters kept."""
        selected = self._features.select(batch, self.input_columns)
        inputs = self._features.tensors(selected, self._inputs)
        inputs |= {name: tf.constant(np.arange(batch.num_rows)[:, None]) for name in self._filters}
        tensors, unlabeled = dict(self._program(inputs)), 0
        kept = [np.asarray(rows) for rows in tensors.pop(KEPT, ())]
        outputs = self.output_columns.convert({name: tensors[name] for name in sorted(tensors)})
        if label := self._label:
            outputs[label.name], unlabeled = label(outputs[label.name], batch, kept)
        return self.output_columns.batch(outputs), unlabeled, kept


class SavedTransform:
    """A transform graph on disk, ours or stock's. One instance can serve several threads.

    With `unfiltered`, the rows that the function would leave out are transformed too.
    """

    def __init__(self, transform_graph_uri: StrPath, unfiltered: bool = False) -> None:
        stored = tft.TFTransformOutput(str(transform_graph_uri))
        if not Path(stored.transform_savedmodel_dir).is_dir():
            raise InputError(
                f"{transform_graph_uri} holds no transform graph. Run Transform first."
            )
        graph = Graph.load(Path(stored.transform_savedmodel_dir))
        self._filters = named_filters(graph.outputs, graph.inputs) if unfiltered else {}
        self._graph = replace(graph, inputs={**graph.inputs, **self._filters})
        self._features = RawFeatures(stored.raw_metadata.schema)
        self._schema = stored.transformed_metadata.schema
        self._fields = _OutputColumns(self._schema).fields
        self._transforms: dict[tuple[tuple[str, ...], bool], BatchTransform] = {}
        find = InputFinder(self._graph.inputs)
        self._inputs = {
            name: [source for source in find(output) if source not in self._filters]
            for name, output in graph.outputs.items()
        }

    def input_types(self, outputs: Sequence[str]) -> dict[str, int]:
        """The raw columns that these outputs are computed from, each with its `FeatureType`."""
        for output in outputs:
            require_known(output, self._inputs, "The transform graph has no output {}")
        types = {feature.name: feature.type for feature in self._features.schema.feature}
        inputs = (name for output in outputs for name in self._inputs[output])
        return {column: types[column] for column in self._features.columns(inputs)}

    def apply(self, batch: pa.RecordBatch, outputs: Sequence[str]) -> pa.RecordBatch:
        """Takes flat or list columns. An absent one is missing, unless the schema requires it."""
        for name in outputs:
            required = self._features.columns(
                filter(self._features.is_required, self._inputs[name])
            )
            if absent := [column for column in required if column not in batch.schema.names]:
                raise InputError(
                    f"The input has no column {quote(absent[0])}, which {quote(name)} is computed "
                    "from. Add the column."
                )
        if not batch.num_rows:
            return empty_batch(pa.schema(f for name in outputs for f in self._fields[name]))
        transform = self._transform(tuple(outputs))
        starts = range(0, batch.num_rows, transform.batch_rows)
        return concatenate([transform(batch.slice(i, transform.batch_rows))[0] for i in starts])

    def is_number(self, output: str) -> bool:
        return is_number(value_type(self._fields[output][0].type))

    def with_labels(
        self, batch: pa.RecordBatch, outputs: Sequence[str], care: Mapping[str, Any] | None
    ) -> tuple[pa.RecordBatch, np.ndarray]:
        """The outputs as Transform wrote them, and which of the batch's rows they are.

        The first is the label, and `care` the stored form of a LabelCare.
        """
        label = (
            LabelRepair(**care) if care and care["name"] == outputs[0] else LabelRepair(outputs[0])
        )
        transformed, _, kept = self._transform(tuple(outputs), label).with_filters(batch)
        rows = _rows_left(len(batch), kept if len(transformed) != len(batch) else ())
        if len(rows) != len(transformed):
            raise InputError(
                "the preprocessing_fn changes the number of rows in a way that cannot be followed. "
                "Filter with tf.boolean_mask."
            )
        return transformed, rows

    def _transform(
        self, names: tuple[str, ...], label: LabelRepair | None = None
    ) -> BatchTransform:
        if (key := (names, label is None)) not in self._transforms:
            outputs = {name: self._graph.outputs[name] for name in names}
            if len(names) < len(self._inputs) or self._filters:
                outputs = _without_control_inputs(outputs)
            program = Program(self._graph, outputs, followed=label.name if label else None)
            self._transforms[key] = BatchTransform(
                program, self._features, self._schema, label, self._filters
            )
        return self._transforms[key]


def _without_control_inputs(outputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    """TF2 makes each output wait for every lookup and assertion, those of other outputs too."""
    tensors = [t.op.inputs[0] if t.op.type == "Identity" else t for t in components(outputs)]
    return tf.nest.pack_sequence_as(outputs, tensors, expand_composites=True)
