"""Grows one round's trees, one for each output, and stores them as XGBoost does."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np

from fullcount.model.histogram_trees import histograms
from fullcount.model.histogram_trees.bins import Bins
from fullcount.model.histogram_trees.losses import Loss
from fullcount.model.histogram_trees.passes import (
    HistogramTask,
    ResidualTask,
    Routes,
    Slots,
    Task,
    in_parts,
)
from fullcount.model.histogram_trees.splits import Nodes, Rules, SplitFinder, describe_children
from fullcount.model.options import MOST_BINS
from fullcount.model.xgboost_format import packed_tree

_NO_PARENT = 2**31 - 1
# A node that waits for a pass. Its sibling's histogram is the one at `parent`, less its own.
_PENDING = np.dtype([("node", np.int64), ("sibling", np.int64), ("parent", np.int64)])

# Runs a pass, in which rows first descend by the routes if they have changed.
RunPass = Callable[[Routes, bool, Task], np.ndarray]


@dataclass(frozen=True)
class GrowthParams:
    """`directions` has each feature's monotone constraint."""

    loss: Loss
    rules: Rules
    directions: np.ndarray
    rate: np.float32
    depth: int
    subsample: float
    seed: int


class TreeGrower:
    """What lasts from round to round. A pass fills at most `most_slots` of the `histograms`."""

    def __init__(
        self,
        params: GrowthParams,
        bins: Bins,
        outputs: int,
        most_slots: int,
        threads: int,
        pool: Executor,
    ) -> None:
        self.params, self.bins, self.outputs, self.most_slots = params, bins, outputs, most_slots
        self._finders = [SplitFinder(bins, params.rules, params.directions) for _ in range(threads)]
        self._pool = pool
        places = min(most_slots * params.depth, outputs << params.depth - 1)
        self.histograms = np.empty((places, bins.bytes, 2 * MOST_BINS), np.int64)
        # By byte and code, whether some training row has it.
        self.has_code = np.zeros((bins.bytes, MOST_BINS), bool)

    def grow(self, number: int, scales: np.ndarray, run_pass: RunPass) -> "Round":
        """`number` counts the rounds before this one. The deepest nodes go first."""
        random = np.random.default_rng([self.params.seed, number])
        draws, seeds = random.integers(2**62, size=(2, self.outputs))
        trees, free = (
            Round(self.params, self.bins, 1 / scales),
            [*range(len(self.histograms))][::-1],
        )
        waiting = np.array([(root, -1, -1) for root in range(self.outputs)], _PENDING)
        has_grown = False
        while len(waiting):
            waiting, taken = waiting[: -self.most_slots], waiting[-self.most_slots :]
            places = np.array([free.pop() for _ in taken])
            task = HistogramTask(trees.slots(taken["node"], draws), scales, places)
            run_pass(trees.routes(), has_grown, task)
            is_child = taken["parent"] >= 0
            self._sum_roots(trees, taken["node"][~is_child], places[~is_child])
            numbers = np.concatenate([taken["node"], taken["sibling"][is_child]])
            held = np.concatenate([places, taken["parent"][is_child]])
            siblings = np.concatenate([np.full(len(places), -1), places[is_child]])
            is_split = self._split(trees, numbers, np.column_stack([held, siblings]), seeds)
            goes_on = is_split & (trees.nodes["depth"][numbers] + 1 < self.params.depth)
            free += held[~goes_on].tolist()
            waiting = np.append(waiting, trees.pending(numbers[goes_on], held[goes_on]))
            has_grown = bool(is_split.any())
        if self.params.loss.fits_quantiles:
            self._fit_quantiles(trees, draws, scales[0, 1], has_grown, run_pass)
        return trees

    def _sum_roots(self, trees: "Round", roots: np.ndarray, places: np.ndarray) -> None:
        for root, place in zip(roots, places, strict=True):
            sums = self.histograms[place].reshape(-1, MOST_BINS, 2)
            trees.nodes["gradient"][root], trees.nodes["hessian"][root] = sums[0].sum(axis=0)
            self._finders[0].weigh(trees.nodes[root : root + 1], trees.units)
            self.has_code |= sums[..., 1] > 0

    def _split(
        self, trees: "Round", numbers: np.ndarray, places: np.ndarray, seeds: np.ndarray
    ) -> np.ndarray:
        """Splits those of the nodes that gain from it, and says which did."""
        order = numbers.argsort()  # Siblings take different times, so a thread gets whole pairs.

        def search(thread: int, part: range) -> None:
            at = order[part.start : part.stop]
            given = self.histograms, places[at], numbers[at], trees.table, trees.units, seeds
            self._finders[thread].split(*given)

        in_parts(search, len(numbers), len(self._finders), self._pool)
        parents = numbers[is_split := trees.nodes["gain"][numbers] > 0]
        self._finders[0].weigh(children := trees.add_children(parents), trees.units)
        if self.params.rules.is_constrained:
            directions = self.params.directions[trees.nodes["feature"][parents]]
            _narrow_bounds(children.reshape(-1, 2), directions)
        return is_split

    def _fit_quantiles(
        self, trees: "Round", draws: np.ndarray, scale: float, has_grown: bool, run_pass: RunPass
    ) -> None:
        """Finds each leaf's quantile exactly, a byte of its bits in each pass."""
        leaves, routes = np.flatnonzero(trees.nodes["gain"] == 0), trees.routes()
        slots, (prefixes, below) = trees.slots(leaves, draws), np.zeros((2, len(leaves)), np.int64)
        for shift in 24, 16, 8, 0:
            counts = run_pass(routes, has_grown, ResidualTask(slots, scale, prefixes, shift))
            ranks, has_grown = below[:, None] + counts.cumsum(axis=1), False
            if shift == 24:
                wanted = np.ceil(self.params.loss.parameter * ranks[:, -1]).astype(np.int64)
                wanted, is_empty = wanted.clip(1, ranks[:, -1]), ranks[:, -1] == 0
            chosen = np.arange(len(leaves)), (ranks >= wanted[:, None]).argmax(axis=1)
            prefixes, below = prefixes << 8 | chosen[1], ranks[chosen] - counts[chosen]
        trees.nodes["weight"][leaves] = np.where(is_empty, 0, histograms.residuals_of(prefixes))
        if self.params.rules.is_constrained:
            _constrain_again(trees.nodes, self.params.directions)


