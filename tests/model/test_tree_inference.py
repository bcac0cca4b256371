"""Our tree inference, against XGBoost's own."""

import json

import numpy as np
import pytest
import xgboost

from fullcount.model.tree_inference import Trees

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


def grown(objective, seed, **params):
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
    return xgboost.train({"objective": objective, **params}, matrix, 12), rows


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
