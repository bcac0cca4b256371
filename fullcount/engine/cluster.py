"""Gives a job's units to a Beam runner whose workers are other processes or machines."""

import logging
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import Any

from fullcount.engine.job import Job
from fullcount.engine.parallelism import Parallelism
from fullcount.engine.storage import WORK_FOLDER
from fullcount.errors import InputError, WorkerDied

log = logging.getLogger(__name__)

# Beam does not know it by its short name.
_DASK_RUNNER = "apache_beam.runners.dask.dask_runner.DaskRunner"
_loading = threading.Lock()


def beam_pipeline(args: Sequence[str]) -> Any:
    import apache_beam as beam
    from apache_beam.options.pipeline_options import PipelineOptions

    options = PipelineOptions([arg for arg in args if not arg.startswith("--fullcount_")])
    try:
        return beam.Pipeline(options=options)
    except (ImportError, ValueError) as error:
        raise InputError(f"Beam refused `beam_args`: {error}") from None


def run_on_cluster(job: Job, parallelism: Parallelism) -> None:
    """One element for each unit that is left, largest first."""
    import apache_beam as beam

    job.save()
    left = sorted(set(range(len(job.units))) - set(job.finished()))
    elements = [(index, b"") for index in sorted(left, key=lambda i: -job.units[i].size)]
    step = "RunUnits" >> beam.Map(run_unit, str(job.folder))
    args = parallelism.to_beam_args()
    if parallelism.is_dask:
        _run_on_dask(beam.Create(elements) | step, [*args, f"--runner={_DASK_RUNNER}"])
    else:
        with beam_pipeline([*args, f"--runner={parallelism.runner}"]) as pipeline:
            # Grouping keeps a runner from fusing every unit into the task that creates them.
            pipeline | beam.Create(elements, reshuffle=False) | beam.GroupByKey() | step
    # DaskRunner reports success when its scheduler dies.
    if (undone := len(job.units) - len(job.finished())) and not job.finished("failure"):
        raise WorkerDied(
            f"{parallelism.runner} ended with {undone:,} of {len(job.units):,} work units not "
            "done. Check the cluster, and run again to continue."
        )


def _run_on_dask(steps: Any, args: list[str]) -> None:
    try:
        from distributed import KilledWorker
    except ImportError:
        raise InputError("DaskRunner needs Dask. Install fullcount's `dask` extra.") from None
    if not any(arg.startswith(("--dask_partition_size", "--dask_npartitions")) for arg in args):
        args.append("--dask_partition_size=1")  # Or the first 128 units would be a single task.
    pipeline = beam_pipeline(args)
    pipeline | steps
    with ExitStack() as stack:
        try:
            result = pipeline.run()
        except OSError as error:
            raise InputError(
                f"The Dask scheduler does not answer: {error}. Check --dask_client_address."
            ) from None
        stack.callback(result.client.close)  # Beam leaves it open, with its tasks running.
        if not result.client.nthreads():
            log.warning("The Dask cluster has no workers. Waiting for one to join.")
        try:
            result.wait_until_finish()
        except KilledWorker:
            raise WorkerDied(
                "Several Dask workers died on the same work unit. If they ran out of memory, give "
                "them more, or fewer threads."
            ) from None


def run_unit(element: tuple[int, Any], folder: str) -> None:
    """What a worker does with an element. It may be given one that another has finished."""
    index = element[0]
    try:
        saved = Path(folder, "job").stat()
    except OSError:
        raise InputError(
            f"A worker cannot see {folder}. Mount the output folder (for `fullcount stats`, "
            "TMPDIR) on every worker, at the same path."
        ) from None
    if not any(Path(folder, name).exists() for name in ("stop", f"{index}.receipt")):
        with _loading:
            job = _load(Path(folder), saved.st_mtime_ns)
        job.run(index)


@lru_cache(maxsize=1)
def _load(folder: Path, saved_at: int) -> Job:
    _forget_other_runs_code(folder)
    return Job.load(folder)


def _forget_other_runs_code(folder: Path) -> None:
    """Workers outlive a run, and the next one may bring other modules of the same names."""
    for entry in map(Path, list(sys.path)):
        if WORK_FOLDER in entry.parts and not folder.is_relative_to(entry.parent):
            sys.path.remove(str(entry))
            for name, module in list(sys.modules.items()):
                if str(getattr(module, "__dict__", {}).get("__file__")).startswith(f"{entry}/"):
                    del sys.modules[name]
