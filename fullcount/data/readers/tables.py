"""Finds the files of a table, as lakes and warehouses lay them out.

Partition columns come from folders such as `day=2024-03-01/`, or from a Delta table's log. That
log also lists the live files, which are then read as any Parquet file is.
"""

import functools
import glob
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from fullcount.data.column_formats import ColumnFormat
from fullcount.data.conversion import read_as
from fullcount.errors import InputError, listing, quote
from fullcount.storage.listing import base_of, list_files
from fullcount.storage.paths import Paths, is_remote, local_path, scheme_of
from fullcount.storage.remote import has_match

_NULLS = ("__HIVE_DEFAULT_PARTITION__", "")
# Two digits may be padded, as months and hours are. More leading zeros make a code.
_TYPES = {
    r"-?(\d\d|[1-9]\d*|0)": ColumnFormat("int"),
    r"-?([1-9]\d{0,14}|0)(\.\d+(E-?\d+|e[-+]\d+)?)?": ColumnFormat("float"),
    r"true|false|True|False": ColumnFormat("bool"),
    r"\d{4}-\d\d-\d\d": ColumnFormat("date"),
    r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(\.\d+)?": ColumnFormat("time", "us"),
    r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(\.\d+)?(Z|[-+][\d:]+)": ColumnFormat("time", "us", True),
}

