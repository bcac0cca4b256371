"""New rows that are spelled, named or filled otherwise than training's, on every scoring path."""

import datetime as dt
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xgboost
from deltalake import write_deltalake

from fullcount import InputError, Predictor, predict
from fullcount.data.column_formats import ColumnFormat
from fullcount.data.examples import ExamplesWriter
from fullcount.model.target import Target
from fullcount.server import tensors
from fullcount.server.limits import Limits
from fullcount.server.scoring import to_json
from tests.features.support import frame, run

ROWS = 900
ROW = {"Plan Name": "Zürich", "zip": "02134", "tags": ["Red"], "x": 50.0, "code": 4_000_000_001}
ROW |= {"user": "new", "sparse": None}
FEATURES = {"zip": "label_mean", "user": "category", "tags": "list", "email": "ignore"}


def amounts():
    """Each column adds an amount of its own to the label."""
    random = np.random.default_rng(0)
    plan, (zip_code, tag, code) = random.integers(4, size=ROWS), random.integers(2, size=(3, ROWS))
    x = random.normal(50, 10, ROWS)
    y = np.array([0, 100, 200, 1000])[plan] + 80 * zip_code + 60 * tag + 40 * code + 2 * x
    return pa.table(
        {
            "Plan Name": [["Basic", "Zürich", "true", None][n] for n in plan],
            "zip": [["01", "02134"][n] for n in zip_code],
            "tags": [
                [["Blue"], ["Red"]][n] + [f"secret{row}"] * (row % 3) for row, n in enumerate(tag)
            ],
            "x": x,
            "code": 4_000_000_000 + code,
            "user": ["root" if row % 20 == 0 else f"secret{row}" for row in range(ROWS)],
            "sparse": [None if row % 10 else row / 7 for row in range(ROWS)],
            "email": [f"secret{row % 3}@example.org" for row in range(ROWS)],
            "team": [f"secret{row % 5}" for row in range(ROWS)],
            "y": y,
        }
    )


@pytest.fixture(scope="module")
def summary(tmp_path_factory):
    trainer = {"trees": 40, "exclude": ["team"]}
    sections = {"features": FEATURES, "trainer": trainer, "push": {"to": "serving"}}
    return run(tmp_path_factory.mktemp("amounts"), amounts(), **sections)


@pytest.fixture(scope="module")
def model(summary):
    return Path(summary["pushed"])


@pytest.fixture(scope="module")
def predictor(model):
    return Predictor(model)


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    table = pa.Table.from_pylist(rows)
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif path.suffix == ".tfrecord":
        with ExamplesWriter(path, "tfrecord") as writer:
            writer.write(table.to_batches()[0])
            writer.close()
    else:
        pq.write_table(table, path)
    return path


def scored(model, path, **settings):
    predict(model, path, out := path.with_name("out.parquet"), **settings)
    return pq.read_table(out)["prediction"].to_pylist()


def without(name, row=ROW):
    return {key: value for key, value in row.items() if key != name}


@pytest.mark.parametrize(
    ("name", "known", "other", "different"),
    [
        ("Plan Name", "Zürich", " ZU\u0308RICH\xa0", "Basic"),
        ("Plan Name", "true", True, "Basic"),
        ("zip", "02134", 2134, "01"),
        ("zip", "01", "1.0", "02134"),
        ("tags", ["Red"], ["red "], ["Blue"]),
        ("code", 4_000_000_001, "4000000001", 4_000_000_000),
    ],
)
def test_a_value_scores_alike_in_another_spelling(
    model, predictor, tmp_path, name, known, other, different
):
    usual, apart = (predictor([ROW | {name: value}])[0] for value in (known, different))
    assert abs(usual["prediction"] - apart["prediction"]) > 20
    rows = [ROW | {name: other}] * 40
    assert predictor(rows) == predictor(pa.Table.from_pylist(rows)).to_pylist() == [usual] * 40
    assert scored(model, write(tmp_path / "new.parquet", rows)) == [usual["prediction"]] * 40


def test_columns_match_by_name_in_any_spelling(predictor):
    expected = predictor([ROW])
    row = {name.upper().replace(" ", "_"): value for name, value in ROW.items()}
    assert predictor([row, ROW | {"X": 0}]) == expected * 2
    assert predictor(pa.Table.from_pylist([row])).to_pylist() == expected
    assert predictor(pd.DataFrame([row]).set_index("ZIP")).to_dict("records") == expected
    inputs = [{"name": n, "shape": [1], "datatype": "BYTES", "data": ["1"]} for n in row]
    body = json.dumps({"inputs": inputs}).encode()
    asked = tensors.read_inference(body, None, predictor, Limits(10**6, 10, 1, 10**6))
    assert set(asked.columns) == set(ROW)
    with pytest.raises(InputError, match="lacks 'x'"):
        predictor([without("x") | {"X": 1, "x ": 2}])


