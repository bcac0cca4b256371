"""Passes on a Dask cluster. Each worker makes its shards' pages, and keeps them on its own disk."""

import asyncio
import functools
import shutil
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import distributed
from distributed.client import ClosedClientError

from fullcount.engine import Parallelism
from fullcount.engine.beam import dask_client
from fullcount.engine.processes import pickled_failure, unpickled_failure
from fullcount.errors import WorkerDied, notify
from fullcount.model.streaming.pages import Shard
from fullcount.model.streaming.passes import PageKeeper, Pass, Round, Setup, Sums, Workers, merged
from fullcount.storage.client import TRAFFIC
from fullcount.storage.files import check_disk
from fullcount.storage.mirror import Mirror, Shipment, naming_urls, ship

# A pass that loses workers this often is not unlucky.
_ATTEMPTS = 6
# Between two looks for workers that have joined, and for a command that has gone.
_LOOK_SECONDS = 5.0
# Between two looks for a lost worker among those that have not answered.
_PATIENCE_SECONDS = 1.0
# Smaller differences between workers' loads are not worth making pages again.
_TOLERATED_LOAD = 1.1


class _Order(NamedTuple):
    """One worker's part of a pass. It carries only what the worker does not know.

    Attributes:
        owned: All the worker's shards, if they have changed.
        keys: The shards to pass over, if not all.
        news: The last rounds of the history, which has `rounds` in all.
    """

    training: str
    address: str
    request: Pass
    setup: Setup | None
    owned: Shipment | None
    keys: set[str] | None
    news: Sequence[Round]
    rounds: int


@contextmanager
def dask_workers(
    setup: Setup, shards: Sequence[Shard], parallelism: Parallelism
) -> Iterator[Workers]:
    training = f"fullcount-{uuid.uuid4().hex}"
    with dask_client(parallelism) as client, client.as_current():
        # The lock's lease ends with this process, and the workers then delete their pages.
        lock = distributed.Lock(training)
        lock.acquire()
        try:
            yield _Dealer(client, training, setup, shards)
        finally:
            if client.status == "running":
                with suppress(OSError):
                    for traffic in client.run(_finish, training, on_error="ignore").values():
                        TRAFFIC.add(traffic)
                    lock.release()


@contextmanager
def _needing_the_scheduler() -> Iterator[None]:
    try:
        yield
    except (OSError, ClosedClientError):
        raise WorkerDied(
            "The Dask scheduler went away. Check the cluster, and run again to continue."
        ) from None


class _Dealer:
    def __init__(
        self, client: distributed.Client, training: str, setup: Setup, shards: Sequence[Shard]
    ) -> None:
        self._client, self._training, self._setup, self._shards = client, training, setup, shards
        self._hands: dict[str, list[Shard]] = {}
        # What each worker was last told: its hand, and how many rounds.
        self._told: dict[str, tuple[list[Shard], int]] = {}
        self._next_look = 0.0

    def __call__(self, request: Pass, history: Sequence[Round]) -> Sums:
        parts, left = list[Sums](), None
        for _ in range(_ATTEMPTS):
            with _needing_the_scheduler():
                if left or time.monotonic() >= self._next_look:
                    self._deal()
                orders = list(self._orders(request, history, left))
                outcomes, left = self._outcomes(orders), set()
            for order, outcome in zip(orders, outcomes, strict=True):
                if isinstance(outcome, Sums):
                    parts.append(outcome)
                elif isinstance(outcome, bytes):
                    raise unpickled_failure(outcome)
                elif outcome is None or isinstance(outcome, OSError):
                    left |= order.keys or {shard.key for shard in self._hands[order.address]}
                    del self._told[order.address]
                else:
                    raise outcome
            if not left:
                return merged(parts)
        raise WorkerDied(
            "Several Dask workers died in one pass over the rows. If they ran out of memory, give "
            "them more, or fewer threads. Run again to continue."
        )

    def _outcomes(self, orders: Sequence[_Order]) -> list[Any]:
        """None for a worker that has left. As a task, each would take several more round trips."""
        client: Any = self._client
        calls = {}
        for order in orders:
            call = client.run(
                _carry_out, order, workers=[order.address], on_error="return", asynchronous=True
            )
            calls[order.address] = asyncio.run_coroutine_threadsafe(call, client.loop.asyncio_loop)
        while wait([own for own in calls.values() if not own.done()], _PATIENCE_SECONDS).not_done:
            for address in calls.keys() - client.nthreads().keys():
                calls[address].cancel()
        return [None if own.cancelled() else own.result()[at] for at, own in calls.items()]

    def _orders(
        self, request: Pass, history: Sequence[Round], left: set[str] | None
    ) -> Iterator[_Order]:
        for address, hand in self._hands.items():
            keys = None if left is None else left & {shard.key for shard in hand}
            if not hand or keys == set():
                continue
            known_hand, known = self._told.get(address, (None, 0))
            self._told[address] = hand, len(history)
            setup = self._setup if known_hand is None else None
            owned = None if known_hand is hand else ship(hand)
            news = history[known:]
            yield _Order(self._training, address, request, setup, owned, keys, news, len(history))

    def _deal(self) -> None:
        """Follows the cluster's workers."""
        if not (threads := self._client.nthreads()):
            notify("The Dask cluster has no workers. Waiting for one to join.")
            self._client.wait_for_workers(1)
            return self._deal()
        self._next_look = time.monotonic() + _LOOK_SECONDS
        if lost := sorted(self._hands.keys() - threads.keys()):
            notify(f"Lost the Dask worker {', '.join(lost)}. Its pages are made again elsewhere.")
        if threads.keys() != self._hands.keys():
            self._hands = deal_shards(self._shards, threads, self._hands)


