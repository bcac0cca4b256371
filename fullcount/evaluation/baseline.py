"""The model in use, made comparable with a new one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np
import pyarrow as pa

from fullcount.data.column_formats import ColumnFormat, ColumnFormats
from fullcount.engine import Receipt
from fullcount.engine.kernels.columns import as_floats, take
from fullcount.errors import InputError, listing, quote
from fullcount.evaluation.comparison import TrainedRows, among_classes
from fullcount.evaluation.default_gate import EarlierResult
from fullcount.evaluation.labels import Labelled, Labeller
from fullcount.evaluation.models import Model, TreeScorer
from fullcount.features.coverage import coverage_of
from fullcount.features.labels import are_truths, class_positions
from fullcount.features.plan import Plan
from fullcount.model.target import Target
from fullcount.model.tree_model import training_report

# An input is lost if this much more of it is missing or unseen than in training.
_LOST_SHARE = 0.3
# This much is too much if it comes from how the examples were read.
_MISREAD_SHARE = 0.02
# Of the label's deviation. A graph computes in float32.
_ROUNDING = 1e-3


@dataclass(frozen=True)
class Baseline:
    """Its probabilities go to their `places` among the new model's `classes`, or -1 for none.

    Attributes:
        target: The new model's, with this one's own threshold and bounds, and no constant.
        trained: Given if it may have learned some of the eval rows.
        scale, shift: They turn its amounts into the new model's.
    """

    model: Model
    places: Sequence[int]
    classes: int
    target: Target
    trained: TrainedRows | None = None
    scale: float = 1.0
    shift: float = 0.0

    @classmethod
    def of(cls, model: Model, baseline: Target, new: Target) -> "Baseline":
        if (baseline.label, baseline.task) != (new.label, new.task):
            raise InputError(
                f"it is a {baseline.task} of {quote(baseline.label)}, and this model a "
                f"{new.task} of {quote(new.label)}."
            )
        if baseline.classes and not _share_classes(baseline, new):
            raise InputError(f"it has other classes: {listing(map(str, baseline.classes))}.")
        places = class_positions(baseline.classes, new.classes)
        decision = baseline.decision if len(new.classes) == 2 else None
        if decision and places[baseline.positive] != new.positive:
            decision = {**decision, "threshold": 1 - decision["threshold"]}
        target = replace(new, decision=decision, interval=baseline.interval, constant=())
        return cls(model, places.tolist(), len(new.classes), target)

    def in_units_of(self, new: Labeller, own: Labeller, sample: Labelled) -> "Baseline":
        """A preprocessing_fn may scale the label by statistics that differ from run to run."""
        if self.classes or not (new.graph or own.graph) or own.columns != new.columns:
            return self
        theirs = own(take(sample.batch, np.flatnonzero(sample.keep)), Receipt(""))
        ours = new(take(theirs.batch, np.flatnonzero(theirs.keep)), Receipt(""))
        then, now = (as_floats(rows.labels) for rows in (theirs, ours))
        if len(then) != len(now) or len(set(then)) < 2 or np.array_equal(then, now):
            return self
        scale, shift = np.polyfit(then, now, 1)
        if not np.allclose(scale * then + shift, now, atol=_ROUNDING * now.std()):
            raise InputError(f"it computes the label {quote(new.label)} in another way.")
        return replace(self, scale=float(scale), shift=float(shift))

    @property
    def columns(self) -> Sequence[str]:
        """Empty for a model that reads them all."""
        matched = self.trained.hasher.columns if self.trained and self.model.columns else ()
        return [*self.model.columns, *matched]

    @property
    def is_shared(self) -> np.ndarray:
        """Which of the new model's classes it knows too."""
        return np.isin(np.arange(self.classes), self.places)

    @property
    def is_whole(self) -> bool:
        """Whether it is compared with the new model on all rows and classes."""
        return self.trained is None and bool(self.is_shared.all())

    def __call__(self, batch: pa.RecordBatch) -> np.ndarray:
        scores = self.model(batch)
        if (self.scale, self.shift) != (1, 0):
            return scores * self.scale + self.shift
        if list(self.places) == list(range(self.classes)):
            return scores
        aligned = np.zeros((len(scores), self.classes + 1), np.float32)
        for place, probabilities in zip(self.places, scores.T, strict=True):
            aligned[:, place] += probabilities  # An older model may have a class for each spelling.
        return among_classes(aligned[:, :-1], self.is_shared)

    def fair_rows(self, rows: Labelled) -> np.ndarray:
        """Which of the labelled rows it never learned, and has the class of."""
        is_fair = self.is_shared[rows.labels] if self.classes else np.ones(len(rows.labels), bool)
        return is_fair & rows.kept(self.trained.are_new(rows.batch)) if self.trained else is_fair

    def comparable(self, scores: np.ndarray) -> np.ndarray:
        """The new model's scores."""
        return scores if self.is_shared.all() else among_classes(scores, self.is_shared)


