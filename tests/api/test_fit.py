"""`fit` and `run` from Python."""

import gc
import json
import os
import pickle
import signal
import tempfile
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import yaml

import fullcount
from fullcount import InputError, Predictor
from fullcount.engine.progress import WATCHED
from fullcount.model.training import growth
from fullcount.pipeline.config_file import load_config
from tests.support import shop_rows

SHOP = shop_rows(900)
NEW = shop_rows(50, seed=1).drop(columns="bought")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    for name in ("here", "temporary"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))


def model_of(summary):
    return Predictor(summary["components"]["Trainer"]["artifacts"]["model"])


def trees_of(predictor):
    return (predictor.folder / "model.json").read_bytes()


def test_fit_and_run_give_the_same_model():
    SHOP.to_parquet("shop.parquet")
    summary = fullcount.run(
        {"name": "shop", "input": {"path": "shop.parquet"}, "trainer": {"label": "bought"}}
    )
    model = fullcount.fit(SHOP, label="bought")
    assert trees_of(model) == trees_of(model_of(summary))
    assert summary["metrics"].items() <= model.metrics.items()
    assert model.metrics["logloss"] < model.constant["logloss"]
    assert set(list(model.importances)[:2]) == {"price", "town"}
    pd.testing.assert_frame_equal(model(NEW), model_of(summary)(NEW))


def test_every_kind_of_data_gives_one_model_and_no_files_stay():
    SHOP.to_parquet("../shop.parquet")
    kinds = SHOP, pl.from_pandas(SHOP), pa.Table.from_pandas(SHOP), Path("../shop.parquet")
    assert len({trees_of(fullcount.fit(data, "bought", trees=np.int64(3))) for data in kinds}) == 1
    gc.collect()
    assert os.listdir() == os.listdir(tempfile.gettempdir()) == []


def test_a_model_is_saved_pickled_and_repeated_from_its_config(tmp_path):
    trainer = {"trees": 4}
    model = fullcount.fit(SHOP, "bought", trainer=trainer, features={"visits": "ignore"})
    assert trainer == {"trees": 4} and "visits" not in model.inputs
    for _ in range(2):
        model.save("saved")
    copy = pickle.loads(pickle.dumps(model))
    for other in Predictor("saved"), copy:
        pd.testing.assert_frame_equal(other(NEW), model(NEW))
    assert copy.metrics == model.metrics and os.listdir() == ["saved"]
    assert "srcdoc" in copy._repr_html_() and "<script" not in copy._repr_html_()

    model.save_config("job/pipeline.yaml")
    moved = Path("job").rename(tmp_path / "moved")
    assert trees_of(model_of(fullcount.run(moved / "pipeline.yaml"))) == trees_of(model)
    copy.save_config("daily.yaml", {"input": "days/*.csv"})
    assert yaml.safe_load(Path("daily.yaml").read_text())["input"] == {"path": "days/*.csv"}
    with pytest.raises(InputError, match="keeps no training rows"):
        copy.save_config("other.yaml")
    Path("mine/tables").mkdir(parents=True)
    for folder in ".", "mine":
        with pytest.raises(InputError, match="something other than a model"):
            model.save(folder)


def test_a_model_saves_over_nothing_but_its_own_kind(tmp_path, monkeypatch):
    model = fullcount.fit(SHOP, "bought", trees=2)
    Path("job-data").mkdir()
    mine = [Path(name) for name in ("rows.csv", "mine.yaml", "job-data/input.parquet")]
    for path in mine:
        path.write_text("name: mine\n")
    saves = (model.save_report, "rows.csv"), (model.save_config, "mine.yaml")
    for save, path in *saves, (model.save_config, "job.yaml"):
        with pytest.raises(InputError, match="not replaced"):
            save(path)
    assert {path.read_text() for path in mine} == {"name: mine\n"}
    for _ in range(2):
        model.save_config("new.yaml"), model.save_report("page")

    Path("real").mkdir(), Path("link").symlink_to("real")
    model.save("link")
    assert Path("link").is_symlink() and trees_of(Predictor("real")) == trees_of(model)
    monkeypatch.chdir("real")
    with pytest.raises(InputError, match="working directory"):
        model.save(".")


