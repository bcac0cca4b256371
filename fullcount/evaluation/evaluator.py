"""The Evaluator's work: from examples and models to the evaluation, as plain data."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from fullcount.data.examples import Examples
from fullcount.data.readers.dataset import Chain
from fullcount.data.sampling import sample_rows
from fullcount.engine import Ledger, Needs, Parallelism, Receipt
from fullcount.errors import InputError, listing, quote, refuse
from fullcount.evaluation.baseline import Baseline, earlier_result, refuse_other_readings
from fullcount.evaluation.comparison import Pairing, TrainedRows, independent_blocks, loss_name
from fullcount.evaluation.default_gate import EarlierResult, check_defaults
from fullcount.evaluation.eval_predictions import StoredScores
from fullcount.evaluation.gate import check_thresholds
from fullcount.evaluation.labels import UNKNOWN_CLASS, Labelled, Labeller, labeller_of
from fullcount.evaluation.metrics import BINS, MetricSpec, center_of
from fullcount.evaluation.models import Model, TreeScorer, open_model, target_of
from fullcount.evaluation.options import DEFAULT_GATE, EvaluationOptions
from fullcount.evaluation.scoring import (
    BASELINE,
    COMPARED,
    CONSTANT,
    MODEL,
    Measured,
    ScoredModel,
    Scoring,
    columns_to_read,
    measure,
)
from fullcount.evaluation.slices import EVAL, SLICES, TEST, Slices, Splits
from fullcount.model.target import Target, amounts_of
from fullcount.model.tree_model import training_report

_SAMPLE_ROWS, _FEWEST_COMPARED = 10_000, 30
# The limit for the confusion tables of all slices, and for the scores of a batch.
_MOST_CELLS = 2**21
_TENSORFLOW_NEEDS = Needs(350 * 10**6, 900 * 10**6, runs_user_code=True)


@dataclass(frozen=True)
class EvaluationJob:
    """A model, and the rows and the baseline to evaluate it with.

    Attributes:
        baseline_fault: Why there is no baseline, though there should be one.
        model_run: The Trainer's output, whose scores are reused if they are of these rows.
        baseline_examples: What the baseline trained on, if that may include some eval rows.
    """

    options: EvaluationOptions
    splits: Splits
    model: Model
    labeller: Labeller
    baseline: Path | None = None
    baseline_fault: str | None = None
    model_run: Path | None = None
    baseline_examples: Examples | None = None


def evaluate(
    job: EvaluationJob, parallelism: Parallelism, work_dir: Path
) -> tuple[Ledger, dict[str, Any]]:
    options, splits, model, labeller = job.options, job.splits, job.model, job.labeller
    splits.require([*model.columns, *labeller.columns])
    slices = splits.find_slices(options, parallelism, work_dir)
    stored = _sample(job, model, parallelism, work_dir)
    target = _with_constant(job, target_of(model, labeller.label, stored), parallelism, work_dir)
    problems = options.task_problems(target.task, target.own_metrics, len(target.classes))
    refuse("", (f"evaluation.{problem}" for problem in problems))
    encoder = labeller.encoder(target.classes)
    sample = encoder(stored, Receipt(""))
    first_rows = encoder(_first_rows(job), Receipt(""))
    center = center_of(first_rows.labels, first_rows.weights, target)
    spec = _metric_spec(slices, target, model, sample, center)
    baseline, earlier, fault = _model_in_use(job, target, parallelism, work_dir)
    scored_models = {MODEL: ScoredModel(model, model.columns, spec, len(splits.groups))}
    models, eval_datasets = [model], splits.groups.count(EVAL)
    if baseline:
        scored = ScoredModel(
            baseline, baseline.columns, replace(spec, target=baseline.target), eval_datasets
        )
        scored_models[BASELINE] = scored
        scored_models |= {} if baseline.is_whole else {COMPARED: scored._replace(spec=spec)}
        models.append(baseline.model)
    rows = min(_MOST_CELLS // (spec.classes or 1), *(scorer.batch_rows for scorer in models))
    reused, folder = _trainers_scores(job, first_rows), work_dir / "scores"
    pairing = None
    if options.gate == DEFAULT_GATE:
        blocks = independent_blocks(splits, parallelism, work_dir)
        pairing = Pairing(target, blocks, eval_datasets)
    scoring = Scoring(
        splits.scored, rows, labeller, encoder, slices, scored_models, reused, folder, pairing
    )
    needs = _TENSORFLOW_NEEDS if any(scorer.needs_tensorflow for scorer in models) else Needs()
    measured = measure(scoring, splits.groups, parallelism, needs)
    if baseline and not (fault := measured.fault) and _too_few_compared(measured):
        fault = "it has trained on nearly all of these eval rows."
        is_alike = not (_stricter_split(job) or "time_split" in splits.spans[-1].details)
        earlier = earlier and earlier._replace(stands_in=bool(baseline.trained) and is_alike)
    notes = list(_notes(job, None if fault else baseline, target, measured))
    measured = measured._replace(fault=fault)
    return measured.ledger, _described(job, target, slices, measured, earlier, notes)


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


def most_slices(classes: int) -> int:
    return max(1, _MOST_CELLS // max(1, classes) ** 2)


def _metric_spec(
    slices: Slices, target: Target, model: Model, sample: Labelled, center: float
) -> MetricSpec:
    spec = MetricSpec.of(len(slices.names), target, center)
    if (classes := spec.classes) and len(slices.names) > (most := most_slices(classes)):
        raise InputError(
            f"{SLICES}: there are {len(slices.names) - 1:,} slices, and the confusion tables "
            f"of {classes:,} classes leave room for {most - 1:,}. Use fewer."
        )
    if classes or not len(sample.labels):
        return spec
    deciles = np.quantile(amounts_of(model(sample.batch)), np.arange(1, BINS) / BINS)
    return replace(spec, edges=deciles.tolist())


def _with_constant(
    job: EvaluationJob, target: Target, parallelism: Parallelism, work_dir: Path
) -> Target:
    """For a model that does not say what its training labels were, a sample of them does."""
    train = Chain([span.dataset("train") for span in job.splits.spans if "train" in span.splits])
    if target.constant or not train.units:
        return target
    batch, _ = sample_rows(train, job.labeller.columns, parallelism, work_dir)
    if not len(batch):
        return target
    rows = job.labeller.encoder(target.classes)(job.labeller(batch, Receipt("")), Receipt(""))
    if not (weight := rows.weights.sum(dtype=float)):
        return target
    if target.classes:
        sums = np.bincount(rows.labels, rows.weights, len(target.classes))
    else:
        sums = np.array([rows.labels @ rows.weights])
    return replace(target, constant=(sums / weight).tolist())


def _model_in_use(
    job: EvaluationJob, target: Target, parallelism: Parallelism, work_dir: Path
) -> tuple[Baseline | None, EarlierResult | None, str | None]:
    """The baseline, its own result if the gate needs that, and why it cannot be scored."""
    if job.baseline is None:
        return None, None, job.baseline_fault
    earlier = None
    try:
        model = open_model(job.baseline, job.options.output)
        model = model.reading(job.splits.columns) if isinstance(model, TreeScorer) else model
        if job.options.gate == DEFAULT_GATE:
            present = [name for name in model.columns if not job.splits.lacking([name])]
            sample, _ = sample_rows(job.splits.eval_rows, present, parallelism, work_dir)
            earlier = earlier_result(job.baseline, model, target, sample)
        return _baseline(job, model, target, parallelism, work_dir), earlier, None
    except InputError as error:
        return None, earlier, str(error)


def _baseline(
    job: EvaluationJob, model: Model, target: Target, parallelism: Parallelism, work_dir: Path
) -> Baseline:
    if absent := job.splits.lacking(model.columns):
        raise InputError(f"it reads {listing(absent)}, which the examples no longer have.")
    sample = _sample(job, model, parallelism, work_dir)
    baseline = Baseline.of(model, target_of(model, target.label, sample), target)
    if isinstance(model, TreeScorer):
        eval_sample = partial(
            sample_rows, job.splits.eval_rows, model.columns, parallelism, work_dir
        )
        refuse_other_readings(model, job.splits.formats, lambda: eval_sample()[0])
        own = labeller_of(model.predictor, job.labeller.formats, work_dir / "baseline-graph")
        baseline = baseline.in_units_of(job.labeller, replace(own, weight=None), sample)
    if not (earlier := job.baseline_examples):
        return baseline
    formats = model.predictor.formats if isinstance(model, TreeScorer) else {}
    others = {job.labeller.label, *(earlier.details.get("derivation") or {}).get("sql", ())}
    shared = [n for n in earlier.formats or () if n not in others and not job.splits.lacking([n])]
    # The baseline's examples are as they were before any table was joined.
    inputs = [name for name in model.columns if name in (earlier.formats or model.columns)]
    if not (choices := [*filter(None, [inputs, shared])]):
        return baseline
    trained = TrainedRows.among(
        job.splits.eval_rows, earlier, choices, formats, parallelism, work_dir
    )
    return replace(baseline, trained=trained)


def _rows_compared(measured: Measured) -> list[int]:
    """All eval rows, and those of the baseline."""
    return [measured.figures[EVAL, name][0]["rows"] for name in (MODEL, BASELINE)]


def _too_few_compared(measured: Measured) -> bool:
    rows, compared = _rows_compared(measured)
    return compared < min(rows / 2, _FEWEST_COMPARED)


def _stricter_split(job: EvaluationJob) -> str | None:
    """The column whose keys or times eval holds out, if the baseline's training did not."""
    then, now = (
        (examples.details.get("time_split") or {}).get("column") or examples.details.get("split_by")
        for examples in (job.baseline_examples or job.splits.spans[-1], job.splits.spans[-1])
    )
    return None if now == then else now


