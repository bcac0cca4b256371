"""What can be checked of deployment with no service running."""

import ast
import logging
import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from fullcount import InputError, Parallelism
from fullcount.cli import main
from fullcount.engine import Unit, run_units
from fullcount.pipeline.airflow import airflow_dag
from fullcount.pipeline.config import MetadataConfig
from fullcount.pipeline.config_file import load_config
from fullcount.pipeline.kubeflow_pod import pack, unpack
from tests.deploy.support import NODES, flights_config, free_port
from tests.support import needs_ml_metadata

SERVER = {"host": "127.0.0.1", "database": "lineage", "user": "tfx", "password_env": "SECRET"}


def definitions(source):
    """The DAG file's constants and functions, which need no Airflow."""
    tree = ast.parse(source)
    kinds = (ast.Import, ast.Assign, ast.FunctionDef)
    tree.body = [statement for statement in tree.body if isinstance(statement, kinds)]
    exec(compile(tree, "dag.py", "exec"), names := {})
    return names


def test_the_dag_imports_only_airflow_and_holds_no_password(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    config = flights_config(
        tmp_path, "s3://data/x", metadata=SERVER, validation={"stop_on": ["skew"]}
    )
    to = tmp_path / "dags" / "dag.py"
    assert main(["compile", str(config), "--target=airflow", f"--to={to}", "--workers=3"]) == 0
    source = to.read_text()
    assert not re.search(r"(import|from) (tfx|fullcount)|hunter2", source)
    names = definitions(source)
    assert set(names["UPSTREAM"]) == {*NODES, "ValidationGate"}
    assert names["COMMAND"][-3:] == ["run", str(config), "--workers=3"]


def test_any_text_stays_text_in_the_dag(tmp_path):
    config = load_config(flights_config(tmp_path))

    @given(st.lists(st.text(), max_size=3), st.text(), st.text(max_size=300))
    def check(command, python_path, run):
        names = definitions(airflow_dag(config, command, python_path, 0, python_path))
        assert (names["COMMAND"], names["PYTHONPATH"]) == (command, python_path)
        run_ids = {names["run_id_for"](run + ending) for ending in ("", " ", "_", "/")}
        assert len(run_ids) == 4
        assert all(re.fullmatch(r"\w[\w.:+-]{0,199}", name, re.ASCII) for name in run_ids)

    check()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--target=airflow", "--to=flights.py"], "one of the pipeline's own files"),
        (["--target=airflow", "--to=dag.yaml"], "ends in .py"),
        (["--target=airflow", "--to=dag.py", "--image=x"], "--image is only for --target kubeflow"),
        (["--target=airflow", "--to=dag.py", "--schedule=daily"], "must be a cron line"),
        (["--target=kubeflow", "--to=k.yaml", "--volume=/mnt"], "must look like data:/mnt/data"),
        (["--target=kubeflow", "--to=k.yaml"], "Drift cannot be checked on Kubeflow"),
    ],
)
def test_a_mistake_is_refused_and_nothing_is_written(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    config = flights_config(tmp_path, validation={"stop_on": ["drift"]})
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(["compile", str(config), *flags]) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_bundle_carries_the_modules_and_the_schema(tmp_path):
    file = flights_config(tmp_path / "job", validation={"schema": "schema.pbtxt"})
    file.with_name("schema.pbtxt").write_text("feature {}")
    file.with_name("helper.py").write_text("LIMIT = 15")
    file.with_name("private.py").write_text("TOKEN = 1")
    file.with_suffix(".py").write_text("import helper")
    bundle = pack(file, load_config(file))
    config = unpack(bundle, tmp_path / "pod", None)
    assert config.input.path == yaml.safe_load(file.read_text())["input"]["path"]
    assert config.validation.schema == str(tmp_path / "pod/validation/schema.pbtxt")
    assert config.transform.module_file == str(tmp_path / "pod/transform/flights.py")
    assert {p.name for p in (tmp_path / "pod/transform").iterdir()} == {"flights.py", "helper.py"}


@pytest.mark.tfx
def test_stock_components_stay_off_dask_and_ours_do_not(caplog):
    from apache_beam.options.pipeline_options import PipelineOptions

    args = Parallelism(beam_args=["--runner=DaskRunner"]).to_beam_args()
    assert PipelineOptions(args).get_all_options()["runner"] == "FnApiRunner"
    assert Parallelism().within(args).is_dask
    assert Parallelism(beam_args=["--runner=FnApiRunner"]).within(args).is_local
    assert "lose rows" not in caplog.text
    assert Parallelism().within(["--runner=DaskRunner"]).is_dask
    assert "lose rows" in caplog.text


@pytest.mark.tfx
def test_an_unknown_runner_is_the_users_mistake(tmp_path):
    parallelism = Parallelism(beam_args=["--runner=DuskRunner"])
    with pytest.raises(InputError, match="DuskRunner"):
        run_units(print, [Unit("0", "a", 1)], parallelism, tmp_path, label="Nothing")


@pytest.mark.parametrize(
    ("keys", "start"),
    [
        ({"user": "tfx"}, "user is for a MySQL server"),
        (SERVER | {"database": None}, "database is required"),
        (SERVER | {"database": "a; b"}, "database may hold only"),
        (SERVER | {"host": "mysql://tfx:hunter2@db"}, "host must be a bare name"),
        (SERVER | {"password_env": "hunter2!"}, "password_env must be the name"),
    ],
)
def test_metadata_keys_are_checked_without_quoting_them(keys, start):
    (problem,) = MetadataConfig(**keys).problems()
    assert problem.startswith(start) and "hunter2" not in problem


@needs_ml_metadata
def test_the_password_is_required_and_is_not_logged(tmp_path, monkeypatch, caplog):
    from fullcount.pipeline.mlmd import open_store

    metadata = MetadataConfig(**SERVER, port=free_port())
    monkeypatch.delenv("SECRET", raising=False)
    with pytest.raises(InputError, match="is not set"):
        open_store(metadata, tmp_path / "metadata.sqlite")
    monkeypatch.setenv("SECRET", 'hun"ter2')
    with caplog.at_level(logging.DEBUG), pytest.raises(InputError, match="refused") as raised:
        open_store(metadata, tmp_path / "metadata.sqlite")
    assert "ter2" not in caplog.text + str(raised.value)


def test_a_kubeflow_task_has_time_for_its_retries(tmp_path):
    flags = ["--target=kubeflow", f"--to={tmp_path}/k.yaml", "--retries=3"]
    assert main(["compile", str(flights_config(tmp_path)), *flags]) == 0
    tasks = yaml.safe_load((tmp_path / "k.yaml").read_text())["root"]["dag"]["tasks"]
    for policy in (task["retryPolicy"] for task in tasks.values()):
        assert policy["maxRetryCount"] == 3
        assert int(policy["backoffMaxDuration"].removesuffix("s")) > 7 * 86_400


def test_kubeflow_needs_a_pushed_model_for_a_baseline(tmp_path, capfd):
    from tests.evaluation.support import outcome
    from tests.features.support import configure

    flags = ["--target=kubeflow", "--to", tmp_path / "spec.yaml"]
    sections = {"evaluation": {"gate": {"auc": {"max_decrease": 0.1}}}}
    status, _, notes = outcome(capfd, "compile", configure(tmp_path, None, **sections), *flags)
    assert status == 2 and "the baseline is the last pushed model" in notes
    config = configure(tmp_path, None, push={"to": "/models/t"}, **sections)
    assert "goes with its pod" in outcome(capfd, "compile", config, *flags)[2]
    status, _, notes = outcome(capfd, "compile", config, *flags, "--volume=models:/models")
    assert status == 0 and "goes with its pod" not in notes
