"""`fullcount clean`."""

import argparse

from fullcount.cli import flags
from fullcount.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser)
    about = "keep the last N runs (default: 1); a blessed or promoted model in use always stays"
    parser.add_argument("--keep", type=int, default=1, metavar="N", help=about)
    parser.add_argument("--dry-run", action="store_true", help="only say what would be removed")


def run(args: argparse.Namespace) -> None:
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
