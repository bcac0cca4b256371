"""`fullcount runs`."""

import argparse
import json

from fullcount.cli import flags
from fullcount.cli.tables import run_table, runs_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser)
    parser.add_argument("--run", metavar="ID", help="show this run alone, step by step")
    parser.add_argument("--json", action="store_true", help="print a list of summaries as JSON")


def run(args: argparse.Namespace) -> None:
    config = flags.config_from(args)

    from fullcount.pipeline.compare import differing_settings
    from fullcount.pipeline.history import History
    from fullcount.pipeline.in_use import run_in_use

    history = History.of(config)
    run_ids = [history.chosen(args.run)] if args.run else history.run_ids()
    summaries = [history.summary(run_id) for run_id in run_ids]
    if args.json:
        print(json.dumps(summaries, indent=1))
    elif args.run:
        print(run_table(summaries[0]))
    else:
        settings = differing_settings([history.lineage(run_id) for run_id in run_ids])
        choice = run_in_use(history, config.evaluation is not None)
        in_use = choice.run_id if choice and choice.how != "trained" else None
        print(runs_table(summaries, settings, in_use))
