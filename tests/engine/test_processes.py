"""The pool of worker processes, and workers that die or lose their parent."""

import functools
import os
import signal
import subprocess
import sys
import time
from functools import partial
from importlib.util import find_spec

import psutil
import pytest

from fullcount.engine import Needs, Parallelism, Receipt, Unit, run_units, runner
from fullcount.engine.processes import POOL, call_in_fresh_process
from fullcount.engine.runner import start_early
from fullcount.errors import InputError, WorkerDied
from fullcount.imports import hide

UNITS = [Unit(str(n), "file.csv", size=10 - n) for n in range(6)]
PROCESSES = Parallelism(2, mode="processes")


def in_workers_only(work, folder):
    """This process is a worker too. It holds its first unit until the others are done."""
    parent = os.getpid()

    def run(unit):
        if os.getpid() != parent:
            return work(unit)
        while len(list(folder.glob("job-*/*.receipt"))) < len(UNITS) - 1:
            if any(folder.glob("job-*/stop")):
                break
            time.sleep(0.01)
        return Receipt(unit.key)

    return run_units(run, UNITS, PROCESSES, folder, label="test")


def test_a_hidden_package_is_hidden_from_workers_too():
    def found_by_a_worker():
        hide("wave")
        return [call_in_fresh_process(partial(find_spec, n), os.environ) for n in ("wave", "csv")]

    hidden, other = call_in_fresh_process(found_by_a_worker, os.environ)
    assert (hidden, other.name) == (None, "csv")


def test_a_dead_worker_is_replaced(tmp_path, never_inline):
    def work(unit):
        if unit.key == "3" and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        with (tmp_path / "ran").open("a") as file:
            file.write(unit.key)
        return Receipt(unit.key)

    receipts = in_workers_only(work, tmp_path)
    assert [receipt.unit for receipt in receipts] == [unit.key for unit in UNITS]
    assert (tmp_path / "ran").read_text() == "12345"


def test_a_unit_that_kills_every_worker_ends_the_job(tmp_path, never_inline):
    with pytest.raises(WorkerDied, match="status -9"):
        in_workers_only(lambda _: os.kill(os.getpid(), 9), tmp_path)


def test_workers_end_with_a_killed_parent(tmp_path):
    script = """
import os, pathlib, sys, time
from fullcount.engine import Parallelism, Unit, run_units
def work(unit, folder=sys.argv[1]):
    pathlib.Path(folder, f"{os.getpid()}.pid").touch()
    time.sleep(300)
units = [Unit(key, "a", 2**20) for key in "abc"]
run_units(work, units, Parallelism(3, mode="processes"), sys.argv[1], label="test")
"""
    with subprocess.Popen([sys.executable, "-c", script, str(tmp_path)]) as parent:
        while len(list(tmp_path.glob("*.pid"))) < 3:
            assert parent.poll() is None
            time.sleep(0.05)
        workers = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert len(workers) == 2
    _, alive = psutil.wait_procs(workers, timeout=20)
    assert [worker for worker in alive if worker.status() != psutil.STATUS_ZOMBIE] == []


def test_an_error_comes_back_as_it_was_raised(tmp_path, never_inline):
    def work(unit):
        raise InputError(f"from {os.getpid()}")

    with pytest.raises(InputError, match=r"^from \d+$") as raised:
        in_workers_only(work, tmp_path)
    assert str(raised.value) != f"from {os.getpid()}"


def test_one_pool_serves_a_run_and_ends_with_it(tmp_path, never_inline):
    def workers():
        receipts = in_workers_only(lambda unit: Receipt(unit.key, value=os.getpid()), tmp_path)
        return {receipt.value for receipt in receipts} - {None}

    with POOL.kept("monday", linger=True):
        (first,) = workers()
        assert workers() == {first}
    with POOL.kept("monday", linger=True):
        assert workers() == {first}
    with POOL.kept("tuesday"):
        (second,) = workers()
    assert not psutil.pid_exists(first) and not psutil.pid_exists(second)


def test_a_job_does_not_wait_for_a_process_that_is_not_ready(tmp_path, never_inline):
    with POOL.kept():
        with POOL.borrowed(1) as (busy,):
            busy.send(partial(time.sleep, 600))
        here = run_units(
            lambda u: Receipt(u.key, value=os.getpid()), UNITS, PROCESSES, tmp_path, label="test"
        )
    assert [receipt.value for receipt in here] == [os.getpid()] * len(UNITS)


