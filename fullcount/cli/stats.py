"""`fullcount stats`."""

import argparse
import json
from typing import Any

from fullcount.cli import flags
from fullcount.cli.tables import statistics_table
from fullcount.engine import Parallelism
from fullcount.errors import InputError, notify
from fullcount.storage.locations import is_file, is_same_file
from fullcount.storage.outputs import PAGE, QUARANTINE, STATISTICS, output_file


def stats_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a file, folder or glob")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.add_argument("--output", metavar="FILE", help="write TFDV's binary statistics proto")
    parser.add_argument("--html", metavar="FILE", help="write a page with every distribution")
    parser.add_argument("--quarantine", metavar="FILE", help="where to save malformed rows")
    flags.add_parallelism(parser)
    flags.add_read_options(parser)


def stats_command(args: argparse.Namespace) -> None:
    parallelism = flags.parallelism_from(args, Parallelism())
    if args.quarantine:
        args.on_bad_row = args.on_bad_row or "quarantine"
    options = flags.read_options_from(args)
    if options.on_bad_row == "quarantine":
        args.quarantine = args.quarantine or "_quarantine.jsonl"
    targets = [(args.output, STATISTICS), (args.html, PAGE), (args.quarantine, QUARANTINE)]
    args.output, args.html, quarantine = (name and output_file(name, of) for name, of in targets)
    named = [*filter(None, [args.output, args.html, quarantine])]
    for at, target in enumerate(named):
        if target.absolute() in (other.absolute() for other in named[:at]):
            raise InputError(f"{target} is named for two results. Give each a file of its own.")
        if is_file(target) and any(is_same_file(target, path) for path in args.paths):
            raise InputError(f"{target} is an input. Name another file to write.")

    from fullcount.pipeline.generate_statistics import statistics_of
    from fullcount.statistics.files import write_proto

    statistics = statistics_of(args.paths, options, parallelism, quarantine_path=quarantine)
    if args.output:
        write_proto(args.output, statistics.proto)
    if args.html:
        from fullcount.report import write_statistics_report

        write_statistics_report(statistics.proto, statistics.ledger, args.paths, args.html)
    total = statistics.ledger.total
    if "malformed" in total.rows_dropped:
        notify(f"The malformed rows are saved in {quarantine}.")
    result: dict[str, Any] = {
        "rows": total.rows_out,
        "columns": statistics.columns,
        "rows_dropped": total.rows_dropped,
        "odd_cells": statistics.ledger.to_dict()["odd_cells"],
        "files": {source: counts.rows_out for source, counts in statistics.ledger.files.items()},
    }
    print(json.dumps(result, indent=1) if args.json else statistics_table(result))
