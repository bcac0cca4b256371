"""`fullcount compare`."""

import argparse
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fullcount.cli import flags
from fullcount.cli.tables import number, printable, setting, table
from fullcount.evaluation.gate import slice_name

_LISTED = 10
_VERDICTS = {True: "blessed", False: "not blessed", None: ""}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser)
    parser.add_argument("runs", nargs=2, metavar="RUN", help="a run's ID, or its start")
    parser.add_argument("--json", action="store_true", help="print everything as JSON")


def run(args: argparse.Namespace) -> None:
    config = flags.config_from(args)

    from fullcount.pipeline.compare import compare
    from fullcount.pipeline.history import History

    history = History.of(config)
    found = compare(history, [history.chosen(run_id) for run_id in args.runs])
    print(json.dumps(found, indent=1) if args.json else "\n".join(_lines(found)))


def _lines(found: Mapping[str, Any]) -> Iterator[str]:
    data = found["data"]
    rows: list[Any] = [
        ["status", *found["status"], ""],
        ["started (UTC)", *(time[:19].replace("T", " ") for time in found["started"]), ""],
        *[["gate", *map(_VERDICTS.get, found["blessed"]), ""]] * (found["blessed"] != [None, None]),
        *_section("data", {k.replace("_", " "): data[k] for k in ("files", "rows_in", "rows_out")}),
        *_heading("settings that differ" if found["settings"] else "the settings are the same"),
        *([printable(k, 48), *map(setting, pair), ""] for k, pair in found["settings"].items()),
        *_section("eval metrics", found["metrics"]),
        *_section("test metrics", found["test"]),
        *_slice_rows(found["slices"], "logloss" if "logloss" in found["metrics"] else "rmse"),
    ]
    yield table(["", *found["runs"], "change"], rows, left={0})
    for change in (change for change in ("added", "removed", "changed") if data[change]):
        yield f"\nInput files {change}:"
        yield from (f"  {printable(path, 200)}" for path in data[change][:_LISTED])
        if rest := data[change][_LISTED:]:
            yield f"  {len(rest):,} more, listed by --json"


def _slice_rows(slices: Sequence[Mapping[str, Any]], metric: str) -> list[list[str]]:
    """A change counts by the root of its rows, so that chance in small slices does not lead."""

    def weight(own: Mapping[str, Any]) -> float:
        pair = own["metrics"].get(metric, [None])
        return -1 if None in pair else abs(pair[1] - pair[0]) * min(own["rows"]) ** 0.5

    shown = sorted(slices, key=weight, reverse=True)[:_LISTED]
    pairs = {slice_name(own["slice"]): own["metrics"].get(metric, [None] * 2) for own in shown}
    title = f"{metric} by slice" + f", {len(shown)} of {len(slices):,}" * (len(slices) > _LISTED)
    return _section(title, pairs)


def _heading(title: str) -> list[list[str]]:
    return [[""] * 4, [title.upper(), "", "", ""]]


def _section(title: str, pairs: Mapping[str, Sequence[Any]]) -> list[list[str]]:
    rows = [
        [printable(name, 48), *map(number, pair), _change(*pair)] for name, pair in pairs.items()
    ]
    return [*_heading(title), *rows] if rows else []


def _change(first: Any, second: Any) -> str:
    if first is None or second is None or first == second:
        return ""
    return f"{second - first:+,}" if isinstance(first, int) else f"{second - first:+.3g}"
