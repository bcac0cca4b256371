"""Reads a config file, and lists all its problems at once."""

import glob
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import yaml

from fullcount.data.ingest.settings import REST, Duration, IngestSettings, parse_period
from fullcount.data.related.settings import (
    MOMENT,
    OUTCOME_SPLITS,
    By,
    Outcome,
    Table,
    all_tables,
    table_problems,
)
from fullcount.engine import Parallelism
from fullcount.errors import InputError, quote, refuse, suggestion
from fullcount.evaluation.options import DEFAULT_GATE, METRICS, EvaluationOptions
from fullcount.features.spec import spec_problems
from fullcount.model.options import REMOVED_KEYS, TreeOptions
from fullcount.pipeline.config import (
    SQLITE,
    Config,
    InputConfig,
    MetadataConfig,
    MlflowConfig,
    RunFnConfig,
    TransformConfig,
    ValidationConfig,
)
from fullcount.pipeline.yaml_fields import ANY_KEY, FieldReader, field_types
from fullcount.read_options import ReadOptions
from fullcount.statistics.findings import KINDS
from fullcount.storage.layout import SUFFIXES
from fullcount.storage.listing import would_list
from fullcount.storage.paths import Location, StrPath, Url, has_password, output_location, scheme_of

_PER = ("split", "partition", "file")
_BEAM_CREDENTIALS = {"--s3_access_key_id", "--s3_secret_access_key", "--s3_session_token"}
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]*")
_PARALLELISM = {"parallelism": field_types(Parallelism)}
_EXAMPLES_FIELDS = field_types(
    IngestSettings,
    besides=(
        *("shares", "opaque_records", "derive", "where", "periods", "profile_per"),
        *("is_whole", "backtest"),
    ),
)
_SETTLING_THE_TASK = {"task", "objective", "decision", "positive", "module_file"}
_SQL_FIELDS = field_types(InputConfig, besides=("path", "options"))
_TABLE_FIELDS: dict[str, Any] = {
    **field_types(ReadOptions),
    "column_names": Sequence[str],
    **field_types(Table, besides=("options", "tables")),
    "by": By,
    **dict.fromkeys(["columns", "windows"], str | Sequence[str]),
}
_TABLE_FIELDS["tables"] = {ANY_KEY: _TABLE_FIELDS}
PATH_KEYS = (
    *("input.path", "transform.module_file", "trainer.module_file"),
    *("validation.schema", "metadata.ssl_ca"),
)
_UPGRADE_STEPS = {f"trainer.{key}": step for key, step in REMOVED_KEYS.items()}
FIELDS: dict[str, Any] = {
    "name": str,
    "input": {"path": str, **field_types(ReadOptions), **_SQL_FIELDS},
    "tables": _TABLE_FIELDS["tables"],
    "outcome": field_types(Outcome, besides=["label"]) | {"each": str | Sequence[str]},
    "splits": Mapping[str, int | str],
    **_PARALLELISM,
    "examples": _EXAMPLES_FIELDS | _PARALLELISM,
    "statistics": _PARALLELISM,
    "features": str | Mapping[str, Any],
    "transform": field_types(TransformConfig) | _PARALLELISM,
    "trainer": field_types(TreeOptions) | field_types(RunFnConfig) | {"refit": bool} | _PARALLELISM,
    "validation": field_types(ValidationConfig),
    "evaluation": field_types(EvaluationOptions) | _PARALLELISM,
    "push": {"to": str},
    "metadata": field_types(MetadataConfig),
    "mlflow": field_types(MlflowConfig),
    "output": str,
}


def load_config(
    source: StrPath | Mapping[str, Any], output: StrPath | None = None, *, needs_input: bool = False
) -> Config:
    """Reads and validates a config, and lists all of its problems in one InputError.

    Args:
        source: A YAML file, or its values. The paths in those start from the working folder.
        output: Replaces the config's `output`.
        needs_input: Also check that the input and the module files exist.
    """
    if isinstance(source, Mapping):
        text = yaml.safe_dump(plain_values(source), sort_keys=False)
        path, folder, node = "", Path.cwd(), yaml.compose(text, yaml.SafeLoader)
    else:
        path, folder, node = str(source), Path(source).absolute().parent, _parse(Path(source))
    reader = FieldReader(_UPGRADE_STEPS)
    values = reader.section(node, FIELDS)
    sections = {key: values.get(key, {}) for key, kind in FIELDS.items() if isinstance(kind, dict)}
    _report_missing_keys(reader, values, sections)
    _resolve_paths(reader, sections, folder, needs_input)
    config = _config_of(reader, values, sections, folder, output)
    config = replace(config, path=path, lines=reader.lines if path else {})
    for message in _config_problems(config):
        reader.report(message)
    problems = sorted(reader.problems)
    refuse("", (f"{path}, line {line}: {text}" if path else text for line, text in problems))
    return config


