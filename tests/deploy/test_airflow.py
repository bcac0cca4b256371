"""The compiled DAG on real Airflows, each in an environment of its own, with a real MariaDB."""

import getpass
import json
import os
import secrets
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pandas as pd
import pymysql
import pytest

from tests.deploy import support
from tests.deploy.support import NODES, call, flights_config, fullcount, service, wait_for

pytestmark = pytest.mark.services

PASSWORD = f'{secrets.token_hex(8)} "$é'
# The first attempt at Transform dies without a word.
DIES_ONCE = """
import os
if not os.path.exists({marker!r}):
    open({marker!r}, "w").close()
    os.kill(os.getpid(), 9)
"""


@pytest.fixture(scope="module")
def metadata(tmp_path_factory):
    """The `metadata` section for a MariaDB server that is started here."""
    folder, port = tmp_path_factory.mktemp("mariadb"), support.free_port()
    common = ["--no-defaults", f"--datadir={folder}/data", f"--user={getpass.getuser()}"]
    call("mariadb-install-db", *common, "--skip-test-db", "--force")
    (folder / "init.sql").write_text(
        f"SET NAMES utf8mb4;\nCREATE USER 'tfx'@'127.0.0.1' IDENTIFIED BY '{PASSWORD}';\n"
        "GRANT ALL ON lineage.* TO 'tfx'@'127.0.0.1';\n"
    )
    server = [shutil.which("mariadbd") or "/usr/sbin/mariadbd", *common, "--skip-name-resolve"]
    server += ["--bind-address=127.0.0.1", f"--port={port}", f"--socket={folder}/socket"]
    with (
        service([*server, f"--init-file={folder}/init.sql"], folder / "log"),
        pytest.MonkeyPatch.context() as patch,
    ):
        wait_for(lambda: "ready for connections" in (folder / "log").read_text())
        patch.setenv("LINEAGE_PASSWORD", PASSWORD)
        yield {
            "host": "localhost",
            "port": port,
            "database": "lineage",
            "user": "tfx",
            "password_env": "LINEAGE_PASSWORD",
        }


