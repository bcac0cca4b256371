"""Keeps work units' results by content, so that a later run computes only those that are new."""

import pickle
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from fullcount.engine.ledger import Receipt, Unit
from fullcount.engine.parallelism import Parallelism
from fullcount.engine.runner import Needs, run_units
from fullcount.engine.unit_entries import FolderEntries, IsNeeded, StoredEntries, UnitResult
from fullcount.errors import LedgerError
from fullcount.storage import locations
from fullcount.storage.files import written_so_far
from fullcount.storage.paths import StrPath
from fullcount.storage.remote import RemoteFile

AnyUnit = TypeVar("AnyUnit", bound=Unit)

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

    entries: FolderEntries | StoredEntries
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

    def load(self, keys: Collection[str], is_needed: IsNeeded) -> dict[str, Receipt]:
        return self.entries.load(keys, is_needed) if self.is_read else {}

    def store(self, results: Mapping[str, UnitResult]) -> dict[str, Receipt]:
        self.check_inputs()
        self.written.update(results)
        return self.entries.add(results)


@contextmanager
def caching_units(work_dir: Path, cache: UnitCache | None) -> Iterator[None]:
    """Gives the cache to every `run_cached` below `work_dir`."""
    _ACTIVE.update({work_dir: cache} if cache else {})
    try:
        yield
    except LedgerError:  # What this run has kept may be what does not add up.
        locations.discard([cache.entries.folder / key for key in cache.written] if cache else [])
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


def new_files(paths: Sequence[RemoteFile], work_dir: StrPath) -> list[RemoteFile]:
    """The input files that the cache has not seen before. It has seen them afterwards."""
    if not (paths and (cache := cache_for(work_dir))):
        return list(paths)
    keys = dict(zip(cache.keys(paths), paths, strict=True))
    seen = cache.load(keys, bool)
    cache.store({key: (Receipt(""), ()) for key in keys.keys() - seen.keys()})
    return [path for key, path in keys.items() if key not in seen]
