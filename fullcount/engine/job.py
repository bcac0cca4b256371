"""The worker's side of a job: running units, and leaving receipts in its folder."""

import functools
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fullcount.engine.processes import pickled_failure, unpickled_failure
from fullcount.engine.units import Receipt, Unit
from fullcount.errors import InputError
from fullcount.storage.files import WORK_FOLDER, atomic_path, recorded_writes

_pickling = threading.Lock()


@dataclass
class Job:
    function: Callable[[Any], Receipt]
    units: Sequence[Unit]
    folder: Path
    failure: Exception | None = None

    def save(self) -> None:
        """Stores the job for workers in other processes, once."""
        import cloudpickle

        with _pickling:
            if not (self.folder / "job").exists():
                self._leave("job", cloudpickle.dumps(self))

    def run(self, index: int) -> None:
        try:
            with recorded_writes() as written:
                receipt = self.function(self.units[index])
            self._leave(f"{index}.receipt", pickle.dumps((receipt, _states(written))))
        except Exception as error:  # Beam would wrap it beyond recognition.
            self.failure = error  # A full disk has no room for the file below.
            self.stop()
            self._leave(f"{index}.failure", pickled_failure(error))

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

    @property
    def is_stopped(self) -> bool:
        return self.failure is not None or (self.folder / "stop").exists()

    def left(self) -> list[int]:
        """The units without a receipt, largest first."""
        left = sorted(set(range(len(self.units))) - set(self.finished()))
        return sorted(left, key=lambda index: -self.units[index].size)

    def stop(self) -> None:
        with suppress(OSError):  # On a full disk, the workers' next write stops them.
            (self.folder / "stop").touch()

    def finished(self, kind: str = "receipt") -> list[int]:
        names = (name.partition(".") for name in os.listdir(self.folder))
        return sorted(int(index) for index, _, suffix in names if suffix == kind)

    def receipts(self) -> list[Receipt]:
        """What the workers left, in unit order. Raises the first unit's failure, if any."""
        if failed := self.finished("failure"):
            raise unpickled_failure((self.folder / f"{failed[0]}.failure").read_bytes())
        return [self._stored(index)[0] for index in self.finished()]


def run_saved(index: int, folder: str) -> None:
    """Runs a unit in another process, unless it is done."""
    if not any(Path(folder, name).exists() for name in ("stop", f"{index}.receipt")):
        _saved_job(folder).run(index)


def load_saved(folder: str) -> None:
    """Gets ready for units. The job may be over by now, and any other fault shows with a unit."""
    with suppress(Exception):
        if not Path(folder, "stop").exists():
            _saved_job(folder)


def _saved_job(folder: str) -> Job:
    try:
        saved = Path(folder, "job").stat()
    except OSError:
        raise InputError(
            f"A worker cannot see {folder}. Mount the output folder (for `fullcount stats`, "
            "TMPDIR) on every worker, at the same path."
        ) from None
    with _pickling:
        return _load(Path(folder), saved.st_mtime_ns)


@functools.lru_cache(maxsize=1)
def _load(folder: Path, saved_at: int) -> Job:
    _forget_other_runs_code(folder)
    return pickle.loads((folder / "job").read_bytes())


def _forget_other_runs_code(folder: Path) -> None:
    """Workers outlive a run, and the next one may bring other modules of the same names."""
    for entry in map(Path, list(sys.path)):
        if WORK_FOLDER in entry.parts and not folder.is_relative_to(entry.parent):
            sys.path.remove(str(entry))
            for name, module in list(sys.modules.items()):
                if str(getattr(module, "__dict__", {}).get("__file__")).startswith(f"{entry}/"):
                    del sys.modules[name]


def _states(paths: Iterable[Path]) -> dict[Path, tuple[int, int]]:
    found = {path: path.stat() for path in paths if path.exists()}
    return {path: (state.st_size, state.st_mtime_ns) for path, state in found.items()}
