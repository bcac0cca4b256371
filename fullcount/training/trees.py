"""Trains gradient-boosted trees: spool the rows, choose a method, boost, evaluate, save."""

import functools
import hashlib
import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xgboost
from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount.engine import Ledger, Parallelism, machine, reconcile, run_units
from fullcount.engine.progress import progress_bar
from fullcount.errors import InputError, quote
from fullcount.formats import Dataset
from fullcount.training import parameters
from fullcount.training.boosting import Checkpoint, Progress, boost
from fullcount.training.class_names import with_raw_spelling
from fullcount.training.evaluation import evaluate
from fullcount.training.features import Layout, choose_features
from fullcount.training.matrices import Matrices
from fullcount.training.model import TreeModel, has_same_vocabularies
from fullcount.training.options import TreeOptions
from fullcount.training.plan import Plan, Shape, check_disk, choose_plan
from fullcount.training.spool import Spool, SpoolUnit, row_bytes, spool_unit
from fullcount.training.target import settle_target
from fullcount.training.windows import boost_windows

EVAL_PREDICTIONS = "eval_predictions.parquet"
_PAGES = "pages"

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TreeJob:
    """What to train on, and where things go.

    Attributes:
        schema: Of the examples. Without it there are no categorical splits.
        base_model: An earlier model to add trees to.
        model_dir: Receives the model.
        run_dir: Receives the eval predictions.
        work_dir: Scratch space, for the caller to remove.
        checkpoint_dir: Outlives a failed run, so that the next one can continue.
    """

    train: Sequence[Dataset]
    evaluation: Sequence[Dataset]
    options: TreeOptions
    model_dir: Path
    run_dir: Path
    work_dir: Path
    checkpoint_dir: Path
    schema: schema_pb2.Schema | None = None
    transform_graph: Path | None = None
    base_model: Path | None = None


def train_trees(job: TreeJob, parallelism: Parallelism) -> tuple[Ledger, dict[str, Any]]:
    """Returns the ledger of the train and eval rows, and the report saved as metrics.json."""
    options = job.options
    if problems := options.problems():
        raise InputError("\n".join(f"Trainer {problem}" for problem in problems))
    layout = choose_features(job.schema, job.train[0].schema, options)
    parameters.try_out(options, layout)
    ledger, train, evaluation = _spool(job, layout, parallelism)
    machine.resident_memory()  # Hands back what decoding used.
    with parameters.blamed_on_params(options.params):
        booster, report, checkpoint = _grow(job, layout, train, evaluation, parallelism)
    booster.set_param({"nthread": parallelism.worker_count})
    model = TreeModel(booster, layout, with_raw_spelling(train.target, job.transform_graph))
    metrics = evaluate(model, evaluation, job.run_dir / EVAL_PREDICTIONS)
    if not metrics:
        _log.warning("There are no labelled eval rows, so the model has no metrics.")
    elif model.target.classes and "auc" not in metrics:
        _log.warning("The eval rows are all of one class, so AUC is undefined.")
    report = {"metrics": metrics, **report, "importances": model.importances()}
    model.save(job.model_dir, report, job.transform_graph)
    checkpoint.remove()
    return ledger, report


def _spool(job: TreeJob, layout: Layout, parallelism: Parallelism) -> tuple[Ledger, Spool, Spool]:
    train = [(dataset, part) for dataset in job.train for part in dataset.units]
    held_out = [(dataset, part) for dataset in job.evaluation for part in dataset.units]
    units = [
        SpoolUnit(f"{i:06d}", part.source, part.size, part.rows, dataset, part, i < len(train))
        for i, (dataset, part) in enumerate(train + held_out)
    ]
    job.work_dir.mkdir(parents=True, exist_ok=True)
    known_rows = sum(unit.rows or 0 for unit in units)
    # An interrupted run leaves copied rows, which still serve, and XGBoost's pages, which do not.
    shutil.rmtree(job.work_dir / _PAGES, ignore_errors=True)
    copied = sum(path.stat().st_size for path in job.work_dir.iterdir() if path.is_file())
    needed = known_rows * row_bytes(layout.width) - copied
    check_disk(job.work_dir, needed, "a float32 copy of the rows")
    write = functools.partial(spool_unit, layout=layout, options=job.options, folder=job.work_dir)
    receipts = run_units(
        write, units, parallelism, job.work_dir, label="Reading examples", resume=""
    )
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
    return ledger, Spool(splits[0], layout.width, target), Spool(splits[1], layout.width, target)


