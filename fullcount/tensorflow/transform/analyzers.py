"""Finds the analyzers in a traced graph, and decides how each is evaluated."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import tensorflow as tf

from fullcount.tensorflow.transform.accumulators import (
    Combine,
    CountTokens,
    KeepBatches,
    Quantiles,
    per_key_accumulator,
)
from fullcount.tensorflow.transform.tft_internals import COUNTED_ORDERINGS, is_one_unweighted_stream
from fullcount.tensorflow.transform.tft_internals import analyzer_nodes as ops
from fullcount.tensorflow.transform.tft_internals import analyzers as tft_analyzers
from fullcount.tensorflow.transform.tracing import source_of

_KNOWN_OPERATIONS = (
    ops.TensorSource,
    ops.CacheableCombineAccumulate,
    ops.CacheableCombineMerge,
    ops.ExtractCombineMergeOutputs,
    ops.FlattenLists,
    ops.CacheableCombinePerKeyAccumulate,
    ops.CacheableCombinePerKeyMerge,
    ops.CacheableCombinePerKeyFormatKeys,
    ops.CacheableCombinePerKeyFormatLarge,
    ops.ScaleAndFlattenPerKeyBucketBouandaries,
    ops.VocabularyAccumulate,
    ops.VocabularyMerge,
    ops.VocabularyPrune,
    ops.VocabularyCount,
    ops.ExtractVocabularyReservedTokens,
    ops.VocabularyOrderAndWrite,
)
# How tf.Transform masks out the tokens that a text file cannot hold: operation, input to follow.
_LINE_FILTER = (("GatherV2", 1), ("Squeeze", 0), ("Where", 0), ("Reshape", 0), ("LogicalNot", 0))


@dataclass(frozen=True)
class Analyzer:
    """One call such as `tft.mean(x)`.

    Attributes:
        tensors: What it is fed, batch by batch.
        nodes: Its steps in tf.Transform's analysis graph.
        accumulator: Creates its `Accumulator`.
        is_cacheable: Whether its settings alone say how it accumulates, with no user code.
        stock_reason: Why it needs stock analysis, if it does.
        skips_empty: For an unweighted vocabulary, whether it leaves out empty tokens. Else None.
    """

    name: str
    tensors: Sequence[tf.Tensor]
    sinks: Sequence[ops.TensorSink]
    nodes: Sequence[Any]
    accumulator: partial[Any]
    is_cacheable: bool
    stock_reason: str = ""
    skips_empty: bool | None = None

    def operation(self, kind: type) -> Any:
        return _operation(self.nodes, kind)


def find_analyzers(sinks: Iterable[ops.TensorSink]) -> list[Analyzer]:
    by_source = defaultdict(list)
    for sink in sinks:
        by_source[source_of(sink)].append(sink)
    return [_analyzer(source.operation_def, sinks) for source, sinks in by_source.items()]


def _analyzer(source: ops.TensorSource, sinks: list[ops.TensorSink]) -> Analyzer:
    nodes = [sink.future.parent_operation for sink in sinks]
    for node in nodes:
        nodes += [value.parent_operation for value in node.inputs]
    name = source.label.removeprefix("TensorSource[").removesuffix("]").replace("#", "/")
    tensors = list(source.tensors)
    if reason := _stock_reason(nodes):
        return Analyzer(name, tensors, sinks, nodes, partial(KeepBatches), False, reason)
    if _operation(nodes, ops.VocabularyAccumulate):
        unfiltered = _before_line_filter(tensors[0]) if len(tensors) == 1 else None
        count = partial(CountTokens, drop_line_breaks=unfiltered is not None)
        tensors = tensors if unfiltered is None else [unfiltered]
        skips_empty = unfiltered is not None if len(tensors) == 1 else None
        return Analyzer(name, tensors, sinks, nodes, count, True, "", skips_empty)
    kind: Any = Combine
    if per_key := _operation(nodes, ops.CacheableCombinePerKeyAccumulate):
        combiner = per_key.combiner
        kind = per_key_accumulator(combiner)
    else:
        combiner = _operation(nodes, ops.CacheableCombineAccumulate).combiner
        if type(combiner) is tft_analyzers.QuantilesCombiner:
            kind = Quantiles if is_one_unweighted_stream(combiner) else Combine
    combine = partial(kind, combiner)
    is_stock_combiner = type(combiner).__module__.startswith("tensorflow_transform.")
    return Analyzer(name, tensors, sinks, nodes, combine, is_stock_combiner)


def _stock_reason(nodes: Sequence[Any]) -> str:
    if not all(isinstance(node.operation_def, _KNOWN_OPERATIONS) for node in nodes):
        return "it is a Beam PTransform"
    if vocabulary := _operation(nodes, ops.VocabularyAccumulate):
        if vocabulary.vocab_ordering_type not in COUNTED_ORDERINGS:
            return "it ranks tokens by their labels"
        if _operation(nodes, ops.VocabularyPrune).key_fn:
            return "it has a key_fn"
    per_key = _operation(nodes, ops.CacheableCombinePerKeyAccumulate)
    if per_key and not per_key_accumulator(per_key.combiner):
        return "it has a per-key combiner of its own"
    return ""


def _operation(nodes: Sequence[Any], kind: type) -> Any:
    return next((n.operation_def for n in nodes if isinstance(n.operation_def, kind)), None)


def _before_line_filter(tokens: tf.Tensor) -> tf.Tensor | None:
    """The tokens before tf.Transform runs a regular expression over every one of them.

    Filtering the distinct tokens after counting gives the same vocabulary for a third less work.
    """
    mask = tokens
    for op_type, position in _LINE_FILTER:
        if mask.op.type != op_type:
            return None
        mask = mask.op.inputs[position]
    pattern = tft_analyzers.get_vocab_newline_characters_regex(tf.string, "text")
    if mask.op.type == "StaticRegexFullMatch" and mask.op.get_attr("pattern").decode() == pattern:
        return mask.op.inputs[0]
    return None