def _narrow_bounds(children: np.ndarray, directions: np.ndarray) -> None:
    """Keeps each pair of children, and all below them, on their own sides of their middle."""
    middles = children["weight"].sum(axis=1, keepdims=True) / np.float32(2)
    is_upper = directions[:, None] * (-1, 1)
    children["lowest"] = np.where(is_upper > 0, middles, children["lowest"])
    children["highest"] = np.where(is_upper < 0, middles, children["highest"])


def _constrain_again(nodes: np.ndarray, directions: np.ndarray) -> None:
    """Applies the monotone constraints to leaves that have been given new weights."""
    is_split = nodes["gain"] > 0
    depths = range(nodes["depth"].max())
    levels = [np.flatnonzero(is_split & (nodes["depth"] == depth)) for depth in depths]
    pairs = [nodes["left"][level, None] + (0, 1) for level in levels]
    for level, pair in zip(levels[::-1], pairs[::-1], strict=True):
        masses = nodes["hessian"][pair].astype(float)
        nodes["weight"][level] = np.average(nodes["weight"][pair], axis=1, weights=masses)
    for level, pair in zip(levels, pairs, strict=True):
        children = nodes[pair]
        for name in "lowest", "highest":
            children[name] = nodes[name][level, None]
        children["weight"] = children["weight"].clip(children["lowest"], children["highest"])
        _narrow_bounds(children, directions[nodes["feature"][level]])
        children["weight"] = children["weight"].clip(children["lowest"], children["highest"])
        nodes[pair] = children


