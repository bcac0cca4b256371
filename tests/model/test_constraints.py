"""Monotone constraints hold for the user's columns and classes."""

import numpy as np
import pandas as pd
import pytest

import fullcount

NAME = "amount [€]"


def rows_of(count, share=0.2):
    random = np.random.default_rng(0)
    amounts = random.uniform(0, 10, count)
    risks = amounts + 2 * np.sin(2 * amounts) + random.normal(size=count)
    is_fraud = risks > np.quantile(risks, 1 - share)
    return pd.DataFrame({NAME: amounts, "risk": risks, "y": np.where(is_fraud, "fraud", "ok")})


def steps_of(model, output):
    return np.diff(model(pd.DataFrame({NAME: np.arange(0, 10, 0.05)}))[output])


def fit(rows, label, **settings):
    params = {"monotone_constraints": {NAME: 1}}
    return fullcount.fit(rows[[NAME, label]], label, params=params, trees=10, **settings)


@pytest.mark.parametrize("method", ["memory", "streaming"])
@pytest.mark.parametrize(("share", "settings"), [(0.2, {}), (0.5, {"positive": "fraud"})])
def test_it_is_the_positive_class_that_never_falls(method, share, settings):
    model = fit(rows_of(1500, share), "y", method=method, refit=True, **settings)
    steps = steps_of(model, "probability_fraud")
    assert steps.min() >= 0 and steps.sum() > 0.5


def test_classes_that_are_equally_common_need_a_positive_one():
    with pytest.raises(fullcount.InputError, match=r"equally common\. Set `trainer\.positive`"):
        fit(rows_of(1500, 0.48), "y")


def test_a_note_names_the_class_that_scale_pos_weight_weights(caplog):
    rows = rows_of(1500)[[NAME, "y"]]
    model = fullcount.fit(rows, "y", params={"scale_pos_weight": 0.1}, trees=10)
    assert "the second class, 'ok'. To favour the positive class, 'fraud'," in caplog.text
    assert model(rows)["probability_fraud"].mean() > 0.3


def test_a_columns_buckets_do_not_undo_its_constraint(caplog):
    model = fit(rows_of(1500), "risk", features={"amount*": ["number", {"buckets": 20}]})
    steps = steps_of(model, "prediction")
    assert steps.min() >= 0 and steps.sum() > 5
    assert "could undo monotone_constraints" in caplog.text


def test_a_time_is_constrained_by_its_own_name():
    rows = rows_of(1500)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta((rows[NAME] * 30).round(), "D")
    rows = pd.DataFrame({"day": days, "y": rows["risk"] + days.dt.day_of_week})
    params = {"monotone_constraints": {"day": 1}}
    model = fullcount.fit(rows, "y", params=params, trees=10, split_by_time=None)
    steps = np.diff(model(pd.DataFrame({"day": pd.date_range("2024", periods=300)}))["prediction"])
    assert steps.min() >= 0 and steps.sum() > 5


def test_a_note_says_what_holds_for_three_classes(caplog):
    fit(rows_of(600).assign(grade=lambda rows: np.digitize(rows["risk"], [3, 7])), "grade")
    assert "holds for each class's margin, and not for its probability" in caplog.text


@pytest.mark.parametrize(
    ("params", "settings", "message"),
    [
        ({"max_bin": 512}, {}, "params.max_bin: it needs XGBoost's trees, which break"),
        ({"max_leaves": 8}, {}, "params.max_leaves: it needs XGBoost's trees"),
        ({}, {"method": "external"}, "method: it needs XGBoost's trees"),
        ({}, {"tune": {"ranges": {"max_leaves": [4, 8]}}}, "tune.ranges: it needs XGBoost's"),
        ({"monotone_constraints": [0, 1]}, {}, "expected 1, -1 or 0 by feature"),
        ({"monotone_constraints": {NAME: "up"}}, {}, "expected 1, -1 or 0 by feature"),
    ],
)
def test_a_constraint_that_would_not_hold_is_refused(params, settings, message):
    params = {"objective": "reg:absoluteerror", "monotone_constraints": {NAME: 1}} | params
    with pytest.raises(fullcount.InputError, match=message):
        fullcount.fit(rows_of(100)[[NAME, "risk"]], "risk", params=params, **settings)
