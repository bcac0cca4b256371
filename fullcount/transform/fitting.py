"""From a preprocessing_fn and the rows to analyse, to a transform graph on disk."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount.engine import Parallelism
from fullcount.errors import require_known
from fullcount.readers.chain import Chain
from fullcount.readers.dataset import Dataset
from fullcount.tensors.raw_features import RawFeatures
from fullcount.transform.analysis import Analysis, Caches, analyze
from fullcount.transform.apply import BatchTransform
from fullcount.transform.tracing import PreprocessingFn, Tracer
from fullcount.transform.tracing_tf1 import Tf1Tracer
from fullcount.transform.tracing_tf2 import Tf2Tracer
from fullcount.usercode.modules import UserModule


@dataclass(frozen=True)
class Preprocessing:
    """A function and how to run it.

    Attributes:
        schema: Of the raw data.
        module: What worker processes import before they run the graph.
        label: The output that is written as missing where its raw columns are.
    """

    function: PreprocessingFn
    schema: schema_pb2.Schema
    module: UserModule | None = None
    force_tf_compat_v1: bool = False
    label: str | None = None
    keep_filled_labels: bool = False


@dataclass(frozen=True)
class Fitted:
    """A finished transform. It needs the graph's folder and the work area to stay in place."""

    transform: BatchTransform
    schema: schema_pb2.Schema
    output_sources: Mapping[str, Sequence[str]]
    analysis: Analysis
    tracer: Tracer


def fit(
    preprocessing: Preprocessing,
    datasets: Sequence[Dataset],
    graph_dir: Path,
    parallelism: Parallelism,
    work_dir: Path,
    caches: Caches | None = None,
) -> Fitted:
    """Analyses the datasets and writes the transform graph to `graph_dir`."""
    work_dir.mkdir(parents=True, exist_ok=True)
    features = RawFeatures(preprocessing.schema)
    tracer_class = Tf1Tracer if preprocessing.force_tf_compat_v1 else Tf2Tracer
    tracer = tracer_class(preprocessing.function, features, preprocessing.module, work_dir)
    sources, label = tracer.output_sources(), preprocessing.label
    if label is not None:
        require_known(label, sources, "The preprocessing_fn has no output {} to use as the label")
    analysis = analyze(tracer, Chain(datasets), parallelism, work_dir, caches or Caches())
    program, schema = tracer.save(graph_dir)
    label_sources = () if label is None or preprocessing.keep_filled_labels else sources[label]
    transform = BatchTransform(program, features, schema, label, label_sources)
    return Fitted(transform, schema, sources, analysis, tracer)
