"""Trains gradient-boosted trees: chooses the features, loads the rows, grows, scores and saves."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import xgboost

from fullcount.data.column_formats import ColumnFormats
from fullcount.engine import Ledger, Parallelism
from fullcount.engine import parallelism as machine
from fullcount.engine.processes import POOL
from fullcount.errors import InputError, notify, refuse
from fullcount.features.identifiers import unnamed_indexes
from fullcount.features.plan import Plan
from fullcount.model.histogram_trees.curve import Replay
from fullcount.model.histogram_trees.losses import loss_of
from fullcount.model.inputs import FeatureSet
from fullcount.model.options import QUANTILE_OBJECTIVES, TreeOptions
from fullcount.model.target import Target, check_task
from fullcount.model.training import matrices
from fullcount.model.training.automatic import ModelSelection
from fullcount.model.training.boosting import Forest
from fullcount.model.training.calibration import HeldOut, fit_bounds, fit_decision, quantile_of
from fullcount.model.training.class_names import with_raw_class_names
from fullcount.model.training.constraints import (
    about_the_prediction,
    by_feature,
    note_weighted_class,
    require_clear_positive,
)
from fullcount.model.training.description import describe_model, describe_rows
from fullcount.model.training.feature_columns import choose_features
from fullcount.model.training.growth import PAGES_FOLDER, Grower, GrownModel
from fullcount.model.training.job import DEFAULT_ROUNDS, TreeJob
from fullcount.model.training.loading import LoadedSplits, Loader
from fullcount.model.training.refit import grow_again
from fullcount.model.training.row_copy import RowCopy
from fullcount.model.training.scaling import label_scale_for, weight_scale_for
from fullcount.model.training.stand_ins import with_stand_ins
from fullcount.model.tree_inference import Trees, refuse_overflow
from fullcount.model.tree_model import TreeModel, has_same_vocabularies, training_report
from fullcount.storage.files import copy_tree, link_or_copy
from fullcount.storage.layout import JUDGED_FOLDER, graph_in, plan_in, serving_folder

ScoreEval = Callable[[TreeModel, RowCopy, TreeJob, Parallelism], tuple[dict[str, Any], RowCopy]]


def train_trees(
    job: TreeJob, parallelism: Parallelism, score_eval: ScoreEval
) -> tuple[Ledger, dict[str, Any]]:
    """Returns the ledger of the train and eval rows, and the report saved as metrics.json.

    `score_eval` gives the metrics. It is passed in because `evaluation` lies above this package.
    """
    refuse("Trainer", job.options.problems())
    job, feature_set = _with_features(job)
    directions = matrices.check_params(job.options, feature_set)
    shutil.rmtree(job.work_dir / PAGES_FOLDER, ignore_errors=True)  # XGBoost cannot use old ones.
    ledger, splits = Loader(job, feature_set, parallelism).read()
    judged = TreeModel.load(job.judged_model).target if job.judged_model else None
    target = _target(job, splits.train + splits.holdout, judged)
    job = replace(job, options=about_the_prediction(job.options, directions, target))
    POOL.dismiss()
    machine.resident_memory()  # Returns the memory that decoding used to the system.

    outputs = [*feature_set.columns, job.options.label, *filter(None, [job.options.weight])]
    plan = Plan.load(folder, outputs) if (folder := plan_in(job.transform_graph)) else None
    model, training, replay = _fit(job, feature_set, target, judged, plan, splits, parallelism)
    scores, sample = score_eval(model, splits.evaluation, job, parallelism)
    splits = splits._replace(evaluation=sample)
    if replay and sample.rows and not training["learning_curve"]:
        training["learning_curve"] = replay(sample)
    if job.judged_model:
        copy_tree(serving_folder(job.judged_model), job.model_dir / JUDGED_FOLDER, link_or_copy)
    elif not scores["metrics"]:
        notify("There are no labelled eval rows, so the model has no metrics.")
    elif target.classes and "auc" not in scores["metrics"]:
        notify("The eval rows are all of one class, so AUC is undefined.")
    report = describe_model(model, job, splits, plan, scores | model.target.aims | training)
    data = describe_rows(model, job, splits, report)
    model.save(job.model_dir, report | {"data": data}, plan, graph_in(job.transform_graph))
    return ledger, report


def _with_features(job: TreeJob) -> tuple[TreeJob, FeatureSet]:
    """The features, and the job with its constraints on those."""
    named = [job.options.label, job.options.weight, *job.options.exclude]
    indexes = [] if job.transform_graph else unnamed_indexes(job.formats or {}, named)
    options, unconstrained = by_feature(job.options, job.sources, plan_in(job.transform_graph))
    stored = None if job.encoders else job.train[0].schema
    feature_set = choose_features(job.schema, stored, options, [*indexes, *unconstrained])
    return replace(job, options=options), feature_set


def _target(job: TreeJob, rows: RowCopy, judged: Target | None) -> Target:
    """That of the rows, with the raw label's classes and the positive one."""
    options, target = job.options, with_raw_class_names(rows.target, job.transform_graph)
    check_task(options, target)
    if judged and len(target.classes) > 2:  # The later rows may have brought a third class.
        options = replace(options, positive=None)
    class_rows = rows.class_totals[1] if target.classes else np.empty(0)
    target = target.with_positive(class_rows, options.positive)
    if judged and judged.classes == target.classes:
        target = replace(target, positive=judged.positive)
    else:
        require_clear_positive(options, target, class_rows)
    note_weighted_class(options, target)
    return target


