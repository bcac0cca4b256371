"""Which split a row belongs to. It depends on the row's values alone."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from fullcount.kernels.hashing import hash_cells, hash_rows

# Stored in the manifest. A change to `hash_rows` or `choose_splits` needs a new one.
SPLIT_HASH_VERSION = 1


def split_hashes(batch: pa.RecordBatch, key: str | None) -> tuple[np.ndarray, int]:
    """Each row's hash, and how many rows lack the key and so are hashed whole."""
    if key is None:
        return hash_rows(batch), 0
    if key not in batch.schema.names:
        return hash_rows(batch), batch.num_rows
    hashes = hash_cells(batch.column(key))
    keyless = hashes == 0
    if keyless.any():
        hashes[keyless] = hash_rows(batch.filter(pa.array(keyless)))
    return hashes, int(keyless.sum())


def choose_splits(hashes: np.ndarray, shares: Sequence[int]) -> np.ndarray:
    """Each row's split number. 2:1 and 4:2 are the same split, and 3:1 moves few rows from 2:1."""
    bounds = [(sum(shares[: index + 1]) << 64) // sum(shares) for index in range(len(shares) - 1)]
    return np.searchsorted(np.array(bounds, np.uint64), hashes, side="right")
