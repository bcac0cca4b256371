"""The cache: what decides a step's result, the earlier results by that key, and why a step ran."""

import json
import operator
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from fullcount.data.manifest import MANIFEST_NAME, read_manifest
from fullcount.engine.unit_entries import FolderEntries, StoredEntries
from fullcount.errors import InputError, listing
from fullcount.pipeline.artifact import Artifact
from fullcount.pipeline.data_files import current_digests
from fullcount.pipeline.step import REFIT, plain_step
from fullcount.storage import locations, objects
from fullcount.storage.digests import digest_of, folder_digests, remember
from fullcount.storage.layout import CACHE_FOLDER, UNITS_FOLDER
from fullcount.storage.mirror import mirrored
from fullcount.storage.objects import StoredFile
from fullcount.storage.paths import Location, Url, location_of

_SHOWN_CHARACTERS = 40
_SHOWN_CHANGES = 4
_PROVENANCE_VERSION = 1
_ENTRY_VERSION = 5
# Custom properties: of a step's main output, and of every output.
PROVENANCE_KEY = "provenance"
DIGEST_KEY = "content_digest"
FIRST_RUN = "it has no earlier result"

# By the name of an output: its folder, or the digests of its files.
Folders = Mapping[str, str]
Contents = Mapping[str, Mapping[str, str]]
IsPublished = Callable[[str, str], bool]


@dataclass(frozen=True)
class CacheKey:
    """All that decides a step's result. `files`, `artifacts` and `code` hold content digests."""

    settings: Mapping[str, Any]
    files: Mapping[str, str]
    artifacts: Mapping[str, str]
    code: Mapping[str, str]
    versions: Mapping[str, str]

    @property
    def digest(self) -> str:
        # The order of the files is the order of the rows.
        return digest_of([asdict(self._without_code_folder()), list(self.files)])

    def _without_code_folder(self) -> "CacheKey":
        """Without the folder of the user's code, which another machine has elsewhere."""
        if not (self.code and (file := self.settings.get("module_file"))):
            return self
        folder = Path(file).resolve().parent
        code = {os.path.relpath(path, folder): digest for path, digest in self.code.items()}
        return replace(self, settings={**self.settings, "module_file": Path(file).name}, code=code)

    @property
    def work_digest(self) -> str:
        """Without the budget: the jobs whose results follow it name that themselves."""
        return replace(self, settings={**self.settings, "memory": None}).digest

    def had_more_memory_than(self, other: "CacheKey") -> bool:
        """Whether it differs only in having had more memory."""
        budgets = (key.settings.get("memory", 0) for key in (self, other))
        return operator.gt(*budgets) and self.work_digest == other.work_digest

    def changes_since(self, earlier: "CacheKey") -> str:
        """What differs, as a clause to follow "because"."""
        changes = [
            *_file_changes("input", self.files, earlier.files),
            *_file_changes("code", self.code, earlier.code),
            *_value_changes(self.settings, earlier.settings),
            *(f"its input `{k}` changed" for k in _differing(self.artifacts, earlier.artifacts)),
            *_value_changes(self.versions, earlier.versions),
        ]
        if len(changes) > _SHOWN_CHANGES:
            changes[_SHOWN_CHANGES:] = [f"{len(changes) - _SHOWN_CHANGES} more"]
        return "; ".join(changes) or "the order of its input files changed"


def _file_changes(noun: str, now: Mapping[str, str], before: Mapping[str, str]) -> Iterator[str]:
    differing = _differing(now, before)
    for verb, paths in [
        ("changed", [path for path in differing if path in now and path in before]),
        ("added", [path for path in differing if path not in before]),
        ("removed", [path for path in differing if path not in now]),
    ]:
        if paths:
            files = "file was" if len(paths) == 1 else "files were"
            yield f"{len(paths):,} {noun} {files} {verb} ({listing(Path(p).name for p in paths)})"


def _value_changes(now: Mapping[str, Any], before: Mapping[str, Any]) -> Iterator[str]:
    for key in _differing(now, before):
        old, new = (json.dumps(side.get(key), ensure_ascii=False) for side in (before, now))
        short = max(len(old), len(new)) <= _SHOWN_CHARACTERS
        yield f"`{key}` went from {old} to {new}" if short else f"`{key}` changed"


