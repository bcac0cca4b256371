"""Kernels that summarise ranges of events, which are sorted by key and then by time.

`bounds` has a row for each question: where its key's events start, where those before its moment
end, and where each window starts, from the shortest to the longest.
"""

from typing import Any

import numpy as np

from fullcount.engine.kernels.compiler import kernel

FIRST, END, WINDOWS = range(3)
# A node of a tree summarises some numbers. Its sum is in two parts, which keep twice the digits.
COUNT, HIGH, LOW, MIN, MAX, NODE = range(6)
# The events under a leaf of a tree.
LEAF = 8
NO_GAP = np.iinfo(np.int64).max


@kernel
def group_by_key(
    codes: np.ndarray, by_time: np.ndarray, next_places: np.ndarray, order: np.ndarray
) -> None:
    """A counting sort, so that each key's events stay in the order of `by_time`."""
    for event in by_time:
        order[next_places[codes[event]]] = event
        next_places[codes[event]] += 1


@kernel
def find_gaps(
    starts: np.ndarray,
    times: np.ndarray,
    values: np.ndarray,
    last_seen: np.ndarray,
    gaps: np.ndarray,
) -> None:
    """For each event with a value, the time from its key's last such event, and to the next."""
    for key in range(len(starts) - 1):
        for event in range(starts[key], starts[key + 1]):
            value = values[event]
            if value >= 0:
                earlier, last_seen[value] = last_seen[value], event
                gaps[0, event] = gaps[1, event] = NO_GAP
                if earlier >= starts[key]:
                    gaps[0, event] = gaps[1, earlier] = times[event] - times[earlier]


@kernel
def find_bounds(
    starts: np.ndarray,
    times: np.ndarray,
    codes: np.ndarray,
    moments: np.ndarray,
    lengths: np.ndarray,
    bounds: np.ndarray,
) -> None:
    """`lengths` starts with 0, for END. An unknown key's code is -1, and it gets no events."""
    for row in range(len(codes)):
        first = end = 0
        if codes[row] >= 0:
            first, end = starts[codes[row]], starts[codes[row] + 1]
        bounds[row, FIRST] = first
        for place in range(len(lengths)):
            limit, low = moments[row] - lengths[place], first
            while low < end:
                middle = (low + end) >> 1
                is_before = times[np.uint64(middle)] < limit
                low, end = (middle + 1, end) if is_before else (low, middle)
            bounds[row, END + place] = end


@kernel
def _merged(node: Any, count: float, high: float, low: float, least: float, most: float) -> Any:
    """Knuth's two-sum keeps what rounding loses, so the order of the terms does not show."""
    count_before, high_before, low_before, least_before, most_before = node
    total = high_before + high
    part = total - high_before
    lost = (high_before - (total - part)) + (high - part) + low
    least, most = min(least_before, least), max(most_before, most)
    return count_before + count, total, low_before + lost, least, most


@kernel
def _with_events(node: Any, values: np.ndarray, start: int, end: int) -> Any:
    for event in range(start, end):
        value = values[np.uint64(event)]
        if not np.isnan(value):
            node = _merged(node, 1.0, value, 0.0, value, value)
    return node


@kernel
def _with_node(node: Any, tree: np.ndarray, at: int) -> Any:
    other = tree[np.uint64(at)]
    return _merged(node, other[COUNT], other[HIGH], other[LOW], other[MIN], other[MAX])


@kernel
def build_tree(values: np.ndarray, tree: np.ndarray) -> None:
    """A segment tree, whose second half holds the leaves."""
    leaves = len(tree) // 2
    for at in range(len(tree) - 1, 0, -1):
        node = 0.0, 0.0, 0.0, np.inf, -np.inf
        if at >= leaves:
            node = _with_events(node, values, (at - leaves) * LEAF, (at - leaves + 1) * LEAF)
        else:
            node = _with_node(_with_node(node, tree, 2 * at), tree, 2 * at + 1)
        for part in range(NODE):
            tree[at, part] = node[part]


@kernel
def _with_range(node: Any, values: np.ndarray, tree: np.ndarray, start: int, end: int) -> Any:
    """It reads nothing outside the range, so that an earlier outlier cannot spoil a sum."""
    left, right = (start + LEAF - 1) // LEAF, end // LEAF
    if left >= right:
        return _with_events(node, values, start, end)
    node = _with_events(_with_events(node, values, start, left * LEAF), values, right * LEAF, end)
    left, right = left + len(tree) // 2, right + len(tree) // 2
    while left < right:
        if left & 1:
            node = _with_node(node, tree, left)
        if right & 1:
            node = _with_node(node, tree, right - 1)
        left, right = (left + 1) >> 1, right >> 1
    return node


@kernel
def summarize(
    numbers: np.ndarray, trees: np.ndarray, bounds: np.ndarray, slots: np.ndarray, out: np.ndarray
) -> None:
    """By column and window, `slots` has the rows of `out` for the mean, sum, min and max, or -1."""
    for column in range(len(numbers)):
        values, tree = numbers[column], trees[column]
        for row in range(len(bounds)):
            node, end = (0.0, 0.0, 0.0, np.inf, -np.inf), bounds[row, END]
            for window in range(slots.shape[1]):
                wanted = slots[column, window]
                if max(wanted[0], wanted[1], wanted[2], wanted[3]) < 0:
                    continue
                start = bounds[row, WINDOWS + window]
                node, end = _with_range(node, values, tree, start, end), start
                count, high, low, least, most = node
                total = high + low if np.isfinite(high) else high
                least, most = (least, most) if count else (np.nan, np.nan)
                for at, result in enumerate((total / count, total, least, most)):
                    if wanted[at] >= 0:
                        out[wanted[at], row] = result


@kernel
def count_events(
    times: np.ndarray, moments: np.ndarray, bounds: np.ndarray, specs: np.ndarray, out: np.ndarray
) -> None:
    """A spec has the row of `out`, and the place in `bounds` that it counts from.

    From FIRST or END it counts the seconds since that event, and from a window's start its events.
    """
    for spec in specs:
        for row in range(len(bounds)):
            start, end = bounds[row, spec[1]], bounds[row, END]
            if spec[1] >= WINDOWS:
                out[spec[0], row] = end - start
            elif end > bounds[row, FIRST]:
                out[spec[0], row] = (moments[row] - times[min(start, end - 1)]) / 10**6
            else:
                out[spec[0], row] = np.nan


@kernel
def count_between(
    tallies: np.ndarray, bounds: np.ndarray, specs: np.ndarray, out: np.ndarray
) -> None:
    """Differences of running totals.

    A spec has the row of `out`, the window, the tallies to read at the window's end and at its
    start, and the tally to divide by, or -1.
    """
    for spec in specs:
        at_end, at_start, whole = tallies[spec[2]], tallies[spec[3]], tallies[spec[4]]
        for row in range(len(bounds)):
            start, end = bounds[row, WINDOWS + spec[1]], bounds[row, END]
            count = np.float64(at_end[end] - at_start[start])
            out[spec[0], row] = count if spec[4] < 0 else count / (whole[end] - whole[start])
