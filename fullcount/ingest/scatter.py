"""The first job: reads each unit and deals its rows to splits and output files."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from fullcount.engine import Receipt, map_in_order
from fullcount.errors import naming
from fullcount.ingest.copies import Stretch, StretchWriter
from fullcount.ingest.pieces import spill_file, write_buckets
from fullcount.ingest.settings import IngestSettings
from fullcount.ingest.splitting import Dealer, choose_splits, split_hashes
from fullcount.kernels.columns import list_parts, named_columns
from fullcount.kernels.hashing import hash_bytes
from fullcount.readers.bundles import Bundle
from fullcount.readers.dataset import Dataset, InputUnit
from fullcount.readers.observing import Observed, observe
from fullcount.readers.tfrecord.framing import Records
from fullcount.readers.tfrecord.reader import merge_feature_types, reader_of
from fullcount.storage.files import atomic_path

RECORDS = pa.schema([("record", pa.large_binary())])

# Rows, the hash of each, and which are hashed whole.
Hashed = tuple[pa.RecordBatch, np.ndarray, np.ndarray]


@dataclass
class Scattered:
    """How a bundle's rows were dealt, what they held, and for TFRecord which features they had.

    `receipts` are those of its units.
    """

    stretches: list[Stretch] = field(default_factory=list)
    receipts: list[Receipt] = field(default_factory=list)
    observed: dict[str, Observed] = field(default_factory=dict)
    kinds: dict[str, pa.DataType] = field(default_factory=dict)
    lists: set[str] = field(default_factory=set)

    @property
    def rows(self) -> int:
        return sum(piece.rows for stretch in self.stretches for piece in stretch.pieces)


@dataclass(frozen=True)
class Scatter:
    """Called with each bundle of units.

    Attributes:
        premade: The split of each input file, if the input comes already split.
        copies_records: TFRecords go to TFRecords as they are, without being encoded again.
    """

    dataset: Dataset
    settings: IngestSettings
    dealer: Dealer
    premade: Mapping[str, int]
    copies_records: bool
    folder: Path

    def __call__(self, bundle: Bundle) -> Receipt:
        random = np.random.default_rng([self.settings.seed, zlib.crc32(bundle.key.encode())])
        result, rows_in = Scattered(), 0
        path, hashes_path = self.folder / bundle.key, self.folder / f"{bundle.key}.hashes"
        with (
            atomic_path(path) as temporary,
            spill_file(temporary) as file,
            atomic_path(hashes_path) as temporary_hashes,
            temporary_hashes.open("wb") as hashes_file,
        ):
            stretches = StretchWriter(hashes_file, hashes_path)
            for batch, hashes, keyless in self._hashed(bundle, result):
                rows_in += batch.num_rows
                if self.premade:
                    splits = np.full(batch.num_rows, self.premade[bundle.units[0].source])
                else:
                    splits = choose_splits(hashes, self.dealer.shares)
                buckets = self.dealer.deal(splits, random)
                dealt = list(write_buckets(batch, buckets, file, bundle.source, path))
                stretches.add(dealt, buckets, hashes, keyless)
            result.stretches = stretches.finish()
        return Receipt(bundle.key, rows_in, result.rows, value=result)

    def _hashed(self, bundle: Bundle, result: Scattered) -> Iterator[Hashed]:
        if not self.copies_records:
            for batch in bundle.batches(partial(self._read, result=result)):
                observe(result.observed, batch)
                yield batch, *self._hash([batch])
            return
        for unit in bundle.units:
            hash_records, rows = partial(self._hash_records, unit=unit), 0
            for hashed in map_in_order(hash_records, reader_of(unit).records(unit)):
                rows += hashed[0].num_rows
                yield hashed
            result.receipts.append(Receipt(unit.key, rows, rows))

    def _read(self, unit: InputUnit, result: Scattered) -> Iterator[pa.RecordBatch]:
        rows = 0
        for batch in self.dataset.read(unit):
            rows += batch.num_rows
            if self.dataset.schema is None:
                _note_features(result, batch, unit.source)
            yield batch
        result.receipts.append(Receipt(unit.key, rows, rows))

    def _hash(self, batches: Sequence[pa.RecordBatch]) -> tuple[np.ndarray, np.ndarray]:
        if self.premade or not batches:
            return _unhashed(sum(batch.num_rows for batch in batches))
        found = [split_hashes(batch, self.settings.split_by) for batch in batches]
        hashes, keyless = map(np.concatenate, zip(*found, strict=True))
        return hashes, keyless

    def _hash_records(self, records: Records, unit: InputUnit) -> Hashed:
        payloads = records.payloads()
        if self.settings.opaque_records:
            records.verify()
            hashes, keyless = _unhashed(len(payloads))
            if not self.premade:
                hashes, keyless = hash_bytes(payloads), ~keyless
        else:
            batches, bad = reader_of(unit).decode(records, () if self.premade else None)
            hashes, keyless = self._hash(batches)
            if bad:
                payloads = payloads.take(np.delete(np.arange(len(payloads)), bad))
        return pa.RecordBatch.from_arrays([payloads], schema=RECORDS), hashes, keyless


def _unhashed(rows: int) -> tuple[np.ndarray, np.ndarray]:
    return np.zeros(rows, np.uint64), np.zeros(rows, bool)


def _note_features(result: Scattered, batch: pa.RecordBatch, source: str) -> None:
    with naming(source):
        merge_feature_types(result.kinds, batch.schema)
    for name, column in named_columns(batch).items():
        lengths, values = list_parts(column)
        if lengths.max(initial=0) > 1 or len(values) != len(column) - column.null_count:
            result.lists.add(name)
