"""Tells paths from URLs."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote, urlparse

from fullcount.errors import InputError

StrPath = str | os.PathLike[str]
Paths = StrPath | Sequence[StrPath]

_SCHEME = re.compile(r"([A-Za-z][\w+.-]*)://")


def scheme_of(path: object) -> str | None:
    """None for a plain path."""
    match = _SCHEME.match(path) if isinstance(path, str) else None
    return match[1] if match else None


def is_remote(path: object) -> bool:
    return scheme_of(path) not in (None, "file")


def local_path(path: str) -> str:
    """The absolute path that a plain path or a file URL names."""
    if scheme_of(path) == "file":
        return unquote(urlparse(path).path)
    return os.path.abspath(os.path.expanduser(path))


def has_password(path: str) -> bool:
    return bool(scheme_of(path) and re.match(r"[^/]*//[^/]*:[^/]*@", path))


def output_path(path: StrPath) -> Path:
    """Where to write. A URL is refused, also one that `Path` has left with a single slash."""
    name = os.fspath(path)
    if scheme_of(name) == "file":
        return Path(local_path(name))
    if scheme_of(name) or (isinstance(path, Path) and re.match(r"[A-Za-z][\w+.-]+:/", name)):
        raise InputError(f"{name}: results cannot be written to a URL. Name a local path.")
    return Path(name)
