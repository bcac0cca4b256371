"""How many cores and how much memory, or which cluster, a pipeline may use.

The defaults respect CPU affinity and container limits, on systems that have them.
"""

import argparse
import atexit
import ctypes
import gc
import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fullcount.errors import InputError, notify, refuse
from fullcount.imports import require_extra

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
# glibc's M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD. With its defaults, each batch's arrays
# go back to the system and are faulted in again.
_MALLOC_OPTIONS = {-1: 64 * 2**20, -2: 32 * 2**20, -3: 32 * 2**20}
_OBJECTS_BETWEEN_COLLECTIONS = 50_000
# Python, Arrow, Numba and Beam take about half of this before any data is read.
_MIN_MEMORY = 512 * 10**6
_BEAM_MODES = {
    "in_memory": "threads",
    "multi_threading": "threads",
    "multi_processing": "processes",
}
# Each setting's Beam flag. A TFX pipeline has no other way to pass one to all its components.
_BEAM_FLAGS = {
    "workers": "direct_num_workers",
    "memory": "fullcount_memory",
    "mode": "direct_running_mode",
}
_LOCAL_RUNNERS = {"direct", "switchingdirect", "fnapi"}
LOCAL_BELOW = "fullcount_local_below"
# Two cores are through with this much in the second that it takes to hand a job to a cluster.
_LOCAL_BELOW = "16MB"


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for folder in _cgroups("cpu"):
        quota = _numbers(folder / "cpu.max") or (
            _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        )
        if len(quota) == 2:
            limits.append(math.ceil(quota[0] / quota[1]))
    return max(1, min(limits))


def usable_memory() -> int:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for folder in _cgroups("memory"):
        limits += _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")
    return min(limits)


