"""A config, section by section."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any

from fullcount.data.ingest.settings import IngestSettings
from fullcount.data.related.settings import Outcome, Table, all_tables
from fullcount.engine import Parallelism
from fullcount.errors import InputError
from fullcount.evaluation.options import EvaluationOptions
from fullcount.imports import require_extra
from fullcount.read_options import ReadOptions
from fullcount.statistics.findings import DRIFT_THRESHOLD
from fullcount.storage.paths import Location

SQLITE = "sqlite:///"


@dataclass(frozen=True)
class InputConfig:
    path: str
    options: ReadOptions
    derive: Mapping[str, str] = field(default_factory=dict)
    where: str | None = None
    time: str | None = None


@dataclass(frozen=True)
class TransformConfig:
    module_file: str | None = None
    materialize: bool | None = None
    statistics: bool | None = None
    custom_config: dict[str, Any] | None = None
    format: str | None = None
    exclude: Sequence[str] = ()
    keep_filled_labels: bool = False
    graph: bool | None = None


@dataclass(frozen=True)
class RunFnConfig:
    """The `trainer` keys for a user's own `run_fn`."""

    module_file: str | None = None
    custom_config: Mapping[str, Any] | None = None
    train_steps: int | None = None
    eval_steps: int | None = None


@dataclass(frozen=True)
class ValidationConfig:
    schema: str | None = None
    stop_on: Sequence[str] = ()
    skew_threshold: float = DRIFT_THRESHOLD
    drift_threshold: float = DRIFT_THRESHOLD
    per: str = "split"


@dataclass(frozen=True)
class MetadataConfig:
    """The config's `metadata` keys. Without `host`, the store is a file in the output folder.

    Attributes:
        password_env: The name of the environment variable that holds the password.
        ssl_ca: A certificate authority's file, to verify the server over TLS.
    """

    host: str | None = None
    port: int = 3306
    database: str | None = None
    user: str | None = None
    password_env: str | None = None
    ssl_ca: str | None = None

    def problems(self) -> list[str]:
        if self.host is None:
            changed = [f.name for f in fields(self) if getattr(self, f.name) != f.default]
            return [f"{key} is for a MySQL server, and needs metadata.host." for key in changed]
        problems = [
            f"{key} is required with metadata.host."
            for key in ("database", "user")
            if not getattr(self, key)
        ]
        # No value is quoted: it may be a URL with a password in it, or the password itself.
        if not re.fullmatch(r"[\w.-]+|[\da-fA-F]*:[\da-fA-F]*:[\da-fA-F:.]*", self.host):
            problems.append("host must be a bare name or address, with no scheme, user or port.")
        if not 0 < self.port < 2**16:
            problems.append("port must be between 1 and 65535.")
        # ML Metadata puts the name into its SQL unquoted.
        if self.database and not re.fullmatch(r"[A-Za-z_]\w{0,63}", self.database, re.ASCII):
            problems.append("database may hold only letters, digits and _, up to 64.")
        if self.password_env is not None and not self.password_env.isidentifier():
            problems.append("password_env must be the name of an environment variable.")
        return problems


@dataclass(frozen=True)
class MlflowConfig:
    """The experiment is by default named after the pipeline."""

    uri: str | None = None
    experiment: str | None = None


