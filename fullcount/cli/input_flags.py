"""The input settings as flags, for the commands that take files and no config."""

import argparse
import csv
from dataclasses import fields

from fullcount.errors import InputError
from fullcount.read_options import ReadOptions


def add_read_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("input", "Each replaces a guess; see docs/inputs.md.")
    switch = argparse.BooleanOptionalAction
    group.add_argument("--format", help="csv, tfrecord, parquet, jsonl or avro")
    group.add_argument("--delimiter", metavar="D", help="one character, or tab")
    group.add_argument("--quote", metavar="Q", help="one character, or none")
    group.add_argument("--escape", metavar="E", help="what precedes a quote inside quotes")
    group.add_argument("--trim", action=switch, help="drop spaces around cells")
    group.add_argument("--encoding", help="such as utf-8, utf-16 or cp1252")
    group.add_argument("--header", action=switch, help="whether the first row names the columns")
    group.add_argument("--skip-rows", type=int, metavar="N", help="lines above the header")
    group.add_argument("--columns", type=_names, metavar="A,B,C", help="every column's name")
    group.add_argument("--decimal", metavar="MARK", help=". or ,")
    group.add_argument("--null-values", type=_names, metavar="NA,?", help="what means missing")
    group.add_argument(
        "--keep-all-rows", action=switch, help="keep blank rows and repeated headers"
    )
    group.add_argument(
        "--types", type=_types, metavar="A=int,B=string", help="int, float or string"
    )
    group.add_argument("--exclude", type=_names, metavar="A,B", help="columns to leave out")
    group.add_argument("--on-bad-row", metavar="ACTION", help="fail (the default) or quarantine")
    group.add_argument("--expected-rows", type=int, metavar="N", help="fail on any other count")


def read_options_from(args: argparse.Namespace) -> ReadOptions:
    given = {field.name: getattr(args, field.name, None) for field in fields(ReadOptions)}
    options = ReadOptions(**{key: value for key, value in given.items() if value is not None})
    if problems := options.problems():
        raise InputError("\n".join(problems))
    return options


def _names(text: str) -> list[str]:
    """A comma-separated list, in which an item with a comma can be quoted."""
    return next(csv.reader([text], skipinitialspace=True))


def _types(text: str) -> dict[str, str]:
    pairs = [item.rpartition("=") for item in _names(text)]
    if not all(name for name, _, _ in pairs):
        raise argparse.ArgumentTypeError("expected COLUMN=TYPE pairs")
    return {name: kind for name, _, kind in pairs}
