"""Reads and writes our objects in a store. Each appears whole or not at all, and none is renamed.

Locks and other small objects that several processes change go through conditional writes.
"""

import os
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from fullcount.storage import client
from fullcount.storage.client import TRAFFIC, concurrently, is_s3, locate, retried
from fullcount.storage.files import atomic_path
from fullcount.storage.listing_cache import cached_listing
from fullcount.storage.paths import Url
from fullcount.storage.remote import RemoteFile, described, name_below, or_nothing

RANGE_BYTES = 8 * 2**20
# Each holds up to 16 MB.
TRANSFERS_AT_ONCE = 4
_TIMES = ("LastModified", "last_modified", "mtime", "created")


class StoredFile(RemoteFile):
    """`modified` is in seconds by the store's clock, or 0 if it does not say."""

    may_change = False
    modified = 0.0


def find(url: Url) -> dict[str, StoredFile]:
    """The objects below `url`, by their names there. An object at `url` itself is "."."""
    filesystem, root = locate(url)
    listed = retried(url, lambda: or_nothing(filesystem.find, root))
    # Consoles make an empty object that ends in a slash to show a folder.
    named = {
        name_below(root, name): info for name, info in listed.items() if not name.endswith("/")
    }
    return {
        name or ".": _stored(url / name if name else url, info)
        for name, info in sorted(named.items())
        if ".." not in name.split("/")
    }


def find_committed(url: Url) -> Mapping[str, StoredFile]:
    """As `find`, but without a request for a folder that this run has committed."""
    return cached_listing(url) or find(url)


def children(url: Url) -> list[str]:
    """The names of the objects and folders right below `url`."""
    filesystem, root = locate(url)
    with suppress(FileNotFoundError):
        names = retried(url, lambda: filesystem.ls(root, detail=False))
        return sorted({name_below(root, name).rstrip("/") for name in names} - {""})
    return []


def look_up(url: str) -> StoredFile | None:
    filesystem, path = locate(url)
    with suppress(FileNotFoundError):
        if (info := retried(url, lambda: filesystem.info(path)))["type"] == "file":
            return _stored(url, info)
    return None


def known(url: str, size: int) -> StoredFile:
    """Describes an object whose size is known, without a request."""
    return _stored(url, {"size": size})


def read(url: str) -> bytes | None:
    """All of a small object. None if there is none."""
    filesystem, path = locate(url)
    with suppress(FileNotFoundError):
        content = retried(
            url, partial(client.get, url) if is_s3(url) else lambda: filesystem.cat_file(path)
        )
        TRAFFIC.add({"bytes_read": len(content)})
        return content
    return None


def write(url: str, content: bytes) -> None:
    filesystem, path = locate(url)
    retried(url, lambda: filesystem.pipe_file(path, content), "written")
    TRAFFIC.add({"bytes_written": len(content)})


def upload(file: Path, url: str) -> None:
    (filesystem, path), settings = locate(url), client.UPLOAD_SETTINGS if is_s3(url) else {}
    retried(url, lambda: filesystem.put_file(str(file), path, **settings), "written")
    TRAFFIC.add({"bytes_written": file.stat().st_size})


def download(file: RemoteFile, path: Path, at_once: int = 1) -> None:
    """Fetches up to `at_once` ranges of the object at a time."""
    with atomic_path(path) as temporary, file.checked_at_the_end() as source:
        if at_once == 1 and file.size > RANGE_BYTES and is_s3(file):
            retried(file, partial(_stream, source, temporary))
            return
        with temporary.open("wb") as target:

            def fetch(start: int) -> None:
                end = min(start + RANGE_BYTES, file.size)
                copy_range(source, start, end, target.fileno(), start)

            concurrently(fetch, range(0, file.size, RANGE_BYTES), at_once)


def _stream(file: RemoteFile, path: Path) -> None:
    """One request, whose answer goes to the file without being gathered in memory."""
    filesystem, name = locate(file.address)
    filesystem.get_file(name, str(path), max_concurrency=1)
    if (size := path.stat().st_size) != file.size:
        raise OSError(f"got {size:,} of {file.size:,} bytes")
    TRAFFIC.add({"bytes_read": size})


