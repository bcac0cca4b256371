"""What needs an extra says which, and a pushed version lists what it needs."""

import json
import shutil
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from fullcount import InputError, Parallelism, Predictor, imports, predict
from fullcount.evaluation import evaluator
from fullcount.evaluation.models import open_model
from fullcount.model.publishing import publish
from fullcount.server.reloading import Follower, TableSources, in_folder
from tests.evaluation.support import outcome, shoppers
from tests.features.support import configure, run

NEEDS_TFX = "needs fullcount's `tfx` extra"
GATED = {"evaluation": {"gate": {"auc": {"max_decrease": 0.5}}}, "push": {"to": "serving"}}


@pytest.fixture(autouse=True)
def without_extras(monkeypatch):
    for extra in "tfx", "dask":
        monkeypatch.setitem(imports._EXTRAS, extra, ("no_such_module",))


@pytest.fixture
def summary(tmp_path):
    return run(tmp_path, shoppers(300), **GATED)


@pytest.fixture(params=["transform graph", "SavedModel"])
def tensorflow_model(request, summary, tmp_path):
    """Only its marks are real, since nothing of it can be loaded without TensorFlow."""
    folder = shutil.copytree(summary["model"] / "Format-Serving", tmp_path / "model")
    signature = folder / "signature.json"
    if request.param == "SavedModel":
        signature.rename(folder / "saved_model.pb")
    else:
        zipfile.ZipFile(folder / "transform_graph.zip", "w").close()
        marks = {"has_plan": False, "has_transform": True}
        signature.write_text(json.dumps(json.loads(signature.read_text()) | marks))
    return folder


def test_scoring_names_the_extra(tensorflow_model, tmp_path):
    with pytest.raises(InputError, match=NEEDS_TFX):
        Predictor(tensorflow_model)
    with pytest.raises(InputError, match=NEEDS_TFX):
        predict(tensorflow_model, tmp_path / "data", tmp_path / "out.csv")
    with pytest.raises(InputError, match=NEEDS_TFX):
        Follower(lambda: in_folder(tensorflow_model), None, TableSources())


def test_a_gate_names_the_extra_for_its_baseline(tensorflow_model, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(evaluator, "open_model", lambda *_: open_model(tensorflow_model, None))
    config = configure(tmp_path, None, trainer={"trees": 3}, **GATED)
    status, stopped, notes = outcome(capfd, "run", config, "--json")
    assert status == 2 and NEEDS_TFX in stopped["evaluation"]["baseline_fault"]
    assert NEEDS_TFX in notes


def test_streaming_on_dask_names_the_extra(make_table, write_examples, train, monkeypatch):
    monkeypatch.setattr(Parallelism, "is_dask", True)
    with pytest.raises(InputError, match="needs fullcount's `dask` extra"):
        train(write_examples({"train": make_table(100)}), method="streaming")


def test_a_version_pins_the_core_as_it_is_installed(summary):
    text = Path(summary["pushed"], "requirements.txt").read_text()
    pins = dict(line.partition(";")[0].split("==") for line in text.splitlines()[1:])
    assert all(pins[name] == metadata.version(name) for name in ("numba", "pyarrow", "starlette"))
    assert any(name.startswith("fastavro[") for name in pins)
    assert not pins.keys() & {"pytest", "tfx", "apache-beam"} and NEEDS_TFX not in text


@pytest.mark.parametrize("tensorflow_model", ["transform graph"], indirect=True)
def test_a_version_says_when_it_needs_the_extra(tensorflow_model, tmp_path):
    version = publish(tensorflow_model, tmp_path / "pushed", None)
    assert NEEDS_TFX in (version / "requirements.txt").read_text()
