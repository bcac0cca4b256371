"""The constant, the positive class, leaks, the default gate, and which model stays in use."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

from fullcount.evaluation.comparison import Losses
from fullcount.evaluation.default_gate import EarlierResult, check_defaults
from fullcount.model.tree_model import training_report
from tests.evaluation.support import expected_metrics, outcome, shoppers
from tests.features.support import configure, frame, refusal, run

PUSH = {"push": {"to": "serving"}}


def signals(rows=1200, seed=0):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.normal(size=(rows, 4)).round(4), columns=list("abcd"))
    return table.assign(y=(table["a"] + table["b"] + random.normal(size=rows) > 0).astype(int))


def pairs(summary, split):
    """The values that tell a split's rows apart."""
    examples = summary["components"]["ExampleGen"]["artifacts"]["examples"]
    rows = pd.read_parquet(f"{examples}/Split-{split}")
    return {*zip(rows["a"], rows["b"], strict=True)}


class Job:
    def __init__(self, folder, capfd):
        self.folder, self.capfd = folder, capfd

    def run(self, table, *flags, **sections):
        self.config = configure(self.folder, table, **sections)
        self.status, summary, self.notes = self("run", "--json", *flags)
        return summary

    def __call__(self, command, *arguments):
        return outcome(self.capfd, command, self.config, *arguments)

    @property
    def versions(self):
        return len(list(self.folder.glob("serving/[0-9]*")))

    @property
    def in_use(self):
        return next(line.split()[0] for line in self("runs")[1].splitlines() if "in use" in line)


@pytest.fixture
def job(tmp_path, capfd):
    return Job(tmp_path, capfd)


