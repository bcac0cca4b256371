"""Digests of files' content, remembered so that an untouched file is read once."""

import json
import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from fullcount.engine import machine
from fullcount.engine.storage import StrPath, atomic_path

_VERSION = 1
_READ_BYTES = 2**20
# A file changed twice within one tick of the file system's clock keeps its times.
_COARSEST_TICK_NS = 2 * 10**9


def digest_of(value: Any) -> str:
    """Of anything that JSON can hold."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def file_state(path: str) -> list[int | str]:
    """Changes whenever the content does: no tool can set a file's change time back."""
    if "://" in path:
        from fullcount.formats.files import remote_version

        return [remote_version(path)]
    found = os.stat(path)
    return [found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns]


class Digests:
    """Digests files, with a memory in the file `memo` if one is given."""

    def __init__(self, memo: Path | None = None) -> None:
        self._memo = memo
        self._known: dict[str, list[Any]] = {}
        with suppress(OSError, ValueError, KeyError, TypeError):  # Losing it costs only time.
            if memo and (stored := json.loads(memo.read_text()))["version"] == _VERSION:
                self._known = dict(stored["files"])

    def of_files(self, paths: Iterable[StrPath]) -> dict[str, str]:
        names, known = [os.fspath(path) for path in paths], dict(self._known)
        with ThreadPoolExecutor(machine.usable_cores()) as pool:
            digests = dict(zip(names, pool.map(self._of_file, names), strict=True))
        if self._memo and known != self._known:
            self._save(self._memo)
        return digests

    def of_folder(self, folder: StrPath) -> dict[str, str]:
        """By each file's path within the folder."""
        if os.path.isfile(folder):
            return {".": self.of_files([folder])[os.fspath(folder)]}
        files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        found = self.of_files(files)
        return {os.path.relpath(path, folder): digest for path, digest in found.items()}

    def _of_file(self, path: str) -> str:
        state, now = file_state(path), time.time_ns()
        if "://" in path:
            return digest_of(state)
        if (known := self._known.get(path)) and known[:-1] == state:
            return known[-1]
        content = xxhash.xxh3_128()
        with open(path, "rb", buffering=0) as file:
            while block := file.read(_READ_BYTES):
                content.update(block)
        if now - int(state[-1]) > _COARSEST_TICK_NS:
            self._known[path] = [*state, content.hexdigest()]
        return content.hexdigest()

    def _save(self, memo: Path) -> None:
        files = {path: known for path, known in self._known.items() if os.path.exists(path)}
        with suppress(OSError), atomic_path(memo) as path:
            path.write_text(json.dumps({"version": _VERSION, "files": files}))
