"""Runs a config's steps in turn, and leaves a record and a report however that ends."""

import functools
import math
import re
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from fullcount.credentials import redacted
from fullcount.engine.job import job_area
from fullcount.engine.processes import POOL
from fullcount.errors import InputError, ValidationStop, notify, quote, require_known
from fullcount.model.versions import require_own
from fullcount.pipeline.artifact import Artifact
from fullcount.pipeline.baselines import with_baseline
from fullcount.pipeline.cache import DIGEST_KEY
from fullcount.pipeline.config import Config
from fullcount.pipeline.execute import RunOptions, execute, local_artifact
from fullcount.pipeline.graph import Node, examples_of, graph_of
from fullcount.pipeline.history import History
from fullcount.pipeline.preloading import Preloader
from fullcount.pipeline.record import ERROR_CHARACTERS, RunRecord
from fullcount.pipeline.recorder import Recorder
from fullcount.pipeline.summary import lineage, summarize
from fullcount.statistics.files import read_pinned_schema
from fullcount.statistics.findings import describe
from fullcount.storage.client import TRAFFIC
from fullcount.storage.files import naming_a_full_disk, work_area
from fullcount.storage.layout import output_folder
from fullcount.storage.listing_cache import caching_listings
from fullcount.storage.locations import require_writable
from fullcount.storage.paths import is_remote, location_of

_RUN_ID = re.compile(r"\w[\w.:+-]{0,199}", re.ASCII)
_CLEARLY_WORSE = 1.02

# Writes a run's page, given its summary, its lineage, the path and the config.
Report = Callable[[Mapping[str, Any], Mapping[str, Any], str, Config], None]


@dataclass(frozen=True)
class Request:
    """Which steps to run: all, those up to `until`, or `only` one, of the run `run_id`.

    The output of a run that `is_temporary` is about to be removed, so nothing points to it.
    """

    until: str | None = None
    only: str | None = None
    run_id: str | None = None
    cache: bool = True
    is_temporary: bool = False


def run_config(config: Config, request: Request, report: Report) -> dict[str, Any]:
    """Returns the run's summary."""
    TRAFFIC.take()  # What this process did before is not the run's.
    graph = graph_of(config)
    requested = _requested_steps(list(graph), request)
    now = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
    run_id = request.run_id or f"{now}-{uuid.uuid4().hex[:4]}"
    _check_before_reading(config, run_id, "Pusher" in requested)
    with History.locked(config, may_be_empty=True) as history:
        done = _check_against_history(history, run_id, requested, graph[requested[0]])
        if "Trainer" in requested and "Trainer" not in done and config.training_place:
            notify(config.training_place)
        recorder = Recorder(history, run_id)
        finish = functools.partial(_finish, recorder, report, request.is_temporary)
        try:
            with naming_a_full_disk(config.output), config.placing_errors():
                left = {name: graph[name] for name in requested if name not in done}
                _run_nodes(left, recorder, request.cache)
        except BaseException as error:
            with suppress(Exception):  # Whatever stopped the run may stop its record too.
                summary = finish(_status_after(error), redacted(str(error))[:ERROR_CHARACTERS])
                if not request.is_temporary:
                    notify(f"The report is {summary['report']}.")
                if isinstance(error, ValidationStop):
                    _notify_all(summary["leaks"])
                    error.summary = summary
            raise
        summary = finish("complete" if {*done, *requested} >= graph.keys() else "partial")
        if summary["status"] == "complete" and (reason := history.why_held_back(recorder.run)):
            notify(f"This model is not put to use, since {reason}.")
    _notify_all(_closing_notes(summary, requested))
    return summary


def _check_against_history(
    history: History, run_id: str, requested: Sequence[str], first: Node
) -> Collection[str]:
    """Refuses a request that the earlier runs rule out. Returns the run's finished steps."""
    config, run = history.config, history.find(run_id)
    done = run.completed if run else {}
    if lacking := [name for name in first.upstream if name not in done]:
        raise InputError(
            f"{requested[0]} needs {lacking[0]}, which run {run_id} has not completed."
        )
    if run:
        _check_continuation(run, requested)
    if config.push_to and "Pusher" in requested:
        # A pipeline that has run before may change its own label.
        label = None if history.latest_with("Trainer") else config.trees["label"]
        with config.placing_errors():
            require_own(location_of(config.push_to), config.name, label)
    return done


def _finish(
    recorder: Recorder, report: Report, is_temporary: bool, status: str, error: str | None = None
) -> dict[str, Any]:
    """Records how the run ended, writes its report, and returns its summary."""
    history, config = recorder.history, recorder.history.config
    recorder.finish(status, error)
    if config.metadata.host or not is_temporary:
        history.export()
    summary = summarize(recorder.run, config.output)
    report(summary, lineage(recorder.run, config.output), summary["report"], config)
    if config.mlflow.uri and status != "partial":
        from fullcount.pipeline.tracking import track  # It loads Numba.

        track(history, recorder.run, is_deferred=status == "interrupted")
    return summary


