"""Grows a judged model again on more rows, with all that was chosen for it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from fullcount.model.training.folds import grow_blend
from fullcount.model.training.growth import Grower, GrownModel

# What a refit model's report repeats, since it has no rows left to be judged on.
JUDGED_KEYS = ("metrics", "constant", "thresholds", "leaks", "models", "held_out", "learning_curve")


def is_blend(report: Mapping[str, Any]) -> bool:
    return sum(model["seeds"] for model in report.get("models", ())) > 1


def grow_again(grower: Grower, report: Mapping[str, Any], shared: dict[str, Any]) -> GrownModel:
    """`report` is the judged model's. Of a blend too large for memory, the main model is grown."""
    rows, models = grower.train, report.get("models") or [{"params": {}, "weight": 1}]
    if is_blend(report) and not rows.is_sample:
        forest = grow_blend(models, partial(grower.matrices.binned, rows.loaded()), shared)
        return GrownModel(forest, forest.rounds, rows.rows, {}, "memory", grower.has_gaps)
    main = max(models, key=lambda model: model["weight"])
    rounds, no_rows = main.get("rounds", report["trees"]), replace(rows, files=[])
    return grower.run(shared | main["params"], rounds, None, no_rows, None)
