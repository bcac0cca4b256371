"""The bounds around a predicted amount."""

from dataclasses import dataclass

import numpy as np

from fullcount.model.tree_inference import Trees


@dataclass(frozen=True)
class Bounds:
    """Each bound lies a multiple of the row's typical error away from the prediction.

    Attributes:
        spread: Predicts the root of that error, from the features and then the prediction.
        below, above: The two multiples.
        floor: The lowest label that can occur, less the target's offset, if there is one.
    """

    spread: Trees
    below: float
    above: float
    floor: float | None = None

    def __call__(self, matrix: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        """For each row its prediction, its lower bound and its upper bound."""
        errors = np.square(self.spread(np.column_stack([matrix, predictions]))[:, 0], dtype=float)
        lower, upper = predictions - self.below * errors, predictions + self.above * errors
        if self.floor is not None:
            lower = np.maximum(lower, np.minimum(self.floor, predictions))
        return np.column_stack([predictions, lower, upper]).astype(np.float32)
