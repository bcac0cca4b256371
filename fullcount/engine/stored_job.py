"""A job whose workers share only an object store, through which they exchange everything.

Units read ranges of earlier jobs' files. Fetching each range would take a request for each unit and
file. Where that is many, a regrouping job first copies the ranges so that each unit's lie together.
"""

import functools
import pickle
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fullcount.engine.job import (
    UNPICKLING,
    UNREADABLE_PICKLE,
    Job,
    forget_other_runs_code,
    unseen_by_worker,
)
from fullcount.engine.ledger import Receipt, Unit, ranges_by_size
from fullcount.engine.processes import pickled_failure, unpickled_failure
from fullcount.errors import InputError, LedgerError
from fullcount.storage import mirror, objects
from fullcount.storage.byte_ranges import ByteRange, Download, joined, local_range, prefetched
from fullcount.storage.client import TRAFFIC, StoreUnavailable, concurrently
from fullcount.storage.files import atomic_path, recorded_writes
from fullcount.storage.locks import confirm_leases
from fullcount.storage.mirror import Mirror, PortablePickle, pack, pickle_with_files
from fullcount.storage.objects import RANGE_BYTES
from fullcount.storage.paths import Url

# The least time between two listings for a progress bar.
_POLL_SECONDS = 2.0
# A regrouping unit takes enough to give each unit a request of this size, within these bounds.
_REQUEST_BYTES, _FEWEST_BYTES, _MOST_BYTES = 2 * 2**20, 32 * 2**20, 2**30
# Saving fewer requests does not pay for a job.
_FEW_REQUESTS = 64


def always(path: Path) -> bool:
    """For `run_units`' `stays`: every file may stay in the store."""
    return True


