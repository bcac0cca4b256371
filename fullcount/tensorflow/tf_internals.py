"""All that we use of TensorFlow beyond its public interface."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import graph_pb2
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.data.experimental.ops import distribute
from tensorflow.python.eager import wrap_function

tensor_from_info = wrap_function._get_element_from_tensor_info
rebatched = distribute._LegacyRebatchDataset


def pruned(graph: Any, feeds: Sequence[tf.Tensor], fetches: Any) -> Any:
    holder = wrap_function.VariableHolder(share_variables=True)
    return wrap_function.WrappedFunction(graph, holder).prune(feeds, fetches)


def call_flat(function: Any, arguments: list[tf.Tensor]) -> Any:
    """A plain call first tries another signature, and prints every argument into the error."""
    return function._call_flat(arguments, function.captured_inputs)


def flat_structure(dataset: tf.data.Dataset) -> dict[str, Any]:
    return dataset._flat_structure


def graph_def_of(dataset: tf.data.Dataset) -> Any:
    return graph_pb2.GraphDef.FromString(dataset._as_serialized_graph().numpy())


def saved_graph_def(saved_model: Path) -> Any:
    stored = saved_model_pb2.SavedModel.FromString((saved_model / "saved_model.pb").read_bytes())
    return stored.meta_graphs[0].graph_def
