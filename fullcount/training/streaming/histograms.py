"""Kernels on one page: moving its rows down a tree, and adding them to their nodes' histograms."""

import numpy as np

from fullcount.kernels.compiler import add_pair, kernel, prefetch
from fullcount.kernels.hashing import mix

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
