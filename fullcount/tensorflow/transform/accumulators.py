"""What a worker keeps for each kind of analyzer while it reads a unit.

The per-key accumulators take no Python step for each row.
"""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from fullcount.features.token_counts import (
    SpillBlock,
    SpillWriter,
    count_tokens,
    token_buckets,
    without_line_breaks,
)
from fullcount.tensorflow.tensors import tensor_to_array
from fullcount.tensorflow.transform.tft_internals import analyzers as tft_analyzers
from fullcount.tensorflow.transform.tft_internals import computes_variance, reduction_of

# They work in the type they are given, and float32 loses too much over large batches.
_DOUBLE_PRECISION = (tft_analyzers.WeightedMeanAndVarCombiner, tft_analyzers.CovarianceCombiner)
# Keys, and arrays whose first axis follows them.
_Keyed = tuple[pa.Array, list[np.ndarray]]
_UFUNCS = {np.max: np.maximum, np.nanmax: np.fmax, np.sum: np.add}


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
        self._blocks: list[SpillBlock] = []

    def state(self) -> list[SpillBlock]:
        return self._blocks

    def merge(self, state: list[SpillBlock], spill_path: Path) -> None:
        self._blocks += [replace(block, path=spill_path) for block in state]

    def result(self) -> list[SpillBlock]:
        return self._blocks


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
        self._blocks.append(spill.append_bucketed(counts, token_buckets(counts)))


class KeepBatches(_Spilling):
    """Saves the analyzer's input as it is, for stock analysis to read."""

    def __init__(self) -> None:
        super().__init__()
        self._held: list[bytes] = []

    def add(self, prepared: list[np.ndarray]) -> None:
        self._held.append(pickle.dumps(tuple(prepared)))
        self.held_bytes += len(self._held[-1])

    def flush(self, spill: SpillWriter) -> None:
        self._blocks += map(spill.append_bytes, self._held)
        self._held, self.held_bytes = [], 0


def per_key_accumulator(combiner: Any) -> Callable[[Any], Accumulator] | None:
    """The class that evaluates this combiner per key, if there is one."""
    if type(combiner) is tft_analyzers.QuantilesCombiner:
        return QuantilesPerKey
    if type(combiner) is tft_analyzers.NumPyCombiner and _ufunc(combiner):
        return ReducePerKey
    if type(combiner) is tft_analyzers.WeightedMeanAndVarCombiner and computes_variance(combiner):
        return MomentsPerKey
    return None


class _PerKey(Accumulator):
    """The result is the keys in ascending order, and the combiner's outputs for each."""

    def __init__(self, combiner: Any) -> None:
        self._combiner = combiner

    def prepare(self, tensors: Sequence[tf.Tensor]) -> _Keyed:
        return tensor_to_array(tensors[0]), [np.asarray(tensor) for tensor in tensors[1:]]

    def _typed(self, keys: pa.Array, outputs: Sequence[Any]) -> _Keyed:
        types = [info.dtype.as_numpy_dtype for info in self._combiner.output_tensor_infos()]
        return keys, [np.array(o, dtype) for o, dtype in zip(outputs, types, strict=True)]


class _Table(_PerKey):
    """Holds rows of partial results, and reduces them to one row a key whenever they double."""

    def __init__(self, combiner: Any) -> None:
        super().__init__(combiner)
        self._parts: list[_Keyed] = []

    def _reduce(self, columns: list[np.ndarray], starts: np.ndarray) -> list[np.ndarray]:
        raise NotImplementedError

    def _outputs(self, columns: list[np.ndarray]) -> list[np.ndarray]:
        return columns

    def add(self, prepared: _Keyed) -> None:
        if len(prepared[0]):
            self._parts.append(prepared)
            if sum(len(keys) for keys, _ in self._parts) >= 2 * len(self._parts[0][0]):
                self.state()

    def state(self) -> _Keyed | None:
        if not self._parts:
            return None
        keys, order, starts = _group(pa.concat_arrays([keys for keys, _ in self._parts]))
        chunks = zip(*(columns for _, columns in self._parts), strict=True)
        self._parts = [(keys, self._reduce([np.concatenate(c)[order] for c in chunks], starts))]
        return self._parts[0]

    def merge(self, state: _Keyed | None, spill_path: Path) -> None:
        if state is not None:
            self.add(state)

    def result(self) -> _Keyed:
        if (state := self.state()) is None:
            nothing: list[Any] = [[] for _ in self._combiner.output_tensor_infos()]
            return self._typed(pa.array([], pa.large_binary()), nothing)
        order = pc.sort_indices(state[0]).to_numpy()
        return self._typed(state[0].take(order), [c[order] for c in self._outputs(state[1])])


class ReducePerKey(_Table):
    """Counts, sums, minima and maxima."""

    def _reduce(self, columns: list[np.ndarray], starts: np.ndarray) -> list[np.ndarray]:
        return [_ufunc(self._combiner).reduceat(column, starts) for column in columns]


class MomentsPerKey(_Table):
    """Means and variances, pooled in double precision."""

    def prepare(self, tensors: Sequence[tf.Tensor]) -> _Keyed:
        keys, columns = super().prepare(tensors[:4])  # The last tensor is an unused weight.
        return keys, [np.nan_to_num(column).astype(np.float64) for column in columns]

    def _reduce(self, columns: list[np.ndarray], starts: np.ndarray) -> list[np.ndarray]:
        counts, means, variances = columns
        totals = np.add.reduceat(counts, starts)
        divisors = np.maximum(totals, 1)
        pooled = np.add.reduceat(counts * means, starts) / divisors
        shifts = means - np.repeat(pooled, np.diff(starts, append=len(means)), axis=0)
        spread = np.add.reduceat(counts * (variances + shifts**2), starts) / divisors
        return [totals, pooled, spread]

    def _outputs(self, columns: list[np.ndarray]) -> list[np.ndarray]:
        return columns[1:]


class QuantilesPerKey(_PerKey):
    """A sketch for each key, fed all of that key's rows in a batch at once."""

    def __init__(self, combiner: Any) -> None:
        super().__init__(combiner)
        self._sketches: dict[bytes, Any] = {}

    def add(self, prepared: _Keyed) -> None:
        keys, order, starts = _group(prepared[0])
        groups = (np.split(column[order], starts[1:]) for column in prepared[1])
        for key, *values in zip(keys.to_pylist(), *groups, strict=False):
            self._combiner.add_input(self._sketch(key), values)

    def state(self) -> dict[bytes, Any]:
        return {key: self._combiner.compact(sketch) for key, sketch in self._sketches.items()}

    def merge(self, state: dict[bytes, Any], spill_path: Path) -> None:
        for key, sketch in state.items():
            self._combiner.merge_accumulators([self._sketch(key), sketch])

    def result(self) -> _Keyed:
        keys = sorted(self._sketches)
        edges = [self._combiner.extract_output(self._sketches[key])[0] for key in keys]
        return self._typed(pa.array(keys, pa.large_binary()), [edges])

    def _sketch(self, key: bytes) -> Any:
        if key not in self._sketches:
            self._sketches[key] = self._combiner.create_accumulator()
        return self._sketches[key]


def _group(keys: pa.Array) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """The distinct keys, an order that puts equal keys together, and where each group starts."""
    encoded = pc.dictionary_encode(keys)
    codes = encoded.indices.to_numpy()
    sizes = np.bincount(codes, minlength=len(encoded.dictionary))
    return encoded.dictionary, np.argsort(codes, kind="stable"), np.cumsum(sizes) - sizes


def _ufunc(combiner: Any) -> Any:
    return _UFUNCS.get(reduction_of(combiner))
