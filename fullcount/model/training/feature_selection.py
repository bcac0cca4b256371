"""Finds the features that do not hold on later rows, by quick models on a sample.

Each model learns from the rows before some moment, and is judged on those after it. A feature's
gain is by how much the loss there rises without its contribution.
"""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import xgboost

from fullcount.engine import parallelism as machine
from fullcount.model.inputs import Feature, FeatureSet

FEWEST_ROWS = 200
_PARAMS = {"max_depth": 5, "eta": 0.25, "lambda": 10, "nthread": 1}
# Each node has a histogram of all features, so beyond 1,024 of them each gets fewer bins.
_BINS, _BINS_OF_ALL_FEATURES = (16, 128), 2**17
# What a model takes for each cell of the sample and for each bin. Measured on 3,072 features.
_CELL_BYTES, _BIN_BYTES = 24, 750
# The allocator keeps what earlier models freed, which matters from this size.
_LARGE_MODEL_BYTES = 2**27
_ROUNDS, _MOMENTS, _MOST_TARGETS = 30, 3, 3
# The shares of the rows before the first and the last moment, unless the latest start beyond them.
_MOMENT_SHARES = (0.6, 0.8)
# Whole selections are also compared after this share, so that a late change of level shows.
_LATE_SHARE = 0.9
# A harmful feature can hide another's gain, so the first passes drop only the worst.
_PASSES, _CAREFUL_PASSES, _NEAR_THE_WORST = 5, 2, 0.25
# A feature follows time if rows next in time differ by under this share of what any two do.
_FOLLOWS_TIME = 0.5
# A trend keeps rows alike that are this share of all rows apart.
_TREND_SHARE = 0.05
# Such a feature must gain this many times what it loses at other moments.
_GAIN_OVER_LOSS = 2
# Any other must lose this many standard errors, and this share of the label's variance.
_Z_SCORE, _LEAST_LOSS = 3, 0.002