@dataclass(frozen=True)
class Config:
    """A validated config, with absolute paths.

    Attributes:
        splits: Each split's share of the rows, its period or its file pattern.
        trees: The TreeOptions keys that were given.
        shuffle: As `examples` states it, or implies by a seed. By default, only for a run_fn.
        features: None only beside a preprocessing_fn.
        overrides: A component's own parallelism, by its section.
        refit: Whether the judged model is grown again on all rows.
        tables: As they were given. Steps take them from `related`.
        outcome: With it, `input` has the path of the outcome's table.
        lines: The line of each dotted key in the file `path`.
    """

    name: str
    input: InputConfig
    splits: Mapping[str, int | str]
    examples: IngestSettings
    transform: TransformConfig
    trees: Mapping[str, Any]
    run_fn: RunFnConfig
    parallelism: Parallelism
    output: Location
    validation: ValidationConfig
    metadata: MetadataConfig
    overrides: Mapping[str, Parallelism]
    features: Any = None
    evaluation: EvaluationOptions | None = None
    push_to: str | None = None
    shuffle: bool | None = None
    refit: bool = False
    tables: Mapping[str, Table] = field(default_factory=dict)
    outcome: Outcome | None = None
    mlflow: MlflowConfig = field(default=MlflowConfig(), repr=False)
    path: str = field(default="", repr=False)
    lines: Mapping[str, int] = field(default_factory=dict, repr=False)

    @property
    def ingest(self) -> IngestSettings:
        """All of ExampleGen's settings but those for reading."""
        selective = replace(self.examples, derive=self.input.derive, where=self.input.where)
        per = None if self.validation.per == "split" else self.validation.per
        shuffle = bool(self.run_fn.module_file) if self.shuffle is None else self.shuffle
        return replace(selective, profile_per=per, shuffle=shuffle).divided_as(self.splits)

    @property
    def related(self) -> dict[str, Table]:
        """The tables. One that is the input is read as that is, unless it has its own settings."""

        def completed(table: Table) -> Table:
            if table.path:
                return table
            options = self.input.options if table.options == ReadOptions() else table.options
            derive = {**self.input.derive, **table.derive}
            return replace(table, path=self.input.path, options=options, derive=derive)

        return {name: completed(table) for name, table in sorted(self.tables.items())}

    @property
    def data_paths(self) -> dict[str, str]:
        """The paths of the input and the tables, by their keys."""
        tables = {f"{key}.path": table.path for key, table in all_tables(self.related)}
        return tables if self.outcome else {"input.path": self.input.path, **tables}

    @property
    def materializes(self) -> bool:
        """Whether Transform writes the transformed examples. Trees can encode the raw ones."""
        given = self.transform
        is_needed = bool(given.module_file or self.run_fn.module_file or given.format)
        return is_needed if given.materialize is None else given.materialize

    @property
    def has_graph(self) -> bool:
        """Whether Transform writes a transform graph, and so loads TensorFlow."""
        has_code = bool(self.transform.module_file or self.run_fn.module_file)
        return has_code if self.transform.graph is None else self.transform.graph

    @property
    def parallelisms(self) -> list[Parallelism]:
        return [self.parallelism, *map(self.parallelism_of, self.overrides)]

    @property
    def needs_beam(self) -> bool:
        return any(parallelism.needs_beam for parallelism in self.parallelisms)

    def parallelism_of(self, section: str | None) -> Parallelism:
        """A section's own settings, completed by the pipeline's."""
        return self.overrides.get(section or "", Parallelism()).completed_by(self.parallelism)

    def require_extras(self) -> None:
        """Refuses at once what a run could only fail at later."""
        needing_tfx = {
            "transform.module_file": self.transform.module_file,
            "trainer.module_file": self.run_fn.module_file,
            "transform.graph": self.transform.graph,
        }
        with self.placing_errors():
            for key in (key for key, value in needing_tfx.items() if value):
                require_extra("tfx", f"{key}: this")
            if self.metadata.host:
                require_extra("metadata", "metadata: a server")
            if self.mlflow.uri:
                require_extra("mlflow", "mlflow: this")
        for parallelism in self.parallelisms:
            parallelism.require_extras()

    @property
    def training_place(self) -> str | None:
        """Where the model is trained, as a sentence. None without a cluster."""
        if (parallelism := self.parallelism_of("trainer")).is_local:
            return None
        if self.run_fn.module_file:
            return f"The run_fn is called on this machine, and not on {parallelism.runner}."
        if parallelism.is_dask:
            return "Streamed training happens on the Dask workers, and any other on this machine."
        return (
            f"Training happens on this machine. {parallelism.runner} reads and encodes the rows, "
            "but only Dask can share the training itself."
        )

    @contextmanager
    def placing_errors(self) -> Iterator[None]:
        """Puts the file and line before each line of an error that starts with "key: "."""
        try:
            yield
        except InputError as error:
            error.args = ("\n".join(map(self._placed, str(error).split("\n"))),)
            raise

    def _placed(self, message: str) -> str:
        lines = [line for key, line in self.lines.items() if message.startswith(f"{key}: ")]
        return f"{self.path}, line {lines[-1]}: {message}" if lines else message

    @property
    def files(self) -> dict[str, str]:
        """The module files and the schema that it names, by their keys."""
        named = {
            "transform.module_file": self.transform.module_file,
            "trainer.module_file": self.run_fn.module_file,
            "validation.schema": self.validation.schema,
        }
        return {key: file for key, file in named.items() if file}
