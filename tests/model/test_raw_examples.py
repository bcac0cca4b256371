"""The Trainer encodes the examples as it reads them, and they come in the input's order."""

import json

import numpy as np
import pandas as pd
import pytest

from fullcount.data import sampling
from fullcount.features import target_fitting
from fullcount.model.training import loading
from tests.evaluation.support import shoppers
from tests.features.support import configure, features, frame, refusal, run

FEATURES = {"town": ["category", "label_mean"], "price": ["number", {"buckets": 4}], "*": "auto"}


def model_of(summary):
    return (summary["model"] / "Format-Serving" / "model.json").read_bytes()


@pytest.mark.parametrize(
    ("fewest_rows", "examples"),
    [(0, {"split_by_time": "seen"}), (10**9, {})],
    ids=["ours", "XGBoost"],
)
@pytest.mark.slow
def test_transformed_examples_give_the_same_model(
    tmp_path, monkeypatch, small_units, fewest_rows, examples
):
    monkeypatch.setattr(loading, "_FEWEST_ROWS", fewest_rows)
    rows = shoppers(900).assign(y=lambda t: t.y.mask(t.index % 9 == 0))
    sections = {"features": FEATURES, "examples": examples, "trainer": {"weight": "w"}}
    plain = run(tmp_path / "plain", rows, **sections)
    written = run(tmp_path / "written", rows, transform={"materialize": True}, **sections)
    assert model_of(plain) == model_of(written) and plain["metrics"] == written["metrics"]
    assert {"transformed_examples", "post_transform_stats"} <= written.keys() - plain.keys()
    for step in "Transform", "Trainer":
        counts = [
            {k: v for k, v in s["components"][step].items() if k.startswith("rows")}
            for s in (plain, written)
        ]
        assert counts[0] == counts[1] and counts[0]["rows_in"] == 900


def test_what_needs_transformed_examples_gets_them(tmp_path, capfd):
    rows = shoppers(100)
    described = run(tmp_path, rows, transform={"statistics": True})
    assert "post_transform_stats" in described and "transformed_examples" not in described
    assert "transformed_examples" in run(tmp_path, rows, transform={"format": "tfrecord"})
    config = configure(tmp_path, rows, transform={"format": "tfrecord", "materialize": False})
    assert "transform.materialize cannot be false" in refusal(capfd, "run", config)


@pytest.mark.parametrize(
    ("examples", "is_shuffled"), [({}, False), ({"shuffle": True}, True), ({"seed": 1}, True)]
)
def test_examples_keep_their_order_unless_asked(tmp_path, small_units, examples, is_shuffled):
    summary = run(
        tmp_path, shoppers(300).assign(n=range(300)), "--until=ExampleGen", examples=examples
    )
    assert frame(summary).n.is_monotonic_increasing != is_shuffled


def test_a_file_that_is_sorted_by_its_label_trains_as_well(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "_SAMPLE_ROWS", 300)
    monkeypatch.setattr(target_fitting, "_MOST_ROWS", 400)
    random, y = np.random.default_rng(0), np.repeat(["a", "b", "c"], 1000)
    kinds = np.unique(y, return_inverse=True)[1]
    words = random.integers(0, 40, (3000, 4)) + 20 * kinds[:, None]
    rows = pd.DataFrame(
        {
            "shop": [f"s{number}" for number in random.integers(0, 30, 3000) + 15 * kinds],
            "note": [
                " ".join("".join(chr(97 + int(d)) for d in str(n)) + "x" for n in row)
                for row in words
            ],
            "late": np.where(kinds == 2, random.random(3000), np.nan),
            "y": y,
        }
    )
    in_order, mixed = (
        run(tmp_path / str(on), rows, examples={"shuffle": on}) for on in (False, True)
    )
    assert features(in_order) == features(mixed)
    plans = [
        json.loads((s["transform_graph"] / "plan/plan.json").read_text()) for s in (in_order, mixed)
    ]
    assert {
        e.get("width") for e in plans[0]["encodings"] if e["kind"] in ("labelmean", "wordscore")
    } == {3}
    assert plans[0]["shares"]["late"] == plans[1]["shares"]["late"]
    assert in_order["metrics"]["logloss"] == pytest.approx(mixed["metrics"]["logloss"], rel=0.1)
