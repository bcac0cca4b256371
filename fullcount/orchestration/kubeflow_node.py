"""Runs one node in a Kubeflow pod: from its ExecutorInput, through our executor, to its output."""

import json
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tfx.dsl.components.base.base_beam_executor import BaseBeamExecutor
from tfx.proto.orchestration.pipeline_pb2 import NodeInfo, PipelineNode
from tfx.types import Artifact

from fullcount.components.executor import PROPERTY_MAPS
from fullcount.engine import Parallelism, work_area
from fullcount.orchestration.dag import build_pipeline
from fullcount.orchestration.kubeflow_bundle import unpack
from fullcount.orchestration.kubeflow_spec import INPUT_PARAMETER
from fullcount.reuse import provenance
from fullcount.validation import findings

# Where Kubeflow's launcher puts a pod's copy of an artifact, and uploads it from afterwards.
_LOCAL_COPIES = {"gs": "/gcs/", "minio": "/minio/", "s3": "/s3/", "file": ""}
# These grow with the input's files, and the next pod gets all properties in one 128 KiB argument.
_PER_FILE, _MAX_CHARACTERS = ("rows_by_file", provenance.KEY), 8000


def run_node(
    name: str, bundle: str, beam_args: Sequence[str], executor_input: Mapping[str, Any]
) -> list[str]:
    """Returns the node's validation findings, in words."""
    given, wanted = executor_input.get("inputs", {}), executor_input["outputs"]
    with work_area(None, "fullcount-task") as folder:
        config = unpack(bundle, folder, given.get("parameterValues", {}).get(INPUT_PARAMETER))
        # The compiler has folded every parallelism setting into `beam_args`.
        pipeline = build_pipeline(replace(config, parallelism=Parallelism(), overrides={}))
        (node,) = (component for component in pipeline.components if component.id == name)
        inputs, outputs = _artifacts(node.inputs, given), _artifacts(node.outputs, wanted)
        for (artifact,) in outputs.values():  # A failed attempt may have left files.
            shutil.rmtree(artifact.uri, ignore_errors=True)
            Path(artifact.uri).mkdir(parents=True, exist_ok=True)
        context = BaseBeamExecutor.Context(
            beam_pipeline_args=list(beam_args),
            tmp_dir=str(folder),
            unique_id=name,
            pipeline_node=PipelineNode(node_info=NodeInfo(id=name)),
        )
        properties = {k: v for k, v in node.exec_properties.items() if v is not None}
        node.executor_spec.executor_class(context).Do(inputs, outputs, properties)
    described = {key: _metadata(artifact) for key, (artifact,) in outputs.items()}
    results = {
        key: {"artifacts": [{**wanted["artifacts"][key]["artifacts"][0], "metadata": metadata}]}
        for key, metadata in described.items()
    }
    target = Path(_local(wanted["outputFile"]))
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(json.dumps({"artifacts": results}))
    found = described.get("anomalies", {}).get(findings.KEY, "[]")
    return list(findings.describe(json.loads(found)))


def _artifacts(channels: Mapping[str, Any], side: Mapping[str, Any]) -> dict[str, list[Artifact]]:
    artifacts = {}
    for key, channel in channels.items():
        (described,) = side["artifacts"][key]["artifacts"]
        artifact = channel.type()
        artifact.uri = _local(described["uri"])
        for name, value in described.get("metadata", {}).items():
            declared = name in artifact.artifact_type.properties
            stored = getattr(artifact.mlmd_artifact, PROPERTY_MAPS[not declared])
            if isinstance(value, str):
                stored[name].string_value = value
            elif isinstance(value, int | float):  # All ours are counts, which come back as floats.
                stored[name].int_value = int(value)
        artifacts[key] = [artifact]
    return artifacts


def _metadata(artifact: Artifact) -> dict[str, Any]:
    """Carries the ledger and the splits' names to the next pod, and to Kubeflow's lineage."""
    found = {
        name: getattr(value, value.WhichOneof("value"))
        for kind in reversed(PROPERTY_MAPS)
        for name, value in getattr(artifact.mlmd_artifact, kind).items()
        if value.WhichOneof("value") in ("int_value", "double_value", "string_value")
    }
    return {k: v for k, v in found.items() if k not in _PER_FILE or len(v) <= _MAX_CHARACTERS}


def _local(uri: str) -> str:
    match = re.match(r"(\w+)://([^?]*)", uri)
    return _LOCAL_COPIES[match[1]] + match[2] if match and match[1] in _LOCAL_COPIES else uri
