"""A float32 copy of the labelled rows on disk, decoded once and read as often as XGBoost asks.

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

from fullcount.data.examples import read_mask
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
class CopyUnit(Unit):
    """The unit `inner` of a dataset. The key is its position, which also seeds its shuffle.

    Attributes:
        holdout_share: The share of its rows to hold out, drawn at random.
        latest: In place of that, a file that marks the rows to hold out, and the position of
            this unit's first row in it.
        kept_shares: The shares to copy: of the rows that are not held out, and of those that are.
    """

    dataset: Any = None
    inner: Any = None
    shuffled: bool = False
    holdout_share: float = 0.0
    latest: tuple[Path, int] | None = None
    kept_shares: tuple[float, float] = (1.0, 1.0)


@dataclass
class CopyFile:
    """One unit's file. `rows` and the statistics cover all its rows, even if few were copied."""

    path: Path
    examples: CopyUnit
    is_holdout: bool
    labels: LabelReader
    lowest: np.ndarray
    highest: np.ndarray
    has_missing: np.ndarray
    totals: LabelTotals = field(default_factory=LabelTotals)
    rows: int = 0
    blocks: list[int] = field(default_factory=list)


class _Inputs(Protocol):
    """Makes a batch's `columns` into `width` numbers a row, as a FeatureSet does."""

    @property
    def columns(self) -> list[str]: ...

    @property
    def width(self) -> int: ...

    def matrix(self, batch: pa.RecordBatch) -> np.ndarray: ...


def copy_unit(unit: CopyUnit, inputs: _Inputs, options: TreeOptions, folder: Path) -> Receipt:
    """The receipt has two files: of the rows that are not held out, and of those that are."""
    reader, receipt = LabelReader(options.label), Receipt(unit.key)
    writing = partial(_writing, unit, folder, reader, inputs.width, options.seed)
    with writing(is_holdout=False) as used, writing(is_holdout=True) as holdout:
        for rows, is_holdout in labelled_rows(unit, inputs, options, reader, receipt):
            (holdout if is_holdout else used).add(rows)
            del rows
    # A dataset lists all its units, and so would make each receipt grow with the input.
    bare = replace(unit, dataset=None, inner=None)
    receipt.value = tuple(replace(writer.copy_file, examples=bare) for writer in (used, holdout))
    receipt.rows_out = used.copy_file.rows + holdout.copy_file.rows
    return receipt


def labelled_rows(
    unit: CopyUnit, inputs: _Inputs, options: TreeOptions, reader: LabelReader, receipt: Receipt
) -> Iterator[tuple[Rows, bool]]:
    """Yields the usable rows in batches, and whether they are held out. `receipt` counts all."""
    drawing = np.random.default_rng([options.seed, int(unit.key), 1])
    names = [*inputs.columns, options.label, *filter(None, [options.weight])]
    for batch in unit.dataset.read(unit.inner, names):
        if unit.latest:
            is_holdout = read_mask(unit.latest[0], unit.latest[1] + receipt.rows_in, len(batch))
        else:
            is_holdout = (
                drawing.random(len(batch) if unit.holdout_share else 0) < unit.holdout_share
            )
        with naming(unit.source):
            rows, keep = _with_labels(batch, inputs, options, reader, receipt)
        del batch  # Nothing of one batch may stay in memory while the next is decoded.
        if rows is not None and is_holdout.any():
            for side in np.unique(is_holdout[keep])[::-1]:
                yield rows.pick(is_holdout[keep] == side), bool(side)
        elif rows is not None:
            yield rows, False
        del rows


