"""Reads the examples' labelled rows. Their features are encoded only when they are asked for."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fullcount.data import folds
from fullcount.data.readers.dataset import slices_of
from fullcount.data.sampling import draws_for
from fullcount.engine import Needs, Receipt, Unit
from fullcount.engine.kernels.selection import reordered
from fullcount.errors import naming
from fullcount.features.encoder import Encoder
from fullcount.model.options import TreeOptions
from fullcount.model.target import LabelReader, usable_rows

# A row's side. Under a split by time, that is its group.
TRAIN, HOLDOUT, GAP = folds.EARLY, folds.LATEST, folds.GAP
_HOLDOUT_SEED, _SAMPLE_SEED = range(2)


@dataclass(frozen=True)
class TrainingUnit(Unit):
    """The unit `inner` of a dataset, whose first row has the place `first_row` in its split.

    Attributes:
        encoder: Turns raw examples into features. Transformed ones need none.
        holdout_share: The share of its rows to hold out, drawn at random.
        groups, sides: In place of that, a file with each row's group, and each group's side.
        kept_shares: The shares to copy: of the rows that are not held out, and of those that are.
        most_rows: In a batch, if each row becomes more than its features.
    """

    dataset: Any = None
    inner: Any = None
    is_train: bool = False
    first_row: int = 0
    encoder: Encoder | None = None
    holdout_share: float = 0.0
    groups: Path | None = None
    sides: bytes = bytes([TRAIN, HOLDOUT])
    kept_shares: tuple[float, float] = (1.0, 1.0)
    most_rows: int | None = None

    @property
    def needs(self) -> Needs:
        return self.encoder.needs if self.encoder else Needs()

    def encoded(
        self, batch: pa.RecordBatch, names: Sequence[str], row_numbers: np.ndarray
    ) -> pa.RecordBatch:
        return self.encoder(batch, names, row_numbers) if self.encoder else batch


@dataclass(frozen=True)
class LabelledRows:
    """Some `rows` of a batch, whose own first row has the number `first` in its unit."""

    unit: TrainingUnit
    batch: pa.RecordBatch
    first: int
    rows: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    sides: np.ndarray
    groups: np.ndarray

    def where(self, is_kept: np.ndarray) -> "LabelledRows":
        if is_kept.all():
            return self
        names = "rows", "labels", "weights", "sides", "groups"
        return replace(self, **{name: getattr(self, name)[is_kept] for name in names})

    def is_sampled(self, share: float, seed: int) -> np.ndarray:
        if share in (0, 1):
            return np.full(len(self.rows), bool(share))
        return draws_for(self.unit.first_row + self.first + self.rows, seed, _SAMPLE_SEED) < share

    def features(
        self, names: Sequence[str], as_array: Callable[[pa.RecordBatch], np.ndarray]
    ) -> np.ndarray:
        is_whole = len(self.rows) == len(self.batch)
        batch = self.batch if is_whole else reordered(self.batch, self.rows)
        with naming(self.unit.source):
            return as_array(self.unit.encoded(batch, names, self.first + self.rows))


def labelled_rows(
    unit: TrainingUnit,
    features: Sequence[str],
    options: TreeOptions,
    reader: LabelReader,
    receipt: Receipt,
) -> Iterator[LabelledRows]:
    """The rows that have a label and a weight, in batches. `receipt` counts the others too."""
    targets = [options.label, *filter(None, [options.weight])]
    for batch in _batches(unit, [*features, *targets]):
        first, receipt.rows_in = receipt.rows_in, receipt.rows_in + len(batch)
        numbers = np.arange(first, receipt.rows_in)
        with naming(unit.source):
            encoded = unit.encoded(batch, targets, numbers)
            keep, labels, weights = usable_rows(encoded, options.label, options.weight, receipt)
            if keep.any():
                sides, groups = _sides(unit, numbers, options.seed)
                arrays = reader.read(labels, weights), weights, sides[keep], groups[keep]
                rows = LabelledRows(unit, batch, first, np.flatnonzero(keep), *arrays)
        del batch, encoded  # Nothing of one batch may stay in memory while the next is decoded.
        if keep.any():
            yield rows
            del rows


def _batches(unit: TrainingUnit, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
    if encoder := unit.encoder:
        batches = unit.dataset.read(unit.inner, encoder.columns_for(names))
        batches = slices_of(batches, encoder.plan.batch_rows)
    else:
        batches = unit.dataset.read(unit.inner, names)
    return slices_of(batches, unit.most_rows) if unit.most_rows else batches


def _sides(unit: TrainingUnit, row_numbers: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's side and its group."""
    places, groups = unit.first_row + row_numbers, np.zeros(len(row_numbers), np.uint8)
    if unit.groups:
        groups = np.fromfile(unit.groups, np.uint8, len(places), offset=int(places[0]))
        return np.frombuffer(unit.sides, np.uint8)[groups], groups
    if not unit.holdout_share:
        return groups, groups
    return (draws_for(places, seed, _HOLDOUT_SEED) < unit.holdout_share).view(np.uint8), groups
