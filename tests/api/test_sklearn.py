import pickle

import numpy as np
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
