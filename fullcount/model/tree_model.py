"""A trained tree model and its folder: the booster, its features and classes, and the transform."""

import json
import shutil
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fullcount.data.column_formats import ColumnFormats, from_stored, stored_form
from fullcount.data.related.plan import JoinPlan
from fullcount.errors import InputError
from fullcount.features.plan import Plan
from fullcount.imports import has_extra, missing_extra
from fullcount.model.bounds import Bounds
from fullcount.model.inputs import Feature, FeatureSet
from fullcount.model.target import Target
from fullcount.model.tree_inference import Trees
from fullcount.model.versions import SAVED_MODEL_FILE
from fullcount.model.xgboost_format import with_offset
from fullcount.storage.digests import file_digest
from fullcount.storage.files import atomic_path
from fullcount.storage.layout import (
    FOLDS_FOLDER,
    JUDGED_FOLDER,
    PLAN_FOLDER,
    SCHEMA_FILE,
    graph_in,
    plan_in,
    serving_folder,
)
from fullcount.storage.paths import StrPath

SIGNATURE_VERSION, METRICS_VERSION = 4, 3
# For the keys that signatures of earlier versions lack.
_SIGNATURE_DEFAULTS: dict[str, Any] = {"offset": 0.0, "skips_filters": False}
_SIGNATURE_DEFAULTS |= {"has_typed_classes": False, "positive": 1, "constant": ()}
_SIGNATURE_DEFAULTS |= dict.fromkeys(["quantile", "constant_quantile", "decision", "interval"])
_SIGNATURE_DEFAULTS |= dict.fromkeys(["readings", "derivation", "weight", "label_care", "join"])
_TARGET_KEYS = ("positive", "constant", "quantile", "constant_quantile", "decision", "interval")
_BOUNDS_KEYS = ("below", "above", "floor")
_BOOSTER, _SPREAD = "model.json", "spread.json"
_WITH_BOUNDS = ("prediction", "lower", "upper")
SIGNATURE_FILE = "signature.json"
_METRICS = "metrics.json"
# An archive, because stock Pusher leaves out any saved_model.pb below the top of the folder.
_TRANSFORM = "transform_graph.zip"
_TABLES = "tables"
# In a pushed version, the paths of the related tables that have moved since training.
MOVED_TABLES = "tables.json"
MODEL_FILES = {
    _BOOSTER,
    _SPREAD,
    SIGNATURE_FILE,
    _METRICS,
    _TRANSFORM,
    _TABLES,
    PLAN_FOLDER,
    JUDGED_FOLDER,
}
_RAW_SCHEMA = Path("metadata", SCHEMA_FILE)


