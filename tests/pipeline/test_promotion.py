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
