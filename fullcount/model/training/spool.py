"""The labelled rows on disk as float32, decoded once and then read as often as XGBoost asks.

A unit's file is a run of blocks, each holding its rows' features, then labels, then weights.
Training rows are shuffled inside each block, so the first rows of every block are a uniform
sample of the whole split, with no exchange of rows between workers.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from io import BufferedIOBase
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from fullcount.data.examples import read_marks
from fullcount.engine import Receipt, Unit
from fullcount.engine.kernels.buffers import scratch
from fullcount.engine.kernels.compiler import kernel
from fullcount.errors import LedgerError, naming
from fullcount.model.options import TreeOptions
from fullcount.model.target import LabelReader, LabelTotals, Target, usable_rows
from fullcount.storage.files import atomic_path

CHUNK_BYTES = 16 * 2**20
_BLOCK_BYTES = 8 * 2**20


class Rows(NamedTuple):
    features: np.ndarray
    labels: np.ndarray
    weights: np.ndarray

    @classmethod
    def empty(cls, count: int, width: int) -> "Rows":
        return cls(
            scratch((count, width), np.float32), np.empty(count), np.empty(count, np.float32)
        )

    @classmethod
    def join(cls, parts: Sequence["Rows"]) -> "Rows":
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, zip(*parts, strict=True)))

    def pick(self, which: np.ndarray | slice) -> "Rows":
        return Rows(*(array[which] for array in self))


def row_bytes(width: int) -> int:
    return sum(array.nbytes for array in Rows.empty(1, width))


@dataclass(frozen=True)
class SpoolUnit(Unit):
    """The unit `inner` of a dataset. The key is its position, which also seeds its shuffle.

    Attributes:
        held_share: Of its rows, drawn at random, to hold out.
        latest: Or else a file of marks on the rows to hold out, and its first row's place there.
        kept_shares: Of the rows that are not held out and of those that are, how many to spool.
    """

    dataset: Any = None
    inner: Any = None
    shuffled: bool = False
    held_share: float = 0.0
    latest: tuple[Path, int] | None = None
    kept_shares: tuple[float, float] = (1.0, 1.0)


@dataclass
class SpoolFile:
    """One unit's file, and what was learned of all its `rows`, spooled or not."""

    path: Path
    examples: SpoolUnit
    is_held: bool
    labels: LabelReader
    lowest: np.ndarray
    highest: np.ndarray
    has_missing: np.ndarray
    totals: LabelTotals = field(default_factory=LabelTotals)
    rows: int = 0
    blocks: list[int] = field(default_factory=list)


class Inputs(Protocol):
    """Makes a batch's `columns` into `width` numbers a row, as a FeatureSet does."""

    @property
    def columns(self) -> list[str]: ...

    @property
    def width(self) -> int: ...

    def matrix(self, batch: pa.RecordBatch) -> np.ndarray: ...


def spool_unit(unit: SpoolUnit, inputs: Inputs, options: TreeOptions, folder: Path) -> Receipt:
    """The receipt has two files: of the rows that are not held out, and of those that are."""
    reader, receipt = LabelReader(options.label), Receipt(unit.key)
    writing = partial(_writing, unit, folder, reader, inputs.width, options.seed)
    with writing(is_held=False) as used, writing(is_held=True) as held:
        for rows, is_held in labelled_rows(unit, inputs, options, reader, receipt):
            (held if is_held else used).add(rows)
            del rows
    # A dataset lists all its units, and so would make each receipt grow with the input.
    bare = replace(unit, dataset=None, inner=None)
    receipt.value = tuple(replace(own.spooled, examples=bare) for own in (used, held))
    receipt.rows_out = used.spooled.rows + held.spooled.rows
    return receipt


def labelled_rows(
    unit: SpoolUnit, inputs: Inputs, options: TreeOptions, reader: LabelReader, receipt: Receipt
) -> Iterator[tuple[Rows, bool]]:
    """Some rows at a time, and whether they are held out. `receipt` counts the others."""
    drawing = np.random.default_rng([options.seed, int(unit.key), 1])
    names = [*inputs.columns, options.label, *filter(None, [options.weight])]
    for batch in unit.dataset.read(unit.inner, names):
        if unit.latest:
            is_held = read_marks(unit.latest[0], unit.latest[1] + receipt.rows_in, len(batch))
        else:
            is_held = drawing.random(len(batch) if unit.held_share else 0) < unit.held_share
        with naming(unit.source):
            rows, keep = _with_labels(batch, inputs, options, reader, receipt)
        del batch  # Nothing of one batch may stay in memory while the next is decoded.
        if rows is not None and is_held.any():
            for wanted in np.unique(is_held[keep])[::-1]:
                yield rows.pick(is_held[keep] == wanted), bool(wanted)
        elif rows is not None:
            yield rows, False
        del rows


