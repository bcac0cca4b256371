"""Pages: the binned rows on disk, and beside them each row's margins and nodes.

A page holds its rows' labels, any weights, any base model's margins, and then the bins. Those are
stored by groups of GROUP features, row by row, so that a group's histograms fit the fastest cache.
"""

import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import xgboost

from fullcount.engine import Receipt, Unit
from fullcount.errors import LedgerError
from fullcount.kernels.buffers import view
from fullcount.storage.files import atomic_path
from fullcount.training.features import FeatureSet
from fullcount.training.options import TreeOptions
from fullcount.training.spool import SpoolUnit, labelled_rows
from fullcount.training.streaming.bins import Bins
from fullcount.training.target import LabelReader, Target

GROUP = 8
_PAGE_BYTES, _PAGE_ROWS = 24 * 2**20, (256, 2**17)
_CUT_SHORT = "A page of the Trainer was cut short. Run again."


@dataclass(frozen=True, kw_only=True)
class Shard(Unit):
    """The labelled rows of one unit of examples: those that are held out, or the others."""

    examples: SpoolUnit
    is_held: bool
    size_in_rows: int
    first_row: int


class Page(NamedTuple):
    shard: str
    number: int
    first_row: int
    rows: int


class Content(NamedTuple):
    """`weights` and `base_margins` may be empty."""

    labels: np.ndarray
    weights: np.ndarray
    base_margins: np.ndarray
    bins: np.ndarray


@dataclass(frozen=True)
class PageFormat:
    width: int
    outputs: int
    has_weights: bool
    has_base: bool

    @property
    def _floats(self) -> tuple[int, int, int]:
        return 1, int(self.has_weights), self.outputs * self.has_base

    @property
    def row_bytes(self) -> int:
        """On disk, with the margins and nodes."""
        return self.width + 4 * sum(self._floats) + 6 * self.outputs

    @property
    def page_rows(self) -> int:
        return int(np.clip(_PAGE_BYTES // self.row_bytes, *_PAGE_ROWS)) // GROUP * GROUP

    def pages_of(self, shard: Shard) -> list[Page]:
        """Of equal size, but for the last."""
        rows, size = shard.size_in_rows, self.page_rows
        return [
            Page(shard.key, number, shard.first_row + first, min(size, rows - first))
            for number, first in enumerate(range(0, rows, size))
        ]

    def _span(self, page: Page) -> tuple[int, int]:
        size = self.width + 4 * sum(self._floats)
        return page.number * self.page_rows * size, page.rows * size

    def read(self, folder: Path, page: Page) -> Content:
        """Mapped, since a copy would cost as much as the histograms. It goes with its arrays."""
        start, size = self._span(page)
        skipped = start % mmap.ALLOCATIONGRANULARITY
        flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
        with (folder / page.shard).open("rb", 0) as file:
            try:
                mapped = mmap.mmap(
                    file.fileno(), skipped + size, flags, mmap.PROT_READ, offset=start - skipped
                )
            except ValueError:
                raise LedgerError(_CUT_SHORT) from None
        data, at, floats = view(mapped)[skipped:], 0, []
        for count in self._floats:
            floats.append(data[at : (at := at + 4 * count * page.rows)].view(np.float32))
        return Content._make([*floats, data[at:]])

    def read_ahead(self, folder: Path, page: Page) -> None:
        with suppress(AttributeError), (folder / page.shard).open("rb", 0) as file:
            os.posix_fadvise(file.fileno(), *self._span(page), os.POSIX_FADV_WILLNEED)


class StateFile:
    """Holds an array for each page of a shard, at a fixed place."""

    def __init__(self, folder: Path, page: Page, kind: str, page_bytes: int) -> None:
        self._path, self._start = folder / f"{page.shard}.{kind}", page.number * page_bytes

    def read(self, into: np.ndarray) -> None:
        with self._path.open("rb", 0) as file:
            if os.preadv(file.fileno(), [into.data.cast("B")], self._start) != into.nbytes:
                raise LedgerError(_CUT_SHORT)

    def write(self, array: np.ndarray) -> None:
        with os.fdopen(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(self._start)
            file.write(array.data)


@dataclass(frozen=True)
class Pager:
    """All that it takes to make a shard's pages from the examples."""

    feature_set: FeatureSet
    options: TreeOptions
    target: Target
    label_unit: float
    bins: Bins
    base: xgboost.Booster | None

    @property
    def format(self) -> PageFormat:
        has_weights, has_base = self.options.weight is not None, self.base is not None
        return PageFormat(self.feature_set.width, self.target.outputs, has_weights, has_base)

    def write(self, shard: Shard, folder: Path) -> Receipt:
        size, pending, rows = self.format.page_rows, list[Content](), 0
        with atomic_path(folder / shard.key) as path, path.open("wb") as file:
            for part in self._binned(shard):
                while len(part.labels):
                    taken = min(size - rows % size, len(part.labels))
                    pending.append(Content(*(array[:taken] for array in part)))
                    part, rows = Content(*(array[taken:] for array in part)), rows + taken
                    if not rows % size:
                        _write_page(file, pending)
            _write_page(file, pending)
            if rows != shard.size_in_rows:
                raise LedgerError(
                    f"{shard.source}: {rows:,} rows were read where {shard.size_in_rows:,} were "
                    "counted before. Check that the file did not change, then run again."
                )
        return Receipt(shard.key, rows, rows)

    def _binned(self, shard: Shard) -> Iterator[Content]:
        """With a line for each row, in every array."""
        reader, unit = LabelReader(self.options.label), shard.examples
        parts = labelled_rows(unit, self.feature_set, self.options, reader, Receipt(unit.key))
        for rows in (own for own, is_held in parts if is_held == shard.is_held):
            labels = self.target.encode(rows.labels, reader) / self.label_unit
            weights = rows.weights[: len(labels) * (self.options.weight is not None)]
            margins = np.zeros((len(labels), 0), np.float32)
            if self.base is not None:
                margins = self.base.inplace_predict(
                    rows.features, predict_type="margin", validate_features=False
                ).reshape(len(labels), -1)
            codes = self.bins.codes(rows.features)
            yield Content(labels.astype(np.float32), weights, margins, codes)


def _write_page(file: BinaryIO, pending: list[Content]) -> None:
    if not pending:
        return
    labels, weights, margins, codes = map(np.concatenate, zip(*pending, strict=True))
    pending.clear()
    file.writelines(array.tobytes() for array in (labels, weights, margins.T))
    for first in range(0, codes.shape[1], GROUP):
        group = codes[:, first : first + GROUP]
        file.write(group.view(f"V{group.shape[1]}").tobytes())  # Whole rows copy faster than bytes.
