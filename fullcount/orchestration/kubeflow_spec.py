"""Writes a Kubeflow Pipelines v2 spec. TFX's own compiler needs a kfp too old to install."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from fullcount import __version__
from fullcount.engine import Parallelism
from fullcount.errors import InputError
from fullcount.formats.remote import is_remote
from fullcount.orchestration.config import Config
from fullcount.orchestration.kubeflow_bundle import pack
from fullcount.orchestration.metadata_store import MetadataConfig

log = logging.getLogger(__name__)

INPUT_PARAMETER = "input"
_SECTIONS = {
    "ExampleGen": "examples",
    "StatisticsGen": "statistics",
    "Transform": "transform",
    "Trainer": "trainer",
}
_ARTIFACT_TYPES = {"Examples": "system.Dataset", "Model": "system.Model"}
# For settings left open: the compiling machine says nothing about the cluster.
_DEFAULT = Parallelism(2, "4GB")
# The other nodes only read statistics, but load TFX to do so.
_LIGHT = Parallelism(1, "2GB")


@dataclass(frozen=True)
class Pods:
    """`volumes` maps a mount path to a PersistentVolumeClaim. `secrets` become the environment."""

    image: str
    retries: int
    volumes: Mapping[str, str]
    secrets: Mapping[str, Sequence[str]]


def kubeflow_pipeline(config_file: Path, config: Config, pods: Pods) -> str:
    """The spec as YAML, followed by Kubernetes' own settings if there are any."""
    _check(config, pods)
    from fullcount.orchestration.dag import build_pipeline

    bundle = pack(config_file, config)
    nodes = build_pipeline(replace(config, metadata=MetadataConfig())).components
    executors = {
        f"exec-{_dashed(node.id)}": {"container": _container(node.id, config, bundle, pods.image)}
        for node in nodes
    }
    parameter = {"parameterType": "STRING", "defaultValue": config.input.path, "isOptional": True}
    spec = {
        "pipelineInfo": {"name": re.sub("_", "-", config.name.lower())[:128]},
        "schemaVersion": "2.1.0",
        "sdkVersion": f"fullcount-{__version__}",
        "root": {
            "inputDefinitions": {"parameters": {INPUT_PARAMETER: parameter}},
            "dag": {"tasks": {_dashed(node.id): _task(node, pods.retries) for node in nodes}},
        },
        "components": {f"comp-{_dashed(node.id)}": _component(node) for node in nodes},
        "deploymentSpec": {"executors": executors},
    }
    documents = [spec]
    if platform := _kubernetes(pods):
        deployment = {"deploymentSpec": {"executors": dict.fromkeys(executors, platform)}}
        documents.append({"platforms": {"kubernetes": deployment}})
    return yaml.dump_all(documents, Dumper=_PlainDumper, sort_keys=False)


class _PlainDumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _check(config: Config, pods: Pods) -> None:
    reason = "it needs the previous run, and Kubeflow keeps lineage to itself"
    if "drift" in config.validation.stop_on:
        raise InputError(
            f"Drift cannot be checked on Kubeflow: {reason}. Take it out of validation.stop_on."
        )
    log.warning(f"Drift is not checked on Kubeflow: {reason}.")
    unused = "`output` and `metadata` are" if config.metadata.host else "`output` is"
    log.warning(f"{unused} not used: Kubeflow says where artifacts go, and records them.")
    path = config.input.path.removeprefix("file://")
    if not is_remote(path) and not any(Path(path).is_relative_to(at) for at in pods.volumes):
        log.warning(
            f"Pods must be able to read {path}. Mount it with --volume, or give the run another "
            f"`{INPUT_PARAMETER}`, such as an s3:// URL."
        )
    if not config.parallelism.is_local:
        log.warning("The runner's workers must see Kubeflow's pipeline root as a mounted folder.")


def _dashed(name: str) -> str:
    return re.sub(r"(?<=.)([A-Z])", r"-\1", name).lower()


