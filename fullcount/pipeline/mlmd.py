"""Which ML Metadata store a pipeline uses: a SQLite file, or a MySQL-compatible server.

Records executions in ML Metadata with the types, events and contexts of TFX's launcher.
"""

import os
import socket
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ml_metadata import MetadataStore, errors, proto
from ml_metadata.proto import ConnectionConfig
from ml_metadata.proto.metadata_store_pb2 import INT, STRING

from fullcount.errors import InputError, LockLost
from fullcount.pipeline import cache
from fullcount.pipeline.artifact import DECLARED, Artifact, read_values, write_values
from fullcount.pipeline.cache import Provenance, library_versions
from fullcount.pipeline.config import MetadataConfig
from fullcount.storage.digests import digest_of
from fullcount.storage.files import METADATA_FILE, Scratch
from fullcount.storage.objects import Slot
from fullcount.storage.paths import Place, Url

_CONNECT_SECONDS = 10


class StoredMetadata:
    """The SQLite file of an output in an object store: a copy here, and the way back."""

    def __init__(self, output: Url) -> None:
        self._slot, self._scratch = Slot(output / METADATA_FILE), Scratch()
        self.folder, self._saved = self._scratch.path, self._slot.read()
        if self._saved is not None:
            (self.folder / METADATA_FILE).write_bytes(self._saved)

    def save(self) -> None:
        """The caller has no transaction open, so the file is whole."""
        if (content := (self.folder / METADATA_FILE).read_bytes()) == self._saved:
            return
        if not self._slot.replace(content):
            raise LockLost(
                f"Another run has written {self._slot.url}. Nothing more was committed. Run again."
            )
        self._saved = content


def connection_config(metadata: MetadataConfig, output: Place) -> Any:
    """ML Metadata's ConnectionConfig. It holds the password, so it must never be stored."""
    connection = ConnectionConfig()
    if metadata.host is None:
        connection.sqlite.filename_uri = str(output / METADATA_FILE)
        connection.sqlite.connection_mode = connection.sqlite.READWRITE_OPENCREATE
        return connection
    server = connection.mysql
    # MySQL's client takes "localhost" to mean a Unix socket, and then ignores the port.
    server.host = "127.0.0.1" if metadata.host == "localhost" else metadata.host
    server.port, server.database, server.user = metadata.port, metadata.database, metadata.user
    if metadata.password_env is not None:
        if metadata.password_env not in os.environ:
            raise InputError(
                "The environment variable that metadata.password_env names is not set. "
                f"Put the password of {metadata.user!r} in it."
            )
        server.password = os.environ[metadata.password_env]
    if metadata.ssl_ca is not None:
        server.ssl_options.ca, server.ssl_options.verify_server_cert = metadata.ssl_ca, True
    return connection


def open_store(metadata: MetadataConfig, output: Place) -> Any:
    """A connected MetadataStore. A server that is down or refuses the login is an InputError."""
    connection = connection_config(metadata, output)
    if metadata.host is None:
        try:
            return MetadataStore(connection)
        except (RuntimeError, errors.StatusError) as error:
            raise InputError(
                f"{output / METADATA_FILE} cannot be opened: {str(error)[:160].rstrip('. ')}. It "
                "needs a file system with locks and room. Move `output`, or set `metadata`."
            ) from None
    try:
        # ML Metadata's own attempt has no time limit.
        socket.create_connection((metadata.host, metadata.port), _CONNECT_SECONDS).close()
        return MetadataStore(connection)
    except (OSError, RuntimeError, errors.StatusError) as error:
        cause = getattr(error, "strerror", None) or str(error)[:200]
        if cause.startswith("mysql_real_connect"):  # ML Metadata drops the server's reason.
            cause = f"it refused the login of {metadata.user!r}, or TLS failed"
        raise InputError(
            f"Cannot open the metadata store {metadata.database!r} on {metadata.host}, port "
            f"{metadata.port}: {cause.rstrip('. ')}. Check the server and the `metadata` keys."
        ) from None


