"""The input settings as flags, for the commands that take files."""

import argparse
import csv
from collections.abc import Collection
from dataclasses import fields, replace
from typing import Any

from fullcount.errors import refuse
from fullcount.read_options import COLUMN_TYPES, ReadOptions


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
    given = {field.name: getattr(args, field.name, None) for field in fields(ReadOptions)}
    options = replace(base or ReadOptions(), **{k: v for k, v in given.items() if v is not None})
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
