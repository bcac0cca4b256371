"""One worker against two, and a 1 GB budget, on synthetic Criteo-shaped rows."""

import argparse
import shutil
from pathlib import Path
from typing import Any

from benchmarks.criteo_data import write_criteo, write_criteo_records
from benchmarks.ingest import STAGES, run_job, run_stats
from benchmarks.measure import RESULTS, save_results

BUDGET_MB = 1000
PARTS = ("stats", "components", "memory")


def compare_components(data: Path, scratch: Path) -> dict[str, list[float]]:
    runs = [run_job("fullcount", data, scratch / str(workers), workers) for workers in (1, 2)]
    folders = [Path(run["StatisticsGen"]["artifacts"]["statistics"]) for run in runs]
    if len({(folder / "Split-train" / "FeatureStats.pb").read_bytes() for folder in folders}) > 1:
        raise SystemExit("One and two workers gave different statistics.")
    return {stage: [run[stage]["seconds"] for run in runs] for stage in STAGES}


def compare_stats(data: Path, scratch: Path, rows: int) -> list[float]:
    runs = [run_stats(data, scratch / "stats.pb", "--workers", workers) for workers in (1, 2)]
    if runs[0]["result"] != runs[1]["result"] or runs[0]["result"]["rows"] != rows:
        raise SystemExit("One and two workers gave different statistics.")
    return [run["seconds"] for run in runs]


def within_budget(data: Path, scratch: Path, rows: int) -> dict[str, Any]:
    """Peak memory under the budget, and the bounds stated for what no longer fits."""
    run = run_stats(data, scratch / "stats.pb", "--workers", 2, "--memory", f"{BUDGET_MB}MB")
    result = run.pop("result")
    if result["rows"] != rows:
        raise SystemExit(f"Counted {result['rows']:,} of {rows:,} rows.")
    columns = result["columns"].items()
    return {
        **run,
        "approximate": {name: c["approximate"] for name, c in columns if "approximate" in c},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--only", choices=PARTS, action="append", help="run just this part")
    parser.add_argument("--tfrecord", action="store_true", help="read gzip TFRecord, not CSV")
    args = parser.parse_args()
    if args.tfrecord:
        data = write_criteo_records(RESULTS / f"criteo-tfrecord-{args.rows}", args.rows)
    else:
        data = write_criteo(RESULTS / f"criteo-csv-{args.rows}", args.rows, as_csv=True)
    for part in args.only or PARTS:
        scratch = RESULTS / f"scale-{part}"
        found: dict[str, Any]
        if part == "components":
            found = compare_components(data, scratch)
        elif part == "stats":
            found = {"stats command": compare_stats(data, scratch, args.rows)}
        else:
            found = {f"stats --memory {BUDGET_MB}MB": within_budget(data, scratch, args.rows)}
        for name, figures in found.items():
            print(f"{name}: {figures if part == 'memory' else _speedup(*figures)}", flush=True)
        save_results(f"scale-{part}", {"input": data.name, **found})
        shutil.rmtree(scratch)


def _speedup(one: float, two: float) -> str:
    return f"1 worker {one:.1f} s, 2 workers {two:.1f} s, {one / two:.2f}x"


if __name__ == "__main__":
    main()
