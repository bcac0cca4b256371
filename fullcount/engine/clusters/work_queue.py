"""Lets one Beam job serve a whole run: its tasks take each step's units from a shared folder.

The command names its current job in the file `offer`. A task claims a unit by creating a file that
is named after it. Both rewrite their file every few seconds, and one that stays the same for a
lease has lost its writer.
"""

import math
import pickle
import threading
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial

from fullcount.engine.job import ATTEMPTS, Job
from fullcount.errors import InputError, WorkerDied, notify
from fullcount.storage.client import concurrently
from fullcount.storage.locations import children, create_file, read_file, remove_file, write_file
from fullcount.storage.paths import Location
from fullcount.timers import repeating

_RENEWAL_SECONDS, _LEASE_SECONDS = 5.0, 30.0
# After this long without a job, as during training, the tasks end and leave the cluster to others.
_IDLE_SECONDS = 120.0
_OFFER, _NO_JOB = "offer", "-"


class WorkQueue:
    """The command's side. Its tasks end when `stack` is closed."""

    def __init__(self, folder: Location, width: int, stack: ExitStack) -> None:
        """`width` is about the number of tasks that will run at once."""
        self.folder, self.task = folder, partial(_take_units, folder, width)
        self._job_name, self._idle_since = _NO_JOB, math.inf
        self._lock, self._is_open = threading.RLock(), True
        self._renew()
        stack.callback(self.close)
        stack.enter_context(repeating(self._renew, _RENEWAL_SECONDS))

    def hold(self) -> bool:
        """Keeps the tasks for another job, unless they have been told to end."""
        with self._lock:
            self._idle_since = math.inf
            return self._is_open

    def close(self) -> None:
        with self._lock, suppress(InputError):  # The offer then expires.
            self._is_open, self._idle_since = False, math.inf
            remove_file(self.folder / _OFFER)

    def run(self, job: Job, left: Sequence[int], require_tasks: Callable[[], None]) -> None:
        """Offers the units that are `left`, until all are done or one has failed."""
        name, started = uuid.uuid4().hex, time.monotonic()
        write_file(self.folder / f"{name}.job", pickle.dumps((job.entry, left)))
        claims, next_check = _Claims(self.folder / name), started
        try:
            self._job_name = name
            self._renew()
            while left := job.left_unless_failed():
                if time.monotonic() >= next_check:
                    require_tasks()
                    claims.expire(job, left)
                    next_check = time.monotonic() + _RENEWAL_SECONDS
                _pause(started)
        finally:
            self._job_name, self._idle_since = _NO_JOB, time.monotonic()

    def _renew(self) -> None:
        with self._lock:
            if time.monotonic() - self._idle_since > _IDLE_SECONDS:
                self.close()
            elif self._is_open:
                write_file(self.folder / _OFFER, f"{self._job_name} ".encode() + _token())


class _Lease:
    """Follows a file by this machine's clock, since the writer's may differ."""

    def __init__(self) -> None:
        self._content: bytes | None = None
        self._since = time.monotonic()

    def has_expired(self, content: bytes | None) -> bool:
        if content != self._content:
            self._content, self._since = content, time.monotonic()
        return time.monotonic() - self._since > _LEASE_SECONDS


class _Claims:
    """The claims on one job's units, as the command sees them."""

    def __init__(self, folder: Location) -> None:
        self._folder, self._leases, self._losses = folder, dict[int, _Lease](), Counter[int]()

    def expire(self, job: Job, left: Sequence[int]) -> None:
        """Frees the units of workers that have died or are cut off."""
        running = sorted(_claimed(self._folder).intersection(left))
        contents = concurrently(read_file, (self._folder / str(index) for index in running))
        for index, content in zip(running, contents, strict=True):
            if self._leases.setdefault(index, _Lease()).has_expired(content):
                self._losses[index] += 1
                if self._losses[index] == ATTEMPTS:
                    raise WorkerDied(
                        f"{job.units[index].source}: {ATTEMPTS} workers died on the same work "
                        "unit. If they ran out of memory, give them more, or fewer slots."
                    )
                notify("A worker stopped answering. Its unfinished work runs again.")
                remove_file(self._folder / str(index))


def _take_units(folder: Location, width: int, task: int) -> None:
    """A task's whole life, which ends with the offer."""
    lease, job_name, listed_at, idle_since = _Lease(), _NO_JOB, None, time.monotonic()
    indices, candidates = list[int](), deque[int]()
    while (offer := read_file(folder / _OFFER)) and not lease.has_expired(offer):
        if (name := offer.split()[0].decode()) != job_name:
            job_name, indices, candidates = name, [], deque()
            if content := read_file(folder / f"{name}.job"):
                run_unit, indices = pickle.loads(content)
        if indices and not candidates and offer != listed_at:
            claimed = _claimed(folder / name)
            if free := [index for index in indices if index not in claimed]:
                # Each task starts at another of the largest units, so that few claims collide.
                candidates.extend(free[task % min(width, len(free)) :: width])
            else:
                listed_at = offer
        if not candidates:
            _pause(idle_since)
        elif create_file(claim := folder / name / str(index := candidates.popleft()), _token()):
            with repeating(partial(_renew_claim, folder, claim), _RENEWAL_SECONDS):
                run_unit(index)
            idle_since = time.monotonic()
        else:
            candidates.clear()


def _claimed(folder: Location) -> set[int]:
    return {int(claim.name) for claim in children(folder)}


def _renew_claim(folder: Location, claim: Location) -> None:
    if read_file(folder / _OFFER):  # Or the folder has been removed, and must stay so.
        write_file(claim, _token())


def _token() -> bytes:
    return uuid.uuid4().hex.encode()


def _pause(since: float) -> None:
    """Asks less and less often, since a store charges for each request."""
    time.sleep(min(0.1 + (time.monotonic() - since) / 20, 2))
