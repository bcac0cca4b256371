"""Under a split by time, an earlier date also gives its age at the row's own time."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import fullcount
from fullcount import Predictor, predict
from tests.features.support import MATERIALIZED, features, frame, run

BY_TIME = {"examples": {"split_by_time": "day"}, "trainer": {"trees": 20}}
START = pd.Timestamp("2023-01-01")


def days(numbers):
    return pd.to_timedelta(numbers, "D")


def accounts(rows=3000):
    """New accounts, and those in their second year, close."""
    random = np.random.default_rng(0)
    table = pd.DataFrame({"day": START + days(np.sort(random.integers(0, 900, rows)))})
    age = random.integers(0, 600, rows)
    table["opened"] = (table.day - days(age)).mask(np.arange(rows) % 50 == 0)
    table["next_bill"] = table.day + days(random.integers(1, 30, rows))
    return table.assign(y=((age < 60) | ((age > 365) & (age < 430))) ^ (random.random(rows) < 0.05))


@pytest.mark.parametrize("graph", [False, pytest.param(True, marks=pytest.mark.tfx)])
def test_a_past_date_has_an_age_and_a_future_one_has_none(tmp_path, graph):
    transform = MATERIALIZED["transform"] | {"graph": graph}
    summary = run(tmp_path, table := accounts(), **BY_TIME, transform=transform)
    assert "opened_age" in features(summary) and "next_bill_age" not in features(summary)
    ages = frame(summary, "transformed_examples").opened_age
    expected = (table.day - table.opened).dt.days[: len(ages)]
    assert np.array_equal(ages, expected, equal_nan=True) and summary["metrics"]["auc"] > 0.85
    model = Predictor(summary["model"])
    written = pd.read_csv(tmp_path / "data").replace({np.nan: None})
    assert model(written[:9].to_dict("records")) == model(table)[:9].to_dict("records")
    if graph:
        from fullcount.tensorflow.transform.apply import SavedTransform

        batch = pa.RecordBatch.from_pandas(written[["day", "opened"]][: len(ages)])
        found = SavedTransform(summary["transform_graph"]).apply(batch, ["opened_age"])
        assert np.array_equal(np.ravel(found[0].to_pylist()), expected, equal_nan=True)


def test_a_date_that_an_outcome_overwrites_within_hours_has_no_age(tmp_path):
    table = accounts()
    table["opened"] = table.opened.mask(table.y, table.day + pd.Timedelta(hours=5))
    assert "opened_age" not in features(run(tmp_path, table, **BY_TIME))


@pytest.mark.parametrize("columns", [{}, {"opened_age": 1.0 * (np.arange(3000) % 3)}])
def test_a_constraint_on_a_date_holds_through_its_age(tmp_path, columns):
    trainer = {"trees": 20, "params": {"monotone_constraints": {"opened": 1}}}
    summary = run(tmp_path, table := accounts().assign(**columns), **BY_TIME | {"trainer": trainer})
    rows = table.iloc[[2000] * 600].assign(opened=table.day[2000] - days(np.arange(600)[::-1]))
    chances = Predictor(summary["model"])(rows).iloc[:, -1]
    assert chances.is_monotonic_increasing and chances.iloc[-1] > chances.iloc[0] + 0.3


def test_an_ignored_time_is_not_read_for_an_age(tmp_path):
    summary = run(tmp_path, accounts(), **BY_TIME, features={"day": "ignore"})
    assert "day" not in Predictor(summary["model"]).inputs


def test_a_lookups_date_has_its_age_at_an_outcomes_moment(tmp_path):
    random = np.random.default_rng(0)
    joined = START + days(random.integers(0, 700, 600))
    pd.DataFrame({"id": range(600), "joined": joined}).to_csv(tmp_path / "people.csv", index=False)
    # Everyone orders on joining, and again a year later.
    orders = pd.DataFrame({"id": [*range(600)] * 2, "at": [*joined, *(joined + days(365))]})
    orders.to_csv(tmp_path / "orders.csv", index=False)
    config = {
        "name": "t",
        "output": str(tmp_path / "out"),
        "tables": {
            "orders": {"path": str(tmp_path / "orders.csv"), "by": "id", "time": "at"},
            "people": {"path": str(tmp_path / "people.csv"), "by": "id"},
        },
        "outcome": {"table": "orders", "each": "id", "every": "30d", "within": "30d"},
        "features": {"orders_*": "ignore"},
        "trainer": {"label": "y", "trees": 20},
    }
    config["outcome"]["value"] = "count(*) > 0"
    model = fullcount.run(config)["components"]["Trainer"]["artifacts"]["model"]
    at = pd.Timestamp("2024-06-01")
    predict(model, None, tmp_path / "scores.csv", at=str(at))
    scores = pd.read_csv(tmp_path / "scores.csv")
    age = (at - joined[scores.id]).days
    assert np.mean(scores.prediction == ((age > 335) & (age <= 365))) > 0.98
    assert scores.prediction.sum() > 10
    rows = [{"id": int(n), "moment": str(at)} for n in scores.id]
    assert [row["prediction"] for row in Predictor(model)(rows)] == list(scores.prediction)
    blanks = [Predictor(model)([{"id": 1, "moment": blank}]) for blank in (None, "", np.nan)]
    assert blanks == [Predictor(model)([{"id": 1}])] * 3
    pd.DataFrame({"id": scores.id}).to_csv(tmp_path / "ids.csv", index=False)
    predict(model, tmp_path / "ids.csv", tmp_path / "again.csv", at=str(at))
    assert pd.read_csv(tmp_path / "again.csv").prediction.equals(scores.prediction)
    today = [{"id": n, "moment": pd.Timestamp.now("UTC").isoformat()} for n in range(50)]
    expected = pd.DataFrame(Predictor(model)(today))
    assert Predictor(model)(pd.DataFrame({"id": range(50)})).iloc[:, -1].tolist() == pytest.approx(
        expected.iloc[:, -1].tolist()
    )
