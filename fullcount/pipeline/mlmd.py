"""Writes runs' records to ML Metadata, with the types, events and contexts of TFX's launcher."""

import json
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ml_metadata import MetadataStore, errors, proto
from ml_metadata.proto.metadata_store_pb2 import INT, STRING

from fullcount.engine.versions import library_versions
from fullcount.errors import InputError, notify
from fullcount.pipeline.artifact import DECLARED, Artifact, read_values, write_values
from fullcount.pipeline.config import MetadataConfig
from fullcount.pipeline.mlmd_import import (
    EXECUTION_STATES,
    INPUT_EVENT,
    NODE_CONTEXT,
    OUTPUT_EVENT,
    PIPELINE_CONTEXT,
    RUN_CONTEXT,
    RUN_PROPERTY,
    MetadataSource,
    execution_name,
)
from fullcount.pipeline.record import PROMOTION, RunRecord, StepRecord
from fullcount.pipeline.step import plain_step
from fullcount.storage.digests import digest_of
from fullcount.storage.layout import moved_output

_CONNECT_SECONDS = 10
_RUN_PROPERTY_VERSION = 1
# The custom property of a run's context that tells which state of the record was written.
_DIGEST_PROPERTY = "fullcount_record"
# TFX names an execution's type after its component's class, and gives some types a base type.
_EXECUTION_TYPES = {
    "ExampleGen": ("example_gen", None),
    "Join": ("join", "PROCESS"),
    "StatisticsGen": ("statistics_gen", "PROCESS"),
    "SchemaGen": ("validation", "PROCESS"),
    "ExampleValidator": ("validation", None),
    "ValidationGate": ("validation", None),
    "Transform": ("transform", "TRANSFORM"),
    "Trainer": ("trainer", "TRAIN"),
    "Evaluator": ("evaluator", "EVALUATE"),
    "EvaluationGate": ("evaluator", None),
    "Pusher": ("pusher", "DEPLOY"),
    PROMOTION: ("pusher", "DEPLOY"),
}
_BASE_TYPES = {"Examples": "DATASET", "ExampleStatistics": "STATISTICS"}
_BASE_TYPES |= dict.fromkeys(["Model", "PushedModel"], "MODEL")
_PROPERTY_TYPES = {int: INT, str: STRING}
# Parameters that TFX writes as a proto's JSON, which it indents.
_PROTOS = ("input_config", "output_config", "splits_config", "train_args", "eval_args")
# By these properties of a blessing, TFX's resolver finds the models that it is about.
_MODEL_IDS = {"model": "current_model_id", "baseline_model": "baseline_model_id"}
# Without a version, TFX would look for an artifact's splits where its oldest releases put them.
_OLDEST_TFX = "1.16.0"


