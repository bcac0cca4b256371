"""Pages: the binned rows on disk, one byte a cell, and beside them each row's margins and nodes.

A page holds its rows' labels, any weights, any base model's margins, and then the bins, by row.
"""

import errno
import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain, starmap
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import xgboost

from fullcount.engine import Receipt, Unit
from fullcount.engine.kernels.buffers import offsets_of, scratch, view
from fullcount.engine.kernels.compiler import kernel
from fullcount.errors import LedgerError
from fullcount.model.inputs import FeatureSet
from fullcount.model.options import MOST_BINS, TreeOptions
from fullcount.model.target import LabelReader, Target
from fullcount.model.training.row_copy import CopyUnit, RowCopy, Rows, labelled_rows
from fullcount.storage.files import atomic_path

_PAGE_BYTES, _PAGE_ROWS = 24 * 2**20, (256, 2**18)
_STATE_BYTES = 6
_CUT_SHORT = "A page of the Trainer was cut short. Run again."


@dataclass(frozen=True)
class Bins:
    """A feature has `counts` bins for values. A missing value is in the one after them.

    Attributes:
        ends: By feature and bin, the lowest value that is beyond the bin. Padded with infinity.
    """

    ends: np.ndarray
    counts: np.ndarray
    is_category: np.ndarray

    @classmethod
    def of(
        cls, cuts: tuple[np.ndarray, np.ndarray], is_category: np.ndarray, has_missing: np.ndarray
    ) -> "Bins":
        """From XGBoost's `get_quantile_cut`."""
        starts, values = cuts
        ends = np.full((len(is_category), MOST_BINS), np.inf, np.float32)
        counts = np.ones(len(is_category), np.int64)
        for feature, edges in enumerate(np.split(values, starts[1:-1].astype(np.intp))):
            edges = edges + 1 if is_category[feature] else edges[1:]
            if has_missing[feature] and len(edges) == MOST_BINS:
                edges = np.delete(edges, MOST_BINS // 2)  # The tails need their bins most.
            ends[feature, : len(edges)], counts[feature] = edges, max(1, len(edges))
        return cls(ends, counts, is_category)

    @property
    def offsets(self) -> np.ndarray:
        """Where each feature starts in a histogram, and where the last one ends."""
        return offsets_of(self.counts + 1)

    def codes(self, features: np.ndarray) -> np.ndarray:
        codes = scratch(features.shape, np.uint8)
        _find_bins(features, self.ends, self.counts, codes)
        return codes


@kernel
def _find_bins(
    features: np.ndarray, ends: np.ndarray, counts: np.ndarray, codes: np.ndarray
) -> None:
    for tile in range(0, len(features), 256):  # Both sides then stay in the processor's cache.
        values, tile_codes = features[tile : tile + 256], codes[tile : tile + 256]
        for feature in range(len(counts)):
            edges, count = ends[feature], counts[feature]
            for row in range(len(values)):
                value, passed = values[row, feature], np.int64(0)
                for power in range(7, -1, -1):
                    passed += (
                        np.int64(value >= edges[np.uint64(passed + (1 << power) - 1)]) << power
                    )
                tile_codes[row, feature] = count if value != value else min(passed, count - 1)


@dataclass(frozen=True, kw_only=True)
class Shard(Unit):
    """A file of pages. Each of its `parts` is a unit, and whether to take its held-out rows."""

    parts: Sequence[tuple[CopyUnit, bool]]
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
        return self.width + 4 * sum(self._floats) + _STATE_BYTES * self.outputs

    @property
    def page_rows(self) -> int:
        return int(np.clip(_PAGE_BYTES // self.row_bytes, *_PAGE_ROWS)) // 4 * 4  # Aligns floats.

    def shards_of(self, row_copy: RowCopy) -> list[Shard]:
        """Small units share a page, since each page has a fixed cost in every pass."""
        shards: list[Shard] = []
        for file in (file for file in row_copy.files if file.rows):
            unit, last = file.examples, shards[-1] if shards else None
            parts, size = [(unit, file.is_holdout)], unit.size
            if last and last.size_in_rows + file.rows <= self.page_rows:
                parts, rows = [*last.parts, *parts], last.size_in_rows + file.rows
                shards[-1] = replace(last, parts=parts, size=last.size + size, size_in_rows=rows)
            else:
                first = last.first_row + last.size_in_rows if last else 0
                named = file.path.name, unit.source, size
                shards.append(Shard(*named, parts=parts, size_in_rows=file.rows, first_row=first))
        return shards

    def pages_of(self, shard: Shard) -> list[Page]:
        """All pages but the last have the same size."""
        rows, size = shard.size_in_rows, self.page_rows
        return [
            Page(shard.key, number, shard.first_row + first, min(size, rows - first))
            for number, first in enumerate(range(0, rows, size))
        ]

    def _span(self, page: Page) -> tuple[int, int]:
        size = self.width + 4 * sum(self._floats)
        return page.number * self.page_rows * size, page.rows * size

    def read(self, folder: Path, page: Page) -> Content:
        """Maps the page, since a copy costs as much as the histograms. The arrays hold the map."""
        start, size = self._span(page)
        skipped = start % mmap.ALLOCATIONGRANULARITY
        flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
        with _opened(f"{folder}/{page.shard}", os.O_RDONLY) as file:
            try:
                mapped = mmap.mmap(
                    file, skipped + size, flags, mmap.PROT_READ, offset=start - skipped
                )
            except ValueError:
                raise LedgerError(_CUT_SHORT) from None
        data, at, floats = view(mapped)[skipped:], 0, []
        for count in self._floats:
            floats.append(data[at : (at := at + 4 * count * page.rows)].view(np.float32))
        return Content._make([*floats, data[at:]])

    def read_ahead(self, folder: Path, page: Page) -> None:
        with suppress(AttributeError), _opened(f"{folder}/{page.shard}", os.O_RDONLY) as file:
            os.posix_fadvise(file, *self._span(page), os.POSIX_FADV_WILLNEED)


class State:
    """A page's margins and nodes, by output and row, and their place in the shard's state file."""

    def __init__(self, format: PageFormat, folder: Path, page: Page) -> None:
        self.margins = scratch((format.outputs, page.rows), np.float32)
        self.nodes = scratch(self.margins.shape, np.uint16)
        self._path = f"{folder}/{page.shard}.state"
        self._start = page.number * format.page_rows * format.outputs * _STATE_BYTES

    def read(self) -> None:
        with _opened(self._path, os.O_RDONLY) as file:
            size = os.preadv(file, [self.nodes.data, self.margins.data], self._start)
        if size != self.nodes.size * _STATE_BYTES:
            raise LedgerError(_CUT_SHORT)

    def write(self, with_margins: bool) -> None:
        arrays = [self.nodes, self.margins][: 1 + with_margins]
        with _opened(self._path, os.O_WRONLY | os.O_CREAT) as file:
            size = os.pwritev(file, [array.data for array in arrays], self._start)
        if size != sum(array.nbytes for array in arrays):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), self._path)


@contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    """Python's file objects would release the GIL several times more for each page."""
    file = os.open(path, flags, 0o666)
    try:
        yield file
    finally:
        os.close(file)


@dataclass(frozen=True)
class PageBuilder:
    """All that it takes to make a shard's pages from the examples."""

    feature_set: FeatureSet
    options: TreeOptions
    target: Target
    label_scale: float
    bins: Bins
    base: xgboost.Booster | None

    @property
    def format(self) -> PageFormat:
        has_weights, has_base = self.options.weight is not None, self.base is not None
        return PageFormat(self.feature_set.width, self.target.outputs, has_weights, has_base)

    def write(self, shard: Shard, folder: Path) -> Receipt:
        size, pending, rows = self.format.page_rows, list[Content](), 0
        with atomic_path(folder / shard.key) as path, path.open("wb") as file:
            for part in chain.from_iterable(starmap(self._binned, shard.parts)):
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

    def _binned(self, unit: CopyUnit, is_holdout: bool) -> Iterator[Content]:
        reader = LabelReader(self.options.label)
        for rows, holdout in labelled_rows(
            unit, self.feature_set, self.options, reader, Receipt(unit.key)
        ):
            if holdout == is_holdout:
                yield self._content(rows, reader)
            del rows

    def _content(self, rows: Rows, reader: LabelReader) -> Content:
        """The first axis of every array is the row."""
        labels = self.target.encode(rows.labels, reader) / self.label_scale
        weights = rows.weights[: len(labels) * (self.options.weight is not None)]
        margins = np.zeros((len(labels), 0), np.float32)
        if self.base is not None:
            margins = self.base.inplace_predict(
                rows.features, predict_type="margin", validate_features=False
            ).reshape(len(labels), -1)
        return Content(labels.astype(np.float32), weights, margins, self.bins.codes(rows.features))


def _write_page(file: BinaryIO, pending: list[Content]) -> None:
    if not pending:
        return
    labels, weights, margins, codes = zip(*pending, strict=True)
    pending.clear()
    file.writelines(array.tobytes() for array in (*labels, *weights, np.concatenate(margins).T))
    file.writelines(array.data for array in codes)
