"""Each feature's bins, and a cell as the number of its bin: one byte."""

from dataclasses import dataclass

import numpy as np

from fullcount.kernels.buffers import offsets_of, scratch
from fullcount.kernels.compiler import kernel
from fullcount.training.streaming.support import MOST_BINS


@dataclass(frozen=True)
class Bins:
    """A feature has `counts` bins for values. A missing value is in the one after them.

    Attributes:
        ends: By feature and bin, the lowest value that is beyond the bin. Padded with infinity.
    """

    ends: np.ndarray
    counts: np.ndarray
    is_category: np.ndarray

    @classmethod
    def of(
        cls, cuts: tuple[np.ndarray, np.ndarray], is_category: np.ndarray, has_missing: np.ndarray
    ) -> "Bins":
        """From XGBoost's `get_quantile_cut`."""
        starts, values = cuts
        ends = np.full((len(is_category), MOST_BINS), np.inf, np.float32)
        counts = np.ones(len(is_category), np.int64)
        for feature, own in enumerate(np.split(values, starts[1:-1].astype(np.intp))):
            own = own + 1 if is_category[feature] else own[1:]
            if has_missing[feature] and len(own) == MOST_BINS:
                own = np.delete(own, MOST_BINS // 2)  # The tails need their bins most.
            ends[feature, : len(own)], counts[feature] = own, max(1, len(own))
        return cls(ends, counts, is_category)

    @property
    def offsets(self) -> np.ndarray:
        """Where each feature starts in a histogram, and where the last one ends."""
        return offsets_of(self.counts + 1)

    def codes(self, features: np.ndarray) -> np.ndarray:
        codes = scratch(features.shape, np.uint8)
        _find_bins(features, self.ends, self.counts, codes)
        return codes


@kernel
def _find_bins(
    features: np.ndarray, ends: np.ndarray, counts: np.ndarray, codes: np.ndarray
) -> None:
    for tile in range(0, len(features), 256):  # Both sides then stay in the processor's cache.
        values, found = features[tile : tile + 256], codes[tile : tile + 256]
        for feature in range(len(counts)):
            own, count = ends[feature], counts[feature]
            for row in range(len(values)):
                value, passed = values[row, feature], np.int64(0)
                for power in range(7, -1, -1):
                    passed += np.int64(value >= own[np.uint64(passed + (1 << power) - 1)]) << power
                found[row, feature] = count if value != value else min(passed, count - 1)
