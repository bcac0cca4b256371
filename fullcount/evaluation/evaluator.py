"""Finds a feature that alone tells the label, and so is probably not known before it.

The Evaluator's work: from examples and models to the evaluation, as plain data.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fullcount.engine import Ledger, Needs, Parallelism, Receipt
from fullcount.errors import InputError, listing, refuse
from fullcount.evaluation.eval_predictions import StoredScores
from fullcount.evaluation.gate import judge
from fullcount.evaluation.labels import UNKNOWN_CLASS, Labelled, Labeller
from fullcount.evaluation.metrics import BINS, Measure, center_of
from fullcount.evaluation.models import Aligned, Model, Trees, open_model, target_of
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
from fullcount.evaluation.slices import JUDGED, SLICES, TEST, Slices, Splits
from fullcount.features.automatic import training_sample
from fullcount.model.target import Target
from fullcount.model.tree_model import leading_features

# Shares of the label's variance. Amounts are often that closely tied to an honest feature.
_OF_CLASSES, _OF_AMOUNTS = 0.9, 0.98
_FEWEST_ROWS, _FEWEST_OUTSIDE_THE_MAIN_CLASS = 50, 10


def leak_notes(
    features: np.ndarray, sources: Sequence[Sequence[str]], labels: np.ndarray, are_classes: bool
) -> Iterator[str]:
    """`sources` are the raw columns behind each of `features`' columns.

    With the rows in a feature's order, the mean squared step between labels is twice the variance
    that the feature leaves. That needs no model, and suits categories and missing values too.
    """
    _, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    rows, found = len(labels), dict[tuple[str, ...], float]()
    if rows < _FEWEST_ROWS or rows - counts.max() < _FEWEST_OUTSIDE_THE_MAIN_CLASS:
        return
    ranks = (counts.cumsum() - counts / 2)[codes]  # An outlier would outweigh all other amounts.
    shuffled = np.random.default_rng(0).permutation(rows)  # The file's order must not break ties.
    for values, names in zip(features.T, sources, strict=True):
        order = shuffled[np.argsort(values[shuffled], kind="stable")]
        if are_classes:
            left = np.mean(np.diff(codes[order]) != 0) / (1 - np.sum((counts / rows) ** 2))
        else:
            left = np.mean(np.diff(ranks[order]) ** 2) / (2 * ranks.var())
        found[tuple(names)] = max(found.get(tuple(names), 0), 1 - left)
    for names, share in found.items():
        if share >= (_OF_CLASSES if are_classes else _OF_AMOUNTS):
            yield (
                f"Likely leak: {listing(names)} alone explains {share:.1%} of the label's "
                "variance. If it is not known when a prediction is needed, leave it out."
            )


_SAMPLE_ROWS, _SUSPECTS = 10_000, 12
# In the confusion tables of all slices, and in the scores of a batch.
_MOST_CELLS = 2**21
_TENSORFLOW_NEEDS = Needs(350 * 10**6, 900 * 10**6, runs_user_code=True)


@dataclass(frozen=True)
class Trial:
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
    trial: Trial, parallelism: Parallelism, work_dir: Path
) -> tuple[Ledger, dict[str, Any]]:
    options, splits, model, labeller = trial.options, trial.splits, trial.model, trial.labeller
    splits.require([*model.columns, *labeller.columns])
    slices = splits.find_slices(options, parallelism, work_dir)
    stored = _sample(trial, model)
    target = target_of(model, labeller.label, stored)
    refuse("", (f"evaluation.{p}" for p in options.task_problems(target.task, len(target.classes))))
    encoder = labeller.encoder(target.classes)
    sample = encoder(stored, Receipt(""))
    own = _measure(slices, target, model, sample)
    scored_models = {MODEL: ScoredModel(model, model.columns, own, len(splits.groups))}
    models, fault = [model], trial.baseline_fault
    if trial.baseline:
        try:
            baseline = _baseline(trial, trial.baseline, target)
            other = replace(own, classes=baseline.width)
            scored_models[BASELINE] = ScoredModel(
                baseline, baseline.model.columns, other, splits.groups.count(JUDGED)
            )
            models.append(baseline.model)
        except InputError as error:
            fault = str(error)
    rows = min(_MOST_CELLS // (own.classes or 1), *(each.batch_rows for each in models))
    reused = _trainers_scores(trial, sample)
    scoring = Scoring(
        splits.scored, rows, labeller, encoder, slices, scored_models, reused, work_dir / "scores"
    )
    needs = _TENSORFLOW_NEEDS if any(each.needs_tensorflow for each in models) else Needs()
    measured = measure(scoring, splits.groups, parallelism, needs)
    notes = _leaks(model, sample, target) if isinstance(model, Trees) else []
    if unknown := measured.ledger.total.rows_dropped.get(UNKNOWN_CLASS):
        notes.append(f"{unknown:,} rows have a class that the model never saw, and are not scored.")
    evaluation = _described(trial, target, slices, measured, fault or measured.fault, notes)
    return measured.ledger, evaluation


def _trainers_scores(trial: Trial, sample: Labelled) -> StoredScores | None:
    """None unless their first rows are the sample's, with the scores that the model gives."""
    if not (trial.model_run and isinstance(model := trial.model, Trees)):
        return None
    stored = StoredScores.open(trial.model_run, model.predictor.model, trial.splits.judged.units)
    is_same = stored and stored.starts_with(sample.labels, sample.kept(model(sample.batch)))
    return stored if is_same else None


