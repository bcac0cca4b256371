"""Passes on a Dask cluster. Each worker makes its shards' pages, and keeps them on its own disk."""

import shutil
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import distributed

from fullcount.engine import Parallelism
from fullcount.engine.beam import dask_client
from fullcount.errors import WorkerDied, notify
from fullcount.training.schedule import check_disk
from fullcount.training.streaming.crews import Crew
from fullcount.training.streaming.pages import Shard
from fullcount.training.streaming.passes import PageKeeper, Pass, Round, Setup, Sums, merged

# A pass that loses workers this often is not unlucky.
_ATTEMPTS = 4
# Between two looks for workers that have joined, and for a command that has gone.
_LOOK_SECONDS = 5.0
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
    owned: Sequence[Shard] | None
    keys: set[str] | None
    news: Sequence[Round]
    rounds: int


@contextmanager
def dask_crew(setup: Setup, shards: Sequence[Shard], parallelism: Parallelism) -> Iterator[Crew]:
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
                    client.run(_dismiss, training, on_error="ignore")
                    lock.release()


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
        parts, left, losses = list[Sums](), None, 0
        while left is None or left:
            if left or time.monotonic() >= self._next_look:
                losses += self._deal()
            if losses >= _ATTEMPTS:
                raise WorkerDied(
                    "Several Dask workers died in one pass over the rows. If they ran out of "
                    "memory, give them more, or fewer threads. Run again to continue."
                )
            orders = list(self._orders(request, history, left))
            # If its worker is lost, a task goes to another, which only says so.
            loosely = {"allow_other_workers": True, "pure": False}
            futures = [
                self._client.submit(partial(_carry_out, own), workers=[own.address], **loosely)
                for own in orders
            ]
            left = set()
            for order, sums in zip(orders, self._gathered(futures), strict=True):
                if isinstance(sums, Sums):
                    parts.append(sums)
                else:
                    left |= order.keys or {shard.key for shard in self._hands[order.address]}
                    del self._told[order.address]
        return merged(parts)

    def _gathered(self, futures: Sequence[distributed.Future]) -> list[Sums | None]:
        try:
            return list(self._client.gather(futures, direct=False))
        except distributed.KilledWorker:
            return [None] * len(futures)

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
            owned = None if known_hand is hand else hand
            news = history[known:]
            yield _Order(self._training, address, request, setup, owned, keys, news, len(history))

    def _deal(self) -> bool:
        """Follows the cluster's workers. Returns whether any was lost."""
        if not (threads := self._client.nthreads()):
            notify("The Dask cluster has no workers. Waiting for one to join.")
            self._client.wait_for_workers(1)
            return self._deal()
        self._next_look = time.monotonic() + _LOOK_SECONDS
        if lost := sorted(self._hands.keys() - threads.keys()):
            notify(f"Lost the Dask worker {', '.join(lost)}. Its pages are made again elsewhere.")
        if threads.keys() != self._hands.keys():
            self._hands = deal_shards(self._shards, threads, self._hands)
        return bool(lost)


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
        lock = distributed.Lock(training, scheduler_rpc=worker.scheduler, loop=worker.loop)
        threading.Thread(target=self._watch, args=(training, lock), daemon=True).start()

    def own(self, shards: Sequence[Shard]) -> None:
        for key in self.shards.keys() - {shard.key for shard in shards}:
            self.keeper.forget(self.shards.pop(key))
        new = [shard for shard in shards if shard.key not in self.shards]
        needed = sum(shard.size_in_rows for shard in new) * self._pager.format.row_bytes
        remedy = ". A Dask worker's folder is its --local-directory"
        check_disk(self._folder, needed, "its pages", remedy)
        list(self.keeper.pool.map(partial(self._pager.write, folder=self._folder), new))
        self.shards = {shard.key: shard for shard in shards}

    def dismiss(self) -> None:
        self._dismissed.set()
        self.keeper.pool.shutdown(wait=False, cancel_futures=True)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _watch(self, training: str, lock: distributed.Lock) -> None:
        with suppress(OSError):
            while not self._dismissed.wait(_LOOK_SECONDS) and lock.locked():
                pass
        _dismiss(training)


_RESIDENTS: dict[str, dict[str, _Resident]] = {}


def _carry_out(order: _Order) -> Sums | None:
    """None if this is not the worker that was meant, or it has forgotten what it was told."""
    worker = distributed.get_worker()
    if worker.address != order.address:
        return None
    # Workers that are threads of one process share this module.
    residents = _RESIDENTS.setdefault(order.training, {})
    if worker.address not in residents and order.setup:
        residents[worker.address] = _Resident(order.training, order.setup, worker)
    if not (resident := residents.get(worker.address)):
        return None
    with resident.busy:
        if order.owned is not None:
            resident.own(order.owned)
        resident.keeper.history[order.rounds - len(order.news) :] = order.news
        shards = [own for key, own in resident.shards.items() if key in (order.keys or [key])]
        return resident.keeper.run(order.request, shards)


def _dismiss(training: str) -> None:
    for resident in _RESIDENTS.pop(training, {}).values():
        resident.dismiss()