@pytest.mark.parametrize("classes", [0, 2, 3])
def test_the_constants_metrics_are_scikit_learns(tmp_path, capfd, classes):
    table = shoppers(900, classes=classes)
    summary = run(tmp_path, table, trainer={"weight": "w"}, evaluation={})
    train, rows = frame(summary), frame(summary, split="eval")
    if classes:
        shares = train.groupby("y")["w"].sum().to_numpy() / train["w"].sum()
        scores = np.tile(shares, (len(rows), 1))
    else:
        scores = np.full(len(rows), np.average(train["y"], weights=train["w"]))
    expected = expected_metrics(rows["y"].to_numpy(), scores, rows["w"].to_numpy())
    constant = summary["evaluation"]["constant"]
    assert {name: constant[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert summary["constant"] == {name: constant[name] for name in summary["metrics"]}
    _, printed, _ = outcome(capfd, "run", tmp_path / "t.yaml")
    assert "constant: " in printed and "blessed" not in printed
    assert summary["evaluation"]["blessed"] is None


@pytest.mark.parametrize(
    ("rare", "common", "stated", "positive"),
    [
        ("fraud", "legit", None, "fraud"),
        ("absent", "Yes", None, "Yes"),
        (2, 1, None, 1),
        ("fraud", "legit", "LEGIT", "legit"),
        (1, 0, "false", 0),
    ],
)
def test_the_positive_class(tmp_path, rare, common, stated, positive):
    table = signals(600)
    table["y"] = np.where(table["a"] + table["y"] > 1.8, rare, common)
    summary = run(tmp_path, table, trainer={"positive": stated}, evaluation={})
    evaluation, rows = summary["evaluation"], pd.read_parquet(summary["model_run"])
    is_positive, is_found = (rows[name] == positive for name in ("label", "prediction"))
    assert evaluation["positive"] == positive
    assert evaluation["metrics"]["recall"] == pytest.approx(is_found[is_positive].mean())
    assert evaluation["metrics"]["precision"] == pytest.approx(is_positive[is_found].mean())


def test_an_unknown_positive_class_is_refused(tmp_path, capfd):
    config = configure(tmp_path, signals(100), trainer={"positive": "spam"})
    assert "has no class 'spam'. Choose from '0', '1'" in refusal(capfd, "run", config)


def test_columns_that_together_give_the_label_away_are_named_on_every_run(job):
    table = signals(3000)
    assert not job.run(table, trainer={"trees": 40})["leaks"]
    for _ in range(2):
        (leak,) = job.run(table.assign(y=table["a"] > table["c"]), trainer={"trees": 40})["leaks"]
        assert "'a'" in leak and "'c'" in leak and "'b'" not in leak and leak in job.notes


def test_a_model_that_is_worse_than_a_constant_is_pushed_only_without_a_gate(job):
    table = signals().assign(at=range(1200))
    table["y"] ^= table["at"] >= 800
    sections = {"examples": {"split_by_time": "at"}} | PUSH
    assert job.run(table, **sections)["evaluation"]["blessed"] is False
    assert (job.status, job.versions) == (2, 0) and "of a constant prediction" in job.notes
    assert job.run(table, evaluation={"gate": "none"}, **sections)["evaluation"]["blessed"] is None
    assert (job.status, job.versions) == (0, 1)


def test_a_quantile_is_gated_by_its_own_loss(job):
    params = {"objective": "reg:quantileerror", "quantile_alpha": 0.95}
    table = signals().assign(y=lambda t: t["a"] / 3 + np.random.default_rng(1).normal(size=len(t)))
    summary = job.run(table, trainer={"params": params}, **PUSH)
    assert summary["metrics"]["rmse"] > summary["constant"]["rmse"] and job.versions == 1


BROKEN = {
    "a setting": lambda t: (t, {"features": {"a": "ignore"}}),
    "an empty column": lambda t: (t.assign(a=None), {}),
    "a lost column": lambda t: (t.drop(columns="a"), {}),
    "columns of zeros": lambda t: (t.assign(a=0.0, b=0.0), {}),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_clearly_worse_model_does_not_replace_the_one_in_use(job, fault):
    job.run(table := signals(3000), **PUSH)
    table, sections = BROKEN[fault](table)
    job.run(table, **sections, **PUSH)
    assert (job.status, job.versions) == (2, 1), job.notes


def test_the_baseline_is_compared_on_rows_that_it_never_trained_on(job):
    table, sections = signals(3000), {"trainer": {"trees": 60}, **PUSH}
    first = job.run(table, **sections)
    trained = pd.read_parquet(
        f"{first['components']['ExampleGen']['artifacts']['examples']}/Split-train"
    )
    hint = table["y"] + np.random.default_rng(1).normal(size=len(table))
    second = job.run(table.assign(hint=hint), **sections)
    rows = pd.read_parquet(
        f"{second['components']['ExampleGen']['artifacts']['examples']}/Split-eval"
    )
    evaluation = second["evaluation"]
    assert evaluation["baseline"]["rows"] == len(rows) - len(rows.merge(trained))
    assert evaluation["compared"]["logloss"] < evaluation["baseline"]["metrics"]["logloss"]
    assert evaluation["blessed"] and job.versions == 2


def test_a_model_that_was_rolled_back_from_or_that_meets_a_pin_stays_out(job):
    table, sections = signals(400), {"evaluation": {"gate": "none"}, **PUSH}
    for trees in 1, 2:
        job.run(table, f"--run-id=r{trees}", trainer={"trees": trees}, **sections)
    job("promote", "--run", "r1")
    job.run(table, "--run-id=again", "--no-cache", trainer={"trees": 2}, **sections)
    assert "rolled back" in job.notes and (job.status, job.versions, job.in_use) == (0, 3, "r1")
    assert job("promote", "--pin")[0] == 0
    job.run(table, "--run-id=r3", trainer={"trees": 3}, **sections)
    assert "pinned" in job.notes and (job.status, job.versions, job.in_use) == (0, 3, "r1")
    job("clean", "--keep", 0)
    assert job("promote", "--release")[0] == 0 and job.in_use == "r1"
    job.run(table, "--run-id=r4", trainer={"trees": 3}, **sections)
    assert (job.versions, job.in_use) == (4, "r4")


@pytest.mark.parametrize("other", [{"name": "u"}, {"trainer": {"label": "a"}, "output": "u"}])
def test_another_pipelines_folder_is_refused(job, other):
    job.run(signals(300), **PUSH)
    job.run(None, **other, **PUSH)
    assert job.status == 2 and "another pipeline" in job.notes and job.versions == 1
    status, _, notes = job("predict", job.folder / "data", "--to", job.folder / "p.csv")
    assert status == 2 and "another pipeline" in notes


def test_a_config_does_not_predict_with_a_model_of_another_label(job):
    job.run(signals(300))
    configure(job.folder, None, trainer={"label": "a"})
    status, _, notes = job("predict", job.folder / "data", "--to", job.folder / "p.csv")
    assert status == 2 and "predicts 'y', and not 'a'" in notes


@pytest.mark.parametrize(
    ("label", "before", "after"),
    [
        ("y", {"decision": {"threshold": 0.2}}, {"decision": {"threshold": 0.8}}),
        ("a", {"interval": 0.8}, {}),
        ("a", {}, {"interval": 0.8}),
    ],
)
def test_on_the_compared_rows_each_model_has_its_own_settings(job, label, before, after):
    job.run(table := signals(3000), trainer={"label": label, **before}, evaluation={})
    second = job.run(table.assign(e=table["c"]), trainer={"label": label, **after}, evaluation={})
    evaluation = second["evaluation"]
    assert evaluation["baseline"]["rows"] < evaluation["rows"]
    assert evaluation["compared"] == pytest.approx(evaluation["metrics"], abs=0.15)


def test_the_baseline_is_not_flattered_when_a_new_spelling_moves_the_rows(job):
    (folder := job.folder / "data").mkdir()
    days, trained = pd.date_range("2020-01-13", periods=1500), set()
    for number, spelling in enumerate(["%m/%d/%Y", "%Y-%m-%d"]):
        table = signals(1500, number).assign(since=days.strftime(spelling))
        table.to_csv(folder / f"{number}.csv", index=False)
        summary = job.run(None, features={"since": "ignore"}, evaluation={})
        trained = trained or pairs(summary, "train")
    new = pairs(summary, "eval") - trained
    assert summary["evaluation"]["baseline"]["rows"] == len(new) < summary["evaluation"]["rows"]


def test_a_new_output_folder_compares_with_the_last_pushed_model(job):
    job.run(table := signals(3000), **PUSH)
    job.run(table, output="again", **PUSH)
    assert (job.status, job.versions) == (0, 1)
    job.run(table, features={"a": "ignore"}, output="worse", **PUSH)
    assert (job.status, job.versions) == (2, 1) and "of the model in use" in job.notes
    assert job.run(table, trainer={"trees": 9}, output="better", **PUSH)["evaluation"]["baseline"]
    assert job.versions == 2 and job("lineage")[0] == job("clean", "--keep=0")[0] == 0


def test_a_decision_needs_a_positive_class_that_a_few_rows_cannot_change(job):
    table = signals().assign(y=lambda rows: np.where(rows["y"], "churn", "stay"))
    job.run(table, trainer={"decision": {"recall": 0.9}})
    assert job.status == 2 and "Set `trainer.positive`" in job.notes
    job.run(table, trainer={"decision": {"recall": 0.9}, "positive": "churn"})
    assert job.status == 0


@pytest.mark.parametrize("refit", [False, True])
def test_a_constraint_on_a_column_that_is_left_out_is_met(job, refit):
    params = {"monotone_constraints": {"price": -1, "a": 1}}
    job.run(signals().assign(price=5), trainer={"params": params, "refit": refit}, evaluation={})
    assert job.status == 0 and "Left out 'price'" in job.notes


def test_a_relative_metric_is_measured_on_the_labels_themselves(job):
    table = signals().assign(y=lambda rows: 10**6 + 100 * rows["a"])
    trainer = {"params": {"eval_metric": "mape"}, "early_stopping": 5, "trees": 40}
    model = job.run(table, trainer=trainer)["components"]["Trainer"]["artifacts"]["model"]
    assert max(training_report(model)["learning_curve"]["mape"]) < 1e-3
    job.run(table.assign(y=table["a"]), trainer=trainer | {"params": {"eval_metric": "rmsle"}})
    assert job.status == 2 and "rmsle is undefined" in job.notes


def trees(count):
    return {"trainer": {"trees": count, "params": {"max_depth": 2}}, **PUSH}


def test_a_worse_model_is_stopped_when_the_baseline_has_trained_on_all_eval_rows(job):
    job.run(table := signals(3000), **trees(30))
    faults = []
    for source in ("web", "v2", "EU", "1"):  # A constant column moves all rows together.
        faults.append(job.run(table.assign(source=source), **trees(1))["evaluation"])
        assert (job.status, job.versions) == (2, 1)
    assert any(evaluation["baseline_fault"] for evaluation in faults)


def test_a_stray_class_does_not_let_broken_data_pass(job):
    job.run(table := signals(3000).replace({"y": {0: "kept", 1: "left"}}), **trees(20))
    table.loc[:5, "y"] = "paused"
    job.run(table.assign(a=np.nan, b=np.nan), **trees(20))
    assert (job.status, job.versions) == (2, 1) and "The data has lost" in job.notes


@pytest.mark.parametrize(("no", "yes", "stray"), [(0, 1, 2), (0, 1, -1), ("No", "Yes", "n/k")])
def test_a_model_of_yes_or_no_is_not_replaced_by_one_with_a_stray_class(job, no, yes, stray):
    job.run(table := signals(3000).replace({"y": {0: no, 1: yes}}), **trees(20))
    table.loc[:5, "y"] = stray
    job.run(table, **trees(20))
    assert (job.status, job.versions) == (2, 1)
    assert f"answers yes or no, and has no class '{stray}'" in job.notes


def test_a_baseline_with_a_joined_table_is_not_compared_on_rows_that_it_learned(job):
    table = signals(3000).assign(k=np.arange(3000) % 50)
    pd.DataFrame({"k": range(50), "v": np.sin(range(50))}).to_csv(job.folder / "k.csv", index=False)
    sections = {"tables": {"ks": {"path": "k.csv", "by": "k"}}, "evaluation": {}}
    first = job.run(table, **sections)
    second = job.run(table.assign(e=np.arange(3000) % 3), **sections)
    new = pairs(second, "eval") - pairs(first, "train")
    assert second["evaluation"]["baseline"]["rows"] == len(new) < second["evaluation"]["rows"]


def test_a_baseline_that_knows_the_keys_of_eval_is_said_to(job):
    job.run(table := signals(3000).assign(user=np.arange(3000) % 200), evaluation={})
    job.run(table, examples={"split_by": "user"}, evaluation={})
    assert "such values of 'user' as eval has" in job.notes


def test_a_resumed_run_does_not_replace_a_later_model(job):
    job.run(table := signals(), "--run-id=monday", "--until=EvaluationGate", **trees(2))
    job.run(table, "--run-id=tuesday", **trees(20))
    job.run(table, "--run-id=monday", **trees(2))
    assert (job.status, job.versions, job.in_use) == (0, 1, "tuesday")
    assert "came into use after it was judged" in job.notes


def test_the_baseline_is_what_another_output_folder_pushed_since(job):
    job.run(table := signals(3000), output="laptop", **trees(2))
    job.run(table, output="server", **trees(20))
    job.run(table, output="laptop", **trees(2))
    assert (job.status, job.versions) == (2, 2)


def test_the_pushed_model_predicts_where_no_run_was_accepted(job):
    job.run(table := signals(3000), **trees(20))
    job.run(table.assign(a=np.nan, b=np.nan), output="fresh", **trees(20))
    table.to_csv(rows := job.folder / "new.csv", index=False)
    assert job.status == 2 and job("evaluate", rows, "--json")[1]["metrics"]["auc"] > 0.8


@pytest.mark.parametrize("weights", [{}, {"w": np.nan}])
def test_new_rows_without_weights_are_judged_all_the_same(job, weights):
    gate = {"gate": {"auc": {"min": 0.7}}}
    job.run(signals().assign(w=np.arange(1200) % 3 + 1), trainer={"weight": "w"}, evaluation=gate)
    new = signals(seed=1).assign(y=np.arange(1200) % 2, **weights)
    new.to_csv(rows := job.folder / "new.csv", index=False)
    status, result, notes = job("evaluate", rows, "--json")
    assert (status, result["rows"]) == (2, 1200) and "all rows weigh the same" in notes


def test_slicing_by_a_column_of_the_gate_leaves_the_verdict_alone(job):
    gate = {"auc": {"min": 0.6, "each_slice": True}}
    job.run(signals(), evaluation={"slices": [{"a": {"buckets": [0]}}], "gate": gate})
    signals(3000, seed=1).to_csv(rows := job.folder / "new.csv", index=False)
    assert job("evaluate", rows, "--json", "--by=a")[1]["checks"] == 2


def test_a_model_ages_only_on_periods_whose_classes_it_knows(job):
    table = signals(3000).assign(t=pd.date_range("2024-01-01", periods=3000, freq="30min"))
    table.loc[(table.index >= 2200) & (table.index % 3 == 0), "y"] = 2
    job.run(table, examples={"split_by_time": "t"}, splits={"train": "rest", "eval": "7d"})
    _, result, notes = job("backtest", "--periods=4", "--json")
    alike = [
        model["age"]
        for period in result["periods"]
        for model in period["earlier_models"]
        if model["rows"] == period["rows"]
    ]
    assert {a["age"]: a["periods"] for a in result["ageing"][1:]} == Counter(alike)
    assert "The ageing leaves out" in notes


def amounts(rows=3000, seed=0, share_of_b=3.5):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.normal(size=(rows, 2)).round(4), columns=["a", "b"])
    return table.assign(y=10 * table["a"] + share_of_b * table["b"] + random.normal(size=rows))


def test_a_model_that_is_ruined_in_a_few_periods_is_stopped(job):
    times = pd.date_range("2024-01-01", periods=70 * 48, freq="30min")
    table = amounts(len(times)).assign(at=times, weekend=times.day_of_week > 4)
    sections = {"examples": {"split_by_time": "at"}, "splits": {"train": "rest", "eval": "7d"}}
    job.run(table, features={"at": "ignore"}, **sections, **PUSH)
    table.loc[table["weekend"] & (times < "2024-03-03"), "y"] += 1000
    job.run(table, features={"at": "ignore"}, **sections, **PUSH)
    assert (job.status, job.versions) == (2, 1) and "clearly worse" in job.notes


@pytest.mark.parametrize("b", [None, "[object Object]"])
def test_a_strong_model_is_not_replaced_after_it_loses_a_lesser_input(job, b):
    job.run(amounts(), **PUSH)
    job.run(amounts(seed=1).assign(b=b), **PUSH)
    assert (job.status, job.versions) == (2, 1) and "The data has lost 'b'" in job.notes


def test_a_stray_label_does_not_change_the_task_of_the_model_in_use(job):
    job.run(table := signals(), **PUSH)
    job.run(table.assign(y=table["y"].mask(table.index == 3, 0.5)), **PUSH)
    assert (job.status, job.versions) == (2, 1) and "in use is a classification" in job.notes


def test_a_stop_that_one_label_causes_says_so(job):
    table, by_time = amounts().assign(at=range(3000)), {"examples": {"split_by_time": "at"}}
    job.run(table, **by_time, **PUSH)
    job.run(table.assign(y=table["y"].mask(table.index == 2999, 999_999)), **by_time, **PUSH)
    assert job.status == 2 and "% of the rows, so check the labels." in job.notes


def test_chance_seldom_parts_two_equal_models():
    random, stopped = np.random.default_rng(0), 0
    for _ in range(300):
        noise = random.standard_t(5, 100)
        ours, theirs, constant = (
            np.square(noise + random.normal(0, s, 100)) for s in (0.4, 0.4, 3)
        )
        pairs = (Losses.of(np.array([np.ones(100), ours, other])) for other in (constant, theirs))
        stopped += bool(check_defaults("loss", *pairs, EarlierResult(0.83, ()))[1])
    assert stopped <= 6
