"""`fullcount check`."""

import argparse

from fullcount.cli import flags
from fullcount.cli.console import results_only
from fullcount.orchestration.config import load_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser)


def run(args: argparse.Namespace) -> None:
    config = load_config(args.config, args.output, needs_input=True)

    from fullcount.preflight.checking import check_pipeline

    with results_only():
        lines = list(check_pipeline(config))
    print(*lines, f"No problems found in {args.config}.", sep="\n")
