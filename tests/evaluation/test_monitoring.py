"""`evaluate`, `backtest` and `trainer.refit`, on a shop whose customers change."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fullcount import Predictor
from fullcount.data.readers.dataset import Dataset
from fullcount.features.profiles import Profile
from fullcount.model.tree_model import training_report
from tests.compatibility.surface import printed
from tests.evaluation.support import changing_shop, expected_metrics, outcome, shoppers
from tests.features.support import configure, features, run

SECTIONS = {
    "input": {"derive": {"y": "spent > 0"}, "where": "channel <> 'test'"},
    "features": {"price": "number", "visits": "number", "town": "category", "*": "ignore"},
    "splits": {"train": "rest", "eval": "5d"},
    "examples": {"split_by_time": "day"},
    "trainer": {"trees": 10, "params": {"max_depth": 2}},
}
EARLY, LATE = changing_shop(range(20)), changing_shop(range(20, 26), seed=1)


def expected(model, rows):
    rows = rows[rows.spent.notna() & (rows.channel != "test")]
    scores = Predictor(model)(rows).filter(like="probability").to_numpy()
    return expected_metrics((rows.spent > 0).to_numpy(int), scores, np.ones(len(rows))), len(rows)


def assert_metrics(figures, model, rows):
    metrics, count = expected(model, rows)
    assert figures["rows"] == count
    assert {key: figures["metrics"][key] for key in metrics} == pytest.approx(metrics, abs=1e-5)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    gate = {"auc": {"min": 0.7}, "logloss": {"max_increase": 0}}
    summary = run(folder, EARLY, **SECTIONS, evaluation={"gate": gate}, push={"to": "serving"})
    return folder, summary


def evaluate(capfd, shop, rows, *flags, name="new.csv", target="t.yaml"):
    folder = shop[0]
    writers = {"csv": "to_csv", "parquet": "to_parquet"}
    if writer := writers.get(name.rpartition(".")[2]):
        getattr(rows, writer)(folder / name, index=False)
    else:
        rows.to_json(folder / name, orient="records", lines=True)
    flags = "--json", "--to", folder / "page.html", *flags
    return outcome(capfd, "evaluate", folder / target, folder / name, *flags)


@pytest.mark.parametrize("command", ["predict", "evaluate", "stats"])
def test_a_file_that_is_replaced_while_it_is_read_is_refused(
    capfd, shop, tmp_path, monkeypatch, command
):
    path, read = tmp_path / "new.parquet", Dataset.read
    LATE.to_parquet(path)

    def read_replaced(*arguments, **keywords):
        LATE[::-1].to_parquet(tmp_path / "next")
        (tmp_path / "next").replace(path)
        return read(*arguments, **keywords)

    monkeypatch.setattr(Dataset, "read", read_replaced)
    result = tmp_path / ("scores.csv" if command == "predict" else "page.html")
    flags = [path, "--html"] if command == "stats" else [shop[0] / "t.yaml", path, "--to"]
    status, _, errors = outcome(capfd, command, *flags, result)
    assert status == 1 and "new.parquet changed while it was read" in errors
    assert not result.exists()


@pytest.mark.parametrize("name", ["new.csv", "new.parquet", "new.jsonl"])
def test_evaluate_gives_scikit_learns_figures_by_slice_and_day(capfd, shop, name):
    status, found, _ = evaluate(capfd, shop, LATE, "--by", "channel", name=name, target="serving")
    summary = shop[1]
    assert status == 0 and found.keys() >= summary["evaluation"].keys()
    assert_metrics(found, summary["model"], LATE)
    assert found["rows_in"] == len(LATE) == found["rows"] + sum(found["rows_dropped"].values())
    assert found["training"]["metrics"] == summary["metrics"]
    assert [[*figures["slice"]] for figures in found["slices"]] == [["channel"]] * 2 + [["day"]] * 6
    for figures in found["slices"]:
        ((column, value),) = figures["slice"].items()
        assert_metrics(figures, summary["model"], LATE[LATE[column] == value])
    trained = EARLY[(EARLY.day < "2024-03-16") & (EARLY.channel != "test")].spent.dropna() > 0
    for figures, rows in (found, LATE), (found["slices"][-1], LATE[LATE.day == "2024-03-26"]):
        labels = rows[rows.channel != "test"].spent.dropna() > 0
        constant = -np.log(np.where(labels, trained.mean(), 1 - trained.mean())).mean()
        assert figures["constant"]["logloss"] == pytest.approx(constant, abs=1e-5)


def test_evaluate_tells_apart_whole_numbers_beyond_int64(capfd, shop):
    users = np.uint64(2**63) + np.arange(len(LATE), dtype=np.uint64) % np.uint64(2)
    _, found, _ = evaluate(capfd, shop, LATE.assign(user=users), "--by", "user", name="u.parquet")
    slices = [figures["slice"] for figures in found["slices"] if "user" in figures["slice"]]
    assert slices == [{"user": str(2**63)}, {"user": str(2**63 + 1)}]


def test_evaluate_exits_2_only_beyond_the_gates_limits(capfd, shop):
    status, found, _ = evaluate(capfd, shop, changing_shop(range(10), seed=2))
    assert (status, found["blessed"]) == (0, True) and "flatter" in " ".join(found["notes"])
    assert not any(entry["drifted"] for entry in [*found["drift"], found["prediction_drift"]])
    status, found, error = evaluate(capfd, shop, changing_shop(range(60, 64)))
    assert (status, found["blessed"]) == (2, False) and "below `min: 0.7`" in error
    status, text, _ = outcome(capfd, "evaluate", shop[0] / "t.yaml", shop[0] / "new.csv")
    assert "day='2024-04-30'" in text and Path(text.split("report: ")[1].strip()).is_file()


def test_evaluate_fails_if_a_class_is_written_otherwise(tmp_path, capfd):
    run(tmp_path, rows := shoppers(600), trainer={"trees": 5}, push={"to": "serving"})
    status, found, error = evaluate(capfd, [tmp_path], rows.assign(y=2 * rows.y))
    assert (status, found["blessed"]) == (2, False) and "does not know" in error
    assert evaluate(capfd, [tmp_path], rows.assign(y=rows.y.mask(rows.index == 0, 2)))[0] == 0


def test_without_labels_it_ranks_the_inputs_that_drifted(capfd, shop):
    rows = LATE.drop(columns=["spent", "channel"]).assign(price=LATE.price + 1.5, town="Oslo")
    status, found, _ = evaluate(capfd, shop, rows)
    assert (status, found["metrics"], found["rows"]) == (0, {}, len(rows))
    assert [(entry["column"], entry["drifted"]) for entry in found["drift"]] == [
        ("price", True),
        ("town", True),
        ("visits", False),
    ]
    importances = training_report(shop[1]["model"])["column_importances"]
    assert {entry["column"]: entry["importance"] for entry in found["drift"]} == importances
    assert found["drift"][1]["description"].startswith("100% are 'Oslo'")
    assert found["prediction_drift"]["drifted"] and "lacks 'y', 'spent'" in str(found["notes"])


def test_new_rows_are_read_as_predict_reads_them(capfd, shop):
    clean = evaluate(capfd, shop, LATE)[1]
    saved = LATE.assign(town=LATE.town.str.upper()).rename(columns=str.title)
    assert evaluate(capfd, shop, saved)[1]["slices"] == clean["slices"]
    held_out = evaluate(capfd, shop, LATE.assign(channel="test"))[1]
    assert held_out["rows"] == LATE.spent.notna().sum() and "all are taken" in held_out["notes"][0]
    for rows, flags, fault in [
        (LATE.drop(columns="price"), [], "lacks 'price'"),
        (LATE, ["--by", "twon"], "Did you mean 'town'?"),
        (LATE, ["--where", "price > 99"], "--where keeps none"),
    ]:
        status, _, error = evaluate(capfd, shop, rows, *flags)
        assert status == 2 and fault in error


@pytest.mark.parametrize("seed", range(5))
def test_chance_alone_stays_within_a_profiles_noise(seed):
    random = np.random.default_rng(seed)
    for draw in random.normal, random.poisson, random.exponential:
        profile = Profile.of(draw(1, size=2000).astype(float))
        same, moved = (profile.drift(draw(1, size=100) + shift) for shift in (0.0, 2.0))
        assert same.distance < 1.5 * same.noise < moved.distance


def test_a_quantile_ages_by_its_own_loss(tmp_path, capfd):
    noise = np.random.default_rng(0).normal(size=(2, 3000))
    rows = pd.DataFrame(
        {"t": np.arange(3000), "x": noise[0], "y": noise[1] + np.arange(3000) / 2000}
    )
    params = {"objective": "reg:quantileerror", "quantile_alpha": 0.9, "max_depth": 1}
    sections = {"examples": {"split_by_time": "t"}, "features": {"t": "ignore"}}
    config = configure(tmp_path, rows, **sections, trainer={"params": params})
    found = outcome(capfd, "backtest", config, "--periods", 3, "--json")[1]
    assert found["loss"] == "quantile_loss" and found["ageing"][-1]["increase"] > 0
    assert "a constant's quantile_loss" in outcome(capfd, "backtest", config, "--periods", 2)[1]


def test_each_period_of_a_backtest_is_the_run_of_that_time(tmp_path, capfd):
    sections = SECTIONS | {"examples": {"split_by_time": "day", "gap": "2d"}}
    rows = changing_shop(range(30))
    config = configure(tmp_path, rows, **sections, push={"to": "serving"})
    (notes := tmp_path / "runs/t/Backtest/notes.txt").parent.mkdir(parents=True)
    notes.write_text("mine")
    status, found, _ = outcome(capfd, "backtest", config, "--periods", 3, "--json")
    assert notes.read_text() == "mine"
    assert status == 0 and [p["start"][:10] for p in found["periods"]] == [
        f"2024-03-{day}" for day in (16, 21, 26)
    ]
    models = []
    for number, period in enumerate(found["periods"]):
        start, end = period["start"][:10], period["end"][:10]
        then = run(tmp_path / str(number), rows[rows.day < end], **sections)
        judged, models = rows[(rows.day >= start) & (rows.day < end)], [*models, then["model"]]
        assert_metrics(period, then["model"], judged)
        assert period["constant"]["logloss"] == then["constant"]["logloss"]
        for earlier in period["earlier_models"]:
            assert_metrics(period | earlier, models[number - earlier["age"]], judged)
    increases = [age["increase"] for age in found["ageing"]]
    assert 0 == increases[0] < increases[1] < increases[2]
    assert not (tmp_path / "serving").exists() and not (tmp_path / "runs/t/.backtest").exists()
    assert outcome(capfd, "runs", config)[0] == 2
    for flags in [9], [10_000, "--period=100y"], [10_000, "--period=50000d"]:
        assert "fewer --periods" in outcome(capfd, "backtest", config, "--periods", *flags)[2]
    assert "from 1 to 10,000" in outcome(capfd, "backtest", config, "--periods", 10**12)[2]
    configure(tmp_path, None, input=SECTIONS["input"])
    assert "examples.split_by_time" in outcome(capfd, "backtest", config, "--periods", 2)[2]


def test_a_backtest_of_numbered_weeks_skips_one_without_rows(tmp_path, capfd):
    rows = changing_shop([*range(10), 11]).assign(day=lambda rows: rows.day.str[-2:].astype(int))
    config = configure(tmp_path, rows, **SECTIONS | {"splits": {"train": 9, "eval": 2}})
    status, found, _ = outcome(capfd, "backtest", config, "--periods=3", "--period=1", "--json")
    assert status == 0 and [bool(period["rows"]) for period in found["periods"]] == [1, 0, 1]
    assert [(p["start"], p["end"]) for p in found["periods"][::2]] == [(10, 12), (12, 13)]


def test_a_refit_model_has_all_rows_and_the_next_gate_is_fair(tmp_path, capfd):
    sections = SECTIONS | {"examples": {"split_by_time": "day", "gap": "2d"}}
    refitting = sections | {"trainer": SECTIONS["trainer"] | {"refit": True}}
    pushing = {"push": {"to": "serving"}, "evaluation": {"gate": {"logloss": {"max_increase": 0}}}}
    first = run(tmp_path, EARLY, **refitting, **pushing)
    judged = first["components"]["Trainer"]["artifacts"]["model"]
    # The same rows as one train split, before a day that only stands in for eval.
    padded = pd.concat([EARLY, changing_shop([20])])
    whole = run(
        tmp_path / "whole", padded, **SECTIONS | {"splits": {"train": "rest", "eval": "1d"}}
    )
    np.testing.assert_allclose(
        *(Predictor(m)(LATE).probability_1 for m in (first["pushed"], whole["model"])), atol=1e-5
    )
    assert training_report(first["pushed"])["metrics"] == first["metrics"]
    outcome(capfd, "predict", tmp_path / "t.yaml", tmp_path / "data", "--to", tmp_path / "p.csv")
    predicted = pd.read_csv(tmp_path / "p.csv").probability_1
    np.testing.assert_allclose(predicted, Predictor(first["pushed"])(EARLY).probability_1, 1e-5)

    later = pd.concat([EARLY, changing_shop(range(20, 23), seed=3)])
    second = run(tmp_path, later, **refitting, **pushing)
    assert_metrics(second["evaluation"]["baseline"], judged, later[later.day >= "2024-03-19"])
    assert second["pushed"].endswith("2")
    assert outcome(capfd, "clean", tmp_path / "t.yaml", "--keep=0")[0] == 0
    shutil.rmtree(tmp_path / "serving")
    assert outcome(capfd, "promote", tmp_path / "t.yaml", "--pin")[0] == 0
    assert training_report(tmp_path / "serving")["is_refit"]


def test_the_default_model_is_refit_with_what_was_chosen(tmp_path):
    rows = changing_shop(range(3)).dropna().drop(columns="day").rename(columns={"spent": "y"})
    config = configure(tmp_path, rows)
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"trainer": {"label": "y", "refit": True}})
    )
    summary = json.loads(printed("run", config, "--json"))
    judged, refit = (
        summary["components"][n]["artifacts"]["model"] for n in ("Trainer", "RefitTrainer")
    )
    before, after = map(training_report, (judged, refit))
    assert (after["train_rows"], after["trees"]) == (len(rows), before["trees"])
    assert features({"model": Path(refit)}) == features({"model": Path(judged)})
