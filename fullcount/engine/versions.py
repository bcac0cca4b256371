"""The versions of the code that decides a result."""

import functools
import importlib.metadata
import platform
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import fullcount
from fullcount.errors import InputError
from fullcount.storage.digests import digest_of, file_digests

_LIBRARIES = (
    *("tfx", "tensorflow", "tensorflow-data-validation", "tensorflow-transform"),
    *("xgboost", "xgboost-cpu", "pyarrow", "duckdb", "numpy"),
)


@functools.cache
def library_versions() -> dict[str, str]:
    """Our own version includes our source, which in a checkout changes under one number."""
    sources = file_digests(sorted(Path(__file__).parents[1].rglob("*.py")))
    versions = {
        "fullcount": f"{fullcount.__version__}+{digest_of(list(sources.values()))[:8]}",
        "python": platform.python_version(),
    }
    for name in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def require_versions(of_command: Mapping[str, str]) -> None:
    """Refuses to work on a worker whose results could differ from the command's own.

    A library that only one side has cannot change a result, and nor can Python's patch level.
    """
    here, there = (
        {**versions, "python": versions["python"].rpartition(".")[0]}
        for versions in (library_versions(), of_command)
    )
    if differing := [name for name in here if here[name] != there.get(name, here[name])]:
        found = ", ".join(f"{name} {here[name]} instead of {there[name]}" for name in differing)
        raise InputError(f"It has {found}. Install the command's versions on every worker.")
