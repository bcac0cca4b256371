"""The cores and memory this process may use, respecting affinity and container limits."""

import atexit
import ctypes
import gc
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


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
    """What this process holds. Beyond `enough`, its allocators first return what they can."""
    import psutil

    if (held := psutil.Process().memory_info().rss) <= enough:
        return held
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


def collect_garbage_seldom() -> None:
    """For our own processes. Each collection, and the one at exit, scans all that imports made."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
