"""Tables to evaluate models on, and scikit-learn's answers."""

import json

import numpy as np
import pandas as pd
from sklearn import metrics

from fullcount.cli import main


def shoppers(rows, seed=0, classes=2):
    """`y` has this many classes, or with 0 is an amount. Every shopper in Oslo has class 0."""
    random = np.random.default_rng(seed)
    town = random.choice(["Bern", "Oslo", "Riga", "Åre", None], rows, p=[0.4, 0.1, 0.3, 0.1, 0.1])
    price, visits = random.gamma(2, 20, rows).round(), random.integers(1, 4, rows)
    signal = price / 30 + visits + random.normal(size=rows)
    y = np.digitize(signal, np.quantile(signal, np.arange(1, classes) / max(1, classes)))
    seen = pd.Timestamp("2024-03-01") + pd.to_timedelta(random.integers(0, 72, rows), "h")
    return pd.DataFrame(
        {
            "town": town,
            "price": np.where(random.random(rows) < 0.05, np.nan, price),
            "visits": visits,
            "seen": seen,
            "w": random.integers(0, 9, rows) / 4,
            "y": y * (town != "Oslo") if classes else signal.round(3),
        }
    )


def changing_shop(days, seed=0):
    """200 rows on each of these days since March began. Day by day, `visits` replaces `price`."""
    random, day = np.random.default_rng(seed), np.repeat(days, 200)
    price, visits = random.normal(size=(2, len(day))).round(2)
    spent = 3 * (np.cos(day / 25) * price + np.sin(day / 25) * visits) + random.normal(
        size=len(day)
    )
    return pd.DataFrame(
        {
            "day": (np.datetime64("2024-03-01") + day).astype(str),
            "town": random.choice(["Bern", "Oslo", "Riga"], len(day)),
            "channel": random.choice(["web", "app", "test"], len(day), p=[0.5, 0.45, 0.05]),
            "price": price,
            "visits": visits,
            "spent": np.where(random.random(len(day)) < 0.03, np.nan, spent.round(2)),
        }
    )


def expected_metrics(labels, scores, weights):
    """`labels` are places in a row of `scores`, or amounts."""
    if not weights.sum():
        return {}
    weighed = {"sample_weight": weights}
    if scores.ndim == 1:
        expected = {
            "rmse": metrics.mean_squared_error(labels, scores, **weighed) ** 0.5,
            "mae": metrics.mean_absolute_error(labels, scores, **weighed),
            "bias": np.average(scores - labels, weights=weights),
        }
        is_varied = len(set(labels[weights > 0])) > 1
        return expected | ({"r2": metrics.r2_score(labels, scores, **weighed)} if is_varied else {})
    labels, scores, weights = labels[weights > 0], scores[weights > 0], weights[weights > 0]
    weighed, count, predicted = {"sample_weight": weights}, scores.shape[1], scores.argmax(axis=1)
    ranked = [place for place in ([1] if count == 2 else range(count)) if place in labels]
    areas = {
        name: [function(labels == place, scores[:, place], **weighed) for place in ranked]
        for name, function in {"auc": metrics.roc_auc_score}.items()
        if len(set(labels)) > 1
    }
    areas["pr_auc"] = [
        metrics.average_precision_score(labels == place, scores[:, place], **weighed)
        for place in ranked
    ]
    averaging = {"average": "macro", "zero_division": 0} if count > 2 else {"zero_division": np.nan}
    expected = {
        **{name: np.mean(values) for name, values in areas.items() if values},
        "logloss": metrics.log_loss(labels, scores.astype(float), labels=range(count), **weighed),
        "accuracy": metrics.accuracy_score(labels, predicted, **weighed),
        "precision": metrics.precision_score(labels, predicted, **averaging, **weighed),
        "recall": metrics.recall_score(labels, predicted, **averaging, **weighed),
        "f1": metrics.f1_score(labels, predicted, **averaging, **weighed),
    }
    if count == 2:
        chances = scores[:, 1].astype(float)
        expected["brier"] = metrics.brier_score_loss(labels, chances, pos_label=1, **weighed)
        expected["bias"] = np.average(chances - labels, weights=weights)
    return {name: value for name, value in expected.items() if not np.isnan(value)}


def outcome(capfd, *arguments):
    """A command's exit status, its JSON or text, and its notes."""
    capfd.readouterr()
    status = main(list(map(str, arguments)))
    out, err = capfd.readouterr()
    assert "Traceback" not in err
    return status, json.loads(out) if "--json" in arguments and out else out, err
