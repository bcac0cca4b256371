"""Local copies of objects, so that steps can work on files wherever their results are kept.

A copy's path spells out its URL: `<TMPDIR>/fullcount-<user>/mirror-<id>/s3/bucket/key`. A command
has one mirror. A worker has one for each job, and sees no other.

Pickles that travel between machines, each of which has its own mirror of the store.

Copies of remote input that will be read more than once, so that it is sent only once.
"""

import io
import os
import pickle
import re
import shutil
import tempfile
import threading
import uuid
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from fullcount.errors import InputError
from fullcount.storage import objects
from fullcount.storage.client import concurrently
from fullcount.storage.digests import digest_of
from fullcount.storage.files import LOCK_FILE, TEMPORARY_GLOB, check_disk
from fullcount.storage.locks import is_known_to_be_free, locked
from fullcount.storage.objects import StoredFile
from fullcount.storage.paths import Place, StrPath, Url, is_remote
from fullcount.storage.remote import RemoteFile

_BEFORE_THE_NAME = r"/mirror-[0-9a-f]{32}/([\w+.-]+)/"
_COPY = re.compile(f"/.*?{_BEFORE_THE_NAME}(.+)", re.DOTALL)
_COPY_IN_TEXT = re.compile(rf"/[^\s'\"]*?{_BEFORE_THE_NAME}")

# The files that the store has too: their state here, and their mark there if it is known.
_stored: dict[Path, tuple[tuple[int, int, int], str | None]] = {}
_own: dict[int, "Mirror"] = {}
_creating = threading.Lock()


class Mirror:
    """A folder that lasts as long as this object. The next one removes those of dead processes."""

    def __init__(self) -> None:
        self.root, stack = private_folder() / f"mirror-{uuid.uuid4().hex}", ExitStack()
        with locked(self.root.parent, None):
            for other in self.root.parent.glob("mirror-*"):
                if is_known_to_be_free(other):
                    shutil.rmtree(other, ignore_errors=True)
            stack.enter_context(locked(self.root, None))
        stack.callback(forget, self.root)
        weakref.finalize(self, _close_in, os.getpid(), stack)

    def path(self, url: str) -> Path:
        return self.root / url.replace(":/", "", 1)


def _close_in(owner: int, stack: ExitStack) -> None:
    if os.getpid() == owner:  # Not in a fork.
        stack.close()


def own_mirror() -> Mirror:
    with _creating:
        if not ((own := _own.get(os.getpid())) and (own.root / LOCK_FILE).exists()):
            _own[os.getpid()] = own = Mirror()
        return own


def private_folder() -> Path:
    """This user's under TMPDIR. Pickles are loaded from it, so no one else may write there."""
    folder = Path(tempfile.gettempdir(), f"fullcount-{os.getuid()}").absolute()
    folder.mkdir(0o700, exist_ok=True)
    if (found := folder.lstat()).st_uid != os.getuid() or found.st_mode & 0o022:
        raise InputError(f"{folder} is not this user's own. Remove it, or set TMPDIR.")
    return folder


def url_of(place: StrPath) -> Url | None:
    """Of a URL, or of a copy. None for any other path."""
    if is_remote(name := os.fspath(place)):
        return Url(name.rstrip("/"))
    match = _COPY.fullmatch(name) if "/mirror-" in name else None
    return Url(f"{match[1]}://{match[2]}") if match else None


def address(place: StrPath) -> Place:
    """The name to record or to show, which holds on every machine."""
    return url_of(place) or Path(place)


def with_urls(text: str) -> str:
    return _COPY_IN_TEXT.sub(r"\1://", text)


@contextmanager
def naming_urls() -> Iterator[None]:
    """An error's message names objects, and not their copies."""
    try:
        yield
    except Exception as error:
        error.args = tuple(with_urls(own) if type(own) is str else own for own in error.args)
        raise


def mirrored(place: StrPath) -> Path:
    """Where its copy is or would be. A local path stays as it is."""
    return own_mirror().path(str(place).rstrip("/")) if is_remote(place) else Path(place)


def is_unfetched(path: StrPath) -> bool:
    return not is_remote(path) and url_of(path) is not None and not os.path.exists(path)


def fetched(place: StrPath, besides: Callable[[Path], bool] = lambda path: False) -> Path:
    """A local file or folder with what `place` now holds, besides some files."""
    local = mirrored(place)
    if url := url_of(local):
        found = {local / name: file for name, file in objects.find(url).items()}
        for path in [local, *local.rglob("*")]:
            if path not in found and is_stored(path):
                path.unlink()
        fetch({path: file for path, file in found.items() if not besides(path)}, only_changed=True)
    return local


