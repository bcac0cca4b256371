"""TFRecord's frame: an 8-byte length, its checksum, the data, and the data's checksum."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fullcount.data.readers import streams
from fullcount.data.readers.streams import RecordTooLarge, Source, Window
from fullcount.engine.kernels import buffers
from fullcount.engine.kernels.compiler import hardware_crc32c, kernel, load_word
from fullcount.errors import InputError

_HEADER_BYTES = 12
_FRAME_BYTES = 16
_MAX_RECORD_BYTES = streams.MAX_RECORD_BYTES
_SOUND, _BAD_LENGTH, _TOO_LARGE = range(3)


def _crc_tables() -> np.ndarray:
    """CRC-32C tables that consume eight bytes a step."""
    tables = np.empty((8, 256), np.int64)
    state = np.arange(256)
    for table in tables:
        for _ in range(8):
            state = (state >> 1) ^ (0x82F63B78 * (state & 1))
        table[:] = state
    return tables.astype(np.uint32)


_TABLES = _crc_tables()


@dataclass(frozen=True)
class Records:
    """Consecutive records inside `data`. `number` and `position` place the first in its file."""

    path: str
    data: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    number: int
    position: int

    def __len__(self) -> int:
        return len(self.starts)

    def verify(self) -> None:
        bad = _first_corrupt(self.data, self.starts, self.ends)
        if bad >= 0:
            position = self.position + self.starts[bad] - _HEADER_BYTES
            raise _damaged(self.path, self.number + bad, position, "its data fails its checksum")

    def payloads(self) -> pa.Array:
        offsets = buffers.offsets_of(self.ends - self.starts)
        packed = buffers.scratch(offsets[-1], np.uint8)
        _pack(self.data, self.starts, offsets, packed)
        return buffers.binary_array(pa.large_binary(), offsets, packed)


def read_records(source: Source, start: int, end: int, number: int = 0) -> Iterator[Records]:
    """The records in a byte range, a chunk at a time. Their data is not yet verified."""
    window, rest, position = Window(source, start, end), buffers.view(b""), start
    too_large = streams.record_too_large(source.record_limit)
    while not window.finished:
        try:
            data = window.advance(rest)
        except RecordTooLarge:
            raise InputError(f"{source.path}, record {number + 1}: {too_large}.") from None
        starts, ends = np.empty((2, len(data) // _FRAME_BYTES), np.int64)
        count, consumed, status = _find_records(data, starts, ends)
        if count:
            yield Records(source.path, data, starts[:count], ends[:count], number, position)
        rest, number, position = data[consumed:], number + count, position + consumed
        if status != _SOUND:
            cause = too_large if status == _TOO_LARGE else "its length is corrupt"
            raise _damaged(source.path, number, position, cause)
    if len(rest):
        raise _damaged(source.path, number, position, "the file is cut inside this record")


def starts_with_record(head: bytes) -> bool:
    """Checked in Python, so that recognising another format loads no kernel."""
    crc = 0xFFFFFFFF
    for byte in head[:8]:
        crc = int(_TABLES[0, (crc ^ byte) & 0xFF]) ^ (crc >> 8)
    masked = _mask.py_func(crc ^ 0xFFFFFFFF)  # type: ignore[attr-defined]
    return head[8:_HEADER_BYTES] == masked.to_bytes(4, "little")


def frame(records: pa.Array) -> np.ndarray:
    """The bytes of a TFRecord file that holds these records."""
    offsets, data = buffers.binary_parts(records)
    framed = buffers.scratch(offsets[-1] - offsets[0] + _FRAME_BYTES * len(records), np.uint8)
    _write_frames(data, offsets, framed)
    return framed


def _damaged(path: str, number: int, position: int, cause: str) -> InputError:
    return InputError(
        f"{path}, record {number + 1} (uncompressed byte {position:,}): {cause}. "
        "Copy or export the file again."
    )


@kernel
def _mask(crc: int) -> int:
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


@kernel
def _load32(data: np.ndarray, at: int) -> int:
    value = 0
    for byte in range(4):
        value |= buffers.byte_at(data, at + byte) << (8 * byte)
    return value


@kernel
def _store(data: np.ndarray, at: int, value: int, width: int) -> None:
    for byte in range(width):
        data[at + byte] = (value >> (8 * byte)) & 0xFF


@kernel
def _checksum(data: np.ndarray, start: int, end: int) -> int:
    crc = 0xFFFFFFFF
    while start + 8 <= end:
        folded = hardware_crc32c(crc, load_word(data, start))
        if folded < 0:
            folded = 0
            for byte in range(8):
                index = buffers.byte_at(data, start + byte) ^ (crc >> (8 * byte))
                folded ^= _TABLES[7 - byte, index & 0xFF]
        crc, start = folded, start + 8
    for at in range(start, end):
        crc = _TABLES[0, (crc ^ buffers.byte_at(data, at)) & 0xFF] ^ (crc >> 8)
    return _mask(crc ^ 0xFFFFFFFF)


@kernel
def _find_records(data: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> tuple[int, int, int]:
    count = at = 0
    while at + _HEADER_BYTES <= len(data):
        if _checksum(data, at, at + 8) != _load32(data, at + 8):
            return count, at, _BAD_LENGTH
        length = _load32(data, at)
        if length > _MAX_RECORD_BYTES or _load32(data, at + 4):
            return count, at, _TOO_LARGE
        if at + length + _FRAME_BYTES > len(data):
            break
        starts[count] = at + _HEADER_BYTES
        ends[count] = at + _HEADER_BYTES + length
        count += 1
        at += length + _FRAME_BYTES
    return count, at, _SOUND


@kernel
def _first_corrupt(data: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> int:
    for record in range(len(starts)):
        if _checksum(data, starts[record], ends[record]) != _load32(data, ends[record]):
            return record
    return -1


@kernel
def _pack(data: np.ndarray, starts: np.ndarray, offsets: np.ndarray, packed: np.ndarray) -> None:
    for record in range(len(starts)):
        buffers.copy_bytes(
            data, starts[record], packed, offsets[record], offsets[record + 1] - offsets[record]
        )


@kernel
def _write_frames(data: np.ndarray, offsets: np.ndarray, framed: np.ndarray) -> None:
    at = 0
    for record in range(len(offsets) - 1):
        start, end = offsets[record], offsets[record + 1]
        _store(framed, at, end - start, 8)
        _store(framed, at + 8, _checksum(framed, at, at + 8), 4)
        at = buffers.copy_bytes(data, start, framed, at + _HEADER_BYTES, end - start)
        _store(framed, at, _checksum(data, start, end), 4)
        at += 4
