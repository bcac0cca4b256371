"""The whole job from and to an object store, beside the same job on this machine's disk.

`make bench-store` runs it on SeaweedFS. It fails if the models differ or the target is missed.
"""

import argparse
import json
import shutil
import statistics
import sys
import uuid
from pathlib import Path
from typing import Any

import yaml

from benchmarks.criteo_data import write_criteo
from benchmarks.measure import RESULTS, ROOT, measure, save_results
from fullcount.storage import locations, objects
from fullcount.storage.paths import Location, Url, location_of

_TARGET = 1.5
_FOLDER = RESULTS / "store"


def run(data: Location, output: Location) -> tuple[dict[str, Any], Any]:
    """The figures, and the digests of the examples and of the trees."""
    config = yaml.safe_load((ROOT / "configs" / "criteo-features.yaml").read_text())
    config["input"]["path"], config["output"] = str(data), str(output)
    (file := _FOLDER / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    measured = measure([sys.executable, "-m", "fullcount", "run", file, "--json"])
    summary = json.loads(measured.stdout)
    made = {
        key: uri
        for step in summary["components"].values()
        for key, uri in step["artifacts"].items()
    }
    digests = [
        locations.contents(location_of(made["examples"]) / "Split-train"),
        locations.contents(made["model"])["Format-Serving/model.json"],
    ]
    locations.discard([output])
    return measured.figures() | summary.get("store", {}), digests


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Url, metavar="URL", help="a prefix to work below")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    data, prefix = write_criteo(_FOLDER / str(args.rows), args.rows), args.store / uuid.uuid4().hex
    shutil.rmtree(_FOLDER / "out", ignore_errors=True)
    try:
        for file in data.iterdir():
            objects.upload(file, prefix / "data" / file.name)
        sides: dict[str, tuple[Location, Location]] = {
            "local": (Path(data), _FOLDER / "out"),
            "store": (prefix / "data", prefix / "out"),
        }
        pairs = [{name: run(*side) for name, side in sides.items()} for _ in range(args.repeats)]
    finally:
        locations.discard([prefix])
    figures = {name: [pair[name][0] for pair in pairs] for name in sides}
    local, stored = (
        statistics.median(measured["seconds"] for measured in figures[name]) for name in sides
    )
    is_equal = all(pair["local"][1] == pair["store"][1] for pair in pairs)
    results = {**figures, "ratio": round(stored / local, 2), "target": _TARGET, "equal": is_equal}
    print(json.dumps(results, indent=1), f"See {save_results('store', results)}.", sep="\n")
    return int(not is_equal or stored > _TARGET * local)


if __name__ == "__main__":
    sys.exit(main())
