"""From paths to the files of a table, as lakes and warehouses lay them out."""

import functools
import glob
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from fullcount.errors import InputError, quote
from fullcount.readers.partitions import folder_values
from fullcount.storage.listing import base_of, list_files
from fullcount.storage.paths import Paths, is_remote, local_path
from fullcount.storage.remote import has_match

_DELTA = "Delta"
# What marks a folder whose data files are not all live, or do not stand alone.
_TABLE_MARKS = {
    _DELTA: "_delta_log/*.*",
    "Iceberg": "metadata/[v0-9]*.metadata.json*",
    "Hudi": ".hoodie/hoodie.properties",
    "Paimon": "schema/schema-0",
}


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
        from fullcount.readers.delta import live_files

        live = live_files(root)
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
        lambda own: len(set(own)) == 1, zip(*(b.split("/") for b in bases), strict=False)
    )
    common = "/".join(own[0] for own in shared)
    below = (logged[f] if f in logged else folder_values(f[len(common) :]) for f in files)
    return Listing(files, list(dict.fromkeys(key for own in below for key in own)), logged)


def find_splits(inputs: Mapping[str, Paths], quiet: bool = False) -> tuple[Listing, dict[str, int]]:
    """Input that comes already split, as one table, and the number of each file's split."""
    needed = inputs.keys() & {"train", "eval"} or inputs.keys()
    listings = [find_input(path, quiet, split not in needed) for split, path in inputs.items()]
    splits, claims = {}, dict[str, str]()
    for number, (split, listing) in enumerate(zip(inputs, listings, strict=True)):
        for file in listing.files:
            other = claims.setdefault(file if is_remote(file) else os.path.realpath(file), split)
            if other != split:
                raise InputError(
                    f"{file} is in both split {quote(other)} and split {quote(split)}, so its rows "
                    "would count twice. Narrow the patterns, or copy the file."
                )
            splits[file] = number
    keys = dict.fromkeys(key for listing in listings for key in listing.keys)
    logged = {file: values for listing in listings for file, values in listing.logged.items()}
    return Listing(list(splits), list(keys), logged), splits


def _absolute(path: str) -> str:
    return path if is_remote(path) else local_path(path)


def _table_of(folder: str, table_of: Any) -> str | None:
    """The Delta table that holds `folder`, if one does. Other kinds of table are refused."""
    parent = os.path.dirname(folder)
    if parent == folder or folder.endswith(":") or folder.startswith(("http:", "https:")):
        return None
    for kind, mark in () if "=" in os.path.basename(folder) else _TABLE_MARKS.items():
        if has_match(f"{folder}/{mark}") if is_remote(folder) else glob.glob(mark, root_dir=folder):
            if kind == _DELTA:
                return folder
            raise InputError(
                f"{folder}: {kind} tables are not supported, and this one's files may hold deleted "
                "or replaced rows. Export the table as Parquet or Delta."
            )
    return table_of(parent)
