"""Which libraries a run loads, and when."""

import json
import subprocess
import sys

import pytest

from tests.support import WITH_MODULE, write_project

# Only there could a run load them.
pytestmark = pytest.mark.tfx

RUN_FN = """
import pathlib

def run_fn(args):
    folder = pathlib.Path(args.serving_model_dir)
    folder.mkdir()
    (folder / "files").write_text(args.train_files[0])
"""
# Notes which thread first asks for each module while the preloader runs.
WATCHED = """
import json, sys, threading
from fullcount.cli import main

asked = {}

def note(event, arguments):
    if event == "import" and any(t.name == "fullcount-preload" for t in threading.enumerate()):
        side = "preload" if threading.current_thread().name == "fullcount-preload" else "steps"
        asked.setdefault(side, []).append(arguments[0])

sys.addaudithook(note)
assert main() == 0
print(json.dumps({"loaded": list(sys.modules), **asked}))
"""


def imports_of(*arguments):
    command = [sys.executable, "-c", WATCHED, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def packages(modules):
    return {module.partition(".")[0] for module in modules}


def test_the_steps_before_transform_load_neither_tensorflow_nor_tfx_nor_beam(tmp_path):
    imports = imports_of(
        "run", write_project(tmp_path, 100, **WITH_MODULE), "--until", "ExampleValidator"
    )
    assert packages(imports["loaded"]) & {"tensorflow", "tfx", "apache_beam"} == set()


def test_features_load_neither_tensorflow_nor_tfx_to_check_run_or_predict(tmp_path):
    sql = {"path": "data", "derive": {"each": "price / visits"}, "where": "price > 1"}
    config = write_project(tmp_path, 100, input=sql)
    scoring = ["predict", config, tmp_path / "data", "--to", tmp_path / "scores.csv"]
    for arguments in ["check", config], ["run", config], scoring:
        loaded = packages(imports_of(*arguments)["loaded"])
        assert loaded & {"tensorflow", "tfx", "apache_beam", "tensorflow_transform"} == set()


def test_a_run_without_a_users_code_loads_neither_pandas_nor_scikit_learn(tmp_path):
    loaded = packages(imports_of("run", write_project(tmp_path, 100))["loaded"])
    assert "xgboost" in loaded and loaded & {"pandas", "sklearn"} == set()


def test_tensorflow_loads_beside_the_early_steps_and_tfx_never_does(tmp_path):
    (tmp_path / "model.py").write_text(RUN_FN)
    trainer = {"label": "bought", "module_file": "model.py"}
    imports = imports_of("run", write_project(tmp_path, 100, trainer=trainer, **WITH_MODULE))
    assert "tensorflow" in imports["preload"]
    assert "tfx" not in packages(imports["loaded"])
    # Two threads that import the same package can deadlock.
    shared = packages(imports["preload"]) & packages(imports.get("steps", ()))
    assert shared - {"fullcount", *sys.stdlib_module_names} == set()
    (written,) = tmp_path.glob("out/Trainer/model/*/Format-Serving/files")
    assert written.read_text().endswith("/Split-train/*")
