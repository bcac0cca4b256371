"""Talks to object stores through fsspec, with retries and a count of requests.

It also makes the S3 calls that fsspec lacks: conditional writes, checked deletes, and aborting
uploads.
"""

import errno
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

from fullcount.credentials import redacted
from fullcount.errors import InputError
from fullcount.imports import require_extra
from fullcount.storage.paths import has_password, scheme_of

Item = TypeVar("Item")
Result = TypeVar("Result")

# The size of botocore's pool of connections.
_CONCURRENT_REQUESTS = 10
COUNTED = ("requests", "bytes_read", "bytes_written")
# Seconds before each further attempt. The stores' clients make some retries themselves, too.
_PAUSES = (0.2, 1.0, 4.0)
# s3fs makes the parts larger where a file would have over 10,000 of them.
UPLOAD_SETTINGS = {"chunksize": 8 * 2**20, "max_concurrency": 2}
_KEYS_IN_A_DELETE = 1000
# A download that fails so is the fault of this machine's disk, and not of the store.
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class AccessDenied(InputError):
    """The store refused the request, so asking again would not help."""


class StoreUnavailable(InputError):
    """Requests kept failing, although they may succeed later or from another machine."""


class _Traffic:
    """Counts this process's requests and bytes. A worker reports its counts with each receipt."""

    def __init__(self) -> None:
        self._counts, self._lock = Counter[str](), threading.Lock()

    def add(self, counts: Mapping[str, int]) -> None:
        with self._lock:
            self._counts.update(counts)

    def take(self) -> Counter[str]:
        with self._lock:
            taken, self._counts = self._counts, Counter()
        return taken


TRAFFIC = _Traffic()


def is_s3(url: str) -> bool:
    return scheme_of(url) in ("s3", "s3a")


def locate(url: str) -> tuple[Any, str]:
    """Returns the fsspec file system for `url`, and the path within it."""
    import fsspec

    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise InputError(f"A URL is not valid: {error}. Check it.") from None
    if has_password(url):
        raise InputError(
            f"The URL on {parts.hostname} holds a password. Take it out, and "
            "give it in fsspec's configuration."
        )
    try:
        if parts.scheme in ("http", "https"):
            from fullcount.storage.http import RawHttpFileSystem

            return RawHttpFileSystem(), str(url)
        settings = _no_decompression(parts.scheme)
        filesystem, path = fsspec.core.url_to_fs(str(url), **settings, use_listings_cache=False)
        if is_s3(url):  # Only botocore sees each page, part and retry.
            filesystem.s3.meta.events.register("before-send.s3", _count_request, __name__)
        return filesystem, path
    except Exception as error:  # Some filesystems connect here.
        remedy = "A URL needs a scheme that fsspec knows, and that scheme's package"
        if is_s3(url):
            require_extra("s3", url)
            remedy = "Check its settings"
        raise InputError(f"{url}: {str(error).rstrip('.')}. {remedy}.") from None


def _count_request(**_: Any) -> None:
    TRAFFIC.add({"requests": 1})


def _no_decompression(scheme: str) -> dict[str, Any]:
    """Cloud Storage inflates an object with `Content-Encoding: gzip`, and then ignores ranges."""
    if scheme not in ("gs", "gcs"):
        return {}
    return {"session_kwargs": {"auto_decompress": False, "headers": {"Accept-Encoding": "gzip"}}}


def retried(url: str, request: Callable[[], Result], verb: str = "read") -> Result:
    """Calls `request`, and retries it after a failure that may be temporary.

    Reading a missing object raises FileNotFoundError. Any other failure becomes an InputError.
    """
    pauses = iter(_PAUSES)
    while True:
        TRAFFIC.add({"requests": not is_s3(url)})
        try:
            return request()
        except InputError:
            raise
        except Exception as error:  # Every store's client has exceptions of its own.
            is_local = getattr(error, "errno", None) in NO_ROOM
            if verb == "read" and (is_local or isinstance(error, FileNotFoundError)):
                raise
            cause = (
                redacted(str(error)).partition("\n")[0][:200].rstrip(". ") or type(error).__name__
            )
            failure = f"{url} cannot be {verb}: {cause}"
            if _is_denial(error):
                raise AccessDenied(f"{failure}. Check the credentials.") from None
            if (pause := next(pauses, None)) is None:
                raise StoreUnavailable(f"{failure}. Check the store, and run again.") from None
            time.sleep(pause)