@dataclass
class StoredJob(Job):
    """A job in a store. `folder` is a mirrored path, which only serves to name its URL.

    Attributes:
        downloads: The ranges that each unit fetches before it starts.
        stays: Whether a file that a unit wrote is only for later jobs. The command gets the others.
    """

    downloads: Mapping[int, Sequence[Download]] = field(default_factory=dict)
    stays: Callable[[Path], bool] = always
    # Workers of an earlier attempt may still be running, and must see neither its job nor its stop.
    attempt: str = field(default_factory=lambda: uuid.uuid4().hex)
    _outcomes: dict[int, Any] = field(default_factory=dict)
    _progress: tuple[float, Sequence[int]] = (0.0, ())

    @property
    def url(self) -> Url:
        return Url(mirror.address(self.folder))

    @property
    def entry(self) -> Callable[[int], None]:
        return functools.partial(_run_stored, url=self.url, attempt=self.attempt)

    @property
    def _parts(self) -> set[str]:
        return {byte_range.path for unit in self.units for byte_range in unit.reads()}

    def send_parts(self) -> None:
        """Uploads the files that only this machine has, and of which units download ranges."""
        mirror.send(path for path in map(Path, self._parts) if path.exists())

    def save(self) -> None:
        portable = pickle_with_files(
            (self.function, self.units, dict(self.downloads)), besides=self._parts
        )
        self._write(f"job-{self.attempt}", pickle.dumps(portable))

    def _write(self, name: str, content: bytes) -> None:
        objects.write(self.url / name, content)

    def _outcome(self, index: int) -> bytes:
        with recorded_writes() as written, mirror.naming_urls():
            try:
                with prefetched(self.downloads.get(index, ()), self._scratch()):
                    receipt = self.function(self.units[index])
                sizes = {path: path.stat().st_size for path in written if path.exists()}
                self._send(index, sizes)
            finally:
                for path in filter(mirror.url_of, written):
                    mirror.forget(path)
        return pickle.dumps(pack((receipt, sizes, TRAFFIC.take())))

    def _scratch(self) -> Path:
        return mirror.own_mirror().root

    def _send(self, index: int, files: Iterable[Path]) -> None:
        mirror.send(files)

    def _names(self) -> Iterable[str]:
        return objects.children(self.url)

    def _stored(self, index: int) -> tuple[Receipt, Any, Mapping[str, int]]:
        if index not in self._outcomes:
            portable: PortablePickle = pickle.loads(
                objects.read(self.url / f"{index}.receipt") or b""
            )
            self._outcomes[index] = portable.unpack(mirror.own_mirror)
        return self._outcomes[index]

    def reopen(self) -> int:
        names = list(self._names())
        finished = [int(name.partition(".")[0]) for name in names if name.endswith(".receipt")]
        written = dict(zip(finished, concurrently(self._written, finished), strict=True))
        folders = {Url(mirror.address(p.parent)) for files in written.values() for p in files or ()}
        listed = concurrently(objects.find, folders)
        sizes = {
            mirror.mirrored(file): file.size for listing in listed for file in listing.values()
        }
        self._earlier = {
            index
            for index, files in written.items()
            if files is not None and files.items() <= sizes.items()
        }
        self._outcomes = {index: self._outcomes[index] for index in self._earlier}
        kept = {f"{index}.receipt" for index in self._earlier}
        if stale := [n for n in names if n not in kept and not n.startswith(("job-", "stop-"))]:
            confirm_leases()
            objects.remove([self.url / name for name in stale])
        return len(self._earlier)

    def _written(self, index: int) -> Mapping[Path, int] | None:
        with suppress(*UNREADABLE_PICKLE):
            return self._stored(index)[1]
        return None

    def done_so_far(self) -> Sequence[int]:
        if time.monotonic() > self._progress[0]:
            with suppress(InputError):
                self._progress = time.monotonic() + _POLL_SECONDS, self.finished()
        return self._progress[1]

    def stop(self) -> None:
        with suppress(InputError):  # Without the store, the workers' next request stops them.
            self._write(f"stop-{self.attempt}", b"stop")

    def receipts(self) -> list[Receipt]:
        if failed := self.finished("failure"):
            raise unpickled_failure(objects.read(self.url / f"{failed[0]}.failure") or b"")
        concurrently(self._stored, range(len(self.units)))
        receipts = super().receipts()
        written = {
            path: size for _, sizes, _ in self._outcomes.values() for path, size in sizes.items()
        }
        for path in written:  # An interrupted job of this process may have left an older one.
            mirror.forget(path)
        to_fetch = {path: size for path, size in written.items() if not self.stays(path)}
        mirror.fetch({p: objects.known(str(mirror.url_of(p)), n) for p, n in to_fetch.items()})
        return receipts

    def remove(self) -> None:
        """Does nothing, since the job's objects are removed with the work area."""


class _Needless(Exception):
    """Another worker has finished the unit, or the command has finished with the whole job."""


@dataclass(kw_only=True)
class _WorkersJob(StoredJob):
    """A stored job on a worker, which a runner may give a unit that is running or done already."""

    job_mirror: Mirror
    _running: dict[int, threading.Lock] = field(default_factory=dict)

    def run(self, index: int) -> None:
        # Two runs of a unit in one process would remove each other's files.
        with self._running.setdefault(index, threading.Lock()), suppress(_Needless):
            if self._has(f"stop-{self.attempt}") or self._has(f"{index}.receipt"):
                return
            try:
                self._write(f"{index}.receipt", self._outcome(index))
            except (_Needless, StoreUnavailable):  # Another worker may be able to reach the store.
                raise
            except Exception as error:
                self._require_needed(index)
                self.stop()
                self._write(f"{index}.failure", pickled_failure(error))

    def _scratch(self) -> Path:
        return self.job_mirror.root

    def _send(self, index: int, files: Iterable[Path]) -> None:
        self._require_needed(index)
        mirror.send(files)

    def _require_needed(self, index: int) -> None:
        """A worker that was cut off must not write into a run that has gone on without it."""
        if self._has(f"{index}.receipt") or not self._has(f"job-{self.attempt}"):
            raise _Needless

    def _has(self, name: str) -> bool:
        return objects.look_up(self.url / name) is not None