def _differing(now: Mapping[str, Any], before: Mapping[str, Any]) -> list[str]:
    # As JSON, since Python takes 1, 1.0 and True for equal.
    return [k for k in {**before, **now} if digest_of(now.get(k)) != digest_of(before.get(k))]


@dataclass(frozen=True)
class Provenance:
    """Why a step ran or was reused. It is not `reusable` if it ran code that is not in its key."""

    cache_key: CacheKey
    cached: bool
    reason: str
    reusable: bool

    def to_json(self) -> str:
        stored = asdict(self)
        key = stored.pop("cache_key")
        return json.dumps({"version": _PROVENANCE_VERSION, "recipe": key, **stored})

    @classmethod
    def from_json(cls, text: str) -> "Provenance":
        stored = json.loads(text)
        if stored.pop("version") > _PROVENANCE_VERSION:
            raise InputError("A later release wrote this run's metadata. Upgrade fullcount.")
        return cls(CacheKey(**stored.pop("recipe")), **stored)


@dataclass(frozen=True)
class Result:
    """What a step wrote.

    Attributes:
        properties: Each output's declared and custom ones.
        data_files: The digests of the files that the user's module read. They belong to the key,
            but only running the module shows which they are.
        folders: They hold its newest copy.
        units: The step's entries for single work units that it was made from.
    """

    cache_key: CacheKey
    contents: Contents
    properties: Mapping[str, Any]
    data_files: Mapping[str, str] = field(default_factory=dict)
    folders: Folders = field(default_factory=dict)
    units: Sequence[str] = ()

    @classmethod
    def of(cls, cache_key: CacheKey, outputs: Mapping[str, Artifact]) -> "Result":
        """What a step has just written."""
        contents = {name: written_contents(artifact) for name, artifact in outputs.items()}
        return cls(
            cache_key, contents, {name: [a.declared, a.custom] for name, a in outputs.items()}
        )

    @property
    def digests(self) -> set[str]:
        return {digest for files in self.contents.values() for digest in files.values()}

    def data_changes(self, module_folder: Path) -> str:
        """How its data files differ now, as a clause to follow "because". Empty if they do not."""
        now = current_digests(self.data_files, module_folder)
        return "; ".join(_file_changes("data", now, self.data_files))


def written_contents(artifact: Artifact) -> dict[str, str]:
    """A manifest has the digests of the files that it lists, which may be only in a store."""
    manifest = read_manifest(folder := mirrored(artifact.uri))
    remember(folder, listed := {f.path: f.digest for f in manifest.files} if manifest else {})
    return listed | folder_digests(folder)


class Cache:
    """One step's entries under a pipeline root. They point at artifacts, and hold no data."""

    def __init__(self, root: Location, step: str) -> None:
        self._root = root
        self._folder = root / CACHE_FOLDER / step

    def look_up(
        self, cache_key: CacheKey, or_more_memory: bool = False
    ) -> tuple[Result | None, str]:
        """An intact result, if there is one, and why."""
        if (result := _read(self._folder / f"{cache_key.digest}.json")) is None:
            results = filter(None, map(_read, locations.newest_first(self._folder)))
            if (latest := next(results, None)) is None:
                return None, FIRST_RUN
            earlier = chain([latest], results) if or_more_memory else ()
            if not (
                result := next(
                    (r for r in earlier if r.cache_key.had_more_memory_than(cache_key)), None
                )
            ):
                return None, cache_key.changes_since(latest.cache_key)
        if fault := self._first_fault(result.folders, result.contents):
            return None, fault
        # The next change is told from the newest entry. An object's time moves only by a write.
        if isinstance(self._folder, Path):
            os.utime(self._folder / f"{result.cache_key.digest}.json")
        else:
            self._write(result)
        return (
            result,
            "nothing changed"
            if result.cache_key.digest == cache_key.digest
            else "only `memory` fell",
        )

    def adopt(
        self, result: Result, outputs: Mapping[str, Artifact], is_published: IsPublished
    ) -> bool:
        """Points the outputs at the result's own folders, if they are all published."""
        folders = {name: str(self._root / folder) for name, folder in result.folders.items()}
        digests = {name: digest_of(files) for name, files in result.contents.items()}
        if adopted := all(is_published(folders[name], digests[name]) for name in outputs):
            for name, artifact in outputs.items():
                artifact.uri, artifact.custom[DIGEST_KEY] = folders[name], digests[name]
        return adopted

    def restore(self, result: Result, outputs: Mapping[str, Artifact]) -> None:
        for name, artifact in outputs.items():
            source, (declared, custom) = self._root / result.folders[name], result.properties[name]
            if source != (target := location_of(artifact.uri).absolute()):
                locations.copy_folder(source, target, MANIFEST_NAME)
            artifact.declared = declared | artifact.declared
            artifact.custom = custom | artifact.custom

    def store(self, result: Result, outputs: Mapping[str, Artifact]) -> None:
        """Paths are kept relative, so that a copied root does not lean on the original."""
        copy = {name: os.path.relpath(a.uri, self._root) for name, a in outputs.items()}
        self._write(replace(result, folders=copy))

    def _write(self, result: Result) -> None:
        with locations.written_to(self._folder / f"{result.cache_key.digest}.json") as path:
            path.write_text(json.dumps({"version": _ENTRY_VERSION, **asdict(result)}))

    def _first_fault(self, copy: Folders, contents: Contents) -> str | None:
        for name, written in contents.items():
            folder = self._root / copy[name]
            if not locations.is_committed(folder):
                return f"its output {folder} is missing"
            actual = locations.contents(folder)
            for file in {**written, **actual}:
                if actual.get(file) != written.get(file):
                    fault = "was altered" if file in written else "was added"
                    return f"its output {folder / file} {fault if file in actual else 'is missing'}"
        return None


