"""From a file, folder, glob or URL to the data files it names."""

import glob
import os
from collections.abc import Iterator, Sequence

from fullcount.errors import InputError, listing, notify
from fullcount.storage.paths import Paths, is_remote, local_path
from fullcount.storage.remote import find_objects

_MARKER_PREFIXES = ("_", ".", "~$")
_MARKER_SUFFIXES = (".crc", "$folder$", "thumbs.db", "desktop.ini")
# These formats have a header even with no rows, so an empty file is a cut one.
_NEVER_EMPTY = (".gz", ".zst", ".bz2", ".xz", ".parquet", ".avro")


def list_files(paths: Paths, quiet: bool = False) -> list[str]:
    """The data files under `paths`, each once, in a fixed order. Says which it passes over."""
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    files: dict[str, str] = {}
    skipped: list[str] = []
    for path in paths:
        name = os.fspath(path)
        remote = is_remote(name)
        found = list(_objects(name, skipped) if remote else _expand(local_path(name), skipped))
        if not found:
            note = f" It holds only {listing(map(os.path.basename, skipped))}." if skipped else ""
            raise InputError(f"{name}: no data files found.{note} Check the path.")
        for file in found:
            identity = file if remote else os.path.realpath(file)
            if identity in files and not quiet:
                notify("%s is named more than once; it is read once.", file)
            files.setdefault(identity, file)
    if skipped and not quiet:
        notify(
            "Skipped marker, hidden or empty files: %s.", listing(map(os.path.basename, skipped))
        )
    return list(files.values())


def _objects(url: str, skipped: list[str]) -> Iterator[str]:
    named = os.path.basename(url).startswith(_MARKER_PREFIXES) and glob.has_magic(url)
    files = []
    for file, names in find_objects(url):
        if any(map(_is_marker, names[named:])):
            skipped.append(file)
        elif _holds_data(file, file.size, skipped):
            files.append(file)
    yield from dict.fromkeys(files)


def _is_marker(name: str) -> bool:
    return name.startswith(_MARKER_PREFIXES) or name.lower().endswith(_MARKER_SUFFIXES)


def _holds_data(path: str, size: int, skipped: list[str]) -> bool:
    if not size and path.lower().endswith(_NEVER_EMPTY):
        raise InputError(f"{path}: the file is cut at byte 0. Copy it again, or remove it.")
    if not size:
        skipped.append(path)
    return size > 0


def _expand(path: str, skipped: list[str]) -> Iterator[str]:
    if os.path.lexists(path):  # Before globbing, since a real name may hold brackets.
        yield from _walk(path, skipped, named=True)
        return
    base = path
    while not os.path.isdir(base):
        base = os.path.dirname(base)
    pattern = os.path.join(glob.escape(base), os.path.relpath(path, base))
    # "_part*" asks for names that would otherwise pass as markers.
    named = os.path.basename(path).startswith(_MARKER_PREFIXES)
    found = [
        file
        for match in sorted(glob.glob(pattern, recursive=True))
        for file in _walk(match, skipped, named)
    ]
    yield from dict.fromkeys(found)  # "**" matches a folder and also its files.


def _walk(path: str, skipped: list[str], named: bool, above: Sequence[str] = ()) -> Iterator[str]:
    try:
        if not named and _is_marker(os.path.basename(path)):
            skipped.append(path)
        elif os.path.isdir(path):
            if (real := os.path.realpath(path)) not in above:  # A link may point at its own parent.
                for child in sorted(os.listdir(path)):
                    yield from _walk(os.path.join(path, child), skipped, False, [*above, real])
        elif os.path.exists(path) and not os.path.isfile(path):
            raise InputError(f"{path}: a pipe or device cannot be read twice. Save it to a file.")
        elif _holds_data(path, os.path.getsize(path), skipped):
            yield path
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path and its permissions.") from None
