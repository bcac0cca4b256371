"""From a file, folder, glob or URL to the data files it names."""

import fnmatch
import functools
import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from fullcount.errors import InputError, listing, notify
from fullcount.storage.files import (
    LOCK_FILE,
    METADATA_FILE,
    RECORDS_FOLDER,
    REPORTS_FOLDER,
    WORK_FOLDER,
)
from fullcount.storage.paths import Paths, StrPath, Url, is_remote, local_path
from fullcount.storage.remote import before_wildcards, find_objects

_MARKER_PREFIXES = ("_", ".", "~$")
_MARKER_SUFFIXES = (".crc", "$folder$", "thumbs.db", "desktop.ini")
# These formats have a header even with no rows, so an empty file is a cut one.
_NEVER_EMPTY = (".gz", ".zst", ".bz2", ".xz", ".parquet", ".avro")


def list_files(paths: Paths, quiet: bool = False, may_be_empty: bool = False) -> list[str]:
    """The data files under `paths`, each once, in a fixed order. Says which it skips.

    With `may_be_empty`, a path that exists need hold none.
    """
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    files: dict[str, str] = {}
    skipped: list[str] = []
    for path in paths:
        name = os.fspath(path)
        remote = is_remote(name)
        matches = list(_objects(name, skipped) if remote else _expand(local_path(name), skipped))
        if not (matches or (may_be_empty and (skipped or os.path.isdir(name)))):
            note = f" It holds only {listing(map(os.path.basename, skipped))}." if skipped else ""
            raise InputError(f"{name}: no data files found.{note} Check the path.")
        for file in matches:
            identity = file if remote else os.path.realpath(file)
            if identity in files and not quiet:
                notify("%s is named more than once; it is read once.", file)
            files.setdefault(identity, file)
    if skipped and not quiet:
        names = dict.fromkeys(map(os.path.basename, skipped))
        notify("Skipped marker, hidden or empty files, or a run's output: %s.", listing(names))
    return list(files.values())


def base_of(path: StrPath) -> str:
    """As much of a path as is spelled out: all of it, or what comes before a glob's wildcards."""
    name = os.fspath(path)
    if is_remote(name):
        return name if name.startswith("http") else before_wildcards(name).rstrip("/")
    name = local_path(name)
    while not os.path.lexists(name):
        name = os.path.dirname(name)
    return name


def would_list(path: StrPath, file: StrPath) -> bool:
    """Whether `path` will cover a file once that is written."""
    from fsspec.utils import glob_translate

    path, file = os.fspath(path), os.fspath(file)
    if is_remote(path) or is_remote(file):
        if not (is_remote(path) and Url(file).is_relative_to(base := base_of(path))):
            return False
    else:
        base, path, file = base_of(path), local_path(path), os.path.abspath(file)
    below, pattern = Path(os.path.relpath(file, base)), os.path.relpath(path, base)
    names = [name for name in (below, *below.parents) if name.parts]
    if any(_is_marker(name.name) or _is_run_output(base / name) for name in names):
        return False
    return pattern == "." or any(re.match(glob_translate(pattern), str(name)) for name in names)


def _objects(url: str, skipped: list[str]) -> Iterator[str]:
    files, pattern = [], url.removeprefix(base_of(url))
    for file, names in find_objects(url):
        if any(_is_unasked_marker(name, pattern) for name in names):
            skipped.append(file)
        elif _holds_data(file, file.size, skipped):
            files.append(file)
    yield from dict.fromkeys(files)


def _is_marker(name: str) -> bool:
    if re.match(r"_[^=]*=", name):  # A partition, of a column whose name starts with "_".
        return False
    return name.startswith(_MARKER_PREFIXES) or name.lower().endswith(_MARKER_SUFFIXES)


def _is_unasked_marker(name: str, pattern: str) -> bool:
    """A pattern such as "_part*" asks for names that would otherwise pass as markers."""
    asking = (part for part in pattern.split("/") if part.startswith(_MARKER_PREFIXES))
    return _is_marker(name) and not any(fnmatch.fnmatchcase(name, part) for part in asking)


def _is_run_output(path: Path) -> bool:
    """A pipeline's output folder or, where the search starts in one, what a run put there."""
    if (path / WORK_FOLDER).is_dir() or (path / METADATA_FILE).exists():
        return (path / LOCK_FILE).exists() or any(path.glob(f"{WORK_FOLDER}/*/{LOCK_FILE}"))
    if path.name in (METADATA_FILE, REPORTS_FOLDER, RECORDS_FOLDER):
        return _is_run_output(path.parent)
    return (path.parent / WORK_FOLDER / path.name / LOCK_FILE).exists()


def _holds_data(path: str, size: int, skipped: list[str]) -> bool:
    if not size and path.lower().endswith(_NEVER_EMPTY):
        raise InputError(f"{path}: the file is cut at byte 0. Copy it again, or remove it.")
    if not size:
        skipped.append(path)
    return size > 0


def _expand(path: str, skipped: list[str]) -> Iterator[str]:
    if (base := base_of(path)) == path:  # Before globbing, since a real name may hold brackets.
        yield from _walk(path, skipped)
        return
    pattern, files = os.path.relpath(path, base), list[str]()

    @functools.cache
    def is_skipped(below: Path) -> bool:
        if not below.parts or is_skipped(below.parent):
            return bool(below.parts)
        if skips := _is_unasked_marker(below.name, pattern) or _is_run_output(base / below):
            skipped.append(str(base / below))
        return skips

    for match in sorted(glob.glob(os.path.join(glob.escape(base), pattern), recursive=True)):
        if not is_skipped(Path(match).relative_to(base)):
            files += _walk(match, skipped)
    yield from dict.fromkeys(files)  # "**" matches a folder and also its files.


def _walk(path: str, skipped: list[str], above: Sequence[str] = ()) -> Iterator[str]:
    try:
        if above and (_is_marker(os.path.basename(path)) or _is_run_output(Path(path))):
            skipped.append(path)
        elif os.path.isdir(path):
            if (real := os.path.realpath(path)) not in above:  # A link may point at its own parent.
                for child in sorted(os.listdir(path)):
                    yield from _walk(os.path.join(path, child), skipped, [*above, real])
        elif os.path.exists(path) and not os.path.isfile(path):
            raise InputError(f"{path}: a pipe or device cannot be read twice. Save it to a file.")
        elif _holds_data(path, os.path.getsize(path), skipped):
            yield path
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path and its permissions.") from None
