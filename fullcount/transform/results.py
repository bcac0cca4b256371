"""Turns merged accumulators into the values of the analyzers' output tensors."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from fullcount.engine import Parallelism
from fullcount.errors import InputError, quote
from fullcount.transform.analyzers import Analyzer
from fullcount.transform.stock_analysis import run_stock_analyzers
from fullcount.transform.tft_internals import analyzer_nodes as ops
from fullcount.transform.tft_internals import analyzers as tft_analyzers
from fullcount.transform.tft_internals import join_boundary_rows, nodes, tf_utils
from fullcount.vocabulary.file import VocabularyFile, entries_of
from fullcount.vocabulary.ranking import Vocabulary, VocabularySizes, write_vocabularies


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
    values = run_stock_analyzers(stock, graph, assets, work_dir)
    for finisher in finishers:
        values |= finisher.sink_values()
    return values


def known_vocabulary_values(
    analyzers: Sequence[Analyzer], sizes: Mapping[str, int], graph: tf.Graph, assets: Path
) -> dict[str, Any]:
    """The same for vocabularies that are in `assets` already, with their sizes by file name."""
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
