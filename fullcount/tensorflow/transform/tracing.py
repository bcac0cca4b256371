"""Traces a preprocessing_fn as analyzer results come in, and saves the finished transform graph.

TF2 mode is the default, and TF1 mode is for `force_tf_compat_v1`.
"""

import json
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow_metadata.proto.v0 import schema_pb2
from tensorflow_transform import DatasetMetadata, TFTransformOutput

from fullcount.engine.user_modules import UserModule, innermost_line, reported_at, source_file
from fullcount.errors import InputError
from fullcount.tensorflow.tensors import RawFeatures
from fullcount.tensorflow.tf_internals import pruned
from fullcount.tensorflow.transform import tft_internals
from fullcount.tensorflow.transform.graph import InputFinder, named_filters
from fullcount.tensorflow.transform.program import Graph, GraphError, Program
from fullcount.tensorflow.transform.tft_internals import (
    analyzer_nodes,
    annotators,
    feature_spec_of,
    graph_tools,
    metadata_io,
)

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
            name: self.features.columns(source for source in find(output) if source in inputs)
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
            line = innermost_line(frames, self.file) or self._origin
            raise InputError(f"{line}: on the rows of {error}") from None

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


class Tf1Tracer(Tracer):
    """Traces once, and puts constants in place of the sinks in a saved copy of the graph."""

    def next_phase(self) -> None:
        pass

    def program(self, tensors: Mapping[str, tf.Tensor]) -> Program:
        saved_model = self._write(tensors, self.readiness().ready_table_initializers)
        graph = Graph.load(saved_model)
        return Program(graph, graph.outputs, lambda: self._exported(saved_model))

    def _trace(self) -> Graph:
        specs = self.features.type_specs
        trace = tft_internals.impl_helper.trace_preprocessing_function
        graph, inputs, outputs = trace(self._checked_function, specs, use_tf_compat_v1=True)
        return Graph(graph, inputs, outputs, None)

    def _save(self, saved_model: Path) -> tuple[Graph, schema_pb2.Schema]:
        tables = self.graph.function_graph.get_collection(tf.compat.v1.GraphKeys.TABLE_INITIALIZERS)
        saved_model.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(self._write(dict(sorted(self.graph.outputs.items())), tables), saved_model)
        metadata = tft_internals.infer_metadata_v1(str(saved_model))
        return Graph.load(saved_model), metadata.schema

    def _write(self, outputs: Mapping[str, Any], table_initializers: list[Any]) -> Path:
        graph, unbound = self.graph.function_graph, self._new_folder()
        # Sinks hold Python objects, which the exporter would warn about.
        sinks = graph.get_collection_ref(tft_internals.analyzer_nodes.TENSOR_REPLACEMENTS)
        tables = graph.get_collection_ref(tf.compat.v1.GraphKeys.TABLE_INITIALIZERS)
        all_sinks, all_tables = list(sinks), list(tables)
        tft_internals.annotators.clear_asset_annotations(graph)
        sinks[:], tables[:] = [], table_initializers
        try:
            with graph.as_default(), tf.compat.v1.Session(graph=graph) as session:
                session.run(tf.compat.v1.global_variables_initializer())
                write = tft_internals.saved_transform_io.write_saved_transform_from_session
                write(session, self.graph.inputs, outputs, str(unbound))
        finally:
            sinks[:], tables[:] = all_sinks, all_tables
        bindings = [
            tft_internals.TensorBinding(
                self._values[tensor.name][0], tensor.name, tensor.dtype.as_datatype_enum, is_asset
            )
            for tensor, _, is_asset in all_sinks
            if tensor.name in self._values
        ]
        if not bindings:
            return unbound
        return Path(tft_internals.bind_tensors_v1(str(unbound), str(self._work_dir), *bindings))


class Tf2Tracer(Tracer):
    """Traces again for each phase, since lookup tables are filled while tracing."""

    _analyzer_inputs: dict[str, list[str]] | None = None

    def next_phase(self) -> None:
        self.graph = self._trace()

    def program(self, tensors: Mapping[str, tf.Tensor]) -> Program:
        def export() -> tuple[Path, UserModule | None]:
            saved_model = self._new_folder()
            self._write(saved_model, {key: tensor.name for key, tensor in tensors.items()})
            return self._exported(saved_model)

        return Program(self.graph, tensors, export)

    def _trace(self) -> Graph:
        module, function = self._traceable(None)
        tracker = tft_internals.annotators.ObjectTracker()
        with tft_internals.annotators.object_tracker_scope(tracker):
            return self._as_graph(function.get_concrete_function(), (module, tracker))

    def _write(self, saved_model: Path, output_names: dict[str, str] | None) -> Graph:
        module, function = self._traceable(output_names)
        write = tft_internals.saved_transform_io_v2.write_v2_saved_model
        graph = self._as_graph(write(module, function, "transform_fn", str(saved_model)), module)
        return replace(graph, pruned=module.transform_fn)

    def _save(self, saved_model: Path) -> tuple[Graph, schema_pb2.Schema]:
        graph = self.graph = self._write(saved_model, None)
        annotations = tft_internals.output_annotations(graph.function_graph, self._returned)
        symbolic = [t for t in tf.nest.flatten(annotations) if tf.is_symbolic_tensor(t)]
        if InputFinder(graph.inputs, control=True)(symbolic):
            # tf.Transform's way, which traces once more, feeds dummy rows and loads every table.
            function, temporary = self._checked_function, str(self._work_dir)
            traced = graph.owner.transform_fn
            metadata = tft_internals.trace_metadata_v2(
                traced, graph.inputs, function, temporary, self._constants()
            )
            return graph, metadata.schema
        values = iter(pruned(graph.function_graph, [], symbolic)() if symbolic else ())
        evaluated = tf.nest.map_structure(
            lambda t: next(values) if tf.is_symbolic_tensor(t) else tf.constant(t), annotations
        )
        return graph, tft_internals.schema_inference.infer_feature_schema_v2(
            graph.outputs, lambda: evaluated, True
        )

    def _traceable(self, output_names: dict[str, str] | None) -> tuple[tf.Module, Any]:
        module = tf.Module()
        context = tft_internals.TFGraphContext(module, str(self._work_dir), self._constants())
        specs = self.features.type_specs
        return module, tft_internals.impl_helper.get_traced_transform_fn(
            self._checked_function, specs, context, output_names
        )

    def _constants(self) -> dict[str, tf.Tensor]:
        return {name: tf.constant(value, dtype) for name, (value, dtype) in self._values.items()}

    def _as_graph(self, function: Any, owner: Any) -> Graph:
        inputs = tft_internals.tf2_utils.get_structured_inputs_from_func_graph(function.graph)
        self._check_same_analyzers(function.graph, inputs)
        return Graph(function.graph, inputs, function.structured_outputs, owner)

    def _check_same_analyzers(self, graph: tf.Graph, inputs: Mapping[str, Any]) -> None:
        """Results find their analyzers by name, and names follow the order of the calls."""
        find = InputFinder(inputs)
        analyzer_inputs = defaultdict(list)
        for sink in graph.get_collection(tft_internals.analyzer_nodes.ALL_REPLACEMENTS):
            analyzer_inputs[sink.tensor.name] = find(source_of(sink).operation_def.tensors)
        if self._analyzer_inputs not in (None, analyzer_inputs):
            raise InputError(
                f"{self._origin}: the preprocessing_fn calls its analyzers in a different order "
                "each time. Loop over sorted names, or give every analyzer a unique name=."
            )
        self._analyzer_inputs = analyzer_inputs
