"""What is done in the same way to a local folder and to one in a store."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from fullcount.errors import InputError, LedgerError
from fullcount.storage import files, mirror, objects
from fullcount.storage.client import concurrently
from fullcount.storage.digests import file_digests, folder_digests
from fullcount.storage.locks import confirm_leases
from fullcount.storage.objects import StoredFile, require_conditional_writes
from fullcount.storage.paths import Place, StrPath, Url, is_remote

SEAL_VERSION = 1


def read_file(place: Place) -> bytes | None:
    if isinstance(place, Url):
        return objects.read(place)
    with suppress(OSError):
        return place.read_bytes()
    return None


def is_file(place: StrPath) -> bool:
    url = mirror.url_of(place)
    return objects.look_up(url) is not None if url else os.path.isfile(place)


def is_same_file(first: StrPath, second: StrPath) -> bool:
    """`first` must exist."""
    if is_remote(first) or is_remote(second):
        return first == second
    return os.path.exists(second) and os.path.samefile(first, second)


def children(folder: Place) -> list[Place]:
    """Without the hidden ones."""
    if isinstance(folder, Url):
        return [folder / name for name in objects.children(folder) if not name.startswith(".")]
    return [*sorted(folder.glob("[!.]*"))]


def newest_first(folder: Place) -> list[Place]:
    """Its files."""
    if isinstance(folder, Url):
        return [*map(Url, sorted(objects.find(folder).values(), key=lambda own: -own.modified))]
    return sorted(children(folder), key=os.path.getmtime, reverse=True)


@contextmanager
def written_to(place: StrPath) -> Iterator[Path]:
    """Gives a local path to write, whose content appears at `place` only if the block succeeds."""
    with files.atomic_path(local := mirror.mirrored(place)) as path:
        yield path
    if isinstance(place, str) and mirror.url_of(place):
        try:
            mirror.send([local])
        finally:
            mirror.forget(local)


def discard(places: Iterable[StrPath]) -> None:
    """Removes files or folders, and for a copy also what it is a copy of."""
    places = list(places)
    listed = concurrently(objects.find, filter(None, map(mirror.url_of, places)))
    if found := [file for own in listed for file in own.values()]:
        confirm_leases()
        objects.remove(found)
    for place in places:
        if mirror.url_of(place):
            mirror.forget(mirror.mirrored(place))
        elif os.path.isfile(place):
            os.unlink(place)
        else:
            files.remove_scratch(Path(place))


def discard_committed(folders: Iterable[Place]) -> None:
    folders = list(folders)
    discard([*folders, *(seal_of(own) for own in folders if isinstance(own, Url))])


def link_files(names: Mapping[Path, Path]) -> None:
    """Gives each finished file its second name. The store copies those that only it has."""
    stored = [path for path in names if mirror.is_unfetched(path)]
    concurrently(lambda own: objects.copy(*map(str, map(mirror.url_of, (own, names[own])))), stored)
    for path in names.keys() - set(stored):
        files.link_or_copy(path, names[path])


def copy_folder(source: Place, target: Place, last: str) -> None:
    """Over whatever `target` held. In a store, the file named `last` appears last."""
    discard([target])
    if isinstance(source, Path):
        shutil.copytree(source, target, copy_function=files.link_or_copy)
        return
    found, digests = objects.find(source), contents(source)
    for names in found.keys() - {last}, found.keys() & {last}:
        concurrently(lambda name: objects.copy(source / name, f"{target}/{name}"), names)
    _seal(Url(target), objects.find(Url(target)), digests)


def commit(place: StrPath, digests: Mapping[str, str], last: str) -> None:
    """Puts a copy's files into the store, and the one named `last` only after all the others."""
    if not (url := mirror.url_of(place)):
        return
    folder = mirror.mirrored(place)
    here = [folder / name for name in digests if (folder / name).exists()]
    confirm_leases()  # Or the files would stay behind, in a folder that the next run has tidied.
    mirror.send(path for path in here if path != folder / last)
    confirm_leases()
    mirror.send(here)
    found = objects.find(url)
    for name in sorted(digests.keys() ^ found.keys()):
        raise LedgerError(
            f"{url / name} is {'missing' if name in digests else 'not ours'}. Run again."
        )
    for path in here:
        mirror.note_stored(path, found[str(path.relative_to(folder))].mark)
    _seal(url, found, digests)


def contents(folder: StrPath) -> dict[str, str]:
    """The digest of each file. An object is read only if it has changed since it was committed."""
    if not (url := mirror.url_of(folder)):
        return folder_digests(folder)
    found, sealed = objects.find(url), {}
    with suppress(ValueError, KeyError, TypeError):  # Losing it costs only time.
        if (seal := json.loads(objects.read(seal_of(url)) or b""))["version"] == SEAL_VERSION:
            sealed = seal["files"]
    known = {name: own[1] for name, own in sealed.items() if name in found}
    if changed := [n for n, own in found.items() if n not in known or sealed[n][0] != own.version]:
        local = mirror.mirrored(folder)
        mirror.fetch({local / name: found[name] for name in changed}, only_changed=True)
        known |= zip(changed, file_digests(local / n for n in changed).values(), strict=True)
    return known


def is_committed(folder: Place) -> bool:
    """In a store, a folder without files exists only as its seal. One copied there has none."""
    if isinstance(folder, Path):
        return folder.exists()
    return is_file(seal_of(folder)) or bool(objects.children(folder))


def seal_of(folder: Url) -> Url:
    """Where the digests are that a committed folder's objects had, by their ETags."""
    return folder.parent / f".{folder.name}.digests"


def _seal(folder: Url, found: Mapping[str, StoredFile], digests: Mapping[str, str]) -> None:
    sealed = {name: [file.version, digests[name]] for name, file in found.items()}
    objects.write(seal_of(folder), json.dumps({"version": SEAL_VERSION, "files": sealed}).encode())


def require_writable(setting: str, folder: Place) -> None:
    if isinstance(folder, Url):
        return require_conditional_writes(folder)
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise InputError(f"{setting}: {nearest} is not a folder that can be written. Name another.")
