"""Writes a run's own record to ML Metadata. The caller holds the output's lock."""

import json
import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from ml_metadata.proto import Execution

from fullcount.engine import Parallelism
from fullcount.errors import InputError, notify, quote
from fullcount.pipeline.config import Config
from fullcount.pipeline.graph import graph_of, upstream_of
from fullcount.pipeline.history import RECORD, History, record_of
from fullcount.pipeline.mlmd import RUN_CONTEXT, context
from fullcount.storage.client import COUNTED, TRAFFIC
from fullcount.storage.digests import digest_of
from fullcount.storage.places import children, discard_committed

_VERSION = 1


class Journal:
    """One run. Creating it starts the run, or takes up one whose nodes run one at a time."""

    def __init__(self, history: History, config: Config, run_id: str, started: float) -> None:
        self.history, self._store, self._root = history, history.store, config.output
        self.run_id, self._started = run_id, started
        records = {earlier: history.record(earlier) for earlier in history.run_ids()}
        self._interrupted = [r for r, record in records.items() if not record.get("tidied", True)]
        for earlier in self._interrupted:
            self._mark_interrupted(earlier)
        if history.context(run_id) is None:
            self._store.put_contexts([context(self._store, RUN_CONTEXT, run_id)])
        elif run_id not in history.run_ids() and self.history.record(run_id):
            raise InputError(f"Run {quote(run_id)} belongs to another pipeline. Choose another ID.")
        record, key = history.record(run_id), _settings_key(config)
        self._earlier_seconds = record.get("seconds", 0)
        if record.get("key", key) != key and history.nodes(run_id):
            notify(
                f"The settings have changed since run {run_id} started. Its finished steps stay."
            )
            key = f"mixed in {run_id}"
        self._update(
            run_id,
            key=key,
            version=_VERSION,
            pipeline=config.name,
            root=str(config.output) if config.metadata.host else None,
            graph=upstream_of(graph_of(config)),
            status="running",
            error=None,
            tidied=False,
        )

    @contextmanager
    def timing(self, node: str) -> Iterator[None]:
        """ML Metadata's own times would leave out finding the input, and waiting for imports."""
        start = time.monotonic()
        try:
            yield
        finally:
            with suppress(Exception):
                seconds = self.history.record(self.run_id).get("node_seconds", {})
                seconds[node] = round(time.monotonic() - start, 3)
                self._update(self.run_id, node_seconds=seconds)

    def finish(self, status: str, error: str | None = None) -> None:
        seconds = round(self._earlier_seconds + time.monotonic() - self._started, 3)
        self._update(self.run_id, status=status, error=error, seconds=seconds)
        # Only now, since the cache may have found a whole result that a kill kept from publishing.
        for run_id in {*self._interrupted, self.run_id}:
            self._mark_interrupted(run_id)
            for node in self.history.attempts(run_id):
                keys = children(self._root / node.name) if node.state != "complete" else ()
                discard_committed(key / str(node.execution.id) for key in keys)
            self._update(run_id, tidied=True)
        traffic = TRAFFIC.take() + Counter(self.history.record(self.run_id).get("store"))
        self._update(self.run_id, **{"store": {k: traffic[k] for k in COUNTED}} if traffic else {})
        self.history.commit()

    def _mark_interrupted(self, run_id: str) -> None:
        if self.history.record(run_id)["status"] == "running":
            self._update(run_id, status="interrupted")
        for node in self.history.nodes(run_id).values():
            if node.state == "running":
                node.execution.last_known_state = Execution.CANCELED
                self._store.put_executions([node.execution])

    def _update(self, run_id: str, **fields: Any) -> None:
        run = self.history.context(run_id)
        run.custom_properties[RECORD].string_value = json.dumps(record_of(run) | fields)
        self._store.put_contexts([run])


def _settings_key(config: Config) -> str:
    """Covers what can change a result, besides files: not the workers, the mode or the runner."""
    pipeline = config.parallelism
    budgets = {k: own.completed_by(pipeline).memory_bytes for k, own in config.overrides.items()}
    plain = replace(config, parallelism=Parallelism(), overrides={})
    return digest_of([repr(plain), pipeline.memory_bytes, budgets, os.environ.get("PYTHONPATH")])
