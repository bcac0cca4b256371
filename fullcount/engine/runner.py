"""Runs a job's units: in this thread, on local threads or processes, or on a cluster."""

import importlib
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from fullcount.engine import parallelism as machine
from fullcount.engine.beam import run_on_threads
from fullcount.engine.clusters.jobs import run_on_cluster, suits_cluster
from fullcount.engine.job import ATTEMPTS, Job, is_kept, load_saved
from fullcount.engine.ledger import Receipt, Unit
from fullcount.engine.parallelism import Parallelism
from fullcount.engine.processes import POOL, WorkerProcess
from fullcount.engine.progress import progress_bar
from fullcount.engine.stored_job import StoredJob, always, plan_downloads, regroup
from fullcount.errors import WorkerDied, notify
from fullcount.storage.digests import digest_of
from fullcount.storage.mirror import address, url_of
from fullcount.storage.paths import StrPath, scheme_of

AnyUnit = TypeVar("AnyUnit", bound=Unit)
Item = TypeVar("Item")
Result = TypeVar("Result")

# Less input than this takes less time than handing it to workers does.
_INLINE_BYTES = 2**20
# Time under the GIL grows with batches times columns, so with bytes times bytes per row. Above
# this (3M rows of 40 columns), a thread waits longer for the GIL than a process takes to start.
_WORTH_A_PROCESS = 2 * 10**11
_USUAL_ROW_BYTES, _WIDE_ROW_BYTES = 250, 2048
# A whole run gains from processes once it has this much input for each worker.
_WORTH_AN_EARLY_START = 64 * 2**20

_current = threading.local()


@dataclass(frozen=True)
class Needs:
    """The memory that a job takes, in bytes. Fewer workers run if the budget is too small.

    Attributes:
        unit: For each running unit. The default is a few 16 MB batches and their decoded forms.
        process: For each worker process. The default is Python, Arrow and Numba.
        runs_user_code: Which may not pickle, or may need TensorFlow. "auto" then means threads.
        wide_unit: For a unit of wide rows, whose batches are larger. Measured on 1,000 columns.
        holds_gil: For so long that "auto" means processes, however little the job reads.
    """

    unit: int = 200 * 10**6
    process: int = 300 * 10**6
    runs_user_code: bool = False
    wide_unit: int = 300 * 10**6
    holds_gil: bool = False

    def to_read(self, units: Iterable[Unit]) -> "Needs":
        """More if their rows are wide. A unit without a row count is taken to be narrow."""
        is_wide = any(unit.rows and unit.size > _WIDE_ROW_BYTES * unit.rows for unit in units)
        return replace(self, unit=max(self.unit, self.wide_unit)) if is_wide else self


def run_units(
    function: Callable[[AnyUnit], Receipt],
    units: Sequence[AnyUnit],
    parallelism: Parallelism,
    work_dir: StrPath,
    *,
    label: str,
    needs: Needs | None = None,
    resume: str | None = None,
    stays: Callable[[Path], bool] = lambda path: False,
) -> list[Receipt]:
    """Runs `function` on every unit and returns the receipts in unit order, for `reconcile`.

    `function` may run more than once for a unit, so it must name its outputs after the unit and
    write them atomically. An exception it raises stops the job and is raised here.

    Args:
        label: What the progress bar says.
        resume: In a kept work area, the units that an interrupted run finished under the same
            `label` and `resume` are not run again. It must name whatever the results depend on
            that the area's own key does not.
        stays: Whether a file that a unit writes may stay in the store, where workers share only
            that. It is then read through `local_range` or as input. The others come back here.
    """
    if not units:
        return []
    resumable = resume is not None and is_kept(Path(work_dir))
    plan = [(unit.key, unit.size, unit.rows) for unit in units]
    work_dir = Path(work_dir).absolute()
    location = str(address(work_dir))  # Receipts copied from another folder must not match.
    name = digest_of([label, resume, plan, location]) if resumable else uuid.uuid4().hex
    job = Job(function, units, work_dir / f"job-{name}")
    if shares_only_a_store(parallelism, work_dir):
        job = StoredJob(function, units, job.folder, stays=stays)
    work_dir.mkdir(parents=True, exist_ok=True)
    if finished := job.reopen():
        notify(f"{label}: continuing with {finished:,} of {len(units):,} work units done.")
    if finished == len(units):
        return job.receipts()
    if isinstance(job, StoredJob):
        job.send_parts()
        job.downloads, first = plan_downloads(units, work_dir / f"regrouped-{name}")
        run_first = partial(run_units, regroup, first, parallelism, work_dir, stays=always)
        run_first(label="_Regrouping", resume=name if resumable else None)

    def completed() -> int:
        return sum(units[index].size or 1 for index in job.done_so_far())

    try:
        with POOL.kept(), progress_bar(label, sum(unit.size or 1 for unit in units), completed):
            if parallelism.is_local:
                _run_locally(job, parallelism, needs or Needs())
            elif suits_cluster(job, parallelism, label):
                run_on_cluster(job, parallelism)
            else:
                _run_locally(job, parallelism.on_threads, needs or Needs())
        return job.receipts()
    except BaseException as error:
        job.stop()
        if job.failure and job.failure is not error and not job.finished("failure"):
            raise job.failure from None
        raise
    finally:
        if not resumable:
            job.remove()