def test_a_job_is_pickled_before_any_unit_changes_it(tmp_path, never_inline):
    parent, cache = os.getpid(), []

    def run(unit):
        if os.getpid() != parent:
            return Receipt(unit.key, value=cache)
        cache.append(unit.key)
        while len(list(tmp_path.glob("job-*/*.receipt"))) < len(UNITS) - 1:
            time.sleep(0.01)
        return Receipt(unit.key, value=[])

    receipts = run_units(run, UNITS, PROCESSES, tmp_path, label="test")
    assert [receipt.value for receipt in receipts] == [[]] * len(UNITS)


def test_a_small_job_starts_no_process(tmp_path):
    with POOL.kept():
        run_units(lambda unit: Receipt(unit.key), UNITS, PROCESSES, tmp_path, label="test")
        assert POOL.idle == []


def test_a_fresh_process_hands_back_its_failure():
    with pytest.raises(InputError, match="memory must be"):
        call_in_fresh_process(functools.partial(Parallelism, memory="lots"), os.environ)
    with pytest.raises(ZeroDivisionError):
        call_in_fresh_process(lambda: 1 / 0, os.environ)
    with pytest.raises(RuntimeError, match="died with status 3"):
        call_in_fresh_process(functools.partial(os._exit, 3), os.environ)


def units_of(count, size, rows, source="a.csv"):
    return [Unit(str(number), source, size, rows) for number in range(count)]


@pytest.mark.parametrize(
    ("units", "settings", "needs", "expected"),
    [
        (units_of(64, 2**25, 2**17), {}, {}, True),
        (units_of(8, 2**25, 2**17), {}, {}, False),
        (units_of(8, 2**25, 2**12), {}, {}, True),  # As many bytes, in wide rows.
        (units_of(8, 2**25, 2**17), {"workers": 8}, {"process": 1, "unit": 1}, True),
        (units_of(8, 2**25, 2**17), {}, {"holds_gil": True}, True),
        (units_of(64, 2**25, 2**17), {"mode": "threads"}, {}, False),
        (units_of(64, 2**25, 2**17), {}, {"runs_user_code": True}, False),
        (units_of(64, 2**25, 2**17), {}, {"process": 10**12}, False),
        (units_of(64, 2**25, 2**17, "memory://a.csv"), {}, {}, False),
        (units_of(1, 2**32, 2**24) + units_of(9, 2**25, 2**17)[1:], {}, {}, False),
    ],
)
def test_processes_are_chosen_where_they_win(tmp_path, units, settings, needs, expected):
    parallelism = Parallelism(**{"workers": 2, "memory": "100GB"} | settings)
    with POOL.kept():
        run_units(
            lambda u: Receipt(u.key), units, parallelism, tmp_path, label="", needs=Needs(**needs)
        )
        assert bool(POOL.idle) is expected


@pytest.mark.parametrize(
    ("size", "settings", "started"),
    [
        (2**28, {}, 1),
        (2**28, {"workers": 3}, 2),
        (2**28, {"workers": 16}, 0),
        (2**28, {"workers": 1}, 0),
        (2**20, {}, 0),
        (2**28, {"mode": "threads"}, 0),
        (2**28, {"memory": "512MB"}, 0),
    ],
)
def test_processes_start_early_for_a_large_input_if_they_fit(size, settings, started):
    with POOL.kept():
        start_early(size, Parallelism(**{"workers": 2, "memory": "100GB"} | settings), ["json"])
        assert len(POOL.idle) == started


def test_the_command_loads_what_later_steps_need_during_a_large_job(tmp_path):
    def loaded(unit):
        time.sleep(0.02)
        return Receipt(unit.key, value=(os.getpid(), "sched" in sys.modules))

    sys.modules.pop("sched", None)
    with POOL.kept():
        POOL.later_imports = ["sched"]
        start_early(2**28, two := Parallelism(2, "100GB"), [])
        receipts = run_units(loaded, units_of(8, 2**25, 2**12), two, tmp_path, label="test")
    assert all(is_loaded == (pid == os.getpid()) for pid, is_loaded in (r.value for r in receipts))
    assert "sched" in sys.modules and not POOL.later_imports


def test_an_early_process_loads_what_is_installed_and_then_serves_short_jobs():
    with POOL.kept():
        start_early(2**28, Parallelism(2, "100GB"), ["not_installed", "colorsys"])
        (process,) = POOL.idle
        process.wait()
        process.send(lambda: "colorsys" in sys.modules)
        assert process.wait()
        assert runner._uses_processes(units_of(8, 2**20, 2**12), Parallelism(2, "100GB"), Needs())