@dataclass
class _Blocks:
    file: BufferedIOBase
    spooled: SpoolFile
    shuffling: np.random.Generator
    sampling: np.random.Generator
    pending: list[Rows] = field(default_factory=list)

    def add(self, rows: Rows) -> None:
        spooled, unit = self.spooled, self.spooled.examples
        spooled.rows += len(rows.labels)
        if unit.shuffled:
            widen(rows.features, spooled.lowest, spooled.highest, spooled.has_missing)
            spooled.totals.add(rows.labels, rows.weights, spooled.labels)
        if (share := unit.kept_shares[spooled.is_held]) < 1:
            rows = rows.pick(self.sampling.random(len(rows.labels)) < share)
        self.pending += [rows] if len(rows.labels) else []
        block_rows = max(1, _BLOCK_BYTES // row_bytes(rows.features.shape[1]))
        if sum(len(own.labels) for own in self.pending) >= block_rows:
            self.flush()

    def flush(self) -> None:
        if not self.pending:
            return
        rows, self.pending = Rows.join(self.pending), []
        if self.spooled.examples.shuffled:
            order = self.shuffling.permutation(len(rows.labels))
            features = scratch(rows.features.shape, np.float32)
            rows.features.take(order, 0, features, "clip")  # The usual mode would copy twice.
            rows = Rows(features, rows.labels[order], rows.weights[order])
        for array in rows:
            self.file.write(array.data)
        self.spooled.blocks.append(len(rows.labels))


@contextmanager
def _writing(
    unit: SpoolUnit, folder: Path, reader: LabelReader, width: int, seed: int, is_held: bool
) -> Iterator[_Blocks]:
    path, ranges = (
        folder / f"{unit.key}{'-held' * is_held}",
        np.full((2, width), np.nan, np.float32),
    )
    spooled = SpoolFile(path, unit, is_held, reader, ranges[0], ranges[1], np.zeros(width, bool))
    shuffling, sampling = (np.random.default_rng([seed, int(unit.key), *own]) for own in ([], [2]))
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        yield (blocks := _Blocks(file, spooled, shuffling, sampling))
        blocks.flush()


def _with_labels(
    batch: pa.RecordBatch,
    inputs: Inputs,
    options: TreeOptions,
    reader: LabelReader,
    receipt: Receipt,
) -> tuple[Rows | None, np.ndarray]:
    """And which of the batch's they are."""
    receipt.rows_in += batch.num_rows
    keep, labels, weights = usable_rows(batch, options.label, options.weight, receipt)
    if not keep.any():
        return None, keep
    matrix = inputs.matrix(batch)
    return Rows(matrix if keep.all() else matrix[keep], reader.read(labels), weights), keep


@kernel
def widen(
    features: np.ndarray, lowest: np.ndarray, highest: np.ndarray, has_missing: np.ndarray
) -> None:
    """Extends each feature's range, which starts as NaN."""
    for row in range(len(features)):
        for column in range(len(lowest)):
            value, low, high = features[row, column], lowest[column], highest[column]
            lowest[column] = value if (value < low) | (low != low) else low
            highest[column] = value if (value > high) | (high != high) else high
            has_missing[column] |= value != value


@dataclass(frozen=True)
class Spool:
    """All the files of one split, read with labels encoded for `target`, in `unit`s.

    If it `is_sample`, its `rows` are only some of `all_rows`.
    """

    files: Sequence[SpoolFile]
    width: int
    target: Target
    unit: float = 1.0
    is_sample: bool = False

    @property
    def rows(self) -> int:
        return sum(sum(file.blocks) for file in self.files)

    @property
    def all_rows(self) -> int:
        return sum(file.rows for file in self.files)

    @property
    def has_missing(self) -> np.ndarray:
        return np.any([file.has_missing for file in self.files], axis=0)

    @property
    def weight(self) -> float:
        return math.fsum(file.totals.weight for file in self.files)

    @property
    def class_weights(self) -> np.ndarray:
        weights = np.zeros(len(self.target.classes))
        for file in self.files:
            stored, own = np.array(list(file.totals.by_label.items())).reshape(-1, 2).T
            np.add.at(weights, self.target.encode(stored, file.labels).astype(np.intp), own)
        return weights

    @property
    def mean_label(self) -> float:
        if self.target.classes:
            return float(self.class_weights[1]) / self.weight
        total = math.fsum(file.totals.sum_beyond(self.target.offset) for file in self.files)
        return total / self.weight / self.unit

    @property
    def label_range(self) -> tuple[float, float]:
        """Of amounts."""
        lowest = min(file.labels.lowest for file in self.files) - self.target.offset
        highest = max(file.labels.highest for file in self.files) - self.target.offset
        return float(lowest) / self.unit, float(highest) / self.unit

    def __add__(self, other: "Spool") -> "Spool":
        return replace(self, files=[*self.files, *other.files])

    def loaded(self) -> Rows:
        return Rows.join(list(self.chunks(_BLOCK_BYTES)))

    def chunks(self, chunk_bytes: int, stride: int = 1) -> Iterator[Rows]:
        """One row in `stride`, about `chunk_bytes` at a time."""
        left = len(range(0, self.rows, stride))
        limit = max(1, chunk_bytes // row_bytes(self.width))
        chunk, filled = Rows.empty(min(limit, left), self.width), 0
        for spooled, file, offset, rows, end in self._blocks(stride):
            first = 0
            while first < end:
                count = min(end - first, len(chunk.labels) - filled)
                part = chunk.pick(slice(filled, filled + count))
                _read_block(file, offset, rows, first, part)
                part.labels[:] = self.target.encode(part.labels, spooled.labels) / self.unit
                first, filled, left = first + count, filled + count, left - count
                if filled == len(chunk.labels):
                    yield chunk
                    chunk, filled = Rows.empty(min(limit, left), self.width), 0

    def _blocks(self, stride: int) -> Iterator[tuple[SpoolFile, BufferedIOBase, int, int, int]]:
        """For each block: its file, offset and rows, and how many of its first rows to take."""
        before, size = 0, row_bytes(self.width)
        for spooled in self.files:
            with spooled.path.open("rb") as file:
                offset = 0
                for rows in spooled.blocks:
                    taken = len(range(-before % stride, rows, stride))
                    yield spooled, file, offset, rows, taken
                    before, offset = before + rows, offset + rows * size


def _read_block(file: BufferedIOBase, offset: int, rows: int, first: int, into: Rows) -> None:
    for array in into:
        size = array.nbytes // len(array)
        file.seek(offset + first * size)
        if size and file.readinto(array.data.cast("B")) != array.nbytes:
            raise LedgerError("A scratch file of the Trainer was cut short. Run again.")
        offset += rows * size
