"""Relates XGBoost's parameters to the user's columns and classes, which XGBoost does not know."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fullcount.errors import InputError, listing, notify, quote
from fullcount.features.plan import Plan
from fullcount.model.options import MONOTONE, TreeOptions
from fullcount.model.target import Target

# A class is clearly the rarer if the other has this many times its rows.
_CLEARLY_MORE = 1.25


def by_feature(
    options: TreeOptions, sources: Mapping[str, Sequence[str]], plan_folder: Path | None
) -> tuple[TreeOptions, list[str]]:
    """Gives a time's constraint to the features that follow it, since none has its own name.

    Also returns the other features of constrained columns, whose splits could undo the constraints.
    """
    if not isinstance(named := options.params.get(MONOTONE), Mapping):
        return options, []
    directions = {str(name): named[name] for name in named}
    outputs = Plan.load(plan_folder, derives=False).outputs if plan_folder else ()
    trends = {output.name: output.trends for output in outputs if output.trends}
    given, copies = dict(directions), []
    for feature, columns in sources.items():
        if feature in (*directions, options.label, options.weight, *options.exclude):
            continue
        if len(columns) > 1 and not plan_folder:
            continue
        signs = trends.get(feature, [0] * len(columns))
        asked = {
            sign * directions[n]
            for n, sign in zip(columns, signs, strict=True)
            if directions.get(n)
        }
        if len(asked) == 1 and asked != {0}:
            given[feature] = asked.pop()
        elif asked:
            copies.append(feature)
    if copies:
        notify(f"Left out the features {listing(copies)}, which could undo {MONOTONE}.")
    times = {name for columns in sources.values() for name in columns if plan_folder} - {*sources}
    kept = {name: direction for name, direction in given.items() if name not in times}
    return replace(options, params=options.params | {MONOTONE: kept}), copies


def without_idle_constraints(
    options: TreeOptions, is_left_out: Callable[[str], bool]
) -> TreeOptions:
    """A model keeps to any constraint on a column that `auto` has left out."""
    if not isinstance(named := options.params.get(MONOTONE), Mapping):
        return options
    kept = {name: named[name] for name in named if not is_left_out(str(name))}
    return replace(options, params=options.params | {MONOTONE: kept})


def require_clear_positive(options: TreeOptions, target: Target, class_rows: np.ndarray) -> None:
    """Or a few rows could make the other class the rarer, and so turn these settings around."""
    if not (options.decision or MONOTONE in options.params) or len(target.classes) != 2:
        return
    setting = "decision" if options.decision else MONOTONE
    tilted = class_rows * (_CLEARLY_MORE, 1), class_rows * (1, _CLEARLY_MORE)
    if len({target.with_positive(rows, options.positive).positive for rows in tilted}) > 1:
        raise InputError(
            f"Trainer: {setting} holds for the positive class, and "
            f"{listing(map(str, target.classes))} are about equally common. Set `trainer.positive`."
        )


def note_weighted_class(options: TreeOptions, target: Target) -> None:
    """`scale_pos_weight` keeps XGBoost's meaning, on which a config that sets it may rely."""
    if "scale_pos_weight" in options.params and len(target.classes) == 2 and not target.positive:
        positive, second = (quote(str(name)) for name in target.classes)
        notify(
            f"scale_pos_weight multiplies the weight of the second class, {second}. To favour the "
            f"positive class, {positive}, give a value below 1."
        )


def about_the_prediction(
    options: TreeOptions, directions: np.ndarray, target: Target
) -> TreeOptions:
    """XGBoost's margin is that of the second class, which need not be the positive one."""
    if MONOTONE not in options.params:
        return options
    if len(target.classes) > 2 and directions.any():
        notify(
            f"{MONOTONE} holds for each class's margin, and not for its probability, since those "
            "add up to 1. If the classes are ordered, set `task: regression`."
        )
    elif len(target.classes) == 2:
        positive = quote(str(target.classes[target.positive]))
        notify(f"{MONOTONE} holds for the probability of {positive}. `positive` names that class.")
        directions = directions if target.positive else -directions
    return replace(options, params=options.params | {MONOTONE: str(tuple(directions.tolist()))})
