"""A remote object as a seekable file, read in few and large requests."""

import io
import threading
from typing import Any

from cachetools import LRUCache

from fullcount.storage.remote import RemoteFile

_BLOCK_BYTES = 2**18
# 4 MiB takes longer to send than a request takes to answer, and wastes little at a unit's end.
_BLOCKS_AHEAD = 16
# Parquet reads its columns in turn, and comes back to the block that each one stopped in.
_KEPT_BLOCKS = 96

# Planning looks at the start of every file several times, and a small file is all start.
_first_blocks: LRUCache[tuple[str, str], bytes] = LRUCache(32 * 2**20, getsizeof=len)
_first_blocks_lock = threading.Lock()


class RemoteReader(io.RawIOBase):
    def __init__(self, file: RemoteFile) -> None:
        self._file, self._key = file, (str(file), file.version)
        self._blocks: LRUCache[int, bytes] = LRUCache(_KEPT_BLOCKS)
        self._position = 0
        self._fetched = range(0)
        with _first_blocks_lock:
            if self._key in _first_blocks:
                self._blocks[0] = _first_blocks[self._key]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = min(self._position + len(buffer), self._file.size)
        if self._position >= end:
            return 0
        number, offset = divmod(self._position, _BLOCK_BYTES)
        if number not in self._blocks:
            self._fetch(number, -(-end // _BLOCK_BYTES) - number)
        piece = memoryview(self._blocks[number])[offset : offset + len(buffer)]
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def _fetch(self, first: int, count: int) -> None:
        if first == self._fetched.stop:  # Reading straight on.
            count = max(count, 2 * len(self._fetched))
        self._fetched = range(first, first + min(count, _BLOCKS_AHEAD))
        end = min(self._fetched.stop * _BLOCK_BYTES, self._file.size)
        content = self._file.fetch(first * _BLOCK_BYTES, end)
        for number, start in enumerate(range(0, len(content), _BLOCK_BYTES), first):
            self._blocks[number] = content[start : start + _BLOCK_BYTES]
        if first == 0:
            with _first_blocks_lock:
                _first_blocks[self._key] = self._blocks[0]
