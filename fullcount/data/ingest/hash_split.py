"""Which split a row belongs to. That depends on its values, and on how many copies precede it.

Finds the copies of rows across the whole input, and deals them to the splits anew.

The first job puts all copies of a row in one split, and notes each row's hash. One job then counts,
for a range of hashes at a time, the copies in earlier stretches of the input. Another moves the
rows whose split that changes. Input without copies costs two sorts of its hashes.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from fullcount.data.ingest.shuffle import Piece, read_piece, spill_file, write_buckets
from fullcount.data.readers.schemas import concatenate
from fullcount.engine import Parallelism, Receipt, Unit, always, reconcile, run_units
from fullcount.engine.kernels.buffers import offsets_of
from fullcount.engine.kernels.hashing import hash_copies, hash_keys, hash_rows
from fullcount.engine.kernels.selection import reordered
from fullcount.errors import LedgerError
from fullcount.storage.files import atomic_path
from fullcount.storage.spans import Span, located

# Stored in the manifest. A change to anything here, or to the hashes, needs a new one.
SPLIT_HASH_VERSION = 2


def split_hashes(
    batch: pa.RecordBatch, key: str | None, derived: Collection[str] = ()
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's hash, and which rows have no key and so are hashed whole.

    That leaves out the `derived` columns, so that adding one moves no row.
    """
    if key is None or key not in batch.schema.names:
        return hash_rows(batch, derived), np.ones(batch.num_rows, bool)
    hashes = hash_keys(batch.column(key))
    keyless = hashes == 0
    if keyless.any():
        hashes[keyless] = hash_rows(batch.filter(pa.array(keyless)), derived)
    return hashes, keyless


