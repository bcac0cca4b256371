"""The scatter job: reads each unit, and assigns its rows to splits and output files."""

import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fullcount.data.column_formats import written_times
from fullcount.data.conversion import converted
from fullcount.data.ingest.blocks import block_writer, parts_in
from fullcount.data.ingest.hash_split import (
    BucketAssigner,
    Segment,
    SegmentWriter,
    split_hashes,
    splits_of_rows,
)
from fullcount.data.ingest.prescan import Features
from fullcount.data.ingest.row_ids import CopySketch
from fullcount.data.ingest.selection import SPLIT_COLUMN, Selection
from fullcount.data.ingest.settings import IngestSettings
from fullcount.data.observed_formats import Observed, observe
from fullcount.data.partition_profiles import Profiler, Profiles, write_profiles
from fullcount.data.readers import streams
from fullcount.data.readers.dataset import Dataset, InputUnit, UnitGroup
from fullcount.data.readers.tfrecord import Records
from fullcount.data.readers.tfrecord_reader import reader_of
from fullcount.data.uuids import uuids_as_bytes
from fullcount.engine import Receipt, map_in_order, reconcile
from fullcount.engine.kernels.columns import make_batch, named_columns
from fullcount.engine.kernels.hashing import hash_bytes
from fullcount.engine.kernels.packing import Packer
from fullcount.errors import naming
from fullcount.storage.files import atomic_path

RECORDS = pa.schema([("record", pa.large_binary())])
PROFILES_SUFFIX = ".profiles"
# The rows that are held at once to be written as parts. A row's hash takes memory too.
PART_BYTES, _HASH_BYTES = 72 * 2**20, 48

# Rows, the hash of each, and which are hashed whole.
_Hashed = tuple[pa.RecordBatch, np.ndarray, np.ndarray]


@dataclass
class _Scattered:
    """Where a group's rows went, what was observed of them, and its units' receipts.

    Attributes:
        first_split: In a split by time, that of the group's oldest kept row when it was scattered.
    """

    first_split: int = 0
    profiles: Path | None = None
    segments: list[Segment] = field(default_factory=list)
    receipts: list[Receipt] = field(default_factory=list)
    observed: dict[str, Observed] = field(default_factory=dict)
    features: Features = field(default_factory=Features)
    sketch: CopySketch = field(default_factory=CopySketch)

    @property
    def rows(self) -> int:
        return sum(block.rows for segment in self.segments for block in segment.blocks)


