"""Our default model beside CatBoost's, YDF's and skrub's, on public tables, by loss and time.

Every learner trains on a table's train rows and is scored on its test rows: log loss for classes,
RMSE for amounts. A time is that of whole commands, from reading the CSV to writing predictions.
Results are kept as they come, and a run replaces only those of its tables and learners.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.measure import RESULTS, ROOT, environment, measure
from benchmarks.peers import learners
from benchmarks.quality_tables import CLASSES, GROUPS, TABLES
from benchmarks.suite.bench import FULLCOUNT
from benchmarks.suite.inputs import locked_python

OURS, TUNED = "fullcount", "tuned"
PEERS = list(learners.LEARNERS)
_LOCK = ROOT / "benchmarks" / "peers" / "learners.lock"
DATA = RESULTS / "quality"
_TRIALS = 30
_SMALLEST_PROBABILITY = 1e-7

Results = Mapping[str, Mapping[str, Mapping[str, float]]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--groups", nargs="+", choices=GROUPS, default=["eight", "unseen"])
    add("--tables", nargs="+", choices=TABLES, metavar="TABLE", help="of those groups, only these")
    add("--learners", nargs="*", choices=[OURS, TUNED, *PEERS], default=[OURS, *PEERS])
    add("--data", type=Path, default=DATA, metavar="DIR")
    args = parser.parse_args()
    folder = args.data.absolute()
    names = [n for group in args.groups for n in GROUPS[group] if n in (args.tables or TABLES)]
    python, path = prepare(folder, names), folder / "results.json"
    results = json.loads(path.read_text())["tables"] if path.exists() else {}
    for name in names:
        for learner in args.learners:
            results.setdefault(name, {})[learner] = found = _run(learner, name, folder, python)
            print(name, learner, found, file=sys.stderr)
            stored = {"version": 1, "tables": results, "environment": environment()}
            path.write_text(json.dumps(stored, indent=1))
    for group in args.groups:
        if measured := {name: results[name] for name in GROUPS[group] if name in results}:
            print(*_markdown(group, measured), sep="\n")


def prepare(folder: Path, names: Sequence[str]) -> Path:
    """Writes the tables that are missing, and returns the Python that has the peers."""
    python = locked_python(folder / "environment", _LOCK)
    if absent := [name for name in names if not (folder / name / "test.csv").exists()]:
        subprocess.run(
            [python, "-m", "benchmarks.quality_tables", folder, *absent], check=True, cwd=ROOT
        )
    return python


def _run(learner: str, name: str, folder: Path, python: Path) -> dict[str, float]:
    data, work = folder / name, folder / "work"
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir()
    to, config = work / "predictions.csv", work / "pipeline.yaml"
    commands: list[list[Any]] = [[python, "-m", learners.__name__, learner, name, data, to]]
    if learner not in PEERS:
        config.write_text(json.dumps(_config(name, data, learner == TUNED)))
        commands = [
            [*FULLCOUNT, "run", config],
            [*FULLCOUNT, "predict", config, data / "test.csv", "--to", to],
        ]
    seconds = sum(measure(command).seconds for command in commands)
    return {"loss": loss_of(name, data / "test.csv", to), "seconds": round(seconds, 1)}


def _config(name: str, data: Path, is_tuned: bool) -> dict[str, Any]:
    """The task is stated, as it is to the peers."""
    trainer: dict[str, Any] = {"label": TABLES[name].label, "task": TABLES[name].task}
    return {
        "name": name,
        "input": {"path": str(data)},
        "splits": {"train": "train.csv", "eval": "eval.csv"},
        "features": "auto",
        "trainer": trainer | ({"tune": {"trials": _TRIALS}} if is_tuned else {}),
    }


def loss_of(name: str, truth: Path, predictions: Path) -> float:
    label, guesses = TABLES[name].label, pd.read_csv(predictions)
    labels = pd.read_csv(truth, usecols=[label], dtype=str, keep_default_na=False)[label]
    if TABLES[name].task != CLASSES:
        return float(np.sqrt(np.mean((labels.astype(float) - guesses["prediction"]) ** 2)))
    codes, classes = pd.factorize("probability_" + labels)
    chances = guesses.reindex(columns=classes, fill_value=0).to_numpy()[
        np.arange(len(codes)), codes
    ]
    return float(-np.log(np.maximum(chances, _SMALLEST_PROBABILITY)).mean())


def _markdown(group: str, results: Results) -> Iterator[str]:
    shown = [
        learner
        for learner in (OURS, TUNED, *PEERS)
        if all(learner in row for row in results.values())
    ]
    ours = [learner for learner in shown if learner not in PEERS]
    peers = [learner for learner in shown if learner in PEERS]
    ratios = {
        learner: {
            name: row[learner]["loss"] / min(row[p]["loss"] for p in peers)
            for name, row in results.items()
        }
        for learner in ours
        if peers
    }
    yield f"\n### {group}\n"
    yield _line(["Table", *shown, *(f"{learner} / best peer" for learner in ratios)])
    yield "|---" * (1 + len(shown) + len(ratios)) + "|"
    for name, row in results.items():
        cells = [
            f"{row[learner]['loss']:.5g}, {row[learner]['seconds']:.0f} s" for learner in shown
        ]
        yield _line([name, *cells, *(f"{by_table[name]:.3f}" for by_table in ratios.values())])
    totals = [
        f"{sum(row[learner]['seconds'] for row in results.values()):.0f} s" for learner in shown
    ]
    yield _line(["Total", *totals, *[""] * len(ratios)])
    for title, summary in (
        ("Geometric mean", statistics.geometric_mean),
        ("Median", statistics.median),
        ("Worst", max),
    ):
        figures = [f"{summary(list(by_table.values())):.3f}" for by_table in ratios.values()]
        yield _line([title, *[""] * len(shown), *figures])


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    main()
