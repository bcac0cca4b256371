"""The parts that compare whole commands with other tools."""

import json
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.agreement import differences, load_statistics
from benchmarks.peers.by_hand import LEARNERS
from benchmarks.suite.bench import Bench, Run
from benchmarks.suite.results import OURS, Entries, check, note, rows_text, table, target, timing

STOCK = "stock TFX"
_FLOORS = ("floor: Polars", "floor: Arrow", "floor: DuckDB")
_WITH_FEATURES, _WITH_MODULE = f"{OURS}, features", f"{OURS}, module file"
_MOST_OVER_SCRIPT = {10**6: 0.8, 10**7: 0.65}
_STAGES = ("ExampleGen", "StatisticsGen", "Transform")


def statistics(bench: Bench) -> Entries:
    """`fullcount stats` on Parquet and CSV, against DuckDB, Polars and the floor."""
    rows = bench.sizes.large
    applies = (rows, bench.workers) == (10**7, 2)
    tools = ("DuckDB SUMMARIZE", "Polars script")
    data, title = bench.inputs.parquet(rows), f"Statistics of {rows_text(rows)} of Parquet"
    yield from _summaries(bench, title, data, rows, [*tools, *_FLOORS[:2]])
    ratio = bench.stats(data).seconds / bench.summary(tools[0], data).seconds
    yield target(f"{title}: ours / DuckDB", ratio, most=1, applies=applies)
    ratio = bench.stats(data).seconds / bench.summary(tools[1], data).seconds
    yield target(f"{title}: ours / Polars", ratio, most=1, applies=applies)
    data, title = bench.inputs.csv(rows), f"Statistics of {rows_text(rows)} of CSV"
    yield from _summaries(bench, title, data, rows, [*tools, *_FLOORS])
    ratio = bench.stats(data).seconds / min(bench.summary(tool, data).seconds for tool in _FLOORS)
    yield target(f"{title}: ours / the lowest floor", ratio, most=2, applies=applies)


def whylogs(bench: Bench) -> Entries:
    """`fullcount stats` against whylogs, which is too slow for the largest size."""
    rows = bench.sizes.rows
    title = f"Statistics of {rows_text(rows)} of CSV"
    yield from _summaries(bench, title, bench.inputs.csv(rows), rows, ["whylogs"])


def stock(bench: Bench) -> Entries:
    """From CSV to transformed examples at two sizes, against stock TFX."""
    sizes, runs = sorted({bench.sizes.rows, bench.sizes.small}, reverse=True), {}
    for rows in sizes:
        data, title = bench.inputs.csv(rows), f"CSV to transformed examples, {rows_text(rows)}"
        ours = bench.pipeline(data, "Transform")
        yield timing(title, OURS, ours)
        theirs = bench.script("prepare", data, data.name)
        yield timing(title, STOCK, theirs)
        yield _stages(f"Steps at {rows_text(rows)}", ours, theirs)
        counts = [ours.result["components"][stage]["rows_out"] for stage in _STAGES]
        yield check(f"Each of our steps keeps all {rows:,} rows", set(counts) == {rows})
        if (kept := _rows_in_statistics(theirs)) != rows:
            yield note(f"Stock kept {kept:,} of {rows:,} rows, with no error, so it did less work.")
        runs[rows] = (ours.seconds, theirs.seconds)
        if rows == bench.sizes.rows:
            applies = (rows, bench.workers) == (10**6, 2)
            ratio = theirs.seconds / ours.seconds
            yield target(f"{title}: stock / ours", ratio, least=15, applies=applies)
    if len(sizes) == 1:
        yield note("The cost of a further million rows needs two sizes: set --small below --rows.")
        return
    millions = (sizes[0] - sizes[1]) / 10**6
    costs = [(a - b) / millions for a, b in zip(runs[sizes[0]], runs[sizes[1]], strict=True)]
    title = f"A further million rows, from {rows_text(sizes[1])} to {rows_text(sizes[0])}"
    yield table(title, {OURS: {"seconds": costs[0]}, STOCK: {"seconds": costs[1]}})
    if min(costs) > 0:
        yield target(f"{title}: stock / ours", costs[1] / costs[0], least=30, applies=applies)
    else:
        yield note("The two sizes are too close to give the cost of a further million rows.")


def whole_job(bench: Bench) -> Entries:
    """From CSV to an evaluated model at two sizes, against Polars with XGBoost or LightGBM."""
    sizes, added = sorted({bench.sizes.rows, bench.sizes.large}), dict[str, float]()
    for rows in sizes:
        data, title = bench.inputs.csv(rows), f"CSV to an evaluated model, {rows_text(rows)}"
        ours, *by_hand = bench.in_turns(
            partial(bench.pipeline, data, "Trainer", features=True),
            *(partial(bench.by_hand, learner, data) for learner in LEARNERS),
        )
        scripts = dict(zip(map(_script, LEARNERS), by_hand, strict=True))
        runs = {_WITH_FEATURES: ours, **scripts, _WITH_MODULE: bench.pipeline(data, "Trainer")}
        for name, run in runs.items():
            yield timing(title, name, run)
            added[name] = run.seconds - added.get(name, 0)
        peer = min(scripts.values(), key=lambda script: script.seconds)
        for name in _WITH_FEATURES, _WITH_MODULE:
            yield _same_quality(f"Beside {name}, the faster script", runs[name], peer, rows)
        most = _MOST_OVER_SCRIPT.get(rows, 1)
        applies = rows in _MOST_OVER_SCRIPT and bench.workers == 2
        ratio = ours.seconds / peer.seconds
        yield target(f"{title}: features / the faster script", ratio, most=most, applies=applies)
    peak = ours.figures["peak_mb"] / 1000
    yield target(f"{title}: peak GB with features", peak, most=1, applies=applies)
    if len(sizes) == 2:
        title = f"A further million rows to a model, up to {rows_text(rows)}"
        millions = (sizes[1] - sizes[0]) / 10**6
        yield table(
            title, {name: {"seconds": seconds / millions} for name, seconds in added.items()}
        )
        ratio = added[_WITH_MODULE] / added[_script("XGBoost")]
        yield target(f"{title}: module file / XGBoost script", ratio, most=1, applies=applies)


