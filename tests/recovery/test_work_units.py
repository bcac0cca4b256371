"""Continuing a job from its receipts, and worker processes that die or lose their parent."""

import errno
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fullcount.engine import Parallelism, Receipt, Unit, atomic_path, run_units
from fullcount.engine.recovery import kept_work_area
from fullcount.errors import WorkerDied

UNITS = [Unit(str(n), "file.csv", size=10 - n) for n in range(6)]
PROCESSES = Parallelism(2, mode="processes")


@given(failing=st.integers(0, 5), damaged=st.sets(st.integers(0, 5)), delete=st.booleans())
def test_only_unfinished_and_damaged_units_run_again(tmp_path_factory, failing, damaged, delete):
    parent, ran = tmp_path_factory.mktemp("areas"), []

    def attempt(full_at):
        def work(unit):
            ran.append(int(unit.key))
            with atomic_path(folder / unit.key) as path:
                path.write_text(unit.key)
                if unit.key == str(full_at):
                    raise OSError(errno.ENOSPC, "No space left on device")
            return Receipt(unit.key, value=folder / unit.key)

        with kept_work_area(parent, "key") as folder:
            receipts = run_units(work, UNITS, Parallelism(1), folder, label="test", resume="")
            return [receipt.value.read_text() for receipt in receipts]

    with pytest.raises(OSError, match="No space"):
        attempt(failing)
    for number in damaged:
        path = parent / "key" / str(number)
        path.unlink(missing_ok=True) if delete else path.write_text("altered")
    ran.clear()
    assert attempt(None) == [unit.key for unit in UNITS]
    assert ran == sorted(damaged | set(range(failing, 6)))
    assert list(parent.iterdir()) == []


def test_another_key_starts_afresh_and_frees_the_old_area(tmp_path):
    with pytest.raises(KeyboardInterrupt), kept_work_area(tmp_path, "old") as folder:
        (folder / "piece").touch()
        raise KeyboardInterrupt
    assert (folder / "piece").exists()
    with kept_work_area(tmp_path, "new") as folder:
        assert list(tmp_path.rglob("*")) == [folder]


def test_a_dead_worker_is_replaced(tmp_path):
    def work(unit):
        if unit.key == "3" and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        with (tmp_path / "ran").open("a") as file:
            file.write(unit.key)
        return Receipt(unit.key)

    receipts = run_units(work, UNITS, PROCESSES, tmp_path, label="test")
    assert [receipt.unit for receipt in receipts] == sorted((tmp_path / "ran").read_text())
    assert len(receipts) == len(UNITS)


def test_a_unit_that_kills_every_worker_ends_the_job(tmp_path):
    with pytest.raises(WorkerDied, match="status -9"):
        run_units(lambda _: os.kill(os.getpid(), 9), UNITS, PROCESSES, tmp_path, label="test")


def test_workers_end_with_a_killed_parent(tmp_path):
    script = """
import os, pathlib, sys, time
from fullcount.engine import Parallelism, Unit, run_units
def work(unit, folder=sys.argv[1]):
    pathlib.Path(folder, f"{os.getpid()}.pid").touch()
    time.sleep(300)
units = [Unit("a", "a", 1), Unit("b", "b", 1)]
run_units(work, units, Parallelism(2, mode="processes"), sys.argv[1], label="test")
"""
    with subprocess.Popen([sys.executable, "-c", script, str(tmp_path)]) as parent:
        while len(list(tmp_path.glob("*.pid"))) < 2:
            assert parent.poll() is None
            time.sleep(0.05)
        workers = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert len(workers) == 2
    _, alive = psutil.wait_procs(workers, timeout=20)
    assert [worker for worker in alive if worker.status() != psutil.STATUS_ZOMBIE] == []