def _report_missing_keys(
    reader: FieldReader, values: Mapping[str, Any], sections: Mapping[str, Any]
) -> None:
    is_required = {
        "name": True,
        "trainer.label": True,
        "input.path": "outcome" not in values,
        "push.to": "push" in values,
        "mlflow.uri": "mlflow" in values,
    }
    for key in filter(is_required.get, is_required):
        section, _, name = key.rpartition(".")
        is_reported = any(text.startswith(f"{key} must") for _, text in reader.problems)
        if name not in (sections[section] if section else values) and not is_reported:
            reader.report(f"{key} is required.")


def _resolve_paths(
    reader: FieldReader, sections: Mapping[str, Any], folder: Path, must_exist: bool
) -> None:
    """Makes the paths in `sections` absolute."""
    holders = {key: sections[key.partition(".")[0]] for key in PATH_KEYS}
    for key, section in (holders | dict(_table_paths(sections["tables"]))).items():
        if (name := key.rpartition(".")[2]) in section:
            written = section[name]
            section[name] = absolute = resolved(folder, written)
            if must_exist and not scheme_of(absolute) and not _exists(folder, written):
                reader.report(f"{key}: {absolute} does not exist.")


def _config_of(
    reader: FieldReader,
    values: Mapping[str, Any],
    sections: dict[str, Any],
    folder: Path,
    output: StrPath | None,
) -> Config:
    """Takes `sections` apart."""
    if "outcome" in values and "input" in values:
        reader.report("outcome makes the rows, and so stands in place of `input`. Remove one.")
    tables = {name: Table.of(table) for name, table in sections.pop("tables").items()}
    outcome = _outcome(sections, tables) if "outcome" in values else None
    splits = values.get("splits", OUTCOME_SPLITS if outcome else {"train": 2, "eval": 1})
    _imply_time_split(sections, splits, outcome)
    for key, table in tables.items():
        if table.path == sections["input"].get("path"):
            tables[key] = replace(table, path="")  # It then follows the input, wherever that is.
    overrides = {
        key: _parallelism(reader, section.pop("parallelism"), f"{key}.parallelism")
        for key, section in sections.items()
        if "parallelism" in section
    }
    source, examples, trainer, push = map(sections.pop, ("input", "examples", "trainer", "push"))
    run_fn, sql = _taken_from(trainer, field_types(RunFnConfig)), _taken_from(source, _SQL_FIELDS)
    name, mlflow = values.get("name", "unnamed"), sections["mlflow"]
    refit = trainer.pop("refit", False)
    if output:
        location = output_location(output)
    else:
        location = _location(reader, folder, "output", values.get("output", f"runs/{name}"))
    return Config(
        name=name,
        input=InputConfig(source.pop("path", ""), ReadOptions(**source), **sql),
        splits=splits,
        examples=IngestSettings(**examples),
        transform=TransformConfig(**sections["transform"]),
        trees=trainer,
        run_fn=RunFnConfig(**run_fn),
        parallelism=_parallelism(reader, sections["parallelism"], "parallelism"),
        output=location.absolute(),
        validation=ValidationConfig(**sections["validation"]),
        metadata=MetadataConfig(**sections["metadata"]),
        overrides=overrides,
        features=values.get("features", None if "module_file" in sections["transform"] else "auto"),
        evaluation=_evaluation(values, "module_file" in run_fn),
        push_to=str(_location(reader, folder, "push.to", push["to"])) if "to" in push else None,
        shuffle=examples.get("shuffle", "seed" in examples or None),
        refit=refit,
        tables=tables,
        outcome=outcome,
        mlflow=MlflowConfig(_tracking_uri(folder, mlflow.get("uri")), mlflow.get("experiment")),
    )


