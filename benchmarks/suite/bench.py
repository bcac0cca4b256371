"""Runs and measures the commands that the parts compare."""

import json
import shutil
import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from benchmarks.measure import ROOT, measure
from benchmarks.peers import stock
from benchmarks.peers.by_hand import TREES
from benchmarks.suite.inputs import Inputs, cached

FULLCOUNT = [sys.executable, "-m", "fullcount"]


@dataclass(frozen=True)
class Sizes:
    """Rows: a pipeline's two sizes, the size for statistics and growth, and one day's."""

    small: int
    rows: int
    large: int
    columns: int = 1000
    files: int = 2000
    day: int = 100_000


@dataclass(frozen=True)
class Run:
    """The median of a command's repeats. `result` is its JSON, and `root` holds what it wrote."""

    figures: dict[str, Any]
    result: Any
    root: Path

    @property
    def seconds(self) -> float:
        return self.figures["seconds"]

    @property
    def stages(self) -> dict[str, float]:
        return self.figures["stages"]


@dataclass
class Bench:
    """A command that two parts need is measured once."""

    sizes: Sizes
    inputs: Inputs
    work: Path
    workers: int
    repeats: int = 1
    stock_repeats: int = 1
    # By command, each repeat's figures and result.
    _repeats: dict[str, list[tuple[dict[str, Any], Any]]] = field(default_factory=dict)
    _turn: int = sys.maxsize

    def run(
        self,
        name: str,
        command: Callable[[Path], Sequence[Any]],
        read: Callable[[str, Path], Any] = lambda stdout, _: json.loads(stdout or "null"),
        repeats: int | None = None,
    ) -> Run:
        """`command` and `read` get a folder that is empty at the start of each repeat."""
        runs = self._repeats.setdefault(name, [])
        while len(runs) < min(repeats or self.repeats, self._turn):
            root = self.emptied(name)
            print(f"  {name}: ", end="", file=sys.stderr, flush=True)
            done = measure(command(root), {"POLARS_MAX_THREADS": str(self.workers)})
            print(f"{done.seconds:.1f} s", file=sys.stderr)
            runs.append((done.figures(), read(done.stdout, root)))
        return self._median(name)

    def in_turns(self, *commands: Callable[[], Run]) -> list[Run]:
        """Alternates the commands' repeats, so that a machine's slow minutes fall on all alike."""
        try:
            for turn in range(1, self.repeats + 1):
                self._turn = turn
                runs = [command() for command in commands]
            return runs
        finally:
            self._turn = sys.maxsize

    def measured(self, name: str) -> Run | None:
        return self._median(name) if self._repeats.get(name) else None

    def _median(self, name: str) -> Run:
        runs = self._repeats[name]
        seconds = [figures["seconds"] for figures, _ in runs]
        figures, result = runs[seconds.index(statistics.median_low(seconds))]
        figures = {**figures, "repeats": seconds}
        if isinstance(result, dict) and "components" in result:
            figures["stages"] = {n: c["seconds"] for n, c in result["components"].items()}
        return Run(figures, runs[-1][1], self.root(name))

    def root(self, name: str) -> Path:
        return self.work / "-".join(name.replace(":", "").split())

    def emptied(self, name: str) -> Path:
        shutil.rmtree(root := self.root(name), ignore_errors=True)
        root.mkdir(parents=True)
        return root

    def stats(self, data: Path, workers: int | None = None, *flags: str) -> Run:
        workers = workers or self.workers
        words = [*FULLCOUNT, "stats", cached(data), "--json", "--workers", workers, *flags]
        name = " ".join(["fullcount stats", data.name, f"{workers} workers", *flags])
        return self.run(name, lambda root: [*words, "--output", root / "stats.pb"])

    def summary(self, tool: str, data: Path) -> Run:
        python = self.inputs.whylogs_python() if tool == "whylogs" else sys.executable
        words = [python, "-m", "benchmarks.peers.summaries", tool, cached(data), self.workers]
        return self.run(f"{tool} {data.name}", lambda _: words)

    def pipeline(
        self,
        data: Path,
        until: str,
        workers: int | None = None,
        features: bool = False,
        beam_args: Sequence[str] = (),
        repeats: int | None = None,
    ) -> Run:
        """`fullcount run`, with configs/criteo.py or the `features` of criteo-features.yaml."""
        workers = workers or self.workers
        config = pipeline_config(data, workers, features, beam_args)
        name = f"fullcount run {data.name} until {until} {workers} workers"
        name = " ".join([name, *["features"] * features, *beam_args])
        return self.run(name, partial(run_command, config, until), repeats=repeats)

    def by_hand(self, learner: str, data: Path) -> Run:
        words = [sys.executable, "-m", "benchmarks.peers.by_hand", learner, cached(data)]
        return self.run(f"{learner} by hand {data.name}", lambda root: [*words, root, self.workers])

    def script(self, job: str, source: Path, label: str) -> Run:
        """A job of peers/stock.py on `source`."""
        words = [sys.executable, "-m", stock.__name__, job, source]
        return self.run(
            f"stock {job} {label}",
            lambda root: [*words, root, self.workers],
            lambda _, root: script_summary(root),
            self.repeats if job == "drop-in" else self.stock_repeats,
        )


def run_command(config: dict[str, Any], until: str, root: Path) -> list[Any]:
    """Saves the config in `root`, which is also its output."""
    (root / "pipeline.yaml").write_text(json.dumps(config))
    return [*FULLCOUNT, "run", root / "pipeline.yaml", "--until", until, "--json"]


def pipeline_config(
    data: Path, workers: int, features: bool, beam_args: Sequence[str] = ()
) -> dict[str, Any]:
    config: dict[str, Any] = {
        "name": stock.PIPELINE,
        "input": {"path": str(cached(data))},
        "parallelism": {"workers": workers, "beam_args": beam_args},
        "trainer": {"label": "label", "task": "classification", "trees": TREES},
        "output": ".",
    }
    if features:
        example = yaml.safe_load((ROOT / "configs" / "criteo-features.yaml").read_text())
        config["parallelism"]["memory"] = example["parallelism"]["memory"]
        return config | {"features": example["features"]}
    module_file = str(ROOT / "configs" / "criteo.py")
    return config | {"transform": {"module_file": module_file, "statistics": False}}


def script_summary(root: Path) -> dict[str, Any] | None:
    """What ML Metadata recorded of the pipeline that ran in `root`, if one did."""
    from fullcount.pipeline.config import MetadataConfig
    from fullcount.pipeline.mlmd import open_store
    from fullcount.pipeline.mlmd_import import runs_in_store
    from fullcount.pipeline.summary import summarize
    from fullcount.storage.files import METADATA_FILE

    if not (root / METADATA_FILE).exists():
        return None
    store = open_store(MetadataConfig(), root / METADATA_FILE)
    return summarize(runs_in_store(store, stock.PIPELINE)[-1])
