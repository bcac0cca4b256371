"""The commands that show how a model holds up over time: `evaluate` and `backtest`."""

import argparse
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fullcount.cli import flags
from fullcount.cli.console import results_only
from fullcount.cli.scoring import add_model_and_input, model_and_options
from fullcount.cli.tables import main_metrics, number, printable, table, verdict_line
from fullcount.engine import Parallelism
from fullcount.errors import InputError, ValidationStop, notify
from fullcount.evaluation.gate import describe, slice_name
from fullcount.evaluation.options import EvaluationOptions
from fullcount.pipeline.config import Config
from fullcount.storage.files import REPORTS_FOLDER
from fullcount.storage.outputs import PAGE, output_file
from fullcount.storage.paths import Location

_LISTED_SLICES, _LISTED_COLUMNS, _BAR_CHARACTERS = 31, 10, 30
_MOST_PERIODS = 10_000


def evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_and_input(parser, "a file, folder or glob; without labels, only drift is measured")
    about = "give the metrics for each value, or day, of this column; may be repeated"
    parser.add_argument("--by", action="append", default=[], metavar="COLUMN", help=about)
    parser.add_argument("--where", metavar="SQL", help="the rows to take (default: as in training)")
    _add_outputs(parser)
    flags.add_read_options(parser, besides=("--expected-rows",))


def evaluate_command(args: argparse.Namespace) -> None:
    config = None if flags.names_folder(args) else flags.config_from(args)
    page = _report_path(args, config, "evaluation")
    model, options, tables = model_and_options(args, config)

    from fullcount.evaluation.monitoring import Monitoring, monitor
    from fullcount.report import write_evaluation_report

    asked = Monitoring(by=args.by, where=args.where, tables=tables)
    if config:
        selection = {"derive": config.input.derive, "where": config.input.where}
        selection["time"] = config.examples.split_by_time
        gated, threshold = (
            config.evaluation or EvaluationOptions(),
            config.validation.drift_threshold,
        )
        asked = Monitoring(gated, args.by, args.where, selection, threshold, tables)
    parallelism = config.parallelism if config else flags.parallelism_from(args, Parallelism())
    with results_only():
        result = monitor(model, args.input, asked, options, parallelism)
    result |= {"model": str(model), "report": str(page)}
    write_evaluation_report(result, config.name if config else Path(model).name, args.input, page)
    for note in result["notes"]:
        notify(note)
    print(json.dumps(result, indent=1) if args.json else "\n".join(_evaluation_lines(result)))
    if result["failures"]:
        lines = "".join(f"  {line}\n" for line in describe(result["failures"]))
        raise ValidationStop(
            f"The model misses the gate's limits on these rows:\n{lines}Check the rows, or train "
            "on newer ones."
        )


def backtest_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser)
    about = "how many of the last periods to train for and judge on"
    parser.add_argument("--periods", type=int, required=True, metavar="N", help=about)
    parser.add_argument("--period", metavar="LENGTH", help="such as 7d (default: that of eval)")
    _add_outputs(parser)


def backtest_command(args: argparse.Namespace) -> None:
    if not 1 <= args.periods <= _MOST_PERIODS:
        raise InputError(f"--periods must be from 1 to {_MOST_PERIODS:,}.")
    config = flags.config_from(args, needs_input=True)
    page = _report_path(args, config, "backtest")

    from fullcount.pipeline.backtest import backtest
    from fullcount.report import write_backtest_report

    with results_only():
        result = backtest(config, args.periods, args.period) | {"report": str(page)}
    write_backtest_report(result, page)
    print(json.dumps(result, indent=1) if args.json else "\n".join(_backtest_lines(result)))


def _add_outputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print everything as JSON")
    about = "the report (default: in the output folder's `reports`, or else here)"
    parser.add_argument("--to", metavar="FILE", help=about)
    flags.add_parallelism(parser)


def _report_path(args: argparse.Namespace, config: Config | None, kind: str) -> Location:
    name = f"{kind}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}.html"
    return output_file(args.to or (config.output / REPORTS_FOLDER / name if config else name), PAGE)


