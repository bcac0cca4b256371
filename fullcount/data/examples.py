"""Reads, writes and publishes the Examples artifact.

It has a `Split-<name>/` folder of data files for each split, and a manifest that lists them.
"""

import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from isal import igzip

from fullcount.data.column_formats import ColumnFormats, from_stored
from fullcount.data.feature_types import to_tfx_batch
from fullcount.data.manifest import (
    Manifest,
    check_size,
    data_sizes,
    listed_files,
    read_manifest,
    write_manifest,
)
from fullcount.data.readers import streams
from fullcount.data.readers.dataset import Dataset, Scoring
from fullcount.data.readers.planning import plan_files
from fullcount.data.readers.streams import random_access
from fullcount.data.readers.tables import Listing, find_input
from fullcount.data.readers.tf_example_encoder import encode_examples
from fullcount.data.readers.tfrecord import frame
from fullcount.engine import Ledger, OutputFile, Parallelism, Receipt
from fullcount.errors import InputError, LedgerError, require_known
from fullcount.read_options import ReadOptions
from fullcount.storage.client import concurrently
from fullcount.storage.digests import DigestingFile, digest_of, folder_digests, remember
from fullcount.storage.files import temporary_name, work_area
from fullcount.storage.layout import SUFFIXES, data_files, split_folder, split_folders, split_of
from fullcount.storage.listing_cache import cache_listing, cached_listing
from fullcount.storage.locations import link_files
from fullcount.storage.mirror import is_unfetched
from fullcount.storage.paths import Paths, StrPath

# Row groups are the work units of later stages, and the grain of a training shard.
_ROW_GROUP_BYTES = 16 * 2**20
# Giving up early on columns of many distinct values writes 30% faster, for 12% more bytes.
_DICTIONARY_BYTES = 2**16
# tf.Example repeats every name in every row, so it is encoded in smaller slices.
_ENCODED_CELLS = 500_000


@dataclass(frozen=True)
class Examples:
    """An Examples artifact, ours or stock."""

    uri: Path
    splits: Sequence[str]
    format: str
    # None if the manifest has none: it is of version 1, or records were copied undecoded.
    formats: ColumnFormats | None = None
    # The manifest, unless a stock component wrote them.
    manifest: Manifest | None = None

    @property
    def details(self) -> Mapping[str, Any]:
        return self.manifest.details if self.manifest else {}

    def digest(self, split: str) -> str | None:
        """A digest of the split's files, or None if no manifest lists any."""
        files = self.manifest.files if self.manifest else ()
        digests = [file.digest for file in files if split_of(Path(file.path).parent) == split]
        return digest_of(digests) if digests else None

    def identity(self, split: str) -> str:
        """A digest of the split's name and files, even if that takes reading them."""
        return digest_of(
            [split, self.digest(split) or folder_digests(split_folder(self.uri, split))]
        )

    def dataset(self, split: str) -> Dataset:
        """One split, after checking its files against the manifest. A run plans it once."""
        require_known(split, self.splits, f"{self.uri} has no split {{}}")
        folder, options = split_folder(self.uri, split), ReadOptions(format=self.format)
        if dataset := cached_listing(key := (folder, self.digest(split))):
            listed_files(folder)
            return dataset
        # Neither format needs a prescan here, so nothing that the plan refers to is left in it.
        with work_area() as work_dir:
            dataset = open_dataset(folder, options, Parallelism(), work_dir)
        if self.digest(split):
            cache_listing(key, dataset, "run")
        return dataset


def open_examples(uri: StrPath) -> Examples:
    uri = Path(uri).absolute()
    if manifest := read_manifest(uri):
        details = manifest.details
        return Examples(
            uri,
            details["splits"],
            details["format"],
            from_stored(details.get("readings")),
            manifest,
        )
    if not (splits := list(split_folders(uri))):
        raise InputError(f"{uri} is not an Examples artifact: it has no folder for any split.")
    is_parquet = any(file.suffix == SUFFIXES["parquet"] for file in data_files(uri))
    return Examples(uri, splits, "parquet" if is_parquet else "tfrecord")


def open_dataset(
    path: Paths,
    options: ReadOptions,
    parallelism: Parallelism,
    work_dir: StrPath,
    scoring: Scoring | None = None,
    may_copy: bool = False,
) -> Dataset:
    """Plans any input, after checking it against its manifest if it is an artifact of ours.

    `work_dir` must outlive the dataset.
    """
    if isinstance(path, str | os.PathLike) and (listed := listed_files(path)) is not None:
        return plan_files(Listing(list(listed)), options, parallelism, work_dir, listed)
    return plan_files(
        find_input(path), options, parallelism, work_dir, scoring=scoring, may_copy=may_copy
    )


