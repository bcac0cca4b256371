"""Builds Beam pipelines, and runs one on this process's threads. Beam's private names are here."""

import logging
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from fullcount.engine.parallelism import Parallelism
from fullcount.errors import InputError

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


def _is_not_in_memory_warning(record: logging.LogRecord) -> bool:
    """Beam warns that in-memory workers do not run in parallel. Ours do: they release the GIL."""
    return "direct_num_workers is not equal to 1" not in str(record.msg)


def dask_settings(args: Sequence[str]) -> dict[str, Any]:
    """The arguments with which DaskRunner makes its client."""
    from apache_beam.runners.dask.dask_runner import DaskOptions

    settings = DaskOptions(_for_beam(args)).get_all_options(drop_default=True, current_only=True)
    DaskOptions._extract_bag_kwargs(settings)
    return settings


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