@dataclass
class _BlockWriter:
    file: BufferedIOBase
    copy_file: CopyFile
    shuffling: np.random.Generator
    sampling: np.random.Generator
    pending: list[Rows] = field(default_factory=list)

    def add(self, rows: Rows) -> None:
        copy_file, unit = self.copy_file, self.copy_file.examples
        copy_file.rows += len(rows.labels)
        if unit.shuffled:
            _widen(rows.features, copy_file.lowest, copy_file.highest, copy_file.has_missing)
            copy_file.totals.add(rows.labels, rows.weights, copy_file.labels)
        if (share := unit.kept_shares[copy_file.is_holdout]) < 1:
            rows = rows.pick(self.sampling.random(len(rows.labels)) < share)
        self.pending += [rows] if len(rows.labels) else []
        block_rows = max(1, _BLOCK_BYTES // row_bytes(rows.features.shape[1]))
        if sum(len(rows.labels) for rows in self.pending) >= block_rows:
            self.flush()

    def flush(self) -> None:
        if not self.pending:
            return
        rows, self.pending = Rows.join(self.pending), []
        if self.copy_file.examples.shuffled:
            order = self.shuffling.permutation(len(rows.labels))
            features = scratch(rows.features.shape, np.float32)
            rows.features.take(order, 0, features, "clip")  # The usual mode would copy twice.
            rows = Rows(features, rows.labels[order], rows.weights[order])
        for array in rows:
            self.file.write(array.data)
        self.copy_file.blocks.append(len(rows.labels))


@contextmanager
def _writing(
    unit: CopyUnit, folder: Path, reader: LabelReader, width: int, seed: int, is_holdout: bool
) -> Iterator[_BlockWriter]:
    path = folder / f"{unit.key}{'-held' * is_holdout}"
    ranges = np.full((2, width), np.nan, np.float32)
    copy_file = CopyFile(
        path, unit, is_holdout, reader, ranges[0], ranges[1], np.zeros(width, bool)
    )
    shuffling, sampling = (
        np.random.default_rng([seed, int(unit.key), *stream]) for stream in ([], [2])
    )
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        yield (blocks := _BlockWriter(file, copy_file, shuffling, sampling))
        blocks.flush()


def _with_labels(
    batch: pa.RecordBatch,
    inputs: _Inputs,
    options: TreeOptions,
    reader: LabelReader,
    receipt: Receipt,
) -> tuple[Rows | None, np.ndarray]:
    """The batch's usable rows, and a mask of them."""
    receipt.rows_in += batch.num_rows
    keep, labels, weights = usable_rows(batch, options.label, options.weight, receipt)
    if not keep.any():
        return None, keep
    matrix = inputs.matrix(batch)
    return Rows(matrix if keep.all() else matrix[keep], reader.read(labels), weights), keep


@kernel
def _widen(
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
class RowCopy:
    """All the files of one split. Labels are encoded for `target`, and divided by `label_scale`.

    If it `is_sample`, its `rows` are only some of `all_rows`.
    """

    files: Sequence[CopyFile]
    width: int
    target: Target
    label_scale: float = 1.0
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
            stored, totals = np.array(list(file.totals.by_label.items())).reshape(-1, 2).T
            np.add.at(weights, self.target.encode(stored, file.labels).astype(np.intp), totals)
        return weights

    @property
    def mean_label(self) -> float:
        if self.target.classes:
            return float(self.class_weights[1]) / self.weight
        total = math.fsum(file.totals.sum_beyond(self.target.offset) for file in self.files)
        return total / self.weight / self.label_scale

    @property
    def label_range(self) -> tuple[float, float]:
        """The lowest and highest label of a regression."""
        lowest = min(file.labels.lowest for file in self.files) - self.target.offset
        highest = max(file.labels.highest for file in self.files) - self.target.offset
        return float(lowest) / self.label_scale, float(highest) / self.label_scale

    def __add__(self, other: "RowCopy") -> "RowCopy":
        return replace(self, files=[*self.files, *other.files])

    def loaded(self) -> Rows:
        return Rows.join(list(self.chunks(_BLOCK_BYTES)))

    def chunks(self, chunk_bytes: int, stride: int = 1) -> Iterator[Rows]:
        """One row in `stride`, about `chunk_bytes` at a time."""
        left = len(range(0, self.rows, stride))
        limit = max(1, chunk_bytes // row_bytes(self.width))
        chunk, filled = Rows.empty(min(limit, left), self.width), 0
        for copy_file, file, offset, rows, end in self._blocks(stride):
            first = 0
            while first < end:
                count = min(end - first, len(chunk.labels) - filled)
                part = chunk.pick(slice(filled, filled + count))
                _read_block(file, offset, rows, first, part)
                part.labels[:] = (
                    self.target.encode(part.labels, copy_file.labels) / self.label_scale
                )
                first, filled, left = first + count, filled + count, left - count
                if filled == len(chunk.labels):
                    yield chunk
                    chunk, filled = Rows.empty(min(limit, left), self.width), 0

    def _blocks(self, stride: int) -> Iterator[tuple[CopyFile, BufferedIOBase, int, int, int]]:
        """For each block: its file, offset and rows, and how many of its first rows to take."""
        before, size = 0, row_bytes(self.width)
        for copy_file in self.files:
            with copy_file.path.open("rb") as file:
                offset = 0
                for rows in copy_file.blocks:
                    taken = len(range(-before % stride, rows, stride))
                    yield copy_file, file, offset, rows, taken
                    before, offset = before + rows, offset + rows * size


def _read_block(file: BufferedIOBase, offset: int, rows: int, first: int, into: Rows) -> None:
    for array in into:
        size = array.nbytes // len(array)
        file.seek(offset + first * size)
        if size and file.readinto(array.data.cast("B")) != array.nbytes:
            raise LedgerError("A scratch file of the Trainer was cut short. Run again.")
        offset += rows * size
