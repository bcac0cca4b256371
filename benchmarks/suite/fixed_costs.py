"""The parts that measure what a run costs whatever its rows: imports, and starting workers."""

import subprocess
import sys

from benchmarks.measure import ROOT
from benchmarks.suite.bench import FULLCOUNT, Bench, Run
from benchmarks.suite.results import OURS, Entries, check, rows_text, target, timing

# A few seconds vary more than minutes do, and cost little to repeat.
_SHORT_REPEATS = 3
_THREAD_FLAGS = ["--direct_running_mode=multi_threading"]
_PROCESS_FLAGS = ["--direct_running_mode=multi_processing", "--direct_num_workers=0"]


def flights(bench: Bench) -> Entries:
    """The flights job and its cached rerun, against importing TensorFlow."""
    if not (ROOT / "data" / "flights" / "flights.csv").exists():
        subprocess.run([sys.executable, ROOT / "data" / "unpack_flights.py"], check=True)
    title, repeats = "The flights job", max(bench.repeats, _SHORT_REPEATS)
    words = [*FULLCOUNT, "run", "benchmarks/flights.yaml", "--json", "--workers", bench.workers]
    yield timing(title, "import tensorflow", loading := _import_tensorflow(bench))
    first = bench.run("flights", lambda root: [*words, "--output", root], repeats=repeats)
    yield timing(title, OURS, first)
    again = bench.run("flights again", lambda _: [*words, "--output", first.root], repeats=repeats)
    yield timing(title, f"{OURS}, all cached", again)
    # A gate has no result to reuse.
    reused = all(
        step["cached"] for step in again.result["components"].values() if step["artifacts"]
    )
    same = again.result["metrics"] == first.result["metrics"]
    yield check("The rerun reuses every step and gives the same metrics", reused and same)
    for claim, run, most in (("flights", first, 3), ("its cached rerun", again, 1)):
        ratio = run.seconds / loading.seconds
        yield target(f"{claim} / import tensorflow", ratio, most=most, applies=bench.workers == 2)


def start_up(bench: Bench) -> Entries:
    """100 rows to statistics and to a model, against importing TensorFlow."""
    title, repeats = "To statistics, 100 rows", max(bench.repeats, _SHORT_REPEATS)
    yield timing(title, "import tensorflow", loading := _import_tensorflow(bench))
    run = bench.pipeline(bench.inputs.csv(100), "StatisticsGen", repeats=repeats)
    yield timing(title, OURS, run)
    counted = run.result["components"]["StatisticsGen"]["rows_out"]
    yield check("The statistics count all 100 rows", counted == 100)
    yield target(f"{title} / import tensorflow", run.seconds / loading.seconds, most=0.5)
    title = "To a model with features, 100 rows"
    yield timing(title, "import tensorflow", loading)
    run = bench.pipeline(bench.inputs.csv(100), "Trainer", features=True, repeats=repeats)
    yield timing(title, OURS, run)
    yield target(f"{title} / import tensorflow", run.seconds / loading.seconds, most=0.75)


def processes(bench: Bench) -> Entries:
    """The whole job with Beam's flags for worker processes, against threads."""
    for size, stated, most in ((800, 800, 1.6), (bench.sizes.rows, 10**6, 1.25)):
        data, title = bench.inputs.csv(size), f"The whole job by mode, {rows_text(size)}"
        threads = bench.pipeline(data, "Trainer", beam_args=_THREAD_FLAGS)
        yield timing(title, f"{OURS}, threads", threads)
        other = bench.pipeline(data, "Trainer", beam_args=_PROCESS_FLAGS)
        yield timing(title, f"{OURS}, processes", other)
        same = threads.result["metrics"] == other.result["metrics"]
        yield check(f"{title}: the metrics are equal", same)
        ratio = other.seconds / threads.seconds
        yield target(f"{title}: processes / threads", ratio, most=most, applies=size == stated)


def _import_tensorflow(bench: Bench) -> Run:
    command, repeats = (
        [sys.executable, "-c", "import tensorflow"],
        max(bench.repeats, _SHORT_REPEATS),
    )
    return bench.run("import tensorflow", lambda _: command, repeats=repeats)
