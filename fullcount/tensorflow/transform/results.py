"""Turns merged accumulators into the values of the analyzers' output tensors.

Analyzers that have no fast path run through tf.Transform's own Beam implementation.
"""

import dataclasses
import pickle
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import GenericAlias
from typing import Any

import apache_beam as beam
import numpy as np
import tensorflow as tf

from fullcount.engine import Parallelism
from fullcount.engine.beam import beam_pipeline, save_as_list
from fullcount.errors import InputError, notify, quote
from fullcount.features.token_counts import SpillBlock
from fullcount.features.vocabulary import (
    Vocabulary,
    VocabularyFile,
    VocabularySizes,
    entries_of,
    write_vocabularies,
)
from fullcount.tensorflow.transform.analyzers import Analyzer
from fullcount.tensorflow.transform.tft_internals import (
    ConstructBeamPipelineVisitor,
    join_boundary_rows,
    nodes,
    tf_utils,
)
from fullcount.tensorflow.transform.tft_internals import analyzer_nodes as ops
from fullcount.tensorflow.transform.tft_internals import analyzers as tft_analyzers


def sink_values(
    analyzers: Sequence[Analyzer],
    results: Sequence[Any],
    graph: tf.Graph,
    parallelism: Parallelism,
    work_dir: Path,
) -> dict[str, Any]:
    """Values by sink name, given each analyzer's `Accumulator.result`. Writes their assets."""
    assets = work_dir / "assets"
    assets.mkdir(parents=True, exist_ok=True)
    pairs = list(zip(analyzers, results, strict=True))
    finishers = [_Finisher(*pair, graph, assets) for pair in pairs if not pair[0].stock_reason]
    counting = [f for f in finishers if f.analyzer.operation(ops.VocabularyAccumulate)]
    sizes = write_vocabularies([f.vocabulary() for f in counting], parallelism, work_dir)
    for finisher, size in zip(counting, sizes, strict=True):
        finisher.result = size
    stock = [pair for pair in pairs if pair[0].stock_reason]
    values = _run_stock_analyzers(stock, graph, assets, work_dir)
    for finisher in finishers:
        values |= finisher.sink_values()
    return values


def known_vocabulary_values(
    analyzers: Sequence[Analyzer], sizes: Mapping[str, int], graph: tf.Graph, assets: Path
) -> dict[str, Any]:
    """Values by sink name for vocabularies that are in `assets` already, with known `sizes`."""
    values: dict[str, Any] = {}
    for analyzer in analyzers:
        size = sizes[_file_name(analyzer.operation(ops.VocabularyOrderAndWrite))]
        values |= _Finisher(analyzer, VocabularySizes(size, size), graph, assets).sink_values()
    return values


def check_file_names(analyzers: Sequence[Analyzer]) -> None:
    writers: dict[str, str] = {}
    for analyzer in analyzers:
        if write := analyzer.operation(ops.VocabularyOrderAndWrite):
            name = _file_name(write)
            if name in writers:
                raise InputError(
                    f"The analyzers {writers[name]} and {analyzer.name} both write the vocabulary "
                    f"{quote(name)}. Give each a vocab_filename of its own."
                )
            writers[name] = analyzer.name


