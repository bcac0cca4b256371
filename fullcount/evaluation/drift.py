"""How far new rows, and a model's predictions for them, are from those of its training."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from fullcount.data.column_formats import ColumnFormat
from fullcount.evaluation.models import TreeScorer
from fullcount.features.columns import Column
from fullcount.features.coverage import coverage_of
from fullcount.features.profiles import Drift, Profile, profiled_scores, profiled_values


def input_drift(
    model: TreeScorer, report: Mapping[str, Any], rows: pa.RecordBatch, threshold: float
) -> list[dict[str, Any]]:
    """For each column, those that drifted and matter to the model first.

    `report` is the model's metrics.json, and `rows` have their derived columns.
    """
    formats, plan = model.predictor.model.formats or {}, model.predictor.plan
    coverage, entries = coverage_of(plan, rows, is_derived=True) if plan else {}, []
    for name, stored in report["data"]["profiles"].items():
        column_format = formats.get(name, ColumnFormat(stored["type"]))
        column = Column(name, stored["type"], column_format, stored["is_list"])
        drift = Profile(**stored["profile"]).drift(profiled_values(column, rows))
        if plan and name in plan.shares and (looked_up := coverage[name].looked_up):
            # Among many rare values, new ones change no bin.
            now, then = coverage[name].shares.unseen, plan.shares[name].unseen
            if now - then > drift.distance:
                description = f"{now:.0%} are unseen, against {then:.0%} when it was trained"
                drift = Drift(now - then, 2 * (then * (1 - then) / looked_up) ** 0.5, description)
        importance = report["column_importances"][name]
        entries.append({"column": name, "importance": importance, **_judged(drift, threshold)})
    return sorted(entries, key=lambda e: (not e["drifted"], -e["distance"] * e["importance"]))


def prediction_drift(
    model: TreeScorer, report: Mapping[str, Any], rows: pa.RecordBatch, threshold: float
) -> dict[str, Any]:
    target, step = model.predictor.model.target, model.batch_rows
    parts = [
        profiled_scores(model(rows.slice(first, step)), target.classes, target.positive)
        for first in range(0, len(rows), step)
    ]
    values = np.concatenate(parts) if len(target.classes) <= 2 else pa.concat_arrays(parts)
    return _judged(Profile(**report["data"]["predictions"]).drift(values), threshold)


def _judged(drift: Drift, threshold: float) -> dict[str, Any]:
    return {
        "distance": drift.distance,
        "drifted": drift.distance > max(threshold + drift.noise / 2, 1.5 * drift.noise),
        "description": drift.description,
    }
