"""Predicts from XGBoost's JSON model without XGBoost, to the same bits.

XGBoost takes a second to import and a tenth of a millisecond to enter, and branches at every node.
Here a block of rows goes down each tree a level at a time, by arithmetic alone.
"""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from fullcount.engine.kernels.compiler import kernel
from fullcount.errors import InputError
from fullcount.model.xgboost_format import booster_of, parse_model

_BLOCK_ROWS, _ROWS_WORTH_A_THREAD = 64, 4096
_IDENTITY, _LOGISTIC, _SOFTMAX, _EXPONENTIAL = range(4)
_LINKS = {
    **dict.fromkeys(["reg:squarederror", "reg:squaredlogerror", "reg:absoluteerror"], _IDENTITY),
    **dict.fromkeys(["reg:pseudohubererror", "reg:quantileerror"], _IDENTITY),
    **dict.fromkeys(["binary:logistic", "reg:logistic"], _LOGISTIC),
    **dict.fromkeys(["count:poisson", "reg:gamma", "reg:tweedie"], _EXPONENTIAL),
    "multi:softprob": _SOFTMAX,
}
# Since 3.2, XGBoost keeps a starting probability this far from 0 and 1.
_LEAST_SHARE = np.float32(1e-6)
# A value's code is its place in a node's flags, which are set where it goes right. Code 0 is for a
# number or an unknown category, whose flag is never set.
_MISSING_CODE, _FIRST_CATEGORY_CODE = 1, 2
_MOST_CATEGORIES = 2**24
_FEATURE, _FLAGS, _LEFT, _THRESHOLD, _FIELDS = map(np.uint64, range(5))


class _Nodes(NamedTuple):
    """The nodes of all trees, in flat arrays. A leaf is its own left child.

    Attributes:
        fields: Of each node in turn: its feature, where its `flags` start, where its left child's
            fields start, and the bits of its threshold. The right child follows the left.
            The threshold is the lowest number that goes right, or NaN if no number is split.
        categories: For each feature, how many of them the splits know.
        trees: For each tree: its root, its depth and its output.
    """

    fields: np.ndarray
    leaves: np.ndarray
    flags: np.ndarray
    categories: np.ndarray
    trees: np.ndarray


