"""`fullcount predict`: scores raw files with the latest model of a pipeline."""

import argparse
from dataclasses import replace

from fullcount.cli import flags
from fullcount.orchestration.config import load_config
from fullcount.read_options import ReadOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser)
    parser.add_argument("input", metavar="INPUT", help="a file, folder or glob; needs no label")
    parser.add_argument("--to", required=True, metavar="FILE", help="a .csv or .parquet file")
    parser.add_argument("--run", metavar="ID", help="default: the last run that trained a model")
    parser.add_argument(
        "--keep",
        action="append",
        default=[],
        metavar="COLUMN",
        help="copy this input column beside the predictions; may be repeated",
    )
    flags.add_parallelism(parser)


def run(args: argparse.Namespace) -> None:
    config = load_config(args.config, output=args.output)
    parallelism = flags.parallelism_from(args, config.parallelism)

    from fullcount.orchestration.history import model_of

    model = model_of(config, args.run)

    from fullcount.training.prediction import predict

    options = _options_for(args.input, config.input.options)
    rows = predict(
        model, args.input, args.to, keep=args.keep, options=options, parallelism=parallelism
    )
    print(f"Wrote {rows:,} predictions to {args.to}")


def _options_for(path: str, trained_with: ReadOptions) -> ReadOptions:
    """The config's settings, less those for text when the rows to score are not text."""
    from fullcount.formats.files import list_files
    from fullcount.formats.sniff import sniff_format
    from fullcount.formats.streams import open_source

    found = sniff_format(open_source(list_files(path)[0]))
    if found in (None, trained_with.format):
        return trained_with
    if found == "csv":
        return replace(trained_with, format=None)
    return ReadOptions(types=trained_with.types, exclude=trained_with.exclude)