def publish_examples(
    uri: StrPath,
    staging: StrPath,
    splits: Sequence[str],
    format: str,
    ledger: Ledger,
    receipts: Sequence[Receipt],
    details: Mapping[str, Any] | None = None,
) -> dict[str, int]:
    """Checks the staged files against the receipts and the ledger, then links them into `uri`.

    Returns the rows in each split.
    """
    outputs = [output for receipt in receipts for output in receipt.outputs]
    _check_staged(Path(staging), outputs, format)
    named = {os.path.relpath(output.path, staging): output for output in outputs}
    return link_examples(uri, named, splits, format, ledger, details)


def link_examples(
    uri: StrPath,
    files: Mapping[str, OutputFile],
    splits: Sequence[str],
    format: str,
    ledger: Ledger,
    details: Mapping[str, Any] | None = None,
) -> dict[str, int]:
    """Makes an artifact of `files`, by their names in it. Returns the rows in each split."""
    written = sum(file.rows for file in files.values())
    if written != ledger.total.rows_out:
        raise LedgerError(
            f"{uri}: the files hold {written:,} rows but the ledger kept "
            f"{ledger.total.rows_out:,}. Nothing was published."
        )
    rows = dict.fromkeys(splits, 0)
    for split in splits:
        split_folder(uri, split).mkdir(parents=True, exist_ok=True)
    for file in (file for file in files.values() if not is_unfetched(file.path)):
        size = os.path.getsize(file.path) if os.path.exists(file.path) else None
        check_size(file.path, size, file, "Nothing was published.")
    link_files((Path(file.path), Path(uri, name)) for name, file in files.items())
    # A new link changes a file's state, but not its digest.
    remember("", {file.path: file.digest for file in files.values()})
    for name, file in files.items():
        rows[str(split_of(Path(name).parent))] += file.rows
    described = {**(details or {}), "format": format, "splits": list(splits), "split_rows": rows}
    write_manifest(
        uri, ledger, described, [replace(file, path=name) for name, file in files.items()]
    )
    return rows


def _check_staged(staging: Path, outputs: Sequence[OutputFile], format: str) -> None:
    claims = Counter(Path(output.path) for output in outputs)
    for path in (sizes := data_sizes(staging)):
        if claims[path] != 1:
            raise LedgerError(f"{path} is on {claims[path]} receipts. Nothing was published.")
    for output in outputs:
        check_size(output.path, sizes.get(Path(output.path)), output, "Nothing was published.")
    counted = outputs if format == "parquet" else []
    for output, rows in zip(counted, concurrently(_parquet_rows, counted), strict=True):
        if rows != output.rows:
            raise LedgerError(
                f"{output.path} holds {rows:,} rows, not {output.rows:,}. Nothing was published."
            )


def _parquet_rows(output: OutputFile) -> int:
    with random_access(output.path) as file:
        return pq.read_metadata(file).num_rows


def _row_group_bytes(columns: int) -> int:
    return _ROW_GROUP_BYTES * streams.widening(columns)


class ExamplesWriter:
    """Writes batches as "parquet" or gzip "tfrecord". The file appears only on `close`.

    `schema` may be left out if there is at least one batch. As a context manager, it removes an
    unfinished file. The columns in `varied` seldom repeat a value, so no dictionary is tried.
    """

    def __init__(
        self,
        path: StrPath,
        format: str,
        schema: pa.Schema | None = None,
        varied: Collection[str] = (),
    ) -> None:
        self._varied = varied
        self._path = Path(path)
        self._temporary = temporary_name(self._path)
        self._schema = schema
        self._rows = 0
        self._pending: list[pa.RecordBatch] = []
        self._sizes = [0]  # The bytes before each pending batch, and in all.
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
        self.hold(batch)
        if self._sizes[-1] >= _row_group_bytes(batch.num_columns):
            self._flush()

    def hold(self, batch: pa.RecordBatch) -> None:
        """Adds rows to a Parquet file, to be written with the next ones in even row groups."""
        self._rows += batch.num_rows
        self._pending.append(batch)
        self._sizes.append(self._sizes[-1] + streams.weight(batch.nbytes, batch.num_rows))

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
                write_statistics=False,  # They take time, and no step skips rows by them.
                write_batch_size=2**12,
                use_dictionary=not self._varied
                or [n for n in self._schema.names if n not in self._varied],
                dictionary_pagesize_limit=_DICTIONARY_BYTES,
            )
        table = pa.Table.from_batches(self._pending, self._schema)
        if table.num_rows:
            for first, end in pairwise(self._row_group_bounds(table.num_columns)):
                self._parquet.write_table(table.slice(first, end - first), end - first)
        self._pending, self._sizes = [], [0]

    def _row_group_bounds(self, columns: int) -> list[int]:
        """Groups of equal bytes. Long values may all lie in a few of the rows."""
        groups = max(1, self._sizes[-1] // _row_group_bytes(columns))
        rows = np.cumsum([0, *map(len, self._pending)])
        cuts = np.interp(np.arange(1, groups) * self._sizes[-1] / groups, self._sizes, rows)
        return sorted({0, *cuts.astype(int).tolist(), int(rows[-1])})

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
