"""All that we use of tf.Transform beyond its public interface. The parity tests pin it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorflow_transform import (
    analyzer_nodes,
    analyzers,
    annotators,
    graph_tools,
    impl_helper,
    nodes,
    schema_inference,
    tf2_utils,
    tf_utils,
)
from tensorflow_transform.beam import analyzer_impls, impl
from tensorflow_transform.beam.common import ConstructBeamPipelineVisitor
from tensorflow_transform.graph_context import TFGraphContext
from tensorflow_transform.saved import saved_transform_io, saved_transform_io_v2
from tensorflow_transform.tf_metadata import metadata_io, schema_utils

from fullcount.tensorflow.tf_internals import tensor_from_info

COUNTED_ORDERINGS = (
    analyzers._VocabOrderingType.FREQUENCY,
    analyzers._VocabOrderingType.WEIGHTED_FREQUENCY,
)
TensorBinding = impl._TensorBinding
bind_tensors_v1 = impl._replace_tensors_with_constant_values
infer_metadata_v1 = impl._infer_metadata_from_saved_model_v1
trace_metadata_v2 = impl_helper._trace_and_get_metadata
feature_spec_of = schema_inference._feature_spec_from_batched_tensors
join_boundary_rows = analyzer_impls._join_boundary_rows


def is_one_unweighted_stream(quantiles: Any) -> bool:
    return not quantiles._has_weights and quantiles._num_features <= 1


def computes_variance(mean_and_var: Any) -> bool:
    return mean_and_var._compute_variance


def reduction_of(numpy_combiner: Any) -> Any:
    return getattr(numpy_combiner._fn, "func", numpy_combiner._fn)


def load_transform(saved_model: Path) -> tuple[Any, Mapping[str, Any], Mapping[str, Any], Any]:
    """Its graph, inputs and outputs, and what owns its tables."""
    loader = saved_transform_io_v2.SavedModelLoader(str(saved_model))
    graph, inputs = loader._func_graph, loader._structured_inputs
    if loader.load_v2_in_compat:
        inputs = {name: tensor_from_info(inputs[name], graph) for name in sorted(inputs)}
    return graph, inputs, loader.structured_outputs, loader


def output_annotations(graph: Any, outputs: Mapping[str, Any]) -> dict[str, Any]:
    """The value ranges, shapes and notes that mappers attached to the outputs."""
    inference, collect = schema_inference, schema_inference._get_schema_overrides
    keys = inference._get_tensor_value_to_key_map(outputs)
    bounds = [
        inference._TF_METADATA_TENSOR_MIN_COLLECTION,
        inference._TF_METADATA_TENSOR_MAX_COLLECTION,
    ]
    notes = [
        inference._TF_METADATA_EXTRA_ANNOTATION_TYPE_URL,
        inference._TF_METADATA_EXTRA_ANNOTATION_PROTO,
    ]
    noted = inference._TF_METADATA_EXTRA_ANNOTATION
    sparse = inference._get_sparse_output_annotations_v2(graph, keys)
    return {
        **collect(graph, keys, inference._TF_METADATA_TENSOR_COLLECTION, bounds),
        **collect(graph, keys, noted, notes, inference._TF_METADATA_EXTRA_ANNOTATION_GLOBAL),
        inference._METADATA_SPARSE_OUTPUT_OVERRIDES_FIELD: [sparse],
    }
