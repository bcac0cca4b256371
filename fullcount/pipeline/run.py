"""Loads TensorFlow on another thread, while the steps before Transform do their work.

Executes a run's nodes in turn, each on the outputs that ML Metadata has for the run.

Runs a config's pipeline, or one node of it, and leaves a record and a report however it ends.
"""

import functools
import gc
import importlib
import re
import resource
import shutil
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from fullcount import errors
from fullcount.engine import Parallelism
from fullcount.engine.job import job_area
from fullcount.engine.processes import POOL
from fullcount.pipeline.artifact import Artifact
from fullcount.pipeline.baselines import with_baseline
from fullcount.pipeline.config import Config
from fullcount.pipeline.execute import RunOptions, at_hand, execute
from fullcount.pipeline.graph import Node, graph_of
from fullcount.pipeline.history import History
from fullcount.pipeline.journal import Journal
from fullcount.pipeline.mlmd import Recording
from fullcount.pipeline.step import execution_properties
from fullcount.statistics.files import read_pinned_schema
from fullcount.statistics.findings import describe
from fullcount.storage.client import TRAFFIC
from fullcount.storage.files import work_area
from fullcount.storage.layout import output_folder
from fullcount.storage.paths import Place, is_remote, place_of
from fullcount.storage.places import require_writable

_TARGET = "fullcount.pipeline.steps.function_transform"
# Two threads that import one package can deadlock. These are all that both sides import.
_SHARED = (
    "fullcount.pipeline.steps.examples",
    "fullcount.pipeline.steps.statistics",
    "fullcount.pipeline.steps.statistics",
    "pandas",
    "rich.progress",
    "scipy.linalg",
)
# A worker waits this long for the GIL after each kernel, while an import holds it.
_SWITCH_SECONDS = 0.0002


class Preloader:
    """Only for the `fullcount` command, since it tunes the interpreter while it loads."""

    def __init__(self, is_wanted: bool, with_beam: bool) -> None:
        self._is_wanted, self._shared = is_wanted, [*_SHARED, *["apache_beam"] * with_beam]
        self._thread = threading.Thread(target=_load, name="fullcount-preload")

    def start(self) -> None:
        if self._is_wanted and _TARGET not in sys.modules:
            for name in self._shared:
                importlib.import_module(name)
            self._thread.start()
        self._is_wanted = False

    def close(self) -> None:
        """Waits for a load that has started. None starts afterwards."""
        self._is_wanted = False
        if self._thread.is_alive():
            self._thread.join()


def _load() -> None:
    interval = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    with suppress(Exception):  # Transform imports it again, and reports the failure.
        importlib.import_module(_TARGET)
    sys.setswitchinterval(interval)
    gc.freeze()  # Later collections need not scan what the imports made.


def run_nodes(nodes: Mapping[str, Node], config: Config, journal: Journal, cache: bool) -> None:
    parallelisms = [config.parallelism, *config.overrides.values()]
    needs_tensorflow = "Transform" in nodes and config.has_graph
    preloader = Preloader(needs_tensorflow, any(own.needs_beam for own in parallelisms))
    # A step that has to run makes it likely that Transform does.
    how = RunOptions(config.parallelism, cache, before_running=preloader.start)
    count_slices = functools.cache(partial(_count_slices, config, journal))
    with POOL.kept(), closing(preloader):
        for name, node in nodes.items():
            with journal.timing(name):
                if name == "Transform":  # Its module may run as soon as the cache is asked.
                    preloader.close()
                is_long = name in ("Transform", "Trainer")
                own = replace(how, before_running=count_slices) if is_long else how
                _launch(name, node, config, journal, own)


def _count_slices(config: Config, journal: Journal) -> None:
    """Slices that the Evaluator would refuse must not cost a training first."""
    if config.evaluation and config.evaluation.slices:
        from fullcount.data.examples import open_examples
        from fullcount.evaluation.slices import Splits

        examples = journal.history.completed(journal.run_id)["ExampleGen"].outputs["examples"]
        own = config.overrides.get("evaluation", Parallelism()).completed_by(config.parallelism)
        local = at_hand(Artifact("Examples", examples.uri), own.is_local)
        root = config.output
        area = job_area(own, "slices", root) if is_remote(root) else work_area(root, "slices")
        with area as folder:
            Splits([open_examples(local.uri)], ["eval"]).find_slices(config.evaluation, own, folder)


def _launch(name: str, node: Node, config: Config, journal: Journal, how: RunOptions) -> None:
    history, run_id = journal.history, journal.run_id
    done, settings = history.completed(run_id), node.settings.resolved()
    read = {key: done[source].outputs[output] for key, (source, output) in node.inputs.items()}
    settings, compared, named = with_baseline(settings, history, run_id)
    read |= compared
    if how.cache and settings.modules() and (before := history.latest_with(name, run_id)):
        made = history.completed(before)[name].provenance
        if made and made.reusable and history.have_same_settings(run_id, before):
            settings.recall_code(made.recipe.code)
    own = config.overrides.get(node.section or "")
    named |= {"parallelism": own and asdict(own)}
    properties = execution_properties(settings.parameters() | named)
    recording = Recording(history.store, (config.name, run_id, name), properties, read)
    history.commit()  # The execution's number names its folders, so no other may get it.
    inputs = {key: [Artifact.from_proto(artifact, artifact.type)] for key, artifact in read.items()}
    outputs = {
        key: Artifact(kind, str(output_folder(config.output, name, key, recording.execution.id)))
        for key, kind in settings.outputs().items()
    }
    parallelism = (own or Parallelism()).completed_by(config.parallelism)
    how = replace(how, parallelism=parallelism, is_published=recording.published)
    try:
        made = execute(name, settings, inputs, {key: [a] for key, a in outputs.items()}, how)
    except Exception:
        with suppress(Exception):  # Whatever stopped the step may stop its record too.
            recording.fail()
        raise
    recording.succeed(outputs, made)


