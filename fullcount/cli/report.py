"""`fullcount report`."""

import argparse
import os

from fullcount.cli import flags
from fullcount.errors import InputError
from fullcount.storage.paths import output_place


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser)
    parser.add_argument("--run", metavar="ID", help="default: the last run")
    parser.add_argument("--to", metavar="FILE", help="default: in the output folder's `reports`")


def run(args: argparse.Namespace) -> None:
    config = flags.config_from(args)
    args.to = args.to and output_place(args.to)
    if args.to and os.path.isdir(args.to):
        raise InputError(f"{args.to} is a folder. Name a file to write.")

    from fullcount.pipeline.history import History
    from fullcount.report import write_run_report

    history = History.of(config)
    run_id = history.chosen(args.run)
    summary = history.summary(run_id)
    path = args.to or summary["report"]
    write_run_report(summary, history.lineage(run_id), path)
    print(path)
