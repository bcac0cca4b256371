"""Runs a plan's units as one straight-line Beam job."""

import logging
import shutil
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from fullcount.engine import machine
from fullcount.engine.job import LIVE_JOBS, Job, run_unit, run_worker
from fullcount.engine.parallelism import Parallelism
from fullcount.engine.progress import progress_bar
from fullcount.engine.storage import StrPath
from fullcount.engine.units import Receipt, Unit

AnyUnit = TypeVar("AnyUnit", bound=Unit)

# A few 16 MB batches and their decoded forms.
DEFAULT_WORKER_MEMORY = 200 * 10**6
# A worker process with Beam, Arrow and Numba loaded.
_PROCESS_MEMORY = 300 * 10**6
# Less input than this takes less time than starting a Beam job does.
_INLINE_BYTES = 2**20


def run_units(
    function: Callable[[AnyUnit], Receipt],
    units: Sequence[AnyUnit],
    parallelism: Parallelism,
    work_dir: StrPath,
    *,
    label: str,
    worker_memory: int = DEFAULT_WORKER_MEMORY,
) -> list[Receipt]:
    """Runs `function` on every unit and returns the receipts in unit order, for `reconcile`.

    `function` may run more than once for a unit, so it must name its outputs after the unit and
    write them atomically. An exception it raises stops the job and is raised here.

    Args:
        label: What the progress bar says.
        worker_memory: What one running unit needs. Fewer workers run if the budget is too small.
    """
    if not units:
        return []
    Path(work_dir).mkdir(parents=True, exist_ok=True)
    job = Job(function, units, Path(tempfile.mkdtemp(prefix="job-", dir=work_dir)).absolute())

    def completed() -> int:
        return sum(units[index].size or 1 for index in job.finished())

    try:
        with progress_bar(label, sum(unit.size or 1 for unit in units), completed):
            if parallelism.is_local:
                _run_locally(job, parallelism, worker_memory)
            else:
                job.save()
                _run_on_beam(job, run_unit, len(units), parallelism.to_beam_args())
        return job.receipts()
    except BaseException:
        job.stop()
        raise
    finally:
        if not (job.folder / "stop").exists():  # After a stop, workers may still be looking for it.
            shutil.rmtree(job.folder, ignore_errors=True)


def _run_locally(job: Job, parallelism: Parallelism, worker_memory: int) -> None:
    processes = parallelism.worker_mode == "processes"
    room = parallelism.memory_bytes - machine.resident_memory()
    affordable = room // max(1, worker_memory + processes * _PROCESS_MEMORY)
    cores = max(1, min(parallelism.worker_count, affordable))
    workers = min(cores, len(job.units))
    args = Parallelism(workers, None, parallelism.worker_mode, parallelism.beam_args).to_beam_args()
    if processes:
        job.total_cores = cores // workers
        job.idle_cores = job.total_cores - 1
        job.save()
        _run_on_beam(job, run_worker, workers, args)
        return
    inline = workers == 1 or sum(unit.size for unit in job.units) < _INLINE_BYTES
    job.total_cores, job.idle_cores = cores, cores - (1 if inline else workers)
    with job.spare_cores.pool:
        if inline:
            job.run_unclaimed()
        elif parallelism.beam_args:
            LIVE_JOBS[str(job.folder)] = job
            try:
                _run_on_beam(job, run_worker, workers, args)
            finally:
                del LIVE_JOBS[str(job.folder)]
        else:
            _run_on_threads(job, workers)


def _run_on_threads(job: Job, workers: int) -> None:
    """Outside a pipeline and with no Beam option, Beam would add only its 4 s of imports."""
    with ThreadPoolExecutor(workers, thread_name_prefix="fullcount") as pool:
        try:
            for running in [pool.submit(job.run_unclaimed) for _ in range(workers)]:
                running.result()
        except BaseException:
            job.stop()
            raise


def _run_on_beam(job: Job, function: Callable[..., None], count: int, args: Sequence[str]) -> None:
    import apache_beam as beam
    from apache_beam.options.pipeline_options import PipelineOptions

    for name in ("apache_beam.runners.portability.fn_api_runner.fn_runner", None):
        logging.getLogger(name).addFilter(_is_not_in_memory_warning)
    options = PipelineOptions([arg for arg in args if not arg.startswith("--fullcount_memory=")])
    with beam.Pipeline(options=options) as pipeline:
        # Grouping spreads the elements over the workers, at half the set-up cost of a Reshuffle.
        keys = pipeline | beam.Create([(key, b"") for key in range(count)], reshuffle=False)
        keys | beam.GroupByKey() | "RunUnits" >> beam.Map(function, str(job.folder))


def _is_not_in_memory_warning(record: logging.LogRecord) -> bool:
    """Beam warns that in-memory workers do not run in parallel. Ours do: they release the GIL."""
    return "direct_num_workers is not equal to 1" not in str(record.msg)