def fetch(files: Mapping[Path, StoredFile], only_changed: bool = False) -> None:
    def is_current(path: Path) -> bool:
        return is_stored(path) and _stored[path][1] == (files[path].mark or "")

    if not (wanted := [path for path in files if not (only_changed and is_current(path))]):
        return
    wanted[0].parent.mkdir(parents=True, exist_ok=True)
    size = sum(files[path].size for path in wanted)
    check_disk(wanted[0].parent, size, "copies of objects", " or TMPDIR")
    each = max(1, objects.TRANSFERS_AT_ONCE // len(wanted))

    def download(path: Path) -> None:
        objects.download(files[path], path, each)
        note_stored(path, files[path].mark)

    concurrently(download, wanted, objects.TRANSFERS_AT_ONCE)


def send(paths: Iterable[Path]) -> None:
    """Uploads those that are in a mirror, unless the store has them as they are."""

    def upload(path: Path) -> None:
        objects.upload(path, str(url_of(path)))
        note_stored(path, None)

    wanted = [path for path in paths if url_of(path) and not is_stored(path)]
    concurrently(upload, wanted, objects.TRANSFERS_AT_ONCE)


def note_stored(path: Path, mark: str | None) -> None:
    _stored[path] = _state(path), mark


def is_stored(path: Path) -> bool:
    return path in _stored and path.is_file() and _stored[path][0] == _state(path)


def forget(copy: Path) -> None:
    """Frees the disk of a copied file or folder."""
    if copy.is_dir():
        for path in copy.rglob("*"):
            _stored.pop(path, None)
        shutil.rmtree(copy, ignore_errors=True)
    else:
        _stored.pop(copy, None)
        copy.unlink(missing_ok=True)


def _state(path: Path) -> tuple[int, int, int]:
    found = path.stat()
    return found.st_ino, found.st_size, found.st_mtime_ns


class Shipment(NamedTuple):
    """A pickle, and by URL the sizes of the files that must be at hand before it is loaded."""

    content: bytes
    belongings: Mapping[str, int]

    def unpack(self, own: Callable[[], Mirror]) -> Any:
        wanted = self.belongings.items()
        fetch({own().path(url): objects.known(url, size) for url, size in wanted})
        return _Loader(self.content, own).load()


def pack(value: Any) -> Shipment:
    """For a value whose files are in the store already, and can stay there."""
    return Shipment(_pickled(value)[0], {})


def ship(value: Any, besides: Collection[str] = ()) -> Shipment:
    """Sends to the store whatever `value` names in this process's mirror.

    A file that is named by a Path, or is below one, travels along, unless it is in `besides`. One
    that is named by text is an input, of which a worker reads only the parts that it needs.
    """
    content, paths = _pickled(value)
    named = {own for own in paths if isinstance(own, Path)}
    below = {file for path in named for file in path.rglob("*") if not file.match(TEMPORARY_GLOB)}
    along = sorted(file for file in named | below if file.is_file())
    send({*along, *(Path(own) for own in paths if os.path.isfile(own))})
    sizes = {str(url_of(f)): f.stat().st_size for f in along if str(f) not in besides}
    return Shipment(content, sizes)


def _pickled(value: Any) -> tuple[bytes, list[Any]]:
    """A pickle with a URL in place of each path in a mirror, and those paths."""
    import cloudpickle

    ids: dict[Any, tuple[bool, str]] = {}

    class UrlPickler(cloudpickle.Pickler):
        def persistent_id(self, item: Any) -> tuple[bool, str] | None:
            if not ((type(item) is str and item.startswith("/")) or isinstance(item, PurePath)):
                return None
            if item not in ids and (url := url_of(item)):
                ids[item] = isinstance(item, PurePath), str(url)
            return ids.get(item)

    UrlPickler(file := io.BytesIO()).dump(value)
    return file.getvalue(), list(ids)


class _Loader(pickle.Unpickler):
    def __init__(self, content: bytes, own: Callable[[], Mirror]) -> None:
        super().__init__(io.BytesIO(content))
        self._own, self._found = own, dict[tuple[bool, str], Any]()

    def persistent_load(self, name: tuple[bool, str]) -> Any:
        if name not in self._found:
            path = self._own().path(name[1])
            self._found[name] = path if name[0] else str(path)
        return self._found[name]


# Of a smaller file, the first request has brought most already.
_SMALLEST_BYTES = 2**20
# The work area has to hold the rows twice more.
_SHARE_OF_FREE_DISK = 1 / 5


def copy_inputs(files: Sequence[str], folder: Path) -> None:
    """Gives each large remote file its `copy`, if the disk has ample room for all."""
    large = [own for own in files if isinstance(own, RemoteFile) and own.size >= _SMALLEST_BYTES]
    if not large:
        return
    folder.mkdir(parents=True, exist_ok=True)
    if sum(own.size for own in large) > _SHARE_OF_FREE_DISK * shutil.disk_usage(folder).free:
        return

    def copy(file: RemoteFile) -> None:
        if not (path := folder / digest_of([file, file.version])).exists():
            objects.download(file, path, max(1, objects.TRANSFERS_AT_ONCE // len(large)))
        file.copy = str(path)

    concurrently(copy, large, objects.TRANSFERS_AT_ONCE)
