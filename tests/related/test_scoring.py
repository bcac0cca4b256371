"""Batch prediction, a Predictor and the server give a row the features that training gave it."""

import json
import pickle
import shutil
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fullcount import InputError, Predictor, predict
from fullcount.cli import main
from fullcount.data.column_formats import ColumnFormat
from fullcount.model.frames import arrow_column
from tests.related.support import assert_same, examples_of, run, shop, shop_config, write
from tests.server.support import serving

SCORE = "probability_1"


def with_label(frames):
    """A visit ends in a sale if the customer ordered in the day before."""
    pairs = frames["visits"].dropna(subset="customer").merge(frames["orders"], on="customer")
    recent = pairs[(pairs["asked"] - pairs["at"]).between(pd.Timedelta("1s"), pd.Timedelta("1D"))]
    return frames | {"visits": frames["visits"].assign(y=frames["visits"].id.isin(recent.id) * 1)}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, frames = tmp_path_factory.mktemp("shop"), with_label(shop(0, 800, 500, days=60))
    write(folder, frames)
    config = shop_config(by=["customer", {"shop": "store"}], windows=["1d", "2d"])
    config |= {"features": {"id": "ignore"}, "evaluation": {"slices": ["people_age"]}}
    summary = run(folder, config)
    return folder, frames, summary, summary["components"]["Trainer"]["artifacts"]["model"]


def as_json(rows):
    return json.loads(rows.to_json(orient="records", date_format="iso"))


def test_every_way_of_scoring_repeats_the_evaluation(trained, tmp_path, capsys):
    folder, frames, summary, model = trained
    joined = examples_of(summary).query("split == 'eval'")
    rows = joined[["customer", "shop", "asked"]]
    rows.to_csv(tmp_path / "rows.csv", index=False)
    features = [name for name in joined if name.startswith(("orders_", "people_"))]
    predict(model, tmp_path / "rows.csv", tmp_path / "scores.parquet", keep=features)
    scored = pd.read_parquet(tmp_path / "scores.parquet")
    assert_same(scored, joined[features])
    chances = np.where(joined["y"], scored[SCORE], 1 - scored[SCORE])
    assert -np.log(chances).mean() == pytest.approx(summary["metrics"]["logloss"], rel=1e-5)
    predictor = pickle.loads(pickle.dumps(Predictor(model, tables={"orders": frames["orders"]})))
    assert predictor(rows)[SCORE].tolist() == scored[SCORE].tolist()
    assert [row[SCORE] for row in predictor(as_json(rows))] == scored[SCORE].tolist()
    joined[[*rows, "y"]].to_parquet(tmp_path / "rows.parquet")
    words = ["evaluate", str(folder / "job.yaml"), str(tmp_path / "rows.parquet"), "--json"]
    assert main(words) == 0
    again = json.loads(capsys.readouterr().out)
    assert again["metrics"] == pytest.approx(summary["evaluation"]["metrics"])


@pytest.mark.parametrize("is_utc", [False, True])
@pytest.mark.parametrize(
    "text", ["2024-02-29T23:59:01", "2024-03-01 00:00:00.25", "2024-03-01T01:00:00+02:00"]
)
def test_a_requests_time_is_read_as_a_files_is(text, is_utc):
    column_format = ColumnFormat("time", "us", is_utc)
    one, many = (arrow_column([text] * rows, column_format, "at") for rows in (1, 500))
    assert one.equals(many[:1])


def test_the_model_says_in_words_what_it_uses(trained):
    report = json.loads(Path(trained[3], "Format-Serving/metrics.json").read_text())
    words = report["descriptions"]["orders_by_customer_amount_mean_1d"]
    assert words == "mean amount for this customer in the last day"
    assert report["table_importances"]["orders"] > 0.9


