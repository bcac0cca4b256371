"""A job runs one function on every unit, and keeps each unit's receipt in the job's folder.

That folder is in a work area. A kept work area outlives an interrupted run, so that the next run
can continue from the receipts.
"""

import functools
import os
import pickle
import shutil
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fullcount.engine.ledger import Receipt, Unit
from fullcount.engine.parallelism import Parallelism
from fullcount.engine.processes import pickled_failure, unpickled_failure
from fullcount.errors import InputError, LedgerError
from fullcount.storage.client import TRAFFIC
from fullcount.storage.files import (
    TEMPORARY_GLOB,
    WORK_FOLDER,
    recorded_writes,
    work_area,
)
from fullcount.storage.locations import children, discard, write_file
from fullcount.storage.mirror import address, mirrored, naming_urls, url_of
from fullcount.storage.paths import Location, is_remote, output_location

# If a worker dies this often on one unit, the unit is taken to be the cause.
ATTEMPTS = 3
UNPICKLING = threading.Lock()
# A receipt may be cut short, or name classes of another version of fullcount.
UNREADABLE_PICKLE = (pickle.UnpicklingError, EOFError, ValueError, ImportError, AttributeError)
_KEPT_AREAS: set[Path] = set()


@dataclass
class Job:
    function: Callable[[Any], Receipt]
    units: Sequence[Unit]
    folder: Path
    failure: Exception | None = None
    # The units that an interrupted run finished.
    _earlier: set[int] = field(default_factory=set)

    def save(self) -> None:
        """Stores the job for workers in other processes. No unit may be running here."""
        import cloudpickle

        self._write("job", cloudpickle.dumps(self))

    @property
    def entry(self) -> Callable[[int], None]:
        """Runs a unit of the saved job in any process."""
        return functools.partial(_run_saved, folder=str(self.folder))

    def run(self, index: int) -> None:
        try:
            self._write(f"{index}.receipt", self._outcome(index))
        except Exception as error:  # Beam would wrap it beyond recognition.
            self.failure = error  # A full disk has no room for the file below.
            self.stop()
            self._write(f"{index}.failure", pickled_failure(error))

    def _outcome(self, index: int) -> bytes:
        with recorded_writes() as written:
            receipt = self.function(self.units[index])
        return pickle.dumps((receipt, _file_states(written), TRAFFIC.take()))

    def _write(self, name: str, content: bytes) -> None:
        write_file(self.folder / name, content)

    def reopen(self) -> int:
        """Discards the results whose receipt or files are damaged, and counts the others."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self._earlier = set(filter(self._is_intact, self.finished()))
        intact = set(map(str, self._earlier))
        for path in self.folder.iterdir():
            if path.stem not in intact:
                path.unlink()
        return len(intact)

    def _is_intact(self, index: int) -> bool:
        try:
            _, states, _ = self._stored(index)
        except UNREADABLE_PICKLE:
            return False
        return states == _file_states(states)

    def _stored(self, index: int) -> tuple[Receipt, Any, Mapping[str, int]]:
        """A unit's receipt, the states of the files that it wrote, and its traffic with a store."""
        return pickle.loads((self.folder / f"{index}.receipt").read_bytes())

    @property
    def is_stopped(self) -> bool:
        return self.failure is not None or (self.folder / "stop").exists()

    def left(self) -> list[int]:
        """The units without a receipt, largest first."""
        return self._besides(self.finished())

    def left_unless_failed(self) -> list[int]:
        """As `left`, but none once a unit has failed. It lists the folder only once."""
        names = list(self._names())
        return [] if _numbered(names, "failure") else self._besides(_numbered(names, "receipt"))

    def _besides(self, finished: Iterable[int]) -> list[int]:
        left = sorted(set(range(len(self.units))) - set(finished))
        return sorted(left, key=lambda index: -self.units[index].size)

    def stop(self) -> None:
        with suppress(OSError):  # On a full disk, the workers' next write stops them.
            (self.folder / "stop").touch()

    def finished(self, kind: str = "receipt") -> list[int]:
        return _numbered(self._names(), kind)

    def done_so_far(self) -> Sequence[int]:
        """The finished units, for a progress bar. The answer may lag."""
        return self.finished()

    def _names(self) -> Iterable[str]:
        return os.listdir(self.folder)

    def receipts(self) -> list[Receipt]:
        """What the workers left, in unit order. Raises the first unit's failure, if any."""
        if failed := self.finished("failure"):
            raise unpickled_failure((self.folder / f"{failed[0]}.failure").read_bytes())
        stored = {index: self._stored(index) for index in self.finished()}
        for index in stored.keys() - self._earlier:
            TRAFFIC.add(stored[index][2])
        return [receipt for receipt, _, _ in stored.values()]

    def remove(self) -> None:
        # After a stop, workers may still be looking for the folder.
        if not (self.folder / "stop").exists():
            shutil.rmtree(self.folder, ignore_errors=True)


