"""`fullcount check`."""

import argparse

from fullcount.cli import flags
from fullcount.cli.console import results_only


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser)


def run(args: argparse.Namespace) -> None:
    config = flags.config_from(args, needs_input=True)

    from fullcount.cli.checks import check_pipeline

    with results_only(), config.placing_errors():
        lines = list(check_pipeline(config))
    print(*lines, f"No problems found in {args.config}.", sep="\n")
