"""Runs a pipeline on TFX's local orchestrator."""

import logging
from pathlib import Path
from typing import Any

from tensorflow_metadata.proto.v0.anomalies_pb2 import Anomalies
from tfx.orchestration.local.local_dag_runner import LocalDagRunner
from tfx.orchestration.pipeline import Pipeline

from fullcount.errors import listing, quote
from fullcount.orchestration.history import History

log = logging.getLogger(__name__)


def run_local(pipeline: Pipeline) -> dict[str, Any] | None:
    """The run's summary. None if nothing ran, as when the `tfx` command only registers it."""
    history = History(pipeline.metadata_connection_config, pipeline.pipeline_info.pipeline_name)
    earlier = history.run_ids()
    LocalDagRunner().run(pipeline)
    if not (new := [run_id for run_id in history.run_ids() if run_id not in earlier]):
        return None
    summary = history.summary(new[0])
    if validator := summary["components"].get("ExampleValidator"):
        _report_anomalies(Path(validator["artifacts"]["anomalies"]))
    return summary


def _report_anomalies(folder: Path) -> None:
    for path in sorted(folder.glob("Split-*/SchemaDiff.pb")):
        if features := sorted(Anomalies.FromString(path.read_bytes()).anomaly_info):
            split = path.parent.name.removeprefix("Split-")
            log.warning(
                f"Split {quote(split)} differs from the schema in {listing(features)}: see {path}."
            )