# Features that leave a data file's own rows and names as they are, or that are checked below.
_HONOURED = {
    *("timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "typeWidening", "variantType"),
    *("typeWidening-preview", "variantType-preview", "columnMapping", "deletionVectors"),
}
_REWRITE = "Copy the rows to a table without it, or export them as Parquet."
_DELTA = "Delta"
# What marks a folder whose data files are not all live, or do not stand alone.
_TABLE_MARKERS = {
    _DELTA: "_delta_log/*.*",
    "Iceberg": "metadata/[v0-9]*.metadata.json*",
    "Hudi": ".hoodie/hoodie.properties",
    "Paimon": "schema/schema-0",
}


def _folder_values(path: str) -> dict[str, str | None]:
    """The `key=value` folders of a file's path, without Hive's escapes."""
    pairs = (folder.partition("=") for folder in path.split("/")[:-1])
    return {
        unquote(key): None if value in _NULLS else unquote(value)
        for key, sign, value in pairs
        if key and sign
    }


def partition_values(
    files: Sequence[str], logged: Mapping[str, Mapping[str, Any]]
) -> dict[str, list[Any]]:
    """For each key that any file has, every file's value. Only a log's values are typed."""
    by_file = [logged[file] if file in logged else _folder_values(file) for file in files]
    keys = dict.fromkeys(key for values in by_file for key in values)
    return {key: [values.get(key) for values in by_file] for key in keys}


def typed(values: Sequence[str | None], key: str) -> pa.Array:
    """Folders' values in the narrowest type that holds them all."""
    text = pa.array(values, pa.string())
    # DuckDB writes a missing value as NULL, which only beside other words can be a word.
    distinct = {value for value in values if value not in (None, "NULL")}
    for pattern, column_format in _TYPES.items() if distinct else ():
        if all(re.fullmatch(pattern, str(value)) for value in distinct):
            with suppress(InputError):  # Such as a number beyond 64 bits.
                return read_as(text, column_format, key)
    return text


def _live_files(root: str) -> dict[str, dict[str, Any]]:
    """The files of the table's latest version, in order of name, with their partition values."""
    from deltalake import DeltaTable

    try:
        is_plain = os.environ.get("AWS_ENDPOINT_URL", "").startswith("http:") and is_remote(root)
        table = DeltaTable(root, storage_options={"allow_http": "true"} if is_plain else None)
        _refuse_unhonoured(table, root)
        actions = table.get_add_actions(flatten=True)
        keys = table.metadata().partition_columns
        paths = actions.column("path").to_pylist()
        values = {key: actions.column(f"partition.{key}").to_pylist() for key in keys}
    except InputError:
        raise
    except Exception as error:  # The library raises its own classes, OSError and plain Exception.
        cause = " ".join(str(error).split())[:240]
        raise InputError(
            f"{root}: the Delta log is damaged, or needs a feature that is not supported "
            f"({cause}). Export the rows as Parquet."
        ) from None
    live = {
        _place(root, path): {key: values[key][row] for key in keys}
        for row, path in enumerate(paths)
    }
    return dict(sorted(live.items()))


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


def _place(root: str, path: str) -> str:
    """The log has URLs, most of them relative."""
    if is_remote(path):
        return unquote(path)
    return local_path(path) if scheme_of(path) else os.path.join(root, unquote(path))


@dataclass(frozen=True)
class Listing:
    """An input's files, in order.

    Attributes:
        keys: The `key=value` folders that the input's paths do not spell out.
        logged: For a Delta table's files, their partition values.
    """

    files: Sequence[str]
    keys: Sequence[str] = ()
    logged: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


def find_input(paths: Paths, quiet: bool = False, may_be_empty: bool = False) -> Listing:
    names = [os.fspath(p) for p in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    files, bases = list_files(names, quiet, may_be_empty), [base_of(name) for name in names]
    table_of = functools.cache(lambda folder: _table_of(folder, table_of))
    tables = {file: table_of(os.path.dirname(file)) for file in files}
    logged: dict[str, Mapping[str, Any]] = {}
    for root in dict.fromkeys(filter(None, tables.values())):
        live = _live_files(root)
        # A file that the log lists is then read wherever it is, and is missed if it is gone.
        if any(f"{root}/".startswith(f"{_absolute(name).rstrip('/')}/") for name in names):
            files += [file for file in live if file not in tables]
        logged |= live
    if logged and (loose := [f for f, table in tables.items() if not table]):
        raise InputError(f"{loose[0]} is beside a Delta table, but in none. Name only the table.")
    files = [file for file in files if file in logged or not tables.get(file)]
    if not (files or may_be_empty):
        raise InputError(f"{', '.join(names)}: the Delta table has no live files there.")
    shared = takewhile(
        lambda level: len(set(level)) == 1, zip(*(b.split("/") for b in bases), strict=False)
    )
    common = "/".join(level[0] for level in shared)
    below = (logged[f] if f in logged else _folder_values(f[len(common) :]) for f in files)
    return Listing(files, list(dict.fromkeys(key for values in below for key in values)), logged)


def find_splits(inputs: Mapping[str, Paths], quiet: bool = False) -> tuple[Listing, dict[str, int]]:
    """Input that comes already split, as one table, and the number of each file's split."""
    needed = inputs.keys() & {"train", "eval"} or inputs.keys()
    listings = [find_input(path, quiet, split not in needed) for split, path in inputs.items()]
    splits, claims = {}, dict[str, str]()
    for number, (split, part) in enumerate(zip(inputs, listings, strict=True)):
        for file in part.files:
            other = claims.setdefault(file if is_remote(file) else os.path.realpath(file), split)
            if other != split:
                raise InputError(
                    f"{file} is in both split {quote(other)} and split {quote(split)}, so its rows "
                    "would count twice. Narrow the patterns, or copy the file."
                )
            splits[file] = number
    keys = dict.fromkeys(key for part in listings for key in part.keys)
    logged = {file: values for part in listings for file, values in part.logged.items()}
    return Listing(list(splits), list(keys), logged), splits


def _absolute(path: str) -> str:
    return path if is_remote(path) else local_path(path)


def _table_of(folder: str, table_of: Any) -> str | None:
    """The Delta table that holds `folder`, if one does. Other kinds of table are refused."""
    parent = os.path.dirname(folder)
    if parent == folder or folder.endswith(":") or folder.startswith(("http:", "https:")):
        return None
    for kind, marker in () if "=" in os.path.basename(folder) else _TABLE_MARKERS.items():
        if (
            has_match(f"{folder}/{marker}")
            if is_remote(folder)
            else glob.glob(marker, root_dir=folder)
        ):
            if kind == _DELTA:
                return folder
            raise InputError(
                f"{folder}: {kind} tables are not supported, and this one's files may hold deleted "
                "or replaced rows. Export the table as Parquet or Delta."
            )
    return table_of(parent)
