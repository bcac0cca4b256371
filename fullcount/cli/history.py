"""The commands on past runs: `runs`, `compare`, `lineage`, `report`, `promote` and `clean`."""

import argparse
import json

from fullcount.cli import flags
from fullcount.cli.tables import comparison_lines, lineage_lines, run_table, runs_table
from fullcount.errors import InputError, notify
from fullcount.storage.outputs import PAGE, output_file


def runs_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser)
    parser.add_argument("--run", metavar="ID", help="show this run alone, step by step")
    parser.add_argument("--json", action="store_true", help="print a list of summaries as JSON")


def runs_command(args: argparse.Namespace) -> None:
    config = flags.config_from(args)

    from fullcount.pipeline.history import History
    from fullcount.pipeline.summary import differing_settings, lineage, summarize

    history = History(config)
    runs = [history.chosen(args.run)] if args.run else history.runs
    summaries = [summarize(run, config.output) for run in runs]
    if args.json:
        print(json.dumps(summaries, indent=1))
    elif args.run:
        print(run_table(summaries[0]))
    else:
        in_use = history.in_use()
        if history.is_used_from_elsewhere():
            notify(f"The model in use was pushed to {config.push_to} from another output folder.")
            in_use = None
        marked = in_use.run.run_id if in_use else None
        print(runs_table(summaries, differing_settings([*map(lineage, runs)]), marked))


def compare_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser)
    parser.add_argument("runs", nargs=2, metavar="RUN", help="a run's ID, or its start")
    parser.add_argument("--json", action="store_true", help="print everything as JSON")


def compare_command(args: argparse.Namespace) -> None:
    config = flags.config_from(args)

    from fullcount.pipeline.history import History
    from fullcount.pipeline.summary import compare

    pairs = compare([*map(History(config).chosen, args.runs)], config.output)
    print(json.dumps(pairs, indent=1) if args.json else "\n".join(comparison_lines(pairs)))


def lineage_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser)
    parser.add_argument("--run", metavar="ID", help="default: the last run that trained a model")
    parser.add_argument("--json", action="store_true", help="print everything as JSON")


def lineage_command(args: argparse.Namespace) -> None:
    config = flags.config_from(args)

    from fullcount.pipeline.history import History
    from fullcount.pipeline.summary import lineage

    origins = lineage(History(config).chosen(args.run, having="Trainer"), config.output)
    print(json.dumps(origins, indent=1) if args.json else "\n".join(lineage_lines(origins)))


def report_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser)
    parser.add_argument("--run", metavar="ID", help="default: the last run")
    parser.add_argument("--to", metavar="FILE", help="default: in the output folder's `reports`")


def report_command(args: argparse.Namespace) -> None:
    config, to = flags.config_from(args), args.to and output_file(args.to, PAGE)

    from fullcount.pipeline.history import History
    from fullcount.pipeline.summary import lineage, summarize
    from fullcount.report import write_run_report

    run = History(config).chosen(args.run)
    summary = summarize(run, config.output)
    write_run_report(summary, lineage(run, config.output), path := to or summary["report"], config)
    print(path)


def promote_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser)
    parser.add_argument("--run", metavar="ID", help="the run whose model to use")
    hold = parser.add_mutually_exclusive_group().add_argument
    hold("--pin", action="store_true", help="let no run replace it, or else the model in use")
    hold("--release", "--unpin", action="store_true", help="let runs replace a pinned model again")


def promote_command(args: argparse.Namespace) -> None:
    if not (args.run or args.pin or args.release):
        raise InputError("Name the run whose model to use with --run, or give --pin or --release.")
    config = flags.config_from(args)

    from fullcount.pipeline.promotion import promote

    run_id, version = promote(config, args.run, args.pin)
    state = "pinned" if args.pin else "in use"
    model = f"The model of run {run_id}" if run_id else "The last model that was pushed"
    print(f"{model} is {state}{f', as {version}' if version else ''}.")


def clean_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser)
    about = "keep the last N runs (default: 1); the model in use always stays"
    parser.add_argument("--keep", type=int, default=1, metavar="N", help=about)
    parser.add_argument("--dry-run", action="store_true", help="only say what would be removed")


def clean_command(args: argparse.Namespace) -> None:
    if args.keep < 0:
        raise InputError("--keep cannot be negative.")
    config = flags.config_from(args)

    from fullcount.pipeline.clean import clean

    cleaned = clean(config, args.keep, args.dry_run)
    verb, runs = "Would remove" if args.dry_run else "Removed", len(cleaned.removed)
    print(
        f"{verb} the artifacts of {runs:,} run{'s' * (runs != 1)}, freeing "
        f"{cleaned.freed_bytes / 1e6:,.1f} MB. Kept: {', '.join(cleaned.kept) or 'none'}."
    )
    if cleaned.aborted_uploads:
        print(f"Removed the parts of {cleaned.aborted_uploads:,} unfinished uploads.")
