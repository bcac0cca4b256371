"""From a preprocessing_fn and the rows to analyse, to a transform graph on disk.

Importing this module loads all the libraries that such a Transform uses, so a run preloads it.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import tensorflow as tf
from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount.data.readers.dataset import Chain, Dataset
from fullcount.engine import Parallelism, Receipt
from fullcount.engine.kernels.columns import value_type
from fullcount.engine.user_modules import UserModule
from fullcount.errors import InputError, require_known
from fullcount.features.materialize import Materializer
from fullcount.tensorflow.tensors import RawFeatures
from fullcount.tensorflow.transform.analysis import Analysis, Caches, analyze
from fullcount.tensorflow.transform.apply import BatchTransform, LabelRepair, SavedTransform
from fullcount.tensorflow.transform.graph import feature_passed_on, graph_key, named_filters
from fullcount.tensorflow.transform.program import NEEDS
from fullcount.tensorflow.transform.statistics import stats_options
from fullcount.tensorflow.transform.tracing import PreprocessingFn, Tf1Tracer, Tf2Tracer, Tracer

_TRIAL_ROWS = 1024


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
    stats_options_updater: Callable[..., Any] | None = None

    def stats_options(self, schema: schema_pb2.Schema, graph_dir: Path | None = None) -> Any:
        return stats_options(self.stats_options_updater, schema, graph_dir)


@dataclass(frozen=True)
class Fitted:
    """A finished transform. It needs the graph's folder and the work area to stay in place.

    Attributes:
        key: Names what it computes, for work that is continued.
        skips_filters: The function filters rows, in a way that scoring can leave out.
    """

    transform: BatchTransform
    schema: schema_pb2.Schema
    output_sources: Mapping[str, Sequence[str]]
    analysis: Analysis
    tracer: Tracer
    key: str
    skips_filters: bool
    label: LabelRepair | None

    def materialize(self, *arguments: Any) -> list[Receipt]:
        """Transforms the rows. The arguments are those of a `Materializer` call."""
        with self.tracer.locating_errors():
            return Materializer(self.transform, self.key, NEEDS)(*arguments)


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
    care = None
    if label is not None:
        guarded = () if preprocessing.keep_filled_labels else sources[label]
        care = LabelRepair(label, guarded, _rounded_source(tracer, label, datasets[0].schema))
    has_filters = bool(named_filters(tracer.graph.outputs, tracer.graph.inputs))
    program, schema = tracer.save(graph_dir, label)
    transform = BatchTransform(program, features, schema, care)
    skips = has_filters and _passes_every_row(graph_dir, Chain(datasets), list(sources))
    return Fitted(transform, schema, sources, analysis, tracer, graph_key(graph_dir), skips, care)


def _rounded_source(tracer: Tracer, label: str, stored: pa.Schema | None) -> str | None:
    """The raw column that the label only passes on, if float32 could lose digits on the way."""
    inputs, output = tracer.graph.inputs, tracer.graph.outputs[label]
    name = feature_passed_on(output, inputs)
    if name is None or stored is None or name not in stored.names:
        return None
    is_one_number = output.dtype != tf.string and output.shape[1:].num_elements() == 1
    kind = value_type(stored.field(name).type)
    is_wide = kind in (pa.float64(), pa.int64(), pa.uint64()) or pa.types.is_decimal(kind)
    rounds = tf.float32 in (inputs[name].dtype, output.dtype)
    return name if is_one_number and is_wide and rounds else None


def _passes_every_row(graph_dir: Path, chain: Chain, outputs: Sequence[str]) -> bool:
    """Tries on the first rows whether the graph's filters can be skipped, as scoring needs."""
    batches = (batch for unit in chain.units for batch in chain.read(unit, rows=_TRIAL_ROWS))
    for batch in islice(batches, 1):
        with suppress(InputError):
            transform = SavedTransform(graph_dir, unfiltered=True)
            return transform.apply(batch, outputs).num_rows == batch.num_rows
    return False
