"""However a promotion or a push ends, the config and the push folder name one model."""

import errno
import shutil

import pytest

from fullcount import Predictor
from fullcount.model import publishing
from fullcount.pipeline.config_file import load_config
from fullcount.pipeline.history import History, model_in_use
from tests.evaluation.support import outcome, shoppers
from tests.features.support import configure, run

PUSHING = {"push": {"to": "serving"}, "evaluation": {"gate": "none"}}


@pytest.fixture
def config(tmp_path):
    for name, trees in ("a", 1), ("b", 2):
        run(tmp_path, shoppers(300), f"--run-id={name}", trainer={"trees": trees}, **PUSHING)
    return tmp_path / "t.yaml"


def in_use(config):
    run_id, model = model_in_use(load_config(config))
    trees = (Predictor(m).model.trees.document for m in (model, config.parent / "serving"))
    assert len({*trees}) == 1
    return run_id


@pytest.mark.parametrize("is_pushed", [False, True])
def test_a_promotion_or_run_that_is_cut_short_counts_if_it_pushed(
    config, capfd, monkeypatch, is_pushed
):
    def push(*arguments):
        is_pushed and whole_push(*arguments)
        raise KeyboardInterrupt

    whole_push = publishing.push
    monkeypatch.setattr(publishing, "push", push)
    assert outcome(capfd, "promote", config, "--run=a")[0] == 1
    assert in_use(config) == ("a" if is_pushed else "b")
    configure(config.parent, None, trainer={"trees": 3}, **PUSHING)
    assert outcome(capfd, "run", config, "--run-id=c")[0] == 1
    assert in_use(config) == ("c" if is_pushed else "b")
    states = [step.state for step in History(load_config(config)).find("a").promotions]
    assert states == ["complete"] * is_pushed


def test_a_full_disk_is_named_and_changes_nothing(config, capfd, monkeypatch):
    def copy(source, target):
        raise OSError(errno.ENOSPC, "No space left on device", str(source), None, str(target))

    monkeypatch.setattr(shutil, "copy2", copy)
    status, _, error = outcome(capfd, "promote", config, "--run=a")
    assert status == 1 and "serving" in error and "the disk is full" in error
    assert in_use(config) == "b"


def test_a_pin_holds_for_other_outputs_and_without_one_their_model_is_used(config, capfd):
    folder = config.parent

    def scores(model):
        outcome(capfd, "predict", model, folder / "data", "--to", folder / "scores.csv")
        return (folder / "scores.csv").read_text()

    assert outcome(capfd, "promote", config, "--pin")[0] == 0
    pinned = scores(config)
    configure(folder, None, trainer={"trees": 3}, **PUSHING)
    status, _, notes = outcome(capfd, "run", config, "--output", folder / "scratch")
    assert status == 0 and "is pinned" in notes and scores(folder / "serving") == pinned
    assert outcome(capfd, "promote", config, "--release", "--output", folder / "scratch")[0] == 0
    assert scores(folder / "serving") == pinned
    assert outcome(capfd, "run", config, "--output", folder / "scratch")[0] == 0
    assert scores(config) == scores(folder / "serving") != pinned
    _, table, notes = outcome(capfd, "runs", config)
    assert "in use" not in table and "another output folder" in notes


def test_a_rollback_holds_for_other_outputs(config, capfd):
    assert outcome(capfd, "promote", config, "--run=a")[0] == 0
    status, _, notes = outcome(capfd, "run", config, "--output", config.parent / "scratch")
    assert status == 0 and "rolled back from" in notes and in_use(config) == "a"
    assert outcome(capfd, "promote", config, "--run=b")[0] == 0
    assert not (config.parent / "serving" / ".rolled_back").exists()


def test_a_rollback_in_a_moved_project_reads_the_tables_where_they_are_now(tmp_path, capfd):
    rows = shoppers(300).assign(shop=[*range(30)] * 10)
    (old := tmp_path / "old").mkdir()
    rows.groupby("shop")["y"].mean().rename("rate").to_csv(old / "shops.csv")
    sections = PUSHING | {"tables": {"shops": {"path": "shops.csv", "by": "shop"}}}
    for name, trees in ("a", 5), ("b", 6):
        run(old, rows, f"--run-id={name}", trainer={"trees": trees}, **sections)
    expected = Predictor(old / "serving" / "1")(rows)
    new = old.rename(tmp_path / "new")
    assert outcome(capfd, "promote", new / "t.yaml", "--run=a")[0] == 0
    assert (model := Predictor(new / "serving")).joiner.plan.paths and model(rows).equals(expected)
    (new / "other.csv").write_text((new / "shops.csv").read_text().replace(",0.", ",9."))
    sections["tables"]["shops"]["path"] = "other.csv"
    run(new, None, "--run-id=c", **sections)
    expected = Predictor(new / "serving")(rows)
    sections["tables"]["shops"]["path"] = "shops.csv"
    run(new, None, "--run-id=d", **sections)
    assert outcome(capfd, "promote", new / "t.yaml", "--run=c")[0] == 0
    assert Predictor(new / "serving")(rows).equals(expected)


def test_a_run_id_that_is_used_again_says_that_nothing_ran(config, capfd):
    status, _, notes = outcome(capfd, "run", config, "--run-id=a")
    assert status == 0 and "nothing is run again" in notes and in_use(config) == "b"
    configure(config.parent, shoppers(200), **PUSHING)
    assert outcome(capfd, "run", config, "--run-id=c", "--until=ExampleGen")[0] == 0
    assert outcome(capfd, "clean", config, "--keep=0")[0] == 0
    status, _, error = outcome(capfd, "run", config, "--run-id=c")
    assert status == 2 and "removed the files of run c" in error
