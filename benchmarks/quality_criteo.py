"""The default model on Criteo-shaped rows, beside release 1's, whose code comes from git."""

import argparse
import json
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.measure import RESULTS, measure, save_results
from benchmarks.suite.inputs import Inputs, cached

_RELEASE_1 = "bbce139"
# The working folder would come first on the import path, and it holds today's code.
_FROM_FOLDER = """
import runpy, sys
sys.path[0] = sys.argv.pop(1)
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000)
    args = parser.parse_args()
    data, runs = cached(Inputs(RESULTS / "data").csv(args.rows)), {}
    with tempfile.TemporaryDirectory(dir=RESULTS) as scratch:
        folder = Path(scratch)
        measure(["git", "archive", "--output", folder / "code.tar", _RELEASE_1, "fullcount"])
        with tarfile.open(folder / "code.tar") as archive:
            archive.extractall(folder, filter="data")
        earlier = [sys.executable, "-c", _FROM_FOLDER, folder]
        measure([*earlier, "fullcount.warm_up"])
        sides: dict[str, tuple[list[Any], dict[str, str]]] = {
            "release-1": ([*earlier, "fullcount"], {}),
            "today": ([sys.executable, "-m", "fullcount"], {"features": "auto"}),
        }
        for name, (command, features) in sides.items():
            config = {"name": name, "input": {"path": str(data)}, "trainer": {"label": "label"}}
            (path := folder / f"{name}.yaml").write_text(json.dumps(config | features))
            measured = measure([*command, "run", path, "--json"])
            runs[name] = measured.figures() | json.loads(measured.stdout)["metrics"]
            print(name, runs[name], flush=True)
    save_results("quality-criteo", {"rows": args.rows, "runs": runs})


if __name__ == "__main__":
    main()
