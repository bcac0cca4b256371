"""Samples stand for all the training rows, even if each file holds other kinds of them."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from fullcount.data.manifest import read_manifest
from fullcount.features.plan import Plan
from fullcount.model.tree_model import training_report
from fullcount.statistics.summary import merge_summaries, summarize
from fullcount.statistics.value_counts import SAMPLE_ROWS, SavedCounts
from fullcount.storage.layout import plan_in
from tests.evaluation.support import outcome
from tests.features.support import run

STORES, ROWS = 12, 1500
MODULE = """
import tensorflow as tf
import tensorflow_transform as tft

def preprocessing_fn(inputs):
    store = tft.compute_and_apply_vocabulary(inputs["store"])
    return {"y": inputs["y"], "store": store, "price": tf.cast(inputs["price"], tf.float32)}
"""


def write_stores(folder):
    """A file for each store, whose prices and baskets are its own."""
    random = np.random.default_rng(0)
    (folder / "data").mkdir()
    for store in range(STORES):
        rows = pd.DataFrame({"store": f"store {store}", "price": random.normal(store, 1, ROWS)})
        rows = rows.assign(basket=[[1.0] * (store + 1)] * ROWS, y=random.integers(2, size=ROWS))
        rows.to_parquet(folder / "data" / f"{store:02}.parquet")


@pytest.mark.parametrize("way", ["plan", pytest.param("module", marks=pytest.mark.tfx)])
def test_the_training_files_have_not_drifted_from_themselves(tmp_path, capfd, way):
    write_stores(tmp_path)
    (tmp_path / "module.py").write_text(MODULE)
    sections = {
        "plan": {"features": {"store": "category", "price": "number", "basket": "list"}},
        "module": {"features": None, "transform": {"module_file": "module.py"}},
    }
    summary = run(tmp_path, None, **sections[way], evaluation={"gate": {}})
    profiles = training_report(summary["model"])["data"]["profiles"]
    assert profiles["store"]["profile"]["shares"][:-2] == pytest.approx([1 / STORES] * 12, abs=0.01)
    _, found, _ = outcome(capfd, "evaluate", tmp_path / "t.yaml", tmp_path / "data", "--json")
    assert len(found["drift"]) >= 2 and max(entry["distance"] for entry in found["drift"]) < 0.03


@pytest.mark.parametrize("rows", [1, 100, 50_000])
@pytest.mark.parametrize("kind", ["text", "whole", "fraction"])
def test_a_saved_sample_has_each_values_share(tmp_path, kind, rows):
    random = np.random.default_rng(rows)
    values = pd.Series(random.zipf(1.3, rows) % 2**40, dtype="Int64")
    values = values.mask(np.arange(rows) % 5 == 1)
    values = {"text": values.astype("string"), "whole": values, "fraction": values / 4}[kind]
    counts = SavedCounts(tmp_path)
    counts.save("x", summarize("x", [pa.array(values)]), rows)
    sample = counts.sample("x")
    sample = pd.Series(sample.cast(pa.array(values).type).to_pylist(), dtype=values.dtype)
    found, wanted = (
        each.astype("string").fillna("").value_counts(normalize=True) for each in (sample, values)
    )
    assert len(sample) == min(rows, SAMPLE_ROWS)
    assert found.sub(wanted, fill_value=0).abs().max() <= (rows > SAMPLE_ROWS) / SAMPLE_ROWS


def test_approximate_counts_give_a_sample_but_no_vocabulary(tmp_path):
    tokens = pd.Series(np.random.default_rng(0).zipf(1.1, 200_000)).astype(str)
    parts = [summarize("x", [pa.array(tokens[at::4])]).compact(2**17) for at in range(4)]
    counts = SavedCounts(tmp_path)
    counts.save("x", merge_summaries("x", parts), len(tokens))
    sample = pd.Series(counts.sample("x").cast(pa.string()).to_pylist())
    assert not counts.path("x").exists() and sample.notna().all()
    found, wanted = (each.value_counts(normalize=True)[:10] for each in (sample, tokens))
    assert found.to_dict() == pytest.approx(wanted.to_dict(), abs=2 / SAMPLE_ROWS)


def test_saved_samples_describe_columns_of_every_type_as_the_rows_do(tmp_path, monkeypatch):
    random, count = np.random.default_rng(0), 900
    codes, gaps = random.zipf(1.5, count) % 1000, random.random(count) < 0.1
    words = pa.array(np.char.add("w", codes.astype(str)), mask=gaps)
    columns = {
        "whole": pa.array(codes, mask=gaps),
        "large": pa.array(codes.astype(np.uint64) + np.uint64(2**63)),
        "single": pa.array((codes / 10).astype(np.float32), mask=gaps),
        "double": pa.array(np.where(gaps, np.nan, codes / 10)),
        "endless": pa.array(np.where(gaps, np.inf, codes / 10)),
        "money": pa.array([Decimal(int(code)) / 100 for code in codes]),
        "flag": pa.array(codes > 2, mask=gaps),
        "day": pa.array(codes.astype("datetime64[D]"), mask=gaps),
        "word": words,
        "coded": words.dictionary_encode(),
        "lines": pa.array([f"a\n{code}" if code > 1 else " " * (code % 2) for code in codes]),
        "answer": pa.array(np.where(codes > 2, "yes", "no"), mask=gaps),
    }
    copies = {f"{name}_again": column for name, column in columns.items()}
    table = pa.table(columns | copies | {"note": words, "y": pa.array(gaps ^ (codes > 3))})
    features = dict.fromkeys(columns, "category") | {"note": "text", "*": "auto"}

    def described(name):
        graph = run(tmp_path / name, table, features=features)["transform_graph"]
        return Plan.load(plan_in(graph)).shares, read_manifest(graph).details["profiles"]

    from_counts = described("counts")
    monkeypatch.setattr(SavedCounts, "has_sample", lambda *_: False)
    assert from_counts == described("rows")


@pytest.mark.parametrize("as_text", [True, False])
def test_the_usual_share_of_unseen_values_is_that_of_all_eval_files(tmp_path, as_text):
    random = np.random.default_rng(0)
    for split, stores in ("train", range(9)), ("eval", range(STORES)):
        (tmp_path / "data" / split).mkdir(parents=True)
        for store in stores:
            rows = pd.DataFrame({"y": random.integers(2, size=ROWS), "x": random.random(ROWS)})
            rows["store"] = f"store {store}" if as_text else store
            rows.to_parquet(tmp_path / "data" / split / f"{store:02}.parquet")
    patterns = {"train": "train/*", "eval": "eval/*"}
    features = {"store": "category", "x": "number"}
    summary = run(tmp_path, None, splits=patterns, features=features)
    shares = Plan.load(plan_in(summary["transform_graph"])).shares
    assert shares["store"].unseen == pytest.approx(3 / STORES, abs=0.01)


def test_trees_tell_apart_the_categories_of_every_file(tmp_path):
    random = np.random.default_rng(0)
    (tmp_path / "data").mkdir()
    # More stores than bins. Those of one file are equally common, and so get neighbouring indices.
    for file, effect in enumerate(random.normal(size=30)):
        stores = np.repeat([f"{file}-{store}" for store in range(10)], 100 + 20 * file)
        pd.DataFrame({"store": stores, "y": effect}).to_csv(tmp_path / "data" / f"{file}.csv")
    summary = run(tmp_path, None, features={"store": "category"}, trainer={"trees": 60})
    assert summary["metrics"]["r2"] > 0.9
