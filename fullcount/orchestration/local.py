"""Runs a pipeline in this process, with TFX's local runner or node by node with its launcher."""

import logging
from pathlib import Path
from typing import Any

from ml_metadata import MetadataStore
from tensorflow_metadata.proto.v0.anomalies_pb2 import Anomalies
from tfx.dsl.compiler import compiler, constants
from tfx.orchestration import metadata
from tfx.orchestration.local import runner_utils
from tfx.orchestration.local.local_dag_runner import LocalDagRunner
from tfx.orchestration.pipeline import Pipeline
from tfx.orchestration.portable import launcher, runtime_parameter_utils

from fullcount.errors import listing, quote
from fullcount.orchestration.history import History

log = logging.getLogger(__name__)


class NodeLauncher:
    """Launches nodes of the run `run_id`, whose other nodes may run in other processes."""

    def __init__(self, pipeline: Pipeline, run_id: str) -> None:
        self._connection = pipeline.metadata_connection_config
        self._compiled = compiler.Compiler().compile(pipeline)
        parameters = {constants.PIPELINE_RUN_ID_PARAMETER_NAME: run_id}
        runtime_parameter_utils.substitute_runtime_parameter(self._compiled, parameters)

    def launch(self, name: str) -> None:
        compiled = self._compiled
        (node,) = (n.pipeline_node for n in compiled.nodes if n.pipeline_node.node_info.id == name)
        deployment = runner_utils.extract_local_deployment_config(compiled)
        launcher.Launcher(
            pipeline_node=node,
            mlmd_connection=metadata.Metadata(self._connection),
            pipeline_info=compiled.pipeline_info,
            pipeline_runtime_spec=compiled.runtime_spec,
            executor_spec=runner_utils.extract_executor_spec(deployment, name),
            custom_driver_spec=runner_utils.extract_custom_driver_spec(deployment, name),
        ).launch()


def run_local(pipeline: Pipeline) -> dict[str, Any] | None:
    """The run's summary. None if nothing ran, as when the `tfx` command only registers it."""
    store = MetadataStore(pipeline.metadata_connection_config)
    history = History(store, pipeline.pipeline_info.pipeline_name)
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
