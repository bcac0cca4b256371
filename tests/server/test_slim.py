"""The packages of a pushed version, and no others, are enough to score with it."""

import json
import sys

import pandas as pd
import pyarrow.parquet as pq

from tests.deploy.support import ROOT, UV, call, without_our_packages
from tests.features.support import rows, run
from tests.model.test_predictor import FEATURES, table
from tests.server.support import serving

SCRIPT = """
import importlib.util, fullcount, pyarrow.parquet as pq
assert not any(map(importlib.util.find_spec, ["tensorflow", "tfx", "apache_beam"]))
pq.write_table(fullcount.Predictor("serving")(pq.read_table("rows.parquet")), "python.parquet")
"""


def test_the_slim_install_is_under_1_gb_and_serves(tmp_path):
    sections = {"input": {"derive": {"each": "price / visits"}}, "push": {"to": "serving"}}
    summary = run(tmp_path, table(600), features=FEATURES, **sections)
    expected = pd.read_parquet(summary["model_run"] / "eval_predictions.parquet").drop(
        columns="label"
    )
    pq.write_table(held := rows(summary, split="eval"), tmp_path / "rows.parquet")
    python = tmp_path / "slim/bin/python"
    outside = {"cwd": tmp_path, "env": without_our_packages()}
    call(UV, "venv", "--python", sys.executable, "slim", **outside)
    install = [UV, "pip", "install", "--compile-bytecode", "--python", python]
    call(*install, "-r", "serving/1/requirements.txt", **outside)
    call(*install, "--no-deps", ROOT, **outside)

    call(python, "-c", SCRIPT, **outside)
    assert pd.read_parquet(tmp_path / "python.parquet").equals(expected)
    command = [python, "-m", "fullcount"]
    for target, flags in {"serving": [], "t.yaml": ["--explain"]}.items():
        call(*command, "predict", target, "rows.parquet", "--to=found.parquet", *flags, **outside)
        assert pd.read_parquet(tmp_path / "found.parquet")[list(expected)].equals(expected)
    with serving("t.yaml", tmp_path / "log", python=python, **outside) as server:
        reply = server("/predict", json.dumps({"rows": held.to_pylist()}, default=str).encode())[1]
    assert reply["predictions"] == expected.to_dict("records")
    assert "a slim install lacks" in call(*command, "run", "t.yaml", status=2, **outside).stderr
    assert sum(own.lstat().st_size for own in (tmp_path / "slim").rglob("*")) < 10**9
