"""Writes a run's own record to ML Metadata, without TFX. The caller holds the output's lock."""

import json
import shutil
import time
import uuid
from typing import Any

from ml_metadata import errors
from ml_metadata.proto import Context, ContextType, Event, Execution

from fullcount.errors import InputError, quote
from fullcount.orchestration.config import Config
from fullcount.orchestration.history import RECORD, RUN_CONTEXT, History, Node, record_of
from fullcount.orchestration.nodes import node_graph

_VERSION = 1


class Journal:
    """One run. Creating it starts the run, or takes up one whose nodes run one at a time."""

    def __init__(self, history: History, config: Config, run_id: str, started: float) -> None:
        self._history, self._store, self._root = history, history.store, config.output
        self.run_id, self._started = run_id, started
        self._interrupted = [
            r for r in history.run_ids() if not self._record(r).get("tidied", True)
        ]
        for earlier in self._interrupted:
            self._mark_interrupted(earlier)
        if history.context(run_id) is None:
            self._store.put_contexts([Context(type_id=self._run_type(), name=run_id)])
        elif run_id not in history.run_ids() and self._record(run_id):
            raise InputError(f"Run {quote(run_id)} belongs to another pipeline. Choose another ID.")
        self._earlier_seconds = self._record(run_id).get("seconds", 0)
        self.note(
            version=_VERSION,
            pipeline=config.name,
            root=str(config.output) if config.metadata.host else None,
            graph=node_graph(config),
            status="running",
            error=None,
            tidied=False,
        )

    def note(self, **fields: Any) -> None:
        self._update(self.run_id, fields)

    def note_seconds(self, node: str, seconds: float) -> None:
        """ML Metadata's own times would include the wait between a failure and its retry."""
        earlier = self._record(self.run_id).get("node_seconds", {})
        self.note(node_seconds={**earlier, node: round(seconds, 3)})

    def repeat(self, node: Node) -> None:
        """Records that this run reuses an earlier run's execution, as TFX's cache would."""
        execution = Execution(type_id=node.execution.type_id, name=str(uuid.uuid4()))
        execution.last_known_state = Execution.CACHED
        for key, value in node.execution.custom_properties.items():
            execution.custom_properties[key].CopyFrom(value)
        used = self._store.get_artifacts_by_id([event.artifact_id for event in node.events])
        by_id = {artifact.id: artifact for artifact in used}
        events = [
            (by_id[event.artifact_id], Event(type=event.type, path=event.path))
            for event in node.events
            if event.type in (Event.INPUT, Event.OUTPUT)
        ]
        contexts = self._store.get_contexts_by_execution(node.execution.id)
        contexts = [context for context in contexts if context.type != RUN_CONTEXT]
        self._store.put_execution(
            execution, events, [*contexts, self._history.context(self.run_id)]
        )

    def finish(self, status: str, error: str | None = None) -> None:
        seconds = round(self._earlier_seconds + time.monotonic() - self._started, 3)
        self.note(status=status, error=error, seconds=seconds)
        # Only now, since the cache may have found a whole result that a kill kept from publishing.
        for run_id in {*self._interrupted, self.run_id}:
            self._mark_interrupted(run_id)
            for node in self._history.nodes(run_id).values():
                self.remove_unpublished(node)
            self._update(run_id, {"tidied": True})

    def remove_unpublished(self, node: Node) -> None:
        if node.state != "complete":
            for folder in (self._root / node.name).glob(f"[!.]*/{node.execution.id}"):
                shutil.rmtree(folder, ignore_errors=True)

    def _mark_interrupted(self, run_id: str) -> None:
        if self._record(run_id)["status"] == "running":
            self._update(run_id, {"status": "interrupted"})
        for node in self._history.nodes(run_id).values():
            if node.state == "running":
                node.execution.last_known_state = Execution.CANCELED
                self._store.put_executions([node.execution])

    def _record(self, run_id: str) -> dict[str, Any]:
        return record_of(self._history.context(run_id))

    def _update(self, run_id: str, fields: dict[str, Any]) -> None:
        context = self._history.context(run_id)
        context.custom_properties[RECORD].string_value = json.dumps(record_of(context) | fields)
        self._store.put_contexts([context])

    def _run_type(self) -> int:
        try:
            return self._store.get_context_type(RUN_CONTEXT).id
        except errors.NotFoundError:
            return self._store.put_context_type(ContextType(name=RUN_CONTEXT))
