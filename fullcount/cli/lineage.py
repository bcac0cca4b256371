"""`fullcount lineage`."""

import argparse
import json
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from fullcount.cli import flags
from fullcount.cli.tables import number, printable, table

_LISTED_FILES = 20
_shown = partial(printable, width=200)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser)
    parser.add_argument("--run", metavar="ID", help="default: the last run that trained a model")
    parser.add_argument("--json", action="store_true", help="print everything as JSON")


def run(args: argparse.Namespace) -> None:
    config = flags.config_from(args)

    from fullcount.pipeline.history import History

    history = History.of(config)
    lineage = history.lineage(history.chosen(args.run, having="Trainer"))
    print(json.dumps(lineage, indent=1) if args.json else "\n".join(_lines(lineage)))


def _lines(lineage: Mapping[str, Any]) -> Iterator[str]:
    yield f"run: {lineage['run_id']}\nmodel: {lineage['model'] or 'none'}\n"
    inputs = lineage["inputs"]
    rows = [
        [_shown(f["path"]), number(f["rows_in"]), number(f["rows_out"]), f["digest"]]
        for f in inputs[:_LISTED_FILES]
    ]
    if rest := inputs[_LISTED_FILES:]:
        totals = [number(sum(file[key] for file in rest)) for key in ("rows_in", "rows_out")]
        rows.append([f"{len(rest):,} more, listed by --json", *totals, ""])
    yield table(["input file", "rows in", "rows out", "digest"], rows, left={0, 3})
    if code := [[_shown(file["path"]), file["digest"]] for file in lineage["code"]]:
        yield "\n" + table(["code or schema", "digest"], code, left={0, 1})
    for name, component in lineage["components"].items():
        counts = ""
        if "rows_in" in component:
            counts = f": {component['rows_in']:,} rows in, {component['rows_out']:,} out"
            counts += "".join(f", {n:,} {why}" for why, n in component["rows_dropped"].items())
        yield f"\n{name}{counts}"
        for key, value in lineage["settings"].get(name, {}).items():
            if value not in ([], {}, ""):
                yield _shown(f"  {key}: {json.dumps(value, ensure_ascii=False)}")
    yield "\n" + ", ".join(f"{name} {version}" for name, version in lineage["versions"].items())