def choose_splits(hashes: np.ndarray, shares: Sequence[int]) -> np.ndarray:
    """Each row's split number. 2:1 and 4:2 are the same split, and 3:1 moves few rows from 2:1."""
    bounds = [(sum(shares[: index + 1]) << 64) // sum(shares) for index in range(len(shares) - 1)]
    return np.searchsorted(np.array(bounds, np.uint64), hashes, side="right")


@dataclass(frozen=True)
class BucketAssigner:
    """Numbers the buckets of all splits in one series. `counts` has each split's buckets."""

    shares: Sequence[int]
    counts: Sequence[int]

    def deal(self, splits: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return splits * max(self.counts) + random.integers(np.array(self.counts)[splits])

    def redeal(
        self,
        buckets: np.ndarray,
        hashes: np.ndarray,
        ranks: np.ndarray,
        random: np.random.Generator,
    ) -> np.ndarray:
        """The buckets of rows that have `ranks` copies before them.

        Each copy is drawn by itself. Dealing them in turn would give every split the same share
        of each label for each set of features, so that a model could learn noise and be right.
        """
        splits = choose_splits(hash_copies(hashes, ranks), self.shares)
        return np.where(splits == buckets // max(self.counts), buckets, self.deal(splits, random))

    def place_of(self, bucket: int) -> tuple[int, int]:
        """Its split, and its number within that."""
        return divmod(bucket, max(self.counts))


# Rows in a stretch and hashes in a range. Either takes about 60 bytes for each while it is worked.
STRETCH_ROWS = 2**20
RANGE_HASHES = 2**21
_STEP_BITS = 54
_STEPS = np.arange(2 ** (64 - _STEP_BITS), dtype=np.uint64) << np.uint64(_STEP_BITS)
_ROW = np.dtype([("hash", np.uint64), ("bucket", np.uint32), ("keyless", bool)])
_EARLIER = np.dtype([("hash", np.uint64), ("copies", np.int64)])

# The pieces of one batch, each with its bucket.
Dealt = Sequence[tuple[int, Piece]]


@dataclass(frozen=True)
class Stretch:
    """Consecutive batches. At `offset` in `path`: their keyless rows' sorted hashes, then _ROWs.

    `fences` say how many of the hashes are in the steps before each step of `_STEP_BITS`.
    """

    path: Path
    offset: int
    fences: np.ndarray
    has_copies: bool
    batches: Sequence[Dealt]

    @property
    def keyless(self) -> int:
        return int(self.fences[-1])

    @property
    def pieces(self) -> list[Piece]:
        return [piece for batch in self.batches for _, piece in batch]

    @property
    def rows_span(self) -> Span:
        size = _ROW.itemsize * sum(piece.rows for piece in self.pieces)
        return Span(str(self.path), self.offset + 8 * self.keyless, size)

    def hashes_span(self, low: int, high: int) -> Span:
        """Covers those from `low` to `high`, both included."""
        first, end = self.fences[[low >> _STEP_BITS, (high >> _STEP_BITS) + 1]].tolist()
        return Span(str(self.path), self.offset + 8 * first, 8 * (end - first))

    def tally(self, low: int, high: int) -> tuple[np.ndarray, np.ndarray]:
        """Its distinct hashes in that range, and how often each occurs."""
        near = _read(self.hashes_span(low, high), np.dtype(np.uint64))
        hashes = near[
            near.searchsorted(np.uint64(low)) : near.searchsorted(np.uint64(high), "right")
        ]
        if not self.has_copies:
            return hashes, np.broadcast_to(1, len(hashes))
        starts = _group_starts(hashes)
        return hashes[starts], np.diff(starts, append=len(hashes))


def _read(span: Span, dtype: np.dtype) -> np.ndarray:
    if not span.size:
        return np.empty(0, dtype)
    path, offset = located(*span)
    found = np.fromfile(path, dtype, span.size // dtype.itemsize, offset=offset)
    if found.nbytes != span.size:
        raise LedgerError(f"{span.path} is shorter than it was written. Run again.")
    return found


@dataclass
class StretchWriter:
    """Notes how batches were dealt, in `file`, which will be found at `path`."""

    file: BinaryIO
    path: Path
    _stretches: list[Stretch] = field(default_factory=list)
    _batches: list[Dealt] = field(default_factory=list)
    _rows: list[np.ndarray] = field(default_factory=list)

    def add(
        self, dealt: Dealt, buckets: np.ndarray, hashes: np.ndarray, keyless: np.ndarray
    ) -> None:
        rows = np.empty(len(buckets), _ROW)
        rows["hash"], rows["bucket"], rows["keyless"] = hashes, buckets, keyless
        self._batches.append(dealt)
        self._rows.append(rows)
        if sum(map(len, self._rows)) >= STRETCH_ROWS:
            self._end_stretch()

    def finish(self) -> list[Stretch]:
        if self._batches:
            self._end_stretch()
        return self._stretches

    def _end_stretch(self) -> None:
        rows, offset = np.concatenate(self._rows), self.file.tell()
        hashes = np.sort(rows["hash"][rows["keyless"]])
        self.file.writelines([hashes.tobytes(), rows.tobytes()])
        fences = np.append(hashes.searchsorted(_STEPS), len(hashes)).astype(np.int32)
        found = Stretch(self.path, offset, fences, _repeats(hashes), self._batches)
        self._stretches.append(found)
        self._batches, self._rows = [], []


@dataclass(frozen=True)
class _HashRange(Unit):
    low: int = 0
    high: int = 0
    stretches: Sequence[Stretch] = ()

    def reads(self) -> Iterator[Span]:
        return (stretch.hashes_span(self.low, self.high) for stretch in self.stretches)


@dataclass(frozen=True)
class _Move(Unit):
    """The stretch with this `number`, and the _EARLIERs that count copies of its rows."""

    number: int = 0
    counts: Sequence[Span] = ()
    stretch: Stretch = field(kw_only=True)

    def reads(self) -> list[Span]:
        return [self.stretch.rows_span, *self.counts, *(own.span for own in self.stretch.pieces)]


def deal_copies(
    stretches: Sequence[Stretch],
    dealer: BucketAssigner,
    seed: int,
    parallelism: Parallelism,
    work_dir: Path,
) -> list[Dealt]:
    """All batches in input order, with every copy of a row but the first dealt by itself."""
    folder, ranges = work_dir / "copies", _hash_ranges(stretches)
    run = partial(run_units, parallelism=parallelism, work_dir=work_dir, resume="", stays=always)
    counted = run(partial(_count_earlier, folder=folder), ranges, label="Finding copies")
    reconcile(ranges, counted)
    moves = []
    for number, stretch in enumerate(stretches):
        bounds = {r.unit: r.value[number : number + 2].tolist() for r in counted}
        counts = [
            Span(str(folder / key), at, end - at) for key, (at, end) in bounds.items() if end > at
        ]
        if counts or stretch.has_copies:
            pieces = stretch.pieces
            totals = sum(piece.size for piece in pieces), sum(piece.rows for piece in pieces)
            key = f"moved-{number}"
            moves.append(_Move(key, pieces[0].source, *totals, number, counts, stretch=stretch))
    move = partial(_move, dealer=dealer, seed=seed, folder=folder)
    moved = run(move, moves, label="Dealing copies")
    reconcile(moves, moved)
    changed = {unit.number: receipt.value for unit, receipt in zip(moves, moved, strict=True)}
    return [b for number, own in enumerate(stretches) for b in changed.get(number, own.batches)]


def _hash_ranges(stretches: Sequence[Stretch]) -> list[_HashRange]:
    total = sum(stretch.keyless for stretch in stretches)
    count = math.ceil(total / RANGE_HASHES) if len(stretches) > 1 else 0
    bounds = [((n << 64) // count, ((n + 1 << 64) // count) - 1) for n in range(count)]
    bare = [replace(own, batches=()) for own in stretches]
    return [
        _HashRange(f"range-{n}", "the rows' hashes", 8 * total // count, None, *own, bare)
        for n, own in enumerate(bounds)
    ]


def _count_earlier(unit: _HashRange, folder: Path) -> Receipt:
    """Writes each stretch's _EARLIERs. The value says where they start, and where the last end."""
    tables = [stretch.tally(unit.low, unit.high) for stretch in unit.stretches]
    hashes = np.concatenate([own for own, _ in tables])
    if not _repeats(np.sort(hashes)):
        return Receipt(unit.key, value=np.zeros(len(tables) + 1, np.int32))
    owners = np.repeat(np.arange(len(tables), dtype=np.int32), [len(own) for own, _ in tables])
    before = _copies_before(hashes, np.concatenate([counts for _, counts in tables]))
    earlier = np.rec.fromarrays([hashes[before > 0], before[before > 0]], dtype=_EARLIER)
    sizes = np.bincount(owners[before > 0], minlength=len(tables))
    with atomic_path(folder / unit.key) as path:
        path.write_bytes(earlier.tobytes())
    return Receipt(unit.key, value=offsets_of(sizes) * _EARLIER.itemsize)


def _move(unit: _Move, dealer: BucketAssigner, seed: int, folder: Path) -> Receipt:
    """The value is the stretch's batches as they are now dealt."""
    rows, path = _read(unit.stretch.rows_span, _ROW), folder / unit.key
    was, keyless = rows["bucket"].astype(np.int64), np.flatnonzero(rows["keyless"])
    hashes, buckets = rows["hash"][keyless], was.copy()
    ranks = _copies_before(hashes, np.ones(len(hashes), np.int64)) + _earlier_copies(unit, hashes)
    random = np.random.default_rng([seed, unit.number, 2])
    buckets[keyless] = dealer.redeal(was[keyless], hashes, ranks, random)
    batches, end = [], 0
    with atomic_path(path) as temporary, spill_file(temporary) as file:
        for dealt in unit.stretch.batches:
            own = slice(end, end := end + sum(piece.rows for _, piece in dealt))
            if (buckets[own] != was[own]).any():
                by_bucket = concatenate([read_piece(piece) for _, piece in dealt])
                batch = reordered(by_bucket, np.argsort(np.argsort(was[own], kind="stable")))
                dealt = list(write_buckets(batch, buckets[own], file, unit.source, path))
            batches.append(dealt)
    kept = sum(piece.rows for dealt in batches for _, piece in dealt)
    return Receipt(unit.key, len(rows), kept, value=batches)


def _earlier_copies(unit: _Move, hashes: np.ndarray) -> np.ndarray | int:
    if not unit.counts:
        return 0
    earlier = np.concatenate([_read(span, _EARLIER) for span in unit.counts])
    found = earlier[np.minimum(np.searchsorted(earlier["hash"], hashes), len(earlier) - 1)]
    return found["copies"] * (found["hash"] == hashes)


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
