"""Whatever learns from training rows is judged as eval will judge it."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score

from fullcount.features.identifiers import may_be_codes
from fullcount.model.training import automatic, job, timeline
from fullcount.model.training.seasons import has_season
from fullcount.pipeline.steps import later_rows
from tests.features.support import MATERIALIZED, features, frame, run

FREE = {"trees": None}
START = pd.Timestamp("2024-01-01")
LEARNED = {"shop": "label_mean", "note": "word_score", "*": "ignore"}


def report(summary):
    return json.loads((summary["model"] / "Format-Serving" / "metrics.json").read_text())


def trees(summary):
    return (summary["model"] / "Format-Serving" / "model.json").read_bytes()


def orders(rows=2400, seed=0):
    random = np.random.default_rng(seed)
    shop, word = random.integers(0, 30, (2, rows))
    table = pd.DataFrame({"shop": [f"s{n}" for n in shop], "note": [f"a w{n}" for n in word]})
    table["at"] = START + pd.to_timedelta(np.arange(rows) * 120 // rows, "D")
    return table.assign(y=np.sin(shop) + np.cos(word) + random.normal(size=rows) / 2)


def test_no_feature_holds_a_label_from_the_future_or_the_gap(tmp_path):
    table, by_time = orders(), {"split_by_time": "at", "gap": "5d"}
    sections = {"examples": by_time, "splits": {"train": "rest", "eval": "15d"}} | MATERIALIZED
    day = (table["at"] - START).dt.days
    flipped = table.assign(y=table["y"].where(day < 50, -table["y"]))
    first, second = (
        frame(run(tmp_path / name, data, features=LEARNED, **sections), "transformed_examples")
        for name, data in (("a", table), ("b", flipped))
    )
    early = day[: len(first)] < 55
    assert np.allclose(*(t["shop_label_mean"][early] for t in (first, second)), atol=1e-5)
    assert np.corrcoef(*(t["note_word_score"][early] for t in (first, second)))[0, 1] > 0.9
    for name in "shop_label_mean", "note_word_score":
        assert not first[name][day[: len(first)] < 5].any()
        assert np.corrcoef(first[name][-300:], first["y"][-300:])[0, 1] > 0.5


@pytest.mark.parametrize("materialize", [False, True])
@pytest.mark.parametrize("is_large", [False, True])
def test_rows_are_held_out_by_the_key_which_is_no_feature(
    tmp_path, monkeypatch, is_large, materialize
):
    if is_large:
        monkeypatch.setattr(job, "_MOST_WORK_FOR_FOLDS", 0)
        monkeypatch.setattr(job, "_LITTLE_WORK", 0)
    random, who = np.random.default_rng(0), np.repeat(np.arange(200), 8)
    table = pd.DataFrame({"patient": who, "name": [f"n{n}" for n in who]})
    table = table.assign(height=random.random(200)[who], y=random.integers(0, 2, 200)[who])
    sections = {"examples": {"split_by": "patient"}, "transform": {"materialize": materialize}}
    summary = run(tmp_path, table, trainer=FREE, **sections)
    assert "patient" not in features(summary)
    assert report(summary)["held_out"]["loss"] > 0.6
    assert summary["metrics"]["logloss"] < summary["constant"]["logloss"] + 0.1


def test_the_gap_is_kept_before_the_held_out_rows_too(tmp_path, monkeypatch):
    seen, grow = [], automatic.ModelSelection.grow
    monkeypatch.setattr(
        automatic.ModelSelection, "grow", lambda self: seen.append(self) or grow(self)
    )
    table = pd.DataFrame({"day": np.arange(1000) // 10, "y": np.arange(1000) % 7})
    sections = {
        "examples": {"split_by_time": "day", "gap": "10"},
        "splits": {"train": 4, "eval": 1},
    }
    trainer = {"task": "regression", "trees": 5, "early_stopping": 2}
    summary = run(tmp_path, table, features={"day": "number"}, trainer=trainer, **sections)
    held_out = report(summary)["held_out"]
    assert (seen[0].train.all_rows, held_out["rows"], held_out["how"]) == (400, 200, "latest")
    assert report(summary)["train_rows_used"] == 700


def test_eval_labels_do_not_stop_the_trees(tmp_path):
    table, found = orders(900).drop(columns="at"), []
    for sign in 1, -1:
        (data := tmp_path / str(sign) / "data").mkdir(parents=True)
        table[:600].to_csv(data / "train.csv", index=False)
        table[600:].assign(y=sign * table["y"]).to_csv(data / "eval.csv", index=False)
        splits, trainer = {"train": "train.csv", "eval": "eval.csv"}, {"early_stopping": 3}
        found.append(trees(run(data.parent, None, splits=splits, trainer=trainer | FREE)))
    assert found[0] == found[1]


def test_auto_keeps_only_what_holds_on_later_rows(tmp_path):
    random, day = np.random.default_rng(0), np.repeat(np.arange(210), 40)
    x, turning, new, noise = random.normal(size=(4, len(day)))
    table = pd.DataFrame({"at": START + pd.to_timedelta(day, "D"), "x": x, "turning": turning})
    table["new"] = new * (day >= 150)
    steady = x + 2 * (day % 7 == 5) + table["new"] + turning * np.where(day < 100, 1, -1) + noise
    sections = {"examples": {"split_by_time": "at"}, "splits": {"train": "rest", "eval": "30d"}}
    by_chance = table.assign(y=steady + random.normal(size=210)[day])
    chance = run(tmp_path / "a", by_chance.drop(columns="turning"), **sections)
    assert features(chance) == ["at_weekday", "new", "x"]
    timeless = run(tmp_path / "d", by_chance, features={"at": "ignore"}, **sections)
    assert features(timeless) == ["new", "x"]
    trend = run(tmp_path / "b", table.assign(y=steady + day / 20), **sections)
    assert {"at_elapsed", "at_weekday", "x"} <= {*features(trend)}
    assert not {"at_month", "at_day_of_year"} & {*features(trend)}
    named = run(tmp_path / "c", table.assign(y=steady), features={"turning": "number"}, **sections)
    assert "turning" in features(named)


def test_a_strong_feature_stays_though_it_failed_for_a_while(tmp_path):
    day = np.repeat(np.arange(400), 5)
    (x, noise), heat = np.random.default_rng(0).normal(size=(2, len(day))), np.sin(day / 4)
    table = pd.DataFrame({"at": START + pd.to_timedelta(day, "D"), "x": x, "heat": heat})
    table["y"] = x + heat * np.where((day < 216) | (day > 261), 5, -1) + noise
    sections = {"examples": {"split_by_time": "at"}, "splits": {"train": "rest", "eval": "40d"}}
    summary = run(tmp_path, table, features={"at": "ignore"}, **sections)
    assert "heat" in features(summary) and summary["metrics"]["rmse"] < 2


@pytest.mark.parametrize("last_low_day", [120, 250, 330])
def test_a_lasting_change_of_level_is_carried_on(tmp_path, last_low_day):
    random, day = np.random.default_rng(0), np.repeat(np.arange(500), 8)
    x, noise = random.normal(size=(2, len(day)))
    table = pd.DataFrame({"at": START + pd.to_timedelta(day, "D"), "x": x})
    table["y"] = 3 * x + 10 * (day > last_low_day) + noise
    sections = {"examples": {"split_by_time": "at"}, "splits": {"train": "rest", "eval": "100d"}}
    assert run(tmp_path, table, trainer=FREE, **sections)["metrics"]["rmse"] < 1.5


def test_a_late_streak_of_luck_is_no_change_of_level():
    def changes(level):
        target = np.repeat(level, 20) + random.normal(size=20 * len(level))
        times = np.arange(len(target))
        return timeline.Timeline(None, None, [target], None, times, 0, 0).has_change_of_level

    random, day = np.random.default_rng(0), np.arange(100)
    luck = random.normal(size=(40, len(day)))
    assert sum(changes(np.where(day >= 94, 1.7, level)) for level in luck) <= 2
    assert all(changes(level + 3 * (day >= 85)) and changes(level + day / 25) for level in luck)


@pytest.mark.parametrize("growth", [0, 0.06, -0.06])
def test_growth_beside_a_season_is_carried_on(tmp_path, growth):
    random, day = np.random.default_rng(0), np.repeat(np.arange(1095), 8)
    store, season = np.arange(len(day)) % 8, 1 + 0.25 * np.sin(2 * np.pi * day / 365)
    table = pd.DataFrame({"at": START + pd.to_timedelta(day, "D"), "store": store})
    table["y"] = (60 + 10 * store) * season * (1 + growth * day / 365) + random.normal(0, 4, 8760)
    summary = run(tmp_path, table, examples={"split_by_time": "at"}, trainer=FREE)
    last_years_error = np.sqrt(np.mean(table.y.diff(8 * 365)[-8 * 365 :] ** 2))
    assert summary["metrics"]["rmse"] < 1.05 * last_years_error


def seasonal_sales(days):
    """The best error is 1, and that without the season 2.3."""
    day = np.repeat(np.arange(days), 4)
    x, noise = np.random.default_rng(0).normal(size=(2, len(day)))
    y = x + 3 * np.sin(2 * np.pi * day / 365) + noise
    return pd.DataFrame({"at": START + pd.to_timedelta(day, "D"), "x": x, "y": y}), day


def test_a_season_is_kept_though_a_slump_spoils_the_test_on_later_rows(tmp_path):
    table, day = seasonal_sales(1825)
    table["y"] -= 10 * ((day > 760) & (day < 900))
    sections = {"examples": {"split_by_time": "at"}, "splits": {"train": "rest", "eval": "365d"}}
    assert run(tmp_path, table, trainer=FREE, **sections)["metrics"]["rmse"] < 1.3


def test_another_date_keeps_its_elapsed_time_beside_a_season(tmp_path):
    table, day = seasonal_sales(1095)
    built = np.random.default_rng(1).integers(2000, size=len(day))
    table["built"] = START - pd.to_timedelta(built + 1, "D")
    table["y"] += 0.5 * (built > 1000)
    kept = features(run(tmp_path, table, examples={"split_by_time": "at"}))
    assert {"at_day_of_year", "built_elapsed"} <= {*kept}


def test_a_season_is_learned_from_under_a_year(tmp_path):
    sections = {"examples": {"split_by_time": "at"}, "splits": {"train": "rest", "eval": "150d"}}
    summary = run(tmp_path, seasonal_sales(490)[0], trainer=FREE, **sections)
    assert summary["metrics"]["rmse"] < 1.3 and "at_elapsed" not in features(summary)


@pytest.mark.parametrize("span", [300, 360, 1100, 2500])
def test_only_a_season_is_taken_for_one(span):
    random, days = np.random.default_rng(span), np.linspace(0, span, 4000)
    noise, season = random.normal(size=len(days)), np.sin(2 * np.pi * days / 365 + 1.5)
    assert has_season(days, 2 * season + noise)
    assert has_season(days, 2 * season + noise + 20 * (days % 7 < 2))
    assert has_season(days, (2 * season + noise > 0).astype(float))
    for level in (0, 9 * days / span, 9 * (days > span / 2), 9 * (abs(days - 200) < 20)):
        assert not has_season(days, level + noise)
    assert not has_season(days, np.zeros(len(days)))
    assert not has_season(days, 1.0 * (np.arange(len(days)) == 9))


def test_the_rows_own_time_is_no_leak(tmp_path, capfd):
    day = np.arange(1200)
    table = pd.DataFrame({"at": START + pd.to_timedelta(day, "D"), "y": np.sin(day / 58.13)})
    summary = run(tmp_path, table, examples={"split_by_time": "at"}, trainer=FREE)
    assert summary["metrics"]["r2"] > 0.99 and "leak" not in capfd.readouterr().err


def test_amounts_are_no_codes():
    random = np.random.default_rng(0)
    amounts = np.unique(random.lognormal(6.5, 0.9, 200).round())
    assert not may_be_codes("distance", amounts) and may_be_codes("store_id", amounts)
    for codes in np.arange(1, 200), random.integers(1000, 9999, 90), random.integers(0, 10**7, 90):
        assert may_be_codes("store", np.unique(codes))


def test_the_scale_of_the_weights_changes_nothing(tmp_path):
    table = orders(900).drop(columns="at").assign(w=np.arange(900) % 3 + 1.0)
    losses = [
        run(
            tmp_path / str(scale),
            table.assign(w=table["w"] * scale, key=np.arange(900)),
            examples={"split_by": "key"},
            trainer=FREE | {"weight": "w"},
        )["metrics"]["rmse"]
        for scale in (1, 2.0**-20)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4) and losses[0] < 0.7


def test_encodings_use_the_weights(tmp_path):
    table = orders().drop(columns="at")
    is_light = np.arange(len(table)) % 3 > 0
    weighed = table.assign(
        y=table["y"].where(~is_light, -table["y"]), w=np.where(is_light, 0.01, 1)
    )
    summary = run(tmp_path, weighed, features=LEARNED, trainer={"weight": "w"}, **MATERIALIZED)
    encoded = frame(summary, "transformed_examples", "eval").query("w == 1")
    for name in "shop_label_mean", "note_word_score":
        assert np.corrcoef(encoded[name], encoded["y"])[0, 1] > 0.5


def test_a_flag_that_marks_a_rare_class_is_learned(tmp_path, monkeypatch):
    monkeypatch.setattr(job, "_MOST_WORK_FOR_FOLDS", 0)
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.random((45_000, 3)).round(3), columns=list("abc"))
    table["flag"] = random.random(len(table)) < 0.003
    table["y"] = random.random(len(table)) < np.where(table["flag"], 0.6, 0.001)
    summary = run(tmp_path, table, trainer=FREE)
    rows = frame(summary, split="eval")
    assert (
        summary["metrics"]["auc"]
        > roc_auc_score(rows["y"] == "True", rows["flag"] == "True") - 0.08
    )
    assert summary["metrics"]["logloss"] < 0.7 * summary["constant"]["logloss"]


@pytest.mark.parametrize("format", ["parquet", pytest.param("tfrecord", marks=pytest.mark.tfx)])
def test_periods_are_found_however_the_times_are_stored(tmp_path, format):
    table = orders(600)
    table["at"] = table["at"].dt.strftime("%d/%m/%Y")
    examples, transform = {"split_by_time": "at", "format": format}, {"graph": format != "parquet"}
    sections = {"features": LEARNED, "examples": examples, "transform": transform}
    summary = run(tmp_path, table, trainer={"early_stopping": 2}, push={"to": "s"}, **sections)
    assert report(summary)["held_out"]["rows"] == 200 and summary["evaluation"]["blessed"]


@pytest.mark.tfx
def test_a_function_that_filters_rows_keeps_their_times(tmp_path, monkeypatch):
    seen, grow = [], automatic.ModelSelection.grow
    monkeypatch.setattr(
        automatic.ModelSelection,
        "grow",
        lambda self: seen.append(self.holdout.loaded().features[:, 0]) or grow(self),
    )
    (tmp_path / "m.py").write_text(
        "import tensorflow as tf\n"
        "def preprocessing_fn(inputs):\n"
        "    kept = tf.reshape(inputs['n'] % 3 > 0, [-1])\n"
        "    return {name: tf.boolean_mask(inputs[name], kept) for name in ('n', 'y')}\n"
    )
    table = pd.DataFrame({"n": range(1000), "y": np.arange(1000) % 2})
    sections = {"examples": {"split_by_time": "n"}, "splits": {"train": 4, "eval": 1}}
    transform, trainer = {"module_file": "m.py"}, {"early_stopping": 2}
    run(tmp_path, table, features=None, transform=transform, trainer=trainer, **sections)
    assert sorted(seen[0]) == [n for n in range(600, 800) if n % 3]


def test_a_long_list_is_tested_on_later_rows_with_fewer_bins_and_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(timeline, "_BINS_OF_ALL_FEATURES", 2**10)
    monkeypatch.setattr(later_rows, "room_beside_libraries", lambda _: 2 * 10**6)
    calls, failing = [], later_rows.FeatureSelector.failing

    def noting(selector):
        calls.append((selector.rows.bins * selector.rows.feature_set.width, selector.threads))
        return failing(selector)

    monkeypatch.setattr(later_rows.FeatureSelector, "failing", noting)
    vectors = np.random.default_rng(0).normal(size=(2400, 40))
    table = pa.table({"at": orders()["at"], "e": vectors.tolist(), "y": vectors[:, -1] > 0})
    sections = {"examples": {"split_by_time": "at"}, "parallelism": {"workers": 2}}
    assert run(tmp_path, table, **sections)["metrics"]["auc"] > 0.95
    ((bins, threads),) = calls
    assert bins <= 2**10 and threads == 1
