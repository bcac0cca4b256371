"""Finds each node's best split, by the rules and with the rounding of XGBoost's `hist` method."""

from typing import Any, NamedTuple

import numpy as np
import xgboost

from fullcount.engine.kernels.compiler import add_pair, kernel
from fullcount.engine.kernels.hashing import GOLDEN_GAMMA, mix
from fullcount.model.histogram_trees.bins import Bins
from fullcount.model.options import MOST_BINS

# XGBoost treats a smaller gain as none.
_LEAST_GAIN = np.nextafter(np.float32(1e-6), np.float32(1))

# `path` is the node's number in a complete tree, which does not depend on the order of growth.
# Monotone constraints keep its `weight` between `lowest` and `highest`. A leaf has no `gain`.
NODE = np.dtype(
    [
        *[(name, np.int64) for name in ("gradient", "hessian", "output", "path", "depth")],
        *[(name, np.int64) for name in ("left", "feature", "bin", "is_missing_left")],
        *[(name, np.int64) for name in ("right_gradient", "right_hessian")],
        *[(name, np.float32) for name in ("weight", "lowest", "highest", "gain")],
    ]
)
# The rows of a candidate split's sums on its left, and the columns of a feature's description.
_GRADIENT, _HESSIAN = range(2)
_FEATURE, _COLUMN, _COUNT, _IS_CATEGORY, _IS_ALONE, _DIRECTION = range(6)


class Rules(NamedTuple):
    """XGBoost's parameters. The three shares are `colsample_by` tree, level and node.

    `is_revised` follows XGBoost 3.4: a category below `min_child_weight` still has a weight to be
    ordered by, and the gain of a clipped weight includes the `l1` penalty.
    """

    l2: float
    l1: float
    gamma: float
    min_child_weight: float
    max_delta_step: float
    max_cat_to_onehot: float
    max_cat_threshold: float
    tree_share: float
    level_share: float
    node_share: float
    is_constrained: bool = False
    is_revised: bool = tuple(map(int, xgboost.__version__.split(".")[:2])) >= (3, 4)


