"""Learns the label's mean for each token, drawn towards the whole mean where rows are few."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fullcount.features.scores import FOLDS, LabelMean
from fullcount.features.tokens import Vocabularies

# How many standard errors above chance a difference between tokens must be to count.
_SIGNIFICANT = 2.0
# In rows of the whole mean, the least and the most that is added to each token's.
_PULL = (1.0, 200.0)
# Whole numbers are ids if neighbours differ by this share of what any two of them do.
_LEAST_ROUGHNESS = 0.3


@dataclass(frozen=True)
class Learned:
    """A table from all rows, one without each fold, and whether they say anything of the label."""

    table: np.ndarray
    fold_tables: np.ndarray
    has_signal: bool


class MeanLearner:
    """Adds up rows in their order, so that sums do not depend on the workers."""

    def __init__(self, encoding: LabelMean, vocabularies: Vocabularies) -> None:
        self._encoding, self._vocabularies = encoding, vocabularies
        self._tokens = encoding.indexing.size + 1
        self._counts = np.zeros(FOLDS * self._tokens)
        self._sums = np.zeros((encoding.width, FOLDS * self._tokens))
        self._squares, self._origin = np.zeros(encoding.width), np.zeros(0)

    @staticmethod
    def bytes_for(encoding: LabelMean) -> int:
        return 8 * FOLDS * (encoding.indexing.size + 1) * (1 + encoding.width)

    def add(
        self, batch: pa.RecordBatch, targets: np.ndarray, usable: np.ndarray, folds: np.ndarray
    ) -> None:
        indices = self._encoding.indices(batch, self._vocabularies)
        cells = (folds * self._tokens + np.where(indices < 0, self._tokens - 1, indices))[usable]
        targets = targets[usable]
        if not len(self._origin):  # Amounts far from zero would lose their differences.
            self._origin = np.median(targets, axis=0) if len(targets) else self._origin
        if len(targets):
            targets = targets - self._origin
            np.add.at(self._counts, cells, 1.0)
            for sums, own in zip(self._sums, targets.T, strict=True):
                np.add.at(sums, cells, own)
            self._squares += np.square(targets).sum(axis=0)

    def learned(self) -> Learned:
        fold_counts = self._counts.reshape(FOLDS, -1)
        counts, has_signal = fold_counts.sum(axis=0), False
        table = np.zeros((self._tokens, len(self._sums)), np.float32)
        fold_tables = np.zeros((FOLDS, *table.shape), np.float32)
        for place, (own, squares) in enumerate(zip(self._sums, self._squares, strict=True)):
            mean = own.sum() / max(1, counts.sum())
            fold_sums = own.reshape(FOLDS, -1) - mean * fold_counts
            sums = fold_sums.sum(axis=0)
            within, between, is_real = _variances(counts, sums, squares - mean**2 * counts.sum())
            pull = np.clip(within / between if between else np.inf, *_PULL)
            table[:, place] = sums / (counts + pull)
            fold_tables[..., place] = (sums - fold_sums) / (counts - fold_counts + pull)
            has_signal |= is_real and self._is_rough(counts, sums, within, between)
        return Learned(table, fold_tables, has_signal)

    def _is_rough(
        self, counts: np.ndarray, sums: np.ndarray, within: float, between: float
    ) -> bool:
        """Trees see a smooth effect of a number in the number itself."""
        if self._encoding.column.type == "string":
            return True
        tokens = self._vocabularies.tokens(str(self._encoding.indexing.file))
        try:
            order = np.argsort(tokens.cast(pa.large_string()).cast(pa.float64()).to_numpy())
        except pa.ArrowInvalid:
            return True
        order = order[counts[order] > 0]
        if len(order) < 2:
            return False
        spreads = 1 / counts[order][1:] + 1 / counts[order][:-1]
        steps = np.diff(sums[order] / counts[order]) ** 2
        excess = ((steps - within * spreads) / spreads).sum()
        is_real = excess > _SIGNIFICANT * within * np.sqrt(3 * len(steps))
        return bool(is_real and excess / (2 / spreads).sum() > _LEAST_ROUGHNESS * between)


def _variances(counts: np.ndarray, sums: np.ndarray, squares: float) -> tuple[float, float, bool]:
    """Within tokens and between them, as one-way ANOVA has them, and whether the second is real."""
    rows, groups = counts.sum(), np.count_nonzero(counts)
    if not 1 < groups < rows:
        return 0.0, 0.0, False
    explained = (sums**2 / np.maximum(counts, 1)).sum()
    within = max(0.0, squares - explained) / (rows - groups)
    excess = explained - (groups - 1) * within
    between = max(0.0, excess) / (rows - (counts**2).sum() / rows)
    return within, between, bool(excess > _SIGNIFICANT * within * np.sqrt(2 * (groups - 1)))
