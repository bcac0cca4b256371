"""A sample of rows in order of time, and quick models that are judged on its later rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xgboost

from fullcount.engine import parallelism as machine
from fullcount.model.inputs import Feature, FeatureSet

FEWEST_ROWS = 200
_PARAMS = {"max_depth": 5, "eta": 0.25, "lambda": 10, "base_score": 0, "nthread": 1}
_ROUNDS = 30
# Each node has a histogram of all features, so beyond 1,024 of them each gets fewer bins.
_BINS, _BINS_OF_ALL_FEATURES = (16, 128), 2**17
# What a model takes for each cell of the sample and for each bin. Measured on 3,072 features.
_CELL_BYTES, _BIN_BYTES = 24, 750
# The allocator keeps what earlier models freed, which matters from this size.
_LARGE_MODEL_BYTES = 2**27
# A feature follows time if rows next in time differ by under this share of what any two do.
_FOLLOWS_TIME = 0.5
# A change of level is sought at many moments, and so must be this many standard errors.
_CHANGE_Z_SCORE = 5
# Each level must last for this many of the periods, or it may be a streak of luck.
_PERIODS, _LASTING_PERIODS = 50, 8


class Window(NamedTuple):
    """The rows that a model learns from, and those that it is judged on."""

    early: slice
    later: slice


class Gains(NamedTuple):
    """A model's `loss`, and by feature how much it rises without that one's contribution."""

    means: np.ndarray
    variances: np.ndarray
    loss: float


@dataclass(frozen=True)
class Timeline:
    """Rows in order of their `times`, of which the latest start at the row `latest`.

    `gap` is how far before a moment the rows to learn from end. Losses are squared errors, as
    shares of the label's variance.
    """

    feature_set: FeatureSet
    features: np.ndarray
    targets: Sequence[np.ndarray]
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
        """The memory that one quick model takes."""
        return _CELL_BYTES * self.features.size + _BIN_BYTES * self.bins * self.feature_set.width

    def windows(self, places: np.ndarray) -> list[Window]:
        """One that starts at each of these rows. Equal times stay together."""
        count, times, windows = len(self.times), self.times, []
        length = max(count - self.latest, count // 8)
        for moment in np.unique(times[places.astype(int).clip(0, count - 1)]):
            end, start = times.searchsorted([moment - self.gap, moment])
            if end >= FEWEST_ROWS // 4:
                windows.append(Window(slice(end), slice(start, start + length)))
        return windows

    def follows_time(self, name: str, share: float = 0) -> bool:
        """Compares each row with the next, or with the one this `share` of the rows later."""
        return any(_follows_time(self.features[:, at], share) for at in self._columns[name])

    @property
    def has_change_of_level(self) -> bool:
        """Whether the label's means before and after some moment differ by more than chance."""
        return any(map(_changes_level, self.targets))

    def gains(self, features: Sequence[Feature], window: Window) -> Gains:
        starts = np.cumsum([0, *(feature.width for feature in features)])[:-1]
        weights = self.weights[window.later]
        gains, squares = np.zeros((len(weights), len(features))), np.zeros(len(weights))
        for labels, terms in self._predictions(features, window):
            errors = labels - terms.sum(axis=1)
            contributions = np.add.reduceat(terms[:, :-1], starts, axis=1)
            gains += contributions * (2 * errors[:, None] + contributions)
            squares += np.square(errors)
        weights = weights / weights.mean() / len(self.targets)
        gains *= weights[:, None]
        return Gains(gains.mean(axis=0), gains.var(axis=0) / len(gains), np.mean(squares * weights))

    def _predictions(
        self, features: Sequence[Feature], window: Window
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each target, the later rows' labels, and each column's contribution to a model's."""
        if self.model_bytes > _LARGE_MODEL_BYTES:
            machine.resident_memory()
        columns = np.concatenate([self._columns[feature.name] for feature in features])
        types = FeatureSet(features).xgboost_types
        train, judged = (
            xgboost.DMatrix(matrix, feature_types=types, enable_categorical=True, nthread=1)
            for matrix in (self.features[rows].take(columns, axis=1) for rows in window)
        )
        train.set_weight((weights := self.weights[window.early]) / weights.mean())
        params = _PARAMS | {"max_bin": self.bins, "min_child_weight": max(3, len(weights) // 1000)}
        for target in self.targets:
            mean = np.average(target[window.early], weights=weights)
            labels = (target - mean) / (target.std() or 1)
            train.set_label(labels[window.early])
            booster = xgboost.train(params, train, _ROUNDS)
            terms = booster.predict(judged, pred_contribs=True, approx_contribs=True)
            yield labels[window.later], terms

    @cached_property
    def _columns(self) -> dict[str, np.ndarray]:
        ends = np.cumsum([feature.width for feature in self.feature_set.features])
        parts = np.split(np.arange(ends[-1]), ends[:-1])
        return dict(zip(self.feature_set.columns, parts, strict=True))


def _changes_level(target: np.ndarray) -> bool:
    """The steps between periods measure chance, since the rows of one day share their luck."""
    means = np.array([period.mean() for period in np.array_split(target, _PERIODS)])
    before = np.arange(_LASTING_PERIODS, _PERIODS - _LASTING_PERIODS + 1)
    excesses = np.cumsum(means - means.mean())[before - 1]
    variances = np.square(np.diff(means)).mean() / 2 * before * (1 - before / _PERIODS)
    return bool((np.square(excesses) > _CHANGE_Z_SCORE**2 * variances).any())


def _follows_time(values: np.ndarray, share: float) -> bool:
    """It must follow time in the last rows too, unlike a column that only they have filled in."""
    values = values[~np.isnan(values)]
    ranks = np.sort(values).searchsorted(values).astype(float)
    if len(ranks) < FEWEST_ROWS // 4:
        return False
    lag = max(1, int(share * len(ranks)))
    steps = np.square(ranks[lag:] - ranks[:-lag])
    return bool(
        max(steps.mean(), steps[-len(steps) // 10 :].mean()) < _FOLLOWS_TIME * 2 * ranks.var()
    )