def test_a_predictor_follows_its_tables_and_a_wrong_one_is_refused(trained, tmp_path):
    _, frames, _, model = trained
    row, path = [{"customer": "c1", "shop": 1, "asked": "2024-06-01 12:00"}], tmp_path / "o.csv"
    frames["orders"].to_csv(path, index=False)
    predictor = Predictor(model, tables={"orders": path})
    assert predictor(row)[0]["prediction"] == 0
    path.write_text(path.read_text() + "c1,1,2024-06-01 11:00:00,5,a\n")
    assert predictor(row)[0]["prediction"] == 1
    with pytest.raises(InputError, match="lacks 'at'"):
        Predictor(model, tables={"orders": frames["orders"].drop(columns="at")})(row)
    with pytest.raises(InputError, match="Did you mean 'orders'"):
        Predictor(model, tables={"order": path})
    others = {"orders": frames["orders"].assign(customer="nobody")}
    with pytest.raises(InputError, match="none of the 500 rows has an event"):
        predict(model, trained[0] / "visits.parquet", tmp_path / "scores.csv", tables=others)


def test_the_server_keeps_recent_events_and_takes_in_new_files(trained, tmp_path):
    _, frames, _, model = trained
    (orders := tmp_path / "orders").mkdir()
    write(orders, {"1": frames["orders"]})
    rows = as_json(frames["visits"].query("asked >= '2024-02-28'")[["customer", "shop", "asked"]])
    new = {"customer": "c1", "shop": 1, "asked": "2024-06-01 12:00"}
    with serving(model, tmp_path / "log", f"--table=orders={orders}") as server:
        assert server("/predict", {"rows": rows})[1]["predictions"] == Predictor(model)(rows)
        status, reply = server("/predict", {"rows": [new | {"asked": "2024-02-01"}]})
        assert (status, reply["field"]) == (400, "asked") and "from 2024-02-27" in reply["error"]
        before = server.metrics()
        assert before["fullcount_table_rows", "orders"] < 100
        (orders / "2.parquet").write_bytes(b"PAR1 half a file")
        assert server("/predict", {"rows": [new]})[1]["predictions"][0]["prediction"] == 0
        event = frames["orders"].dropna()[:1].assign(customer="c1", at=pd.Timestamp("2024-06-01"))
        write(orders, {"2": event})
        for _ in range(600):
            if server("/predict", {"rows": [new]})[1]["predictions"][0]["prediction"]:
                break
            time.sleep(0.1)
        age = ("fullcount_table_age_seconds", "orders")
        assert 90 < (before[age] - server.metrics()[age]) / 86_400 < 94


def test_a_baseline_is_given_the_features_that_it_was_trained_on(trained, tmp_path):
    folder = shutil.copytree(trained[0], tmp_path / "shop")
    config = shop_config(by="customer", windows=["3h"]) | {"evaluation": {}}
    evaluation = run(folder, config)["evaluation"]
    assert evaluation["baseline"]["metrics"] == trained[2]["evaluation"]["metrics"]


def test_keys_that_no_longer_match_and_stale_events_are_noted(trained, tmp_path, caplog, capsys):
    folder, frames, _, model = trained
    Predictor(model)(visits := frames["visits"])
    assert "matches" not in caplog.text
    Predictor(model)(visits.assign(customer="nobody"))
    assert "tables.orders by 'customer' matches 0% of the rows" in caplog.text
    visits.assign(asked=visits.asked + pd.Timedelta("99D")).to_parquet(path := tmp_path / "later")
    assert main(["evaluate", str(folder / "job.yaml"), str(path), "--json"]) == 0
    assert "tables reach up to" in " ".join(json.loads(capsys.readouterr().out)["notes"])


def test_events_may_gain_fractions(tmp_path):
    frames = with_label(shop(0, 800, 500, days=60))
    frames["orders"]["amount"] = frames["orders"]["amount"].round().astype("Int64")
    write(tmp_path, frames)
    summary = run(tmp_path, shop_config(by="customer", columns=["amount"], windows=["1d"]))
    orders = pd.DataFrame({"customer": "c1", "at": ["2024-06-01 11:00"] * 2, "amount": [1, 2.5]})
    (tmp_path / "rows.csv").write_text("id,customer,shop,asked\n1,c1,1,2024-06-01 12:00\n")
    model, total = (
        summary["components"]["Trainer"]["artifacts"]["model"],
        "orders_by_customer_amount_sum_1d",
    )
    files = tmp_path / "rows.csv", tmp_path / "scores.parquet"
    predict(model, *files, keep=[total], tables={"orders": orders})
    assert pd.read_parquet(files[1])[total].tolist() == [3.5]
