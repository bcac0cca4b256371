"""The pipeline's YAML file. Loading it imports nothing heavy, so mistakes are reported at once."""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from fullcount.engine import Parallelism
from fullcount.engine.storage import StrPath
from fullcount.errors import InputError, quote, suggestion
from fullcount.orchestration.metadata_store import MetadataConfig
from fullcount.orchestration.yaml_fields import FieldReader, field_types
from fullcount.read_options import ReadOptions
from fullcount.training.options import TreeOptions
from fullcount.validation.findings import KINDS

_FORMATS = ("parquet", "tfrecord")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]*")


@dataclass(frozen=True)
class InputConfig:
    path: str
    options: ReadOptions


@dataclass(frozen=True)
class ExamplesConfig:
    split_by: str | None = None
    shuffle: bool = True
    seed: int = 0
    num_files: int | None = None
    format: str = "parquet"


@dataclass(frozen=True)
class TransformConfig:
    module_file: str | None = None
    statistics: bool = True
    custom_config: dict[str, Any] | None = None
    format: str | None = None
    exclude: Sequence[str] = ()
    keep_filled_labels: bool = False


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
    skew_threshold: float = 0.1
    drift_threshold: float = 0.1


@dataclass(frozen=True)
class Config:
    """A validated config, with absolute paths.

    Attributes:
        splits: Each split's share of the rows or, if the input comes split, its file pattern.
        trees: The TreeOptions keys that were given.
        overrides: A component's own parallelism, by its section.
    """

    name: str
    input: InputConfig
    splits: Mapping[str, int | str]
    examples: ExamplesConfig
    transform: TransformConfig
    trees: Mapping[str, Any]
    run_fn: RunFnConfig
    parallelism: Parallelism
    output: Path
    validation: ValidationConfig = field(default_factory=ValidationConfig)
    metadata: MetadataConfig = field(default_factory=MetadataConfig)
    overrides: Mapping[str, Parallelism] = field(default_factory=dict)


_OWN_PARALLELISM = {"parallelism": field_types(Parallelism)}
_FIELDS: dict[str, Any] = {
    "name": str,
    "input": {"path": str, **field_types(ReadOptions)},
    "splits": Mapping[str, int | str],
    **_OWN_PARALLELISM,
    "examples": field_types(ExamplesConfig) | _OWN_PARALLELISM,
    "statistics": _OWN_PARALLELISM,
    "transform": field_types(TransformConfig) | _OWN_PARALLELISM,
    "trainer": field_types(TreeOptions) | field_types(RunFnConfig) | _OWN_PARALLELISM,
    "validation": field_types(ValidationConfig),
    "metadata": field_types(MetadataConfig),
    "output": str,
}


def load_config(
    path: StrPath, output: StrPath | None = None, *, needs_input: bool = False
) -> Config:
    """Reads and validates a config, and lists all of its problems in one InputError.

    Args:
        output: Replaces the config's `output`.
        needs_input: Also check that the input and the module files exist.
    """
    reader, folder = FieldReader(), Path(path).absolute().parent
    values = reader.section(_parse(Path(path)), _FIELDS)
    sections = {key: values.get(key, {}) for key, kind in _FIELDS.items() if isinstance(kind, dict)}
    for key in ("name", "input.path", "trainer.label"):
        section, _, name = key.rpartition(".")
        if name not in (sections[section] if section else values) and not _reported(reader, key):
            reader.report(key, f"{key} is required.")
    for section, name in [
        ("input", "path"),
        ("transform", "module_file"),
        ("trainer", "module_file"),
        ("validation", "schema"),
        ("metadata", "ssl_ca"),
    ]:
        if name in sections[section]:
            given = sections[section][name]
            sections[section][name] = found = _resolve(folder, given)
            if needs_input and "://" not in found and not _exists(folder, given):
                reader.report(f"{section}.{name}", f"{section}.{name}: {found} does not exist.")

    overrides = {
        key: _parallelism(reader, section.pop("parallelism"), f"{key}.parallelism")
        for key, section in sections.items()
        if "parallelism" in section
    }
    trainer, name = sections["trainer"], values.get("name", "unnamed")
    run_fn = RunFnConfig(
        **{key: trainer.pop(key) for key in field_types(RunFnConfig) if key in trainer}
    )
    config = Config(
        name,
        InputConfig(sections["input"].pop("path", ""), ReadOptions(**sections["input"])),
        values.get("splits", {"train": 2, "eval": 1}),
        ExamplesConfig(**sections["examples"]),
        TransformConfig(**sections["transform"]),
        trainer,
        run_fn,
        _parallelism(reader, sections["parallelism"], "parallelism"),
        Path(output).absolute()
        if output
        else Path(_resolve(folder, values.get("output", f"runs/{name}"))),
        ValidationConfig(**sections["validation"]),
        MetadataConfig(**sections["metadata"]),
        overrides,
    )
    for key, message in _problems(config, values.get("output", "")):
        reader.report(key, message)
    if reader.problems:
        raise InputError(
            "\n".join(f"{path}, line {n}: {text}" for n, text in sorted(reader.problems))
        )
    return config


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


