"""Weaknesses that were planted are found, and chance gives none."""

import numpy as np
import pytest
from sklearn import metrics

from fullcount.model.explanation import Errors
from fullcount.model.target import Target
from fullcount.model.training.row_copy import Rows
from fullcount.report.weaknesses import find_weaknesses

ROWS, TOWNS = 4000, 20
TOWN = np.arange(ROWS) % TOWNS


def searched(target, labels, scores):
    """As for a run without an evaluation, whose leading column is the town."""
    errors = Errors(target, Rows(np.empty((ROWS, 0)), labels, np.ones(ROWS)), scores)
    groups = [{"value": town, "on_eval": errors.figures(town == TOWN)} for town in range(TOWNS)]
    effect = {"column": "town", "feature": "town", "is_readable": True, "groups": groups}
    model = {"classes": target.classes, "on_eval": errors.overall(), "effects": [effect]}
    return find_weaknesses(None, model)


def amounts(random, noise=1, shift=0, signal=2):
    scores = signal * random.normal(size=ROWS)
    labels = scores + random.normal(shift, noise, ROWS)
    return searched(Target("y", constant=[0]), labels, scores)


def two_classes(random, rate):
    chances = random.beta(1, 1 / rate - 1, ROWS)
    target = Target("y", (0, 1), constant=[1 - rate, rate])
    return searched(target, 1.0 * (random.random(ROWS) < chances), np.c_[1 - chances, chances])


@pytest.mark.parametrize("rate", [None, 0.3, 0.005])
def test_a_model_that_is_equally_good_everywhere_is_rarely_called_weak(rate):
    randoms = map(np.random.default_rng, range(60))
    results = [two_classes(random, rate) if rate else amounts(random) for random in randoms]
    assert {result["places"] for result in results} == {TOWNS}
    assert sum(bool(result["found"]) for result in results) <= 3


@pytest.mark.parametrize(
    ("kind", "fault"), [("loss", {"noise": 1 + (TOWN == 7)}), ("bias", {"shift": (TOWN == 7) / 2})]
)
def test_a_town_with_larger_or_lopsided_errors_is_named(kind, fault):
    result = amounts(np.random.default_rng(0), **fault)
    assert [(w["kind"], w["group"]) for w in result["found"]] == [(kind, {"value": 7})]
    assert not result["may_be_chance"]


def test_a_lead_within_chance_is_called_that():
    assert amounts(np.random.default_rng(0), signal=0.001)["may_be_chance"]


def test_a_range_that_holds_too_few_rows_is_named():
    def kinds(coverage, rows):
        figures = {"metrics": {"rmse": 1, "coverage": coverage}, "intervals": {"rmse": [0.9, 1.1]}}
        found = find_weaknesses({**figures, "rows": rows, "interval": 0.8}, None)["found"]
        return [weakness["kind"] for weakness in found]

    assert (kinds(0.7, 1000), kinds(0.7, 40), kinds(0.79, 10**6)) == (["coverage"], [], [])


def test_the_errors_of_weighted_rows_are_scikit_learns():
    random = np.random.default_rng(0)
    labels, weights = random.integers(0, 3, ROWS), random.random(ROWS)
    scores, weighed = random.dirichlet([1, 1, 1], ROWS), {"sample_weight": weights}
    rows = Rows(np.empty((ROWS, 0)), 1.0 * labels, weights)
    found = Errors(Target("y", tuple("abc"), constant=[1 / 3] * 3), rows, scores).overall()
    assert found["metrics"]["logloss"] == pytest.approx(metrics.log_loss(labels, scores, **weighed))
    recalls = metrics.recall_score(labels, scores.argmax(axis=1), average=None, **weighed)
    assert [entry["recall"] for entry in found["recalls"]] == pytest.approx(recalls)
    found = Errors(Target("y", constant=[1], quantile=0.9), rows, scores[:, 0]).overall()
    loss = metrics.mean_pinball_loss(labels, scores[:, 0], alpha=0.9, **weighed)
    assert found["metrics"]["quantile_loss"] == pytest.approx(loss)
