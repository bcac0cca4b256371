"""The worker's side of a job: claiming units, running them, and leaving receipts in its folder."""

import os
import pickle
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fullcount.engine.spare_cores import SpareCores
from fullcount.engine.storage import atomic_path
from fullcount.engine.units import Receipt, Unit

# Threads find their job here, and so share the function's state instead of copying it.
LIVE_JOBS: dict[str, "Job"] = {}


@dataclass
class Job:
    function: Callable[[Any], Receipt]
    units: Sequence[Unit]
    folder: Path
    idle_cores: int = 0
    total_cores: int = 1

    @cached_property
    def spare_cores(self) -> SpareCores:
        return SpareCores(self.idle_cores, self.total_cores)

    def save(self) -> None:
        """Stores the job for workers in other processes."""
        import cloudpickle

        with (self.folder / "job").open("wb") as file:
            pickle.dump(sys.path, file)
            cloudpickle.dump(self, file)

    def run_unclaimed(self) -> None:
        """Runs units, largest first, until none is left. Beam's local runner never rebalances."""
        with self.spare_cores.offered():
            for index in sorted(range(len(self.units)), key=lambda i: -self.units[i].size):
                if (self.folder / "stop").exists():
                    return
                try:
                    os.close(os.open(self.folder / f"{index}.claim", os.O_CREAT | os.O_EXCL))
                except FileExistsError:
                    continue
                self.run(index)

    def run(self, index: int) -> None:
        try:
            outcome, kind = pickle.dumps(self.function(self.units[index])), "receipt"
        except Exception as error:  # Beam would wrap it beyond recognition.
            self.stop()
            outcome, kind = _pickle_failure(error), "failure"
        with atomic_path(self.folder / f"{index}.{kind}") as path:
            path.write_bytes(outcome)

    def stop(self) -> None:
        (self.folder / "stop").touch()

    def finished(self, kind: str = "receipt") -> list[int]:
        names = (name.partition(".") for name in os.listdir(self.folder))
        return sorted(int(index) for index, _, suffix in names if suffix == kind)

    def receipts(self) -> list[Receipt]:
        """What the workers left, in unit order. Raises the first unit's failure, if any."""
        if failed := self.finished("failure"):
            error, trace = pickle.loads((self.folder / f"{failed[0]}.failure").read_bytes())
            raise error from WorkerTraceback(trace)
        return [pickle.loads((self.folder / f"{i}.receipt").read_bytes()) for i in self.finished()]


class WorkerTraceback(Exception):
    """Where in the worker an exception was raised."""


def run_worker(element: tuple[int, Any], folder: str) -> None:
    """What the local runner maps over its workers."""
    (LIVE_JOBS.get(folder) or _load(folder)).run_unclaimed()


def run_unit(element: tuple[int, Any], folder: str) -> None:
    """What any other runner maps over the units' numbers."""
    _load(folder).run(element[0])


def _load(folder: str) -> Job:
    with Path(folder, "job").open("rb") as file:
        sys.path += [entry for entry in pickle.load(file) if entry not in sys.path]
        return pickle.load(file)


def _pickle_failure(error: Exception) -> bytes:
    trace = "".join(traceback.format_exception(error))
    try:
        outcome = pickle.dumps((error, trace))
        pickle.loads(outcome)
    except Exception:  # Some libraries' exceptions do not survive pickling.
        outcome = pickle.dumps((RuntimeError(f"{type(error).__name__}: {error}"), trace))
    return outcome
