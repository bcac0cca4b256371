"""Edits XGBoost's JSON model, for what its API lacks: joining models and setting leaf values."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import xgboost


class Forest:
    """The trees of a model, by round. It starts with `booster`'s."""

    def __init__(self, booster: xgboost.Booster) -> None:
        self._document = json.loads(booster.save_raw("json"))
        self.model = self._document["learner"]["gradient_booster"]["model"]

    @property
    def rounds(self) -> int:
        return len(self.model["iteration_indptr"]) - 1

    def booster(self, params: dict[str, Any]) -> xgboost.Booster:
        return xgboost.Booster(params, model_file=bytearray(json.dumps(self._document).encode()))

    def extend(self, other: "Forest") -> None:
        before = len(self.model["trees"])
        self.model["iteration_indptr"] += [before + i for i in other.model["iteration_indptr"][1:]]
        self.model["tree_info"] += other.model["tree_info"]
        self.model["trees"] += [{**t, "id": before + t["id"]} for t in other.model["trees"]]
        self.model["gbtree_model_param"]["num_trees"] = str(len(self.model["trees"]))

    def add_round(self, trees: Sequence[dict[str, Any]]) -> None:
        """A tree for each output."""
        before = len(self.model["trees"])
        self.model["trees"] += [{**tree, "id": before + at} for at, tree in enumerate(trees)]
        self.model["tree_info"] += range(len(trees))
        self.model["iteration_indptr"].append(before + len(trees))
        self.model["gbtree_model_param"]["num_trees"] = str(before + len(trees))

    def clear(self) -> None:
        """Leaves only the starting margin."""
        self.model.update(trees=[], tree_info=[], iteration_indptr=[0])
        self.model["gbtree_model_param"]["num_trees"] = "0"

    def scale(self, factor: float) -> None:
        for tree in self.model["trees"]:
            pairs = zip(tree["split_conditions"], tree["left_children"], strict=True)
            tree["split_conditions"] = [own * factor if left < 0 else own for own, left in pairs]
            tree["base_weights"] = [own * factor for own in tree["base_weights"]]

    def scale_start(self, factor: float) -> None:
        """Of a model with one output."""
        params = self._document["learner"]["learner_model_param"]
        params["base_score"] = f"[{float(params['base_score'].strip('[]')) * factor:.9E}]"

    def nodes(self, tree: int) -> int:
        return len(self.model["trees"][tree]["left_children"])

    def set_leaves(self, tree: int, by_node: np.ndarray) -> None:
        stored = self.model["trees"][tree]
        is_leaf = np.array(stored["left_children"]) == -1
        for key in ("split_conditions", "base_weights"):  # A leaf's value is kept in both.
            stored[key] = np.where(is_leaf, by_node, stored[key]).tolist()
