"""A job whose workers share nothing but an object store, which holds all that they exchange.

Plans how units get their parts of earlier jobs' files from a store, in few and large requests.

Asked for one by one, the parts would take a request for each unit and file. Where that is many, a
job in between copies them so that each unit's lie together.
"""

import functools
import pickle
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fullcount.engine.job import PICKLING, Job, forget_other_runs_code
from fullcount.engine.ledger import Receipt, Unit
from fullcount.engine.processes import unpickled_failure
from fullcount.errors import InputError, LedgerError
from fullcount.storage import mirror, objects
from fullcount.storage.client import TRAFFIC, concurrently
from fullcount.storage.files import atomic_path, recorded_writes
from fullcount.storage.locks import confirm_leases
from fullcount.storage.mirror import Mirror, Shipment, pack, ship
from fullcount.storage.objects import RANGE_BYTES
from fullcount.storage.paths import Url
from fullcount.storage.spans import Parcel, Span, delivered, joined, located

# A progress bar asks far more often than a listing is worth.
_LOOK_SECONDS = 2.0


def always(path: Path) -> bool:
    """For `stays`."""
    return True


@dataclass
class StoredJob(Job):
    """`folder` is in a mirror, and only names the place in the store.

    Attributes:
        parcels: What each unit gets before it starts.
        stays: Whether a file that a unit wrote is only for later jobs. The command gets the others.
    """

    parcels: Mapping[int, Sequence[Parcel]] = field(default_factory=dict)
    stays: Callable[[Path], bool] = always
    # Workers of an earlier attempt may still be running, and must see neither its job nor its stop.
    attempt: str = field(default_factory=lambda: uuid.uuid4().hex)
    _mirror: Mirror | None = None
    _outcomes: dict[int, Any] = field(default_factory=dict)
    _progress: tuple[float, Sequence[int]] = (0.0, ())

    @property
    def url(self) -> Url:
        return Url(mirror.address(self.folder))

    @property
    def entry(self) -> Callable[[int], None]:
        return functools.partial(_run_stored, url=self.url, attempt=self.attempt)

    def save(self) -> None:
        parts = {span.path for unit in self.units for span in unit.reads()}
        mirror.send(path for path in map(Path, parts) if path.exists())
        shipment = ship((self.function, self.units, dict(self.parcels)), besides=parts)
        self._leave(f"job-{self.attempt}", pickle.dumps(shipment))

    def _leave(self, name: str, content: bytes) -> None:
        objects.write(self.url / name, content)

    def _outcome(self, index: int) -> bytes:
        assert self._mirror
        with recorded_writes() as written, mirror.naming_urls():
            try:
                with delivered(self.parcels.get(index, ()), self._mirror.root):
                    receipt = self.function(self.units[index])
                sizes = {path: path.stat().st_size for path in written if path.exists()}
                mirror.send(sizes)
            finally:
                for path in filter(mirror.url_of, written):
                    mirror.forget(path)
        return pickle.dumps(pack((receipt, sizes, TRAFFIC.take())))

    def _names(self) -> Iterable[str]:
        return objects.children(self.url)

    def _stored(self, index: int) -> tuple[Receipt, Any, Mapping[str, int]]:
        if index not in self._outcomes:
            shipment: Shipment = pickle.loads(objects.read(self.url / f"{index}.receipt") or b"")
            self._outcomes[index] = shipment.unpack(mirror.own_mirror)
        return self._outcomes[index]

    def reopen(self) -> int:
        names = list(self._names())
        finished = [int(name.partition(".")[0]) for name in names if name.endswith(".receipt")]
        written = dict(zip(finished, concurrently(self._written, finished), strict=True))
        folders = {Url(mirror.address(p.parent)) for own in written.values() for p in own or ()}
        listed = concurrently(objects.find, folders)
        sizes = {mirror.mirrored(file): file.size for own in listed for file in own.values()}
        self._earlier = {
            index
            for index, own in written.items()
            if own is not None and own.items() <= sizes.items()
        }
        self._outcomes = {index: self._outcomes[index] for index in self._earlier}
        kept = {f"{index}.receipt" for index in self._earlier}
        if stale := [n for n in names if n not in kept and not n.startswith(("job-", "stop-"))]:
            confirm_leases()
            objects.remove([self.url / name for name in stale])
        return len(self._earlier)

    def _written(self, index: int) -> Mapping[Path, int] | None:
        with suppress(pickle.UnpicklingError, EOFError, ValueError):
            return self._stored(index)[1]
        return None

    def done_so_far(self) -> Sequence[int]:
        if time.monotonic() > self._progress[0]:
            with suppress(InputError):
                self._progress = time.monotonic() + _LOOK_SECONDS, self.finished()
        return self._progress[1]

    def stop(self) -> None:
        with suppress(InputError):  # Without the store, the workers' next request stops them.
            self._leave(f"stop-{self.attempt}", b"stop")

    def receipts(self) -> list[Receipt]:
        if failed := self.finished("failure"):
            raise unpickled_failure(objects.read(self.url / f"{failed[0]}.failure") or b"")
        concurrently(self._stored, range(len(self.units)))
        receipts = super().receipts()
        written = {path: size for own in self._outcomes.values() for path, size in own[1].items()}
        for path in written:  # An interrupted job of this process may have left an older one.
            mirror.forget(path)
        wanted = {path: size for path, size in written.items() if not self.stays(path)}
        mirror.fetch({p: objects.known(str(mirror.url_of(p)), n) for p, n in wanted.items()})
        return receipts

    def remove(self) -> None:
        """It goes with its work area."""


