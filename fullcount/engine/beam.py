"""Runs a job on Beam: on this process's threads, or on a cluster. All Beam's internals are here."""

import logging
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from fullcount.engine.job import Job
from fullcount.engine.parallelism import Parallelism
from fullcount.errors import InputError, WorkerDied, notify

# Beam does not know it by its short name.
_DASK_RUNNER = "apache_beam.runners.dask.dask_runner.DaskRunner"
_LOCAL_LOGGER = "apache_beam.runners.portability.fn_api_runner.fn_runner"
# Beam's threads find their work here, and so share its state instead of copying it.
_LIVE: dict[int, Sequence[Callable[[], None]]] = {}


@contextmanager
def beam_pipeline(args: Sequence[str], run: bool = True) -> Iterator[Any]:
    """A pipeline that, if `run`, runs at the end of the block."""
    import apache_beam as beam
    from apache_beam.options.pipeline_options import PipelineOptions

    with ExitStack() as stack:
        if not logging.root.handlers and logging.lastResort:  # Or Beam would set up logging.
            logging.root.addHandler(logging.lastResort)
            stack.callback(logging.root.removeHandler, logging.lastResort)
        try:
            pipeline = beam.Pipeline(options=PipelineOptions(_for_beam(args)))
        except (ImportError, ValueError) as error:
            raise InputError(f"Beam refused `beam_args`: {error}") from None
        yield stack.enter_context(pipeline) if run else pipeline


def _for_beam(args: Sequence[str]) -> list[str]:
    return [arg for arg in args if not arg.startswith("--fullcount_")]


def run_on_threads(workers: Sequence[Callable[[], None]], beam_args: Sequence[str]) -> None:
    """Calls each function on a thread of Beam's local runner."""
    import apache_beam as beam

    key, args = id(workers), Parallelism(len(workers), None, "threads", beam_args).to_beam_args()
    with ExitStack() as stack:
        _LIVE[key] = workers
        stack.callback(_LIVE.pop, key)
        for logger in map(logging.getLogger, (_LOCAL_LOGGER, None)):
            logger.addFilter(_is_not_in_memory_warning)
            stack.callback(logger.removeFilter, _is_not_in_memory_warning)
        pipeline = stack.enter_context(beam_pipeline(args))
        # Grouping spreads the elements over the workers, at half the set-up cost of a Reshuffle.
        numbers = pipeline | beam.Create([(n, b"") for n in range(len(workers))], reshuffle=False)
        numbers | beam.GroupByKey() | "RunUnits" >> beam.Map(_run_worker, key)


def _run_worker(element: tuple[int, Any], key: int) -> None:
    _LIVE[key][element[0]]()


def _run_element(element: tuple[int, Any], run: Callable[[int], None]) -> None:
    run(element[0])


def _is_not_in_memory_warning(record: logging.LogRecord) -> bool:
    """Beam warns that in-memory workers do not run in parallel. Ours do: they release the GIL."""
    return "direct_num_workers is not equal to 1" not in str(record.msg)


def run_on_cluster(job: Job, parallelism: Parallelism) -> None:
    """Runs the job's unfinished units on a Beam runner: one element for each, largest first."""
    parallelism.require_extras()
    import apache_beam as beam

    job.save()
    elements = [(index, b"") for index in job.left()]
    step = "RunUnits" >> beam.Map(_run_element, job.entry)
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
    from distributed import KilledWorker

    if not any(arg.startswith(("--dask_partition_size", "--dask_npartitions")) for arg in args):
        args.append("--dask_partition_size=1")  # Or the first 128 units would be a single task.
    with beam_pipeline(args, run=False) as pipeline, ExitStack() as stack:
        pipeline | steps
        with _connecting():
            result = pipeline.run()
        stack.callback(result.client.close)  # Beam leaves it open, with its tasks running.
        if not result.client.nthreads():
            notify("The Dask cluster has no workers. Waiting for one to join.")
        try:
            result.wait_until_finish()
        except KilledWorker:
            raise WorkerDied(
                "Several Dask workers died on the same work unit. If they ran out of memory, give "
                "them more, or fewer threads."
            ) from None


@contextmanager
def _connecting() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"The Dask scheduler does not answer: {error}. Check --dask_client_address."
        ) from None


@contextmanager
def dask_client(parallelism: Parallelism) -> Iterator[Any]:
    """A Dask client, for work that is too short for a Beam job. It connects as DaskRunner does."""
    parallelism.require_extras()
    from apache_beam.runners.dask.dask_runner import DaskOptions
    from distributed import Client

    options = DaskOptions(_for_beam(parallelism.beam_args))
    settings = options.get_all_options(drop_default=True, current_only=True)
    DaskOptions._extract_bag_kwargs(settings)
    with _connecting():
        client = Client(**settings, set_as_default=False)
    try:
        yield client
    finally:
        client.close()


def flags_of(pipeline_options: Any) -> list[str]:
    """A PipelineOptions as flags, whether it was built from flags or from keywords."""
    if pipeline_options is None:
        return []
    args = list(pipeline_options._flags or [])
    # Read first, since Beam fills in defaults here. One worker is its default, but not ours.
    if pipeline_options._all_options.get("direct_num_workers") == 1:
        args.append("--direct_num_workers=1")
    from_flags = type(pipeline_options)(args).get_all_options()
    for name, value in pipeline_options.get_all_options().items():
        if value is not None and value is not False and value != from_flags.get(name):
            for item in value if isinstance(value, list) else [value]:
                args.append(f"--{name}" if item is True else f"--{name}={item}")
    return args


def save_as_list(elements: Any, path: Path) -> None:
    """Has a local pipeline pickle a PCollection to `path`."""
    import apache_beam as beam

    listed = elements | f"List{path.name}" >> beam.combiners.ToList()
    listed | f"Save{path.name}" >> beam.Map(lambda items: path.write_bytes(pickle.dumps(items)))
