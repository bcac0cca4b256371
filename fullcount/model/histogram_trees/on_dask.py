"""Passes on a Dask cluster. Each worker makes its shards' pages, and keeps them on its own disk."""

import asyncio
import functools
import shutil
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import distributed
import numpy as np

from fullcount.engine import Parallelism
from fullcount.engine.clusters.dask import (
    DaskCluster,
    Reservation,
    needing_the_scheduler,
    wait_for_release,
)
from fullcount.engine.clusters.jobs import cluster_of
from fullcount.engine.processes import POOL, pickled_failure, unpickled_failure
from fullcount.engine.versions import library_versions, require_versions
from fullcount.errors import WorkerDied, naming, notify
from fullcount.model.histogram_trees.pages import Shard
from fullcount.model.histogram_trees.passes import (
    HistogramTask,
    PageWorker,
    Pass,
    Routes,
    Setup,
    Sums,
    Workers,
    pages_in,
)
from fullcount.model.options import MOST_BINS
from fullcount.storage.client import TRAFFIC
from fullcount.storage.files import check_disk
from fullcount.storage.mirror import Mirror, PortablePickle, naming_urls, pickle_with_files

# A pass that loses workers this often has a real fault.
_ATTEMPTS = 6
# Between checks for workers that have joined.
_POLL_SECONDS = 5.0
# Between checks for a lost worker among those that have not answered.
_PATIENCE_SECONDS = 1.0
# Smaller differences between workers' loads are not worth making pages again.
_TOLERATED_LOAD = 1.1


class _Task(NamedTuple):
    """One worker's part of a pass. It carries only what the worker does not know.

    Attributes:
        setup: With the command's versions, if the worker is new.
        owned: All the worker's shards, if they have changed.
        keys: The shards to pass over, if not all.
        new_rounds: The last rounds of the history, which has `rounds` in all.
    """

    training: str
    address: str
    request: Pass
    setup: tuple[Setup, Mapping[str, str]] | None
    owned: PortablePickle | None
    keys: set[str] | None
    new_rounds: Sequence[Routes]
    rounds: int


@contextmanager
def dask_workers(
    setup: Setup, shards: Sequence[Shard], parallelism: Parallelism
) -> Iterator[Workers]:
    with POOL.kept(), cast(DaskCluster, cluster_of(parallelism)).reservation() as reservation:
        try:
            yield _Coordinator(reservation, setup, shards)
        finally:
            if (client := reservation.client).status == "running":
                with suppress(OSError):
                    by_worker = client.run(_finish, reservation.name, on_error="ignore")
                    for traffic in by_worker.values():
                        TRAFFIC.add(traffic)


class _Coordinator:
    """The scheduler does not count passes as work, so the workers with pages are reserved."""

    def __init__(self, reservation: Reservation, setup: Setup, shards: Sequence[Shard]) -> None:
        self._reservation, self._setup, self._shards = reservation, setup, shards
        self._client, self._training = reservation.client, reservation.name
        # An adaptive cluster grows by the tasks that wait, so these stand for the passes to come.
        self._demand = self._client.map(time.sleep, [1] * len(shards), pure=False, priority=-1)
        self._assignments: dict[str, list[Shard]] = {}
        # What each worker was last told: its shards, and how many rounds.
        self._told: dict[str, tuple[list[Shard], int]] = {}
        self._next_look = 0.0

    def __call__(self, request: Pass, history: Sequence[Routes], histograms: np.ndarray) -> Sums:
        values, rows = zip(*self._parts(request, history), strict=True)
        total = Sums(functools.reduce(np.add, values), sum(rows))
        if isinstance(request.task, HistogramTask):
            histograms[request.task.places] = total.values
        return total

    def _parts(self, request: Pass, history: Sequence[Routes]) -> list[Sums]:
        parts, left = list[Sums](), None
        for _ in range(_ATTEMPTS):
            with needing_the_scheduler():
                if left or time.monotonic() >= self._next_look:
                    self._assign()
                tasks = list(self._tasks(request, history, left))
                outcomes, left = self._outcomes(tasks), set()
            for task, outcome in zip(tasks, outcomes, strict=True):
                if isinstance(outcome, Sums):
                    parts.append(outcome)
                elif isinstance(outcome, bytes):
                    raise unpickled_failure(outcome)
                elif outcome is None or isinstance(outcome, OSError):
                    left |= task.keys or {shard.key for shard in self._assignments[task.address]}
                    del self._told[task.address]
                else:
                    raise outcome
            if not left:
                return parts
        raise WorkerDied(
            "Several Dask workers died in one pass over the rows. If they ran out of memory, give "
            "them more, or fewer threads. Run again to continue."
        )

    def _outcomes(self, tasks: Sequence[_Task]) -> list[Any]:
        """None for a worker that has left. `client.run` takes fewer round trips than `submit`."""
        client: Any = self._client
        calls = {}
        for task in tasks:
            call = client.run(
                _run_task, task, workers=[task.address], on_error="return", asynchronous=True
            )
            calls[task.address] = asyncio.run_coroutine_threadsafe(call, client.loop.asyncio_loop)
        while wait(
            [call for call in calls.values() if not call.done()], _PATIENCE_SECONDS
        ).not_done:
            for address in calls.keys() - client.nthreads().keys():
                calls[address].cancel()
        return [None if call.cancelled() else call.result()[at] for at, call in calls.items()]

    def _tasks(
        self, request: Pass, history: Sequence[Routes], left: set[str] | None
    ) -> Iterator[_Task]:
        for address, assigned in self._assignments.items():
            keys = None if left is None else left & {shard.key for shard in assigned}
            if not assigned or keys == set():
                continue
            known_shards, known = self._told.get(address, (None, 0))
            self._told[address] = assigned, len(history)
            setup = (self._setup, library_versions()) if known_shards is None else None
            owned = None if known_shards is assigned else pickle_with_files(assigned)
            new_rounds = history[known:]
            yield _Task(
                self._training, address, request, setup, owned, keys, new_rounds, len(history)
            )

    def _assign(self) -> None:
        """Assigns the shards again if workers have joined or left."""
        if not (threads := self._client.nthreads()):
            notify("The Dask cluster has no workers. Waiting for one to join.")
            self._client.wait_for_workers(1)
            return self._assign()
        self._next_look = time.monotonic() + _POLL_SECONDS
        if lost := sorted(self._assignments.keys() - threads.keys()):
            notify(f"Lost the Dask worker {', '.join(lost)}. Its pages are made again elsewhere.")
        if threads.keys() != self._assignments.keys():
            self._assignments = assign_shards(self._shards, threads, self._assignments)
            self._reservation.hold([at for at, shards in self._assignments.items() if shards])