def _closing_notes(summary: Mapping[str, Any], requested: Sequence[str]) -> Iterator[str]:
    if "ExampleValidator" in requested:
        yield from describe(summary["findings"])
    if "Trainer" in requested:
        yield from summary["leaks"]
        yield from _against_a_constant(summary)
    if "Evaluator" in requested:
        yield from summary["evaluation"]["notes"]


def _against_a_constant(summary: Mapping[str, Any]) -> Iterator[str]:
    metrics, constant = summary["metrics"], summary["constant"]
    losses = [name for name in ("quantile_loss", "logloss", "rmse") if name in metrics]
    for name in losses[:1]:
        if metrics[name] > _CLEARLY_WORSE * constant.get(name, math.inf):
            yield (
                f"The model is worse than a constant prediction on eval: its {name} is "
                f"{metrics[name]:.4g}, against {constant[name]:.4g}."
            )


def _notify_all(notes: Iterable[str]) -> None:
    for note in notes:
        notify(note)


def _check_before_reading(config: Config, run_id: str, pushes: bool) -> None:
    config.require_extras()
    if config.validation.schema:
        read_pinned_schema(config.validation.schema)
    if config.push_to and pushes:
        require_writable("push.to", location_of(config.push_to))
    if not _RUN_ID.fullmatch(run_id):
        raise InputError(f"Run ID {quote(run_id)} may hold only letters, digits and . : + - _")


def _check_continuation(run: RunRecord, requested: Sequence[str]) -> None:
    remedy = "For a new run, leave out --run-id or give another."
    if {*requested} <= run.completed.keys():
        notify(f"Run {run.run_id} has done this already, so nothing is run again. {remedy}")
    elif any(out.is_removed for step in run.completed.values() for out in step.outputs.values()):
        raise InputError(f"`fullcount clean` removed the files of run {run.run_id}. {remedy}")


def _run_nodes(nodes: Mapping[str, Node], recorder: Recorder, cache: bool) -> None:
    config = recorder.history.config
    count_slices = functools.cache(lambda: _count_slices(config, recorder.run))
    with POOL.kept(), closing(Preloader(config, nodes)) as preloader, caching_listings():
        for name, node in nodes.items():
            started = time.monotonic()
            if name == "Transform":  # Its module may run as soon as the cache is asked.
                preloader.close()
            # An earlier step that has to run makes it likely that Transform does.
            before_running = count_slices if name in ("Transform", "Trainer") else preloader.start
            parallelism = config.parallelism_of(node.section)
            options = RunOptions(
                parallelism, cache, before_running=before_running, has_new_folders=True
            )
            _run_node(name, node, recorder, options, started)


def _count_slices(config: Config, run: RunRecord) -> None:
    """Slices that the Evaluator would refuse must not cost a training first."""
    if config.evaluation and config.evaluation.slices:
        from fullcount.data.examples import open_examples
        from fullcount.evaluation.slices import Splits

        root, parallelism = config.output, config.parallelism_of("evaluation")
        step, output = examples_of(config)
        stored = run.completed[step].outputs[output]
        splits = Splits([open_examples(local_artifact(stored, parallelism.is_local).uri)], ["eval"])
        is_stored = is_remote(root)
        area = job_area(parallelism, root) if is_stored else work_area(root)
        with area as folder:
            splits.find_slices(config.evaluation, parallelism, folder)


def _run_node(
    name: str, node: Node, recorder: Recorder, options: RunOptions, started: float
) -> None:
    history, run, config = recorder.history, recorder.run, recorder.history.config
    settings, baselines, properties = with_baseline(node.settings.resolved(), history, run)
    inputs = {key: run.completed[step].outputs[out] for key, (step, out) in node.inputs.items()}
    inputs |= baselines
    if options.cache and settings.modules() and (earlier := history.latest_with(name, run)):
        provenance = earlier.completed[name].provenance
        if provenance and provenance.reusable and earlier.settings_key == run.settings_key:
            settings.recall_code(provenance.cache_key.code)
    override = config.overrides.get(node.section or "")
    properties = settings.parameters() | properties | {"parallelism": override and asdict(override)}
    with recorder.step(name, properties, inputs, started) as step:
        outputs = {
            key: Artifact(kind, str(output_folder(config.output, name, key, step.number)))
            for key, kind in settings.outputs().items()
        }
        options = replace(options, is_published=lambda *which: bool(history.published(*which)))
        read, written = ({key: [a] for key, a in side.items()} for side in (inputs, outputs))
        provenance = execute(name, settings, read, written, options)
        reused = {
            key: replace(published)
            for key, output in outputs.items()
            if (published := history.published(output.uri, output.custom.get(DIGEST_KEY, "")))
        }
        is_repeated = provenance and provenance.cached and len(reused) == len(outputs)
        step.outputs, step.state = (reused, "cached") if is_repeated else (outputs, "complete")


def _requested_steps(names: list[str], request: Request) -> list[str]:
    name = request.only or request.until or names[-1]
    require_known(name, names, "The pipeline has no component {}")
    if request.only and not request.run_id:
        raise InputError("--only needs --run-id, to say which run the component belongs to.")
    return [name] if request.only else names[: names.index(name) + 1]


def _status_after(error: BaseException) -> str:
    if isinstance(error, ValidationStop):
        return "stopped"
    return "failed" if isinstance(error, Exception) else "interrupted"