def test_an_unseen_category_scores_as_a_typical_one_and_not_as_missing(predictor):
    plans = ["Gold", "Zürich", None, " "]
    unseen, middle, missing, blank = predictor([ROW | {"Plan Name": plan} for plan in plans])
    assert unseen == middle and missing == blank
    assert missing["prediction"] - unseen["prediction"] == pytest.approx(900, abs=50)


def test_a_gap_where_training_had_none_scores_as_the_median(
    summary, model, predictor, tmp_path, caplog
):
    rows = [ROW | {"x": None}, *[ROW | {"x": frame(summary).x.quantile(0.5, "higher")}] * 99]
    gap, median, *_ = scored(model, write(tmp_path / "new.parquet", rows))
    assert gap == median
    assert "In 'x', 1 of 100 values are missing (1%), against 0% in training" in caplog.text
    matrix = predictor.matrix(pa.Table.from_pylist(rows).to_batches()[0])
    assert xgboost.Booster(model_file=f"{model}/model.json").inplace_predict(matrix)[0] == gap


def test_a_gap_in_buckets_or_categories_scores_as_a_middling_value(tmp_path):
    level, town = np.arange(450) % 5, np.arange(450) // 5 % 3
    table = pa.table({"level": level, "town": np.array([*"abc"])[town], "y": 10.5 * level + town})
    summary = run(tmp_path, table, features={"level": {"buckets": 20}}, trainer={"trees": 20})
    gaps, middle = Predictor(summary["model"])(
        [{"level": None, "town": None}, {"level": 2, "town": "b"}]
    )
    assert gaps["prediction"] == pytest.approx(middle["prediction"], abs=1.5)


def test_only_shares_far_from_trainings_are_reported(model, tmp_path, caplog):
    rows = amounts().drop(["y"]).to_pylist()[:300]
    scored(model, write(tmp_path / "new.parquet", rows))
    assert not caplog.text
    changed = [row | {"zip": "9", "Plan Name": None} for row in rows[:150]] + rows[150:]
    scored(model, write(tmp_path / "new.parquet", changed))
    assert [message.split(",")[0] for message in caplog.messages] == ["In 'Plan Name'", "In 'zip'"]
    assert "50% of the values are unseen, against 0%" in caplog.text


@pytest.mark.parametrize(("name", "value"), [("Plan Name", "Gold"), ("zip", "9"), ("tags", ["a"])])
def test_a_wholly_unseen_column_is_refused(model, tmp_path, name, value):
    path = write(tmp_path / "new.parquet", [ROW | {name: value}] * 50)
    with pytest.raises(InputError, match=f"knows none of the values in '{name}'"):
        scored(model, path)
    assert list(tmp_path.iterdir()) == [path]
    assert len(scored(model, path, allow_unseen=[name])) == 50
    assert len(scored(model, write(path, [ROW | {name: value}] * 5))) == 5


@pytest.mark.parametrize("format", ["parquet", "jsonl", "tfrecord"])
def test_an_absent_column_is_refused_in_any_one_file(model, tmp_path, format):
    row = ROW | {"sparse": 1.5}
    write(tmp_path / "in" / f"a.{format}", [row])
    lacking = write(tmp_path / "in" / f"b.{format}", [without("x", row)])
    for path in lacking, lacking.parent:
        with pytest.raises(InputError, match=f"b.{format} lacks 'x'"):
            scored(model, path)
    with pytest.raises(InputError, match="lacks 'sparse'"):
        scored(model, write(lacking, [without("sparse")] * 200))
    if format != "parquet":  # A few rows may well have no value in a sparse column.
        assert len(scored(model, write(lacking, [without("sparse")] * 5))) == 5


def test_a_column_that_a_delta_table_gained_later_is_missing_in_its_older_files(model, tmp_path):
    table = pl.DataFrame([ROW | {"sparse": 1.5}])
    write_deltalake(tmp_path / "delta", table.drop(["x"]))
    write_deltalake(tmp_path / "delta", table, mode="append", schema_mode="merge")
    assert len(scored(model, tmp_path / "delta")) == 2


