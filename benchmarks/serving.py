"""Scoring with the flights model: one row, start-up, a large file, and the server under load."""

import argparse
import json
import shutil
import statistics
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import psutil
import pyarrow as pa

from benchmarks.load import post, started
from benchmarks.measure import RESULTS, ROOT, measure, save_results
from benchmarks.peers.scoring import load
from fullcount import Predictor
from fullcount.model.publishing import publish
from fullcount.model.versions import push

FOLDER = RESULTS / "serving"
_OURS, _PEER = ([sys.executable, "-m", name] for name in ("fullcount", "benchmarks.peers.scoring"))
_CLIENTS, _CHANGES = 32, 10
Figures = dict[str, Any]


def flights(model: Path, rows: int) -> pd.DataFrame:
    every = pd.read_csv(ROOT / "data/flights/flights.csv", usecols=list(load(model)[1]))
    return every.sample(rows, replace=True, random_state=0, ignore_index=True)


def one_row(model: Path, _: argparse.Namespace) -> Figures:
    """The mean over 2,000 different rows, whose values the Predictor has not met before."""
    (booster, features), rows = load(model), flights(model, 2000)
    booster.set_param({"nthread": 1})
    encoded = [
        rows[name].map(vocabulary).fillna(len(vocabulary)) if vocabulary else rows[name]
        for name, vocabulary in features.items()
    ]
    matrix, records = np.column_stack(encoded).astype(np.float32), rows.to_dict("records")

    def timed(function: Callable[[Any], Any], inputs: Sequence[Any]) -> tuple[float, list[Any]]:
        function(inputs[0])
        start, results = time.perf_counter(), list(map(function, inputs))
        return (time.perf_counter() - start) / len(inputs) * 1e6, results

    kinds = {
        "dicts": list,
        "arrow": pa.RecordBatch.from_pylist,
        "pandas": pd.DataFrame,
        "polars": pl.DataFrame,
    }
    theirs, expected = timed(booster.inplace_predict, list(matrix[:, None]))
    figures = {"xgboost_us": theirs}
    for kind, make in kinds.items():
        figures[f"{kind}_us"], results = timed(
            Predictor(model), [make([record]) for record in records]
        )
        probabilities = [
            result[0]["probability_1"] if kind == "dicts" else np.array(result["probability_1"])[0]
            for result in results
        ]
        _require_equal(probabilities, np.concatenate(expected))
    return figures | {"ratio": max(figures.values()) / theirs, "most": 3}


def start_up(model: Path, _: argparse.Namespace) -> Figures:
    """Whole processes, the median of five."""
    loading = f"from fullcount import Predictor; predictor = Predictor({str(model)!r})"
    scripts = {
        "tensorflow": "import tensorflow",
        "loaded": loading,
        "first_row": f"{loading}; predictor({flights(model, 1).to_dict('records')!r})",
    }
    runs = [
        {k: measure([sys.executable, "-c", script]) for k, script in scripts.items()}
        for _ in range(5)
    ]
    figures = {f"{k}_s": statistics.median(run[k].seconds for run in runs) for k in scripts}
    figures["peak_mb"] = max(run["first_row"].peak_bytes for run in runs) / 1e6
    return figures | {"ratio": figures["first_row_s"] / figures["tensorflow_s"], "most": 1 / 3}


