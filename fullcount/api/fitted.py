"""The model that `fit` returns."""

import copy
import os
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from fullcount.api.keywords import INPUT, change_paths, sources
from fullcount.api.notebook import framed
from fullcount.errors import InputError, quote, require_known
from fullcount.model.predictor import Predictor
from fullcount.model.tree_model import MODEL_FILES, SIGNATURE_FILE, training_report
from fullcount.pipeline.config_file import resolved
from fullcount.storage.files import Scratch, copy_tree, result_path, temporary_name
from fullcount.storage.outputs import PAGE, SAVED_CONFIG, SAVED_CONFIG_HEADER, output_file
from fullcount.storage.paths import StrPath, output_path

MODEL_FOLDER = "model"


class Training(NamedTuple):
    """The config that was run, its summary and its report.

    `frames` are those of the config's paths that stand for data frames.
    """

    settings: dict[str, Any]
    summary: dict[str, Any]
    page: str
    frames: Collection[str]


class Model(Predictor):
    """A Predictor that knows how it was trained. A notebook shows it as its report.

    Its files, and a copy of the frames that it was given, lie in a temporary folder for as long as
    it lives. Its pickle holds no training rows, but does hold tables with `embed`.

    Attributes:
        summary: What `fullcount run --json` prints.
        metrics, constant: The model's metrics on the eval rows, and those of a constant.
        importances: Each column's share of the trees' gain, largest first.
    """

    def __init__(self, scratch: Scratch, training: Training) -> None:
        super().__init__(scratch.path / MODEL_FOLDER)
        self._home, self._training = scratch, training
        self.summary, report = training.summary, training_report(self.folder)
        judged = self.summary.get("evaluation") or self.summary
        self.metrics: dict[str, float] = judged["metrics"]
        self.constant: dict[str, float] = judged["constant"]
        self.importances: dict[str, float] = report["column_importances"]

    def save(self, folder: StrPath) -> None:
        """Writes the model for `Predictor`, `predict` and `serve`. It replaces an earlier one."""
        target = output_path(folder).resolve()
        present = {path.name for path in target.glob("*")}
        if target.is_file() or (present and not {SIGNATURE_FILE} <= present <= MODEL_FILES):
            raise InputError(f"{target} holds something other than a model. Name a new folder.")
        if target == Path.cwd():
            raise InputError(f"{target} is the working directory. Name a folder inside it.")
        new, old = temporary_name(target), temporary_name(target)
        copy_tree(self.folder, new, shutil.copyfile)
        if target.exists():
            target.rename(old)
        new.rename(target)
        shutil.rmtree(old, ignore_errors=True)

    def save_report(self, path: StrPath) -> None:
        output_file(path := output_path(path), PAGE)
        with result_path(path) as temporary:
            temporary.write_text(self._training.page, encoding="utf-8")

    def save_config(self, path: StrPath, paths: Mapping[str, StrPath] | None = None) -> None:
        """Writes the YAML with which `fullcount run` trains this model again.

        Args:
            paths: Where the job is to read `input`, or a table by its name. Any other data frame
                is written as Parquet into a folder beside the config.
        """
        path, settings = output_path(path).absolute(), copy.deepcopy(self._training.settings)
        output_file(path, SAVED_CONFIG)
        sections = [(name or INPUT, table) for name, table in sources(settings) if "path" in table]
        by_name, moved = dict(sections), dict[str, str]()
        for name, given in (paths or {}).items():
            require_known(name, by_name, "paths: the model has no table {}")
            moved[by_name[name]["path"]] = resolved(Path.cwd(), os.fspath(given))
        for name, section in sections:
            if (source := section["path"]) in self._training.frames:
                section.pop("embed", None)  # The job's models read the files as they are then.
                if source not in moved:
                    moved[source] = str(path.with_name(f"{path.stem}-data") / f"{name}.parquet")
                    self._copy_frame(name, Path(source), Path(moved[source]), path.exists())
            section["path"] = moved.get(source, source)
        # A config's paths start from its own folder.
        change_paths(settings, lambda named: named.removeprefix(f"{path.parent}/"))
        text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
        with result_path(path) as temporary:
            temporary.write_text(f"{SAVED_CONFIG_HEADER}\n{text}", encoding="utf-8")

    def _copy_frame(self, name: str, source: Path, target: Path, may_replace: bool) -> None:
        if not source.is_relative_to(self._home.path):
            raise InputError(f"A pickle keeps no training rows. Give `paths` for {quote(name)}.")
        if target.exists() and not may_replace:
            raise InputError(
                f"{target} exists and belongs to no saved config, so it is not replaced. Give the "
                "config another name, or remove this file."
            )
        with result_path(target) as temporary:
            shutil.copyfile(source, temporary)

    def _repr_html_(self) -> str:
        return framed(self._training.page)

    def __repr__(self) -> str:
        target, shown = self.model.target, list(self.metrics.items())[:3]
        figures = "".join(f", {name} {value:.4g}" for name, value in shown)
        return f"<fullcount.Model: {target.task} of {target.label!r}{figures}>"

    def __reduce__(self) -> tuple[Any, ...]:
        paths = (path for path in self.folder.rglob("*") if path.is_file())
        files = {f"{MODEL_FOLDER}/{p.relative_to(self.folder)}": p.read_bytes() for p in paths}
        return _unpickled, (files, self._training)


def _unpickled(files: Mapping[str, bytes], training: Training) -> Model:
    return Model(Scratch.holding(files), training)
