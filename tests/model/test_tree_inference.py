"""Our tree inference, against XGBoost's own."""

import json

import numpy as np
import pytest
import xgboost
from hypothesis import given, settings
from hypothesis import strategies as st

from fullcount.model.options import QUANTILE_OBJECTIVES, TreeOptions
from fullcount.model.tree_inference import Trees
from fullcount.model.xgboost_format import document_of, parse_model

SHAPES = [
    {},
    {"max_depth": 0, "grow_policy": "lossguide", "max_leaves": 40},
    {"gamma": 20, "max_cat_to_onehot": 99},
    {"num_parallel_tree": 3, "subsample": 0.5},
    {"min_child_weight": 1e9},
]
OBJECTIVES = [
    *("binary:logistic", "multi:softprob", "count:poisson", "reg:gamma", "reg:tweedie"),
    *("reg:squarederror", "reg:logistic", "reg:absoluteerror", "reg:squaredlogerror"),
]


def grown(objective, seed, rounds=12, **params):
    random = np.random.default_rng(seed)
    rows = np.column_stack(
        [random.normal(size=(9000, 2)).round(1), random.integers(0, [3, 70], (9000, 2))]
    )
    signal = rows[:, 0] + rows[:, 3] % 3 + rows[:, 2] * rows[:, 1] + random.normal(size=len(rows))
    rows = np.where(random.random(rows.shape) < 0.1, np.nan, rows).astype(np.float32)
    labels = np.digitize(signal, [1] if "logistic" in objective else [0, 1, 2]) + (
        "gamma" in objective
    )
    matrix = xgboost.DMatrix(
        rows[:900], labels[:900], feature_types=list("qqcc"), enable_categorical=True
    )
    params |= {"num_class": 4} if "multi" in objective else {}
    return xgboost.train({"objective": objective, "nthread": 1, **params}, matrix, rounds), rows


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("shape", range(len(SHAPES)))
def test_predictions_are_xgboosts_to_the_bit(objective, shape):
    booster, rows = grown(objective, shape, **SHAPES[shape])
    rows[:3] = [[1e38, -1e38, 200, -1], [0, -0.0, 3, 70], [np.nan] * 4]
    trees = Trees(bytes(booster.save_raw("json")), threads=2)
    for count in (1, 65, len(rows)):
        expected = booster.inplace_predict(rows[:count]).reshape(count, -1)
        assert np.array_equal(trees(rows[:count]), expected)
    assert "booster" not in vars(trees)


LOSS_PARAMS = {
    **{objective: {} for objective in [*OBJECTIVES, "reg:pseudohubererror"]},
    "reg:quantileerror": {"quantile_alpha": 0.3},
}
if tuple(map(int, xgboost.__version__.split(".")[:2])) >= (3, 3):
    LOSS_PARAMS["reg:expectileerror"] = {"expectile_alpha": 0.3}
CHOICES = {
    "booster": ["gbtree", "dart", "gblinear"],
    "rate_drop": [0.2, 0.7],
    "one_drop": [1],
    "skip_drop": [0.3],
    "sample_type": ["weighted"],
    "normalize_type": ["forest"],
    "base_score": [1e-9, 0.3, 1 - 1e-7],
    "multi_strategy": ["multi_output_tree"],
    "eta": [0.01, 1],
    "alpha": [3],
    "gamma": [5],
    "max_delta_step": [0.2],
    "max_bin": [4],
    "max_cat_to_onehot": [1, 99],
    "grow_policy": ["lossguide"],
    "num_parallel_tree": [2],
    "subsample": [0.5],
    "colsample_bynode": [0.5],
    "scale_pos_weight": [4],
    "monotone_constraints": ["(1,-1,0,0)"],
    "huber_slope": [3],
    "tweedie_variance_power": [1.1],
}