def _notes(
    job: EvaluationJob, baseline: Baseline | None, target: Target, measured: Measured
) -> Iterator[str]:
    if isinstance(model := job.model, TreeScorer):
        yield from training_report(model.predictor.folder).get("leaks", ())
    if unknown := measured.ledger.total.rows_dropped.get(UNKNOWN_CLASS):
        yield f"{unknown:,} rows have a class that the model never saw, and are not scored."
    if baseline and (new := [*compress(map(str, target.classes), ~baseline.is_shared)]):
        yield f"The baseline has no class {listing(new)}, so both are compared on the others."
    if baseline and baseline.trained:
        rows, compared = _rows_compared(measured)
        yield (
            f"The baseline is compared on {compared:,} of the {rows:,} eval rows, which it is sure "
            "not to have trained on."
        )
        if column := _stricter_split(job):
            yield (
                f"The baseline trained on rows with such values of {quote(column)} as eval has, "
                "which may flatter it. `fullcount promote` puts the new model to use regardless."
            )


def _described(
    job: EvaluationJob,
    target: Target,
    slices: Slices,
    measured: Measured,
    earlier: EarlierResult | None,
    notes: list[str],
) -> dict[str, Any]:
    def slices_of(group: str) -> list[dict[str, Any]]:
        pairs = zip(slices.names, measured.figures[group, MODEL], strict=True)
        return [{"slice": name, **figures} for name, figures in pairs]

    def gathered(by_slice: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        whole = {key: value for key, value in by_slice[0].items() if key not in ("slice", BASELINE)}
        return whole | {"slices": [figures for figures in by_slice[1:] if figures["rows"]]}

    eval_slices, fault, options = slices_of(EVAL), measured.fault, job.options
    baseline = [] if fault else measured.figures.get((EVAL, BASELINE), [])
    for name in (BASELINE, COMPARED) if baseline else ():
        for figures, other in zip(
            eval_slices, measured.figures.get((EVAL, name), ()), strict=False
        ):
            figures[name] = other["metrics"]
    checks, failures, skipped = check_thresholds(options.thresholds, eval_slices, fault)
    if options.gate == DEFAULT_GATE:
        losses = measured.losses.get(CONSTANT), None if fault else measured.losses.get(BASELINE)
        checks, failures = check_defaults(loss_name(target), *losses, earlier)
    if fault and not options.needs_baseline:
        skipped.append(f"The model cannot be compared with the baseline: {fault}")
    return unjudged(target) | {
        "blessed": not failures if options.has_gate else None,
        "checks": checks,
        "failures": failures,
        "notes": [*notes, *skipped],
        **gathered(eval_slices),
        "baseline": baseline[0] if baseline else None,
        "baseline_fault": fault,
        "test": gathered(slices_of(TEST)) if TEST in job.splits.groups else None,
    }


def unjudged(target: Target) -> dict[str, Any]:
    """An evaluation on no rows."""
    return {
        "blessed": None,
        "checks": 0,
        "failures": [],
        "notes": [],
        "label": target.label,
        "classes": list(target.classes),
        "positive": target.classes[target.positive] if len(target.classes) == 2 else None,
        **target.aims,
        "rows": 0,
        "metrics": {},
        "constant": {},
        "slices": [],
        **dict.fromkeys(["baseline", "baseline_fault", "test"]),
    }
