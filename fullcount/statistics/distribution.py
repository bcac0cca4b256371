"""Numbers as a sorted table of distinct values and their weights, with exact moments."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fullcount.engine.kernels.hash_table import count_integers

# Values that are tried first, so that a column of fractions is not converted whole.
_PROBE_SIZE = 64
# Extended precision takes several copies of 16 bytes a value.
_SUMMED_AT_ONCE = 2**16
_WORTH_NARROWING = 2**12


class Sums(NamedTuple):
    """Sums of the values and of their squares, as exact fractions, and the weight of zeros."""

    total: Fraction
    squares: Fraction
    zeros: float


@dataclass(frozen=True)
class Distribution:
    """Weights are counts unless the rows are weighted.

    Attributes:
        values, weights: The finite values. Exact until `compact` thins them out.
        rank_error: By how much weight a rank in that table may be off.
        thinned: The sums over the finite values, saved when `compact` drops some of them.
    """

    values: np.ndarray
    weights: np.ndarray
    nans: float = 0
    minus_infinities: float = 0
    plus_infinities: float = 0
    rank_error: float = 0
    thinned: Sums | None = None

    @classmethod
    def of(cls, numbers: np.ndarray, weights: np.ndarray | None = None) -> "Distribution":
        values, weights = _tabulate(numbers, weights)
        if values.dtype.kind != "f":
            return cls(values, weights)
        values = values.astype(np.float64) + 0.0
        if (finite := np.isfinite(values)).all():
            return cls(values, weights)
        kinds = np.isnan(values), values == -np.inf, values == np.inf
        return cls(values[finite], weights[finite], *(weights[kind].sum().item() for kind in kinds))

    @classmethod
    def of_counts(cls, counts: np.ndarray) -> "Distribution":
        """From how often 0, 1, 2 and so on occur."""
        (values,) = counts.nonzero()
        return cls(values, counts[values])

    @classmethod
    def merge(cls, parts: Sequence["Distribution"]) -> "Distribution":
        values = np.concatenate([part.values for part in parts])
        weights = np.concatenate([part.weights for part in parts])
        summed = ("nans", "minus_infinities", "plus_infinities", "rank_error")
        sums: dict[str, Any] = {name: sum(getattr(part, name) for part in parts) for name in summed}
        if any(part.thinned for part in parts):
            sums["thinned"] = Sums._make(map(sum, zip(*(part.sums for part in parts), strict=True)))
        return cls(*_tabulate(values, weights), **sums)

    def __getstate__(self) -> dict[str, Any]:
        """Every file's tables stay on disk, where 16 bytes a value would outweigh the file."""
        return vars(self) | {key: narrowed(getattr(self, key)) for key in ("values", "weights")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        widened = {key: np.asarray(*state[key]) for key in ("values", "weights")}
        vars(self).update(state | widened)

    @cached_property
    def sums(self) -> Sums:
        return self.thinned or _sums(self.values, self.weights)

    @property
    def total(self) -> Fraction:
        return self.sums.total

    @property
    def zeros(self) -> float:
        return self.sums.zeros

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.weights.nbytes

    @property
    def finite_weight(self) -> float:
        return self.weights.sum().item()

    @property
    def weight(self) -> float:
        """The total weight of every value but NaN."""
        return self.finite_weight + self.minus_infinities + self.plus_infinities

    @property
    def mean(self) -> float:
        """NaN if any value is infinite, as in TFDV."""
        if self.minus_infinities or self.plus_infinities:
            return math.nan
        return float(self.total / Fraction(self.finite_weight))

    @property
    def deviation(self) -> float:
        """The population's standard deviation. NaN if any value is infinite."""
        if self.minus_infinities or self.plus_infinities:
            return math.nan
        weight = Fraction(self.finite_weight)
        variance = max(Fraction(0), self.sums.squares / weight - (self.total / weight) ** 2)
        # Scaled, since the variance may be beyond a double when the deviation is not.
        scale = Fraction(2) ** (
            (variance.numerator.bit_length() - variance.denominator.bit_length()) // 2
        )
        return math.sqrt(variance / scale**2) * float(scale)

    @property
    def bounds(self) -> tuple[float, float]:
        """The least and greatest value, as Python integers if the values are integers."""
        ends = self.values[[0, -1]].tolist() if len(self.values) else []
        ends += [-math.inf] * bool(self.minus_infinities) + [math.inf] * bool(self.plus_infinities)
        return min(ends), max(ends)

    def compact(self, nbytes: int) -> "Distribution":
        """Keeps evenly spaced ranks if the table is over `nbytes`. Both ends are always kept."""
        if self.nbytes <= nbytes:
            return self
        points = max(2, nbytes // 32)  # Half the room, so that the next merge has some to fill.
        ranks = np.cumsum(self.weights)
        marks = np.searchsorted(ranks, np.linspace(0, ranks[-1], points))
        kept = np.r_[0, np.minimum(marks, len(ranks) - 1), len(ranks) - 1]
        kept = kept[np.diff(kept, prepend=-1) > 0]
        error = self.rank_error + ranks[-1].item() / (points - 1)
        weights = np.diff(ranks[kept], prepend=0)
        return replace(
            self, values=self.values[kept], weights=weights, rank_error=error, thinned=self.sums
        )

    def quantiles(self, buckets: int) -> tuple[np.ndarray, np.ndarray]:
        """`buckets + 1` edges, and the weight at or below each."""
        values = np.concatenate([[-np.inf], self.values, [np.inf]])
        weights = np.concatenate([[self.minus_infinities], self.weights, [self.plus_infinities]])
        values, ranks = values[weights > 0], np.cumsum(weights[weights > 0])
        marks = np.arange(buckets + 1) * ranks[-1] / buckets
        places = np.minimum(np.searchsorted(ranks, marks, side="right"), len(ranks) - 1)
        return values[places], ranks[places]


def _tabulate(numbers: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    if not len(numbers):
        return numbers, np.zeros(0, np.int64 if weights is None else weights.dtype)
    if weights is None and (counted := count_integers(_as_whole(numbers))):
        return counted[0].astype(numbers.dtype, copy=False), counted[1]
    if weights is None:
        numbers = np.sort(numbers)
    else:
        order = np.argsort(numbers, kind="stable")  # Linear time on the sorted runs of a merge.
        numbers, weights = numbers[order], weights[order]
    changes = np.ones(len(numbers) + 1, bool)
    np.not_equal(numbers[1:], numbers[:-1], out=changes[1:-1])
    (bounds,) = changes.nonzero()
    starts = bounds[:-1]
    totals = bounds[1:] - starts if weights is None else np.add.reduceat(weights, starts)
    return numbers[starts], totals


def _as_whole(numbers: np.ndarray) -> np.ndarray:
    """As int64 if they are whole floats, which can be tallied where others must be sorted."""
    if numbers.dtype.kind != "f":
        return numbers
    for part in numbers[:_PROBE_SIZE], numbers:
        with np.errstate(invalid="ignore"):
            whole = part.astype(np.int32)
        if not np.array_equal(whole.astype(numbers.dtype), part):
            return numbers
    return whole.astype(np.int64)


def _sums(values: np.ndarray, weights: np.ndarray) -> Sums:
    """Summed around a middle value in extended precision, so a large offset loses nothing."""
    if not len(values):
        return Sums(Fraction(0), Fraction(0), 0)
    middle = values[len(values) // 2]
    first = second = Fraction(0)
    for start in range(0, len(values), _SUMMED_AT_ONCE):
        block = slice(start, start + _SUMMED_AT_ONCE)
        distances = values[block].astype(np.longdouble) - np.longdouble(middle)
        weighted = distances * weights[block]
        first += Fraction(*weighted.sum().as_integer_ratio())
        second += Fraction(*(weighted * distances).sum().as_integer_ratio())
    pivot, weight = Fraction(middle.item()), Fraction(weights.sum().item())
    squares = second + 2 * pivot * first + weight * pivot**2
    return Sums(first + weight * pivot, squares, weights[values == 0].sum().item())


def narrowed(numbers: np.ndarray) -> tuple[np.ndarray, np.dtype]:
    """The same numbers in a smaller type where there is one, and their own type."""
    if len(numbers) < _WORTH_NARROWING:
        return numbers, numbers.dtype
    if numbers.dtype.kind != "f":
        kind = np.min_scalar_type(numbers.max()) if numbers.min() >= 0 else numbers.dtype
        return numbers.astype(kind, copy=False), numbers.dtype
    with np.errstate(over="ignore"):
        singles = numbers.astype(np.float32)
    return singles if np.array_equal(singles, numbers) else numbers, numbers.dtype
