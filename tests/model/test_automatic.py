"""The Trainer with no settings, and `tune`."""

import json

import numpy as np
import pandas as pd
import pytest
import xgboost

from fullcount.cli import main
from fullcount.model.training import automatic, job
from fullcount.model.training.folds import grow_blend
from tests.features.support import configure, frame, refusal, run

FREE = {"trees": None}


def rows_of(count, seed=0):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.normal(size=(count, 3)), columns=list("abc"))
    table["kind"] = random.choice(list("xyz"), count)
    signal = table["a"] + np.sin(2 * table["b"]) * (table["kind"] == "x")
    return table.assign(y=signal + random.normal(size=count))


def report(summary):
    return json.loads((summary["model"] / "Format-Serving" / "metrics.json").read_text())


def model_bytes(summary):
    return (summary["model"] / "Format-Serving" / "model.json").read_bytes()


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(job, "_MOST_WORK_FOR_FOLDS", 0)
    monkeypatch.setattr(job, "_LITTLE_WORK", 0)


def test_a_small_table_gets_an_average_that_beats_fixed_settings(tmp_path, capfd):
    summary = run(tmp_path / "a", rows_of(1500), trainer=FREE)
    assert "judged on 5 folds of the training rows" in capfd.readouterr().err
    fixed = run(tmp_path / "b", rows_of(1500), trainer={"trees": 100})
    assert summary["metrics"]["rmse"] < 0.95 * fixed["metrics"]["rmse"]
    chosen = report(summary)
    assert chosen["trees"] == sum(model["seeds"] * model["rounds"] for model in chosen["models"])
    assert chosen["train_rows_used"] == chosen["train_rows"] == len(frame(summary))
    assert report(fixed)["trees"] == 100 and "models" not in report(fixed)


@pytest.mark.parametrize("classes", [0, 2, 3])
def test_an_average_is_one_model_with_the_mean_margin(classes):
    table = rows_of(300)
    labels = pd.qcut(table["y"], classes, labels=False) if classes else table["y"]
    params = {
        0: {},
        2: {"objective": "binary:logistic"},
        3: {"objective": "multi:softprob", "num_class": 3},
    }[classes]
    rows = xgboost.DMatrix(table[list("abc")], labels)
    boosters = [xgboost.train(params | {"max_depth": depth}, rows, 2 * depth) for depth in (2, 4)]
    expected = np.average(
        [booster.predict(rows, output_margin=True) for booster in boosters], 0, [1, 3]
    )
    models = [
        {"params": {"max_depth": depth}, "rounds": 2 * depth, "weight": weight, "seeds": 1}
        for depth, weight in [(2, 0.25), (4, 0.75)]
    ]
    whole = grow_blend(models, lambda: rows, params | {"nthread": 1, "seed": 0})
    loaded = xgboost.Booster(model_file=bytearray(whole.document))
    assert np.allclose(loaded.predict(rows, output_margin=True), expected, atol=1e-5)


@pytest.mark.parametrize("size", ["small", "large"])
def test_neither_eval_rows_nor_workers_change_the_model(tmp_path, request, size):
    if size == "large":
        request.getfixturevalue("large")
    models = []
    for seed in 1, 2:
        (folder := tmp_path / str(seed) / "data").mkdir(parents=True)
        rows_of(600).to_csv(folder / "train.csv", index=False)
        rows_of(200 * seed, seed).to_csv(folder / "eval.csv", index=False)
        splits, trainer = {"train": "train.csv", "eval": "eval.csv"}, FREE | {"tune": {"trials": 2}}
        models.append(
            model_bytes(
                run(folder.parent, None, f"--workers={seed}", splits=splits, trainer=trainer)
            )
        )
    assert models[0] == models[1]


@pytest.mark.parametrize("method", ["memory", "external", "streaming"])
def test_a_large_table_holds_rows_out_and_stops(tmp_path, large, method):
    summary = run(tmp_path, rows_of(3000), trainer=FREE | {"method": method})
    chosen, rows = report(summary), len(frame(summary))
    assert chosen["held_out"]["how"] == "random" and chosen["trees"] < 300
    assert chosen["held_out"]["rows"] == pytest.approx(rows / 10, rel=0.25)
    assert chosen["train_rows_used"] + chosen["held_out"]["rows"] == rows
    assert summary["metrics"]["r2"] > 0.4


