"""What can be wrong with a config whose keys all have the right types."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fullcount.errors import quote, suggestion
from fullcount.training.options import TreeOptions
from fullcount.validation.findings import KINDS

if TYPE_CHECKING:
    from fullcount.orchestration.config import Config, ValidationConfig

_FORMATS = ("parquet", "tfrecord")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]*")


def config_problems(config: Config, output: str) -> Iterator[tuple[str, str]]:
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
    yield from _place_problems(config, output)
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


def _place_problems(config: Config, output: str) -> Iterator[tuple[str, str]]:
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