def _evaluation_lines(result: Mapping[str, Any]) -> Iterator[str]:
    dropped = "".join(f", {n:,} dropped as {why}" for why, n in result["rows_dropped"].items())
    yield f"{result['rows_in']:,} rows{dropped}\n"
    if keys := main_metrics(result["metrics"]):
        sides = [result[key] for key in ("metrics", "constant")] + [*result["training"].values()]
        rows = [[key, *(number(side.get(key)) for side in sides)] for key in keys]
        header = ["", "these rows", "a constant", "eval in training", "a constant then"]
        yield table(header, rows, left={0}) + "\n"
    by_columns = dict[tuple[str, ...], list[Any]]()
    for figures in result["slices"]:
        by_columns.setdefault(tuple(figures["slice"]), []).append(figures)
    for columns, slices in by_columns.items():
        yield _slices_table(slices, keys, is_by_time=columns == (result["time"],)) + "\n"
    yield from _drift_lines(result["drift"], result["prediction_drift"])
    yield from verdict_line(result)
    yield from (f"{key}: {result[key]}" for key in ("model", "report"))


def _slices_table(
    slices: Sequence[Mapping[str, Any]], keys: Sequence[str], is_by_time: bool
) -> str:
    """Of too many slices, the latest days or else the largest."""
    loss = "logloss" if "logloss" in keys else "rmse"
    sizes = range(len(slices)) if is_by_time else [figures["rows"] for figures in slices]
    shown = sorted(sorted(range(len(slices)), key=sizes.__getitem__)[-_LISTED_SLICES:])
    rows = [
        [printable(slice_name(figures["slice"]), 48), *_figures(figures, keys, loss)]
        for figures in map(slices.__getitem__, shown)
    ]
    text = table(["slice", "rows", *keys, f"a constant's {loss}"], rows, left={0})
    more = len(slices) - len(shown)
    return f"{text}\n{more:,} more are in the report." if more else text


def _figures(figures: Mapping[str, Any], keys: Sequence[str], loss: str) -> list[str]:
    values = [*map(figures["metrics"].get, keys), figures.get("constant", {}).get(loss)]
    return [*map(number, [figures["rows"], *values])]


def _drift_lines(inputs: Sequence[Mapping[str, Any]], predictions: Any) -> Iterator[str]:
    drifted = [entry for entry in inputs if entry["drifted"]]
    if inputs:
        yield f"drift: {len(drifted):,} of {len(inputs):,} inputs"
    if rows := [
        [
            printable(e["column"], 48),
            f"{e['distance']:.2f}",
            f"{e['importance']:.0%}",
            e["description"],
        ]
        for e in drifted[:_LISTED_COLUMNS]
    ]:
        yield table(["input", "distance", "importance", "what changed"], rows, left={0, 3}) + "\n"
    if predictions:
        state = f"drifted, {predictions['description']}" if predictions["drifted"] else "no drift"
        yield f"predictions: {state} (distance {predictions['distance']:.2f})"


def _backtest_lines(result: Mapping[str, Any]) -> Iterator[str]:
    periods, loss, ageing = result["periods"], result["loss"], result["ageing"]
    keys = main_metrics({key: 0 for period in periods for key in period["metrics"]})
    rows = [
        [str(p["start"]), str(p["end"]), number(p["train_rows"]), *_figures(p, keys, loss)]
        for p in periods
    ]
    header = ["from", "before", "train rows", "rows", *keys, f"a constant's {loss}"]
    yield table(header, rows, left={0, 1}) + "\n"
    if len(ageing) > 1:
        largest = max(age["increase"] for age in ageing)
        rows = [
            [
                *(number(age[key]) for key in ("age", "periods", "loss", "fresh_loss")),
                f"{age['increase']:+.1%}",
                "#" * round(_BAR_CHARACTERS * age["increase"] / max(largest, 0.05)),
            ]
            for age in ageing
        ]
        header = ["age in periods", "judged on", loss, "a fresh model's", "increase", ""]
        yield table(header, rows, left={5}) + "\n"
    yield f"report: {result['report']}"
