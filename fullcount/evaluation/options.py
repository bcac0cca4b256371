"""The Evaluator's keyword arguments and the `evaluation:` config keys."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from fullcount.errors import InputError, quote, suggestion
from fullcount.model.options import is_number

METRICS = {
    "classification": (
        *("auc", "pr_auc", "logloss", "accuracy", "precision", "recall", "f1"),
        *("calibration_error", "brier", "bias"),
    ),
    "regression": ("rmse", "mae", "r2", "calibration_error", "bias"),
}
# Those that need a setting of the Trainer, with that setting.
OWN_METRICS = {
    "cost": "trainer.decision with costs",
    **dict.fromkeys(["coverage", "width"], "trainer.interval"),
    "quantile_loss": "the objective reg:quantileerror",
}
# The gates that a word names.
DEFAULT_GATE, NO_GATE = "default", "none"
ABSOLUTE, RELATIVE = ("min", "max"), ("max_increase", "max_decrease")
_ONLY_FOR_TWO_CLASSES = ("brier", "bias")
_RULE_KEYS = (*ABSOLUTE, *RELATIVE, "each_slice", "min_rows")
_DEFAULT_MIN_ROWS = 100
# A slice's number is stored in 16 bits.
MOST_SLICES = 50_000
_DIMENSION_FORMS = "a column, {column: day} or {column: {buckets: 4}}"


@dataclass(frozen=True)
class Dimension:
    """A column's values, its days, or its `buckets`: how many, or their boundaries."""

    column: str
    buckets: int | tuple[float, ...] | None = None
    is_day: bool = False


@dataclass(frozen=True)
class Threshold:
    """With `min_rows` it holds for each slice of that size, and otherwise for all rows."""

    metric: str
    kind: str
    limit: float
    min_rows: int | None = None


@dataclass(frozen=True)
class EvaluationOptions:
    """What to measure, and what a model must reach.

    Attributes:
        slices: Each entry is a column, `{column: "day"}`, `{column: {"buckets": 4}}`, or a list
            of those to cross.
        gate: For each metric, a rule or a list of rules. A rule has any of `min`, `max`,
            `max_increase` and `max_decrease`, and may have `each_slice` and `min_rows`. Or
            "default", which stops a model that is clearly worse, or "none".
        max_slices: More are refused.
        output: Which output of a run_fn's serving signature holds the predictions.
    """

    slices: Sequence[Any] = ()
    gate: Mapping[str, Any] | str = field(default_factory=dict)
    max_slices: int = 2000
    output: str | None = None

    @property
    def slicings(self) -> list[tuple[Dimension, ...]]:
        return list(dict.fromkeys(map(_slicing, self.slices)))

    @property
    def slice_columns(self) -> list[str]:
        return list(
            dict.fromkeys(dimension.column for slicing in self.slicings for dimension in slicing)
        )

    @property
    def rules(self) -> Mapping[str, Any]:
        return {} if isinstance(self.gate, str) else self.gate

    @property
    def has_gate(self) -> bool:
        return bool(self.gate) and self.gate != NO_GATE

    @property
    def thresholds(self) -> list[Threshold]:
        return [
            threshold
            for metric, rules in self.rules.items()
            for threshold in _thresholds(metric, rules)
        ]

    @property
    def needs_baseline(self) -> bool:
        return any(threshold.kind in RELATIVE for threshold in self.thresholds)

    def problems(self) -> Iterator[str]:
        """Each starts with the key at fault."""
        if not isinstance(self.slices, list | tuple):
            yield "slices must be a list."
            return
        if not (isinstance(self.gate, Mapping) or self.gate in (DEFAULT_GATE, NO_GATE)):
            yield "gate must be `default`, `none`, or a mapping from metrics to rules."
            return
        if not (_is_count(self.max_slices) and self.max_slices <= MOST_SLICES):
            yield f"max_slices must be a whole number from 1 to {MOST_SLICES:,}."
        for entry in self.slices:
            try:
                _slicing(entry)
            except InputError as error:
                yield f"slices: {error}"
        for metric, rules in self.rules.items():
            try:
                if (
                    any(threshold.min_rows for threshold in _thresholds(metric, rules))
                    and not self.slices
                ):
                    raise InputError("each_slice needs `slices`.")
            except InputError as error:
                yield f"gate.{metric}: {error}"

    def task_problems(self, task: str, own: Collection[str], classes: int = 2) -> Iterator[str]:
        """`own` are those of the OWN_METRICS that the model has."""
        is_multiple = task == "classification" and classes > 2
        known = [m for m in METRICS[task] if not (is_multiple and m in _ONLY_FOR_TWO_CLASSES)]
        kind = f"a model of {classes} classes" if is_multiple else task
        for metric in (metric for metric in self.rules if metric not in (*known, *own)):
            if metric in OWN_METRICS:
                yield f"gate.{metric}: this metric needs {OWN_METRICS[metric]}."
            else:
                yield f"gate.{metric}: {kind} has no such metric. Choose from {', '.join(known)}."