@pytest.mark.parametrize("size", ["small", "large"])
@pytest.mark.parametrize("format", ["parquet", "tfrecord"])
def test_a_split_by_time_holds_out_the_latest_rows(tmp_path, request, monkeypatch, size, format):
    if size == "large":
        request.getfixturevalue("large")
    table, seen, grow = rows_of(1000).assign(a=np.arange(1000.0)), [], automatic.ModelSelection.grow
    table["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(table["a"] // 10, "d")
    monkeypatch.setattr(
        automatic.ModelSelection,
        "grow",
        lambda selection: seen.append(selection.holdout.loaded()) or grow(selection),
    )
    examples = {"split_by_time": "day", "num_files": 3, "format": format}
    summary = run(
        tmp_path,
        table,
        examples=examples,
        splits={"train": 8, "eval": 2},
        features={"day": "ignore", "a": "number"},
        trainer=FREE,
    )
    assert sorted(seen[0].features[:, 0]) == list(range(600, 800))
    assert report(summary)["held_out"]["how"] == "latest"
    assert report(summary)["train_rows_used"] == 800


AWKWARD = {
    "rare positives": lambda t: t.assign(y=(t["y"] > t["y"].quantile(0.997)).astype(int)),
    "a class of three rows": lambda t: t.assign(
        y=np.where(t.index < 3, "c", np.where(t["y"] > 0, "a", "b"))
    ),
    "forty classes": lambda t: t.assign(y="k" + pd.qcut(t["a"], 40, labels=False).astype(str))[
        :400
    ],
    "a heavy tail": lambda t: t.assign(y=np.exp(3 * t["y"])),
    "tiny amounts": lambda t: t.assign(y=t["y"] * 1e-9),
    "thirty rows": lambda t: t.assign(y=t["y"] > 0)[:30],
    "six rows": lambda t: t[:6],
}


@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.slow
def test_awkward_labels_do_no_worse_than_a_constant(tmp_path, name):
    summary = run(tmp_path, AWKWARD[name](rows_of(1200)), trainer=FREE)
    train, new = frame(summary)["y"], frame(summary, split="eval")["y"]
    if "rmse" in summary["metrics"]:
        loss, constant = summary["metrics"]["rmse"], np.sqrt(((new - train.mean()) ** 2).mean())
    else:
        shares = new.map(train.value_counts(normalize=True)).fillna(0.5 / len(train))
        loss, constant = summary["metrics"]["logloss"], -np.log(shares).mean()
    assert loss < constant * {"tiny amounts": 0.8, "forty classes": 0.8}.get(name, 1.25)


def test_tuning_keeps_to_its_ranges_and_is_no_worse_than_the_defaults(tmp_path):
    tune = {"trials": 4, "ranges": {"max_depth": [2, 3], "learning_rate": [0.1, 0.3]}}
    chosen = report(
        run(tmp_path, rows_of(600), trainer=FREE | {"tune": tune, "params": {"reg_lambda": 7}})
    )
    tried = pd.DataFrame([trial["params"] for trial in chosen["trials"]])
    assert len(tried) == 4 and "lambda" not in tried
    assert tried["max_depth"].between(2, 3).all() and tried["eta"].between(0.1, 0.3).all()
    assert chosen["held_out"]["loss"] <= chosen["default_loss"]


def test_a_time_limit_ends_the_search(tmp_path):
    summary = run(tmp_path, rows_of(200), trainer=FREE | {"tune": {"time_limit": 0.001}})
    assert len(report(summary)["trials"]) == 1


@pytest.mark.slow
def test_a_killed_search_goes_on_to_the_same_model(tmp_path, monkeypatch, capfd):
    trainer, calls, grow = FREE | {"tune": {"trials": 9}}, [], automatic.cross_validate
    whole = run(tmp_path / "whole", rows_of(300), trainer=trainer)

    def dying(*arguments):
        calls.append(1)
        if len(calls) == len(job.choose_defaults(200, 4, 1).presets) + 8:
            raise KeyboardInterrupt
        return grow(*arguments)

    monkeypatch.setattr(automatic, "cross_validate", dying)
    assert main(["run", str(configure(tmp_path / "killed", rows_of(300), trainer=trainer))]) == 1
    continued = run(tmp_path / "killed", None, trainer=trainer)
    assert "continuing with 7 trials done" in capfd.readouterr().err
    assert report(continued)["trials"] == report(whole)["trials"]
    assert model_bytes(continued) == model_bytes(whole)


@pytest.mark.parametrize(
    ("tune", "message"),
    [
        ({"trails": 3}, "tune.trails: there is no such setting. Did you mean 'trials'"),
        ({"trials": 0}, "tune.trials: expected a whole number"),
        ({"time_limit": "soon"}, "tune.time_limit: expected seconds"),
        ({"ranges": {"depth": [1, 2]}}, "'depth' cannot be searched"),
        ({"ranges": {"subsample": [0.5, 2]}}, "subsample needs [lowest, highest]"),
        ({"ranges": {"max_depth": [4, 2]}}, "max_depth needs [lowest, highest]"),
    ],
)
def test_a_wrong_search_is_refused(tmp_path, capfd, tune, message):
    assert message in refusal(
        capfd, "check", configure(tmp_path, rows_of(50), trainer={"tune": tune})
    )