@pytest.mark.filterwarnings("ignore:(?s).*Parameters")
@settings(max_examples=50)
@given(st.sampled_from(sorted(LOSS_PARAMS)), st.integers(0, 10**6))
def test_any_accepted_parameters_predict_and_explain_as_in_xgboost(objective, seed):
    random = np.random.default_rng(seed)
    params = {k: v[random.integers(len(v))] for k, v in CHOICES.items() if random.random() < 0.3}
    params |= LOSS_PARAMS[objective]
    if TreeOptions("y", params=params | {"objective": objective}).problems():
        needs_own_trees = "monotone_constraints" in params and objective in QUANTILE_OBJECTIVES
        is_unusual = params.get("booster", "gbtree") != "gbtree" or "multi_strategy" in params
        assert needs_own_trees or is_unusual
        return
    booster, rows = grown(objective, seed, rounds=4, **params)
    trees, rows = Trees(bytes(booster.save_raw("json"))), rows[:100]
    np.testing.assert_array_equal(trees(rows), booster.inplace_predict(rows).reshape(100, -1))
    matrix = xgboost.DMatrix(rows[:9], feature_types=list("qqcc"), enable_categorical=True)
    ours, theirs = (b.predict(matrix, pred_contribs=True) for b in (trees.booster, booster))
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5 * np.abs(theirs).max())


@pytest.mark.parametrize("params", [{}, {"gamma": 2.0}, {"multi_strategy": "multi_output_tree"}])
def test_a_parsed_model_is_written_back_byte_for_byte(params):
    rows = np.random.default_rng(0).random((500, 2), np.float32)
    params = params | {"objective": "multi:softprob", "num_class": 3}
    matrix = xgboost.DMatrix(rows, rows.sum(axis=1) * 1.5 // 1, feature_names=["é", "b"])
    document = xgboost.train(params, matrix, 3).save_raw("json")
    assert document_of(parse_model(document)) == document


def test_dropouts_weights_count_with_any_version_of_xgboost():
    booster, rows = grown("reg:squarederror", 0, rounds=3, base_score=0)
    stored, weights = json.loads(booster.save_raw("json")), [0.5, 0.25, 2.0]
    stored["learner"]["gradient_booster"]["model"]["weight_drop"] = weights
    trees, rows = Trees(json.dumps(stored).encode()), rows[:50]
    expected = sum(w * booster[at].inplace_predict(rows) for at, w in enumerate(weights))
    assert trees(rows)[:, 0] == pytest.approx(expected, abs=1e-6)
    matrix = xgboost.DMatrix(rows, feature_types=list("qqcc"), enable_categorical=True)
    contributions = trees.booster.predict(matrix, pred_contribs=True)
    assert contributions.sum(axis=1) == pytest.approx(expected, abs=1e-5)


def test_leaves_that_are_vectors_go_to_xgboost():
    rows = np.random.default_rng(0).random((200, 2), np.float32)
    params = {"objective": "multi:softprob", "num_class": 3, "multi_strategy": "multi_output_tree"}
    booster = xgboost.train(params, xgboost.DMatrix(rows, rows[:, 0] * 3 // 1), 3)
    assert np.array_equal(
        Trees(bytes(booster.save_raw("json")))(rows), booster.inplace_predict(rows)
    )


@pytest.mark.parametrize(
    ("key", "value"),
    [("left_children", 0), ("right_children", 10**6), ("split_indices", 4), ("categories", -1)],
)
def test_a_damaged_tree_is_refused_before_it_is_used(key, value):
    stored = json.loads(grown("reg:squarederror", 0)[0].save_raw("json"))
    stored["learner"]["gradient_booster"]["model"]["trees"][0][key][0] = value
    with pytest.raises(ValueError, match="a tree "):
        Trees(json.dumps(stored).encode())


def test_a_tree_with_a_cycle_is_refused():
    stored = json.loads(grown("reg:squarederror", 0)[0].save_raw("json"))
    tree = stored["learner"]["gradient_booster"]["model"]["trees"][0]
    tree["left_children"][0], tree["right_children"][0] = 0, 1
    with pytest.raises(ValueError, match="a tree has a cycle"):
        Trees(json.dumps(stored).encode())
