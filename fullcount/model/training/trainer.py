"""Trains gradient-boosted trees: chooses the features, loads the rows, grows, scores and saves."""

import math
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pyarrow as pa
import xgboost
from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount.data.column_formats import UNNAMED_INDEX, ColumnFormats
from fullcount.engine import Ledger, Parallelism
from fullcount.engine import parallelism as machine
from fullcount.engine.kernels.columns import value_type
from fullcount.engine.processes import POOL
from fullcount.errors import InputError, listing, notify, quote, refuse, require_known
from fullcount.features.columns import is_number
from fullcount.features.encodings import Number
from fullcount.features.identifiers import unnamed_indexes
from fullcount.features.plan import Plan
from fullcount.features.profiles import Profile, profiled_scores
from fullcount.model.explanation import describe_columns, describe_tables
from fullcount.model.histogram_trees.losses import loss_of
from fullcount.model.inputs import Feature, FeatureSet
from fullcount.model.leaks import find_leaks
from fullcount.model.options import QUANTILE_OBJECTIVES, TreeOptions
from fullcount.model.target import Target, check_task
from fullcount.model.training import matrices
from fullcount.model.training.automatic import ModelSelection
from fullcount.model.training.calibration import HeldOut, fit_bounds, fit_decision, quantile_of
from fullcount.model.training.class_names import with_raw_class_names
from fullcount.model.training.constraints import (
    about_the_prediction,
    by_feature,
    note_weighted_class,
    require_clear_positive,
)
from fullcount.model.training.growth import PAGES_FOLDER, Grower, GrownModel
from fullcount.model.training.job import DEFAULT_ROUNDS, TreeJob
from fullcount.model.training.loading import LoadedSplits, Loader
from fullcount.model.training.refit import JUDGED_KEYS, grow_again
from fullcount.model.training.row_copy import RowCopy
from fullcount.model.training.scaling import label_scale_for, weight_scale_for
from fullcount.model.training.stand_ins import with_stand_ins
from fullcount.model.tree_inference import Trees, refuse_overflow
from fullcount.model.tree_model import TreeModel, has_same_vocabularies, training_report
from fullcount.statistics.files import is_in_use
from fullcount.storage.files import copy_tree, link_or_copy
from fullcount.storage.layout import JUDGED_FOLDER, graph_in, plan_in, serving_folder

_PROFILED_ROWS, _PROFILED_CELLS = 8192, 2**22