class Round:
    """A round's trees, as one table of nodes that starts with their roots.

    Attributes:
        units: By output, the value of 1 in a sum of gradients and of hessians.
    """

    def __init__(self, params: GrowthParams, bins: Bins, units: np.ndarray) -> None:
        self._params, self._bins, self.units = params, bins, units
        self.table = Nodes.empty(len(units))
        self.nodes["output"] = self.nodes["left"] = range(len(units))
        self.nodes[["path", "lowest", "highest"]] = 1, -np.inf, np.inf

    @property
    def nodes(self) -> np.ndarray:
        return self.table.fields

    def add_children(self, parents: np.ndarray) -> np.ndarray:
        """Appends a pair of nodes for each parent, and returns them."""
        earlier, count = self.table, len(self.nodes)
        self.table = Nodes.empty(count + 2 * len(parents))
        for array, values in zip(self.table, earlier, strict=True):
            array[:count] = values
        describe_children(self.nodes, parents)
        return self.nodes[count:]

    def pending(self, parents: np.ndarray, places: np.ndarray) -> np.ndarray:
        """The lighter child of each parent, whose histogram is at its place."""
        lefts, hessians = self.nodes["left"][parents], self.nodes["hessian"]
        is_right, entries = hessians[lefts + 1] < hessians[lefts], np.empty(len(parents), _PENDING)
        entries["node"], entries["sibling"] = lefts + is_right, lefts + ~is_right
        entries["parent"] = places
        return entries

    def slots(self, numbers: np.ndarray, draws: np.ndarray) -> Slots:
        by_node = np.full(len(self.nodes), -1, np.int32)
        by_node[numbers] = np.arange(len(numbers))
        outputs = set(self.nodes["output"][numbers].tolist())
        return Slots(by_node, len(numbers), {output: int(draws[output]) for output in outputs})

    def routes(self) -> Routes:
        return Routes(
            self.nodes["left"].astype(np.uint32),
            self._bins.layout.columns[self.nodes["feature"]].astype(np.uint32),
            self.table.right_codes.copy(),
            self.nodes["weight"] * self._params.rate,
            int(self.nodes["depth"].max()),
        )

    def stored(self) -> Iterator[dict[str, Any]]:
        """Each tree in XGBoost's JSON, with the nodes level by level, and no `id`."""
        order = np.lexsort((self.nodes["path"], self.nodes["output"]))
        sizes = np.bincount(self.nodes["output"])
        return map(self._stored_tree, np.split(order, sizes.cumsum()[:-1]))

    def _stored_tree(self, numbers: np.ndarray) -> dict[str, Any]:
        nodes, bins = self.nodes[numbers], self._bins
        paths, features, is_split = nodes["path"], nodes["feature"], nodes["gain"] > 0
        weights = np.where(is_split, nodes["weight"], nodes["weight"] * self._params.rate)
        lefts, has_set = paths.searchsorted(2 * paths), is_split & bins.is_category[features]
        thresholds = np.where(has_set, 0, bins.ends[features, nodes["bin"]])
        sets = self.table.right_bins[numbers[has_set]]
        sizes = sets.sum(axis=1, dtype=np.int64)
        counts = {"num_deleted": 0, "num_feature": len(bins.counts), "num_nodes": len(nodes)}
        arrays = {
            "parents": np.where(paths > 1, paths.searchsorted(paths // 2), _NO_PARENT),
            "left_children": np.where(is_split, lefts, -1),
            "right_children": np.where(is_split, lefts + 1, -1),
            "base_weights": weights,
            "sum_hessian": nodes["hessian"] * self.units[nodes["output"], 1],
            "loss_changes": nodes["gain"],
            "split_indices": features,
            "split_conditions": np.where(is_split, thresholds, weights),
            "default_left": nodes["is_missing_left"],
            "split_type": has_set,
            "categories": sets.nonzero()[1],
            "categories_nodes": np.flatnonzero(has_set),
            "categories_segments": sizes.cumsum() - sizes,
            "categories_sizes": sizes,
        }
        shape = {key: str(n) for key, n in (counts | {"size_leaf_vector": 1}).items()}
        return packed_tree({"tree_param": shape, **arrays})
