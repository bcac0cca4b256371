"""Kernels on one page: they move rows down a tree, and add their gradients to histograms.

Gradients and hessians are XGBoost's, held as fixed-point integers so that their sums are exact.
"""

import math
from typing import Any

import numpy as np

from fullcount.engine.kernels.compiler import add_pair, kernel, prefetch
from fullcount.engine.kernels.hashing import mix
from fullcount.model.options import OBJECTIVES

LOGISTIC, SOFTMAX, SQUARED, POISSON = range(len(OBJECTIVES))
# XGBoost's `max_delta_step` under a Poisson loss. It also inflates the hessian.
POISSON_STEP = np.float32(0.7)
_MIN_HESSIAN, _ONE = np.float32(1e-16), np.float32(1)
_LARGEST_EXPONENT = 88.0
_SERIES = tuple(1 / math.factorial(power) for power in range(10, -1, -1))

# How many features' histograms fit the processor's cache, and how many rows ahead to prefetch.
_FEATURES_AT_ONCE, _AHEAD = 128, 12
# The rows' draws are compared with a share of this.
DRAWS = 2**32
# SplitMix64's increment. `mix` adds it once more.
_STEP = np.uint64(0x9E3779B97F4A7C15)


def scales_for(
    loss: int, weight: float, labels: tuple[float, float], margins: tuple[float, float]
) -> tuple[float, float]:
    """For gradients and for hessians, the largest power of two at which no sum can overflow.

    Args:
        weight: Of all the rows.
        labels, margins: Bounds on them.
    """
    gradient = hessian = 1.0
    if loss == SQUARED:
        gradient = max(margins[1] - labels[0], labels[1] - margins[0])
    elif loss == POISSON:
        hessian = math.exp(min(margins[1] + 1, _LARGEST_EXPONENT))
        gradient = max(hessian, labels[1])
    return 2.0 ** (61 - math.frexp(weight * gradient)[1]), 2.0 ** (
        61 - math.frexp(weight * hessian)[1]
    )


@kernel
def _exp(power: Any) -> Any:
    """Uses only sums and products, which every machine rounds alike and can vectorise."""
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
        output_margins = margins[output]
        for row in range(len(totals)):
            highest[row] = max(highest[row], output_margins[row])
    for output in range(len(margins)):
        output_margins = margins[output]
        for row in range(len(totals)):
            totals[row] += _exp(output_margins[row] - highest[row])


@kernel
def derivatives(
    loss: int,
    output: int,
    gathered: np.ndarray,
    scales: tuple[float, float],
    gradients: np.ndarray,
    hessians: np.ndarray,
) -> None:
    """Fills in the gradients and hessians.

    The five rows of `gathered` are the margins, labels, weights and the two softmax terms.
    """
    margins, labels, weights = gathered[0], gathered[1], gathered[2]
    highest, totals, (gradient_scale, hessian_scale) = gathered[3], gathered[4], scales
    # The gradients overwrite `margins`, and the hessians `labels`.
    if loss == LOGISTIC:
        for row in range(len(gradients)):
            probability = _ONE / (_ONE + _exp(-margins[row]))
            margins[row] = probability - labels[row]
            labels[row] = max(probability * (_ONE - probability), _MIN_HESSIAN)
    elif loss == SOFTMAX:
        for row in range(len(gradients)):
            probability = _exp(margins[row] - highest[row]) / totals[row]
            margins[row] = probability - np.float32(labels[row] == output)
            labels[row] = max((probability + probability) * (_ONE - probability), _MIN_HESSIAN)
    elif loss == SQUARED:
        for row in range(len(gradients)):
            margins[row], labels[row] = margins[row] - labels[row], _ONE
    else:
        for row in range(len(gradients)):
            margin = margins[row]
            margins[row], labels[row] = _exp(margin) - labels[row], _exp(margin + POISSON_STEP)
    for row in range(len(gradients)):
        gradients[row] = np.int64(np.rint(np.float64(margins[row] * weights[row]) * gradient_scale))
        hessians[row] = np.int64(np.rint(np.float64(labels[row] * weights[row]) * hessian_scale))


