"""What the Trainer chooses from the size and shape of the data, where nothing is set."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fullcount.training.options import TreeOptions
from fullcount.training.search_space import by_usual_names

# Work is the time of a round, in rows. A tree's fixed cost is so many rows', and a row's so many
# features'.
_TREE_ROWS, _ROW_FEATURES = 1000, 60
# Up to this much, models are averaged over folds, and two kinds of them are.
_MOST_WORK_FOR_FOLDS, _MOST_WORK_FOR_KINDS = 120_000, 20_000
_FOLDS, _MANY_CLASSES = 5, 8
# A model that still gains after this many rounds has a label with little noise, and fine detail.
LONG_ROUNDS = 400
# Enough held-out rows to tell when to stop, and the bounds of their share.
_ENOUGH_HELD, _HELD_SHARES = 30_000, (0.0002, 0.1)

# On few rows, a split that groups categories fits noise. One that takes a single category does not.
_USUAL = {"max_depth": 6, "subsample": 0.7, "colsample_bynode": 0.2, "lambda": 5}
_USUAL |= {"max_cat_to_onehot": 256}
_SHALLOW = {"max_depth": 3, "subsample": 0.6, "colsample_bynode": 0.4, "lambda": 10}
_DEEP = {"max_depth": 8, "subsample": 0.7, "colsample_bynode": 0.4, "lambda": 5}
_LARGE = {"max_depth": 7, "colsample_bynode": 0.5, "lambda": 20, "min_child_weight": 5}


@dataclass(frozen=True)
class Defaults:
    """The parameters of each kind of model to try. With one fold, rows are simply held out.

    Attributes:
        deeper: Kinds that are tried only if the first needs LONG_ROUNDS.
    """

    kinds: Sequence[dict[str, Any]]
    deeper: Sequence[dict[str, Any]]
    folds: int
    most_rounds: int
    patience: int

    def yielding_to(self, options: TreeOptions) -> "Defaults":
        """With `tune`, what a config sets is kept."""
        fixed = by_usual_names(options.params)
        kinds, deeper = (
            [{name: own[name] for name in own if name not in fixed} for own in group]
            for group in (self.kinds, self.deeper)
        )
        stopping = options.trees or self.most_rounds, options.early_stopping or self.patience
        return Defaults(kinds, deeper, self.folds, *stopping)


def choose_defaults(rows: int, width: int, outputs: int) -> Defaults:
    work = outputs * (rows + _TREE_ROWS) * (1 + width / _ROW_FEATURES)
    if work <= _MOST_WORK_FOR_KINDS:
        kinds = [{"eta": 0.05, **own} for own in (_USUAL, _SHALLOW, _DEEP)]
        return Defaults(kinds[:2], kinds[2:], min(_FOLDS, rows), 1500, 50)
    if work <= _MOST_WORK_FOR_FOLDS:
        rate = 0.08 if outputs < _MANY_CLASSES else 0.15
        return Defaults([{"eta": rate, **_USUAL}], [{"eta": 0.1, **_DEEP}], min(_FOLDS, rows), 700, 40)
    # More data needs more rounds at one rate, so the rate grows with it and the time stays linear.
    size, sizes = math.log10(work), [5.5, 6.7]
    rate = round(float(np.interp(size, sizes, [0.06, 0.2])), 2)
    rounds = int(np.interp(size, sizes, [1500, 350]))
    return Defaults([{"eta": rate, **_LARGE}], [], 1, rounds, round(3 / rate))


def label_unit(lowest: float, highest: float) -> float:
    """XGBoost makes no split that gains under 1e-6, and holds gains as float32."""
    span = highest - lowest
    return 2.0 ** round(math.log2(span / 16)) if 0 < span < 1 or span > 1e12 else 1.0


def held_share(rows: int | None) -> float:
    return float(np.clip(_ENOUGH_HELD / rows if rows else 1, *_HELD_SHARES))
