"""`fullcount stats`."""

import argparse
import csv
import json
import logging
import os
from dataclasses import fields
from typing import Any

from fullcount.cli import flags
from fullcount.cli.tables import statistics_table
from fullcount.engine import atomic_path
from fullcount.errors import InputError
from fullcount.read_options import ReadOptions

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a file, folder or glob")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.add_argument("--output", metavar="FILE", help="write TFDV's binary statistics proto")
    parser.add_argument("--html", metavar="FILE", help="write a page with every distribution")
    flags.add_parallelism(parser)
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
    group.add_argument("--quarantine", metavar="FILE", help="where to save malformed rows")
    group.add_argument("--expected-rows", type=int, metavar="N", help="fail on any other count")


def run(args: argparse.Namespace) -> None:
    parallelism = flags.parallelism_from(args)
    given = {field.name: getattr(args, field.name, None) for field in fields(ReadOptions)}
    if args.quarantine:
        given["on_bad_row"] = given["on_bad_row"] or "quarantine"
    options = ReadOptions(**{key: value for key, value in given.items() if value is not None})
    if problems := options.problems():
        raise InputError("\n".join(problems))
    quarantine = args.quarantine
    if options.on_bad_row == "quarantine" and not quarantine:
        quarantine = "_quarantine.jsonl"
    for target in filter(None, [args.output, args.html, quarantine]):
        if os.path.isdir(target) or any(_same_file(target, path) for path in args.paths):
            raise InputError(f"{target} is a folder or an input. Name another file to write.")

    from fullcount.statistics.api import statistics_of

    statistics = statistics_of(args.paths, options, parallelism, quarantine_path=quarantine)
    if args.output:
        with atomic_path(args.output) as path:
            path.write_bytes(statistics.proto.SerializeToString())
    if args.html:
        from fullcount.report import write_statistics_report

        write_statistics_report(statistics.proto, statistics.ledger, args.paths, args.html)
    total = statistics.ledger.total
    if "malformed" in total.rows_dropped:
        log.warning(f"The malformed rows are saved in {quarantine}.")
    result: dict[str, Any] = {
        "rows": total.rows_out,
        "columns": statistics.columns,
        "rows_dropped": total.rows_dropped,
        "files": {source: counts.rows_out for source, counts in statistics.ledger.files.items()},
    }
    print(json.dumps(result, indent=1) if args.json else statistics_table(result))


def _names(text: str) -> list[str]:
    """A comma-separated list, in which an item with a comma can be quoted."""
    return next(csv.reader([text], skipinitialspace=True))


def _types(text: str) -> dict[str, str]:
    pairs = [item.rpartition("=") for item in _names(text)]
    if not all(name for name, _, _ in pairs):
        raise argparse.ArgumentTypeError("expected COLUMN=TYPE pairs")
    return {name: kind for name, _, kind in pairs}


def _same_file(first: str, second: str) -> bool:
    return os.path.exists(first) and os.path.exists(second) and os.path.samefile(first, second)
