"""Fits the target encodings. A unit reads all rows of some of their columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse
from scipy.sparse.linalg import lsqr

from fullcount.data.readers.dataset import Chain
from fullcount.data.sampling import draws_for
from fullcount.engine import Needs, Parallelism, Receipt, Unit, reconcile, run_units
from fullcount.engine.kernels.columns import take
from fullcount.errors import naming
from fullcount.features.target_encodings import (
    FOLDS,
    LabelCoding,
    LabelMean,
    Score,
    WordScore,
    fold_numbers,
)
from fullcount.features.tokens import Vocabularies
from fullcount.storage.files import atomic_path

# How many standard errors above chance a difference between tokens must be to count.
_MEAN_Z_SCORE = 2.0
# The bounds of the prior's weight: how many rows of the overall mean are added to each token's.
_PRIOR_WEIGHTS = (1.0, 200.0)
# Whole numbers are ids if neighbours differ by this share of what any two of them do.
_LEAST_ROUGHNESS = 0.3
_MOST_WORDS, _MOST_ROWS = 3_000_000, 300_000
# A sample that outgrows those is thinned to this share of them.
_THINNING = 0.9
_PENALTIES = (1.0, 4.0, 16.0)
_ITERATIONS = 40
_WORD_Z_SCORE = 2.5
# Each unit reads the label again and, unless the rows are Parquet, everything else.
_FEWEST_UNITS, _UNIT_BYTES = 16, 64 * 2**20
# Beside its sums, a learner's last step holds a few arrays of their size.
_PEAK_PER_BYTE = 4


@dataclass(frozen=True)
class _Learned:
    """A table from all rows, one without each fold, and whether they say anything of the label."""

    table: np.ndarray
    fold_tables: np.ndarray
    has_signal: bool


class _MeanLearner:
    """Learns the label's mean for each token, shrunk towards the overall mean for rare tokens.

    It adds up rows in their order, so that sums do not depend on the workers.
    """

    def __init__(self, encoding: LabelMean, vocabularies: Vocabularies) -> None:
        self._encoding, self._vocabularies = encoding, vocabularies
        self._tokens = encoding.indexing.end + 1
        self._counts = np.zeros(FOLDS * self._tokens)
        self._sums = np.zeros((encoding.width, FOLDS * self._tokens))
        self._squares, self._origin = np.zeros(encoding.width), np.zeros(0)

    @staticmethod
    def bytes_for(encoding: LabelMean) -> int:
        return 8 * FOLDS * (encoding.indexing.end + 1) * (1 + encoding.width)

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
            for sums, target in zip(self._sums, targets.T, strict=True):
                np.add.at(sums, cells, target)
            self._squares += np.square(targets).sum(axis=0)

    def learned(self) -> _Learned:
        fold_counts = self._counts.reshape(FOLDS, -1)
        counts, has_signal = fold_counts.sum(axis=0), False
        table = np.zeros((self._tokens, len(self._sums)), np.float32)
        fold_tables = np.zeros((FOLDS, *table.shape), np.float32)
        for index, (cell_sums, squares) in enumerate(zip(self._sums, self._squares, strict=True)):
            mean = cell_sums.sum() / max(1, counts.sum())
            fold_sums = cell_sums.reshape(FOLDS, -1) - mean * fold_counts
            sums = fold_sums.sum(axis=0)
            within, between, is_real = _variances(counts, sums, squares - mean**2 * counts.sum())
            prior_weight = np.clip(within / between if between else np.inf, *_PRIOR_WEIGHTS)
            table[:, index] = sums / (counts + prior_weight)
            fold_tables[..., index] = (sums - fold_sums) / (counts - fold_counts + prior_weight)
            has_signal |= is_real and self._is_rough(counts, sums, within, between)
        return _Learned(table, fold_tables, has_signal)

    def _is_rough(
        self, counts: np.ndarray, sums: np.ndarray, within: float, between: float
    ) -> bool:
        """Whether neighbouring numbers differ as ids do. Trees find a smooth effect unaided."""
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
        is_real = excess > _MEAN_Z_SCORE * within * np.sqrt(3 * len(steps))
        return bool(is_real and excess / (2 / spreads).sum() > _LEAST_ROUGHNESS * between)


def _variances(counts: np.ndarray, sums: np.ndarray, squares: float) -> tuple[float, float, bool]:
    """One-way ANOVA: the variances within and between tokens, and if the second is significant."""
    rows, groups = counts.sum(), np.count_nonzero(counts)
    if not 1 < groups < rows:
        return 0.0, 0.0, False
    explained = (sums**2 / np.maximum(counts, 1)).sum()
    within = max(0.0, squares - explained) / (rows - groups)
    excess = explained - (groups - 1) * within
    between = max(0.0, excess) / (rows - (counts**2).sum() / rows)
    return within, between, bool(excess > _MEAN_Z_SCORE * within * np.sqrt(2 * (groups - 1)))


class _WordLearner:
    """Learns a weight for each word, by ridge regression on a bounded sample of the rows."""

    def __init__(self, encoding: WordScore, vocabularies: Vocabularies) -> None:
        self._encoding, self._vocabularies = encoding, vocabularies
        # The words, targets, folds and draws of the rows whose draws are under the limit.
        self._parts: list[tuple[Any, np.ndarray, np.ndarray, np.ndarray]] = []
        self._seen, self._limit = 0, 1.0

    @staticmethod
    def bytes_for(encoding: WordScore) -> int:
        return 12 * _MOST_WORDS + 8 * _MOST_ROWS * (2 + encoding.width)

    def add(
        self, batch: pa.RecordBatch, targets: np.ndarray, usable: np.ndarray, folds: np.ndarray
    ) -> None:
        draws, self._seen = (
            draws_for(self._seen + np.arange(len(batch)), 0),
            self._seen + len(batch),
        )
        if not len(rows := np.flatnonzero(usable & (draws < self._limit))):
            return
        row_ids, indices, factors = self._encoding.known_words(
            take(batch, rows), self._vocabularies
        )
        shape = len(rows), self._encoding.indexing.size
        words = scipy.sparse.csr_matrix((factors, (row_ids, indices)), shape)
        self._parts.append((words, targets[rows], folds[rows], draws[rows]))
        held_words, held_rows = np.sum(
            [(part[0].nnz, len(part[1])) for part in self._parts], axis=0
        )
        if (excess := max(held_words / _MOST_WORDS, held_rows / _MOST_ROWS)) > 1:
            self._limit *= _THINNING / excess
            self._parts = [_under(part, self._limit) for part in self._parts]

    def learned(self) -> _Learned:
        """The table for new rows is the mean of the folds', so that its scores are like theirs."""
        shape = FOLDS, self._encoding.indexing.size, self._encoding.width
        tables, has_signal = np.zeros(shape, np.float32), False
        if any(part[0].nnz for part in self._parts):
            blocks, *arrays = zip(*self._parts, strict=True)
            words = scipy.sparse.vstack(blocks, "csr")
            targets, folds, _ = map(np.concatenate, arrays)
            # A rare word says more, and is penalised less.
            rarity = 1 + np.log((1 + len(folds)) / (1 + words.getnnz(axis=0)))
            rarity /= np.sqrt(np.mean(rarity[words.indices] ** 2))
            words, targets = words @ scipy.sparse.diags(rarity), targets - targets.mean(axis=0)
            penalties: Any = _PENALTIES
            for index, target in enumerate(targets.T):
                fits = {penalty: _by_fold(words, target, folds, penalty) for penalty in penalties}
                best = min(fits, key=lambda penalty: np.square(fits[penalty][1] - target).sum())
                (weights, predictions), penalties = fits[best], [best]
                tables[..., index] = weights * rarity
                products = (predictions - predictions.mean()) * target
                has_signal |= products.sum() > _WORD_Z_SCORE * np.sqrt(np.square(products).sum())
        return _Learned(tables.mean(axis=0), tables, bool(has_signal))