def _script(learner: str) -> str:
    return f"Polars and {learner} script"


def stock_trainer(bench: Bench) -> Entries:
    """From CSV to an evaluated model, against stock with XGBoost in a run_fn."""
    rows = bench.sizes.rows
    data, title = bench.inputs.csv(rows), f"CSV to an evaluated model, {rows_text(rows)}"
    ours = bench.pipeline(data, "Trainer")
    prepared = bench.root(f"stock prepare {data.name}")
    if not any(prepared.glob("Transform/transformed_examples/*/Split-eval/*")):
        yield note("Stock's Trainer was not run: it needs what the part `stock` leaves.")
        return
    trained = bench.script("train", prepared, data.name)
    yield _stages(f"Training at {rows_text(rows)}", ours, trained, ["Trainer"])
    yield _same_quality("Stock", ours, trained, rows)
    if before := bench.measured(f"stock prepare {data.name}"):
        yield timing(title, STOCK, _followed_by(before, trained))
        yield note("Stock's whole job is two commands, added without the second's start-up.")


def drop_in(bench: Bench) -> Entries:
    """The stock script with our components, which then keep stock's gzip TFRecord."""
    rows = bench.sizes.rows
    data, title = bench.inputs.csv(rows), f"CSV to transformed examples, {rows_text(rows)}"
    run = bench.script("drop-in", data, data.name)
    yield timing(title, f"{OURS} in the stock script", run)
    yield table(
        f"Steps at {rows_text(rows)} in the stock script",
        {stage: {"seconds": run.stages[stage]} for stage in _STAGES},
    )
    kept = run.result["components"]["Transform"]["rows_out"]
    yield check(f"In the stock script we keep all {rows:,} rows", kept == rows)


def tfdv(bench: Bench) -> Entries:
    """`fullcount stats` on gzip TFRecord, against TFDV."""
    rows = bench.sizes.rows
    data, title = bench.inputs.tfrecord(rows), f"Statistics of {rows_text(rows)} of gzip TFRecord"
    yield timing(title, OURS, ours := bench.stats(data))
    yield timing(title, "TFDV", theirs := bench.script("tfdv", data, data.name))
    found = differences(*(load_statistics(run.root / "stats.pb") for run in (ours, theirs)))
    yield check(f"{title}: TFDV's exact figures are ours", not found, "; ".join(found[:3]))


def summary_differences(ours: Any, theirs: Any) -> list[str]:
    """Where a peer's figures, in the shape of `stats --json`, are not ours."""
    pairs = [("rows", ours["rows"], theirs["rows"])] + [
        (f"{name}.{key}", ours["columns"][name][key], value)
        for name, figures in theirs.get("columns", {}).items()
        for key, value in figures.items()
        if key != "unique" or "approximate" not in ours["columns"][name]
    ]
    return [f"{key}: {a} != {b}" for key, a, b in pairs if not math.isclose(a, b, rel_tol=1e-9)]


def _summaries(bench: Bench, title: str, data: Path, rows: int, tools: Sequence[str]) -> Entries:
    yield timing(title, OURS, ours := bench.stats(data))
    found = [] if ours.result["rows"] == rows else [f"we read {ours.result['rows']:,} rows"]
    for tool in tools:
        yield timing(title, tool, theirs := bench.summary(tool, data))
        found += [f"{tool}: {text}" for text in summary_differences(ours.result, theirs.result)]
    yield check(f"{title}: every tool's exact figures are ours", not found, "; ".join(found[:3]))


def _stages(title: str, ours: Run, theirs: Run, stages: Sequence[str] = _STAGES) -> dict[str, Any]:
    pairs = {stage: (ours.stages[stage], theirs.stages[stage]) for stage in stages}
    return table(
        title,
        {
            name: {"ours, s": a, "stock, s": b, "stock / ours": b / a}
            for name, (a, b) in pairs.items()
        },
    )


def _rows_in_statistics(run: Run) -> int:
    folder = Path(run.result["components"]["StatisticsGen"]["artifacts"]["statistics"])
    files = folder.glob("Split-*/FeatureStats.pb")
    return sum(load_statistics(file).datasets[0].num_examples for file in files)


def _same_quality(who: str, ours: Run, theirs: Run, rows: int) -> dict[str, Any]:
    """Each side splits the rows its own way, so the AUCs differ by sampling."""
    found = json.loads(next(theirs.root.rglob("result.json")).read_text())
    auc = ours.result["metrics"]["auc"]
    tolerance = 0.002 if rows >= 10**6 else 0.002 + 5 / math.sqrt(rows)
    detail = f"{found['auc']:.4f} against our {auc:.4f}, from {found['rows']:,} rows"
    claim = f"{who} reaches our AUC within {tolerance:.3f}"
    return check(claim, abs(found["auc"] - auc) <= tolerance, detail)


def _followed_by(first: Run, trained: Run) -> Run:
    start_up = trained.seconds - trained.stages["Trainer"]
    figures = {
        key: round(first.figures[key] + trained.figures[key] - start_up, 2)
        for key in ("seconds", "cpu_seconds")
    }
    peak = max(first.figures["peak_mb"], trained.figures["peak_mb"])
    return Run({**figures, "peak_mb": peak}, None, trained.root)
