"""The constant, the positive class, leaks, the default gate, and which model stays in use."""

import numpy as np
import pandas as pd
import pytest

from fullcount.model.tree_model import training_report
from tests.evaluation.support import expected_metrics, outcome, shoppers
from tests.features.support import configure, frame, refusal, run

PUSH = {"push": {"to": "serving"}}


def signals(rows=1200, seed=0):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.normal(size=(rows, 4)).round(4), columns=list("abcd"))
    return table.assign(y=(table["a"] + table["b"] + random.normal(size=rows) > 0).astype(int))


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
        examples = summary["components"]["ExampleGen"]["artifacts"]["examples"]
        train, rows = (pd.read_parquet(f"{examples}/Split-{name}") for name in ("train", "eval"))
        trained = trained or {*zip(train["a"], train["b"], strict=True)}
    new = {*zip(rows["a"], rows["b"], strict=True)} - trained
    assert summary["evaluation"]["baseline"]["rows"] == len(new) < len(rows)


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
