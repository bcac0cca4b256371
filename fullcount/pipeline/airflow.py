"""Writes an Airflow DAG file whose tasks each run one node in the pipeline's own environment."""

from collections.abc import Sequence
from pprint import pformat
from string import Template

from fullcount.pipeline.config import Config
from fullcount.pipeline.graph import graph_of, upstream_of

# Not BashOperator: Jinja and then a shell would both interpret the paths and the run's name.
_DAG_FILE = Template('''\
"""An Airflow DAG written by `fullcount compile` (format 1). Compile again instead of editing it."""

import hashlib
import os
import re
import subprocess
import tempfile
from datetime import datetime, timedelta, timezone

try:
    from airflow.sdk import DAG, BaseOperator
except ImportError:  # Airflow 2
    from airflow.models import DAG, BaseOperator

NAME = $name
COMMAND = $command
PYTHONPATH = $python_path
UPSTREAM = $upstream


def run_id_for(airflow_run_id):
    """The same for every task and retry of a DAG run, and unlike any other pipeline's."""
    run_id = f"{NAME}.{airflow_run_id}"
    plain = re.sub(r"[^A-Za-z0-9_.:+-]", "_", run_id)[:180]
    if plain != run_id:
        plain += "-" + hashlib.sha256(run_id.encode()).hexdigest()[:12]
    return plain


class ComponentOperator(BaseOperator):
    """Runs the component that the task is named after."""

    _process = None

    def execute(self, context):
        command = [*COMMAND, f"--only={self.task_id}", f"--run-id={run_id_for(context['run_id'])}"]
        environment = {**os.environ, "PYTHONPATH": PYTHONPATH}  # Airflow's packages stay out.
        environment.pop("PYTHONHOME", None)
        self.log.info("Running %s", command)
        with tempfile.TemporaryDirectory() as folder:
            self._process = subprocess.Popen(
                command,
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
            try:
                for line in self._process.stdout:
                    self.log.info("%s", line.rstrip())
                status = self._process.wait()
            finally:
                self.on_kill()
        if status:
            raise RuntimeError(f"{self.task_id} ended with status {status}: see the lines above.")

    def on_kill(self):
        if self._process is not None:
            self._process.terminate()
            self._process.wait()


with DAG(
    NAME,
    schedule=$schedule,
    start_date=datetime(2020, 1, 1, tzinfo=timezone.utc),
    catchup=False,
    max_active_runs=1,
    default_args={"retries": $retries, "retry_delay": timedelta(seconds=30)},
) as dag:
    tasks = {name: ComponentOperator(task_id=name) for name in UPSTREAM}
    for name, upstream in UPSTREAM.items():
        tasks[name].set_upstream([tasks[other] for other in upstream])
''')


def airflow_dag(
    config: Config, command: Sequence[str], python_path: str, retries: int, schedule: str | None
) -> str:
    """`command` runs the whole config. Each task adds its node and its run's ID."""
    values = {
        "name": config.name,
        "command": list(command),
        "python_path": python_path,
        "upstream": upstream_of(graph_of(config)),
        "retries": retries,
        "schedule": schedule,
    }
    return _DAG_FILE.substitute(
        {key: pformat(value, sort_dicts=False) for key, value in values.items()}
    )
