"""Learns a weight for each word, by ridge regression on as many rows as a fixed room holds."""

from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse
from scipy.sparse.linalg import lsqr

from fullcount.features.label_means import Learned
from fullcount.features.scores import FOLDS, WordScore
from fullcount.features.tokens import Vocabularies

_MOST_WORDS, _MOST_ROWS = 3_000_000, 300_000
_PENALTIES = (1.0, 4.0, 16.0)
_ITERATIONS = 40
_SIGNIFICANT = 2.5


class WordLearner:
    def __init__(self, encoding: WordScore, vocabularies: Vocabularies) -> None:
        self._encoding, self._vocabularies = encoding, vocabularies
        self._parts: list[tuple[Any, np.ndarray, np.ndarray]] = []
        self._words = self._rows = 0

    @staticmethod
    def bytes_for(encoding: WordScore) -> int:
        return 12 * _MOST_WORDS + 8 * _MOST_ROWS * (1 + encoding.width)

    def add(
        self, batch: pa.RecordBatch, targets: np.ndarray, usable: np.ndarray, folds: np.ndarray
    ) -> None:
        if self._words < _MOST_WORDS and self._rows < _MOST_ROWS:
            owners, indices, factors = self._encoding.known_words(batch, self._vocabularies)
            shape = len(batch), self._encoding.indexing.size
            words = scipy.sparse.csr_matrix((factors, (owners, indices)), shape)[usable]
            self._parts.append((words, targets[usable], folds[usable]))
            self._words, self._rows = self._words + words.nnz, self._rows + words.shape[0]

    def learned(self) -> Learned:
        """The table for new rows is the mean of the folds', so that its scores are like theirs."""
        shape = FOLDS, self._encoding.indexing.size, self._encoding.width
        tables, has_signal = np.zeros(shape, np.float32), False
        if self._words:
            blocks, *arrays = zip(*self._parts, strict=True)
            words, (targets, folds) = (
                scipy.sparse.vstack(blocks, "csr"),
                map(np.concatenate, arrays),
            )
            # A rare word says more, and is penalised less.
            rarity = 1 + np.log((1 + self._rows) / (1 + words.getnnz(axis=0)))
            rarity /= np.sqrt(np.mean(rarity[words.indices] ** 2))
            words, targets = words @ scipy.sparse.diags(rarity), targets - targets.mean(axis=0)
            penalties: Any = _PENALTIES
            for place, target in enumerate(targets.T):
                fits = {own: _by_fold(words, target, folds, own) for own in penalties}
                best = min(fits, key=lambda own: np.square(fits[own][1] - target).sum())
                (weights, guesses), penalties = fits[best], [best]
                tables[..., place] = weights * rarity
                products = (guesses - guesses.mean()) * target
                has_signal |= products.sum() > _SIGNIFICANT * np.sqrt(np.square(products).sum())
        return Learned(tables.mean(axis=0), tables, bool(has_signal))


def _by_fold(
    words: Any, target: np.ndarray, folds: np.ndarray, penalty: float
) -> tuple[np.ndarray, np.ndarray]:
    """The weights without each fold, and what they give for its rows."""
    weights, guesses = np.zeros((FOLDS, words.shape[1])), np.zeros(len(target))
    for fold in range(FOLDS):
        if (others := folds != fold).any():
            weights[fold] = lsqr(words[others], target[others], penalty**0.5, iter_lim=_ITERATIONS)[
                0
            ]
            guesses[~others] = words[~others] @ weights[fold]
    return weights, guesses
