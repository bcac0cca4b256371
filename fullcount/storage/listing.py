"""From a file, folder, glob or URL to the data files it names."""

import fnmatch
import functools
import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fullcount.errors import InputError, listing, notify, quote
from fullcount.storage.files import (
    LOCK_FILE,
    METADATA_FILE,
    RECORDS_FOLDER,
    REPORTS_FOLDER,
    WORK_FOLDER,
)
from fullcount.storage.paths import Paths, StrPath, is_remote, local_path
from fullcount.storage.remote import before_wildcards, find_objects, has_match

_MARKER_PREFIXES = ("_", ".", "~$")
_MARKER_SUFFIXES = (".crc", "$folder$", "thumbs.db", "desktop.ini")
# These formats have a header even with no rows, so an empty file is a cut one.
_NEVER_EMPTY = (".gz", ".zst", ".bz2", ".xz", ".parquet", ".avro")


@dataclass
class Matches:
    """What one name covers. `skipped` are markers and runs' outputs. `note` says why no `files`."""

    files: list[str] = field(default_factory=list)
    empty: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    note: str = ""


def search(name: str) -> Matches:
    found = Matches()
    walk, path = (_objects, name) if is_remote(name) else (_expand, local_path(name))
    # Each once, since "**" matches a folder and also its files.
    for file, size in dict(walk(path, found.skipped)).items():
        (found.files if size else found.empty).append(file)
    if found.empty:
        found.note = f" The file {quote(os.path.basename(found.empty[0]))} is empty."
    elif names := dict.fromkeys(map(os.path.basename, found.skipped)):
        found.note = f" It holds only {listing(names)}."
    return found


def list_files(
    paths: Paths,
    quiet: bool = False,
    may_be_empty: bool = False,
    search: Callable[[str], Matches] = search,
) -> list[str]:
    """The data files under `paths`, each once, in a fixed order. Says which it skips.

    With `may_be_empty`, a path that exists need hold none.
    """
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    files: dict[str, str] = {}
    skipped: list[str] = []
    for path in paths:
        found = search(name := os.fspath(path))
        if cut := [file for file in found.empty if file.lower().endswith(_NEVER_EMPTY)]:
            raise InputError(f"{cut[0]}: the file is cut at byte 0. Copy it again, or remove it.")
        if not (found.files or (may_be_empty and (found.note or os.path.isdir(name)))):
            raise InputError(f"{name}: no data files found.{found.note} Check the path.")
        skipped += found.skipped + found.empty
        for file in found.files:
            identity = file if is_remote(file) else os.path.realpath(file)
            if getattr(files.get(identity, file), "mark", None) != getattr(file, "mark", None):
                raise InputError(
                    f"{file} stands for two files whose URLs differ only in a token, which is not "
                    "recorded. Download them, or name one."
                )
            if identity in files and not quiet:
                notify(f"{file} is named more than once; it is read once.")
            files.setdefault(identity, file)
    if skipped and not quiet:
        names = dict.fromkeys(map(os.path.basename, skipped))
        notify(f"Skipped marker, hidden or empty files, or a run's output: {listing(names)}.")
    return list(files.values())


def holds(folder: str, subfolder: str, pattern: str = "") -> bool:
    """Whether `subfolder` exists, with a name that fits `pattern` if there is one.

    False if we may not look. Any other failure is an error, since it says nothing.
    """
    path = f"{folder}/{subfolder}"
    if is_remote(folder):
        return has_match(path, pattern)
    try:
        os.stat(path)
        return not pattern or bool(fnmatch.filter(os.listdir(path), pattern))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return False
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the disk, and run again.") from None


def base_of(path: StrPath) -> str:
    """As much of a path as is spelled out: all of it, or what comes before a glob's wildcards."""
    name = os.fspath(path)
    if is_remote(name):
        return name if name.startswith("http") else before_wildcards(name).rstrip("/")
    name = local_path(name)
    while not os.path.lexists(name):
        name = os.path.dirname(name)
    return name


def covers(name: str) -> Callable[[str], bool]:
    """A test of whether a file, folder or glob names an absolute path, or a folder above it."""
    base = base_of(name).rstrip("/")
    pattern = (name if is_remote(name) else local_path(name)).removeprefix(base).strip("/")

    def is_below(path: str) -> bool:
        return f"{path}/".startswith(f"{base}/")

    if not pattern:
        return is_below
    from fsspec.utils import glob_translate

    fits = re.compile(glob_translate(pattern)).match

    def is_covered(path: str) -> bool:
        parts = path.removeprefix(base).split("/")[1:]
        return is_below(path) and any(fits("/".join(parts[: end + 1])) for end in range(len(parts)))

    return is_covered


def would_list(path: StrPath, file: StrPath) -> bool:
    """Whether `path` will cover a file once that is written, be it through a link."""
    path, file = os.fspath(path), os.fspath(file)
    if is_remote(path) or is_remote(file):
        return _would_list(path, file)
    real = os.path.realpath(base := base_of(path)) + local_path(path).removeprefix(base)
    return _would_list(path, os.path.abspath(file)) or _would_list(real, os.path.realpath(file))


def _would_list(path: str, file: str) -> bool:
    if not covers(path)(file):
        return False
    below = Path(os.path.relpath(file, base := base_of(path)))
    names = [name for name in (below, *below.parents) if name.parts]
    return not any(_is_marker(name.name) or _is_run_output(base / name) for name in names)


def _objects(url: str, skipped: list[str]) -> Iterator[tuple[str, int]]:
    pattern = url.removeprefix(base := base_of(url))
    for file, names in find_objects(url):
        marked = (at for at, name in enumerate(names) if _is_unasked_marker(name, pattern))
        if (at := next(marked, None)) is None:
            yield file, file.size
        else:
            skipped.append("/".join([base, *names[: at + 1]]))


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


def _expand(path: str, skipped: list[str]) -> Iterator[tuple[str, int]]:
    if (base := base_of(path)) == path:  # Before globbing, since a real name may hold brackets.
        yield from _walk(path, skipped)
        return
    pattern = os.path.relpath(path, base)

    @functools.cache
    def is_skipped(below: Path) -> bool:
        if not below.parts or is_skipped(below.parent):
            return bool(below.parts)
        if skips := _is_unasked_marker(below.name, pattern) or _is_run_output(base / below):
            skipped.append(str(base / below))
        return skips

    for match in sorted(glob.glob(os.path.join(glob.escape(base), pattern), recursive=True)):
        if not is_skipped(Path(match).relative_to(base)):
            yield from _walk(match, skipped)


def _walk(path: str, skipped: list[str], above: Sequence[str] = ()) -> Iterator[tuple[str, int]]:
    try:
        if above and (_is_marker(os.path.basename(path)) or _is_run_output(Path(path))):
            skipped.append(path)
        elif os.path.isdir(path):
            if (real := os.path.realpath(path)) not in above:  # A link may point at its own parent.
                for child in sorted(os.listdir(path)):
                    yield from _walk(os.path.join(path, child), skipped, [*above, real])
        elif os.path.exists(path) and not os.path.isfile(path):
            raise InputError(f"{path}: a pipe or device cannot be read twice. Save it to a file.")
        else:
            yield path, os.path.getsize(path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path and its permissions.") from None
