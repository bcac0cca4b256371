"""Names columns that give the label away, and so are probably not known before it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from fullcount.errors import listing
from fullcount.model.training.row_copy import RowCopy
from fullcount.model.tree_model import TreeModel

# The share of the label's variance from which one feature is a likely leak. It is higher for a
# regression, whose label is often closely tied to an honest feature.
_ALONE_CLASSES, _ALONE_REGRESSION = 0.9, 0.98
# A model is suspect from these scores, if so few columns have so much of its gain.
_TOGETHER_AUC, _TOGETHER_R2, _MOST_COLUMNS, _MOST_OF_THE_GAIN = 0.98, 0.99, 5, 0.9
_FEWEST_ROWS, _FEWEST_OUTSIDE_THE_MAIN_CLASS = 50, 10
_SAMPLE_ROWS, _SAMPLE_CELLS, _SUSPECTS = 10_000, 2_000_000, 12
_REMEDY = "not known when a prediction is needed, leave it out."


def find_leaks(
    model: TreeModel,
    rows: RowCopy,
    sources: Mapping[str, Sequence[str]],
    report: Mapping[str, Any],
    known: Collection[str],
) -> list[str]:
    """A sentence for each. A leak would be among the features that the trees gained most from.

    The columns in `known`, such as the row's own time, cannot be one.
    """
    # A label that wanders follows its time closely, but not on later rows.
    if report["metrics"].get("r2", 1) <= 0:
        return []
    features, labels, _ = rows.loaded(min(_SAMPLE_ROWS, _SAMPLE_CELLS / rows.width))
    counts = np.unique(labels, return_counts=True)[1]
    if len(labels) < _FEWEST_ROWS or len(labels) - counts.max() < _FEWEST_OUTSIDE_THE_MAIN_CLASS:
        return list(_together(report, set(), known)) if report["eval_rows"] >= _FEWEST_ROWS else []
    names = model.feature_set.names
    owners = [feature.name for feature in model.feature_set.features for _ in range(feature.width)]
    limit = _ALONE_CLASSES if model.target.classes else _ALONE_REGRESSION
    alone: dict[tuple[str, ...], float] = {}
    for place in map(names.index, list(report["importances"])[:_SUSPECTS]):
        columns = tuple(sources.get(owners[place]) or [owners[place]])
        if {*columns} <= {*known}:
            continue
        share = _explained(features[:, place], labels, bool(model.target.classes))
        alone |= {columns: share} if share >= max(limit, alone.get(columns, 0)) else {}
    notes = [
        f"Likely leak: {listing(columns)} alone explains {share:.1%} of the label's variance. "
        f"If it is {_REMEDY}"
        for columns, share in alone.items()
    ]
    return [*notes, *_together(report, {name for columns in alone for name in columns}, known)]


def _explained(values: np.ndarray, labels: np.ndarray, are_classes: bool) -> float:
    """The share of the label's variance that one feature explains.

    With the rows in the feature's order, the mean squared step between labels is twice the variance
    that it leaves. That needs no model, and suits categories and missing values too.
    """
    _, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    shuffled = np.random.default_rng(0).permutation(len(labels))  # The file's order breaks no ties.
    order = shuffled[np.argsort(values[shuffled], kind="stable")]
    if are_classes:
        return 1 - np.mean(np.diff(codes[order]) != 0) / (1 - np.sum((counts / len(labels)) ** 2))
    ranks = (counts.cumsum() - counts / 2)[codes]  # An outlier would outweigh all other labels.
    return 1 - np.mean(np.diff(ranks[order]) ** 2) / (2 * ranks.var())


def _together(report: Mapping[str, Any], named: set[str], known: Collection[str]) -> Iterator[str]:
    metrics, gains = report["metrics"], report["column_importances"]
    name, limit = ("r2", _TOGETHER_R2) if "r2" in metrics else ("auc", _TOGETHER_AUC)
    count = 1 + sum(share < _MOST_OF_THE_GAIN for share in accumulate(gains.values()))
    columns = list(gains)[:count]
    is_suspect = metrics.get(name, 0) >= limit and count <= _MOST_COLUMNS
    if is_suspect and {*columns} - {*known} and not named & set(columns):
        yield (
            f"Likely leak: the model's {name} is {metrics[name]:.4f}, nearly all from "
            f"{listing(columns)}. If {'one of them' if count > 1 else 'it'} is {_REMEDY}"
        )
