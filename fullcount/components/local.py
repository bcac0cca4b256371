"""Runs a pipeline with TFX's local runner, and finds its summary."""

from typing import Any

from ml_metadata import MetadataStore
from tensorflow_metadata.proto.v0.anomalies_pb2 import Anomalies
from tfx.orchestration.local.local_dag_runner import LocalDagRunner
from tfx.orchestration.pipeline import Pipeline

from fullcount.errors import listing, notify, quote
from fullcount.evaluation.gate import describe
from fullcount.pipeline.mlmd_import import runs_in_store
from fullcount.pipeline.summary import summarize
from fullcount.storage.layout import ANOMALIES_FILE, split_folders
from fullcount.storage.mirror import address, fetched


def run_local(pipeline: Pipeline) -> dict[str, Any] | None:
    """The run's summary. None if nothing ran, as when the `tfx` command only registers it."""
    store = MetadataStore(pipeline.metadata_connection_config)
    name = pipeline.pipeline_info.pipeline_name
    earlier = {run.run_id for run in runs_in_store(store, name)}
    LocalDagRunner().run(pipeline)
    if not (new := [run for run in runs_in_store(store, name) if run.run_id not in earlier]):
        return None
    summary = summarize(new[0])
    if validator := summary["components"].get("ExampleValidator"):
        _report_anomalies(validator["artifacts"]["anomalies"])
    for line in describe(summary.get("evaluation", {}).get("failures", ())):
        notify(f"Not blessed: {line}")
    return summary


def _report_anomalies(uri: str) -> None:
    for split, folder in split_folders(fetched(uri)).items():
        path = folder / ANOMALIES_FILE
        if features := sorted(Anomalies.FromString(path.read_bytes()).anomaly_info):
            names, file = listing(features), address(path)
            notify(f"Split {quote(split)} differs from the schema in {names}: see {file}.")
