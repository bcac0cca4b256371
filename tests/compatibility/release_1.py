"""Run with release 1's code: runs each config in a folder, and saves what that release said."""

import json
import sys
from pathlib import Path

from fullcount.orchestration.config import _FIELDS
from surface import flags, printed, signatures


def dotted_keys(fields, prefix=""):
    for key, kind in fields.items():
        yield from dotted_keys(kind, f"{prefix}{key}.") if type(kind) is dict else [prefix + key]


def record(config):
    printed("run", config)
    printed("run", config)  # A repeated run is stored in another way.
    data = config.parent / json.loads(config.read_text())["input"]["path"]
    printed("predict", config, data, "--to", config.with_suffix(".csv"))
    return {
        command: json.loads(printed(command, config, "--json")) for command in ("runs", "lineage")
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    said = {config.stem: record(config) for config in sorted(folder.glob("*.yaml"))}
    said |= {"signatures": signatures(), "flags": flags(), "keys": list(dotted_keys(_FIELDS))}
    (folder / "said.json").write_text(json.dumps(said))