def _sample(trial: Trial, model: Model) -> Labelled:
    """The first rows that are judged. A fault that they show costs no job."""
    columns = columns_to_read(trial.labeller, model.columns) or trial.splits.columns
    rows = training_sample(trial.splits.judged, None, columns).rows
    if not len(rows):
        raise InputError(
            f"Split {listing(trial.splits.judged_names)} has no rows, so the model cannot be "
            "judged. Check the splits."
        )
    return trial.labeller(rows.slice(0, min(_SAMPLE_ROWS, model.batch_rows)), Receipt(""))


def _measure(slices: Slices, target: Target, model: Model, sample: Labelled) -> Measure:
    if classes := len(target.classes):
        if len(slices.names) > (most := max(1, _MOST_CELLS // classes**2)):
            raise InputError(
                f"{SLICES}: there are {len(slices.names) - 1:,} slices, and the confusion tables "
                f"of {classes:,} classes leave room for {most - 1:,}. Use fewer."
            )
        return Measure(len(slices.names), classes)
    if not len(sample.labels):
        return Measure(len(slices.names), 0)
    deciles = np.quantile(model(sample.batch), np.arange(1, BINS) / BINS)
    return Measure(len(slices.names), 0, deciles.tolist(), center_of(sample.labels))


def _baseline(trial: Trial, folder: Path, target: Target) -> Aligned:
    model = open_model(folder, trial.options.output)
    if absent := trial.splits.lacking(model.columns):
        raise InputError(f"it reads {listing(absent)}, which the examples no longer have.")
    return Aligned.of(model, target_of(model, target.label, _sample(trial, model)), target)


def _leaks(model: Trees, sample: Labelled, target: Target) -> list[str]:
    """A leak would be among the features that the trees gained most from."""
    trees, sources = model.predictor.model, model.predictor.sources
    names = trees.feature_set.names
    owners = [own.name for own in trees.feature_set.features for _ in range(own.width)]
    places = [names.index(name) for name in leading_features(model.predictor.folder)[:_SUSPECTS]]
    features = sample.kept(model.features(sample.batch))[:, places]
    columns = [sources.get(owners[place]) or [owners[place]] for place in places]
    return list(leak_notes(features, columns, sample.labels, bool(target.classes)))


def _described(
    trial: Trial,
    target: Target,
    slices: Slices,
    measured: Measured,
    fault: str | None,
    notes: list[str],
) -> dict[str, Any]:
    def slices_of(group: str) -> list[dict[str, Any]]:
        found = zip(slices.names, measured.figures[group, MODEL], strict=True)
        return [{"slice": name, **figures} for name, figures in found]

    def gathered(found: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        whole = {key: value for key, value in found[0].items() if key not in ("slice", "baseline")}
        return whole | {"slices": [own for own in found[1:] if own["rows"]]}

    judged, baseline = slices_of(JUDGED), measured.figures.get((JUDGED, BASELINE), [])
    for own, other in zip(judged, baseline, strict=False):
        own["baseline"] = other["metrics"]
    checks, failures, unmade = judge(trial.options.thresholds, judged, fault)
    if fault and not trial.options.needs_baseline:
        unmade.append(f"The model cannot be compared with the baseline: {fault}")
    return {
        "blessed": not failures,
        "checks": checks,
        "failures": failures,
        "notes": [*notes, *unmade],
        "label": target.label,
        "classes": list(target.classes),
        **gathered(judged),
        "baseline": baseline[0] if baseline else None,
        "baseline_fault": fault,
        "test": gathered(slices_of(TEST)) if TEST in trial.splits.groups else None,
    }
