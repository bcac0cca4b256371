"""Picks, of many proposed features, those that say something about the label."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyarrow as pa
import xgboost

from fullcount.engine.kernels.columns import as_floats, named_columns
from fullcount.features.columns import is_number
from fullcount.model.inputs import LARGEST

_PARAMS = {"max_depth": 4, "eta": 0.15, "max_bin": 64, "lambda": 10, "nthread": 1}
_PARAMS |= {"subsample": 0.7, "colsample_bytree": 0.5, "colsample_bynode": 0.5, "base_score": 0}
_ROUNDS, _SEEDS, _MOST_TARGETS = 40, 2, 3
# Shuffled copies show what chance gains. A feature must beat this share of them.
_SHUFFLED, _OF_CHANCE = 40, 0.8
# With fewer labels than this, chance would decide.
_FEWEST_LABELS = 100


def varied(features: pa.RecordBatch) -> dict[str, np.ndarray]:
    """As numbers, the features that are neither constant nor the same as an earlier one."""
    distinct: dict[bytes, str] = {}
    numbers = {name: _as_numbers(column) for name, column in named_columns(features).items()}
    for name, values in numbers.items():
        if len(values) and (values.view(np.int32) != values[:1].view(np.int32)).any():
            distinct.setdefault(values.tobytes(), name)
    return {name: numbers[name] for name in distinct.values()}


def _as_numbers(column: pa.Array) -> np.ndarray:
    """A category becomes its place in order of appearance, so the common ones stand apart."""
    if pa.types.is_temporal(column.type):
        column = column.view(pa.int64() if column.type.bit_width == 64 else pa.int32())
    elif not is_number(column.type):
        column = column.dictionary_encode().indices
    return as_floats(column).clip(-LARGEST, LARGEST).astype(np.float32)


def most_telling(
    features: dict[str, np.ndarray], targets: np.ndarray, threads: int
) -> Sequence[str] | None:
    """Those that quick trees gain more from than from chance, the best first.

    None if the labels are too few to tell. `targets` are those of a LabelCoding.
    """
    if len(targets) < _FEWEST_LABELS or not features or not targets.std(axis=0).any():
        return None
    random, columns = np.random.default_rng(0), list(features.values())
    shuffled = (
        random.permutation(columns[at]) for at in random.integers(len(columns), size=_SHUFFLED)
    )
    matrix = np.column_stack([*columns, *shuffled])
    tasks = [(target, seed) for target in targets.T[:_MOST_TARGETS] for seed in range(_SEEDS)]
    with ThreadPoolExecutor(threads) as pool:
        gains = np.sum([*pool.map(partial(_gains, matrix), *zip(*tasks, strict=True))], axis=0)
    by_chance, names = np.quantile(gains[len(columns) :], _OF_CHANCE), list(features)
    ranked = np.argsort(-gains[: len(columns)], kind="stable")
    return [names[at] for at in ranked if gains[at] > by_chance]


def _gains(matrix: np.ndarray, target: np.ndarray, seed: int) -> np.ndarray:
    if len(np.unique(target)) > 2:  # Outliers would decide everything.
        target = target.clip(*np.quantile(target, [0.002, 0.998]))
    target = (target - target.mean()) / (target.std() or 1)
    rows = xgboost.QuantileDMatrix(matrix, target, max_bin=int(_PARAMS["max_bin"]), nthread=1)
    params = _PARAMS | {"seed": seed, "min_child_weight": max(5, len(target) // 1000)}
    scores = xgboost.train(params, rows, _ROUNDS).get_score(importance_type="total_gain")
    return np.array([scores.get(f"f{at}", 0.0) for at in range(matrix.shape[1])])
