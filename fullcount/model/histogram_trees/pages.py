"""Pages: the binned rows, and beside them each row's margins and nodes.

A page holds its rows' labels, any weights, any base model's margins, and then the bins. Pages are
written to disk, and those that fit the budget are then kept in memory.
"""

import errno
import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain, starmap
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fullcount.engine import Receipt, Unit
from fullcount.engine.kernels.buffers import scratch, view
from fullcount.errors import LedgerError
from fullcount.model.histogram_trees.bins import Bins
from fullcount.model.histogram_trees.histograms import MOST_PAGE_ROWS
from fullcount.model.inputs import FeatureSet
from fullcount.model.options import TreeOptions
from fullcount.model.target import LabelReader, Target
from fullcount.model.training.labelled_rows import LabelledRows, TrainingUnit, labelled_rows
from fullcount.model.training.row_copy import RowCopy
from fullcount.storage.files import atomic_path

if TYPE_CHECKING:  # Workers that only write pages need not load it.
    import xgboost

_PAGE_BYTES = 24 * 2**20
# Each thread should have a few pages, but a page has a fixed cost in every pass.
_PAGES_A_THREAD, _PAGE_ROWS = 4, (2**13, MOST_PAGE_ROWS)
# With more words, the counters outgrow the processor's cache, and each page fetches them again.
_FEW_WORDS = 64
# A unit that is a little larger than the others should not be halved.
_UNEVEN_UNITS = 1.1
_STATE_BYTES = 8
_CUT_SHORT = "A page of the Trainer was cut short. Run again."


@dataclass(frozen=True, kw_only=True)
class Shard(Unit):
    """A file of pages. Each of its `parts` is a unit, and the side whose rows to take."""

    parts: Sequence[tuple[TrainingUnit, int]]
    size_in_rows: int
    first_row: int


class Page(NamedTuple):
    """`first_row` counts the rows of all earlier pages, and `offset` those in the same shard."""

    shard: str
    first_row: int
    offset: int
    rows: int


class Content(NamedTuple):
    """The last axis of each array is the row. There may be no weights and no base margins."""

    labels: np.ndarray
    weights: np.ndarray
    base_margins: np.ndarray
    words: np.ndarray


