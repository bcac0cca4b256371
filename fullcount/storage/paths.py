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


class Url(str):
    """The URL of a folder or file in an object store, with the few methods of Path that we need."""

    def __truediv__(self, name: StrPath) -> "Url":
        return Url(f"{self}/{os.fspath(name)}")

    @property
    def parent(self) -> "Url":
        return self if self.count("/") == 2 else Url(self.rpartition("/")[0])

    @property
    def name(self) -> str:
        return self.rpartition("/")[2]

    def absolute(self) -> "Url":
        return self

    def is_relative_to(self, other: StrPath) -> bool:
        return f"{self}/".startswith(f"{str(other).rstrip('/')}/")


Location = Path | Url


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


def output_location(path: StrPath) -> Location:
    """Checks where a user asks us to write, and returns it as a Path or Url."""
    name = os.fspath(path)
    if isinstance(path, Path) and re.match(r"[A-Za-z][\w+.-]+:/", name):
        raise InputError(f"{name}: a Path cannot hold a URL. Give the URL as text.")
    if not is_remote(name):
        return Path(local_path(name) if scheme_of(name) else name)
    if has_password(name) or "?" in name:  # The message must not show the URL.
        raise InputError("the URL holds a password or a query, which would be recorded. Remove it.")
    if scheme_of(name) in ("http", "https"):
        raise InputError(f"{name}: a web server cannot be written to. Name a folder, or s3://.")
    parts = name.rstrip("/").partition("://")[2].split("/")
    if {"", ".", ".."} & set(parts) or re.search(r"[*#\[]", name):
        raise InputError(f"{name}: the URL has an empty part, `.`, `..`, or *, [ or #. Rename it.")
    return Url(name.rstrip("/"))


def output_path(path: StrPath) -> Path:
    """Checks an output that can only be a local file."""
    if isinstance(location := output_location(path), Url):
        raise InputError(f"{location}: this cannot be written to a URL. Name a local path.")
    return location


def location_of(name: StrPath) -> Location:
    """A Path or Url for a name that we recorded or only read, and so need not check."""
    return Url(str(name).rstrip("/")) if is_remote(name) else Path(name)
