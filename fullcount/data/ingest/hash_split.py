"""Assigns each row to a split, by its hash and by how many copies of it come earlier.

The scatter job counts only the copies among the rows that it holds, and records each row's hash. A
second job counts, for a range of hashes at a time, the copies in earlier segments of the input. A
third moves the rows whose split that changes, or that are to join their copies.

Input without copies costs three sorts of its hashes.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from fullcount.data.ingest.blocks import Block, BucketBlocks, block_writer, parts_in, read_block
from fullcount.data.readers.schemas import concatenate
from fullcount.engine import Parallelism, Receipt, Unit, always, reconcile, run_units
from fullcount.engine.kernels.buffers import offsets_of
from fullcount.engine.kernels.hashing import hash_copies, hash_keys, hash_rows
from fullcount.engine.kernels.selection import reordered
from fullcount.engine.unit_cache import run_cached
from fullcount.storage.byte_ranges import ByteRange, read_array
from fullcount.storage.files import atomic_path

# Stored in the manifest. A change to anything here, or to the hashes, needs a new one.
SPLIT_HASH_VERSION = 3

# Rows in a segment and hashes in a range. Each takes about 60 bytes while it is processed.
SEGMENT_ROWS = 2**20
RANGE_HASHES = 2**21
_STEP_BITS = 54
_STEPS = np.arange(2 ** (64 - _STEP_BITS), dtype=np.uint64) << np.uint64(_STEP_BITS)
_ROW = np.dtype([("hash", np.uint64), ("bucket", np.uint32), ("keyless", bool)])
_EARLIER = np.dtype([("hash", np.uint64), ("copies", np.int64)])


def split_hashes(
    batch: pa.RecordBatch, key: str | None, besides: Collection[str] = ()
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's hash, and which rows have no key and so are hashed whole.

    A whole row's hash leaves out the columns `besides`.
    """
    if key is None or key not in batch.schema.names:
        return hash_rows(batch, besides), np.ones(batch.num_rows, bool)
    hashes = hash_keys(batch.column(key))
    keyless = hashes == 0
    if keyless.any():
        hashes[keyless] = hash_rows(batch.filter(pa.array(keyless)), besides)
    return hashes, keyless


