"""Fits a model's threshold or bounds to its scores on rows that were held out of training."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xgboost

from fullcount.errors import InputError
from fullcount.model.bounds import Bounds
from fullcount.model.decision import choose_threshold
from fullcount.model.inputs import FeatureSet
from fullcount.model.options import TreeOptions
from fullcount.model.training.boosting import Forest
from fullcount.model.training.folds import Fold, cross_validate
from fullcount.model.training.row_copy import Rows
from fullcount.model.tree_inference import Trees

_FOLDS, _MOST_ROUNDS, _PATIENCE = 4, 300, 20
_MOST_ROWS, _MOST_CELLS = 60_000, 4_000_000
# Leaves are large, since one row's error says little about the noise around it.
_SPREAD_PARAMS: dict[str, Any] = {
    "objective": "reg:gamma",
    "eval_metric": "gamma-deviance",
    "base_score": 1.0,
}
_SPREAD_PARAMS |= {"eta": 0.1, "max_depth": 3, "min_child_weight": 20, "subsample": 0.8}
_SPREAD_PARAMS |= {"max_delta_step": 1, "seed_per_iteration": True}
# A gamma loss cannot take an error of 0. This is a share of the mean.
_LEAST_ROOT = 0.01


class HeldOut(NamedTuple):
    """Rows, and their scores by a model that did not learn them, both in the label's units.

    Attributes:
        groups: Each row's, if rows with one key were held out together.
        is_latest: They are the latest period, whose level the final model may have learned since.
    """

    rows: Rows
    scores: np.ndarray
    groups: np.ndarray | None = None
    is_latest: bool = False

    def in_units_of(self, label_scale: float) -> "HeldOut":
        rows = self.rows._replace(labels=self.rows.labels * label_scale)
        return self._replace(rows=rows, scores=self.scores * label_scale)


def fit_decision(
    rule: Any, held_out: HeldOut | None, positive: int, final: Trees
) -> dict[str, Any]:
    """The threshold is for the `final` trees, and so must also suit how their scores differ."""
    if "threshold" in rule:
        return {"threshold": float(rule["threshold"]), "rule": rule}
    rows, scores, _, is_latest = _enough(held_out, "decision", 1)
    honest, learned = (
        s[:, -1] if positive else 1 - s[:, -1] for s in (scores, final(rows.features))
    )
    choose = partial(
        choose_threshold, rule, is_positive=rows.labels == positive, weights=rows.weights
    )
    moved = honest
    if is_latest:
        then, now = _logit(honest), _logit(learned)
        moved = 1 / (1 + np.exp(-then - np.average(now - then, weights=rows.weights)))
    thresholds = [choose(moved)]
    if is_latest and "costs" not in rule:  # The level may go on drifting.
        thresholds.append(choose(honest))
    if "recall" in rule:  # With few kinds of row, a cut among one kind's scores may drop it whole.
        thresholds.append(choose(learned))
    return {"threshold": (min if "recall" in rule else max)(thresholds), "rule": rule}


def _logit(probabilities: np.ndarray) -> np.ndarray:
    bounded = probabilities.astype(float).clip(1e-7, 1 - 1e-7)
    return np.log(bounded / (1 - bounded))


def fit_bounds(
    held_out: HeldOut | None,
    final: Trees,
    options: TreeOptions,
    feature_set: FeatureSet,
    floor: float | None,
    threads: int,
    document_of: Callable[[Forest], bytes],
) -> Bounds:
    """Conformal prediction, on errors that are divided by the typical error of such a row.

    The multiples come from spreads that were cross-validated, and so hold on new rows too.
    """
    assert options.interval
    tail = (1 - options.interval) / 2
    least = max(2 * _FOLDS, math.ceil(1 / tail - 1 - 1e-9))
    rows, scores, groups, is_latest = _enough(held_out, "interval", least)
    random = np.random.default_rng(options.seed)
    most = min(_MOST_ROWS, _MOST_CELLS // feature_set.width)
    chosen = random.permutation(np.flatnonzero(rows.weights))[:most]
    rows, predictions = rows.pick(chosen), scores[chosen, 0]
    errors, weights = rows.labels - predictions, rows.weights / rows.weights.mean()
    # Roots, so that a few huge errors do not decide the spread.
    unit = float((roots := np.sqrt(np.abs(errors))).mean()) or 1.0
    features = np.column_stack([rows.features, predictions]).astype(np.float32)
    spreads = Rows(features, np.maximum(roots / unit, _LEAST_ROOT), weights)

    def matrix(part: Rows) -> xgboost.DMatrix:
        types = [*feature_set.xgboost_types, "q"]
        settings: Any = {"feature_types": types, "enable_categorical": True, "nthread": 1}
        return xgboost.DMatrix(part.features, part.labels, weight=part.weights, **settings)

    numbers = np.arange(len(errors)) * _FOLDS // len(errors)
    if groups is not None and len(distinct := np.unique(groups[chosen])) > 1:
        numbers = distinct.searchsorted(groups[chosen]) % _FOLDS  # Or it would memorise each key.
    parts = [
        (spreads.pick(numbers != at), spreads.pick(numbers == at)) for at in np.unique(numbers)
    ]
    folds = [Fold(matrix(train), matrix(holdout), holdout) for train, holdout in parts]
    shared = _SPREAD_PARAMS | {"seed": options.seed, "nthread": min(threads, _FOLDS)}
    candidate = cross_validate(folds, {}, shared, _MOST_ROUNDS, _PATIENCE)
    booster = xgboost.train(shared | {"nthread": 1}, matrix(spreads), candidate.rounds)
    typical = np.exp(2 * candidate.margins.astype(float))[
        np.argsort(np.argsort(numbers, kind="stable"))
    ]
    # The errors' bias is gone if the level has settled, and comes again if it keeps drifting.
    shift = np.average(final(rows.features)[:, 0] - predictions, weights=weights) * is_latest
    multiples = [errors / typical, (errors - shift) / typical]
    # A new row is one more among these, which makes the ranks a little wider.
    share = min(1.0, (1 - tail) * (1 + 1 / len(errors)))
    below, above = (
        max(0.0, *(quantile_of(side * each, weights, share) for each in multiples))
        for side in (-1, 1)
    )
    return Bounds(Trees(document_of(Forest(booster)), threads), below, above, floor)


def quantile_of(values: np.ndarray, weights: np.ndarray, share: float) -> float:
    """The lowest value with this share of the weight at or below it."""
    totals = weights[order := np.argsort(values)].cumsum(dtype=float)
    return float(values[order[totals.searchsorted(share * totals[-1])]])


def _enough(held_out: HeldOut | None, key: str, least: int) -> HeldOut:
    count = 0 if held_out is None else np.count_nonzero(held_out.rows.weights)
    if held_out is None or count < least:
        raise InputError(
            f"trainer.{key}: {count} rows were held out of training, and this needs at least "
            f"{least}. Give more rows, or remove it."
        )
    return held_out
