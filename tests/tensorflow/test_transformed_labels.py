"""A label that a preprocessing_fn encodes by statistics, which change from run to run."""

import numpy as np
import pandas as pd
import pytest

from fullcount import Predictor
from tests.features.support import run

MODULE = """
import tensorflow as tf
import tensorflow_transform as tft

def preprocessing_fn(inputs):
    kind = tft.compute_and_apply_vocabulary(inputs["kind"])
    return {{"x": inputs["x"], "kind": kind, "y": {label}}}
"""


def train(folder, label, x, y, kind=0):
    (folder / "module.py").write_text(MODULE.format(label=label))
    rows = pd.DataFrame({"x": x.round(4), "kind": kind, "y": y})
    sections = {"transform": {"module_file": "module.py"}, "push": {"to": "serving"}}
    return run(folder, rows, features=None, trainer={"trees": 30}, evaluation={}, **sections)


def test_whole_numbers_in_a_vocabulary_come_back_as_themselves(tmp_path):
    for seed, mean in enumerate([-0.5, 0.5]):
        x = np.random.default_rng(seed).normal(mean, 1, 900)
        summary = train(tmp_path, "tft.compute_and_apply_vocabulary(inputs['y'])", x, 10 * (x > 0))
        scored = Predictor(tmp_path / "serving")([{"x": n, "kind": 0} for n in (-2, 2)])
        assert [row["prediction"] for row in scored] == [0, 10]
    assert summary["evaluation"]["baseline"]["metrics"]["auc"] > 0.99


def test_a_comparison_is_not_taken_for_another_columns_vocabulary(tmp_path):
    x = np.random.default_rng(0).normal(size=900)
    label, kind = "tf.cast(inputs['y'] > 5, tf.int64)", np.where(np.arange(900) % 3, 3, 7)
    summary = train(tmp_path, label, x, (5.5 + 3 * x).astype(int), kind)
    assert summary["evaluation"]["classes"] == [0, 1]


def test_the_baseline_is_judged_in_the_units_of_the_new_label(tmp_path):
    random, results = np.random.default_rng(0), []
    for power in 1, 0.3:
        x = 10 * random.random(1500) ** power
        y = 100 + 10 * x + random.normal(0, 5, 1500)
        results += [train(tmp_path, "tft.scale_to_z_score(inputs['y'])", x, y)["evaluation"]]
    baseline = results[1]["baseline"]["metrics"]
    assert baseline["r2"] == pytest.approx(results[1]["metrics"]["r2"], abs=0.02)
