"""XXH3-128 digests. A file's is computed as it is written or first read, and then remembered."""

import io
import json
import os
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from fullcount.errors import LedgerError
from fullcount.storage.files import atomic_path
from fullcount.storage.paths import StrPath, is_remote
from fullcount.storage.remote import remote_file

_MEMO_VERSION = 1
_READ_BYTES = 2**18
# A file changed twice within one tick of the file system's clock keeps its times.
_COARSEST_TICK_NS = 2 * 10**9

# By path: the file's state, and last its digest.
_known: dict[str, list[Any]] = {}

_new_digest = xxhash.xxh3_128


def digest_of(value: Any) -> str:
    """The digest of any value that JSON can hold."""
    return _new_digest(json.dumps(value, sort_keys=True).encode()).hexdigest()


class DigestingFile(io.BufferedWriter):
    """A new file that digests what is written to it."""

    def __init__(self, path: StrPath) -> None:
        super().__init__(io.FileIO(path, "w"))
        self.digest = _new_digest()

    def write(self, data: Any) -> int:
        self.digest.update(data)
        return super().write(data)


def file_state(path: str) -> list[int | str]:
    """Changes whenever the content does: no tool can set a file's change time back."""
    if is_remote(path):
        return [remote_file(path).version]
    status = os.stat(path)
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def local_states(paths: Iterable[str]) -> dict[str, list[int | str]]:
    """An object in a store needs none, since every read of it checks its version."""
    return {path: file_state(path) for path in paths if not is_remote(path)}


def check_unchanged(states: Mapping[str, list[int | str]]) -> None:
    for path, state in states.items():
        if not os.path.isfile(path) or file_state(path) != state:
            raise LedgerError(f"{path} changed while it was read. Run again once it is complete.")


def file_digest(path: str) -> str:
    state, now = file_state(path), time.time_ns()
    if is_remote(path):
        return digest_of(state)
    if (known := _known.get(path)) and known[:-1] == state:
        return known[-1]
    content, block = _new_digest(), memoryview(bytearray(min(_READ_BYTES, int(state[1]) + 1)))
    with open(path, "rb", buffering=0) as file:
        while size := file.readinto(block):
            content.update(block[:size])
    if now - int(state[-1]) > _COARSEST_TICK_NS:
        _known[path] = [*state, content.hexdigest()]
    return content.hexdigest()


def file_digests(paths: Iterable[StrPath]) -> dict[str, str]:
    names = [os.fspath(path) for path in paths]
    # On small files, threads would only take turns at the GIL.
    slow = [name for name in names if is_remote(name) or os.path.getsize(name) > _READ_BYTES]
    with ThreadPoolExecutor() as pool:
        started = {name: pool.submit(file_digest, name) for name in slow}
        return {
            name: started[name].result() if name in started else file_digest(name) for name in names
        }


def folder_digests(folder: StrPath) -> dict[str, str]:
    """Each file's digest, by its path within the folder."""
    if os.path.isfile(folder):
        return {".": file_digest(os.fspath(folder))}
    files = sorted(path for path in Path(folder).absolute().rglob("*") if path.is_file())
    return {os.path.relpath(path, folder): digest for path, digest in file_digests(files).items()}


def file_crc32(path: StrPath, crc: int = 0) -> int:
    """The checksum that version 1 of some stored formats uses."""
    with open(path, "rb") as file:
        while block := file.read(_READ_BYTES):
            crc = zlib.crc32(block, crc)
    return crc


def remember(folder: StrPath, digests: Mapping[str, str]) -> None:
    """Records the digests of files that we have just written, by their paths within `folder`."""
    for name, digest in digests.items():
        with suppress(FileNotFoundError):  # It is only in a store.
            path = str(Path(folder, name).absolute())
            _known[path] = [*file_state(path), digest]


@contextmanager
def remembered_in(memo: Path) -> Iterator[None]:
    """Keeps the known digests in the file `memo`, for other processes and later runs."""
    stored = {}
    with suppress(OSError, ValueError, KeyError, TypeError):  # Losing it costs only time.
        if (content := json.loads(memo.read_text()))["version"] == _MEMO_VERSION:
            stored = dict(content["files"])
    _known.clear()
    _known.update(stored)
    try:
        yield
    finally:
        if stored != _known:
            files = {path: known for path, known in _known.copy().items() if os.path.exists(path)}
            with suppress(OSError), atomic_path(memo) as path:
                path.write_text(json.dumps({"version": _MEMO_VERSION, "files": files}))
