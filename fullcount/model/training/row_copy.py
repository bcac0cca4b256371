"""A float32 copy of labelled rows on disk: a sample for our own trees, or all of them for XGBoost.

A unit's file has a record for each row, with its features, label and weight.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from fullcount.data.sampling import draws_for
from fullcount.engine import Receipt
from fullcount.engine.kernels.buffers import scratch
from fullcount.errors import LedgerError
from fullcount.model.options import TreeOptions
from fullcount.model.target import LabelReader, LabelTotals, Target
from fullcount.model.training.labelled_rows import (
    GAP,
    TRAIN,
    LabelledRows,
    TrainingUnit,
    labelled_rows,
)
from fullcount.storage.files import atomic_path

CHUNK_BYTES = 16 * 2**20
_READ_BYTES = 4 * 2**20
_MOST_GROUPED_ROWS = 2**17


class Rows(NamedTuple):
    features: np.ndarray
    labels: np.ndarray
    weights: np.ndarray

    @classmethod
    def empty(cls, count: int, width: int) -> "Rows":
        return cls(
            scratch((count, width), np.float32), np.empty(count), np.empty(count, np.float32)
        )

    def pick(self, which: np.ndarray | slice) -> "Rows":
        return Rows(*(array[which] for array in self))


def _record(width: int) -> np.dtype:
    return np.dtype(
        [("features", np.float32, (width,)), ("labels", float), ("weights", np.float32)]
    )


def row_bytes(width: int) -> int:
    return _record(width).itemsize


@dataclass
class CopyFile:
    """One unit's file, with `rows` of its `all_rows`. The features' ranges are those of `rows`.

    `groups` are those of the first rows, which are enough for any table that is cross-validated.
    """

    path: Path
    examples: TrainingUnit
    side: int
    labels: LabelReader
    lowest: np.ndarray
    highest: np.ndarray
    has_missing: np.ndarray
    totals: LabelTotals = field(default_factory=LabelTotals)
    rows: int = 0
    all_rows: int = 0
    groups: bytes = b""


class _Inputs(Protocol):
    """Makes a batch's `columns` into `width` numbers a row, as a FeatureSet does."""

    @property
    def columns(self) -> list[str]: ...

    @property
    def width(self) -> int: ...

    def matrix(self, batch: pa.RecordBatch) -> np.ndarray: ...


def copy_unit(unit: TrainingUnit, inputs: _Inputs, options: TreeOptions, folder: Path) -> Receipt:
    """The receipt has a file for each side that the unit's rows can be on."""
    reader, receipt, sides = LabelReader(options.label), Receipt(unit.key), []
    # A dataset lists all its units, and so would make each receipt grow with the input.
    bare = replace(unit, dataset=None, inner=None, encoder=None)
    with ExitStack() as stack:
        for side in sorted({TRAIN, *unit.sides}):
            path = folder / f"{unit.key}-{side}"
            lowest, highest = np.full((2, inputs.width), np.nan, np.float32)
            described = lowest, highest, np.zeros(inputs.width, bool)
            file = stack.enter_context(stack.enter_context(atomic_path(path)).open("wb"))
            sides.append((CopyFile(path, bare, side, reader, *described), file))
        for rows in labelled_rows(unit, inputs.columns, options, reader, receipt):
            for copy_file, file in sides:
                part = rows.where(rows.sides == copy_file.side)
                _append(part, inputs, options.seed, copy_file, file)
            del rows, part
    receipt.value = tuple(copy_file for copy_file, _ in sides)
    receipt.rows_out = sum(copy_file.all_rows for copy_file in receipt.value)
    return receipt


def _append(
    rows: LabelledRows, inputs: _Inputs, seed: int, copy_file: CopyFile, file: BinaryIO
) -> None:
    unit = rows.unit
    copy_file.all_rows += len(rows.labels)
    if unit.is_train and len(rows.labels):
        copy_file.totals.add(rows.labels, rows.weights, copy_file.labels)
    if not len((rows := rows.sampled(unit.kept_shares[copy_file.side != TRAIN], seed)).labels):
        return
    features = rows.features(inputs.columns, inputs.matrix)
    if unit.is_train:
        copy_file.lowest = np.fmin(copy_file.lowest, np.fmin.reduce(features))
        copy_file.highest = np.fmax(copy_file.highest, np.fmax.reduce(features))
        copy_file.has_missing |= np.isnan(features).any(axis=0)
    records = scratch(len(features), _record(inputs.width))
    records["features"], records["labels"], records["weights"] = features, rows.labels, rows.weights
    file.write(records.view(np.uint8).data)
    copy_file.rows += len(records)
    if unit.groups:
        copy_file.groups += rows.groups[: _MOST_GROUPED_ROWS - len(copy_file.groups)].tobytes()