def earlier_result(
    folder: Path, model: Model, new: Target, sample: pa.RecordBatch
) -> EarlierResult | None:
    """None unless it is trees with a result for the same label. `sample` has new eval rows."""
    if not isinstance(model, TreeScorer):
        return None
    old, report = model.predictor.model.target, training_report(folder)
    key, power = ("logloss", 1) if old.classes else ("rmse", 2)
    key, power = (key, power) if old.quantile is None else ("quantile_loss", 1)
    loss, constant = (report.get(side, {}).get(key) for side in ("metrics", "constant"))
    if loss is None or not constant or (old.label, old.quantile) != (new.label, new.quantile):
        return None
    lost = [name for name in model.columns if name not in sample.schema.names]
    if (plan := model.predictor.plan) and not lost:
        lost = _lost_inputs(plan, model, sample)
    return EarlierResult(1 - (loss / constant) ** power, lost, other_outputs=_other(old, new))


def _other(old: Target, new: Target) -> str | None:
    if old.task != new.task:
        remedy = "Look for a stray label, and set `trainer.task`"
        return f"is a {old.task}, and gives other outputs. {remedy}"
    if old.classes and not _share_classes(old, new):
        return f"has other classes: {listing(map(str, old.classes))}. Check the labels"
    if old.classes and are_truths(old.classes) and len(new.classes) > 2:
        added = compress(new.classes, class_positions(new.classes, old.classes) < 0)
        return f"answers yes or no, and has no class {listing(map(str, added))}. Check the labels"
    return None


def _share_classes(old: Target, new: Target) -> bool:
    return len({*class_positions(old.classes, new.classes)} - {-1}) > 1


def _lost_inputs(plan: Plan, model: TreeScorer, sample: pa.RecordBatch) -> list[str]:
    try:
        rises = _rises(plan, model, sample)
    except InputError as error:  # A column holds something else now.
        return [getattr(error, "column", None) or "an input"]
    return [name for name, rise in rises.items() if name in plan.shares and rise > _LOST_SHARE]


def _rises(plan: Plan, model: TreeScorer, sample: pa.RecordBatch) -> dict[str, float]:
    """By input, how much more of it is missing or unseen than in training."""
    return {
        name: max(np.subtract(found.shares, plan.shares.get(name, 0)))
        for name, found in coverage_of(plan, model.as_trained(sample)).items()
    }


def refuse_other_readings(
    model: TreeScorer, formats: ColumnFormats, sample: Callable[[], pa.RecordBatch]
) -> None:
    """Examples with these `formats` may have lost cells that the model would have read."""
    plan, trained = model.predictor.plan, model.predictor.formats
    changed = [
        name
        for name, column in zip(model.predictor.inputs, model.columns, strict=True)
        if name in trained and column in formats and _may_lose(formats[column], trained[name])
    ]
    rises = _rises(plan, model, sample()) if plan and changed else {}
    if misread := [name for name in changed if rises.get(name, 0) > _MISREAD_SHARE]:
        raise InputError(f"it reads {listing(misread)} in another way than this run does.")


def _may_lose(now: ColumnFormat, trained: ColumnFormat) -> bool:
    """Text does not come back from the numbers that it became, nor a value from a null."""
    new_nulls = {*(now.nulls or ())} - {"", *(trained.nulls or ())}
    if trained.type == "string":
        return now.type != "string" or bool(new_nulls)
    return any(word[-1].isdigit() for word in new_nulls)
