"""A bit for each row of an artifact's train split, set on the latest ones of a split by time."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from fullcount.storage.files import atomic_path

LATEST_FILE = "_latest.bits"


def write_marks(path: Path, parts: Iterable[np.ndarray]) -> None:
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        left = np.zeros(0, bool)
        for part in parts:
            whole, left = np.split(both := np.append(left, part), [len(both) // 8 * 8])
            file.write(np.packbits(whole).tobytes())
        file.write(np.packbits(left).tobytes())


def read_marks(path: Path, first: int, rows: int) -> np.ndarray:
    stored = np.fromfile(path, np.uint8, (first % 8 + rows + 7) // 8, offset=first // 8)
    return np.unpackbits(stored)[first % 8 :][:rows].view(bool)
