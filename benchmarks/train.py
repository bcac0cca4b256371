"""Tree training: memory as the rows grow, speed and AUC beside XGBoost and YDF, and on Dask.

The data is synthetic. It takes 3 GB of disk, and the largest run needs 3 GB more while it lasts.
"""

import argparse
import json
import os
import shutil
import signal
import sys
import tempfile
import threading
from typing import Any

from benchmarks.measure import RESULTS, measure, save_results
from benchmarks.train_data import write_examples
from fullcount.engine import parallelism

FOLDER = RESULTS / "train"
_SMALL, _LARGE, _EVAL = 4_000_000, 40_000_000, 500_000
_TREES, _MEMORY_TREES = 100, 48
# For YDF, where a tree takes several times as long.
_FEW_TREES = 10
_STREAMING: dict[str, Any] = {"memory": "1GB", "method": "streaming", "trees": _TREES}


class Runner:
    """Runs trainers, each in a process of its own, and prints a line for each."""

    def __init__(self, scale: float) -> None:
        self.scale = scale
        self.runs: dict[str, dict[str, Any]] = {}

    def __call__(
        self, title: str, name: str, rows: int, python: str = sys.executable, **settings: Any
    ) -> dict[str, Any]:
        rows = round(rows * self.scale)
        examples = write_examples(FOLDER, rows, round(_EVAL * self.scale))
        output = tempfile.mkdtemp(prefix="output-", dir=FOLDER)
        settings["workers"] = parallelism.usable_cores()
        command = [python, "-m", "benchmarks.train_jobs", name, examples, output]
        try:
            measured = measure([*command, json.dumps(settings)])
        finally:
            shutil.rmtree(output, ignore_errors=True)
        run = {**settings, **measured.figures(), **json.loads(measured.stdout.splitlines()[-1])}
        if (run["rows"], run["trees"]) != (rows, settings["trees"]):
            raise SystemExit(f"{title} did not do the job that was asked for: {run}")
        method = run.get("method", "")
        print(
            f"{title:<30}{rows:>11,} rows {run['trees']:>4} trees {method:>11} "
            f"{run['job_seconds']:>7.1f} s {run['peak_mb']:>6,} MB  AUC {run['auc']:.4f}",
            flush=True,
        )
        self.runs[title] = run
        return run


def memory(run: Runner, _: argparse.Namespace) -> dict[str, bool]:
    return _growth(run, _STREAMING | {"trees": _MEMORY_TREES})


def uncached(run: Runner, _: argparse.Namespace) -> dict[str, bool]:
    return _growth(run, _STREAMING | {"trees": _MEMORY_TREES, "is_uncached": True})


def _growth(run: Runner, settings: dict[str, Any]) -> dict[str, bool]:
    small = run("streaming", "fullcount", _SMALL, **settings)
    large = run("ten times the rows", "fullcount", _LARGE, **settings)
    return {
        "the larger run stays under 1 GB": large["peak_mb"] < 1000,
        "its peak is within 10%": large["peak_mb"] < 1.1 * small["peak_mb"],
        "it takes at most 11 times as long": large["job_seconds"] <= 11 * small["job_seconds"],
        "its AUC is better": large["auc"] > small["auc"],
    }


def dask(run: Runner, _: argparse.Namespace) -> dict[str, bool]:
    """The workers are started first, and have not imported fullcount."""
    from distributed import Client, LocalCluster

    local = run("streaming", "fullcount", _SMALL, **_STREAMING)
    folders = {"local_directory": str(FOLDER / "dask"), "dashboard_address": None}
    workers = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
    with LocalCluster(**workers, **folders) as cluster, Client(cluster) as client:
        flags = ["--runner=DaskRunner", f"--dask_client_address={cluster.scheduler_address}"]
        both = run("two Dask workers", "fullcount", _SMALL, beam_args=flags, **_STREAMING)
        victim = min(client.run(os.getpid).values())
        killing = threading.Timer(both["job_seconds"] / 2, os.kill, [victim, signal.SIGKILL])
        killing.start()
        killed = run("one killed and restarted", "fullcount", _SMALL, beam_args=flags, **_STREAMING)
        killing.cancel()
    return {
        "the models are the same bytes": local["model"] == both["model"] == killed["model"],
        "Dask takes at most 1.3 times": both["job_seconds"] <= 1.3 * local["job_seconds"],
    }


def speed(run: Runner, _: argparse.Namespace) -> dict[str, bool]:
    settings: dict[str, Any] = {"memory": "2GB", "trees": _TREES}
    plain = run("XGBoost in memory", "xgboost", _SMALL, trees=_TREES)
    streaming = run("streaming", "fullcount", _SMALL, **_STREAMING)
    run("streaming, under TFX", "fullcount", _SMALL, has_tensorflow=True, **_STREAMING)
    external = run("external memory", "fullcount", _SMALL, method="external", **settings)
    return {
        "streaming is within 0.0005 AUC": abs(streaming["auc"] - plain["auc"]) <= 0.0005,
        "streaming takes at most 1.5 times": streaming["job_seconds"] <= 1.5 * plain["job_seconds"],
        "external memory is within 0.001 AUC": abs(external["auc"] - plain["auc"]) <= 0.001,
        "external memory is no slower": external["job_seconds"] <= plain["job_seconds"],
    }


def ydf(run: Runner, args: argparse.Namespace) -> dict[str, bool]:
    if not args.ydf_python:
        print("YDF was not run: set YDF_PYTHON to a Python that has ydf, pyarrow and scikit-learn.")
        return {}
    run("YDF", "ydf", _SMALL, args.ydf_python, trees=_FEW_TREES)
    run("external memory", "fullcount", _SMALL, method="external", memory="2GB", trees=_FEW_TREES)
    return {}


def main() -> None:
    parts = {"speed": speed, "memory": memory, "uncached": uncached, "dask": dask, "ydf": ydf}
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
