"""How often each value occurs: exact, until a table outgrows its share of memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.engine.kernels.buffers import (
    binary_array,
    binary_parts,
    first_words,
    offsets_of,
    words_of,
)
from fullcount.engine.kernels.columns import cast, wrapped
from fullcount.engine.kernels.hash_table import count_integers, count_values
from fullcount.engine.kernels.hashing import hash_bytes
from fullcount.statistics.distribution import narrowed

# A distinct count from this many smallest hashes has a standard error of 1 / 256.
SKETCH_SIZE = 2**16
_POWERS_OF_TEN = 10 ** np.arange(1, 20, dtype=np.uint64)
_NO_HASHES = np.empty(0, np.uint64)


@dataclass(frozen=True)
class Frequencies:
    """Distinct values and their weights, in no order.

    Attributes:
        error: By how much any weight may be too low, after `compact` has dropped rare values.
        dropped: The smallest hashes of those values, from which their number is estimated.
    """

    values: pa.Array
    weights: np.ndarray
    error: float = 0
    dropped: Any = None

    @classmethod
    def of(
        cls,
        chunks: Sequence[pa.Array],
        weights: Sequence[np.ndarray] | None = None,
        expected: int = 0,
    ) -> "Frequencies":
        if chunks[0].type == pa.int64():
            numbers = np.concatenate(list(map(words_of, chunks)))
            if counted := count_integers(numbers, np.concatenate(weights) if weights else None):
                return cls(wrapped(counted[0]), counted[1])
        return cls(*count_values(chunks, weights, expected))

    def __reduce__(self) -> tuple[Any, ...]:
        """As narrow NumPy arrays, which are written to a file and read back without a copy."""
        if self.values.type != pa.large_binary():
            return Frequencies, (self.values, self.weights, self.error, self.dropped)
        offsets, data = binary_parts(self.values)
        text = narrowed(offsets[1:] - offsets[:-1])[0], data[offsets[0] : offsets[-1]]
        return _from_text_arrays, (*text, narrowed(self.weights), self.error, self.dropped)

    def lengths(self) -> np.ndarray:
        """The length in bytes of each value as text."""
        if self.values.type == pa.int64():
            numbers = words_of(self.values)
            digits = _POWERS_OF_TEN.searchsorted(np.abs(numbers).view(np.uint64), "right") + 1
            return digits + (numbers < 0)
        offsets, _ = binary_parts(cast(self.values, pa.large_binary()))
        return offsets[1:] - offsets[:-1]

    @classmethod
    def merge(cls, parts: Sequence["Frequencies"]) -> "Frequencies":
        values, weights = [part.values for part in parts], [part.weights for part in parts]
        merged = cls.of(values, weights, expected=sum(map(len, values)) // 2)
        hashes = [part.dropped for part in parts if part.dropped is not None]
        dropped = _smallest(np.concatenate(hashes)) if hashes else None
        return cls(merged.values, merged.weights, sum(part.error for part in parts), dropped)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.weights.nbytes

    @property
    def distinct(self) -> int:
        if self.dropped is None:
            return len(self.values)
        hashes = _smallest(np.concatenate([self.dropped, _hashes(self.values)]))
        if len(hashes) < SKETCH_SIZE:
            return len(hashes)
        return round((SKETCH_SIZE - 1) * 2.0**64 / float(hashes[-1]))

    def compact(self, nbytes: int) -> "Frequencies":
        """Drops the rarest values if the table is over `nbytes`, leaving at most half of that."""
        if self.nbytes <= nbytes:
            return self
        room = len(self.values) * nbytes // (2 * self.nbytes)
        threshold = np.partition(self.weights, -room - 1)[-room - 1].item()
        kept = self.weights > threshold
        # Of the values at the threshold as many stay as fit, so that some always remain.
        kept[np.flatnonzero(self.weights == threshold)[: room - kept.sum()]] = True
        earlier = _NO_HASHES if self.dropped is None else self.dropped
        dropped = _smallest(np.concatenate([earlier, _hashes(self.values)[~kept]]))
        return Frequencies(
            self.values.filter(pa.array(kept)), self.weights[kept], self.error + threshold, dropped
        )

    def top(self, count: int) -> tuple[pa.Array, np.ndarray]:
        """The most frequent values and their weights. As in TFDV, the greater value wins a tie."""
        if (count := min(count, len(self.values))) == 0:
            return self.values[:0], self.weights[:0]
        (rows,) = (self.weights >= np.partition(self.weights, -count)[-count]).nonzero()
        weights, keys = self.weights[rows], _sort_keys(self.values)[rows]
        if (spare := len(rows) - count) > 0:
            is_tied = weights == weights.min()
            kept = ~is_tied | (keys >= np.partition(keys[is_tied], spare)[spare])
            rows, weights, keys = rows[kept], weights[kept], keys[kept]
        order = np.lexsort((keys, weights))[::-1]
        if ((keys[order][1:] == keys[order][:-1]) & (np.diff(weights[order]) == 0)).any():
            table = pa.table({"value": self.values.take(wrapped(rows)), "weight": weights})
            by = [("weight", "descending"), ("value", "descending")]
            order = pc.select_k_unstable(table, count, by).to_numpy()
        return self.values.take(wrapped(rows[order[:count]])), weights[order[:count]]


def _sort_keys(values: pa.Array) -> np.ndarray:
    """Numbers that sort as the values do. Different values may share one."""
    if values.type == pa.large_binary():
        return first_words(values)
    return values.to_numpy(zero_copy_only=False)


def _from_text_arrays(
    lengths: np.ndarray, data: np.ndarray, weights: tuple[np.ndarray, np.dtype], *rest: Any
) -> Frequencies:
    values = binary_array(pa.large_binary(), offsets_of(lengths), data)
    return Frequencies(values, np.asarray(*weights), *rest)


def _hashes(values: pa.Array) -> np.ndarray:
    return hash_bytes(cast(values, pa.large_binary()))


def _smallest(hashes: np.ndarray) -> np.ndarray:
    hashes = np.sort(hashes)  # NumPy's `unique` takes many times as long.
    return hashes[np.append(True, hashes[1:] != hashes[:-1])[: len(hashes)]][:SKETCH_SIZE].copy()
