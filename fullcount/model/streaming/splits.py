"""Finds a node's best split in its histogram, by the rules and the rounding of XGBoost's `hist`.

A tree as it grows, as the workers follow it, and as XGBoost stores it.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xgboost

from fullcount.engine.kernels.compiler import kernel
from fullcount.model.options import MOST_BINS
from fullcount.model.streaming.pages import Bins

# XGBoost takes a smaller gain for none.
_LEAST_GAIN = np.float32(1e-6)


class Rules(NamedTuple):
    """XGBoost's parameters, and what one stands for in the sums of each derivative.

    With `is_revised`, as in XGBoost 3.4, a category below `min_child_weight` has a step to be
    ordered by, and the gain of a limited step pays for `l1`.
    """

    l2: float
    l1: float
    gamma: float
    min_child_weight: float
    max_delta_step: float
    max_cat_to_onehot: float
    max_cat_threshold: float
    first_unit: float = 1.0
    second_unit: float = 1.0
    is_revised: bool = tuple(map(int, xgboost.__version__.split(".")[:2])) >= (3, 4)


class Split(NamedTuple):
    """`left` has the left child's two sums, and `goes_right` a flag for each code."""

    gain: float
    feature: int
    threshold: float
    is_missing_left: bool
    goes_right: np.ndarray
    left: tuple[int, int]


class SplitFinder:
    def __init__(self, bins: Bins, rules: Rules) -> None:
        self._bins, self._offsets, self.rules = bins, bins.offsets, tuple(rules)
        self._least_gain = max(np.nextafter(_LEAST_GAIN, 1, dtype=np.float32), rules.gamma)
        self._keys, self._order = np.empty(MOST_BINS, np.float32), np.empty(MOST_BINS, np.int64)

    def best(
        self, histogram: np.ndarray, total: tuple[int, int], features: np.ndarray
    ) -> Split | None:
        """Of equal gains, the first wins. `features` are those allowed, in order."""
        bins, offsets, goes_right = self._bins, self._offsets, np.zeros(MOST_BINS, np.uint8)
        layout, scratch = (offsets, bins.is_category), (self._keys, self._order, goes_right)
        gain, feature, place, is_missing_left = _best_split(
            histogram, *layout, features, total, self.rules, *scratch
        )
        if gain < self._least_gain:
            return None
        own = histogram[offsets[feature] : offsets[feature + 1]][:MOST_BINS]
        first, second = own[goes_right[: len(own)] == 0].sum(axis=0).tolist()
        threshold = 0.0 if bins.is_category[feature] else float(bins.ends[feature, place])
        return Split(gain, feature, threshold, is_missing_left, goes_right, (first, second))


@kernel
def _shrunk(first: float, l1: float) -> float:
    return first - l1 if first > l1 else first + l1 if first < -l1 else 0.0


@kernel
def node_weight(first_sum: int, second_sum: int, rules: Any) -> Any:
    """The Newton step, before the rate."""
    l2, l1, _, min_child_weight, limit, _, _, first_unit, second_unit, is_revised = rules
    first, second = first_sum * first_unit, second_sum * second_unit
    if (second < min_child_weight and not is_revised) or second <= 0:
        return np.float32(0)
    step = -_shrunk(first, l1) / (second + l2)
    return np.float32(max(-limit, min(step, limit)) if limit else step)


@kernel
def _score(first_sum: int, second_sum: int, rules: Any) -> Any:
    l2, l1, _, _, limit, _, _, first_unit, second_unit, is_revised = rules
    first, second = first_sum * first_unit, second_sum * second_unit
    if not limit:
        return np.float32(_shrunk(first, l1) ** 2) / np.float32(second + l2)
    weight, pull = node_weight(first_sum, second_sum, rules), np.float32(2 * first)
    penalty = np.float32(2 * l1 * is_revised) * abs(weight)
    return -(pull * weight + (np.float32(second) + np.float32(l2)) * (weight * weight) + penalty)


@kernel
def _gain(first: int, second: int, total: tuple[int, int], before: Any, rules: Any) -> Any:
    """Of parting rows with these sums from the others."""
    lighter = min(second, total[1] - second)
    if lighter <= 0 or lighter * rules[8] < rules[3]:
        return np.float32(0)
    other = _score(total[0] - first, total[1] - second, rules)
    gain = _score(first, second, rules) + other - before
    return gain if gain < np.inf else np.float32(0)


@kernel
def _best_split(
    histogram: np.ndarray,
    offsets: np.ndarray,
    is_category: np.ndarray,
    features: np.ndarray,
    total: tuple[int, int],
    rules: Any,
    keys: np.ndarray,
    order: np.ndarray,
    goes_right: np.ndarray,
) -> tuple[Any, int, int, bool]:
    """Its gain and feature, for a number the last bin on the left, and where missing values go."""
    before, best = _score(total[0], total[1], rules), (np.float32(0), 0, 0, False)
    for feature in features:
        own = histogram[offsets[feature] : offsets[feature + 1]]
        count = len(own) - 1
        if not is_category[feature]:
            gain, place, is_missing_left = _best_threshold(own, total, before, rules)
        elif count < rules[5]:
            gain, place, is_missing_left = _best_category(own, total, before, rules)
        else:
            _order_by_weight(own, rules, keys, order)
            gain, place, is_missing_left = _best_partition(own, order, total, before, rules)
        if gain <= best[0]:
            continue
        best = gain, feature, place, is_missing_left
        for code in range(len(goes_right)):
            is_beyond = (place < code < count) or (code == count and not is_missing_left)
            goes_right[code] = is_beyond and not is_category[feature]
        if is_category[feature] and count < rules[5]:
            goes_right[place] = 1
        elif is_category[feature]:
            for rank in range(place):
                goes_right[order[rank]] = 1
    return best


