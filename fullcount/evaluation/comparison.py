"""Compares two predictors row by row, on rows that neither learned and classes that both know."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy import special

from fullcount.data.column_formats import ColumnFormats
from fullcount.data.conversion import converted
from fullcount.data.examples import Examples
from fullcount.data.folds import GROUPS, Folding
from fullcount.data.readers.dataset import Chain, ChainUnit
from fullcount.data.sampling import sample_rows
from fullcount.engine import Parallelism, Receipt, reconcile, run_units
from fullcount.engine.kernels.columns import make_batch, named_columns
from fullcount.engine.kernels.hashing import hash_rows
from fullcount.errors import naming
from fullcount.evaluation.labels import Labelled
from fullcount.evaluation.slices import Splits
from fullcount.model.target import SMALLEST_PROBABILITY, Target

# Of more training rows, only those in a range of hashes are kept, and only that range is compared.
_MOST_HASHES = 2**21
# A model does not remember one row among so many that look the same to it.
_MANY_ALIKE = 20
# Columns identify rows if no more than this share of other rows has the same values.
_MOST_BY_CHANCE, _Z_SCORE = 0.02, 3
_PERIODS, _FEWEST_PERIODS, _CONFIDENCE = 8, 3, 0.99


@dataclass(frozen=True)
class _Hasher:
    """Hashes the `columns` of rows as a model reads them. It keeps the hashes up to `limit`."""

    columns: Sequence[str]
    formats: ColumnFormats
    limit: int

    def __call__(self, batch: pa.RecordBatch) -> np.ndarray:
        kept = {name: cells for name, cells in named_columns(batch).items() if name in self.columns}
        return hash_rows(converted(make_batch(kept, len(batch)), self.formats))

    def kept(self, rows: Chain, parallelism: Parallelism, work_dir: Path) -> np.ndarray:
        work, label = partial(self._hash_unit, rows=rows), "Finding the baseline's rows"
        receipts = run_units(work, rows.units, parallelism, work_dir, label=label)
        reconcile(rows.units, receipts)
        parts = [part for receipt in receipts for part in receipt.value]
        return np.concatenate([np.zeros(0, np.uint64), *parts])

    def _hash_unit(self, unit: ChainUnit, rows: Chain) -> Receipt:
        count, parts = 0, []
        with naming(unit.source):
            for batch in rows.read(unit, self.columns):
                hashes, count = self(batch), count + len(batch)
                parts.append(hashes[hashes <= np.uint64(self.limit)])
        return Receipt(unit.key, count, count, value=parts)


@dataclass(frozen=True)
class TrainedRows:
    """The rows that a model may remember, by their sorted `hashes`."""

    hasher: _Hasher
    hashes: np.ndarray

    @classmethod
    def among(
        cls,
        rows: Chain,
        examples: Examples,
        choices: Sequence[Sequence[str]],
        formats: ColumnFormats,
        parallelism: Parallelism,
        work_dir: Path,
    ) -> "TrainedRows | None":
        """None if `rows` match the train split of `examples` no more often than its eval does.

        Rows are matched by the first of the `choices` of columns that identifies them, since any
        further column may have been changed since.
        """
        train = Chain([examples.dataset("train")])
        untrained = Chain([examples.dataset(name) for name in examples.splits if name == "eval"])
        most = max(
            _MOST_HASHES, *(sum(u.rows or 0 for u in chain.units) for chain in (train, rows))
        )
        for columns in choices:
            hasher = _Hasher(columns, formats, (2**64 - 1) * _MOST_HASHES // most)
            hashes, counts = np.unique(
                hasher.kept(train, parallelism, work_dir), return_counts=True
            )
            others = np.isin(hasher.kept(untrained, parallelism, work_dir), hashes)
            if (chance := others.sum() / max(1, len(others))) <= _MOST_BY_CHANCE:
                break
        matches = np.isin(hasher.kept(rows, parallelism, work_dir), hashes)
        expected = chance * len(matches)
        variance = (1 + expected * (1 - chance)) * (1 + len(matches) / max(1, len(others)))
        if matches.sum() <= expected + _Z_SCORE * variance**0.5:
            return None
        return cls(hasher, hashes[counts < _MANY_ALIKE])

    def are_new(self, batch: pa.RecordBatch) -> np.ndarray:
        hashes = self.hasher(batch)
        is_absent = self.hashes.searchsorted(hashes) == self.hashes.searchsorted(hashes, "right")
        return is_absent & (hashes <= np.uint64(self.hasher.limit))


def among_classes(scores: np.ndarray, is_shared: np.ndarray) -> np.ndarray:
    """The probabilities, given that the class is one of those that are shared."""
    shared = (scores + np.float32(SMALLEST_PROBABILITY)) * is_shared
    return shared / shared.sum(axis=1, keepdims=True)


def loss_name(target: Target) -> str:
    if target.quantile is not None:
        return "quantile loss"
    return "logloss" if target.classes else "squared error"


def independent_blocks(splits: Splits, parallelism: Parallelism, work_dir: Path) -> Folding:
    """Rows of one key, or of one period, err together. This divides the eval rows accordingly."""
    if not (folding := Folding.of(splits.spans[-1].details)).time:
        return folding
    sample, _ = sample_rows(splits.eval_rows, folding.columns, parallelism, work_dir)
    times = np.sort(folding.times(sample))
    starts = np.unique(times[np.arange(_PERIODS) * len(times) // _PERIODS])[1:]
    return replace(folding, starts=starts.tolist()) if len(starts) >= _FEWEST_PERIODS else Folding()


@dataclass(frozen=True)
class Pairing:
    """Sums two predictors' losses by block, on the first `datasets` of those that are scored."""

    target: Target
    blocks: Folding
    datasets: int

    def blocks_of(self, rows: Labelled, first: int) -> np.ndarray:
        find = self.blocks.folds if self.blocks.time else self.blocks.groups
        return rows.kept(find(rows.batch, first + np.arange(len(rows.batch))))

    def constant_scores(self, rows: int) -> np.ndarray:
        if self.target.constant_quantile is not None:
            return np.full(rows, self.target.constant_quantile)
        scores = np.broadcast_to(self.target.constant, (rows, len(self.target.constant)))
        return scores if self.target.classes else scores[:, 0]

    def sums(
        self, labels: np.ndarray, weights: np.ndarray, blocks: np.ndarray, *scores: np.ndarray
    ) -> np.ndarray:
        """Each block's weight and weighted losses. The sums of several batches add up."""
        terms = [1.0, *(self.target.losses(labels, predicted) for predicted in scores)]
        return np.array([np.bincount(blocks, weights * term, GROUPS) for term in terms])


class Losses(NamedTuple):
    """Two predictors' mean losses on the same rows.

    Attributes:
        margin, ratio_margin: What chance rarely adds to their difference, and to their ratio.
        outlying_share: Of the rows, if they are one block that has most of the second's loss.
    """

    ours: float
    theirs: float
    margin: float
    ratio_margin: float
    outlying_share: float

    @classmethod
    def of(cls, sums: np.ndarray) -> "Losses":
        weights, ours, theirs = sums[:, sums[0] > 0] / sums[0].sum()
        margin = _margin(ours - theirs - (ours - theirs).sum() * weights)
        total = float(theirs.sum()) or np.inf
        ratio_margin = _margin(ours - ours.sum() / total * theirs) / total
        is_outlying = (theirs > total / 2) & (weights < 1 / _FEWEST_PERIODS)
        means = float(ours.sum()), float(theirs.sum())
        return cls(*means, margin, ratio_margin, float(weights[is_outlying].sum()))


def _margin(residuals: np.ndarray) -> float:
    """Of a sum over independent blocks, by Student's t."""
    if (count := len(residuals)) < 2:
        return np.inf
    error = np.sqrt(residuals @ residuals * count / (count - 1))
    return float(special.stdtrit(count - 1, _CONFIDENCE) * error)
