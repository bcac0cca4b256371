"""Which split a row belongs to. That depends on its values, and on how many copies precede it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fullcount.kernels.hashing import hash_copies, hash_keys, hash_rows

# Stored in the manifest. A change to anything here, or to the hashes, needs a new one.
SPLIT_HASH_VERSION = 2


def split_hashes(
    batch: pa.RecordBatch, key: str | None, derived: Collection[str] = ()
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's hash, and which rows have no key and so are hashed whole.

    That leaves out the `derived` columns, so that adding one moves no row.
    """
    if key is None or key not in batch.schema.names:
        return hash_rows(batch, derived), np.ones(batch.num_rows, bool)
    hashes = hash_keys(batch.column(key))
    keyless = hashes == 0
    if keyless.any():
        hashes[keyless] = hash_rows(batch.filter(pa.array(keyless)), derived)
    return hashes, keyless


def choose_splits(hashes: np.ndarray, shares: Sequence[int]) -> np.ndarray:
    """Each row's split number. 2:1 and 4:2 are the same split, and 3:1 moves few rows from 2:1."""
    bounds = [(sum(shares[: index + 1]) << 64) // sum(shares) for index in range(len(shares) - 1)]
    return np.searchsorted(np.array(bounds, np.uint64), hashes, side="right")


@dataclass(frozen=True)
class Dealer:
    """Numbers the buckets of all splits in one series. `counts` has each split's buckets."""

    shares: Sequence[int]
    counts: Sequence[int]

    def deal(self, splits: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return splits * max(self.counts) + random.integers(np.array(self.counts)[splits])

    def redeal(
        self,
        buckets: np.ndarray,
        hashes: np.ndarray,
        ranks: np.ndarray,
        random: np.random.Generator,
    ) -> np.ndarray:
        """The buckets of rows that have `ranks` copies before them.

        Each copy is drawn by itself. Dealing them in turn would give every split the same share
        of each label for each set of features, so that a model could learn noise and be right.
        """
        splits = choose_splits(hash_copies(hashes, ranks), self.shares)
        return np.where(splits == buckets // max(self.counts), buckets, self.deal(splits, random))

    def place_of(self, bucket: int) -> tuple[int, int]:
        """Its split, and its number within that."""
        return divmod(bucket, max(self.counts))
