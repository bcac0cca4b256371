"""Tells row numbers and ids from amounts that merely happen to differ in every row."""

import re
from collections.abc import Collection

import numpy as np

from fullcount.data.column_formats import ColumnFormat, ColumnFormats
from fullcount.data.names import is_named_as_id
from fullcount.errors import listing, notify
from fullcount.features.columns import Column

_TIME_NAME = re.compile(r"(?i)time|date|day|week|month|period|step")
_CODE_NAME = re.compile(r"(?i)(code|zip|sku|(^|[\W_])(no|nr|num|number))$")
# Codes are numbered densely, are long, or mostly have one length. Amounts spread over magnitudes.
_DENSE_CODES, _LONG_CODES, _CODES_OF_ONE_LENGTH = 0.25, 10_000, 0.75
# What pandas and the readers call a data frame's index that has no name.
_NO_NAME = re.compile(r"__index_level_\d+__|Unnamed: 0|column_\d+")
# Row numbers span this many times the training rows at most, since the other splits have some.
_ROW_NUMBERS_SPAN = 4
# Numbers that start this high are likelier times than row numbers.
_EPOCH_SECONDS = 10**9
# The label's drift is the share of its variance that lies between bins of the numbers.
_MOST_BINS, _BIN_ROWS, _DRIFT_OVER_CHANCE = 20, 30, 4
# An id that stands for a time explains less of the label than this, and mostly by a steady trend.
_MOST_DRIFT_OF_AN_ID, _STEADY_SHARE = 0.8, 0.5
# Neighbours that are more alike than the drift explains give each other's labels away.
_LEAST_LIKENESS, _Z_SCORE = 0.05, 3
# A sorted label steps back at most this share as often as a shuffled one.
_SORTED_STEPS = 0.05

_IDENTIFIER = "an identifier, different in every row"


def is_unnamed_index(name: str, column_format: ColumnFormat) -> bool:
    """A data frame's index that has a name is a column like any other."""
    return column_format.is_index and bool(_NO_NAME.fullmatch(name))


def unnamed_indexes(formats: ColumnFormats, named: Collection[str | None]) -> list[str]:
    """The unnamed indexes that no setting asks for. They are not used as features."""
    unused = [n for n in formats if is_unnamed_index(n, formats[n]) and n not in named]
    if unused:
        notify(
            f"{listing(unused)} is a data frame's index, and so not a feature. To use it, give it "
            "a type in `types`."
        )
    return unused


def may_be_codes(name: str, distinct: np.ndarray) -> bool:
    """Whether these sorted whole numbers may name things, and not measure them."""
    if is_named_as_id(name) or _CODE_NAME.search(name):
        return True
    sizes = np.abs(distinct).clip(1)
    of_one_length = np.bincount(np.log10(sizes).astype(int)).max() / len(distinct)
    is_dense = len(distinct) >= _DENSE_CODES * np.ptp(distinct)
    return bool(
        is_dense or np.median(sizes) >= _LONG_CODES or of_one_length >= _CODES_OF_ONE_LENGTH
    )


def why_identifier(
    column: Column, numbers: np.ndarray, rows: int, labels: tuple[np.ndarray, np.ndarray] | None
) -> str | None:
    """Why whole `numbers` that all differ should be no feature, or None.

    They are a sample of `rows`, and `labels` is what a LabelCoding gives for that sample.
    """
    is_named = is_named_as_id(column.name)
    low, high = np.nanmin(numbers), np.nanmax(numbers)
    may_count = column.meaning == "int" or column.column_format.is_index
    counts_rows = may_count and low < _EPOCH_SECONDS and high - low < _ROW_NUMBERS_SPAN * rows
    if not (is_named or counts_rows or column.meaning == "string"):
        return None
    if labels is None:
        return _IDENTIFIER
    targets, usable = labels
    targets = targets[usable][np.argsort(numbers[usable])]
    bins = min(_MOST_BINS, max(2, len(targets) // _BIN_ROWS))
    if len(targets) < _BIN_ROWS:
        return _IDENTIFIER
    drifts = [_drift(target, bins) for target in targets.T]
    if max(drifts) <= _DRIFT_OVER_CHANCE * bins / len(targets):
        return _IDENTIFIER
    if not column.column_format.is_shuffled and _is_sorted(targets[:, np.argmax(drifts)]):
        return "like the row number of a file that is sorted by its label"
    is_time = _TIME_NAME.search(column.name) or _is_a_trend(
        targets[:, np.argmax(drifts)], max(drifts)
    )
    return _IDENTIFIER if is_named and not is_time else None


def _drift(target: np.ndarray, bins: int) -> float:
    ranks = np.sort(target).searchsorted(target)
    means = [part.mean() for part in np.array_split(ranks, bins)]
    return float(np.var(means) / (ranks.var() or np.inf))


def _is_a_trend(target: np.ndarray, drift: float) -> bool:
    """Whether the label drifts as it might with time, and not in a file's blocks or runs."""
    ranks = np.sort(target).searchsorted(target)
    steady = np.corrcoef(ranks, np.arange(len(ranks)))[0, 1] ** 2
    likeness = 1 - np.square(np.diff(ranks)).mean() / (2 * ranks.var())
    is_smooth = likeness <= drift + max(_LEAST_LIKENESS, _Z_SCORE / len(ranks) ** 0.5)
    return bool(is_smooth and drift < _MOST_DRIFT_OF_AN_ID and steady >= _STEADY_SHARE * drift)


def _is_sorted(target: np.ndarray) -> bool:
    """Whether it nearly only rises or only falls. Noise around a trend does both."""
    steps, shares = np.diff(target), np.unique(target, return_counts=True)[1] / len(target)
    if_shuffled = len(steps) * (1 - np.square(shares).sum()) / 2
    return bool(min((steps > 0).sum(), (steps < 0).sum()) <= 1 + _SORTED_STEPS * if_shuffled)