@pytest.mark.parametrize("uri", ["sqlite:///runs.db", "sqlite:////srv/runs.db", "http://mlflow"])
def test_a_saved_config_logs_to_the_same_database_from_any_folder(tmp_path, monkeypatch, uri):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fullcount.pipeline.tracking.track", lambda *_, **__: None)
    model = fullcount.fit(SHOP, "bought", trees=1, mlflow={"uri": uri})
    for name in "job.yaml", "elsewhere/job.yaml":
        model.save_config(name)
        assert load_config(name).mlflow.uri == uri.replace("///runs", f"///{tmp_path}/runs")


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string()])
def test_text_keeps_its_spelling_however_the_frame_holds_it(kind):
    days = pd.date_range("2024-01-01", periods=len(SHOP)).strftime("%d %b %Y")
    columns = {"bought": np.where(SHOP["bought"], "Yes", "No"), "day": days.tolist()}
    rows = pa.table({"price": SHOP["price"]} | {n: pa.array(c, kind) for n, c in columns.items()})
    model = fullcount.fit(rows, "bought", trees=2, features={"*": "auto", "day": "time"})
    assert model.output_names == ["prediction", "probability_No", "probability_Yes"]
    assert model.formats["day"].spelling == "%d %b %Y"


def test_pandas_intervals_are_categories_in_training_and_scoring():
    rows = pd.DataFrame({"band": pd.qcut(SHOP["price"], 5), "bought": SHOP["bought"]})
    model = fullcount.fit(rows, "bought", trees=3)
    expected = model(rows.astype({"band": str}))
    assert model(rows).equals(expected) and model(rows[:2]).equals(expected[:2])
    assert expected["probability_1"].nunique() == 5


def test_rows_in_time_order_are_judged_on_later_ones_unless_the_caller_says_otherwise():
    rows = SHOP.assign(day=pd.date_range("2024-01-01", periods=len(SHOP), freq="6h"))
    ledgers = [
        fullcount.fit(rows, "bought", trees=2, **split).summary["components"]["ExampleGen"]
        for split in ({}, {"split_by_time": None})
    ]
    assert ["time_split" in ledger for ledger in ledgers] == [True, False]


def test_tables_and_an_outcome_may_be_frames():
    random = np.random.default_rng(0)
    rates = random.gamma(1, 1, 150)
    customers = random.choice(150, 3000, p=rates / rates.sum())
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 360, 3000), "D")
    orders = pd.DataFrame({"customer": customers, "day": days})
    model = fullcount.fit(
        orders,
        "buys",
        tables={"orders": {"by": "customer", "time": "day"}},
        outcome={
            "table": "orders",
            "each": "customer",
            "every": "30d",
            "within": "30d",
            "value": "count(*) > 0",
        },
        trees=10,
    )
    assert model.metrics["auc"] > 0.75
    asked = [{"customer": int(c), "moment": "2024-12-01"} for c in (rates.argmax(), rates.argmin())]
    busy, quiet = scores = model(asked)
    assert (busy["prediction"], quiet["prediction"]) == (True, False)
    model.save("saved")
    model.save_config("job.yaml")
    pickled = pickle.dumps(model)
    del model
    gc.collect()
    assert (
        pickle.loads(pickled)(asked)
        == Predictor("saved", tables={"orders": orders})(asked)
        == scores
    )
    assert model_of(fullcount.run("job.yaml"))(asked) == scores
    assert (
        Predictor("saved")(asked)
        == scores
        != Predictor("saved", tables={"orders": orders[:9]})(asked)
    )


@pytest.mark.parametrize(
    ("data", "arguments", "message"),
    [
        (SHOP, {"label": "bougth"}, "Did you mean 'bought'"),
        (SHOP, {}, "^trainer.label is required"),
        (SHOP, {"label": "bought", "tres": 3}, "no argument 'tres'. Did you mean 'trees'"),
        (SHOP, {"label": "bought", "trainer": {"trees": "many"}}, "^trainer.trees must be a whole"),
        (SHOP, {"label": "bought", "trees": 3, "trainer": {"trees": 4}}, "given twice"),
        (SHOP, {"label": "bought", "features": {"price": len}}, "cannot hold a builtin"),
        (SHOP, {"label": "bought", "trainer": 3}, "must be a dict"),
        (SHOP[:0], {"label": "bought"}, "^the data holds no rows"),
        (SHOP.to_numpy(), {"label": "bought"}, "is a ndarray"),
        ("nowhere.csv", {"label": "bought"}, "does not exist"),
    ],
)
def test_mistakes_are_input_errors(data, arguments, message):
    with pytest.raises(InputError, match=message):
        fullcount.fit(data, **arguments)
    assert os.listdir(tempfile.gettempdir()) == []


