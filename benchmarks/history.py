"""Features from related tables: beside a DuckDB script, on many events, and when serving.

It fails if the values differ or a target is missed.
"""

import argparse
import http.client
import json
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.load import started
from benchmarks.measure import RESULTS, ROOT, Measurement, measure, save_results
from benchmarks.peers.windows import GROUPINGS, WINDOWS
from fullcount import Predictor

_FOLDER = RESULTS / "history"
_FULLCOUNT = [sys.executable, "-m", "fullcount"]
_TARGETS = {"time_ratio": 0.05, "peak_mb": 2000, "growth": 12, "row_ms": 2}
_FILE_ROWS, _DAY = 10**6, 86_400 * 10**6


def _run(folder: Path, config: Any, *flags: str) -> tuple[Measurement, Any]:
    shutil.rmtree(folder / "out", ignore_errors=True)
    (folder / "job.yaml").write_text(json.dumps({"name": "history", "output": "out", **config}))
    measured = measure([*_FULLCOUNT, "run", folder / "job.yaml", "--json", *flags])
    return measured, json.loads(measured.stdout)["components"]


def _joined(steps: Any) -> list[Path]:
    return sorted(Path(steps["Join"]["artifacts"]["examples"]).glob("Split-*/*.parquet"))


def _flights() -> tuple[Path, dict[str, Any]]:
    """The flights that name their plane, each asked about an hour before it is due."""
    (folder := _FOLDER / "flights").mkdir(parents=True, exist_ok=True)
    flights = pd.read_csv(ROOT / "data/flights/flights.csv", parse_dates=["time_hour"])
    flights = flights.dropna(subset="tailnum").reset_index(names="id")
    due = flights["time_hour"].dt.tz_localize(None) + pd.to_timedelta(flights["minute"], "min")
    keys = flights[["origin", "carrier", "dest", "tailnum"]]
    rows = keys.assign(id=flights["id"], happened=due - pd.Timedelta(hours=1))
    rows.assign(late=flights["arr_delay"] > 15).to_parquet(folder / "rows.parquet", index=False)
    left = due + pd.to_timedelta(flights["dep_delay"], "min")
    events = keys.assign(happened=left, dep_delay=flights["dep_delay"]).dropna()
    events.to_parquet(folder / "events.parquet", index=False)
    table = {"path": "events.parquet", "time": "happened", "by": GROUPINGS, "windows": [*WINDOWS]}
    kept = (f"e_*_{aggregate}_*" for aggregate in ("count", "mean", "sum", "min", "max"))
    return folder, {
        "input": {"path": "rows.parquet", "time": "happened"},
        "tables": {"e": table | {"columns": ["dep_delay"]}},
        "features": {**dict.fromkeys(kept, "number"), "*": "ignore"},
        "trainer": {"label": "late", "trees": 100},
    }


def against_duckdb() -> dict[str, Any]:
    """Both are whole commands, from Parquet to Parquet."""
    folder, config = _flights()
    _run(folder, config, "--until", "Join")  # Compiles the kernels.
    ours, steps = _run(folder, config, "--until", "Join")
    peer = measure([sys.executable, "-m", "benchmarks.peers.windows", folder])
    theirs = pd.read_parquet(folder / "peer.parquet").set_index("id").sort_index().astype(float)
    joined = pd.concat(map(pd.read_parquet, _joined(steps))).set_index("id").sort_index()
    values = joined[theirs.columns].astype(float)
    return {
        "features": len(theirs.columns),
        "fullcount": ours.figures() | {"join_seconds": steps["Join"]["seconds"]},
        "duckdb": peer.figures(),
        "time_ratio": round(ours.seconds / peer.seconds, 3),
        "equal": bool(np.allclose(values, theirs, rtol=1e-12, atol=0, equal_nan=True)),
    }


