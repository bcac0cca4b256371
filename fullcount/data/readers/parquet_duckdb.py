"""Reads with DuckDB the Parquet types and encodings that pyarrow cannot."""

import base64
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any

import pyarrow as pa

from fullcount.data.readers.parquet_checksums import ColumnChunk
from fullcount.data.readers.streams import open_file
from fullcount.errors import quote

_URL = "input://file"
_SETTINGS: Any = {"threads": 1, "temp_directory": "", "autoinstall_known_extensions": False}
# As pyarrow would give them. A variant has no column type but text.
_CASTS = {
    "UUID": "unhex(replace({}::VARCHAR, '-', ''))",
    "VARIANT": "{}::JSON::VARCHAR",
    "TIME WITH TIME ZONE": "{}::TIME",
}
# Codes in Arrow's Schema.fbs. A duration's default unit is not stored.
_ARROW_INT, _ARROW_DURATION = 2, 18
_ARROW_UNITS = {0: "s", 1: "ms", None: "ms", 2: "us", 3: "ns"}


class DuckFile:
    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._table = connection.read_parquet(_URL)
        self._types = dict(zip(self._table.columns, map(str, self._table.types), strict=True))

    @property
    def uuids(self) -> list[str]:
        return [name for name, kind in self._types.items() if kind == "UUID"]

    def row_groups(self) -> tuple[list[int], list[int]]:
        """The rows and the bytes of each."""
        groups = self._connection.execute(
            "SELECT max(row_group_num_rows), sum(total_uncompressed_size) FROM parquet_metadata(?) "
            "GROUP BY row_group_id ORDER BY row_group_id",
            [_URL],
        ).fetchall()
        return [rows for rows, _ in groups], [size for _, size in groups]

    def column_chunks(self, group: int) -> list[ColumnChunk]:
        chunks = self._connection.execute(
            "SELECT replace(path_in_schema, ', ', '.'), dictionary_page_offset, data_page_offset, "
            "total_compressed_size FROM parquet_metadata(?) WHERE row_group_id = ?",
            [_URL, group],
        ).fetchall()
        return [ColumnChunk.of(*chunk) for chunk in chunks]

    def schema(self, exclude: Sequence[str]) -> pa.Schema:
        """DuckDB takes no notice of the Arrow schema in a file, where durations are declared."""
        no_rows = self._table.select(self._selection(list(self._types))).limit(0)
        declared = {}
        if stored := self.metadata(b"ARROW:schema"):
            with suppress(ValueError, struct.error):
                declared = _arrow_fields(base64.b64decode(stored))
        fields = []
        for field in no_rows.to_arrow_reader().schema:
            code, parameter = declared.get(field.name, (None, None))
            if (code, parameter) == (_ARROW_INT, 128) and field.name not in exclude:
                raise OSError(f"column {quote(field.name)} is Int128 or UInt128: unsupported")
            if code == _ARROW_DURATION and parameter in _ARROW_UNITS:
                field = field.with_type(pa.duration(_ARROW_UNITS[parameter]))
            elif getattr(field.type, "tz", None):
                field = field.with_type(pa.timestamp(field.type.unit, "UTC"))
            fields.append(field)
        return pa.schema(fields)

    def batches(
        self, schema: pa.Schema, names: Sequence[str], rows: range, size: int
    ) -> Iterator[pa.RecordBatch]:
        query = (
            f"SELECT {self._selection(names)} FROM read_parquet('{_URL}', file_row_number = true) "
            f"WHERE file_row_number >= {rows.start} AND file_row_number < {rows.stop}"
        )
        for batch in self._connection.sql(query).to_arrow_reader(size):
            columns = [
                column.cast(kind) if pa.types.is_duration(kind := schema.field(n).type) else column
                for n, column in zip(names, batch.columns, strict=True)
            ]
            yield pa.RecordBatch.from_arrays(columns, list(names))

    def _selection(self, names: Sequence[str]) -> str:
        quoted = {name: '"' + name.replace('"', '""') + '"' for name in names}
        return ", ".join(
            f"{_CASTS.get(self._types.get(name, ''), '{}').format(sql)} AS {sql}"
            for name, sql in quoted.items()
        )

    def metadata(self, key: bytes) -> bytes | None:
        query = "SELECT key, value FROM parquet_kv_metadata(?)"
        return dict(self._connection.execute(query, [_URL]).fetchall()).get(key)


@contextmanager
def opened(path: str) -> Iterator[DuckFile]:
    """DuckDB's errors become OSErrors, as Arrow's are."""
    import duckdb
    import fsspec

    class OneFile(fsspec.AbstractFileSystem):
        """Gives DuckDB our own reader of URLs, and keeps it from taking a name for a glob."""

        protocol, cachable = "input", False

        def info(self, *_: Any, **__: Any) -> dict[str, Any]:
            with self._open() as file:
                return {"name": _URL, "type": "file", "size": file.seek(0, 2)}

        def modified(self, *_: Any) -> datetime:
            return datetime(2000, 1, 1)

        def _open(self, *_: Any, **__: Any) -> Any:
            return open_file(path)

    try:
        with duckdb.connect(config=_SETTINGS) as connection:
            connection.register_filesystem(OneFile())
            yield DuckFile(connection)
    except (duckdb.BinderException, duckdb.NotImplementedException) as error:
        raise OSError(f"unsupported: {error}") from None
    except (duckdb.Error, RuntimeError) as error:  # The latter for a name that is not UTF-8.
        raise OSError(str(error).replace(_URL, "it")) from None


def _arrow_fields(message: bytes) -> dict[str, tuple[int, int | None]]:
    """Each field's type code and first parameter, from a serialised Arrow schema.

    pyarrow refuses the whole schema if it lacks one type, so this walks the FlatBuffers tables.
    """
    data = message[8 if message.startswith(b"\xff" * 4) else 4 :]

    def number(code: str, at: int) -> int:
        return struct.unpack_from(f"<{code}", data, at)[0]

    def follow(at: int) -> int:
        return at + number("I", at)

    def slot(table: int, index: int) -> int:
        """Where a table's member is, or 0 if it has its default."""
        layout, entry = table - number("i", table), 4 + 2 * index
        offset = number("H", layout + entry) if entry < number("H", layout) else 0
        return offset and table + offset

    vector, fields = follow(slot(follow(slot(follow(0), 2)), 1)), {}
    for index in range(number("I", vector)):
        field = follow(vector + 4 + 4 * index)
        name, parameter = follow(slot(field, 0)), slot(follow(slot(field, 3)), 0)
        text = data[name + 4 : name + 4 + number("I", name)].decode()
        fields[text] = number("B", slot(field, 2)), number("B", parameter) if parameter else None
    return fields
