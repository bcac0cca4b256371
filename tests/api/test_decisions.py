"""Thresholds, bounds and quantiles, against scikit-learn and brute force."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import fullcount
from fullcount import InputError, Predictor
from fullcount.model.decision import choose_threshold
from fullcount.model.training import job
from fullcount.model.tree_model import training_report

COSTS = {"false_positive": 1, "false_negative": 5}


def rows_of(count, seed):
    """The noise of `amount` grows tenfold with `noisy`."""
    random = np.random.default_rng(seed)
    x, noisy = random.normal(size=count), random.random(count)
    kind = np.where(random.random(count) < 1 / (1 + np.exp(2 - 2 * x)), "fraud", "sound")
    amount = 3 * x + random.normal(size=count) * (0.3 + 2.7 * noisy)
    return pd.DataFrame({"x": x, "noisy": noisy, "kind": kind, "amount": amount})


@pytest.fixture
def judged(tmp_path):
    """Trains on one file, and gives the model, the eval rows and their predictions."""

    def judged(label, rows=3000, **config):
        rows_of(rows, 0).to_parquet(tmp_path / "train.parquet")
        (unseen := rows_of(4000, 1)).to_parquet(tmp_path / "eval.parquet")
        splits = {"train": "train.parquet", "eval": "eval.parquet"}
        features = {"x": "number", "noisy": "number", "*": "ignore"}
        model = fullcount.fit(tmp_path, label, splits=splits, features=features, **config)
        return model, unseen, model(unseen)

    return judged


@pytest.mark.parametrize("seed", range(20))
def test_a_threshold_reaches_its_aim_with_the_most_recall_or_precision(seed):
    random = np.random.default_rng(seed)
    scores = random.random(300).round(1 + seed % 3).astype(np.float32)
    truth, weights = random.random(300) < scores, random.integers(1, 4, 300).astype(float)

    def figures(threshold):
        found = weights[truth & (scores >= threshold)].sum()
        return found / weights[scores >= threshold].sum(), found / weights[truth].sum()

    every = [figures(threshold) for threshold in np.unique(scores)]
    precision, recall = figures(choose_threshold({"precision": 0.7}, scores, truth, weights))
    assert precision >= 0.7 and recall == max(r for p, r in every if p >= 0.7)
    precision, recall = figures(choose_threshold({"recall": 0.8}, scores, truth, weights))
    assert recall == min(r for _, r in every if r >= 0.8)


@pytest.mark.parametrize(
    "trainer",
    [{}, {"trees": 30, "params": {"scale_pos_weight": 0.1, "max_depth": 2}, "rows": 30_000}],
    ids=["default", "miscalibrated"],
)
def test_costs_give_a_cheap_threshold_that_scoring_and_metrics_use(judged, tmp_path, trainer):
    model, unseen, scored = judged("kind", decision={"costs": COSTS}, **trainer)
    is_fraud, chances = unseen["kind"] == "fraud", scored["probability_fraud"]

    def cost(is_flagged):
        return np.mean(is_flagged & ~is_fraud) + 5 * np.mean(~is_flagged & is_fraud)

    flagged, evaluation = scored["prediction"] == "fraud", model.summary["evaluation"]
    assert (flagged == (chances.astype(float) >= evaluation["decision"]["threshold"])).all()
    assert cost(flagged) < 1.06 * min(cost(chances >= cut) for cut in np.linspace(0, 1, 101))
    assert model.metrics["cost"] == pytest.approx(cost(flagged))
    assert model.constant["cost"] == pytest.approx(min(cost(chances > 2), cost(chances >= 0)))
    assert model.metrics["recall"] == pytest.approx(metrics.recall_score(is_fraud, flagged))
    assert len(evaluation["thresholds"]) > 8
    for row in evaluation["thresholds"]:
        above = chances >= row["threshold"]
        assert [row["flagged"], row["precision"], row["recall"]] == pytest.approx(
            [above.mean(), is_fraud[above].mean(), above[is_fraud].mean()]
        )
    model.save(tmp_path / "_saved")
    assert Predictor(tmp_path / "_saved")(unseen).equals(scored)


def test_a_baseline_is_judged_at_its_own_threshold(judged, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    config = {"trees": 10, "output": folder / "out", "push": {"to": folder / "serving"}}
    config["gate"] = {"recall": {"max_decrease": 0.1}}
    first, *_ = judged("kind", decision={"recall": 0.9}, **config)
    assert first.metrics["recall"] == pytest.approx(0.9, abs=0.08)
    with pytest.raises(InputError, match=r"recall is .* below the baseline's"):
        judged("kind", decision={"threshold": 0.6}, **config)


@pytest.mark.parametrize(
    "trainer",
    [{}, {"trees": 30, "rows": 30_000, "refit": True}],
    ids=["cross-validated", "held-out and refit"],
)
def test_bounds_hold_their_share_and_widen_with_the_noise(judged, trainer):
    model, unseen, scored = judged("amount", interval=0.8, **trainer)
    if "refit" in trainer:  # It has learned the eval rows.
        scored = model(unseen := rows_of(4000, 2))
    is_inside = unseen["amount"].between(scored["lower"], scored["upper"])
    widths, is_noisy = scored["upper"] - scored["lower"], unseen["noisy"] > 0.5
    assert scored["prediction"].between(scored["lower"], scored["upper"]).all()
    assert is_inside.mean() == pytest.approx(0.8, abs=0.03)
    assert is_inside.groupby(is_noisy).mean().tolist() == pytest.approx([0.8, 0.8], abs=0.06)
    assert widths[is_noisy].mean() > 1.7 * widths[~is_noisy].mean()
    tolerance = 0.05 if "refit" in trainer else 1e-6  # The judged model's figures stay.
    figures = [model.metrics["coverage"], model.metrics["width"]]
    assert figures == pytest.approx([is_inside.mean(), widths.mean()], rel=tolerance)
    assert model(unseen[:1].to_dict("records"))[0] == pytest.approx(scored.iloc[0].to_dict())


def test_a_quantile_is_judged_by_its_loss_beside_the_training_rows_quantile(judged):
    params = {"objective": "reg:quantileerror", "quantile_alpha": 0.9}
    model, unseen, scored = judged("amount", trees=20, params=params)
    constant = np.full(len(unseen), rows_of(3000, 0)["amount"].quantile(0.9))
    for figures, predictions in (model.metrics, scored["prediction"]), (model.constant, constant):
        loss = metrics.mean_pinball_loss(unseen["amount"], predictions, alpha=0.9)
        assert figures["quantile_loss"] == pytest.approx(loss, rel=1e-3)


@pytest.mark.parametrize(
    ("label", "config", "message"),
    [
        ("amount", {"decision": {"recall": 0.8}}, "for two classes, and 'amount' is an amount"),
        ("kind", {"interval": 0.8}, "for an amount, and 'kind' has 2 classes"),
        ("amount", {"interval": 80}, "expected a share"),
        ("kind", {"decision": {"recall": 0.8, "precision": 0.8}}, "expected one of"),
        ("kind", {"decision": {"costs": {"false_positive": 1}}}, "and false_negative"),
        ("kind", {"decision": {"costs": COSTS | {"false_positive": 10**30}}}, "each above 0"),
        ("kind", {"gate": {"auc": {"min": 10**400}}}, "min"),
        ("kind", {"decision": {"precision": 1}, "exclude": ["x"]}, "no threshold reaches"),
        ("kind", {"gate": {"cost": {"max": 1}}}, "needs trainer.decision with costs"),
    ],
)
def test_settings_that_cannot_be_met_are_refused(judged, label, config, message):
    with pytest.raises(InputError, match=message):
        judged(label, trees=2, **config)


def test_a_threshold_is_chosen_on_more_rows_than_early_stopping_needs(judged, monkeypatch):
    monkeypatch.setattr(job, "_ENOUGH_IN_HOLDOUT", 300)
    model, unseen, found = judged("kind", rows=30_000, trees=10, decision={"recall": 0.8})
    assert training_report(model.folder)["held_out"]["rows"] == pytest.approx(3000, rel=0.1)
    recall = metrics.recall_score(unseen.kind, found.prediction, pos_label="fraud")
    assert recall == pytest.approx(0.8, abs=0.05)


def after_a_change(count, first_day, last_day, seed):
    """The level rises on day 215, late in train, and then stays."""
    random = np.random.default_rng(seed)
    day, x = np.sort(random.uniform(first_day, last_day, count)), random.normal(size=count)
    rows = pd.DataFrame({"t": pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D").round("s")})
    is_bought = random.random(count) < 1 / (1 + np.exp(1 - 1.5 * x - 2 * (day > 215)))
    amount = 10 * x + 3 * random.normal(size=count) + 10 * (day > 215)
    return rows.assign(x=x, amount=amount, bought=is_bought)


@pytest.mark.parametrize("seed", range(2))
def test_bounds_and_costs_hold_after_the_final_model_has_learned_a_new_level(seed):
    rows, later = after_a_change(6000, 0, 360, seed), after_a_change(9000, 288, 360, 9)
    by_time = {"split_by_time": "t", "splits": {"train": 8, "eval": 2}}
    bounds = fullcount.fit(rows.drop(columns="bought"), "amount", interval=0.8, **by_time)(later)
    assert later.amount.between(bounds.lower, bounds.upper).mean() > 0.76
    even = {"costs": {"false_positive": 1, "false_negative": 1}}
    model = fullcount.fit(rows.drop(columns="amount"), "bought", decision=even, **by_time)
    assert model.model.target.decision["threshold"] == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("trainer", [{}, {"method": "streaming"}])
def test_bounds_hold_for_new_keys(trainer):
    def sales(shops, each, seed):
        random = np.random.default_rng(seed)
        table = pd.DataFrame(
            random.normal(size=(shops, 4)), columns=["size", "rent", "age", "luck"]
        )
        rows = table.assign(shop=range(shops)).loc[np.repeat(range(shops), each)]
        rows["y"] = 2 * rows["size"] + 2 * rows.pop("luck") + random.normal(size=len(rows))
        return rows.reset_index(drop=True)

    later, shares = sales(5000, 1, 9), []
    for seed in range(3):
        bounds = fullcount.fit(sales(600, 15, seed), "y", interval=0.8, split_by="shop", **trainer)(
            later
        )
        shares.append(later.y.between(bounds.lower, bounds.upper).mean())
    assert np.mean(shares) == pytest.approx(0.8, abs=0.04)


def test_a_precision_keeps_its_recall_although_the_trees_have_memorised_their_rows():
    later = rows_of(20_000, 9)
    rows = rows_of(3000, 0).drop(columns="amount")
    model = fullcount.fit(rows, "kind", trees=200, decision={"precision": 0.35})
    is_flagged = model(later).prediction == "fraud"
    assert (later.kind[is_flagged] == "fraud").mean() == pytest.approx(0.35, abs=0.08)


@pytest.mark.parametrize("method", ["auto", "streaming"])
def test_a_quantile_is_learned_below_a_cap(method):
    x = np.random.default_rng(0).normal(size=3000)
    rows = pd.DataFrame({"x": x, "y": np.minimum(100, 110 + 20 * x)})
    params = {
        "objective": "reg:quantileerror",
        "quantile_alpha": "0.5" if method == "auto" else 0.5,
    }
    model = fullcount.fit(rows, "y", params=params, method=method)
    assert list(model(pd.DataFrame({"x": [-2.0, 1.0]})).prediction) == pytest.approx(
        [70, 100], abs=3
    )
