"""`fullcount stats`."""

import argparse
import json
import os
from typing import Any

from fullcount.cli import flags
from fullcount.cli.tables import statistics_table
from fullcount.engine import Parallelism
from fullcount.errors import InputError, notify
from fullcount.storage.locations import is_file, is_same_file
from fullcount.storage.paths import output_location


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
    args.output, args.html, quarantine = (
        name and output_location(name) for name in (args.output, args.html, args.quarantine)
    )
    if options.on_bad_row == "quarantine" and not quarantine:
        quarantine = "_quarantine.jsonl"
    for target in filter(None, [args.output, args.html, quarantine]):
        # Asking now also shows a store that cannot be reached, before the long work.
        is_input = is_file(target) and any(is_same_file(target, path) for path in args.paths)
        if os.path.isdir(target) or is_input:
            raise InputError(f"{target} is a folder or an input. Name another file to write.")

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
        "files": {source: counts.rows_out for source, counts in statistics.ledger.files.items()},
    }
    print(json.dumps(result, indent=1) if args.json else statistics_table(result))
