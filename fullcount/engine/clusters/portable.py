"""Flink and Spark, which take Beam's jobs through a job server that runs beside the command."""

import json
import os
import re
import socket
import subprocess
import sysconfig
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from apache_beam.options.pipeline_options import FlinkRunnerOptions, PipelineOptions
from apache_beam.runners.portability.flink_runner import FlinkJarJobServer, FlinkRunner
from apache_beam.runners.portability.spark_runner import SparkJarJobServer

from fullcount.engine.clusters import worker
from fullcount.engine.clusters.queued import QueuedCluster
from fullcount.engine.parallelism import Parallelism
from fullcount.errors import InputError, listing
from fullcount.storage.files import work_area

_ANSWER_SECONDS = 10
_SPARK_PAGE_PORT = 8080
_SPARK_SERVER = "org.apache.beam.runners.spark.SparkJobServerDriver"
# With any of these, the user has said how workers start.
_ENVIRONMENT_FLAGS = ("environment_type", "environment_config", "sdk_container_image")
# Ends the server when its standard input closes, which it does however its parent ends.
_WHILE_PARENT_LIVES = 'exec 3<&0; (read -r _ <&3; kill -- -$$) & exec "$@"'


class PortableCluster(QueuedCluster):
    """A job server that the user runs, or the base of the engines for which we start one."""

    REMEDIES: Sequence[tuple[str, str]] = (
        (
            "No such file or directory",
            "Install fullcount at the same path on every worker, or give "
            f"--environment_options=process_command= the path of {worker.PROGRAM} there.",
        ),
        ("Process died", f"See fullcount-*/{worker.LOG_NAME} in the workers' TMPDIR."),
    )

    def _args_for(self, tasks: int) -> list[str]:
        flag, slots = self._parallelism.flag, self.slots() or {}
        # Beam's defaults are one Python process on each worker, and a new one for each task.
        args = [f"--sdk_worker_parallelism={max([1, *slots.values()])}"]
        args += ["--environment_cache_millis=60000", "--sdk_location=container"]
        args.append("--experiments=disable_logging_submission_environment")  # It calls pip.
        if not any(map(flag, _ENVIRONMENT_FLAGS)):
            args.append("--environment_type=PROCESS")
            if not flag("environment_options"):
                program = Path(sysconfig.get_path("scripts"), worker.PROGRAM)
                args.append(f"--environment_options=process_command={program}")
        return [*args, *self._args]

    def _server_args(self, uber_jar_flag: str) -> list[str]:
        """Beam would start a job server too, but leave it running if the command is killed."""
        if self._parallelism.flag("job_endpoint") or uber_jar_flag in self._args:
            return []
        return [f"--job_endpoint={self._endpoint}"]

    @cached_property
    def _endpoint(self) -> str:
        folder = self._stack.enter_context(work_area())
        try:
            command, endpoint = self._job_server([f"--artifacts_dir={folder}"])
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(f"Beam's job server cannot be had: {error}") from None
        self._stack.enter_context(_serving(command, endpoint, folder / "log"))
        return endpoint

    def _job_server(self, args: Sequence[str]) -> tuple[list[Any], str]:
        """Its command and its endpoint. Beam downloads the jar, unless a flag names one."""
        raise NotImplementedError


class FlinkCluster(PortableCluster):
    def __init__(self, parallelism: Parallelism, stack: ExitStack) -> None:
        super().__init__(parallelism, stack)
        self._url = FlinkRunner.add_http_scheme(parallelism.flag("flink_master") or "[auto]")
        # "[auto]" and "[local]" run Flink inside the job server.
        self._has_page = self._url.startswith("http")
        if not self._has_page:
            return
        # The job server must be of the cluster's version, and Beam assumes the newest.
        version = ".".join(self._ask("config")["flink-version"].split(".")[:2])
        if version in (known := FlinkRunnerOptions.PUBLISHED_FLINK_VERSIONS):
            self._args.insert(0, f"--flink_version={version}")
        elif not any(map(parallelism.flag, ("flink_job_server_jar", "job_endpoint"))):
            raise InputError(
                f"{self._url} is Flink {version}, and this apache-beam runs on {listing(known)}. "
                "Install one that runs on it."
            )

    def slots(self) -> Mapping[str, int] | None:
        if not self._has_page:
            return None
        free = Counter[str]()
        for manager in self._ask("taskmanagers")["taskmanagers"]:
            free[str(urlsplit(manager["path"]).hostname)] += manager["freeSlots"]
        return free

    def _ask(self, page: str) -> Any:
        try:
            return _read_json(f"{self._url.rstrip('/')}/{page}")
        except (OSError, ValueError) as error:
            raise InputError(
                f"Flink does not answer at {self._url}: {error}. Give --flink_master the address "
                "of its web page."
            ) from None

    def _tasks(self, slots: int) -> int:
        """No more than can run, since Flink starts Python anew for each task."""
        listed = self._has_page and self._ask("overview")["slots-total"]
        return int(
            self._parallelism.flag("parallelism") or listed or self._parallelism.worker_count
        )

    def _args_for(self, tasks: int) -> list[str]:
        return [
            # Flink's defaults are one task, and to wait until all tasks can run at once.
            f"--parallelism={tasks}",
            "--execution_mode_for_batch=BATCH_FORCED",
            *self._server_args("--flink_submit_uber_jar"),
            *super()._args_for(tasks),
        ]

    def _job_server(self, args: Sequence[str]) -> tuple[list[Any], str]:
        flags = [*args, *self._args, f"--flink_master={self._url}"]
        return FlinkJarJobServer(PipelineOptions(flags)).subprocess_cmd_and_endpoint()


