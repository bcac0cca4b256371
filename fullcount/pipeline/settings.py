"""Each step's settings. A config and a TFX component both come down to these."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fullcount.data.ingest.settings import IngestSettings
from fullcount.data.manifest import SHARED_PARTS, read_manifest
from fullcount.data.related.settings import Outcome, Table, all_tables
from fullcount.data.shard_policy import worker_shard
from fullcount.engine.user_modules import UserModule
from fullcount.errors import InputError, naming, refuse
from fullcount.evaluation.options import EvaluationOptions
from fullcount.features.spec import spec_problems
from fullcount.imports import require_extra
from fullcount.model.options import TreeOptions
from fullcount.model.versions import checked_listing, last_version
from fullcount.pipeline.artifact import Artifacts
from fullcount.pipeline.spans import find_span, has_spans
from fullcount.pipeline.step import Settings
from fullcount.read_options import ReadOptions
from fullcount.storage.digests import digest_of, file_state
from fullcount.storage.layout import SUFFIXES
from fullcount.storage.listing_cache import Scope
from fullcount.storage.paths import location_of

if TYPE_CHECKING:
    from fullcount.data.readers.tables import Listing

# TFX's numbers for the payloads of ExampleGen's two formats.
PAYLOAD_NUMBERS = {"parquet": 15, "tfrecord": 6}
_STATISTICS_OUTPUTS = {
    "pre_transform_schema": "Schema",
    "pre_transform_stats": "ExampleStatistics",
    "post_transform_schema": "Schema",
    "post_transform_stats": "ExampleStatistics",
    "post_transform_anomalies": "ExampleAnomalies",
}

ALREADY_TRANSFORMED = (
    "Evaluator: these examples are transformed, and the model does that itself. Give it the raw "
    "examples that ExampleGen wrote."
)


@dataclass(frozen=True)
class ExampleGenSettings(Settings):
    """`patterns` are below `input_base`: one for each split, or one for `ingest.shares` to divide.

    Attributes:
        span: The one that the patterns' fields stand for. By default, the latest.
        opaque_payload: TFX's name for the records, if they are not tf.Examples.
    """

    FUNCTION = "examples:example_gen"
    OUTPUTS = {"examples": "Examples"}
    WORKER_IMPORTS = ("fullcount.data.ingest.run", "pandas")  # pyarrow loads pandas if it can.

    input_base: str
    patterns: Mapping[str, str]
    read: ReadOptions
    ingest: IngestSettings
    span: int | None = None
    version: int | None = None
    replaces_stock: bool = False
    opaque_payload: str | None = None

    def parameters(self) -> dict[str, Any]:
        ingest = self.ingest
        split_config: Any = {
            "splits": [{"name": n, "hash_buckets": s} for n, s in ingest.shares.items()]
        }
        split_config |= {"partition_feature_name": ingest.split_by} if ingest.split_by else {}
        return {
            "input_base": self.input_base,
            "input_config": {
                "splits": [{"name": n, "pattern": p} for n, p in self.patterns.items()]
            },
            "output_config": {"split_config": split_config} if ingest.shares else {},
            "output_data_format": self.opaque_payload or PAYLOAD_NUMBERS[ingest.format],
            "output_file_format": 0,
            "read_options": asdict(self.read),
            "ingest_settings": asdict(replace(ingest, shares={}, split_by=None)),
            "replaces_stock": self.replaces_stock,
            "span": self.span,
            "version": self.version,
            "input_fingerprint": self.fingerprint,
        }

    def resolved(self) -> "ExampleGenSettings":
        if not has_spans(self.patterns):
            return replace(self, span=self.span or 0)
        patterns, span, version = find_span(self.input_base, self.patterns, self.span)
        return replace(self, patterns=patterns, span=span, version=version)

    def files(self) -> Sequence[str]:
        return self._listing.files

    def shared_files(self, inputs: Artifacts, digests: Mapping[str, str]) -> Mapping[str, str]:
        return digests

    def outside_state(self) -> dict[str, Any]:
        return {"_delta_log": self._listing.log_digest}

    @property
    def paths(self) -> dict[str, str]:
        """The default pattern means all of `input_base`, which may then be a file or a glob too."""
        base = self.input_base
        return {n: base if p == "*" else os.path.join(base, p) for n, p in self.patterns.items()}

    @property
    def fingerprint(self) -> str:
        """For TFX's cache. Unlike stock's, it sees nested folders and edits in place."""
        states = [(file, file_state(file)) for file in self.files()]
        return digest_of([states, self._listing.log_digest])

    @cached_property
    def _listing(self) -> "Listing":
        from fullcount.data.readers.tables import find_splits

        return find_splits(self.paths, quiet=True, pin="run")[0]


def _listings(tables: Mapping[str, Table], pin: Scope) -> list["Listing"]:
    from fullcount.data.readers.tables import find_input

    listings = []
    for key, table in all_tables(tables):
        with naming(key):
            listings.append(find_input(table.path, quiet=True, pin=pin))
    return listings


@dataclass(frozen=True, kw_only=True)
class OutcomeSettings(ExampleGenSettings):
    """The rows are made from the events of `table`, whose path is `input_base` too."""

    FUNCTION = "outcome:outcome_gen"

    outcome: Outcome
    table: Table

    def parameters(self) -> dict[str, Any]:
        table = replace(self.table, columns=None, windows=None)  # They do not change the rows.
        return super().parameters() | {"outcome": asdict(self.outcome), "table": asdict(table)}

    def files(self) -> Sequence[str]:
        return [file for listing in self._listings for file in listing.files]

    def shared_files(self, inputs: Artifacts, digests: Mapping[str, str]) -> Mapping[str, str]:
        return {}

    def outside_state(self) -> dict[str, Any]:
        return {"_delta_log": [listing.log_digest for listing in self._listings]}

    @cached_property
    def _listings(self) -> list["Listing"]:
        return _listings({self.outcome.table: self.table}, "run")


@dataclass(frozen=True)
class JoinSettings(Settings):
    """`time` is the rows' column of moments, by default the one that splits them.

    Of the features that are proposed, those are chosen that say most about `label`, and those that
    a name or pattern in `keep` asks for. Those in `ignore` are of no use to the model.
    """

    FUNCTION = "join:join"
    OUTPUTS = {"examples": "Examples"}

    tables: Mapping[str, Table]
    time: str | None = None
    label: str | None = None
    keep: Sequence[str] = ()
    ignore: Sequence[str] = ()

    def parameters(self) -> dict[str, Any]:
        tables = {name: asdict(table) for name, table in self.tables.items()}
        return {f.name: getattr(self, f.name) for f in fields(self)} | {"tables": tables}

    def resolved(self) -> "JoinSettings":
        """A copy, which lists the tables anew."""
        return replace(self)

    def files(self) -> Sequence[str]:
        return list(dict.fromkeys(file for listing in self._listings for file in listing.files))

    def shared_files(self, inputs: Artifacts, digests: Mapping[str, str]) -> Mapping[str, str]:
        return digests

    def outside_state(self) -> dict[str, Any]:
        return {"_delta_log": [listing.log_digest for listing in self._listings]}

    @cached_property
    def _listings(self) -> list["Listing"]:
        return _listings(self.tables, "step")  # A table may be replaced before a refit.

    @property
    def fingerprint(self) -> str:
        """For TFX's cache."""
        return digest_of(
            [[(file, file_state(file)) for file in self.files()], self.outside_state()]
        )


