"""How a batch becomes the trees' float32 matrix."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fullcount.engine.kernels.buffers import scratch, view
from fullcount.engine.kernels.columns import named_columns
from fullcount.engine.kernels.compiler import kernel
from fullcount.features.columns import numbers_of

# XGBoost refuses infinities, and doubles the largest value to close the last bin.
LARGEST = np.float32(1e38)
_PLAIN = {pa.int64(): np.int64, pa.float32(): np.float32}


@dataclass(frozen=True)
class Feature:
    """A column of `width` numbers a row.

    With `categories`, values are indices below it. Any other gets the index `categories`, and not
    NaN: without NaN XGBoost stores 2 bytes a cell instead of 5, and trains about twice as fast.
    """

    name: str
    width: int = 1
    categories: int | None = None

    def fill(self, numbers: np.ndarray, columns: np.ndarray) -> None:
        """Copies `numbers`, which are in row order, into this feature's `width` columns."""
        _fill(view(numbers, numbers.dtype.type), self.categories or 0, columns)


@dataclass(frozen=True)
class FeatureSet:
    """The features, in the order of the matrix's columns."""

    features: Sequence[Feature]

    @property
    def width(self) -> int:
        return sum(feature.width for feature in self.features)

    @property
    def columns(self) -> list[str]:
        return [feature.name for feature in self.features]

    @property
    def names(self) -> list[str]:
        """A name for each column of the matrix."""
        return [
            feature.name if feature.width == 1 else f"{feature.name}.{position}"
            for feature in self.features
            for position in range(feature.width)
        ]

    @property
    def xgboost_names(self) -> list[str]:
        """`names` without the characters XGBoost refuses, and numbered if that makes two alike."""
        # It would also write a backslash before a `u` as it is, which JSON takes for an escape.
        names = [re.sub(r"[\[\]<\x00-\x1f]|\\(?=u)", "_", name) for name in self.names]
        if len(set(names)) < len(names):
            return [f"{position}:{name}" for position, name in enumerate(names)]
        return names

    @property
    def xgboost_types(self) -> list[str]:
        return [
            "q" if feature.categories is None else "c"
            for feature in self.features
            for _ in range(feature.width)
        ]

    def matrix(self, batch: pa.RecordBatch) -> np.ndarray:
        matrix = scratch((batch.num_rows, self.width), np.float32)
        _transpose(self.by_feature(batch), matrix)
        return matrix

    def by_feature(self, batch: pa.RecordBatch) -> np.ndarray:
        """The matrix, transposed."""
        rows, columns = batch.num_rows, named_columns(batch)
        by_column, start = scratch((self.width, rows), np.float32), 0
        for feature in self.features:
            values = columns.get(feature.name)
            if (
                values is None
                or feature.width > 1
                or values.null_count
                or values.type not in _PLAIN
            ):
                numbers = numbers_of(batch, feature.name, pa.float32(), feature.width)
            else:
                numbers = view(values.buffers()[1], _PLAIN[values.type])[values.offset :][:rows]
            feature.fill(numbers, by_column[start : (start := start + feature.width)])
        return by_column


@kernel
def _fill(numbers: np.ndarray, categories: int, target: np.ndarray) -> None:
    width = len(target)
    for place in range(width):
        column = target[place]
        for row in range(len(column)):
            number = np.float32(numbers[row] if width == 1 else numbers[row * width + place])
            if categories:
                column[row] = number if (number >= 0) & (number < categories) else categories
            else:
                column[row] = (
                    LARGEST if number > LARGEST else -LARGEST if number < -LARGEST else number
                )


@kernel
def _transpose(columns: np.ndarray, matrix: np.ndarray) -> None:
    for tile in range(0, len(matrix), 64):  # Both sides then stay in the processor's cache.
        rows = matrix[tile : tile + 64]
        for column in range(len(columns)):
            values = columns[column, tile : tile + 64]
            for row in range(len(rows)):
                rows[row, column] = values[row]