def execution_properties(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Parameters as TFX passes and records them: numbers, text, and JSON for anything else."""

    def encoded(key: str, value: Any) -> Any:
        if key == "custom_config" or isinstance(value, dict | list | tuple):
            return json.dumps(value, sort_keys=True, indent=2 if key in _PROTOS else None)
        return int(value) if isinstance(value, bool) else value

    properties = {key: encoded(key, value) for key, value in parameters.items()}
    return {key: value for key, value in properties.items() if value is not None}


def connection_config(config: MetadataConfig, file: Path) -> Any:
    """ML Metadata's ConnectionConfig. It holds the password, so it must never be stored."""
    connection = proto.ConnectionConfig()
    if config.host is None:
        connection.sqlite.filename_uri = str(file)
        connection.sqlite.connection_mode = connection.sqlite.READWRITE_OPENCREATE
        return connection
    server = connection.mysql
    # MySQL's client takes "localhost" to mean a Unix socket, and then ignores the port.
    server.host = "127.0.0.1" if config.host == "localhost" else config.host
    server.port, server.database, server.user = config.port, config.database, config.user
    if config.password_env is not None:
        if config.password_env not in os.environ:
            raise InputError(
                "The environment variable that metadata.password_env names is not set. "
                f"Put the password of {config.user!r} in it."
            )
        server.password = os.environ[config.password_env]
    if config.ssl_ca is not None:
        server.ssl_options.ca, server.ssl_options.verify_server_cert = config.ssl_ca, True
    return connection


def open_store(config: MetadataConfig, file: Path) -> Any:
    """A connected MetadataStore. A server that is down or refuses the login is an InputError."""
    connection = connection_config(config, file)
    if config.host is None:
        return MetadataStore(connection)
    try:
        # ML Metadata's own attempt has no time limit.
        socket.create_connection((config.host, config.port), _CONNECT_SECONDS).close()
        return MetadataStore(connection)
    except (OSError, RuntimeError, errors.StatusError) as error:
        cause = getattr(error, "strerror", None) or str(error)[:200]
        if cause.startswith("mysql_real_connect"):  # ML Metadata drops the server's reason.
            cause = f"it refused the login of {config.user!r}, or TLS failed"
        raise InputError(
            f"Cannot open the metadata store {config.database!r} on {config.host}, port "
            f"{config.port}: {cause.rstrip('. ')}. Check the server and the `metadata` keys."
        ) from None


def export_runs(source: MetadataSource, runs: Sequence[RunRecord]) -> None:
    """Writes whatever the store lacks. A failure loses nothing, since the records stay."""
    try:
        _Exporter(source, runs).export()
    except (InputError, RuntimeError, errors.StatusError) as error:
        cause = str(error)[:300].rstrip(". ")
        notify(f"ML Metadata is not up to date: {cause}. The next run writes what it lacks.")
    else:
        source.save()


class _Exporter:
    def __init__(self, source: MetadataSource, runs: Sequence[RunRecord]) -> None:
        self._source, self._store = source, open_store(source.config, source.file)
        self._runs = [run for run in runs if run.run_id not in source.taken_ids]
        self._artifacts = {artifact.uri: artifact for run in runs for artifact in run.artifacts}
        self._type_ids: dict[tuple[type, str], int] = {}

    def export(self) -> None:
        if not self._source.config.host:
            self._follow_root()
        contexts = {c.name: c for c in self._store.get_contexts_by_type(RUN_CONTEXT)}
        for run in self._runs:
            context = contexts.get(run.run_id) or self._context(RUN_CONTEXT, run.run_id)
            digest = digest_of(asdict(run))
            if read_values(context.custom_properties).get(_DIGEST_PROPERTY) != digest:
                self._write_run(run, context, digest)

    def _follow_root(self) -> None:
        """Records where the artifacts are now, if the output was moved or copied."""
        moved = []
        for artifact in self._store.get_artifacts():
            here = moved_output(artifact.uri, self._source.root)
            if here and str(here) != artifact.uri:
                artifact.uri = str(here)
                moved.append(artifact)
        if moved:
            self._store.put_artifacts(moved)

    def _write_run(self, run: RunRecord, context: Any, digest: str) -> None:
        if run.status:  # TFX has written the steps of its own runs.
            write_values({RUN_PROPERTY: self._describe(run)}, context.custom_properties)
            (context.id,) = self._store.put_contexts([context])
            self._write_steps(run, run.attempts, context, {RUN_CONTEXT: run.run_id})
        if run.promotions:
            name = f"{run.pipeline}.{PROMOTION}"
            node = self._store.get_context_by_type_and_name(NODE_CONTEXT, name)
            self._write_steps(run, run.promotions, node, {})
        removed = (artifact.uri for artifact in run.artifacts if artifact.is_removed)
        for artifact in (a for uri in removed for a in self._store.get_artifacts_by_uri(uri)):
            artifact.state = proto.Artifact.DELETED
            self._store.put_artifacts([artifact])
        # Last, so that an export that is killed is done again.
        write_values({_DIGEST_PROPERTY: digest}, context.custom_properties)
        self._store.put_contexts([context])

    def _describe(self, run: RunRecord) -> str:
        described = {
            "version": _RUN_PROPERTY_VERSION,
            "pipeline": run.pipeline,
            "root": str(self._source.root) if self._source.config.host else None,
            "key": run.settings_key,
            "graph": run.graph,
            "status": run.status,
            "error": run.error,
            "tidied": run.is_tidy,
            "seconds": run.seconds,
            "node_seconds": {name: step.seconds for name, step in run.steps.items()},
            "store": run.traffic,
        }
        return json.dumps(described)

    def _write_steps(
        self, run: RunRecord, steps: Sequence[StepRecord], parent: Any, contexts: dict[str, str]
    ) -> None:
        """`parent` is the context that holds those of them that were written before."""
        executions = self._store.get_executions_by_context(parent.id) if parent else []
        written = {execution_name(execution): execution for execution in executions}
        for step in steps:
            node = f"{run.pipeline}.{step.step}"
            names = {PIPELINE_CONTEXT: run.pipeline, **contexts, NODE_CONTEXT: node}
            execution = written.get(step.execution) or self._start(step, names)
            if execution.last_known_state != EXECUTION_STATES[step.state]:
                self._end(step, execution, names)

    def _start(self, step: StepRecord, contexts: dict[str, str]) -> Any:
        module, base = _EXECUTION_TYPES[component := plain_step(step.step)]
        name = f"fullcount.components.{module}.{component}"
        kind = proto.ExecutionType(name=name, base_type=base)
        execution = proto.Execution(
            type_id=self._type_id(self._store.put_execution_type, kind),
            name=step.execution,
            last_known_state=proto.Execution.RUNNING,
        )
        write_values(execution_properties(step.properties), execution.custom_properties)
        self._put(execution, INPUT_EVENT, self._inputs(step), contexts)
        return execution

    def _end(self, step: StepRecord, execution: Any, contexts: dict[str, str]) -> None:
        execution.last_known_state = EXECUTION_STATES[step.state]
        outputs = {key: self._artifact(output.uri) for key, output in step.outputs.items()}
        if "blessing" in outputs and step.state == "complete":
            inputs = self._inputs(step)
            ids = {name: inputs[key].id for key, name in _MODEL_IDS.items() if key in inputs}
            write_values(ids, outputs["blessing"].custom_properties)
        if provenance := step.provenance:
            cache_name = digest_of([contexts[NODE_CONTEXT], provenance.cache_key.digest])
            contexts = contexts | {"execution_cache": cache_name}
        self._put(execution, OUTPUT_EVENT, outputs, contexts)

    def _put(
        self, execution: Any, event_type: int, artifacts: dict[str, Any], contexts: dict[str, str]
    ) -> None:
        events = [
            (artifact, proto.Event(type=event_type, path={"steps": [{"key": key}, {"index": 0}]}))
            for key, artifact in artifacts.items()
        ]
        protos = [self._context(kind, name) for kind, name in contexts.items()]
        execution.id, _, _ = self._store.put_execution(
            execution, events, protos, reuse_context_if_already_exist=True
        )

    def _inputs(self, step: StepRecord) -> dict[str, Any]:
        artifacts = {key: self._artifact(uris[0]) for key, uris in step.inputs.items()}
        return {key: artifact for key, artifact in artifacts.items() if artifact}

    def _artifact(self, uri: str) -> Any:
        """The store's artifact in this folder, or else a new one from its record, if any."""
        if stored := self._store.get_artifacts_by_uri(uri):
            return stored[-1]
        return self._new_artifact(self._artifacts[uri]) if uri in self._artifacts else None

    def _new_artifact(self, artifact: Artifact) -> Any:
        declared = DECLARED.get(artifact.type, {})
        kind = proto.ArtifactType(
            name=artifact.type,
            properties={key: _PROPERTY_TYPES[value] for key, value in declared.items()},
            base_type=_BASE_TYPES.get(artifact.type),
        )
        type_id = self._type_id(self._store.put_artifact_type, kind)
        new = proto.Artifact(type_id=type_id, uri=artifact.uri, state=proto.Artifact.LIVE)
        artifact.write_to(new)
        stamps = {"tfx_version": library_versions().get("tfx", _OLDEST_TFX), "is_external": 0}
        write_values(stamps, new.custom_properties)
        return new

    def _context(self, kind: str, name: str) -> Any:
        type_id = self._type_id(self._store.put_context_type, proto.ContextType(name=kind))
        return proto.Context(type_id=type_id, name=name)

    def _type_id(self, put: Callable[..., int], kind: Any) -> int:
        if (key := (type(kind), kind.name)) not in self._type_ids:
            self._type_ids[key] = put(kind, can_add_fields=True, can_omit_fields=True)
        return self._type_ids[key]
