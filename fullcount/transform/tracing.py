"""Traces a preprocessing_fn as analyzer results come in, and saves the finished transform graph."""

import json
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow_metadata.proto.v0 import schema_pb2
from tensorflow_transform import DatasetMetadata, TFTransformOutput

from fullcount.errors import InputError
from fullcount.tensors.raw_features import RawFeatures
from fullcount.transform.graph_walk import InputFinder
from fullcount.transform.program import Graph, GraphError, Program
from fullcount.transform.row_paths import named_filters
from fullcount.transform.tft_internals import (
    analyzer_nodes,
    annotators,
    feature_spec_of,
    graph_tools,
    metadata_io,
)
from fullcount.usercode.modules import UserModule, innermost_place, reported_at, source_file

PreprocessingFn = Callable[[dict[str, Any]], Mapping[str, Any]]


class Tracer(ABC):
    """A preprocessing_fn on its way to a transform graph.

    A *sink* is the tensor that stands for an analyzer's output until `bind` gives it a value.
    """

    graph: Graph

    def __init__(
        self,
        function: PreprocessingFn,
        features: RawFeatures,
        module: UserModule | None,
        work_dir: Path,
    ) -> None:
        if not tf.executing_eagerly():
            raise InputError(
                "Eager execution is off. Remove disable_eager_execution() or disable_v2_behavior() "
                "from the module, and pass force_tf_compat_v1=True for TF1 behaviour."
            )
        self.features = features
        self._function = function
        self.file = source_file(function)
        self._origin = self.file or "Transform"
        self._module = module
        self._work_dir = work_dir
        self._values: dict[str, Any] = {}
        self._returned: Mapping[str, Any] = {}
        self.graph = self._trace()
        self._asset_map = annotators.get_asset_annotations(self.graph.function_graph)
        self._sink_names = {sink.tensor.name for sink in self.unbound_sinks()}

    def unbound_sinks(self) -> list[analyzer_nodes.TensorSink]:
        return [sink for sink in self._sinks() if sink.tensor.name not in self._values]

    def readiness(self) -> graph_tools.InitializableGraphAnalyzer:
        """Tells which tensors can be computed from the values bound so far."""
        bound = [(sink.tensor, sink.tensor.name in self._values) for sink in self._sinks()]
        graph = self.graph
        return graph_tools.InitializableGraphAnalyzer(graph.function_graph, graph.inputs, bound)

    def bind(self, values: Mapping[str, Any]) -> None:
        self._values.update(values)

    @property
    def is_complete(self) -> bool:
        return self._sink_names <= self._values.keys()

    def output_sources(self) -> dict[str, list[str]]:
        """The raw columns that each output is computed from, not those that filter its rows."""
        inputs, outputs = self.graph.inputs, self.graph.outputs
        find = InputFinder({**inputs, **named_filters(outputs, inputs)})
        return {
            name: self.features.columns(own for own in find(output) if own in inputs)
            for name, output in outputs.items()
        }

    def save(self, folder: Path, label: str | None) -> tuple[Program, schema_pb2.Schema]:
        """Writes what `tft.TFTransformOutput` reads. Returns the transform and its schema."""
        saved_model = folder / TFTransformOutput.TRANSFORM_FN_DIR
        try:
            graph, schema = self._save(saved_model)
        except ValueError as error:
            raise InputError(f"{self._origin}: cannot save the transform: {error}") from error
        transformed = folder / TFTransformOutput.TRANSFORMED_METADATA_DIR
        raw = folder / TFTransformOutput.RAW_METADATA_DIR
        for path, content in ((transformed, schema), (raw, self.features.schema)):
            metadata_io.write_metadata(DatasetMetadata(content), str(path))
        if self._asset_map:
            (transformed / TFTransformOutput.ASSET_MAP).write_text(json.dumps(self._asset_map))
        return Program(graph, graph.outputs, lambda: self._exported(saved_model), label), schema

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Adds to an operation's failure the line of the user's code that made the operation."""
        try:
            yield
        except GraphError as error:
            ops = {op.name: op for op in self.graph.function_graph.get_operations()}
            # Saving adds scopes in front of a name, and inlining a function adds them behind.
            scopes = error.node.split("/")
            names = (
                "/".join(scopes[start:end])
                for start in range(len(scopes))
                for end in range(len(scopes), start, -1)
            )
            op = next((ops[name] for name in names if name in ops), None)
            frames = [(frame.filename, frame.lineno) for frame in op.traceback or ()] if op else []
            place = innermost_place(frames, self.file) or self._origin
            raise InputError(f"{place}: on the rows of {error}") from None

    @abstractmethod
    def next_phase(self) -> None:
        """Brings `graph` up to date with the values bound so far."""

    @abstractmethod
    def program(self, tensors: Mapping[str, tf.Tensor]) -> Program:
        """Computes tensors of `graph` that are ready."""

    @abstractmethod
    def _trace(self) -> Graph: ...

    @abstractmethod
    def _save(self, saved_model: Path) -> tuple[Graph, schema_pb2.Schema]: ...

    def _sinks(self) -> list[analyzer_nodes.TensorSink]:
        return self.graph.function_graph.get_collection(analyzer_nodes.TENSOR_REPLACEMENTS)

    def _checked_function(self, inputs: Any) -> Mapping[str, Any]:
        with reported_at(self.file):
            outputs = self._function(inputs)
        try:
            if not isinstance(outputs, Mapping) or not outputs:
                raise TypeError(f"it must be a dict of tensors by name, not {outputs!r:.80}")
            for name, output in outputs.items():
                if not isinstance(output, (tf.Tensor, tf.SparseTensor, tf.RaggedTensor)):
                    raise TypeError(f"{name!r} is a {type(output).__name__}, not a tensor")
            feature_spec_of(outputs, False, [])
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{self._origin}: the preprocessing_fn's result cannot be stored: {error}. Outputs "
                "are int64, float32 or string tensors whose first dimension is the batch."
            ) from None
        if tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.TRAINABLE_VARIABLES):
            raise InputError(
                f"{self._origin}: the preprocessing_fn has trainable variables, which a transform "
                "graph cannot hold. Create them with trainable=False, or move them to the model."
            )
        self._returned = outputs
        return outputs

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="graph-", dir=self._work_dir)) / "model"

    def _exported(self, saved_model: Path) -> tuple[Path, UserModule | None]:
        return saved_model, self._module and self._module.copied_to(self._work_dir / "user_code")


def source_of(sink: analyzer_nodes.TensorSink) -> Any:
    """The node that feeds tensors to the analyzer behind a sink."""
    node = sink.future.parent_operation
    while node.inputs:
        node = node.inputs[0].parent_operation
    return node