def deal_shards(
    shards: Sequence[Shard], threads: Mapping[str, int], before: Mapping[str, Sequence[Shard]]
) -> dict[str, list[Shard]]:
    """By the workers' threads. A shard stays where it was unless that worker has too much."""
    owners = {shard.key: address for address, hand in before.items() for shard in hand}
    fair = _TOLERATED_LOAD * sum(own.size_in_rows for own in shards) / sum(threads.values())
    loads, dealt = Counter[str](), {}
    largest_first = sorted(shards, key=lambda own: -own.size_in_rows)
    for shard in largest_first:
        owner = owners.get(shard.key, "")
        if loads[owner] + shard.size_in_rows <= fair * threads.get(owner, 0):
            dealt[shard.key] = owner
            loads[owner] += shard.size_in_rows
    for shard in (own for own in largest_first if own.key not in dealt):
        after = {own: (loads[own] + shard.size_in_rows) / count for own, count in threads.items()}
        dealt[shard.key] = owner = min(after, key=after.__getitem__)
        loads[owner] += shard.size_in_rows
    return {address: [own for own in shards if dealt[own.key] == address] for address in threads}


class _Resident:
    """What a worker keeps between passes."""

    def __init__(self, training: str, setup: Setup, worker: distributed.Worker) -> None:
        self._pager, self._folder = setup.pager, Path(worker.local_directory, training)
        self._folder.mkdir()
        self.keeper = PageKeeper(setup, self._folder, worker.state.nthreads)
        self.busy, self._dismissed = threading.Lock(), threading.Event()
        self.shards: dict[str, Shard] = {}
        self.mirror = functools.cache(Mirror)
        lock = distributed.Lock(training, scheduler_rpc=worker.scheduler, loop=worker.loop)
        threading.Thread(target=self._watch, args=(training, lock), daemon=True).start()

    def own(self, shards: Sequence[Shard]) -> None:
        for key in self.shards.keys() - {shard.key for shard in shards}:
            self.keeper.forget(self.shards.pop(key))
        new = [shard for shard in shards if shard.key not in self.shards]
        needed = sum(shard.size_in_rows for shard in new) * self._pager.format.row_bytes
        remedy = ". A Dask worker's folder is its --local-directory"
        check_disk(self._folder, needed, "the trees' pages", remedy)
        list(self.keeper.pool.map(partial(self._pager.write, folder=self._folder), new))
        self.shards = {shard.key: shard for shard in shards}

    def dismiss(self) -> None:
        self._dismissed.set()
        self.mirror.cache_clear()
        self.keeper.pool.shutdown(wait=False, cancel_futures=True)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _watch(self, training: str, lock: distributed.Lock) -> None:
        with suppress(OSError):
            while not self._dismissed.wait(_LOOK_SECONDS) and lock.locked():
                pass
        _dismiss(training)


_RESIDENTS: dict[str, dict[str, _Resident]] = {}


async def _carry_out(order: _Order, dask_worker: distributed.Worker) -> Sums | bytes | None:
    """A failure is returned, so that it is not taken for the loss of the worker."""
    try:
        with naming_urls():
            return await asyncio.to_thread(_pass_over, order, dask_worker)
    except Exception as error:
        return pickled_failure(error)


def _pass_over(order: _Order, worker: distributed.Worker) -> Sums | None:
    """None if the worker has forgotten what it was told."""
    # Workers that are threads of one process share this module.
    residents = _RESIDENTS.setdefault(order.training, {})
    if worker.address not in residents and order.setup:
        residents[worker.address] = _Resident(order.training, order.setup, worker)
    if not (resident := residents.get(worker.address)):
        return None
    with resident.busy:
        if order.owned is not None:
            resident.own(order.owned.unpack(resident.mirror))
        resident.keeper.history[order.rounds - len(order.news) :] = order.news
        shards = [own for key, own in resident.shards.items() if key in (order.keys or [key])]
        return resident.keeper.run(order.request, shards)


def _dismiss(training: str) -> None:
    for resident in _RESIDENTS.pop(training, {}).values():
        resident.dismiss()


def _finish(training: str) -> dict[str, int]:
    """Returns the worker's traffic with a store."""
    _dismiss(training)
    return dict(TRAFFIC.take())
