"""Processes, environments and configs for the deployment tests."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pandas as pd
import yaml

ROOT = Path(__file__).parents[2]
SAMPLE = ROOT / "data" / "flights_sample.csv"
NODES = ["ExampleGen", "StatisticsGen", "SchemaGen", "ExampleValidator", "Transform", "Trainer"]
UV = ROOT / (shutil.which(os.environ.get("UV", "uv")) or ".tools/bin/uv")


def call(*command, status=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == status, f"{done.stdout[-6000:]}\n{done.stderr[-6000:]}"
    return done


def fullcount(*args, **options):
    return call(sys.executable, "-m", "fullcount", *args, **options)


def run(config, *args, **options):
    return json.loads(fullcount("run", config, "--json", *args, **options).stdout)


def flights_config(folder, path=SAMPLE, **sections):
    """The flights job with few trees, written to `folder` with its module."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(ROOT / "configs" / "flights.py", folder)
    config = {
        "name": "flights",
        "input": {"path": str(path)},
        "parallelism": {"memory": "4GB"},
        "transform": {"module_file": "flights.py"},
        "trainer": {"label": "late", "trees": 5},
        "output": "out",
    }
    (folder / "flights.yaml").write_text(yaml.safe_dump(config | sections))
    return folder / "flights.yaml"


def trainer_counts(path=SAMPLE):
    """The Trainer's rows in and out, by pandas."""
    delays = pd.read_csv(path, usecols=["arr_delay"])["arr_delay"]
    return len(delays), int(delays.notna().sum())


def without_our_packages():
    return {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "VIRTUAL_ENV")}


def apart(folder):
    """Starts a command for which `folder` is all of the temporary folder, and so of the tests'."""
    folder.mkdir(exist_ok=True)
    script = 'mount --bind "$0" "$1" && cd "$1" && shift && exec "$@"'
    return [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        script,
        folder,
        tempfile.gettempdir(),
    ]


def tool_environment(name):
    """The `bin` folder of a kept environment that holds tests/deploy/<name>.lock and no more."""
    folder, lock = (ROOT / ".deploy").resolve() / name, Path(__file__).with_name(f"{name}.lock")
    installed = folder / "installed.lock"
    if not installed.exists() or installed.read_bytes() != lock.read_bytes():
        call(UV, "venv", "--allow-existing", "--python", sys.executable, folder)
        call(UV, "pip", "sync", "--compile-bytecode", "--python", folder, lock)
        shutil.copy(lock, installed)
    return folder / "bin"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port, ip="127.0.0.1"):
    with socket.socket() as probe:
        return probe.connect_ex((ip, port)) == 0


def wait_for(condition, seconds=120, pause=0.2):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"Nothing happened in {seconds} s."
        time.sleep(pause)
    return found


@contextmanager
def service(command, log, **options):
    """A process that is ended, with its children, after the block."""
    with open(log, "w") as file:
        process = subprocess.Popen(
            list(map(str, command)), stdout=file, stderr=file, start_new_session=True, **options
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