@dataclass(frozen=True)
class StatisticsSettings(Settings):
    """`options` is a TFDV StatsOptions. A `schema` input needs one."""

    FUNCTION = "statistics:statistics_gen"
    OUTPUTS = {"statistics": "ExampleStatistics"}
    FOLLOWS_MEMORY = GAINS_FROM_MEMORY = True

    exclude_splits: Sequence[str] = ()
    options: Any = None
    keep_counts: bool = False

    def parameters(self) -> dict[str, Any]:
        options = self.options and self.options.to_json()
        named = {"exclude_splits": self.exclude_splits, "stats_options_json": options}
        return named | {"keep_counts": self.keep_counts or None}

    def shared_files(self, inputs: Artifacts, digests: Mapping[str, str]) -> Mapping[str, str]:
        manifest = read_manifest(folder := Path(inputs["examples"][0].uri).absolute())
        files = manifest.files if manifest and manifest.details.get(SHARED_PARTS) else ()
        return {str(folder / file.path): file.digest for file in files}


@dataclass(frozen=True)
class SchemaSettings(Settings):
    FUNCTION = "statistics:schema_gen"
    OUTPUTS = {"schema": "Schema"}

    schema_file: str | None = None

    def files(self) -> Sequence[str]:
        return [self.schema_file] if self.schema_file else []