@dataclass(frozen=True)
class Timeline:
    """Rows in order of their `times`, of which the latest start at the row `latest`.

    `gap` is how far before a moment the rows to learn from end.
    """

    feature_set: FeatureSet
    features: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    times: np.ndarray
    latest: int
    gap: int

    @property
    def bins(self) -> int:
        """Of each feature."""
        return int(np.clip(_BINS_OF_ALL_FEATURES // self.feature_set.width, *_BINS))

    @property
    def model_bytes(self) -> int:
        """The memory that each thread of `failing_features` takes."""
        return _CELL_BYTES * self.features.size + _BIN_BYTES * self.bins * self.feature_set.width

    def matrix(self, names: Sequence[str]) -> np.ndarray:
        """These features' columns, in this order."""
        return self.features[:, np.concatenate([self._columns[name] for name in names])]

    @cached_property
    def _columns(self) -> dict[str, np.ndarray]:
        ends = np.cumsum([feature.width for feature in self.feature_set.features])
        parts = np.split(np.arange(ends[-1]), ends[:-1])
        return dict(zip(self.feature_set.columns, parts, strict=True))


class _Gains(NamedTuple):
    """By feature, as shares of the label's variance. `loss` is the whole model's."""

    means: np.ndarray
    variances: np.ndarray
    loss: float


class _Selection(NamedTuple):
    """The features that are `kept`, and a model's losses with them in each window."""

    kept: Sequence[Feature]
    losses: Sequence[float]


def failing_features(
    rows: Timeline,
    candidates: Collection[str],
    threads: int,
    history: Collection[str] = (),
    elapsed: Collection[str] = (),
    years: Collection[str] = (),
) -> set[str]:
    """A feature that follows time can memorise it, and so must gain. Any other must not lose.

    Features of recent `history` are alike for neighbouring rows by design, so only a trend counts.
    Those in `elapsed` are the time itself, and the candidates in `years` its calendar year.
    """
    features = [feature for feature in rows.feature_set.features if feature.name not in years]
    follows_time = {
        name
        for name in candidates
        for values in rows.matrix([name]).T
        if _follows_time(values, _TREND_SHARE if name in history else 0)
    }
    if not _windows(rows):
        return set()
    selections = [_selected(rows, features, candidates, follows_time, threads)]
    if yearly := [feature for feature in rows.feature_set.features if feature.name in years]:
        # The year gains nothing beside the elapsed time, so try it in that one's place.
        timeless = [feature for feature in selections[0].kept if feature.name not in elapsed]
        selections.append(_selected(rows, [*timeless, *yearly], years, years, threads))
    if (others := {*candidates} - {*elapsed}) != {*candidates}:
        # Until it comes round, a calendar part orders the rows as time does, and takes the credit
        # for a lasting change. So try the time in front, since XGBoost takes the first of equals.
        features.sort(key=lambda feature: feature.name not in elapsed)
        selections.append(_selected(rows, features, others, follows_time & others, threads))
    best = min(selections, key=partial(_total_loss, rows)) if selections[1:] else selections[0]
    return {*rows.feature_set.columns} - {feature.name for feature in best.kept}


def _total_loss(rows: Timeline, selection: _Selection) -> float:
    matrix = rows.matrix([feature.name for feature in selection.kept])
    late = _windows_at(rows, np.array([_LATE_SHARE * len(rows.times)]))
    return sum([*selection.losses, *(_gains(rows, selection.kept, matrix, w).loss for w in late)])


def _selected(
    rows: Timeline,
    features: Sequence[Feature],
    candidates: Collection[str],
    follows_time: Collection[str],
    threads: int,
) -> _Selection:
    failing: set[str] = set()
    for number in range(_PASSES + 1):
        kept = [feature for feature in features if feature.name not in failing]
        matrix = rows.matrix([feature.name for feature in kept])
        with ThreadPoolExecutor(threads) as pool:
            by_window = pool.map(partial(_gains, rows, kept, matrix), _windows(rows))
            means, variances, model_losses = map(np.array, zip(*by_window, strict=True))
        gained, lost = means.clip(0).sum(axis=0), -means.clip(None, 0).sum(axis=0)
        # The windows overlap, so their errors do not shrink by being averaged.
        noise = np.maximum(_Z_SCORE * np.sqrt(variances.mean(axis=0)), _LEAST_LOSS)
        losses = {
            feature.name: lost[at] - gained[at]
            for at, feature in enumerate(kept)
            if (feature.name in follows_time and gained[at] <= _GAIN_OVER_LOSS * lost[at])
            or (feature.name in candidates and means[:, at].mean() < -noise[at])
        }
        if number < _CAREFUL_PASSES and (worst := max(losses.values(), default=0)) > 0:
            losses = {
                name: loss for name, loss in losses.items() if loss >= _NEAR_THE_WORST * worst
            }
        if len(losses) == len(kept):  # The Trainer needs a feature.
            del losses[min(losses, key=losses.__getitem__)]
        if not losses or number == _PASSES:
            break
        failing |= losses.keys()
    return _Selection(kept, model_losses.tolist())


def _windows(rows: Timeline) -> list[tuple[slice, slice]]:
    low, high = np.multiply(_MOMENT_SHARES, len(rows.times))
    return _windows_at(rows, np.linspace(min(rows.latest, low), max(rows.latest, high), _MOMENTS))


def _windows_at(rows: Timeline, places: np.ndarray) -> list[tuple[slice, slice]]:
    """For each place, the rows to learn from and those to judge on. Equal times stay together."""
    count, times, windows = len(rows.times), rows.times, []
    for moment in np.unique(times[places.astype(int).clip(0, count - 1)]):
        end, start = times.searchsorted([moment - rows.gap, moment])
        if end >= FEWEST_ROWS // 4:
            windows.append((slice(end), slice(start, start + max(count - rows.latest, count // 8))))
    return windows


def _gains(
    rows: Timeline, features: Sequence[Feature], matrix: np.ndarray, window: tuple[slice, slice]
) -> _Gains:
    if rows.model_bytes > _LARGE_MODEL_BYTES:
        machine.resident_memory()
    (early, later), types = window, FeatureSet(features).xgboost_types
    train, judged = (
        xgboost.DMatrix(matrix[at], feature_types=types, enable_categorical=True, nthread=1)
        for at in window
    )
    train.set_weight(rows.weights[early] / rows.weights[early].mean())
    starts = np.cumsum([0, *(feature.width for feature in features)])[:-1]
    gains, squares = np.zeros((judged.num_row(), len(features))), np.zeros(judged.num_row())
    for target in (targets := rows.targets.T[:_MOST_TARGETS]):
        if len(np.unique(target)) > 2:  # Outliers would decide everything.
            target = target.clip(*np.quantile(target, [0.001, 0.999]))
        target = (target - np.average(target[early], weights=rows.weights[early])) / (
            target.std() or 1
        )
        train.set_label(target[early])
        params = _PARAMS | {"base_score": 0, "max_bin": rows.bins}
        params["min_child_weight"] = max(3, train.num_row() // 1000)
        booster = xgboost.train(params, train, _ROUNDS)
        terms = booster.predict(judged, pred_contribs=True, approx_contribs=True)
        errors = (target[later] - terms.sum(axis=1))[:, None]
        contributions = np.add.reduceat(terms[:, :-1], starts, axis=1)
        gains += contributions * (2 * errors + contributions) / len(targets)
        squares += np.square(errors[:, 0]) / len(targets)
    weights = rows.weights[later] / rows.weights[later].mean()
    gains *= weights[:, None]
    return _Gains(gains.mean(axis=0), gains.var(axis=0) / len(gains), np.mean(squares * weights))


def _follows_time(values: np.ndarray, share: float) -> bool:
    """Compares each row with the next, or with the one that is this `share` of the rows later.

    It must follow time in the last rows too, unlike a column that only they have filled in.
    """
    values = values[~np.isnan(values)]
    ranks = np.sort(values).searchsorted(values).astype(float)
    if len(ranks) < FEWEST_ROWS // 4:
        return False
    lag = max(1, int(share * len(ranks)))
    steps = np.square(ranks[lag:] - ranks[:-lag])
    return bool(
        max(steps.mean(), steps[-len(steps) // 10 :].mean()) < _FOLLOWS_TIME * 2 * ranks.var()
    )
