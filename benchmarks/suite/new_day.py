"""The part that shows what one more daily file costs, in time and on disk."""

import json
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.measure import measure
from benchmarks.suite.bench import Bench, Run, pipeline_config, run_command
from benchmarks.suite.inputs import cached
from benchmarks.suite.results import OURS, Entries, check, rows_text, table, target, timing

DAYS = 31
_STAGES = ("ExampleGen", "StatisticsGen", "Transform")


def new_day(bench: Bench) -> Entries:
    """Day 31 after a run on 30 days, against a run on all 31 from nothing."""
    files = sorted(cached(bench.inputs.csv(DAYS * bench.sizes.day, DAYS)).iterdir())
    folder, sizes_before = bench.root("days"), []
    config = pipeline_config(bench.emptied("days"), bench.workers, features=True)

    def arrive(days: int) -> None:
        shutil.rmtree(folder)
        folder.mkdir()
        for file in files[:days]:
            (folder / file.name).symlink_to(file)

    def last_day(root: Path) -> list[Any]:
        arrive(DAYS - 1)
        measure(command := run_command(config, "Trainer", root))
        sizes_before.append(_bytes_in(root))
        arrive(DAYS)
        return command

    title = f"Day {DAYS}, of {rows_text(bench.sizes.day)} a day"
    added, whole = bench.in_turns(
        lambda: bench.run(f"fullcount run day {DAYS}", last_day),
        lambda: bench.run("fullcount run every day", partial(run_command, config, "Trainer")),
    )
    runs = {f"{OURS}, after day {DAYS - 1}": added, f"{OURS}, from nothing": whole}
    yield from (timing(title, name, run) for name, run in runs.items())
    yield check(f"{title}: both give the same statistics and model", _made(added) == _made(whole))
    steps = {s: {f"{name}, s": run.stages[s] for name, run in runs.items()} for s in _STAGES}
    yield table(f"{title}: steps", steps)
    applies = (bench.sizes.day, bench.workers) == (100_000, 2)
    ratio = sum(map(added.stages.__getitem__, _STAGES)) / sum(
        map(whole.stages.__getitem__, _STAGES)
    )
    yield target(f"{title}: data steps / from nothing", ratio, most=0.25, applies=applies)
    ratio = _bytes_in(added.root) / sizes_before[-1]
    yield target(f"{title}: output's size / the day before's", ratio, most=1.15, applies=applies)


def _bytes_in(folder: Path) -> int:
    """A file with several links counts once."""
    files = (path.stat() for path in folder.rglob("*") if path.is_file())
    return sum({file.st_ino: file.st_size for file in files}.values())


def _made(run: Run) -> list[Any]:
    steps = run.result["components"]
    statistics = Path(steps["StatisticsGen"]["artifacts"]["statistics"]).glob("*/FeatureStats.pb")
    model = Path(steps["Trainer"]["artifacts"]["model"]) / "Format-Serving" / "model.json"
    return [*map(Path.read_bytes, sorted(statistics)), json.loads(model.read_text())]
