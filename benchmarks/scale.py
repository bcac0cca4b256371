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


def compare_components(text: Path, scratch: Path) -> dict[str, list[float]]:
    runs = [run_job("fullcount", text, scratch / str(workers), workers) for workers in (1, 2)]
    folders = [Path(run["StatisticsGen"]["artifacts"]["statistics"]) for run in runs]
    if len({(folder / "Split-train" / "FeatureStats.pb").read_bytes() for folder in folders}) > 1:
        raise SystemExit("One and two workers gave different statistics.")
    return {stage: [run[stage]["seconds"] for run in runs] for stage in STAGES}


def compare_stats(data: Path, scratch: Path, rows: int) -> list[float]:
    runs = [run_stats(data, scratch / "stats.pb", "--workers", workers) for workers in (1, 2)]
    if runs[0]["result"] != runs[1]["result"] or runs[0]["result"]["rows"] != rows:
        raise SystemExit("One and two workers gave different statistics.")
    return [run["seconds"] for run in runs]


def within_budget(data: Path, scratch: Path, exact: dict[str, Any]) -> dict[str, Any]:
    """Peak memory under the budget, and how far the approximate figures are from exact ones."""
    run = run_stats(data, scratch / "stats.pb", "--workers", 2, "--memory", f"{BUDGET_MB}MB")
    errors = []
    for name, column in run.pop("result")["columns"].items():
        truth = exact["columns"][name]
        if "unique" in column and (bounds := column.get("approximate")):
            errors.append(abs(column["unique"] / truth["unique"] - 1))
            shortfall = truth["top"][0][1] - column["top"][0][1]
            if not 0 <= shortfall <= bounds["top_values_max_undercount"]:
                raise SystemExit(f"The top count of {name} is outside its stated bound.")
        elif "approximate" not in column and column != truth:
            raise SystemExit(f"The budget changed {name}, which is not marked approximate.")
    return {**run, "approximate_columns": len(errors), "worst_unique_error": max(errors, default=0)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--only", choices=PARTS, action="append", help="run just this part")
    args = parser.parse_args()
    text = write_criteo(RESULTS / f"criteo-csv-{args.rows}", args.rows, as_csv=True)
    records = write_criteo_records(RESULTS / f"criteo-tfrecord-{args.rows}", args.rows)
    for part in args.only or PARTS:
        scratch = RESULTS / f"scale-{part}"
        found: dict[str, Any]
        if part == "components":
            found = compare_components(text, scratch)
        elif part == "stats":
            found = {"stats command": compare_stats(records, scratch, args.rows)}
        else:
            exact = run_stats(text, scratch / "stats.pb", "--memory", "12GB")["result"]
            found = {data.name: within_budget(data, scratch, exact) for data in (records, text)}
        for name, figures in found.items():
            print(f"{name}: {figures if part == 'memory' else _speedup(*figures)}", flush=True)
        save_results(f"scale-{part}", {"rows": args.rows, **found})
        shutil.rmtree(scratch)


def _speedup(one: float, two: float) -> str:
    return f"1 worker {one:.1f} s, 2 workers {two:.1f} s, {one / two:.2f}x"


if __name__ == "__main__":
    main()
