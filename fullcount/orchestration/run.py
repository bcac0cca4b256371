"""Runs a config's pipeline, or one node of it, and leaves a record and a report however it ends."""

import gc
import logging
import re
import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fullcount.engine.recovery import locked
from fullcount.errors import FullDisk, InputError, ValidationStop, quote, suggestion
from fullcount.orchestration.config import Config
from fullcount.orchestration.history import History, is_intact, record_of
from fullcount.orchestration.journal import Journal
from fullcount.orchestration.metadata_store import open_store
from fullcount.orchestration.nodes import node_graph
from fullcount.orchestration.unchanged import repeatable_nodes, settings_key
from fullcount.report import write_run_report
from fullcount.reuse.digests import Digests
from fullcount.validation.findings import describe
from fullcount.validation.schema_file import read_schema

log = logging.getLogger(__name__)

_RUN_ID = re.compile(r"\w[\w.:+-]{0,199}", re.ASCII)
# Libraries report a full disk in their own ways, and some only as a failed write.
_FULL_DISK = re.compile("No space left on device|disk is full|Disk quota exceeded")
_ALMOST_NO_BYTES = 2**16


@dataclass(frozen=True)
class Request:
    """Which nodes to run: all, those up to `until`, or `only` one, of the run `run_id`."""

    until: str | None = None
    only: str | None = None
    run_id: str | None = None
    cache: bool = True


def run_config(config: Config, request: Request) -> dict[str, Any]:
    """Returns the run's summary."""
    wanted = _wanted_nodes(config, request)
    run_id = (
        request.run_id or f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:4]}"
    )
    if config.validation.schema:  # Now, and not after the rows were read.
        read_schema(config.validation.schema)
    if not _RUN_ID.fullmatch(run_id):
        raise InputError(f"Run ID {quote(run_id)} may hold only letters, digits and . : + - _")
    with _naming_a_full_disk(config.output), output_lock(config):
        started = time.monotonic()
        history = History(open_store(config.metadata, config.output), config.name, config.output)
        _check_continuation(history, config, run_id, wanted)
        journal = Journal(history, config, run_id, started)
        try:
            with _naming_a_full_disk(config.output):
                _run_nodes(history, journal, config, wanted, request)
        except BaseException as error:
            with suppress(Exception):  # Whatever stopped the run may stop its record too.
                journal.finish(_status_after(error), str(error)[:2000])
                log.warning(f"The report is {_with_report(history, run_id)['report']}.")
            raise
        whole = history.completed(run_id).keys() >= node_graph(config).keys()
        journal.finish("complete" if whole else "partial")
        summary = _with_report(history, run_id)
    if "ExampleValidator" in wanted:
        for line in describe(summary["findings"]):
            log.warning(line)
    return summary


def output_lock(config: Config) -> Any:
    return locked(config.output, f"Another run is using {config.output}. Waiting for it to end.")


def _wanted_nodes(config: Config, request: Request) -> list[str]:
    names = list(node_graph(config))
    if (name := request.only or request.until or names[-1]) not in names:
        raise InputError(f"The pipeline has no component {quote(name)}. {suggestion(name, names)}")
    if request.only and not request.run_id:
        raise InputError("--only needs --run-id, to say which run the component belongs to.")
    return [name] if request.only else names[: names.index(name) + 1]


def _check_continuation(history: History, config: Config, run_id: str, wanted: list[str]) -> None:
    """TFX's launcher would skip a node whose inputs are missing, and report success."""
    known = run_id in history.run_ids()
    completed = history.completed(run_id) if known else {}
    for upstream in node_graph(config)[wanted[0]]:
        if upstream not in completed:
            raise InputError(f"{wanted[0]} needs {upstream}, which run {run_id} has not completed.")
    if known and record_of(history.context(run_id)).get("key") not in (None, settings_key(config)):
        log.warning(
            f"The settings have changed since run {run_id} started. Its finished steps stay."
        )


def _run_nodes(
    history: History, journal: Journal, config: Config, wanted: Sequence[str], request: Request
) -> None:
    run_id = journal.run_id
    started = history.nodes(run_id)
    # A run whose steps saw different settings vouches for none of them.
    key, earlier = settings_key(config), record_of(history.context(run_id)).get("key")
    journal.note(key=key if not started or earlier == key else "mixed")
    fresh = request.cache and not started and not request.only
    if fresh and (repeated := repeatable_nodes(history, config, wanted, run_id)):
        for node in repeated:
            journal.repeat(node)
        return
    done = {name for name, node in started.items() if node.state == "complete"}
    if not (left := [name for name in wanted if name not in done]):
        return
    with _importing():
        from fullcount.orchestration.dag import build_pipeline
        from fullcount.orchestration.local import NodeLauncher

    pipeline = build_pipeline(config, request.cache, _baseline(history, run_id))
    launcher = NodeLauncher(pipeline, run_id)
    for name in left:
        if name in started:  # A retry gets the same folders.
            journal.remove_unpublished(started[name])
        start = time.monotonic()
        try:
            launcher.launch(name)
        finally:
            with suppress(Exception):
                journal.note_seconds(name, time.monotonic() - start)
        if name not in history.completed(run_id):
            raise RuntimeError(f"TFX did not complete {name}. --verbose shows its logs.")


def _baseline(history: History, run_id: str) -> str | None:
    """The train statistics of the last run that trained a model, to measure drift from."""
    if (previous := history.latest_with("Trainer", besides=run_id)) is None:
        return None
    node = history.completed(previous).get("StatisticsGen")
    path = Path(node.outputs["statistics"].uri if node else "", "Split-train", "FeatureStats.pb")
    if node and is_intact(node.outputs["statistics"], Digests()) and path.is_file():
        return str(path)
    log.warning(f"Drift is not checked: the statistics of run {previous} are missing or altered.")
    return None


def _with_report(history: History, run_id: str) -> dict[str, Any]:
    summary = history.summary(run_id)
    write_run_report(summary, history.lineage(run_id), Path(summary["report"]))
    return summary


def _status_after(error: BaseException) -> str:
    if isinstance(error, ValidationStop):
        return "stopped"
    return "failed" if isinstance(error, Exception) else "interrupted"


@contextmanager
def _importing() -> Iterator[None]:
    """Keeps the garbage collector from scanning, again and again, all that TFX's imports make."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if collecting:
            gc.enable()


@contextmanager
def _naming_a_full_disk(output: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, FullDisk) or not (
            _FULL_DISK.search(str(error))
            or (output.exists() and shutil.disk_usage(output).free < _ALMOST_NO_BYTES)
        ):
            raise
        place = getattr(error, "filename", None) or output
        raise FullDisk(
            f"{place}: the disk is full. Nothing unfinished was published. Free some space, for "
            "example with `fullcount clean`, and the same command continues."
        ) from error
