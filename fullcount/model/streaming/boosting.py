"""Boosts by passes over pages: grows each round's trees from the histograms that passes give."""

import json
import pickle
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xgboost

from fullcount.engine import Parallelism
from fullcount.engine.runner import progress_bar
from fullcount.errors import InputError, LedgerError, notify, quote
from fullcount.imports import require_extra
from fullcount.model.options import OBJECTIVES
from fullcount.model.streaming import kernels
from fullcount.model.streaming.pages import Bins, PageBuilder
from fullcount.model.streaming.passes import (
    GrowingTree,
    Pass,
    Round,
    Setup,
    Sums,
    Workers,
    local_workers,
)
from fullcount.model.streaming.splits import Node, Rules, SplitFinder, Tree, node_weight
from fullcount.model.training.boosting import Checkpoint, Forest, Progress, watch_rounds
from fullcount.model.training.memory import room_in
from fullcount.model.training.row_copy import RowCopy

# The time of a later pass, as a share of the root's. It reads every row but sums under half.
_LATER_PASS = 0.8
_SECONDS_BETWEEN_NOTES = 60

_RULES = (
    *("lambda", "alpha", "gamma", "min_child_weight", "max_delta_step"),
    *("max_cat_to_onehot", "max_cat_threshold"),
)
# Seeds the sample of rows. The three samples of columns take the numbers before it.
_ROW_SAMPLE = 3


class _GrownRound(NamedTuple):
    routes: Round
    stored: Sequence[dict[str, Any]]


