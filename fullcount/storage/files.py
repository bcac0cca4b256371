"""Scratch folders, and writing files so that a half-written one is never seen."""

import os
import shutil
import tempfile
import threading
import uuid
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from fullcount.errors import FullDisk
from fullcount.storage.paths import StrPath

# Names in an output folder, which tell a search for input files to skip it.
WORK_FOLDER, REPORTS_FOLDER, RECORDS_FOLDER = ".work", "reports", "runs"
LOCK_FILE, METADATA_FILE = ".lock", "metadata.sqlite"
TEMPORARY_GLOB = f".{'[0-9a-f]' * 32}.*"
_LARGE_BYTES = 2**20

_recording = threading.local()


def temporary_name(path: Path) -> Path:
    """A hidden, unique neighbour of `path`. Unique, since a runner may run a unit twice at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.{path.name}")
    getattr(_recording, "paths", []).extend([path, temporary])
    return temporary


@contextmanager
def recorded_writes() -> Iterator[list[Path]]:
    """Collects the paths that this thread may write by way of `temporary_name`."""
    outer, _recording.paths = getattr(_recording, "paths", []), []
    try:
        yield _recording.paths
    finally:
        _recording.paths = outer


def written_so_far() -> list[Path]:
    """What the innermost `recorded_writes` has collected."""
    return list(getattr(_recording, "paths", []))


def link_or_copy(source: StrPath, target: StrPath) -> None:
    """Gives a finished file a second name. Nothing here changes a file in place."""
    with atomic_path(target) as path:
        try:
            os.link(source, path)
        except OSError:  # Another disk, or one without hard links.
            shutil.copyfile(source, path)


@contextmanager
def atomic_path(path: StrPath) -> Iterator[Path]:
    """Gives a path to write, which becomes `path` only if the block succeeds."""
    temporary = temporary_name(Path(path))
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def remove_scratch(folder: Path) -> None:
    """Removes a folder on several threads: freeing a gigabyte of cached pages takes 0.3 s."""
    with ThreadPoolExecutor() as pool:
        for parent, _, names in () if folder.is_symlink() else os.walk(folder):
            for path in (Path(parent, name) for name in names):
                with suppress(OSError):
                    if path.lstat().st_size > _LARGE_BYTES:
                        pool.submit(path.unlink)
    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def work_area(root: StrPath | None = None, name: str = "fullcount") -> Iterator[Path]:
    """A scratch folder under `<root>/.work`, or under TMPDIR with no root, removed afterwards."""
    parent = None
    if root is not None:
        parent = Path(root, WORK_FOLDER).absolute()
        parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=parent))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


class Scratch:
    """A folder under TMPDIR that lasts as long as this object."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="fullcount-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


def check_disk(folder: Path, needed: int, purpose: str, remedy: str = "") -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise FullDisk(
            f"{folder}: the run needs {needed / 1e6:,.1f} MB for {purpose}, and the disk has "
            f"{free / 1e6:,.1f} MB free. Free some space or move the output folder{remedy}."
        )
