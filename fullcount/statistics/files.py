"""Reads and writes TFDV's schemas, statistics and anomalies, without TensorFlow."""

from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tensorflow_metadata.proto.v0 import schema_pb2
from tensorflow_metadata.proto.v0.statistics_pb2 import DatasetFeatureStatisticsList

from fullcount.errors import InputError, refuse
from fullcount.statistics.constraints import uncheckable
from fullcount.storage.files import atomic_path
from fullcount.storage.layout import SCHEMA_FILE, STATISTICS_FILE, only_file, split_folder
from fullcount.storage.locations import written_to
from fullcount.storage.paths import StrPath

_GRAPH_FOLDERS = {True: "metadata", False: "transformed_metadata"}
_REMEDY = "Start from a copy of the schema.pbtxt that SchemaGen wrote."


def read_schema(uri: StrPath) -> schema_pb2.Schema:
    return text_format.Parse(only_file(uri).read_bytes(), schema_pb2.Schema())


def write_schema(uri: StrPath, schema: schema_pb2.Schema) -> None:
    with atomic_path(Path(uri, SCHEMA_FILE)) as path:
        path.write_text(text_format.MessageToString(schema), encoding="utf-8")


def graph_schema(transform_graph: Path, *, raw: bool) -> schema_pb2.Schema:
    """The schema of a transform graph's inputs if `raw`, and otherwise of its outputs."""
    path = transform_graph / _GRAPH_FOLDERS[raw] / SCHEMA_FILE
    return text_format.Parse(path.read_bytes(), schema_pb2.Schema())


def write_graph_schema(transform_graph: Path, schema: schema_pb2.Schema, *, raw: bool) -> None:
    write_schema(transform_graph / _GRAPH_FOLDERS[raw], schema)


def statistics_path(uri: StrPath, split: str) -> Path:
    return split_folder(uri, split) / STATISTICS_FILE


def read_statistics(path: StrPath) -> Any:
    return DatasetFeatureStatisticsList.FromString(Path(path).read_bytes())


def write_proto(path: StrPath, proto: Any) -> None:
    with written_to(path) as temporary:
        temporary.write_bytes(proto.SerializeToString())


def read_pinned_schema(path: StrPath) -> schema_pb2.Schema:
    """The user's schema. It is refused if validation would have to skip a constraint."""
    try:
        schema = text_format.Parse(Path(path).read_text(encoding="utf-8-sig"), schema_pb2.Schema())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check validation.schema.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. {_REMEDY}") from None
    except text_format.ParseError as error:
        line, cause = error.GetLine() or 1, str(error).partition(" : ")[2] or str(error)
        raise InputError(f"{path}, line {line}: not a schema: {cause[:200]} {_REMEDY}") from None
    if not schema.feature:
        raise InputError(f"{path} describes no features. {_REMEDY}")
    refuse(f"{path}:", uncheckable(schema))
    return schema


def is_in_use(feature: schema_pb2.Feature) -> bool:
    return not feature.deprecated and feature.lifecycle_stage not in (
        schema_pb2.DEPRECATED,
        schema_pb2.DISABLED,
        schema_pb2.PLANNED,
    )
