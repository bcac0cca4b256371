"""Target encodings, which are learned from the label.

A training row is encoded out of fold, so that neither its own label nor that of a later row, or of
a row with its key, leaks into its features.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from fullcount.engine.kernels.buffers import list_array
from fullcount.engine.kernels.columns import wrapped
from fullcount.engine.kernels.hash_table import count_values
from fullcount.features.columns import Column
from fullcount.features.encodings import Bag, Category, Output
from fullcount.features.labels import class_names, classes_of, is_labelled
from fullcount.features.tokens import Vocabularies

# The most classes that get a flag. Each adds a feature to every target encoding.
_MOST_FLAGS = 8
# Each target takes quick models of its own.
_MOST_TARGETS = 3
# Whole-number labels with more distinct values than this are taken for amounts.
MOST_NUMBERED_CLASSES = 20


@dataclass(frozen=True)
class LabelCoding:
    """The label as numbers to average: itself, or a flag for each of its commonest classes."""

    label: Column
    weight: Column | None = None
    classes: Sequence[str] = ()

    @classmethod
    def of(cls, label: Column, weight: Column | None, sample: pa.RecordBatch) -> "LabelCoding":
        values = label.values(sample)[0]
        values = values.filter(pa.array(is_labelled(values)))
        if label.type != "string":
            numbers = np.unique(label.numbers(values, in_seconds=False))
            if not (2 < len(numbers) <= MOST_NUMBERED_CLASSES and (numbers % 1 == 0).all()):
                return cls(label, weight)
        (tokens, counts), by_class = count_values([label.tokens(values)]), Counter[str]()
        by_token = dict(zip(tokens.to_pylist(), counts.tolist(), strict=True))
        for token, name in class_names(by_token).items():
            by_class[name] += by_token[token]
        ranked = [name for name, _ in by_class.most_common(_MOST_FLAGS)]
        return cls(label, weight, ranked[:1] if len(ranked) == 2 else ranked or [""])

    @property
    def width(self) -> int:
        return len(self.classes) or 1

    @property
    def names(self) -> list[str]:
        return [column.name for column in (self.label, self.weight) if column]

    def weights(self, batch: pa.RecordBatch) -> np.ndarray:
        if self.weight is None:
            return np.ones(len(batch))
        return self.weight.numbers(self.weight.values(batch)[0])

    def __call__(self, batch: pa.RecordBatch) -> tuple[np.ndarray, np.ndarray]:
        """`width` numbers for each row, and which rows the Trainer will learn from."""
        values = self.label.values(batch)[0]
        usable = is_labelled(values) & (self.weights(batch) > 0)
        if not self.classes:
            numbers = self.label.numbers(values, in_seconds=False)
            return numbers[:, None], usable & np.isfinite(numbers)
        flags = classes_of(self.label.tokens(values), self.classes)[:, None] == np.arange(
            self.width
        )
        return flags.astype(np.float64), usable


def clipped_targets(targets: np.ndarray, tail: float = 0.001) -> list[np.ndarray]:
    """A LabelCoding's first few targets, for quick models. Outliers would decide everything."""
    return [
        target.clip(*np.quantile(target, [tail, 1 - tail]))
        if len(np.unique(target)) > 2
        else target
        for target in targets.T[:_MOST_TARGETS]
    ]


@dataclass(frozen=True)
class FoldedRows:
    """The folds of some training rows. `folder` has each score's tables, one for each fold."""

    folder: Path
    numbers: np.ndarray

    def tables(self, file: str | None) -> np.ndarray:
        return np.load(self.folder / f"{file}.npy", mmap_mode="r")


@dataclass(frozen=True)
class LabelMean(Category):
    """By how much the label's mean for a token differs from the whole mean.

    Its table has a row for each index, of which -1 is the last.
    """

    width: int = 1

    @property
    def outputs(self) -> list[Output]:
        return [Output(f"{self.name}_label_mean", width=self.width)]

    def indices(self, batch: pa.RecordBatch, vocabularies: Vocabularies) -> np.ndarray:
        return vocabularies.indices(self.indexing, self.column.tokens(self.column.values(batch)[0]))

    def apply(
        self, batch: pa.RecordBatch, vocabularies: Vocabularies, folded: FoldedRows | None = None
    ) -> list[pa.Array]:
        indices, file = self.indices(batch, vocabularies), self.indexing.file
        if folded:
            return [_column(folded.tables(file)[folded.numbers, indices])]
        return [_column(vocabularies.table(file)[indices])]


@dataclass(frozen=True)
class WordScore(Bag):
    """A linear model: the weights of the known words or items, over the root of their number."""

    width: int = 1

    @property
    def outputs(self) -> list[Output]:
        return [Output(f"{self.name}_word_score", width=self.width)]

    def known_words(
        self, batch: pa.RecordBatch, vocabularies: Vocabularies
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The row, vocabulary index and scale factor of each known word."""
        tokens, row_ids = self.tokens_with_rows(batch)
        indices = vocabularies.indices(self.indexing, tokens)
        row_ids, indices = row_ids[indices >= 0], indices[indices >= 0]
        return row_ids, indices, np.bincount(row_ids)[row_ids] ** -0.5

    def apply(
        self, batch: pa.RecordBatch, vocabularies: Vocabularies, folded: FoldedRows | None = None
    ) -> list[pa.Array]:
        file, first, parts = self.indexing.file, 0, list[np.ndarray]()
        for piece in self.pieces(batch):
            row_ids, indices, factors = self.known_words(piece, vocabularies)
            if folded:
                weights = folded.tables(file)[folded.numbers[first + row_ids], indices]
            else:
                weights = vocabularies.table(file)[indices]
            sums = [np.bincount(row_ids, column * factors, len(piece)) for column in weights.T]
            first, parts = first + len(piece), [*parts, np.column_stack(sums)]
        return [_column(np.concatenate(parts))]


Score = LabelMean | WordScore


def _column(scores: np.ndarray) -> pa.Array:
    (rows, width), flat = scores.shape, wrapped(np.ascontiguousarray(scores, np.float32).ravel())
    return flat if width == 1 else list_array(np.arange(rows + 1) * width, flat, None)