def _write_log(folder: Path, events: int) -> None:
    """A year of events and a tenth as many rows, in files by time. One key has a tenth of both."""
    random = np.random.default_rng(0)
    for name, count in ("events", events), ("rows", events // 10):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(files := -(-count // _FILE_ROWS)):
            size, span = count // files, 365 * _DAY // files
            keys = random.integers(events // 50, size=size) * (random.random(size) >= 0.1)
            times = np.sort(random.integers(number * span, (number + 1) * span, size))
            columns = {"user": keys, "happened": pa.array(times, pa.timestamp("us"))}
            if name == "events":
                kinds = pa.array(["view", "cart", "buy", "return"]).take(
                    random.integers(4, size=size)
                )
                columns |= {"amount": random.lognormal(3, 1, size).round(2), "kind": kinds}
            else:
                columns["y"] = random.integers(2, size=size)
            pq.write_table(pa.table(columns), folder / name / f"{number:03d}.parquet")


def _matches_pandas(folder: Path, parts: list[Path]) -> bool:
    """For the last rows of the hot key and of some others."""
    rows = pd.read_parquet(parts[0]).tail(40)
    filters = [("user", "in", rows["user"].unique().tolist())]
    events = pd.read_parquet(folder / "events", filters=filters)
    for row in rows.itertuples():
        start = row.happened - pd.Timedelta(days=30)
        seen = events[
            (events["user"] == row.user) & events["happened"].between(start, row.happened, "left")
        ]
        ours = row.e_by_user_amount_sum_30d, row.e_by_user_kind_distinct_30d
        if not np.allclose(ours, (seen["amount"].sum(), seen["kind"].nunique()), rtol=1e-12):
            return False
    return bool((rows["user"] == 0).any())


def at_scale(events: int) -> dict[str, Any]:
    table = {"path": "events", "time": "happened", "by": "user", "windows": ["1d", "7d", "30d"]}
    config = {"input": {"path": "rows", "time": "happened"}, "tables": {"e": table}}
    config |= {"trainer": {"label": "y"}, "parallelism": {"memory": "2GB"}}
    sizes, is_equal = {}, True
    for count in events // 10, events:
        _write_log(folder := _FOLDER / str(count), count)
        measured, steps = _run(folder, config, "--until", "Join")
        sizes[count] = measured.figures()
        is_equal &= _matches_pandas(folder, parts := _joined(steps))
        sizes[count]["features"] = len(pq.read_schema(parts[0])) - 3
        shutil.rmtree(folder)
    small, large = sizes.values()
    growth = round(large["seconds"] / small["seconds"], 1)
    return {"events": sizes, "peak_mb": large["peak_mb"], "growth": growth, "equal": is_equal}


def serving() -> dict[str, Any]:
    """One client sends one row at a time, each at a moment that the server has not seen."""
    folder, config = _flights()
    model = _run(folder, config)[1]["Trainer"]["artifacts"]["model"]
    latest = pd.read_parquet(folder / "rows.parquet").sort_values("happened").tail(3000)
    latest["happened"] += pd.to_timedelta(np.arange(len(latest)) % 60, "s")
    rows = latest.drop(columns=["id", "late"]).astype(str).to_dict("records")
    seconds, replies = [], []
    with started([*_FULLCOUNT, "serve", model, "--port", "0"]) as (port, _):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        for body in [json.dumps({"rows": [row]}).encode() for row in rows]:
            start = time.perf_counter()
            connection.request("POST", "/predict", body)
            replies.append(connection.getresponse().read())
            seconds.append(time.perf_counter() - start)
    served = [json.loads(reply)["predictions"][0]["probability_1"] for reply in replies]
    return {
        "row_ms": round(1000 * statistics.median(seconds), 2),
        "p99_ms": round(1000 * float(np.quantile(seconds, 0.99)), 2),
        "equal": served == Predictor(model)(latest)["probability_1"].tolist(),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parts: dict[str, Callable[[], dict[str, Any]]] = {
        "duckdb": against_duckdb,
        "scale": lambda: at_scale(args.events),
        "serving": serving,
    }
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--events", type=int, default=50_000_000)
    args = parser.parse_args()
    results = {name: parts[name]() for name in args.parts}
    figures = {key: value for result in results.values() for key, value in result.items()}
    missed = [key for key, target in _TARGETS.items() if figures.get(key, 0) > target]
    missed += [f"{name}'s values" for name, result in results.items() if not result["equal"]]
    print(json.dumps(results | {"targets": _TARGETS, "missed": missed}, indent=1))
    print(f"See {save_results('history', results)}.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