def large_file(model: Path, args: argparse.Namespace) -> Figures:
    figures: Figures = {}
    for rows, suffix in ((args.rows // 10, "csv"), (args.rows, "csv"), (args.rows, "parquet")):
        if not (path := FOLDER / f"{rows}.{suffix}").exists():
            getattr(pl.DataFrame(flights(model, rows).to_dict("list")), f"write_{suffix}")(path)
        ours, theirs = (FOLDER / f"{name}.parquet" for name in ("ours", "theirs"))
        figures[path.name] = {
            "fullcount": measure([*_OURS, "predict", model, path, "--to", ours]).figures(),
            "script": measure([*_PEER, "file", model, path, theirs]).figures(),
        }
        _require_equal(*(pl.read_parquet(file)["probability_1"] for file in (ours, theirs)))
    ratios = [pair["fullcount"]["seconds"] / pair["script"]["seconds"] for pair in figures.values()]
    return figures | {"ratio": max(ratios[1:]), "most": 1}


def _bodies(model: Path, rows: int) -> list[bytes]:
    records = flights(model, 20_000).to_dict("records")
    starts = range(0, len(records), rows)
    return [json.dumps({"rows": records[at : at + rows]}).encode() for at in starts]


def throughput(model: Path, args: argparse.Namespace) -> Figures:
    """Requests a second. The clients share the machine with the server."""
    figures: Figures = {}
    commands = {
        "fullcount": [*_OURS, "serve", model, "--port=0"],
        "script": [*_PEER, "server", model],
    }
    for rows in (1, 100):
        loads, bodies = {}, _bodies(model, rows)
        for name, command in commands.items():
            with started(command) as (port, _):
                post(port, bodies, 1, 1)
                loads[name] = post(port, bodies, _CLIENTS, args.seconds / 6)
        both = sorted(loads["fullcount"].first.keys() & loads["script"].first.keys())
        _require_equal(
            *(
                [p["probability_1"] for n in both for p in result.first[n]["predictions"]]
                for result in loads.values()
            )
        )
        figures[f"{rows}_rows"] = {name: result.rate for name, result in loads.items()}
    return figures | {
        "ratio": max(rates["script"] / rates["fullcount"] for rates in figures.values()),
        "most": 1,
    }


def changing(model: Path, args: argparse.Namespace) -> Figures:
    """The server's memory is read before each change. Its allocator settles in the first half."""
    shutil.rmtree(to := FOLDER / "changing", ignore_errors=True)
    publish(model, to, "flights")
    memory: list[float] = []

    def change(pid: int) -> None:
        for number in range(_CHANGES + 1):
            time.sleep(args.seconds / (_CHANGES + 2))
            memory.append(round(psutil.Process(pid).memory_info().rss / 1e6, 1))
            if number < _CHANGES:
                push(
                    model, to, "flights", {"change": str(number)}
                )  # Or it would be no new version.

    with started([*_OURS, "serve", to, "--port=0"]) as (port, pid):
        (changes := threading.Thread(target=change, args=[pid])).start()
        result = post(port, _bodies(model, 10), _CLIENTS, args.seconds)
        changes.join()
    if set(result.statuses) != {200} or len(result.versions) != _CHANGES + 1:
        raise SystemExit(f"Statuses {dict(result.statuses)}, from versions {result.versions}.")
    return {
        "requests": result.statuses[200],
        "memory_mb": memory,
        "ratio": memory[-1] / memory[len(memory) // 2],
        "most": 1.02,
    }


def mixed(model: Path, args: argparse.Namespace) -> Figures:
    """Half of the clients send 50,000 rows or ask to explain 2,000. The others send 1 or 100."""
    rows = flights(model, 50_000).to_dict("records")
    large = [
        json.dumps(b).encode() for b in ({"rows": rows}, {"rows": rows[:2000], "explain": True})
    ]
    small, memory = [*_bodies(model, 1)[:200], *_bodies(model, 100)], list[float]()
    # In processes of their own, so that reading a large reply delays no small client.
    with (
        started([*_OURS, "serve", model, "--port=0"]) as (port, pid),
        ProcessPoolExecutor(2, get_context("spawn")) as pool,
    ):
        loads = [pool.submit(post, port, b, _CLIENTS // 2, args.seconds) for b in (small, large)]
        while not all(load.done() for load in loads):
            memory.append(psutil.Process(pid).memory_info().rss / 1e6)
            time.sleep(0.1)
    results = [load.result() for load in loads]
    if any(set(result.statuses) != {200} for result in results):
        raise SystemExit(f"Statuses {[dict(result.statuses) for result in results]}.")
    return {
        "requests": [result.statuses[200] for result in results],
        "peak_mb_by_quarter": [round(part.max()) for part in np.array_split(memory, 4)],
        "ratio": results[0].longest_wait,
        "most": 1,
    }


def _require_equal(ours: Any, theirs: Any) -> None:
    if not (len(ours) and np.array_equal(ours, theirs)):
        raise SystemExit("The predictions differ.")


def main() -> None:
    parts = {
        part.__name__: part for part in (one_row, start_up, large_file, throughput, changing, mixed)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append", help="default: every part")
    parser.add_argument("--rows", type=int, default=10_000_000, help="of the large file")
    parser.add_argument("--seconds", type=float, default=60, help="of each long load")
    args, missed = parser.parse_args(), False
    flags = ["--output", FOLDER / "runs", "--until=Trainer", "--json"]
    summary = json.loads(measure([*_OURS, "run", "benchmarks/flights.yaml", *flags]).stdout)
    model = publish(
        Path(summary["components"]["Trainer"]["artifacts"]["model"]), FOLDER / "model", None
    )
    for name in args.only or parts:
        figures = parts[name](Path(model), args)
        missed |= (is_missed := figures["ratio"] > figures["most"])
        print(f"{'MISSED' if is_missed else 'met'}: {name} {json.dumps(figures)}", flush=True)
        save_results(f"serving-{name}", figures)
    sys.exit(missed)


if __name__ == "__main__":
    main()
