"""Weighs several kinds of model, and grows their average as one XGBoost model."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import xgboost

from fullcount.training.folds import Fold, Member
from fullcount.training.forest import Forest

# Weights are multiples of one over this, which keeps few members and cannot fit the noise closely.
_DRAWS = 6
# A kind is grown from several seeds, as long as the model has no more trees than this.
_MOST_SEEDS, _TREES_FOR_SEEDS = 4, 1600


class Blender:
    """Weighs members by the usual loss of the task, on the folds' held-out rows."""

    def __init__(self, folds: Sequence[Fold], classes: int) -> None:
        self._labels = np.concatenate([fold.held.get_label() for fold in folds]).astype(float)
        weights = np.concatenate([fold.held.get_weight() for fold in folds])
        self._weights, self._classes = weights if weights.any() else None, classes

    def best_blend(self, members: Sequence[Member]) -> tuple[float, np.ndarray]:
        """Its loss and weights. Members are drawn one by one, each the best addition."""
        counts, total = np.zeros(len(members)), np.zeros(members[0].margins.shape)
        blends = []
        for draws in range(1, _DRAWS + 1):
            losses = [self.loss((total + member.margins) / draws) for member in members]
            best = int(np.argmin(losses))
            counts[best], total = counts[best] + 1, total + members[best].margins
            blends.append((losses[best], counts / draws))
        return min(blends, key=lambda blend: blend[0])

    def loss(self, margins: np.ndarray) -> float:
        """Log loss, or the root of the mean squared error."""
        if not self._classes:
            return float(np.average((margins - self._labels) ** 2, weights=self._weights) ** 0.5)
        if margins.ndim == 1:
            losses = np.logaddexp(0, margins) - self._labels * margins
        else:
            own = margins[np.arange(len(margins)), self._labels.astype(np.intp)]
            losses = np.logaddexp.reduce(margins, axis=1) - own
        return float(np.average(losses, weights=self._weights))


def grow_blend(
    models: Sequence[dict[str, Any]], rows: Callable[[], xgboost.DMatrix], shared: dict[str, Any]
) -> xgboost.Booster:
    """Each of `models` has `params`, `rounds`, `weight` and `seeds`. Threads share no matrix."""
    plan = [model for model in models for _ in range(model["seeds"])]
    threads = max(1, shared["nthread"] // len(plan))

    def grow(number: int, matrix: xgboost.DMatrix) -> tuple[xgboost.Booster, float]:
        model, own = plan[number], {"seed": shared["seed"] + number, "nthread": threads}
        booster = xgboost.train(shared | model["params"] | own, matrix, model["rounds"])
        return booster, model["weight"] / model["seeds"]

    with ThreadPoolExecutor(shared["nthread"]) as pool:
        return averaged(list(pool.map(grow, range(len(plan)), [rows() for _ in plan])), shared)


def seeds_for(trees: int, weight: float) -> int:
    return int(np.clip(weight * _TREES_FOR_SEEDS / trees, 1, _MOST_SEEDS))


def averaged(
    boosters: Sequence[tuple[xgboost.Booster, float]], params: dict[str, Any]
) -> xgboost.Booster:
    """Their weights add up to one, and they all start from the same margin."""
    if len(boosters) == 1:
        return boosters[0][0]
    whole = Forest(boosters[0][0])
    whole.clear()
    for booster, weight in boosters:
        forest = Forest(booster)
        forest.scale(weight)
        whole.extend(forest)
    return whole.booster(params)
