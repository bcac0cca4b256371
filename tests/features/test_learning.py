"""What `auto` understands of columns, and the encodings that learn from the label."""

import gc
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from fullcount.data.folds import FOLDS, Folding
from fullcount.features import encodings, target_fitting
from tests.features.support import MATERIALIZED, configure, features, frame, refusal, rows, run

ROWS = 6000


@pytest.fixture(scope="module")
def table():
    random = np.random.default_rng(0)
    user, shop, age = random.integers(0, 200, (3, ROWS))
    words = np.array([f"{a}{b}{c}" for a in "bdkmt" for b in "aeiou" for c in "lnrsz"])
    said = random.integers(0, len(words), (ROWS, 4))
    effects = [random.normal(size=200)[ids] for ids in (user, shop)]
    amount = sum(effects) + age / 50 + random.normal(size=len(words))[said].sum(axis=1) / 2
    columns = {
        "user": user,
        "shop": np.char.add("s", shop.astype(str)),
        "age": age,
        "noise": np.char.add("n", random.integers(0, 500, ROWS).astype(str)),
        "note": list(map(" ".join, words[said])),
        "ticket": np.char.add("t", random.permutation(ROWS).astype(str)),
        "row": np.arange(ROWS),
        "planet": "earth",
        "version": 3,
        "y": 1e9 + amount + random.normal(size=ROWS) / 2,
    }
    return pd.DataFrame(columns)


@pytest.fixture(scope="module")
def summary(table, tmp_path_factory):
    return run(tmp_path_factory.mktemp("learning"), table, **MATERIALIZED)


def test_auto_keeps_what_tells_of_the_label(summary):
    assert set(features(summary)) == {
        *("age", "noise", "shop", "shop_label_mean", "user", "user_label_mean"),
        *("note_counts", "note_length", "note_word_score"),
    }
    details = json.loads((summary["transform_graph"] / "_fullcount.json").read_text())["details"]
    assert details["left_out"] == {
        "planet": "constant",
        "version": "constant",
        "row": "an identifier, different in every row",
        "ticket": "no value recurs",
    }


def fold_numbers(rows):
    return Folding().folds(pa.record_batch([np.zeros(rows)], ["x"]), np.arange(rows))


def test_a_label_mean_is_the_shrunk_mean_of_the_other_folds(summary):
    raw, encoded = frame(summary), frame(summary, "transformed_examples")
    new, scored = frame(summary, split="eval"), frame(summary, "transformed_examples", "eval")
    centred = raw["y"] - raw["y"].mean()
    sums, counts = (centred.groupby(raw["shop"]).agg(function) for function in ("sum", "count"))
    pulls = new["shop"].map(sums) / scored["shop_label_mean"] - new["shop"].map(counts)
    pull = pulls.median()
    assert 1 <= pull < 10
    assert np.allclose(
        scored["shop_label_mean"], new["shop"].map(sums / (counts + pull)), atol=1e-4
    )
    is_own = fold_numbers(len(raw)) == 0
    others = (raw["y"] - raw["y"][~is_own].mean())[~is_own].groupby(raw["shop"])
    expected = raw["shop"][is_own].map(others.sum() / (others.count() + pull))
    assert np.allclose(encoded["shop_label_mean"][is_own], expected, rtol=0.02)


def test_a_word_score_is_as_good_as_scikit_learns_ridge(summary):
    raw, new = frame(summary), frame(summary, split="eval")
    counts = [split["note"].str.get_dummies(" ") for split in (raw, new)]
    guesses = Ridge().fit(counts[0], raw["y"] - 1e9).predict(counts[1])
    scores = frame(summary, "transformed_examples", "eval")["note_word_score"]
    assert np.corrcoef(scores, guesses)[0, 1] > 0.97


@pytest.mark.parametrize("separator", [" ", ",", "; ", "|"])
def test_auto_learns_from_codes_in_one_cell_but_not_from_phone_numbers(tmp_path, separator):
    random = np.random.default_rng(0)
    codes, phones = random.integers(0, 100, (ROWS, 4)), random.integers(100, 999, (ROWS, 3))
    columns = {
        "codes": [separator.join(f"E{code}" for code in row) for row in codes],
        "phone": ["0" + " ".join(map(str, row)) for row in phones],
        "y": random.normal(size=100)[codes].sum(axis=1),
    }
    summary = run(tmp_path, pd.DataFrame(columns), trainer={"trees": 30})
    assert "codes_word_score" in features(summary) and "phone_word_score" not in features(summary)
    assert summary["metrics"]["r2"] > 0.9