@dataclass
class Streamer:
    """Grows trees on all the rows behind `train`, of which only a sample was copied."""

    builder: PageBuilder
    train: RowCopy
    params: dict[str, Any]
    parallelism: Parallelism
    watched: xgboost.DMatrix | None
    checkpoint: Checkpoint

    def __post_init__(self) -> None:
        self._start = self.builder.base or _without_trees(self.builder, self.train, self.params)
        self._empty = Forest(self._start)
        self._empty.clear()
        self._growth = _GrowthParams.of(self._empty.booster(self.params), self.params)
        self._grown: list[_GrownRound] = []
        self._history: list[Round] = []
        self._passes = count(1)

    def boost(self, rounds: int, patience: int | None, folder: Path) -> Progress:
        if self._growth.loss == kernels.POISSON and (lowest := self.train.label_range[0]) < 0:
            raise InputError(
                f"Label {quote(self.builder.target.label)} holds {lowest:g}, and "
                "count:poisson needs counts. Correct it, or remove the objective."
            )
        progress, start = Progress(None, patience), self._start_margins()
        for grown in self.checkpoint.read(pickle.loads) or ():
            self._keep(grown, progress)
        if progress.rounds:
            notify(f"Continuing an interrupted training from round {progress.rounds}.")
        if progress.rounds < rounds and not progress.has_stalled:
            setup = Setup(self.builder, self._growth.loss, start, self._growth.subsample)
            with self._workers(setup, folder) as workers:
                self._grow(workers, rounds, progress)
        forest = Forest(self._start)
        for grown in self._grown:
            forest.add_round(grown.stored)
        progress.booster = forest.booster(self.params)
        return progress

    def _workers(self, setup: Setup, folder: Path) -> AbstractContextManager[Workers]:
        shards = self.builder.format.shards_of(self.train)
        size = self.train.all_rows * self.builder.format.row_bytes
        where = "the Dask workers' disks" if self.parallelism.is_dask else "disk"
        notify(f"The pages need {size / 1e6:,.1f} MB of {where}.")
        if not self.parallelism.is_dask:
            return local_workers(setup, shards, folder, self.parallelism)
        require_extra("dask", "Streaming on Dask")
        from fullcount.model.streaming.on_dask import dask_workers

        return dask_workers(setup, shards, self.parallelism)

    def _start_margins(self) -> np.ndarray:
        row, booster = np.zeros((1, self.train.width)), self._empty.booster(self.params)
        return booster.inplace_predict(row, predict_type="margin", validate_features=False).ravel()

    def _grow(self, workers: Workers, rounds: int, progress: Progress) -> None:
        # The scale of a round's sums follows from the margins before the round before it.
        ready = Pass(-1, max(0, progress.rounds - 1), (), (1.0, 1.0))
        with progress_bar("Preparing pages", 1, int):
            initial = workers(ready, self._history)
        margin_range = [initial.lowest, initial.highest]
        estimate = _TimeEstimate(
            rounds, progress.rounds, self._growth.depth, bool(progress.patience)
        )
        weight, labels, bins = self.train.weight, self.train.label_range, self.builder.bins

        def run_pass(trees: Sequence[GrowingTree], scales: tuple[float, float]) -> np.ndarray:
            request = Pass(next(self._passes), progress.rounds, trees, scales)
            sums = self._checked(workers(request, self._history))
            margin_range[:] = sums.lowest, sums.highest
            estimate.count_pass()
            return sums.histograms

        with progress_bar("Growing trees", rounds, lambda: estimate.done, estimate.__str__):
            while progress.rounds < rounds and not progress.has_stalled:
                last = self._history[-1] if self._history else ()
                step = max((float(np.abs(routes.values).max()) for routes in last), default=0)
                margins = margin_range[0] - step, margin_range[1] + step
                scales = kernels.scales_for(self._growth.loss, weight, labels, margins)
                number = self._start.num_boosted_rounds() + progress.rounds
                grower = _RoundGrower(self._growth, bins, self.train.target.outputs, number, scales)
                trees = grower.grow(partial(run_pass, scales=scales), self._most_nodes())
                stored = [tree.stored(bins.is_category) for tree in trees]
                self._keep(_GrownRound([tree.routes() for tree in trees], stored), progress)
                self.checkpoint.write_if_due(lambda: pickle.dumps(self._grown))
                estimate.count_round()

    def _checked(self, sums: Sums) -> Sums:
        if sums.rows != self.train.all_rows:
            raise LedgerError(
                f"A pass read {sums.rows:,} of {self.train.all_rows:,} training rows. Run again."
            )
        return sums

    def _most_nodes(self) -> int:
        """Each thread has a histogram for each node of a pass, and each level its parents'."""
        copies = self.parallelism.worker_count + 2 * self._growth.depth
        size = 16 * int(self.builder.bins.offsets[-1])
        return max(1, room_in(self.parallelism.memory_bytes) // (copies * size))

    def _keep(self, grown: _GrownRound, progress: Progress) -> None:
        self._grown.append(grown)
        self._history.append(grown.routes)
        progress.rounds += 1
        if self.watched is not None:
            self._empty.add_round(grown.stored)
            # XGBoost's threads would go on spinning through the next pass.
            added = self._empty.booster(self.params | {"nthread": 1})
            self._empty.clear()
            watch_rounds(progress, self._start, added, self.watched)


def _without_trees(builder: PageBuilder, train: RowCopy, params: dict[str, Any]) -> xgboost.Booster:
    """An empty model with XGBoost's `base_score`, found from one weighted row for each class."""
    weights = train.class_weights if train.target.classes else np.ones(1)
    columns = builder.feature_set
    rows = xgboost.DMatrix(
        np.zeros((len(weights), columns.width)),
        np.arange(len(weights)),
        weight=weights,
        feature_names=columns.xgboost_names,
        feature_types=columns.xgboost_types,
        enable_categorical=True,
    )
    forest = Forest(xgboost.train(params, rows, 1))
    forest.clear()
    return forest.booster(params)


class _TimeEstimate:
    """Tells the user how long the trees will take, and how far they are."""

    def __init__(self, rounds: int, done: int, depth: int, may_stop: bool) -> None:
        self.done, self._passes = done, 0
        self._rounds, self._first, self._depth, self._may_stop = rounds, done, depth, may_stop
        self._started = self._noted = self._round_started = time.monotonic()
        self._round_seconds = 0.0

    def count_pass(self) -> None:
        self._passes, now = self._passes + 1, time.monotonic()
        if self._passes == 1:
            self._round_seconds = (now - self._started) * (1 + _LATER_PASS * (self._depth - 1))
            rounds = f"{'up to ' * self._may_stop}{self._rounds - self.done:,} rounds"
            notify(f"Expecting {rounds} of {self._depth} passes, in about {self._time_left()}.")
        elif now - self._noted >= _SECONDS_BETWEEN_NOTES:
            self._noted = now
            notify(f"Growing trees: {self}.")

    def count_round(self) -> None:
        self.done, self._round_started = self.done + 1, time.monotonic()
        self._round_seconds = (self._round_started - self._started) / (self.done - self._first)

    def _time_left(self) -> str:
        spent = min(self._round_seconds, time.monotonic() - self._round_started)
        seconds = self._round_seconds * (self._rounds - self.done) - spent
        if seconds < 100:
            return f"{max(1, seconds):.0f} s"
        return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"

    def __str__(self) -> str:
        left = f"{'at most' if self._may_stop else 'about'} {self._time_left()} left"
        return f"{self.done:,} of {self._rounds:,} rounds, {self._passes:,} passes, {left}"


@dataclass(frozen=True)
class _GrowthParams:
    """The parameters of tree growth. `column_shares` are `colsample_by` tree, level and node."""

    loss: int
    rules: Rules
    rate: np.float32
    depth: int
    subsample: float
    column_shares: tuple[np.float32, ...]
    seed: int

    @classmethod
    def of(cls, booster: xgboost.Booster, params: Mapping[str, Any]) -> "_GrowthParams":
        """XGBoost fills in the defaults and resolves the aliases."""
        learner = json.loads(booster.save_config())["learner"]
        config = learner["gradient_booster"]["tree_train_param"]
        loss = OBJECTIVES.index(params["objective"])
        config["max_delta_step"] = kernels.POISSON_STEP * (loss == kernels.POISSON)
        rules: list[Any] = [float(np.float32(config[name])) for name in _RULES]
        return cls(
            loss,
            Rules(*rules),
            np.float32(config["eta"]),
            int(config["max_depth"]),
            float(config["subsample"]),
            tuple(np.float32(config[f"colsample_by{by}"]) for by in ("tree", "level", "node")),
            params["seed"],
        )


class _PendingNode(NamedTuple):
    """A node that needs a pass. Its sibling's histogram is then the parent's minus this one's."""

    output: int
    node: int
    sibling: int = 0
    parent: np.ndarray | None = None


class _RoundGrower:
    """`number` counts the rounds before it, a base model's too."""

    def __init__(
        self,
        params: _GrowthParams,
        bins: Bins,
        outputs: int,
        number: int,
        scales: tuple[float, float],
    ) -> None:
        self._growth, self._number, self._hessian_unit = params, number, 1 / scales[1]
        rules = params.rules._replace(gradient_unit=1 / scales[0], hessian_unit=self._hessian_unit)
        self._finder, self._first_bins = SplitFinder(bins, rules), bins.offsets[1]
        self._trees = [Tree([Node(1)], params.rate) for _ in range(outputs)]
        self._all_features = np.arange(len(bins.counts))

    def grow(
        self, run_pass: Callable[[Sequence[GrowingTree]], np.ndarray], most_nodes: int
    ) -> list[Tree]:
        """A pass takes at most `most_nodes`, the deepest first, which bounds the memory."""
        outputs, grown = range(len(self._trees)), set[int]()
        waiting = [_PendingNode(at, 0) for at in outputs]
        routes = [tree.routes() for tree in self._trees]
        draws = [int(self._random(output, _ROW_SAMPLE).integers(2**62)) for output in outputs]
        while waiting:
            taken, waiting = waiting[-most_nodes:], waiting[:-most_nodes]
            taken.sort(key=lambda entry: entry.output)
            nodes: list[list[int]] = [[] for _ in outputs]
            for entry in taken:
                nodes[entry.output].append(entry.node)
            for output in grown:
                routes[output] = self._trees[output].routes()
            histograms = run_pass(
                [GrowingTree(routes[at], at in grown, nodes[at], draws[at]) for at in outputs]
            )
            for entry, histogram in zip(taken, histograms, strict=True):
                waiting += self._expand(entry, histogram)
            grown = {entry.output for entry in taken}
        return self._trees

    def _expand(self, entry: _PendingNode, histogram: np.ndarray) -> Iterator[_PendingNode]:
        if entry.parent is None:
            gradient, hessian = histogram[: self._first_bins].sum(axis=0).tolist()
            self._trees[entry.output].nodes[0] = self._node(1, (gradient, hessian))
        else:
            yield from self._split(entry.output, entry.sibling, entry.parent - histogram)
        yield from self._split(entry.output, entry.node, histogram)

    def _split(self, output: int, number: int, histogram: np.ndarray) -> Iterator[_PendingNode]:
        nodes = self._trees[output].nodes
        node = nodes[number]
        if not (split := self._finder.best(histogram, node.sums, self._features(output, node))):
            return
        node.split, node.left = split, len(nodes)
        right = node.sums[0] - split.left[0], node.sums[1] - split.left[1]
        nodes += self._node(2 * node.path, split.left), self._node(2 * node.path + 1, right)
        if node.depth + 1 < self._growth.depth:
            is_right = right[1] < split.left[1]
            yield _PendingNode(output, node.left + is_right, node.left + (not is_right), histogram)

    def _node(self, path: int, sums: tuple[int, int]) -> Node:
        return Node(
            path, sums, node_weight(*sums, self._finder.rules), sums[1] * self._hessian_unit
        )

    def _features(self, output: int, node: Node) -> np.ndarray:
        features, places = self._all_features, (0, node.depth, node.path)
        for by, share in enumerate(self._growth.column_shares):
            if share < 1:
                count = max(1, int(share * np.float32(len(features))))
                features = self._random(output, by, places[by]).permutation(features)[:count]
        return features if features is self._all_features else np.sort(features)

    def _random(self, output: int, purpose: int, place: int = 0) -> np.random.Generator:
        return np.random.default_rng([self._growth.seed, self._number, output, purpose, place])