@kernel
def descend(
    bins: np.ndarray,
    nodes: np.ndarray,
    lefts: np.ndarray,
    features: np.ndarray,
    goes_right: np.ndarray,
    levels: int,
) -> None:
    """Takes each row to a child of its node, `levels` times. A leaf is its own left child."""
    width = len(bins) // len(nodes)
    for _ in range(levels):
        for row in range(len(nodes)):
            node = nodes[row]
            code = bins[np.uint64(row * width + features[node])]
            nodes[row] = lefts[node] + (goes_right[node, np.uint64(code >> 3)] >> (code & 7) & 1)


@kernel
def add_leaves(values: np.ndarray, nodes: np.ndarray, margins: np.ndarray) -> None:
    """Adds each row's leaf value to its margin, and takes the row back to the root."""
    for row in range(len(nodes)):
        margins[row] += values[nodes[row]]
        nodes[row] = 0


@kernel
def rows_by_slot(
    nodes: np.ndarray,
    slots: np.ndarray,
    draw: tuple[int, int],
    chosen: np.ndarray,
    ordered: np.ndarray,
    ends: np.ndarray,
) -> None:
    """Groups by slot the rows whose node has one, and that `subsample` keeps.

    Args:
        slots: For each node its histogram, or -1 if it needs none.
        draw: The counter of the first row's random draw, and the limit that a draw must be under.
        ends: Receives where each slot's rows end in `ordered`.
    """
    count, (first, limit) = 0, draw
    for row in range(len(nodes)):
        chosen[np.uint64(count)] = row
        count += slots[nodes[row]] >= 0
    if limit < DRAWS:
        candidates, count = count, 0
        for place in range(candidates):
            mixed = mix(np.uint64(first + chosen[place] - 1) * _STEP)
            chosen[np.uint64(count)] = chosen[place]
            count += 1 if np.int64(mixed >> np.uint64(32)) < limit else 0
    if len(ends) == 1:
        ends[0] = count
        for place in range(count):
            ordered[place] = chosen[place]
        return
    for slot in range(len(ends)):
        ends[slot] = 0
    for place in range(count):
        ends[np.uint64(slots[nodes[chosen[place]]])] += 1
    start = 0
    for slot in range(len(ends)):
        ends[slot], start = start, start + ends[slot]
    for place in range(count):
        row_slot = np.uint64(slots[nodes[chosen[place]]])
        ordered[np.uint64(ends[row_slot])] = chosen[place]
        ends[row_slot] += 1


@kernel
def accumulate(
    bins: np.ndarray,
    offsets: np.ndarray,
    ordered: np.ndarray,
    ends: np.ndarray,
    gradients: np.ndarray,
    hessians: np.ndarray,
    histograms: np.ndarray,
) -> None:
    """Adds the derivatives of the `ordered` rows to their slot's histogram."""
    width = len(offsets) - 1
    for feature in range(0, width, _FEATURES_AT_ONCE):
        starts, start = offsets[feature : min(width, feature + _FEATURES_AT_ONCE)], 0
        for slot in range(len(ends)):
            histogram = histograms[slot]
            for place in range(start, ends[slot]):
                ahead = width * np.int64(ordered[min(place + _AHEAD, len(ordered) - 1)]) + feature
                prefetch(bins, ahead)
                prefetch(bins, ahead + len(starts) - 1)
                at, index = width * np.int64(ordered[np.uint64(place)]) + feature, np.uint64(place)
                gradient, hessian = gradients[index], hessians[index]
                for cell in range(len(starts)):
                    add_pair(
                        histogram, starts[cell] + bins[np.uint64(at + cell)], gradient, hessian
                    )
            start = ends[slot]
