"""A pinned schema, skew and drift."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from google.protobuf import text_format
from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount.cli import main
from tests import support
from tests.support import shop_rows

SPLITS = {"train": "train.csv", "eval": "eval.csv"}
TRAIN, EVAL = shop_rows(4000, 1), shop_rows(4000, 2)
TRAIN.loc[0, "price"] = 1e6  # One outlier is not skew.
EVAL = EVAL[EVAL["town"].isin(TRAIN["town"])]


def write_config(folder, **sections):
    return support.write_config(folder, transform={"statistics": False}, **sections)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path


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
    return [
        (finding["kind"], finding["split"], finding["feature"]) for finding in summary["findings"]
    ]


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


def pin(run, folder, edit):
    """Trains once, and pins the inferred schema as `edit` leaves it."""
    inferred = run(TRAIN, EVAL)["components"]["SchemaGen"]["artifacts"]["schema"]
    schema = text_format.Parse(Path(inferred, "schema.pbtxt").read_text(), schema_pb2.Schema())
    edit(schema, {feature.name: feature for feature in schema.feature})
    (folder / "schema.pbtxt").write_text(text_format.MessageToString(schema))
    return {"schema": "schema.pbtxt"}


def test_the_schemas_comparators_are_applied_between_runs(run, folder):
    def add_limits(schema, features):
        schema.dataset_constraints.num_examples_drift_comparator.min_fraction_threshold = 0.8
        features["price"].drift_comparator.jensen_shannon_divergence.threshold = 0
        features["visits"].lifecycle_stage = schema_pb2.ALPHA

    pinned = pin(run, folder, add_limits)
    summary = run(TRAIN[1:2001], EVAL, stop_on=["drift"], **pinned)
    assert kinds(summary) == [("drift", "train", None), ("drift", "train", "price")]
    assert "versus the previous span is 0.5 " in summary["findings"][0]["description"]
    assert run.notes.count("'visits': ALPHA and DEBUG_ONLY features are not validated") == 1


def test_a_run_is_validated_in_the_training_environment(run, folder):
    def add_environments(schema, features):
        schema.default_environment.extend(["TRAINING", "SERVING"])
        features["bought"].not_in_environment.append("SERVING")
        features["visits"].not_in_environment.append("TRAINING")

    pinned = pin(run, folder, add_environments)
    summary = run(TRAIN, EVAL, "--until", "ExampleValidator", **pinned)
    assert kinds(summary) == [("anomaly", "train", "visits"), ("anomaly", "eval", "visits")]


def test_a_constraint_that_cannot_be_checked_is_refused_before_any_row_is_read(folder, capfd):
    feature = 'feature { name: "a" type: BYTES image_domain { max_image_byte_size: 9 } }'
    (folder / "schema.pbtxt").write_text(feature)
    config = write_config(folder, splits=SPLITS, validation={"schema": "schema.pbtxt"})
    assert main(["run", str(config)]) == 2
    expected = "schema.pbtxt: feature 'a': `image_domain.max_image_byte_size` cannot be checked."
    assert expected in capfd.readouterr().err
    assert not (folder / "out" / "ExampleGen").exists()