@dataclass(frozen=True)
class Scatter:
    """Called with each group of units.

    Attributes:
        file_splits: The split of each input file, if the input comes already split.
        copies_records: TFRecords go to TFRecords as they are, without being encoded again.
        part_schema: With it, rows are written as finished parts, and not spilled.
        row_ids: Columns that a row's hash leaves out, since its copies differ in them.
    """

    dataset: Dataset
    settings: IngestSettings
    assigner: BucketAssigner
    file_splits: Mapping[str, int]
    copies_records: bool
    selection: Selection
    packer: Packer
    part_schema: pa.Schema | None
    folder: Path
    row_ids: Sequence[str] = ()

    def __call__(self, group: UnitGroup) -> Receipt:
        random = np.random.default_rng([self.settings.seed, zlib.crc32(group.key.encode())])
        result, hashes_path = (
            _Scattered(self.first_split(group)),
            self.folder / f"{group.key}.hashes",
        )
        with (
            block_writer(self.folder / group.key, group.source, self.part_schema) as write,
            atomic_path(hashes_path) as temporary_hashes,
            temporary_hashes.open("wb") as hashes_file,
        ):
            segments = SegmentWriter(hashes_file, hashes_path)
            for held in self._held_at_once(self._hashed(group, result)):
                batches, *arrays = zip(*held, strict=True)
                hashes, keyless = map(np.concatenate, arrays)
                if self.selection.time_split:
                    splits = np.concatenate([batch[SPLIT_COLUMN].to_numpy() for batch in batches])
                    batches = tuple(map(_without_splits, batches))
                elif self.file_splits:
                    splits = np.full(len(hashes), self.file_splits[group.units[0].source])
                else:
                    splits = splits_of_rows(hashes, keyless, self.assigner.shares)
                buckets = self.assigner.assign(splits, random)
                segments.add(
                    write([*map(self.packer.pack, batches)], buckets), buckets, hashes, keyless
                )
                del batches
            result.segments = segments.finish()
        total = reconcile(group.units, result.receipts).total
        parts = parts_in([blocks for segment in result.segments for blocks in segment.batches])
        return Receipt(
            group.key, total.rows_in, result.rows, dict(total.rows_dropped), parts, result
        )

    def decided_by(self, group: UnitGroup) -> Any:
        """What a group's parts follow from. In a split by time, they may move to another split."""
        by_time, settings = self.selection.time_split, self.settings
        if by_time:
            division: Any = by_time.column, by_time.cuts_in(group.key)
        else:
            division = (
                self.file_splits.get(group.units[0].source),
                self.assigner.shares,
                settings.split_by,
                self.row_ids,
            )
        return (
            self.dataset.reading(group.units),
            self.selection.sql,
            division,
            bool(settings.profile_per),
        )

    @property
    def hashes_whole_rows(self) -> bool:
        """Whether rows are divided at random, here or by training, so that copies matter."""
        by_value = self.selection.time_split or self.settings.split_by
        is_needed = bool(self.settings.shares) or self.settings.links_parts
        return is_needed and not (by_value or self.copies_records)

    @property
    def unhashed(self) -> list[str]:
        """The derived columns are among them, so that adding one moves no row."""
        return [*self.settings.derive, *self.row_ids]

    def first_split(self, group: UnitGroup) -> int:
        return by_time.first_split_in(group.key) if (by_time := self.selection.time_split) else 0

    def _held_at_once(self, hashed: Iterator[_Hashed]) -> Iterator[list[_Hashed]]:
        held, size = list[_Hashed](), 0
        for entry in hashed:
            held.append(entry)
            size += streams.weight(entry[0].nbytes, len(entry[0])) + _HASH_BYTES * len(entry[0])
            if self.part_schema is None or size >= PART_BYTES * streams.widening(
                entry[0].num_columns
            ):
                yield held
                held.clear()
                size = 0
        if held:
            yield held

    def _hashed(self, group: UnitGroup, result: _Scattered) -> Iterator[_Hashed]:
        if not self.copies_records:
            profiles: list[Profiles] = []
            for batch in group.batches(partial(self._read, result=result, profiles=profiles)):
                observe(result.observed, batch, self.dataset.typed_text)
                yield batch, *self._hash([batch], result.sketch)
            if self.settings.profile_per:
                result.profiles = self.folder / f"{group.key}{PROFILES_SUFFIX}"
                with atomic_path(result.profiles) as path:
                    write_profiles(path, profiles)
            return
        for unit in group.units:
            hash_records, rows = partial(self._hash_records, unit=unit), 0
            for hashed in map_in_order(hash_records, reader_of(unit).records(unit)):
                rows += hashed[0].num_rows
                yield hashed
            result.receipts.append(Receipt(unit.key, rows, rows))

    def _read(
        self, unit: InputUnit, result: _Scattered, profiles: list[Profiles]
    ) -> Iterator[pa.RecordBatch]:
        rows, dropped = 0, Counter[str]()
        profiler = Profiler(untyped=self.dataset.format in ("csv", "jsonl"))
        for batch in self.dataset.read(unit, watch=profiler if self.settings.profile_per else None):
            rows += batch.num_rows
            if self.dataset.schema is None:
                result.features.add(batch, unit.source)
            with naming(unit.source):
                kept = self.selection(batch, dropped)
            if kept.num_rows or not batch.num_rows:
                yield kept
        profiles.append(profiler.profiles())
        result.receipts.append(Receipt(unit.key, rows, rows - dropped.total(), dict(+dropped)))

    def _hash(
        self, batches: Sequence[pa.RecordBatch], sketch: CopySketch | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        is_ready_made = self.file_splits and not self.hashes_whole_rows
        if is_ready_made or self.selection.time_split or not batches:
            return _unhashed(sum(batch.num_rows for batch in batches))
        derived = self.settings.derive
        # Times and UUIDs count as written, or rows would move between splits with an upgrade.
        spelled = written_times(self.dataset.formats)
        uuids = [name for name in self.dataset.uuids if name not in derived]
        hashed = []
        for batch in batches:
            written = uuids_as_bytes(converted(batch, spelled), uuids)
            hashed.append(split_hashes(written, self.settings.split_by, self.unhashed))
            if sketch and self.hashes_whole_rows and not self.row_ids:
                sketch.add(written, hashed[-1][0], derived)
        hashes, keyless = map(np.concatenate, zip(*hashed, strict=True))
        return hashes, keyless

    def _hash_records(self, records: Records, unit: InputUnit) -> _Hashed:
        payloads = records.payloads()
        if self.settings.opaque_records:
            records.verify()
            hashes, keyless = _unhashed(len(payloads))
            if not self.file_splits:
                hashes, keyless = hash_bytes(payloads), ~keyless
        else:
            batches, bad = reader_of(unit).decode(records, () if self.file_splits else None)
            hashes, keyless = self._hash(batches)
            if bad:
                payloads = payloads.take(np.delete(np.arange(len(payloads)), bad))
        return pa.RecordBatch.from_arrays([payloads], schema=RECORDS), hashes, keyless


def _without_splits(batch: pa.RecordBatch) -> pa.RecordBatch:
    columns = named_columns(batch)
    del columns[SPLIT_COLUMN]
    return make_batch(columns, batch.num_rows)


def _unhashed(rows: int) -> tuple[np.ndarray, np.ndarray]:
    return np.zeros(rows, np.uint64), np.zeros(rows, bool)
