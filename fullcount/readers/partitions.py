"""Columns whose values are in a file's path, as `day=2024-03-01/`, or in a Delta table's log."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from fullcount.errors import InputError
from fullcount.readers.conversion import read_as
from fullcount.readers.readings import Reading

_NULLS = ("__HIVE_DEFAULT_PARTITION__", "")
# Two digits may be padded, as months and hours are. More leading zeros make a code.
_TYPES = {
    r"-?(\d\d|[1-9]\d*|0)": Reading("int"),
    r"-?([1-9]\d{0,14}|0)(\.\d+(E-?\d+|e[-+]\d+)?)?": Reading("float"),
    r"true|false|True|False": Reading("bool"),
    r"\d{4}-\d\d-\d\d": Reading("date"),
    r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(\.\d+)?": Reading("time", "us"),
    r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(\.\d+)?(Z|[-+][\d:]+)": Reading("time", "us", True),
}


def folder_values(path: str) -> dict[str, str | None]:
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
    found = [logged[file] if file in logged else folder_values(file) for file in files]
    keys = dict.fromkeys(key for own in found for key in own)
    return {key: [own.get(key) for own in found] for key in keys}


def typed(values: Sequence[str | None], key: str) -> pa.Array:
    """Folders' values in the narrowest type that holds them all."""
    text = pa.array(values, pa.string())
    # DuckDB writes a missing value as NULL, which only beside other words can be a word.
    distinct = {value for value in values if value not in (None, "NULL")}
    for pattern, reading in _TYPES.items() if distinct else ():
        if all(re.fullmatch(pattern, str(value)) for value in distinct):
            with suppress(InputError):  # Such as a number beyond 64 bits.
                return read_as(text, reading, key)
    return text
