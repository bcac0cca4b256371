"""A float32 copy of labelled rows on disk: a sample for our own trees, or all of them for XGBoost.

A unit's file has a record for each row, with its features, label and weight.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from fullcount.data.sampling import draws_for
from fullcount.engine import Receipt
from fullcount.engine.kernels.buffers import scratch
from fullcount.errors import LedgerError
from fullcount.model.inputs import FeatureSet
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
# A random sample aims at this share of its limit, so that it stays under the limit.
_SAMPLE_SHARE = 0.9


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


def sample_share(rows: int, most: int) -> float:
    return 1.0 if rows <= most else _SAMPLE_SHARE * most / rows


@dataclass(frozen=True)
class CopyWriter:
    described: CopyFile
    file: BinaryIO

    def count(self, rows: LabelledRows) -> None:
        """Takes note of rows, whether or not they are written."""
        self.described.all_rows += len(rows.labels)
        if rows.unit.is_train and len(rows.labels):
            self.described.totals.add(rows.labels, rows.weights, self.described.labels)

    def write(self, rows: LabelledRows, features: np.ndarray) -> None:
        described = self.described
        if rows.unit.is_train:
            described.lowest = np.fmin(described.lowest, np.fmin.reduce(features))
            described.highest = np.fmax(described.highest, np.fmax.reduce(features))
            described.has_missing |= np.isnan(features).any(axis=0)
        records = scratch(len(features), _record(features.shape[1]))
        for name, values in zip(Rows._fields, (features, rows.labels, rows.weights), strict=True):
            records[name] = values
        self.file.write(records.view(np.uint8).data)
        described.rows += len(records)
        if rows.unit.groups:
            described.groups += rows.groups[: _MOST_GROUPED_ROWS - len(described.groups)].tobytes()


@contextmanager
def copying(
    unit: TrainingUnit, side: int, reader: LabelReader, width: int, folder: Path
) -> Iterator[CopyWriter]:
    """The file appears only if the block succeeds."""
    # A dataset lists all its units, and so would make each receipt grow with the input.
    bare = replace(unit, dataset=None, inner=None, encoder=None)
    path, ranges = folder / f"{unit.key}-{side}", np.full((2, width), np.nan, np.float32)
    described = CopyFile(path, bare, side, reader, ranges[0], ranges[1], np.zeros(width, bool))
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        yield CopyWriter(described, file)


def copy_unit(
    unit: TrainingUnit, feature_set: FeatureSet, options: TreeOptions, folder: Path
) -> Receipt:
    """The receipt has a file for each side that the unit's rows can be on."""
    reader, receipt = LabelReader(options.label), Receipt(unit.key)
    names = feature_set.columns if any(unit.kept_shares) else []
    with ExitStack() as stack:
        writers = {
            side: stack.enter_context(copying(unit, side, reader, feature_set.width, folder))
            for side in sorted({TRAIN, *unit.sides})
        }
        for rows in labelled_rows(unit, names, options, reader, receipt):
            for side, writer in writers.items():
                writer.count(part := rows.where(rows.sides == side))
                part = part.where(part.is_sampled(unit.kept_shares[side != TRAIN], options.seed))
                if len(part.labels):
                    writer.write(part, part.features(names, feature_set.matrix))
            del rows, part
    receipt.value = tuple(writer.described for writer in writers.values())
    receipt.rows_out = sum(copy_file.all_rows for copy_file in receipt.value)
    return receipt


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
