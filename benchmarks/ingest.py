"""ExampleGen, StatisticsGen and `fullcount stats` against stock, on Criteo-shaped rows."""

import argparse
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.agreement import differences, load_statistics, row_hashes
from benchmarks.criteo_data import write_criteo, write_criteo_records
from benchmarks.measure import RESULTS, measure, save_results
from fullcount import generate_statistics

STAGES = ("ExampleGen", "StatisticsGen")


def run_job(side: str, data: Path, root: Path, workers: int) -> dict[str, Any]:
    shutil.rmtree(root, ignore_errors=True)
    print(f"Running {side} on {data.name} with {workers} workers", file=sys.stderr)
    done = measure([sys.executable, "-m", "benchmarks.ingest_jobs", side, data, root, workers])
    return {**json.loads(done.stdout.splitlines()[-1]), "command": done.figures()}


def run_stats(data: Path, output: Path, *flags: Any) -> dict[str, Any]:
    print(f"Running fullcount stats on {data.name}", *flags, file=sys.stderr)
    done = measure(
        [sys.executable, "-m", "fullcount", "stats", data, "--json", "--output", output, *flags]
    )
    return {**done.figures(), "result": json.loads(done.stdout)}


def check_components(results: dict[str, Any], rows: int) -> dict[str, int]:
    """Checks each side's rows and statistics against ours, and returns how many rows it kept.

    Stock has been seen to lose rows without an error. That is reported, and is no fault of the run.
    """
    uris = {side: found["ExampleGen"]["artifacts"]["examples"] for side, found in results.items()}
    hashes = {side: row_hashes(uri) for side, uri in uris.items()}
    for side, found in hashes.items():
        if not np.isin(found, hashes["fullcount"]).all() or (
            side != "stock" and len(found) != rows
        ):
            raise SystemExit(f"{side} holds other rows than the input.")
        print(f"{side} kept {len(found):,} of {rows:,} rows")
    for side, uri in uris.items():
        folder = results[side]["StatisticsGen"]["artifacts"]["statistics"]
        for split in ("Split-train", "Split-eval"):
            stored = load_statistics(Path(folder, split, "FeatureStats.pb"))
            check_statistics(generate_statistics(Path(uri, split)), stored)
    return {side: len(found) for side, found in hashes.items()}


def check_statistics(ours: Any, theirs: Any) -> None:
    if found := differences(ours, theirs):
        raise SystemExit(f"The statistics differ in {len(found)} figures, such as {found[:5]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--no-stock", action="store_true", help="run only our side")
    args = parser.parse_args()
    text = write_criteo(RESULTS / f"criteo-csv-{args.rows}", args.rows, as_csv=True)
    records = write_criteo_records(RESULTS / f"criteo-tfrecord-{args.rows}", args.rows)
    scratch = RESULTS / "ingest"

    sides = ["fullcount", "drop-in"] + ["stock"] * (not args.no_stock)
    results = {side: run_job(side, text, scratch / side, args.workers) for side in sides}
    stats = {"fullcount": run_stats(records, scratch / "ours.pb", "--workers", args.workers)}
    del stats["fullcount"]["result"]
    if not args.no_stock:
        stats["stock"] = run_job("tfdv", records, scratch / "tfdv", args.workers)["command"]

    seconds = {stage: {side: results[side][stage]["seconds"] for side in sides} for stage in STAGES}
    seconds["both"] = {side: sum(seconds[stage][side] for stage in STAGES) for side in sides}
    seconds["stats command"] = {side: found["seconds"] for side, found in stats.items()}
    for name, row in seconds.items():
        cells = [
            f"{side} {value:7.1f} s"
            + (f" ({row['stock'] / value:4.1f}x)" if "stock" in row else "")
            for side, value in row.items()
        ]
        print(f"{name:14}", *cells, sep="   ", flush=True)

    kept = check_components(results, args.rows)
    if not args.no_stock:
        check_statistics(
            *map(load_statistics, [scratch / "ours.pb", scratch / "tfdv" / "stats.pb"])
        )
    commands = {side: results[side]["command"] for side in sides}
    saved = {
        **vars(args),
        "seconds": seconds,
        "rows_kept": kept,
        "pipelines": commands,
        "stats_commands": stats,
    }
    print(f"Outputs agree. Saved {save_results('ingest', saved)}")
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
