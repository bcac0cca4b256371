"""Keeps work units' results by content, so that a later run computes only those that are new.

An entry is a folder with a unit's files and, written last, its receipt.
"""

import io
import os
import pickle
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from fullcount.engine.job import UNREADABLE_PICKLE
from fullcount.engine.ledger import Receipt, Unit
from fullcount.engine.parallelism import Parallelism
from fullcount.engine.runner import Needs, run_units
from fullcount.errors import LedgerError
from fullcount.storage import digests, locations, mirror, objects
from fullcount.storage.client import concurrently
from fullcount.storage.files import atomic_path, written_so_far
from fullcount.storage.locks import confirm_leases
from fullcount.storage.paths import Location, StrPath, Url

AnyUnit = TypeVar("AnyUnit", bound=Unit)

_RECEIPT = "receipt"
_ACTIVE: dict[Path, "UnitCache"] = {}


@dataclass
class UnitCache:
    """One step's entries.

    Attributes:
        versions: Of the code. Another version may read a file differently.
        file_digests: Of the files that the units read.
        is_read: Otherwise every unit runs, and its entry is replaced.
        check_inputs: Raises if a file has changed since its digest was taken.
        used, written: The entries that this run has needed, and those that it has made.
    """

    folder: Location
    versions: Mapping[str, str]
    file_digests: Mapping[str, str]
    is_read: bool = True
    check_inputs: Callable[[], None] = lambda: None
    used: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)

    def keys(self, values: Iterable[Any]) -> list[str]:
        from fullcount.engine.fingerprints import Fingerprints  # A cached run needs no Arrow.

        fingerprint = Fingerprints(self.file_digests)
        self.used.update(keys := [fingerprint([self.versions, value]) for value in values])
        return keys

    def load(self, keys: Collection[str], is_needed: Callable[[Path], bool]) -> dict[str, Receipt]:
        """The intact entries among `keys`. Their files that are needed are fetched from a store."""
        local = mirror.mirrored(self.folder)
        stored = objects.find(self.folder) if isinstance(self.folder, Url) else None
        if stored is None:
            contents = {key: locations.read_file(local / key / _RECEIPT) for key in keys}
        else:
            listed = [key for key in keys if f"{key}/{_RECEIPT}" in stored]
            urls = (self.folder / key / _RECEIPT for key in listed)
            contents = dict(zip(listed, concurrently(locations.read_file, urls), strict=True))
        entries = {}
        for key, content in contents.items():
            with suppress(*UNREADABLE_PICKLE, TypeError):
                versions, pickled = pickle.loads(content or b"")
                entries[key] = dict(versions), _Loader(pickled, local / key).load()
        names = [f"{key}/{name}" for key, (versions, _) in entries.items() for name in versions]
        now = self._versions(names, stored)
        intact = {
            key: receipt
            for key, (versions, receipt) in entries.items()
            if all(now.get(f"{key}/{name}") == version for name, version in versions.items())
        }
        if stored is not None:
            needed = (n for n in names if n.partition("/")[0] in intact and is_needed(local / n))
            mirror.fetch({local / name: stored[name] for name in needed}, only_changed=True)
        return intact

    def store(self, results: Mapping[str, tuple[Receipt, Sequence[str]]]) -> dict[str, Receipt]:
        """Keeps each receipt with the files that it came with. The result names the kept files."""
        self.check_inputs()
        self.written.update(results)
        local, links, pickles = mirror.mirrored(self.folder), dict[Path, Path](), {}
        names = {
            key: {path: f"{number}{Path(path).suffix}" for number, path in enumerate(paths)}
            for key, (_, paths) in results.items()
        }
        for key, (receipt, _) in results.items():
            links |= {Path(path): local / key / name for path, name in names[key].items()}
            pickles[key] = _pickled(receipt, names[key])
        if is_remote := isinstance(self.folder, Url):
            confirm_leases()
        locations.link_files(links.items())
        mirror.send(path for path in links.values() if path.exists())
        receipts = {key: _Loader(pickles[key], local / key).load() for key in results}
        for receipt in receipts.values():  # Their writers took the digests.
            digests.remember("", {output.path: output.digest for output in receipt.outputs})
        listed = objects.find(Url(self.folder)) if is_remote and links else None
        now = self._versions([os.path.relpath(path, local) for path in links.values()], listed)
        for key in results:
            versions = {name: now[f"{key}/{name}"] for name in names[key].values()}
            with atomic_path(local / key / _RECEIPT) as path:
                path.write_bytes(pickle.dumps((versions, pickles[key])))
        mirror.send(local / key / _RECEIPT for key in results)
        return receipts

    def _versions(self, names: Sequence[str], stored: Mapping[str, Any] | None) -> dict[str, str]:
        """What tells a file from an altered one: its digest or, in a store, its ETag."""
        if stored is not None:
            return {name: stored[name].version for name in names if name in stored}
        present = [name for name in names if os.path.isfile(self.folder / name)]
        found = digests.file_digests(self.folder / name for name in present)
        return dict(zip(present, found.values(), strict=True))


