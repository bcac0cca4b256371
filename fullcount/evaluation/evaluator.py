"""The Evaluator's work: from examples and models to the evaluation, as plain data."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fullcount.data.sampling import sample_rows
from fullcount.engine import Ledger, Needs, Parallelism, Receipt
from fullcount.errors import InputError, listing, refuse
from fullcount.evaluation.eval_predictions import StoredScores
from fullcount.evaluation.gate import check_thresholds
from fullcount.evaluation.labels import UNKNOWN_CLASS, Labelled, Labeller
from fullcount.evaluation.metrics import BINS, MetricSpec, center_of
from fullcount.evaluation.models import AlignedBaseline, Model, TreeScorer, open_model, target_of
from fullcount.evaluation.options import EvaluationOptions
from fullcount.evaluation.scoring import (
    BASELINE,
    MODEL,
    Measured,
    ScoredModel,
    Scoring,
    columns_to_read,
    measure,
)
from fullcount.evaluation.slices import EVAL, SLICES, TEST, Slices, Splits
from fullcount.model.target import Target
from fullcount.model.tree_model import features_by_importance

# The share of the label's variance from which a feature is a likely leak. It is higher for a
# regression, whose label is often closely tied to an honest feature.
_LEAK_SHARE_CLASSES, _LEAK_SHARE_REGRESSION = 0.9, 0.98
_FEWEST_ROWS, _FEWEST_OUTSIDE_THE_MAIN_CLASS = 50, 10

_SAMPLE_ROWS, _SUSPECTS = 10_000, 12
# The limit for the confusion tables of all slices, and for the scores of a batch.
_MOST_CELLS = 2**21
_TENSORFLOW_NEEDS = Needs(350 * 10**6, 900 * 10**6, runs_user_code=True)


@dataclass(frozen=True)
class EvaluationJob:
    """A model, and the rows and the baseline to evaluate it with.

    Attributes:
        baseline_fault: Why there is no baseline, though there should be one.
        model_run: The Trainer's output, whose scores are reused if they are of these rows.
    """

    options: EvaluationOptions
    splits: Splits
    model: Model
    labeller: Labeller
    baseline: Path | None = None
    baseline_fault: str | None = None
    model_run: Path | None = None


def evaluate(
    job: EvaluationJob, parallelism: Parallelism, work_dir: Path
) -> tuple[Ledger, dict[str, Any]]:
    options, splits, model, labeller = job.options, job.splits, job.model, job.labeller
    splits.require([*model.columns, *labeller.columns])
    slices = splits.find_slices(options, parallelism, work_dir)
    stored = _sample(job, model, parallelism, work_dir)
    target = target_of(model, labeller.label, stored)
    refuse("", (f"evaluation.{p}" for p in options.task_problems(target.task, len(target.classes))))
    encoder = labeller.encoder(target.classes)
    sample = encoder(stored, Receipt(""))
    first_rows = encoder(_first_rows(job), Receipt(""))
    spec = _metric_spec(slices, target, model, sample, center_of(first_rows.labels))
    scored_models = {MODEL: ScoredModel(model, model.columns, spec, len(splits.groups))}
    models, fault = [model], job.baseline_fault
    if job.baseline:
        try:
            baseline = _baseline(job, job.baseline, target, parallelism, work_dir)
            other = replace(spec, classes=baseline.width)
            scored_models[BASELINE] = ScoredModel(
                baseline, baseline.model.columns, other, splits.groups.count(EVAL)
            )
            models.append(baseline.model)
        except InputError as error:
            fault = str(error)
    rows = min(_MOST_CELLS // (spec.classes or 1), *(scorer.batch_rows for scorer in models))
    reused = _trainers_scores(job, first_rows)
    scoring = Scoring(
        splits.scored, rows, labeller, encoder, slices, scored_models, reused, work_dir / "scores"
    )
    needs = _TENSORFLOW_NEEDS if any(scorer.needs_tensorflow for scorer in models) else Needs()
    measured = measure(scoring, splits.groups, parallelism, needs)
    notes = _leaks(model, sample, target) if isinstance(model, TreeScorer) else []
    if unknown := measured.ledger.total.rows_dropped.get(UNKNOWN_CLASS):
        notes.append(f"{unknown:,} rows have a class that the model never saw, and are not scored.")
    evaluation = _described(job, target, slices, measured, fault or measured.fault, notes)
    return measured.ledger, evaluation


def _trainers_scores(job: EvaluationJob, first: Labelled) -> StoredScores | None:
    """None unless they start with the `first` rows, with the scores that the model gives."""
    if not (job.model_run and isinstance(model := job.model, TreeScorer)):
        return None
    stored = StoredScores.open(job.model_run, model.predictor.model, job.splits.eval_rows.units)
    is_same = stored and stored.starts_with(first.labels, first.kept(model(first.batch)))
    return stored if is_same else None


def _first_rows(job: EvaluationJob) -> Labelled:
    """The first batch of eval that has a label, or else the last."""
    chain, columns = job.splits.eval_rows, columns_to_read(job.labeller, job.model.columns)
    size = min(_SAMPLE_ROWS, job.model.batch_rows)
    for batch in (batch for unit in chain.units for batch in chain.read(unit, columns, size)):
        if (rows := job.labeller(batch, Receipt(""))).keep.any():
            break
    return rows


def _sample(job: EvaluationJob, model: Model, parallelism: Parallelism, work_dir: Path) -> Labelled:
    """Rows from all over eval. A fault in them is then found before the scoring starts."""
    columns = columns_to_read(job.labeller, model.columns) or job.splits.columns
    rows, _ = sample_rows(job.splits.eval_rows, columns, parallelism, work_dir)
    if not len(rows):
        raise InputError(
            f"Split {listing(job.splits.eval_names)} has no rows, so the model cannot be "
            "judged. Check the splits."
        )
    return job.labeller(rows.slice(0, min(_SAMPLE_ROWS, model.batch_rows)), Receipt(""))


def _metric_spec(
    slices: Slices, target: Target, model: Model, sample: Labelled, center: float
) -> MetricSpec:
    if classes := len(target.classes):
        if len(slices.names) > (most := max(1, _MOST_CELLS // classes**2)):
            raise InputError(
                f"{SLICES}: there are {len(slices.names) - 1:,} slices, and the confusion tables "
                f"of {classes:,} classes leave room for {most - 1:,}. Use fewer."
            )
        return MetricSpec(len(slices.names), classes)
    if not len(sample.labels):
        return MetricSpec(len(slices.names), 0)
    deciles = np.quantile(model(sample.batch), np.arange(1, BINS) / BINS)
    return MetricSpec(len(slices.names), 0, deciles.tolist(), center)


def _baseline(
    job: EvaluationJob, folder: Path, target: Target, parallelism: Parallelism, work_dir: Path
) -> AlignedBaseline:
    model = open_model(folder, job.options.output)
    if absent := job.splits.lacking(model.columns):
        raise InputError(f"it reads {listing(absent)}, which the examples no longer have.")
    sample = _sample(job, model, parallelism, work_dir)
    return AlignedBaseline.of(model, target_of(model, target.label, sample), target)


def _described(
    job: EvaluationJob,
    target: Target,
    slices: Slices,
    measured: Measured,
    fault: str | None,
    notes: list[str],
) -> dict[str, Any]:
    def slices_of(group: str) -> list[dict[str, Any]]:
        pairs = zip(slices.names, measured.figures[group, MODEL], strict=True)
        return [{"slice": name, **figures} for name, figures in pairs]

    def gathered(by_slice: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        whole = {
            key: value for key, value in by_slice[0].items() if key not in ("slice", "baseline")
        }
        return whole | {"slices": [figures for figures in by_slice[1:] if figures["rows"]]}

    eval_slices, baseline = slices_of(EVAL), measured.figures.get((EVAL, BASELINE), [])
    for figures, other in zip(eval_slices, baseline, strict=False):
        figures["baseline"] = other["metrics"]
    checks, failures, skipped = check_thresholds(job.options.thresholds, eval_slices, fault)
    if fault and not job.options.needs_baseline:
        skipped.append(f"The model cannot be compared with the baseline: {fault}")
    return {
        "blessed": not failures,
        "checks": checks,
        "failures": failures,
        "notes": [*notes, *skipped],
        "label": target.label,
        "classes": list(target.classes),
        **gathered(eval_slices),
        "baseline": baseline[0] if baseline else None,
        "baseline_fault": fault,
        "test": gathered(slices_of(TEST)) if TEST in job.splits.groups else None,
    }


def _leaks(model: TreeScorer, sample: Labelled, target: Target) -> list[str]:
    """A leak would be among the features that the trees gained most from."""
    trees, sources = model.predictor.model, model.predictor.sources
    names = trees.feature_set.names
    owners = [feature.name for feature in trees.feature_set.features for _ in range(feature.width)]
    places = [
        names.index(name) for name in features_by_importance(model.predictor.folder)[:_SUSPECTS]
    ]
    features = sample.kept(model.features(sample.batch))[:, places]
    columns = [sources.get(owners[place]) or [owners[place]] for place in places]
    return list(_leak_notes(features, columns, sample.labels, bool(target.classes)))


def _leak_notes(
    features: np.ndarray, sources: Sequence[Sequence[str]], labels: np.ndarray, are_classes: bool
) -> Iterator[str]:
    """Warns of features that alone predict the label, and so are probably not known before it.

    With the rows in a feature's order, the mean squared step between labels is twice the variance
    that the feature leaves. That needs no model, and suits categories and missing values too.
    `sources` are the raw columns behind each column of `features`.
    """
    _, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    rows, explained = len(labels), dict[tuple[str, ...], float]()
    if rows < _FEWEST_ROWS or rows - counts.max() < _FEWEST_OUTSIDE_THE_MAIN_CLASS:
        return
    ranks = (counts.cumsum() - counts / 2)[codes]  # An outlier would outweigh all other labels.
    shuffled = np.random.default_rng(0).permutation(rows)  # The file's order must not break ties.
    for values, names in zip(features.T, sources, strict=True):
        order = shuffled[np.argsort(values[shuffled], kind="stable")]
        if are_classes:
            left = np.mean(np.diff(codes[order]) != 0) / (1 - np.sum((counts / rows) ** 2))
        else:
            left = np.mean(np.diff(ranks[order]) ** 2) / (2 * ranks.var())
        explained[tuple(names)] = max(explained.get(tuple(names), 0), 1 - left)
    for names, share in explained.items():
        if share >= (_LEAK_SHARE_CLASSES if are_classes else _LEAK_SHARE_REGRESSION):
            yield (
                f"Likely leak: {listing(names)} alone explains {share:.1%} of the label's "
                "variance. If it is not known when a prediction is needed, leave it out."
            )