def train_trees(
    job: TreeJob,
    parallelism: Parallelism,
    score_eval: Callable[[TreeModel, RowCopy, TreeJob, Parallelism], dict[str, Any]],
) -> tuple[Ledger, dict[str, Any]]:
    """Returns the ledger of the train and eval rows, and the report saved as metrics.json.

    `score_eval` gives the metrics. It is passed in because `evaluation` lies above this package.
    """
    options = job.options
    refuse("Trainer", options.problems())
    named = [options.label, options.weight, *options.exclude]
    indexes = [] if job.transform_graph else unnamed_indexes(job.formats or {}, named)
    stored = None if job.encoders else job.train[0].schema
    options, copies_of_constrained = by_feature(options, job.sources, plan_in(job.transform_graph))
    job, unused = replace(job, options=options), [*indexes, *copies_of_constrained]
    feature_set = choose_features(job.schema, stored, options, unused)
    directions = matrices.check_params(options, feature_set)
    shutil.rmtree(job.work_dir / PAGES_FOLDER, ignore_errors=True)  # XGBoost cannot use old ones.
    ledger, copies = Loader(job, feature_set, parallelism).read()
    train, holdout, evaluation = copies
    whole, target = train + holdout, with_raw_class_names(train.target, job.transform_graph)
    check_task(options, target)
    judged = job.judged_model and TreeModel.load(job.judged_model).target
    if judged and len(target.classes) > 2:  # The later rows may have brought a third class.
        options = replace(options, positive=None)
    class_rows = whole.class_totals[1] if target.classes else np.empty(0)
    target = target.with_positive(class_rows, options.positive)
    if judged and judged.classes == target.classes:
        target = replace(target, positive=judged.positive)
    else:
        require_clear_positive(options, target, class_rows)
    note_weighted_class(options, target)
    job = replace(job, options=about_the_prediction(job.options, directions, target))
    POOL.dismiss()
    machine.resident_memory()  # Returns the memory that decoding used to the system.
    with matrices.blamed_on_params(options.params):
        base = _base_booster(job, feature_set, train)
        first_round = 0 if base is None else base.num_boosted_rounds()
        grown, held_out, report = _grow(job, feature_set, copies, base, parallelism)
    if held_out:
        refuse_overflow(held_out.scores)
    outputs = [*feature_set.columns, options.label, *filter(None, [options.weight])]
    plan = Plan.load(folder, outputs) if (folder := plan_in(job.transform_graph)) else None
    document = with_stand_ins(grown.forest, first_round, whole, grown.has_gaps, feature_set, plan)
    trees, formats = Trees(document, parallelism.worker_count), _used_formats(job.formats, plan)
    target = _with_constants(target, whole, options).typed_as((formats or {}).get(target.label))
    bounds = None
    if options.decision:
        decision = judged.decision if judged else None
        decision = decision or fit_decision(options.decision, held_out, target.positive, trees)
        target = replace(target, decision=decision)
    elif options.interval:
        lowest = min(file.labels.lowest for file in whole.files)
        bounds = fit_bounds(
            held_out,
            trees,
            options,
            feature_set,
            -target.offset if lowest >= 0 else None,
            parallelism.worker_count,
            lambda spread: with_stand_ins(spread, 0, whole, grown.has_gaps, feature_set, plan),
        )
        target = replace(target, interval=options.interval)
    kept = formats, job.skips_filters, job.derivation, options.weight, job.label_care, job.join
    model = TreeModel(trees, feature_set, target, *kept, bounds)
    scores = score_eval(model, evaluation, job, parallelism)
    if job.judged_model:
        copy_tree(serving_folder(job.judged_model), job.model_dir / JUDGED_FOLDER, link_or_copy)
    elif not (metrics := scores["metrics"]):
        notify("There are no labelled eval rows, so the model has no metrics.")
    elif model.target.classes and "auc" not in metrics:
        notify("The eval rows are all of one class, so AUC is undefined.")
    report = {**scores, **target.aims, **report, "importances": model.importances()}
    explained = max(copies, key=lambda rows: rows.rows)
    report |= describe_columns(model, explained, job.sources, plan, evaluation)
    report |= describe_tables(job.join, report["column_importances"]) if job.join else {}
    if job.judged_model:
        earlier = training_report(job.judged_model)
        report |= {key: earlier[key] for key in JUDGED_KEYS if key in earlier} | {"is_refit": True}
    else:
        report["leaks"] = find_leaks(model, explained, job.sources, report)
    _undo_ranks(report["effects"], plan)
    latest = next(rows for rows in (evaluation, holdout, train) if rows.rows or rows is train)
    data = _described_rows(job, model, latest, report)
    model.save(job.model_dir, report | {"data": data}, plan, graph_in(job.transform_graph))
    return ledger, report