@dataclass(frozen=True)
class ValidatorSettings(Settings):
    """An earlier run's train statistics are in `baseline_file`, to measure drift from.

    With an `examples` input, its partitions are validated, but for those in `known_partitions`.
    Without those, all but the newest of the `first_partitions` that were validated are known.
    """

    FUNCTION = "statistics:example_validator"
    OUTPUTS = {"anomalies": "ExampleAnomalies"}

    skew_threshold: float
    drift_threshold: float
    baseline_file: str | None = None
    known_partitions: str | None = None
    first_partitions: str | None = None


@dataclass(frozen=True)
class GateSettings(Settings):
    FUNCTION = "statistics:gate"

    stop_on: Sequence[str]


@dataclass(frozen=True)
class TransformSettings(Settings):
    """The fields are the Transform component's arguments.

    Attributes:
        splits_config: The splits to `analyze` and to `transform`. By default, train and all.
        features: Each column's encodings. Without a function, None means "auto".
        graph: Whether a plan is written as a transform graph too. With None it is, if the `tfx`
            extra is installed and a graph can express the encodings.
        revived_config: `custom_config` with the objects that TFX wrote as JSON, made again.
    """

    FUNCTION = "transform:transform"
    FOLLOWS_MEMORY = GAINS_FROM_MEMORY = True

    module_file: str | None = None
    preprocessing_fn: str | None = None
    stats_options_updater_fn: str | None = None
    splits_config: Mapping[str, Sequence[str]] | None = None
    custom_config: Mapping[str, Any] | None = None
    label: str | None = None
    exclude: Sequence[str] = ()
    keep_filled_labels: bool = False
    output_format: str | None = None
    force_tf_compat_v1: bool = False
    disable_statistics: bool = False
    materialize: bool = True
    disable_analyzer_cache: bool = False
    revived_config: Mapping[str, Any] | None = None
    features: Any = None
    graph: bool | None = None
    weight: str | None = None

    @property
    def has_function(self) -> bool:
        return bool(self.module_file or self.preprocessing_fn)

    def __post_init__(self) -> None:
        has_function = self.has_function
        faults = {
            "features and weight shape a plan, and a preprocessing_fn takes its place.": (
                (self.features is not None or self.weight) and has_function
            ),
            "A preprocessing_fn and force_tf_compat_v1 need the graph.": (
                self.graph is False and (has_function or self.force_tf_compat_v1)
            ),
            "Give module_file or preprocessing_fn, not both.": (
                self.module_file and self.preprocessing_fn
            ),
            "With module_file, define stats_options_updater_fn in that file.": (
                self.module_file and self.stats_options_updater_fn
            ),
            "exclude must be a list of column names.": isinstance(self.exclude, str),
            "exclude only shapes a plan. Leave the columns out of your preprocessing_fn.": (
                self.exclude and has_function
            ),
            "custom_config and keep_filled_labels need a module_file or preprocessing_fn.": (
                (self.custom_config or self.keep_filled_labels) and not has_function
            ),
            f"output_format must be 'parquet' or 'tfrecord', not {self.output_format!r}.": (
                self.output_format not in (None, *SUFFIXES)
            ),
        }
        refuse("Transform:", [message for message, fault in faults.items() if fault])
        refuse("Transform:", () if self.features is None else spec_problems(self.features))

    def require_extras(self) -> None:
        """Refuses the settings that need TensorFlow, if it is not installed."""
        subjects = {
            "A preprocessing_fn": self.has_function,
            "A transform graph": self.graph or self.force_tf_compat_v1,
            "A stats_options_updater_fn": self.stats_options_updater_fn,
        }
        for subject, is_asked_for in subjects.items():
            if is_asked_for:
                require_extra("tfx", subject)

    def outputs(self) -> dict[str, str]:
        return {
            "transform_graph": "TransformGraph",
            **({"transformed_examples": "Examples"} if self.materialize else {}),
            **({} if self.disable_analyzer_cache else {"updated_analyzer_cache": "TransformCache"}),
            **({} if self.disable_statistics else _STATISTICS_OUTPUTS),
        }

    def parameters(self) -> dict[str, Any]:
        unnamed = ("materialize", "disable_analyzer_cache", "revived_config")
        named = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in unnamed}
        # "auto" is spelled out, since TFX's cache knows a default only by its parameter.
        spec = "auto" if self.features is None else self.features
        features = None if self.has_function else json.dumps(spec, sort_keys=True)
        return named | {"features": features, "module_digest": self.module_digest}

    def modules(self) -> Sequence[UserModule]:
        if self.module_file:
            return [UserModule(Path(self.module_file).absolute())]
        names = filter(None, [self.preprocessing_fn, self.stats_options_updater_fn])
        return [UserModule(name=name.rpartition(".")[0]) for name in names if "." in name]


