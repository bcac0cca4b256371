"""Replaces numbers by their ranks where float32 would merge them. Trees need only their order."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

# Refining stops here, which is enough for more clusters than the trees have bins.
_ENOUGH_KNOTS = 1024
# Some fractions always meet in a float32. That matters only if it then holds a good part of a bin,
# and if such float32s together hold the second share of the rows.
_CROWDED_SHARE, _LOST_SHARE = 0.001, 0.01
# Doubles this many steps apart are one number with rounding errors, as 0.1 + 0.2 and 0.3 are.
_ROUNDING_STEPS = 4


@dataclass(frozen=True)
class Ranking:
    """A piecewise linear function from training's distinct values to about their ranks.

    It gives `ranks` at `knots`, and one less or more than those beyond its ends.
    """

    knots: Sequence[float]
    ranks: Sequence[int]

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        knots, ranks = self._arrays
        return np.interp(numbers, knots, ranks, ranks[0] - 1, ranks[-1] + 1)

    def inverse(self, rank: float) -> float:
        return float(np.interp(rank, *self._arrays[::-1]))

    @cached_property
    def _arrays(self) -> np.ndarray:
        return np.array([self.knots, self.ranks], np.float64)


def ranking_for(
    values: np.ndarray, weights: np.ndarray, outputs: np.ndarray | None = None
) -> Ranking | None:
    """None if the sorted `values`, or the `outputs` that they become, keep their order anyway."""
    outputs = values if outputs is None else outputs
    if not _meet(outputs).any():
        return None
    is_whole = bool((outputs % 1 == 0).all())
    least_step = 0 if is_whole else _ROUNDING_STEPS * np.spacing(np.abs(values[1:]))
    starts = np.flatnonzero(np.append(True, values[1:] > values[:-1] + least_step))
    values, outputs, weights = values[starts], outputs[starts], np.add.reduceat(weights, starts)
    if not len(_merges(outputs, weights, is_whole)):
        return None
    ranks = np.array([0, len(values) - 1])
    while True:
        ranking = Ranking(values[ranks].tolist(), ranks.tolist())
        shifted = ranking(values) + len(values)  # Scaling would lose the fine steps near zero.
        refined = _refined(ranks, values, _merges(shifted, weights, is_whole))
        if len(refined) == len(ranks) or len(ranks) >= _ENOUGH_KNOTS:
            return ranking
        ranks = refined


def _meet(outputs: np.ndarray) -> np.ndarray:
    """Whether each is the same float32 as the next."""
    with np.errstate(over="ignore"):
        rounded = outputs.astype(np.float32)
    return rounded[1:] == rounded[:-1]


def _merges(outputs: np.ndarray, weights: np.ndarray, is_whole: bool) -> np.ndarray:
    """The positions of the outputs that merge with the next, if that matters. For codes it does."""
    merges = _meet(outputs)
    if is_whole:
        return np.flatnonzero(merges)
    cells = np.append(0, np.cumsum(~merges))
    shares = np.bincount(cells, weights) / weights.sum()
    merges &= shares[cells[1:]] >= _CROWDED_SHARE
    return np.flatnonzero(merges & (shares[np.unique(cells[1:][merges])].sum() > _LOST_SHARE))


def _refined(ranks: np.ndarray, values: np.ndarray, merges: np.ndarray) -> np.ndarray:
    """Cuts each piece that has a merge at its middle, and on both sides of its widest gap."""
    added = []
    for piece in np.unique(ranks.searchsorted(merges, "right")):
        low, high = ranks[piece - 1], ranks[piece]
        gap = low + np.diff(values[low : high + 1] / 2).argmax()  # Halved, so as not to overflow.
        added += [gap, gap + 1, (low + high) // 2]
    return np.union1d(ranks, np.array(added, ranks.dtype))
