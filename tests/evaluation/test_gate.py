"""The baseline, the gate, pushing, promoting and cleaning, over several runs."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

from fullcount import InputError, Predictor, predict
from fullcount.model.versions import push
from fullcount.pipeline.config_file import load_config
from fullcount.pipeline.history import History
from tests.evaluation.support import outcome, shoppers
from tests.features.support import configure

GATE = {"logloss": {"max_increase": 0.02}}


class Job:
    """Trains on one file, and is evaluated on another."""

    def __init__(self, folder, capfd):
        self.folder, self.capfd, self.eval_rows = folder, capfd, shoppers(800, seed=9)
        (folder / "data").mkdir()

    def run(self, name, train=None, gate=GATE, **sections):
        train = shoppers(2000) if train is None else train
        for split, data in {"train": train, "eval": self.eval_rows}.items():
            data.to_csv(self.folder / "data" / f"{split}.csv", index=False)
        usual = {
            "splits": {"train": "train.csv", "eval": "eval.csv"},
            "evaluation": {"slices": ["town"], "gate": gate},
            "push": {"to": "serving"},
        }
        present = {
            key: section for key, section in (usual | sections).items() if section is not None
        }
        self.config = configure(self.folder, None, **present)
        status, summary, self.notes = self("run", "--json", f"--run-id={name}")
        assert (status, summary["status"]) in [(0, "complete"), (2, "stopped")]
        return summary

    def __call__(self, command, *arguments):
        return outcome(self.capfd, command, self.config, *arguments)

    def predictions(self, *flags):
        files = self.folder / "data/eval.csv", "--to", self.folder / "p.csv"
        assert self("predict", *files, *flags)[0] == 0
        return pd.read_csv(self.folder / "p.csv")

    def served(self):
        predict(self.folder / "serving", self.folder / "data/eval.csv", self.folder / "p.csv")
        return pd.read_csv(self.folder / "p.csv")

    @property
    def versions(self):
        return sorted(path.name for path in (self.folder / "serving").glob("*"))


@pytest.fixture
def job(tmp_path, capfd):
    return Job(tmp_path, capfd)


def spoiled(where=True):
    train = shoppers(2000)
    return train.assign(y=np.where(where, 1 - train["y"], train["y"]))


def test_a_model_of_spoiled_labels_is_stopped_and_the_good_one_stays(job):
    good = job.run("good")
    assert good["evaluation"]["blessed"] and good["evaluation"]["baseline"] is None
    expected = job.predictions()
    bad = job.run("bad", spoiled())
    evaluation = bad["evaluation"]
    assert (
        bad["status"] == "stopped"
        and not evaluation["blessed"]
        and "Pusher" not in bad["components"]
    )
    assert evaluation["baseline"]["run_id"] == "good"
    assert evaluation["baseline"]["metrics"] == good["evaluation"]["metrics"]
    by = evaluation["metrics"]["logloss"] - good["evaluation"]["metrics"]["logloss"] - 0.02
    assert f"on all rows (800 rows), {by + 0.02:.3g} above" in job.notes
    assert f"That is {by:.3g} beyond `max_increase: 0.02`" in job.notes
    assert Path(bad["components"]["Evaluator"]["artifacts"]["blessing"], "NOT_BLESSED").exists()
    assert (
        job.run("worse", spoiled(), trainer={"trees": 9})["evaluation"]["baseline"]["run_id"]
        == "good"
    )
    assert not job.predictions("--run", "worse").equals(expected)
    for keep in (1, 0):
        assert job("clean", "--keep", keep)[0] == 0
        assert job.predictions().equals(expected) and job.served().equals(expected)
    assert job("predict", "x", "--to", job.folder / "p.csv", "--run", "worse")[0] == 2
    assert job.versions == ["1"]
    cleaned = job("runs", "--run", "bad", "--json")[1][0]["evaluation"]
    assert cleaned["slices"][0]["metrics"] == evaluation["slices"][0]["metrics"]


def test_the_baseline_scores_todays_rows_through_its_own_plan(job):
    features = {"price": {"buckets": 3}, "often": "number", "*": "ignore"}
    job.run("old", features=features, input={"derive": {"often": "visits * 2"}})
    job.eval_rows = shoppers(700, seed=10)
    evaluation = job.run("new", input={"derive": {"often": "-visits"}})["evaluation"]
    chances = job.predictions("--run", "old")["probability_1"]
    assert evaluation["baseline"]["metrics"]["logloss"] == pytest.approx(
        log_loss(job.eval_rows["y"], chances)
    )
    riga, riga_figures = job.eval_rows["town"] == "Riga", evaluation["slices"][2]
    assert riga_figures["baseline"]["logloss"] == pytest.approx(
        log_loss(job.eval_rows["y"][riga], chances[riga])
    )
    assert job.versions == ["1", "2"] and job.served().equals(job.predictions("--run", "new"))


@pytest.mark.parametrize("gate", [GATE, None])
def test_the_baseline_reads_a_column_that_is_now_spelled_otherwise(job, gate):
    evaluation = {"gate": gate} if gate else {}
    job.run("old", evaluation=evaluation)
    spelled = {"price": "Price "}
    job.eval_rows = shoppers(700, seed=10).rename(columns=spelled)
    summary = job.run("new", shoppers(2000).rename(columns=spelled), evaluation=evaluation)
    chances = job.predictions("--run", "old")["probability_1"]
    assert summary["evaluation"]["baseline"]["metrics"]["logloss"] == pytest.approx(
        log_loss(job.eval_rows["y"], chances)
    )
    assert job.versions == ["1", "2"]


def test_a_baseline_with_other_classes_is_compared_by_their_names(job):
    names = {0: "m", 1: "n", 2: "a"}
    job.eval_rows = shoppers(800, 9, classes=3).replace({"y": names})
    job.run("old", shoppers(2000, classes=3).replace({"y": names}))
    job.eval_rows = job.eval_rows[job.eval_rows["y"] != "a"]
    evaluation = job.run("new", shoppers(2000).replace({"y": names}), gate={})["evaluation"]
    old = job.predictions("--run", "old")
    chances = old["probability_n"] / (old["probability_m"] + old["probability_n"])
    loss = log_loss(job.eval_rows["y"], chances)
    assert evaluation["baseline"]["metrics"]["logloss"] == pytest.approx(loss, abs=1e-6)
    assert evaluation["baseline"]["metrics"]["accuracy"] == np.mean(
        (chances > 0.5).values == (job.eval_rows["y"] == "n")
    )
    job.eval_rows = shoppers(800, 9, classes=3).replace({"y": names})
    evaluation = job.run("third", shoppers(2000, 1, 3).replace({"y": names}))["evaluation"]
    assert evaluation["baseline"]["rows"] == (job.eval_rows["y"] != "a").sum()
    assert "has no class 'a'" in job.notes


@pytest.mark.parametrize("words", [("False", "True"), ("no", "yes")])
def test_one_export_that_spells_the_label_otherwise_makes_no_classes(job, words):
    job.run("old")
    train, truth = shoppers(2000), job.eval_rows["y"]
    respelled = train["y"].astype(object).mask(train.index >= 1500, np.take(words, train["y"]))
    evaluation = job.run("new", train.assign(y=respelled))["evaluation"]
    expected = pytest.approx(log_loss(truth, job.predictions("--run", "old")["probability_1"]))
    assert evaluation["classes"] == ["0", "1"]
    assert evaluation["baseline"]["metrics"]["logloss"] == expected


def test_the_default_gate_stops_a_model_of_quite_other_classes(job):
    job.run("old", evaluation={})
    job.eval_rows = job.eval_rows.replace({"y": (names := {0: "kept", 1: "left"})})
    summary = job.run("new", shoppers(2000).replace({"y": names}), evaluation={})
    assert "has other classes" in summary["evaluation"]["failures"][0]["description"]


def test_the_baseline_keeps_its_own_definition_of_a_table(job):
    towns = pd.DataFrame({"town": job.eval_rows["town"].unique()})
    towns.assign(size=range(len(towns))).to_csv(job.folder / "towns.csv", index=False)
    for name, sql in ("old", "size"), ("new", "size % 2"):
        tables = {"t": {"path": "towns.csv", "by": "town", "derive": {"rank": sql}}}
        features = {"price": "number", "t_rank": "number", "*": "ignore"}
        evaluation = job.run(name, tables=tables, features=features)["evaluation"]
    loss = log_loss(job.eval_rows["y"], job.predictions("--run", "old")["probability_1"])
    assert evaluation["baseline"]["metrics"]["logloss"] == pytest.approx(loss)


@pytest.mark.parametrize(
    ("cells", "then", "now"),
    [
        (["$5", "$1,200.50"], {"types": {"fee": "string"}}, {}),
        (["-999", "4"], {}, {"null_values": ["-999"]}),
    ],
)
def test_a_baseline_is_not_scored_on_cells_that_the_examples_lost(job, cells, then, now):
    train, job.eval_rows = (
        rows.assign(fee=np.take(cells, rows.index % 2)) for rows in (shoppers(2000), job.eval_rows)
    )
    job.run("old", train, input=then)
    summary = job.run("new", train, input=now, trainer={"trees": 1})
    assert "reads 'fee' in another way" in summary["evaluation"]["baseline_fault"]
    assert job.versions == ["1"]


def test_thresholds_hold_for_each_slice_of_a_least_size(job):
    def gate(rows):
        return {"auc": [{"min": 0.6}, {"max_decrease": 0.2, "each_slice": True, "min_rows": rows}]}

    job.run("good", gate=gate(10))
    train = spoiled(shoppers(2000)["town"] == "Åre")
    (failure,) = job.run("bad", train, gate(10), trainer={"trees": 20})["evaluation"]["failures"]
    assert failure["slice"] == {"town": "Åre"} and "on town='Åre' (" in job.notes
    assert "passed over 1 slices, where it is undefined" in job.notes
    assert job.run("lenient", train, gate(200), trainer={"trees": 20})["evaluation"]["checks"] == 3


def test_the_first_model_is_checked_by_absolute_thresholds_alone(job):
    gate = {"auc": {"min": 0.99}, "logloss": {"max_increase": -9}}
    (failure,) = job.run("first", gate=gate)["evaluation"]["failures"]
    assert failure["by"] == pytest.approx(0.99 - failure["value"]) and job.versions == []
    status, _, notes = job("predict", "x", "--to", job.folder / "p.csv")
    assert status == 2 and "No model of 't' is in use" in notes


def test_a_repeated_run_is_cached_and_pushes_nothing_new(job):
    gate = {"logloss": {"max_increase": -0.01}}
    first, again = job.run("first", gate=gate), job.run("again", gate=gate)
    assert all(again["components"][name]["cached"] for name in ("Evaluator", "Pusher"))
    assert again["evaluation"]["baseline"]["run_id"] == "first"
    assert again["evaluation"]["baseline"]["metrics"] == first["evaluation"]["metrics"]
    assert job.versions == ["1"]
    (job.folder / "serving/1/model.json").write_text("{}")
    assert job.run("mended", gate=gate)["pushed"] == str(job.folder / "serving/2")
    shutil.rmtree(job.folder / "serving")
    assert job.run("anew", gate=gate)["pushed"] == str(job.folder / "serving/1")


def test_promote_goes_back_and_forward_and_is_recorded(job):
    job.run("a")
    job.run("b", trainer={"trees": 8})
    job.run("c", spoiled())
    for run_id, version in (("a", 3), ("c", 4)):
        status, out, notes = job("promote", "--run", run_id)
        assert status == 0 and out.endswith(f"serving/{version}.\n")
        assert ("did not bless" in notes) == (run_id == "c")
        assert job.predictions().equals(job.predictions("--run", run_id))
        assert job.served().equals(job.predictions())
    lines = job("runs")[1].splitlines()
    assert ["in use" in line for line in lines[1:]] == [False, False, True]
    assert [line.rpartition("  ")[2] for line in lines[1:]] == ["trees=5", "trees=8", "trees=5"]
    promotions = [step for run in History(load_config(job.config)).runs for step in run.promotions]
    assert [step.properties["promoted_run"] for step in promotions] == ["a", "c"]
    assert all(list(step.inputs) == ["model"] for step in promotions)
    assert job.run("d", trainer={"trees": 3})["evaluation"]["baseline"]["run_id"] == "c"
    job("clean", "--keep", 1)
    assert [job("promote", "--run", run_id)[0] for run_id in "abc"] == [2, 2, 0]


def test_without_a_gate_the_last_trained_or_promoted_model_is_used(job):
    assert job.run("a", gate="none")["evaluation"]["blessed"] is None
    job.run("b", spoiled(), gate="none")
    assert job.predictions().equals(job.predictions("--run", "b")) and job.versions == ["1", "2"]
    job("promote", "--run", "a")
    job("clean")
    assert job.predictions().equals(job.predictions("--run", "a"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda rows: rows.drop(columns="visits"), "it reads 'visits', which the examples no"),
        (lambda rows: rows.assign(visits="many"), "column 'visits' cannot be read as int"),
        (lambda rows: rows.assign(y=rows["y"] + 5), "it has other classes: '0', '1'"),
        (None, "are missing or altered"),
    ],
)
def test_a_baseline_that_cannot_be_scored_fails_only_a_gate_that_needs_it(job, change, cause):
    model = job.run("old")["components"]["Trainer"]["artifacts"]["model"]
    if change is None:
        Path(model, "Format-Serving/model.json").write_text("{}")
    change = change or (lambda rows: rows.head(700))
    job.eval_rows = change(job.eval_rows)
    assert job.run("strict", change(shoppers(2000)))["status"] == "stopped" and cause in job.notes
    evaluation = job.run("lax", change(shoppers(2000)), gate={"auc": {"min": 0.5}})["evaluation"]
    assert evaluation["blessed"] and evaluation["baseline"]["metrics"] == {} and cause in job.notes


def test_compare_puts_two_runs_side_by_side(job):
    first = job.run("first")
    second = job.run("second", shoppers(2500), trainer={"trees": 8}, features={"seen": "ignore"})
    comparison = job("compare", "fi", "se", "--json")[1]
    assert comparison["data"]["rows_in"] == [2800, 3300]
    assert comparison["data"]["changed"] == [str(job.folder / "data/train.csv")]
    assert comparison["settings"] == {
        "Transform.features": ["auto", None],
        "Transform.features.seen": [None, "ignore"],
        "Trainer.trees": [5, 8],
    }
    pair = [summary["evaluation"]["slices"][0]["metrics"]["auc"] for summary in (first, second)]
    assert comparison["slices"][0]["metrics"]["auc"] == pair
    lines = [line.split() for line in job("compare", "first", "second")[1].splitlines()]
    assert ["rows", "in", "2,800", "3,300", "+500"] in lines and [
        "Trainer.trees",
        "5",
        "8",
    ] in lines
    assert any(line[:1] == ["town=missing"] for line in lines)


def test_a_version_stands_alone_and_is_whole_or_absent(job, monkeypatch):
    models = [job.run(str(n), trainer={"trees": n}, evaluation=None) for n in (1, 2)]
    models = [Path(summary["components"]["Trainer"]["artifacts"]["model"]) for summary in models]
    expected, to = job.predictions(), job.folder / "many"
    with ThreadPoolExecutor(4) as pool:
        versions = list(pool.map(lambda at: push(models[0], to, "t", {"a": str(at)}), range(8)))
    assert sorted(int(version.name) for version in versions) == list(range(1, 9))
    monkeypatch.setattr("fullcount.model.versions._sync", lambda folder: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        push(models[1], to, "t")
    assert len(list(to.iterdir())) == 8
    shutil.rmtree(job.folder / "runs")
    assert job.served().equals(expected)
    listed = json.loads((job.folder / "serving/2/version.json").read_text())
    assert listed["name"] == "t" and "model.json" in listed["files"]
    with (job.folder / "serving/2/model.json").open("a") as file:
        file.write(" ")
    with pytest.raises(InputError, match=r"2/model\.json is missing or damaged"):
        Predictor(job.folder / "serving")


@pytest.mark.parametrize(
    ("to", "fault"),
    [("data/models", "inside input.path"), ("t.yaml/x", "not a folder"), (None, "is required")],
)
def test_a_bad_destination_is_refused_before_any_work(job, to, fault):
    job.config = configure(job.folder, None, push={"to": to})
    status, _, notes = job("run")
    assert status == 2 and fault in notes and not (job.folder / "runs").exists()