def _grow(
    job: TreeJob, layout: Layout, train: Spool, evaluation: Spool, parallelism: Parallelism
) -> tuple[xgboost.Booster, dict[str, Any], Checkpoint]:
    options = job.options
    if options.early_stopping and not evaluation.rows:
        raise InputError("early_stopping needs labelled eval rows, and there are none.")
    params = parameters.complete(options, train, parallelism.worker_count)
    base = _base_booster(job, layout, train)
    if base is not None:
        params.pop("base_score", None)
    matrices = Matrices(train, layout, options, parallelism.worker_count)
    bins = matrices.bins
    shape = Shape(
        train.rows,
        layout.width,
        train.target.outputs,
        has_missing=any(file.has_missing for file in train.files),
        widest_bins=int(bins.max()),
        histogram_bytes=parameters.histogram_bytes(options, int(bins.sum())),
    )
    plan = choose_plan(shape, parallelism.memory_bytes, options)
    _announce(plan, train, options, parallelism.memory_bytes)
    if plan.method == "external":
        needed = train.rows * shape.binned_row_bytes
        check_disk(job.work_dir, needed, "XGBoost's pages", ", or set `method: windows`")

    name = _fingerprint(options, layout, plan, [train, evaluation], base)
    checkpoint = Checkpoint(job.checkpoint_dir / f"{name}.ubj")
    progress = checkpoint.load(options.early_stopping) or Progress(base, options.early_stopping)
    visits = plan.visits(options.trees)
    watched = matrices.watched(evaluation) if evaluation.rows else None
    with progress_bar("Growing trees", visits[-1][1], lambda: progress.rounds):
        if plan.windows > 1:
            boost_windows(progress, params, visits, train, matrices, watched, checkpoint)
        elif plan.method == "external":
            pages = matrices.external(plan.page_bytes, job.work_dir / _PAGES)
            boost(progress, params, options.trees, pages, watched, checkpoint)
        else:
            boost(progress, params, options.trees, matrices.window(0, 1), watched, checkpoint)
    booster, kept = progress.kept_trees(), progress.kept_rounds
    visited = min(plan.windows, 1 + sum(end < kept for _, end in visits))
    rows_used = sum(train.window_rows(window, plan.windows) for window in range(visited))
    if rows_used < train.rows:
        _log.warning(
            "Early stopping kept %d rounds, which saw %s of the %s training rows.",
            kept,
            f"{rows_used:,}",
            f"{train.rows:,}",
        )
    report = {
        "task": train.target.task,
        "method": plan.method,
        "windows": plan.windows,
        "trees": booster.num_boosted_rounds(),
        "train_rows": train.rows,
        "train_rows_used": rows_used,
        "eval_rows": evaluation.rows,
        "learning_curve": progress.curve,
    }
    return booster, report, checkpoint


def _announce(plan: Plan, train: Spool, options: TreeOptions, budget: int) -> None:
    _log.warning(
        "Training %s trees on %s rows of %d features, %s.",
        train.target.task,
        f"{train.rows:,}",
        train.width,
        plan.describe(train.rows),
    )
    if plan.windows > options.trees:
        _log.warning(
            "Growing %d rounds, not %d: each window needs one for every row to be used. "
            "More memory means fewer windows.",
            plan.windows,
            options.trees,
        )
    if (held := machine.resident_memory()) > budget:
        _log.warning(
            "The loaded libraries hold %.1f GB, so training cannot keep to a budget of %.1f GB.",
            held / 1e9,
            budget / 1e9,
        )


def _base_booster(job: TreeJob, layout: Layout, train: Spool) -> xgboost.Booster | None:
    if job.base_model is None:
        return None
    base = TreeModel.load(job.base_model)
    for what, same in (
        ("features", base.layout == layout),
        ("label or classes", base.target == with_raw_spelling(train.target, job.transform_graph)),
        ("vocabularies", has_same_vocabularies(job.base_model, job.transform_graph)),
    ):
        if not same:
            raise InputError(
                f"base_model {job.base_model} was trained with other {what}, so its trees do not "
                "fit these examples. Reuse its transform graph, or train without it."
            )
    return base.booster


def _fingerprint(
    options: TreeOptions,
    layout: Layout,
    plan: Plan,
    spools: Sequence[Spool],
    base: xgboost.Booster | None,
) -> str:
    rows = [[(f.blocks, f.crc32, list(f.labels.seen)) for f in spool.files] for spool in spools]
    digest = hashlib.sha256(
        repr((xgboost.__version__, options, layout, plan.windows, rows)).encode()
    )
    if base is not None:
        digest.update(base.save_raw())
    return digest.hexdigest()[:32]
