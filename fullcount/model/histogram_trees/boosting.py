"""Boosts by passes over pages: measures each round's gradients, grows its trees, and watches."""

import math
import pickle
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xgboost

from fullcount.engine import Parallelism
from fullcount.engine import parallelism as machine
from fullcount.engine.progress import progress_bar
from fullcount.errors import InputError, LedgerError, notify, quote
from fullcount.imports import require_extra
from fullcount.model.histogram_trees import histograms, losses
from fullcount.model.histogram_trees.counters import copies_for
from fullcount.model.histogram_trees.curve import Replay, Watch
from fullcount.model.histogram_trees.estimate import TimeEstimate
from fullcount.model.histogram_trees.growth import GrowthParams, TreeGrower
from fullcount.model.histogram_trees.pages import PageBuilder
from fullcount.model.histogram_trees.passes import (
    Pass,
    Routes,
    Setup,
    Task,
    Workers,
    local_workers,
)
from fullcount.model.histogram_trees.splits import Rules
from fullcount.model.options import MOST_BINS, OBJECTIVES
from fullcount.model.training.boosting import Checkpoint, Forest, Progress
from fullcount.model.training.matrices import directions_of, tree_config
from fullcount.model.training.memory import require_room_for_trees
from fullcount.model.training.row_copy import RowCopy, Rows

_RULES = (
    *("lambda", "alpha", "gamma", "min_child_weight", "max_delta_step"),
    *("max_cat_to_onehot", "max_cat_threshold"),
    *("colsample_bytree", "colsample_bylevel", "colsample_bynode"),
)
# For each code of a slot: two wide sums, or the narrow and wide ones of `Counters`.
_HISTOGRAM_BYTES, _COUNTER_BYTES = 16, 24
# For each output of a watched row: its margin and node, and XGBoost's copies of the margin.
_WATCHED_BYTES = 28


class _GrownRound(NamedTuple):
    """`has_gaps` says which features had a missing value, as far as this round saw.

    The `stored` trees are pickled, since a tree's many small arrays would take twice the memory.
    """

    routes: Routes
    stored: bytes
    has_gaps: np.ndarray


