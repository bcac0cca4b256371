"""Grows one model on spooled rows, by the method that the budget allows."""

import shutil
import sys
from dataclasses import dataclass, replace
from typing import Any

import xgboost

from fullcount.engine import Parallelism, machine
from fullcount.engine.progress import progress_bar
from fullcount.errors import notify
from fullcount.storage.digests import digest_of
from fullcount.training import parameters
from fullcount.training.boosting import Checkpoint, Progress, boost
from fullcount.training.features import FeatureSet
from fullcount.training.job import TreeJob
from fullcount.training.matrices import Matrices
from fullcount.training.schedule import Schedule, Shape, check_disk, choose_schedule
from fullcount.training.spool import Spool
from fullcount.training.windows import boost_windows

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
        self.matrices = Matrices(train, feature_set, job.options, parallelism.worker_count)

    def schedule(self, params: dict[str, Any], method: str | None = None) -> Schedule:
        options = replace(self._job.options, method=method or self._job.options.method)
        has_tensorflow = "tensorflow" in sys.modules
        return choose_schedule(self._shape(params), self._budget, options, has_tensorflow)

    def _shape(self, params: dict[str, Any]) -> Shape:
        train, bins = self._train, self.matrices.bins
        return Shape(
            train.rows,
            train.width,
            train.target.outputs,
            has_missing=any(file.has_missing for file in train.files),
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
        _announce(schedule, train, rounds, self._budget)
        shutil.rmtree(folder / PAGES_FOLDER, ignore_errors=True)
        if schedule.method == "external":
            needed = train.rows * self._shape(params).binned_row_bytes
            check_disk(folder, needed, "XGBoost's pages", ", or set `method: windows`")

        # The two exact methods grow the same trees, so a change of budget between them loses none.
        name = digest_of([schedule.windows, train.rows, rounds, params | {"nthread": 0}])
        checkpoint = Checkpoint(folder / "checkpoint" / f"{name}.ubj")
        progress = checkpoint.load(patience) or Progress(base, patience)
        visits = schedule.visits(rounds)
        watched = matrices.watched(watched_rows, bool(patience)) if watched_rows.rows else None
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


def _announce(schedule: Schedule, train: Spool, rounds: int, budget: int) -> None:
    size = f"{train.rows:,} rows of {train.width} features"
    notify(f"Training {train.target.task} trees on {size}, {schedule.describe(train.rows)}.")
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
