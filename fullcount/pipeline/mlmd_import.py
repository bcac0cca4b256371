"""Reads the runs that only ML Metadata knows: those that TFX launched, and those without a record.

Its SQLite file is read with Python's own sqlite3, so that such an output opens without the extra.
"""

import base64
import json
import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import json_format, struct_pb2

from fullcount.errors import InputError, LockLost
from fullcount.imports import has_extra
from fullcount.pipeline.artifact import Artifact, read_values
from fullcount.pipeline.config import MetadataConfig
from fullcount.pipeline.record import PROMOTED_RUN, PROMOTION, RunRecord, StepRecord
from fullcount.storage.files import METADATA_FILE, Scratch
from fullcount.storage.layout import moved_output
from fullcount.storage.objects import VersionedObject
from fullcount.storage.paths import Location, Url

PIPELINE_CONTEXT, RUN_CONTEXT, NODE_CONTEXT = "pipeline", "pipeline_run", "node"
# The custom property of a run's context that describes a run of a config.
RUN_PROPERTY = "fullcount"
# The numbers of ML Metadata's enums.
EXECUTION_STATES = {"running": 2, "complete": 3, "failed": 4, "cached": 5, "interrupted": 6}
INPUT_EVENT, OUTPUT_EVENT, DELETED_ARTIFACT = 3, 4, 4
_STATE_NAMES = {number: name for name, number in EXECUTION_STATES.items()}
_STRUCT_PREFIX = "mlmd-struct::"
_BUSY_SECONDS = 60


class _Context(NamedTuple):
    name: str
    created: int
    properties: dict[str, Any]


class _Execution(NamedTuple):
    """`contexts` are names by type. An event is its type, its key and its artifact."""

    id: int
    name: str | None
    state: int | None
    created: int
    updated: int
    properties: dict[str, Any]
    contexts: dict[str, str]
    events: list[tuple[int, str, Artifact]]


def execution_name(execution: Any) -> str:
    return execution.name or f"execution-{execution.id}"


class MetadataSource:
    """Where a config's ML Metadata is: on a server, or in a file of its output.

    Attributes:
        file: That file, or a local copy of it if the output is in a store.
        taken_ids: The IDs that runs of other outputs have on the same server.
    """

    def __init__(self, config: MetadataConfig, root: Location) -> None:
        self.config, self.root, self.taken_ids = config, root, set[str]()
        self._object = None
        if isinstance(root, Url) and not config.host:
            self._object, self._scratch = VersionedObject(root / METADATA_FILE), Scratch()
            self.file, self._saved = self._scratch.path / METADATA_FILE, self._object.read()
            if self._saved is not None:
                self.file.write_bytes(self._saved)
        else:
            self.file = Path(root, METADATA_FILE)

    def save(self) -> None:
        """Sends a changed copy back to its store. No transaction may be open."""
        if self._object and (content := self.file.read_bytes()) != self._saved:
            if not self._object.replace(content):
                raise LockLost(f"Another run has written {self._object.url}. Run again.")
            self._saved = content

    def runs(self, besides: Collection[tuple[str, str]]) -> list[RunRecord]:
        """Those whose pipeline and ID are not in `besides`."""
        if self.config.host and has_extra("metadata"):
            from fullcount.pipeline.mlmd import open_store

            return self._read(_StoreReader(open_store(self.config, self.file)), besides)
        if self.config.host or not self.file.exists():
            return []
        try:
            with closing(sqlite3.connect(self.file, _BUSY_SECONDS)) as database:
                return self._read(_FileReader(database), besides)
        except sqlite3.Error as error:
            raise InputError(
                f"{self.root / METADATA_FILE} cannot be opened: {error}. It needs a file system "
                "with locks and room. If it is damaged, move it away."
            ) from None

    def _read(self, reader: "_Reader", besides: Collection[tuple[str, str]]) -> list[RunRecord]:
        runs = []
        for context in reader.contexts(RUN_CONTEXT):
            described = json.loads(context.properties.get(RUN_PROPERTY, "{}"))
            # A server holds the runs of many outputs. A file moves with its own.
            if described.get("root") not in (None, str(self.root)):
                self.taken_ids.add(context.name)
            elif (described.get("pipeline"), context.name) not in besides:
                runs += _runs_in(reader, context, described)
        runs = [run for run in runs if (run.pipeline, run.run_id) not in besides]
        _add_promotions(reader, runs)
        if not self.config.host:
            _follow_root(runs, self.root)
        return runs


