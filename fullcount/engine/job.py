"""The worker's side of a job: claiming units, running them, and leaving receipts in its folder."""

import os
import pickle
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fullcount.engine.spare_cores import SpareCores
from fullcount.engine.storage import atomic_path, recorded_writes
from fullcount.engine.units import Receipt, Unit

# Beam's threads find their job here, and so share the function's state instead of copying it.
LIVE_WORKERS: dict[str, Callable[[], None]] = {}


@dataclass
class Job:
    function: Callable[[Any], Receipt]
    units: Sequence[Unit]
    folder: Path
    idle_cores: int = 0
    total_cores: int = 1
    failure: Exception | None = None

    @cached_property
    def spare_cores(self) -> SpareCores:
        return SpareCores(self.idle_cores, self.total_cores)

    def save(self) -> None:
        """Stores the job for workers in other processes."""
        import cloudpickle

        (self.folder / "job").write_bytes(cloudpickle.dumps(self))

    @staticmethod
    def load(folder: Path) -> "Job":
        return pickle.loads((folder / "job").read_bytes())

    def run_unclaimed(self) -> None:
        """Runs units, largest first, until none is left. Beam's local runner never rebalances."""
        with self.spare_cores.offered():
            for index in sorted(range(len(self.units)), key=lambda i: -self.units[i].size):
                if self.failure or (self.folder / "stop").exists():
                    return
                if (self.folder / f"{index}.receipt").exists():
                    continue
                try:
                    os.close(os.open(self.folder / f"{index}.claim", os.O_CREAT | os.O_EXCL))
                except FileExistsError:
                    continue
                self.run(index)

    def run(self, index: int) -> None:
        try:
            with recorded_writes() as written:
                receipt = self.function(self.units[index])
            self._leave(f"{index}.receipt", pickle.dumps((receipt, _states(written))))
        except Exception as error:  # Beam would wrap it beyond recognition.
            self.failure = error  # A full disk has no room for the file below.
            self.stop()
            self._leave(f"{index}.failure", _pickle_failure(error))

    def _leave(self, name: str, content: bytes) -> None:
        with atomic_path(self.folder / name) as path:
            path.write_bytes(content)

    def reopen(self) -> int:
        """Frees every unit whose receipt and files are not all intact. Counts the others."""
        intact = {str(index) for index in self.finished() if self._is_intact(index)}
        for path in self.folder.iterdir():
            if path.stem not in intact:
                path.unlink()
        return len(intact)

    def _is_intact(self, index: int) -> bool:
        try:
            _, states = self._stored(index)
        except (pickle.UnpicklingError, EOFError, ValueError):
            return False
        return states == _states(states)

    def _stored(self, index: int) -> tuple[Receipt, dict[Path, tuple[int, int]]]:
        return pickle.loads((self.folder / f"{index}.receipt").read_bytes())

    def stop(self) -> None:
        with suppress(OSError):  # On a full disk, the workers' next write stops them.
            (self.folder / "stop").touch()

    def finished(self, kind: str = "receipt") -> list[int]:
        names = (name.partition(".") for name in os.listdir(self.folder))
        return sorted(int(index) for index, _, suffix in names if suffix == kind)

    def receipts(self) -> list[Receipt]:
        """What the workers left, in unit order. Raises the first unit's failure, if any."""
        if failed := self.finished("failure"):
            error, trace = pickle.loads((self.folder / f"{failed[0]}.failure").read_bytes())
            raise error from WorkerTraceback(trace)
        return [self._stored(index)[0] for index in self.finished()]


class WorkerTraceback(Exception):
    """Where in the worker an exception was raised."""


def run_worker(element: tuple[int, Any], folder: str) -> None:
    """What the local runner maps over its workers."""
    LIVE_WORKERS[folder]()


def run_saved(folder: str) -> None:
    """What a worker process does."""
    Job.load(Path(folder)).run_unclaimed()


def _states(paths: Iterable[Path]) -> dict[Path, tuple[int, int]]:
    found = {path: path.stat() for path in paths if path.exists()}
    return {path: (state.st_size, state.st_mtime_ns) for path, state in found.items()}


def _pickle_failure(error: Exception) -> bytes:
    trace = "".join(traceback.format_exception(error))
    try:
        outcome = pickle.dumps((error, trace))
        pickle.loads(outcome)
    except Exception:  # Some libraries' exceptions do not survive pickling.
        outcome = pickle.dumps((RuntimeError(f"{type(error).__name__}: {error}"), trace))
    return outcome
