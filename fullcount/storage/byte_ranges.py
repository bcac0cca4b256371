"""Byte ranges of work files. A worker without the files downloads its unit's ranges at once."""

import tempfile
import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from fullcount.errors import LedgerError
from fullcount.storage import mirror, objects
from fullcount.storage.client import concurrently
from fullcount.storage.files import check_disk
from fullcount.storage.paths import StrPath

# Arrays are mapped from these files, so a part keeps its alignment wherever it is put.
_ALIGNMENT = 64
# Skipping less than this saves nothing.
_GAP_BYTES = 2**14

_unit = threading.local()


class ByteRange(NamedTuple):
    path: str
    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size

    @property
    def padded_size(self) -> int:
        return self.size + -self.size % _ALIGNMENT


class Download(NamedTuple):
    """One range to download. The bytes at `source` are those of `parts`, each padded."""

    source: ByteRange
    parts: Sequence[ByteRange]


def joined(ranges: Iterable[ByteRange]) -> list[ByteRange]:
    """Merges ranges into few aligned ones that cover them and do not overlap."""
    merged: list[ByteRange] = []
    for byte_range in sorted(part for part in ranges if part.size):
        if (
            merged
            and (last := merged[-1]).path == byte_range.path
            and byte_range.offset <= last.end + _GAP_BYTES
        ):
            merged[-1] = last._replace(size=max(last.end, byte_range.end) - last.offset)
        else:
            before = byte_range.offset % _ALIGNMENT
            merged.append(
                ByteRange(byte_range.path, byte_range.offset - before, byte_range.size + before)
            )
    return merged


@contextmanager
def prefetched(downloads: Sequence[Download], folder: Path) -> Iterator[None]:
    """Downloads ranges into one scratch file, where `local_range` finds them for this thread."""
    size = sum(download.source.size for download in downloads)
    check_disk(folder, size, "a unit's rows", " or TMPDIR")
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        offsets, sources, start = {}, [], 0
        for download in downloads:
            sources.append((download.source, start))
            for part in download.parts:
                offsets[part], start = start, start + part.padded_size
        _download(sources, file.fileno())
        _unit.prefetched = sorted(offsets), offsets, file.name
        try:
            yield
        finally:
            vars(_unit).clear()


def local_range(path: StrPath, offset: int, size: int) -> tuple[str, int]:
    """A local file with these bytes, and their offset. It lasts until this thread's next call."""
    requested = ByteRange(str(path), offset, size)
    parts, offsets, name = getattr(_unit, "prefetched", ((), {}, ""))
    if index := bisect_right(parts, (requested.path, offset, float("inf"))):
        part = parts[index - 1]
        if part.path == requested.path and requested.end <= part.end:
            return name, offsets[part] + offset - part.offset
    if not mirror.is_unfetched(path):
        return requested.path, offset
    _unit.last = tempfile.NamedTemporaryFile(prefix="fullcount-")  # noqa: SIM115
    _download([(requested, 0)], _unit.last.fileno())
    return _unit.last.name, 0


def read_array(path: StrPath, offset: int, dtype: Any, count: int) -> Any:
    """A NumPy array of `count` values from a work file, which may be in a store."""
    import numpy as np

    name, start = local_range(path, offset, count * np.dtype(dtype).itemsize)
    values = np.fromfile(name, dtype, count, offset=start)
    if len(values) != count:
        raise LedgerError(f"{path} is shorter than it was written. Run again.")
    return values


def _download(sources: Iterable[tuple[ByteRange, int]], descriptor: int) -> None:
    def copy(request: tuple[ByteRange, int, int]) -> None:
        byte_range, start, position = request
        file = objects.known(str(mirror.url_of(byte_range.path)), byte_range.end)
        end = min(start + objects.RANGE_BYTES, byte_range.end)
        objects.copy_range(file, start, end, descriptor, position + start - byte_range.offset)

    step = objects.RANGE_BYTES
    requests = (
        (s, first, position) for s, position in sources for first in range(s.offset, s.end, step)
    )
    concurrently(copy, requests, objects.TRANSFERS_AT_ONCE)
