"""A Dask cluster, which is kept from closing or shrinking while a run needs it."""

import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

import apache_beam as beam
import distributed
from distributed.client import ClosedClientError
from distributed.comm import get_address_host

from fullcount.engine.beam import beam_pipeline, dask_settings
from fullcount.engine.clusters.cluster import Cluster, checked
from fullcount.engine.job import Job
from fullcount.engine.parallelism import Parallelism
from fullcount.errors import InputError, WorkerDied

# Beam does not know it by its short name.
_RUNNER = "apache_beam.runners.dask.dask_runner.DaskRunner"
# Between a worker's checks that the command is still there.
_POLL_SECONDS = 2.0


class DaskCluster(Cluster):
    REMEDIES = (("KilledWorker", "If they ran out of memory, give them more, or fewer threads."),)

    def __init__(self, parallelism: Parallelism, stack: ExitStack) -> None:
        super().__init__(parallelism, stack)
        try:
            self.client = distributed.Client(**dask_settings(self._args), set_as_default=False)
        except OSError as error:
            raise InputError(
                f"The Dask scheduler does not answer: {error}. Check --dask_client_address."
            ) from None
        stack.callback(self.client.close)
        # Without an address, the client has started a cluster on this machine.
        self._args += [f"--runner={_RUNNER}", f"--dask_client_address={self._address}"]
        if not (parallelism.flag("dask_partition_size") or parallelism.flag("dask_npartitions")):
            self._args.append("--dask_partition_size=1")  # Or 128 units would be a single task.
        # The scheduler's `idle_timeout` must not pass while the command works on its own.
        self._for_the_run = stack.enter_context(self.reservation())
        self._for_the_run.hold([None])

    @property
    def _address(self) -> str:
        return self._parallelism.flag("dask_client_address") or self.client.scheduler.address

    def slots(self) -> Mapping[str, int]:
        threads = Counter[str]()
        with needing_the_scheduler():
            for address, count in self.client.nthreads().items():
                threads[get_address_host(address)] += count
        return threads

    @contextmanager
    def reservation(self) -> Iterator["Reservation"]:
        with self.client.as_current(), needing_the_scheduler():
            lock = distributed.Lock(f"fullcount-{uuid.uuid4().hex}")
            lock.acquire()
        try:
            yield Reservation(self.client, lock.name)
        finally:
            if self.client.status == "running":
                with suppress(OSError):
                    lock.release()

    def probe(self, function: Callable[[int], None], seconds: int) -> None:
        """A task for each worker, since the scheduler would queue several on the same one."""
        submit = partial(self.client.submit, checked(function), 0, pure=False)
        with self._explaining(), self.client.as_current(), suppress(distributed.TimeoutError):
            workers = self.client.nthreads()
            calls = [submit(workers=at, allow_other_workers=True) for at in workers] or [submit()]
            list(distributed.as_completed(calls, with_results=True, timeout=seconds))

    def run_job(self, job: Job, left: Sequence[int]) -> None:
        """Each unit is a task of its own, without a shuffle."""
        self._free_slots()
        units = beam.Create(left) | "RunUnits" >> beam.Map(checked(job.entry))
        with self._explaining():
            with beam_pipeline(self._args, run=False) as pipeline:
                pipeline | units
                result = pipeline.run()
            with closing(result.client):  # Beam leaves it open, with its tasks running.
                result.wait_until_finish()


class Reservation:
    """Tasks that keep workers busy in the scheduler's eyes, without taking a thread.

    They end when the lock `name` is released, which its lease does too if the command dies.
    """

    def __init__(self, client: distributed.Client, name: str) -> None:
        self.client, self.name = client, name
        self._tasks: dict[str | None, distributed.Future] = {}

    def hold(self, workers: Sequence[str | None]) -> None:
        """Holds these workers in place of those before. None stands for any one."""
        submit = partial(self.client.submit, _hold, self.name, pure=False)
        self._tasks = {at: self._tasks.get(at) or submit(workers=at) for at in workers}


def _hold(name: str) -> None:
    distributed.secede()
    wait_for_release(name, distributed.get_worker())


def wait_for_release(name: str, worker: distributed.Worker) -> None:
    """Blocks a worker's thread until the reservation ends, or the worker does."""
    lock = distributed.Lock(name, scheduler_rpc=worker.scheduler, loop=worker.loop)
    with suppress(OSError):
        while worker.status.name in ("running", "paused") and lock.locked():
            time.sleep(_POLL_SECONDS)


@contextmanager
def needing_the_scheduler() -> Iterator[None]:
    try:
        yield
    except (OSError, ClosedClientError):
        raise WorkerDied(
            "The Dask scheduler went away. Check the cluster, and run again to continue."
        ) from None
