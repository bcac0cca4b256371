"""Checks a model's metrics against the gate's thresholds."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from fullcount.errors import quote
from fullcount.evaluation.options import RELATIVE, Threshold

_Figures = Mapping[str, Any]
_DESCRIBED = 8


def slice_name(columns: Mapping[str, Any]) -> str:
    def spelled(value: Any) -> str:
        if value is None:
            return "missing"
        return quote(value) if isinstance(value, str) else json.dumps(value)

    names = {name: name if name.isprintable() else quote(name) for name in columns}
    pairs = [f"{names[name]}={spelled(value)}" for name, value in columns.items()]
    return ", ".join(pairs) or "all rows"


def check_thresholds(
    thresholds: Sequence[Threshold], slices: Sequence[_Figures], baseline_fault: str | None
) -> tuple[int, list[dict[str, Any]], list[str]]:
    """How many checks were made, those that failed, and notes on those that could not be made.

    The first of `slices` is all rows. Each has its `baseline`'s metrics, if there was one, and
    the model's own as `compared`, if only some of the rows were.
    """
    checks, failures, notes = 0, list[dict[str, Any]](), list[str]()
    if baseline_fault and any(threshold.kind in RELATIVE for threshold in thresholds):
        description = f"The model cannot be compared with the baseline: {baseline_fault}"
        checks, failures = 1, [{"metric": None, "slice": {}, "description": description}]
    for threshold in thresholds:
        if threshold.kind in RELATIVE and "baseline" not in slices[0]:
            continue
        checked = slices[:1]
        if least := threshold.min_rows:
            large = [figures for figures in slices[1:] if figures["rows"] >= least]
            checked = [figures for figures in large if None not in _values(threshold, figures)]
            subject = f"The gate on {threshold.metric}"
            if not large:
                notes.append(f"{subject} judged no slice: none has {least:,} rows.")
            elif skipped := len(large) - len(checked):
                notes.append(f"{subject} passed over {skipped:,} slices, where it is undefined.")
        checks += len(checked)
        missed = filter(None, (_failure(threshold, figures) for figures in checked))
        failures += sorted(missed, key=lambda failure: -(failure["by"] or 0))
    return checks, failures, list(dict.fromkeys(notes))


def _values(threshold: Threshold, figures: _Figures) -> list[Any]:
    """The model's value of the metric and, for a relative threshold, the baseline's."""
    sides = ("metrics", "baseline") if threshold.kind in RELATIVE else ("metrics",)
    if threshold.kind in RELATIVE and "compared" in figures:
        sides = "compared", "baseline"
    return [figures[side].get(threshold.metric) for side in sides]


def _failure(threshold: Threshold, figures: _Figures) -> dict[str, Any] | None:
    (value, *others), kind, limit = _values(threshold, figures), threshold.kind, threshold.limit
    by, place = None, f"on {slice_name(figures['slice'])} ({figures['rows']:,} rows)"
    if None in (value, *others):
        whose = "" if value is None else " for the baseline"
        cause = f"is undefined{whose} {place}, so it cannot meet `{kind}`."
    elif others:
        change = (value - others[0]) * (1 if kind == "max_increase" else -1)
        by, direction = change - limit, "above" if value > others[0] else "below"
        cause = (
            f"is {value:.6g} {place}, {abs(change):.3g} {direction} the baseline's "
            f"{others[0]:.6g}. That is {by:.3g} beyond `{kind}: {limit:g}`."
        )
    else:
        by, direction = (limit - value, "below") if kind == "min" else (value - limit, "above")
        cause = f"is {value:.6g} {place}, {by:.3g} {direction} `{kind}: {limit:g}`."
    if by is not None and by <= 0:
        return None
    return {
        "metric": threshold.metric,
        "slice": figures["slice"],
        "threshold": {kind: limit},
        "value": value,
        "baseline": next(iter(others), None),
        "by": by,
        "description": f"{threshold.metric} {cause}",
    }


def describe(failures: Sequence[Mapping[str, Any]]) -> list[str]:
    """A line for each of the first few failures."""
    more = [f"The report lists {len(rest):,} more."] if (rest := failures[_DESCRIBED:]) else []
    return [failure["description"] for failure in failures[:_DESCRIBED]] + more