@dataclass
class Booster:
    """Grows trees on all the rows behind `train`, of which only a sample was copied.

    Attributes:
        room: The bytes that histograms and pages may take in memory.
        method: As in TreeOptions. With "auto", pages stay in memory as far as they fit.
        watched: The rows of the learning curve.
    """

    builder: PageBuilder
    train: RowCopy
    params: dict[str, Any]
    parallelism: Parallelism
    room: int
    method: str
    watched: Rows | None

    def __post_init__(self) -> None:
        self._check_labels()
        base = self.builder.base and Forest(self.builder.base).booster(self.params)
        self._start = base or _without_trees(self.builder, self.train, self.params)
        empty = Forest(self._start)
        empty.clear()
        booster = empty.booster(self.params)
        self._growth = _growth_params(booster, self.params)
        row = np.zeros((1, self.train.width))
        start = booster.inplace_predict(row, predict_type="margin", validate_features=False)
        self._start_margins = start.reshape(-1, 1)
        self._grown: list[_GrownRound] = []
        self._plan_memory()

    def _plan_memory(self) -> None:
        """Histograms may take half of the room. With less, a level takes several passes."""
        depth, outputs = self._growth.depth, self.train.target.outputs
        copies = copies_for(self.builder.bins.words, self.parallelism.worker_count)
        codes = self.builder.bins.bytes * MOST_BINS
        slot_bytes = codes * (copies * _COUNTER_BYTES + depth * _HISTOGRAM_BYTES)
        level = outputs << max(0, depth - 2)
        level_bytes = level * codes * (copies * _COUNTER_BYTES + 2 * _HISTOGRAM_BYTES)
        watched_bytes = _WATCHED_BYTES * outputs * len(self.watched.labels) if self.watched else 0
        room = max(self.room - watched_bytes, self.room // 2)
        fits = level_bytes <= room // 2
        self._most_slots = level if fits else max(1, room // 2 // slot_bytes)
        left = room - (level_bytes if fits else room // 2)
        self._page_room = {"auto": left, "memory": math.inf}.get(self.method, 0)

    @property
    def page_bytes(self) -> int:
        return self.train.all_rows * self.builder.format.row_bytes

    @property
    def is_in_memory(self) -> bool:
        return self.page_bytes <= self._page_room

    @property
    def is_on_dask(self) -> bool:
        return self.parallelism.is_dask and not self.is_in_memory

    @property
    def has_gaps(self) -> np.ndarray:
        return np.any([grown.has_gaps for grown in self._grown], axis=0)

    @property
    def replay(self) -> Replay:
        rounds = [grown.routes for grown in self._grown]
        return Replay(self.builder, self._start_margins, self.params, rounds)

    def boost(
        self, rounds: int, patience: int | None, checkpoint: Checkpoint, folder: Path
    ) -> tuple[Forest, Progress]:
        """The model up to the round that is kept."""
        progress = self._grow(rounds, patience, checkpoint, folder)
        machine.resident_memory(self.room)  # Returns the pages and histograms to the system.
        forest = Forest(self._start)
        for grown in self._grown[: progress.kept_rounds]:
            forest.add_round(pickle.loads(grown.stored))
        return forest, progress

    def _grow(
        self, rounds: int, patience: int | None, checkpoint: Checkpoint, folder: Path
    ) -> Progress:
        progress, watched = Progress(None, patience), self.watched
        watch = watched and Watch(watched, self.builder, self._start_margins, self.params)

        def keep(grown: _GrownRound) -> None:
            self._grown.append(grown)
            progress.rounds += 1
            if watch:
                progress.note(watch(grown.routes))

        for grown in checkpoint.read(pickle.loads) or ():
            keep(grown)
        if progress.rounds:
            notify(f"Continuing an interrupted training from round {progress.rounds}.")
        if progress.rounds < rounds and not progress.has_stalled:
            threads = self.parallelism.worker_count
            with self._workers(folder) as workers, ThreadPoolExecutor(threads) as pool:
                shape = self.builder.bins, self.train.target.outputs, self._most_slots
                grower = TreeGrower(self._growth, *shape, threads, pool)
                grow = _RoundGrower(workers, grower, self.train.all_rows)
                first = self._start.num_boosted_rounds()
                estimate = TimeEstimate(rounds, progress.rounds, bool(patience))
                with progress_bar("Growing trees", rounds, lambda: estimate.done, estimate.__str__):
                    while progress.rounds < rounds and not progress.has_stalled:
                        keep(grow(first, [grown.routes for grown in self._grown]))
                        checkpoint.write_if_due(lambda: pickle.dumps(self._grown))
                        self._require_room(progress, rounds)
                        estimate.count_round()
        return progress

    def _require_room(self, progress: Progress, rounds: int) -> None:
        """A model that stops early is taken to improve for at least twice its patience."""
        patience, nodes = progress.patience, [len(grown.routes.lefts) for grown in self._grown]
        least = max(progress.kept_rounds, 2 * patience) + patience if patience else rounds
        outputs, budget = self.train.target.outputs, self.parallelism.memory_bytes
        require_room_for_trees(nodes, outputs, min(least, rounds), rounds, budget)

    def _check_labels(self) -> None:
        needs = {losses.POISSON: "counts", losses.TWEEDIE: "amounts that are not negative"}
        if (kind := losses.loss_of(self.params).kind) in needs and (
            lowest := self.train.label_range[0]
        ) < 0:
            raise InputError(
                f"Label {quote(self.builder.target.label)} holds {lowest:g}, and "
                f"{OBJECTIVES[kind]} needs {needs[kind]}. Correct it, or remove the objective."
            )

    def _workers(self, folder: Path) -> AbstractContextManager[Workers]:
        growth, shards = self._growth, self.builder.format.shards_of(self.train)
        fixed = growth.loss, self._start_margins, growth.subsample, self._most_slots
        setup = Setup(self.builder, *fixed)
        if not self.is_in_memory:
            where = "the Dask workers' disks" if self.is_on_dask else "disk"
            notify(f"The pages need {self.page_bytes / 1e6:,.1f} MB of {where}.")
        if not self.is_on_dask:
            return local_workers(setup, shards, folder, self.parallelism, self._page_room)
        require_extra("dask", "Training on Dask")
        from fullcount.model.histogram_trees.on_dask import dask_workers

        return dask_workers(setup, shards, self.parallelism)


class _RoundGrower:
    """Runs the passes of one round after another, and checks that each reads all `rows`."""

    def __init__(self, workers: Workers, grower: TreeGrower, rows: int) -> None:
        self._workers, self._grower, self._rows, self._passes = workers, grower, rows, count()

    def __call__(self, base_rounds: int, history: Sequence[Routes]) -> _GrownRound:
        run_pass, grower = partial(self._run_pass, history), self._grower
        exponents = run_pass(None, False, None)
        if exponents[..., -1].any():
            raise InputError(
                f"Trainer params: the gradients overflowed in round {len(history) + 1}. Lower "
                "`eta`, or scale the label and the weights down."
            )
        scales = histograms.scales_for(exponents, self._rows * len(grower.bins.counts))
        trees = grower.grow(base_rounds + len(history), scales, run_pass)
        stored = pickle.dumps([*trees.stored()])
        return _GrownRound(trees.routes(), stored, grower.bins.has_gaps(grower.has_code))

    def _run_pass(
        self, history: Sequence[Routes], routes: Routes | None, has_grown: bool, task: Task
    ) -> np.ndarray:
        request = Pass(next(self._passes), len(history), routes, has_grown, task)
        sums = self._workers(request, history, self._grower.histograms)
        if sums.rows != self._rows:
            raise LedgerError(
                f"A pass read {sums.rows:,} of {self._rows:,} training rows. Run again."
            )
        return sums.values


def _without_trees(builder: PageBuilder, train: RowCopy, params: dict[str, Any]) -> xgboost.Booster:
    """An empty model with XGBoost's `base_score`, found from a few rows that stand for all."""
    labels: np.ndarray = np.zeros(1)
    weights = np.ones(1)
    if train.target.classes:
        labels, weights = np.arange(len(train.target.classes)), train.class_weights
    elif (loss := losses.loss_of(params)).fits_quantiles:
        _, labels, weights = train.loaded()
        ranks = np.cumsum(weights[order := np.argsort(labels)], dtype=float)
        labels, weights = (
            labels[order[[ranks.searchsorted(loss.parameter * ranks[-1])]]],
            np.ones(1),
        )
    columns = builder.feature_set
    rows = xgboost.DMatrix(
        np.zeros((len(labels), columns.width)),
        labels,
        weight=weights,
        feature_names=columns.xgboost_names,
        feature_types=columns.xgboost_types,
        enable_categorical=True,
    )
    forest = Forest(xgboost.train(params, rows, 1))
    forest.clear()
    return forest.booster(params)


def _growth_params(booster: xgboost.Booster, params: Mapping[str, Any]) -> GrowthParams:
    """XGBoost fills in the defaults, and resolves the aliases and the features' names."""
    config, loss, directions = tree_config(booster), losses.loss_of(params), directions_of(booster)
    is_poisson = loss.kind == losses.POISSON
    config["max_delta_step"] = (
        losses.POISSON_STEP if is_poisson else params.get("max_delta_step", 0)
    )
    values: list[Any] = [float(np.float32(config[name])) for name in _RULES]
    return GrowthParams(
        loss,
        Rules(*values)._replace(is_constrained=bool(directions.any())),
        directions,
        np.float32(config["eta"]),
        int(config["max_depth"]),
        float(config["subsample"]),
        params["seed"],
    )
