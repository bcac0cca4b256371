"""Fits the target encodings. A unit reads all rows of some of their columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import scipy.sparse
from scipy.sparse.linalg import LinearOperator, lsqr

from fullcount.data.folds import Folding
from fullcount.data.readers.dataset import Chain
from fullcount.data.sampling import draws_for
from fullcount.engine import Needs, Parallelism, Receipt, Unit, reconcile, run_units
from fullcount.engine.kernels.columns import take
from fullcount.errors import naming
from fullcount.features.target_encodings import (
    LabelCoding,
    LabelMean,
    Score,
    WordScore,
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
    """A table from all rows, one for each fold, and whether they say anything of the label."""

    table: np.ndarray
    fold_tables: np.ndarray
    has_signal: bool


class _Labels(NamedTuple):
    """Of some rows: what a LabelCoding and a Folding give for them."""

    targets: np.ndarray
    usable: np.ndarray
    weights: np.ndarray
    parts: np.ndarray


class _MeanLearner:
    """Learns the label's mean for each token, shrunk towards the overall mean for rare tokens.

    It adds up rows in their order, so that sums do not depend on the workers.
    """

    def __init__(self, encoding: LabelMean, vocabularies: Vocabularies, folding: Folding) -> None:
        self._encoding, self._vocabularies, self._sources = encoding, vocabularies, folding.sources
        self._tokens = encoding.indexing.end + 1
        # By part and token: the weights, their squares, and each weighted target.
        self._sums = np.zeros((2 + encoding.width, len(self._sources), self._tokens))
        self._squares, self._origin = np.zeros((encoding.width, len(self._sources))), np.zeros(0)

    def add(self, batch: pa.RecordBatch, labels: _Labels) -> None:
        indices = self._encoding.indices(batch, self._vocabularies)[labels.usable]
        targets, _, weights, parts = (array[labels.usable] for array in labels)
        if not len(targets):
            return
        if not len(self._origin):  # Amounts far from zero would lose their differences.
            self._origin = np.median(targets, axis=0)
        cells = parts * self._tokens + np.where(indices < 0, self._tokens - 1, indices)
        targets = (targets - self._origin).T
        for sums, terms in zip(
            self._sums, [weights, weights**2, *(targets * weights)], strict=True
        ):
            np.add.at(sums.reshape(-1), cells, terms)
        for squares, target in zip(self._squares, targets, strict=True):
            squares += np.bincount(parts, weights * target**2, len(squares))

    def learned(self) -> _Learned:
        everything, has_signal = np.ones(len(self._sources), bool), False
        tables = np.zeros((len(self._sources) + 1, self._tokens, len(self._squares)), np.float32)
        for table, parts in zip(tables, [*self._sources, everything], strict=True):
            weights, squared_weights, *by_target = self._sums.sum(axis=1, where=parts[:, None])
            if not (total := weights.sum()):
                continue
            # Kish's effective number of rows, which no scale of the weights changes.
            counts = weights**2 / np.where(weights > 0, squared_weights, 1)
            for index, weighted in enumerate(by_target):
                mean = weighted.sum() / total
                sums = counts * (weighted / np.where(weights > 0, weights, 1) - mean)
                variance = self._squares[index, parts].sum() / total - mean**2
                within, between, is_real = _variances(counts, sums, variance * counts.sum())
                prior_weight = np.clip(within / between if between else np.inf, *_PRIOR_WEIGHTS)
                table[:, index] = sums / (counts + prior_weight)
                if parts is everything and is_real:
                    has_signal |= self._is_rough(counts, sums, within, between)
        return _Learned(tables[-1], tables[:-1], has_signal)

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


class _Words(NamedTuple):
    """Some rows' words, with their labels, folds and random draws."""

    words: Any
    targets: np.ndarray
    weights: np.ndarray
    parts: np.ndarray
    folds: np.ndarray
    draws: np.ndarray


