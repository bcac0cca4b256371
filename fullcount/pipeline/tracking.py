"""Logs runs to MLflow. One that cannot be logged now waits for the next run."""

import json
import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from fullcount.credentials import redacted
from fullcount.engine.processes import call_in_fresh_process
from fullcount.errors import notify
from fullcount.model.publishing import local_model
from fullcount.model.tree_model import is_tree_model
from fullcount.pipeline.history import History, final_model
from fullcount.pipeline.mlflow_client import TrackedRun, log_run
from fullcount.pipeline.record import RunRecord
from fullcount.pipeline.summary import flat_settings, lineage, summarize
from fullcount.storage.layout import serving_folder
from fullcount.storage.locations import children, discard, read_file, written_to
from fullcount.storage.paths import location_of

# Holds an empty file for each run that is still to be logged.
PENDING_FOLDER = "mlflow-pending"
# MLflow would try a server that is down for minutes.
_PATIENCE = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}
_STATUSES = {"complete": "FINISHED", "interrupted": "KILLED"}


def track(history: History, run: RunRecord, is_deferred: bool) -> None:
    """Logs `run` after any that are waiting. If it `is_deferred`, it only starts to wait."""
    config = history.config
    with written_to((folder := config.output / PENDING_FOLDER) / run.run_id) as path:
        path.touch()
    waiting = {marker.name for marker in children(folder)}
    runs = sorted((r for r in history.runs if r.run_id in waiting), key=lambda r: r.started)
    for pending in () if is_deferred else runs:
        try:
            experiment = config.mlflow.experiment or config.name
            log = partial(log_run, str(config.mlflow.uri), experiment, _tracked(history, pending))
            # MLflow keeps its settings and its active run in globals, which are the caller's.
            call_in_fresh_process(log, _PATIENCE | dict(os.environ))
        except Exception as error:  # Whatever MLflow raises, the run itself is complete.
            notify(
                f"MLflow at {redacted(str(config.mlflow.uri))} did not take run {pending.run_id}: "
                f"{str(error)[:200]}. The next run in this output folder logs it."
            )
            return
        discard([folder / pending.run_id])


def _tracked(history: History, run: RunRecord) -> TrackedRun:
    summary = summarize(run, history.config.output)
    evaluation = summary.get("evaluation") or {}
    judged = evaluation or summary
    metrics = dict(judged["metrics"]) | _prefixed("constant", judged["constant"])
    metrics |= _prefixed("test", (evaluation.get("test") or {}).get("metrics", {}))
    sources, model = lineage(run), None
    if "Trainer" in run.completed and not (artifact := final_model(run)).is_removed:
        folder = serving_folder(local_model(artifact.uri))
        model = str(folder) if is_tree_model(folder) else None
    files = {
        "report.html": read_file(location_of(summary["report"])),
        "summary.json": json.dumps(summary, indent=1).encode(),
        "lineage.json": json.dumps(sources, indent=1).encode(),
    }
    return TrackedRun(
        run.run_id,
        _STATUSES.get(summary["status"], "FAILED"),
        (run.started, run.started + round(1000 * summary["seconds"])),
        {
            f"{step}.{key}": value
            for step, values in sources["settings"].items()
            for key, value in flat_settings(values).items()
        },
        metrics,
        {name: content for name, content in files.items() if content},
        model,
    )


def _prefixed(prefix: str, metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}_{name}": value for name, value in metrics.items()}
