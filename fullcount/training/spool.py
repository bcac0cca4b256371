"""The labelled rows on disk as float32, decoded once and then read as often as XGBoost asks.

A unit's file is a run of blocks, each holding its rows' features, then labels, then weights.
Training rows are shuffled inside each block, so one slice of every block is a uniform sample
of the whole split. That gives shuffled windows with no exchange of rows between workers.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from io import BufferedIOBase
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fullcount.artifacts.marks import read_marks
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
    """The unit `inner` of a dataset. The key is its position, which also seeds its shuffle.

    Attributes:
        held_share: Of its rows, drawn at random, to hold out.
        latest: Or else a file of marks on the rows to hold out, and its first row's place there.
    """

    dataset: Any = None
    inner: Any = None
    shuffled: bool = False
    held_share: float = 0.0
    latest: tuple[Path, int] | None = None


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
    """The receipt has two files: of the rows that are not held out, and of those that are."""
    reader, receipt = LabelReader(options.label), Receipt(unit.key)
    rng = np.random.default_rng([options.seed, int(unit.key)]) if unit.shuffled else None
    drawing = np.random.default_rng([options.seed, int(unit.key), 1])
    names = [*feature_set.columns, options.label, *filter(None, [options.weight])]
    with (
        _writing(folder / unit.key, reader, feature_set.width, rng) as used,
        _writing(folder / f"{unit.key}-held", reader, feature_set.width, rng) as held,
    ):
        for batch in unit.dataset.read(unit.inner, names):
            if unit.latest:
                is_held = read_marks(unit.latest[0], unit.latest[1] + receipt.rows_in, len(batch))
            else:
                is_held = drawing.random(len(batch) if unit.held_share else 0) < unit.held_share
            with naming(unit.source):
                rows, keep = _labelled_rows(batch, feature_set, options, reader, receipt)
            if rows is not None and is_held.any():
                held.add(rows.pick(is_held[keep]))
                used.add(rows.pick(~is_held[keep]))
            elif rows is not None:
                used.add(rows)
    receipt.value = used.spooled, held.spooled
    receipt.rows_out = sum(used.spooled.blocks) + sum(held.spooled.blocks)
    return receipt


@dataclass
class _Blocks:
    file: BufferedIOBase
    spooled: SpoolFile
    rng: np.random.Generator | None
    pending: list[Rows] = field(default_factory=list)

    def add(self, rows: Rows) -> None:
        self.pending += [rows] if len(rows.labels) else []
        block_rows = max(1, _BLOCK_BYTES // row_bytes(rows.features.shape[1]))
        if sum(len(own.labels) for own in self.pending) >= block_rows:
            self.flush()

    def flush(self) -> None:
        if self.pending:
            _write_block(self.file, Rows.join(self.pending), self.rng, self.spooled)
        self.pending = []


@contextmanager
def _writing(
    path: Path, reader: LabelReader, width: int, rng: np.random.Generator | None
) -> Iterator[_Blocks]:
    spooled = SpoolFile(path, reader, *np.full((2, width), np.nan, np.float32))
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        yield (blocks := _Blocks(file, spooled, rng))
        blocks.flush()


def _labelled_rows(
    batch: pa.RecordBatch,
    feature_set: FeatureSet,
    options: TreeOptions,
    reader: LabelReader,
    receipt: Receipt,
) -> tuple[Rows | None, np.ndarray]:
    """And which of the batch's they are."""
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
        return None, keep
    if keep.all():
        return Rows(feature_set.matrix(batch), reader.read(labels), weights), keep
    labels = labels.filter(pa.array(keep))
    return Rows(feature_set.matrix(batch)[keep], reader.read(labels), weights[keep]), keep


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
    """All the files of one split, read with labels encoded for `target`, in `unit`s."""

    files: Sequence[SpoolFile]
    width: int
    target: Target
    unit: float = 1.0

    @property
    def rows(self) -> int:
        return sum(sum(file.blocks) for file in self.files)

    def __add__(self, other: "Spool") -> "Spool":
        return replace(self, files=[*self.files, *other.files])

    def loaded(self) -> Rows:
        return Rows.join(list(self.chunks(_BLOCK_BYTES)))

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
                part.labels[:] = self.target.encode(part.labels, spooled.labels) / self.unit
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
