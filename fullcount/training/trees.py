"""Trains gradient-boosted trees: spool the rows, choose a method, boost, evaluate, save."""

import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import xgboost
from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount.engine import Ledger, Parallelism, machine, reconcile, run_units
from fullcount.engine.processes import POOL
from fullcount.engine.progress import progress_bar
from fullcount.errors import InputError, notify, quote, refuse
from fullcount.readers.dataset import Dataset
from fullcount.readers.readings import Readings, unused_indexes
from fullcount.training import parameters
from fullcount.training.boosting import Checkpoint, Progress, boost
from fullcount.training.class_names import with_raw_spelling
from fullcount.training.evaluation import evaluate
from fullcount.training.features import FeatureSet, choose_features
from fullcount.training.matrices import Matrices
from fullcount.training.model import TreeModel, has_same_vocabularies
from fullcount.training.options import TreeOptions
from fullcount.training.schedule import Schedule, Shape, check_disk, choose_schedule
from fullcount.training.spool import Spool, SpoolUnit, row_bytes, spool_unit
from fullcount.training.target import settle_target
from fullcount.training.windows import boost_windows

EVAL_PREDICTIONS = "eval_predictions.parquet"
_PAGES = "pages"


@dataclass(frozen=True)
class TreeJob:
    """What to train on, and where things go.

    Attributes:
        schema: Of the examples. Without it there are no categorical splits.
        base_model: An earlier model to add trees to.
        readings, skips_filters, derivation: For the model to keep.
        model_dir: Receives the model.
        run_dir: Receives the eval predictions.
        work_dir: For this job alone. After an interruption, training continues from it.
    """

    train: Sequence[Dataset]
    evaluation: Sequence[Dataset]
    options: TreeOptions
    model_dir: Path
    run_dir: Path
    work_dir: Path
    schema: schema_pb2.Schema | None = None
    transform_graph: Path | None = None
    base_model: Path | None = None
    readings: Readings | None = None
    skips_filters: bool = False
    derivation: Mapping[str, Any] | None = None


def train_trees(job: TreeJob, parallelism: Parallelism) -> tuple[Ledger, dict[str, Any]]:
    """Returns the ledger of the train and eval rows, and the report saved as metrics.json."""
    options = job.options
    refuse("Trainer", options.problems())
    named = [options.label, options.weight, *options.exclude]
    indexes = [] if job.transform_graph else unused_indexes(job.readings or {}, named)
    feature_set = choose_features(job.schema, job.train[0].schema, options, indexes)
    parameters.try_out(options, feature_set)
    ledger, train, evaluation = _spool(job, feature_set, parallelism)
    POOL.dismiss()
    machine.resident_memory()  # Hands back what decoding used.
    with parameters.blamed_on_params(options.params):
        booster, report = _grow(job, feature_set, train, evaluation, parallelism)
    booster.set_param({"nthread": parallelism.worker_count})
    target = with_raw_spelling(train.target, job.transform_graph)
    model = TreeModel(booster, feature_set, target, job.readings, job.skips_filters, job.derivation)
    metrics = evaluate(model, evaluation, job.run_dir / EVAL_PREDICTIONS)
    if not metrics:
        notify("There are no labelled eval rows, so the model has no metrics.")
    elif model.target.classes and "auc" not in metrics:
        notify("The eval rows are all of one class, so AUC is undefined.")
    report = {"metrics": metrics, **report, "importances": model.importances()}
    model.save(job.model_dir, report, job.transform_graph)
    return ledger, report


def _spool(
    job: TreeJob, feature_set: FeatureSet, parallelism: Parallelism
) -> tuple[Ledger, Spool, Spool]:
    train = [(dataset, inner) for dataset in job.train for inner in dataset.units]
    held_out = [(dataset, inner) for dataset in job.evaluation for inner in dataset.units]
    units = [
        SpoolUnit(f"{i:06d}", inner.source, inner.size, inner.rows, dataset, inner, i < len(train))
        for i, (dataset, inner) in enumerate(train + held_out)
    ]
    (folder := job.work_dir).mkdir(parents=True, exist_ok=True)
    known_rows = sum(unit.rows or 0 for unit in units)
    # An interrupted run leaves copied rows, which still serve, and XGBoost's pages, which do not.
    shutil.rmtree(job.work_dir / _PAGES, ignore_errors=True)
    copied = sum(path.stat().st_size for path in job.work_dir.iterdir() if path.is_file())
    needed = known_rows * row_bytes(feature_set.width) - copied
    check_disk(job.work_dir, needed, "a float32 copy of the rows")
    write = partial(spool_unit, feature_set=feature_set, options=job.options, folder=folder)
    receipts = run_units(write, units, parallelism, folder, label="Reading examples", resume="")
    ledger = reconcile(units, receipts)
    files = [receipt.value for receipt in receipts]
    splits = files[: len(train)], files[len(train) :]
    if not any(file.blocks for file in splits[0]):
        rows = sum(receipt.rows_in for receipt in receipts[: len(train)])
        raise InputError(
            f"None of the {rows:,} training rows has a value for label {quote(job.options.label)}"
            f"{' and a weight' if job.options.weight else ''}. Check the label and the splits."
        )
    labels = [[file.labels for file in split] for split in splits]
    target = settle_target(labels[0], labels[1], job.options)
    if job.base_model and not target.classes:  # Its trees fix what is added to them.
        target = replace(target, offset=TreeModel.load(job.base_model).target.offset)
    train_spool, eval_spool = (Spool(split, feature_set.width, target) for split in splits)
    return ledger, train_spool, eval_spool


