"""A second `fit` in a process beside CatBoost's default, on the tables of `bench-quality`.

Each learner gets a table's train rows as a data frame, and is scored on its test rows. "fit" keeps
a third of them to judge its model on, and "sklearn" learns from all.
"""

import argparse
import json
import statistics
import subprocess
import sys

from benchmarks.measure import RESULTS, ROOT, environment
from benchmarks.peers import second_fit
from benchmarks.quality import DATA, loss_of, prepare
from benchmarks.quality_tables import GROUPS, TABLES

PEER = "CatBoost"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tables = [*GROUPS["eight"], *GROUPS["unseen"]]
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=tables, metavar="TABLE")
    parser.add_argument("--learners", nargs="+", default=list(second_fit.LEARNERS))
    args = parser.parse_args()
    peers_python, path = prepare(DATA, args.tables), RESULTS / "fit.json"
    results = json.loads(path.read_text())["learners"] if path.exists() else {}
    (to := DATA / "fit").mkdir(exist_ok=True)
    for learner in args.learners:
        python = peers_python if learner == PEER else sys.executable
        command = [python, "-m", second_fit.__name__, learner, DATA, to, *args.tables]
        subprocess.run(list(map(str, command)), check=True, cwd=ROOT)
        results[learner] = results.get(learner, {}) | {
            name: {
                "seconds": float((to / f"{name}.seconds").read_text()),
                "loss": loss_of(name, DATA / name / "test.csv", to / f"{name}.csv"),
            }
            for name in args.tables
        }
        path.write_text(json.dumps({"learners": results, "environment": environment()}, indent=1))
    print(f"| Learner | Median seconds | Time over {PEER}'s, median | Loss over {PEER}'s, median |")
    print("|---|---|---|---|")
    for learner in args.learners:
        pairs = [(results[learner][name], results[PEER][name]) for name in args.tables]
        seconds = statistics.median(ours["seconds"] for ours, _ in pairs)
        time, loss = (statistics.median(a[key] / b[key] for a, b in pairs) for key in pairs[0][0])
        print(f"| {learner} | {seconds:.1f} | {time:.2f} | {loss:.3f} |")


if __name__ == "__main__":
    main()
