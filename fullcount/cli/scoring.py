"""The `predict` command."""

import argparse
from dataclasses import replace

from fullcount.cli import flags
from fullcount.data.related.settings import paths_of
from fullcount.engine import Parallelism
from fullcount.errors import InputError
from fullcount.model.versions import require_own
from fullcount.pipeline.config import Config
from fullcount.read_options import ReadOptions
from fullcount.storage.listing import would_list
from fullcount.storage.paths import Location, Url, location_of, output_location

# The model has the columns and their types, and every row must be scored.
_NOT_FOR_SCORING = ("--types", "--exclude", "--on-bad-row", "--expected-rows")


def add_model_and_input(
    parser: argparse.ArgumentParser, about: str, nargs: str | None = None
) -> None:
    flags.add_config(parser, or_folder=True)
    parser.add_argument("input", nargs=nargs, metavar="INPUT", help=about)
    flags.add_tables(parser)
    parser.add_argument("--run", metavar="ID", help="default: the run whose model is in use")


def model_and_options(
    args: argparse.Namespace, config: Config | None
) -> tuple[Location, ReadOptions, dict[str, str]]:
    """The model, how to read the input, and where the related tables are."""
    from fullcount.data.readers.planning import options_for
    from fullcount.data.readers.tables import find_input
    from fullcount.model.publishing import tables_in

    model, options = (
        _model_of(config, args.run) if config else location_of(args.config),
        ReadOptions(),
    )
    if config and args.input is not None:
        options = options_for(find_input(args.input, quiet=True).files[0], config.input.options)
    configured = tables_in(model, paths_of(config.related)) if config else {}
    return model, flags.read_options_from(args, options), configured | flags.tables_from(args)


def predict_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_and_input(parser, "a file, folder or glob; needs no label", nargs="?")
    about = "for an `outcome`, score every entity at this moment (default: now)"
    parser.add_argument("--at", metavar="TIME", help=about)
    parser.add_argument("--to", required=True, metavar="FILE", help="a .csv or .parquet file")
    about = (
        "copy this column, of the input or a related table, beside the predictions; may be repeated"
    )
    parser.add_argument("--keep", action="append", default=[], metavar="COLUMN", help=about)
    about = "in CSV, put no apostrophe before text that a spreadsheet would run"
    parser.add_argument("--raw-cells", action="store_true", help=about)
    about = "add each column's contribution to the margin"
    parser.add_argument("--explain", action="store_true", help=about)
    about = "score this column even if the model knows none of its values; may be repeated"
    parser.add_argument("--allow-unseen", action="append", default=[], metavar="COLUMN", help=about)
    flags.add_parallelism(parser)
    flags.add_read_options(parser, besides=_NOT_FOR_SCORING)


def predict_command(args: argparse.Namespace) -> None:
    config = None if flags.names_folder(args) else flags.config_from(args)
    if config and not config.outcome and would_list(config.input.path, output_location(args.to)):
        raise InputError(
            f"{args.to} is inside input.path, so the next run would read it. Write it elsewhere."
        )
    model, options, tables = model_and_options(args, config)

    from fullcount.model.batch_prediction import predict

    parallelism = _parallelism_of(config) if config else flags.parallelism_from(args, Parallelism())
    rows = predict(
        model,
        args.input,
        args.to,
        keep=args.keep,
        options=options,
        parallelism=parallelism,
        raw_cells=args.raw_cells,
        explain=args.explain,
        allow_unseen=args.allow_unseen,
        tables=tables,
        at=args.at,
    )
    print(f"Wrote {rows:,} predictions to {args.to}")


def _model_of(config: Config, run_id: str | None) -> Location:
    from fullcount.pipeline.history import is_only_pushed, model_in_use

    if config.push_to and run_id is None and is_only_pushed(config):
        require_own(to := location_of(config.push_to), config.name, config.trees["label"])
        return to
    return model_in_use(config, run_id)[1]


def _parallelism_of(config: Config) -> Parallelism:
    """Workers that share a store may share nothing else."""
    parallelism = config.parallelism
    if parallelism.is_local or parallelism.temp_location or not isinstance(config.output, Url):
        return parallelism
    return replace(
        parallelism, beam_args=[*parallelism.beam_args, f"--temp_location={config.output}"]
    )