def _slicing(entry: Any) -> tuple[Dimension, ...]:
    dimensions = tuple(map(_dimension, entry if isinstance(entry, list | tuple) else [entry]))
    if not dimensions or len({dimension.column for dimension in dimensions}) < len(dimensions):
        raise InputError("a cross must name each of its columns once.")
    return dimensions


def _dimension(entry: Any) -> Dimension:
    if isinstance(entry, str):
        return Dimension(entry)
    if isinstance(entry, Mapping) and len(entry) == 1:
        ((column, grouping),) = entry.items()
        if grouping == "day":
            return Dimension(column, is_day=True)
        if isinstance(grouping, Mapping) and list(grouping) == ["buckets"]:
            return Dimension(column, _buckets(column, grouping["buckets"]))
    raise InputError(
        f"{quote(str(entry))} is not {_DIMENSION_FORMS}. Quote a name that YAML takes for a number "
        "or a boolean."
    )


def _buckets(column: str, buckets: Any) -> int | tuple[float, ...]:
    if _is_count(buckets) and buckets > 1:
        return buckets
    is_list = isinstance(buckets, list | tuple) and buckets and all(map(is_number, buckets))
    if is_list and all(low < high for low, high in pairwise(buckets)):
        return tuple(buckets)
    raise InputError(
        f"the buckets of {quote(column)} must be a count of at least 2, or rising boundaries."
    )


def _thresholds(metric: str, rules: Any) -> list[Threshold]:
    if metric not in (
        known := dict.fromkeys(m for names in (*METRICS.values(), OWN_METRICS) for m in names)
    ):
        raise InputError(f"there is no such metric. {suggestion(str(metric), known)}")
    thresholds = []
    for rule in rules if isinstance(rules, list | tuple) and rules else [rules]:
        keys = list(map(str, rule)) if _is_rule(rule) else []
        if unknown := [key for key in keys if key not in _RULE_KEYS]:
            remedy = suggestion(unknown[0], _RULE_KEYS)
            raise InputError(f"unknown key {quote(unknown[0])}. {remedy}")
        if not (kinds := [kind for kind in (*ABSOLUTE, *RELATIVE) if kind in keys]):
            raise InputError("a rule needs min, max, max_increase or max_decrease, as {min: 0.7}.")
        for kind in kinds:
            if not is_number(rule[kind]):
                raise InputError(
                    f"{kind} must be a number such as 0.005, not {quote(str(rule[kind]))}."
                )
        if rule.get("min", -math.inf) > rule.get("max", math.inf):
            raise InputError("min is above max, so no model could pass.")
        thresholds += [
            Threshold(metric, kind, float(rule[kind]), _min_rows(rule)) for kind in kinds
        ]
    return thresholds


def _min_rows(rule: Mapping[str, Any]) -> int | None:
    each_slice, rows = rule.get("each_slice", False), rule.get("min_rows", _DEFAULT_MIN_ROWS)
    if not isinstance(each_slice, bool) or not _is_count(rows):
        raise InputError("each_slice must be true or false, and min_rows at least 1.")
    if "min_rows" in rule and not each_slice:
        raise InputError("min_rows needs `each_slice: true`.")
    return rows if each_slice else None


def _is_rule(value: Any) -> bool:
    return isinstance(value, Mapping)


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0