@dataclass(frozen=True)
class PageFormat:
    words: int
    outputs: int
    has_weights: bool
    has_base: bool
    page_rows: int = MOST_PAGE_ROWS

    def shared_by(self, threads: int, rows: int) -> "PageFormat":
        """With pages of a size that suits so many threads and rows. The trees do not change."""
        pages = threads * (_PAGES_A_THREAD if self.words <= _FEW_WORDS else 1)
        page_rows = int(np.clip(_UNEVEN_UNITS * rows / pages, *_PAGE_ROWS))
        return replace(self, page_rows=max(1, min(page_rows, _PAGE_BYTES // self.row_bytes)))

    @property
    def _heights(self) -> tuple[int, ...]:
        return 1, int(self.has_weights), self.outputs * self.has_base, self.words

    @property
    def row_bytes(self) -> int:
        """With the margins and nodes."""
        return 4 * sum(self._heights) + _STATE_BYTES * self.outputs

    def shards_of(self, row_copy: RowCopy) -> list[Shard]:
        """Small units share a page."""
        shards: list[Shard] = []
        for file in (file for file in row_copy.files if file.all_rows):
            unit, last, rows = file.examples, shards[-1] if shards else None, file.all_rows
            parts, size = [(unit, file.side)], unit.size
            if last and last.size_in_rows + rows <= self.page_rows:
                parts, rows = [*last.parts, *parts], last.size_in_rows + rows
                shards[-1] = replace(last, parts=parts, size=last.size + size, size_in_rows=rows)
            else:
                first = last.first_row + last.size_in_rows if last else 0
                named = file.path.name, unit.source, size
                shards.append(Shard(*named, parts=parts, size_in_rows=rows, first_row=first))
        return shards

    def pages_of(self, shard: Shard) -> list[Page]:
        rows = shard.size_in_rows
        size = -(-rows // -(-rows // self.page_rows))
        return [
            Page(shard.key, shard.first_row + offset, offset, min(size, rows - offset))
            for offset in range(0, rows, size)
        ]

    def _span(self, page: Page) -> tuple[int, int]:
        size = 4 * sum(self._heights)
        return page.offset * size, page.rows * size

    def read(self, folder: Path, page: Page, is_kept: bool) -> Content:
        """A page that is not kept is mapped, since a copy costs as much as its histograms."""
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
        numbers, at, arrays = view(mapped)[skipped:].view(np.float32), 0, []
        numbers = view(numbers.copy(), np.float32) if is_kept else numbers
        for height in self._heights:
            arrays.append(numbers[at : (at := at + height * page.rows)])
        labels, weights, margins, words = arrays
        shape = -1, page.rows
        return Content(
            labels, weights, margins.reshape(shape), words.view(np.uint32).reshape(shape)
        )

    def read_ahead(self, folder: Path, page: Page) -> None:
        with suppress(AttributeError), _opened(f"{folder}/{page.shard}", os.O_RDONLY) as file:
            os.posix_fadvise(file, *self._span(page), os.POSIX_FADV_WILLNEED)


class State:
    """A page's margins and nodes, by output and row, and their place in the shard's state file."""

    def __init__(self, format: PageFormat, folder: Path, page: Page) -> None:
        self.margins = scratch((format.outputs, page.rows), np.float32)
        self.nodes = scratch(self.margins.shape, np.uint32)
        self._path = f"{folder}/{page.shard}.state"
        self._start = page.offset * format.outputs * _STATE_BYTES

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
    weight_scale: float
    bins: Bins
    base: "xgboost.Booster | None"
    format: PageFormat

    def write(self, shard: Shard, folder: Path) -> Receipt:
        ends = {page.offset + page.rows for page in self.format.pages_of(shard)}
        pending, rows = list[Content](), 0
        with atomic_path(folder / shard.key) as path, path.open("wb") as file:
            for part in chain.from_iterable(starmap(self._binned, shard.parts)):
                while count := len(part.labels):
                    taken = min([count, *(end - rows for end in ends if end > rows)])
                    pending.append(Content(*(array[..., :taken] for array in part)))
                    part, rows = Content(*(array[..., taken:] for array in part)), rows + taken
                    if rows in ends:
                        joined = (
                            np.concatenate(arrays, -1) for arrays in zip(*pending, strict=True)
                        )
                        file.writelines(array.ravel().data for array in joined)
                        pending.clear()
            if rows != shard.size_in_rows:
                raise LedgerError(
                    f"{shard.source}: {rows:,} rows were read where {shard.size_in_rows:,} were "
                    "counted before. Check that the file did not change, then run again."
                )
        return Receipt(shard.key, rows, rows)

    def _binned(self, unit: TrainingUnit, side: int) -> Iterator[Content]:
        reader, names = LabelReader(self.options.label), self.feature_set.columns
        for rows in labelled_rows(unit, names, self.options, reader, Receipt(unit.key)):
            if len((rows := rows.where(rows.sides == side)).labels):
                yield self._content(rows, reader)
            del rows

    def _content(self, rows: LabelledRows, reader: LabelReader) -> Content:
        labels = self.target.encode(rows.labels, reader) / self.label_scale
        weights = rows.weights[: len(labels) * self.format.has_weights] / self.weight_scale
        by_feature = rows.features(self.feature_set.columns, self.feature_set.by_feature)
        margins = base_margins(self.base, by_feature.T)
        return Content(labels.astype(np.float32), weights, margins, self.bins.packed(by_feature))


def base_margins(base: "xgboost.Booster | None", matrix: np.ndarray) -> np.ndarray:
    """By output and row. Without a base model there are no outputs."""
    if base is None:
        return np.zeros((0, len(matrix)), np.float32)
    margins = base.inplace_predict(matrix, predict_type="margin", validate_features=False)
    return np.ascontiguousarray(margins.reshape(len(matrix), -1).T)
