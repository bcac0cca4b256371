"""Synthetic rows shaped like the output of the Criteo transform: a label and 52 features.

They are drawn directly, with the distributions of the raw generator, because writing and
transforming 40M rows of text would take far longer than the training that is being measured.
"""

import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FILE_ROWS = 500_000
_GROUP_ROWS = 62_500
_VOCABULARY_SIZES = [
    1460, 583, 400_000, 300_000, 305, 24, 12_517, 633, 3, 93_145, 5683, 400_000, 3194,
    27, 14_992, 400_000, 10, 5652, 2173, 4, 400_000, 18, 15, 286_181, 105, 142_572,
]  # fmt: skip
_COUNT_MISSING = [0.45, 0, 0.21, 0.22, 0.03, 0.22, 0.04, 0, 0.04, 0.45, 0.04, 0.77, 0.22]
_CATEGORY_MISSING = {2: 0.03, 3: 0.03, 5: 0.12, 18: 0.44, 19: 0.44, 21: 0.76, 24: 0.44, 25: 0.44}
_NORMAL_DECILES = np.array([-1.28, -0.84, -0.52, -0.25, 0, 0.25, 0.52, 0.84, 1.28])

#: Number of values of each column that a transformed schema would mark as categorical.
CATEGORIES = {f"I{i + 1}_bucket": 10 for i in range(13)} | {
    f"C{i + 1}": size for i, size in enumerate(_VOCABULARY_SIZES)
}


def write_examples(folder: Path, train_rows: int, eval_rows: int) -> Path:
    """Lays out Split-train, Split-eval and a schema in a folder under `folder`, and returns it.

    Files are kept and shared between sizes, so a smaller set is the start of a larger one.
    """
    examples = folder / f"examples-{train_rows}-{eval_rows}"
    for stream, (split, rows) in enumerate({"train": train_rows, "eval": eval_rows}.items()):
        (examples / f"Split-{split}").mkdir(parents=True, exist_ok=True)
        for part, start in enumerate(range(0, rows, FILE_ROWS)):
            count = min(FILE_ROWS, rows - start)
            shared = folder / f"{split}-{part:05d}-{count}.parquet"
            if not shared.exists():
                _write_file(shared, count, np.random.default_rng([stream, part]))
            link = examples / f"Split-{split}" / f"part-{part:05d}.parquet"
            if not link.exists():
                os.link(shared, link)
    (folder / "schema").mkdir(exist_ok=True)
    (folder / "schema" / "schema.pbtxt").write_text(_schema_text())
    return examples


def _write_file(path: Path, rows: int, rng: np.random.Generator) -> None:
    groups = [_draw(rng, min(_GROUP_ROWS, rows - start)) for start in range(0, rows, _GROUP_ROWS)]
    partial = path.with_suffix(".tmp")
    small = [name for name, size in CATEGORIES.items() if size < 20_000]
    counts = [f"I{i + 1}" for i in range(13)]
    pq.write_table(
        pa.concat_tables(groups), partial, _GROUP_ROWS, use_dictionary=["label", *counts, *small]
    )
    partial.rename(path)


def _draw(rng: np.random.Generator, rows: int) -> pa.Table:
    columns = {}
    logit = np.full(rows, -1.3)
    for i, share in enumerate(_COUNT_MISSING):
        normal = rng.standard_normal(rows, np.float32)
        counts = np.exp(0.5 + 0.4 * i + 1.2 * normal).astype(np.int64)
        absent = rng.random(rows, np.float32) < share
        if i in (0, 4, 7):
            logit += np.where(absent, 0, 0.5 * (np.log1p(counts) - (0.7 + 0.4 * i)))
        edges = np.exp(0.5 + 0.4 * i + 1.2 * _NORMAL_DECILES)
        columns[f"I{i + 1}"] = counts = np.where(absent, -1, counts)
        columns[f"I{i + 1}_bucket"] = np.searchsorted(edges, counts)
    for i, size in enumerate(_VOCABULARY_SIZES):
        ranks = np.exp(np.float32(np.log(size + 1)) * rng.random(rows, np.float32))
        ranks = np.minimum(ranks.astype(np.int64), size)
        absent = rng.random(rows, np.float32) < _CATEGORY_MISSING.get(i, 0)
        if i in (0, 5, 6, 13):
            logit += np.where(absent, 0, 0.7 * np.sin(ranks * (i + 1.7)))
        columns[f"C{i + 1}"] = np.where(absent, -1, ranks - 1)
    label = (rng.random(rows) < 1 / (1 + np.exp(-logit))).astype(np.int64)
    return pa.table({"label": label, **columns})


def _schema_text() -> str:
    lines = []
    for name in _draw(np.random.default_rng(0), 1).column_names:
        domain = ""
        if name in CATEGORIES:
            domain = f"int_domain {{ min: -1 max: {CATEGORIES[name] - 1} is_categorical: true }}"
        lines.append(f'feature {{ name: "{name}" type: INT shape {{}} {domain} }}\n')
    return "".join(lines)
