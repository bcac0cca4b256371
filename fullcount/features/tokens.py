"""Turns tokens into indices, by a vocabulary's file or by hashing."""

import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fullcount.engine.kernels.columns import is_present
from fullcount.engine.kernels.farmhash import fingerprints
from fullcount.engine.kernels.hash_table import BYTES_PER_TOKEN
from fullcount.features.matching import Matcher
from fullcount.features.token_keys import lines_of

VOCABULARIES_FOLDER, _TABLES_FOLDER = "vocabularies", "tables"


@dataclass(frozen=True)
class Indexing:
    """A known token's index is below `size`, and -1 stands for a missing one.

    Attributes:
        file: The vocabulary, with a line for each token. Without one, tokens are hashed.
        min_count, top: Which tokens the vocabulary was to keep.
        matches_loosely: A token that is not in it may match another spelling that is.
        has_unseen_index: A token that matches none gets the index `size`, and not -1.
    """

    size: int = 0
    file: str | None = None
    min_count: int = 1
    top: int | None = None
    matches_loosely: bool = False
    has_unseen_index: bool = False

    @property
    def unseen(self) -> int:
        return self.size if self.has_unseen_index else -1

    @property
    def end(self) -> int:
        """One more than the greatest index."""
        return self.size + self.has_unseen_index


class Vocabularies:
    """A plan's vocabularies and their tables, each loaded on first use. Threads may share them."""

    def __init__(self, plan_folder: Path) -> None:
        self._plan_folder, self._loaded = plan_folder, dict[str, Matcher]()
        self._tables = dict[str | None, np.ndarray]()
        self._loading = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Vocabularies, (self._plan_folder,)

    def path(self, file: str) -> Path:
        return self._plan_folder / VOCABULARIES_FOLDER / Path(file).name

    def table_path(self, file: str | None) -> Path:
        return self._plan_folder / _TABLES_FOLDER / f"{Path(str(file)).name}.npy"

    def table(self, file: str | None) -> np.ndarray:
        """A target encoding's learned values for each token."""
        if file not in self._tables:
            self._tables[file] = np.load(self.table_path(file), allow_pickle=False)
        return self._tables[file]

    def tokens(self, file: str) -> pa.Array:
        return lines_of(np.fromfile(self.path(file), np.uint8))

    def bytes_of(self, indexing: Indexing) -> int:
        if indexing.file is None:
            return 0
        return self.path(indexing.file).stat().st_size + BYTES_PER_TOKEN * indexing.size

    def indices(self, indexing: Indexing, tokens: pa.Array) -> np.ndarray:
        if indexing.file is not None:
            return self.load(indexing.file)(tokens, indexing.matches_loosely, indexing.unseen)
        buckets = (fingerprints(tokens) % np.uint64(indexing.size)).astype(np.int64)
        return np.where(is_present(tokens), buckets, -1)

    def load(self, file: str) -> Matcher:
        with self._loading:
            if file not in self._loaded:
                self._loaded[file] = Matcher(self.tokens(file))
            return self._loaded[file]
