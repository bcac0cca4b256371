"""Measures a command with all the processes it starts, and records what it ran on."""

import contextlib
import json
import os
import platform
import resource
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from fullcount.engine import parallelism

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "runs" / "benchmarks"
WHYLOGS_LOCK = ROOT / "benchmarks" / "peers" / "whylogs.lock"
# Keeps Google's and Amazon's libraries from looking for a cloud metadata server.
OFFLINE = {"NO_GCE_CHECK": "true", "AWS_EC2_METADATA_DISABLED": "true"}
# Reading PSS walks the page tables, which takes milliseconds.
_SAMPLE_SECONDS = 0.2
_PACKAGES = (
    *("tfx", "tensorflow", "tensorflow-transform", "tensorflow-data-validation", "apache-beam"),
    *("pyarrow", "numpy", "numba", "xgboost", "xgboost-cpu", "duckdb", "polars", "fullcount"),
)


@dataclass(frozen=True)
class Measurement:
    """`peak_bytes` is the largest sampled sum of PSS over the process tree.

    PSS divides a shared page between the processes that map it, so the sum counts it once.
    """

    seconds: float
    cpu_seconds: float
    peak_bytes: int
    stdout: str

    def figures(self) -> dict[str, Any]:
        return {
            "seconds": round(self.seconds, 2),
            "cpu_seconds": round(self.cpu_seconds, 2),
            "peak_mb": round(self.peak_bytes / 1e6),
        }


def measure(command: Sequence[Any], env: Mapping[str, str] | None = None) -> Measurement:
    """Runs a command from the project's root. If it fails, raises with the end of its errors."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start, peak = time.perf_counter(), 0
        process = subprocess.Popen(
            [str(word) for word in command],
            stdout=stdout,
            stderr=stderr,
            cwd=ROOT,
            env={**os.environ, **OFFLINE, **(env or {})},
        )
        try:
            while process.returncode is None:
                peak = max(peak, _tree_memory(process.pid))
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_SAMPLE_SECONDS)
        finally:
            process.kill()
        seconds = time.perf_counter() - start
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            raise RuntimeError(f"{command} exited {process.returncode}:\n{stderr.read()[-4000:]}")
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        return Measurement(seconds, cpu, peak, stdout.read())


def environment() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    pins = (line.partition("==") for line in WHYLOGS_LOCK.read_text().splitlines())
    versions |= {name: version for name, _, version in pins if name == "whylogs"}
    cpu = platform.processor()
    with contextlib.suppress(OSError, StopIteration), open("/proc/cpuinfo") as file:
        cpu = next(line for line in file if line.startswith("model name")).split(":")[1].strip()
    memory = round(parallelism.usable_memory() / 1e9, 1)
    return {
        "cpu": cpu,
        "cores": parallelism.usable_cores(),
        "memory_gb": memory,
        "versions": versions,
    }


def save_results(name: str, results: Mapping[str, Any]) -> Path:
    path = RESULTS / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"version": 1, **results, "environment": environment()}, indent=1))
    return path


def _tree_memory(pid: int) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total
