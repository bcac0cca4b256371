"""Tree training: peak memory as the rows grow, and speed and AUC beside XGBoost and YDF.

The data is synthetic. It takes 3 GB of disk, and the largest run needs 9 GB more while it lasts.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from typing import Any

from benchmarks.measure import RESULTS, measure, save_results
from benchmarks.train_data import write_examples
from fullcount.engine import machine

FOLDER = RESULTS / "train"
_SMALL, _LARGE, _EVAL = 4_000_000, 40_000_000, 500_000
_TREES = 100
# Enough for the largest run to give each window a tree.
_MEMORY_TREES = 48
# YDF takes about ten times as long over a tree.
_FEW_TREES = 10
# Small enough that 4M rows already take several windows.
_TIGHT_BUDGET = "1250MB"


class Runner:
    """Runs contestants, each in a process of its own, and prints a line for each."""

    def __init__(self, scale: float) -> None:
        self.scale = scale
        self.runs: dict[str, dict[str, Any]] = {}

    def __call__(
        self, title: str, name: str, rows: int, python: str = sys.executable, **settings: Any
    ) -> dict[str, Any]:
        rows = round(rows * self.scale)
        examples = write_examples(FOLDER, rows, round(_EVAL * self.scale))
        output = tempfile.mkdtemp(prefix="output-", dir=FOLDER)
        settings["workers"] = machine.usable_cores()
        command = [python, "-m", "benchmarks.train_jobs", name, examples, output]
        try:
            measured = measure([*command, json.dumps(settings)])
        finally:
            shutil.rmtree(output, ignore_errors=True)
        run = {**settings, **measured.figures(), **json.loads(measured.stdout.splitlines()[-1])}
        if (run["rows"], run["trees"]) != (rows, settings["trees"]):
            raise SystemExit(f"{title} did not do the job that was asked for: {run}")
        method = run.get("method", "")
        method = f"{run['windows']} windows" if method == "windows" else method
        print(
            f"{title:<30}{rows:>11,} rows {run['trees']:>4} trees {method:>11} "
            f"{run['job_seconds']:>7.1f} s {run['peak_mb']:>6,} MB  AUC {run['auc']:.4f}",
            flush=True,
        )
        self.runs[title] = run
        return run


def memory(run: Runner, _: argparse.Namespace) -> dict[str, bool]:
    tight: dict[str, Any] = {"memory": _TIGHT_BUDGET, "method": "windows", "trees": _MEMORY_TREES}
    small = run("windows, few rows", "fullcount", _SMALL, **tight)
    large = run("windows, ten times the rows", "fullcount", _LARGE, **tight)
    return {
        "the larger run stays under 2 GB": large["peak_mb"] < 2000,
        "ten times the rows add under 5% to the peak": large["peak_mb"] < 1.05 * small["peak_mb"],
    }


def speed(run: Runner, _: argparse.Namespace) -> dict[str, bool]:
    settings: dict[str, Any] = {"memory": "2GB", "trees": _TREES}
    eighth = round(_SMALL * run.scale / 8)
    plain = run("XGBoost in memory", "xgboost", _SMALL, trees=_TREES)
    external = run("external memory", "fullcount", _SMALL, method="external", **settings)
    windows = run("windows", "fullcount", _SMALL, window_rows=eighth, **settings)
    return {
        "external memory is within 0.001 AUC": abs(external["auc"] - plain["auc"]) <= 0.001,
        "external memory is no slower": external["job_seconds"] <= plain["job_seconds"],
        "8 windows are within 0.005 AUC": abs(windows["auc"] - plain["auc"]) <= 0.005,
    }


def ydf(run: Runner, args: argparse.Namespace) -> dict[str, bool]:
    if not args.ydf_python:
        print("YDF was not run: set YDF_PYTHON to a Python that has ydf, pyarrow and scikit-learn.")
        return {}
    run("YDF", "ydf", _SMALL, args.ydf_python, trees=_FEW_TREES)
    run("external memory", "fullcount", _SMALL, method="external", memory="2GB", trees=_FEW_TREES)
    return {}


def main() -> None:
    parts = {"speed": speed, "ydf": ydf, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append", help="default: every part")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every row count")
    parser.add_argument("--ydf-python", default=os.environ.get("YDF_PYTHON"))
    args = parser.parse_args()
    missed = False
    for name in args.only or parts:
        run = Runner(args.scale)
        targets = parts[name](run, args)
        for target, met in targets.items():
            print(f"{'met' if met else 'MISSED'}: {target}", flush=True)
        save_results(f"train-{name}", {"scale": args.scale, "runs": run.runs, "targets": targets})
        missed |= not all(targets.values())
    sys.exit(missed and args.scale == 1)


if __name__ == "__main__":
    main()
