"""The loss's derivatives as XGBoost takes them, as fixed-point integers, whose sums are exact.

Kernels on one page: moving its rows down a tree, and adding them to their nodes' histograms.
"""

import math
from typing import Any

import numpy as np

from fullcount.engine.kernels.compiler import add_pair, kernel, prefetch
from fullcount.engine.kernels.hashing import mix
from fullcount.model.options import OBJECTIVES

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


# So many features' histograms fit the processor's cache, and rows are fetched so many ahead.
_FEATURES_AT_ONCE, _AHEAD = 128, 12
# The rows' draws are compared with a share of this.
DRAWS = 2**32
# SplitMix64's, of which `mix` takes one itself.
_STEP = np.uint64(0x9E3779B97F4A7C15)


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
    """And takes the rows back to the root."""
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
    """Orders the rows whose node has a slot, and whose draw is low enough.

    Args:
        slots: By node; -1 for one that is not wanted.
        draw: The number of the first row's draw, and the limit.
        ends: Receives where each slot's rows end in `ordered`.
    """
    count, (first, limit) = 0, draw
    for row in range(len(nodes)):
        chosen[np.uint64(count)] = row
        count += slots[nodes[row]] >= 0
    if limit < DRAWS:
        wanted, count = count, 0
        for place in range(wanted):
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
        own = np.uint64(slots[nodes[chosen[place]]])
        ordered[np.uint64(ends[own])] = chosen[place]
        ends[own] += 1


@kernel
def accumulate(
    bins: np.ndarray,
    offsets: np.ndarray,
    ordered: np.ndarray,
    ends: np.ndarray,
    firsts: np.ndarray,
    seconds: np.ndarray,
    histograms: np.ndarray,
) -> None:
    """Adds the derivatives of the `ordered` rows to their slot's histogram."""
    width = len(offsets) - 1
    for feature in range(0, width, _FEATURES_AT_ONCE):
        own, start = offsets[feature : min(width, feature + _FEATURES_AT_ONCE)], 0
        for slot in range(len(ends)):
            histogram = histograms[slot]
            for place in range(start, ends[slot]):
                ahead = width * np.int64(ordered[min(place + _AHEAD, len(ordered) - 1)]) + feature
                prefetch(bins, ahead)
                prefetch(bins, ahead + len(own) - 1)
                at, index = width * np.int64(ordered[np.uint64(place)]) + feature, np.uint64(place)
                first, second = firsts[index], seconds[index]
                for cell in range(len(own)):
                    add_pair(histogram, own[cell] + bins[np.uint64(at + cell)], first, second)
            start = ends[slot]