_RUN_ID = re.compile(r"\w[\w.:+-]{0,199}", re.ASCII)
# Libraries report a full disk in their own ways, and some only as a failed write.
_FULL_DISK = re.compile("No space left on device|disk is full|Disk quota exceeded")
_TOO_LARGE = re.compile("File too large|disk I/O error|disk is full")
_ALMOST_NO_BYTES = 2**16

# Writes a run's page, given its summary, its lineage and the path.
Report = Callable[[Mapping[str, Any], Mapping[str, Any], str], None]


@dataclass(frozen=True)
class Request:
    """Which nodes to run: all, those up to `until`, or `only` one, of the run `run_id`."""

    until: str | None = None
    only: str | None = None
    run_id: str | None = None
    cache: bool = True


def run_config(config: Config, request: Request, report: Report) -> dict[str, Any]:
    """Returns the run's summary."""
    TRAFFIC.take()  # What this process did before is not the run's.
    graph = graph_of(config)
    wanted = _wanted_nodes(list(graph), request)
    now = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
    run_id = request.run_id or f"{now}-{uuid.uuid4().hex[:4]}"
    if config.validation.schema:  # Now, and not after the rows were read.
        read_pinned_schema(config.validation.schema)
    if config.push_to and "Pusher" in wanted:
        require_writable("push.to", place_of(config.push_to))
    if not _RUN_ID.fullmatch(run_id):
        raise errors.InputError(
            f"Run ID {errors.quote(run_id)} may hold only letters, digits and . : + - _"
        )
    if config.features is None and not config.transform.module_file and "Transform" in wanted:
        errors.notify(
            "Add `features: auto` to use times and free text, and to run without TensorFlow."
        )
    with _naming_a_full_disk(config.output), History.locked(config, create=True) as history:
        started = time.monotonic()
        history.relocate()
        done = history.completed(run_id) if run_id in history.run_ids() else {}
        for name in (name for name in graph[wanted[0]].upstream if name not in done):
            raise errors.InputError(
                f"{wanted[0]} needs {name}, which run {run_id} has not completed."
            )
        journal = Journal(history, config, run_id, started)

        def finish(status: str, error: str | None = None) -> dict[str, Any]:
            journal.finish(status, error)
            summary = history.summary(run_id)
            report(summary, history.lineage(run_id), summary["report"])
            return summary

        try:
            with _naming_a_full_disk(config.output), config.placing_errors():
                left = {name: graph[name] for name in wanted if name not in done}
                run_nodes(left, config, journal, request.cache)
        except BaseException as error:
            with suppress(Exception):  # Whatever stopped the run may stop its record too.
                summary = finish(_status_after(error), str(error)[:2000])
                errors.notify(f"The report is {summary['report']}.")
                if isinstance(error, errors.ValidationStop):
                    error.summary = summary
            raise
        summary = finish("complete" if {*done, *wanted} >= graph.keys() else "partial")
    if "ExampleValidator" in wanted:
        for line in describe(summary["findings"]):
            errors.notify(line)
    for note in summary["evaluation"]["notes"] if "Evaluator" in wanted else ():
        errors.notify(note)
    return summary


def _wanted_nodes(names: list[str], request: Request) -> list[str]:
    name = request.only or request.until or names[-1]
    errors.require_known(name, names, "The pipeline has no component {}")
    if request.only and not request.run_id:
        raise errors.InputError("--only needs --run-id, to say which run the component belongs to.")
    return [name] if request.only else names[: names.index(name) + 1]


def _status_after(error: BaseException) -> str:
    if isinstance(error, errors.ValidationStop):
        return "stopped"
    return "failed" if isinstance(error, Exception) else "interrupted"


@contextmanager
def _naming_a_full_disk(place: Place) -> Iterator[None]:
    output = place if isinstance(place, Path) else Path(tempfile.gettempdir())
    try:
        yield
    except Exception as error:
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        if limit != resource.RLIM_INFINITY and _TOO_LARGE.search(str(error)):
            raise errors.FullDisk(
                f"{output}: a file would exceed the size limit of {limit:,} bytes. Nothing "
                "unfinished was published. Raise it (`ulimit -f`), and the same command continues."
            ) from error
        if isinstance(error, errors.FullDisk) or not (
            _FULL_DISK.search(str(error))
            or (output.exists() and shutil.disk_usage(output).free < _ALMOST_NO_BYTES)
        ):
            raise
        full = getattr(error, "filename", None) or output
        raise errors.FullDisk(
            f"{full}: the disk is full. Nothing unfinished was published. Free some space, for "
            "example with `fullcount clean`, and the same command continues."
        ) from error
