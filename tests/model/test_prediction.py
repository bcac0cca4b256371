"""Batch prediction with a model that a run trained and pushed."""

import json
import shutil
import types

import numpy as np
import pandas as pd
import pytest

from fullcount import InputError, Parallelism, predict, read_examples
from fullcount.cli import main
from fullcount.data.examples import ExamplesWriter
from fullcount.data.manifest import read_manifest
from fullcount.read_options import ReadOptions
from tests.features.support import run as run_config

LABEL = "état final"
SHARES = ["probability_early", "probability_late", "probability_on time"]


def write_fares(folder):
    rng, rows = np.random.default_rng(0), 3000
    zips = rng.choice(["007", "012", "700", "A1"], rows)
    fare = np.round(rng.normal(size=rows), 3)
    score = fare + 2 * (zips == "007") + rng.normal(size=rows) / 4
    labels = np.array(["early", "on time", "late"])[np.digitize(score, [0, 1])]
    data = pd.DataFrame({"id": range(rows), "zip code": zips, "fare": fare, LABEL: labels})
    data.loc[::7, "fare"] = data.loc[::11, "zip code"] = data.loc[::50, LABEL] = None
    (folder / "data").mkdir()
    data.to_csv(folder / "data" / "rows.csv", index=False)
    return data


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    data = write_fares(folder := tmp_path_factory.mktemp("trees"))
    trainer = {"label": LABEL, "exclude": ["id"], "trees": 8}
    summary = run_config(
        folder, None, name="test", trainer=trainer, push={"to": "pushed"}, output="root"
    )
    return types.SimpleNamespace(
        folder=folder,
        data=data,
        model=summary["model"],
        model_run=summary["model_run"],
        pushed=summary["pushed"],
        held_out=summary["examples"] / "Split-eval",
    )


def scored(run, tmp_path, frame, **settings):
    frame.to_csv(tmp_path / "new.csv", index=False)
    predict(run.model, tmp_path / "new.csv", tmp_path / "out.parquet", **settings)
    return pd.read_parquet(tmp_path / "out.parquet")


def test_the_ledger_covers_both_splits_and_no_scratch_is_left(run):
    manifest = read_manifest(run.model)
    total = manifest.ledger.total
    assert (total.rows_in, total.rows_dropped) == (3000, {"missing_label": 60})
    assert manifest.details["metrics"]["auc"] > 0.9
    features = json.loads((run.model / "Format-Serving" / "signature.json").read_text())["features"]
    assert {f["name"]: f["categories"] for f in features} == {"fare": None, "zip code": 5}
    assert not list((run.folder / "root" / ".work").glob("*/[!.]*"))


@pytest.mark.parametrize("format", ["csv", "parquet", "tfrecord", "jsonl"])
def test_the_pushed_model_repeats_the_eval_predictions_from_raw_rows(run, tmp_path, format):
    ids = np.concatenate([batch["id"] for batch in read_examples(run.held_out)])
    raw, path = run.data.iloc[ids].drop(columns=LABEL), tmp_path / f"raw.{format}"
    if format == "csv":
        raw.to_csv(path, index=False)
    elif format == "jsonl":
        raw.to_json(path, orient="records", lines=True)
    else:
        writer = ExamplesWriter(path, format)
        for batch in read_examples(run.held_out, columns=list(raw)):
            writer.write(batch)
        writer.close()
    assert predict(run.pushed, path, tmp_path / "out.csv", keep=["id"]) == len(ids)
    predicted = pd.read_csv(tmp_path / "out.csv", dtype=dict.fromkeys(SHARES, np.float32))
    assert (
        list(predicted) == ["id", "prediction", *SHARES] and predicted.id.tolist() == ids.tolist()
    )
    labelled = predicted[run.data[LABEL].iloc[ids].notna().to_numpy()].reset_index(drop=True)
    expected = pd.read_parquet(run.model_run / "eval_predictions.parquet")
    pd.testing.assert_frame_equal(labelled.iloc[:, 1:], expected.iloc[:, 1:], check_exact=True)


