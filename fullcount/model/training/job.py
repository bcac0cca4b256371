"""What the tree Trainer is given.

What the Trainer chooses from the size and shape of the data, where nothing is set.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount.data.column_formats import ColumnFormats
from fullcount.data.readers.dataset import Dataset
from fullcount.model.options import TreeOptions, by_usual_names


@dataclass(frozen=True)
class TreeJob:
    """What to train on, and where things go.

    Attributes:
        schema: Of the examples. Without it there are no categorical splits.
        base_model: An earlier model to add trees to.
        latest: The marks on the latest rows of `train`, if that is one split by time.
        sources: The raw columns behind each of the examples' columns.
        readings, skips_filters, derivation, label_care: For the model to keep.
        model_dir: Receives the model.
        run_dir: Receives the eval predictions.
        work_dir: For this job alone. After an interruption, training continues from it.
    """

    train: Sequence[Dataset]
    evaluation: Sequence[Dataset]
    options: TreeOptions
    model_dir: Path
    run_dir: Path
    work_dir: Path
    schema: schema_pb2.Schema | None = None
    transform_graph: Path | None = None
    base_model: Path | None = None
    formats: ColumnFormats | None = None
    skips_filters: bool = False
    derivation: Mapping[str, Any] | None = None
    label_care: Mapping[str, Any] | None = None
    latest: Path | None = None
    sources: Mapping[str, Sequence[str]] = field(default_factory=dict)


# Work is the time of a round, in rows. A tree's fixed cost is so many rows', and a row's so many
# features'.
_TREE_ROWS, _ROW_FEATURES = 1000, 60
# Up to this much, several kinds of model are judged on folds. The least has a third kind.
_MOST_WORK_FOR_FOLDS, _LITTLE_WORK = 120_000, 20_000
FOLDS, _MANY_CLASSES = 5, 8
# Enough held-out rows to tell when to stop: in folds, and in one part of the bounded share.
_ENOUGH_IN_FOLDS, _ENOUGH_HELD, _HELD_SHARES = 5000, 30_000, (0.0002, 0.1)

# On few rows, a split that groups categories fits noise. One that takes a single category does not.
_SINGLY = {"max_cat_to_onehot": 256}
_GREEDY = {"max_depth": 6, "subsample": 0.65, "colsample_bynode": 0.7, "lambda": 2, **_SINGLY}
_GREEDY["min_child_weight"] = 0.3
_RANDOM = {"max_depth": 6, "subsample": 0.7, "colsample_bynode": 0.2, "lambda": 5, **_SINGLY}
_SHALLOW = {"max_depth": 3, "subsample": 0.6, "colsample_bynode": 0.4, "lambda": 10}
_GROUPING = {"max_depth": 6, "subsample": 0.8, "colsample_bynode": 0.6, "lambda": 1}
_GROUPING["min_child_weight"] = 0.3
# A class has few rows, whose second derivatives add up to little.
_FOR_MANY_CLASSES = _GREEDY | {"eta": 0.15, "max_depth": 5, "min_child_weight": 0.1}
_LARGE = {"max_depth": 7, "colsample_bynode": 0.5, "lambda": 20, "min_child_weight": 5}


@dataclass(frozen=True)
class Defaults:
    """The parameters of each kind of model, and how many of the FOLDS judge them.

    With one, there is one kind, and a share of the rows is held out.
    """

    kinds: Sequence[dict[str, Any]]
    folds: int
    most_rounds: int
    patience: int

    def yielding_to(self, options: TreeOptions) -> "Defaults":
        """With `tune`, what a config sets is kept."""
        fixed = by_usual_names(options.params)
        kinds = [{name: own[name] for name in own if name not in fixed} for own in self.kinds]
        stopping = options.trees or self.most_rounds, options.early_stopping or self.patience
        return Defaults(kinds, self.folds, *stopping)


def choose_defaults(rows: int, width: int, outputs: int) -> Defaults:
    work = outputs * (rows + _TREE_ROWS) * (1 + width / _ROW_FEATURES)
    folds = min(rows, int(np.clip(math.ceil(FOLDS * _ENOUGH_IN_FOLDS / rows), 2, FOLDS)))
    if outputs >= _MANY_CLASSES and rows < _TREE_ROWS * outputs:
        return Defaults([_FOR_MANY_CLASSES], folds if rows < _ENOUGH_IN_FOLDS else 1, 300, 20)
    if work <= _LITTLE_WORK:
        kinds = [{"eta": 0.05, **own} for own in (_GREEDY, _RANDOM, _SHALLOW)]
        return Defaults(kinds, folds, 1000, 50)
    if work <= _MOST_WORK_FOR_FOLDS:
        return Defaults([{"eta": 0.05, **_GROUPING}, {"eta": 0.08, **_RANDOM}], folds, 800, 40)
    # More data needs more rounds at one rate, so the rate grows with it and the time stays linear.
    size, sizes = math.log10(work), [5.5, 6.7]
    rate = round(float(np.interp(size, sizes, [0.06, 0.2])), 2)
    rounds = int(np.interp(size, sizes, [1500, 350]))
    return Defaults([{"eta": rate, **_LARGE}], 1, rounds, round(3 / rate))


def label_unit(lowest: float, highest: float) -> float:
    """XGBoost makes no split that gains under 1e-6, and holds gains as float32."""
    span = highest - lowest
    return 2.0 ** round(math.log2(span / 16)) if 0 < span < 1 or span > 1e12 else 1.0


def held_share(rows: int | None) -> float:
    return float(np.clip(_ENOUGH_HELD / rows if rows else 1, *_HELD_SHARES))
