"""Rows and labels that are made from a table's events."""

import json
from decimal import ROUND_HALF_UP, Decimal

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from fullcount import InputError, Predictor
from fullcount.cli import main
from tests.related.support import config_file, examples_of, hours, run, write


def orders(days=120, seed=0):
    """Customers start on different days, and order at rates of their own."""
    random = np.random.default_rng(seed)
    rates = random.gamma(1, 1, 60)
    who = random.choice(60, 12 * days, p=rates / rates.sum())
    at = hours(24 * random.integers(who // 2, days))
    return pd.DataFrame({"who": who, "at": at, "amount": random.integers(1, 50, len(who))})


def config(**outcome):
    settings = {"table": "orders", "each": "who", "every": "7d", "within": "10d"}
    return {
        "tables": {"orders": {"path": "orders.parquet", "time": "at"}},
        "outcome": settings | {"value": "count(*) > 0"} | outcome,
        "trainer": {"label": "y", "trees": 10},
    }


@pytest.mark.parametrize(
    ("outcome", "label"),
    [
        ({}, lambda later: len(later) > 0),
        ({"value": "sum(amount)", "active": "5d"}, lambda later: later["amount"].sum()),
        ({"value": "max(amount) FILTER (amount < 20)"}, lambda t: t.amount[t.amount < 20].max()),
    ],
)
def test_rows_and_labels_are_those_of_brute_force(tmp_path, outcome, label):
    write(tmp_path, {"orders": (events := orders(70))})
    summary = run(tmp_path, config(**outcome), "ExampleGen")
    rows, step = examples_of(summary, "ExampleGen"), summary["components"]["ExampleGen"]
    within, expected, not_over = pd.Timedelta("10D"), {}, 0
    for moment in pd.date_range(events["at"].min(), events["at"].max(), freq="W-MON"):
        since = moment - pd.Timedelta("5D" if "active" in outcome else "999D")
        known = events["who"][events["at"].between(since, moment, "left")].unique()
        later = events[events["at"].between(moment, moment + within, "left")]
        if moment + within > events["at"].max():
            not_over += len(known)
        else:
            expected |= {(who, moment): label(later[later["who"] == who]) for who in known}
    start = rows.query("split == 'eval'")["moment"].min()
    kept = {key: y for key, y in expected.items() if not start - within <= key[1] < start}
    actual = rows.set_index(["who", "moment"])["y"].astype(float).sort_index()
    assert actual.fillna(-1).to_dict() == pd.Series(kept, dtype=float).fillna(-1).to_dict()
    assert step["rows_dropped"] == {
        "in_gap": len(expected) - len(kept),
        "outcome_not_over": not_over,
    }
    assert step["rows_in"] == len(expected) + not_over


@pytest.mark.parametrize(
    ("value", "label"),
    [
        ("sum(amount)", sum),
        (
            "round(sum(amount), 2)",
            lambda a: Decimal(sum(a)).quantize(Decimal("0.01"), ROUND_HALF_UP),
        ),
        ("sum(amount) % 0.01 = 0", lambda a: sum(a) % Decimal("0.01") == 0),
        ("count(*) FILTER (amount % 0.03 = 0)", lambda a: sum(x % Decimal("0.03") == 0 for x in a)),
        ("sum(amount) FILTER (rate = 0.1)", sum),
    ],
)
def test_values_of_decimals_and_float32_are_exact(tmp_path, value, label):
    events = orders(70).assign(rate=np.float32(0.1))
    events["amount"] = [Decimal(int(n)) * Decimal("0.535") for n in events["amount"]]
    write(tmp_path, {"orders": events})
    rows = examples_of(run(tmp_path, config(value=value), "ExampleGen"), "ExampleGen")
    for who, moment, y in zip(rows["who"], rows["moment"], rows["y"], strict=True):
        is_later = events["at"].between(moment, moment + pd.Timedelta("10D"), "left")
        assert y == float(label(list(events["amount"][is_later & (events["who"] == who)])))


def test_months_start_on_their_first_day(tmp_path):
    write(tmp_path, {"orders": orders(200)})
    rows = examples_of(run(tmp_path, config(every="1mo", within="1mo"), "ExampleGen"), "ExampleGen")
    assert sorted(set(rows["moment"].dt.strftime("%m-%d"))) == ["02-01", "03-01", "04-01", "06-01"]


@pytest.mark.parametrize(
    ("outcome", "stray", "message"),
    [
        ({"within": "1y"}, None, "no moment has 1y of events after it"),
        ({"value": "amount > 3"}, None, "Give an aggregate"),
        ({"every": "1s"}, None, "the limit is 10,000"),
        ({}, "2026-05-01", "jumps from 2024-04-29"),
    ],
)
def test_an_outcome_that_cannot_be_made_is_refused(tmp_path, outcome, stray, message):
    events = orders()
    events.loc[0, "at"] = stray or events["at"][0]
    write(tmp_path, {"orders": events})
    with pytest.raises(InputError, match=message):
        run(tmp_path, config(**outcome), "ExampleGen")


@pytest.mark.parametrize("strays", [["2024-08-01"], ["2024-05-20", "2025-04-01"]])
def test_stray_events_after_the_end_make_no_idle_moments(tmp_path, caplog, strays):
    events = pd.concat([orders().assign(who=lambda d, n=n: d.who + 1000 * n) for n in range(2)])
    events = pd.concat([events[:1].assign(at=pd.Timestamp("2023-09-01")), events])
    write(tmp_path, {"orders": events})
    clean = examples_of(run(tmp_path, config(), "ExampleGen"), "ExampleGen")
    assert "breaks off" not in caplog.text
    late = events[: len(strays)].assign(at=pd.to_datetime(strays))
    write(tmp_path, {"orders": pd.concat([events, late])})
    rows = examples_of(run(tmp_path, config(), "ExampleGen"), "ExampleGen")
    assert rows.equals(clean) and "breaks off on 2024-04-29" in caplog.text


def test_a_model_scores_every_entity_and_is_judged_on_later_events(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    events = orders(160)
    write(tmp_path, {"orders": events.query("at < '2024-04-20'"), "all": events})
    settings = config()
    settings["trainer"]["refit"] = True
    summary, path = run(tmp_path, settings), str(config_file(tmp_path, settings))
    predictor = Predictor(summary["components"]["RefitTrainer"]["artifacts"]["model"])
    assert summary["metrics"]["auc"] > 0.65 and set(predictor.inputs) == {"who", "moment"}
    assert all(name.startswith("orders_by_who_") for name in predictor.model.feature_set.columns)

    kept = "orders_by_who_count_30d"
    assert main(["predict", path, "--at", "2024-01-20", "--to", "s.parquet", "--keep", kept]) == 0
    scored, counts = pd.read_parquet("s.parquet"), events.query("at < '2024-01-20'")["who"]
    assert scored.set_index("who")[kept].to_dict() == counts.value_counts().to_dict()
    again = predictor(scored[["who"]].assign(moment="2024-01-20"))
    assert again["probability_1"].tolist() == scored["probability_1"].tolist()
    now = pd.Timestamp.now("UTC").isoformat()
    assert predictor([{"who": 3}]) == predictor([{"who": 3, "moment": now}])

    capsys.readouterr()
    assert main(["evaluate", path, "all.parquet", "--json"]) == 0
    later = json.loads(capsys.readouterr().out)
    assert later["metrics"]["auc"] > 0.6 and later["slices"][0]["slice"]["moment"] >= "2024-04-15"
    assert main(["backtest", path, "--periods", "2", "--json"]) == 0
    periods = json.loads(capsys.readouterr().out)["periods"]
    assert periods[1]["earlier_models"][0]["metrics"]["auc"] > 0.6  # On 60 rows.


def rare_buyers(seed, days, joining_days, count=2500):
    """Each buys on joining, and then at a steady rate of their own, twice a year on average."""
    random = np.random.default_rng(seed)
    starts = random.uniform(0, joining_days, count)
    later = random.poisson(random.gamma(0.5, 4 / 365, count) * (days - starts))
    who = np.append(np.arange(count), np.repeat(np.arange(count), later))
    at = random.uniform(starts[who], days)
    at[:count] = starts
    amounts = random.lognormal(3, 1, len(who)).round(2)
    return pd.DataFrame({"who": who, "at": hours(24 * at.astype(int)), "amount": amounts})


@pytest.mark.parametrize(("days", "joining_days"), [(240, 60), (1500, 300)], ids=["young", "old"])
def test_a_model_remembers_the_few_events_of_rare_buyers(tmp_path, days, joining_days):
    """No training row fills the young table's longer windows, and the old one outlasts them all."""
    events, moment = rare_buyers(0, days + 180, joining_days), hours(24 * days)
    write(tmp_path, {"orders": (past := events[events["at"] < moment])})
    settings = config(every="30d", within="60d") | {"trainer": {"label": "y"}}
    predictor = Predictor(run(tmp_path, settings)["components"]["Trainer"]["artifacts"]["model"])
    used = {name.removeprefix("orders_by_who_") for name in predictor.model.feature_set.columns}
    assert {"count_30d", "count_all", "seconds_since_last"} <= used

    counts = past["who"].value_counts()
    scores = predictor(pd.DataFrame({"who": counts.index, "moment": moment}))["probability_1"]
    returned = counts.index.isin(events.loc[events["at"] >= moment, "who"])
    assert roc_auc_score(returned, scores) > roc_auc_score(returned, counts) - 0.02


def test_an_entity_without_events_scores_as_the_longest_idle_would(tmp_path):
    write(tmp_path, {"orders": orders()})
    model = Predictor(run(tmp_path, config())["components"]["Trainer"]["artifacts"]["model"]).model
    rows = np.zeros((3, model.feature_set.width), np.float32)
    recency = model.feature_set.columns.index("orders_by_who_seconds_since_last")
    rows[:, recency] = np.nan, 1e12, 2 * 86_400
    never, idle, recent = model.score(rows).tolist()
    assert never == idle != recent


@pytest.mark.parametrize(
    ("value", "trainer", "task"),
    [
        ("count(*)", {}, "regression"),
        ("COUNT(DISTINCT amount) FILTER (amount > 9)", {}, "regression"),
        ("coalesce(round(avg(amount) / 20), 0)", {}, "regression"),
        ("count(*)", {"task": "classification"}, "classification"),
        ("count(*)", {"params": {"objective": "multi:softprob"}}, "classification"),
        ("(count(*) > 0)::INT", {}, "classification"),
        ("least(count(*), 2)", {}, "classification"),
    ],
)
def test_a_count_or_a_sum_is_an_amount_however_few_its_values(tmp_path, value, trainer, task):
    write(tmp_path, {"orders": orders()})
    settings = config(value=value, within="3d")
    settings["trainer"] |= trainer
    summary = run(tmp_path, settings)
    assert examples_of(summary)["y"].nunique() <= 20
    model = Predictor(summary["components"]["Trainer"]["artifacts"]["model"]).model
    assert model.target.task == task


def test_a_big_spender_who_stops_does_not_spoil_the_amounts(tmp_path):
    events, days = rare_buyers(2, 500, 60), np.arange(20, 330, 4)
    spree = pd.DataFrame({"who": -1, "at": hours(24 * days), "amount": 500.0})
    write(tmp_path, {"orders": pd.concat([events, spree])})
    settings = config(every="30d", within="30d", value="sum(amount)") | {"trainer": {"label": "y"}}
    summary = run(tmp_path, settings)
    assert summary["metrics"]["rmse"] < 1.05 * summary["constant"]["rmse"]
