"""A tree as it grows, as the workers follow it, and as XGBoost stores it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fullcount.training.streaming.splits import Split
from fullcount.training.streaming.support import MOST_BINS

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
