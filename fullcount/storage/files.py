"""Scratch folders, and writing files so that a half-written one is never seen."""

import fcntl
import os
import re
import resource
import shutil
import stat
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from fullcount.errors import FullDisk
from fullcount.storage.paths import Location, StrPath

# Names in an output folder, which tell a search for input files to skip it.
WORK_FOLDER, REPORTS_FOLDER, RECORDS_FOLDER = ".work", "reports", "runs"
LOCK_FILE, METADATA_FILE = ".lock", "metadata.sqlite"
_HEX_NAME = "." + "[0-9a-f]" * 32
TEMPORARY_GLOB = f"{_HEX_NAME}.*"
_OWNER_FILE = ".owner"
# Libraries report a full disk in their own ways, and some only as a failed write.
_FULL_DISK = re.compile("No space left on device|disk is full|Disk quota exceeded")
_TOO_LARGE = re.compile("File too large|disk I/O error|disk is full")
_ALMOST_NO_BYTES = 2**16
_LARGE_BYTES = 2**20

_written: ContextVar[list[Path]] = ContextVar("written")


def temporary_name(path: Path) -> Path:
    """A hidden, unique neighbour of `path`. Unique, since a runner may run a unit twice at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.{path.name}")
    _written.get([]).extend([path, temporary])
    return temporary


@contextmanager
def recorded_writes() -> Iterator[list[Path]]:
    """Collects the paths that this context may write by way of `temporary_name`."""
    token = _written.set([])
    try:
        yield _written.get()
    finally:
        _written.reset(token)


def written_so_far() -> list[Path]:
    """What the innermost `recorded_writes` has collected."""
    return list(_written.get([]))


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


def copy_tree(source: Path, target: Path, copy: Callable[[Path, Path], Any]) -> None:
    """Unlike `shutil.copytree`, it stops at the first failure, and keeps that one's errno."""
    target.mkdir(parents=True, exist_ok=True)
    for path in source.iterdir():
        if path.is_dir():
            copy_tree(path, target / path.name, copy)
        else:
            copy(path, target / path.name)


def _claim(path: Path) -> int:
    """Creates a file that is locked until the descriptor is closed, or this process ends."""
    unlocked = path.with_name(f".{uuid.uuid4().hex}")
    descriptor = os.open(unlocked, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o666)
    with suppress(OSError):  # Without locks, nothing is ever taken for abandoned.
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    unlocked.rename(path)
    return descriptor


def _is_abandoned(claimed: Path) -> bool:
    """Whether this user claimed the file, in a process that has ended since."""
    with suppress(OSError):
        if claimed.lstat().st_uid == os.getuid():
            with claimed.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return True
    return False


@contextmanager
def result_path(path: Path) -> Iterator[Path]:
    """An `atomic_path` in a user's folder, from which it removes what killed commands left.

    As if it were written in place, a link stays a link, and a private file stays private.
    """
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    for left in filter(_is_abandoned, path.parent.glob(f"{_HEX_NAME}.partial.*")):
        left.unlink(missing_ok=True)
    descriptor = _claim(partial := path.with_name(f".{uuid.uuid4().hex}.partial.{path.name}"))
    try:
        with suppress(OSError):
            os.fchmod(descriptor, path.stat().st_mode | stat.S_IWUSR)
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
        os.close(descriptor)


class Scratch:
    """A folder that lasts as long as this object, under `parent` or else TMPDIR.

    If its process is killed, the next one that is made there removes it.
    """

    def __init__(self, parent: Path | None = None) -> None:
        parent = parent or Path(tempfile.gettempdir())
        for owner in filter(_is_abandoned, parent.glob(f"fullcount-*/{_OWNER_FILE}")):
            shutil.rmtree(owner.parent, ignore_errors=True)
        self.path = Path(tempfile.mkdtemp(prefix="fullcount-", dir=parent))
        self.remove = weakref.finalize(self, _release, self.path, _claim(self.path / _OWNER_FILE))

    @classmethod
    def holding(cls, files: Mapping[str, bytes]) -> "Scratch":
        scratch = cls()
        for name, content in files.items():
            (path := scratch.path / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        return scratch


def _release(folder: Path, descriptor: int) -> None:
    """The owner's file goes last, so that a kill meanwhile leaves a folder that is swept."""
    with suppress(OSError):
        for path in (path for path in folder.iterdir() if path.name != _OWNER_FILE):
            shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()
    os.close(descriptor)
    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def work_area(root: StrPath | None = None) -> Iterator[Path]:
    """A scratch folder under `<root>/.work`, or under TMPDIR with no root, removed afterwards."""
    if parent := None if root is None else Path(root, WORK_FOLDER).absolute():
        parent.mkdir(parents=True, exist_ok=True)
    scratch = Scratch(parent)
    try:
        yield scratch.path
    finally:
        scratch.remove()


@contextmanager
def naming_a_full_disk(place: Location) -> Iterator[None]:
    output = place if isinstance(place, Path) else Path(tempfile.gettempdir())
    try:
        yield
    except FullDisk:
        raise
    except Exception as error:
        full = getattr(error, "filename2", None) or getattr(error, "filename", None) or output
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        if limit != resource.RLIM_INFINITY and _TOO_LARGE.search(str(error)):
            raise FullDisk(
                f"{output}: a file would exceed the size limit of {limit:,} bytes. Nothing "
                "unfinished was published. Raise it (`ulimit -f`), and the same command continues."
            ) from error
        if not (
            _FULL_DISK.search(str(error))
            or (output.exists() and shutil.disk_usage(output).free < _ALMOST_NO_BYTES)
        ):
            raise
        raise FullDisk(
            f"{full}: the disk is full. Nothing unfinished was published. Free some space, for "
            "example with `fullcount clean`, and the same command continues."
        ) from error


def check_disk(folder: Path, needed: int, purpose: str, remedy: str = "") -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise FullDisk(
            f"{folder}: the run needs {needed / 1e6:,.1f} MB for {purpose}, and the disk has "
            f"{free / 1e6:,.1f} MB free. Free some space or move the output folder{remedy}."
        )