class SparkCluster(PortableCluster):
    REMEDIES = (
        *PortableCluster.REMEDIES,
        ("InvalidClassException", "Set SPARK_HOME to a Spark of exactly the cluster's version."),
    )

    def __init__(self, parallelism: Parallelism, stack: ExitStack) -> None:
        super().__init__(parallelism, stack)
        url = parallelism.flag("spark_master_url") or ""
        # Any other kind of master, or a list of them, is left to Spark.
        match = re.fullmatch(r"spark://([^,:]+):(\d+)", url)
        self._host = match and match[1]
        try:
            if match:
                socket.create_connection((match[1], int(match[2])), _ANSWER_SECONDS).close()
        except OSError as error:
            raise InputError(
                f"Spark does not answer at {url}: {error}. Check --spark_master_url."
            ) from None

    def slots(self) -> Mapping[str, int] | None:
        """Only the master's web page lists the workers, and it may be on another port."""
        free = Counter[str]()
        with suppress(OSError, ValueError, KeyError):
            page = self._host and _read_json(f"http://{self._host}:{_SPARK_PAGE_PORT}/json/")
            for listed in (page or {})["workers"]:
                if listed["state"] == "ALIVE":
                    free[listed["host"]] += listed["coresfree"]
            return free
        return None

    def _args_for(self, tasks: int) -> list[str]:
        return [*self._server_args("--spark_submit_uber_jar"), *super()._args_for(tasks)]

    def _job_server(self, args: Sequence[str]) -> tuple[list[Any], str]:
        # Beam counts the cores before any executor has joined, and would make only two tasks.
        tasks = self._tasks(sum((self.slots() or {}).values()))
        # A task lasts for a whole run, and so may lose more workers than Spark expects.
        properties = f"spark.default.parallelism={tasks}", "spark.task.maxFailures=8"
        args = [*args, *(f"--job_server_jvm_properties=-D{p}" for p in properties)]
        server = SparkJarJobServer(PipelineOptions([*args, *self._args]))
        command, endpoint = server.subprocess_cmd_and_endpoint()
        # The server is Spark's driver, and the Spark in its jar fails on any other patch level.
        if home := os.environ.get("SPARK_HOME"):
            at = command.index("-jar")
            jars = [*sorted(Path(home).glob("jars/spark-*.jar")), command[at + 1]]
            command[at : at + 2] = ["-cp", os.pathsep.join(map(str, jars)), _SPARK_SERVER]
        return command, endpoint


def _read_json(url: str) -> Any:
    with urllib.request.urlopen(url, timeout=_ANSWER_SECONDS) as answer:
        return json.load(answer)


@contextmanager
def _serving(command: Sequence[Any], endpoint: str, log: Path) -> Iterator[None]:
    """Runs a server until the block ends, or this process does."""
    host, _, port = endpoint.rpartition(":")
    with log.open("w") as output:
        wrapped = ["sh", "-c", _WHILE_PARENT_LIVES, "sh", *map(str, command)]
        # The shell ends its whole process group, which must not be this process's.
        server = subprocess.Popen(
            wrapped, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
        )
    with server:
        while not _is_listening(host, int(port)):
            if server.poll() is not None:
                said = log.read_text(errors="replace").strip().partition("\n")[0]
                raise InputError(f"Beam's job server did not start: {said}. It needs Java.")
            time.sleep(0.1)
        yield


def _is_listening(host: str, port: int) -> bool:
    with suppress(OSError), closing(socket.create_connection((host, port))):
        return True
    return False
