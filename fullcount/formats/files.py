"""From a file, folder or glob to the data files it names."""

import glob
import logging
import os
from collections.abc import Iterator, Sequence
from urllib.parse import unquote, urlparse

from fullcount.engine.storage import StrPath
from fullcount.errors import InputError, listing

log = logging.getLogger(__name__)

Paths = StrPath | Sequence[StrPath]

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
        found = list(_expand(_local(os.fspath(path)), skipped))
        if not found:
            note = f" It holds only {listing(map(os.path.basename, skipped))}." if skipped else ""
            raise InputError(f"{os.fspath(path)}: no data files found.{note} Check the path.")
        for file in found:
            if os.path.realpath(file) in files and not quiet:
                log.warning("%s is named more than once; it is read once.", file)
            files.setdefault(os.path.realpath(file), file)
    if skipped and not quiet:
        log.warning(
            "Skipped marker, hidden or empty files: %s.", listing(map(os.path.basename, skipped))
        )
    return list(files.values())


def _local(path: str) -> str:
    if "://" not in path:
        return os.path.abspath(os.path.expanduser(path))
    url = urlparse(path)
    if url.scheme != "file":
        raise InputError(
            f"{path}: only local paths and file:// URLs can be read. Copy or mount it."
        )
    return unquote(url.path)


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
    name = os.path.basename(path).lower()
    try:
        if not named and (name.startswith(_MARKER_PREFIXES) or name.endswith(_MARKER_SUFFIXES)):
            skipped.append(path)
        elif os.path.isdir(path):
            if (real := os.path.realpath(path)) not in above:  # A link may point at its own parent.
                for child in sorted(os.listdir(path)):
                    yield from _walk(os.path.join(path, child), skipped, False, [*above, real])
        elif os.path.exists(path) and not os.path.isfile(path):
            raise InputError(f"{path}: a pipe or device cannot be read twice. Save it to a file.")
        elif os.path.getsize(path):
            yield path
        elif name.endswith(_NEVER_EMPTY):
            raise InputError(f"{path}: the file is cut at byte 0. Copy it again, or remove it.")
        else:
            skipped.append(path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path and its permissions.") from None