class Nodes(NamedTuple):
    """Each NODE, with a flag for each bin that goes right, and a bit for each code that does."""

    fields: np.ndarray
    right_bins: np.ndarray
    right_codes: np.ndarray

    @classmethod
    def empty(cls, count: int) -> "Nodes":
        flags = (np.zeros((count, width), np.uint8) for width in (MOST_BINS, MOST_BINS // 8))
        return cls(np.zeros(count, NODE), *flags)


class SplitFinder:
    """One thread's search. `directions` has each feature's monotone constraint."""

    def __init__(self, bins: Bins, rules: Rules, directions: np.ndarray) -> None:
        columns, _, self._bins_by_code = bins.layout
        is_alone = np.bincount(columns)[columns] == 1
        numbers = np.arange(len(columns))
        described = numbers, columns, bins.counts, bins.is_category, is_alone, directions
        # In the order of their bytes, since a wide table's histogram is far larger than the cache.
        self._features = np.column_stack(described).astype(np.int64)[np.argsort(columns)]
        self._rules = np.array([tuple(rules)], [(name, float) for name in Rules._fields])
        self._scratch = (
            np.empty(2 * (MOST_BINS + 1), np.int64),
            np.empty((2, 2 * MOST_BINS)),
            np.empty(2 * MOST_BINS, np.float32),
            np.empty(MOST_BINS, np.int64),
            np.empty((2, len(columns)), np.int64),
        )

    def weigh(self, nodes: np.ndarray, units: np.ndarray) -> None:
        _weigh(nodes, units, self._rules)

    def split(
        self,
        histograms: np.ndarray,
        places: np.ndarray,
        numbers: np.ndarray,
        nodes: Nodes,
        units: np.ndarray,
        seeds: np.ndarray,
    ) -> None:
        """Sets the best split of each node with one of these numbers.

        Args:
            places: For each node, its histogram and, if that is still its parent's, its sibling's.
            units, seeds: By output, the value of 1 in the two sums, and the seed of its samples.
        """
        layout = self._features, self._bins_by_code, self._rules
        _split(histograms, places, numbers, *nodes, units, seeds, *layout, *self._scratch)


@kernel
def _shrunk(gradient: float, l1: float) -> float:
    return gradient - min(max(gradient, -l1), l1)


@kernel
def _step(gradient: float, hessian: float, rules: Any) -> Any:
    """The Newton step, before the rate."""
    step, limit = -_shrunk(gradient, rules.l1) / (hessian + rules.l2), rules.max_delta_step
    if (hessian < rules.min_child_weight and not rules.is_revised) or hessian <= 0:
        step = 0.0
    return np.float32(max(-limit, min(step, limit)) if limit else step)


@kernel
def _weight(gradient: float, hessian: float, node: Any, rules: Any) -> Any:
    return max(node.lowest, min(_step(gradient, hessian, rules), node.highest))


@kernel
def _weigh(nodes: np.ndarray, units: np.ndarray, all_rules: np.ndarray) -> None:
    for index in range(len(nodes)):
        node = nodes[index]
        sums = node.gradient * units[node.output, 0], node.hessian * units[node.output, 1]
        node.weight = _weight(sums[0], sums[1], node, all_rules[0])


@kernel
def _plain_score(gradient: float, hessian: float, l1: float, l2: float) -> Any:
    return np.float32(_shrunk(gradient, l1) ** 2) / np.float32(hessian + l2)


@kernel
def _clipped_score(gradient: float, hessian: float, weight: Any, rules: Any) -> Any:
    penalty = np.float32(2 * rules.l1 * rules.is_revised) * abs(weight)
    curvature = np.float32(hessian) + np.float32(rules.l2)
    return -(np.float32(2 * gradient) * weight + curvature * (weight * weight) + penalty)


@kernel
def _highest_gain(
    lefts: np.ndarray,
    count: int,
    node: Any,
    units: np.ndarray,
    direction: int,
    rules: Any,
    gains: np.ndarray,
) -> Any:
    """Fills in the candidates' gains, and returns the highest."""
    gradient_unit, hessian_unit = units[0], units[1]
    gradient, hessian = node.gradient * gradient_unit, node.hessian * hessian_unit
    least, l1, l2 = max(rules.min_child_weight, hessian_unit), rules.l1, rules.l2
    gradients, hessians = lefts[_GRADIENT], lefts[_HESSIAN]
    if not (rules.max_delta_step or rules.is_constrained):
        parent = _plain_score(gradient, hessian, l1, l2)
        for at in range(count):
            left, mass = gradients[at] * gradient_unit, hessians[at] * hessian_unit
            right = _plain_score(gradient - left, hessian - mass, l1, l2)
            gain = _plain_score(left, mass, l1, l2) + right - parent
            is_allowed = (min(mass, hessian - mass) >= least) & (gain < np.inf) & (gain > 0)
            gains[at] = gain if is_allowed else 0
    else:
        parent = _clipped_score(gradient, hessian, node.weight, rules)
        for at in range(count):
            left, mass = gradients[at] * gradient_unit, hessians[at] * hessian_unit
            first = _weight(left, mass, node, rules)
            second = _weight(gradient - left, hessian - mass, node, rules)
            right = _clipped_score(gradient - left, hessian - mass, second, rules)
            gain = _clipped_score(left, mass, first, rules) + right - parent
            is_allowed = (min(mass, hessian - mass) >= least) & (gain < np.inf) & (gain > 0)
            gains[at] = gain if is_allowed and direction * (second - first) >= 0 else 0
    # The bits of numbers that are not negative sort as they do, and can be vectorised.
    highest = np.int32(0)
    for at in range(count):
        highest = max(highest, np.float32(gains[at]).view(np.int32))
    return np.int32(highest).view(np.float32)


@kernel
def _list_thresholds(sums: np.ndarray, bins: int, lefts: np.ndarray) -> int:
    """The splits after each bin with missing values on the right, and then back with them left."""
    gradient = hessian = 0
    for place in range(bins):
        gradient, hessian = gradient + sums[2 * place], hessian + sums[2 * place + 1]
        lefts[_GRADIENT, place], lefts[_HESSIAN, place] = gradient, hessian
    if not sums[2 * bins] | sums[2 * bins + 1]:
        return bins
    for side in range(2):
        known, missing = lefts[side], np.float64(sums[2 * bins + side])
        for place in range(bins - 1):
            known[np.uint64(bins + place)] = known[np.uint64(bins - 2 - place)] + missing
    return 2 * bins - 1


@kernel
def _order_by_weight(
    sums: np.ndarray,
    bins: int,
    units: np.ndarray,
    rules: Any,
    keys: np.ndarray,
    order: np.ndarray,
) -> None:
    """A stable sort of the categories. Counting the smaller keys needs no branches."""
    for place in range(bins):
        gradient, hessian = sums[2 * place] * units[0], sums[2 * place + 1] * units[1]
        keys[place] = _step(gradient, hessian, rules)
    for place in range(bins):
        key, rank = keys[place], np.int32(0)
        for other in range(bins):
            is_before = (keys[other] < key) | (
                (keys[other] == key) & (np.int32(other) < np.int32(place))
            )
            rank = np.int32(rank + is_before)
        order[rank] = place


@kernel
def _list_partitions(
    sums: np.ndarray, bins: int, order: np.ndarray, tried: int, node: Any, lefts: np.ndarray
) -> None:
    """The splits that send the first few ordered categories right, and then the last few left."""
    gradient, hessian, last_gradient, last_hessian = node.gradient, node.hessian, 0, 0
    for taken in range(tried):
        first, last = 2 * order[taken], 2 * order[bins - 1 - taken]
        gradient, hessian = gradient - sums[first], hessian - sums[first + 1]
        last_gradient, last_hessian = last_gradient + sums[last], last_hessian + sums[last + 1]
        lefts[_GRADIENT, taken], lefts[_GRADIENT, tried + taken] = gradient, last_gradient
        lefts[_HESSIAN, taken], lefts[_HESSIAN, tried + taken] = hessian, last_hessian


@kernel
def _sample_features(node: Any, seed: int, rules: Any, samples: np.ndarray) -> None:
    """Flags the node's features in the second row of `samples`."""
    order, flags, count = samples[0], samples[1], samples.shape[1]
    for feature in range(count):
        order[feature], flags[feature] = feature, 0
    shares, places = (
        (rules.tree_share, rules.level_share, rules.node_share),
        (0, node.depth, node.path),
    )
    for by in range(3):
        kept = max(1, int(np.float32(shares[by]) * np.float32(count)))
        state = mix(mix(np.uint64(seed + by)) + np.uint64(places[by]))
        for at in range(kept if kept < count else 0):
            state += GOLDEN_GAMMA
            other = at + (np.int64(mix(state) >> np.uint64(33)) * (count - at) >> 31)
            order[at], order[other] = order[other], order[at]
        count = kept
    for at in range(count):
        flags[order[at]] = 1


@kernel
def _sum_by_bin(column: np.ndarray, bins_by_code: np.ndarray, bins: int, sums: np.ndarray) -> None:
    for at in range(2 * (bins + 1)):
        sums[at] = 0
    for code in range(MOST_BINS):
        add_pair(sums, np.int64(bins_by_code[code]), column[2 * code], column[2 * code + 1])


@kernel
def _split(
    histograms: np.ndarray,
    places: np.ndarray,
    numbers: np.ndarray,
    nodes: np.ndarray,
    right_bins: np.ndarray,
    right_codes: np.ndarray,
    all_units: np.ndarray,
    seeds: np.ndarray,
    features: np.ndarray,
    bins_by_code: np.ndarray,
    all_rules: np.ndarray,
    shared_sums: np.ndarray,
    lefts: np.ndarray,
    gains: np.ndarray,
    order: np.ndarray,
    samples: np.ndarray,
) -> None:
    rules = all_rules[0]
    for index, number in enumerate(numbers):
        node, histogram, flags = nodes[number], histograms[places[index, 0]], right_bins[number]
        units = all_units[node.output]
        _sample_features(node, seeds[node.output], rules, samples)
        for entry in range(len(features)):
            about = features[entry]
            feature, column = about[_FEATURE], about[_COLUMN]
            sums, bins, is_category = histogram[column], about[_COUNT], about[_IS_CATEGORY]
            if places[index, 1] >= 0 and (entry == 0 or column != features[entry - 1, _COLUMN]):
                sibling = histograms[places[index, 1], column]
                for at in range(len(sums)):
                    sums[at] -= sibling[at]
            if not samples[1, feature]:
                continue
            if not about[_IS_ALONE]:
                _sum_by_bin(sums, bins_by_code[feature], bins, shared_sums)
                sums = shared_sums
            is_one_hot = bins < rules.max_cat_to_onehot
            tried = min(bins, int(rules.max_cat_threshold)) - 1
            if not is_category:
                count = _list_thresholds(sums, bins, lefts)
            elif is_one_hot:
                count = bins
                for place in range(bins):
                    lefts[_GRADIENT, place] = node.gradient - sums[2 * place]
                    lefts[_HESSIAN, place] = node.hessian - sums[2 * place + 1]
            else:
                count = 2 * tried
                _order_by_weight(sums, bins, units, rules, gains, order)
                _list_partitions(sums, bins, order, tried, node, lefts)
            gain = _highest_gain(lefts, count, node, units, about[_DIRECTION], rules, gains)
            is_better = gain > node.gain or (gain == node.gain and feature < node.feature)
            if not is_better or gain < max(_LEAST_GAIN, rules.gamma):
                continue
            node.gain, node.feature, best = gain, feature, 0
            while gains[best] != gain:
                best += 1
            for place in range(MOST_BINS):
                flags[place] = 0
            if not is_category:
                node.is_missing_left = best >= bins
                node.bin = 2 * bins - 2 - best if node.is_missing_left else best
                for place in range(node.bin + 1, bins + 1 - node.is_missing_left):
                    flags[place] = 1
            elif is_one_hot:
                flags[best] = node.is_missing_left = 1
            else:
                node.is_missing_left = best < tried
                for rank in range(best + 1 if best < tried else bins - 1 - (best - tried)):
                    flags[order[rank]] = 1
            node.right_gradient = node.right_hessian = 0
            for place in range(bins + 1 - is_category):
                node.right_gradient += flags[place] * sums[2 * place]
                node.right_hessian += flags[place] * sums[2 * place + 1]
        for code in range(MOST_BINS):
            right_codes[number, code // 8] |= (
                flags[bins_by_code[node.feature, code]] << 7 - code % 8
            )


@kernel
def describe_children(nodes: np.ndarray, parents: np.ndarray) -> None:
    """Fills in the last nodes, as a pair for each parent. They are not yet weighed."""
    for index, number in enumerate(parents):
        parent = nodes[number]
        parent.left = len(nodes) - 2 * (len(parents) - index)
        for side in range(2):
            child = nodes[parent.left + side]
            child.left, child.path = parent.left + side, 2 * parent.path + side
            child.output, child.depth = parent.output, parent.depth + 1
            child.lowest, child.highest = parent.lowest, parent.highest
        left, right = nodes[parent.left], nodes[parent.left + 1]
        right.gradient, right.hessian = parent.right_gradient, parent.right_hessian
        left.gradient, left.hessian = (
            parent.gradient - right.gradient,
            parent.hessian - right.hessian,
        )