def _is_denial(error: Exception) -> bool:
    """As s3fs, botocore, Azure's client and gcsfs say it."""
    return (
        isinstance(error, PermissionError)
        or "Credential" in type(error).__name__
        or getattr(error, "status_code", None) in (401, 403)
        or str(error).startswith("Forbidden")
    )


def concurrently(
    request: Callable[[Item], Result], items: Iterable[Item], at_once: int = _CONCURRENT_REQUESTS
) -> list[Result]:
    """`map` on threads, for calls that mostly wait."""
    if len(items := list(items)) < 2:
        return list(map(request, items))
    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(request, items))


def no_conditional_writes(url: str) -> InputError:
    return InputError(
        f"{url}: the store has no conditional writes, without which two runs could damage each "
        "other. Use a store that has them, or a mounted folder."
    )


def get(url: str) -> bytes:
    """Reads a whole S3 object as a range, since s3fs would otherwise ask for its size first."""
    filesystem, path = locate(url)
    try:
        return filesystem.cat_file(path, start=0)
    except OSError as error:
        if _status_and_code(error)[0] != 416:  # An empty object has no byte 0.
            raise
    return b""


def put_if(url: str, content: bytes, tag: str | None) -> str | None:
    """Writes only over the object with this ETag or, with None, over nothing.

    Returns the new ETag, or None if the store said that the condition does not hold.
    """
    condition = {"IfMatch": f'"{tag}"'} if tag else {"IfNoneMatch": "*"}

    def attempt() -> str | None:
        try:
            answer = _call(url, "put_object", Key=_key(url), Body=content, **condition)
        except OSError as error:
            status, code = _status_and_code(error)
            if status == 412 or code == "NoSuchKey":
                return None
            if status == 501:
                raise no_conditional_writes(url) from None
            if code == "NoSuchBucket":
                raise InputError(f"{url}: there is no such bucket. Create it first.") from None
            raise  # 409 means that another write is under way, and is tried again like a 5xx.
        return answer["ETag"].strip('"')

    return retried(url, attempt, "written")


def delete(urls: Sequence[str]) -> None:
    """Deletes S3 objects. Unlike s3fs, it raises an error for a key that was not deleted."""

    def attempt(batch: Sequence[str]) -> None:
        request = {"Objects": [{"Key": _key(url)} for url in batch], "Quiet": True}
        for failure in _call(batch[0], "delete_objects", Delete=request).get("Errors", ()):
            kind = PermissionError if failure["Code"] == "AccessDenied" else OSError
            raise kind(f"{failure['Code']} for {failure['Key']}")

    for start in range(0, len(urls), _KEYS_IN_A_DELETE):
        retried(urls[start], partial(attempt, urls[start : start + _KEYS_IN_A_DELETE]), "removed")


def abort_uploads(folder: str, older_than: float) -> int:
    """Aborts unfinished uploads older than `older_than` seconds, and returns their number."""
    stale = [
        upload
        for upload in _uploads(folder)
        if not older_than or time.time() - _started_at(upload) > older_than
    ]

    def attempt(upload: Any) -> None:
        try:
            _call(folder, "abort_multipart_upload", Key=upload["Key"], UploadId=upload["UploadId"])
        except FileNotFoundError:  # An earlier attempt worked, but its answer was lost.
            return

    for upload in stale:
        retried(folder, partial(attempt, upload), "cleaned")
    return len(stale)


def _started_at(upload: Any) -> float:
    return upload["Initiated"].timestamp() if "Initiated" in upload else time.time()


def _uploads(folder: str) -> Iterator[Any]:
    request = {"Prefix": f"{_key(folder)}/".lstrip("/")}
    while True:
        page = retried(folder, partial(_call, folder, "list_multipart_uploads", **request))
        yield from (
            upload
            for upload in page.get("Uploads", ())
            if upload["Key"].startswith(request["Prefix"])
        )
        if not page.get("IsTruncated"):
            return
        request |= {key: page.get(f"Next{key}", "") for key in ("KeyMarker", "UploadIdMarker")}


def _key(url: str) -> str:
    return "".join(url.split("/", 3)[3:])


def _call(url: str, method: str, **request: Any) -> Any:
    return locate(url)[0].call_s3(method, Bucket=url.split("/")[2], **request)


def _status_and_code(error: OSError) -> tuple[int | None, str | None]:
    """The HTTP status and S3 error code behind an error from s3fs."""
    answer = getattr(error.__cause__, "response", None) or {}
    status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return status, answer.get("Error", {}).get("Code")
