"""Runs the analyzers that have no fast path through tf.Transform's own Beam implementation."""

import dataclasses
import pickle
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import GenericAlias
from typing import Any

import apache_beam as beam
import tensorflow as tf

from fullcount.engine.beam import beam_pipeline, save_as_list
from fullcount.errors import InputError, notify
from fullcount.transform.analyzers import Analyzer
from fullcount.transform.tft_internals import ConstructBeamPipelineVisitor, analyzer_nodes, nodes
from fullcount.vocabulary.spill import Extent


def run_stock_analyzers(
    analyzers: Sequence[tuple[Analyzer, Sequence[Extent]]],
    graph: tf.Graph,
    assets: Path,
    work_dir: Path,
) -> dict[str, Any]:
    """Values by sink name, given the batches that the counted pass over the units saved.

    It runs in this process whatever the runner, since some runners get side inputs wrong.
    """
    if not analyzers:
        return {}
    folder = Path(tempfile.mkdtemp(prefix="stock-", dir=work_dir))
    paths: dict[str, Path] = {}
    with beam_pipeline(["--runner=FnApiRunner"]) as pipeline:
        fields = dataclasses.fields(ConstructBeamPipelineVisitor.ExtraArgs)
        given: Any = {"base_temp_dir": str(assets), "pipeline": pipeline, "graph": graph}
        arguments = ConstructBeamPipelineVisitor.ExtraArgs(*(given.get(f.name) for f in fields))
        for analyzer, extents in analyzers:
            notify(
                f"The analyzer {analyzer.name} runs through stock tf.Transform, on one core and "
                f"outside the memory budget, because {analyzer.stock_reason}."
            )
            traverser = nodes.Traverser(_Builder(arguments, extents))
            for sink in analyzer.sinks:
                path = paths[sink.tensor.name] = folder / str(len(paths))
                save_as_list(traverser.visit_value_node(sink.future), path)
    values = {}
    for name, path in paths.items():
        outputs = pickle.loads(path.read_bytes())
        if len(outputs) != 1:
            raise InputError(
                f"The analyzer output {name} has {len(outputs)} values. Its PTransform must give "
                "exactly one element for each output."
            )
        values[name] = outputs[0]
    return values


class _Builder(ConstructBeamPipelineVisitor):
    def __init__(self, arguments: Any, extents: Sequence[Extent]) -> None:
        super().__init__(arguments)
        self._pipeline = arguments.pipeline
        self._extents = extents

    def visit(self, operation: Any, inputs: tuple[Any, ...]) -> Any:
        if not isinstance(operation, analyzer_nodes.TensorSource):
            return super().visit(operation, inputs)
        extents = self._pipeline | operation.label >> beam.Create(self._extents, reshuffle=False)
        batch_type = GenericAlias(tuple, (Any,) * len(operation.tensors))
        read = beam.Map(lambda e: pickle.loads(e.read_bytes())).with_output_types(batch_type)
        return (extents | f"Read[{operation.label}]" >> read,)