def test_a_formula_behind_a_tab_or_a_space_stays_text(model, tmp_path):
    cells = ["\t=1+1", "\r=1+1", " @SUM(A1)", "\tplain"]
    path = write(tmp_path / "new.parquet", [ROW | {"who": cell} for cell in cells])
    predict(model, path, tmp_path / "out.csv", keep=["who"])
    assert [cell[0] for cell in pd.read_csv(tmp_path / "out.csv").who] == ["'", "'", "'", "\t"]


def test_a_pushed_model_has_no_ignored_value_and_none_of_a_single_row(model):
    content = b"".join(path.read_bytes() for path in model.rglob("*") if path.is_file())
    assert b"root" in content and b"secret" not in content and b"email" not in content


@pytest.mark.tfx
def test_nor_has_its_graph(tmp_path):
    table = amounts().select(["x", "email", "y"])
    summary = run(tmp_path, table, features={"email": "ignore"}, transform={"graph": True})
    assert "secret" in (summary["transform_graph"] / "metadata" / "schema.pbtxt").read_text()
    with zipfile.ZipFile(summary["model"] / "Format-Serving" / "transform_graph.zip") as archive:
        assert not [name for name in archive.namelist() if b"secret" in archive.read(name)]


def test_effects_are_shown_in_a_ranked_columns_own_numbers(model):
    effects = json.loads((model / "metrics.json").read_text())["effects"]
    (groups,) = (effect["groups"] for effect in effects if effect["column"] == "code")
    assert [group["from"] for group in groups] == [4_000_000_000, 4_000_000_001]


def test_a_plan_of_version_1_matches_only_exactly(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "old")
    (folder / "version.json").unlink()
    plan = json.loads((path := folder / "plan" / "plan.json").read_text())
    for indexing in (entry["indexing"] for entry in plan["encodings"] if "indexing" in entry):
        del indexing["matches_loosely"], indexing["has_unseen_index"]
    path.write_text(json.dumps(without("shares", plan) | {"version": 1}))
    rows = [ROW | {"Plan Name": "BASIC"}] * 50
    (missing,) = Predictor(folder)([ROW | {"Plan Name": None}])
    assert scored(folder, write(tmp_path / "new.parquet", rows)) == [missing["prediction"]] * 50


def test_spellings_of_a_label_are_one_class_in_every_step(tmp_path):
    spellings = [["Spam", "Spam", "spam", " SPAM\xa0"], ["ham", "ham ", "Ham", "ham"]]
    labels = [spellings[row % 2][row // 2 % 4] for row in range(400)] + [" "] * 20
    table = pa.table({"shop": [f"s{row % 2}" for row in range(420)], "y": labels})
    summary = run(tmp_path, table, features={"shop": "label_mean"}, evaluation={})
    evaluation, predictor = summary["evaluation"], Predictor(summary["model"])
    assert (evaluation["classes"], evaluation["metrics"]["accuracy"]) == (["Spam", "ham"], 1)
    assert summary["components"]["Trainer"]["rows_dropped"] == {"missing_label": 20}
    assert set(summary["components"]["Evaluator"]["rows_dropped"]) <= {"missing_label"}
    assert predictor.model.feature_set.width == 1


@pytest.mark.parametrize("classes", [[False, True], [dt.date(2024, 1, 31), dt.date(2024, 2, 1)]])
def test_classes_come_back_in_their_type(tmp_path, classes):
    table = pa.table({"x": [0.5, 1.5] * 50, "y": classes * 50})
    summary = run(tmp_path, table, evaluation={})
    assert summary["evaluation"]["metrics"]["accuracy"] == 1
    predictor, rows = Predictor(summary["model"]), [{"x": 0.5}, {"x": 1.5}]
    results = [
        scored(summary["model"], write(tmp_path / "new.parquet", rows)),
        [row["prediction"] for row in predictor(rows)],
        predictor(table[:2])["prediction"].to_pylist(),
        predictor(pd.DataFrame(rows))["prediction"].tolist(),
    ]
    assert repr(results) == repr([classes] * 4)
    outputs = predictor.score_values({"x": [0.5, 1.5]}, 2, False)[0]
    assert json.loads(to_json(outputs["prediction"].tolist())) == json.loads(
        json.dumps(classes, default=str)
    )


def test_times_come_back_in_their_zone_and_other_outputs_of_a_function_as_they_are():
    moments = pa.array([0, 10**9], pa.timestamp("ms", "UTC"))
    texts = ["1970-01-01 00:00:00.000Z", "1970-01-12 13:46:40.000Z"]
    typed = Target("y", texts).typed_as(ColumnFormat().typed_as(moments.type))
    assert typed.spell(np.arange(2)).equals(moments)
    assert Target("y", [0, 1, 2]).typed_as(ColumnFormat("bool")).class_format is None
