"""A step's earlier results, found by recipe and checked by content before they are reused."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from fullcount.engine.storage import atomic_path, link_or_copy
from fullcount.reuse.digests import Digests
from fullcount.reuse.recipe import Recipe

CACHE_FOLDER = ".cache"
FIRST_RUN = "it has no earlier result"
_VERSION = 1
# Each reuse links the files into new folders, any of which can serve the next.
_COPIES = 4

# By the name of an output: its folder, or the digests of its files.
Folders = Mapping[str, str]
Contents = Mapping[str, Mapping[str, str]]


@dataclass(frozen=True)
class Result:
    """`copies` are newest first. `properties` are each output's, as ML Metadata had them."""

    recipe: Recipe
    contents: Contents
    properties: Mapping[str, Any]
    copies: Sequence[Folders] = ()


@dataclass(frozen=True)
class Lookup:
    """`result` is None if the step has to run. Otherwise its first copy is intact."""

    reason: str
    result: Result | None = None


def digests_under(root: Path) -> Digests:
    return Digests(root / CACHE_FOLDER / "digests.json")


class Results:
    """One step's entries under a pipeline root. They point at artifacts, and hold no data."""

    def __init__(self, root: Path, step: str) -> None:
        self._root = root
        self._folder = root / CACHE_FOLDER / step

    def look_up(self, recipe: Recipe, digests: Digests) -> Lookup:
        if (result := _read(self._folder / f"{recipe.key}.json")) is None:
            entries = sorted(self._folder.glob("[!.]*.json"), key=os.path.getmtime, reverse=True)
            latest = next(filter(None, map(_read, entries)), None)
            return Lookup(recipe.changes_since(latest.recipe) if latest else FIRST_RUN)
        faults = []
        for number, copy in enumerate(result.copies):
            if (fault := self._first_fault(copy, result.contents, digests)) is None:
                return Lookup("nothing changed", replace(result, copies=result.copies[number:]))
            faults.append(fault)
        return Lookup(faults[0])

    def restore(self, result: Result, folders: Folders) -> None:
        for name, folder in folders.items():
            source = self._root / result.copies[0][name]
            shutil.copytree(source, folder, copy_function=link_or_copy, dirs_exist_ok=True)

    def store(self, result: Result, folders: Folders) -> None:
        """Paths are kept relative, so that a copied root does not lean on the original."""
        copy = {name: os.path.relpath(folder, self._root) for name, folder in folders.items()}
        stored = asdict(replace(result, copies=[copy, *result.copies][:_COPIES]))
        with atomic_path(self._folder / f"{result.recipe.key}.json") as path:
            path.write_text(json.dumps({"version": _VERSION, **stored}))

    def _first_fault(self, copy: Folders, contents: Contents, digests: Digests) -> str | None:
        for name, written in contents.items():
            folder = self._root / copy[name]
            if not folder.exists():
                return f"its output {folder} is missing"
            found = digests.of_folder(folder)
            for file in {**written, **found}:
                if found.get(file) != written.get(file):
                    fault = "was altered" if file in written else "was added"
                    return f"its output {folder / file} {fault if file in found else 'is missing'}"
        return None


def forget_removed(root: Path) -> None:
    """Deletes the entries that have no copy left."""
    for path in (root / CACHE_FOLDER).glob("*/*.json"):
        copies = result.copies if (result := _read(path)) else ()
        if not any(all((root / folder).exists() for folder in c.values()) for c in copies):
            path.unlink()


def _read(path: Path) -> Result | None:
    """None if it is absent, damaged or another release's: the step then simply runs."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(path.read_text())
        if stored.pop("version") == _VERSION:
            return Result(**{**stored, "recipe": Recipe(**stored["recipe"])})
    return None