def forget_removed(root: Location) -> None:
    """Deletes the entries whose folders are gone."""

    def is_gone(entry: Location) -> bool:
        result = _read(entry)
        return not (
            result and all(locations.is_committed(root / f) for f in result.folders.values())
        )

    steps = locations.children(root / CACHE_FOLDER)
    locations.discard(
        entry for step in steps for entry in locations.children(step) if is_gone(entry)
    )


def unit_entries(root: Location, step: str) -> FolderEntries | StoredEntries:
    """Where a step keeps the results of single work units."""
    if isinstance(root, Path):
        return FolderEntries(root / UNITS_FOLDER / plain_step(step))
    return _stored_entries(root, plain_step(step))


def _stored_entries(root: Url, step: str) -> StoredEntries:
    return StoredEntries(root / UNITS_FOLDER / step, partial(_find_published, root, step))


def _find_published(root: Url, step: str, digests: set[str]) -> dict[str, StoredFile]:
    """Objects that have these digests, from as few of the step's results as it takes."""
    found: dict[str, StoredFile] = {}
    results = _results_sharing_units(root, step)
    while (missing := digests - found.keys()) and (result := next(results, None)):
        for folder in result.folders.values() if missing & result.digests else ():
            stored = objects.find(root / folder)
            contents = locations.stored_digests(root / folder, stored)
            found |= {contents[name]: file for name, file in stored.items()}
    return found


def _results_sharing_units(root: Location, step: str) -> Iterator[Result]:
    """Those of the step and then of its refit, each from the newest to the oldest."""
    for name in step, REFIT + step:
        yield from filter(None, map(_read, locations.newest_first(root / CACHE_FOLDER / name)))


def used_units(root: Location, removed: Collection[str]) -> dict[Location, set[str]]:
    """For each step's folder of unit entries, those that a result has once these folders go."""
    steps = locations.children(root / UNITS_FOLDER)
    return {step: _used_units(root, step.name, removed) for step in steps}


def unused_entries(used: Mapping[Location, Collection[str]]) -> list[Location]:
    return [e for step in used for e in locations.children(step) if e.name not in used[step]]


def forget_unused_receipts(root: Url, used: Mapping[Location, Collection[str]]) -> None:
    """In a store, they outlast their entries' folders."""
    for step, keys in used.items():
        _stored_entries(root, step.name).keep_receipts(keys)


def _used_units(root: Location, step: str, removed: Collection[str]) -> set[str]:
    used: set[str] = set()
    for result in _results_sharing_units(root, step):
        folders = [root / folder for folder in result.folders.values()]
        if all(str(f) not in removed and locations.is_committed(f) for f in folders):
            used.update(result.units)
    return used


def _read(path: Location) -> Result | None:
    """None if it is absent, damaged or another release's: the step then simply runs."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(locations.read_file(path) or b"")
        if stored.pop("version") == _ENTRY_VERSION:
            return Result(CacheKey(**stored.pop("cache_key")), **stored)
    return None
