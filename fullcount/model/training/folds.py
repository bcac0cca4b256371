"""Grows a model on each fold in step, until the loss on their held-out rows stops falling.

Weighs several kinds of model, and grows their average as one XGBoost model.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xgboost

from fullcount.model.training.boosting import Forest, is_higher_better, reported
from fullcount.model.training.job import FOLDS
from fullcount.model.training.matrices import Matrices
from fullcount.model.training.spool import Rows

# Rounds between two looks at the held-out rows.
STEP = 5
# A smaller gain than this share of the loss is not worth more trees.
_LEAST_GAIN = 1e-4


class Fold(NamedTuple):
    train: xgboost.DMatrix
    held: xgboost.DMatrix


@dataclass
class Member:
    """One kind of model, and how it did on the folds.

    Attributes:
        curve: The held-out `metric` after every STEP rounds.
        loss: Its best, after `rounds`, negated if higher is better.
        margins: Each held-out row's, then, in the order of the folds.
    """

    params: dict[str, Any]
    metric: str = ""
    curve: list[float] = field(default_factory=list)
    loss: float = np.inf
    rounds: int = 0
    margins: np.ndarray = field(default_factory=lambda: np.zeros(0))
    is_pruned: bool = False

    @property
    def curve_at_best(self) -> float:
        return -self.loss if is_higher_better(self.metric) else self.loss

    @property
    def losses(self) -> list[float]:
        return [-value if is_higher_better(self.metric) else value for value in self.curve]


def deal_folds(rows: Rows, count: int, seed: int, matrices: Matrices) -> list[Fold]:
    """The first `count`. Dealing in order of the label gives each its share of a rare class."""
    order = np.lexsort((np.random.default_rng(seed).random(len(rows.labels)), rows.labels))
    numbers = np.empty(len(order), np.intp)
    numbers[order] = np.arange(len(order)) % FOLDS
    return [
        Fold(matrices.binned(rows.pick(numbers != own)), matrices.plain(rows.pick(numbers == own)))
        for own in range(count)
    ]


def grow_member(
    folds: Sequence[Fold],
    params: dict[str, Any],
    shared: dict[str, Any],
    rounds: int,
    patience: int,
    prunes: Callable[[int, float], bool] = lambda step, loss: False,
) -> Member:
    """`shared` are the parameters that all members have."""
    threads, member = shared["nthread"], Member(params)
    # On a small table, a thread for each fold is faster than all of them on each tree.
    own = {**shared, **params, "nthread": max(1, threads // len(folds))}
    boosters = [
        xgboost.Booster({**own, "seed": own["seed"] + number}, list(fold))
        for number, fold in enumerate(folds)
    ]
    weights = [fold.held.get_weight().sum() or fold.held.num_row() for fold in folds]

    def advance(booster: xgboost.Booster, fold: Fold) -> tuple[str, float]:
        for number in range(done, min(done + STEP, rounds)):
            booster.update(fold.train, number)
        return list(reported(booster.eval(fold.held)).items())[-1]

    with ThreadPoolExecutor(threads) as pool:
        for done in range(0, rounds, STEP):
            names, values = zip(*pool.map(advance, boosters, folds), strict=True)
            member.metric = names[0]
            member.curve.append(_mean(values, weights))
            loss, grown = member.losses[-1], min(done + STEP, rounds)
            if not member.rounds or loss < member.loss - _LEAST_GAIN * abs(member.loss):
                member.loss, member.rounds = loss, grown
                member.margins = np.concatenate(list(map(_margins, boosters, folds)))
            if grown - member.rounds >= patience:
                break
            if prunes(len(member.curve), member.loss):
                member.is_pruned = True
                return member
    return member


def _mean(values: Sequence[float], weights: Sequence[float]) -> float:
    """A fold whose rows are of one class, or weigh nothing, has no value."""
    known = np.isfinite(values)
    return (
        float(np.average(np.array(values)[known], weights=np.array(weights)[known]))
        if known.any()
        else 0.0
    )


def _margins(booster: xgboost.Booster, fold: Fold) -> np.ndarray:
    return booster.predict(fold.held, output_margin=True, validate_features=False)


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
