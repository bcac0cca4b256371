"""Operations that work alike on a local folder and on a folder in an object store."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from fullcount.errors import InputError, LedgerError
from fullcount.storage import files, mirror, objects
from fullcount.storage.client import concurrently
from fullcount.storage.digests import file_digests, folder_digests
from fullcount.storage.listing_cache import cache_listing
from fullcount.storage.locks import confirm_leases
from fullcount.storage.objects import StoredFile, require_conditional_writes
from fullcount.storage.paths import Location, StrPath, Url, is_remote

_DIGESTS_VERSION = 1


def read_file(location: Location) -> bytes | None:
    if isinstance(location, Url):
        return objects.read(location)
    with suppress(OSError):
        return location.read_bytes()
    return None


def write_file(location: Location, content: bytes) -> None:
    if isinstance(location, Url):
        return objects.write(location, content)
    with files.atomic_path(location) as path:
        path.write_bytes(content)


def create_file(location: Location, content: bytes) -> bool:
    """False if another writer was first. Each must have other `content`."""
    if isinstance(location, Url):
        return objects.create(location, content)
    location.parent.mkdir(exist_ok=True)
    with suppress(FileExistsError), location.open("xb") as file:
        file.write(content)
        return True
    return False


def remove_file(location: Location) -> None:
    objects.remove([location]) if isinstance(location, Url) else location.unlink(missing_ok=True)


def is_file(location: StrPath) -> bool:
    url = mirror.url_of(location)
    return objects.look_up(url) is not None if url else os.path.isfile(location)


def is_same_file(first: StrPath, second: StrPath) -> bool:
    """`first` must exist."""
    if is_remote(first) or is_remote(second):
        return first == second
    return os.path.exists(second) and os.path.samefile(first, second)


def children(folder: Location) -> list[Location]:
    """A folder's entries, without the hidden ones."""
    if isinstance(folder, Url):
        return [folder / name for name in objects.children(folder) if not name.startswith(".")]
    return [*sorted(folder.glob("[!.]*"))]


def newest_first(folder: Location) -> list[Location]:
    """A folder's files, from the newest to the oldest."""
    if isinstance(folder, Url):
        return [*map(Url, sorted(objects.find(folder).values(), key=lambda file: -file.modified))]
    return sorted(children(folder), key=os.path.getmtime, reverse=True)


@contextmanager
def written_to(location: StrPath) -> Iterator[Path]:
    """Gives a local path to write, which goes to `location` only if the block succeeds."""
    with files.result_path(local := mirror.mirrored(location)) as path:
        yield path
    if isinstance(location, str) and mirror.url_of(location):
        try:
            mirror.send([local])
        finally:
            mirror.forget(local)


def discard(locations: Iterable[StrPath]) -> None:
    """Removes files or folders. For a mirrored path, it removes the objects in the store too."""
    locations = list(locations)
    listed = concurrently(objects.find, filter(None, map(mirror.url_of, locations)))
    if stored := [file for listing in listed for file in listing.values()]:
        confirm_leases()
        objects.remove(stored)
    for location in locations:
        if mirror.url_of(location):
            mirror.forget(mirror.mirrored(location))
        elif os.path.isfile(location):
            os.unlink(location)
        else:
            files.remove_scratch(Path(location))


def discard_committed(folders: Iterable[Location]) -> None:
    folders = list(folders)
    discard([*folders, *(_digests_file(folder) for folder in folders if isinstance(folder, Url))])


def link_files(names: Iterable[tuple[Path, Path]]) -> None:
    """Links or copies each file to its new name. One that is in a store is copied there."""
    pairs = list(names)
    stored = [pair for pair in pairs if mirror.is_unfetched(pair[0]) or mirror.is_stored(pair[0])]
    concurrently(lambda pair: objects.copy(*map(str, map(mirror.url_of, pair))), stored)
    for path, name in pairs:
        if not mirror.is_unfetched(path):
            files.link_or_copy(path, name)
            if mirror.is_stored(path):
                mirror.note_stored(name, None)


def copy_folder(source: Location, target: Location, last: str) -> None:
    """Replaces `target` with a copy of `source`. In a store, the file named `last` appears last."""
    discard([target])
    if isinstance(source, Path):
        files.copy_tree(source, Path(target), files.link_or_copy)
        return
    digests = stored_digests(source, stored := objects.find(source))
    for names in stored.keys() - {last}, stored.keys() & {last}:
        concurrently(lambda name: objects.copy(source / name, f"{target}/{name}"), names)
    _record_digests(Url(target), objects.find(Url(target)), digests)


def commit(location: StrPath, digests: Mapping[str, str], last: str) -> None:
    """Puts a copy's files into the store, and the one named `last` only after all the others."""
    if not (url := mirror.url_of(location)):
        return
    folder = mirror.mirrored(location)
    here = [folder / name for name in digests if (folder / name).exists()]
    confirm_leases()  # Or the files would stay behind, in a folder that the next run has tidied.
    mirror.send(path for path in here if path != folder / last)
    confirm_leases()
    mirror.send(here)
    stored = objects.find(url)
    for name in sorted(digests.keys() ^ stored.keys()):
        raise LedgerError(
            f"{url / name} is {'missing' if name in digests else 'not ours'}. Run again."
        )
    for path in here:
        mirror.note_stored(path, stored[str(path.relative_to(folder))].mark)
    _record_digests(url, stored, digests)
    cache_listing(url, stored, "run")


def contents(folder: StrPath) -> dict[str, str]:
    """The digest of each file. An object is read only if it has changed since it was committed."""
    if not (url := mirror.url_of(folder)):
        return folder_digests(folder)
    return stored_digests(url, objects.find_committed(url))


def stored_digests(url: Url, stored: Mapping[str, StoredFile]) -> dict[str, str]:
    """As `contents`, for a folder that has been listed."""
    recorded = {}
    with suppress(ValueError, KeyError, TypeError):  # Losing it costs only time.
        if (record := json.loads(objects.read(_digests_file(url)) or b""))[
            "version"
        ] == _DIGESTS_VERSION:
            recorded = record["files"]
    known = {name: digest for name, (_, digest) in recorded.items() if name in stored}
    if changed := [n for n in stored if n not in known or recorded[n][0] != stored[n].version]:
        local = mirror.mirrored(url)
        mirror.fetch({local / name: stored[name] for name in changed}, only_changed=True)
        known |= zip(changed, file_digests(local / n for n in changed).values(), strict=True)
    return known


def is_committed(folder: Location) -> bool:
    """Whether the folder exists. In a store, an empty folder has only its digests file."""
    if isinstance(folder, Path):
        return folder.exists()
    return is_file(_digests_file(folder)) or bool(objects.find(folder))


def _digests_file(folder: Url) -> Url:
    """The object that records a committed folder's digests, with the ETag that each belongs to."""
    return folder.parent / f".{folder.name}.digests"


def _record_digests(
    folder: Url, stored: Mapping[str, StoredFile], digests: Mapping[str, str]
) -> None:
    recorded = {name: [file.version, digests[name]] for name, file in stored.items()}
    objects.write(
        _digests_file(folder), json.dumps({"version": _DIGESTS_VERSION, "files": recorded}).encode()
    )


def require_writable(setting: str, folder: Location) -> None:
    if isinstance(folder, Url):
        return require_conditional_writes(folder)
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise InputError(f"{setting}: {nearest} is not a folder that can be written. Name another.")