def _run_stored(index: int, url: Url, attempt: str) -> None:
    if not any(objects.read(url / name) for name in (f"stop-{attempt}", f"{index}.receipt")):
        with PICKLING:
            job = _load(url, attempt)
        job.run(index)


@functools.lru_cache(maxsize=1)
def _load(url: Url, attempt: str) -> StoredJob:
    """Its mirror goes once another job has come and its last unit has ended."""
    if (content := objects.read(url / f"job-{attempt}")) is None:
        raise InputError(
            f"A worker cannot see {url}. Give every worker the command's endpoint and credentials."
        )
    forget_other_runs_code(url)
    own = Mirror()
    function, units, parcels = pickle.loads(content).unpack(lambda: own)
    return StoredJob(function, units, own.path(url), parcels=parcels, attempt=attempt, _mirror=own)


# A regrouping unit takes enough to give each unit a request of this size, within these bounds.
_REQUEST_BYTES, _FEWEST_BYTES, _MOST_BYTES = 2 * 2**20, 32 * 2**20, 2**30
# Saving fewer requests does not pay for a job.
_FEW_REQUESTS = 64


@dataclass(frozen=True, kw_only=True)
class Regrouping(Unit):
    """Writes `parts` to the file `source`, end to end."""

    parts: Sequence[Span]

    def reads(self) -> Iterator[Span]:
        """All of a file's in one, since other units' parts lie between them only here."""
        starts = {part.path: part.offset for part in sorted(self.parts, reverse=True)}
        ends = {part.path: part.end for part in sorted(self.parts, key=lambda own: own.end)}
        return (Span(path, start, ends[path] - start) for path, start in starts.items())


def plan_parcels(
    units: Sequence[Unit], folder: Path
) -> tuple[dict[int, list[Parcel]], list[Regrouping]]:
    """By each unit's index, and any units that must first write files in `folder`."""
    wanted = {at: own for at, unit in enumerate(units) if (own := joined(unit.reads()))}
    by_file = defaultdict(list)
    for index, spans in wanted.items():
        for span in spans:
            by_file[span.path].append((index, span))
    sizes = {path: sum(span.size for _, span in own) for path, own in by_file.items()}
    groups = list(
        _groups(sizes, min(max(len(wanted) * _REQUEST_BYTES, _FEWEST_BYTES), _MOST_BYTES))
    )
    regrouped = len(sizes) + len(groups) * len(wanted) + 2 * sum(sizes.values()) // RANGE_BYTES
    if len(wanted) < 2 or sum(map(len, wanted.values())) <= 2 * regrouped + _FEW_REQUESTS:
        return {at: [Parcel(span, [span]) for span in spans] for at, spans in wanted.items()}, []
    parcels, regroupings = defaultdict(list), []
    for number, paths in enumerate(groups):
        path, size, by_unit = str(folder / str(number)), 0, defaultdict(list)
        for index, span in sorted(own for source in paths for own in by_file[source]):
            by_unit[index].append(span)
        for index, spans in by_unit.items():
            source = Span(path, size, sum(span.padded_size for span in spans))
            parcels[index].append(Parcel(source, spans))
            size = source.end
        parts = [span for spans in by_unit.values() for span in spans]
        regroupings.append(Regrouping(str(number), path, size, parts=parts))
    return parcels, regroupings


def _groups(sizes: dict[str, int], size_each: int) -> Iterator[list[str]]:
    group, total = [], 0
    for path, size in sizes.items():
        group.append(path)
        if (total := total + size) >= size_each:
            yield group
            group, total = [], 0
    if group:
        yield group


def regroup(unit: Regrouping) -> Receipt:
    with atomic_path(unit.source) as path, path.open("wb") as file:
        for part in unit.parts:
            name, offset = located(*part)
            with open(name, "rb") as source:
                source.seek(offset)
                for start in range(0, part.size, RANGE_BYTES):
                    size = min(RANGE_BYTES, part.size - start)
                    if file.write(source.read(size)) != size:
                        raise LedgerError(f"{part.path} is shorter than it was written. Run again.")
            file.write(bytes(part.padded_size - part.size))
    return Receipt(unit.key)
