"""Writes one file of an Examples artifact."""

from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from isal import igzip

from fullcount.engine import OutputFile
from fullcount.readers import limits
from fullcount.readers.feature_types import to_tfx_batch
from fullcount.readers.tfrecord.encoder import encode_examples
from fullcount.readers.tfrecord.framing import frame
from fullcount.storage.digests import DigestingFile
from fullcount.storage.files import temporary_name
from fullcount.storage.paths import StrPath

# Row groups are the work units of later stages, and the grain of a training shard.
_ROW_GROUP_BYTES = 16 * 2**20
# Giving up early on columns of many distinct values writes 30% faster, for 12% more bytes.
_DICTIONARY_BYTES = 2**16
# tf.Example repeats every name in every row, so it is encoded in smaller slices.
_ENCODED_CELLS = 500_000


def _row_group_bytes(columns: int) -> int:
    return _ROW_GROUP_BYTES * limits.widening(columns)


class ExamplesWriter:
    """Writes batches as "parquet" or gzip "tfrecord". The file appears only on `close`.

    `schema` may be left out if there is at least one batch. As a context manager, it removes an
    unfinished file.
    """

    def __init__(self, path: StrPath, format: str, schema: pa.Schema | None = None) -> None:
        self._path = Path(path)
        self._temporary = temporary_name(self._path)
        self._schema = schema
        self._rows = 0
        self._pending: list[pa.RecordBatch] = []
        self._pending_bytes = 0
        self._parquet: Any = None
        self._gzip: Any = None
        self._file = DigestingFile(self._temporary)
        if format == "tfrecord":
            self._gzip = igzip.IGzipFile("", "wb", compresslevel=1, fileobj=self._file, mtime=0)

    def write(self, batch: pa.RecordBatch, missing_as_empty: bool = False) -> None:
        """Adds rows. `missing_as_empty` writes tf.Examples the way stock CsvExampleGen does."""
        if self._gzip is not None:
            step = max(1, _ENCODED_CELLS // max(1, batch.num_columns))
            for start in range(0, batch.num_rows, step):
                features = to_tfx_batch(batch.slice(start, step))
                self.write_records(encode_examples(features, missing_as_empty))
            return
        self._rows += batch.num_rows
        self._pending.append(batch)
        self._pending_bytes += limits.weight(batch.nbytes, batch.num_rows)
        if self._pending_bytes >= _row_group_bytes(batch.num_columns):
            self._flush()

    def write_records(self, records: pa.Array) -> None:
        """Adds serialised records to a TFRecord file."""
        self._gzip.write(frame(records))
        self._rows += len(records)

    def close(self) -> OutputFile:
        if self._gzip is None:
            self._flush()
        self._close_file()
        size = self._temporary.stat().st_size
        self._temporary.replace(self._path)
        return OutputFile(str(self._path), self._rows, size, self._file.digest.hexdigest())

    def _flush(self) -> None:
        if self._parquet is None:
            if self._schema is None:
                self._schema = self._pending[0].schema if self._pending else pa.schema([])
            # Buffered, since each write to a Python file takes the GIL.
            self._sink = pa.output_stream(self._file, compression=None, buffer_size=2**20)
            self._parquet = pq.ParquetWriter(
                self._sink,
                self._schema,
                version="2.6",
                write_statistics=False,  # They take time, and shuffled rows make them useless.
                write_batch_size=2**12,
                dictionary_pagesize_limit=_DICTIONARY_BYTES,
            )
        table = pa.Table.from_batches(self._pending, self._schema)
        if table.num_rows:
            groups = max(1, self._pending_bytes // _row_group_bytes(table.num_columns))
            self._parquet.write_table(table, row_group_size=-(-table.num_rows // groups))
        self._pending, self._pending_bytes = [], 0

    def _close_file(self) -> None:
        with self._file:
            if self._gzip is not None:
                self._gzip.close()
            elif self._parquet is not None:
                with self._sink:
                    self._parquet.close()

    def __enter__(self) -> "ExamplesWriter":
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if not self._file.closed:
                self._close_file()
        finally:
            self._temporary.unlink(missing_ok=True)
