"""Boosts by passes over pages: the rounds, their learning curve, and checkpoints."""

import pickle
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xgboost

from fullcount.engine import Parallelism
from fullcount.engine.progress import progress_bar
from fullcount.errors import InputError, LedgerError, notify, quote
from fullcount.training.boosting import Checkpoint, Progress, watch_rounds
from fullcount.training.forest import Forest
from fullcount.training.schedule import room_in
from fullcount.training.spool import Spool
from fullcount.training.streaming import gradients
from fullcount.training.streaming.crews import Crew, local_crew
from fullcount.training.streaming.pace import Pace
from fullcount.training.streaming.pages import Pager
from fullcount.training.streaming.passes import Pass, Round, Setup, Sums, Wanted
from fullcount.training.streaming.rounds import Growing, RoundGrower


class _GrownRound(NamedTuple):
    routes: Round
    stored: Sequence[dict[str, Any]]


@dataclass
class Streamer:
    """Grows trees on all the rows behind `train`, of which only a sample is spooled."""

    pager: Pager
    train: Spool
    params: dict[str, Any]
    parallelism: Parallelism
    watched: xgboost.DMatrix | None
    checkpoint: Checkpoint

    def __post_init__(self) -> None:
        self._start = self.pager.base or _without_trees(self.pager, self.train, self.params)
        self._empty = Forest(self._start)
        self._empty.clear()
        self._growing = Growing.of(self._empty.booster(self.params), self.params)
        self._grown: list[_GrownRound] = []
        self._history: list[Round] = []
        self._passes = count(1)

    def boost(self, rounds: int, patience: int | None, folder: Path) -> Progress:
        if self._growing.loss == gradients.POISSON and self.train.label_range[0] < 0:
            raise InputError(
                f"Label {quote(self.pager.target.label)} holds {self.train.label_range[0]:g}, and "
                "count:poisson needs counts. Correct it, or remove the objective."
            )
        progress, start = Progress(None, patience), self._start_margins()
        for grown in self.checkpoint.read(pickle.loads) or ():
            self._keep(grown, progress)
        if progress.rounds:
            notify("Continuing an interrupted training from round %d.", progress.rounds)
        if progress.rounds < rounds and not progress.has_stalled:
            setup = Setup(self.pager, self._growing.loss, start, self._growing.subsample)
            with self._crew(setup, folder) as crew:
                self._grow(crew, rounds, progress)
        forest = Forest(self._start)
        for grown in self._grown:
            forest.add_round(grown.stored)
        progress.booster = forest.booster(self.params)
        return progress

    def _crew(self, setup: Setup, folder: Path) -> AbstractContextManager[Crew]:
        shards = self.pager.format.shards_of(self.train)
        size = self.train.all_rows * self.pager.format.row_bytes
        where = "the Dask workers' disks" if self.parallelism.is_dask else "disk"
        notify(f"The pages need {size / 1e6:,.1f} MB of {where}.")
        if not self.parallelism.is_dask:
            return local_crew(setup, shards, folder, self.parallelism)
        from fullcount.training.streaming.on_dask import dask_crew

        return dask_crew(setup, shards, self.parallelism)

    def _start_margins(self) -> np.ndarray:
        row, booster = np.zeros((1, self.train.width)), self._empty.booster(self.params)
        return booster.inplace_predict(row, predict_type="margin", validate_features=False).ravel()

    def _grow(self, crew: Crew, rounds: int, progress: Progress) -> None:
        # The scale of a round's sums follows from the margins before the round before it.
        ready = Pass(-1, max(0, progress.rounds - 1), (), (1.0, 1.0))
        with progress_bar("Preparing pages", 1, int):
            found = crew(ready, self._history)
        known = [found.lowest, found.highest]
        pace = Pace(rounds, progress.rounds, self._growing.depth, bool(progress.patience))
        weight, labels, bins = self.train.weight, self.train.label_range, self.pager.bins

        def run_pass(wanted: Sequence[Wanted], scales: tuple[float, float]) -> np.ndarray:
            request = Pass(next(self._passes), progress.rounds, wanted, scales)
            sums = self._checked(crew(request, self._history))
            known[:] = sums.lowest, sums.highest
            pace.count_pass()
            return sums.histograms

        with progress_bar("Growing trees", rounds, lambda: pace.done, pace.__str__):
            while progress.rounds < rounds and not progress.has_stalled:
                last = self._history[-1] if self._history else ()
                step = max((float(np.abs(own.values).max()) for own in last), default=0)
                margins = known[0] - step, known[1] + step
                scales = gradients.scales_for(self._growing.loss, weight, labels, margins)
                number = self._start.num_boosted_rounds() + progress.rounds
                grower = RoundGrower(self._growing, bins, self.train.target.outputs, number, scales)
                trees = grower.grow(partial(run_pass, scales=scales), self._most_nodes())
                stored = [tree.stored(bins.is_category) for tree in trees]
                self._keep(_GrownRound([tree.routes() for tree in trees], stored), progress)
                self.checkpoint.write_if_due(lambda: pickle.dumps(self._grown))
                pace.count_round()

    def _checked(self, sums: Sums) -> Sums:
        if sums.rows != self.train.all_rows:
            raise LedgerError(
                f"A pass read {sums.rows:,} of {self.train.all_rows:,} training rows. Run again."
            )
        return sums

    def _most_nodes(self) -> int:
        """Each thread has a histogram for each node of a pass, and each level its parents'."""
        copies = self.parallelism.worker_count + 2 * self._growing.depth
        size = 16 * int(self.pager.bins.offsets[-1])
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


def _without_trees(pager: Pager, train: Spool, params: dict[str, Any]) -> xgboost.Booster:
    """From a row for each class with all its weight, XGBoost finds the margins to start from."""
    weights = train.class_weights if train.target.classes else np.ones(1)
    columns = pager.feature_set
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
