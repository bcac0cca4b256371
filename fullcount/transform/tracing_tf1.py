"""Tracing in TF1 mode, for `force_tf_compat_v1`."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount.transform import tft_internals
from fullcount.transform.program import Graph, Program
from fullcount.transform.tracing import Tracer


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
