"""Streams a file's bytes, decompressed. A cut or damaged stream is always an error.

The limits that keep memory bounded, whatever a file holds, are here too.
"""

import bz2
import codecs
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from isal import igzip, isal_zlib

from fullcount.engine.kernels.buffers import scratch, view
from fullcount.errors import InputError
from fullcount.storage.files import temporary_name
from fullcount.storage.mirror import is_unfetched, url_of
from fullcount.storage.objects import look_up
from fullcount.storage.paths import is_remote
from fullcount.storage.remote import RemoteReader, changed, remote_file

# Inputs beyond these are refused. Each is far above real tables.
MAX_RECORD_BYTES = 64 * 2**20
MAX_COLUMNS = 20_000
MAX_NESTING = 32
# JSON with more columns must fill a share of its cells: 1% here, rising in step with the columns.
SPARSE_COLUMNS = 2_000
_RECORDS_PER_BUDGET = 128
_LONG_ROW_BYTES = 2**18

# Bytes parsed at a time: about 30,000 rows of 40 columns, so per-batch overhead is negligible.
CHUNK_BYTES = 8 * 2**20
# Rows times columns in one batch. Matters for sparse data, where absent cells take no input bytes.
BATCH_CELLS = 4_000_000

TOO_MANY_COLUMNS = f"there are more columns than the limit of {MAX_COLUMNS:,}"
TOO_DEEP = f"values are nested deeper than the limit of {MAX_NESTING} levels"

