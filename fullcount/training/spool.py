"""The labelled rows on disk as float32, decoded once and then read as often as XGBoost asks.

A unit's file is a run of blocks, each holding its rows' features, then labels, then weights.
Training rows are shuffled inside each block, so one slice of every block is a uniform sample
of the whole split. That gives shuffled windows with no exchange of rows between workers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from io import BufferedIOBase
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fullcount.engine import Receipt, Unit
from fullcount.errors import InputError, LedgerError, naming, quote
from fullcount.features.values import numbers_of, values_of
from fullcount.kernels.buffers import scratch
from fullcount.kernels.columns import is_present
from fullcount.kernels.compiler import kernel
from fullcount.storage.files import atomic_path
from fullcount.training.features import FeatureSet
from fullcount.training.options import TreeOptions
from fullcount.training.target import LabelReader, Target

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
    """The unit `inner` of a dataset. The key is its position, which also seeds its shuffle."""

    dataset: Any = None
    inner: Any = None
    shuffled: bool = False


@dataclass
class SpoolFile:
    """One unit's file, and what was learned while writing it."""

    path: Path
    labels: LabelReader
    lowest: np.ndarray
    highest: np.ndarray
    blocks: list[int] = field(default_factory=list)
    has_missing: bool = False


def spool_unit(
    unit: SpoolUnit, feature_set: FeatureSet, options: TreeOptions, folder: Path
) -> Receipt:
    unknown = np.full((2, feature_set.width), np.nan, np.float32)
    spooled = SpoolFile(folder / unit.key, LabelReader(options.label), *unknown)
    receipt = Receipt(unit.key, value=spooled)
    rng = np.random.default_rng([options.seed, int(unit.key)]) if unit.shuffled else None
    names = [*feature_set.columns, options.label, *filter(None, [options.weight])]
    block_rows = max(1, _BLOCK_BYTES // row_bytes(feature_set.width))
    with atomic_path(spooled.path) as path, path.open("wb") as file:
        pending: list[Rows] = []
        for batch in unit.dataset.read(unit.inner, names):
            with naming(unit.source):
                rows = _labelled_rows(batch, feature_set, options, spooled.labels, receipt)
            if rows is not None:
                pending.append(rows)
            if sum(len(rows.labels) for rows in pending) >= block_rows:
                _write_block(file, Rows.join(pending), rng, spooled)
                pending = []
        if pending:
            _write_block(file, Rows.join(pending), rng, spooled)
    receipt.rows_out = sum(spooled.blocks)
    return receipt


def _labelled_rows(
    batch: pa.RecordBatch,
    feature_set: FeatureSet,
    options: TreeOptions,
    reader: LabelReader,
    receipt: Receipt,
) -> Rows | None:
    receipt.rows_in += batch.num_rows
    labels = values_of(batch, options.label)
    keep = is_present(labels)
    dropped = {"missing_label": ~keep}
    weights = np.ones(batch.num_rows, np.float32)
    if options.weight:
        weights = numbers_of(batch, options.weight, pa.float32())
        dropped["missing_weight"] = keep & np.isnan(weights)
        keep = keep & ~np.isnan(weights)
        if (bad := weights[keep & ((weights < 0) | np.isinf(weights))]).size:
            raise InputError(
                f"weight {quote(options.weight)} holds {bad[0]}. Weights must be finite and not "
                "negative."
            )
    for reason, mask in dropped.items():
        if mask.any():
            receipt.dropped[reason] = receipt.dropped.get(reason, 0) + int(mask.sum())
    if not keep.any():
        return None
    if keep.all():
        return Rows(feature_set.matrix(batch), reader.read(labels), weights)
    labels = labels.filter(pa.array(keep))
    return Rows(feature_set.matrix(batch)[keep], reader.read(labels), weights[keep])


def _write_block(
    file: BufferedIOBase, rows: Rows, rng: np.random.Generator | None, spooled: SpoolFile
) -> None:
    if rng is not None:
        order, features = (
            rng.permutation(len(rows.labels)),
            scratch(rows.features.shape, np.float32),
        )
        spooled.has_missing |= widen(rows.features, spooled.lowest, spooled.highest)
        rows.features.take(order, 0, features, "clip")  # The usual mode would copy twice.
        rows = Rows(features, rows.labels[order], rows.weights[order])
    for array in rows:
        file.write(array.data)
    spooled.blocks.append(len(rows.labels))


@kernel
def widen(features: np.ndarray, lowest: np.ndarray, highest: np.ndarray) -> bool:
    """Extends each feature's range, which starts as NaN. Returns whether any value is missing."""
    missing = 0
    for row in range(len(features)):
        for column in range(len(lowest)):
            value, low, high = features[row, column], lowest[column], highest[column]
            lowest[column] = value if (value < low) | (low != low) else low
            highest[column] = value if (value > high) | (high != high) else high
            missing += value != value
    return missing > 0


@dataclass(frozen=True)
class Spool:
    """All the files of one split, read with labels encoded for `target`."""

    files: Sequence[SpoolFile]
    width: int
    target: Target

    @property
    def rows(self) -> int:
        return sum(sum(file.blocks) for file in self.files)

    def window_rows(self, window: int, windows: int) -> int:
        return len(range(window, self.rows, windows))

    def chunks(
        self, chunk_bytes: int, window: int = 0, windows: int = 1, with_features: bool = True
    ) -> Iterator[Rows]:
        """One of `windows` disjoint parts, equal to within a row, about `chunk_bytes` at a time."""
        left = self.window_rows(window, windows)
        limit = max(1, chunk_bytes // row_bytes(self.width))
        width = self.width if with_features else 0
        chunk, filled = Rows.empty(min(limit, left), width), 0
        for spooled, file, offset, rows, first, end in self._slices(window, windows):
            while first < end:
                count = min(end - first, len(chunk.labels) - filled)
                part = chunk.pick(slice(filled, filled + count))
                _read_block(file, offset + rows * 4 * (self.width - width), rows, first, part)
                part.labels[:] = self.target.encode(part.labels, spooled.labels)
                first, filled, left = first + count, filled + count, left - count
                if filled == len(chunk.labels):
                    yield chunk
                    chunk, filled = Rows.empty(min(limit, left), width), 0

    def _slices(
        self, window: int, windows: int
    ) -> Iterator[tuple[SpoolFile, BufferedIOBase, int, int, int, int]]:
        """For each block: its file, offset and rows, and the range of them in this window."""

        def dealt(rows: int, hands: int) -> int:
            """How many of `rows`, dealt to the windows in turn, go to the first `hands`."""
            return rows // windows * hands + min(rows % windows, hands)

        before, size = 0, row_bytes(self.width)
        for spooled in self.files:
            with spooled.path.open("rb") as file:
                offset = 0
                for rows in spooled.blocks:
                    first = dealt(before + rows, window) - dealt(before, window)
                    end = dealt(before + rows, window + 1) - dealt(before, window + 1)
                    yield spooled, file, offset, rows, first, end
                    before, offset = before + rows, offset + rows * size


def _read_block(file: BufferedIOBase, offset: int, rows: int, first: int, into: Rows) -> None:
    for array in into:
        size = array.nbytes // len(array)
        file.seek(offset + first * size)
        if size and file.readinto(array.data.cast("B")) != array.nbytes:
            raise LedgerError("A scratch file of the Trainer was cut short. Run again.")
        offset += rows * size
