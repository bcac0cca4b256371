"""Writes a Kubeflow Pipelines v2 spec. TFX's own compiler needs a kfp too old to install."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from fullcount import __version__
from fullcount.credentials import redacted
from fullcount.data.related.settings import all_tables
from fullcount.engine import Parallelism
from fullcount.errors import InputError, notify
from fullcount.pipeline.config import Config
from fullcount.pipeline.graph import Node, graph_of, input_types
from fullcount.pipeline.kubeflow_pod import INPUT_PARAMETER, pack
from fullcount.storage.paths import is_remote, local_path

_ARTIFACT_TYPES = {
    "Examples": "system.Dataset",
    "Model": "system.Model",
    "PushedModel": "system.Model",
}
# The last is the time from the first attempt's start after which there is no other, and even a
# running one is stopped. Kubeflow 2.14 and later take its absence for no time at all.
_BACKOFF = {"backoffDuration": "30s", "backoffFactor": 2, "backoffMaxDuration": f"{30 * 86_400}s"}
# For settings left open: the compiling machine says nothing about the cluster.
_DEFAULT = Parallelism(2, "4GB")
# The other nodes only read statistics.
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
    archive, graph = pack(config_file, config), graph_of(config)
    executors = {
        f"exec-{_dashed(name)}": {
            "container": _container(name, _parallelism(node, config), archive, pods.image)
        }
        for name, node in graph.items()
    }
    parameter: dict[str, Any] = {"parameterType": "STRING"}
    if redacted(config.input.path) == config.input.path:
        parameter |= {"defaultValue": config.input.path, "isOptional": True}
    else:
        notify(f"The input's URL may hold a token, so give it to each run as `{INPUT_PARAMETER}`.")
    spec = {
        "pipelineInfo": {"name": re.sub("_", "-", config.name.lower())[:128]},
        "schemaVersion": "2.1.0",
        "sdkVersion": f"fullcount-{__version__}",
        "root": {
            "inputDefinitions": {"parameters": {INPUT_PARAMETER: parameter}},
            "dag": {
                "tasks": {_dashed(name): _task(name, graph[name], pods.retries) for name in graph}
            },
        },
        "components": {f"comp-{_dashed(name)}": _component(name, graph) for name in graph},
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
    if config.validation.per != "split":
        notify("Kubeflow keeps its history to itself, so a run validates its newest partition.")
    elif "drift" in config.validation.stop_on:
        raise InputError(
            f"Drift cannot be checked on Kubeflow: {reason}. Take it out of validation.stop_on."
        )
    else:
        notify(f"Drift is not checked on Kubeflow: {reason}.")
    if config.evaluation and config.evaluation.needs_baseline and not config.push_to:
        raise InputError(
            "On Kubeflow the baseline is the last pushed model. Add `push`, or keep only `min` and "
            "`max` in evaluation.gate."
        )
    if config.push_to and not (is_remote(config.push_to) or _is_mounted(config.push_to, pods)):
        notify(
            f"What is pushed to {config.push_to} goes with its pod, and is no baseline, unless a "
            "volume is mounted there. Use --volume, or push to a URL."
        )
    unused = "`output` and `metadata` are" if config.metadata.host else "`output` is"
    notify(f"{unused} not used: Kubeflow says where artifacts go, and records them.")
    path = config.input.path
    if not is_remote(path) and not _is_mounted(path, pods):
        notify(
            f"Pods must be able to read {path}. Mount it with --volume, or give the run another "
            f"`{INPUT_PARAMETER}`, such as an s3:// URL."
        )
    for key, table in all_tables(config.tables):
        if table.path and not is_remote(table.path) and not _is_mounted(table.path, pods):
            notify(f"Pods must be able to read {table.path}, for {key}. Mount it with --volume.")
    if not config.parallelism.is_local:
        notify("The runner's workers must see Kubeflow's pipeline root as a mounted folder.")


def _is_mounted(path: str, pods: Pods) -> bool:
    return any(Path(local_path(path)).is_relative_to(at) for at in pods.volumes)


def _dashed(name: str) -> str:
    return re.sub(r"(?<=.)([A-Z])", r"-\1", name).lower()


def _task(name: str, node: Node, retries: int) -> dict[str, Any]:
    task: dict[str, Any] = {
        "taskInfo": {"name": _dashed(name)},
        "componentRef": {"name": f"comp-{_dashed(name)}"},
        # Kubeflow's cache goes by the input's name, and would take new data for old.
        "cachingOptions": {"enableCache": False},
        "retryPolicy": {"maxRetryCount": retries, **_BACKOFF},
    }
    if not node.upstream:
        parameters = {INPUT_PARAMETER: {"componentInputParameter": INPUT_PARAMETER}}
        return task | {"inputs": {"parameters": parameters}}
    artifacts = {
        key: {"taskOutputArtifact": {"producerTask": _dashed(source), "outputArtifactKey": output}}
        for key, (source, output) in node.inputs.items()
    }
    upstream = sorted(map(_dashed, node.upstream))
    return task | {"inputs": {"artifacts": artifacts}, "dependentTasks": upstream}


def _component(name: str, graph: Mapping[str, Node]) -> dict[str, Any]:
    node, inputs = graph[name], input_types(graph, name)
    component: dict[str, Any] = {"executorLabel": f"exec-{_dashed(name)}"}
    sides = {"inputDefinitions": inputs, "outputDefinitions": node.settings.outputs()}
    for side, kinds in sides.items():
        if kinds:
            component[side] = {"artifacts": {key: _artifact(kind) for key, kind in kinds.items()}}
    if not node.upstream:
        parameters = {INPUT_PARAMETER: {"parameterType": "STRING"}}
        component["inputDefinitions"] = {"parameters": parameters}
    return component


def _artifact(kind: str) -> dict[str, Any]:
    title = _ARTIFACT_TYPES.get(kind, "system.Artifact")
    return {"artifactType": {"schemaTitle": title, "schemaVersion": "0.0.1"}}


def _container(name: str, parallelism: Parallelism, archive: str, image: str) -> dict[str, Any]:
    cores, gigabytes = parallelism.worker_count, parallelism.memory_bytes / 10**9
    return {
        "image": image,
        "command": ["python", "-m", "fullcount.cli.kubeflow_task"],
        "args": [
            *(f"--node={name}", "--executor-input", "{{$}}"),
            *(f"--beam-arg={arg}" for arg in parallelism.to_beam_args()),
            f"--bundle={archive}",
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


def _parallelism(node: Node, config: Config) -> Parallelism:
    """With workers and memory settled, so that the pod uses what it asks for."""
    if node.section is None:
        return _LIGHT
    configured = config.parallelism_of(node.section)
    if configured.fixed_workers is None or configured.fixed_memory is None:
        notify(
            f"Where `parallelism` leaves them open, pods ask for {_DEFAULT.workers} CPUs and "
            f"{_DEFAULT.memory}."
        )
    workers, memory = (
        configured.fixed_workers or _DEFAULT.workers,
        configured.fixed_memory or _DEFAULT.memory,
    )
    return replace(configured, workers=workers, memory=memory)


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
