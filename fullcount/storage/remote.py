"""Objects behind a URL, through fsspec: finding them, and fetching ranges of them."""

import glob
import re
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, TypeVar
from urllib.parse import urlsplit

from fullcount.errors import InputError
from fullcount.storage.paths import has_password

Result = TypeVar("Result")

# What stores call the mark that changes with the content, best first.
_MARKS = ("ETag", "etag", "generation", "Content-MD5", "Last-Modified", "mtime", "created")
# Seconds before each further attempt. Clients retry what they know to be passing, too.
_PAUSES = (0.2, 1.0, 4.0)


class RemoteFile(str):
    """A URL that keeps what the listing said, so that a worker reads that version or fails."""

    size: int
    mark: str | None

    @property
    def version(self) -> str:
        """Never the same twice if the store gives nothing to tell a change by."""
        return f"{self.size}:{self.mark or uuid.uuid4().hex}"

    def fetch(self, start: int, end: int) -> bytes:
        """Exactly these bytes, of the listed version."""
        filesystem, path = _locate(self)

        def attempt() -> bytes:
            try:
                content = filesystem.cat_file(path, start=start, end=end)
            finally:  # Afterwards, so that no change can slip in between the check and the read.
                now = _described(self, filesystem.info(path))
                if (now.size, now.mark) != (self.size, self.mark):
                    raise changed(self)
            if len(content) > end - start:
                raise InputError(f"{self}: the server does not send byte ranges. Copy the file.")
            if len(content) < end - start:
                raise OSError(f"got {len(content):,} of {end - start:,} bytes at byte {start:,}")
            return content

        try:
            return _retried(self, attempt)
        except FileNotFoundError:
            raise changed(self) from None


def changed(path: str) -> InputError:
    return InputError(f"{path} changed while it was read. Run again once it is complete.")


def remote_file(url: str) -> RemoteFile:
    """Asks the store only about a URL that did not come from a listing."""
    if isinstance(url, RemoteFile):
        return url
    info = _info(url)
    if info is None or info["type"] == "directory":
        raise InputError(f"{url}: no such object. Check the URL.")
    return _described(url, info)


def find_objects(url: str) -> Iterator[tuple[RemoteFile, list[str]]]:
    """The objects that a name, prefix or glob covers, in the order a local folder would give.

    With each come the names on its path that `url` does not spell out.
    """
    filesystem, root = _locate(url)
    info = _info(url)
    if info is not None and info["type"] != "directory" and info["size"] != 0:
        yield _described(url, info), []
        return
    if info is not None:
        matches = {root: {"type": "directory"}}  # An empty object may stand for a prefix.
    elif glob.has_magic(root) and not url.startswith("http"):
        matches = _retried(url, lambda: _or_nothing(filesystem.glob, root))
        url, root = before_wildcards(url), before_wildcards(root)
    else:
        return
    for match in sorted(matches):
        found = {match: matches[match]}
        if matches[match]["type"] == "directory":
            found = _retried(url, lambda folder=match: _or_nothing(filesystem.find, folder))  # type: ignore[misc]
        for name in sorted(found, key=lambda name: name.split("/")):
            # Consoles make an empty object that ends in a slash to show a folder.
            if found[name]["size"] or not name.endswith("/"):
                # Listed names lack the host, or as in abfss:// have it in another place.
                below = name.lstrip("/").removeprefix(root.strip("/")).lstrip("/")
                own = f"{url.removesuffix('/')}/{below}" if below else url
                yield _described(own, found[name]), list(filter(None, below.split("/")))


def before_wildcards(pattern: str) -> str:
    return re.sub(r"(^|/)[^/]*[*?\[].*", "", pattern)


def has_match(pattern: str) -> bool:
    """For wildcards in its last name only. False also where the store does not let us look."""
    filesystem, path = _locate(pattern)

    def look() -> bool:  # A glob takes several requests, even where there is nothing.
        return filesystem.isdir(path.rpartition("/")[0]) and bool(filesystem.glob(path))

    with suppress(InputError, FileNotFoundError):
        return _retried(pattern, look)
    return False


def _locate(url: str) -> tuple[Any, str]:
    import fsspec

    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise InputError(f"The input's URL is not valid: {error}. Check it.") from None
    if has_password(url):
        raise InputError(
            f"The URL on {parts.hostname} holds a password, which the ledger would record. Take it "
            "out, and give it in fsspec's configuration."
        )
    try:
        if parts.scheme in ("http", "https"):
            from fullcount.storage.http import StoredBytes

            return StoredBytes(), str(url)
        return fsspec.core.url_to_fs(str(url), **_as_stored(parts.scheme), use_listings_cache=False)
    except Exception as error:  # Some filesystems connect here.
        remedy = "A URL needs a scheme that fsspec knows, and that scheme's package"
        if parts.scheme == "s3" and isinstance(error, ImportError):
            remedy = "It comes with fullcount's `s3` extra"
        raise InputError(f"{url}: {str(error).rstrip('.')}. {remedy}.") from None


def _as_stored(scheme: str) -> dict[str, Any]:
    """Cloud Storage inflates an object with `Content-Encoding: gzip`, and then ignores ranges."""
    if scheme not in ("gs", "gcs"):
        return {}
    return {"session_kwargs": {"auto_decompress": False, "headers": {"Accept-Encoding": "gzip"}}}


def _info(url: str) -> Mapping[str, Any] | None:
    filesystem, path = _locate(url)
    try:
        return _retried(url, lambda: filesystem.info(path))
    except FileNotFoundError:
        return None


def _or_nothing(search: Callable[..., dict[str, Any]], path: str) -> dict[str, Any]:
    try:
        return search(path, detail=True)
    except FileNotFoundError:
        return {}


def _described(url: str, info: Mapping[str, Any]) -> RemoteFile:
    if info["size"] is None:
        raise InputError(f"{url}: the server does not give its size. Copy the file.")
    mark = next((info[key] for key in _MARKS if info.get(key)), None)
    mark = mark.timestamp() if isinstance(mark, datetime) else mark
    file = RemoteFile(url)
    file.size, file.mark = info["size"], None if mark is None else str(mark).strip('"')
    return file


def _retried(url: str, request: Callable[[], Result]) -> Result:
    pauses = iter(_PAUSES)
    while True:
        try:
            return request()
        except (InputError, FileNotFoundError):
            raise
        except Exception as error:  # Every store's client has exceptions of its own.
            refused = isinstance(error, PermissionError) or "Credential" in type(error).__name__
            if refused or (pause := next(pauses, None)) is None:
                remedy = "Check the credentials" if refused else "Check the store, and run again"
                cause = str(error).partition("\n")[0][:200].rstrip(". ") or type(error).__name__
                raise InputError(f"{url} cannot be read: {cause}. {remedy}.") from None
            time.sleep(pause)
