"""Measures what each of many proposed features says about the label."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xgboost

from fullcount.engine.kernels.columns import as_floats, named_columns
from fullcount.features.columns import is_number
from fullcount.features.target_encodings import clipped_targets
from fullcount.model.inputs import LARGEST

_BINS = 64
_PARAMS = {"max_depth": 4, "eta": 0.15, "max_bin": _BINS, "lambda": 10, "nthread": 1}
_PARAMS |= {"subsample": 0.7, "colsample_bytree": 0.5, "colsample_bynode": 0.5, "base_score": 0}
_ROUNDS, _CLIPPED_TAIL = 40, 0.002
# Every other period is held out, so a feature gains nothing by telling days apart.
_PERIODS = 8
# With fewer labels than this, chance would decide.
_FEWEST_LABELS = 200


class Gains(NamedTuple):
    """By feature: what quick trees gain from it on their own rows, and on other periods."""

    learned: dict[str, float]
    held_out: dict[str, float]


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


def gains_of(
    features: Mapping[str, np.ndarray], targets: np.ndarray, times: np.ndarray, threads: int
) -> Gains | None:
    """None if the labels are too few to tell. `targets` are those of a LabelCoding."""
    if len(targets) < _FEWEST_LABELS or not features or not targets.std(axis=0).any():
        return None
    matrix = np.column_stack(list(features.values()))
    halves = times.argsort(kind="stable").argsort() * _PERIODS // len(times) % 2
    clipped = clipped_targets(targets, _CLIPPED_TAIL)
    tasks = [(target, halves == half) for target in clipped for half in (0, 1)]
    with ThreadPoolExecutor(threads) as pool:
        totals = np.sum([*pool.map(partial(_gains, matrix), *zip(*tasks, strict=True))], axis=0)
    return Gains(*(dict(zip(features, gains.tolist(), strict=True)) for gains in totals))


def _gains(matrix: np.ndarray, target: np.ndarray, is_held: np.ndarray) -> np.ndarray:
    """The held-out gain is by how much the squared error rises without a feature's contribution."""
    target = (target - target[~is_held].mean()) / (target.std() or 1)
    train = xgboost.QuantileDMatrix(matrix[~is_held], target[~is_held], max_bin=_BINS, nthread=1)
    params = _PARAMS | {"seed": int(is_held[0]), "min_child_weight": max(5, len(target) // 1000)}
    booster, held = (
        xgboost.train(params, train, _ROUNDS),
        xgboost.DMatrix(matrix[is_held], nthread=1),
    )
    terms = booster.predict(held, pred_contribs=True, approx_contribs=True)
    errors, contributions = (target[is_held] - terms.sum(axis=1))[:, None], terms[:, :-1]
    learned = booster.get_score(importance_type="total_gain")
    held_out = (contributions * (2 * errors + contributions)).mean(axis=0)
    return np.array([[learned.get(f"f{at}", 0.0) for at in range(matrix.shape[1])], held_out])
