"""`fullcount run`."""

import argparse
import json

from fullcount.cli import flags
from fullcount.cli.console import results_only
from fullcount.cli.tables import run_table
from fullcount.errors import ValidationStop


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser)
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")
    parser.add_argument(
        "--no-cache", action="store_true", help="reuse neither results nor interrupted work"
    )
    part = parser.add_mutually_exclusive_group()
    part.add_argument("--until", metavar="COMPONENT", help="stop after this component")
    part.add_argument("--only", metavar="COMPONENT", help="run one component of the run --run-id")
    parser.add_argument("--run-id", metavar="ID", help="name the run, or go on with one")
    flags.add_parallelism(parser)


def run(args: argparse.Namespace) -> None:
    config = flags.config_from(args, needs_input=True)
    try:
        with results_only():
            from fullcount.pipeline.run import Request, run_config
            from fullcount.report import write_run_report

            request = Request(args.until, args.only, args.run_id, not args.no_cache)
            summary = run_config(config, request, write_run_report)
    except ValidationStop as stop:
        if stop.summary:
            shown = {key: value for key, value in stop.summary.items() if key != "error"}
            print(json.dumps(stop.summary, indent=1) if args.json else run_table(shown), flush=True)
        raise
    print(json.dumps(summary, indent=1) if args.json else run_table(summary))
