"""Grows one model with given parameters, by the method that the memory budget allows."""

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
from fullcount.model.streaming.boosting import Streamer
from fullcount.model.streaming.pages import Bins, PageBuilder
from fullcount.model.training.boosting import Checkpoint, Progress, boost
from fullcount.model.training.job import TreeJob
from fullcount.model.training.matrices import Matrices, histogram_bytes
from fullcount.model.training.memory import Method, Shape, choose_method, over_budget, tuning_stride
from fullcount.model.training.row_copy import RowCopy
from fullcount.storage.digests import digest_of
from fullcount.storage.files import check_disk

PAGES_FOLDER = "pages"


@dataclass(frozen=True)
class GrownModel:
    """`rounds` counts the rounds that this run added to `booster`."""

    booster: xgboost.Booster
    rounds: int
    rows_used: int
    curve: dict[str, list[float]]
    method: str


class Grower:
    def __init__(
        self, job: TreeJob, feature_set: FeatureSet, train: RowCopy, parallelism: Parallelism
    ) -> None:
        self._job, self._train, self._budget = job, train, parallelism.memory_bytes
        self._feature_set, self._parallelism = feature_set, parallelism
        self.matrices = Matrices(train, feature_set, job.options, parallelism.worker_count)

    def run(
        self,
        params: dict[str, Any],
        rounds: int,
        patience: int | None,
        watched_rows: RowCopy,
        base: xgboost.Booster | None,
    ) -> GrownModel:
        """The learning curve is that of `watched_rows`, and `patience` stops by it."""
        train, matrices, folder = self._train, self.matrices, self._job.work_dir
        method = self._method(params)
        _announce(method, train, self._budget)
        shutil.rmtree(folder / PAGES_FOLDER, ignore_errors=True)
        if method.name == "external":
            needed = train.rows * self._shape(params).binned_row_bytes
            check_disk(folder, needed, "XGBoost's pages", ", or set `method: streaming`")

        # "memory" and "external" grow the same trees, and so share their checkpoints.
        sizes = [train.is_sample, train.all_rows, rounds]
        checkpoint = Checkpoint(folder / "checkpoint" / digest_of([sizes, params | {"nthread": 0}]))
        watched = matrices.watched(watched_rows, bool(patience)) if watched_rows.rows else None
        if train.is_sample:
            builder = self._builder(base)
            streamer = Streamer(builder, train, params, self._parallelism, watched, checkpoint)
            progress = streamer.boost(rounds, patience, folder / "streamed" / str(train.all_rows))
        else:
            resumed = checkpoint.read(partial(Progress.decode, patience=patience))
            progress = resumed or Progress(base, patience)
            with progress_bar("Growing trees", rounds, lambda: progress.rounds):
                if method.name == "external":
                    matrix = matrices.external(method.page_bytes, folder / PAGES_FOLDER)
                else:
                    matrix = matrices.in_memory()
                boost(progress, params, rounds, matrix, watched, checkpoint)
        booster = progress.kept_trees()
        return GrownModel(
            booster, progress.kept_rounds, train.all_rows, progress.curve, method.name
        )

    def tuning_sample(self, params: dict[str, Any]) -> xgboost.DMatrix:
        """As many of the rows as fit in memory."""
        stride = 1 if self._train.is_sample else tuning_stride(self._shape(params), self._budget)
        return self.matrices.in_memory(stride)

    def _method(self, params: dict[str, Any]) -> Method:
        if self._train.is_sample:
            return Method("streaming")
        shape, options = self._shape(params), self._job.options
        method = choose_method(shape, self._budget, options, "tensorflow" in sys.modules)
        if method.name != "streaming":
            return method
        if options.streaming_problems():
            raise over_budget(shape, self._budget, options)
        # The rows were copied because XGBoost fitted the budget. Deeper trees do not change that.
        return replace(method, name="external")

    def _shape(self, params: dict[str, Any]) -> Shape:
        train, bins = self._train, self.matrices.bins
        return Shape(
            train.rows,
            train.width,
            train.target.outputs,
            has_missing=bool(train.has_missing.any()),
            widest_bins=int(bins.max()),
            histogram_bytes=histogram_bytes(params, int(bins.sum())),
        )

    def _builder(self, base: xgboost.Booster | None) -> PageBuilder:
        train, is_category = self._train, np.array(self._feature_set.xgboost_types) == "c"
        bins = Bins.of(self.matrices.cuts, is_category, train.has_missing)
        return PageBuilder(
            self._feature_set, self._job.options, train.target, train.label_scale, bins, base
        )


def _announce(method: Method, train: RowCopy, budget: int) -> None:
    size = f"{train.all_rows:,} rows of {train.width} features"
    notify(f"Training {train.target.task} trees on {size}, {method.description}.")
    if (resident := machine.resident_memory()) > budget:
        notify(
            f"The loaded libraries hold {resident / 1e9:.1f} GB, so training cannot keep to a "
            f"budget of {budget / 1e9:.1f} GB."
        )
