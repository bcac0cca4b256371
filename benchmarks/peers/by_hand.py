"""The whole Criteo job as a Polars and XGBoost script, with everything in memory.

    python -m benchmarks.peers.by_hand INPUT OUTPUT WORKERS

It splits, buckets, indexes, trains and evaluates as the pipeline does. It computes no statistics,
validates nothing, and keeps only the trees: no examples and no transform to serve.
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xgboost

TREES = 50
MAX_CATEGORIES = 255
_BUCKETS, _FREQUENCY_THRESHOLD = 10, 5


def boost(
    train: np.ndarray, held_out: np.ndarray, small: Sequence[bool], output: Path, workers: int
) -> None:
    """The label is the first column. `small` marks the features that get categorical splits."""
    for rows in (train, held_out):
        for index in np.flatnonzero(small) + 1:  # Categories cannot be negative.
            rows[:, index] += 1
    kinds = ["c" if is_small else "q" for is_small in small]
    common = {"feature_types": kinds, "enable_categorical": True, "nthread": workers}
    matrix = xgboost.QuantileDMatrix(train[:, 1:], train[:, 0], **common)
    params = {"objective": "binary:logistic", "eval_metric": "auc", "nthread": workers}
    booster = xgboost.train(params, matrix, TREES)
    scored = booster.eval(xgboost.DMatrix(held_out[:, 1:], held_out[:, 0], **common))
    output.mkdir(parents=True, exist_ok=True)
    booster.save_model(output / "model.json")
    result = {"rows": len(train) + len(held_out), "auc": float(scored.rpartition(":")[2])}
    (output / "result.json").write_text(json.dumps(result))


def main(data: Path, output: Path, workers: int) -> None:
    import polars as pl

    from benchmarks.peers.summaries import polars_scan

    table = polars_scan(sorted(data.iterdir())).collect()
    is_train = table.hash_rows() % 3 < 2
    table = table.with_columns(pl.col(pl.Int64).fill_null(-1), pl.col(pl.String).fill_null(""))
    train = table.filter(is_train)
    columns, small = [pl.col("label")], []
    for name in (name for name in table.columns if name.startswith("I")):
        edges = np.unique(np.quantile(train[name].to_numpy(), np.arange(1, _BUCKETS) / _BUCKETS))
        buckets = np.searchsorted(edges, table[name].to_numpy(), "right")
        columns += [pl.col(name), pl.lit(pl.Series(f"{name}_bucketized", buckets))]
        small += [False, True]
    names = [name for name in table.columns if name.startswith("C")]
    counted = (train.lazy().group_by(name).len() for name in names)
    frequent = (counts.filter(pl.col("len") >= _FREQUENCY_THRESHOLD) for counts in counted)
    for name, counts in zip(names, pl.collect_all(frequent), strict=True):
        tokens = counts.sort("len", name, descending=True)[name]
        indices = np.arange(len(tokens), dtype=np.float32)
        columns.append(pl.col(name).replace_strict(tokens, indices, default=-1))
        small.append(len(tokens) <= MAX_CATEGORIES)
    table = table.select(columns).cast(pl.Float32)
    splits = [table.filter(kept).to_numpy(writable=True) for kept in (is_train, ~is_train)]
    boost(splits[0], splits[1], small, output, workers)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
