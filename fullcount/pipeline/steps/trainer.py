"""Trainer: gradient-boosted trees, or a user's run_fn."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from fullcount.data.column_formats import differing, from_stored
from fullcount.data.examples import Examples, open_examples
from fullcount.data.folds import GROUPS_FILE, Folding, stored_groups, write_groups
from fullcount.data.manifest import read_manifest, write_manifest
from fullcount.data.readers.dataset import Chain, Dataset
from fullcount.engine import Ledger
from fullcount.engine.ledger import FILTERED
from fullcount.engine.processes import POOL, call_in_fresh_process
from fullcount.errors import InputError, notify
from fullcount.imports import require_extra
from fullcount.model.options import TreeOptions
from fullcount.pipeline.artifact import MODEL_DIGEST_KEY
from fullcount.pipeline.settings import TrainerSettings
from fullcount.pipeline.step import Execution
from fullcount.statistics.files import graph_schema, read_schema
from fullcount.storage.digests import digest_of, folder_digests
from fullcount.storage.files import atomic_path
from fullcount.storage.layout import (
    FOLDS_FOLDER,
    SERVING_FOLDER,
    only_file,
    plan_in,
    split_folder,
)

if TYPE_CHECKING:
    from fullcount.features.encoder import Encoder
    from fullcount.model.training.job import RowGroups

_ROLES = ("train", "eval")
_Split = tuple[Examples, str]


def trainer(settings: TrainerSettings, execution: Execution) -> None:
    ledger, details = (_call_run_fn if settings.modules() else _train_trees)(settings, execution)
    (model,) = execution.outputs["model"]
    write_manifest(model.uri, ledger, details)
    if not settings.modules():
        files = folder_digests(Path(model.uri, SERVING_FOLDER))
        model.custom[MODEL_DIGEST_KEY] = digest_of(
            {name: None if Path(name).name == "metrics.json" else files[name] for name in files}
        )


def _train_trees(settings: TrainerSettings, execution: Execution) -> tuple[Ledger, dict[str, Any]]:
    from fullcount.data.related.plan import JoinPlan
    from fullcount.evaluation.eval_predictions import score_eval
    from fullcount.model.training.job import TreeJob
    from fullcount.model.training.trainer import train_trees

    graph, schema = map(execution.input_folder, ("transform_graph", "schema"))
    # Without a graph the model reads the examples' own columns.
    manifest = read_manifest(graph or execution.inputs["examples"][-1].uri)
    details = manifest.details if manifest else {}
    # A version 1 manifest lacks the key, and is let through.
    cannot_skip = details.get("skips_filters") is False
    if manifest and cannot_skip and FILTERED in manifest.ledger.total.rows_dropped:
        raise InputError(
            "The preprocessing_fn removes rows in a way that scoring cannot skip, so the model "
            "could not be used. Filter each output with tf.boolean_mask, or filter the input."
        )
    options, formats = _options(settings, execution, details), from_stored(details.get("readings"))
    train = _splits(settings, execution, "train")
    evaluation = _splits(settings, execution, "eval", optional=True)
    if not (encoders := _encoders(train, evaluation, graph, details)):
        _check_against_graph(train[0][0], graph)

    def dataset_of(split: _Split) -> Dataset:
        examples, name = split
        if not encoders:
            return examples.dataset(name)
        return examples.dataset(name).read_as(differing(formats or {}, examples.formats or {}))

    job = TreeJob(
        train=list(map(dataset_of, train)),
        evaluation=list(map(dataset_of, evaluation)),
        encoders=encoders,
        options=options,
        model_dir=Path(execution.outputs["model"][0].uri, SERVING_FOLDER),
        run_dir=Path(execution.outputs["model_run"][0].uri),
        work_dir=execution.work_dir,
        schema=graph_schema(graph, raw=False) if graph else schema and read_schema(schema),
        transform_graph=graph,
        base_model=execution.input_folder("base_model"),
        formats=formats,
        skips_filters=bool(details.get("skips_filters")),
        derivation=details.get("derivation"),
        label_care=details.get("label_care"),
        groups=_groups(train, execution) if options.holds_out else None,
        sources=details.get("output_sources") or {},
        judged_model=execution.input_folder("judged_model"),
        profiles=details.get("profiles") or {},
        selection=details.get("selection") or {},
        join=JoinPlan.from_stored(details["join"]) if details.get("join") else None,
    )
    return train_trees(job, execution.parallelism, score_eval)


def _options(
    settings: TrainerSettings, execution: Execution, details: Mapping[str, Any]
) -> TreeOptions:
    """The settings, completed from the inputs. They name a plan's outputs in place of columns."""
    from fullcount.features.resolve import unused_columns
    from fullcount.model.training.constraints import without_idle_constraints
    from fullcount.model.training.feature_columns import outputs_named
    from fullcount.model.tree_model import training_report

    options = settings.options
    if tuned := execution.input_folder("hyperparameters"):
        values = json.loads(only_file(tuned).read_text())
        options = replace(options, params={**options.params, **values.get("values", values)})
    if judged := execution.input_folder("judged_model"):
        options = replace(options, task=training_report(judged)["task"])
    if unused := unused_columns(details).keys() - {options.label, *options.exclude}:
        options = replace(options, exclude=[*options.exclude, *sorted(unused)])
    if not plan_in(execution.input_folder("transform_graph")):
        return options
    sources = details["output_sources"]
    known = {*sources, *chain.from_iterable(sources.values())}

    def is_left_out(name: str) -> bool:
        """A refit's plan does not list what the judged one left out."""
        return name not in known if judged else name in details.get("left_out", ())

    excluded = outputs_named([name for name in options.exclude if not is_left_out(name)], sources)
    return without_idle_constraints(replace(options, exclude=excluded), is_left_out)


