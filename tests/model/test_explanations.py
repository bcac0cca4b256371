"""Contributions in the user's columns, against XGBoost's own."""

import json

import numpy as np
import pandas as pd
import pytest
import xgboost

from fullcount.cli import main
from tests.features.support import MATERIALIZED, frame, run
from tests.support import write_project

LABELS = {
    "amount": lambda y: y,
    "far amount": lambda y: y + 1e9,
    "two classes": lambda y: y > 0,
    "three classes": lambda y: pd.qcut(y, 3, list("abc")),
}


def explained(config, data, folder):
    assert (
        main(["predict", str(config), str(data), "--to", str(folder / "p.csv"), "--explain"]) == 0
    )
    return pd.read_csv(folder / "p.csv")


@pytest.mark.parametrize("label", LABELS)
def test_contributions_are_xgboosts_by_column(tmp_path, label):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"bias": random.normal(size=600), "idle": random.normal(size=600)})
    table["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 300, 600), "d")
    table["y"] = LABELS[label](table["bias"] + 2.0 * (table["day"].dt.weekday > 4))
    summary = run(tmp_path, table, trainer={"trees": 20}, **MATERIALIZED)
    frame(summary, split="eval").to_csv(tmp_path / "new.csv", index=False)
    predicted = explained(tmp_path / "t.yaml", tmp_path / "new.csv", tmp_path)
    parts = predicted.filter(like="contribution_").rename(
        columns=lambda name: name.partition("_")[2]
    )
    assert list(parts) == ["bias_", "day", "idle", "bias"]

    booster = xgboost.Booster(model_file=summary["model"] / "Format-Serving" / "model.json")
    rows = xgboost.DMatrix(frame(summary, "transformed_examples", "eval")[booster.feature_names])
    values, margins = (
        booster.predict(rows, pred_contribs=True),
        booster.predict(rows, output_margin=True),
    )
    if margins.ndim == 2:
        values, margins = (
            values[np.arange(len(values)), margins.argmax(axis=1)],
            margins.max(axis=1),
        )
    expected = predicted["prediction"] if "amount" in label else margins
    assert np.allclose(parts.sum(axis=1), expected, rtol=0, atol=1e-4)
    is_day = [name.startswith("day_") for name in (*booster.feature_names, "")]
    assert np.allclose(parts["day"], values[:, is_day].sum(axis=1), atol=1e-5)

    report = json.loads((summary["model"] / "Format-Serving" / "metrics.json").read_text())
    shares = report["column_importances"]
    assert list(shares)[-1] == "idle" and sum(shares.values()) == pytest.approx(1)
    effects = {effect["column"]: effect for effect in report["effects"]}
    assert report["on_eval"]["rows"] == report["eval_rows"]
    assert effects["day"]["feature"] == "day_weekday"
    assert np.ptp([group["effect"] for group in effects["bias"]["groups"]]) > 1


@pytest.mark.tfx
def test_a_module_files_features_are_traced_to_their_columns(tmp_path):
    config = write_project(tmp_path, 300)
    assert main(["run", str(config)]) == 0
    predicted = explained(config, tmp_path / "data", tmp_path)
    parts, chances = (
        predicted.filter(like="contribution_"),
        predicted.filter(like="probability_").iloc[:, 1],
    )
    raw = {f"contribution_{name}" for name in pd.read_csv(next((tmp_path / "data").iterdir()))}
    assert set(parts) - raw == {"contribution_bias"} and len(parts.columns) > 2
    assert np.allclose(parts.sum(axis=1), np.log(chances / (1 - chances)), atol=1e-4)
