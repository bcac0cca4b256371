"""Turns tokens into indices, by a vocabulary's file or by hashing."""

import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.engine.kernels.buffers import binary_array
from fullcount.engine.kernels.columns import is_present
from fullcount.engine.kernels.farmhash import fingerprints
from fullcount.engine.kernels.hash_table import BYTES_PER_TOKEN, TextIndex

VOCABULARIES_FOLDER, _TABLES_FOLDER = "vocabularies", "tables"
# Between words: anything but letters, digits and the marks that go on letters.
BETWEEN_WORDS = r"[^\pL\pN\pM]+"
_LINE_FEED = 10


@dataclass(frozen=True)
class Indexing:
    """Indices are below `size`, and -1 stands for what is missing or unknown.

    Attributes:
        file: The vocabulary, with a line for each token. Without one, tokens are hashed.
        min_count, top: Which tokens the vocabulary was to keep.
    """

    size: int = 0
    file: str | None = None
    min_count: int = 1
    top: int | None = None


class Vocabularies:
    """A plan's vocabularies and their tables, each loaded on first use. Threads may share them."""

    def __init__(self, plan_folder: Path) -> None:
        self._plan_folder, self._loaded = plan_folder, dict[str, TextIndex]()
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
        return _lines(self.path(file))

    def bytes_of(self, indexing: Indexing) -> int:
        if indexing.file is None:
            return 0
        return self.path(indexing.file).stat().st_size + BYTES_PER_TOKEN * indexing.size

    def indices(self, indexing: Indexing, tokens: pa.Array) -> np.ndarray:
        if indexing.file is not None:
            return self.load(indexing.file)(tokens)
        buckets = (fingerprints(tokens) % np.uint64(indexing.size)).astype(np.int64)
        return np.where(is_present(tokens), buckets, -1)

    def load(self, file: str) -> TextIndex:
        with self._loading:
            if file not in self._loaded:
                self._loaded[file] = TextIndex(self.tokens(file))
            return self._loaded[file]


def _lines(path: Path) -> pa.Array:
    text = np.fromfile(path, np.uint8)
    ends = np.flatnonzero(text == _LINE_FEED)
    offsets = np.append(0, ends - np.arange(len(ends)))
    return binary_array(pa.large_binary(), offsets, text[text != _LINE_FEED])


def words_in(text: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Every word in lower case, and the position of the text that it is in."""
    pieces = pc.split_pattern_regex(pc.utf8_lower(text), BETWEEN_WORDS)
    words, row_ids = pieces.flatten(), pc.list_parent_indices(pieces).to_numpy()
    is_word = is_present(words)
    return words.filter(pa.array(is_word)), row_ids[is_word]
