"""Keeps the record of the run that holds the output's lock."""

import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from fullcount.credentials import redacted
from fullcount.engine import Parallelism
from fullcount.errors import notify
from fullcount.pipeline.artifact import Artifact
from fullcount.pipeline.config import Config
from fullcount.pipeline.graph import graph_of, upstream_of
from fullcount.pipeline.history import History
from fullcount.pipeline.record import RunRecord, StepRecord
from fullcount.storage.client import COUNTED, TRAFFIC
from fullcount.storage.digests import digest_of
from fullcount.storage.locations import children, discard_committed
from fullcount.storage.locks import wait_for_background


class Recorder:
    """Creating it starts a run, or takes up one whose steps are run one at a time."""

    def __init__(self, history: History, run_id: str) -> None:
        self.history, self._started = history, time.monotonic()
        self._killed = [run for run in history.runs if not run.is_tidy]
        self.run = run = history.find(run_id) or history.new_run(run_id)
        for killed in self._killed:
            _mark_interrupted(killed)
            history.save(killed)
        key = _settings_key(history.config)
        if run.settings_key not in (None, key) and run.attempts:
            notify(
                f"The settings have changed since run {run_id} started. Its finished steps stay."
            )
            key = f"mixed in {run_id}"
        run.settings_key, run.graph = key, upstream_of(graph_of(history.config))
        run.status, run.error, run.is_tidy = "running", None, False
        history.save(run)

    @contextmanager
    def step(
        self, name: str, properties: dict[str, Any], inputs: Mapping[str, Artifact], started: float
    ) -> Iterator[StepRecord]:
        """The block sets the record's outputs and state. Saving those publishes the outputs."""
        self.run.attempts.append(step := self.history.new_step(name, properties, inputs))
        self.history.save(self.run)  # So that the next run finds its folders, after a kill.
        try:
            yield step
        except Exception:
            step.state = "failed"
            raise
        finally:
            step.seconds = round(time.monotonic() - started, 3)
        self.history.save(self.run)

    def finish(self, status: str, error: str | None = None) -> None:
        run = self.run
        if status != "interrupted":
            wait_for_background()  # Its requests count too.
        run.status, run.error = status, error
        run.seconds = round(run.seconds + time.monotonic() - self._started, 3)
        _mark_interrupted(run)
        with suppress(OSError):  # On a full disk, there may be room after the tidying.
            self.history.save(run)
        # Only now, since the cache may have found a whole result that a kill left unrecorded.
        for untidy in [*(killed for killed in self._killed if killed is not run), run]:
            for attempt in (attempt for attempt in untidy.attempts if not attempt.is_complete):
                outputs = children(self.history.config.output / attempt.step)
                discard_committed(output / str(attempt.number) for output in outputs)
            untidy.is_tidy = True
            if untidy is run and (traffic := TRAFFIC.take() + Counter(run.traffic)):
                run.traffic = {key: traffic[key] for key in COUNTED}
            self.history.save(untidy)


def _mark_interrupted(run: RunRecord) -> None:
    if run.status == "running":
        run.status = "interrupted"
    for attempt in run.attempts:
        if attempt.state == "running":
            attempt.state = "interrupted"


def _settings_key(config: Config) -> str:
    """Covers what can change a result, besides files: not the workers, the mode or the runner."""
    budgets = {section: config.parallelism_of(section).memory_bytes for section in config.overrides}
    plain = replace(config, parallelism=Parallelism(), overrides={})
    budget, python_path = config.parallelism.memory_bytes, os.environ.get("PYTHONPATH")
    return digest_of([redacted(repr(plain)), budget, budgets, python_path])