RUN_CONTEXT, NODE_CONTEXT = "pipeline_run", "node"
# TFX names an execution's type after its component's class, and gives some types a base type.
_EXECUTION_TYPES = {
    "ExampleGen": ("example_gen", None),
    "StatisticsGen": ("statistics_gen", "PROCESS"),
    "SchemaGen": ("validation", "PROCESS"),
    "ExampleValidator": ("validation", None),
    "ValidationGate": ("validation", None),
    "Transform": ("transform", "TRANSFORM"),
    "Trainer": ("trainer", "TRAIN"),
    "Evaluator": ("evaluator", "EVALUATE"),
    "EvaluationGate": ("evaluator", None),
    "Pusher": ("pusher", "DEPLOY"),
    "Promotion": ("pusher", "DEPLOY"),
}
_BASE_TYPES = {"Examples": "DATASET", "ExampleStatistics": "STATISTICS"}
_BASE_TYPES |= dict.fromkeys(["Model", "PushedModel"], "MODEL")
_PROPERTY_TYPES = {int: INT, str: STRING}


def context(store: Any, kind: str, name: str) -> Any:
    type_id = _type_id(store.put_context_type, proto.ContextType(name=kind))
    return proto.Context(type_id=type_id, name=name)


class Recording:
    """One execution of a node. Creating it records that it runs, and what it reads."""

    def __init__(
        self, store: Any, names: Sequence[str], properties: dict[str, Any], inputs: dict[str, Any]
    ) -> None:
        """`names` are the pipeline's, the run's and the node's. It need not be part of a run."""
        pipeline, run_id, node = names
        self._store, self._node = store, f"{pipeline}.{node}"
        kinds = {"pipeline": pipeline, RUN_CONTEXT: run_id, NODE_CONTEXT: self._node}
        self._contexts = [context(store, kind, name) for kind, name in kinds.items() if name]
        module, base = _EXECUTION_TYPES[node]
        name = f"fullcount.components.{module}.{node}"
        type_id = _type_id(store.put_execution_type, proto.ExecutionType(name=name, base_type=base))
        self.execution = proto.Execution(type_id=type_id, name=str(uuid.uuid4()))
        write_values(properties, self.execution.custom_properties)
        self._put(proto.Execution.RUNNING, proto.Event.INPUT, inputs)

    def published(self, uri: str, digest: str) -> Any:
        """The artifact in this folder, if it has this content."""
        for artifact in self._store.get_artifacts_by_uri(uri):
            stored = read_values(artifact.custom_properties).get(cache.DIGEST_KEY)
            if artifact.state == proto.Artifact.LIVE and stored == digest:
                return artifact
        return None

    def succeed(self, outputs: Mapping[str, Artifact], made: Provenance | None) -> None:
        """Outputs that are published already make it a cached execution."""
        if made:
            name = digest_of([self._node, made.recipe.key])
            self._contexts.append(context(self._store, "execution_cache", name))
        digest = cache.DIGEST_KEY
        earlier = {k: self.published(a.uri, a.custom.get(digest, "")) for k, a in outputs.items()}
        if made and made.cached and all(earlier.values()):
            self._put(proto.Execution.CACHED, proto.Event.OUTPUT, earlier)
        else:
            new = {key: self._new_artifact(artifact) for key, artifact in outputs.items()}
            self._put(proto.Execution.COMPLETE, proto.Event.OUTPUT, new)

    def fail(self) -> None:
        self._put(proto.Execution.FAILED, proto.Event.OUTPUT, {})

    def _new_artifact(self, artifact: Artifact) -> Any:
        declared = {k: _PROPERTY_TYPES[v] for k, v in DECLARED.get(artifact.type, {}).items()}
        kind = proto.ArtifactType(
            name=artifact.type, properties=declared, base_type=_BASE_TYPES.get(artifact.type)
        )
        type_id = _type_id(self._store.put_artifact_type, kind)
        new = proto.Artifact(type_id=type_id, uri=artifact.uri, state=proto.Artifact.LIVE)
        artifact.write_to(new)
        # Without a version, TFX would look for the splits where its oldest releases put them.
        stamps = {"tfx_version": library_versions().get("tfx"), "is_external": 0}
        write_values(stamps, new.custom_properties)
        return new

    def _put(self, state: int, event_type: int, artifacts: Mapping[str, Any]) -> None:
        self.execution.last_known_state = state
        events = [
            (artifact, proto.Event(type=event_type, path={"steps": [{"key": key}, {"index": 0}]}))
            for key, artifact in artifacts.items()
        ]
        self.execution.id, _, _ = self._store.put_execution(
            self.execution, events, self._contexts, reuse_context_if_already_exist=True
        )


def _type_id(put: Callable[..., int], kind: Any) -> int:
    return put(kind, can_add_fields=True, can_omit_fields=True)