def _encoders(
    train: Sequence[_Split],
    evaluation: Sequence[_Split],
    graph: Path | None,
    details: Mapping[str, Any],
) -> "list[Encoder]":
    """One for each split, if the examples are raw and the graph's plan is to encode them."""
    from fullcount.features.encoder import Encoder
    from fullcount.features.plan import Plan

    is_raw = "fitted_to" in details and not train[0][0].details.get("is_transformed")
    if not (graph and is_raw and (folder := plan_in(graph))):
        return []
    plan = Plan.load(folder, derives=False)
    plain, folded = Encoder(plan), Encoder(plan, graph / FOLDS_FOLDER, _folding(train))
    return [
        folded if examples.identity(name) in details["fitted_to"] else plain
        for examples, name in (*train, *evaluation)
    ]


def _check_against_graph(examples: Examples, graph: Path | None) -> None:
    """The model applies the graph to new rows, so the examples must have been through it too."""
    if examples.details.get("is_transformed") and not graph:
        notify(
            "These examples are transformed, and the Trainer has no `transform_graph`. Its model "
            "takes only rows that are transformed already."
        )
    if graph and examples.formats:
        raw = {feature.name for feature in graph_schema(graph, raw=True).feature}
        if raw <= examples.formats.keys():
            raise InputError(
                "Trainer examples: these are raw. Give Transform's `transformed_examples`."
            )


def _groups(splits: Sequence[_Split], execution: Execution) -> "RowGroups | None":
    """Each training row's group, unless the rows were split at random."""
    from fullcount.model.training.job import RowGroups

    folding, path = _folding(splits), execution.work_dir / GROUPS_FILE
    if folding.columns:
        train = Chain([examples.dataset(name) for examples, name in splits])
        write_groups(folding, train, path, execution.parallelism, execution.work_dir / "folds")
        return RowGroups(path, bool(folding.time))
    stored = [stored_groups(e.uri, e.details) for e, name in splits if name == "train"]
    kinds = {groups and groups[0] for groups in stored}
    if len(stored) < len(splits) or kinds not in ({"time"}, {"key"}):
        return None
    with atomic_path(path) as temporary:
        temporary.write_bytes(b"".join(groups[1] for groups in stored if groups))
    return RowGroups(path, kinds == {"time"})


def _folding(splits: Sequence[_Split]) -> Folding:
    """Periods are those of the last span's train split, and fit no other split."""
    folding = Folding.of(splits[-1][0].details)
    return Folding() if folding.time and any(name != "train" for _, name in splits) else folding


def _call_run_fn(settings: TrainerSettings, execution: Execution) -> tuple[Ledger, dict[str, Any]]:
    require_extra("tfx", "A run_fn")
    from fullcount.tensorflow.run_fn import call_run_fn

    POOL.dismiss()
    datasets = None
    if all(examples.is_table for examples in execution.inputs["examples"]):
        splits = {role: _splits(settings, execution, role) for role in _ROLES}
        datasets = {
            role: [examples.dataset(name) for examples, name in splits[role]] for role in _ROLES
        }
    fn_args = settings.stock_fn_args() if settings.stock_fn_args else _fn_args(settings, execution)
    (module,), function = settings.modules(), (settings.run_fn or "run_fn").rpartition(".")[2]
    label = settings.options.label or None
    call = partial(call_run_fn, module, function, fn_args, datasets, label, execution.parallelism)
    # TensorFlow joins a cluster only before its first operation, and Transform may have run.
    return call_in_fresh_process(call, os.environ) if settings.is_distributed() else call()


def _fn_args(settings: TrainerSettings, execution: Execution) -> Any:
    """The fields of TFX's FnArgs, for the inputs that a config gives."""
    (examples,), (model,) = execution.inputs["examples"], execution.outputs["model"]
    schema = str(only_file(execution.inputs["schema"][0].uri))
    graph = execution.inputs["transform_graph"][0].uri
    return SimpleNamespace(
        **{f"{role}_files": [f"{split_folder(examples.uri, role)}/*"] for role in _ROLES},
        **dict.fromkeys(["schema_path", "schema_file"], schema),
        **dict.fromkeys(["transform_graph_path", "transform_output"], graph),
        **dict.fromkeys(["working_dir", "base_model", "hyperparameters", "data_accessor"]),
        train_steps=settings.train_args.get("num_steps"),
        eval_steps=settings.eval_args.get("num_steps"),
        serving_model_dir=os.path.join(model.uri, SERVING_FOLDER),
        eval_model_dir=os.path.join(model.uri, "Format-TFMA"),
        model_run_dir=execution.outputs["model_run"][0].uri,
        custom_config=settings.custom_config,
    )


def _splits(
    settings: TrainerSettings, execution: Execution, role: str, optional: bool = False
) -> list[_Split]:
    """The splits named in the role's arguments, or else the one named after the role."""
    splits = getattr(settings, f"{role}_args").get("splits")
    artifacts = [open_examples(artifact.uri) for artifact in execution.inputs["examples"]]
    if optional and not splits:
        artifacts = [examples for examples in artifacts if role in examples.splits]
    return [(examples, split) for split in splits or [role] for examples in artifacts]
