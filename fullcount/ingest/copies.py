"""Finds the copies of rows across the whole input, and deals them to the splits anew.

The first job puts all copies of a row in one split, and notes each row's hash. One job then counts,
for a range of hashes at a time, the copies in earlier stretches of the input. Another moves the
rows whose split that changes. Input without copies costs two sorts of its hashes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fullcount.engine import Parallelism, Receipt, Unit, reconcile, run_units
from fullcount.ingest.pieces import Piece, read_piece, spill_file, write_buckets
from fullcount.ingest.splitting import Dealer
from fullcount.kernels.buffers import offsets_of
from fullcount.kernels.selection import reordered
from fullcount.readers.schemas import concatenate
from fullcount.storage.files import atomic_path

# Rows in a stretch and hashes in a range. Either takes about 60 bytes for each while it is worked.
STRETCH_ROWS = 2**20
RANGE_HASHES = 2**21
_ROW = np.dtype([("hash", np.uint64), ("bucket", np.uint32), ("keyless", bool)])
_EARLIER = np.dtype([("hash", np.uint64), ("copies", np.int64)])

# The pieces of one batch, each with its bucket.
Dealt = Sequence[tuple[int, Piece]]


@dataclass(frozen=True)
class Stretch:
    """Consecutive batches. At `offset` in `path`: their keyless rows' sorted hashes, then _ROWs."""

    path: Path
    offset: int
    keyless: int
    has_copies: bool
    batches: Sequence[Dealt]

    @property
    def pieces(self) -> list[Piece]:
        return [piece for batch in self.batches for _, piece in batch]

    def tally(self, low: int, high: int) -> tuple[np.ndarray, np.ndarray]:
        """Its distinct hashes from `low` to `high`, both included, and how often each occurs."""
        hashes = np.empty(0, np.uint64)
        if self.keyless:
            stored = np.memmap(self.path, np.uint64, "r", self.offset, (self.keyless,))
            start = stored.searchsorted(np.uint64(low))
            hashes = np.array(stored[start : stored.searchsorted(np.uint64(high), "right")])
        if not self.has_copies:
            return hashes, np.broadcast_to(1, len(hashes))
        starts = _group_starts(hashes)
        return hashes[starts], np.diff(starts, append=len(hashes))

    def rows(self) -> np.ndarray:
        count = sum(piece.rows for piece in self.pieces)
        return np.fromfile(self.path, _ROW, count, offset=self.offset + 8 * self.keyless)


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
        found = Stretch(self.path, offset, len(hashes), _repeats(hashes), self._batches)
        self._stretches.append(found)
        self._batches, self._rows = [], []


@dataclass(frozen=True)
class _HashRange(Unit):
    low: int = 0
    high: int = 0


@dataclass(frozen=True)
class _Move(Unit):
    """The stretch with this `number`, and the files that count earlier copies of its rows."""

    number: int = 0
    counts: Sequence[Path] = ()
    stretch: Stretch = field(kw_only=True)


def deal_copies(
    stretches: Sequence[Stretch],
    dealer: Dealer,
    seed: int,
    parallelism: Parallelism,
    work_dir: Path,
) -> list[Dealt]:
    """All batches in input order, with every copy of a row but the first dealt by itself."""
    folder, ranges = work_dir / "copies", _hash_ranges(stretches)
    count = partial(_count_earlier, stretches=stretches, folder=folder)
    counted = run_units(count, ranges, parallelism, work_dir, label="Finding copies", resume="")
    reconcile(ranges, counted)
    moves = []
    for number, stretch in enumerate(stretches):
        counts = [folder / receipt.unit for receipt in counted if receipt.value[number]]
        if counts or stretch.has_copies:
            pieces = stretch.pieces
            totals = sum(piece.size for piece in pieces), sum(piece.rows for piece in pieces)
            key = f"moved-{number}"
            moves.append(_Move(key, pieces[0].source, *totals, number, counts, stretch=stretch))
    move = partial(_move, dealer=dealer, seed=seed, folder=folder)
    moved = run_units(move, moves, parallelism, work_dir, label="Dealing copies", resume="")
    reconcile(moves, moved)
    changed = {unit.number: receipt.value for unit, receipt in zip(moves, moved, strict=True)}
    return [b for number, own in enumerate(stretches) for b in changed.get(number, own.batches)]


def _hash_ranges(stretches: Sequence[Stretch]) -> list[_HashRange]:
    total = sum(stretch.keyless for stretch in stretches)
    count = math.ceil(total / RANGE_HASHES) if len(stretches) > 1 else 0
    bounds = [((n << 64) // count, ((n + 1 << 64) // count) - 1) for n in range(count)]
    return [
        _HashRange(f"range-{n}", "the rows' hashes", 8 * total // count, None, *own)
        for n, own in enumerate(bounds)
    ]


def _count_earlier(unit: _HashRange, stretches: Sequence[Stretch], folder: Path) -> Receipt:
    """Writes where each stretch's _EARLIERs start, then those. The value marks who has any."""
    tables = [stretch.tally(unit.low, unit.high) for stretch in stretches]
    hashes = np.concatenate([own for own, _ in tables])
    if not _repeats(np.sort(hashes)):
        return Receipt(unit.key, value=np.zeros(len(stretches), bool))
    owners = np.repeat(np.arange(len(tables), dtype=np.int32), [len(own) for own, _ in tables])
    before = _copies_before(hashes, np.concatenate([counts for _, counts in tables]))
    earlier = np.rec.fromarrays([hashes[before > 0], before[before > 0]], dtype=_EARLIER)
    sizes = np.bincount(owners[before > 0], minlength=len(stretches))
    with atomic_path(folder / unit.key) as path, path.open("wb") as file:
        starts = 8 * (len(sizes) + 1) + offsets_of(sizes) * _EARLIER.itemsize
        file.writelines([starts.tobytes(), earlier.tobytes()])
    return Receipt(unit.key, value=sizes > 0)


def _move(unit: _Move, dealer: Dealer, seed: int, folder: Path) -> Receipt:
    """The value is the stretch's batches as they are now dealt."""
    rows, path = unit.stretch.rows(), folder / unit.key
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
    parts = []
    for path in unit.counts:
        start, end = np.fromfile(path, np.int64, 2, offset=8 * unit.number)
        parts.append(np.fromfile(path, _EARLIER, (end - start) // _EARLIER.itemsize, offset=start))
    earlier = np.concatenate(parts)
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
