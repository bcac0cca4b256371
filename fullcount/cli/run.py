"""`fullcount run`."""

import argparse
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fullcount.cli import flags
from fullcount.cli.console import results_only
from fullcount.cli.tables import run_table
from fullcount.orchestration.config import load_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="the pipeline's YAML file")
    parser.add_argument("--output", metavar="DIR", help="replaces the config's `output`")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")
    flags.add_parallelism(parser)


def run(args: argparse.Namespace) -> None:
    config = load_config(args.config, args.output, needs_input=True)
    config = replace(config, parallelism=flags.parallelism_from(args, config.parallelism))
    config.output.mkdir(parents=True, exist_ok=True)

    def build() -> Any:
        from fullcount.orchestration.dag import build_pipeline

        return build_pipeline(config)

    run_and_report(build, args.json)


def run_and_report(build: Callable[[], Any], as_json: bool) -> None:
    with results_only():
        from fullcount.orchestration.local import run_local

        summary = run_local(build())
    if summary is not None:
        print(json.dumps(summary, indent=1) if as_json else run_table(summary))