def _pickled(receipt: Receipt, names: Mapping[str, str]) -> bytes:
    """A pickle with `names` in place of paths, so that the output folder may move."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> tuple[bool, str] | None:
            if isinstance(item, str | Path) and str(item) in names:
                return isinstance(item, Path), names[str(item)]
            return None

    Pickler(file := io.BytesIO()).dump(receipt)
    return file.getvalue()


class _Loader(pickle.Unpickler):
    def __init__(self, content: bytes, folder: Path) -> None:
        super().__init__(io.BytesIO(content))
        self._folder = folder

    def persistent_load(self, named: tuple[bool, str]) -> StrPath:
        return self._folder / named[1] if named[0] else str(self._folder / named[1])


@contextmanager
def caching_units(work_dir: Path, cache: UnitCache | None) -> Iterator[None]:
    """Gives the cache to every `run_cached` below `work_dir`."""
    _ACTIVE.update({work_dir: cache} if cache else {})
    try:
        yield
    except LedgerError:  # What this run has kept may be what does not add up.
        locations.discard([cache.folder / key for key in cache.written] if cache else [])
        raise
    finally:
        _ACTIVE.pop(work_dir, None)


def cache_for(work_dir: StrPath) -> UnitCache | None:
    folder = Path(work_dir).absolute()
    return next((cache for area, cache in _ACTIVE.items() if folder.is_relative_to(area)), None)


def run_cached(
    function: Callable[[AnyUnit], Receipt],
    units: Sequence[AnyUnit],
    parallelism: Parallelism,
    work_dir: StrPath,
    *,
    label: str,
    decided_by: Callable[[AnyUnit], Any] | None,
    needs: Needs | None = None,
    stays: Callable[[Path], bool] = lambda path: False,
) -> list[Receipt]:
    """`run_units` for a job that can be resumed, but only on the units that the cache lacks.

    A receipt may name no path but those of the files that its unit wrote, and no unit's key unless
    in its value's `receipts`, which are those of the unit's members.

    Args:
        decided_by: All that decides a unit's result, besides the `label` and the code. Without
            it, nothing is kept.
    """
    run = partial(run_units, parallelism=parallelism, work_dir=work_dir, label=label, resume="")
    if not (units and decided_by and (cache := cache_for(work_dir))):
        return run(function, units, needs=needs, stays=stays)
    keys = cache.keys([label, decided_by(unit)] for unit in units)
    found = {}
    if cache.is_read:
        found = cache.load(set(keys), lambda path: parallelism.is_local or not stays(path))
    if missing := {key: unit for key, unit in zip(keys, units, strict=True) if key not in found}:
        work = partial(_with_files, function=function)
        receipts = run(work, list(missing.values()), needs=needs, stays=stays)
        by_unit = {receipt.unit: receipt.value for receipt in receipts}
        if sorted(r.unit for r in receipts) != sorted(unit.key for unit in missing.values()):
            return [receipt.value[0] for receipt in receipts]  # `reconcile` says what is wrong.
        found |= cache.store({key: by_unit[unit.key] for key, unit in missing.items()})
    return [_for_unit(found[key], unit) for key, unit in zip(keys, units, strict=True)]


def _with_files(unit: AnyUnit, function: Callable[[AnyUnit], Receipt]) -> Receipt:
    receipt = function(unit)
    paths = [str(path) for path in dict.fromkeys(written_so_far()) if path.exists()]
    return Receipt(receipt.unit, value=(receipt, paths))


def _for_unit(receipt: Receipt, unit: Unit) -> Receipt:
    """The same content may have had another place in the input, or may have two."""
    receipt = pickle.loads(pickle.dumps(replace(receipt, unit=unit.key)))
    for inner, member in zip(getattr(receipt.value, "receipts", ()), unit.members, strict=False):
        inner.unit = member.key
    return receipt


def new_files(paths: Sequence[str], work_dir: StrPath) -> list[str]:
    """The input files that the cache has not seen before. It has seen them afterwards."""
    if not (paths and (cache := cache_for(work_dir))):
        return list(paths)
    keys = dict(zip(cache.keys(paths), paths, strict=True))
    seen = cache.load(keys, bool) if cache.is_read else {}
    cache.store({key: (Receipt(""), ()) for key in keys.keys() - seen.keys()})
    return [path for key, path in keys.items() if key not in seen]
