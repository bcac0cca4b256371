"""Boosting over successive windows: trees are grown on one, and given leaf values on the next."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import xgboost

from fullcount.engine import machine
from fullcount.training.boosting import Checkpoint, Progress, watch_rounds
from fullcount.training.forest import Forest
from fullcount.training.leaves import can_refit, refit_leaves
from fullcount.training.matrices import CHUNK_BYTES, Matrices
from fullcount.training.spool import Spool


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
        machine.resident_memory()  # Hands the window's memory back before the next is built.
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
