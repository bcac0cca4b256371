"""Sends a value of a kind that training never had down the trees as a typical value would go.

XGBoost learns nothing about such a value. It would take a missing number for the largest, and an
unseen category for whichever others its splits leave over. The trees themselves are changed, so
scoring does no more work, and model.json gives the same results by itself.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from fullcount.features.encodings import Category
from fullcount.features.plan import Plan
from fullcount.model.inputs import FeatureSet
from fullcount.model.training.boosting import Forest
from fullcount.model.training.row_copy import RowCopy

_SAMPLE_ROWS, _SAMPLE_CELLS = 20_000, 2_000_000


class _StandIn(NamedTuple):
    """The index that is `typical` stands in for those that are `absent` from training."""

    typical: int
    absent: set[int]


def with_stand_ins(
    forest: Forest,
    first_round: int,
    train: RowCopy,
    has_gaps: np.ndarray,
    feature_set: FeatureSet,
    plan: Plan | None,
    recencies: Collection[str],
) -> bytes:
    """The JSON model, changed from `first_round` on. Only a plan says what an index means.

    `has_gaps` says which features were missing in some training row. `recencies` are times since
    a last event, for which having none is like the longest wait, and not a typical one.
    """
    sample = train.loaded(min(_SAMPLE_ROWS, _SAMPLE_CELLS / train.width))
    features = [feature for feature in feature_set.features for _ in range(feature.width)]
    categories = (e for e in (plan.encodings if plan else ()) if isinstance(e, Category))
    with_unseen = {encoding.name for encoding in categories if encoding.indexing.has_unseen_index}
    fills, stand_ins = np.full(forest.width, np.nan, np.float32), {}
    for place, feature in enumerate(features):
        values = sample.features[:, place]
        if feature.categories is None and not has_gaps[place]:
            median = np.partition(values, len(values) // 2)[len(values) // 2]
            fills[place] = np.inf if feature.name in recencies else median
        elif plan and (missing := feature.categories):
            known = missing - (feature.name in with_unseen)
            absent = set() if has_gaps[place] else {missing}
            absent |= {known} if known < missing and known not in values else set()
            if absent and (is_known := values < known).any():
                labels = sample.labels[is_known]
                typical = _typical(values[is_known].astype(np.intp), labels, train.target.outputs)
                stand_ins[place] = _StandIn(typical, absent)
    for tree in forest.model["trees"][forest.model["iteration_indptr"][first_round] :]:
        _follow_fills(tree, fills)
        _follow_stand_ins(tree, stand_ins)
    return forest.document


def _typical(indices: np.ndarray, labels: np.ndarray, outputs: int) -> int:
    """The category whose mean label, allowing for its error, is nearest to that of all rows."""
    counts = np.bincount(indices)
    if outputs > 1:
        cells = np.bincount(indices * outputs + labels.astype(np.intp), None, len(counts) * outputs)
        sums = cells.reshape(-1, outputs)
        variance = 1 - np.square(sums.sum(axis=0) / len(labels)).sum()
    else:
        sums, variance = np.bincount(indices, labels)[:, None], labels.var()
    (present,) = counts.nonzero()
    offsets = sums[present] / counts[present, None] - sums.sum(axis=0) / len(labels)
    return int(present[np.argmin(np.square(offsets).sum(axis=1) + variance / counts[present])])


def _follow_fills(tree: dict[str, Any], fills: np.ndarray) -> None:
    """A feature whose fill is NaN keeps the ways that it learned."""
    splits = np.flatnonzero(tree["left_children"] >= 0)
    splits = splits[~np.isnan(fills[tree["split_indices"][splits]])]
    thresholds = tree["split_conditions"][splits]
    tree["default_left"][splits] = fills[tree["split_indices"][splits]] < thresholds


def _follow_stand_ins(tree: dict[str, Any], stand_ins: Mapping[int, _StandIn]) -> None:
    """A split lists the categories that go right."""
    starts, sizes, listed = tree["categories_segments"], tree["categories_sizes"], list[int]()
    for number, node in enumerate(tree["categories_nodes"].tolist()):
        right = tree["categories"][starts[number] : starts[number] + sizes[number]].tolist()
        if stand_in := stand_ins.get(tree["split_indices"][node]):
            follows = stand_in.absent if stand_in.typical in right else set()
            right = sorted(set(right) - stand_in.absent | follows) or right
        starts[number], sizes[number] = len(listed), len(right)
        listed += right
    tree["categories"] = np.array(listed, np.int32)
