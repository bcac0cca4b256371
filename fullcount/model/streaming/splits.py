"""Streamed trees: finds each node's best split, and stores the result as XGBoost does.

The search follows the rules and the rounding of XGBoost's `hist` method.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xgboost

from fullcount.engine.kernels.compiler import kernel
from fullcount.model.options import MOST_BINS
from fullcount.model.streaming.pages import Bins

# XGBoost treats a smaller gain as none.
_LEAST_GAIN = np.float32(1e-6)

_NO_PARENT = 2**31 - 1
_NOWHERE = np.zeros(MOST_BINS, np.uint8)


class Rules(NamedTuple):
    """XGBoost's parameters, and the value of 1 in the fixed-point gradient and hessian sums.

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
    gradient_unit: float = 1.0
    hessian_unit: float = 1.0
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
        sums = histogram[offsets[feature] : offsets[feature + 1]][:MOST_BINS]
        gradient, hessian = sums[goes_right[: len(sums)] == 0].sum(axis=0).tolist()
        threshold = 0.0 if bins.is_category[feature] else float(bins.ends[feature, place])
        return Split(gain, feature, threshold, is_missing_left, goes_right, (gradient, hessian))


@kernel
def _shrunk(gradient: float, l1: float) -> float:
    return gradient - l1 if gradient > l1 else gradient + l1 if gradient < -l1 else 0.0


@kernel
def node_weight(gradient_sum: int, hessian_sum: int, rules: Any) -> Any:
    """The Newton step, before the rate."""
    l2, l1, _, min_child_weight, limit, _, _, gradient_unit, hessian_unit, is_revised = rules
    gradient, hessian = gradient_sum * gradient_unit, hessian_sum * hessian_unit
    if (hessian < min_child_weight and not is_revised) or hessian <= 0:
        return np.float32(0)
    step = -_shrunk(gradient, l1) / (hessian + l2)
    return np.float32(max(-limit, min(step, limit)) if limit else step)


@kernel
def _score(gradient_sum: int, hessian_sum: int, rules: Any) -> Any:
    l2, l1, _, _, limit, _, _, gradient_unit, hessian_unit, is_revised = rules
    gradient, hessian = gradient_sum * gradient_unit, hessian_sum * hessian_unit
    if not limit:
        return np.float32(_shrunk(gradient, l1) ** 2) / np.float32(hessian + l2)
    weight, doubled = node_weight(gradient_sum, hessian_sum, rules), np.float32(2 * gradient)
    penalty = np.float32(2 * l1 * is_revised) * abs(weight)
    return -(
        doubled * weight + (np.float32(hessian) + np.float32(l2)) * (weight * weight) + penalty
    )


@kernel
def _gain(
    gradient: int, hessian: int, total: tuple[int, int], parent_score: Any, rules: Any
) -> Any:
    """The gain of splitting the rows with these sums from the others."""
    lighter = min(hessian, total[1] - hessian)
    if lighter <= 0 or lighter * rules[8] < rules[3]:
        return np.float32(0)
    other = _score(total[0] - gradient, total[1] - hessian, rules)
    gain = _score(gradient, hessian, rules) + other - parent_score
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
    """Returns the gain, the feature, the split's position and whether missing values go left."""
    parent_score, best = _score(total[0], total[1], rules), (np.float32(0), 0, 0, False)
    for feature in features:
        sums = histogram[offsets[feature] : offsets[feature + 1]]
        count = len(sums) - 1
        if not is_category[feature]:
            gain, place, is_missing_left = _best_threshold(sums, total, parent_score, rules)
        elif count < rules[5]:
            gain, place, is_missing_left = _best_category(sums, total, parent_score, rules)
        else:
            _order_by_weight(sums, rules, keys, order)
            gain, place, is_missing_left = _best_partition(sums, order, total, parent_score, rules)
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
    sums: np.ndarray, total: tuple[int, int], parent_score: Any, rules: Any
) -> tuple[Any, int, bool]:
    count, best = len(sums) - 1, (np.float32(0), 0, False)
    gradient = hessian = 0
    for place in range(count):
        if sums[place, 0] | sums[place, 1]:
            gradient, hessian = gradient + sums[place, 0], hessian + sums[place, 1]
            gain = _gain(gradient, hessian, total, parent_score, rules)
            if gain > best[0]:
                best = gain, place, False
    if sums[count, 0] | sums[count, 1]:
        gradient = hessian = 0
        for place in range(count - 1, 0, -1):
            gradient, hessian = gradient + sums[place, 0], hessian + sums[place, 1]
            gain = _gain(gradient, hessian, total, parent_score, rules)
            if gain > best[0]:
                best = gain, place - 1, True
    return best


