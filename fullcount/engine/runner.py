"""Runs a plan's units as one straight-line Beam job."""

import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

from fullcount.engine import machine
from fullcount.engine.cluster import beam_pipeline, run_on_cluster
from fullcount.engine.fresh_process import call_in_fresh_process
from fullcount.engine.job import LIVE_WORKERS, Job, run_saved, run_worker
from fullcount.engine.parallelism import Parallelism
from fullcount.engine.progress import progress_bar
from fullcount.engine.recovery import is_kept
from fullcount.engine.storage import StrPath
from fullcount.engine.units import Receipt, Unit
from fullcount.errors import WorkerDied

log = logging.getLogger(__name__)

AnyUnit = TypeVar("AnyUnit", bound=Unit)

# A few 16 MB batches and their decoded forms.
DEFAULT_WORKER_MEMORY = 200 * 10**6
# A worker process with Beam, Arrow and Numba loaded.
_PROCESS_MEMORY = 300 * 10**6
# Less input than this takes less time than starting a Beam job does.
_INLINE_BYTES = 2**20
# A worker that dies this often is not unlucky.
_ATTEMPTS = 3


def run_units(
    function: Callable[[AnyUnit], Receipt],
    units: Sequence[AnyUnit],
    parallelism: Parallelism,
    work_dir: StrPath,
    *,
    label: str,
    worker_memory: int = DEFAULT_WORKER_MEMORY,
    resume: str | None = None,
) -> list[Receipt]:
    """Runs `function` on every unit and returns the receipts in unit order, for `reconcile`.

    `function` may run more than once for a unit, so it must name its outputs after the unit and
    write them atomically. An exception it raises stops the job and is raised here.

    Args:
        label: What the progress bar says.
        worker_memory: What one running unit needs. Fewer workers run if the budget is too small.
        resume: In a kept work area, the units that an interrupted run finished under the same
            `label` and `resume` are not run again. It must name whatever the results depend on
            that the area's own key does not.
    """
    if not units:
        return []
    resumable = resume is not None and is_kept(Path(work_dir))
    name = _job_name(label, units, resume) if resumable else None
    job = Job(function, units, _job_folder(Path(work_dir).absolute(), name))
    if finished := job.reopen():
        log.warning(f"{label}: continuing with {finished:,} of {len(units):,} work units done.")
    if finished == len(units):
        return job.receipts()

    def completed() -> int:
        return sum(units[index].size or 1 for index in job.finished())

    try:
        with progress_bar(label, sum(unit.size or 1 for unit in units), completed):
            if parallelism.is_local:
                _run_locally(job, parallelism, worker_memory)
            else:
                run_on_cluster(job, parallelism)
        return job.receipts()
    except BaseException as error:
        job.stop()
        if job.failure and job.failure is not error and isinstance(job.failure, OSError):
            raise job.failure from None
        raise
    finally:
        # After a stop, workers may still be looking for the folder.
        if not resumable and not (job.folder / "stop").exists():
            shutil.rmtree(job.folder, ignore_errors=True)


def _job_name(label: str, units: Sequence[Unit], resume: str | None) -> str:
    plan = [(unit.key, unit.size, unit.rows) for unit in units]
    return hashlib.sha256(repr((label, resume, plan)).encode()).hexdigest()[:24]


def _job_folder(work_dir: Path, name: str | None) -> Path:
    work_dir.mkdir(parents=True, exist_ok=True)
    if name is None:
        return Path(tempfile.mkdtemp(prefix="job-", dir=work_dir))
    (work_dir / f"job-{name}").mkdir(exist_ok=True)
    return work_dir / f"job-{name}"


def _run_locally(job: Job, parallelism: Parallelism, worker_memory: int) -> None:
    processes = parallelism.worker_mode == "processes"
    room = parallelism.memory_bytes - machine.resident_memory()
    affordable = room // max(1, worker_memory + processes * _PROCESS_MEMORY)
    cores = max(1, min(parallelism.worker_count, affordable))
    workers = min(cores, len(job.units))
    if processes:
        job.total_cores = cores // workers
        job.idle_cores = job.total_cores - 1
        _run_in_processes(job, workers, parallelism)
        return
    inline = workers == 1 or sum(unit.size for unit in job.units) < _INLINE_BYTES
    job.total_cores, job.idle_cores = cores, cores - (1 if inline else workers)
    with job.spare_cores.pool:
        if inline:
            job.run_unclaimed()
        else:
            _run_workers(job, job.run_unclaimed, workers, parallelism)


def _run_in_processes(job: Job, workers: int, parallelism: Parallelism) -> None:
    """Each of Beam's threads starts a process. Beam's own would hang a job by dying."""
    deaths: list[WorkerDied] = []

    def work() -> None:
        try:
            call_in_fresh_process(partial(run_saved, str(job.folder)), os.environ)
        except WorkerDied as death:
            deaths.append(death)
        except OSError as error:
            job.failure = error
            raise

    for attempt in range(1, _ATTEMPTS + 1):
        job.save()
        _run_workers(job, work, workers, parallelism)
        if not deaths or job.finished("failure") or job.reopen() == len(job.units):
            return
        if attempt == _ATTEMPTS:
            raise deaths[0]
        log.warning("A worker process died. Its unfinished work runs again.")
        deaths.clear()


def _run_workers(
    job: Job, work: Callable[[], None], workers: int, parallelism: Parallelism
) -> None:
    if parallelism.beam_args:
        LIVE_WORKERS[str(job.folder)] = work
        try:
            args = Parallelism(workers, None, "threads", parallelism.beam_args).to_beam_args()
            _run_on_beam(job, workers, args)
        finally:
            del LIVE_WORKERS[str(job.folder)]
        return
    # Outside a pipeline and with no Beam option, Beam would add only its 4 s of imports.
    with ThreadPoolExecutor(workers, thread_name_prefix="fullcount") as pool:
        try:
            for running in [pool.submit(work) for _ in range(workers)]:
                running.result()
        except BaseException:
            job.stop()
            raise


def _run_on_beam(job: Job, workers: int, args: Sequence[str]) -> None:
    import apache_beam as beam

    for name in ("apache_beam.runners.portability.fn_api_runner.fn_runner", None):
        logging.getLogger(name).addFilter(_is_not_in_memory_warning)
    with beam_pipeline(args) as pipeline:
        # Grouping spreads the elements over the workers, at half the set-up cost of a Reshuffle.
        keys = pipeline | beam.Create([(key, b"") for key in range(workers)], reshuffle=False)
        keys | beam.GroupByKey() | "RunUnits" >> beam.Map(run_worker, str(job.folder))


def _is_not_in_memory_warning(record: logging.LogRecord) -> bool:
    """Beam warns that in-memory workers do not run in parallel. Ours do: they release the GIL."""
    return "direct_num_workers is not equal to 1" not in str(record.msg)
