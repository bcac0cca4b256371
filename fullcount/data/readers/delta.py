"""Reads a Delta table's log: its schema, and the live files with their partition values."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from fullcount.errors import InputError, listing, quote
from fullcount.storage.layout import DELTA_LOG
from fullcount.storage.paths import is_remote

# Features that leave a data file's own rows and names as they are, or that are checked below.
_HONOURED = {
    *("timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "typeWidening", "variantType"),
    *("typeWidening-preview", "variantType-preview", "columnMapping", "deletionVectors"),
}
_REWRITE = "Copy the rows to a table without it, or export them as Parquet."
_PRIMITIVE_TYPES = {
    "byte": pa.int8(),
    "short": pa.int16(),
    "integer": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "boolean": pa.bool_(),
    "string": pa.string(),
    "binary": pa.binary(),
    "date": pa.date32(),
    "timestamp": pa.timestamp("us", "UTC"),
    "timestamp_ntz": pa.timestamp("us"),
    "variant": pa.string(),  # The Parquet reader gives its JSON.
    "void": pa.null(),
}
# Hadoop writes a URL with no host as `file:/path`.
_URL = re.compile(r"([A-Za-z][\w+.-]*):(?://([^/]*))?(/.*)", re.DOTALL)


@dataclass(frozen=True)
class Snapshot:
    """A table's latest version. `files` are in order of name, each with its partition values."""

    schema: pa.Schema
    files: Mapping[str, Mapping[str, Any]]


def read_snapshot(root: str) -> Snapshot:
    from deltalake import DeltaTable

    try:
        is_plain = os.environ.get("AWS_ENDPOINT_URL", "").startswith("http:") and is_remote(root)
        table = DeltaTable(root, storage_options={"allow_http": "true"} if is_plain else None)
        _refuse_unhonoured(table, root)
        schema = pa.schema(list(_arrow_type(json.loads(table.schema().to_json()), root)))
        actions = table.get_add_actions(flatten=True)
        keys = table.metadata().partition_columns
        paths = actions.column("path").to_pylist()
        values = {key: actions.column(f"partition.{key}").to_pylist() for key in keys}
    except InputError:
        raise
    except Exception as error:  # The library raises its own classes, OSError and plain Exception.
        cause = " ".join(str(error).split())[:240]
        raise InputError(
            f"{root}: the Delta log cannot be read, is damaged, or needs a feature that is not "
            f"supported ({cause}). Check {DELTA_LOG}, or export the rows as Parquet."
        ) from None
    files = {
        _resolved(root, path): {key: values[key][row] for key in keys}
        for row, path in enumerate(paths)
    }
    return Snapshot(schema, dict(sorted(files.items(), key=lambda file: file[0].split("/"))))


def _refuse_unhonoured(table: Any, root: str) -> None:
    features = set(table.protocol().reader_features or ())
    if lacking := sorted(features - _HONOURED):
        raise InputError(
            f"{root}: the Delta feature {listing(lacking)} is not supported. {_REWRITE}"
        )
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        raise InputError(f"{root}: the Delta feature 'columnMapping' is not supported. {_REWRITE}")
    if "deletionVectors" in features and any(batch.num_rows for batch in table.deletion_vectors()):
        raise InputError(
            f"{root}: the Delta feature 'deletionVectors' is not supported, and some rows are "
            "deleted by it. Run `REORG TABLE ... APPLY (PURGE)` first."
        )


def _arrow_type(declared: Any, root: str) -> pa.DataType:
    """From the log's JSON, since pyarrow 10 cannot import the library's own Arrow schema."""
    match declared:
        case {"type": "struct", "fields": fields}:
            return pa.struct([(f["name"], _arrow_type(f["type"], root)) for f in fields])
        case {"type": "array", "elementType": element}:
            return pa.list_(_arrow_type(element, root))
        case {"type": "map", "keyType": key, "valueType": value}:
            return pa.map_(_arrow_type(key, root), _arrow_type(value, root))
        case str() if declared in _PRIMITIVE_TYPES:
            return _PRIMITIVE_TYPES[declared]
        case str() if decimal := re.fullmatch(r"decimal\((\d+), *(\d+)\)", declared):
            return pa.decimal128(*map(int, decimal.groups()))
    raise InputError(f"{root}: the Delta type {quote(str(declared))} is not supported. {_REWRITE}")


def _resolved(root: str, reference: str) -> str:
    """The file that an escaped URL in the log names. A shallow clone's are absolute."""
    if url := _URL.fullmatch(reference):
        scheme, host, path = url[1], url[2] or "", unquote(url[3])
    else:
        base = _URL.fullmatch(root)
        scheme, host, folder = base.groups() if base else ("file", "", root)
        path = os.path.normpath(os.path.join(folder, unquote(reference)))
    return path if scheme == "file" else f"{scheme}://{host}{path}"
