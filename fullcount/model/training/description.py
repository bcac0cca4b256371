"""Describes a trained model for metrics.json: what drives it, and the rows that it learned."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from fullcount.features.encodings import Number
from fullcount.features.plan import Plan
from fullcount.features.profiles import Profile, profiled_scores
from fullcount.model.explanation import describe_columns, describe_tables
from fullcount.model.leaks import find_leaks
from fullcount.model.training.job import TreeJob
from fullcount.model.training.loading import LoadedSplits
from fullcount.model.training.refit import JUDGED_KEYS
from fullcount.model.tree_model import TreeModel, training_report

_PROFILED_ROWS, _PROFILED_CELLS = 8192, 2**22


def describe_model(
    model: TreeModel, job: TreeJob, splits: LoadedSplits, plan: Plan | None, report: dict[str, Any]
) -> dict[str, Any]:
    """`report`, with the importances, the effects and any leaks."""
    explained = max(splits, key=lambda split: split.rows)
    report = report | {"importances": model.importances()}
    report |= describe_columns(model, explained, job.sources, plan, splits.evaluation)
    if job.join:
        report |= describe_tables(job.join, report["column_importances"])
    if job.judged_model:
        earlier = training_report(job.judged_model)
        report |= {key: earlier[key] for key in JUDGED_KEYS if key in earlier} | {"is_refit": True}
    else:
        times = [e.folding.time.name for e in job.encoders if e.folding.time]
        report["leaks"] = find_leaks(model, explained, job.sources, report, known=times)
    _undo_ranks(report["effects"], plan)
    return report


def describe_rows(
    model: TreeModel, job: TreeJob, splits: LoadedSplits, report: Mapping[str, Any]
) -> dict[str, Any]:
    """What `fullcount evaluate` compares new rows with. The predictions are of the latest rows."""
    rows = next((split for split in reversed(splits) if split.rows), splits.train)
    target, used = model.target, report["column_importances"]
    count = min(_PROFILED_ROWS, _PROFILED_CELLS // (rows.width + len(target.classes)))
    scores = model.for_metrics(model.score(rows.loaded(count).features))
    predictions = asdict(Profile.of(profiled_scores(scores, target.classes, target.positive)))
    profiles = {name: profile for name, profile in job.profiles.items() if name in used}
    return {"selection": job.selection, "profiles": profiles, "predictions": predictions}


def _undo_ranks(effects: Sequence[Mapping[str, Any]], plan: Plan | None) -> None:
    """Gives the ranges of a ranked feature in its column's own numbers."""
    numbers = (e for e in (plan.encodings if plan else ()) if isinstance(e, Number))
    rankings = {e.name: e.ranking for e in numbers if replace(e, ranking=None).is_plain}
    for effect in effects:
        if ranking := rankings.get(effect["feature"]):
            for group in effect["groups"]:
                group |= {
                    end: ranking.inverse(group[end]) for end in ("from", "to") if end in group
                }