def _under(part: tuple[Any, ...], limit: float) -> Any:
    return tuple(values[part[-1] < limit] for values in part)


def _by_fold(
    words: Any, target: np.ndarray, folds: np.ndarray, penalty: float
) -> tuple[np.ndarray, np.ndarray]:
    """The weights fitted without each fold, and the out-of-fold predictions."""
    weights, predictions = np.zeros((FOLDS, words.shape[1])), np.zeros(len(target))
    for fold in range(FOLDS):
        if (others := folds != fold).any():
            fit = lsqr(words[others], target[others], penalty**0.5, iter_lim=_ITERATIONS)
            weights[fold] = fit[0]
            predictions[~others] = words[~others] @ weights[fold]
    return weights, predictions


@dataclass(frozen=True, kw_only=True)
class _Columns(Unit):
    scores: Sequence[Score]


def learn_scores(
    scores: Sequence[Score],
    coding: LabelCoding,
    chain: Chain,
    plan_folder: Path,
    folds_folder: Path,
    parallelism: Parallelism,
) -> set[str | None]:
    """Writes the encodings' tables, and returns the vocabulary files of the informative ones."""
    vocabularies, groups, group_bytes = Vocabularies(plan_folder), list[list[Score]](), list[int]()
    for score in scores:
        size = _bytes_for(score) + vocabularies.bytes_of(score.indexing)
        if (
            not groups
            or len(groups[-1]) * _FEWEST_UNITS >= len(scores)
            or group_bytes[-1] + size > _UNIT_BYTES
        ):
            groups, group_bytes = [*groups, []], [*group_bytes, 0]
        groups[-1].append(score)
        group_bytes[-1] += size
    counts = [unit.rows for unit in chain.units]
    rows = None if None in counts else sum(filter(None, counts))
    units = [
        _Columns(
            str(number), group[0].column.name, 16 * len(group) * (rows or 10**6), rows, scores=group
        )
        for number, group in enumerate(groups)
    ]
    work = partial(_learn, coding=coding, chain=chain, plan_folder=plan_folder, folder=folds_folder)
    needs = Needs(max(Needs.unit, _PEAK_PER_BYTE * max(group_bytes, default=0)))
    receipts = run_units(
        work, units, parallelism, folds_folder, label="Learning from the label", needs=needs
    )
    reconcile(units, receipts)
    return {file for receipt in receipts for file in receipt.value}


