"""Finds the files of a table, as lakes and warehouses lay them out.

Partition columns come from folders such as `day=2024-03-01/`, or from a Delta table's log. Only
that log says which files are a table's, and which of their columns.
"""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from fullcount.errors import InputError, quote
from fullcount.storage.client import concurrently
from fullcount.storage.digests import digest_of
from fullcount.storage.layout import DELTA_LOG
from fullcount.storage.listing import Matches, base_of, covers, holds, list_files, search
from fullcount.storage.listing_cache import Scope, cache_listing, cached_listing
from fullcount.storage.paths import Paths, is_remote
from fullcount.storage.remote import remote_file

if TYPE_CHECKING:  # A run lists its input before it starts workers, so that must load little.
    import pyarrow as pa

    from fullcount.data.readers.delta import Snapshot

_NULLS = ("__HIVE_DEFAULT_PARTITION__", "")

# What marks a folder whose data files are not all live: a subfolder, and a name in that.
_OTHER_TABLES = {
    "Iceberg": ("metadata", "[v0-9]*.metadata.json*"),
    "Hudi": (".hoodie", "hoodie.properties"),
    "Paimon": ("schema", "schema-0"),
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


@dataclass(frozen=True)
class Listing:
    """An input's files, in order.

    Attributes:
        keys: The `key=value` folders that the input's paths do not spell out.
        logged: For a Delta table's files, their partition values.
        schemas: For a Delta table's files, the table's columns.
    """

    files: Sequence[str]
    keys: Sequence[str] = ()
    logged: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    schemas: Mapping[str, "pa.Schema"] = field(default_factory=dict)

    @property
    def log_digest(self) -> str | None:
        """Of what logs say about the files. A column can be added or widened with no new file."""
        schemas = [
            [str(column) for column in schema] for schema in dict.fromkeys(self.schemas.values())
        ]
        return digest_of([schemas, str(list(self.logged.values()))]) if schemas else None


def find_input(
    paths: Paths, quiet: bool = False, may_be_empty: bool = False, pin: Scope | None = None
) -> Listing:
    """Lists the files that `paths` name.

    Args:
        pin: The rest of the run or step finds the same files, and the same versions of objects.
            A step then reads what its cache key names, whatever arrives meanwhile.
    """
    names = [os.fspath(p) for p in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    bases = [base_of(name) for name in names]
    pinned = cached_listing(tuple(names))
    matches, snapshots = pinned or _search_all(names, bases)
    if pin:
        cache_listing(tuple(names), (matches, snapshots), pin)
    files = list_files(names, quiet, may_be_empty, matches.__getitem__)
    if pinned and (gone := [f for f in files if not (is_remote(f) or os.path.exists(f))]):
        raise InputError(f"{gone[0]} was removed during the run. Run again.")
    tables = {file: snapshot for snapshot in snapshots.values() for file in snapshot.files}
    if tables and (loose := [file for file in files if file not in tables]):
        raise InputError(f"{loose[0]} is beside a Delta table, but in none. Name only the table.")
    logged = {file: tables[file].files[file] for file in files if tables}
    shared = takewhile(
        lambda level: len(set(level)) == 1, zip(*(b.split("/") for b in bases), strict=False)
    )
    common = "/".join(level[0] for level in shared)
    below = (logged[f] if f in logged else _folder_values(f[len(common) :]) for f in files)
    keys = dict.fromkeys(key for values in below for key in values)
    return Listing(files, list(keys), logged, {file: tables[file].schema for file in logged})


def find_splits(
    inputs: Mapping[str, Paths], quiet: bool = False, pin: Scope | None = None
) -> tuple[Listing, dict[str, int]]:
    """Input that comes already split, as one table, and the number of each file's split."""
    needed = inputs.keys() & {"train", "eval"} or inputs.keys()
    listings = [find_input(path, quiet, split not in needed, pin) for split, path in inputs.items()]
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
    schemas = {file: schema for part in listings for file, schema in part.schemas.items()}
    return Listing(list(splits), list(keys), logged, schemas), splits


def _search_all(
    names: Sequence[str], bases: Sequence[str]
) -> tuple[dict[str, Matches], dict[str, "Snapshot"]]:
    """What each name covers, and the Delta tables among that by their folders."""
    table_of = functools.cache(lambda folder: _table_of(folder, table_of, folder in bases))
    snapshots: dict[str, Snapshot] = {}
    return {name: _search(name, table_of, snapshots) for name in names}, snapshots


def _search(
    name: str, table_of: Callable[[str], str | None], snapshots: dict[str, "Snapshot"]
) -> Matches:
    """What `name` covers, where a Delta table's log stands in for its folder. Adds `snapshots`."""
    found, base, is_covered = search(name), base_of(name), covers(name)
    listed = {file: file for file in (*found.files, *found.empty)}
    folders = {*map(os.path.dirname, listed), *({base} - listed.keys())}
    logs = {os.path.dirname(path) for path in found.skipped if path.endswith(f"/{DELTA_LOG}")}
    roots = sorted({*logs, *filter(None, map(table_of, folders))})
    inside = tuple(f"{root}/" for root in roots)
    found.files = [file for file in found.files if not file.startswith(inside)]
    found.empty = [file for file in found.empty if not file.startswith(inside)]
    for root in roots:
        if root not in snapshots:
            from fullcount.data.readers.delta import read_snapshot

            snapshots[root] = read_snapshot(root)
        live = [file for file in snapshots[root].files if is_covered(_as_inside(root, file))]
        unlisted = [file for file in live if file not in listed]
        listed |= zip(unlisted, concurrently(_existing, unlisted), strict=True)
        found.files += map(listed.__getitem__, live)
        found.note = " The Delta table has no live files there."
    return found


def _as_inside(root: str, file: str) -> str:
    """A shallow clone's file is named as if it were in the clone's own folders."""
    if file.startswith(f"{root}/"):
        return file
    *folders, name = file.split("/")
    partitions = list(takewhile(lambda folder: "=" in folder, reversed(folders)))
    return "/".join([root, *reversed(partitions), name])


def _existing(file: str) -> str:
    if is_remote(file):
        return remote_file(file)
    if not os.path.isfile(file):
        raise InputError(f"{file}: No such file, though the Delta log lists it. Restore it.")
    return file


def _table_of(folder: str, table_of: Callable[[str], str | None], is_named: bool) -> str | None:
    """The Delta table that holds `folder`, if one does. Other kinds of table are refused."""
    parent = os.path.dirname(folder)
    if parent == folder or folder.endswith(":") or folder.startswith(("http:", "https:")):
        return None
    # A store may have thousands of partitions, and each look is a request.
    if is_remote(folder) and "=" in os.path.basename(folder) and not is_named:
        return table_of(parent)
    if holds(folder, DELTA_LOG):
        return folder
    for kind, marker in _OTHER_TABLES.items():
        if holds(folder, *marker):
            raise InputError(
                f"{folder}: {kind} tables are not supported, and this one's files may hold deleted "
                "or replaced rows. Export the table as Parquet or Delta."
            )
    return table_of(parent)
