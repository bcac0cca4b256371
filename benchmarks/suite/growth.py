"""The parts that show how time and memory follow the rows, columns, files and budget."""

import json
from functools import partial
from pathlib import Path

from benchmarks.criteo_data import COLUMNS
from benchmarks.suite.bench import Bench
from benchmarks.suite.inputs import FILES
from benchmarks.suite.results import OURS, Entries, check, note, rows_text, table, target, timing

_BUDGET_MB = 1000
# The other steps read no rows.
_STAGES = ("ExampleGen", "StatisticsGen", "Transform", "Trainer")


def rows(bench: Bench) -> Entries:
    """From CSV to transformed examples, at the usual and the largest size."""
    sizes = (bench.sizes.rows, bench.sizes.large)
    inputs = {rows_text(size): (bench.inputs.csv(size), size) for size in sizes}
    yield from _growth(bench, "Growth with rows", inputs, sizes[1] / sizes[0])


def columns(bench: Bench) -> Entries:
    """Each step's cost for a cell, with `features` on a usual table and on a wide one."""
    shapes = (bench.sizes.rows, len(COLUMNS)), (bench.sizes.small, bench.sizes.columns)
    title, costs = "Growth with columns", dict[str, dict[str, float]]()
    tables = (bench.inputs.csv(size, columns=width) for size, width in shapes)
    runs = bench.in_turns(*(partial(bench.pipeline, t, "Trainer", features=True) for t in tables))
    for (size, width), run in zip(shapes, runs, strict=True):
        yield timing(title, f"{OURS}, {rows_text(size)} of {width:,} columns", run)
        kept = run.result["components"]["Trainer"]["rows_out"]
        yield check(f"{title}: every row of {width:,} columns is kept", kept == size)
        for stage in _STAGES:
            cost = 1e9 * run.stages[stage] / (size * width)
            costs.setdefault(stage, {})[f"{width:,} columns, ns a cell"] = cost
    yield table(f"{title}: steps", costs)
    for stage, by_width in costs.items():
        narrow, wide = by_width.values()
        claim, applies = f"{title}: {stage}, wide / narrow", bench.sizes.rows >= 10**6
        yield target(claim, wide / narrow, most=2, applies=applies)


def files(bench: Bench) -> Entries:
    """From CSV to transformed examples, with as many rows in a few files and in very many."""
    size, counts = bench.sizes.rows, (FILES, bench.sizes.files)
    inputs = {f"{count:,} files": (bench.inputs.csv(size, count), size) for count in counts}
    yield from _growth(bench, f"Growth with files, {rows_text(size)}", inputs, None)


def budget(bench: Bench) -> Entries:
    """`fullcount stats` on the largest size, under a small memory budget."""
    size = bench.sizes.large
    run = bench.stats(bench.inputs.csv(size), None, f"--memory={_BUDGET_MB}MB")
    yield timing(
        f"Statistics of {rows_text(size)} of CSV", f"{OURS}, {_BUDGET_MB:,} MB budget", run
    )
    yield check(f"Under the budget we count all {size:,} rows", run.result["rows"] == size)
    yield target("Statistics: peak memory / budget", run.figures["peak_mb"] / _BUDGET_MB, most=1)
    found = run.result["columns"]
    if bounds := {name: c["approximate"] for name, c in found.items() if "approximate" in c}:
        yield note(f"Approximate under that budget: {json.dumps(bounds)}")


def _growth(
    bench: Bench,
    title: str,
    inputs: dict[str, tuple[Path, int]],
    factor: float | None,
) -> Entries:
    """`inputs` are two folders with their rows. `factor` is how much larger the second job is."""
    runs, kept = {}, []
    for name, (data, size) in inputs.items():
        runs[name] = run = bench.pipeline(data, "Transform")
        kept.append(run.result["components"]["Transform"]["rows_out"] == size)
        yield timing(title, f"{OURS}, {name}", run)
    yield check(f"{title}: both runs keep every row", all(kept))
    steps = {s: {f"{name}, s": run.stages[s] for name, run in runs.items()} for s in _STAGES[:-1]}
    yield table(f"{title}: steps", steps)
    first, second = (run.figures for run in runs.values())
    for what, key in (("time", "seconds"), ("peak memory", "peak_mb")) if factor else ():
        yield target(f"{title}: {what}, larger / smaller", second[key] / first[key], most=factor)
