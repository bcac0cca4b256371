"""The default model's loss and time on synthetic Criteo-shaped rows."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import RESULTS, measure, save_results
from benchmarks.suite.inputs import Inputs, cached


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000)
    args = parser.parse_args()
    data = cached(Inputs(RESULTS / "data").csv(args.rows))
    config = {"name": "criteo", "input": {"path": str(data)}, "trainer": {"label": "label"}}
    with tempfile.TemporaryDirectory(dir=RESULTS) as scratch:
        (path := Path(scratch, "criteo.yaml")).write_text(json.dumps(config))
        measured = measure([sys.executable, "-m", "fullcount", "run", path, "--json"])
    print(figures := measured.figures() | json.loads(measured.stdout)["metrics"])
    save_results("quality-criteo", {"rows": args.rows, **figures})


if __name__ == "__main__":
    main()