def _described_rows(
    job: TreeJob, model: TreeModel, rows: RowCopy, report: Mapping[str, Any]
) -> dict[str, Any]:
    """What `fullcount evaluate` compares new rows with. The predictions are those of `rows`."""
    target, used = model.target, report["column_importances"]
    count = min(_PROFILED_ROWS, _PROFILED_CELLS // (rows.width + len(target.classes)))
    scores = model.for_metrics(model.score(rows.loaded(count).features))
    predictions = asdict(Profile.of(profiled_scores(scores, target.classes, target.positive)))
    profiles = {name: profile for name, profile in job.profiles.items() if name in used}
    return {"selection": job.selection, "profiles": profiles, "predictions": predictions}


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


def _undo_ranks(effects: Sequence[Mapping[str, Any]], plan: Plan | None) -> None:
    """Gives the ranges of a ranked feature in its column's own numbers."""
    numbers = (e for e in (plan.encodings if plan else ()) if isinstance(e, Number))
    rankings = {e.name: e.ranking for e in numbers if replace(e, ranking=None).is_plain}
    for effect in effects:
        if ranking := rankings.get(effect["feature"]):
            for group in effect["groups"]:
                group |= {
                    end: ranking.inverse(group[end]) for end in ("from", "to") if end in group
                }


def _used_formats(formats: ColumnFormats | None, plan: Plan | None) -> ColumnFormats | None:
    """A model says nothing about a column that it ignores."""
    if not (formats and plan):
        return formats
    used = set(plan.derivation.behind(plan.columns))
    return {name: column_format for name, column_format in formats.items() if name in used}


def _grow(
    job: TreeJob,
    feature_set: FeatureSet,
    copies: LoadedSplits,
    base: xgboost.Booster | None,
    parallelism: Parallelism,
) -> tuple[GrownModel, HeldOut | None, dict[str, Any]]:
    options, (train, holdout, evaluation) = job.options, copies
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


def choose_features(
    schema: schema_pb2.Schema | None,
    stored: pa.Schema | None,
    options: TreeOptions,
    unused: Sequence[str] = (),
) -> FeatureSet:
    """Every column but the label, the weight and those excluded, in order of name.

    Args:
        schema: Gives shapes and says which integers are categories.
        stored: The files' own schema, which TFRecord lacks.
        unused: Further columns to leave out.
    """
    if schema is not None:
        columns = {f.name: _from_schema(f, options) for f in schema.feature if is_in_use(f)}
        present = columns if stored is None else set(stored.names)
        if absent := [name for name in columns if name not in present]:
            raise InputError(
                f"The examples lack {listing(absent)}, which the schema lists. With a "
                "transform_graph, give the Trainer that Transform's `transformed_examples`."
            )
    elif stored is not None:
        columns = {field.name: _from_field(field) for field in stored}
    else:
        raise InputError(
            "TFRecord files do not list their columns. Give the Trainer `schema` or "
            "`transform_graph`."
        )
    named = [("label", options.label), ("weight", options.weight)]
    for key, name in named + [("exclude", name) for name in options.exclude]:
        if name is not None and not UNNAMED_INDEX.fullmatch(name):
            require_known(name, columns, f"Trainer {key}: the examples have no column {{}}")
    names = sorted(columns.keys() - {options.label, options.weight, *options.exclude, *unused})
    if options.weight:
        notify(f"{quote(options.weight)} weighs the rows, and so is not a feature.")
    if unusable := [name for name in names if columns[name] is None]:
        raise InputError(
            f"Trees need numbers, which {listing(unusable)} do not hold. Index text with "
            "tft.compute_and_apply_vocabulary in Transform, or list these under `exclude`."
        )
    if not names:
        raise InputError(f"No column is left to predict {quote(options.label)} from.")
    return FeatureSet(tuple(feature for name in names if (feature := columns[name])))


def outputs_named(names: Sequence[str], sources: Mapping[str, Sequence[str]]) -> list[str]:
    """Replaces each raw column's name with those of the plan's outputs that read it."""
    return [
        output
        for name in names
        for output in [source for source, read in sources.items() if name in read] or [name]
    ]


def _from_schema(feature: schema_pb2.Feature, options: TreeOptions) -> Feature | None:
    if feature.type not in (schema_pb2.INT, schema_pb2.FLOAT):
        return None
    width = math.prod(dimension.size for dimension in feature.shape.dim)
    domain = feature.int_domain
    is_index = domain.is_categorical and domain.HasField("max") and domain.min >= -1
    if is_index and 0 <= domain.max < options.max_categories:
        return Feature(feature.name, width, domain.max + 1)
    return Feature(feature.name, width)


def _from_field(field: pa.Field) -> Feature | None:
    if not is_number(value_type(field.type)):
        return None
    return Feature(field.name, getattr(field.type, "list_size", 1))
