"""The whole Criteo job as a Polars script with XGBoost or LightGBM, and everything in memory.

    python -m benchmarks.peers.by_hand XGBoost|LightGBM INPUT OUTPUT WORKERS

It splits, buckets, indexes, trains and evaluates as the pipeline does, and leaves missing numbers
missing. It computes no statistics, validates nothing, and keeps only the trees.
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

TREES = 50
MAX_CATEGORIES = 255
_BUCKETS, _FREQUENCY_THRESHOLD = 10, 5


def _with_xgboost(
    train: np.ndarray, held_out: np.ndarray, small: Sequence[bool], output: Path, workers: int
) -> float:
    import xgboost

    kinds = ["c" if is_small else "q" for is_small in small]
    common = {"feature_types": kinds, "enable_categorical": True, "nthread": workers}
    matrix = xgboost.QuantileDMatrix(train[:, 1:], train[:, 0], **common)
    params = {"objective": "binary:logistic", "eval_metric": "auc", "nthread": workers}
    booster = xgboost.train(params, matrix, TREES)
    booster.save_model(output / "model.json")
    scored = booster.eval(xgboost.DMatrix(held_out[:, 1:], held_out[:, 0], **common))
    return float(scored.rpartition(":")[2])


def _with_lightgbm(
    train: np.ndarray, held_out: np.ndarray, small: Sequence[bool], output: Path, workers: int
) -> float:
    """Trees of XGBoost's default size, with the settings that make LightGBM fastest."""
    import lightgbm

    params = {"objective": "binary", "metric": "auc", "num_threads": workers, "verbosity": -1}
    params |= {"num_leaves": 64, "max_depth": 6, "learning_rate": 0.3}
    params |= {"use_quantized_grad": True, "force_row_wise": True}
    categories = np.flatnonzero(small).tolist()
    rows = lightgbm.Dataset(train[:, 1:], train[:, 0], categorical_feature=categories)
    booster = lightgbm.train(params, rows, TREES)
    booster.save_model(output / "model.txt")
    return _auc(held_out[:, 0], np.asarray(booster.predict(held_out[:, 1:])))


def _auc(labels: np.ndarray, scores: np.ndarray) -> float:
    negatives, positives = (np.sort(scores[labels == label]) for label in (0, 1))
    below = negatives.searchsorted(positives) + negatives.searchsorted(positives, "right")
    return float(below.mean() / 2 / len(negatives))


LEARNERS = {"XGBoost": _with_xgboost, "LightGBM": _with_lightgbm}


def boost(
    train: np.ndarray,
    held_out: np.ndarray,
    small: Sequence[bool],
    output: Path,
    workers: int,
    learner: str = "XGBoost",
) -> None:
    """The label is the first column. `small` marks the features that get categorical splits."""
    for rows in (train, held_out):
        for index in np.flatnonzero(small) + 1:  # Categories cannot be negative.
            rows[:, index] += 1
    output.mkdir(parents=True, exist_ok=True)
    auc = LEARNERS[learner](train, held_out, small, output, workers)
    result = {"rows": len(train) + len(held_out), "auc": auc}
    (output / "result.json").write_text(json.dumps(result))


def main(learner: str, data: Path, output: Path, workers: int) -> None:
    import polars as pl

    from benchmarks.peers.summaries import polars_scan

    table = polars_scan(sorted(data.iterdir())).collect()
    is_train = table.hash_rows() % 3 < 2
    train = table.filter(is_train)
    columns, small = [pl.col("label")], []
    for name in (name for name in table.columns if name.startswith("I")):
        shares, numbers = np.arange(1, _BUCKETS) / _BUCKETS, train[name].drop_nulls().to_numpy()
        edges = np.unique(np.quantile(numbers, shares))
        buckets = pl.Series(np.searchsorted(edges, table[name].to_numpy(), "right"))
        bucketed = pl.when(pl.col(name).is_null()).then(-1).otherwise(buckets)
        columns += [pl.col(name), bucketed.alias(f"{name}_bucketized")]
        small += [False, True]
    names = [name for name in table.columns if name.startswith("C")]
    counted = (train.lazy().drop_nulls(name).group_by(name).len() for name in names)
    frequent = (counts.filter(pl.col("len") >= _FREQUENCY_THRESHOLD) for counts in counted)
    for name, counts in zip(names, pl.collect_all(frequent), strict=True):
        tokens = counts.sort("len", name, descending=True)[name]
        indices = np.arange(len(tokens), dtype=np.float32)
        columns.append(pl.col(name).replace_strict(tokens, indices, default=-1))
        small.append(len(tokens) <= MAX_CATEGORIES)
    table = table.select(columns).cast(pl.Float32)
    splits = [table.filter(kept).to_numpy(writable=True) for kept in (is_train, ~is_train)]
    boost(splits[0], splits[1], small, output, workers, learner)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4]))