def _taken_from(section: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    return {key: section.pop(key) for key in keys if key in section}


def plain_values(settings: Mapping[str, Any]) -> dict[str, Any]:
    """With only the types that YAML has."""

    def plain(value: Any) -> Any:
        if isinstance(value, os.PathLike | date):
            return str(value)
        if isinstance(value, Mapping):
            return dict(value)
        if hasattr(value, "tolist") and getattr(value, "ndim", 0) < 2:
            return value.tolist()
        raise InputError(
            f"A config cannot hold a {type(value).__name__}. Give text, numbers, lists and dicts."
        )

    return json.loads(json.dumps(settings, default=plain))


def _tracking_uri(folder: Path, uri: str | None) -> str | None:
    """A database's file is a path like any other."""
    if uri and uri.startswith(SQLITE):
        return SQLITE + resolved(folder, uri.removeprefix(SQLITE))
    return uri


def _table_paths(tables: Mapping[str, Any], key: str = "tables") -> Iterator[tuple[str, Any]]:
    for name, table in tables.items():
        yield f"{key}.{name}.path", table
        yield from _table_paths(table.get("tables", {}), f"{key}.{name}.tables")


def _outcome(sections: dict[str, Any], tables: dict[str, Table]) -> Outcome:
    """Its table becomes the input, and is grouped by `each` unless it has a `by`."""
    trainer = sections["trainer"]
    outcome = Outcome.of(sections["outcome"], trainer.get("label", ""))
    settles_task = {*trainer, *trainer.get("params", ())} & _SETTLING_THE_TASK
    if outcome.is_amount and not settles_task:
        trainer["task"] = "regression"
    if table := tables.get(outcome.table):
        tables[outcome.table] = replace(table, by=table.by or [outcome.keys(table)])
        sections["input"] = {"path": table.path, "time": MOMENT}
    return outcome


def _imply_time_split(
    sections: Mapping[str, Any], splits: Mapping[str, Any], outcome: Outcome | None
) -> None:
    """Rows with a moment are split by it, unless the config divides them in another way."""
    examples, time = sections["examples"], sections["input"].get("time")
    are_patterns = all(
        isinstance(text, str) and text != REST and not parse_period(text)
        for text in splits.values()
    )
    if time is not None and not (are_patterns or "split_by" in examples):
        examples.setdefault("split_by_time", time)
    if (
        outcome
        and "split_by_time" in examples
        and isinstance(parse_period(outcome.within), Duration)
    ):
        examples.setdefault("gap", outcome.within)


def _evaluation(values: Mapping[str, Any], has_run_fn: bool) -> EvaluationOptions | None:
    """A config that pushes has a gate. A run_fn's model is scored only if `evaluation` asks."""
    if "evaluation" not in values and (has_run_fn or "push" not in values):
        return None
    options = EvaluationOptions(**values.get("evaluation", {}))
    return replace(options, gate=options.gate or DEFAULT_GATE) if "push" in values else options


def _parse(path: Path) -> Any:
    try:
        return yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give the path of a YAML config.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def resolved(folder: Path, path: str) -> str:
    return path if scheme_of(path) else os.path.normpath(folder / os.path.expanduser(path))


def _location(reader: FieldReader, folder: Path, key: str, path: str) -> Location:
    try:
        return output_location(resolved(folder, path))
    except InputError as error:
        reader.report(f"{key} cannot be used: {error}")
        return Path(os.devnull)


def _exists(folder: Path, path: str) -> bool:
    matches = glob.iglob(os.path.expanduser(path), root_dir=folder, recursive=True)
    return os.path.exists(resolved(folder, path)) or any(matches)


def _parallelism(reader: FieldReader, values: dict[str, Any], key: str) -> Parallelism:
    try:
        return Parallelism(**values)
    except InputError as error:
        for problem in str(error).splitlines():
            reader.report(f"{key}.{problem}")
        return Parallelism()


def _config_problems(config: Config) -> Iterator[str]:
    """Each starts with the key that it is about."""
    sections: dict[str, Iterable[str]] = {
        "input": config.input.options.problems(),
        "examples": config.examples.problems(),
        "trainer": TreeOptions(**{"label": "?", **config.trees}).problems(),
        "validation": _validation_problems(config.validation),
        "evaluation": _evaluation_problems(config),
        "metadata": config.metadata.problems(),
    }
    yield from (f"{key}.{problem}" for key, problems in sections.items() for problem in problems)
    if not _NAME.fullmatch(config.name):
        yield "name may hold only letters, digits, - and _."
    for key in ("examples", "transform"):
        if (format := getattr(config, key).format) not in (None, *SUFFIXES):
            yield f"{key}.format cannot be {format!r}. {suggestion(format, SUFFIXES)}"
    if config.run_fn.module_file is None:
        for key in (key for key, value in vars(config.run_fn).items() if value is not None):
            yield f"trainer.{key} is for a run_fn, and needs trainer.module_file."
    elif config.refit:
        yield "trainer.refit is for trees. A run_fn chooses its own rows, so remove it."
    yield from _location_problems(config)
    yield from _related_problems(config)
    yield from _split_problems(config)
    yield from config.ingest.sql_problems()
    yield from _feature_problems(config)


def _evaluation_problems(config: Config) -> Iterator[str]:
    if (options := config.evaluation) is None:
        return
    yield from (problems := list(options.problems()))
    trees = TreeOptions(**{"label": "?", **config.trees})
    if (task := trees.stated_task) in METRICS and not problems:
        yield from options.task_problems(task, trees.own_metrics)
    if options.output is not None and config.run_fn.module_file is None:
        yield "output is for a run_fn, and needs trainer.module_file."


def _related_problems(config: Config) -> Iterator[str]:
    outcome, time = config.outcome, config.input.time or config.examples.split_by_time
    yield from table_problems(config.tables, MOMENT if outcome else time)
    for key, table in all_tables(config.tables):
        is_top = key.removeprefix("tables.") in config.tables
        if not table.path and not (is_top and config.input.path):
            yield f"{key}.path is required."
        elif table.embed and not os.path.isfile(table.path or config.input.path):
            yield f"{key}.embed needs a path that is one local file."
    if outcome:
        yield from outcome.problems(config.tables)
        if config.validation.per != "split":
            yield "validation.per needs rows from files, and an outcome makes its own. Remove it."
        if not config.ingest.shares:
            yield "splits cannot be file patterns, since an outcome makes its own rows."


def _feature_problems(config: Config) -> Iterator[str]:
    if config.features is not None:
        yield from spec_problems(config.features)
        if config.transform.module_file:
            yield "features and transform.module_file exclude each other. Remove one."
    has_code = config.transform.module_file or config.run_fn.module_file
    if config.transform.graph is False and has_code:
        yield "transform.graph cannot be false with a module_file, which needs the graph."
    if config.transform.materialize is False and (has_code or config.transform.format):
        yield "transform.materialize cannot be false with a module_file or a format. Remove it."


def _location_problems(config: Config) -> Iterator[str]:
    output = config.output
    for key, source in {key: path for key, path in config.data_paths.items() if path}.items():
        if has_password(source):
            yield f"{key} holds a password. Give it in fsspec's configuration instead."
        if isinstance(output, Url):
            is_read = would_list(source, output / "ExampleGen/examples/1/Split-a/part")
        elif is_read := output.is_relative_to(source):
            below = output.relative_to(source).parts
            is_read = not any(part.startswith((".", "_")) for part in below)
        if is_read:
            yield f"output is inside {key}, so results would be read as data. Move it."
        if config.push_to and would_list(source, f"{config.push_to}/1/model.json"):
            yield f"push.to is inside {key}, so models would be read as data. Move it."
    if (
        config.mlflow.uri
        and config.mlflow.uri.startswith("http")
        and has_password(config.mlflow.uri)
    ):
        yield "mlflow.uri holds a password. Give it in MLFLOW_TRACKING_PASSWORD instead."
    yield from (f"{k} must be a local file." for k, file in config.files.items() if scheme_of(file))


def credential_problems(config: Config) -> Iterator[str]:
    """Beam's own would be recorded and compiled, and our workers would not use them."""
    flags = {
        arg.partition("=")[0]
        for parallelism in config.parallelisms
        for arg in parallelism.beam_args
    }
    for flag in sorted(flags & _BEAM_CREDENTIALS) if isinstance(config.output, Url) else ():
        yield f"beam_args cannot hold {flag}. Give each machine AWS's variables, files or a role."


def _validation_problems(validation: ValidationConfig) -> Iterator[str]:
    for name in validation.stop_on:
        if name not in KINDS:
            yield f"stop_on cannot hold {quote(name)}. {suggestion(name, KINDS)}"
    if validation.per not in _PER:
        yield f"per cannot be {quote(validation.per)}. {suggestion(validation.per, _PER)}"
    for key in ("skew_threshold", "drift_threshold"):
        if not 0 <= getattr(validation, key) <= 1:
            yield f"{key} must be between 0 and 1."


def _split_problems(config: Config) -> Iterator[str]:
    shares = [share for share in config.splits.values() if isinstance(share, int)]
    if missing := [name for name in ("train", "eval") if name not in config.splits]:
        yield f"splits needs {' and '.join(missing)}."
    if not all(map(_NAME.fullmatch, config.splits)):
        yield "splits must have names of only letters, digits, - and _."
    fractions = any(re.fullmatch(r"\d*\.\d+|\d+%", str(share)) for share in config.splits.values())
    if config.ingest.periods or (config.examples.split_by_time and min(shares, default=1) > 0):
        yield from config.ingest.time_problems()
    elif "rest" in config.splits.values():
        yield "splits can hold `rest`, durations and dates only with examples.split_by_time."
    elif fractions or 0 < len(shares) < len(config.splits) or min(shares, default=1) < 1:
        yield "splits must all be whole shares, such as {train: 4, eval: 1}, or all file patterns."
    elif not shares and config.examples.split_by:
        yield "examples.split_by has no use when splits are file patterns."