def test_ctrl_c_leaves_nothing_behind_and_the_next_fit_works(monkeypatch):
    threads = threading.active_count()
    with monkeypatch.context() as patch:
        patch.setattr(growth, "boost", lambda *_: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            fullcount.fit(SHOP, "bought", trees=3)
    assert os.listdir(tempfile.gettempdir()) == [] and WATCHED.get() is None
    assert threading.active_count() <= threads
    assert fullcount.fit(SHOP, "bought", trees=3).metrics["auc"] > 0.7


def test_statistics_of_a_frame_are_those_of_its_file():
    SHOP.to_parquet("shop.parquet")
    assert fullcount.generate_statistics(SHOP) == fullcount.generate_statistics("shop.parquet")


@pytest.mark.parametrize("name", ["one_table", "event_log"])
def test_the_example_notebooks_run_and_show_a_report(name):
    import nbclient
    import nbformat

    root = Path(__file__).parents[2]
    Path("../data").symlink_to(root / "data")
    notebook = nbformat.read(root / "examples" / f"{name}.ipynb", 4)
    nbclient.NotebookClient(notebook, timeout=300).execute()
    shown = json.dumps([cell.get("outputs", []) for cell in notebook.cells])
    assert "srcdoc" in shown and "probability_1" in shown


@pytest.mark.parametrize("rows", [400, 40_000])
@pytest.mark.parametrize("more", [{}, {"interval": 0.8}])
def test_a_model_that_overflows_is_refused(rows, more):
    frame = pd.DataFrame(np.random.default_rng(0).random((rows, 2)), columns=["x", "y"])
    params = {"eta": 50} if rows < 1000 else {"objective": "reg:gamma", "eta": 200}
    with pytest.raises(InputError, match="overflowed"):
        fullcount.fit(frame, label="y", trees=30, params=params, **more)


def test_amounts_that_are_all_zero_are_predicted_so_under_tweedie():
    frame = pd.DataFrame({"x": np.random.default_rng(0).random(400), "y": 0.0})
    model = fullcount.fit(frame, label="y", task="regression", params={"objective": "reg:tweedie"})
    assert model(frame)["prediction"].between(0, 1e-5).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"params": {"max_depth": None}}, "params.max_depth: it has no value"),
        ({"params": {"eta": float("nan")}}, "params.eta: it has no value"),
        ({"tables": {"a": {"path": SHOP, "by": "city", "time": ""}}}, "tables.a.time is empty"),
    ],
)
def test_a_setting_without_a_value_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        fullcount.fit(SHOP, label="bought", **settings)


def test_a_frame_with_lists_of_structs_scores_as_its_table():
    items = [[{"qty": row % 5}] * (1 + row % 3) for row in range(300)]
    table = pa.table({"items": items, "y": [row % 5 > 2 for row in range(300)]})
    model = fullcount.fit(frame := table.to_pandas(), "y", trees=5)
    assert model(frame)["prediction"].tolist() == model(table)["prediction"].to_pylist()


def test_an_unnamed_index_of_times_splits_the_rows_and_is_no_feature(caplog):
    frame = pd.DataFrame({"x": np.arange(300) % 7}, pd.date_range("2024-01-01", periods=300))
    model = fullcount.fit(frame.assign(y=frame["x"] > 3), "y", trees=5)
    assert "split by 'index'" in caplog.text and frame.index.name is None
    assert model(frame.reset_index(drop=True))["prediction"].tolist() == (frame["x"] > 3).tolist()


@pytest.mark.parametrize(
    ("name", "spell", "is_key"),
    [("patient_id", int, True), ("subject", int, True), ("subject", "topic {}".format, False)],
)
def test_a_few_patients_are_kept_apart_and_a_few_topics_are_not(name, spell, is_key, caplog):
    who = np.arange(4500) % 30
    rows = pd.DataFrame({name: map(spell, who), "x": np.arange(4500) % 7, "y": who % 2})
    fullcount.fit(rows, "y", trees=2)
    assert (f"split by '{name}'" in caplog.text) == is_key


