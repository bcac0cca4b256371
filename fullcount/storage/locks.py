"""The locks that keep two runs apart: `flock` on a local folder, and a lease on one in a store.

A lease's holder keeps renewing it, by conditional writes. Another run takes over once it has seen
no renewal for the length of a lease.
"""

import errno
import fcntl
import json
import math
import operator
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar, copy_context
from pathlib import Path

from fullcount.errors import InputError, LockLost, notify
from fullcount.storage.files import LOCK_FILE
from fullcount.storage.objects import VersionedObject, require_conditional_writes
from fullcount.storage.paths import Location, Url
from fullcount.timers import repeating

_LEASE_VERSION = 1
_LEASE_SECONDS, _RENEWALS_IN_A_LEASE, _POLL_SECONDS = 30.0, 6, 1.0
# For this share of a lease after a renewal, the holder need not ask whether it still holds it.
_FRESH_SHARE = 0.1
# S3 refuses a client whose clock is further off.
_CLOCK_ERROR_SECONDS = 15 * 60

_held: ContextVar[tuple["_Lease", ...]] = ContextVar("leases", default=())
# What NFS without its lock daemon, Lustre and some FUSE mounts answer.
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL)


class _Lease:
    def __init__(self, folder: Url) -> None:
        self.folder, self._file, self._writing = (
            folder,
            VersionedObject(folder / LOCK_FILE),
            threading.Lock(),
        )
        self._holder, self._writes, self._is_lost = uuid.uuid4().hex, 0, False
        self._is_released = False
        self._renewed_at = -math.inf, -math.inf
        self.background_writers: dict[Url, threading.Thread] = {}

    def acquire(self, waiting: str) -> None:
        watched, since, is_announced = None, 0.0, False
        while True:
            left = _seconds_left(content := self._file.read())
            is_free, self._is_lost = left is None or left < -_CLOCK_ERROR_SECONDS, False
            if not is_free and content != watched:
                watched, since = content, time.monotonic()
            if (is_free or time.monotonic() - since > _LEASE_SECONDS) and self._write():
                return
            if not is_announced:  # Also after a lost race, whose winner may end before we look.
                notify(f"{waiting} A dead run's lock frees itself in {_LEASE_SECONDS:g} s.")
                is_announced = True
            time.sleep(_POLL_SECONDS)

    def confirm(self) -> None:
        if not (self._is_fresh() or self._write()):
            raise LockLost(
                f"{self.folder}: another run took over the lock, since this one had not renewed it "
                f"for {_LEASE_SECONDS:g} s. Nothing more was committed. Run again."
            )

    def _is_fresh(self) -> bool:
        """Whether it was renewed so recently that no other run can have taken over."""
        age = max(map(operator.sub, _clocks(), self._renewed_at))
        return age < _FRESH_SHARE * _LEASE_SECONDS and not (self._is_lost or self._is_released)

    def renewing(self) -> AbstractContextManager[None]:
        return repeating(self._write, _LEASE_SECONDS / _RENEWALS_IN_A_LEASE)

    def release(self) -> None:
        with suppress(InputError):  # It then expires.
            self._write(is_held=False)

    def _write(self, is_held: bool = True) -> bool:
        with self._writing:
            if self._is_lost or self._is_released:
                return False
            self._is_released = not is_held
            self._writes += 1
            state = {"version": _LEASE_VERSION, "holder": self._holder, "writes": self._writes}
            started, until = _clocks(), time.time() + _LEASE_SECONDS if is_held else None
            if not self._file.replace(content := json.dumps(state | {"until": until}).encode()):
                # An earlier write of ours may have arrived although it seemed to fail.
                is_ours = self._holder.encode() in (self._file.read() or b"")
                self._is_lost = not (is_ours and self._file.replace(content))
            self._renewed_at = started
            return not self._is_lost


def _clocks() -> tuple[float, float]:
    """The first stands still while the machine sleeps, and the second can be set back."""
    return time.monotonic(), time.time()


def _seconds_left(content: bytes | None) -> float | None:
    """Until a lease expires, by this machine's clock. None if it is released or unreadable."""
    with suppress(ValueError, TypeError, KeyError):
        return json.loads(content or b"")["until"] - time.time()
    return None


@contextmanager
def _leased(folder: Url, waiting: str) -> Iterator[None]:
    """A lease on a folder covers all that is below it."""
    if any(folder.is_relative_to(held_lease.folder) for held_lease in _held.get()):
        yield
        return
    require_conditional_writes(folder)
    lease = _Lease(folder)
    lease.acquire(waiting)
    token = _held.set((*_held.get(), lease))
    try:
        with lease.renewing():
            try:
                yield
            except Exception:  # An interrupt does not wait.
                wait_for_background()
                raise
            wait_for_background()
    finally:
        _held.reset(token)
        lease.release()


def confirm_leases() -> None:
    """Call this before a commit or a removal. Raises LockLost if another run has taken over."""
    for lease in _held.get():
        lease.confirm()


def in_background(folder: Url, write: Callable[[], None]) -> None:
    """Writes to `folder` while the run goes on. The outermost lease is held until that is done.

    It is for what only saves later runs time, so a failure does not fail this run.
    """

    def attempt() -> None:
        try:
            write()
        except LockLost:  # The run has been interrupted, or finds that out itself.
            return
        except (InputError, OSError) as error:
            notify(f"{folder} is incomplete, so the next run may take longer. {error}")

    wait_for_background(folder)
    writer = threading.Thread(target=copy_context().run, args=[attempt], daemon=True)
    _held.get()[0].background_writers[folder] = writer
    writer.start()


def wait_for_background(folder: Url | None = None) -> None:
    """Waits for what `in_background` writes to this folder, or to any."""
    for lease in _held.get():
        for written, writer in lease.background_writers.items():
            if folder in (None, written):
                writer.join()


@contextmanager
def locked(folder: Location, waiting: str | None) -> Iterator[None]:
    """Holds `folder` for this process, after saying `waiting` if another has it.

    The system frees the lock when its process ends, so a killed run leaves none behind.
    """
    if isinstance(folder, Url):
        with _leased(folder, waiting or ""):
            yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder / LOCK_FILE, os.O_CREAT | os.O_RDWR, 0o666)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if waiting:
                notify(waiting)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            notify("The output's file system has no locks, so do not start two runs in it at once.")
        yield
    finally:
        os.close(descriptor)


def is_locked(folder: Location) -> bool:
    if isinstance(folder, Url):
        return (_seconds_left(VersionedObject(folder / LOCK_FILE).read()) or 0) > 0
    return isinstance(_lock_error(folder), BlockingIOError)


def is_known_to_be_free(folder: Path) -> bool:
    """Whether no process holds the lock. False on a file system without locks."""
    return _lock_error(folder) is None


def _lock_error(folder: Path) -> OSError | None:
    try:
        with (folder / LOCK_FILE).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return error
    return None
