"""The first job: reads each unit and deals its rows to splits and output files."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from fullcount.engine import Receipt, map_in_order
from fullcount.errors import naming
from fullcount.ingest.pieces import Piece, spill_file, write_buckets
from fullcount.ingest.settings import IngestSettings
from fullcount.ingest.splitting import choose_splits, split_hashes
from fullcount.kernels.columns import list_parts, named_columns
from fullcount.kernels.hashing import hash_bytes
from fullcount.readers.bundles import Bundle
from fullcount.readers.dataset import Dataset, InputUnit
from fullcount.readers.tfrecord.framing import Records
from fullcount.readers.tfrecord.reader import merge_feature_types, reader_of
from fullcount.storage.files import atomic_path

RECORDS = pa.schema([("record", pa.large_binary())])


@dataclass
class Scattered:
    """A bundle's pieces by split and file, and for TFRecord what its features turned out to be.

    `receipts` are those of its units.
    """

    pieces: dict[tuple[int, int], list[Piece]] = field(default_factory=dict)
    receipts: list[Receipt] = field(default_factory=list)
    keyless: int = 0
    kinds: dict[str, pa.DataType] = field(default_factory=dict)
    lists: set[str] = field(default_factory=set)

    @property
    def rows(self) -> int:
        return sum(piece.rows for pieces in self.pieces.values() for piece in pieces)


@dataclass(frozen=True)
class Scatter:
    """Called with each bundle of units.

    Attributes:
        buckets: How many buckets each split's rows are dealt into.
        premade: The split of each input file, if the input comes already split.
        copies_records: TFRecords go to TFRecords as they are, without being encoded again.
    """

    dataset: Dataset
    settings: IngestSettings
    buckets: Sequence[int]
    premade: Mapping[str, int]
    copies_records: bool
    folder: Path

    def __call__(self, bundle: Bundle) -> Receipt:
        random = np.random.default_rng([self.settings.seed, zlib.crc32(bundle.key.encode())])
        result, rows_in = Scattered(defaultdict(list)), 0
        counts, path = np.array(self.buckets), self.folder / bundle.key
        with atomic_path(path) as temporary, spill_file(temporary) as file:
            for batch, hashes, keyless in self._hashed(bundle, result):
                rows_in += batch.num_rows
                result.keyless += keyless
                if hashes is None:
                    splits = np.full(batch.num_rows, self.premade[bundle.units[0].source])
                else:
                    splits = choose_splits(hashes, list(self.settings.shares.values()))
                dealt = splits * counts.max() + random.integers(counts[splits])
                for bucket, piece in write_buckets(batch, dealt, file, bundle.source, path):
                    result.pieces[divmod(bucket, int(counts.max()))].append(piece)
        return Receipt(bundle.key, rows_in, result.rows, value=result)

    def _hashed(
        self, bundle: Bundle, result: Scattered
    ) -> Iterator[tuple[pa.RecordBatch, np.ndarray | None, int]]:
        if not self.copies_records:
            for batch in bundle.batches(partial(self._read, result=result)):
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

    def _hash(self, batches: Sequence[pa.RecordBatch]) -> tuple[np.ndarray | None, int]:
        if self.premade:
            return None, 0
        found = [split_hashes(batch, self.settings.split_by) for batch in batches]
        hashes = np.concatenate([np.empty(0, np.uint64), *(hashes for hashes, _ in found)])
        return hashes, sum(keyless for _, keyless in found)

    def _hash_records(
        self, records: Records, unit: InputUnit
    ) -> tuple[pa.RecordBatch, np.ndarray | None, int]:
        payloads = records.payloads()
        if self.settings.opaque_records:
            records.verify()
            hashes, keyless = None if self.premade else hash_bytes(payloads), 0
        else:
            batches, bad = reader_of(unit).decode(records, () if self.premade else None)
            hashes, keyless = self._hash(batches)
            if bad:
                payloads = payloads.take(np.delete(np.arange(len(payloads)), bad))
        return pa.RecordBatch.from_arrays([payloads], schema=RECORDS), hashes, keyless


def _note_features(result: Scattered, batch: pa.RecordBatch, source: str) -> None:
    with naming(source):
        merge_feature_types(result.kinds, batch.schema)
    for name, column in named_columns(batch).items():
        lengths, values = list_parts(column)
        if lengths.max(initial=0) > 1 or len(values) != len(column) - column.null_count:
            result.lists.add(name)
