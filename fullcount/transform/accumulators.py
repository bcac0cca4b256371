"""What a worker keeps for each kind of analyzer while it reads a unit."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from fullcount.tensors.bridge import tensor_to_array
from fullcount.transform.tft_internals import analyzers as tft_analyzers
from fullcount.vocabulary.spill import Extent, SpillWriter
from fullcount.vocabulary.token_counts import count_tokens, token_buckets, without_line_breaks

# They work in the type they are given, and float32 loses too much over large batches.
_DOUBLE_PRECISION = (tft_analyzers.WeightedMeanAndVarCombiner, tft_analyzers.CovarianceCombiner)


class Accumulator(ABC):
    """Takes in batches on a worker, or the workers' states, in unit order, in the main process."""

    held_bytes = 0

    def prepare(self, tensors: Sequence[tf.Tensor]) -> Any:
        """The share of the work on a batch that touches no state, and may run on any thread."""
        return [np.asarray(tensor) for tensor in tensors]

    @abstractmethod
    def add(self, prepared: Any) -> None: ...

    def flush(self, spill: SpillWriter) -> None:  # noqa: B027
        """Moves `held_bytes` to disk."""

    @abstractmethod
    def state(self) -> Any: ...

    @abstractmethod
    def merge(self, state: Any, spill_path: Path) -> None: ...

    @abstractmethod
    def result(self) -> Any: ...


class Combine(Accumulator):
    """Runs one of tf.Transform's own combiners."""

    def __init__(self, combiner: Any) -> None:
        self._combiner = combiner
        self._accumulator = combiner.create_accumulator()

    def prepare(self, tensors: Sequence[tf.Tensor]) -> Any:
        values = super().prepare(tensors)
        if isinstance(self._combiner, _DOUBLE_PRECISION):
            return [v.astype(np.float64) if v.dtype.kind == "f" else v for v in values]
        return values

    def add(self, prepared: Any) -> None:
        self._accumulator = self._combiner.add_input(self._accumulator, prepared)

    def state(self) -> Any:
        return self._combiner.compact(self._accumulator)

    def merge(self, state: Any, spill_path: Path) -> None:
        self._accumulator = self._combiner.merge_accumulators([self._accumulator, state])

    def result(self) -> Any:
        return self._combiner.extract_output(self._accumulator)


class Quantiles(Combine):
    """Unweighted quantiles of one stream. The sketch gets each value once, weighted by its count,
    which keeps its error bound and saves most of the work where values repeat."""

    def prepare(self, tensors: Sequence[tf.Tensor]) -> Any:
        values, counts = np.unique(np.asarray(tensors[0]), return_counts=True)
        return pa.array(values), pa.array(counts.astype(np.float64))

    def add(self, prepared: Any) -> None:
        self._accumulator.AddValues(*prepared)


class _Spilling(Accumulator):
    """Its state is on disk, and its result says where."""

    def __init__(self) -> None:
        self._extents: list[Extent] = []

    def state(self) -> list[Extent]:
        return self._extents

    def merge(self, state: list[Extent], spill_path: Path) -> None:
        self._extents += [replace(extent, path=spill_path) for extent in state]

    def result(self) -> list[Extent]:
        return self._extents


class CountTokens(_Spilling):
    """Exact counts, or sums of weights, by token."""

    def __init__(self, drop_line_breaks: bool) -> None:
        super().__init__()
        self._drop_line_breaks = drop_line_breaks
        self._held: list[list[pa.Array]] = []

    def prepare(self, tensors: Sequence[tf.Tensor]) -> list[pa.Array]:
        return [tensor_to_array(tensor) for tensor in tensors]

    def add(self, prepared: list[pa.Array]) -> None:
        self._held.append(prepared)
        self.held_bytes += sum(array.nbytes for array in prepared)

    def flush(self, spill: SpillWriter) -> None:
        if not self._held:
            return
        counts = count_tokens(*zip(*self._held, strict=True))
        self._held, self.held_bytes = [], 0
        if self._drop_line_breaks:
            counts = without_line_breaks(counts)
        self._extents.append(spill.append_bucketed(counts, token_buckets(counts)))


class KeepBatches(_Spilling):
    """Saves the analyzer's input as it is, for stock analysis to read."""

    def __init__(self) -> None:
        super().__init__()
        self._held: list[bytes] = []

    def add(self, prepared: list[np.ndarray]) -> None:
        self._held.append(pickle.dumps(tuple(prepared)))
        self.held_bytes += len(self._held[-1])

    def flush(self, spill: SpillWriter) -> None:
        self._extents += map(spill.append_bytes, self._held)
        self._held, self.held_bytes = [], 0