@dataclass(frozen=True)
class TrainerSettings(Settings):
    """With `module_file` or `run_fn`, only the label of `options` applies, and may be empty.

    Attributes:
        train_args, eval_args: The `splits` to read and a run_fn's `num_steps`, as in TFX.
        stock_fn_args: Gives the FnArgs that stock Trainer would, where TFX is loaded.
    """

    FUNCTION = "trainer:trainer"
    OUTPUTS = {"model": "Model", "model_run": "ModelRun"}
    FOLLOWS_MEMORY = True

    options: TreeOptions
    module_file: str | None = None
    run_fn: str | None = None
    custom_config: Mapping[str, Any] | None = None
    train_args: Mapping[str, Any] = field(default_factory=dict)
    eval_args: Mapping[str, Any] = field(default_factory=dict)
    stock_fn_args: Callable[[], Any] | None = None

    def parameters(self) -> dict[str, Any]:
        named = ("module_file", "run_fn", "custom_config", "train_args", "eval_args")
        return {name: getattr(self, name) for name in named} | {
            "options": self.options.in_use(for_run_fn=bool(self.modules())),
            "module_digest": self.module_digest,
        }

    def modules(self) -> Sequence[UserModule]:
        if self.module_file:
            return [UserModule(Path(self.module_file).absolute())]
        return [UserModule(name=self.run_fn.rpartition(".")[0])] if self.run_fn else []

    def reads_examples_itself(self) -> bool:
        return bool(self.modules())

    def is_distributed(self) -> bool:
        return bool(self.modules()) and worker_shard()[0] > 1


@dataclass(frozen=True)
class EvaluatorSettings(Settings):
    """`label` is for a run_fn's model. `baseline_fault` says why a baseline could not be given."""

    FUNCTION = "evaluator:evaluator"
    OUTPUTS = {"evaluation": "ModelEvaluation", "blessing": "ModelBlessing"}

    options: EvaluationOptions
    label: str | None = None
    example_splits: Sequence[str] = ("eval",)
    baseline_fault: str | None = None

    def parameters(self) -> dict[str, Any]:
        return {**vars(self), "options": asdict(self.options)}

    def links(self, inputs: Artifacts) -> dict[str, dict[str, Any]]:
        """By these, TFX's resolver finds the latest blessed model."""
        found: dict[str, Any] = {}
        for key, name in {"model": "current_model", "baseline_model": "baseline_model"}.items():
            for model in inputs.get(key, ()):
                found |= {name: model.uri} | ({f"{name}_id": model.id} if model.id else {})
        return {"blessing": found}


@dataclass(frozen=True)
class EvaluationGateSettings(Settings):
    FUNCTION = "gate:gate"


@dataclass(frozen=True)
class PusherSettings(Settings):
    """`name` is the one under which the model is served.

    A model `is_held_back` if another is pinned, or if it was rolled back from.
    """

    FUNCTION = "evaluator:pusher"
    OUTPUTS = {"pushed_model": "PushedModel"}

    to: str
    name: str | None = None
    is_held_back: bool | None = None

    def why_stale(self, properties: Mapping[str, Any]) -> str | None:
        if not properties.get("pushed"):
            return None
        version = location_of(properties["pushed_destination"])
        if last_version(location_of(self.to)) != version:
            return f"{version} is no longer the version in use"
        try:
            listed = checked_listing(version)
        except InputError:
            listed = None
        is_same = listed and digest_of(listed) == properties["pushed_digest"]
        return None if is_same else f"{version} was altered"
