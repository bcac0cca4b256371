"""Remote input files, through fsspec: listing them, and reading them in few and large requests.

Every read checks that the object is still the version that was listed.
"""

import copy
import fnmatch
import glob
import io
import os
import re
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any

from cachetools import LRUCache

from fullcount.credentials import redacted
from fullcount.errors import InputError
from fullcount.storage.client import TRAFFIC, AccessDenied, locate, retried

# The stores' names for an ETag or its nearest equivalent, best first.
_MARKS = ("ETag", "etag", "generation", "Content-MD5", "Last-Modified", "mtime", "created")
_BLOCK_BYTES = 2**18
# 4 MiB takes longer to send than a request takes to answer, and wastes little at a unit's end.
_BLOCKS_AHEAD = 16
# Parquet reads its columns in turn, and comes back to the block that each one stopped in.
_KEPT_BLOCKS = 96
# Planning looks at the start of every file several times, so the first blocks are shared.
_first_blocks: LRUCache[tuple[str, str], bytes] = LRUCache(32 * 2**20, getsizeof=len)
_first_blocks_lock = threading.Lock()


class RemoteFile(str):
    """A URL with the size and ETag (`mark`) from its listing. Reading another version fails.

    As text it has no token, since it names the file in every record. Requests go to `address`.
    """

    address: str
    size: int
    mark: str | None
    # Our own objects are written once, and need no check after each read.
    may_change = True
    # A local file with this version's content, until the step that downloaded it ends.
    copy = ""

    @property
    def has_copy(self) -> bool:
        return os.path.exists(self.copy)

    @property
    def version(self) -> str:
        """Changes with the content. It is random if the store gives no ETag or time."""
        return f"{self.size}:{self.mark or uuid.uuid4().hex}"

    def fetch(self, start: int, end: int) -> bytes:
        """Reads exactly these bytes of the listed version."""
        filesystem, path = locate(self.address)

        def attempt() -> bytes:
            try:
                content = filesystem.cat_file(path, start=start, end=end)
            finally:  # Afterwards, so that no change can slip in between the check and the read.
                self._require_unchanged()
            if len(content) > end - start:
                raise InputError(f"{self}: the server does not send byte ranges. Copy the file.")
            if len(content) < end - start:
                raise OSError(f"got {len(content):,} of {end - start:,} bytes at byte {start:,}")
            TRAFFIC.add({"bytes_read": len(content)})
            return content

        return retried(self, attempt)

    @contextmanager
    def checked_at_the_end(self) -> Iterator["RemoteFile"]:
        """Gives the same file, for many reads that count only if the whole block succeeds."""
        unchecked = copy.copy(self)
        unchecked.may_change = False
        try:
            yield unchecked
        except (InputError, FileNotFoundError):
            retried(self, self._require_unchanged)
            raise
        retried(self, self._require_unchanged)

    def _require_unchanged(self) -> None:
        if not self.may_change:
            return
        filesystem, path = locate(self.address)
        try:
            now = described(self.address, filesystem.info(path))
        except FileNotFoundError:
            raise changed(self) from None
        if (now.size, now.mark) != (self.size, self.mark):
            raise changed(self)


def changed(path: str) -> InputError:
    return InputError(f"{path} changed while it was read. Run again once it is complete.")


def remote_file(url: str) -> RemoteFile:
    """Describes a URL, with a request only if it did not come from a listing."""
    if isinstance(url, RemoteFile):
        return url
    info = _info(url)
    if info is None or info["type"] == "directory":
        raise InputError(f"{url}: no such object. Check the URL.")
    return described(url, info)