def runs_in_store(store: Any, pipeline: str) -> list[RunRecord]:
    """The runs of a TFX pipeline in a connected MetadataStore, oldest first."""
    reader = _StoreReader(store)
    runs = (r for context in reader.contexts(RUN_CONTEXT) for r in _runs_in(reader, context, {}))
    return [run for run in runs if run.pipeline == pipeline]


def _runs_in(reader: "_Reader", context: _Context, described: dict[str, Any]) -> list[RunRecord]:
    """A run for each pipeline in the context, since TFX lets several use one ID."""
    runs: dict[str, RunRecord] = {}
    if described:
        runs[described["pipeline"]] = RunRecord(
            described["pipeline"],
            context.name,
            context.created,
            status=described.get("status"),
            error=described.get("error"),
            seconds=described.get("seconds", 0),
            settings_key=described.get("key"),
            graph=described.get("graph", {}),
            traffic=described.get("store", {}),
            is_tidy=described.get("tidied", True),
        )
    for execution in reader.executions(RUN_CONTEXT, context.name):
        if {PIPELINE_CONTEXT, NODE_CONTEXT} <= execution.contexts.keys():
            name, step = execution.contexts[PIPELINE_CONTEXT], _step_of(execution)
            step.seconds = described.get("node_seconds", {}).get(step.step, step.seconds)
            run = runs.setdefault(name, RunRecord(name, context.name, context.created))
            run.attempts.append(step)
    return list(runs.values())


def _step_of(execution: _Execution) -> StepRecord:
    contexts, properties = execution.contexts, dict(execution.properties)
    if isinstance(properties.get("custom_config"), str):
        properties["custom_config"] = json.loads(properties["custom_config"])
    step = StepRecord(
        contexts[NODE_CONTEXT].removeprefix(f"{contexts[PIPELINE_CONTEXT]}."),
        execution.created,
        execution.id,
        execution_name(execution),
        properties,
        inputs={},
        state=_STATE_NAMES.get(execution.state or 0, "running"),
        seconds=(execution.updated - execution.created) / 1000,
    )
    for event_type, key, artifact in execution.events:
        if event_type == INPUT_EVENT:
            step.inputs.setdefault(key, []).append(artifact.uri)
        elif event_type == OUTPUT_EVENT and step.is_complete:
            step.outputs[key] = artifact
    return step


def _add_promotions(reader: "_Reader", runs: list[RunRecord]) -> None:
    for pipeline in {run.pipeline for run in runs}:
        by_id = {run.run_id: run for run in runs if run.pipeline == pipeline}
        for step in map(_step_of, reader.executions(NODE_CONTEXT, f"{pipeline}.{PROMOTION}")):
            if step.is_complete and (run := by_id.get(step.properties[PROMOTED_RUN])):
                run.promotions.append(step)


def _follow_root(runs: list[RunRecord], root: Location) -> None:
    """The file names its artifacts by where the output was when they were written."""

    def here(uri: str) -> str:
        return str(moved_output(uri, root) or uri)

    for step in (step for run in runs for step in (*run.attempts, *run.promotions)):
        step.inputs = {key: [*map(here, uris)] for key, uris in step.inputs.items()}
        for output in step.outputs.values():
            output.uri = here(output.uri)


