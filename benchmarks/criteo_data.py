"""Seeded, synthetic click logs in Criteo's shape: a label, 13 counts and 26 hashed categories.

python -m benchmarks.criteo_data FOLDER --rows 1000000 --files 4
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from fullcount.data.examples import ExamplesWriter
from fullcount.storage.files import atomic_path

COUNTS = [f"I{number}" for number in range(1, 14)]
CATEGORIES = [f"C{number}" for number in range(1, 27)]
COLUMNS = ["label", *COUNTS, *CATEGORIES]

_CARDINALITY = [
    *(1460, 583, 10_131_227, 2_202_608, 305, 24, 12_517, 633, 3, 93_145, 5683, 8_351_593, 3194),
    *(27, 14_992, 5_461_306, 10, 5652, 2173, 4, 7_046_547, 18, 15, 286_181, 105, 142_572),
]
_COUNT_MISSING = [0.45, 0, 0.21, 0.22, 0.03, 0.22, 0.04, 0, 0.04, 0.45, 0.04, 0.77, 0.22]
_CATEGORY_MISSING = {2: 0.03, 3: 0.03, 5: 0.12, 18: 0.44, 19: 0.44, 21: 0.76, 24: 0.44, 25: 0.44}
_BLOCK_ROWS = 100_000
_HEX = np.frombuffer(b"0123456789abcdef", dtype=np.uint8)


def criteo_block(random: np.random.Generator, rows: int) -> pa.Table:
    """The label depends on a few columns, so that a model has something to learn."""
    columns, logit = [], np.full(rows, -1.3)
    for index, missing in enumerate(_COUNT_MISSING):
        counts = random.lognormal(0.5 + 0.4 * index, 1.2, rows).astype(np.int64)
        absent = random.random(rows) < missing
        if index in (0, 4, 7):
            logit += np.where(absent, 0, 0.5 * (np.log1p(counts) - (0.7 + 0.4 * index)))
        columns.append(pa.array(counts, mask=absent))
    for index, cardinality in enumerate(_CARDINALITY):
        ids = (float(cardinality + 1) ** random.random(rows)).astype(np.int64)
        absent = random.random(rows) < _CATEGORY_MISSING.get(index, 0)
        if index in (0, 5, 6, 13):
            logit += np.where(absent, 0, 0.7 * np.sin(ids * (index + 1.7)))
        columns.append(pa.array(_tokens(ids, index), pa.binary(), mask=absent).cast(pa.string()))
    label = (random.random(rows) < 1 / (1 + np.exp(-logit))).astype(np.int64)
    return pa.table([label, *columns], COLUMNS)


def write_criteo(
    folder: Path | str,
    rows: int,
    files: int = 4,
    seed: int = 0,
    *,
    as_csv: bool = False,
    columns: int = len(COLUMNS),
) -> Path:
    """Writes tab-separated files with no header, or CSV with one. Files that exist are kept.

    Columns beyond the usual 40 are further draws of the same 39 features.
    """
    draws = range(-(-(columns - 1) // (len(COLUMNS) - 1)))
    names = [*COLUMNS, *(f"{name}_{draw}" for draw in draws[1:] for name in COLUMNS[1:])][:columns]
    for part in range(files):
        path = Path(folder, f"part-{part:05d}.{'csv' if as_csv else 'tsv'}")
        if path.exists():
            continue
        with atomic_path(path) as temporary, temporary.open("wb") as file:
            if as_csv:
                file.write(",".join(names).encode() + b"\n")
            for blocks in zip(*(_blocks(rows, files, seed + d, part) for d in draws), strict=True):
                arrays = [blocks[0]["label"], *(c for block in blocks for c in block.columns[1:])]
                file.write(_as_text(pa.table(arrays[:columns], names), "," if as_csv else "\t"))
    return Path(folder)


def write_criteo_records(folder: Path, rows: int, files: int = 4, seed: int = 0) -> Path:
    """The same rows as gzip TFRecord files of tf.Example."""
    for part in range(files):
        if not (path := folder / f"part-{part:05d}.gz").exists():
            with ExamplesWriter(path, "tfrecord") as writer:
                for block in _blocks(rows, files, seed, part):
                    writer.write(block.to_batches()[0])
                writer.close()
    return folder


def _blocks(rows: int, files: int, seed: int, part: int) -> Iterator[pa.Table]:
    random = np.random.default_rng([seed, part])
    count = rows // files + (part < rows % files)
    for start in range(0, count, _BLOCK_ROWS):
        yield criteo_block(random, min(_BLOCK_ROWS, count - start))


def _tokens(ids: np.ndarray, column: int) -> np.ndarray:
    """Eight hex digits for each id, distinct for distinct ids."""
    hashed = (ids * 2654435761 + column * 40503) & 0xFFFFFFFF
    digits = _HEX[(hashed[:, None] >> np.arange(28, -1, -4)) & 15]
    return np.ascontiguousarray(digits).view("S8").ravel()


def _as_text(block: pa.Table, delimiter: str) -> bytes:
    sink = pa.BufferOutputStream()
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=delimiter)
    pyarrow.csv.write_csv(block, sink, options)
    return sink.getvalue().to_pybytes().replace(b'"', b"")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--files", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    write_criteo(**vars(parser.parse_args()))
