"""The entries of the unit cache, in a folder or in an object store.

An entry is a folder with a unit's files and, written last, its receipt. With the receipt is each
file's version, which tells it from an altered file: its digest or, in a store, its ETag. A store
has no links, so there an entry has only the digests of the files that an artifact holds. Each
request takes time too, so there one object has the receipts of all of a step's entries.
"""

import io
import pickle
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from fullcount.engine.job import UNREADABLE_PICKLE
from fullcount.engine.ledger import Receipt
from fullcount.storage import digests, locations, mirror, objects
from fullcount.storage.locks import confirm_leases, in_background, wait_for_background
from fullcount.storage.objects import StoredFile
from fullcount.storage.paths import StrPath, Url

_RECEIPT, _ALL_RECEIPTS = "receipt", ".receipts"
# An interrupted run stops sending after this many.
_FILES_AT_A_TIME = 32

# A unit's receipt, and the paths of the files that it wrote.
UnitResult = tuple[Receipt, Sequence[str]]
IsNeeded = Callable[[Path], bool]


class _Entry(NamedTuple):
    """The pickle has names in place of paths, so that the files may move. `files` has the paths."""

    pickled_receipt: bytes
    files: Mapping[str, Path]


class _Saved(NamedTuple):
    """A receipt as it is stored."""

    versions: Mapping[str, str]
    pickled_receipt: bytes


@dataclass
class FolderEntries:
    folder: Path

    def load(self, keys: Collection[str], is_needed: IsNeeded) -> dict[str, Receipt]:
        """The receipts of the intact entries among `keys`."""
        saved = _parsed({key: locations.read_file(self.folder / key / _RECEIPT) for key in keys})
        entries = {
            key: _Entry(pickled, {name: self.folder / key / name for name in versions})
            for key, (versions, pickled) in saved.items()
        }
        now = digests.file_digests(path for path in _paths(entries) if path.is_file())
        return _receipts(
            {key: e for key, e in entries.items() if _versions(e, now) == saved[key].versions}
        )

    def add(self, results: Mapping[str, UnitResult]) -> dict[str, Receipt]:
        """Keeps each receipt with its files. The receipts that it returns name the kept files."""
        receipts = _receipts(entries := _linked(results, self.folder))
        digests.remember("", _output_digests(receipts))
        now = digests.file_digests(_paths(entries))
        for key, entry in entries.items():
            locations.write_file(self.folder / key / _RECEIPT, _to_save(entry, now))
        return receipts

    def finish(self, published: Collection[str]) -> None:
        """Does nothing, since an entry is complete once it is added."""


