"""`fullcount predict`: scores raw files with the latest model of a pipeline."""

import argparse
from dataclasses import replace

from fullcount.cli import flags
from fullcount.read_options import ReadOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser)
    parser.add_argument("input", metavar="INPUT", help="a file, folder or glob; needs no label")
    parser.add_argument("--to", required=True, metavar="FILE", help="a .csv or .parquet file")
    parser.add_argument("--run", metavar="ID", help="default: the last run that trained a model")
    about = "copy this input column beside the predictions; may be repeated"
    parser.add_argument("--keep", action="append", default=[], metavar="COLUMN", help=about)
    flags.add_parallelism(parser)


def run(args: argparse.Namespace) -> None:
    config = flags.config_from(args)

    from fullcount.runs.history import model_of

    model = model_of(config, args.run)

    from fullcount.serving.prediction import predict

    options = _options_for(args.input, config.input.options)
    rows = predict(
        model, args.input, args.to, keep=args.keep, options=options, parallelism=config.parallelism
    )
    print(f"Wrote {rows:,} predictions to {args.to}")


def _options_for(path: str, trained_with: ReadOptions) -> ReadOptions:
    """The config's settings, less those for text when the rows to score are not text."""
    from fullcount.readers.sniff import sniff_format
    from fullcount.readers.streams import open_source
    from fullcount.storage.listing import list_files

    found = sniff_format(open_source(list_files(path)[0]))
    if found in (None, trained_with.format):
        return trained_with
    if found == "csv":
        return replace(trained_with, format=None)
    return ReadOptions(types=trained_with.types, exclude=trained_with.exclude)