class _Finisher(nodes.Visitor):
    """Evaluates the steps of one analyzer that come after accumulating."""

    def __init__(self, analyzer: Analyzer, result: Any, graph: tf.Graph, assets: Path) -> None:
        self.analyzer = analyzer
        self.result = result
        self._graph = graph
        self._assets = assets

    def sink_values(self) -> dict[str, Any]:
        visit = nodes.Traverser(self).visit_value_node
        return {sink.tensor.name: visit(sink.future) for sink in self.analyzer.sinks}

    def vocabulary(self) -> Vocabulary:
        prune = self.analyzer.operation(ops.VocabularyPrune)
        return Vocabulary(self.result, prune.frequency_threshold, prune.top_k, self._file())

    def visit(self, operation: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        match operation:
            case ops.TensorSource() | ops.ExtractVocabularyReservedTokens():
                return (self.result,)
            case ops.ExtractCombineMergeOutputs():
                return tuple(inputs[0])
            case ops.CacheableCombinePerKeyFormatKeys():
                keys, outputs = inputs[0]
                return (keys.to_numpy(zero_copy_only=False), *outputs)
            case ops.CacheableCombinePerKeyFormatLarge():
                keys, outputs = inputs[0]
                rows = (",".join(map(str, row)) for row in zip(*outputs, strict=True))
                return (zip(rows, keys.to_pylist(), strict=True),)
            case ops.ScaleAndFlattenPerKeyBucketBouandaries():
                if not len(inputs[0]):
                    raise InputError(
                        f"{self.analyzer.name} needs at least one row, but the analysed splits "
                        "have none. Check splits_config and the input."
                    )
                return join_boundary_rows(inputs[0])
            case ops.VocabularyMerge():
                return (self.result.distinct,)
            case ops.VocabularyPrune():
                return (self.result.kept,)
            case ops.VocabularyCount():
                return (np.int64(max(1, inputs[0])),)
            case ops.VocabularyOrderAndWrite():
                file = self._file()
                if not isinstance(self.result, VocabularySizes):
                    file.write([entries_of(inputs[0])])
                return (str(file.path),)
        return inputs  # The step is done, or only concerns Beam.

    def validate_value(self, value: Any) -> None:
        pass

    def _file(self) -> VocabularyFile:
        write = self.analyzer.operation(ops.VocabularyOrderAndWrite)
        reserved: tuple[Any, ...] = ()
        if extract := self.analyzer.operation(ops.ExtractVocabularyReservedTokens):
            reserved = tuple(tf_utils.fetch_vocabulary_reserved_tokens(self._graph, extract.name))
        return VocabularyFile(
            path=self._assets / _file_name(write),
            is_tfrecord=write.file_format == "tfrecord_gzip",
            store_frequency=bool(write.store_frequency),
            fingerprint_shuffle=bool(write.fingerprint_shuffle),
            reserved=reserved,
            dummy=tft_analyzers.get_empy_vocabulary_dummy_value(write.input_dtype)[1],
        )


def _file_name(write: ops.VocabularyOrderAndWrite) -> str:
    suffix = ".tfrecord.gz" if write.file_format == "tfrecord_gzip" else ""
    return Path(write.vocab_filename).name + suffix


def _run_stock_analyzers(
    analyzers: Sequence[tuple[Analyzer, Sequence[SpillBlock]]],
    graph: tf.Graph,
    assets: Path,
    work_dir: Path,
) -> dict[str, Any]:
    """Values by sink name, given the batches that the pass over the units saved.

    It runs in this process whatever the runner, since some runners get side inputs wrong.
    """
    if not analyzers:
        return {}
    folder = Path(tempfile.mkdtemp(prefix="stock-", dir=work_dir))
    paths: dict[str, Path] = {}
    with beam_pipeline(["--runner=FnApiRunner"]) as pipeline:
        fields = dataclasses.fields(ConstructBeamPipelineVisitor.ExtraArgs)
        known: Any = {"base_temp_dir": str(assets), "pipeline": pipeline, "graph": graph}
        arguments = ConstructBeamPipelineVisitor.ExtraArgs(*(known.get(f.name) for f in fields))
        for analyzer, blocks in analyzers:
            notify(
                f"The analyzer {analyzer.name} runs through stock tf.Transform, on one core and "
                f"outside the memory budget, because {analyzer.stock_reason}."
            )
            traverser = nodes.Traverser(_Builder(arguments, blocks))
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
    def __init__(self, arguments: Any, blocks: Sequence[SpillBlock]) -> None:
        super().__init__(arguments)
        self._pipeline = arguments.pipeline
        self._blocks = blocks

    def visit(self, operation: Any, inputs: tuple[Any, ...]) -> Any:
        if not isinstance(operation, ops.TensorSource):
            return super().visit(operation, inputs)
        blocks = self._pipeline | operation.label >> beam.Create(self._blocks, reshuffle=False)
        batch_type = GenericAlias(tuple, (Any,) * len(operation.tensors))
        read = beam.Map(lambda e: pickle.loads(e.read_bytes())).with_output_types(batch_type)
        return (blocks | f"Read[{operation.label}]" >> read,)
