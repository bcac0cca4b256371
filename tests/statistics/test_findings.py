"""A pinned schema, skew and drift."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from fullcount.cli import main
from tests.support import shop_rows, write_config, write_project

SPLITS = {"train": "train.csv", "eval": "eval.csv"}
TRAIN, EVAL = shop_rows(4000, 1), shop_rows(4000, 2)
TRAIN.loc[0, "price"] = 1e6  # One outlier is not skew.
EVAL = EVAL[EVAL["town"].isin(TRAIN["town"])]


@pytest.fixture
def folder(tmp_path):
    return write_project(tmp_path, 10).parent


@pytest.fixture
def run(folder, capfd):
    def run(train, evaluation, *flags, **validation):
        train.to_csv(folder / "data" / "train.csv", index=False)
        evaluation.to_csv(folder / "data" / "eval.csv", index=False)
        config = str(write_config(folder, splits=SPLITS, validation=validation))
        status = main(["run", config, *flags])
        run.notes = capfd.readouterr().err
        assert main(["runs", config, "--json"]) == 0
        summary = json.loads(capfd.readouterr().out)[-1]
        assert status == (2 if summary["status"] == "stopped" else 0), run.notes
        return summary

    return run


def kinds(summary):
    return [(found["kind"], found["split"], found["feature"]) for found in summary["findings"]]


def test_like_data_has_no_findings(run):
    summary = run(TRAIN, EVAL, stop_on=["anomalies", "skew", "drift"])
    assert (summary["status"], summary["findings"]) == ("complete", [])


def test_a_pinned_schema_stops_the_run_before_training(run, folder):
    inferred = run(TRAIN, EVAL, "--until", "SchemaGen")["components"]["SchemaGen"]["artifacts"]
    shutil.copy(Path(inferred["schema"], "schema.pbtxt"), folder)
    holed = EVAL.assign(visits=EVAL["visits"].where(EVAL.index != EVAL.index[5]).astype("Int64"))
    summary = run(TRAIN, holed, schema="schema.pbtxt", stop_on=["anomalies"])
    assert kinds(summary) == [("anomaly", "eval", "visits")]
    assert summary["status"] == "stopped"
    assert "Transform" not in summary["components"]
    assert "Anomaly in eval, column 'visits'" in run.notes
    assert "visits" in Path(summary["report"]).read_text()


def test_skew_is_reported_with_its_distance(run):
    skewed = EVAL.assign(town=EVAL["town"].replace("town1", "town2"))
    summary = run(TRAIN, skewed, "--until", "ValidationGate", stop_on=["anomalies"])
    assert kinds(summary) == [("skew", "eval", "town")]
    shares = pd.concat(
        [rows["town"].value_counts(normalize=True) for rows in (TRAIN, skewed)], axis=1
    )
    distance = shares.fillna(0).diff(axis=1).abs().max().iloc[1]
    assert summary["findings"][0]["value"] == pytest.approx(distance)
    assert "Skew in eval, column 'town'" in run.notes


def test_drift_stops_every_run_until_it_is_allowed(run):
    run(TRAIN, EVAL)
    dearer = [rows.assign(price=rows["price"] * 5) for rows in (TRAIN, EVAL)]
    for _ in range(2):
        summary = run(*dearer, stop_on=["drift"])
        assert (summary["status"], kinds(summary)) == ("stopped", [("drift", "train", "price")])
    allowed = run(*dearer, "--until", "ValidationGate", stop_on=["drift"], drift_threshold=0.9)
    assert kinds(allowed) == []


def test_a_broken_schema_is_named_with_its_line(folder, capfd):
    (folder / "broken.pbtxt").write_text('feature {\n  name: "a"\n  tipe: INT\n}\n')
    config = write_config(folder, splits=SPLITS, validation={"schema": "broken.pbtxt"})
    assert main(["run", str(config)]) == 2
    assert "broken.pbtxt, line 3: not a schema" in capfd.readouterr().err
