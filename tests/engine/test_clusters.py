"""What the command and a worker do when a cluster is slow to start, fails or repeats itself."""

import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest

from fullcount import InputError, Parallelism
from fullcount.engine import Receipt, Unit, run_units, versions
from fullcount.engine.clusters import jobs, probe
from fullcount.engine.clusters.cluster import Cluster, JobFailed
from fullcount.errors import WorkerDied
from fullcount.storage import locations, mirror, objects
from fullcount.storage.client import StoreUnavailable
from fullcount.storage.files import atomic_path
from fullcount.storage.paths import Url

UNITS = [Unit(str(number), "rows", 10) for number in range(3)]
# A unit's function is pickled, and so finds what a test has arranged here.
HOOKS = {}


class Scripted(Cluster):
    """Its workers are `script(call, numbers)`."""

    hosts = None

    def __init__(self):
        self.jobs = []

    def script(self, call, numbers):
        for number in numbers:
            call(number)

    def slots(self):
        return self.hosts

    def _submit(self, call, numbers):
        self.jobs.append(list(numbers))
        self.script(call, numbers)
        return SimpleNamespace(wait_until_finish=lambda *_: "DONE")


@pytest.fixture
def cluster(monkeypatch):
    HOOKS.clear()
    scripted = Scripted()
    for module in jobs, probe:
        monkeypatch.setattr(module, "cluster_of", lambda _: scripted)
    return scripted


@pytest.fixture
def url():
    return Url(f"memory://{uuid.uuid4().hex}/work")


def write(unit, folder):
    with atomic_path(folder / unit.key) as path:
        path.write_text(unit.key)
    HOOKS.pop(unit.key, bool)()
    return Receipt(unit.key, value=folder / unit.key)


def run(place, local_below="0", units=UNITS):
    args = ["--runner=SparkRunner", *[f"--fullcount_local_below={local_below}"] * bool(local_below)]
    work = partial(write, folder=(folder := mirror.mirrored(place)))
    receipts = run_units(work, units, Parallelism(beam_args=args), folder, label="Test")
    assert [receipt.value.read_text() for receipt in receipts] == [unit.key for unit in units]


@pytest.mark.parametrize("is_stored", [False, True])
def test_only_a_large_job_goes_to_the_cluster(cluster, url, tmp_path, caplog, is_stored):
    place = url if is_stored else tmp_path
    run(place, "31")
    run(place, None, [Unit("0", "rows", 15 * 10**6)])
    assert not cluster.jobs and "less than 16 MB is quicker on this machine" in caplog.text
    run(place, "30")
    run(place, None, [Unit("0", "rows", 10), Unit("1", "rows", 16 * 10**6)])
    assert cluster.jobs == [[0, 1, 2], [1, 0]]


def test_a_size_that_is_none_is_refused():
    with pytest.raises(InputError, match="--fullcount_local_below must be a size"):
        Parallelism(beam_args=["--fullcount_local_below=lots"])


def test_failed_jobs_are_followed_by_others_while_they_get_somewhere(cluster, url):
    def one_and_fail(call, numbers):
        call(numbers[0])
        raise RuntimeError("Executor lost")

    cluster.script = one_and_fail
    run(url)
    assert cluster.jobs == [[0, 1, 2], [1, 2], [2]]
    cluster.script, cluster.jobs = lambda *_: 1 / 0, []
    with pytest.raises(WorkerDied, match=r"3 of 3 work units not done. ZeroDivisionError: divi"):
        run(url)
    assert len(cluster.jobs) == 2


def test_a_worker_that_cannot_reach_the_store_does_not_stop_the_job(cluster, url):
    def fail():
        raise StoreUnavailable("s3://rows cannot be read.")

    HOOKS["1"] = fail
    run(url)
    assert cluster.jobs == [[0, 1, 2], [1, 2]]


def test_a_unit_that_one_process_is_given_twice_at_once_runs_once(cluster, url):
    started, runs = threading.Event(), []

    def twice(call, numbers):
        with ThreadPoolExecutor() as pool:
            first = pool.submit(call, 0)
            started.wait()
            HOOKS["0"] = partial(runs.append, "second")
            for number in numbers:
                call(number)
            first.result()

    def slowly():
        started.set()
        threading.Event().wait(0.2)

    cluster.script, HOOKS["0"] = twice, slowly
    run(url)
    assert not runs


@pytest.mark.parametrize("fails", [False, True])
def test_a_worker_that_outlasts_its_run_leaves_nothing(cluster, url, fails):
    def meanwhile():
        locations.discard([url])
        assert not fails

    def late(call, numbers):
        HOOKS["0"] = meanwhile
        call(0)
        assert not objects.find(url)
        raise KeyboardInterrupt

    cluster.script = late
    with pytest.raises(KeyboardInterrupt):
        run(url)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"pyarrow": "0.1"}, "pyarrow .* instead of 0.1. Install"),
        ({"python": "2.7.18"}, r"python 3\.\d+ instead of 2.7\. Install"),
        ({"python": f"{versions.library_versions()['python']}0", "other": "1"}, None),
    ],
)
def test_a_worker_with_other_versions_does_no_work(cluster, url, monkeypatch, changed, message):
    stated = versions.library_versions() | changed
    monkeypatch.setattr("fullcount.engine.clusters.cluster.library_versions", lambda: stated)
    if message is None:
        return run(url)
    with pytest.raises(
        WorkerDied, match=rf"3 of 3 work units not done. Worker .*: It has {message}"
    ):
        run(url)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "Pipeline 7 failed: java.lang.RuntimeException: Error from SDK harness: Traceback\n"
            "  raise UnfitWorker(message)\n"
            "a.UnfitWorker: Worker b: It is old. [while running 'Map']\n\tat org.apache.Task.run",
            "Worker b: It is old.",
        ),
        ("Traceback\n  call()\nImportError: no numba\n\tat org.apache", "ImportError: no numba."),
        ("x" * 10**5, f"RuntimeError: {'x' * 386}."),
    ],
    ids=["ours", "python", "long"],
)
def test_a_runners_stack_trace_becomes_its_cause(text, cause):
    assert str(JobFailed.after(RuntimeError(text))) == cause


@pytest.mark.parametrize("is_stored", [False, True])
def test_check_counts_the_hosts_that_answer(cluster, url, tmp_path, monkeypatch, caplog, is_stored):
    monkeypatch.setattr(probe, "_WAIT_SECONDS", 0)
    monkeypatch.setattr("socket.gethostname", lambda: "near")
    monkeypatch.setattr("socket.getfqdn", lambda: "near.example")
    spark, output = Parallelism(beam_args=["--runner=SparkRunner"]), url if is_stored else tmp_path
    cluster.hosts = {"near": 2, "busy": 0}
    assert probe.check_workers(spark, output) == "'near' can work for SparkRunner"
    assert "'busy' had no free slots" in caplog.text
    cluster.hosts = {"near": 2, "far": 1}
    with pytest.raises(InputError, match=r"only 1 of its 2 hosts answered, and not 'far'\."):
        probe.check_workers(spark, output)
    assert cluster.jobs == [[0, 1], [0, 1, 2]]
    assert not objects.find(url) and not any(path.is_file() for path in tmp_path.rglob("*"))