_DAMAGE: Any = (EOFError, OSError, isal_zlib.error, zlib.error, lzma.LZMAError, pa.ArrowException)
# The most that any format puts around a record.
_FRAME_BYTES = 16
_SAMPLE_BYTES = 2**18
_SIGNATURE_BYTES = 512
_MAGIC = {
    "gzip": (b"\x1f\x8b\x08",),
    "zstd": (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"),  # The second is pzstd's skippable frame.
    "bzip2": tuple(b"BZh%d1AY" % level for level in range(1, 10)),
    "xz": (b"\xfd7zXZ\x00",),
}


def record_limit(memory: int) -> int:
    """A record is held several times over, as text, as a column, and in tables of values."""
    return min(MAX_RECORD_BYTES, memory // _RECORDS_PER_BUDGET)


def weight(size: int, rows: int) -> int:
    """The bytes to budget for rows. Long rows count more, since every stage copies them whole."""
    return size * (4 if size > _LONG_ROW_BYTES * rows else 1)


def is_wide(columns: int) -> bool:
    """Whether the fixed cost of each column, which is spent under the GIL, weighs on a job."""
    return columns > 256


def widening(columns: int) -> int:
    """A wide table's batches are this many times as large."""
    return 2 if is_wide(columns) else 1


def record_too_large(limit: int) -> str:
    cause = "" if limit == MAX_RECORD_BYTES else f", which is 1/{_RECORDS_PER_BUDGET} of `memory`"
    return f"the record is over the limit of {limit / 2**20:.3g} MiB{cause}"


# Not Beam's gzip reader, nor the zstandard package's: both take a cut stream for a short one.
DECOMPRESSORS: dict[str, Any] = {
    "gzip": igzip.open,
    "zstd": lambda file: pa.CompressedInputStream(file, "zstd"),
    "bzip2": bz2.open,
    "xz": lzma.open,
    "zlib": lambda file: io.BufferedReader(_ZlibStream(file)),
}


@dataclass(frozen=True)
class Source:
    """An input file. `encoding` is set where its text has to be turned into UTF-8.

    With `sampled`, readers of records stop at the last whole one in about that many bytes.
    """

    path: str
    size: int
    compression: str | None = None
    encoding: str | None = None
    sampled: int | None = None
    record_limit: int = MAX_RECORD_BYTES

    @property
    def splittable(self) -> bool:
        return not (self.compression or self.sampled) and self.encoding in (None, "cp1252")

    @property
    def estimated_size(self) -> int:
        """About how many bytes it inflates to."""
        return self.size * (4 if self.compression else 1)

    def sampling(self) -> "Source":
        """The same file, for a reader that wants only the first records of a range."""
        return replace(self, sampled=min(self.sampled or _SAMPLE_BYTES, _SAMPLE_BYTES))

    def head(self, size: int) -> bytes:
        with closing(self.chunks(size=size)) as chunks:  # type: ignore[type-var]
            return next(chunks, b"")

    def chunks(
        self, start: int = 0, end: int | None = None, size: int = CHUNK_BYTES
    ) -> Iterator[bytes]:
        """The content of a byte range. A compressed file can only be read whole."""
        chunks = self._stored_chunks(start, self.size if end is None else end, size)
        return self._as_utf8(chunks, start) if self.encoding else chunks

    def _stored_chunks(self, position: int, end: int, size: int) -> Iterator[bytes]:
        with ExitStack() as stack:
            file = stack.enter_context(open_file(self.path))
            if file.seek(0, io.SEEK_END) != self.size:
                raise changed(self.path)
            file.seek(position if self.compression is None else 0)
            if self.compression is None:
                while position < end:
                    if not (chunk := file.read(min(size, end - position))):
                        raise changed(self.path)
                    position += len(chunk)
                    yield chunk
                return
            stream = stack.enter_context(DECOMPRESSORS[self.compression](file))
            try:
                while chunk := stream.read(size):
                    yield chunk
            except _DAMAGE as error:
                raise InputError(
                    f"{self.path}, by byte {file.tell():,} of {self.size:,}: the "
                    f"{self.compression} stream is cut or corrupt ({error}). "
                    "Copy or export the file again."
                ) from None

    def _as_utf8(self, chunks: Iterator[bytes], position: int) -> Iterator[bytes]:
        decoder = codecs.getincrementaldecoder(str(self.encoding))()
        try:
            for chunk in chunks:
                yield decoder.decode(chunk).encode()
                position += len(chunk)
            decoder.decode(b"", final=True)
        except UnicodeError as error:
            raise InputError(
                f"{self.path}, byte {position + getattr(error, 'start', 0):,}: the text is cut, or "
                f"is not {self.encoding}. Set `encoding`, or save the file as UTF-8."
            ) from None


class _ZlibStream(io.RawIOBase):
    """As TFRecordWriter compresses with ZLIB. No library offers it as a file."""

    def __init__(self, file: Any) -> None:
        self._file, self._inflater = file, zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            is_over, stored = self._inflater.eof, self._inflater.unconsumed_tail
            stored = (self._inflater.unused_data if is_over else stored) or self._file.read(2**16)
            if is_over and not stored:
                return 0
            if is_over:  # Files were joined end to end.
                self._inflater = zlib.decompressobj()
            if inflated := self._inflater.decompress(stored, len(buffer)):
                buffer[: len(inflated)] = inflated
                return len(inflated)
            if not (stored or self._inflater.eof):
                raise EOFError("it ends before its end marker")


class RecordTooLarge(Exception):
    """The next record, or block of records, is over the limit on its size."""


class Window:
    """Slides over a byte range, for a parser that leaves a chunk's last record unfinished."""

    def __init__(self, source: Source, start: int, end: int) -> None:
        self._sampled, self._delivered = source.sampled, 0
        self._limit = source.record_limit
        self._chunk_bytes = min(CHUNK_BYTES, source.sampled or CHUNK_BYTES)
        # Small reads, copied to pooled memory: large `bytes` would fault in new pages each time.
        self._reads = source.chunks(start, end, self._chunk_bytes // 8)
        self.finished = False

    def advance(self, rest: np.ndarray) -> np.ndarray:
        """`rest`, followed by the next chunk."""
        if len(rest) > self._limit + _FRAME_BYTES:
            raise RecordTooLarge(record_too_large(self._limit))
        if self._sampled and self._delivered >= max(self._sampled, 2 * len(rest)):
            self.finished = True
            return view(b"")
        size, target = len(rest), len(rest) + self._chunk_bytes
        buffer = scratch(target + self._chunk_bytes // 2, np.uint8)  # Text grows as UTF-8.
        buffer[:size] = rest
        for part in self._reads:
            buffer[size : size + len(part)] = view(part)
            size += len(part)
            if size >= target:
                break
        else:
            self.finished = True
        self._delivered += size - len(rest)
        return view(buffer[:size])


def open_source(path: str) -> Source:
    """Recognises compression by content, whatever the file is called."""
    path = remote_file(path) if is_remote(path) else path
    with open_file(path) as file:
        start = file.read(_SIGNATURE_BYTES)
        size = file.seek(0, io.SEEK_END)
    for name, signatures in _MAGIC.items():
        cut_short = name in ("gzip", "zstd") and start != b"" and signatures[0].startswith(start)
        if start.startswith(signatures) or cut_short:
            return Source(path, size, name)
    return Source(path, size, "zlib" if _is_zlib(start) else None)


def _is_zlib(start: bytes) -> bool:
    """Its two-byte signature can be text, as "x^" is. So what follows must be binary, too."""
    if len(start) < 8 or start[0] != 0x78 or int.from_bytes(start[:2], "big") % 31:
        return False
    with suppress(zlib.error):
        zlib.decompressobj().decompress(start, _SIGNATURE_BYTES)
        return re.search(rb"[\x00\x02-\x08\x0e-\x19]", start) is not None
    return False


def open_file(path: str) -> Any:
    if is_remote(path):
        file = remote_file(path)
        return open(file.copy, "rb") if file.has_copy else io.BufferedReader(RemoteReader(file))
    if is_unfetched(path) and (stored := look_up(str(url_of(path)))):
        return io.BufferedReader(RemoteReader(stored))
    try:
        return open(path, "rb")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path and its permissions.") from None


def random_access(path: str) -> pa.NativeFile:
    """The file as Arrow's readers want it."""
    is_far = is_remote(path) or is_unfetched(path)
    return pa.PythonFile(open_file(path), "r") if is_far else pa.OSFile(path)


def seekable_path(source: Source, work_dir: Path) -> str:
    """The file itself or, for formats that need random access, an inflated copy of it."""
    if source.compression is None:
        return source.path
    copy = temporary_name(work_dir / "inflated")
    with copy.open("wb") as file:
        file.writelines(source.chunks())
    return str(copy)
