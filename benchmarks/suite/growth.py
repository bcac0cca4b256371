"""The parts that show how time and memory follow the rows, columns, files and workers."""

import json
from pathlib import Path

from benchmarks.criteo_data import COLUMNS
from benchmarks.suite.bench import Bench, Run
from benchmarks.suite.inputs import FILES
from benchmarks.suite.results import OURS, Entries, check, note, rows_text, table, target, timing

_PROJECTED_CORES = 64
_BUDGET_MB = 1000
# The other steps read no rows.
_STAGES = ("ExampleGen", "StatisticsGen", "Transform", "Trainer")


def rows(bench: Bench) -> Entries:
    """From CSV to transformed examples, at the usual and the largest size."""
    sizes = (bench.sizes.rows, bench.sizes.large)
    inputs = {rows_text(size): (bench.inputs.csv(size), size) for size in sizes}
    yield from _growth(bench, "Growth with rows", inputs, sizes[1] / sizes[0])


def columns(bench: Bench, until: str = "StatisticsGen") -> Entries:
    """From CSV to statistics, with the same rows in few and many columns."""
    widths, size = (len(COLUMNS), bench.sizes.columns), bench.sizes.small
    inputs = {f"{n:,} columns": (bench.inputs.csv(size, columns=n), size) for n in widths}
    title = f"Growth with columns, {rows_text(size)}, until {until}"
    yield from _growth(bench, title, inputs, widths[1] / widths[0], until, derived=True)


def wide_transform(bench: Bench) -> Entries:
    """The same through Transform, which then traces a vocabulary for each text column."""
    return columns(bench, "Transform")


def files(bench: Bench) -> Entries:
    """From CSV to transformed examples, with as many rows in a few files and in very many."""
    size, counts = bench.sizes.rows, (FILES, bench.sizes.files)
    inputs = {f"{count:,} files": (bench.inputs.csv(size, count), size) for count in counts}
    yield from _growth(bench, f"Growth with files, {rows_text(size)}", inputs, None)


def workers(bench: Bench) -> Entries:
    """One worker against all: each step's serial share, and what that projects for 64 cores."""
    if (count := bench.workers) == 1:
        yield note("The serial shares need at least two workers.")
        return
    size = bench.sizes.rows
    data, title = bench.inputs.csv(size), f"The whole job by workers, {rows_text(size)}"
    many = bench.pipeline(data, "Trainer")
    yield timing(title, f"{OURS}, {count} workers", many)
    one = bench.pipeline(data, "Trainer", 1)
    yield timing(title, f"{OURS}, 1 worker", one)
    described = [bench.stats(data, 1), bench.stats(data)]
    same = one.result["metrics"] == many.result["metrics"] and _statistics(one) == _statistics(many)
    same &= described[0].result == described[1].result
    yield check("The workers change neither statistics nor metrics", same)
    pairs = {stage: [run.stages[stage] for run in (one, many)] for stage in _STAGES}
    rest = [run.seconds - sum(run.stages[stage] for stage in _STAGES) for run in (one, many)]
    pairs["start-up and the rest"] = rest
    pairs["the whole command"] = [one.seconds, many.seconds]
    pairs["fullcount stats"] = [run.seconds for run in described]
    shares = {name: amdahl(alone, shared, count) for name, (alone, shared) in pairs.items()}
    yield table(f"Serial shares at {rows_text(size)}", shares)
    yield note(
        f"The {_PROJECTED_CORES}-core figures are Amdahl's law on these two runs, not "
        "measurements. They assume a work unit for every core, and no limit from memory or disk."
    )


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


def amdahl(alone: float, shared: float, count: int) -> dict[str, float]:
    """From the seconds with one worker and with `count`."""
    serial = min(1.0, max(0.0, (count * shared / alone - 1) / (count - 1)))
    return {
        "1 worker, s": alone,
        f"{count} workers, s": shared,
        "serial, %": 100 * serial,
        f"projected speed-up on {_PROJECTED_CORES} cores": 1
        / (serial + (1 - serial) / _PROJECTED_CORES),
    }


def _growth(
    bench: Bench,
    title: str,
    inputs: dict[str, tuple[Path, int]],
    factor: float | None,
    until: str = "Transform",
    derived: bool = False,
) -> Entries:
    """`inputs` are two folders with their rows. `factor` is how much larger the second job is."""
    runs, kept = {}, []
    for name, (data, size) in inputs.items():
        runs[name] = run = bench.pipeline(data, until, derived=derived)
        kept.append(run.result["components"][until]["rows_out"] == size)
        yield timing(title, f"{OURS}, {name}", run)
    yield check(f"{title}: both runs keep every row", all(kept))
    stages = _STAGES[: _STAGES.index(until) + 1]
    steps = {s: {f"{name}, s": run.stages[s] for name, run in runs.items()} for s in stages}
    yield table(f"{title}: steps", steps)
    first, second = (run.figures for run in runs.values())
    for what, key in (("time", "seconds"), ("peak memory", "peak_mb")) if factor else ():
        yield target(f"{title}: {what}, larger / smaller", second[key] / first[key], most=factor)


def _statistics(run: Run) -> list[bytes]:
    folder = Path(run.result["components"]["StatisticsGen"]["artifacts"]["statistics"])
    return [file.read_bytes() for file in sorted(folder.glob("Split-*/FeatureStats.pb"))]