def _reported(reader: FieldReader, key: str) -> bool:
    return any(text.startswith(f"{key} must") for _, text in reader.problems)


def _resolve(folder: Path, path: str) -> str:
    return path if "://" in path else os.path.normpath(folder / os.path.expanduser(path))


def _exists(folder: Path, path: str) -> bool:
    matches = glob.iglob(os.path.expanduser(path), root_dir=folder, recursive=True)
    return os.path.exists(_resolve(folder, path)) or any(matches)


def _parallelism(reader: FieldReader, values: dict[str, Any], key: str) -> Parallelism:
    try:
        return Parallelism(**values)
    except InputError as error:
        for problem in str(error).splitlines():
            reader.report(f"{key}.{problem.split()[0]}", f"{key}.{problem}")
        return Parallelism()


def _problems(config: Config, output: str) -> Iterator[tuple[str, str]]:
    """Each problem with the key that it is about."""
    trees = TreeOptions(**{"label": "?", **config.trees})
    for section, problems in [
        ("input", config.input.options.problems()),
        ("trainer", trees.problems()),
        ("validation", list(_validation_problems(config.validation))),
        ("metadata", config.metadata.problems()),
    ]:
        for problem in problems:
            yield f"{section}.{problem.split()[0].rstrip(':')}", f"{section}.{problem}"
    if not _NAME.fullmatch(config.name):
        yield "name", "name may hold only letters, digits, - and _."
    if "://" in output:
        yield (
            "output",
            (
                "output must be a local or mounted folder: runs rely on atomic renames, hard links "
                "and file locks, which object stores lack."
            ),
        )
    if (
        config.input.path
        and config.output.is_relative_to(config.input.path)
        and not any(
            part.startswith((".", "_"))
            for part in config.output.relative_to(config.input.path).parts
        )
    ):
        yield "output", "output is inside input.path, so results would be read as data. Move it."
    if re.match(r"[^/]*://[^/]*:[^/]*@", config.input.path):
        yield "input.path", "input.path holds a password, which the run would record. Remove it."
    for key, file in [
        ("transform.module_file", config.transform.module_file),
        ("trainer.module_file", config.run_fn.module_file),
        ("validation.schema", config.validation.schema),
    ]:
        if "://" in (file or ""):
            yield key, f"{key} must be a local file."
    for key, format in [
        ("examples", config.examples.format),
        ("transform", config.transform.format),
    ]:
        if format not in (None, *_FORMATS):
            yield (
                f"{key}.format",
                f"{key}.format cannot be {format!r}. {suggestion(str(format), _FORMATS)}",
            )
    if config.examples.seed < 0:
        yield "examples.seed", "examples.seed cannot be negative."
    if config.examples.num_files is not None and config.examples.num_files < 1:
        yield "examples.num_files", "examples.num_files must be at least 1."
    if config.run_fn.module_file is None:
        for key in (key for key, value in vars(config.run_fn).items() if value is not None):
            yield f"trainer.{key}", f"trainer.{key} is for a run_fn, and needs trainer.module_file."
    yield from (("splits", problem) for problem in _split_problems(config))


def _validation_problems(validation: ValidationConfig) -> Iterator[str]:
    for name in validation.stop_on:
        if name not in KINDS:
            yield f"stop_on cannot hold {quote(name)}. {suggestion(name, KINDS)}"
    for key in ("skew_threshold", "drift_threshold"):
        if not 0 <= getattr(validation, key) <= 1:
            yield f"{key} must be between 0 and 1."


def _split_problems(config: Config) -> Iterator[str]:
    shares = [share for share in config.splits.values() if isinstance(share, int)]
    if missing := [name for name in ("train", "eval") if name not in config.splits]:
        yield f"splits needs {' and '.join(missing)}."
    if not all(map(_NAME.fullmatch, config.splits)):
        yield "split names may hold only letters, digits, - and _."
    fractions = any(re.fullmatch(r"\d*\.\d+|\d+%", str(share)) for share in config.splits.values())
    if fractions or 0 < len(shares) < len(config.splits) or min(shares, default=1) < 1:
        yield "splits must all be whole shares, such as {train: 4, eval: 1}, or all file patterns."
    elif not shares and config.examples.split_by:
        yield "examples.split_by has no use when splits are file patterns."
