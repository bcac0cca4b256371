"""Tells from the label's monthly means whether it has a yearly season.

A test on later rows can miss one: a slump spoils it, and within a year no month has come round.
"""

import numpy as np

YEAR_DAYS = 366
_MONTHS, _MONTH_DAYS = 12, 365.25 / 12
_FEWEST_DAYS = 240
# A season under this share of the variance within months is left to the test on later rows.
_LEAST_SHARE = 0.05
# The standard errors by which each month's change must resemble that of a year before.
_Z_SCORE = 2
# Within a year, successive means must differ by under this share of what any two do, in squares.
_ROUGHEST = 0.4
# And the last must lie within this share of their range from the first.
_WIDEST_JUMP = 0.6


def has_season(days: np.ndarray, target: np.ndarray) -> bool:
    """`days` count from the first row, and ascend."""
    if days[-1] < _FEWEST_DAYS:
        return False
    months, weekdays = (days // _MONTH_DAYS).astype(np.intp), days.astype(np.intp) % 7
    # A weekly rhythm often outweighs the season, and some months have more weekends.
    target = target - _means(weekdays, target - _means(months, target)[months])[weekdays]
    means = _means(months, target)
    by_month = (means[month::_MONTHS] for month in range(_MONTHS))
    usual = [np.nanmedian(years) for years in by_month if not np.isnan(years).all()]
    if np.var(usual) <= _LEAST_SHARE * np.var(target - means[months]):
        return False
    return _swings_back(target) if days[-1] < YEAR_DAYS else _recurs(means)


def _means(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """NaN for a group without rows."""
    rows = np.bincount(groups)
    return np.bincount(groups, values) / np.where(rows, rows, np.nan)


def _swings_back(target: np.ndarray) -> bool:
    """A trend or a lasting change ends far from its start, and chance is not smooth."""
    means = np.array([part.mean() for part in np.array_split(target, _MONTHS)])
    steps = means - np.roll(means, 1)
    is_smooth = np.square(steps).mean() < _ROUGHEST * 2 * means.var()
    return bool(is_smooth and abs(steps[0]) < _WIDEST_JUMP * np.ptp(means))


def _recurs(means: np.ndarray) -> bool:
    """By a rank correlation of the changes from month to month, of which a slump spoils few."""
    changes = np.diff(means)
    pairs = np.column_stack([changes[:-_MONTHS], changes[_MONTHS:]])
    earlier, later = map(_centred_ranks, pairs[~np.isnan(pairs).any(axis=1)].T)
    spread = np.linalg.norm(earlier) * np.linalg.norm(later)
    return bool(earlier @ later * np.sqrt(len(later)) > _Z_SCORE * spread)


def _centred_ranks(values: np.ndarray) -> np.ndarray:
    """Clipped at the quartiles, or the edges of a slump would outweigh years of agreement."""
    ordered, count = np.sort(values), len(values)
    ranks = (ordered.searchsorted(values) + ordered.searchsorted(values, "right") - count) / 2
    return ranks.clip(-count / 4, count / 4)
