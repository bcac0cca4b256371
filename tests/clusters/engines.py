"""Flink, a standalone Spark and Dask, each with a master and two workers of one slot."""

import json
import re
import shutil
import urllib.request
from contextlib import ExitStack, contextmanager, suppress

from tests.clusters.install import FLINK_HOME, KERNELS, SPARK_HOME, job_server, python_with
from tests.deploy.stored_jobs import Machine
from tests.deploy.support import wait_for

# With these, a JVM starts in about half the time.
_QUICK_JAVA = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData"
_FOR_COMMANDS = {"JAVA_TOOL_OPTIONS": _QUICK_JAVA, "SPARK_HOME": str(SPARK_HOME)}


class Engine:
    """`beam_args` are all that a user gives, but for a job server that is not Beam's own build."""

    python = python_with("beam")

    def __init__(self, network, store, stack):
        self.network, self._stack, home = network, stack, network.hosts["master"].home
        self._environment = store.environment() | {
            "JAVA_TOOL_OPTIONS": f"{_QUICK_JAVA} -Djava.io.tmpdir={home}",
            "NUMBA_CACHE_DIR": f"{home}/kernels",
            **self._variables(home),
        }
        for host in (network.hosts["master"], *network.workers):
            stack.callback(host.kill_all)
        for host in network.workers:
            shutil.copytree(KERNELS, host.folder / "kernels", dirs_exist_ok=True)
        self._start(network.hosts["master"], self._master())
        self.restart_workers()

    def _start(self, host, command, **variables):
        name = type(self).__name__.lower()
        self._stack.enter_context(host.service(name, command, self._environment | variables))

    def restart_workers(self, hosts=None, **variables):
        """Ends whatever runs on those hosts, and waits until the master lists their new workers."""
        hosts, before = hosts or self.network.workers, self._known_workers()
        for host in hosts:
            host.kill_all()
            self._start(host, self._worker(host), **variables)
        wait_for(lambda: len(self._known_workers() - before) == len(hosts), 180)
        wait_for(lambda: len(self._known_workers()) == len(self.network.workers), 180)

    def _known_workers(self):
        with suppress(OSError):
            return set(self._workers())
        return set()

    def _variables(self, home):
        return {}


class Flink(Engine):
    beam_args = (
        "--runner=FlinkRunner",
        "--flink_master=master:8081",
        f"--flink_job_server_jar={job_server('flink')}",
    )

    def _variables(self, home):
        return {"FLINK_LOG_DIR": str(home), "FLINK_PID_DIR": str(home)}

    def _command(self, role, *settings):
        settings += ("jobmanager.rpc.address=master", f"{role}.bind-host=0.0.0.0")
        flags = (word for setting in settings for word in ("-D", setting))
        return ["bash", FLINK_HOME / "bin" / f"{role}.sh", "start-foreground", *flags]

    def _master(self):
        return self._command("jobmanager", "rest.address=master", "rest.bind-address=master")

    def _worker(self, host):
        return self._command("taskmanager", f"taskmanager.host={host.name}")

    def _workers(self):
        return (found["id"] for found in _read("master:8081/taskmanagers")["taskmanagers"])

    def jobs(self):
        return len(_read("master:8081/jobs")["jobs"])


class Spark(Engine):
    beam_args = (
        "--runner=SparkRunner",
        "--spark_master_url=spark://master:7077",
        f"--spark_job_server_jar={job_server('spark')}",
    )
    _CLASS = ("bash", SPARK_HOME / "bin" / "spark-class")

    def _variables(self, home):
        return {"SPARK_HOME": str(SPARK_HOME), "SPARK_WORKER_DIR": f"{home}/spark"}

    def _master(self):
        return [*self._CLASS, "org.apache.spark.deploy.master.Master"]

    def _worker(self, host):
        worker = "org.apache.spark.deploy.worker.Worker"
        return [*self._CLASS, worker, "--cores", 1, "spark://master:7077"]

    def _workers(self):
        listed = _read("master:8080/json/")["workers"]
        return (found["id"] for found in listed if found["state"] == "ALIVE")

    def jobs(self):
        return sum(len(_read("master:8080/json/")[key]) for key in ("activeapps", "completedapps"))


class Dask(Engine):
    python = python_with("dask")
    beam_args = ("--runner=DaskRunner", "--dask_client_address=tcp://master:8786")

    def _master(self):
        return [self.python, "-m", "dask", "scheduler"]

    def _worker(self, host):
        flags = "--nthreads=1", "--memory-limit=0", "--no-dashboard"
        return [self.python, "-m", "dask", "worker", "tcp://master:8786", *flags]

    def _workers(self):
        """Its JSON page fails now and then."""
        with urllib.request.urlopen("http://master:8787/info/main/workers.html") as page:
            return re.findall(r"tcp://[\d.]+:\d{5}", page.read().decode())


ENGINES = {"flink": Flink, "spark": Spark, "dask": Dask}


def _read(page):
    with urllib.request.urlopen(f"http://{page}", timeout=30) as answer:
        return json.load(answer)


@contextmanager
def engine(name, network, store):
    with ExitStack() as stack:
        yield ENGINES[name](network, store, stack)


def machine(store, folder, python):
    """A machine for commands, which knows nothing of the others."""
    made = Machine(store, folder, python=python)
    made.environment |= _FOR_COMMANDS
    return made