def find_objects(url: str) -> Iterator[tuple[RemoteFile, list[str]]]:
    """The objects that a name, prefix or glob covers, in the order a local folder would give.

    With each come the names on its path that `url` does not spell out.
    """
    filesystem, root = locate(url)
    info = _info(url)
    if info is not None and info["type"] != "directory" and info["size"] != 0:
        yield described(url, info), []
        return
    if info is not None:
        matches = {root: {"type": "directory"}}  # An empty object may stand for a prefix.
    elif glob.has_magic(root) and not url.startswith("http"):
        matches = retried(url, lambda: or_nothing(filesystem.glob, root))
        url, root = before_wildcards(url), before_wildcards(root)
    else:
        return
    for match in sorted(matches):
        listed = {match: matches[match]}
        if matches[match]["type"] == "directory":
            listed = retried(url, lambda folder=match: or_nothing(filesystem.find, folder))  # type: ignore[misc]
        for name in sorted(listed, key=lambda name: name.split("/")):
            # Consoles make an empty object that ends in a slash to show a folder.
            if listed[name]["size"] or not name.endswith("/"):
                # Listed names lack the host, or as in abfss:// have it in another place.
                below = name_below(root, name)
                file_url = f"{url.removesuffix('/')}/{below}" if below else url
                yield described(file_url, listed[name]), list(filter(None, below.split("/")))


def name_below(root: str, name: str) -> str:
    return name.lstrip("/").removeprefix(root.strip("/")).lstrip("/")


def before_wildcards(pattern: str) -> str:
    return re.sub(r"(^|/)[^/]*[*?\[].*", "", pattern)


def has_match(folder: str, pattern: str = "") -> bool:
    """Whether a folder exists, with a name that fits any `pattern`. False if we may not look."""
    filesystem, path = locate(folder)

    def look() -> bool:  # fsspec's `isdir` and `glob` take any failure for an absence.
        filesystem.info(path)
        names = filesystem.ls(path, detail=False) if pattern else ()
        return not pattern or bool(fnmatch.filter(map(os.path.basename, names), pattern))

    with suppress(AccessDenied, FileNotFoundError):
        return retried(folder, look)
    return False


def _info(url: str) -> Mapping[str, Any] | None:
    filesystem, path = locate(url)
    try:
        return retried(url, lambda: filesystem.info(path))
    except FileNotFoundError:
        return None


def or_nothing(search: Callable[..., dict[str, Any]], path: str) -> dict[str, Any]:
    try:
        return search(path, detail=True)
    except FileNotFoundError:
        return {}


def described(url: str, info: Mapping[str, Any]) -> RemoteFile:
    if info["size"] is None:
        raise InputError(f"{url}: the server does not give its size. Copy the file.")
    mark = next((info[key] for key in _MARKS if info.get(key)), None)
    mark = mark.timestamp() if isinstance(mark, datetime) else mark
    file = RemoteFile(redacted(url))
    file.address = str(url)
    file.size, file.mark = info["size"], None if mark is None else str(mark).strip('"')
    return file


class RemoteReader(io.RawIOBase):
    """A remote object as a seekable file, with a cache of blocks and growing read-ahead."""

    def __init__(self, file: RemoteFile) -> None:
        self._file, self._key = file, (str(file), file.version)
        self._blocks: LRUCache[int, bytes] = LRUCache(_KEPT_BLOCKS)
        self._position = 0
        self._fetched = range(0)
        with _first_blocks_lock:
            if self._key in _first_blocks:
                self._blocks[0] = _first_blocks[self._key]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = min(self._position + len(buffer), self._file.size)
        if self._position >= end:
            return 0
        number, offset = divmod(self._position, _BLOCK_BYTES)
        if number not in self._blocks:
            self._fetch(number, -(-end // _BLOCK_BYTES) - number)
        piece = memoryview(self._blocks[number])[offset : offset + len(buffer)]
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def _fetch(self, first: int, count: int) -> None:
        if first == self._fetched.stop:  # Reading straight on.
            count = max(count, 2 * len(self._fetched))
        self._fetched = range(first, first + min(count, _BLOCKS_AHEAD))
        end = min(self._fetched.stop * _BLOCK_BYTES, self._file.size)
        content = self._file.fetch(first * _BLOCK_BYTES, end)
        for number, start in enumerate(range(0, len(content), _BLOCK_BYTES), first):
            self._blocks[number] = content[start : start + _BLOCK_BYTES]
        if first == 0:
            with _first_blocks_lock:
                _first_blocks[self._key] = self._blocks[0]