def choose_splits(hashes: np.ndarray, shares: Sequence[int]) -> np.ndarray:
    """Each row's split number. 2:1 and 4:2 are the same split, and 3:1 moves few rows from 2:1."""
    bounds = [(sum(shares[: index + 1]) << 64) // sum(shares) for index in range(len(shares) - 1)]
    return np.searchsorted(np.array(bounds, np.uint64), hashes, side="right")


def splits_of_rows(hashes: np.ndarray, keyless: np.ndarray, shares: Sequence[int]) -> np.ndarray:
    """Each row's split number, if no copy of it came before these rows."""
    if _repeats(np.sort(whole := hashes[keyless])):
        hashes = hashes.copy()
        hashes[keyless] = hash_copies(whole, _copies_before(whole, np.ones(len(whole), np.int64)))
    return choose_splits(hashes, shares)


@dataclass(frozen=True)
class BucketAssigner:
    """Numbers the buckets of all splits in one series. `counts` has each split's buckets."""

    shares: Sequence[int]
    counts: Sequence[int]

    def assign(self, splits: np.ndarray, random: np.random.Generator) -> np.ndarray:
        if max(self.counts) == 1:
            return splits
        return splits * max(self.counts) + random.integers(np.array(self.counts)[splits])

    def reassign(
        self,
        buckets: np.ndarray,
        hashes: np.ndarray,
        ranks: np.ndarray,
        random: np.random.Generator,
    ) -> np.ndarray:
        """The buckets of rows that have `ranks` copies before them.

        Each copy is hashed by itself. Round-robin would give every split the same share of each
        label for each set of features, and a model that learned that noise would score well.
        """
        splits = choose_splits(hash_copies(hashes, ranks), self.shares)
        return np.where(splits == buckets // max(self.counts), buckets, self.assign(splits, random))

    def location_of(self, bucket: int) -> tuple[int, int]:
        """The bucket's split, and its number within that split."""
        return divmod(bucket, max(self.counts))


@dataclass(frozen=True)
class Segment:
    """Consecutive batches, whose hashes are sorted together to find copies.

    At `offset` in `path` are the sorted hashes of the keyless rows, then a `_ROW` for every row.
    `step_offsets` index those hashes: they say where each of `_STEPS` would be inserted. `copies`
    counts the rows that repeat an earlier one in the segment.
    """

    path: Path
    offset: int
    step_offsets: np.ndarray
    copies: int
    batches: Sequence[BucketBlocks]

    @property
    def keyless(self) -> int:
        return int(self.step_offsets[-1])

    @property
    def blocks(self) -> list[Block]:
        return [block for batch in self.batches for _, block in batch]

    @property
    def rows_span(self) -> ByteRange:
        size = _ROW.itemsize * sum(block.rows for block in self.blocks)
        return ByteRange(str(self.path), self.offset + 8 * self.keyless, size)

    def hashes_span(self, low: int, high: int) -> ByteRange:
        """The bytes that hold the hashes from `low` to `high`, both included."""
        first, end = self.step_offsets[[low >> _STEP_BITS, (high >> _STEP_BITS) + 1]].tolist()
        return ByteRange(str(self.path), self.offset + 8 * first, 8 * (end - first))

    def count_hashes(self, low: int, high: int) -> tuple[np.ndarray, np.ndarray]:
        """The distinct hashes in that range, and how often each occurs."""
        near = _read(self.hashes_span(low, high), np.dtype(np.uint64))
        hashes = near[
            near.searchsorted(np.uint64(low)) : near.searchsorted(np.uint64(high), "right")
        ]
        if not self.copies:
            return hashes, np.broadcast_to(1, len(hashes))
        starts = _group_starts(hashes)
        return hashes[starts], np.diff(starts, append=len(hashes))


def _read(byte_range: ByteRange, dtype: np.dtype) -> np.ndarray:
    if not byte_range.size:
        return np.empty(0, dtype)
    return read_array(byte_range.path, byte_range.offset, dtype, byte_range.size // dtype.itemsize)


@dataclass
class SegmentWriter:
    """Records each row's hash and bucket in `file`, which will be renamed to `path`."""

    file: BinaryIO
    path: Path
    _segments: list[Segment] = field(default_factory=list)
    _batches: list[BucketBlocks] = field(default_factory=list)
    _rows: list[np.ndarray] = field(default_factory=list)

    def add(
        self, assigned: BucketBlocks, buckets: np.ndarray, hashes: np.ndarray, keyless: np.ndarray
    ) -> None:
        rows = np.empty(len(buckets), _ROW)
        rows["hash"], rows["bucket"], rows["keyless"] = hashes, buckets, keyless
        self._batches.append(assigned)
        self._rows.append(rows)
        if sum(map(len, self._rows)) >= SEGMENT_ROWS:
            self._end_segment()

    def finish(self) -> list[Segment]:
        if self._batches:
            self._end_segment()
        return self._segments

    def _end_segment(self) -> None:
        rows, offset = np.concatenate(self._rows), self.file.tell()
        hashes = np.sort(rows["hash"][rows["keyless"]])
        self.file.writelines([hashes.tobytes(), rows.tobytes()])
        step_offsets = np.append(hashes.searchsorted(_STEPS), len(hashes)).astype(np.int32)
        copies = int((hashes[1:] == hashes[:-1]).sum())
        self._segments.append(Segment(self.path, offset, step_offsets, copies, self._batches))
        self._batches, self._rows = [], []


@dataclass(frozen=True)
class _HashRange(Unit):
    low: int = 0
    high: int = 0
    segments: Sequence[Segment] = ()

    def reads(self) -> Iterator[ByteRange]:
        return (segment.hashes_span(self.low, self.high) for segment in self.segments)


@dataclass(frozen=True)
class _Move(Unit):
    """One segment to reassign. `counts` locate the counts of earlier copies of its rows.

    Their `checksum` is the same however the hashes were cut into ranges. A row's copies are
    assigned `together` at a time.
    """

    number: int = 0
    counts: Sequence[ByteRange] = ()
    checksum: int = 0
    together: int = 1
    segment: Segment = field(kw_only=True)

    def reads(self) -> list[ByteRange]:
        return [
            self.segment.rows_span,
            *self.counts,
            *(block.byte_range for block in self.segment.blocks),
        ]


def assign_copies(
    segments: Sequence[Segment],
    assigner: BucketAssigner,
    seed: int,
    part_schema: pa.Schema | None,
    judge: Callable[[int], int],
    parallelism: Parallelism,
    work_dir: Path,
) -> tuple[list[BucketBlocks], int]:
    """All batches in input order, and how many copies of a row are assigned together.

    `judge` decides that, given how many rows repeat an earlier one.
    """
    folder, ranges = work_dir / "copies", _hash_ranges(segments)
    count, label = partial(_count_earlier, folder=folder), "Finding copies"
    counted = run_units(count, ranges, parallelism, work_dir, label=label, resume="", stays=always)
    reconcile(ranges, counted)
    earlier = [_EarlierCopies(str(folder / r.unit), *r.value) for r in counted]
    across = sum(int(counts.offsets[-1]) for counts in earlier) // _EARLIER.itemsize
    together = judge(across + sum(segment.copies for segment in segments))
    moves = list(_moves(segments, earlier, together)) if len(assigner.shares) > 1 else []

    def decided_by(unit: _Move) -> Any:
        # The folder of a kept segment is named after all that decided it.
        return unit.segment.path.parent.name, unit.segment.offset, unit.checksum, together

    moved = run_cached(
        partial(_move, assigner=assigner, seed=seed, part_schema=part_schema, folder=folder),
        moves,
        parallelism,
        work_dir,
        label="Splitting copies",
        decided_by=None if part_schema is None else decided_by,
        stays=always,
    )
    reconcile(moves, [replace(receipt, outputs=[]) for receipt in moved])
    changed = {unit.number: receipt.value for unit, receipt in zip(moves, moved, strict=True)}
    batches = [
        changed.get(number, {}).get(place, blocks)
        for number, segment in enumerate(segments)
        for place, blocks in enumerate(segment.batches)
    ]
    return batches, together


def _hash_ranges(segments: Sequence[Segment]) -> list[_HashRange]:
    total = sum(segment.keyless for segment in segments)
    count = math.ceil(total / RANGE_HASHES) if len(segments) > 1 else 0
    bounds = [((n << 64) // count, ((n + 1 << 64) // count) - 1) for n in range(count)]
    bare = [replace(segment, batches=()) for segment in segments]
    return [
        _HashRange(f"range-{n}", "the rows' hashes", 8 * total // count, None, *limits, bare)
        for n, limits in enumerate(bounds)
    ]


class _EarlierCopies(NamedTuple):
    """A file of counts for one range of hashes, with each segment's offset and checksum."""

    path: str
    offsets: np.ndarray
    checksums: np.ndarray

    def of(self, segment: int) -> ByteRange:
        start, end = self.offsets[segment : segment + 2].tolist()
        return ByteRange(self.path, start, end - start)


def _count_earlier(unit: _HashRange, folder: Path) -> Receipt:
    """Writes how many copies of each hash precede each segment.

    The value has the offsets of the segments' counts, and their checksums.
    """
    tables = (segment.count_hashes(unit.low, unit.high) for segment in unit.segments)
    distinct, counts = zip(*tables, strict=True)
    hashes, checksums = np.concatenate(distinct), np.zeros(len(distinct), np.uint64)
    if not _repeats(np.sort(hashes)):
        return Receipt(unit.key, value=(np.zeros(len(distinct) + 1, np.int32), checksums))
    owners = np.repeat(np.arange(len(distinct), dtype=np.int32), list(map(len, distinct)))
    before = _copies_before(hashes, np.concatenate(counts))
    hashes, owners, before = (values[before > 0] for values in (hashes, owners, before))
    np.add.at(checksums, owners, hash_copies(hashes, before))
    with atomic_path(folder / unit.key) as path:
        path.write_bytes(np.rec.fromarrays([hashes, before], dtype=_EARLIER).tobytes())
    offsets = offsets_of(np.bincount(owners, minlength=len(distinct))) * _EARLIER.itemsize
    return Receipt(unit.key, value=(offsets, checksums))


def _moves(
    segments: Sequence[Segment], earlier: Sequence[_EarlierCopies], together: int
) -> Iterator[_Move]:
    """For the segments in which a row may change its split."""
    for number, segment in enumerate(segments):
        counts = [span for copies in earlier if (span := copies.of(number)).size]
        if counts or (segment.copies and max(together, len(segment.batches)) > 1):
            yield _Move(
                f"moved-{number}",
                segment.blocks[0].source,
                size=sum(block.size for block in segment.blocks),
                rows=sum(block.rows for block in segment.blocks),
                number=number,
                counts=counts,
                checksum=sum(int(copies.checksums[number]) for copies in earlier) % 2**64,
                together=together,
                segment=segment,
            )


def _move(
    unit: _Move, assigner: BucketAssigner, seed: int, part_schema: pa.Schema | None, folder: Path
) -> Receipt:
    """Rewrites the batches in which a row changes bucket. The value has those, by their places."""
    rows = _read(unit.segment.rows_span, _ROW)
    old, keyless = rows["bucket"].astype(np.int64), np.flatnonzero(rows["keyless"])
    hashes, buckets = rows["hash"][keyless], old.copy()
    ranks = _copies_before(hashes, np.ones(len(hashes), np.int64)) + _earlier_copies(unit, hashes)
    random = np.random.default_rng([seed, unit.number, 2])
    buckets[keyless] = assigner.reassign(old[keyless], hashes, ranks // unit.together, random)
    changed, end, kept = {}, 0, 0
    with block_writer(folder / unit.key, unit.source, part_schema) as write:
        for place, assigned in enumerate(unit.segment.batches):
            span = slice(end, end := end + sum(block.rows for _, block in assigned))
            if (buckets[span] != old[span]).any():
                batch = concatenate([read_block(block, part_schema) for _, block in assigned])
                batch = reordered(batch, np.argsort(np.argsort(old[span], kind="stable")))
                changed[place] = assigned = write([batch], buckets[span])
            kept += sum(block.rows for _, block in assigned)
    return Receipt(unit.key, len(rows), kept, outputs=parts_in([*changed.values()]), value=changed)


def _earlier_copies(unit: _Move, hashes: np.ndarray) -> np.ndarray | int:
    if not unit.counts:
        return 0
    earlier = np.concatenate([_read(byte_range, _EARLIER) for byte_range in unit.counts])
    nearest = earlier[np.minimum(np.searchsorted(earlier["hash"], hashes), len(earlier) - 1)]
    return nearest["copies"] * (nearest["hash"] == hashes)


def _repeats(ordered: np.ndarray) -> bool:
    return bool((ordered[1:] == ordered[:-1]).any())


def _group_starts(ordered: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.append(len(ordered) > 0, ordered[1:] != ordered[:-1]))


def _copies_before(hashes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For each entry, the summed `counts` of the earlier ones with its hash."""
    order = np.argsort(hashes, kind="stable")
    running, starts = offsets_of(counts[order])[:-1], _group_starts(hashes[order])
    before = np.empty(len(hashes), np.int64)
    before[order] = running - np.repeat(running[starts], np.diff(starts, append=len(hashes)))
    return before
