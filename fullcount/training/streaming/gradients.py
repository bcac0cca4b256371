"""The loss's derivatives as XGBoost takes them, as fixed-point integers, whose sums are exact."""

import math
from typing import Any

import numpy as np

from fullcount.kernels.compiler import kernel
from fullcount.training.streaming.support import OBJECTIVES

LOGISTIC, SOFTMAX, SQUARED, POISSON = range(len(OBJECTIVES))
# XGBoost's `max_delta_step` under a Poisson loss. It also inflates the second derivative.
POISSON_STEP = np.float32(0.7)
_LEAST_CURVATURE, _ONE = np.float32(1e-16), np.float32(1)
_LARGEST_EXPONENT = 88.0
_SERIES = tuple(1 / math.factorial(power) for power in range(10, -1, -1))


def scales_for(
    loss: int, weight: float, labels: tuple[float, float], margins: tuple[float, float]
) -> tuple[float, float]:
    """For each derivative, the largest power of two at which no sum can overflow.

    Args:
        weight: Of all the rows.
        labels, margins: Bounds on them.
    """
    first = second = 1.0
    if loss == SQUARED:
        first = max(margins[1] - labels[0], labels[1] - margins[0])
    elif loss == POISSON:
        second = math.exp(min(margins[1] + 1, _LARGEST_EXPONENT))
        first = max(second, labels[1])
    return 2.0 ** (61 - math.frexp(weight * first)[1]), 2.0 ** (61 - math.frexp(weight * second)[1])


@kernel
def _exp(power: Any) -> Any:
    """By sums and products alone, which every machine rounds alike and can do eight at a time."""
    wide: Any = np.float64(power)
    small, value = max(-_LARGEST_EXPONENT, min(wide, _LARGEST_EXPONENT)) / 256, 0.0
    for factor in _SERIES:
        value = value * small + factor
    for _ in range(8):
        value *= value
    return np.float32(value)


@kernel
def softmax_terms(margins: np.ndarray, highest: np.ndarray, totals: np.ndarray) -> None:
    """Each row's highest margin, and the sum of its exponentials relative to that."""
    for row in range(len(totals)):
        highest[row], totals[row] = margins[0, row], 0
    for output in range(len(margins)):
        own = margins[output]
        for row in range(len(totals)):
            highest[row] = max(highest[row], own[row])
    for output in range(len(margins)):
        own = margins[output]
        for row in range(len(totals)):
            totals[row] += _exp(own[row] - highest[row])


@kernel
def derivatives(
    loss: int,
    output: int,
    gathered: np.ndarray,
    scales: tuple[float, float],
    firsts: np.ndarray,
    seconds: np.ndarray,
) -> None:
    """`gathered` has lines of margins, labels and weights, and of the two softmax terms."""
    margins, labels, weights = gathered[0], gathered[1], gathered[2]
    highest, totals, (first_scale, second_scale) = gathered[3], gathered[4], scales
    # The margins' line takes the first derivative, and the labels' the second.
    if loss == LOGISTIC:
        for row in range(len(firsts)):
            chance = _ONE / (_ONE + _exp(-margins[row]))
            margins[row] = chance - labels[row]
            labels[row] = max(chance * (_ONE - chance), _LEAST_CURVATURE)
    elif loss == SOFTMAX:
        for row in range(len(firsts)):
            chance = _exp(margins[row] - highest[row]) / totals[row]
            margins[row] = chance - np.float32(labels[row] == output)
            labels[row] = max((chance + chance) * (_ONE - chance), _LEAST_CURVATURE)
    elif loss == SQUARED:
        for row in range(len(firsts)):
            margins[row], labels[row] = margins[row] - labels[row], _ONE
    else:
        for row in range(len(firsts)):
            margin = margins[row]
            margins[row], labels[row] = _exp(margin) - labels[row], _exp(margin + POISSON_STEP)
    for row in range(len(firsts)):
        firsts[row] = np.int64(np.rint(np.float64(margins[row] * weights[row]) * first_scale))
        seconds[row] = np.int64(np.rint(np.float64(labels[row] * weights[row]) * second_scale))
