"""Writes the standard transform graph that does what a plan does."""

from functools import partial
from pathlib import Path

from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount.features.plan import Plan
from fullcount.features.tokens import VOCABULARIES_FOLDER
from fullcount.tensors.raw_features import RawFeatures
from fullcount.transform.analyzers import find_analyzers
from fullcount.transform.plan_function import plan_outputs
from fullcount.transform.results import known_vocabulary_values
from fullcount.transform.tracing_tf1 import Tf1Tracer
from fullcount.transform.tracing_tf2 import Tf2Tracer


def write_graph(
    plan: Plan, raw_schema: schema_pb2.Schema, folder: Path, work_dir: Path, as_tf1: bool = False
) -> schema_pb2.Schema:
    """Returns the schema of its outputs."""
    work_dir.mkdir(parents=True, exist_ok=True)
    function, features = partial(plan_outputs, plan=plan), RawFeatures(raw_schema)
    tracer = (Tf1Tracer if as_tf1 else Tf2Tracer)(function, features, None, work_dir)
    sinks = tracer.unbound_sinks()
    sizes = {own.file: own.size for own in plan.indexings if own.file}
    graph, assets = tracer.graph.function_graph, plan.folder / VOCABULARIES_FOLDER
    values = known_vocabulary_values(find_analyzers(sinks), sizes, graph, assets)
    tracer.bind({s.tensor.name: (values[s.tensor.name], s.tensor.dtype) for s in sinks})
    return plan.with_domains(tracer.save(folder, None)[1])
