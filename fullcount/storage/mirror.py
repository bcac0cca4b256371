"""Local copies of objects, so that steps can work on files wherever their results are kept.

A copy's path spells out its URL: `<TMPDIR>/fullcount-<user>/mirror-<id>/s3/bucket/key`. A command
has one mirror, and a worker has one for each job. A pickle that goes to another machine therefore
holds URLs in place of such paths.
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
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from fullcount.errors import InputError
from fullcount.storage import objects
from fullcount.storage.client import concurrently
from fullcount.storage.files import LOCK_FILE, TEMPORARY_GLOB, check_disk
from fullcount.storage.locks import is_known_to_be_free, locked
from fullcount.storage.objects import StoredFile
from fullcount.storage.paths import Location, StrPath, Url, is_remote

_BEFORE_THE_NAME = r"/mirror-[0-9a-f]{32}/([\w+.-]+)/"
_COPY = re.compile(f"/.*?{_BEFORE_THE_NAME}(.+)", re.DOTALL)
_COPY_IN_TEXT = re.compile(rf"/[^\s'\"]*?{_BEFORE_THE_NAME}")

# The files that the store has too: their state here, and their ETag there if it is known.
_stored: dict[Path, tuple[tuple[int, int, int], str | None]] = {}
_process_mirrors: dict[int, "Mirror"] = {}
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
        if not (
            (mirror := _process_mirrors.get(os.getpid())) and (mirror.root / LOCK_FILE).exists()
        ):
            _process_mirrors[os.getpid()] = mirror = Mirror()
        return mirror


def private_folder() -> Path:
    """This user's folder in TMPDIR. Pickles are loaded from it, so no one else may write there."""
    folder = Path(tempfile.gettempdir(), f"fullcount-{os.getuid()}").absolute()
    folder.mkdir(0o700, exist_ok=True)
    if (status := folder.lstat()).st_uid != os.getuid() or status.st_mode & 0o022:
        raise InputError(f"{folder} is not this user's own. Remove it, or set TMPDIR.")
    return folder


def url_of(location: StrPath) -> Url | None:
    """The URL itself, or the URL that a mirrored path is a copy of. None for any other path."""
    if is_remote(name := os.fspath(location)):
        return Url(name.rstrip("/"))
    match = _COPY.fullmatch(name) if "/mirror-" in name else None
    return Url(f"{match[1]}://{match[2]}") if match else None


def address(location: StrPath) -> Location:
    """The name to record or to show, which holds on every machine."""
    return url_of(location) or Path(location)


def _with_urls(text: str) -> str:
    return _COPY_IN_TEXT.sub(r"\1://", text)


@contextmanager
def naming_urls() -> Iterator[None]:
    """Replaces mirrored paths with their URLs in the message of any error from the block."""
    try:
        yield
    except Exception as error:
        error.args = tuple(_with_urls(arg) if type(arg) is str else arg for arg in error.args)
        raise


def mirrored(location: StrPath) -> Path:
    """The path of a URL's copy, whether or not it exists. A local path stays as it is."""
    return own_mirror().path(str(location).rstrip("/")) if is_remote(location) else Path(location)


def is_unfetched(path: StrPath) -> bool:
    return not is_remote(path) and url_of(path) is not None and not os.path.exists(path)


def fetched(location: StrPath, besides: Callable[[Path], bool] = lambda path: False) -> Path:
    """Brings the local copy of `location` up to date, except for the files that `besides` picks."""
    local = mirrored(location)
    if url := url_of(local):
        remote_files = {local / name: file for name, file in objects.find_committed(url).items()}
        for path in [local, *local.rglob("*")]:
            if path not in remote_files and is_stored(path):
                path.unlink()
        fetch(
            {path: file for path, file in remote_files.items() if not besides(path)},
            only_changed=True,
        )
    return local


def fetch(files: Mapping[Path, StoredFile], only_changed: bool = False) -> None:
    def is_current(path: Path) -> bool:
        return is_stored(path) and _stored[path][1] == (files[path].mark or "")

    if not (stale := [path for path in files if not (only_changed and is_current(path))]):
        return
    stale[0].parent.mkdir(parents=True, exist_ok=True)
    size = sum(files[path].size for path in stale)
    check_disk(stale[0].parent, size, "copies of objects", " or TMPDIR")
    each = max(1, objects.TRANSFERS_AT_ONCE // len(stale))

    def download(path: Path) -> None:
        objects.download(files[path], path, each)
        note_stored(path, files[path].mark)

    concurrently(download, stale, objects.TRANSFERS_AT_ONCE)


def send(paths: Iterable[Path]) -> None:
    """Uploads the mirrored files among `paths`, unless the store has them as they are."""

    def upload(path: Path) -> None:
        objects.upload(path, str(url_of(path)))
        note_stored(path, None)

    unsent = [path for path in paths if url_of(path) and not is_stored(path)]
    concurrently(upload, unsent, objects.TRANSFERS_AT_ONCE)


def note_stored(path: Path, mark: str | None) -> None:
    _stored[path] = _state(path), mark


def is_stored(path: Path) -> bool:
    return path in _stored and path.is_file() and _stored[path][0] == _state(path)


def forget(copy: Path) -> None:
    """Deletes the local copy of a file or folder."""
    if copy.is_dir():
        for path in copy.rglob("*"):
            _stored.pop(path, None)
        shutil.rmtree(copy, ignore_errors=True)
    else:
        _stored.pop(copy, None)
        copy.unlink(missing_ok=True)


def _state(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


class PortablePickle(NamedTuple):
    """A pickle for another machine. `files` are the sizes, by URL, of the objects that it needs."""

    content: bytes
    files: Mapping[str, int]

    def unpack(self, get_mirror: Callable[[], Mirror]) -> Any:
        sizes = self.files.items()
        fetch({get_mirror().path(url): objects.known(url, size) for url, size in sizes})
        return _Loader(self.content, get_mirror).load()


def pack(value: Any) -> PortablePickle:
    """Pickles a value whose files are in the store already, and need not be downloaded."""
    return PortablePickle(_pickled(value)[0], {})


def pickle_with_files(value: Any, besides: Collection[str] = ()) -> PortablePickle:
    """Pickles `value`, and uploads the mirrored files that it names.

    A file that is named by a Path, or is below one, is downloaded when the pickle is loaded, unless
    it is in `besides`. A file that is named by a string is an input, of which a worker reads only
    the parts that it needs.
    """
    content, paths = _pickled(value)
    named = {path for path in paths if isinstance(path, Path)}
    below = {file for path in named for file in path.rglob("*") if not file.match(TEMPORARY_GLOB)}
    attached = sorted(file for file in named | below if file.is_file())
    send({*attached, *(Path(path) for path in paths if os.path.isfile(path))})
    sizes = {str(url_of(f)): f.stat().st_size for f in attached if str(f) not in besides}
    return PortablePickle(content, sizes)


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
    def __init__(self, content: bytes, get_mirror: Callable[[], Mirror]) -> None:
        super().__init__(io.BytesIO(content))
        self._get_mirror, self._paths = get_mirror, dict[tuple[bool, str], Any]()

    def persistent_load(self, name: tuple[bool, str]) -> Any:
        if name not in self._paths:
            path = self._get_mirror().path(name[1])
            self._paths[name] = path if name[0] else str(path)
        return self._paths[name]