@dataclass
class StoredEntries:
    """Given digests, `find_published` finds objects that have them in the step's artifacts."""

    folder: Url
    find_published: Callable[[set[str]], Mapping[str, StoredFile]]
    _unsent: dict[str, _Entry] = field(default_factory=dict)
    _output_digests: dict[str, str] = field(default_factory=dict)

    def load(self, keys: Collection[str], is_needed: IsNeeded) -> dict[str, Receipt]:
        """The receipts of the intact entries among `keys`. Their needed files are fetched."""
        saved = _parsed({key: self._earlier.get(key) for key in keys if key not in self._unsent})
        found = self._find_files(saved)
        entries = {key: self._unsent[key] for key in keys if key in self._unsent}
        copies: dict[Path, StoredFile] = {}
        for key, (versions, pickled) in saved.items():
            if all((key, name) in found for name in versions):
                paths = {name: mirror.mirrored(found[key, name]) for name in versions}
                entries[key] = _Entry(pickled, paths)
                copies |= {path: found[key, name] for name, path in paths.items()}
        mirror.fetch({path: copies[path] for path in filter(is_needed, copies)}, only_changed=True)
        return _receipts(entries)

    @cached_property
    def _earlier(self) -> dict[str, bytes]:
        """The receipts that the store had when the step began."""
        wait_for_background(self.folder)
        with suppress(*UNREADABLE_PICKLE, TypeError):
            return dict(pickle.loads(objects.read(self.folder / _ALL_RECEIPTS) or b""))
        return {}

    def _find_files(self, saved: Mapping[str, _Saved]) -> dict[tuple[str, str], StoredFile]:
        """The unaltered objects, by their entry's key and their name in it."""
        has_files = any(versions for versions, _ in saved.values())
        stored = objects.find(self.folder) if has_files else {}
        found, elsewhere = {}, {}
        for key, (versions, _) in saved.items():
            for name, version in versions.items():
                if (file := stored.get(f"{key}/{name}")) and file.version == version:
                    found[key, name] = file
                else:
                    elsewhere[key, name] = version
        published = self.find_published(set(elsewhere.values()))
        return found | {at: published[d] for at, d in elsewhere.items() if d in published}

    def add(self, results: Mapping[str, UnitResult]) -> dict[str, Receipt]:
        """As in a folder, but the entries are complete only after `finish`."""
        wait_for_background(self.folder)
        confirm_leases()  # Files that workers left in the store are copied there at once.
        self._unsent |= (entries := _linked(results, mirror.mirrored(self.folder)))
        self._output_digests |= _output_digests(receipts := _receipts(entries))
        return receipts

    def finish(self, published: Collection[str]) -> None:
        """Sends the new entries while the run goes on, less the files that have these digests."""
        if self._unsent:
            in_background(self.folder, partial(self._send, published, self._earlier))

    def keep_receipts(self, keys: Collection[str]) -> None:
        """Removes all other receipts."""
        if kept := {key: content for key, content in self._earlier.items() if key in keys}:
            self._write_receipts(kept)
        else:
            locations.discard([self.folder / _ALL_RECEIPTS])

    def _send(self, published: Collection[str], earlier: dict[str, bytes]) -> None:
        left_out = {p: digest for p, digest in self._output_digests.items() if digest in published}
        paths = [p for p in _paths(self._unsent) if str(p) not in left_out and p.exists()]
        for first in range(0, len(paths), _FILES_AT_A_TIME):
            confirm_leases()
            mirror.send(paths[first : first + _FILES_AT_A_TIME])
        stored = objects.find(self.folder).values()
        now = {str(mirror.mirrored(file)): file.version for file in stored} | left_out
        self._write_receipts(earlier | {key: _to_save(e, now) for key, e in self._unsent.items()})

    def _write_receipts(self, receipts: dict[str, bytes]) -> None:
        confirm_leases()
        objects.write(self.folder / _ALL_RECEIPTS, pickle.dumps(receipts))


def _linked(results: Mapping[str, UnitResult], folder: Path) -> dict[str, _Entry]:
    """Links each unit's files into its entry's folder."""
    entries, links = {}, []
    for key, (receipt, paths) in results.items():
        names = {path: f"{number}{Path(path).suffix}" for number, path in enumerate(paths)}
        files = {name: folder / key / name for name in names.values()}
        entries[key] = _Entry(_pickled(receipt, names), files)
        links += [(Path(path), files[name]) for path, name in names.items()]
    locations.link_files(links)
    return entries


def _paths(entries: Mapping[str, _Entry]) -> list[Path]:
    return [path for entry in entries.values() for path in entry.files.values()]


def _versions(entry: _Entry, by_path: Mapping[str, str]) -> dict[str, str | None]:
    return {name: by_path.get(str(path)) for name, path in entry.files.items()}


def _output_digests(receipts: Mapping[str, Receipt]) -> dict[str, str]:
    """By path, the digests that the files' writers took."""
    return {file.path: file.digest for receipt in receipts.values() for file in receipt.outputs}


def _to_save(entry: _Entry, versions_by_path: Mapping[str, str]) -> bytes:
    return pickle.dumps((_versions(entry, versions_by_path), entry.pickled_receipt))


def _parsed(contents: Mapping[str, bytes | None]) -> dict[str, _Saved]:
    saved = {}
    for key, content in contents.items():
        with suppress(*UNREADABLE_PICKLE, TypeError):
            versions, pickled = pickle.loads(content or b"")
            saved[key] = _Saved(dict(versions), pickled)
    return saved


def _receipts(entries: Mapping[str, _Entry]) -> dict[str, Receipt]:
    receipts = {}
    for key, entry in entries.items():
        with suppress(*UNREADABLE_PICKLE, TypeError, KeyError):
            receipts[key] = _Loader(entry).load()
    return receipts


def _pickled(receipt: Receipt, names: Mapping[str, str]) -> bytes:
    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> tuple[bool, str] | None:
            if isinstance(item, str | Path) and str(item) in names:
                return isinstance(item, Path), names[str(item)]
            return None

    Pickler(file := io.BytesIO()).dump(receipt)
    return file.getvalue()


class _Loader(pickle.Unpickler):
    def __init__(self, entry: _Entry) -> None:
        super().__init__(io.BytesIO(entry.pickled_receipt))
        self._files = entry.files

    def persistent_load(self, named: tuple[bool, str]) -> StrPath:
        is_path, name = named
        return self._files[name] if is_path else str(self._files[name])
