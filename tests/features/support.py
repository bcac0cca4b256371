"""Runs a config on a small table, and reads what it made without fullcount."""

import json
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from fullcount.cli import main
from tests.compatibility.surface import printed

MATERIALIZED = {"transform": {"materialize": True}}


def configure(folder, data, **sections):
    """`data` is CSV text, a data frame for CSV, or an Arrow table for Parquet."""
    folder.mkdir(exist_ok=True)
    if isinstance(data, pa.Table):
        pq.write_table(data, folder / "data", version="2.6")
    elif data is not None:
        text = data if isinstance(data, str) else data.to_csv(index=False)
        (folder / "data").write_text(text, encoding="utf-8")
    config = {"name": "t", "features": "auto", **sections}
    config["input"] = {"path": "data", **config.get("input", {})}
    config["trainer"] = {"label": "y", "trees": 5, **config.get("trainer", {})}
    (folder / "t.yaml").write_text(json.dumps(config, indent=1, ensure_ascii=False), "utf-8")
    return folder / "t.yaml"


def run(folder, data, *flags, **sections):
    """The run's summary, with every artifact's folder under its key."""
    summary = json.loads(printed("run", configure(folder, data, **sections), "--json", *flags))
    components = summary["components"].values()
    return {
        k: Path(uri) for component in components for k, uri in component["artifacts"].items()
    } | summary


def rows(summary, key="examples", split="train"):
    return pq.read_table(summary[key] / f"Split-{split}")


def frame(summary, key="examples", split="train"):
    return pd.DataFrame(rows(summary, key, split).to_pydict())


def features(summary):
    signature = json.loads((summary["model"] / "Format-Serving" / "signature.json").read_text())
    return [feature["name"] for feature in signature["features"]]


def refusal(capfd, command, config):
    """The message of a command that must fail as the user's fault."""
    capfd.readouterr()
    assert main([command, str(config)]) == 2
    error = capfd.readouterr().err
    assert "Traceback" not in error
    return error.partition("fullcount: ")[2]


def line_of(config, text):
    return next(n for n, line in enumerate(config.read_text().split("\n"), 1) if text in line)