def _run_stored(index: int, url: Url, attempt: str) -> None:
    with UNPICKLING:
        job = _load(url, attempt)
    job.run(index)


@functools.lru_cache(maxsize=1)
def _load(url: Url, attempt: str) -> _WorkersJob:
    """Loads a job into a new mirror, which lasts until the next job and its own last unit."""
    if (content := objects.read(url / f"job-{attempt}")) is None:
        raise unseen_by_worker(url)
    forget_other_runs_code(url)
    job_mirror = Mirror()
    function, units, downloads = pickle.loads(content).unpack(lambda: job_mirror)
    folder = job_mirror.path(url)
    return _WorkersJob(
        function, units, folder, downloads=downloads, attempt=attempt, job_mirror=job_mirror
    )


@dataclass(frozen=True, kw_only=True)
class Regrouping(Unit):
    """Writes `parts` to the file `source`, end to end."""

    parts: Sequence[ByteRange]

    def reads(self) -> Iterator[ByteRange]:
        """One range for each file, since this unit reads the parts of all later units."""
        starts = {part.path: part.offset for part in sorted(self.parts, reverse=True)}
        ends = {part.path: part.end for part in sorted(self.parts, key=lambda part: part.end)}
        return (ByteRange(path, start, ends[path] - start) for path, start in starts.items())


def plan_downloads(
    units: Sequence[Unit], folder: Path
) -> tuple[dict[int, list[Download]], list[Regrouping]]:
    """Each unit's downloads by its index, and any units that must first regroup into `folder`."""
    reads = {index: ranges for index, unit in enumerate(units) if (ranges := joined(unit.reads()))}
    by_file = defaultdict(list)
    for index, ranges in reads.items():
        for byte_range in ranges:
            by_file[byte_range.path].append((index, byte_range))
    sizes = {
        path: sum(byte_range.size for _, byte_range in parts) for path, parts in by_file.items()
    }
    target = min(max(len(reads) * _REQUEST_BYTES, _FEWEST_BYTES), _MOST_BYTES)
    files = list(sizes)
    groups = [files[start:end] for start, end in ranges_by_size(list(sizes.values()), target)]
    regrouped = len(sizes) + len(groups) * len(reads) + 2 * sum(sizes.values()) // RANGE_BYTES
    if len(reads) < 2 or sum(map(len, reads.values())) <= 2 * regrouped + _FEW_REQUESTS:
        direct = {
            i: [Download(byte_range, [byte_range]) for byte_range in ranges]
            for i, ranges in reads.items()
        }
        return direct, []
    downloads, regroupings = defaultdict(list), []
    for number, paths in enumerate(groups):
        path, size, by_unit = str(folder / str(number)), 0, defaultdict(list)
        for index, byte_range in sorted(part for source in paths for part in by_file[source]):
            by_unit[index].append(byte_range)
        for index, ranges in by_unit.items():
            source = ByteRange(path, size, sum(byte_range.padded_size for byte_range in ranges))
            downloads[index].append(Download(source, ranges))
            size = source.end
        parts = [byte_range for ranges in by_unit.values() for byte_range in ranges]
        regroupings.append(Regrouping(str(number), path, size, parts=parts))
    return downloads, regroupings


def regroup(unit: Regrouping) -> Receipt:
    with atomic_path(unit.source) as path, path.open("wb") as file:
        for part in unit.parts:
            name, offset = local_range(*part)
            with open(name, "rb") as source:
                source.seek(offset)
                for start in range(0, part.size, RANGE_BYTES):
                    size = min(RANGE_BYTES, part.size - start)
                    if file.write(source.read(size)) != size:
                        raise LedgerError(f"{part.path} is shorter than it was written. Run again.")
            file.write(bytes(part.padded_size - part.size))
    return Receipt(unit.key)
