"""Parquet that pyarrow 10 cannot read: DuckDB reads newer types and encodings, Polars odd gzip."""

import base64
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any

import pyarrow as pa

from fullcount.data.readers.streams import open_file
from fullcount.engine.kernels.columns import single_batch
from fullcount.errors import quote

_URL = "input://file"
_SETTINGS: Any = {"threads": 1, "temp_directory": "", "autoinstall_known_extensions": False}
# As pyarrow would give them. A variant has no column type but text.
_CASTS = {
    "UUID": "unhex(replace({}::VARCHAR, '-', ''))",
    "VARIANT": "{}::JSON::VARCHAR",
    "TIME WITH TIME ZONE": "{}::TIME",
}


class DuckFile:
    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._table = connection.read_parquet(_URL)
        self._types = dict(zip(self._table.columns, map(str, self._table.types), strict=True))

    def row_groups(self) -> tuple[list[int], list[int]]:
        """Their rows and their sizes."""
        found = self._connection.execute(
            "SELECT max(row_group_num_rows), sum(total_uncompressed_size) FROM parquet_metadata(?) "
            "GROUP BY row_group_id ORDER BY row_group_id",
            [_URL],
        ).fetchall()
        return [rows for rows, _ in found], [size for _, size in found]

    def schema(self, exclude: Sequence[str]) -> pa.Schema:
        """DuckDB takes no notice of the Arrow schema in a file, where durations are declared."""
        import polars

        nothing = self._table.select(self._selection(list(self._types))).limit(0)
        schema = nothing.to_arrow_reader().schema
        declared = {}
        if stored := self._metadata(b"ARROW:schema"):
            with suppress(Exception, polars.exceptions.PanicException):
                declared = polars.read_ipc_stream(base64.b64decode(stored)).schema
        fields = []
        for field in schema:
            kind = declared.get(field.name)
            if kind in (polars.Int128, polars.UInt128) and field.name not in exclude:
                raise OSError(f"column {quote(field.name)} is {kind}, which is unsupported")
            if isinstance(kind, polars.Duration):
                field = field.with_type(pa.duration(kind.time_unit))
            elif getattr(field.type, "tz", None):
                field = field.with_type(pa.timestamp(field.type.unit, "UTC"))
            fields.append(field)
        return pa.schema(fields)

    def indexes(self) -> list[str]:
        return pandas_indexes(self._metadata(b"pandas"))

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
            f"{_CASTS.get(self._types.get(name, ''), '{}').format(own)} AS {own}"
            for name, own in quoted.items()
        )

    def _metadata(self, key: bytes) -> bytes | None:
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


def polars_batches(
    path: str, names: Sequence[str], rows: range, size: int
) -> Iterator[pa.RecordBatch]:
    import polars

    try:
        with open_file(path) as file:
            frame = polars.scan_parquet(file).select(map(polars.selectors.by_name, names))
            for start in rows[::size]:
                found = frame.slice(start, min(size, rows.stop - start)).collect()
                yield single_batch(found.to_arrow(compat_level=polars.CompatLevel.oldest()))
    except (polars.exceptions.PolarsError, polars.exceptions.PanicException) as error:
        raise OSError(f"pages of several gzip members are unsupported here: {error}") from None


def pandas_indexes(stored: bytes | None) -> list[str]:
    """The columns that pandas' metadata names as its index. A RangeIndex takes none."""
    with suppress(TypeError, ValueError, KeyError):
        return [own for own in json.loads(stored or "")["index_columns"] if isinstance(own, str)]
    return []
