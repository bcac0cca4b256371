"""`fullcount promote`."""

import argparse

from fullcount.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser)
    parser.add_argument("--run", required=True, metavar="ID", help="the run whose model to use")


def run(args: argparse.Namespace) -> None:
    config = flags.config_from(args)

    from fullcount.pipeline.promote import promote

    run_id, version = promote(config, args.run)
    print(f"The model of run {run_id} is in use{f', as {version}' if version else ''}.")
