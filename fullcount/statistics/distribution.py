"""Numbers as a sorted table of distinct values and their weights, with exact moments."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Distribution:
    """Weights are counts unless the rows are weighted.

    Attributes:
        values, weights: The finite values. Exact until `compact` thins them out.
        rank_error: By how much weight a rank in that table may be off.
        total, squares: Sums over the finite values. As fractions, they add up without rounding.
    """

    values: np.ndarray
    weights: np.ndarray
    total: Fraction = Fraction(0)
    squares: Fraction = Fraction(0)
    zeros: float = 0
    nans: float = 0
    minus_infinities: float = 0
    plus_infinities: float = 0
    rank_error: float = 0

    @classmethod
    def of(cls, numbers: np.ndarray, weights: np.ndarray | None = None) -> "Distribution":
        values, weights = _tabulate(numbers, weights)
        special = [0, 0, 0]
        if values.dtype.kind == "f":
            values = values.astype(np.float64)
            kinds = np.isnan(values), values == -np.inf, values == np.inf
            special = [weights[kind].sum().item() for kind in kinds]
            finite = np.isfinite(values)
            values, weights = values[finite] + 0.0, weights[finite]
        zeros = weights[values == 0].sum().item()
        return cls(values, weights, *_sums(values, weights), zeros, *special)

    @classmethod
    def merge(cls, parts: Sequence["Distribution"]) -> "Distribution":
        values = np.concatenate([part.values for part in parts])
        weights = np.concatenate([part.weights for part in parts])
        summed = (
            "total",
            "squares",
            "zeros",
            "nans",
            "minus_infinities",
            "plus_infinities",
            "rank_error",
        )
        sums: dict[str, Any] = {name: sum(getattr(part, name) for part in parts) for name in summed}
        return cls(*_tabulate(values, weights), **sums)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.weights.nbytes

    @property
    def finite_weight(self) -> float:
        return self.weights.sum().item()

    @property
    def weight(self) -> float:
        """Of every value but NaN."""
        return self.finite_weight + self.minus_infinities + self.plus_infinities

    @property
    def mean(self) -> float:
        """NaN beside an infinity, as in TFDV."""
        if self.minus_infinities or self.plus_infinities:
            return math.nan
        return float(self.total / Fraction(self.finite_weight))

    @property
    def deviation(self) -> float:
        """The population's standard deviation. NaN beside an infinity."""
        if self.minus_infinities or self.plus_infinities:
            return math.nan
        weight = Fraction(self.finite_weight)
        variance = max(Fraction(0), self.squares / weight - (self.total / weight) ** 2)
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
        kept = np.unique(np.r_[0, np.minimum(marks, len(ranks) - 1), len(ranks) - 1])
        error = self.rank_error + ranks[-1].item() / (points - 1)
        weights = np.diff(ranks[kept], prepend=0)
        return replace(self, values=self.values[kept], weights=weights, rank_error=error)

    def quantiles(self, buckets: int) -> tuple[np.ndarray, np.ndarray]:
        """`buckets + 1` edges, and the weight at or below each."""
        values = np.r_[-np.inf, self.values, np.inf]
        weights = np.r_[self.minus_infinities, self.weights, self.plus_infinities]
        values, ranks = values[weights > 0], np.cumsum(weights[weights > 0])
        marks = np.arange(buckets + 1) * ranks[-1] / buckets
        places = np.minimum(np.searchsorted(ranks, marks, side="right"), len(ranks) - 1)
        return values[places], ranks[places]


def _tabulate(numbers: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    if not len(numbers):
        return numbers, np.zeros(0, np.int64 if weights is None else weights.dtype)
    if weights is None:
        numbers = np.sort(numbers)
    else:
        order = np.argsort(numbers, kind="stable")  # Linear time on the sorted runs of a merge.
        numbers, weights = numbers[order], weights[order]
    starts = np.flatnonzero(np.r_[True, numbers[1:] != numbers[:-1]])
    if weights is None:
        return numbers[starts], np.diff(starts, append=len(numbers))
    return numbers[starts], np.add.reduceat(weights, starts)


def _sums(values: np.ndarray, weights: np.ndarray) -> tuple[Fraction, Fraction]:
    """Summed around a middle value in extended precision, so a large offset loses nothing."""
    if not len(values):
        return Fraction(0), Fraction(0)
    middle = values[len(values) // 2]
    distances = values.astype(np.longdouble) - np.longdouble(middle)
    weighted = distances * weights
    first = Fraction(*weighted.sum().as_integer_ratio())
    second = Fraction(*(weighted * distances).sum().as_integer_ratio())
    pivot, weight = Fraction(middle.item()), Fraction(weights.sum().item())
    return first + weight * pivot, second + 2 * pivot * first + weight * pivot**2