def _task(node: Any, retries: int) -> dict[str, Any]:
    task: dict[str, Any] = {
        "taskInfo": {"name": _dashed(node.id)},
        "componentRef": {"name": f"comp-{_dashed(node.id)}"},
        # Kubeflow's cache goes by the input's name, and would take new data for old.
        "cachingOptions": {"enableCache": False},
        "retryPolicy": {"maxRetryCount": retries, "backoffDuration": "30s", "backoffFactor": 2},
    }
    if not node.upstream_nodes:
        parameters = {INPUT_PARAMETER: {"componentInputParameter": INPUT_PARAMETER}}
        return task | {"inputs": {"parameters": parameters}}
    artifacts = {
        key: {
            "taskOutputArtifact": {
                "producerTask": _dashed(channel.producer_component_id),
                "outputArtifactKey": channel.output_key,
            }
        }
        for key, channel in node.inputs.items()
    }
    upstream = sorted(_dashed(other.id) for other in node.upstream_nodes)
    return task | {"inputs": {"artifacts": artifacts}, "dependentTasks": upstream}


def _component(node: Any) -> dict[str, Any]:
    component: dict[str, Any] = {"executorLabel": f"exec-{_dashed(node.id)}"}
    for side, channels in (("inputDefinitions", node.inputs), ("outputDefinitions", node.outputs)):
        if channels:
            component[side] = {"artifacts": {key: _artifact(c) for key, c in channels.items()}}
    if not node.upstream_nodes:
        parameters = {INPUT_PARAMETER: {"parameterType": "STRING"}}
        component["inputDefinitions"] = {"parameters": parameters}
    return component


def _artifact(channel: Any) -> dict[str, Any]:
    title = _ARTIFACT_TYPES.get(channel.type_name, "system.Artifact")
    return {"artifactType": {"schemaTitle": title, "schemaVersion": "0.0.1"}}


def _container(node: str, config: Config, bundle: str, image: str) -> dict[str, Any]:
    parallelism = _parallelism(node, config)
    cores, gigabytes = parallelism.worker_count, parallelism.memory_bytes / 10**9
    return {
        "image": image,
        "command": ["python", "-m", "fullcount.cli.kubeflow_task"],
        "args": [
            *(f"--node={node}", "--executor-input", "{{$}}"),
            *(f"--beam-arg={arg}" for arg in parallelism.to_beam_args()),
            f"--bundle={bundle}",
        ],
        # Servers read one spelling or the other. The limit leaves room for a user's own code.
        "resources": {
            "cpuRequest": cores,
            "cpuLimit": cores,
            "memoryRequest": gigabytes,
            "memoryLimit": 2 * gigabytes,
            "resourceCpuRequest": str(cores),
            "resourceCpuLimit": str(cores),
            "resourceMemoryRequest": str(parallelism.memory_bytes),
            "resourceMemoryLimit": str(2 * parallelism.memory_bytes),
        },
    }


def _parallelism(node: str, config: Config) -> Parallelism:
    """With workers and memory settled, so that the pod uses what it asks for."""
    if node not in _SECTIONS:
        return _LIGHT
    own = config.overrides.get(_SECTIONS[node], Parallelism())
    given = own.within(config.parallelism.to_beam_args())
    if given.fixed_workers is None or given.fixed_memory is None:
        log.warning(
            f"Where `parallelism` leaves them open, pods ask for {_DEFAULT.workers} CPUs and "
            f"{_DEFAULT.memory}."
        )
    workers, memory = given.fixed_workers or _DEFAULT.workers, given.fixed_memory or _DEFAULT.memory
    beam_args = [*config.parallelism.beam_args, *own.beam_args]
    return Parallelism(workers, memory, own.mode or config.parallelism.mode, beam_args)


def _kubernetes(pods: Pods) -> dict[str, Any]:
    def named(name: str) -> dict[str, Any]:
        return {"runtimeValue": {"constant": name}}

    settings = {
        "pvcMount": [
            {"constant": claim, "pvcNameParameter": named(claim), "mountPath": path}
            for path, claim in pods.volumes.items()
        ],
        "secretAsEnv": [
            {
                "secretName": secret,
                "secretNameParameter": named(secret),
                "keyToEnv": [{"secretKey": key, "envVar": key} for key in keys],
            }
            for secret, keys in pods.secrets.items()
        ],
    }
    return {key: value for key, value in settings.items() if value}
