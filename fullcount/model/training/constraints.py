"""Relates XGBoost's parameters to the user's columns and classes, which XGBoost does not know."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fullcount.errors import InputError, listing, notify, quote
from fullcount.model.options import MONOTONE, TreeOptions
from fullcount.model.target import Target

# A class is clearly the rarer if the other has this many times its rows.
_CLEARLY_MORE = 1.25


def unconstrained_copies(options: TreeOptions, sources: Mapping[str, Sequence[str]]) -> list[str]:
    """The other features of a constrained column. Splits on them could undo its constraint."""
    named = options.params.get(MONOTONE)
    directions = {str(name): named[name] for name in named} if isinstance(named, Mapping) else {}
    copies = [
        feature
        for feature, columns in sources.items()
        if len(columns) == 1 or feature in (f"{column}_age" for column in columns)
        if any(map(directions.get, columns)) and feature != _elapsed(columns[0])
        if feature not in (*directions, options.label, options.weight, *options.exclude)
    ]
    if copies:
        notify(f"Left out the features {listing(copies)}, which could undo {MONOTONE}.")
    return copies


def with_times_constrained(
    options: TreeOptions, sources: Mapping[str, Sequence[str]]
) -> TreeOptions:
    """A time has no feature of its own name. The one that rises with it takes its constraint."""
    if not isinstance(named := options.params.get(MONOTONE), Mapping):
        return options
    times = {name for name in named if [*sources.get(_elapsed(name), ())] == [name]} - {*sources}
    renamed = {_elapsed(name) if name in times else name: named[name] for name in named}
    return replace(options, params=options.params | {MONOTONE: renamed})


def _elapsed(column: str) -> str:
    return f"{column}_elapsed"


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
    settings = ["decision"] * bool(options.decision) + [MONOTONE] * (MONOTONE in options.params)
    if not settings or len(target.classes) != 2:
        return
    tilted = class_rows * (_CLEARLY_MORE, 1), class_rows * (1, _CLEARLY_MORE)
    if len({target.with_positive(rows, options.positive).positive for rows in tilted}) > 1:
        raise InputError(
            f"Trainer: {settings[0]} holds for the positive class, and "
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
