"""What ML Metadata knows about past runs. Loads neither TFX nor TensorFlow."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ml_metadata import MetadataStore
from ml_metadata.proto import ConnectionConfig, Event, Execution

from fullcount.errors import InputError
from fullcount.orchestration.config import Config

_FINISHED = (Execution.COMPLETE, Execution.CACHED)


class History:
    """One pipeline's runs in one metadata store."""

    def __init__(self, connection: Any, pipeline: str) -> None:
        self._store = MetadataStore(connection)
        self._pipeline = pipeline

    def run_ids(self) -> list[str]:
        """Oldest first."""
        runs = sorted(self._store.get_contexts_by_type("pipeline_run"), key=lambda run: run.id)
        return [run.name for run in runs if any(self._executions(run.name))]

    def summary(self, run_id: str) -> dict[str, Any]:
        """The run as `fullcount run --json` prints it."""
        components, metrics, complete = {}, {}, True
        for name, execution in self._executions(run_id):
            outputs = self._outputs(execution)
            milliseconds = (
                execution.last_update_time_since_epoch - execution.create_time_since_epoch
            )
            complete &= execution.last_known_state in _FINISHED
            components[name] = {
                "seconds": milliseconds / 1000,
                "cached": execution.last_known_state == Execution.CACHED,
                **_counts(outputs),
                "artifacts": {key: artifact.uri for key, artifact in outputs.items()},
            }
            for artifact in outputs.values():
                if "metrics" in artifact.custom_properties:
                    metrics.update(json.loads(artifact.custom_properties["metrics"].string_value))
        status = "complete" if complete else "failed"
        return {"run_id": run_id, "status": status, "metrics": metrics, "components": components}

    def _executions(self, run_id: str) -> Iterator[tuple[str, Any]]:
        run: Any = self._store.get_context_by_type_and_name("pipeline_run", run_id)
        prefix = f"{self._pipeline}."
        for execution in sorted(self._store.get_executions_by_context(run.id), key=lambda e: e.id):
            for context in self._store.get_contexts_by_execution(execution.id):
                if context.type == "node" and context.name.startswith(prefix):
                    yield context.name.removeprefix(prefix), execution

    def _outputs(self, execution: Any) -> dict[str, Any]:
        if execution.last_known_state not in _FINISHED:
            return {}
        return {
            event.path.steps[0].key: self._store.get_artifacts_by_id([event.artifact_id])[0]
            for event in self._store.get_events_by_execution_ids([execution.id])
            if event.type == Event.OUTPUT
        }


def latest_artifact(config: Config, component: str, key: str) -> Path:
    """The folder of a component's output in the last run that produced it."""
    if config.metadata_path.exists():
        connection = ConnectionConfig()
        connection.sqlite.filename_uri = str(config.metadata_path)
        history = History(connection, config.name)
        for run_id in reversed(history.run_ids()):
            found = history.summary(run_id)["components"].get(component, {}).get("artifacts", {})
            if key in found:
                return Path(found[key])
    raise InputError(
        f"{config.output} holds no {key} from {config.name!r}. Use `fullcount run` first."
    )


def _counts(outputs: dict[str, Any]) -> dict[str, Any]:
    """A component's ledger: that of its examples if it wrote any, or else of whatever has one."""
    counted = [artifact for artifact in outputs.values() if "rows_in" in artifact.custom_properties]
    if not counted:
        return {}
    properties = min(counted, key=lambda a: (a.type != "Examples", a.id)).custom_properties
    counts = {key: properties[key].int_value for key in ("rows_in", "rows_out")}
    counts["rows_dropped"] = json.loads(properties["rows_dropped"].string_value)
    return counts | {
        key: properties[key].int_value for key in ("rows_offered", "rows_read") if key in properties
    }
