"""Tracing in TF2 mode, the default."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount.errors import InputError
from fullcount.tensors.tf_internals import pruned
from fullcount.transform import tft_internals
from fullcount.transform.graph_walk import InputFinder
from fullcount.transform.program import Graph, Program
from fullcount.transform.tracing import Tracer, source_of
from fullcount.usercode.modules import UserModule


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