@kernel
def _best_threshold(
    own: np.ndarray, total: tuple[int, int], before: Any, rules: Any
) -> tuple[Any, int, bool]:
    count, best = len(own) - 1, (np.float32(0), 0, False)
    first = second = 0
    for place in range(count):
        if own[place, 0] | own[place, 1]:
            first, second = first + own[place, 0], second + own[place, 1]
            gain = _gain(first, second, total, before, rules)
            if gain > best[0]:
                best = gain, place, False
    if own[count, 0] | own[count, 1]:
        first = second = 0
        for place in range(count - 1, 0, -1):
            first, second = first + own[place, 0], second + own[place, 1]
            gain = _gain(first, second, total, before, rules)
            if gain > best[0]:
                best = gain, place - 1, True
    return best


@kernel
def _best_category(
    own: np.ndarray, total: tuple[int, int], before: Any, rules: Any
) -> tuple[Any, int, bool]:
    """The one that goes right alone."""
    best = np.float32(0), 0, True
    for place in range(len(own) - 1):
        gain = _gain(own[place, 0], own[place, 1], total, before, rules)
        if gain > best[0]:
            best = gain, place, True
    return best


@kernel
def _order_by_weight(own: np.ndarray, rules: Any, keys: np.ndarray, order: np.ndarray) -> None:
    """Stable. Counting the smaller keys needs no branches."""
    count = len(own) - 1
    for place in range(count):
        keys[place] = node_weight(own[place, 0], own[place, 1], rules)
    for place in range(count):
        key, rank = keys[place], 0
        for other in range(count):
            rank += (keys[other] < key) | ((keys[other] == key) & (other < place))
        order[rank] = place


@kernel
def _best_partition(
    own: np.ndarray, order: np.ndarray, total: tuple[int, int], before: Any, rules: Any
) -> tuple[Any, int, bool]:
    """How many of the ordered categories go right. Only so many are tried from either end."""
    count, best = len(own) - 1, (np.float32(0), 0, True)
    for is_from_lowest in (True, False):
        first = second = 0
        for taken in range(1, min(count, int(rules[6]))):
            code = order[taken - 1 if is_from_lowest else count - taken]
            first, second = first + own[code, 0], second + own[code, 1]
            gain = _gain(first, second, total, before, rules)
            if gain > best[0]:
                best = gain, taken if is_from_lowest else count - taken, is_from_lowest
    return best


_NO_PARENT = 2**31 - 1
_NOWHERE = np.zeros(MOST_BINS, np.uint8)


class Routes(NamedTuple):
    """By node. A leaf is its own left child, and a right child follows its left sibling."""

    lefts: np.ndarray
    features: np.ndarray
    goes_right: np.ndarray
    values: np.ndarray
    depth: int


@dataclass
class Node:
    """`path` is its number in a complete tree, which does not depend on the order of growth."""

    path: int
    sums: tuple[int, int] = (0, 0)
    weight: float = 0.0
    cover: float = 0.0
    split: Split | None = None
    left: int = -1

    @property
    def depth(self) -> int:
        return self.path.bit_length() - 1


@dataclass
class Tree:
    nodes: list[Node]
    rate: np.float32

    def routes(self) -> Routes:
        splits = [node.split for node in self.nodes]
        lefts = [own.left if own.split else number for number, own in enumerate(self.nodes)]
        flags = [own.goes_right if own else _NOWHERE for own in splits]
        return Routes(
            np.array(lefts, np.uint16),
            np.array([own.feature if own else 0 for own in splits], np.uint32),
            np.packbits(flags, axis=1, bitorder="little"),
            np.array([node.weight for node in self.nodes], np.float32) * self.rate,
            max(node.depth for node in self.nodes),
        )

    def stored(self, is_category: np.ndarray) -> dict[str, Any]:
        """With the nodes level by level, and no `id`."""
        nodes = sorted(self.nodes, key=lambda node: node.path)
        places = {node.path: place for place, node in enumerate(nodes)}
        splits = [node.split for node in nodes]
        weights = [own.weight if own.split else float(own.weight * self.rate) for own in nodes]
        sets = {
            place: np.flatnonzero(own.goes_right).tolist()
            for place, own in enumerate(splits)
            if own and is_category[own.feature]
        }
        sizes = [len(own) for own in sets.values()]
        counts = {"num_deleted": 0, "num_feature": len(is_category), "num_nodes": len(nodes)}
        return {
            "tree_param": {key: str(n) for key, n in (counts | {"size_leaf_vector": 1}).items()},
            "parents": [places.get(node.path // 2, _NO_PARENT) for node in nodes],
            "left_children": [places.get(2 * node.path, -1) for node in nodes],
            "right_children": [places.get(2 * node.path + 1, -1) for node in nodes],
            "base_weights": weights,
            "sum_hessian": [node.cover for node in nodes],
            "loss_changes": [own.gain if own else 0.0 for own in splits],
            "split_indices": [own.feature if own else 0 for own in splits],
            "split_conditions": [
                own.threshold if own else value for own, value in zip(splits, weights, strict=True)
            ],
            "default_left": [int(bool(own and own.is_missing_left)) for own in splits],
            "split_type": [int(place in sets) for place in range(len(nodes))],
            "categories": [code for own in sets.values() for code in own],
            "categories_nodes": list(sets),
            "categories_segments": np.cumsum([0, *sizes])[:-1].tolist(),
            "categories_sizes": sizes,
        }
