"""`fullcount run`."""

import argparse
import json
from dataclasses import replace

from fullcount.cli import flags
from fullcount.cli.console import results_only
from fullcount.cli.tables import run_table
from fullcount.orchestration.config import load_config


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
    config = load_config(args.config, args.output, needs_input=True)
    config = replace(config, parallelism=flags.parallelism_from(args, config.parallelism))
    with results_only():
        from fullcount.orchestration.run import Request, run_config

        summary = run_config(config, Request(args.until, args.only, args.run_id, not args.no_cache))
    print(json.dumps(summary, indent=1) if args.json else run_table(summary))