def _fit(
    job: TreeJob,
    feature_set: FeatureSet,
    target: Target,
    judged: Target | None,
    plan: Plan | None,
    splits: LoadedSplits,
    parallelism: Parallelism,
) -> tuple[TreeModel, dict[str, Any], Replay | None]:
    """The model with any threshold or bounds, a report of how it was grown, and any replay."""
    options, whole, threads = job.options, splits.train + splits.holdout, parallelism.worker_count
    with matrices.blamed_on_params(options.params):
        base = _base_booster(job, feature_set, splits.train)
        first_round = 0 if base is None else base.num_boosted_rounds()
        grown, held_out, report = _grow(job, feature_set, splits, base, parallelism)
    if held_out:
        refuse_overflow(held_out.scores)

    def document_of(forest: Forest, first_round: int = 0) -> bytes:
        described = feature_set, plan, job.join.recencies if job.join else ()
        return with_stand_ins(forest, first_round, whole, grown.has_gaps, *described)

    trees, bounds = Trees(document_of(grown.forest, first_round), threads), None
    formats = _used_formats(job.formats, plan)
    target = _with_constants(target, whole, options).typed_as((formats or {}).get(target.label))
    if options.decision:
        decision = judged.decision if judged else None
        decision = decision or fit_decision(options.decision, held_out, target.positive, trees)
        target = replace(target, decision=decision)
    elif options.interval:
        floor = -target.offset if all(file.labels.lowest >= 0 for file in whole.files) else None
        bounds = fit_bounds(held_out, trees, options, feature_set, floor, threads, document_of)
        target = replace(target, interval=options.interval)
    kept = formats, job.skips_filters, job.derivation, options.weight, job.label_care, job.join
    return TreeModel(trees, feature_set, target, *kept, bounds), report, grown.replay


def _with_constants(target: Target, train: RowCopy, options: TreeOptions) -> Target:
    """With the best predictions that need no features."""
    target = replace(target, constant=train.constant)
    if options.params.get("objective") not in QUANTILE_OBJECTIVES:
        return target
    quantile, rows = (
        loss_of(options.params).parameter,
        train.loaded(matrices.sample_rows(train.width)),
    )
    label = quantile_of(rows.labels, rows.weights, quantile) + target.offset
    return replace(target, quantile=quantile, constant_quantile=label)


def _used_formats(formats: ColumnFormats | None, plan: Plan | None) -> ColumnFormats | None:
    """A model says nothing about a column that it ignores."""
    if not (formats and plan):
        return formats
    used = set(plan.derivation.behind(plan.columns))
    return {name: column_format for name, column_format in formats.items() if name in used}


def _grow(
    job: TreeJob,
    feature_set: FeatureSet,
    splits: LoadedSplits,
    base: xgboost.Booster | None,
    parallelism: Parallelism,
) -> tuple[GrownModel, HeldOut | None, dict[str, Any]]:
    options, (train, holdout, evaluation) = job.options, splits
    scale = weight_scale_for(train + holdout, options)
    train, holdout = replace(train, weight_scale=scale), replace(holdout, weight_scale=scale)
    if not (job.base_model or train.target.classes):
        scale = label_scale_for(train + holdout, options)
        train, holdout = replace(train, label_scale=scale), replace(holdout, label_scale=scale)
    params = matrices.complete_params(options, train + holdout, parallelism.worker_count)
    if base is not None:
        params.pop("base_score", None)
    held_out, chosen = None, dict[str, Any]()
    if job.judged_model:
        earlier = training_report(job.judged_model)
        # The judged model's bounds read other vocabularies, so they cannot be kept.
        if options.interval and train.rows and (latest := holdout.outside_the_gap).rows:
            grower = Grower(job, feature_set, train, parallelism)
            held_out = grower.held_out(grow_again(grower, earlier, params), latest)
        grown = grow_again(Grower(job, feature_set, train + holdout, parallelism), earlier, params)
        grown = grown.in_units_of(train.label_scale)
    elif options.holds_out:
        automatic = ModelSelection(job, feature_set, train, holdout, params, base, parallelism)
        grown, held_out, chosen = automatic.grow(), automatic.held_out, automatic.report
    else:
        grower = Grower(job, feature_set, train, parallelism)
        rounds = options.trees or DEFAULT_ROUNDS
        watched = replace(evaluation, label_scale=train.label_scale)
        grown = grower.run(params, rounds, None, watched, base).in_units_of(train.label_scale)
    report = {
        "task": train.target.task,
        "learner": "fullcount" if train.is_sample else "xgboost",
        "method": grown.method,
        "trees": grown.forest.rounds,
        "train_rows": train.all_rows + holdout.all_rows,
        "train_rows_used": grown.rows_used,
        "eval_rows": evaluation.all_rows,
        "learning_curve": grown.curve,
    }
    return grown, held_out, report | chosen


def _base_booster(job: TreeJob, feature_set: FeatureSet, train: RowCopy) -> xgboost.Booster | None:
    if job.base_model is None:
        return None
    base = TreeModel.load(job.base_model)
    for what, same in (
        ("features", base.feature_set == feature_set),
        (
            "label or classes",
            base.target == with_raw_class_names(train.target, job.transform_graph),
        ),
        ("vocabularies", has_same_vocabularies(job.base_model, job.transform_graph)),
    ):
        if not same:
            raise InputError(
                f"base_model {job.base_model} was trained with other {what}, so its trees do not "
                "fit these examples. Reuse its transform graph, or train without it."
            )
    return base.booster
