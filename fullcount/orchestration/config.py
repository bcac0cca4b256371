"""The pipeline's YAML file. Loading it imports nothing heavy, so mistakes are reported at once."""

import glob
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from fullcount.engine import Parallelism
from fullcount.engine.storage import StrPath
from fullcount.errors import InputError
from fullcount.orchestration.config_rules import config_problems
from fullcount.orchestration.metadata_store import MetadataConfig
from fullcount.orchestration.yaml_fields import FieldReader, field_types
from fullcount.read_options import ReadOptions
from fullcount.training.options import TreeOptions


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
    for key, message in config_problems(config, values.get("output", "")):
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