def test_the_command_scores_parquet_with_a_model_trained_on_text(run, tmp_path, capsys):
    config = tmp_path / "pipeline.yaml"
    settings = {"input": {"path": "gone", "delimiter": ","}, "trainer": {"label": LABEL}}
    config.write_text(json.dumps({"name": "test", **settings}))
    run.data.drop(columns=LABEL).to_parquet(tmp_path / "new.parquet")
    command = [
        "predict",
        str(config),
        str(tmp_path / "new.parquet"),
        "--to",
        str(tmp_path / "a.csv"),
    ]
    assert main(command) == 2
    assert "fullcount run" in capsys.readouterr().err
    assert main([*command, "--output", str(run.folder / "root")]) == 0
    assert "Wrote 3,000 predictions" in capsys.readouterr().out
    expected = scored(run, tmp_path, run.data).prediction
    assert pd.read_csv(tmp_path / "a.csv").prediction.equals(expected)


def test_order_is_kept_over_many_files_and_workers(run, tmp_path):
    whole = scored(run, tmp_path, run.data, parallelism=Parallelism(workers=1))
    (tmp_path / "parts").mkdir()
    many = pd.concat([run.data] * 20)
    for number, part in enumerate([many[:10], many[:0], many[10:50_000], many[50_000:]]):
        part.to_csv(tmp_path / "parts" / f"{number}.csv", index=False)
    predict(run.model, tmp_path / "parts", tmp_path / "all.parquet", parallelism=Parallelism(3))
    expected = pd.concat([whole] * 20, ignore_index=True)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "all.parquet"), expected)


def test_codes_stay_text(run, tmp_path):
    predicted = scored(
        run, tmp_path, pd.DataFrame({"zip code": ["007", "7", "999", ""], "fare": 0})
    )
    assert (predicted.prediction == "late").tolist() == [True, True, False, False]
    digits = scored(run, tmp_path, pd.DataFrame({"zip code": ["700"], "fare": [None]}))
    mixed = scored(run, tmp_path, pd.DataFrame({"zip code": ["700", "A1"], "fare": [None, 1]}))
    pd.testing.assert_frame_equal(digits, mixed[:1])


def test_trainings_column_names_fit_a_file_without_the_label(run, tmp_path):
    (tmp_path / "bare.csv").write_text("1,007,0.5\n2,A1,-2\n")
    options = ReadOptions(header=False, columns=list(run.data), types={LABEL: "string"})
    predict(run.model, tmp_path / "bare.csv", tmp_path / "out.csv", options=options)
    assert pd.read_csv(tmp_path / "out.csv").prediction.tolist() == ["late", "early"]


def test_no_rows_give_a_file_with_only_the_columns(run, tmp_path):
    predicted = scored(run, tmp_path, run.data[:0])
    assert list(predicted) == ["prediction", *SHARES] and predicted.empty


@pytest.mark.parametrize(
    ("text", "to", "message"),
    [
        ("zip code,fair\nA1,1\n", "out.csv", "lacks 'fare'"),
        ("zip code,fare\nA1,1\nA1,free\n", "out.csv", "line 3.*free"),
        ("zip code,fare\nA1,1\nA1,1\nA1,1,1\n", "out.csv", "line 4"),
        ("zip code,fare\nA1,1\n", "out.txt", "ends in .csv or .parquet"),
        ("zip code,fare\nA1,1\n", "new.csv", "one of the input files"),
    ],
)
def test_bad_input_leaves_earlier_predictions_intact(run, tmp_path, text, to, message):
    (tmp_path / "new.csv").write_text(text)
    (tmp_path / "out.csv").write_text("prediction")
    options = ReadOptions(on_bad_row="quarantine")
    with pytest.raises(InputError, match=message):
        predict(run.model, tmp_path / "new.csv", tmp_path / to, options=options)
    assert {p.name: p.read_text() for p in tmp_path.iterdir()} == {
        "new.csv": text,
        "out.csv": "prediction",
    }


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("model.json", "{", "damaged"),
        ("plan/plan.json", "", "damaged"),
        ("plan/plan.json", '{"version": 3}', "Upgrade fullcount"),
        ("signature.json", '{"version": 5}', "Upgrade fullcount"),
    ],
)
def test_a_damaged_or_newer_model_is_refused(run, tmp_path, file, text, message):
    model = shutil.copytree(run.model / "Format-Serving", tmp_path / "model")
    (model / file).write_text(text)
    with pytest.raises(InputError, match=message):
        predict(model, run.folder / "data", tmp_path / "out.csv")