def _grow(
    job: TreeJob, feature_set: FeatureSet, train: Spool, evaluation: Spool, parallelism: Parallelism
) -> tuple[xgboost.Booster, dict[str, Any]]:
    options = job.options
    if options.early_stopping and not evaluation.rows:
        raise InputError("early_stopping needs labelled eval rows, and there are none.")
    params = parameters.complete(options, train, parallelism.worker_count)
    base = _base_booster(job, feature_set, train)
    if base is not None:
        params.pop("base_score", None)
    matrices = Matrices(train, feature_set, options, parallelism.worker_count)
    bins = matrices.bins
    shape = Shape(
        train.rows,
        feature_set.width,
        train.target.outputs,
        has_missing=any(file.has_missing for file in train.files),
        widest_bins=int(bins.max()),
        histogram_bytes=parameters.histogram_bytes(options, int(bins.sum())),
    )
    schedule = choose_schedule(
        shape, parallelism.memory_bytes, options, "tensorflow" in sys.modules
    )
    _announce(schedule, train, options, parallelism.memory_bytes)
    if schedule.method == "external":
        needed = train.rows * shape.binned_row_bytes
        check_disk(job.work_dir, needed, "XGBoost's pages", ", or set `method: windows`")

    # The two exact methods grow the same trees, so a change of budget between them loses none.
    checkpoint = Checkpoint(job.work_dir / "checkpoint" / f"windows-{schedule.windows}.ubj")
    progress = checkpoint.load(options.early_stopping) or Progress(base, options.early_stopping)
    visits = schedule.visits(options.trees)
    watched = matrices.watched(evaluation) if evaluation.rows else None
    with progress_bar("Growing trees", visits[-1][1], lambda: progress.rounds):
        if schedule.windows > 1:
            boost_windows(progress, params, visits, train, matrices, watched, checkpoint)
        elif schedule.method == "external":
            pages = matrices.external(schedule.page_bytes, job.work_dir / _PAGES)
            boost(progress, params, options.trees, pages, watched, checkpoint)
        else:
            boost(progress, params, options.trees, matrices.window(0, 1), watched, checkpoint)
    booster, kept = progress.kept_trees(), progress.kept_rounds
    visited = min(schedule.windows, 1 + sum(end < kept for _, end in visits))
    rows_used = sum(train.window_rows(window, schedule.windows) for window in range(visited))
    if rows_used < train.rows:
        seen = f"{rows_used:,} of the {train.rows:,} training rows"
        notify(f"Early stopping kept {kept} rounds, which saw {seen}.")
    report = {
        "task": train.target.task,
        "method": schedule.method,
        "windows": schedule.windows,
        "trees": booster.num_boosted_rounds(),
        "train_rows": train.rows,
        "train_rows_used": rows_used,
        "eval_rows": evaluation.rows,
        "learning_curve": progress.curve,
    }
    return booster, report


def _announce(schedule: Schedule, train: Spool, options: TreeOptions, budget: int) -> None:
    size = f"{train.rows:,} rows of {train.width} features"
    notify(f"Training {train.target.task} trees on {size}, {schedule.describe(train.rows)}.")
    if schedule.windows > options.trees:
        notify(
            f"Growing {schedule.windows} rounds, not {options.trees}: each window needs one for "
            "every row to be used. More memory means fewer windows."
        )
    if (held := machine.resident_memory()) > budget:
        notify(
            f"The loaded libraries hold {held / 1e9:.1f} GB, so training cannot keep to a budget "
            f"of {budget / 1e9:.1f} GB."
        )


def _base_booster(job: TreeJob, feature_set: FeatureSet, train: Spool) -> xgboost.Booster | None:
    if job.base_model is None:
        return None
    base = TreeModel.load(job.base_model)
    for what, same in (
        ("features", base.feature_set == feature_set),
        ("label or classes", base.target == with_raw_spelling(train.target, job.transform_graph)),
        ("vocabularies", has_same_vocabularies(job.base_model, job.transform_graph)),
    ):
        if not same:
            raise InputError(
                f"base_model {job.base_model} was trained with other {what}, so its trees do not "
                "fit these examples. Reuse its transform graph, or train without it."
            )
    return base.booster
