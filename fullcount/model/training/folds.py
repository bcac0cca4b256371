"""Cross-validates candidate parameters, and blends the best into one XGBoost model."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xgboost

from fullcount.data.folds import FOLDS
from fullcount.model.training.boosting import Forest, is_higher_better, parse_eval
from fullcount.model.training.matrices import Matrices
from fullcount.model.training.row_copy import Rows

# Rounds between two evaluations of the held-out rows.
STEP = 5
# A smaller gain than this share of the loss is not worth more trees.
_LEAST_GAIN = 1e-4

# Weights are multiples of one over this, which keeps the blend small and limits overfitting.
_DRAWS = 6
# A candidate is grown from several seeds, as long as the model has no more trees than this.
_MOST_SEEDS, _TREES_FOR_SEEDS = 4, 1600


class Fold(NamedTuple):
    train: xgboost.DMatrix
    holdout: xgboost.DMatrix
    held_rows: Rows

    @classmethod
    def of(cls, train: xgboost.DMatrix, held_rows: Rows, matrices: Matrices) -> "Fold":
        return cls(train, matrices.plain(held_rows), held_rows)


class _Booster(xgboost.Booster):
    """Checks its features once. XGBoost does so in every round, which outlasts a small tree."""

    _has_features = False

    def _assign_dmatrix_features(self, data: xgboost.DMatrix) -> None:
        if not self._has_features:
            super()._assign_dmatrix_features(data)
            self._has_features = True


@dataclass
class Candidate:
    """One set of parameters, and its results on the folds.

    Attributes:
        curve: The held-out `metric` after every STEP rounds.
        loss: The best value of the curve, negated if higher is better.
        rounds: The number of rounds at that best value.
        margins: Of each held-out row after `rounds`, in the order of the folds.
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


def best_of(candidates: Iterable[Candidate]) -> Candidate:
    return min(candidates, key=lambda candidate: candidate.loss)


def make_folds(
    rows: Rows, groups: np.ndarray, count: int, seed: int, matrices: Matrices
) -> list[Fold]:
    """The first `count` of the FOLDS, each of whole `groups` if the rows have several.

    Otherwise they are stratified, which gives each its share of a rare class.
    """
    random, (distinct, places) = np.random.default_rng(seed), np.unique(groups, return_inverse=True)
    if len(distinct) > 1:
        numbers, count = (
            random.permutation(len(distinct))[places] % FOLDS,
            min(count, len(distinct)),
        )
    else:
        order = np.lexsort((random.random(len(rows.labels)), rows.labels))
        numbers = np.argsort(order) % FOLDS
    return [
        Fold.of(matrices.binned(rows.pick(numbers != fold)), rows.pick(numbers == fold), matrices)
        for fold in range(count)
    ]