def shares_only_a_store(parallelism: Parallelism, work_dir: Path) -> bool:
    return not parallelism.is_local and url_of(work_dir) is not None


def start_workers(
    units: Sequence[Unit], parallelism: Parallelism, needs: Needs, module: str
) -> None:
    """Has the processes that a job on these units would use import `module` in the meantime."""
    if parallelism.is_local and parallelism.worker_mode == "processes":
        _start(_worker_count(units, _cores(parallelism, needs, True)) - 1, [module])


def start_early(size: int, parallelism: Parallelism, modules: Sequence[str]) -> None:
    """Starts the processes for a run on `size` bytes, while this one loads its own libraries.

    The other cores are idle then. Later jobs use these processes, even those too short to be worth
    starting one.
    """
    count = parallelism.worker_count
    may_use_processes = parallelism.chooses_mode or parallelism.worker_mode == "processes"
    if (
        parallelism.is_local
        and may_use_processes
        and size >= count * _WORTH_AN_EARLY_START
        and _workers_that_fit(parallelism, Needs(), True) == count
    ):
        _start(count - 1, modules)


def _start(count: int, modules: Sequence[str]) -> None:
    with POOL.borrowed(count) as processes:
        for process in processes:
            process.send(partial(_import, modules))


def _import(modules: Sequence[str]) -> None:
    for module in modules:
        with suppress(ImportError):  # A unit that needs it reports that.
            importlib.import_module(module)


def _uses_processes(units: Sequence[Unit], parallelism: Parallelism, needs: Needs) -> bool:
    if not parallelism.chooses_mode:
        return parallelism.worker_mode == "processes"
    # A script may have set up a URL's file system in its own process.
    if needs.runs_user_code or any(scheme_of(unit.source) for unit in units):
        return False
    sizes, count = [unit.size for unit in units], parallelism.worker_count
    # Only with threads can a unit that outlasts the others use the idle cores.
    if _worker_count(units, count) == 1 or max(sizes) * count > sum(sizes):
        return False
    gil_cost = sum(u.size * (u.size / u.rows if u.rows else _USUAL_ROW_BYTES) for u in units)
    is_worth_it = needs.holds_gil or gil_cost * (count - 1) >= _WORTH_A_PROCESS
    is_worth_it |= len(POOL.idle) >= count - 1
    return is_worth_it and _workers_that_fit(parallelism, needs, True) == count


def _cores(parallelism: Parallelism, needs: Needs, with_processes: bool) -> int:
    cores = _workers_that_fit(parallelism, needs, with_processes)
    if cores < parallelism.worker_count and POOL.idle:
        POOL.dismiss(keep=cores - 1 if with_processes else 0)
        return _workers_that_fit(parallelism, needs, with_processes)
    return cores


def _workers_that_fit(parallelism: Parallelism, needs: Needs, with_processes: bool) -> int:
    """How many workers fit in the memory budget. At least one, which is this process."""
    resident = [process.resident_memory() for process in POOL.idle]
    needed = [sum(resident) + needs.unit]
    for index in range(parallelism.worker_count - 1):
        growth = max(0, needs.process - sum(resident[index : index + 1])) if with_processes else 0
        needed.append(needed[-1] + needs.unit + growth)
    room = parallelism.memory_bytes - machine.resident_memory(parallelism.memory_bytes - needed[-1])
    return max(1, sum(size <= room for size in needed))