def test_small_counts_are_amounts_unless_the_task_says_otherwise():
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"x": (x := random.random(3000)), "sold": random.poisson(2 * x)})
    total = fullcount.fit(rows, "sold", trees=10)(rows)["prediction"].sum()
    assert total == pytest.approx(rows["sold"].sum(), rel=0.05)
    assert "logloss" in fullcount.fit(rows, "sold", trees=2, task="classification").metrics


def test_a_refit_uses_a_column_that_varies_only_in_the_newest_rows(caplog):
    day, noise = np.repeat(np.arange(300), 10), np.random.default_rng(0).normal(size=3000)
    rows = pd.DataFrame({"day": pd.Timestamp("2023") + pd.to_timedelta(day, "D"), "x": noise})
    rows["discount"] = (day >= 210) * (np.arange(3000) % 2)
    rows["y"] = rows.x + 5 * rows.discount
    predicted = fullcount.fit(rows, "y", trees=30, refit=True)(rows[-100:])["prediction"]
    assert np.abs(predicted - rows.y[-100:]).mean() < 0.2
    assert "refit model also uses" in caplog.text


def test_an_unlike_last_period_does_not_cut_learning_short():
    random, day = np.random.default_rng(2), np.repeat(np.arange(310), 10)
    warmth = (12 - 12 * np.cos(day / 58) + random.normal(0, 2.5, 310)[day]).round(1)
    rows = pd.DataFrame({"day": pd.Timestamp("2023") + pd.to_timedelta(day, "D"), "warmth": warmth})
    rows["y"] = 5 * (warmth - 18).clip(0) + 3 * (8 - warmth).clip(0) + random.normal(size=3100)
    predicted = fullcount.fit(rows, "y", refit=True)(rows)["prediction"]
    assert np.sqrt(np.mean((predicted - rows.y) ** 2)) < 1.5


def test_a_note_names_the_frame_and_not_its_file(caplog):
    texts = ["oops", *(str(n % 97) for n in range(2999))]
    fullcount.fit(pd.DataFrame({"a": texts, "y": np.arange(3000) % 2}), "y", trees=2)
    assert "is missing, from the data, row 1" in caplog.text


def test_rows_without_the_time_that_fit_chose_are_noted(caplog):
    rows = pd.DataFrame({"day": pd.date_range("2023", periods=600), "x": np.arange(600) % 7})
    rows.loc[::20, "day"] = pd.NaT
    fullcount.fit(rows.assign(y=rows.x > 3), "y", trees=2)
    assert "Left out 30 rows that have no 'day'" in caplog.text


def test_a_frame_with_optional_keys_or_a_map_scores_as_its_table():
    rows = [{"u": {"age": n % 9} | ({"plan": "ab"[n % 2]} if n % 3 else {})} for n in range(300)]
    frame = pd.DataFrame(rows).assign(y=[n % 9 + 20.5 * (n % 6 == 1) for n in range(300)])
    pairs = pa.array(
        [[("a", n % 7), ("b", 1)] for n in range(300)], pa.map_(pa.string(), pa.int64())
    )
    table = pa.table(frame).append_column("m", pairs)
    model = fullcount.fit(table, "y", trees=5)
    assert {"u.plan", "m.value"} <= {*model.inputs}
    frame["m"] = pairs.to_pylist()
    assert list(model(frame)["prediction"]) == model(table)["prediction"].to_pylist()
    with pytest.raises(InputError, match=r"lacks 'u\.plan'"):
        model(frame.assign(u=[{"age": 1}] * 300))


def test_an_index_that_pandas_read_back_is_no_feature():
    SHOP.sort_values("bought").reset_index(drop=True).to_csv("saved.csv")
    model = fullcount.fit(pd.read_csv("saved.csv"), "bought", trees=2, features={"*": "auto"})
    assert model.inputs.keys() == fullcount.fit("saved.csv", "bought", trees=2).inputs.keys()
    assert "Unnamed: 0" not in model.inputs


def test_a_model_that_is_worse_than_a_constant_is_called_so(caplog):
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 3)), columns=[*"aby"])
    fullcount.fit(noise, "y", trees=50)
    assert "worse than a constant prediction on eval: its rmse" in caplog.text
