"""The analyzer cache: what each unit accumulated, kept so that old spans are not read again.

A unit has two files. `<key>.state` is a pickle of its row count and accumulators, followed by a
checksum of both files. `<key>.spill` holds the token counts. The format's version is in the key.

Pickles name classes by their modules. The two tables below fix those names as part of the format,
so that moving a class neither changes a key nor makes an entry unreadable.
"""

import hashlib
import io
import os
import pickle
import struct
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import tensorflow_transform as tft

from fullcount.data.column_formats import ColumnFormats, stored_form
from fullcount.errors import notify
from fullcount.features.token_counts import SpillBlock
from fullcount.storage.digests import file_crc32
from fullcount.storage.files import atomic_path, link_or_copy
from fullcount.storage.mirror import url_of
from fullcount.tensorflow.transform import accumulators

CACHE_VERSION = 1
_PICKLE_PROTOCOL = 4
# A pickle starts with three bytes of opcodes, and the length of its first frame.
_FRAME_HEADER = struct.Struct("<3sQ")
# What an analyzer's key calls each accumulator. These are labels, and are never imported.
_KEY_NAMES = {
    accumulators.Combine: ("fullcount.transform.accumulators", "Combine"),
    accumulators.Quantiles: ("fullcount.transform.accumulators", "Quantiles"),
    accumulators.CountTokens: ("fullcount.transform.accumulators", "CountTokens"),
    accumulators.ReducePerKey: ("fullcount.transform.per_key", "ReducePerKey"),
    accumulators.MomentsPerKey: ("fullcount.transform.per_key", "MomentsPerKey"),
    accumulators.QuantilesPerKey: ("fullcount.transform.per_key", "QuantilesPerKey"),
}


@dataclass(frozen=True)
class UnitState:
    """A unit's row count, and its accumulators' states by analyzer key."""

    rows: int
    accumulators: dict[str, Any]


# Our classes in a `.state` file, by every name that they have been stored under.
_STATE_CLASSES = {"UnitState": UnitState, "SpillBlock": SpillBlock, "Extent": SpillBlock}


class _StateReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_ours = module.startswith("fullcount.") and name in _STATE_CLASSES
        return _STATE_CLASSES[name] if is_ours else super().find_class(module, name)


@dataclass(frozen=True)
class UnitFiles:
    folder: Path
    key: str

    @property
    def state(self) -> Path:
        return self.folder / f"{self.key}.state"

    @property
    def spill(self) -> Path:
        return self.folder / f"{self.key}.spill"

    def save(self, state: UnitState) -> None:
        with atomic_path(self.state) as path:
            path.write_bytes(pickle.dumps(state))

    def load(self) -> UnitState:
        return _StateReader(io.BytesIO(self.state.read_bytes())).load()

    def reusable_state(self, analyzer_keys: Collection[str]) -> UnitState | None:
        """The state, if it is intact and covers all these analyzers."""
        if not self.state.is_file():
            return None
        stored = self.state.read_bytes()
        if not self.spill.is_file() or stored[-4:] != self._checksum(stored[:-4]):
            notify(f"{self.state} in the analyzer cache is damaged, so its rows are read again.")
            return None
        state = _StateReader(io.BytesIO(stored)).load()
        return state if all(key in state.accumulators for key in analyzer_keys) else None

    def keep_in(self, folder: Path, is_cached: bool) -> None:
        """Links the entry into a new cache. Only then does it need a checksum."""
        kept, stored = UnitFiles(folder, self.key), self.state.read_bytes()
        link_or_copy(self.spill, kept.spill)
        kept.state.write_bytes(stored if is_cached else stored + self._checksum(stored))

    def _checksum(self, state: bytes) -> bytes:
        return file_crc32(self.spill, zlib.crc32(state)).to_bytes(4, "little")


def unit_key(unit: Any, conversions: ColumnFormats) -> str:
    """Identifies a unit's rows by their file's inode, since a published file never changes."""
    bounds = [getattr(unit, name, None) for name in ("start", "end", "size", "rows")]
    bounds += [stored_form(conversions)] if conversions else []
    stamp = url_of(unit.source) or unit.source
    if os.path.exists(stamp):
        status = os.stat(unit.source)
        stamp = (status.st_ino, status.st_size, status.st_mtime_ns)
    return hashlib.sha256(
        repr((CACHE_VERSION, tft.__version__, bounds, stamp)).encode()
    ).hexdigest()


def analyzer_key(create: partial[Any], computation: bytes) -> str:
    """Identifies an accumulator with its settings, and the computation that feeds it."""
    kind: Any = create.func
    pickled = pickle.dumps(create, _PICKLE_PROTOCOL)
    actual, fixed = _pickled_name(kind.__module__, kind.__name__), _pickled_name(*_KEY_NAMES[kind])
    # The name is in the first frame, whose length stands before it.
    start, length = _FRAME_HEADER.unpack_from(pickled)
    header = _FRAME_HEADER.pack(start, length + len(fixed) - len(actual))
    settings = header + pickled[len(header) :].replace(actual, fixed, 1)
    return hashlib.sha256(settings + computation).hexdigest()


def _pickled_name(module: str, name: str) -> bytes:
    texts = module.encode(), name.encode()
    return pickle.MEMOIZE.join(pickle.SHORT_BINUNICODE + bytes([len(t)]) + t for t in texts)
