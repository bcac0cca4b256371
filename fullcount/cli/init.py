"""`fullcount init`."""

import argparse
import shlex

from fullcount.cli import flags
from fullcount.errors import InputError, listing, quote
from fullcount.storage.files import atomic_path
from fullcount.storage.paths import output_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="a file, folder, glob or URL")
    parser.add_argument("--label", required=True, metavar="COLUMN", help="the column to predict")
    parser.add_argument("--dir", default=".", help="where to write pipeline.yaml (default: here)")
    parser.add_argument("--force", action="store_true", help="replace a config that is there")
    flags.add_read_options(parser)


def run(args: argparse.Namespace) -> None:
    options, path = flags.read_options_from(args), output_path(args.dir) / "pipeline.yaml"
    if path.exists() and not args.force:
        raise InputError(f"{path} exists already. Name another --dir, or replace it with --force.")

    from fullcount.cli.sample import describe_target
    from fullcount.cli.starter import draft_config

    starter = draft_config(args.data, args.label, options, path)
    with atomic_path(path) as temporary:
        temporary.write_text(starter.text, encoding="utf-8")
    print(f"input: {starter.sample.description}")
    if starter.target:
        print(f"label: {quote(args.label)}, {describe_target(starter.target)}")
    if starter.left_out:
        print(f"left out, with reasons in the config: {listing(starter.left_out)}")
    if starter.time_column is not None:
        print(
            f"time: {quote(starter.time_column)} could order the splits, which gives a fairer "
            "figure for a model of the future. See `split_by_time` in the config."
        )
    print(f"Wrote {path}. Next: fullcount run {shlex.quote(str(path))}")