def _worker_count(units: Sequence[Unit], cores: int) -> int:
    return 1 if sum(unit.size for unit in units) < _INLINE_BYTES else min(cores, len(units))


def _run_locally(job: Job, parallelism: Parallelism, needs: Needs) -> None:
    """Workers take units from one queue, since Beam's local runner never rebalances."""
    parallelism.require_extras()
    needs = needs.to_read(job.units)
    with_processes = _uses_processes(job.units, parallelism, needs)
    cores, queue = _cores(parallelism, needs, with_processes), deque(job.left())
    count = _worker_count(job.units, cores)
    others = count - 1 if with_processes else 0
    is_large = sum(unit.size for unit in job.units) >= count * _WORTH_AN_EARLY_START
    idle_cores = _IdleCores(cores - count, cores)
    if others:  # Now, since running units fill the caches of what is pickled.
        job.save()

    def is_over() -> bool:
        return not queue or job.is_stopped

    def work(process: WorkerProcess | None) -> None:
        with idle_cores.shared(), _stopping_on_failure(job):
            if process:  # The others may finish while it starts, or loads a graph.
                with suppress(WorkerDied):  # It starts again below.
                    process.wait(is_over)
                if not is_over():
                    _call(process, job, None, is_over)
            elif others and is_large:
                _import(POOL.later_imports)
            while not job.is_stopped and (index := next_in(queue)) is not None:
                _call(process, job, index) if process else job.run(index)

    with idle_cores.pool, POOL.borrowed(others) as processes, _stopping_on_failure(job):
        workers = [partial(work, process) for process in [None] * (count - others) + processes]
        if count > 1 and parallelism.needs_beam:
            run_on_threads(workers, parallelism.beam_args)
        else:  # Beam would add only the seconds that it takes to import.
            with ThreadPoolExecutor(count, "fullcount") as threads, _stopping_on_failure(job):
                started = [threads.submit(worker) for worker in workers[1:]]
                workers[0]()  # A new thread would have to fault in its memory for every job.
                for running in started:
                    running.result()


def next_in(queue: deque[Item]) -> Item | None:
    """For threads that share a queue, where another may empty it after a check."""
    with suppress(IndexError):
        return queue.popleft()
    return None


def _call(
    process: WorkerProcess, job: Job, index: int | None, give_up: Callable[[], bool] = bool
) -> None:
    for attempt in range(1, ATTEMPTS + 1):
        try:
            load = partial(load_saved, str(job.folder))
            process.send(load if index is None else partial(job.entry, index))
            return process.wait(give_up)
        except WorkerDied:
            if attempt == ATTEMPTS or job.is_stopped:
                raise
            notify("A worker process died. Its unfinished work runs again.")


@contextmanager
def _stopping_on_failure(job: Job) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if isinstance(error, Exception):  # Beam would wrap it beyond recognition.
            job.failure = job.failure or error
        job.stop()
        raise


class _IdleCores:
    """A job's idle cores. They help with a unit that cannot be split, such as a large gzip file."""

    def __init__(self, idle: int, total: int) -> None:
        self.free = threading.Semaphore(idle)
        self.total = total
        self.pool = ThreadPoolExecutor(total, thread_name_prefix="fullcount-idle")

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Lets this thread use idle cores, and adds its core to them when it has finished."""
        outer = getattr(_current, "idle_cores", None)
        _current.idle_cores = self
        try:
            yield
        finally:
            _current.idle_cores = outer
            self.free.release()


def map_in_order(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, on as many of the running job's cores as are idle, or else on this thread."""
    cores: _IdleCores | None = getattr(_current, "idle_cores", None)
    if cores is None:
        yield from map(function, items)
        return
    pending: deque[Future[Result]] = deque()
    for future in _submitted(function, items, cores):
        pending.append(future)
        while pending and (pending[0].done() or len(pending) > cores.total):
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def _submitted(
    function: Callable[[Item], Result], items: Iterable[Item], cores: _IdleCores
) -> Iterator[Future[Result]]:
    future: Future[Result]
    try:
        for item in items:
            if cores.free.acquire(blocking=False):
                # The context makes the files that it writes count as the unit's.
                future = cores.pool.submit(copy_context().run, function, item)
                future.add_done_callback(lambda _: cores.free.release())
            else:
                future = Future()
                future.set_result(function(item))
            yield future
    except Exception as error:  # Raised in its turn, so that the first fault in the data wins.
        future = Future()
        future.set_exception(error)
        yield future