@kernel
def _best_category(
    sums: np.ndarray, total: tuple[int, int], parent_score: Any, rules: Any
) -> tuple[Any, int, bool]:
    """A one-hot split: the best category to send right alone."""
    best = np.float32(0), 0, True
    for place in range(len(sums) - 1):
        gain = _gain(sums[place, 0], sums[place, 1], total, parent_score, rules)
        if gain > best[0]:
            best = gain, place, True
    return best


@kernel
def _order_by_weight(sums: np.ndarray, rules: Any, keys: np.ndarray, order: np.ndarray) -> None:
    """A stable sort of the categories. Counting the smaller keys needs no branches."""
    count = len(sums) - 1
    for place in range(count):
        keys[place] = node_weight(sums[place, 0], sums[place, 1], rules)
    for place in range(count):
        key, rank = keys[place], 0
        for other in range(count):
            rank += (keys[other] < key) | ((keys[other] == key) & (other < place))
        order[rank] = place


@kernel
def _best_partition(
    sums: np.ndarray, order: np.ndarray, total: tuple[int, int], parent_score: Any, rules: Any
) -> tuple[Any, int, bool]:
    """How many of the ordered categories go right. Only so many are tried from either end."""
    count, best = len(sums) - 1, (np.float32(0), 0, True)
    for is_from_lowest in (True, False):
        gradient = hessian = 0
        for taken in range(1, min(count, int(rules[6]))):
            code = order[taken - 1 if is_from_lowest else count - taken]
            gradient, hessian = gradient + sums[code, 0], hessian + sums[code, 1]
            gain = _gain(gradient, hessian, total, parent_score, rules)
            if gain > best[0]:
                best = gain, taken if is_from_lowest else count - taken, is_from_lowest
    return best


class Routes(NamedTuple):
    """A tree as arrays by node. A leaf is its own left child. A right child follows the left."""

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
        lefts = [node.left if node.split else number for number, node in enumerate(self.nodes)]
        flags = [split.goes_right if split else _NOWHERE for split in splits]
        return Routes(
            np.array(lefts, np.uint16),
            np.array([split.feature if split else 0 for split in splits], np.uint32),
            np.packbits(flags, axis=1, bitorder="little"),
            np.array([node.weight for node in self.nodes], np.float32) * self.rate,
            max(node.depth for node in self.nodes),
        )

    def stored(self, is_category: np.ndarray) -> dict[str, Any]:
        """The tree in XGBoost's JSON, with the nodes level by level, and no `id`."""
        nodes = sorted(self.nodes, key=lambda node: node.path)
        places = {node.path: place for place, node in enumerate(nodes)}
        splits = [node.split for node in nodes]
        weights = [node.weight if node.split else float(node.weight * self.rate) for node in nodes]
        sets = {
            place: np.flatnonzero(split.goes_right).tolist()
            for place, split in enumerate(splits)
            if split and is_category[split.feature]
        }
        sizes = [len(categories) for categories in sets.values()]
        counts = {"num_deleted": 0, "num_feature": len(is_category), "num_nodes": len(nodes)}
        return {
            "tree_param": {key: str(n) for key, n in (counts | {"size_leaf_vector": 1}).items()},
            "parents": [places.get(node.path // 2, _NO_PARENT) for node in nodes],
            "left_children": [places.get(2 * node.path, -1) for node in nodes],
            "right_children": [places.get(2 * node.path + 1, -1) for node in nodes],
            "base_weights": weights,
            "sum_hessian": [node.cover for node in nodes],
            "loss_changes": [split.gain if split else 0.0 for split in splits],
            "split_indices": [split.feature if split else 0 for split in splits],
            "split_conditions": [
                split.threshold if split else value
                for split, value in zip(splits, weights, strict=True)
            ],
            "default_left": [int(bool(split and split.is_missing_left)) for split in splits],
            "split_type": [int(place in sets) for place in range(len(nodes))],
            "categories": [code for categories in sets.values() for code in categories],
            "categories_nodes": list(sets),
            "categories_segments": np.cumsum([0, *sizes])[:-1].tolist(),
            "categories_sizes": sizes,
        }