class _StoreReader:
    """Through ML Metadata's own client."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def contexts(self, kind: str) -> Iterator[_Context]:
        for context in sorted(self._store.get_contexts_by_type(kind), key=lambda c: c.id):
            properties = read_values(context.custom_properties)
            yield _Context(context.name, context.create_time_since_epoch, properties)

    def executions(self, kind: str, name: str) -> Iterator[_Execution]:
        context = self._store.get_context_by_type_and_name(kind, name)
        executions = self._store.get_executions_by_context(context.id) if context else []
        for execution in sorted(executions, key=lambda execution: execution.id):
            yield _Execution(
                execution.id,
                execution.name,
                execution.last_known_state,
                execution.create_time_since_epoch,
                execution.last_update_time_since_epoch,
                read_values(execution.custom_properties),
                {c.type: c.name for c in self._store.get_contexts_by_execution(execution.id)},
                list(self._events(execution.id)),
            )

    def _events(self, execution_id: int) -> Iterator[tuple[int, str, Artifact]]:
        events = self._store.get_events_by_execution_ids([execution_id])
        for event in sorted(events, key=lambda event: event.artifact_id):
            (proto,) = self._store.get_artifacts_by_id([event.artifact_id])
            artifact = Artifact.from_proto(proto, proto.type)
            artifact.id, artifact.is_removed = None, proto.state == DELETED_ARTIFACT
            yield event.type, event.path.steps[0].key if event.path.steps else "", artifact


class _FileReader:
    """From the tables of ML Metadata's SQLite file."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._rows = lambda query, *values: database.execute(query, values).fetchall()

    def contexts(self, kind: str) -> Iterator[_Context]:
        if not self._rows("SELECT 1 FROM sqlite_master WHERE name = 'Context'"):
            return  # A run was killed while it made the file.
        query = """SELECT Context.id, Context.name, create_time_since_epoch
            FROM Context JOIN Type ON Type.id = type_id WHERE Type.name = ? ORDER BY Context.id"""
        for context_id, name, created in self._rows(query, kind):
            yield _Context(name, created, self._properties("Context", context_id))

    def executions(self, kind: str, name: str) -> Iterator[_Execution]:
        members = "Association JOIN Context c ON c.id = context_id JOIN Type t ON t.id = c.type_id"
        query = f"""SELECT e.id, e.name, last_known_state,
                e.create_time_since_epoch, e.last_update_time_since_epoch
            FROM {members} JOIN Execution e ON e.id = execution_id
            WHERE t.name = ? AND c.name = ? ORDER BY e.id"""
        for row in self._rows(query, kind, name):
            contexts = self._rows(
                f"SELECT t.name, c.name FROM {members} WHERE execution_id = ?", row[0]
            )
            properties, events = self._properties("Execution", row[0]), self._events(row[0])
            yield _Execution._make([*row, properties, dict(contexts), list(events)])

    def _events(self, execution_id: int) -> Iterator[tuple[int, str, Artifact]]:
        query = """SELECT Event.type, step_key, a.id, Type.name, uri, state
            FROM Event JOIN Artifact a ON a.id = artifact_id JOIN Type ON Type.id = a.type_id
                LEFT JOIN EventPath ON event_id = Event.id AND NOT is_index_step
            WHERE execution_id = ? ORDER BY a.id"""
        for event_type, key, artifact_id, kind, uri, state in self._rows(query, execution_id):
            declared, custom = (self._properties("Artifact", artifact_id, c) for c in (False, True))
            is_removed = state == DELETED_ARTIFACT
            artifact = Artifact(kind, uri or "", declared, custom, is_removed=is_removed)
            yield event_type, key or "", artifact

    def _properties(self, table: str, owner_id: int, are_custom: bool = True) -> dict[str, Any]:
        query = f"""SELECT name, coalesce(int_value, double_value, string_value)
            FROM {table}Property WHERE {table}_id = ? AND is_custom_property = ?"""
        return {name: _decoded(value) for name, value in self._rows(query, owner_id, are_custom)}


_Reader = _StoreReader | _FileReader


def _decoded(value: Any) -> Any:
    if not (isinstance(value, str) and value.startswith(_STRUCT_PREFIX)):
        return value
    encoded = base64.b64decode(value.removeprefix(_STRUCT_PREFIX))
    return json_format.MessageToDict(struct_pb2.Struct.FromString(encoded))