def cross_validate(
    folds: Sequence[Fold],
    params: dict[str, Any],
    shared: dict[str, Any],
    rounds: int,
    patience: int | None,
    should_prune: Callable[[int, float], bool] = lambda step, loss: False,
) -> Candidate:
    """Boosts on all folds in step, until their mean held-out loss stops falling.

    `shared` are the parameters that all candidates have. Without `patience`, all rounds count.
    """
    threads, candidate = shared["nthread"], Candidate(params)
    # On a small table, a thread for each fold is faster than all of them on each tree.
    fold_params = {**shared, **params, "nthread": max(1, threads // len(folds))}
    boosters = [
        _Booster({**fold_params, "seed": fold_params["seed"] + number}, list(fold[:2]))
        for number, fold in enumerate(folds)
    ]
    weights = [fold.holdout.get_weight().sum() or fold.holdout.num_row() for fold in folds]

    def advance(booster: xgboost.Booster, fold: Fold) -> tuple[str, float]:
        for number in range(done, min(done + STEP, rounds)):
            booster.update(fold.train, number)
        return list(parse_eval(booster.eval(fold.holdout)).items())[-1]

    with ThreadPoolExecutor(threads) as pool:
        for done in range(0, rounds, STEP):
            names, values = zip(*pool.map(advance, boosters, folds), strict=True)
            candidate.metric = names[0]
            candidate.curve.append(_mean(values, weights))
            loss, grown = candidate.losses[-1], min(done + STEP, rounds)
            is_better = loss < candidate.loss - _LEAST_GAIN * abs(candidate.loss)
            if is_better or not candidate.rounds or patience is None:
                candidate.loss, candidate.rounds = loss, grown
            if patience is not None and grown - candidate.rounds >= patience:
                break
            if should_prune(len(candidate.curve), candidate.loss):
                candidate.is_pruned = True
                break
        margins = pool.map(partial(_margins, candidate.rounds), boosters, folds)
        candidate.margins = np.concatenate(list(margins))
    return candidate


def _mean(values: Sequence[float], weights: Sequence[float]) -> float:
    """Skips the NaN of a fold whose rows are of one class, or weigh nothing."""
    known = np.isfinite(values)
    return (
        float(np.average(np.array(values)[known], weights=np.array(weights)[known]))
        if known.any()
        else 0.0
    )


def _margins(rounds: int, booster: xgboost.Booster, fold: Fold) -> np.ndarray:
    return booster.predict(fold.holdout, output_margin=True, iteration_range=(0, rounds))


class Blender:
    """Weighs candidates by the task's default loss, on the folds' held-out rows."""

    def __init__(self, folds: Sequence[Fold], classes: int) -> None:
        self._labels = np.concatenate([fold.holdout.get_label() for fold in folds]).astype(float)
        weights = np.concatenate([fold.holdout.get_weight() for fold in folds])
        self._weights, self._classes = weights if weights.any() else None, classes

    def best_blend(self, candidates: Sequence[Candidate]) -> tuple[float, np.ndarray]:
        """Greedy ensemble selection, with replacement. Returns the loss and the weights."""
        counts, total = np.zeros(len(candidates)), np.zeros(candidates[0].margins.shape)
        blends = []
        for draws in range(1, _DRAWS + 1):
            losses = [self.loss((total + candidate.margins) / draws) for candidate in candidates]
            best = int(np.argmin(losses))
            counts[best], total = counts[best] + 1, total + candidates[best].margins
            blends.append((losses[best], counts / draws))
        return min(blends, key=lambda blend: blend[0])

    def loss(self, margins: np.ndarray) -> float:
        """Log loss, or the root of the mean squared error."""
        if not self._classes:
            return float(np.average((margins - self._labels) ** 2, weights=self._weights) ** 0.5)
        if margins.ndim == 1:
            losses = np.logaddexp(0, margins) - self._labels * margins
        else:
            label_margins = margins[np.arange(len(margins)), self._labels.astype(np.intp)]
            losses = np.logaddexp.reduce(margins, axis=1) - label_margins
        return float(np.average(losses, weights=self._weights))


def grow_blend(
    models: Sequence[dict[str, Any]], rows: Callable[[], xgboost.DMatrix], shared: dict[str, Any]
) -> Forest:
    """One model with the weighted mean margin of `models`, which share their `base_score`.

    Each has `params`, `rounds`, `weight` and `seeds`. Threads share no matrix.
    """
    plan = [model for model in models for _ in range(model["seeds"])]
    threads = max(1, shared["nthread"] // len(plan))

    def grow(number: int, matrix: xgboost.DMatrix) -> Forest:
        model, overrides = plan[number], {"seed": shared["seed"] + number, "nthread": threads}
        booster = _Booster(shared | model["params"] | overrides, [matrix])
        for done in range(model["rounds"]):
            booster.update(matrix, done)
        forest = Forest(booster)
        if len(plan) > 1:
            forest.scale(model["weight"] / model["seeds"])
        return forest

    with ThreadPoolExecutor(shared["nthread"]) as pool:
        whole, *others = pool.map(grow, range(len(plan)), [rows() for _ in plan])
    for forest in others:
        whole.extend(forest)
    return whole


def seeds_for(trees: int, weight: float) -> int:
    return int(np.clip(weight * _TREES_FOR_SEEDS / trees, 1, _MOST_SEEDS))
