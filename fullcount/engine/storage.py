"""Scratch folders, and writing files so that a half-written one is never seen."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

StrPath = str | os.PathLike[str]


def temporary_name(path: Path) -> Path:
    """A hidden, unique neighbour of `path`. Unique, since a runner may run a unit twice at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{uuid.uuid4().hex}.{path.name}")


@contextmanager
def atomic_path(path: StrPath) -> Iterator[Path]:
    """Gives a path to write, which becomes `path` only if the block succeeds."""
    temporary = temporary_name(Path(path))
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def work_area(root: StrPath | None, name: str) -> Iterator[Path]:
    """A scratch folder under `<root>/.work`, or under TMPDIR with no root, removed afterwards."""
    parent = None
    if root is not None:
        parent = Path(root, ".work").absolute()
        parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=parent))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
