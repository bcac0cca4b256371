"""Real signals and a really full disk. Each rerun must give the undisturbed run's results."""

import json
import os
import random
import signal
import subprocess
import time

import pytest

from fullcount.cli import main
from fullcount.data.manifest import listed_files
from tests.support import COMPONENTS, WITH_MODULE, Command, results_of, write_project

SEED = 20


def pytest_generate_tests(metafunc):
    if "kill" in metafunc.fixturenames:
        metafunc.parametrize("kill", range(metafunc.config.getoption("kills")))


@pytest.fixture(
    scope="module",
    params=[
        pytest.param({}, id="features"),
        pytest.param(WITH_MODULE, id="module", marks=pytest.mark.tfx),
    ],
)
def config(tmp_path_factory, request):
    return write_project(
        tmp_path_factory.mktemp("faults"),
        80_000,
        examples={"num_files": 6},
        parallelism={"workers": 2},
        trainer={"label": "bought", "trees": 30, "params": {"subsample": 0.8}},
        **request.param,
    )


@pytest.fixture(scope="module")
def undisturbed(config):
    return Command(config.parent / "logs", "run", config, "--json").summary()


def start(config, output, logs):
    return Command(logs, "run", config, "--json", "--output", output)


def wait_for(command, output, pattern):
    while not any(output.glob(pattern)):
        assert command.process.is_alive(), command.notes
        time.sleep(0.002)


def runs_in(config, output, capsys):
    assert main(["runs", str(config), "--output", str(output), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def assert_recovers(config, output, logs, undisturbed):
    rerun = start(config, output, logs)
    summary = rerun.summary()
    assert results_of(summary) == results_of(undisturbed)
    assert list(output.glob(".work/*/[!.]*")) == []
    return rerun.notes


def test_a_kill_at_a_random_moment(kill, config, undisturbed, tmp_path, capsys):
    output, component = tmp_path / "out", COMPONENTS[kill % len(COMPONENTS)]
    delay = random.Random(SEED + kill).random() * undisturbed["components"][component]["seconds"]
    while True:
        victim = start(config, output, tmp_path / "logs")
        wait_for(victim, output, f"{component}/[!.]*/*")
        time.sleep(delay)
        victim.process.kill()
        if (
            victim.wait() == -signal.SIGKILL
            and runs_in(config, output, capsys)[-1]["status"] != "complete"
        ):
            break
        # It ran faster than the undisturbed run, and had ended.
        output, delay = output.with_name(f"{output.name}+"), delay / 2

    (killed,) = runs_in(config, output, capsys)
    assert killed["status"] == "interrupted"
    notes = assert_recovers(config, output, tmp_path / "logs", undisturbed)
    killed, rerun = runs_in(config, output, capsys)
    finished = [name for name, step in killed["components"].items() if step["state"] == "complete"]
    assert all(rerun["components"][name]["cached"] for name in finished)
    published = {
        uri
        for run in (killed, rerun)
        for step in run["components"].values()
        for uri in step["artifacts"].values()
    }
    assert set(map(str, output.glob("[A-Z]*/[!.]*/*"))) == published
    continued = [line for line in notes.splitlines() if "ontinuing" in line]
    print(f"Killed {delay:.2f} s after {component} began, with {finished} done.", *continued)


def test_ctrl_c_keeps_the_finished_units(config, undisturbed, tmp_path):
    output = tmp_path / "out"
    victim = start(config, output, tmp_path / "logs")
    wait_for(victim, output, ".work/ExampleGen/*/shuffle/[!.]*")
    os.kill(victim.process.pid, signal.SIGINT)
    assert victim.wait() == 1
    assert "interrupted" in victim.notes
    assert "Traceback" not in victim.notes
    notes = assert_recovers(config, output, tmp_path / "logs", undisturbed)
    assert "Splitting: continuing with" in notes


def test_a_second_run_waits_for_the_first(config, undisturbed, tmp_path):
    first = start(config, tmp_path / "out", tmp_path / "first")
    wait_for(first, tmp_path / "out", "ExampleGen")
    second = start(config, tmp_path / "out", tmp_path / "second")
    assert results_of(first.summary()) == results_of(second.summary()) == results_of(undisturbed)
    assert "Another run is using" in second.notes


@pytest.fixture
def small_disk(tmp_path):
    """A folder on a file system of its own, and a function that sets its size."""
    folder = tmp_path / "disk"
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "tmpfs", str(folder), "-o"]
    if subprocess.run([*mount, "size=1m"], capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    yield folder, lambda size: subprocess.run([*mount, f"remount,size={size}"], check=True)
    subprocess.run(["umount", "--lazy", str(folder)], check=True)


def test_a_full_disk_is_named_and_the_run_continues(config, undisturbed, small_disk, tmp_path):
    disk, resize = small_disk
    notes = ""
    for size in ("100k", "1200k", "2m", "3m"):  # Full at the first step, then further on.
        resize(size)
        victim = start(config, disk / "out", tmp_path / "logs")
        assert victim.wait() == 1, victim.notes
        assert "Free some space" in victim.notes
        assert "Traceback" not in victim.notes
        for folder in disk.glob("out/ExampleGen/examples/*"):
            assert not any(folder.iterdir()) or listed_files(folder)
        notes += victim.notes
    resize("200m")
    notes += assert_recovers(config, disk / "out", tmp_path / "logs", undisturbed)
    assert "continuing with" in notes
