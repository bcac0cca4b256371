"""Grows one model on spooled rows, by the method that the budget allows."""

import shutil
import sys
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import xgboost

from fullcount.engine import Parallelism
from fullcount.engine import parallelism as machine
from fullcount.engine.runner import progress_bar
from fullcount.errors import notify
from fullcount.model.inputs import FeatureSet
from fullcount.model.options import TreeOptions
from fullcount.model.streaming.boosting import Streamer
from fullcount.model.streaming.pages import Bins, Pager
from fullcount.model.training import matrices as parameters
from fullcount.model.training.boosting import Checkpoint, Progress, boost
from fullcount.model.training.job import TreeJob
from fullcount.model.training.matrices import Matrices
from fullcount.model.training.memory import Schedule, Shape, choose_schedule
from fullcount.model.training.spool import Spool
from fullcount.model.training.windows import boost_windows
from fullcount.storage.digests import digest_of
from fullcount.storage.files import check_disk

PAGES_FOLDER = "pages"


@dataclass(frozen=True)
class Grown:
    """`rounds` are those of `booster` that this run grew."""

    booster: xgboost.Booster
    rounds: int
    rows_used: int
    curve: dict[str, list[float]]
    schedule: Schedule


class Growth:
    def __init__(
        self, job: TreeJob, feature_set: FeatureSet, train: Spool, parallelism: Parallelism
    ) -> None:
        self._job, self._train, self._budget = job, train, parallelism.memory_bytes
        self._feature_set, self._parallelism = feature_set, parallelism
        self.matrices = Matrices(train, feature_set, job.options, parallelism.worker_count)

    def schedule(self, params: dict[str, Any], method: str | None = None) -> Schedule:
        if self._train.is_sample:
            return Schedule("streaming")
        options = replace(self._job.options, method=method or self._job.options.method)
        has_tensorflow = "tensorflow" in sys.modules
        chosen = choose_schedule(self._shape(params), self._budget, options, has_tensorflow)
        # The rows were copied because an exact method fitted. Deeper trees do not change that.
        return replace(chosen, method="external") if chosen.method == "streaming" else chosen

    def _shape(self, params: dict[str, Any]) -> Shape:
        train, bins = self._train, self.matrices.bins
        return Shape(
            train.rows,
            train.width,
            train.target.outputs,
            has_missing=bool(train.has_missing.any()),
            widest_bins=int(bins.max()),
            histogram_bytes=parameters.histogram_bytes(params, int(bins.sum())),
        )

    def run(
        self,
        params: dict[str, Any],
        rounds: int,
        patience: int | None,
        watched_rows: Spool,
        base: xgboost.Booster | None,
    ) -> Grown:
        """The learning curve is that of `watched_rows`, and `patience` stops by it."""
        train, matrices, folder = self._train, self.matrices, self._job.work_dir
        schedule = self.schedule(params)
        _announce(schedule, train, rounds, self._budget, self._job.options)
        shutil.rmtree(folder / PAGES_FOLDER, ignore_errors=True)
        if schedule.method == "external":
            needed = train.rows * self._shape(params).binned_row_bytes
            check_disk(folder, needed, "XGBoost's pages", ", or set `method: streaming`")

        # The two exact methods grow the same trees, so a change of budget between them loses none.
        sizes = [schedule.windows, train.is_sample, train.all_rows, rounds]
        checkpoint = Checkpoint(folder / "checkpoint" / digest_of([sizes, params | {"nthread": 0}]))
        watched = matrices.watched(watched_rows, bool(patience)) if watched_rows.rows else None
        if train.is_sample:
            pager = self._pager(base)
            streamer = Streamer(pager, train, params, self._parallelism, watched, checkpoint)
            progress = streamer.boost(rounds, patience, folder / "streamed" / str(train.all_rows))
            kept = progress.kept_rounds
            return Grown(progress.kept_trees(), kept, train.all_rows, progress.curve, schedule)
        resumed = checkpoint.read(partial(Progress.decode, patience=patience))
        progress, visits = resumed or Progress(base, patience), schedule.visits(rounds)
        with progress_bar("Growing trees", visits[-1][1], lambda: progress.rounds):
            if schedule.windows > 1:
                boost_windows(progress, params, visits, train, matrices, watched, checkpoint)
            elif schedule.method == "external":
                pages = matrices.external(schedule.page_bytes, folder / PAGES_FOLDER)
                boost(progress, params, rounds, pages, watched, checkpoint)
            else:
                boost(progress, params, rounds, matrices.window(0, 1), watched, checkpoint)
        kept = progress.kept_rounds
        visited = min(schedule.windows, 1 + sum(end < kept for _, end in visits))
        rows_used = sum(train.window_rows(window, schedule.windows) for window in range(visited))
        if rows_used < train.rows:
            seen = f"{rows_used:,} of the {train.rows:,} training rows"
            notify(f"Early stopping kept {kept} rounds, which saw {seen}.")
        return Grown(progress.kept_trees(), kept, rows_used, progress.curve, schedule)

    def _pager(self, base: xgboost.Booster | None) -> Pager:
        train, is_category = self._train, np.array(self._feature_set.xgboost_types) == "c"
        bins = Bins.of(self.matrices.cuts, is_category, train.has_missing)
        return Pager(self._feature_set, self._job.options, train.target, train.unit, bins, base)


def _announce(
    schedule: Schedule, train: Spool, rounds: int, budget: int, options: TreeOptions
) -> None:
    size = f"{train.all_rows:,} rows of {train.width} features"
    notify(f"Training {train.target.task} trees on {size}, {schedule.describe(train.rows)}.")
    if schedule.windows > 1 and options.method == "auto" and not options.window_rows:
        notify(f"Each tree sees only one window, because of {options.streaming_problems()[0]}.")
    if schedule.windows > rounds:
        notify(
            f"Growing {schedule.windows} rounds, not {rounds}: each window needs one for "
            "every row to be used. More memory means fewer windows."
        )
    if (held := machine.resident_memory()) > budget:
        notify(
            f"The loaded libraries hold {held / 1e9:.1f} GB, so training cannot keep to a budget "
            f"of {budget / 1e9:.1f} GB."
        )
