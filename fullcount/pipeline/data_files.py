"""Finds the data files that a user's module reads, so that the cache notices an edit to one.

Python reports each file that it opens. Native code, such as TensorFlow's or Arrow's, reports
nothing, so a file also counts if the module's source or settings spell out its name.
"""

import ast
import functools
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

from fullcount.engine.user_modules import is_local
from fullcount.storage.digests import digest_of, file_digest, file_state

# Python's audit events whose first argument is a path to read.
_EVENTS = {"open", "os.listdir", "os.scandir", "sqlite3.connect"}
_WRITING = os.O_WRONLY | os.O_RDWR
_NOT_FILES = ("/dev/", "/proc/", "/sys/")
_OUR_FOLDER = f"{Path(__file__).parents[1]}/"
_FILE_NAME = re.compile(r"[^\n]{0,500}[^\s./]\.[A-Za-z]\w{0,9}")
# Stands before a path that is relative to the module's folder, which may move.
_MODULE_FOLDER = "<module>"
_ABSENT, _UNSTEADY = "absent", "changed while it was read"


@dataclass(eq=False)
class DataFiles:
    """The files that the code in `folder` has read, each with its state when it was first seen."""

    folder: Path
    _states: dict[str, Any] = field(default_factory=dict)
    _written: set[str] = field(default_factory=set)

    def note(self, path: str, is_written: bool = False) -> None:
        if is_written:
            self._written.add(os.path.abspath(path))
        elif path not in self._states:
            self._states[path] = _state(path)

    def digests(self, besides: Collection[str]) -> dict[str, str]:
        """By name. Leaves out scratch files, libraries' own, and all that is in `besides`."""
        others = (*_NOT_FILES, *(f"{os.path.realpath(path)}/" for path in besides))
        digests = {}
        for path, state in self._states.items():
            real, now = Path(path).resolve(), _state(path)
            is_scratch = os.path.abspath(path) in self._written or (state and not now)
            if is_local(real) and not (is_scratch or f"{real}/".startswith(others)):
                portable = os.path.join(_MODULE_FOLDER, os.path.relpath(path, self.folder))
                name = portable if os.path.isabs(path) else path
                digests[name] = _digest(path) if now == state else _UNSTEADY
        return digests


_watchers: list[DataFiles] = []


@contextmanager
def watched(files: DataFiles) -> Iterator[None]:
    """Notes each file that the user's code opens, itself or through a library."""
    _install_hook()
    _watchers.append(files)
    try:
        yield
    finally:
        _watchers.remove(files)


def current_digests(names: Iterable[str], folder: Path) -> dict[str, str]:
    """For names from `DataFiles.digests`, with the module now in `folder`."""
    return {name: _digest(name.replace(_MODULE_FOLDER, str(folder), 1)) for name in names}


def named_files(code: Iterable[str], settings: Any, folder: Path) -> list[str]:
    """The files that strings in the code or its settings may name, whether or not they exist."""
    found = {*_strings_in(settings), *(text for file in code for text in _literals(file))}
    strings = sorted(text for text in found if text.strip("/") and "://" not in text)
    folders = [str(folder), ""]
    places = [os.path.join(above, text) for above in folders for text in strings]
    nested = (
        os.path.join(place, text) for place in filter(os.path.isdir, places) for text in strings
    )
    likely = (place for place in places if _FILE_NAME.fullmatch(place) or os.path.isfile(place))
    return list(dict.fromkeys([*likely, *filter(os.path.isfile, nested)]))


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str | Path):
        yield os.path.expanduser(value)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings_in(item)


def _literals(file: str) -> Iterator[str]:
    with suppress(OSError, SyntaxError, ValueError):  # Loading the module reports it.
        for node in ast.walk(ast.parse(Path(file).read_bytes())):
            if isinstance(node, ast.Constant) and str(node.value).isprintable():
                for text in _strings_in(node.value):
                    yield from (text, text.lstrip("/"))  # As in f"{HERE}/words.txt".


def _state(path: str) -> Any:
    """None if it is absent."""
    with suppress(OSError, ValueError):
        return _digest(path) if os.path.isdir(path) else file_state(path)
    return None


def _digest(path: str) -> str:
    """Of a file's content, or of the names in a folder."""
    with suppress(OSError):
        if os.path.isdir(path):
            return digest_of(sorted(set(os.listdir(path)) - {"__pycache__"}))
        if os.path.isfile(path):
            return file_digest(os.path.abspath(path))
    return _ABSENT


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_on_event)  # It cannot be removed, so there is one for the process.


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not (_watchers and event in _EVENTS and isinstance(arguments[0], str | bytes | os.PathLike)):
        return
    is_written = event == "open" and bool(arguments[2] & _WRITING)
    if is_written or _is_for_the_user(sys._getframe().f_back):  # noqa: SLF001
        for files in _watchers:
            files.note(os.fsdecode(arguments[0]), is_written)


def _is_for_the_user(frame: FrameType | None) -> bool:
    """Whether the nearest caller that is no library is neither our code nor an import."""
    while frame is not None:
        if (file := frame.f_code.co_filename).startswith((_OUR_FOLDER, "<frozen importlib")):
            return False
        if _is_users_code(file):
            return True
        frame = frame.f_back
    return False


@functools.cache
def _is_users_code(file: str) -> bool:
    return not file.startswith("<") and is_local(Path(file).resolve())