class _WordLearner:
    """Learns a weight for each word, by ridge regression on a bounded sample of the rows."""

    def __init__(self, encoding: WordScore, vocabularies: Vocabularies, folding: Folding) -> None:
        self._encoding, self._vocabularies, self._folding = encoding, vocabularies, folding
        # The rows whose draws are under the limit.
        self._held: list[_Words] = []
        self._seen, self._limit = 0, 1.0

    def add(self, batch: pa.RecordBatch, labels: _Labels) -> None:
        draws = draws_for(self._seen + np.arange(len(batch)), 0)
        self._seen += len(batch)
        if not len(rows := np.flatnonzero(labels.usable & (draws < self._limit))):
            return
        batch, (targets, _, weights, parts) = take(batch, rows), (array[rows] for array in labels)
        words = scipy.sparse.vstack(list(map(self._words, self._encoding.pieces(batch))), "csr")
        folds = self._folding.folds(batch, rows) if self._folding.time else parts
        self._held.append(_Words(words, targets, weights, parts, folds, draws[rows]))
        held_words, held_rows = np.sum([(h.words.nnz, len(h.draws)) for h in self._held], axis=0)
        if (excess := max(held_words / _MOST_WORDS, held_rows / _MOST_ROWS)) > 1:
            self._limit *= _THINNING / excess
            self._held = [_Words(*(a[h.draws < self._limit] for a in h)) for h in self._held]

    def _words(self, batch: pa.RecordBatch) -> Any:
        row_ids, indices, factors = self._encoding.known_words(batch, self._vocabularies)
        shape = len(batch), self._encoding.indexing.size
        # The copy leaves behind the room that repeated words took.
        return scipy.sparse.csr_matrix((factors, (row_ids, indices)), shape).copy()

    def learned(self) -> _Learned:
        """New rows get the mean of the folds' tables, so that their scores are alike.

        Under a split by time they get one from all rows, since the early folds know little.
        """
        sources, is_by_time = self._folding.sources, bool(self._folding.time)
        sources = np.vstack([sources, np.ones((int(is_by_time), len(sources)), bool)])
        shape = len(sources), self._encoding.indexing.size, self._encoding.width
        tables, has_signal = np.zeros(shape, np.float32), False
        if any(held.words.nnz for held in self._held):
            blocks, *arrays = zip(*self._held, strict=True)
            rows = _Words(scipy.sparse.vstack(blocks, "csr"), *map(np.concatenate, arrays))
            # A rare word says more, and is penalised less.
            rarity = 1 + np.log((1 + len(rows.draws)) / (1 + rows.words.getnnz(axis=0)))
            rarity /= np.sqrt(np.mean(rarity[rows.words.indices] ** 2))
            weights = rows.weights / rows.weights.mean()
            rows = rows._replace(words=rows.words @ scipy.sparse.diags(rarity), weights=weights)
            penalties: Any = _PENALTIES
            for index, target in enumerate((rows.targets - np.average(rows.targets, 0, weights)).T):
                fits = {penalty: _by_fold(rows, target, sources, penalty) for penalty in penalties}
                best = min(fits, key=lambda penalty: weights @ (fits[penalty][1] - target) ** 2)
                (coefficients, predictions), penalties = fits[best], [best]
                tables[..., index] = coefficients * rarity
                products = weights * (predictions - predictions.mean()) * target
                has_signal |= products.sum() > _WORD_Z_SCORE * np.sqrt(np.square(products).sum())
        if is_by_time:
            return _Learned(tables[-1], tables[:-1], bool(has_signal))
        return _Learned(tables.mean(axis=0), tables, bool(has_signal))


def _by_fold(
    rows: _Words, target: np.ndarray, sources: np.ndarray, penalty: float
) -> tuple[np.ndarray, np.ndarray]:
    """The coefficients fitted to each fold's sources, and the out-of-fold predictions."""
    coefficients, predictions = np.zeros((len(sources), rows.words.shape[1])), np.zeros(len(target))
    for fold, parts in enumerate(sources):
        if (used := parts[rows.parts]).any():
            roots, own = np.sqrt(rows.weights[used]), rows.folds == fold
            words = _scaled_rows(rows.words[used], roots)
            centred = roots * (target[used] - np.average(target[used], weights=roots**2))
            coefficients[fold] = lsqr(words, centred, penalty**0.5, iter_lim=_ITERATIONS)[0]
            predictions[own] = (rows.words @ coefficients[fold])[own]
    return coefficients, predictions


def _scaled_rows(matrix: Any, factors: np.ndarray) -> LinearOperator:
    """SciPy 1.12's own wrapper is a reference cycle, in which each fold's matrix would linger."""
    transposed = matrix.T
    return LinearOperator(
        matrix.shape,
        matvec=lambda vector: factors * (matrix @ vector),
        rmatvec=lambda vector: transposed @ (factors * vector),
        dtype=float,
    )


@dataclass(frozen=True, kw_only=True)
class _Columns(Unit):
    scores: Sequence[Score]


def learn_scores(
    scores: Sequence[Score],
    coding: LabelCoding,
    folding: Folding,
    chain: Chain,
    plan_folder: Path,
    folds_folder: Path,
    parallelism: Parallelism,
) -> set[str | None]:
    """Writes the encodings' tables, and returns the vocabulary files of the informative ones."""
    vocabularies, groups, group_bytes = Vocabularies(plan_folder), list[list[Score]](), list[int]()
    for score in scores:
        size = _bytes_for(score, folding) + vocabularies.bytes_of(score.indexing)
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
    work = partial(_learn, coding, folding, chain, plan_folder, folds_folder)
    needs = Needs(max(Needs.unit, _PEAK_PER_BYTE * max(group_bytes, default=0)))
    receipts = run_units(
        work, units, parallelism, folds_folder, label="Learning from the label", needs=needs
    )
    reconcile(units, receipts)
    return {file for receipt in receipts for file in receipt.value}


def _bytes_for(score: Score, folding: Folding) -> int:
    if isinstance(score, LabelMean):
        return 8 * len(folding.sources) * (score.indexing.end + 1) * (2 + score.width)
    return 12 * _MOST_WORDS + 8 * _MOST_ROWS * (4 + score.width)


def _learn(
    coding: LabelCoding,
    folding: Folding,
    chain: Chain,
    plan_folder: Path,
    folder: Path,
    unit: _Columns,
) -> Receipt:
    vocabularies, receipt = Vocabularies(plan_folder), Receipt(unit.key, value=[])
    learners = [
        _MeanLearner(score, vocabularies, folding)
        if isinstance(score, LabelMean)
        else _WordLearner(score, vocabularies, folding)
        for score in unit.scores
    ]
    columns = (score.column.name for score in unit.scores)
    names = list(dict.fromkeys([*coding.names, *folding.columns, *columns]))
    for inner in chain.units:
        first = 0
        for batch in chain.read(inner, names):
            with naming(inner.source):
                parts = folding.parts(batch, first + np.arange(len(batch)))
                labels = _Labels(*coding(batch), coding.weights(batch), parts)
                for learner in learners:
                    learner.add(batch, labels)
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
