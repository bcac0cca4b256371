"""Neither the units of labels and weights, nor a few stray labels, change what is learned."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import r2_score

import fullcount

_RANDOM = np.random.default_rng(0)
ROWS = pd.DataFrame({"a": _RANDOM.normal(size=3000), "shop": _RANDOM.integers(0, 400, 3000)})
TRUTH = 2 * ROWS["a"].to_numpy()
ROWS = ROWS.assign(y=TRUTH + _RANDOM.normal(0, 0.3, 3000), shop=ROWS["shop"].map("s{}".format))
OWN_TREES, XGBOOST = {"trees": 30, "method": "streaming"}, {"trees": 30}


def predictions(model):
    return model(ROWS)["prediction"].to_numpy(float)


@pytest.mark.parametrize("settings", [OWN_TREES, XGBOOST])
@pytest.mark.parametrize(("label", "weight"), [(1e9, 1e9), (1e25, 1), (1, 1e20), (1e-9, 1e-9)])
def test_any_units_give_a_good_model(settings, label, weight):
    rows = ROWS.assign(y=ROWS["y"] * label, w=weight)
    model = fullcount.fit(rows, "y", weight="w", **settings)
    assert r2_score(TRUTH, predictions(model) / label) > 0.98


@pytest.mark.parametrize("settings", [OWN_TREES, XGBOOST, {}])
@pytest.mark.parametrize("in_500", [1, 350])
def test_the_labels_of_rows_that_weigh_nothing_play_no_part(settings, in_500):
    counts = ROWS.index % 500 >= in_500
    rows = ROWS.assign(y=ROWS["y"].where(counts, 1.7e15), w=counts * 1.0)
    model = fullcount.fit(rows, "y", weight="w", **settings)
    assert r2_score(TRUTH, predictions(model)) > 0.97
    assert model.constant["rmse"] == pytest.approx(ROWS["y"].std(), rel=0.1)
    assert model.metrics["r2"] > 0.95


@pytest.mark.parametrize("settings", [OWN_TREES, XGBOOST])
def test_labels_far_from_zero_keep_their_precision_beside_a_few_zeros(settings):
    rows = ROWS.assign(y=(ROWS["y"] + 1.7e9).where(ROWS.index % 300 > 0, 0))
    model = fullcount.fit(rows, "y", params={"objective": "reg:absoluteerror"}, **settings)
    assert np.median(np.abs(predictions(model) - 1.7e9 - TRUTH)) < 0.2


def test_a_note_says_when_a_parameter_costs_that_precision(caplog):
    fullcount.fit(ROWS.assign(y=ROWS["y"] + 1.7e9), "y", params={"eval_metric": "mape"}, trees=2)
    assert "around 1.7e+09, which trees cannot resolve" in caplog.text
