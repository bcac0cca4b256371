"""Verifies the checksums of Parquet pages, which DuckDB, Polars and an old pyarrow ignore."""

from collections.abc import Collection, Iterable
from itertools import accumulate
from typing import Any, NamedTuple

from isal import isal_zlib

# The fields of a PageHeader, in parquet.thrift.
_TYPE, _STORED_SIZE, _CRC = 1, 3, 4
_DICTIONARY_PAGE = 2
# The types of Thrift's compact protocol that a PageHeader holds.
_TRUE, _FALSE, _I16, _I32, _I64, _BINARY, _STRUCT = 1, 2, 4, 5, 6, 8, 12


class ColumnChunk(NamedTuple):
    """The pages of one column in one row group. `name` is its dotted path."""

    name: str
    start: int
    size: int

    @classmethod
    def of(cls, name: str, dictionary_at: int | None, data_at: int, size: int) -> "ColumnChunk":
        """Some writers give 0 for the offset of a page that is absent."""
        return cls(name, min(filter(None, [dictionary_at, data_at]), default=0), size)

    def is_of(self, fields: Collection[str]) -> bool:
        """Whether it is one of these top-level fields, or nested in one."""
        return any(path in fields for path in accumulate(self.name.split("."), "{}.{}".format))


def verify_pages(file: Any, chunks: Iterable[ColumnChunk]) -> None:
    """Raises an OSError for a page that does not match its checksum.

    A writer gives all data pages a checksum or none, so the first without one ends the check.
    """
    for chunk in chunks:
        file.seek(chunk.start)
        while (start := file.tell()) < chunk.start + chunk.size:
            try:
                header = _read_struct(file)
            except (ValueError, IndexError, OverflowError, RecursionError):
                return  # It is encrypted or damaged, and the reader will say which.
            if not 0 <= (size := header.get(_STORED_SIZE, -1)) <= chunk.size:
                return
            if _CRC not in header and header.get(_TYPE) != _DICTIONARY_PAGE:
                return
            page = file.read(size)
            if _CRC in header and isal_zlib.crc32(page) != header[_CRC] % 2**32:
                raise OSError(f"the page at byte {start:,} does not match its checksum")


def _read_struct(file: Any) -> dict[int, int]:
    """The integer fields of a Thrift struct, by their numbers. The others are skipped."""
    integers, field = {}, 0
    while byte := file.read(1)[0]:
        step, kind = divmod(byte, 16)
        field = field + step if step else _read_signed(file)
        if kind in (_I16, _I32, _I64):
            integers[field] = _read_signed(file)
        elif kind == _BINARY:
            file.seek(_read_varint(file) + file.tell())
        elif kind == _STRUCT:
            _read_struct(file)
        elif kind not in (_TRUE, _FALSE):
            raise ValueError(f"a page's header has no field of type {kind}")
    return integers


def _read_signed(file: Any) -> int:
    zigzag = _read_varint(file)
    return (zigzag >> 1) ^ -(zigzag & 1)


def _read_varint(file: Any) -> int:
    number = 0
    for shift in range(0, 70, 7):
        number |= ((byte := file.read(1)[0]) & 0x7F) << shift
        if byte < 0x80:
            return number
    raise ValueError("a number is too long")
