"""The tree Trainer's inputs, and the defaults that it chooses from the size of the data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount.data.column_formats import ColumnFormats
from fullcount.data.folds import FOLDS
from fullcount.data.readers.dataset import Dataset
from fullcount.data.related.plan import JoinPlan
from fullcount.features.encoder import Encoder
from fullcount.model.options import TreeOptions, without_aliases

# "Work" estimates the time of a round, in rows. A tree's fixed cost equals that of _TREE_ROWS rows,
# and a row's fixed cost that of _ROW_FEATURES features.
_TREE_ROWS, _ROW_FEATURES = 1000, 60
# Up to the first, two presets are cross-validated, and up to the second, four.
_MOST_WORK_FOR_FOLDS, _LITTLE_WORK = 120_000, 20_000
_MANY_CLASSES = 8
# Enough held-out rows to tell when to stop: over all folds, and in a single holdout, whose
# share of the rows is bounded.
_ENOUGH_IN_FOLDS, _ENOUGH_IN_HOLDOUT, _HOLDOUT_SHARES = 5000, 30_000, (0.0002, 0.1)
# A threshold rests on the positive rows alone, which may be one in a thousand.
_ENOUGH_FOR_A_THRESHOLD = 250_000

# On few rows, a split that groups categories fits noise. One that takes a single category does not.
_ONE_HOT = {"max_cat_to_onehot": 256}
_GREEDY = {"max_depth": 6, "subsample": 0.65, "colsample_bynode": 0.7, "lambda": 2, **_ONE_HOT}
_GREEDY["min_child_weight"] = 0.3
_RANDOM = {"max_depth": 6, "subsample": 0.7, "colsample_bynode": 0.2, "lambda": 5, **_ONE_HOT}
_SHALLOW = {"max_depth": 3, "subsample": 0.6, "colsample_bynode": 0.4, "lambda": 10}
_ADDITIVE = {"eta": 0.15, "max_depth": 1, "subsample": 0.6, "colsample_bynode": 0.6, "lambda": 5}
_GROUPING = {"max_depth": 6, "subsample": 0.8, "colsample_bynode": 0.6, "lambda": 1}
_GROUPING["min_child_weight"] = 0.3
# Each class has few rows, whose hessians add up to little.
_FOR_MANY_CLASSES = _GREEDY | {"eta": 0.15, "max_depth": 5, "min_child_weight": 0.1}
_LARGE = {"max_depth": 7, "colsample_bynode": 0.5, "lambda": 20, "min_child_weight": 5}
# Under this share, a class is rare. A leaf's step then needs a limit, since its hessian is tiny.
_RARE_CLASS, _LONGEST_STEP = 0.1, 10
# With a stronger penalty, the rounds would not suffice for a few large values that do recur.
_STRONGEST_PENALTY = 1000
# The default where `early_stopping` or `params` is set, and `trees` is not.
DEFAULT_ROUNDS = 100


class RowGroups(NamedTuple):
    """A file with a byte for each training row: its group in a Folding."""

    path: Path
    is_by_time: bool


@dataclass(frozen=True)
class TreeJob:
    """What to train on, and where things go.

    Attributes:
        schema: Of the examples. Without it there are no categorical splits.
        base_model: An earlier model to add trees to.
        groups: Of the rows of `train`, if they were split by a key or by time.
        sources: The raw columns behind each of the examples' columns.
        encoders: If the examples are raw, one for each dataset of `train` and then of `evaluation`.
        formats, skips_filters, derivation, label_care, join: Stored with the model; see TreeModel.
        judged_model: The model to grow again on these rows, which leave none to judge it on.
        profiles, selection: Of the raw rows. Stored with the model, to compare new rows with.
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
    groups: RowGroups | None = None
    sources: Mapping[str, Sequence[str]] = field(default_factory=dict)
    encoders: Sequence[Encoder] = ()
    judged_model: Path | None = None
    profiles: Mapping[str, Any] = field(default_factory=dict)
    selection: Mapping[str, Any] = field(default_factory=dict)
    join: JoinPlan | None = None


@dataclass(frozen=True)
class Defaults:
    """The parameters to compare, and on how many of the FOLDS.

    With `folds` 1, there is one preset, and a share of the rows is held out.
    """

    presets: Sequence[dict[str, Any]]
    folds: int
    most_rounds: int
    patience: int

    def for_rarest_class(self, share: float) -> "Defaults":
        """A row's hessian starts near its class's share, so a leaf would need ever more rows."""
        if share >= _RARE_CLASS:
            return self
        presets = [
            preset
            | {"min_child_weight": float(f"{preset.get('min_child_weight', 1) * factor:.2g}")}
            | {"max_delta_step": _LONGEST_STEP}
            for preset in self.presets
            for factor in [share / _RARE_CLASS]
        ]
        return replace(self, presets=presets)

    def for_tails_of(self, amounts: np.ndarray) -> "Defaults":
        """Shrinks a leaf's mean unless it has about as many rows as the amounts' kurtosis.

        Where an entity has a row at each moment, held-out rows reward memorising the largest ones.
        """
        if not (deviation := amounts.std()):
            return self
        kurtosis = np.mean(((amounts - amounts.mean()) / deviation) ** 4)
        least = round(min(kurtosis, _STRONGEST_PENALTY))
        presets = [
            preset | {"lambda": max(preset.get("lambda", 1), least)} for preset in self.presets
        ]
        return replace(self, presets=presets)

    def overridden_by(self, options: TreeOptions) -> "Defaults":
        """With `tune`, what a config sets is kept."""
        fixed = without_aliases(options.params)
        presets = [
            {name: preset[name] for name in preset if name not in fixed} for preset in self.presets
        ]
        stopping = options.trees or self.most_rounds, options.early_stopping or self.patience
        return Defaults(presets, self.folds, *stopping)


def choose_defaults(rows: int, width: int, outputs: int) -> Defaults:
    work = outputs * (rows + _TREE_ROWS) * (1 + width / _ROW_FEATURES)
    folds = min(rows, int(np.clip(math.ceil(FOLDS * _ENOUGH_IN_FOLDS / rows), 2, FOLDS)))
    if outputs >= _MANY_CLASSES and rows < _TREE_ROWS * outputs:
        return Defaults([_FOR_MANY_CLASSES], folds if rows < _ENOUGH_IN_FOLDS else 1, 300, 20)
    if work <= _LITTLE_WORK:
        presets = [{"eta": 0.05, **preset} for preset in (_GREEDY, _RANDOM, _SHALLOW)]
        return Defaults([*presets, _ADDITIVE], folds, 1000, 50)
    if work <= _MOST_WORK_FOR_FOLDS:
        return Defaults([{"eta": 0.05, **_GROUPING}, {"eta": 0.08, **_RANDOM}], folds, 800, 40)
    # More data needs more rounds at one rate, so the rate grows with it and the time stays linear.
    size, sizes = math.log10(work), [5.5, 6.7]
    rate = round(float(np.interp(size, sizes, [0.06, 0.2])), 2)
    rounds = int(np.interp(size, sizes, [1500, 350]))
    return Defaults([{"eta": rate, **_LARGE}], 1, rounds, round(3 / rate))


def holdout_share(rows: int | None, options: TreeOptions) -> float:
    enough = _ENOUGH_FOR_A_THRESHOLD if options.chooses_threshold else _ENOUGH_IN_HOLDOUT
    return float(np.clip(enough / rows if rows else 1, *_HOLDOUT_SHARES))