@pytest.mark.old_pyarrow  # TFX brings an old SciPy too.
def test_no_matrix_of_words_waits_for_the_garbage_collector(table, tmp_path, request):
    gc.collect()
    gc.disable()
    request.addfinalizer(gc.enable)
    before = sum(map(scipy.sparse.issparse, gc.get_objects()))
    run(tmp_path, table[["note", "y"]], features={"note": "word_score"})
    assert sum(map(scipy.sparse.issparse, gc.get_objects())) == before


def test_folds_are_even_whatever_the_period():
    numbers = fold_numbers(10_000)
    for period in range(1, 13):
        shares = np.bincount(numbers[::period]) / len(numbers[::period])
        assert np.abs(shares - 1 / FOLDS).max() < 0.03


@pytest.mark.parametrize("encodings", ["auto", {"id": "label_mean", "note": "word_score"}])
def test_a_random_label_leaks_into_no_feature(table, tmp_path, encodings):
    random = np.random.default_rng(1)
    data = table[["note"]].assign(
        id=random.integers(0, ROWS // 3, ROWS), y=random.integers(0, 2, ROWS)
    )
    summary = run(tmp_path, data, features=encodings, trainer={"trees": None}, **MATERIALIZED)
    encoded = frame(summary, "transformed_examples")
    for name in encoded.filter(regex="_label_mean|_word_score"):
        assert roc_auc_score(encoded["y"], encoded[name]) == pytest.approx(0.5, abs=0.04)
    assert summary["metrics"]["auc"] == pytest.approx(0.5, abs=0.04)
    assert summary["metrics"]["logloss"] < np.log(2) + 0.005


def test_classes_get_a_share_each(table, tmp_path):
    data = table[["shop", "age"]].assign(y=pd.qcut(table["y"], 3, list("abc")))
    summary = run(tmp_path, data, **MATERIALIZED)
    means = np.stack(frame(summary, "transformed_examples", "eval")["shop_label_mean"])
    assert means.shape[1] == 3 and means.std() > 0.05


def test_workers_and_grouping_change_no_table(table, summary, tmp_path, never_inline, monkeypatch):
    monkeypatch.setattr(target_fitting, "_FEWEST_UNITS", 1)
    other = run(tmp_path, table, "--mode", "processes", "--workers", "2", **MATERIALIZED)
    for key, pattern in ("transform_graph", "plan/tables/*"), ("transformed_examples", "Split-*/*"):
        expected, actual = (
            [p.read_bytes() for p in sorted(s[key].glob(pattern))] for s in (summary, other)
        )
        assert expected and expected == actual


def test_a_column_that_was_left_out_may_be_excluded_too(table, tmp_path):
    summary = run(tmp_path, table[["age", "planet", "y"]], trainer={"exclude": ["planet"]})
    assert features(summary) == ["age"]


def test_numbers_have_no_words(table, tmp_path, capfd):
    config = configure(tmp_path, table, features={"age": "word_score"})
    assert "'age' holds numbers, which have no words" in refusal(capfd, "check", config)


@pytest.mark.parametrize(("noise", "is_kept"), [(1e6, False), (ROWS / 3, True), (1, False)])
def test_an_id_stays_only_where_the_label_drifts_along_it(table, tmp_path, noise, is_kept):
    labels = table["row"] + np.random.default_rng(0).normal(0, noise, ROWS)
    assert ("row" in features(run(tmp_path, table[["row", "age"]].assign(y=labels)))) is is_kept


@pytest.mark.parametrize("order", ["by person", "in sorted blocks"])
def test_a_row_number_goes_if_neighbours_give_each_others_labels_away(table, tmp_path, order):
    noise, place = np.random.default_rng(0).normal(size=ROWS), table["row"] / ROWS
    labels = place + noise[table["row"] // 7] if order == "by person" else 3 * place % 1 + noise / 3
    assert "row" not in features(run(tmp_path, table[["row", "age"]].assign(y=labels)))


def test_long_text_gives_the_same_features_a_few_rows_at_a_time(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(["good", "bad", "so", "ever", "é"], 9)) for _ in range(200)]
    table = pa.table({"review": texts, "y": ["good good" in text for text in texts]})
    sections = {"features": {"review": [{"text": {"top": 4}}, "word_score"]}, **MATERIALIZED}
    whole = rows(run(tmp_path / "whole", table, **sections), "transformed_examples")
    monkeypatch.setattr(encodings, "_PIECE_BYTES", 500)
    assert rows(run(tmp_path / "pieces", table, **sections), "transformed_examples") == whole
