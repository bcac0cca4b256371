"""Finds the features that do not hold on later rows, by quick models on a sample."""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from fullcount.model.inputs import Feature
from fullcount.model.training.timeline import Timeline, Window

# The shares of the rows before the first and the last moment, unless the latest start beyond them.
_MOMENTS, _MOMENT_SHARES = 3, (0.6, 0.8)
# Whole selections are also compared after this share, so that a late change of level shows.
_LATE_SHARE = 0.9
# A harmful feature can hide another's gain, so the first passes drop only the worst.
_PASSES, _CAREFUL_PASSES, _NEAR_THE_WORST = 5, 2, 0.25
# A pass is undone if it raises the loss by more than this share.
_TOLERATED_LOSS = 0.05
# A trend keeps rows alike that are this share of all rows apart.
_TREND_SHARE = 0.05
# A feature that follows time must gain this many times what it loses at other moments.
_GAIN_OVER_LOSS = 2
# Any other must lose this many standard errors, and this share of the label's variance.
_Z_SCORE, _LEAST_LOSS = 3, 0.002


class _Selection(NamedTuple):
    """The features that are `kept`, and the sum of a model's losses with them in each window."""

    kept: Sequence[Feature]
    loss: float


@dataclass(frozen=True)
class FeatureSelector:
    """A feature that follows time can memorise it, and so must gain. Any other must not lose.

    Attributes:
        candidates: The features that may be left out.
        history: Features of recent events. They are alike for neighbouring rows by design, so
            only a trend counts as following time.
        elapsed, years: The candidates that are a time itself, and its calendar year.
        has_season: The label is known to have one, and its parts are no candidates.
    """

    rows: Timeline
    candidates: set[str]
    history: Collection[str]
    elapsed: set[str]
    years: set[str]
    has_season: bool
    threads: int

    def failing(self) -> set[str]:
        if not self._windows:
            return set()
        selections = self._selections()
        best = min(selections, key=self._total_loss) if selections[1:] else selections[0]
        return {*self.rows.feature_set.columns} - {feature.name for feature in best.kept}

    def _selections(self) -> list[_Selection]:
        """One for each way of following the label's level."""
        features, years = self.rows.feature_set.features, self.years
        elapsed = self.elapsed & self._following_time  # A date of birth is a feature like any.
        if self.has_season:  # The year stays, or the season would take the blame for a slump.
            selections = [self._selected(_without(features, elapsed), self.candidates - years)]
        else:
            selections = [self._selected(_without(features, years), self.candidates)]
            if yearly := [feature for feature in features if feature.name in years]:
                # The year gains nothing beside the elapsed time, so try it in that one's place.
                timeless = _without(selections[0].kept, elapsed)
                selections.append(self._selected(timeless + yearly, years))
        if elapsed and (self.has_season or self.rows.has_change_of_level):
            # Until it comes round, a calendar part orders the rows as time does, and takes the
            # credit for a lasting change. XGBoost takes the first of equals, so put the time first.
            ordered = sorted(_without(features, years), key=lambda f: f.name not in elapsed)
            selections.append(self._selected(ordered, self.candidates - elapsed))
        return selections

    def _total_loss(self, selection: _Selection) -> float:
        late = self.rows.windows(np.array([_LATE_SHARE * len(self.rows.times)]))
        return selection.loss + sum(self.rows.gains(selection.kept, w).loss for w in late)

    def _selected(self, features: Sequence[Feature], tested: set[str]) -> _Selection:
        passes = []
        for number in range(_PASSES + 1):
            with ThreadPoolExecutor(self.threads) as pool:
                by_window = pool.map(partial(self.rows.gains, features), self._windows)
                means, variances, losses = map(np.array, zip(*by_window, strict=True))
            passes.append(_Selection(features, losses.sum()))
            harms = self._harms(features, tested, means, variances)
            if number < _CAREFUL_PASSES and (worst := max(harms.values(), default=0)) > 0:
                harms = {name: by for name, by in harms.items() if by >= _NEAR_THE_WORST * worst}
            if len(harms) == len(features):  # The Trainer needs a feature.
                del harms[min(harms, key=harms.__getitem__)]
            if not harms:
                break
            features = _without(features, harms)
        # A strong feature can fail through one window, and so can all its stand-ins at once.
        limit = (1 + _TOLERATED_LOSS) * min(selection.loss for selection in passes)
        return next(selection for selection in reversed(passes) if selection.loss <= limit)

    def _harms(
        self,
        features: Sequence[Feature],
        tested: set[str],
        means: np.ndarray,
        variances: np.ndarray,
    ) -> dict[str, float]:
        """What each failing feature adds to the loss, from the gains by window and feature."""
        gained, lost = means.clip(0).sum(axis=0), -means.clip(None, 0).sum(axis=0)
        # The windows overlap, so their errors do not shrink by being averaged.
        noise = np.maximum(_Z_SCORE * np.sqrt(variances.mean(axis=0)), _LEAST_LOSS)
        follows_time = np.array([feature.name in self._following_time for feature in features])
        fails = (means.mean(axis=0) < -noise) | (follows_time & (gained <= _GAIN_OVER_LOSS * lost))
        return {
            feature.name: lost[at] - gained[at]
            for at, feature in enumerate(features)
            if fails[at] and feature.name in tested
        }

    @cached_property
    def _following_time(self) -> set[str]:
        return self.years | {
            name
            for name in self.candidates
            if self.rows.follows_time(name, _TREND_SHARE if name in self.history else 0)
        }

    @cached_property
    def _windows(self) -> list[Window]:
        latest, (low, high) = self.rows.latest, np.multiply(_MOMENT_SHARES, len(self.rows.times))
        return self.rows.windows(np.linspace(min(latest, low), max(latest, high), _MOMENTS))


def _without(features: Sequence[Feature], names: Collection[str]) -> list[Feature]:
    return [feature for feature in features if feature.name not in names]