def assign_shards(
    shards: Sequence[Shard], threads: Mapping[str, int], before: Mapping[str, Sequence[Shard]]
) -> dict[str, list[Shard]]:
    """Balances rows by the workers' threads. A shard only moves if its worker has too many."""
    owners = {shard.key: address for address, assigned in before.items() for shard in assigned}
    fair = _TOLERATED_LOAD * sum(shard.size_in_rows for shard in shards) / sum(threads.values())
    loads, new_owners = Counter[str](), {}
    largest_first = sorted(shards, key=lambda shard: -shard.size_in_rows)
    for shard in largest_first:
        owner = owners.get(shard.key, "")
        if loads[owner] + shard.size_in_rows <= fair * threads.get(owner, 0):
            new_owners[shard.key] = owner
            loads[owner] += shard.size_in_rows
    for shard in (shard for shard in largest_first if shard.key not in new_owners):
        after = {
            worker: (loads[worker] + shard.size_in_rows) / count
            for worker, count in threads.items()
        }
        new_owners[shard.key] = owner = min(after, key=after.__getitem__)
        loads[owner] += shard.size_in_rows
    return {
        address: [shard for shard in shards if new_owners[shard.key] == address]
        for address in threads
    }


class _WorkerState:
    """What a worker keeps between passes."""

    def __init__(self, training: str, setup: Setup, worker: distributed.Worker) -> None:
        self._setup, self._builder = setup, setup.builder
        self._folder = Path(worker.local_directory, training)
        self._folder.mkdir()
        self.page_worker = PageWorker(setup, self._folder, worker.state.nthreads)
        self.busy = threading.Lock()
        self.shards: dict[str, Shard] = {}
        self.mirror = functools.cache(Mirror)
        threading.Thread(target=_close_on_release, args=(training, worker), daemon=True).start()

    def set_shards(self, shards: Sequence[Shard]) -> None:
        for key in self.shards.keys() - {shard.key for shard in shards}:
            self.page_worker.forget(self.shards.pop(key))
        new = [shard for shard in shards if shard.key not in self.shards]
        needed = sum(shard.size_in_rows for shard in new) * self._builder.format.row_bytes
        remedy = ". A Dask worker's folder is its --local-directory"
        check_disk(self._folder, needed, "the trees' pages", remedy)
        list(self.page_worker.pool.map(partial(self._builder.write, folder=self._folder), new))
        self.shards = {shard.key: shard for shard in shards}

    def run(self, request: Pass, keys: set[str] | None) -> Sums:
        shards = (shard for key, shard in self.shards.items() if key in (keys or [key]))
        pages, task = pages_in(shards, self._setup), request.task
        if not isinstance(task, HistogramTask):
            return self.page_worker.run(request, pages, np.zeros(0))
        shape = task.slots.size, self._builder.bins.bytes, 2 * MOST_BINS
        histograms, in_order = np.empty(shape, np.int64), task._replace(places=np.arange(shape[0]))
        sums = self.page_worker.run(request._replace(task=in_order), pages, histograms)
        return Sums(histograms, sums.rows)

    def close(self) -> None:
        self.mirror.cache_clear()
        self.page_worker.pool.shutdown(wait=False, cancel_futures=True)
        shutil.rmtree(self._folder, ignore_errors=True)


_STATES: dict[str, dict[str, _WorkerState]] = {}


async def _run_task(task: _Task, dask_worker: distributed.Worker) -> Sums | bytes | None:
    """A failure is returned, so that it is not taken for the loss of the worker."""
    try:
        with naming_urls():
            return await asyncio.to_thread(_pass_over, task, dask_worker)
    except Exception as error:
        return pickled_failure(error)


def _pass_over(task: _Task, worker: distributed.Worker) -> Sums | None:
    """None if the worker has forgotten what it was told."""
    # Workers that are threads of one process share this module.
    states = _STATES.setdefault(task.training, {})
    if worker.address not in states and task.setup:
        setup, versions = task.setup
        with naming(f"Worker {worker.address}"):
            require_versions(versions)
        states[worker.address] = _WorkerState(task.training, setup, worker)
    if not (state := states.get(worker.address)):
        return None
    with state.busy:
        if task.owned is not None:
            state.set_shards(task.owned.unpack(state.mirror))
        state.page_worker.history[task.rounds - len(task.new_rounds) :] = task.new_rounds
        return state.run(task.request, task.keys)


def _close_on_release(training: str, worker: distributed.Worker) -> None:
    """The pages are deleted even if the command is killed."""
    wait_for_release(training, worker)
    _close(training)


def _close(training: str) -> None:
    for state in _STATES.pop(training, {}).values():
        state.close()


def _finish(training: str) -> dict[str, int]:
    """Returns the worker's traffic with a store."""
    _close(training)
    return dict(TRAFFIC.take())
