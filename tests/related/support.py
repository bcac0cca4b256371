"""A shop's tables, ways to run a config on them, and their features by brute force."""

import json
import math
from pathlib import Path

import numpy as np
import pandas as pd

from fullcount.data.related.plan import JoinPlan
from fullcount.pipeline.config_file import load_config
from fullcount.pipeline.run import Request, run_config

START = pd.Timestamp("2024-01-01")


def hours(numbers):
    return START + pd.to_timedelta(numbers, unit="h")


def shop(seed, orders=400, visits=150, days=20):
    """Times are whole hours, so that many events fall on a moment or on a window's start."""
    random = np.random.default_rng(seed)

    def with_gaps(values):
        return pd.Series(values).mask(random.random(len(values)) < 0.08)

    def customers(count):
        return with_gaps([f"c{n}" for n in random.zipf(1.4, count) % 12])

    events = {
        "customer": customers(orders),
        "store": random.integers(3, size=orders),
        "at": with_gaps(hours(random.integers(24 * days, size=orders))),
        "amount": with_gaps(random.lognormal(2, 1.5, orders).round(2)),
        "sku": with_gaps(random.choice(list("abcdef"), orders)),
    }
    rows = {
        "id": np.arange(visits),
        "customer": customers(visits),
        "shop": with_gaps(random.integers(4, size=visits)),
        "asked": hours(random.integers(24 * days, size=visits)),
        "y": random.integers(2, size=visits),
    }
    products = {"sku": list("abcde"), "weight": [1.5, 2, None, 4, 8], "aisle": list("xxyyz")}
    people = {"name": [f"c{n}" for n in range(1, 10)], "age": random.integers(18, 80, 9)}
    frames = map(pd.DataFrame, (rows, events, products, people))
    return dict(zip(["visits", "orders", "products", "people"], frames, strict=True))


def write(folder, frames, suffix=".parquet"):
    for name, frame in frames.items():
        path = folder / f"{name}{suffix}"
        if suffix == ".jsonl":
            frame.to_json(path, orient="records", lines=True, date_format="iso")
        else:
            (frame.to_csv if suffix == ".csv" else frame.to_parquet)(path, index=False)


def shop_config(suffix=".parquet", **orders):
    products = {"path": f"products{suffix}", "by": "sku"}
    events = {"path": f"orders{suffix}", "time": "at", "tables": {"products": products}}
    events["by"] = ["customer", ["customer", {"shop": "store"}], []]
    events["windows"] = ["1h", "1d", "5d"]
    events["columns"] = ["amount", "sku", "products_weight", "products_aisle"]
    return {
        "input": {"path": f"visits{suffix}", "time": "asked"},
        "tables": {
            "orders": {key: value for key, value in (events | orders).items() if value is not None},
            "people": {"path": f"people{suffix}", "by": {"customer": "name"}},
        },
        "trainer": {"label": "y", "trees": 3},
    }


def config_file(folder, config):
    (path := folder / "job.yaml").write_text(json.dumps({"name": "t", "output": "out", **config}))
    return path


def run(folder, config, until=None):
    return run_config(load_config(config_file(folder, config)), Request(until), lambda *_: None)


def examples_of(summary, step="Join"):
    folder = Path(summary["components"][step]["artifacts"]["examples"])
    parts = sorted(folder.glob("Split-*/*.parquet"))
    frames = [pd.read_parquet(p).assign(split=p.parent.name.partition("-")[2]) for p in parts]
    return pd.concat(frames, ignore_index=True)


def plan_of(summary):
    folder = Path(summary["components"]["Join"]["artifacts"]["examples"])
    return JoinPlan.among(json.loads((folder / "_fullcount.json").read_text())["details"])


def brute_force(rows, time, events, table):
    """Each of the table's features, by a loop over the rows and their events."""
    known = events[table.table.time] + pd.Timedelta(table.table.delay or 0)
    events = events.assign(known=known).dropna(subset="known").sort_values("known", kind="stable")
    events, answers = events.to_dict("records"), {feature.name: [] for feature in table.features}
    for row in rows.to_dict("records"):
        for grouping in table.groupings:
            has_key = not any(pd.isna(row[name]) for name in grouping.row_columns)
            earlier = [
                event
                for event in events
                if event["known"] < row[time] and all(event[b] == row[a] for a, b in grouping.keys)
            ]
            windows = {
                length: [e for e in earlier if e["known"].value >= row[time].value - length * 1000]
                for length in {feature.length for feature in grouping.features}
            }
            for feature in grouping.features:
                seen = windows[feature.length] if feature.window else earlier
                answers[feature.name].append(_answer(feature, seen, row[time]) if has_key else None)
    return pd.DataFrame(answers)


def _answer(feature, events, moment):
    values = [e[feature.column] for e in events if feature.column]
    present = [value for value in values if value is not None and value == value]
    match feature.aggregate:
        case "count":
            return len(events)
        case "sum":
            return math.fsum(present)
        case "distinct":
            return len(set(present))
        case "seconds_since_last" | "seconds_since_first" if events:
            event = events[0 if feature.aggregate.endswith("first") else -1]
            return (moment - event["known"]).total_seconds()
        case "last" if events:
            return values[-1]
        case "mean" if present:
            return math.fsum(present) / len(present)
        case "min" | "max" if present:
            return {"min": min, "max": max}[feature.aggregate](present)
        case "share" if present:
            return present.count(feature.value) / len(present)
        case "share_over" if present:
            return sum(value > float(feature.value) for value in present) / len(present)
    return None


def assert_same(actual, expected):
    """To the last bit."""
    for name in expected:
        ours, theirs = (
            [None if pd.isna(v) else v for v in side[name]] for side in (actual, expected)
        )
        assert ours == theirs, name