def _bytes_for(score: Score) -> int:
    if isinstance(score, LabelMean):
        return _MeanLearner.bytes_for(score)
    return _WordLearner.bytes_for(score)


def _learn(
    unit: _Columns, coding: LabelCoding, chain: Chain, plan_folder: Path, folder: Path
) -> Receipt:
    vocabularies, receipt = Vocabularies(plan_folder), Receipt(unit.key, value=[])
    learners = [
        _MeanLearner(score, vocabularies)
        if isinstance(score, LabelMean)
        else _WordLearner(score, vocabularies)
        for score in unit.scores
    ]
    names = list(dict.fromkeys([*coding.names, *(score.column.name for score in unit.scores)]))
    for inner in chain.units:
        first = 0
        for batch in chain.read(inner, names):
            with naming(inner.source):
                labels, folds = coding(batch), fold_numbers(first + np.arange(len(batch)))
                for learner in learners:
                    learner.add(batch, *labels, folds)
            first += len(batch)
        receipt.rows_in = receipt.rows_out = receipt.rows_in + first
    for score, learner in zip(unit.scores, learners, strict=True):
        learned, file = learner.learned(), score.indexing.file
        _save(vocabularies.table_path(file), learned.table)
        _save(folder / f"{file}.npy", learned.fold_tables)
        receipt.value += [file] * learned.has_signal
    return receipt


def _save(path: Path, table: np.ndarray) -> None:
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        np.save(file, table)
