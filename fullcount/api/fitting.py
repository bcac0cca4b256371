"""`fullcount.fit`."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fullcount.api.fitted import MODEL_FOLDER, Model, Training
from fullcount.api.keywords import change_paths, settings_of, states_a_split
from fullcount.api.running import run_loaded
from fullcount.cli.sample import holds_few_counts, take_sample
from fullcount.cli.split_choice import SplitChoice, split_for
from fullcount.data.ingest.time_split import MISSING_TIME
from fullcount.errors import InputError, each_notice_once, files_named, notify, quote
from fullcount.model.options import TreeOptions
from fullcount.model.publishing import local_model
from fullcount.pipeline.config import Config
from fullcount.pipeline.config_file import load_config, resolved
from fullcount.pipeline.run import Request
from fullcount.pipeline.step import REFIT
from fullcount.storage.files import Scratch, copy_tree, link_or_copy, work_area
from fullcount.storage.layout import serving_folder
from fullcount.storage.locations import read_file
from fullcount.storage.paths import location_of


def fit(data: Any = None, label: str | None = None, **config: Any) -> Model:
    """Trains and judges a model, as `fullcount run` does with the same config.

    Unless the config says how to split the rows, they are split as `fullcount init` would propose.
    A label of small counts is a regression, as it is there.

    Args:
        data: A pandas or Polars DataFrame, an Arrow table, or a path. With an `outcome`, it is
            that table's events.
        label: The column to predict.
        **config: The config's keys, such as `features` or `trainer`. A key of `trainer`, `input`,
            `examples`, `evaluation` or `parallelism` may also stand alone, as in `trees=50`. A
            table's `path` may be a data frame. Files are kept only with `output`.
    """
    return fit_model(data, config if label is None else {**config, "label": label})


def fit_model(data: Any, keywords: Mapping[str, Any], is_judged: bool = True) -> Model:
    """Unless it `is_judged`, the model learns from all rows, and has no metrics."""
    scratch = Scratch()
    try:
        settings, subjects = settings_of(data, keywords, scratch.path / "frames")
        is_temporary = "output" not in settings
        with work_area() as work_dir, files_named(subjects), each_notice_once():
            if "module_file" in settings["trainer"]:
                raise InputError("fit trains trees. For a trainer.module_file, use fullcount.run.")
            settings |= {"evaluation": settings.get("evaluation", {})} if is_judged else {}
            output = work_dir if is_temporary else None
            config = load_config(settings, output, needs_input=True)
            if not is_judged:
                config = replace(config, splits={"train": 1})
            elif _with_guesses(settings, config):
                config = load_config(settings, output)
            summary = run_loaded(config, Request(is_temporary=is_temporary))
            _note_undated(summary, config)
            trainer = (
                summary["components"].get(REFIT + "Trainer") or summary["components"]["Trainer"]
            )
            folder = serving_folder(local_model(trainer["artifacts"]["model"]))
            copy_tree(folder, scratch.path / MODEL_FOLDER, link_or_copy)
            page = (read_file(location_of(summary["report"])) or b"").decode()
        if is_temporary:
            del summary["report"]
        change_paths(settings, partial(resolved, Path.cwd()))  # The working folder may change.
        return Model(scratch, Training(settings, summary, page, set(subjects)))
    except BaseException:
        scratch.remove()  # A notebook keeps the traceback, and so would keep this folder.
        raise


def _with_guesses(settings: dict[str, Any], config: Config) -> bool:
    """Adds the split and the task that `init` would, and says whether there were any."""
    chooses_split = not (states_a_split(settings) or config.examples.split_by_time)
    trees = TreeOptions(**config.trees)
    chooses_task = not (trees.stated_task or trees.decision) and trees.positive is None
    if not config.ingest.shares or config.outcome or not (chooses_split or chooses_task):
        return False
    sample = take_sample(config.input.path, config.input.options)
    sql = sample.compiled(config.ingest, config.input.options)
    sample = replace(sample, rows=sql(sample.rows))
    if trees.label not in sample.names or not len(sample.rows):
        return False  # The run names the fault.
    if split := chooses_split and split_for(config, sample, sql.derivation):
        _add_split(settings, config, split)
    if is_count := chooses_task and holds_few_counts(sample, trees.label):
        settings["trainer"]["task"] = "regression"
        notify(f"{quote(trees.label)} holds counts. For classes, pass task='classification'.")
    return bool(split or is_count)


def _add_split(settings: dict[str, Any], config: Config, split: SplitChoice) -> None:
    settings.setdefault("examples", {})[split.setting] = split.column
    if split.sql:
        settings["input"]["derive"] = {**config.ingest.derive, split.column: split.sql}
    notify(
        f"The rows are split by {split.description}, since {split.reason}. For a random "
        f"split, pass {split.setting}=None."
    )


def _note_undated(summary: Mapping[str, Any], config: Config) -> None:
    """A command prints its ledger, but `fit` may have chosen this time itself."""
    if rows := summary["components"]["ExampleGen"]["rows_dropped"].get(MISSING_TIME):
        notify(f"Left out {rows:,} rows that have no {quote(str(config.examples.split_by_time))}.")
