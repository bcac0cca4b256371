"""One Beam job for a whole run, with threads in the place of the runner's tasks."""

import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import pytest

from fullcount import InputError, Parallelism
from fullcount.engine import Receipt, Unit, run_units
from fullcount.engine.clusters import jobs, work_queue
from fullcount.engine.clusters.queued import QueuedCluster
from fullcount.errors import WorkerDied
from fullcount.storage import mirror, objects
from fullcount.storage.paths import Url

ON_SPARK = Parallelism(beam_args=["--runner=SparkRunner", "--fullcount_local_below=0"])
# The units' function is pickled, and so finds these here.
RUNS, DEADLY, THREE_AT_ONCE = [], [], threading.Barrier(3, timeout=60)


class Death(BaseException):
    """Ends a task as a kill would, without a word to the command."""


class BeamJob:
    def __init__(self, call, numbers, slots):
        pool = ThreadPoolExecutor(slots)
        self.tasks = [pool.submit(call, number) for number in numbers]
        pool.shutdown(wait=False)

    @property
    def state(self):
        return "DONE" if all(task.done() for task in self.tasks) else "RUNNING"

    def wait_until_finish(self, milliseconds=None):
        for task in self.tasks:
            task.exception()
        return self.state


class Threads(QueuedCluster):
    def __init__(self, stack):
        super().__init__(ON_SPARK, stack)
        self.beam_jobs, self.tasks = [], 40

    def slots(self):
        return {"here": 3}

    def _tasks(self, slots):
        return self.tasks

    def _submit(self, call, numbers):
        self.beam_jobs.append(BeamJob(call, numbers, 3))
        return self.beam_jobs[-1]


@pytest.fixture(params=["folder", "store"])
def root(request, tmp_path):
    return tmp_path if request.param == "folder" else Url(f"memory://{uuid.uuid4().hex}/out")


@pytest.fixture
def cluster(monkeypatch, root):
    RUNS.clear(), DEADLY.clear()
    monkeypatch.setattr(work_queue, "_RENEWAL_SECONDS", 0.02)
    monkeypatch.setattr(work_queue, "_pause", lambda since: time.sleep(0.005))
    with ExitStack() as stack:
        threads = Threads(stack)
        monkeypatch.setattr(jobs, "cluster_of", lambda _: threads)
        yield threads
        threads._end_queue()
    assert all(beam_job.wait_until_finish() == "DONE" for beam_job in threads.beam_jobs)
    left = objects.find(root) if isinstance(root, Url) else map(str, root.rglob("*"))
    assert not [name for name in left if ".work/fullcount-" in name]


def work(unit, step):
    RUNS.append((step, unit.key))
    if step == "Meeting":
        THREE_AT_ONCE.wait()
    if unit.key in DEADLY:
        DEADLY.remove(unit.key)
        raise Death
    if step == "Failing" and unit.key == "1":
        raise InputError("rows.csv, line 7: too many cells.")
    time.sleep(0.01)
    return Receipt(unit.key, value=step)


def run(root, step, count):
    units, folder = [Unit(str(n), "rows.csv", n) for n in range(count)], mirror.mirrored(root)
    receipts = run_units(
        partial(work, step=step), units, ON_SPARK, folder / ".work" / step, label=step
    )
    assert [(receipt.unit, receipt.value) for receipt in receipts] == [(u.key, step) for u in units]


def test_one_beam_job_runs_each_unit_of_each_step_once(cluster, root):
    steps = {"Read": 40, "Merge": 1, "Score": 2, "Rank": 7}
    for step, count in steps.items():
        run(root, step, count)
    assert len(cluster.beam_jobs) == 1
    assert sorted(RUNS) == sorted(
        (step, str(number)) for step, count in steps.items() for number in range(count)
    )


def test_every_slot_gets_a_unit(cluster, root):
    run(root, "Meeting", 3)
    assert len(RUNS) == 3


def test_the_largest_unit_is_taken_first(cluster, root):
    cluster.tasks = 1
    run(root, "Read", 5)
    assert RUNS[0] == ("Read", "4")


def test_a_failure_ends_its_job_and_not_the_tasks(cluster, root):
    with pytest.raises(InputError, match=r"^rows.csv, line 7: too many cells.$"):
        run(root, "Failing", 3)
    run(root, "Read", 3)
    assert len(cluster.beam_jobs) == 1


def test_a_dead_workers_unit_runs_again_until_it_has_killed_three(cluster, root, monkeypatch):
    monkeypatch.setattr(work_queue, "_LEASE_SECONDS", 0.5)
    DEADLY.append("2")
    run(root, "Read", 4)
    DEADLY.extend("000")
    with pytest.raises(WorkerDied, match=r"rows.csv: 3 workers died on the same work unit"):
        run(root, "Score", 1)


def test_an_idle_cluster_is_given_up_and_asked_again(cluster, root, monkeypatch):
    monkeypatch.setattr(work_queue, "_IDLE_SECONDS", 0)
    run(root, "Read", 2)
    assert cluster.beam_jobs[0].wait_until_finish() == "DONE"
    run(root, "Score", 2)
    assert len(cluster.beam_jobs) == 2


def test_the_tasks_end_when_the_command_has_gone(cluster, root, monkeypatch):
    cluster.tasks = 2
    run(root, "Read", 2)
    monkeypatch.setattr(work_queue, "write_file", lambda *_: None)
    monkeypatch.setattr(work_queue, "_LEASE_SECONDS", 0.1)
    assert cluster.beam_jobs[0].wait_until_finish() == "DONE"


def test_workers_that_cannot_see_the_queue_are_the_cause(cluster, root, monkeypatch):
    monkeypatch.setattr(work_queue, "read_file", lambda _: None)
    with pytest.raises(WorkerDied, match=r"2 of 2 work units not done.* It cannot see .*\.work"):
        run(root, "Read", 2)
