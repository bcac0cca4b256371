import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from tests.support import shop_rows

pytest.importorskip("sklearn", "1.6")
from fullcount.sklearn import EXPECTED_FAILURES, Classifier, Regressor


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [Classifier, Regressor])
def test_scikit_learns_own_checks_pass(estimator):
    results = check_estimator(estimator(), expected_failed_checks=EXPECTED_FAILURES, on_fail=None)
    failed = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert not failed
    assert {r["check_name"] for r in results if r["status"] == "xfail"} == EXPECTED_FAILURES.keys()


def test_a_frame_with_text_is_cross_validated_and_pickled():
    rows = shop_rows(600).rename(columns={"visits": "label"})
    labels = np.where(rows.pop("bought"), "yes", "no")
    assert cross_val_score(Classifier(trees=10), rows, labels, cv=2, scoring="roc_auc").min() > 0.7
    model = pickle.loads(pickle.dumps(Classifier(trees=10).fit(rows, labels)))
    assert (model.predict(rows) == model.classes_[model.predict_proba(rows).argmax(axis=1)]).all()
    assert model.model_.summary["components"]["Trainer"]["rows_out"] == 600
    with pytest.raises(ValueError, match="feature names should match"):
        model.predict(rows.drop(columns="town"))


def test_a_regressor_in_a_pipeline_follows_its_weights():
    x = np.random.default_rng(0).normal(size=(400, 2))
    y = x[:, 0] + np.tile([0, 10], 200)
    pipeline = make_pipeline(StandardScaler(), Regressor(trees=20))
    pipeline.fit(x, y, regressor__sample_weight=np.tile([1, 0], 200))
    assert np.abs(pipeline.predict(x) - x[:, 0]).mean() < 0.1


def test_an_estimator_scores_the_odd_cells_and_classes_that_it_trained_without():
    rows = pd.DataFrame({"size": [f"{n / 7:.2f}" for n in range(299)] + ["pending"]})
    rows["details"] = [{"floor": n % 3} for n in range(299)] + [np.nan]
    labels = np.arange(300) // 100
    model = Classifier(trees=10, config={"where": "label > 0"}).fit(rows, labels)
    assert (model.predict(rows)[110:290] == labels[110:290]).mean() > 0.95
    assert not model.predict_proba(rows)[:, 0].any()
    gaps = rows.replace("pending", None)
    assert (model.predict_proba(rows) == model.predict_proba(gaps)).all()
    with pytest.raises(ValueError, match="pending"):
        model.predict(rows.assign(size="pending"))


def test_a_missing_dict_may_be_nan():
    rows = pd.DataFrame({"details": [{"floor": n % 3} for n in range(299)] + [np.nan]})
    model = Regressor(trees=10).fit(rows, np.arange(300) % 3)
    assert (model.model_(rows)["prediction"] == model.predict(rows)).all()


@pytest.mark.parametrize("values", [[1, 2, 3], [0.5, 1.5, 2.5], [True, False, True]])
def test_categoricals_of_any_values_are_scored(values):
    places = np.arange(300) % 3
    frame = pd.DataFrame({"kind": pd.Categorical(np.array(values)[places])})
    assert Classifier(trees=5).fit(frame, places == 1).score(frame, places == 1) == 1


def test_repeated_rows_do_not_narrow_the_bounds():
    random = np.random.default_rng(0)
    X = random.normal(size=(4000, 4))
    y = X[:, 0] + random.normal(size=4000)
    model = Regressor(config={"interval": 0.8}, random_state=np.random.RandomState(0))
    lower, upper = model.fit(np.tile(X[:1000], (3, 1)), np.tile(y[:1000], 3)).predict_interval(X).T
    assert ((lower <= y) & (y <= upper))[1000:].mean() == pytest.approx(0.8, abs=0.05)


@pytest.mark.parametrize("classes", [(1, 2), ("churn", "stay")])
def test_positive_names_a_class_and_not_its_position(classes):
    random = np.random.default_rng(0)
    X = random.normal(size=(1500, 1))
    y = np.where(X[:, 0] + random.normal(size=1500) > 0, *classes)
    config = {"positive": classes[0], "decision": {"recall": 0.95}}
    predicted = Classifier(trees=10, config=config).fit(X, y).predict(X)
    assert (predicted[y == classes[0]] == classes[0]).mean() > 0.93
