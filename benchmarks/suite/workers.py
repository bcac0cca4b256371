"""The part that shows what more workers gain, and how much of each step only one can do.

Run as a module, it is the `fullcount` command, and notes each step's seconds and CPU seconds.
"""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from benchmarks.measure import ROOT
from benchmarks.suite.bench import Bench, pipeline_config
from benchmarks.suite.results import Entries, check, note, rows_text, table, target
from fullcount.cli import main
from fullcount.pipeline.recorder import Recorder

_PROJECTED_CORES = 64
_STAGES = ("ExampleGen", "StatisticsGen", "Transform")
_TIMES = "times.json"


def workers(bench: Bench) -> Entries:
    """One worker against all, with `features`: each step's speed-up and serial share."""
    if (count := bench.workers) == 1:
        yield note("The serial shares need at least two workers.")
        return
    size = bench.sizes.large
    title, applies = f"Workers at {rows_text(size)}", (size, count) == (10**7, 2)
    (one,), (many,) = _runs(bench, 1, 1), _runs(bench, count, 1)
    yield check("The workers change neither statistics nor examples", one["made"] == many["made"])
    apart, rows = _runs(bench, 1, count), {}
    for stage in _STAGES:
        alone, (shared, busy) = one[stage][0], many[stage]
        serial = serial_share(shared, busy, count)
        rows[stage] = {
            "1 worker, s": alone,
            f"{count} workers, s": shared,
            f"{count} runs of 1 worker at once, s": sum(run[stage][0] for run in apart) / count,
            "serial, %": 100 * serial,
            f"projected on {_PROJECTED_CORES} cores": 1
            / (serial + (1 - serial) / _PROJECTED_CORES),
        }
        yield target(f"{title}: {stage}, speed-up", alone / shared, least=1.8, applies=applies)
        yield target(f"{title}: {stage}, serial %", 100 * serial, most=3, applies=applies)
    yield table(title, rows)
    yield note(
        f"The {_PROJECTED_CORES}-core figures are Amdahl's law on the serial share, not "
        "measurements. They assume a work unit for every core, and no limit from memory or disk."
    )


def serial_share(seconds: float, cpu_seconds: float, count: int) -> float:
    """From the time that cores were idle, whether for the GIL, a serial part or the last unit."""
    return max(0.0, (count * seconds - cpu_seconds) / (count - 1) / cpu_seconds)


def _runs(bench: Bench, workers: int, copies: int) -> list[dict[str, Any]]:
    """Copies of one run at once show how much the machine's cores slow each other."""
    config = pipeline_config(bench.inputs.csv(bench.sizes.large), workers, features=True)
    roots = [bench.emptied(f"workers {copy}") for copy in range(copies)]
    processes = []
    for root in roots:
        (root / "pipeline.yaml").write_text(json.dumps(config))
        words: list[Any] = [
            sys.executable,
            "-m",
            __name__,
            root / _TIMES,
            "run",
            root / "pipeline.yaml",
        ]
        words += ["--until", _STAGES[-1]]
        processes.append(subprocess.Popen(words, cwd=ROOT, stdout=subprocess.DEVNULL))
    if any(statuses := [process.wait() for process in processes]):
        raise RuntimeError(f"The runs exited with {statuses}.")
    return [json.loads((root / _TIMES).read_text()) | {"made": _made(root)} for root in roots]


def _made(root: Path) -> list[Any]:
    (manifest,) = root.glob("ExampleGen/examples/*/_fullcount.json")
    statistics = sorted(root.glob("StatisticsGen/statistics/*/Split-*/FeatureStats.pb"))
    return [json.loads(manifest.read_text())["files"], *map(Path.read_bytes, statistics)]


def _cpu_seconds() -> float:
    tree = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:4]) for process in tree)


def _run_noting_times(path: Path) -> int:
    times, record_step = {}, Recorder.step

    @contextmanager
    def noting(recorder: Recorder, name: str, *details: Any) -> Iterator[Any]:
        start, cpu_seconds = time.monotonic(), _cpu_seconds()
        with record_step(recorder, name, *details) as step:
            yield step
        times[name] = time.monotonic() - start, _cpu_seconds() - cpu_seconds

    Recorder.step = noting  # type: ignore[assignment,method-assign]
    status = main()
    path.write_text(json.dumps(times))
    return status


if __name__ == "__main__":
    sys.exit(_run_noting_times(Path(sys.argv.pop(1))))