@dataclass(frozen=True)
class TreeModel:
    """The trees, and what it takes to score raw rows with them.

    Attributes:
        formats: Of the raw columns, if known.
        skips_filters: Whether scoring can skip the filters of the transform graph.
        derivation: The stored form of the derived columns, unless the model's plan has it.
        weight: The column of row weights.
        learned_stored_values: It learned UUIDs as bytes and periods as numbers, as before 0.2.
        label_care: The stored form of how a transform graph's missing labels were kept missing.
        join: What the related tables add to each row.
        bounds: Those of a target with an interval.
    """

    trees: Trees
    feature_set: FeatureSet
    target: Target
    formats: ColumnFormats | None = None
    skips_filters: bool = False
    derivation: Mapping[str, Any] | None = None
    weight: str | None = None
    label_care: Mapping[str, Any] | None = None
    join: JoinPlan | None = None
    bounds: Bounds | None = None
    learned_stored_values: bool = False

    @property
    def booster(self) -> Any:
        return self.trees.booster

    @property
    def score_width(self) -> int:
        return len(self.target.classes) or (len(_WITH_BOUNDS) if self.bounds else 1)

    def score(self, matrix: np.ndarray) -> np.ndarray:
        """For each row its value, or that and its two bounds, or a probability for each class."""
        if not len(matrix):
            return np.empty((0, self.score_width) if self.score_width > 1 else 0, np.float32)
        scores = self.trees(matrix)
        if not self.target.classes:
            return self.bounds(matrix, scores[:, 0]) if self.bounds else scores[:, 0]
        return scores if scores.shape[1] > 1 else np.concatenate([1 - scores, scores], axis=1)

    def for_metrics(self, scores: np.ndarray) -> np.ndarray:
        """Probabilities as they are, and a regression's values as doubles with their offset."""
        return scores if self.target.classes else scores.astype(np.float64) + self.target.offset

    def outputs(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        """Scores as output columns."""
        if self.bounds:
            columns = map(self.target.decode, np.ascontiguousarray(scores.T))
            return dict(zip(_WITH_BOUNDS, columns, strict=True))
        if not self.target.classes:
            return {"prediction": self.target.decode(scores)}
        probabilities = zip(self.target.classes, np.ascontiguousarray(scores.T), strict=True)
        predicted = {"prediction": self.target.decode(self.target.decide(scores))}
        return predicted | {f"probability_{label}": column for label, column in probabilities}

    def describe(self, scores: np.ndarray) -> dict[str, pa.Array]:
        return {name: self.target.as_arrow(values) for name, values in self.outputs(scores).items()}

    @property
    def output_schema(self) -> pa.Schema:
        return pa.table(self.describe(self.score(np.empty((0, self.feature_set.width))))).schema

    def importances(self) -> dict[str, float]:
        """Each feature's share of the total gain of all splits, largest first."""
        gains: Mapping[str, Any] = self.booster.get_score(importance_type="total_gain")
        total = sum(gains.values()) or 1.0
        names = zip(self.feature_set.names, self.feature_set.xgboost_names, strict=True)
        shares = {name: gains.get(key, 0.0) / total for name, key in names}
        return dict(sorted(shares.items(), key=lambda share: -share[1]))

    def save(
        self, folder: Path, report: Mapping[str, Any], plan: Plan | None, graph: Path | None
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _BOOSTER).write_bytes(with_offset(self.trees.document, self.target.offset))
        if self.bounds:
            (folder / _SPREAD).write_bytes(self.bounds.spread.document)
        if plan:
            plan.copy_to(folder / PLAN_FOLDER)
        if graph:
            _pack_transform(graph, folder / _TRANSFORM)
        join = self.join and _embed_tables(self.join, folder)
        signature = {
            "label": self.target.label,
            "classes": self.target.classes,
            "has_typed_classes": self.target.class_format is not None,
            "offset": self.target.offset,
            **{key: getattr(self.target, key) for key in _TARGET_KEYS},
            "bounds": self.bounds and {key: getattr(self.bounds, key) for key in _BOUNDS_KEYS},
            **asdict(self.feature_set),
            "has_plan": plan is not None,
            "has_transform": graph is not None,
            "derivation": None if plan else self.derivation,
            "skips_filters": self.skips_filters,
            "weight": self.weight,
            "label_care": self.label_care,
            **({"join": join.stored_form()} if join else {}),
            "readings": self.formats and stored_form(self.formats),
        }
        for name, version, content in (
            (_METRICS, METRICS_VERSION, report),
            (SIGNATURE_FILE, SIGNATURE_VERSION, signature),
        ):
            (folder / name).write_text(json.dumps({"version": version, **content}, indent=1) + "\n")

    @classmethod
    def load(cls, path: StrPath, threads: int = 1) -> "TreeModel":
        """Loads a Model artifact, or a folder that Pusher wrote."""
        folder = serving_folder(path)
        signature = _read_signature(folder)
        try:
            trees = Trees((folder / _BOOSTER).read_bytes(), threads)
            feature_set = FeatureSet(tuple(Feature(**feature) for feature in signature["features"]))
            signature = _SIGNATURE_DEFAULTS | signature
            target = Target(signature["label"], tuple(signature["classes"]), signature["offset"])
            target = replace(target, **{key: signature[key] for key in _TARGET_KEYS})
            formats = from_stored(signature["readings"])
            if signature["has_typed_classes"]:
                target = target.typed_as((formats or {})[target.label])
            kept = (
                signature[key] for key in ("skips_filters", "derivation", "weight", "label_care")
            )
            if trees.width != feature_set.width:
                raise _damaged(folder)
            join = _join_in(folder, signature["join"])
            if bounds := signature.get("bounds"):
                bounds = Bounds(Trees((folder / _SPREAD).read_bytes(), threads), **bounds)
            model = cls(trees, feature_set, target, formats, *kept)
            return replace(
                model, join=join, bounds=bounds, learned_stored_values=signature["version"] < 4
            )
        except (OSError, AttributeError, LookupError, OverflowError, TypeError, ValueError):
            raise _damaged(folder) from None


def _embed_tables(join: JoinPlan, folder: Path) -> JoinPlan:
    """Copies the tables that ask for it, and gives them paths that start from `folder`."""
    copies = dict[str, str]()
    for source in dict.fromkeys(join.embedded.values()):
        copies[source] = f"{_TABLES}/{len(copies)}{''.join(Path(source).suffixes)}"
        with atomic_path(folder / copies[source]) as temporary:
            shutil.copyfile(source, temporary)
    return join.with_paths({name: copies[source] for name, source in join.embedded.items()})


def _join_in(folder: Path, stored: Any) -> JoinPlan | None:
    if not stored:
        return None
    join = JoinPlan.from_stored(stored)
    if (moved := folder / MOVED_TABLES).exists():
        join = join.with_paths(json.loads(moved.read_bytes()))
    return join.with_paths({n: str(folder.absolute() / path) for n, path in join.embedded.items()})


def _pack_transform(graph: Path, to: Path) -> None:
    """The inputs' schema goes without its lists of values, which scoring does not need."""
    from fullcount.statistics.files import graph_schema  # Scoring does not load protobuf.

    schema = graph_schema(graph, raw=True)
    schema.ClearField("string_domain")
    for feature in schema.feature:
        if feature.WhichOneof("domain_info") in ("domain", "string_domain"):
            feature.ClearField("domain_info")
    with zipfile.ZipFile(to, "w", strict_timestamps=False) as archive:
        for path in sorted(graph.rglob("*")):
            if (name := path.relative_to(graph)) == _RAW_SCHEMA:
                entry = zipfile.ZipInfo.from_file(path, name, strict_timestamps=False)
                archive.writestr(entry, str(schema))
            elif name.parts[0] not in (PLAN_FOLDER, FOLDS_FOLDER):
                archive.write(path, name)


def load_plan(model_path: StrPath, outputs: Sequence[str] | None = None) -> Plan | None:
    """The plan that a model was trained behind, if there was one."""
    folder = serving_folder(model_path)
    return Plan.load(folder / PLAN_FOLDER, outputs) if has_plan(folder) else None


def unpack_transform(model_path: StrPath, into: Path) -> Path | None:
    """Unpacks the transform graph that a model was trained behind, if there was one."""
    folder = serving_folder(model_path)
    if not _read_signature(folder)["has_transform"]:
        return None
    try:
        with zipfile.ZipFile(folder / _TRANSFORM) as archive:
            archive.extractall(into)
    except (FileNotFoundError, zipfile.BadZipFile):
        raise _damaged(folder) from None
    return into


def has_same_vocabularies(model_path: StrPath, transform_graph: Path | None) -> bool:
    """Whether an index means to this transform graph what it meant to the model's own."""
    if (plan := load_plan(model_path)) and (other_plan := plan_in(transform_graph)):
        return plan.fitted_values == Plan.load(other_plan, plan.output_sources).fitted_values
    if plan and not _read_signature(serving_folder(model_path))["has_transform"]:
        return False
    if plan_in(transform_graph) and not graph_in(transform_graph):
        return False
    with tempfile.TemporaryDirectory() as scratch:
        ours, theirs = (
            {path.name: file_digest(str(path)) for path in graph.glob("transform_fn/assets/*")}
            if graph
            else {}
            for graph in (unpack_transform(model_path, Path(scratch)), transform_graph)
        )
    return ours == theirs


def training_report(path: StrPath) -> dict[str, Any]:
    """The model's metrics.json."""
    try:
        return dict(json.loads((serving_folder(path) / _METRICS).read_text()))
    except (OSError, TypeError, ValueError):
        raise _damaged(serving_folder(path)) from None


def has_plan(path: StrPath) -> bool:
    return is_tree_model(path) and bool(_read_signature(serving_folder(path)).get("has_plan"))


def join_plan(path: StrPath) -> JoinPlan | None:
    stored = is_tree_model(path) and _read_signature(serving_folder(path)).get("join")
    return _join_in(serving_folder(path), stored)


def needs_tensorflow(path: StrPath) -> bool:
    """Whether a tree model's features come from a transform graph, with no plan beside it."""
    return _read_signature(serving_folder(path))["has_transform"] and not has_plan(path)


def is_tree_model(path: StrPath) -> bool:
    return (serving_folder(path) / SIGNATURE_FILE).is_file()


def _read_signature(folder: Path) -> dict[str, Any]:
    if not (folder / SIGNATURE_FILE).is_file():
        message = (
            f"{folder} holds no tree model: {SIGNATURE_FILE} is not there. A model that a run_fn "
            "wrote is loaded with the library that saved it."
        )
        if (folder / SAVED_MODEL_FILE).is_file() and not has_extra("tfx"):
            message += " " + missing_extra("tfx", "This one is TensorFlow's, which")
        raise InputError(message)
    try:
        signature = json.loads((folder / SIGNATURE_FILE).read_text())
        if signature["version"] <= SIGNATURE_VERSION:
            return signature
    except (KeyError, TypeError, ValueError):
        raise _damaged(folder) from None
    raise InputError(
        f"{folder} has model format {signature['version']}; this release reads up to "
        f"{SIGNATURE_VERSION}. Upgrade fullcount."
    )


def _damaged(folder: Path) -> InputError:
    return InputError(f"{folder}: the model's files are damaged or incomplete. Train it again.")
