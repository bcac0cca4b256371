"""The analyzer cache: what each unit accumulated, kept so that old spans are not read again.

A unit has two files. `<key>.state` is a pickle of its row count and accumulators, and `<key>.spill`
holds the token counts that those refer to. The format's version is part of the key.
"""

import hashlib
import logging
import os
import pickle
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow_transform as tft

from fullcount.engine import atomic_path
from fullcount.engine.storage import link_or_copy

CACHE_VERSION = 1
_READ_BYTES = 2**20


@dataclass(frozen=True)
class UnitState:
    """`accumulators` are states by analyzer key."""

    rows: int
    accumulators: dict[str, Any]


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
        """Comes after the spill file is complete, and ends with a checksum of both files."""
        stored = pickle.dumps(state)
        with atomic_path(self.state) as path:
            path.write_bytes(stored + self._checksum(stored))

    def load(self) -> UnitState:
        return pickle.loads(self.state.read_bytes())

    def reusable_state(self, analyzer_keys: Collection[str]) -> UnitState | None:
        """The state, if it is intact and covers all these analyzers."""
        if not self.state.is_file():
            return None
        stored = self.state.read_bytes()
        if not self.spill.is_file() or stored[-4:] != self._checksum(stored[:-4]):
            logging.getLogger(__name__).warning(
                "%s in the analyzer cache is damaged, so its rows are analysed again.", self.state
            )
            return None
        state = pickle.loads(stored)
        return state if all(key in state.accumulators for key in analyzer_keys) else None

    def link_into(self, folder: Path) -> None:
        for file in (self.spill, self.state):
            link_or_copy(file, folder / file.name)

    def _checksum(self, state: bytes) -> bytes:
        checksum = zlib.crc32(state)
        with self.spill.open("rb") as file:
            while block := file.read(_READ_BYTES):
                checksum = zlib.crc32(block, checksum)
        return checksum.to_bytes(4, "little")


def unit_key(unit: Any) -> str:
    """Names a unit's rows by their file, under any of its links: a published one never changes."""
    place = [getattr(unit, name, None) for name in ("start", "end", "size", "rows")]
    stamp = unit.source
    if os.path.exists(unit.source):
        status = os.stat(unit.source)
        stamp = (status.st_ino, status.st_size, status.st_mtime_ns)
    return hashlib.sha256(repr((CACHE_VERSION, tft.__version__, place, stamp)).encode()).hexdigest()
