"""Trains gradient-boosted trees: spool the rows, grow the model, evaluate, save."""

import shutil
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import xgboost

from fullcount.engine import Ledger, Parallelism, machine, reconcile, run_units
from fullcount.engine.processes import POOL
from fullcount.errors import InputError, notify, quote, refuse
from fullcount.readers.readings import unused_indexes
from fullcount.training import parameters
from fullcount.training.automatic import Automatic
from fullcount.training.class_names import with_raw_spelling
from fullcount.training.defaults import held_share, label_unit
from fullcount.training.evaluation import evaluate
from fullcount.training.explanation import describe_columns
from fullcount.training.features import FeatureSet, choose_features
from fullcount.training.growth import PAGES_FOLDER, Growth
from fullcount.training.job import TreeJob
from fullcount.training.model import TreeModel, has_same_vocabularies
from fullcount.training.schedule import check_disk
from fullcount.training.spool import Spool, SpoolUnit, row_bytes, spool_unit
from fullcount.training.target import settle_target

EVAL_PREDICTIONS = "eval_predictions.parquet"
# Where `early_stopping` or `params` is set, and `trees` is not.
_USUAL_ROUNDS = 100


def train_trees(job: TreeJob, parallelism: Parallelism) -> tuple[Ledger, dict[str, Any]]:
    """Returns the ledger of the train and eval rows, and the report saved as metrics.json."""
    options = job.options
    refuse("Trainer", options.problems())
    named = [options.label, options.weight, *options.exclude]
    indexes = [] if job.transform_graph else unused_indexes(job.readings or {}, named)
    feature_set = choose_features(job.schema, job.train[0].schema, options, indexes)
    parameters.try_out(options, feature_set)
    ledger, spools = _spool(job, feature_set, parallelism)
    train, _, evaluation = spools
    POOL.dismiss()
    machine.resident_memory()  # Hands back what decoding used.
    with parameters.blamed_on_params(options.params):
        booster, report = _grow(job, feature_set, spools, parallelism)
    booster.set_param({"nthread": parallelism.worker_count})
    target = with_raw_spelling(train.target, job.transform_graph)
    model = TreeModel(booster, feature_set, target, job.readings, job.skips_filters, job.derivation)
    metrics = evaluate(model, evaluation, job.run_dir / EVAL_PREDICTIONS)
    if not metrics:
        notify("There are no labelled eval rows, so the model has no metrics.")
    elif model.target.classes and "auc" not in metrics:
        notify("The eval rows are all of one class, so AUC is undefined.")
    report = {"metrics": metrics, **report, "importances": model.importances()}
    explained = max(spools, key=lambda rows: rows.rows)
    report |= describe_columns(model, explained, job.sources, job.transform_graph)
    model.save(job.model_dir, report, job.transform_graph)
    return ledger, report


def _spool(
    job: TreeJob, feature_set: FeatureSet, parallelism: Parallelism
) -> tuple[Ledger, tuple[Spool, Spool, Spool]]:
    """The rows to train on, those held out of them, and the eval rows."""
    train = [(dataset, inner) for dataset in job.train for inner in dataset.units]
    held_out = [(dataset, inner) for dataset in job.evaluation for inner in dataset.units]
    units = [
        SpoolUnit(f"{i:06d}", inner.source, inner.size, inner.rows, dataset, inner, i < len(train))
        for i, (dataset, inner) in enumerate(train + held_out)
    ]
    if job.options.is_automatic:
        units[: len(train)] = _holding_out(units[: len(train)], job)
    (folder := job.work_dir).mkdir(parents=True, exist_ok=True)
    known_rows = sum(unit.rows or 0 for unit in units)
    # An interrupted run leaves copied rows, which still serve, and XGBoost's pages, which do not.
    shutil.rmtree(job.work_dir / PAGES_FOLDER, ignore_errors=True)
    copied = sum(path.stat().st_size for path in job.work_dir.iterdir() if path.is_file())
    needed = known_rows * row_bytes(feature_set.width) - copied
    check_disk(job.work_dir, needed, "a float32 copy of the rows")
    write = partial(spool_unit, feature_set=feature_set, options=job.options, folder=folder)
    receipts = run_units(write, units, parallelism, folder, label="Reading examples", resume="")
    ledger = reconcile(units, receipts)
    files, held = zip(*(receipt.value for receipt in receipts), strict=True)
    splits = files[: len(train)], files[len(train) :]
    if not any(receipt.rows_out for receipt in receipts[: len(train)]):
        rows = sum(receipt.rows_in for receipt in receipts[: len(train)])
        raise InputError(
            f"None of the {rows:,} training rows has a value for label {quote(job.options.label)}"
            f"{' and a weight' if job.options.weight else ''}. Check the label and the splits."
        )
    labels = [[file.labels for file in split] for split in splits]
    target = settle_target(labels[0], labels[1], job.options)
    if job.base_model and not target.classes:  # Its trees fix what is added to them.
        target = replace(target, offset=TreeModel.load(job.base_model).target.offset)
    spool = partial(Spool, width=feature_set.width, target=target)
    return ledger, (spool(splits[0]), spool([own for own in held if own.blocks]), spool(splits[1]))


def _holding_out(units: list[SpoolUnit], job: TreeJob) -> list[SpoolUnit]:
    rows = [unit.rows or 0 for unit in units]
    if job.latest:
        firsts = accumulate(rows, initial=0)
        return [replace(u, latest=(job.latest, at)) for u, at in zip(units, firsts, strict=False)]
    return [replace(unit, held_share=held_share(sum(rows))) for unit in units]


def _grow(
    job: TreeJob,
    feature_set: FeatureSet,
    spools: tuple[Spool, Spool, Spool],
    parallelism: Parallelism,
) -> tuple[xgboost.Booster, dict[str, Any]]:
    options, (train, held, evaluation) = job.options, spools
    if options.is_automatic and not (options.params or job.base_model or train.target.classes):
        readers = [file.labels for file in train.files]
        unit = label_unit(min(own.lowest for own in readers), max(own.highest for own in readers))
        train, held = replace(train, unit=unit), replace(held, unit=unit)
    params = parameters.complete(options, train + held, parallelism.worker_count)
    if (base := _base_booster(job, feature_set, train)) is not None:
        params.pop("base_score", None)
    if options.is_automatic:
        automatic = Automatic(job, feature_set, train, held, params, base, parallelism)
        grown, chosen = automatic.grow(), automatic.report
    elif options.early_stopping and not evaluation.rows:
        raise InputError("early_stopping needs labelled eval rows, and there are none.")
    else:
        growth, chosen = Growth(job, feature_set, train, parallelism), {}
        rounds = options.trees or _USUAL_ROUNDS
        grown = growth.run(params, rounds, options.early_stopping, evaluation, base)
    report = {
        "task": train.target.task,
        "method": grown.schedule.method,
        "windows": grown.schedule.windows,
        "trees": grown.booster.num_boosted_rounds(),
        "train_rows": train.rows + held.rows,
        "train_rows_used": grown.rows_used,
        "eval_rows": evaluation.rows,
        "learning_curve": grown.curve,
    }
    return grown.booster, report | chosen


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