class Airflow:
    def __init__(self, environment, home):
        self.home, self.port = home, support.free_port()
        self.command = support.tool_environment(environment) / "airflow"
        settings = {
            "CORE__LOAD_EXAMPLES": "false",
            "CORE__DAGS_ARE_PAUSED_AT_CREATION": "false",
            "CORE__PARALLELISM": "1",
            "API__BASE_URL": f"http://127.0.0.1:{self.port}",
            "API_AUTH__JWT_SECRET": secrets.token_hex(32),
            "USAGE_DATA_COLLECTION__ENABLED": "false",
        }
        self.variables = {
            **support.without_our_packages(),
            **{f"AIRFLOW__{key}": value for key, value in settings.items()},
            "AIRFLOW_HOME": str(home),
            "PATH": f"{self.command.parent}:{os.environ['PATH']}",
            "SCARF_ANALYTICS": "false",
            "DO_NOT_TRACK": "1",
        }
        self("db", "migrate")

    def __call__(self, *args, **options):
        return call(self.command, *args, env=self.variables, cwd=self.home, **options)

    def add(self, config, name, *flags):
        to = self.home / "dags" / f"{name}.py"
        fullcount("compile", config, "--target=airflow", "--to", to, *flags)

    def start(self, *args):
        log = self.home / f"{args[0]}.log"
        return service([self.command, *args], log, env=self.variables, cwd=self.home)

    def query(self, statement, *values):
        with closing(sqlite3.connect(self.home / "airflow.db", timeout=60)) as database:
            return database.execute(statement, values).fetchall()

    def tasks(self, dag):
        """Each task's state and attempts, once the DAG's run has ended."""
        ended = "SELECT 1 FROM dag_run WHERE dag_id = ? AND state IN ('success', 'failed')"
        wait_for(lambda: self.query(ended, dag), 1200, pause=2)
        columns = "SELECT task_id, state, try_number FROM task_instance WHERE dag_id = ?"
        return {task: (state, tries) for task, state, tries in self.query(columns, dag)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("airflow") / "{{ 1 + 1 }} $HOME 'é'"


@pytest.fixture(scope="module")
def airflow(folder, metadata, store):
    """A scheduler that has been asked to run a sound pipeline, a faulty one and one in a store."""
    judged = {"evaluation": {"gate": {"auc": {"min": 0.5}}}, "push": {"to": "serving"}}
    sound = flights_config(folder / "sound", metadata=metadata, **judged)
    with sound.with_suffix(".py").open("a") as module:
        module.write(DIES_ONCE.format(marker=str(folder / "died")))
    short = {"path": str(support.SAMPLE), "expected_rows": 7}
    faulty = flights_config(folder / "faulty", name="faulty", input=short, metadata=metadata)
    (folder.parent / "home").mkdir()
    airflow = Airflow("airflow3", folder.parent / "home")
    airflow.variables |= store.variables()
    places = {"output": "s3://data/airflow", "push": {"to": "s3://data/airflow/serving"}}
    rows = store.upload([support.SAMPLE], "airflow-input")
    stored = flights_config(folder / "stored", rows, name="stored", **judged | places)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in store.variables().items():
            patch.setenv(name, value)
        airflow.add(stored, "stored")
    airflow.add(sound, "sound", "--workers=1", "--memory=3GB")
    airflow.add(faulty, "faulty", "--retries=0")
    airflow("dags", "reserialize")
    for dag in ("flights", "faulty", "stored"):
        airflow("dags", "trigger", dag, "--run-id=first")
    with airflow.start("api-server", "--host=127.0.0.1", f"--port={airflow.port}", "--workers=1"):
        wait_for(lambda: support.is_listening(airflow.port), 300)
        with airflow.start("scheduler", "--skip-serve-logs"):
            yield airflow


def test_airflow_3_trains_a_model_and_retries_a_killed_task(airflow, folder):
    nodes = [*NODES, "Evaluator", "EvaluationGate", "Pusher"]
    assert airflow.tasks("flights") == {n: ("success", 1 + (n == "Transform")) for n in nodes}
    assert (folder / "sound/serving/1/model.json").exists()
    config = folder / "sound" / "flights.yaml"
    lineage = json.loads(fullcount("lineage", config, "--json").stdout)
    trainer = lineage["components"]["Trainer"]
    assert lineage["run_id"] == "flights.first"
    assert (trainer["rows_in"], trainer["rows_out"]) == support.trainer_counts()
    assert lineage["settings"]["Trainer"]["memory"] == 3 * 10**9
    fullcount("predict", config, support.SAMPLE, "--to", folder / "scored.csv")
    assert len(pd.read_csv(folder / "scored.csv")) == trainer["rows_in"]


def test_tasks_need_no_shared_folder_with_a_store(airflow, folder, store):
    assert {state for state, _ in airflow.tasks("stored").values()} == {"success"}
    config = folder / "stored" / "flights.yaml"
    (summary,) = json.loads(fullcount("runs", config, "--json", env=store.environment()).stdout)
    trainer = summary["components"]["Trainer"]
    assert (summary["run_id"], summary["status"]) == ("stored.first", "complete")
    assert (trainer["rows_in"], trainer["rows_out"]) == support.trainer_counts()
    assert "1/version.json" in store.names("s3://data/airflow/serving")
    assert {path.name for path in config.parent.iterdir()} <= {"flights.py", "flights.yaml"}
    for path in (airflow.home / "dags" / "stored.py", *airflow.home.glob("logs/**/*.log")):
        assert store.secret not in path.read_text() and store.key not in path.read_text()


def test_a_failed_node_fails_its_task(airflow):
    states = {task: state for task, (state, _) in airflow.tasks("faulty").items()}
    assert states == dict.fromkeys(NODES, "upstream_failed") | {"ExampleGen": "failed"}
    (log,) = airflow.home.glob("logs/dag_id=faulty/*/task_id=ExampleGen/*")
    assert "`expected_rows` is 7" in log.read_text()


def test_lineage_is_in_mariadb_and_the_password_is_nowhere(airflow, folder, metadata):
    airflow.tasks("flights")
    login = {key: metadata[key] for key in ("port", "database", "user")}
    with pymysql.connect(host="127.0.0.1", password=PASSWORD.encode(), **login) as server:
        cursor = server.cursor()
        cursor.execute(
            "SELECT uri FROM Artifact JOIN Type ON Type.id = type_id "
            "JOIN Event ON artifact_id = Artifact.id WHERE Type.name = 'Model' AND Event.type = 4"
        )
        ((model,),) = cursor.fetchall()
    model = Path(model.encode("cp1252").decode())  # ML Metadata sends UTF-8 as Latin-1.
    assert model.is_relative_to(folder / "sound") and any(model.iterdir())
    assert not list(folder.rglob("metadata.sqlite"))
    config = folder / "sound" / "flights.yaml"
    verbose = fullcount("run", config, "--until=ExampleGen", "--no-cache", "--verbose")
    secret = PASSWORD.split()[0]
    assert secret not in verbose.stdout + verbose.stderr
    for path in folder.parent.rglob("*"):
        assert not path.is_file() or secret.encode() not in path.read_bytes(), path


def test_a_refused_login_is_a_short_message(metadata, tmp_path):
    config = flights_config(tmp_path, metadata=metadata)
    wrong = {**os.environ, "LINEAGE_PASSWORD": "hunter2"}
    message = fullcount("run", config, status=2, env=wrong).stderr
    assert "refused the login of 'tfx'" in message and "hunter2" not in message
    assert len(message.splitlines()) == 1


def test_airflow_2_runs_the_same_file(tmp_path):
    """A script stands in for the pipeline's Python here, and notes what it is asked."""
    recorder, calls = tmp_path / "python", tmp_path / "calls"
    recorder.write_text(
        f"#!{sys.executable}\nimport sys\nprint(sys.argv[-2], file=open({str(calls)!r}, 'a'))\n"
    )
    recorder.chmod(0o755)
    airflow = Airflow("airflow2", tmp_path)
    airflow.add(flights_config(tmp_path / "job"), "job", "--python", recorder, "--schedule=@daily")
    airflow("dags", "test", "flights")
    assert {state for state, _ in airflow.tasks("flights").values()} == {"success"}
    asked = [line.removeprefix("--only=") for line in calls.read_text().split()]
    assert sorted(asked) == sorted(NODES) and asked.index("Transform") < asked.index("Trainer")
