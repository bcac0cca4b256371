"""Flags that several commands share: the config, parallelism and the input settings."""

import argparse
import csv
import os
from collections.abc import Collection
from dataclasses import fields, replace
from typing import Any

from fullcount.engine import Parallelism
from fullcount.errors import InputError, refuse
from fullcount.pipeline.config import Config
from fullcount.pipeline.config_file import credential_problems, load_config
from fullcount.read_options import COLUMN_TYPES, ReadOptions
from fullcount.storage.paths import is_remote


def add_config(parser: argparse.ArgumentParser, or_folder: bool = False) -> None:
    about = (
        "the pipeline's YAML file" + ", or a folder that holds a model or its versions" * or_folder
    )
    parser.add_argument("config", metavar="CONFIG" + "|FOLDER" * or_folder, help=about)
    parser.add_argument("--output", metavar="DIR|URL", help="replaces the config's `output`")


def names_folder(args: argparse.Namespace) -> bool:
    """Whether a model's folder stands in the config's place."""
    if is_folder := os.path.isdir(args.config) or is_remote(args.config):
        used = [flag for flag in ("output", "run") if getattr(args, flag, None)]
        refuse("", (f"--{flag} needs a config, and {args.config} is a folder." for flag in used))
    return is_folder


def add_tables(
    parser: argparse.ArgumentParser, about: str = "read a related table from here"
) -> None:
    parser.add_argument(
        "--table",
        action="append",
        default=[],
        metavar="NAME=PATH",
        help=f"{about}; may be repeated",
    )


def tables_from(args: argparse.Namespace) -> dict[str, str]:
    """Each related table's path by its name."""
    paths = dict(given.partition("=")[::2] for given in args.table)
    if len(paths) < len(args.table) or not all([*paths, *paths.values()]):
        raise InputError("--table must look like orders=orders.csv, with each name given once.")
    return paths


def add_parallelism(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("parallelism")
    group.add_argument("--workers", metavar="N", help="default: every usable core")
    group.add_argument("--memory", metavar="SIZE", help="the budget, as 2GB (default: half of RAM)")
    group.add_argument("--mode", choices=["auto", "threads", "processes"], help="default: auto")
    about = "a Beam option; repeatable"
    group.add_argument("--beam-arg", action="append", default=[], metavar="=--OPTION", help=about)


def parallelism_from(args: argparse.Namespace, configured: Parallelism) -> Parallelism:
    """The configured settings, with those given as flags in their place."""
    flagged = {
        key: getattr(args, key) for key in ("workers", "memory", "mode") if getattr(args, key)
    }
    return replace(configured, **flagged, beam_args=[*configured.beam_args, *args.beam_arg])


def config_from(args: argparse.Namespace, needs_input: bool = False) -> Config:
    config = load_config(args.config, args.output, needs_input=needs_input)
    if "workers" in args:
        config = replace(config, parallelism=parallelism_from(args, config.parallelism))
    refuse("", credential_problems(config))
    return config


def add_read_options(parser: argparse.ArgumentParser, besides: Collection[str] = ()) -> None:
    group = parser.add_argument_group("input", "Each replaces a guess; see docs/inputs.md.")
    switch = argparse.BooleanOptionalAction

    def add(flag: str, **settings: Any) -> None:
        if flag not in besides:
            group.add_argument(flag, **settings)

    add("--format", help="csv, tfrecord, parquet, jsonl or avro")
    add("--delimiter", metavar="D", help="one character, or tab")
    add("--quote", metavar="Q", help="one character, or none")
    add("--escape", metavar="E", help="what precedes a quote inside quotes")
    add("--trim", action=switch, help="drop spaces around cells")
    add("--encoding", help="such as utf-8, utf-16 or cp1252")
    add("--header", action=switch, help="whether the first row names the columns")
    add("--skip-rows", type=int, metavar="N", help="lines above the header")
    add("--columns", type=_names, metavar="A,B,C", help="every column's name")
    add("--decimal", metavar="MARK", help=". or ,")
    add("--date-order", metavar="ORDER", help="dmy or mdy")
    add("--null-values", type=_names, metavar="NA,?", help="what means missing")
    add("--keep-all-rows", action=switch, help="keep blank rows and repeated headers")
    add("--types", type=_types, metavar="A=int,B=string", help=", ".join(COLUMN_TYPES))
    add("--exclude", type=_names, metavar="A,B", help="columns to leave out")
    add("--on-bad-row", metavar="ACTION", help="fail (the default) or quarantine")
    add("--expected-rows", type=int, metavar="N", help="fail on any other count")


def read_options_from(args: argparse.Namespace, base: ReadOptions | None = None) -> ReadOptions:
    """The flags that were given, in place of the settings of `base`."""
    flagged = {field.name: getattr(args, field.name, None) for field in fields(ReadOptions)}
    options = replace(base or ReadOptions(), **{k: v for k, v in flagged.items() if v is not None})
    refuse("", options.problems())
    return options


def _names(text: str) -> list[str]:
    """A comma-separated list, in which an item with a comma can be quoted."""
    return next(csv.reader([text], skipinitialspace=True))


def _types(text: str) -> dict[str, str]:
    pairs = [item.rpartition("=") for item in _names(text)]
    if not all(name for name, _, _ in pairs):
        raise argparse.ArgumentTypeError("expected COLUMN=TYPE pairs")
    return {name: kind for name, _, kind in pairs}