def resident_memory(enough: int = 0) -> int:
    """This process's memory. If it is over `enough`, the allocators first free what they can."""
    import psutil

    if (resident := psutil.Process().memory_info().rss) <= enough:
        return resident
    if arrow := sys.modules.get("pyarrow"):
        for backend in arrow.supported_memory_backends():
            getattr(arrow, f"{backend}_memory_pool")().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    return psutil.Process().memory_info().rss


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's control groups (v1 or v2) and their ancestors, any of which may limit it."""
    for line in _text(CGROUP_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            yield CGROUP_ROOT / controllers / folder


def _numbers(path: Path) -> list[int]:
    """The numbers in a limit file. "max" and -1, which mean no limit, are left out."""
    return [int(word) for word in _text(path).split() if word.isdigit()]


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def tune_own_process() -> None:
    """Collects garbage seldom, since each collection scans every object that the imports made."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for option, value in _MALLOC_OPTIONS.items():
            mallopt(option, value)


def with_room_for_frames(work: Callable[[], None]) -> None:
    """Calls `work` from a frame so large that Python gives it a new block of 256 kB.

    Frames otherwise go in blocks of 16 kB, and a loop at the end of one maps and unmaps the next at
    every call. That can double the time to import Numba.
    """
    work()


with_room_for_frames.__code__ = with_room_for_frames.__code__.replace(co_stacksize=2**14)


@dataclass(frozen=True)
class Parallelism:
    """Workers, memory and runner. Of these, only `memory` can change a result.

    Give it to a whole pipeline as `beam_pipeline_args=parallelism.to_beam_args()`, and to one
    component as `parallelism=`. A field left as None takes the pipeline's value.

    Attributes:
        workers: How many units run at once. "auto" (the default) or 0 is every usable core.
        memory: The budget for the whole process tree, in bytes or as "4GB" or "512MiB". The
            default is half of what the machine or container has.
        mode: "threads", "processes" or "auto" (the default), which chooses for each job.
        beam_args: Beam pipeline options, such as `--runner`. `--direct_num_workers` and
            `--direct_running_mode` stand in for `workers` and `mode`.
    """

    workers: int | str | None = None
    memory: int | str | None = None
    mode: str | None = None
    beam_args: Sequence[str] = ()

    def __post_init__(self) -> None:
        if isinstance(self.beam_args, str):
            raise InputError('beam_args must be a list, such as ["--runner=DaskRunner"].')
        object.__setattr__(self, "beam_args", tuple(self.beam_args))
        problems = []
        for field in ("fixed_workers", "fixed_memory", "worker_mode", "local_below"):
            try:
                getattr(self, field)
            except InputError as error:
                problems.append(str(error))
        refuse("", problems)

    @property
    def worker_count(self) -> int:
        return self.fixed_workers or usable_cores()

    @property
    def memory_bytes(self) -> int:
        return self.fixed_memory or max(_MIN_MEMORY, usable_memory() // 2)

    @property
    def fixed_workers(self) -> int | None:
        """The number of workers that was set, or None if the machine decides."""
        workers = self._setting("workers")
        if workers in (None, "auto"):
            return None
        if not str(workers).isdecimal():
            raise InputError(f"workers must be a whole number or 'auto', not {workers!r}.")
        return int(str(workers)) or None

    @property
    def fixed_memory(self) -> int | None:
        """The budget that was set, in bytes, or None if the machine decides."""
        memory = self._setting("memory")
        if memory in (None, "auto"):
            return None
        size = _parse_size(str(memory), "memory")
        if size < _MIN_MEMORY:
            raise InputError(f"memory must be at least 512MB, not {memory!r}.")
        return size

    @property
    def worker_mode(self) -> str:
        """Either "threads" or "processes". "auto" means threads, unless a job chooses otherwise."""
        mode = "threads" if self.chooses_mode else str(self._setting("mode"))
        mode = _BEAM_MODES.get(mode, mode)
        if mode not in _BEAM_MODES.values():
            raise InputError(f"mode must be 'auto', 'threads' or 'processes', not {mode!r}.")
        return mode

    @property
    def chooses_mode(self) -> bool:
        return (self._setting("mode") or "auto") == "auto"

    @property
    def runner(self) -> str:
        return _parsed(self.beam_args, "runner", "fullcount_runner")[0] or "FnApiRunner"

    @property
    def temp_location(self) -> str | None:
        return self.flag("temp_location")

    @property
    def engine(self) -> str:
        """The runner's short name, such as "spark"."""
        return _short_name(self.runner)

    @property
    def is_local(self) -> bool:
        return self.engine in _LOCAL_RUNNERS

    @property
    def is_dask(self) -> bool:
        return self.engine == "dask"

    @property
    def local_below(self) -> int:
        """On a cluster, a job with fewer bytes to read runs where the command does."""
        return _parse_size(self.flag(LOCAL_BELOW) or _LOCAL_BELOW, f"--{LOCAL_BELOW}")

    @property
    def on_threads(self) -> "Parallelism":
        """The same workers and budget, on this machine's threads."""
        return Parallelism(self.worker_count, self.memory_bytes, "threads")

    def flag(self, name: str) -> str | None:
        """The value of a flag in `beam_args`."""
        return _parsed(self.beam_args, name)[0]

    @property
    def needs_beam(self) -> bool:
        """Whether `beam_args` hold more than the flags that stand in for the other fields."""
        return bool(_parsed(self.beam_args, *_BEAM_FLAGS.values())[1])

    def require_extras(self) -> None:
        """Refuses a runner or `beam_args` whose libraries are not installed."""
        if self.is_dask:
            require_extra("dask", "DaskRunner")
        elif self.needs_beam:
            flag = _parsed(self.beam_args, *_BEAM_FLAGS.values())[1][0].partition("=")[0]
            require_extra("beam", f"{flag} in `beam_args`")

    def completed_by(self, pipeline: "Parallelism") -> "Parallelism":
        """These settings, with whatever they leave open taken from a pipeline's."""
        settings = {name: self._setting(name) for name in _BEAM_FLAGS}
        merged: Any = {k: getattr(pipeline, k) if v is None else v for k, v in settings.items()}
        return Parallelism(**merged, beam_args=[*pipeline.beam_args, *self.beam_args])

    def to_beam_args(self) -> list[str]:
        """These settings as `beam_pipeline_args`, which stock components understand too."""
        args = list(self.beam_args)
        if self.is_local:
            args.append("--runner=FnApiRunner")  # Beam's default runner downloads a binary.
        elif self.is_dask:  # It loses stock components' rows without an error, so they stay here.
            args += ["--runner=FnApiRunner", f"--fullcount_runner={self.runner}"]
        # "auto" stays open, to be settled on the machine that runs the component.
        workers = self._setting("workers") or "auto"
        args.append(f"--direct_num_workers={0 if workers == 'auto' else workers}")
        if self.memory is not None:
            args.append(f"--fullcount_memory={self.memory}")
        if self.mode not in (None, "auto"):
            mode = "multi_processing" if self.worker_mode == "processes" else "in_memory"
            args.append(f"--direct_running_mode={mode}")
        return args

    def within(self, pipeline_args: Sequence[str]) -> "Parallelism":
        """`completed_by` for a TFX pipeline, which has only Beam arguments."""
        if _short_name(str(_parsed(pipeline_args, "runner")[0])) == "dask":
            notify(
                "Stock TFX components lose rows on DaskRunner without an error. To keep them off "
                "it, set beam_pipeline_args=Parallelism(beam_args=[...]).to_beam_args()."
            )
        return self.completed_by(Parallelism(beam_args=pipeline_args))

    def _setting(self, name: str) -> int | str | None:
        value = getattr(self, name)
        return self.flag(_BEAM_FLAGS[name]) if value is None else value


def _parsed(args: Sequence[str], *flags: str) -> tuple[str | None, list[str]]:
    """The last value that any of the flags has, and the other arguments."""
    if not args:  # Making a parser takes longer than most of what asks for a setting.
        return None, []
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(*(f"--{flag}" for flag in flags), nargs="?", dest="value")
    known, others = parser.parse_known_args(args)
    return known.value, others


def _short_name(runner: str) -> str:
    return runner.rsplit(".", 1)[-1].lower().removesuffix("runner")


def _parse_size(text: str, setting: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i)?)?b?", text.strip().lower())
    if not match:
        raise InputError(f"{setting} must be a size such as 4GB or 512MiB, not {text!r}.")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))
