"""What only an old pyarrow needs. TFX 1.16 pins pyarrow 10."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
from isal import isal_zlib

from fullcount.engine.kernels.columns import single_batch

_VERSION = int(pa.__version__.split(".")[0])
HAS_C_STREAM = _VERSION >= 14
# Before this, Arrow inflates a page's first gzip member and leaves the rest of the page unset.
READS_GZIP_MEMBERS = _VERSION >= 15
VERIFIES_CHECKSUMS = _VERSION >= 15
# What pyarrow 10 says of a null fixed-size list, of an empty page, and of 64-bit deltas.
PARQUET_BUGS = "Expected all lists|Corrupt snappy|ZSTD decompression|bit width"

_NOT_GZIP: Any = isal_zlib.error
_GZIP_START = b"\x1f\x8b\x08"
_SIGNATURE_BYTES = 28
_CAPSULE_NAME = b"arrow_array_stream"
# An ArrowArrayStream is five pointers. The fourth, `release`, is null once a consumer has taken it.
_STREAM_POINTERS, _RELEASE = 5, 3


class CStream:
    """A table behind Arrow's PyCapsule interface. DuckDB refuses pyarrow 10's own tables."""

    def __init__(self, table: pa.Table) -> None:
        self._table, self._streams = table, list[Any]()

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        stream = (ctypes.c_void_p * _STREAM_POINTERS)()
        self._table.to_reader()._export_to_c(ctypes.addressof(stream))  # noqa: SLF001
        self._streams.append(stream)
        signature = ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
        new_capsule = ctypes.PYFUNCTYPE(*signature)(("PyCapsule_New", ctypes.pythonapi))
        return new_capsule(stream, _CAPSULE_NAME, None)

    def __del__(self) -> None:
        for stream in self._streams:
            if release := stream[_RELEASE]:
                ctypes.CFUNCTYPE(None, ctypes.c_void_p)(release)(stream)


def has_gzip_members(
    stored: pa.NativeFile, metadata: Any, group: int, names: Sequence[str]
) -> bool:
    """Whether a page of these columns of a Parquet row group has several gzip members."""
    if is_signed(stored, metadata):
        return False
    row_group, prefixes = metadata.row_group(group), tuple(names)
    for chunk in map(row_group.column, range(row_group.num_columns)):
        if chunk.compression == "GZIP" and chunk.path_in_schema.startswith(prefixes):
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            if _joins_members(stored.read_at(chunk.total_compressed_size, start)):
                return True
    return False


def is_signed(stored: pa.NativeFile, metadata: Any) -> bool:
    """Such a file may have encrypted columns, and pyarrow 10 aborts when asked about one."""
    footer_size = int.from_bytes(stored.read_at(4, stored.size() - 8), "little")
    return footer_size == metadata.serialized_size + _SIGNATURE_BYTES


def _joins_members(chunk: bytes) -> bool:
    """Whether one gzip member starts where another ends. Between two pages there is a header."""
    at = chunk.find(_GZIP_START)
    while at >= 0:
        inflater, end = isal_zlib.decompressobj(wbits=31), at
        with suppress(_NOT_GZIP):  # Those three bytes were part of a header.
            while not inflater.eof and end < len(chunk):
                inflater.decompress(chunk[end : (end := min(end + 2**14, len(chunk)))])
        end = end - len(inflater.unused_data) if inflater.eof else at + 1
        if (at := chunk.find(_GZIP_START, end)) == end:
            return True
    return False


def read_gzip_members(
    file: Any, names: Sequence[str], rows: range, size: int
) -> Iterator[pa.RecordBatch]:
    """Reads such a file with Polars, since DuckDB cannot either."""
    unsupported = "pages of several gzip members are unsupported"
    try:
        import polars
    except ImportError:
        raise OSError(f"{unsupported} without Polars, or pyarrow 15 or later") from None
    try:
        frame = polars.scan_parquet(file).select(map(polars.selectors.by_name, names))
        for start in rows[::size]:
            part = frame.slice(start, min(size, rows.stop - start)).collect()
            yield single_batch(part.to_arrow(compat_level=polars.CompatLevel.oldest()))
    except (polars.exceptions.PolarsError, polars.exceptions.PanicException) as error:
        raise OSError(f"{unsupported} here: {error}") from None
