"""The commands that lead to a model: `init`, `check` and `run`."""

import argparse
import json
import shlex
from typing import Any

from fullcount.cli import flags
from fullcount.cli.console import results_only
from fullcount.cli.tables import run_table
from fullcount.errors import InputError, ValidationStop, listing, quote
from fullcount.imports import hide
from fullcount.storage.files import atomic_path
from fullcount.storage.paths import output_path


def init_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="a file, folder, glob or URL")
    about = "the column to predict, or SQL such as 'arr_delay > 15 AS late'"
    parser.add_argument("--label", required=True, metavar="COLUMN|SQL", help=about)
    parser.add_argument("--dir", default=".", help="where to write pipeline.yaml (default: here)")
    parser.add_argument("--force", action="store_true", help="replace a config that is there")
    flags.add_tables(parser, "a related table, whose keys and time are proposed")
    flags.add_read_options(parser)


def init_command(args: argparse.Namespace) -> None:
    options, path = flags.read_options_from(args), output_path(args.dir) / "pipeline.yaml"
    if path.exists() and not args.force:
        raise InputError(f"{path} exists already. Name another --dir, or replace it with --force.")

    from fullcount.cli.sample import describe_target
    from fullcount.cli.starter import propose
    from fullcount.cli.starter_text import config_text

    proposal = propose(args.data, args.label, options, flags.tables_from(args))
    text = config_text(proposal, args.data, options, path)
    with atomic_path(path) as temporary:
        temporary.write_text(text, encoding="utf-8")
    print(f"input: {proposal.sample.description}")
    if proposal.target:
        print(f"label: {quote(proposal.label)}, {describe_target(proposal.target)}")
    if proposal.left_out:
        print(f"left out, with reasons in the config: {listing(proposal.left_out)}")
    if split := proposal.split:
        print(f"{split.setting}: {split.description}, since {split.reason}")
    for name, table in proposal.tables.items():
        kind = f"events at {quote(table.time)}" if table.time else "a lookup"
        print(f"table {name}: {kind}, by {json.dumps(table.by, ensure_ascii=False)}")
        if table.same_time_by:
            print("  A row sees only earlier ones. If they are known in advance, see the config.")
    print(f"Wrote {path}. Next: fullcount run {shlex.quote(str(path))}")


def check_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser)


def check_command(args: argparse.Namespace) -> None:
    config = flags.config_from(args, needs_input=True)

    from fullcount.cli.checks import check_pipeline

    with results_only(), config.placing_errors():
        lines = list(check_pipeline(config))
    print(*lines, f"No problems found in {args.config}.", sep="\n")


def run_arguments(parser: argparse.ArgumentParser) -> None:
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


def run_command(args: argparse.Namespace) -> None:
    config = flags.config_from(args, needs_input=True)
    if args.owns_process and not (config.has_graph or config.run_fn.module_file):
        # XGBoost and pyarrow import these if they can, which takes over a second.
        hide("sklearn")
        if not (config.needs_beam or config.mlflow.uri):
            hide("pandas")
    try:
        with results_only():
            from fullcount.pipeline.run import Request, run_config

            request = Request(args.until, args.only, args.run_id, not args.no_cache)
            summary = run_config(config, request, _write_report)
    except ValidationStop as stop:
        if stop.summary:
            shown = {key: value for key, value in stop.summary.items() if key != "error"}
            print(json.dumps(stop.summary, indent=1) if args.json else run_table(shown), flush=True)
        raise
    print(json.dumps(summary, indent=1) if args.json else run_table(summary))


def _write_report(*page: Any) -> None:
    """Loads NumPy only now, so that a run's workers start sooner."""
    from fullcount.report import write_run_report

    write_run_report(*page)
