"""Sets the leaf values of trees from rows that had no part in choosing their splits.

A tree grown on one window picks the splits that fit that window best, noise included, and its
leaves then exaggerate. On other rows the noise averages to nothing and the signal remains.

Boosting over successive windows: trees are grown on one, and given leaf values on the next.
"""

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import xgboost

from fullcount.engine import parallelism
from fullcount.model.training.boosting import Checkpoint, Forest, Progress, watch_rounds
from fullcount.model.training.matrices import CHUNK_BYTES, Matrices
from fullcount.model.training.spool import Rows, Spool

_LOGISTIC = ("binary:logistic", "reg:logistic")
_OBJECTIVES = (*_LOGISTIC, "multi:softprob", "reg:squarederror")
# Each row's leaf is held for this many trees at a time, in less memory than its bins take.
_TREES_AT_ONCE = 16


def can_refit(params: dict[str, Any]) -> bool:
    """Not for other losses, nor where new values could break a constraint or an average."""
    return (
        params["objective"] in _OBJECTIVES
        and not params.get("monotone_constraints")
        and int(params.get("num_parallel_tree", 1)) == 1
    )


def refit_leaves(
    grown: xgboost.Booster,
    params: dict[str, Any],
    chunks: Callable[[], Iterator[Rows]],
    margins: np.ndarray,
) -> Forest:
    """`grown`'s trees with the Newton steps that XGBoost would have taken on these rows.

    Args:
        margins: Of the rows before these trees, one column an output. The trees are added to it.
    """
    forest, (rows, outputs) = Forest(grown), margins.shape
    configured = json.loads(grown.save_config())["learner"]["gradient_booster"]["tree_train_param"]
    labels, weights = np.empty(rows, np.float32), np.empty(rows, np.float32)
    step = max(1, _TREES_AT_ONCE // outputs)
    for first in range(0, forest.rounds, step):
        group = grown[first : min(first + step, forest.rounds)]
        leaves, at = np.empty((group.num_boosted_rounds() * outputs, rows), np.int32), 0
        for chunk in chunks():
            span = slice(at, at := at + len(chunk.labels))
            matrix = xgboost.DMatrix(chunk.features, nthread=params["nthread"])
            found = group.predict(matrix, pred_leaf=True, validate_features=False)
            leaves[:, span] = found.reshape(len(chunk.labels), -1).T
            labels[span], weights[span] = chunk.labels, chunk.weights
        if params["objective"] != "multi:softprob":
            weights[labels == 1] *= float(params.get("scale_pos_weight", 1))
        for position, leaf in enumerate(leaves):
            tree, output = first * outputs + position, position % outputs
            if output == 0:  # A round's trees all start from the same margins.
                predicted = _predicted(params["objective"], margins)
            derivatives = _derivatives(params["objective"], predicted[:, output], labels, output)
            gradient, hessian = (
                np.bincount(leaf, weights * d, forest.nodes(tree)) for d in derivatives
            )
            values = _newton_step(gradient, hessian, configured).astype(np.float32)
            forest.set_leaves(tree, values)
            margins[:, output] += values[leaf]
    return forest


def _predicted(objective: str, margins: np.ndarray) -> np.ndarray:
    if objective in _LOGISTIC:
        return 0.5 + 0.5 * np.tanh(margins / 2)
    if objective == "multi:softprob":
        odds = np.exp(margins - margins.max(axis=1, keepdims=True))
        odds /= odds.sum(axis=1, keepdims=True)
        return odds
    return margins


def _derivatives(
    objective: str, predicted: np.ndarray, labels: np.ndarray, output: int
) -> tuple[np.ndarray, np.ndarray | float]:
    if objective == "reg:squarederror":
        return predicted - labels, 1.0
    curvature = predicted * (1 - predicted)
    if objective in _LOGISTIC:
        return predicted - labels, curvature
    return predicted - (labels == output), 2 * curvature


def _newton_step(
    gradient: np.ndarray, hessian: np.ndarray, configured: dict[str, str]
) -> np.ndarray:
    pull = np.sign(gradient) * np.maximum(np.abs(gradient) - float(configured["alpha"]), 0)
    # Few of these rows may reach a leaf, and it must not leap on the strength of those few.
    hessian = np.maximum(hessian, max(float(configured["min_child_weight"]), 1e-6))
    limit = float(configured["max_delta_step"]) or np.inf
    step = np.clip(-pull / (hessian + float(configured["lambda"])), -limit, limit)
    return float(configured["eta"]) * step


def boost_windows(
    progress: Progress,
    params: dict[str, Any],
    visits: Sequence[tuple[int, int]],
    train: Spool,
    matrices: Matrices,
    watched: xgboost.DMatrix | None,
    checkpoint: Checkpoint,
) -> None:
    """Advances `progress` through `visits`: each a window, and the round at which it is left.

    Each visit's trees are a model of their own, which starts from the margins of those before.
    """
    windows = 1 + max(window for window, _ in visits)
    forest = None if progress.booster is None else Forest(progress.booster)
    margins: np.ndarray | None = None
    for window, end in visits:
        if progress.rounds >= end or progress.has_stalled:
            continue
        if margins is None and progress.booster is not None:
            margins = _margins(progress.booster, train, window, windows)
        seeded = {**params, "seed": params["seed"] + progress.rounds}
        matrix = matrices.window(window, windows, margins)
        grown = xgboost.train(seeded, matrix, end - progress.rounds)
        del matrix, margins
        parallelism.resident_memory()  # Hands the window's memory back before the next is built.
        if forest is None:
            forest = Forest(grown)
            forest.clear()
        earlier, following = forest.booster(params), (window + 1) % windows
        added, margins = Forest(grown), None
        if can_refit(params):
            margins = _margins(earlier, train, following, windows)
            chunks = functools.partial(train.chunks, CHUNK_BYTES, following, windows)
            added = refit_leaves(grown, params, chunks, margins)
        if watched is not None:
            watch_rounds(progress, earlier, added.booster(params), watched)
        forest.extend(added)
        progress.booster, progress.rounds = forest.booster(params), end
        checkpoint.write_if_due(progress.encode)


def _margins(booster: xgboost.Booster, train: Spool, window: int, windows: int) -> np.ndarray:
    parts = [
        booster.inplace_predict(
            chunk.features, predict_type="margin", validate_features=False
        ).reshape(len(chunk.labels), -1)
        for chunk in train.chunks(CHUNK_BYTES, window, windows)
    ]
    return np.concatenate(parts)