@dataclass(frozen=True)
class RowCopy:
    """All the files of one split. Labels are encoded for `target`, and divided by `label_scale`.

    Weights are divided by `weight_scale`.
    If it `is_sample`, it is for our own trees, and its `rows` may be only some of `all_rows`.
    """

    files: Sequence[CopyFile]
    width: int
    target: Target
    label_scale: float = 1.0
    weight_scale: float = 1.0
    is_sample: bool = False

    @cached_property
    def rows(self) -> int:
        return sum(file.rows for file in self.files)

    @property
    def all_rows(self) -> int:
        return sum(file.all_rows for file in self.files)

    @property
    def has_missing(self) -> np.ndarray:
        return np.any([file.has_missing for file in self.files], axis=0)

    @property
    def weight(self) -> float:
        return math.fsum(file.totals.weight for file in self.files)

    @property
    def groups(self) -> np.ndarray:
        return np.frombuffer(b"".join(file.groups for file in self.files), np.uint8)

    @property
    def outside_the_gap(self) -> "RowCopy":
        return replace(self, files=[file for file in self.files if file.side != GAP])

    @property
    def class_totals(self) -> np.ndarray:
        """Each class's weight, and then each one's rows."""
        totals = np.zeros((len(self.target.classes), 2))
        for file in (file for file in self.files if file.totals.by_label):
            stored, sums = map(np.array, zip(*file.totals.by_label.items(), strict=True))
            np.add.at(totals, self.target.encode(stored, file.labels).astype(np.intp), sums)
        return totals.T

    @property
    def class_weights(self) -> np.ndarray:
        return self.class_totals[0]

    @property
    def constant(self) -> list[float]:
        """The best prediction without features: each class's share, or the mean label."""
        if self.target.classes:
            shares = self.class_weights / self.weight
            shares[shares == 0] = 0.5 / self.all_rows  # Or one such row would decide a log loss.
            return (shares / shares.sum()).tolist()
        return [self.mean_label * self.label_scale + self.target.offset]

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

    def loaded(self, most: float = math.inf) -> Rows:
        """At most this many rows, from all over the split."""
        return next(self.chunks(2**62, self._stride(most)), None) or Rows.empty(0, self.width)

    def places(self, most: float) -> np.ndarray:
        """Of the rows that are `loaded`."""
        return self._drawn(0, self.rows, self._stride(most))

    def _stride(self, most: float) -> int:
        return max(1, math.ceil(self.rows / most))

    def _drawn(self, first: int, count: int, stride: int) -> np.ndarray:
        """Among `count` rows from the `first`, the one that is drawn from each `stride`."""
        runs = np.arange(first - first % stride, first + count, stride)
        offsets = draws_for(runs, 0) * np.minimum(stride, self.rows - runs)
        chosen = runs + offsets.astype(np.int64) - first
        return chosen[(chosen >= 0) & (chosen < count)]

    def chunks(self, chunk_bytes: int, stride: int = 1) -> Iterator[Rows]:
        """One row at random from every `stride`, about `chunk_bytes` at a time."""
        left = len(range(0, self.rows, stride))
        limit = max(1, chunk_bytes // row_bytes(self.width))
        chunk, filled = Rows.empty(min(limit, left), self.width), 0
        for part in self._parts(stride):
            while count := min(len(part.labels), len(chunk.labels) - filled):
                for array, values in zip(chunk, part, strict=True):
                    array[filled : filled + count] = values[:count]
                part, filled, left = part.pick(slice(count, None)), filled + count, left - count
                if filled == len(chunk.labels):
                    yield chunk
                    chunk, filled = Rows.empty(min(limit, left), self.width), 0

    def _parts(self, stride: int) -> Iterator[Rows]:
        record, first = _record(self.width), 0
        step = max(1, _READ_BYTES // record.itemsize)
        for file in self.files:
            for start in range(0, file.rows, step):
                count = min(step, file.rows - start)
                records = np.fromfile(file.path, record, count, offset=start * record.itemsize)
                if len(records) != count:
                    raise LedgerError("A scratch file of the Trainer was cut short. Run again.")
                if stride > 1:
                    records = records[self._drawn(first, count, stride)]
                labels = self.target.encode(records["labels"], file.labels) / self.label_scale
                yield Rows(records["features"], labels, records["weights"] / self.weight_scale)
                first += count
