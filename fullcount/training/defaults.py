"""What the Trainer chooses from the size and shape of the data, where nothing is set."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

# Up to this much work, as rows times features times trees a round, models are averaged over folds.
_MOST_WORK_FOR_FOLDS, _MOST_ROWS_FOR_FOLDS = 6_000_000, 100_000
# Up to this much, models of several kinds are.
_MOST_WORK_FOR_KINDS = 2_000_000
_FOLDS = 5
# Enough held-out rows to tell when to stop, and the bounds of their share.
_ENOUGH_HELD, _HELD_SHARES = 30_000, (0.002, 0.1)

_SHALLOW = {"max_depth": 3, "subsample": 0.6, "colsample_bynode": 0.4, "lambda": 10}
_USUAL = {"max_depth": 6, "subsample": 0.8, "colsample_bynode": 0.5, "lambda": 5}
_DEEP = {"max_depth": 9, "subsample": 0.7, "colsample_bynode": 0.25, "lambda": 5}
_LARGE = {"max_depth": 7, "colsample_bynode": 0.5, "lambda": 20, "min_child_weight": 5}


@dataclass(frozen=True)
class Defaults:
    """The parameters of each kind of model to try. With one fold, rows are simply held out."""

    kinds: Sequence[dict[str, Any]]
    folds: int
    most_rounds: int
    patience: int


def choose_defaults(rows: int, width: int, outputs: int) -> Defaults:
    work = rows * width * outputs
    if work <= _MOST_WORK_FOR_FOLDS and rows <= _MOST_ROWS_FOR_FOLDS:
        kinds = [_USUAL, _SHALLOW, _DEEP] if work <= _MOST_WORK_FOR_KINDS else [_USUAL]
        rate = 0.05 if outputs < 8 else 0.1
        return Defaults([{"eta": rate, **own} for own in kinds], min(_FOLDS, rows), 1500, 50)
    # More data needs more rounds at one rate, so the rate grows with it and the time stays linear.
    size = math.log10(work)
    rate = round(float(np.interp(size, [7, 8], [0.06, 0.2])), 2)
    rounds = int(np.interp(size, [7, 8], [2000, 400]))
    return Defaults([{"eta": rate, **_LARGE}], 1, rounds, round(3 / rate))


def label_unit(lowest: float, highest: float) -> float:
    """XGBoost makes no split that gains under 1e-6, and holds gains as float32."""
    span = highest - lowest
    return 2.0 ** round(math.log2(span / 16)) if 0 < span < 1 or span > 1e12 else 1.0


def held_share(rows: int | None) -> float:
    return float(np.clip(_ENOUGH_HELD / rows if rows else 1, *_HELD_SHARES))