def _numbered(names: Iterable[str], kind: str) -> list[int]:
    parts = (name.partition(".") for name in names)
    return sorted(int(index) for index, _, suffix in parts if suffix == kind)


def _run_saved(index: int, folder: str) -> None:
    """Runs a unit in another process, unless it is done."""
    if not any(Path(folder, name).exists() for name in ("stop", f"{index}.receipt")):
        _saved_job(folder).run(index)


def load_saved(folder: str) -> None:
    """Loads a job ahead of its units. Any failure is reported when a unit runs."""
    with suppress(Exception):
        if not Path(folder, "stop").exists():
            _saved_job(folder)


def _saved_job(folder: str) -> Job:
    try:
        saved = Path(folder, "job").stat()
    except OSError:
        raise unseen_by_worker(Path(folder)) from None
    with UNPICKLING:
        return _load(Path(folder), saved.st_mtime_ns)


def unseen_by_worker(folder: Location) -> InputError:
    if is_remote(folder):
        return InputError(
            f"It cannot see {folder}. Give it the command's endpoint and credentials."
        )
    return InputError(
        f"It cannot see {folder}. Put `output` (for `fullcount stats`, Beam's --temp_location) in "
        "an object store, or mount it on every worker at the same path."
    )


@functools.lru_cache(maxsize=1)
def _load(folder: Path, saved_at: int) -> Job:
    forget_other_runs_code(folder)
    return pickle.loads((folder / "job").read_bytes())


def forget_other_runs_code(folder: Location) -> None:
    """Unloads other runs' user modules: workers outlive a run, and module names can repeat."""
    for entry in map(Path, list(sys.path)):
        if WORK_FOLDER in entry.parts and not folder.is_relative_to(address(entry.parent)):
            sys.path.remove(str(entry))
            for name, module in list(sys.modules.items()):
                if str(getattr(module, "__dict__", {}).get("__file__")).startswith(f"{entry}/"):
                    del sys.modules[name]


def _file_states(paths: Iterable[Path]) -> dict[Path, tuple[int, int]]:
    statuses = {path: path.stat() for path in paths if path.exists()}
    return {path: (state.st_size, state.st_mtime_ns) for path, state in statuses.items()}


@contextmanager
def kept_work_area(parent: Path, key: str, fresh: bool = False) -> Iterator[Path]:
    """`parent/key`, with whatever an interrupted run left there unless `fresh`.

    It is removed once the block succeeds. The caller holds a lock on `parent`, whose other areas
    belong to abandoned attempts and are removed too.
    """
    folder = (parent / key).absolute()
    discard(other for other in children(address(parent)) if fresh or other.name != key)
    folder.mkdir(parents=True, exist_ok=True)
    _sweep(folder)
    _KEPT_AREAS.add(folder)
    try:
        yield folder
    except LedgerError:  # The saved work may be what does not add up.
        discard([folder])
        raise
    except BaseException:
        _sweep(folder)
        raise
    else:
        discard([folder])
    finally:
        _KEPT_AREAS.discard(folder)


def job_area(
    parallelism: Parallelism, beside: Location | None = None
) -> AbstractContextManager[Path]:
    """A work area that the workers can reach, removed afterwards.

    On a cluster it is at Beam's `--temp_location` if that is a URL, or else below `beside`.
    """
    root = None if parallelism.is_local or beside is None else mirrored(beside)
    if not parallelism.is_local and is_remote(temp_location := parallelism.temp_location):
        root = mirrored(output_location(str(temp_location)))
    return shared_area(root)


@contextmanager
def shared_area(root: Path | None) -> Iterator[Path]:
    """A `work_area` that is also removed from the store, if `root` is a mirrored path."""
    with work_area(root) as folder, naming_urls():
        try:
            yield folder
        finally:
            with suppress(InputError):  # A store that has gone must not hide an earlier error.
                discard([folder] if url_of(folder) else [])


def is_kept(work_dir: Path) -> bool:
    return any(work_dir.absolute().is_relative_to(area) for area in _KEPT_AREAS)


def _sweep(folder: Path) -> None:
    """Frees the room that half-written files take."""
    with suppress(OSError):
        for path in folder.rglob(TEMPORARY_GLOB):
            path.unlink(missing_ok=True)