def copy_range(file: RemoteFile, start: int, end: int, descriptor: int, offset: int) -> None:
    """Downloads a range of an object into an open local file, at `offset`."""
    content = memoryview(file.fetch(start, end))
    while content:  # A short write reports its error only at the next call.
        written = os.pwrite(descriptor, content, offset)
        content, offset = content[written:], offset + written


def copy(source: str, target: str) -> None:
    """Copies an object within its store."""
    (filesystem, path), other = locate(source), locate(target)[1]
    retried(target, lambda: filesystem.cp_file(path, other), "written")


def remove(urls: Sequence[str]) -> None:
    if urls and is_s3(urls[0]):
        client.delete(urls)
    else:
        concurrently(lambda url: retried(url, partial(_remove, url), "removed"), urls)


def _remove(url: str) -> None:
    filesystem, path = locate(url)
    with suppress(FileNotFoundError):
        filesystem.rm_file(path)


def _stored(url: str, info: Mapping[str, Any]) -> StoredFile:
    file, time = StoredFile(url), next((info[key] for key in _TIMES if info.get(key)), 0)
    vars(file).update(vars(described(url, info)))
    file.modified = time.timestamp() if isinstance(time, datetime) else float(time)
    return file


class VersionedObject:
    """A small object with compare-and-swap: only a writer that saw its latest content replaces it.

    In S3 it is one object, replaced with If-Match. In other stores fsspec can only create what does
    not exist yet, so there it is a folder of numbered objects, of which the last counts.
    """

    def __init__(self, url: Url) -> None:
        self.url = url
        self._seen: str | None = None

    def tag(self) -> str | None:
        """Changes with the content. None if there is none."""
        if is_s3(self.url):
            return (file := look_up(self.url)) and file.mark
        return max(filter(str.isdigit, children(self.url)), key=int, default=None)

    def read(self) -> bytes | None:
        self._seen, content = self._current()
        return content

    def replace(self, content: bytes) -> bool:
        """Writes `content`. Returns False if the object changed since we last read or wrote it."""
        TRAFFIC.add({"bytes_written": len(content)})
        put = client.put_if if is_s3(self.url) else self._put_next
        if (tag := put(self.url, content, self._seen)) is None:
            tag, current = self._current()
            if current != content:  # If equal, our write arrived and its answer was lost.
                return False
        self._seen = tag
        return True

    def _current(self) -> tuple[str | None, bytes | None]:
        """The tag is never newer than the content, so at worst a replacement is refused."""
        while (tag := self.tag()) is not None:
            content = read(self.url if is_s3(self.url) else self.url / tag)
            if content is not None or self.tag() == tag:
                return tag, content
        return None, None

    def _put_next(self, url: str, content: bytes, tag: str | None) -> str | None:
        number = str(int(tag or 0) + 1)
        if not create(self.url / number, content):
            return None
        if self.tag() != number:  # Someone far behind can create one that was used and removed.
            remove([self.url / number])
            return None
        remove([self.url / tag] if tag else [])
        return number


def create(url: Url, content: bytes) -> bool:
    """Creates an object. Returns False if it already exists with other content.

    Equal content counts as a retry of the same write, so each writer's content must differ.
    """
    if is_s3(url):
        return client.put_if(url, content, None) is not None or read(url) == content
    filesystem, path = locate(url)

    def attempt() -> bool:
        try:
            filesystem.pipe_file(path, content, mode="create")
        except FileExistsError:
            return read(url) == content
        return True

    return retried(url, attempt, "written")


def require_conditional_writes(folder: Url) -> None:
    """Tries conditional writes out, since some stores accept a condition and then ignore it."""
    from fsspec import AbstractFileSystem

    filesystem, probe = locate(folder)[0], folder / f".probe-{uuid.uuid4().hex}"
    # fsspec's own way to create a file looks first and then writes.
    if not filesystem.async_impl and type(filesystem).pipe_file is AbstractFileSystem.pipe_file:
        raise client.no_conditional_writes(folder)
    has_them = create(probe, b"first")
    try:
        has_them = has_them and not create(probe, b"second")
        if has_them and is_s3(folder):
            has_them = client.put_if(probe, b"third", "0" * 32) is None
    finally:
        remove([probe])
    if not has_them:
        raise client.no_conditional_writes(folder)
