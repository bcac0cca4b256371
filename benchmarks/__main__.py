"""The benchmark suite: fullcount beside stock TFX, other tools and the floor, on seeded data.

Without --full it runs the first comparisons once, at sizes that take a few minutes. Results are
saved as they come, and a part replaces only its own, so parts can be run one at a time.
"""

import argparse
import json
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from benchmarks.measure import RESULTS, environment, measure
from benchmarks.suite import against_peers, fixed_costs, growth, new_day, stock_outputs, workers
from benchmarks.suite.bench import Bench, Sizes
from benchmarks.suite.inputs import Inputs
from benchmarks.suite.results import MISSED, Entries
from benchmarks.suite.tables import entries_of, markdown, timings
from fullcount.engine import parallelism
from fullcount.storage.files import atomic_path

RESULTS_VERSION = 1
# Those with targets come first.
PARTS: dict[str, Callable[[Bench], Entries]] = {
    "flights": fixed_costs.flights,
    "start-up": fixed_costs.start_up,
    "processes": fixed_costs.processes,
    "statistics": against_peers.statistics,
    "stock": against_peers.stock,
    "whole-job": against_peers.whole_job,
    "new-day": new_day.new_day,
    "stock-trainer": against_peers.stock_trainer,
    "whylogs": against_peers.whylogs,
    "workers": workers.workers,
    "files": growth.files,
    "columns": growth.columns,
    "rows": growth.rows,
    "budget": growth.budget,
    "drop-in": against_peers.drop_in,
    "tfdv": against_peers.tfdv,
    "agreement": stock_outputs.agreement,
}
QUICK_PARTS = [
    "flights",
    "start-up",
    "statistics",
    "stock",
    "whole-job",
    "new-day",
    "stock-trainer",
    "agreement",
]
# Stock takes minutes at any size, so the quick mode gives it one.
QUICK = Sizes(small=20_000, rows=20_000, large=1_000_000)
FULL = Sizes(small=50_000, rows=1_000_000, large=10_000_000)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="parts:\n" + "\n".join(f"  {name:16}{part.__doc__}" for name, part in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--full", action="store_true", help="every part at full size, three times")
    add("--parts", nargs="+", choices=PARTS, metavar="PART", help="run these, in this order")
    for size in fields(Sizes):
        defaults = f"quick: {getattr(QUICK, size.name):,}; full: {getattr(FULL, size.name):,}"
        add(f"--{size.name}", type=_positive, metavar="N", help=defaults)
    add("--repeats", type=_positive, metavar="N", help="the median is kept")
    add("--stock-repeats", type=_positive, default=1, metavar="N", help="default: 1")
    add("--workers", type=_positive, default=parallelism.usable_cores(), metavar="N")
    add("--data", type=Path, default=RESULTS, metavar="DIR", help="where inputs are kept")
    add("--results", type=Path, metavar="FILE", help="default: suite-MODE.json among the inputs")
    add("--chart", type=Path, metavar="FILE", help="default: a PNG beside the results")
    add("--prepare", action="store_true", help="only make the inputs and whylogs' environment")
    add("--show", action="store_true", help="only print and draw the saved results, or --parts")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> int:
    """The status is 1 if a part failed, outputs disagree or a target is missed."""
    args = parse_arguments(argv)
    given = {f.name: getattr(args, f.name) for f in fields(Sizes) if getattr(args, f.name)}
    sizes, data = replace(FULL if args.full else QUICK, **given), args.data.absolute()
    path = args.results or data / f"suite-{'full' if args.full else 'quick'}.json"
    repeats = args.repeats or (3 if args.full else 1)
    work = path.absolute().with_suffix(".work")
    bench = Bench(sizes, Inputs(data), work, args.workers, repeats, args.stock_repeats)
    if args.prepare:
        _prepare(bench)
        return 0
    results = _load(path)
    if not args.show:
        measure([sys.executable, "-m", "fullcount.warm_up"])
        for name in args.parts or (PARTS if args.full else QUICK_PARTS):
            _run_part(name, bench, results, path)
    elif args.parts:
        results["parts"] = {n: results["parts"][n] for n in args.parts if n in results["parts"]}
    if not results["parts"]:
        raise SystemExit(f"{path} holds no results.")
    print(markdown(results), flush=True)
    if timings(results):
        from benchmarks.suite.chart import draw_chart

        draw_chart(results, chart := args.chart or path.with_suffix(".png"))
        print(f"See {path} and {chart}. The runs' outputs are in {work}.", file=sys.stderr)
    complete = all(part["state"] == "complete" for part in results["parts"].values())
    agrees = all(entry["passed"] for entry in entries_of(results, "check"))
    missed = any(entry["verdict"] == MISSED for entry in entries_of(results, "target"))
    return int(missed or not (complete and agrees))


def _run_part(name: str, bench: Bench, results: dict[str, Any], path: Path) -> None:
    print(f"{name}: {PARTS[name].__doc__}", file=sys.stderr)
    settings = {**asdict(bench.sizes), "workers": bench.workers}
    part: dict[str, Any] = {"state": "it was interrupted", "settings": settings, "entries": []}
    results["parts"][name], start = part, time.perf_counter()
    part["environment"] = environment()
    try:
        for entry in PARTS[name](bench):
            part["entries"].append(entry)
            _save(results, path)
        part["state"] = "complete"
    except Exception as error:  # One tool's failure must not cost the other parts' results.
        traceback.print_exc()
        part["state"] = traceback.format_exception_only(error)[-1].strip().splitlines()[-1]
    part["seconds"] = round(time.perf_counter() - start, 1)
    _save(results, path)


def _prepare(bench: Bench) -> None:
    inputs, sizes = bench.inputs, bench.sizes
    inputs.csv(sizes.small)
    inputs.csv(sizes.small, columns=sizes.columns)
    inputs.csv(sizes.rows)
    inputs.csv(sizes.rows, sizes.files)
    inputs.csv(new_day.DAYS * sizes.day, new_day.DAYS)
    inputs.tfrecord(sizes.rows)
    inputs.parquet(sizes.large)
    inputs.whylogs_python()


def _load(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {"version": RESULTS_VERSION, "parts": {}}
    results = json.loads(path.read_text())
    if results.get("version") != RESULTS_VERSION or "parts" not in results:
        raise SystemExit(f"{path} is not a results file of this suite. Name another.")
    return results


def _save(results: dict[str, Any], path: Path) -> None:
    with atomic_path(path) as temporary:
        temporary.write_text(json.dumps(results, indent=1) + "\n")


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


if __name__ == "__main__":
    sys.exit(main())
