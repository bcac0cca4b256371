"""The records of runs, and ML Metadata as it is written from them."""

import json
import subprocess
import sys

import pytest

from fullcount.cli import main
from fullcount.pipeline import history
from fullcount.pipeline.artifact import read_values
from fullcount.pipeline.config import MetadataConfig
from tests.compatibility.surface import printed
from tests.support import WITH_MODULE, write_config, write_project

mlmd = pytest.importorskip("fullcount.pipeline.mlmd")
EXTRAS = ["tfx", "tensorflow", "apache_beam", "ml_metadata", "distributed", "s3fs"]
# As in a plain `pip install .`, which brings neither of the last two.
CORE_ONLY = f"""
import sys
from importlib.machinery import PathFinder
find, absent = PathFinder.find_spec, {[*EXTRAS, "pandas", "polars"]}
PathFinder.find_spec = lambda name, *rest: None if name in absent else find(name, *rest)
from fullcount.cli import main
sys.exit(main(sys.argv[1:]))
"""


def in_the_core(*arguments, status=0):
    command = [sys.executable, "-c", CORE_ONLY, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done.stderr if status else done.stdout


@pytest.fixture
def config(tmp_path):
    return write_project(tmp_path, 400, evaluation={}, push={"to": "serving"})


def run(config, run_id, trees=5):
    trainer = {"label": "bought", "trees": trees}
    write_config(config.parent, evaluation={}, push={"to": "serving"}, trainer=trainer)
    return json.loads(printed("run", config, "--json", "--run-id", run_id))


def store_of(config):
    return mlmd.open_store(MetadataConfig(), config.parent / "out" / "metadata.sqlite")


def steps_in(store, run_id):
    context = store.get_context_by_type_and_name("pipeline_run", run_id)
    executions = sorted(store.get_executions_by_context(context.id), key=lambda e: e.id)
    return [execution.type.rpartition(".")[2] for execution in executions]


@pytest.mark.slow
def test_every_command_works_without_an_extra_and_ml_metadata_catches_up(config, tmp_path):
    first = json.loads(in_the_core("run", config, "--json", "--run-id", "a"))
    assert not (tmp_path / "out" / "metadata.sqlite").exists()
    for command, *flags in [
        ["check"],
        ["promote", "--run", "a"],
        ["predict", tmp_path / "data", "--to", tmp_path / "scores.csv", "--explain"],
        ["compare", "a", "a"],
        ["clean"],
    ]:
        assert in_the_core(command, config, *flags)

    second = run(config, "b", trees=6)
    assert json.loads(in_the_core("runs", config, "--json")) == [first, second]
    store = store_of(config)
    assert steps_in(store, "a") == steps_in(store, "b") == list(first["components"])
    (examples,) = [a for a in store.get_artifacts_by_type("Examples") if "ExampleGen" in a.uri]
    assert examples.uri == first["components"]["ExampleGen"]["artifacts"]["examples"]
    assert len(store.get_executions_by_type("fullcount.components.pusher.Promotion")) == 1
    models = {model.uri: model.id for model in store.get_artifacts_by_type("Model")}
    blessing = read_values(store.get_artifacts_by_type("ModelBlessing")[-1].custom_properties)
    assert [blessing["baseline_model_id"], blessing["current_model_id"]] == [
        models[summary["components"]["Trainer"]["artifacts"]["model"]]
        for summary in (first, second)
    ]


@pytest.mark.parametrize(
    ("sections", "place", "extra"),
    [
        (WITH_MODULE, "line 1: transform.module_file", "tfx"),
        ({"transform": {"graph": True}}, "line 1: transform.graph", "tfx"),
        ({"trainer": {"label": "y", "module_file": "modules/shop.py"}}, "trainer.module", "tfx"),
        ({"metadata": {"host": "localhost", "database": "d", "user": "u"}}, "metadata", "metadata"),
        ({"statistics": {"parallelism": {"beam_args": ["--runner=FnApiRunner"]}}}, "", "beam"),
        ({"output": "s3://bucket/out"}, "", "s3"),
    ],
)
@pytest.mark.slow
def test_what_needs_an_extra_names_it_before_any_work(tmp_path, sections, place, extra):
    config = write_project(tmp_path, 10, **sections)
    for command in ("check", "run") if extra == "s3" else ["run"]:
        message = in_the_core(command, config, status=2)
        assert place in message and f"pip install '.[{extra}]'" in message
    assert not (tmp_path / "out").exists()


def test_a_failure_of_ml_metadata_loses_no_run(config, monkeypatch, capfd):
    def unreachable(*_):
        raise RuntimeError("the server has gone away")

    with monkeypatch.context() as patch:
        patch.setattr(mlmd._Exporter, "_end", unreachable)
        summary = run(config, "a")
    assert "ML Metadata is not up to date: the server has gone away" in capfd.readouterr().err
    run(config, "b")
    run(config, "c")
    assert steps_in(store_of(config), "a") == list(summary["components"])
    assert len(store_of(config).get_executions()) == 3 * len(summary["components"])


def test_clean_marks_what_it_removed_in_ml_metadata(config):
    run(config, "a"), run(config, "b", trees=6), run(config, "c", trees=7)
    printed("clean", config)
    models = store_of(config).get_artifacts_by_type("Model")
    assert [model.State.Name(model.state) for model in models] == ["DELETED", "LIVE", "LIVE"]


def test_a_clock_that_is_behind_does_not_reorder_runs(config, monkeypatch):
    run(config, "a")
    monkeypatch.setattr(history.time, "time_ns", lambda: 10**18)
    run(config, "b", trees=6)
    assert [run["run_id"] for run in json.loads(printed("runs", config, "--json"))] == ["a", "b"]
    printed("promote", config, "--run", "a")
    assert "in use" in printed("runs", config).splitlines()[1]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-20], "is not a whole record of a run"),
        (lambda text: "[]", "is not a whole record of a run"),
        (lambda text: text.replace('"version": 1', '"version": 2', 1), "Upgrade fullcount"),
    ],
)
def test_a_damaged_record_is_named_and_comes_back_from_ml_metadata(config, capsys, damage, message):
    summary = run(config, "a")
    (file,) = config.parent.glob("out/runs/*")
    file.write_text(damage(file.read_text()))
    assert main(["runs", str(config)]) == 2
    assert str(file) in (error := capsys.readouterr().err) and message in error
    file.unlink()
    (restored,) = json.loads(printed("runs", config, "--json"))
    assert restored | {"started": summary["started"]} == summary


def test_two_pipelines_in_one_output_share_artifacts_but_not_runs(config, capsys):
    first = run(config, "a")
    write_config(config.parent, name="other")
    assert main(["run", str(config), "--run-id", "a"]) == 2
    assert "belongs to another pipeline" in capsys.readouterr().err
    assert json.loads(printed("run", config, "--json"))["components"]["Trainer"]["cached"]
    printed("clean", config, "--keep", 0)
    write_config(config.parent)
    assert json.loads(printed("runs", config, "--json")) == [first]
    printed("predict", config, config.parent / "data", "--to", config.parent / "scores.csv")