class Trees:
    """`document` is the JSON model. If damaged, it raises a ValueError, KeyError or TypeError."""

    def __init__(self, document: bytes, threads: int = 1) -> None:
        self.document, self.threads = document, threads
        self.width, self._link, self._leaves, self._starts, self._nodes = _parsed(document)

    @cached_property
    def leaf_depths(self) -> np.ndarray:
        """Where XGBoost does the scoring, they are those of balanced trees."""
        if (nodes := self._nodes) is None:
            return np.ceil(np.log2(self._leaves)).repeat(self._leaves)
        lefts = (nodes.fields[_LEFT::_FIELDS] // _FIELDS).astype(np.int64)
        is_leaf = lefts == np.arange(len(lefts))
        levels = _levels(lefts, is_leaf, nodes.trees[:, 0])
        counts = [np.count_nonzero(is_leaf[level]) for level, _ in levels]
        return np.arange(len(counts)).repeat(counts)

    @property
    def steps(self) -> int:
        """How many nodes a row visits."""
        depths = np.log2(self._leaves) if self._nodes is None else self._nodes.trees[:, 1]
        return int((depths + 1).sum())

    @cached_property
    def booster(self) -> Any:
        return booster_of(parse_model(self.document), {"nthread": self.threads})

    def __call__(self, matrix: np.ndarray) -> np.ndarray:
        """For each row and output, what XGBoost predicts."""
        if self._nodes is None:  # Vectors, several targets, or a loss of a later XGBoost.
            predicted = self.booster.inplace_predict(matrix, validate_features=False)
            return predicted.reshape(len(matrix), -1)
        matrix, rows = np.require(matrix, np.float32, ["C", "W"]), len(matrix)
        assert matrix.shape[1] == self.width
        scores = np.empty((rows, len(self._starts)), np.float32)
        if (parts := min(self.threads, rows // _ROWS_WORTH_A_THREAD)) > 1:
            with ThreadPoolExecutor(parts) as pool:
                blocks = np.array_split(matrix, parts), np.array_split(scores, parts)
                list(pool.map(self._fill, *blocks))
        else:
            self._fill(matrix, scores)
        return scores

    def _fill(self, matrix: np.ndarray, scores: np.ndarray) -> None:
        places = np.empty(min(_BLOCK_ROWS, len(matrix)), np.uint32)
        codes = np.empty(len(places) * self.width, np.uint32)
        assert self._nodes is not None
        thresholds = self._nodes.fields.view(np.float32)
        _add_leaves(matrix.ravel(), *self._nodes, thresholds, self._starts, codes, places, scores)
        _from_margins(scores, self._link or _IDENTITY)


def refuse_overflow(scores: np.ndarray) -> None:
    if not np.isfinite(scores).all():
        raise InputError(
            "Trainer params: the predictions overflowed. Lower `eta`, or scale the label and the "
            "weights down."
        )


# A run opens its model in each step, and parsing takes as long as training a small one.
@lru_cache(maxsize=2)
def _parsed(document: bytes) -> tuple[int, int | None, np.ndarray, np.ndarray, _Nodes | None]:
    """The attributes of Trees. There are no nodes where XGBoost has to do the scoring."""
    learner = (parsed := parse_model(document))["learner"]
    model, shape = learner["gradient_booster"]["model"], learner["learner_model_param"]
    width, link = int(shape["num_feature"]), _LINKS.get(learner["objective"]["name"])
    leaves = np.array([len(tree["left_children"]) // 2 + 1 for tree in model["trees"]], int)
    sizes = {int(tree["tree_param"]["size_leaf_vector"]) for tree in model["trees"]}
    if link is None or max([*sizes, int(shape["num_target"])]) > 1:
        return width, link, leaves, np.zeros(0), None
    outputs = max(1, int(shape["num_class"]))
    starts = np.array(shape["base_score"].strip("[]").split(","), float)
    starts = np.broadcast_to(starts, outputs).astype(np.float32)
    if link == _LOGISTIC and parsed["version"] >= [3, 2]:
        starts = starts.clip(_LEAST_SHARE, 1 - _LEAST_SHARE)
    _to_margins(starts, link)
    nodes = _nodes_of(model["trees"], model["tree_info"], width, outputs)
    return width, link, leaves, starts, nodes


def scores_of(margins: np.ndarray, objective: str) -> np.ndarray:
    """For each row and output, what a model with these margins predicts."""
    scores = margins.reshape(len(margins), -1).astype(np.float32, order="C")
    _from_margins(scores, _LINKS.get(objective, _IDENTITY))
    return scores


def _nodes_of(
    trees: Sequence[Mapping[str, Any]], outputs: Sequence[int], width: int, count: int
) -> _Nodes:
    def joined(key: str, dtype: type = np.int64) -> np.ndarray:
        return np.concatenate([np.empty(0, dtype), *(tree[key] for tree in trees)])

    sizes = np.array([len(tree["left_children"]) for tree in trees], np.int64)
    roots, numbers = sizes.cumsum() - sizes, np.arange(sizes.sum())
    lefts, rights = joined("left_children"), joined("right_children")
    is_leaf, values = lefts < 0, joined("split_conditions", np.float32)
    features = np.where(is_leaf, 0, joined("split_indices"))
    _require_within(rights[~is_leaf], sizes.repeat(sizes)[~is_leaf])
    if (rights != lefts + 1)[~is_leaf].any():  # XGBoost's own scoring relies on this too.
        raise ValueError("a tree has a right child that does not follow the left")
    _require_within(features, width)
    _require_within(np.array(outputs, np.int64), count)
    lefts = np.where(is_leaf, numbers, lefts + roots.repeat(sizes))
    splitting = joined("categories_nodes") + roots.repeat(
        [len(t["categories_nodes"]) for t in trees]
    )
    _require_within(splitting, len(numbers))
    _require_within(split_categories := joined("categories"), _MOST_CATEGORIES)
    owners, categories = splitting.repeat(joined("categories_sizes")), np.zeros(width, np.int64)
    np.maximum.at(categories, features[owners], split_categories + 1)
    # Leaves and numbers share two rows of flags, for missing going left or right.
    goes_right = (joined("default_left") == 0) & ~is_leaf
    has_set = np.isin(numbers, splitting) & ~is_leaf
    counts = has_set * (_FIRST_CATEGORY_CODE + categories[features])
    shared = _FIRST_CATEGORY_CODE + categories.max(initial=0)
    firsts = np.where(has_set, 2 * shared + counts.cumsum() - counts, shared * goes_right)
    flags = np.zeros(2 * shared + counts.sum(), np.uint8)
    flags[firsts + _MISSING_CODE] = goes_right
    flags[firsts[owners] + _FIRST_CATEGORY_CODE + split_categories] = has_set[owners]
    thresholds = np.where(is_leaf | has_set, np.float32("nan"), values).view(np.uint32)
    fields = np.column_stack([features, firsts, lefts * int(_FIELDS), thresholds])
    table = np.column_stack([roots, _depths(lefts, is_leaf, roots), outputs]).astype(np.int64)
    return _Nodes(fields.astype(np.uint32).ravel(), values, flags, categories, table)


def _require_within(numbers: np.ndarray, end: Any) -> None:
    """The kernel checks no bounds."""
    if ((numbers < 0) | (numbers >= end)).any():
        raise ValueError("a tree refers to what is not there")


def _depths(lefts: np.ndarray, is_leaf: np.ndarray, roots: np.ndarray) -> np.ndarray:
    depths = np.zeros(len(roots), np.int64)
    for depth, (_, owners) in enumerate(_levels(lefts, is_leaf, roots)):
        depths[owners] = depth
    return depths


def _levels(
    lefts: np.ndarray, is_leaf: np.ndarray, roots: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The nodes at each depth, and the tree of each."""
    nodes, owners, unseen = roots, np.arange(len(roots)), len(lefts)
    while len(nodes):
        if (unseen := unseen - len(nodes)) < 0:
            raise ValueError("a tree has a cycle")
        yield nodes, owners
        is_split = ~is_leaf[nodes]
        nodes, owners = (lefts[nodes[is_split], None] + (0, 1)).ravel(), owners[is_split].repeat(2)


@kernel
def _add_leaves(
    cells: np.ndarray,
    fields: np.ndarray,
    leaves: np.ndarray,
    flags: np.ndarray,
    categories: np.ndarray,
    trees: np.ndarray,
    thresholds: np.ndarray,
    starts: np.ndarray,
    codes: np.ndarray,
    places: np.ndarray,
    margins: np.ndarray,
) -> None:
    """Adds the leaves in float32 and in the trees' order, as XGBoost does.

    Flat arrays and unsigned indices spare each step its multiplications and its tests of a sign.
    """
    width = np.uint64(len(categories))
    for first in range(0, len(margins), _BLOCK_ROWS):
        block, sums = cells[first * len(categories) :], margins[first : first + _BLOCK_ROWS]
        rows = np.uint64(len(sums))
        for row in range(rows):
            for output in range(len(starts)):
                sums[row, output] = starts[output]
            for column in range(width):
                value = block[row * width + column]
                is_known = (value >= 0) & (value < np.float32(categories[column]))
                codes[row * width + column] = (
                    _FIRST_CATEGORY_CODE + np.int32(value)
                    if is_known
                    else _MISSING_CODE * (value != value)
                )
        for tree in range(len(trees)):
            root, adds_to = np.uint64(trees[tree, 0]) * _FIELDS, np.uint64(trees[tree, 2])
            for row in range(rows):
                places[row] = _child(root, row * width, fields, thresholds, flags, block, codes)
            for _ in range(trees[tree, 1] - 1):
                for row in range(rows):
                    node = np.uint64(places[row])
                    places[row] = _child(node, row * width, fields, thresholds, flags, block, codes)
            for row in range(rows):
                sums[row, adds_to] += leaves[np.uint64(places[row]) // _FIELDS]


@kernel
def _child(
    node: Any,
    first_cell: Any,
    fields: np.ndarray,
    thresholds: np.ndarray,
    flags: np.ndarray,
    cells: np.ndarray,
    codes: np.ndarray,
) -> Any:
    cell = first_cell + np.uint64(fields[node + _FEATURE])
    by_code = flags[np.uint64(fields[node + _FLAGS]) + np.uint64(codes[cell])]
    goes_right = np.uint64(by_code) | np.uint64(cells[cell] >= thresholds[node + _THRESHOLD])
    return np.uint64(fields[node + _LEFT]) + _FIELDS * goes_right


@kernel
def _to_margins(starts: np.ndarray, link: int) -> None:
    for at in range(len(starts)):
        if link == _LOGISTIC:
            starts[at] = -np.log(np.float32(1) / starts[at] - np.float32(1))
        elif link == _EXPONENTIAL:
            starts[at] = np.log(starts[at])


@kernel
def _from_margins(scores: np.ndarray, link: int) -> None:
    one = np.float32(1)
    for row in range(len(scores) if link != _IDENTITY else 0):
        if link == _LOGISTIC:
            scores[row, 0] = one / (np.exp(np.minimum(-scores[row, 0], np.float32(88.7))) + one)
        elif link == _EXPONENTIAL:
            scores[row, 0] = np.exp(scores[row, 0])
        else:
            largest, total = scores[row, 0], 0.0
            for at in range(scores.shape[1]):
                largest = max(largest, scores[row, at])
            for at in range(scores.shape[1]):
                scores[row, at] = np.exp(scores[row, at] - largest)
                total += scores[row, at]
            for at in range(scores.shape[1]):
                scores[row, at] /= np.float32(total)
