"""Grows one model with given parameters, with our own trees or with XGBoost."""

import math
import shutil
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import xgboost

from fullcount.engine import Parallelism
from fullcount.engine import parallelism as machine
from fullcount.engine.progress import progress_bar
from fullcount.errors import notify
from fullcount.model.histogram_trees.bins import Bins
from fullcount.model.histogram_trees.boosting import Booster
from fullcount.model.histogram_trees.curve import Replay
from fullcount.model.histogram_trees.pages import PageBuilder, PageFormat
from fullcount.model.inputs import FeatureSet
from fullcount.model.options import MOST_BINS
from fullcount.model.training import matrices
from fullcount.model.training.boosting import Checkpoint, Forest, Progress, boost
from fullcount.model.training.calibration import HeldOut
from fullcount.model.training.job import TreeJob
from fullcount.model.training.matrices import Matrices
from fullcount.model.training.memory import (
    Method,
    Shape,
    fits_xgboost,
    over_budget,
    room_beside_libraries,
    tuning_rows,
    xgboost_method,
)
from fullcount.model.training.row_copy import RowCopy, Rows
from fullcount.model.tree_inference import Trees
from fullcount.storage.digests import digest_of
from fullcount.storage.files import check_disk

PAGES_FOLDER = "pages"


@dataclass(frozen=True)
class GrownModel:
    """`rounds` counts the rounds that this run added to `forest`.

    Attributes:
        has_gaps: Which features had a missing number or category in training.
        replay: For our own trees, if no rows were watched for the `curve`.
    """

    forest: Forest
    rounds: int
    rows_used: int
    curve: dict[str, list[float]]
    method: str
    has_gaps: np.ndarray
    replay: Replay | None = None

    def in_units_of(self, label_scale: float) -> "GrownModel":
        """For a model that was grown on labels divided by that. It changes `forest`."""
        if label_scale == 1:
            return self
        self.forest.scale(label_scale)
        self.forest.scale_start(label_scale)
        curve = {name: [label_scale * v for v in values] for name, values in self.curve.items()}
        return replace(self, curve=curve)


@dataclass(frozen=True)
class Grower:
    job: TreeJob
    feature_set: FeatureSet
    train: RowCopy
    parallelism: Parallelism

    @cached_property
    def matrices(self) -> Matrices:
        threads = self.parallelism.worker_count
        return Matrices(self.train, self.feature_set, self.job.options, threads)

    @property
    def has_gaps(self) -> np.ndarray:
        """As in GrownModel, for the rows that were copied."""
        categories = [
            f.categories or np.nan for f in self.feature_set.features for _ in range(f.width)
        ]
        highest = np.fmax.reduce([file.highest for file in self.train.files])
        return self.train.has_missing | (highest >= categories)

    def run(
        self,
        params: dict[str, Any],
        rounds: int,
        patience: int | None,
        watched_rows: RowCopy,
        base: xgboost.Booster | None,
    ) -> GrownModel:
        """The learning curve is that of `watched_rows`, and `patience` stops by it."""
        train, folder = self.train, self.job.work_dir
        shutil.rmtree(folder / PAGES_FOLDER, ignore_errors=True)
        # A learner grows the same trees by either of its methods, so those share checkpoints.
        sizes = [train.is_sample, train.rows, train.all_rows, rounds]
        checkpoint = Checkpoint(folder / "checkpoint" / digest_of([sizes, params | {"nthread": 0}]))
        watched = self.watched(watched_rows, bool(patience)) if watched_rows.rows else None
        learn = self._own_trees if train.is_sample else self._xgboost
        return learn(params, rounds, patience, watched, base, checkpoint)

    def watched(self, rows: RowCopy, stops_early: bool) -> Rows:
        return rows.loaded(matrices.watched_rows(rows.width, rows.target.outputs, stops_early))

    def held_out(self, grown: GrownModel, rows: RowCopy) -> HeldOut:
        """`grown` has not learned `rows`, and is still in the units of their scaled labels."""
        watched = self.watched(rows, stops_early=True)
        trees = Trees(grown.forest.document, self.parallelism.worker_count)
        groups, is_latest = rows.groups, bool(self.job.groups and self.job.groups.is_by_time)
        places = rows.places(matrices.watched_rows(rows.width, rows.target.outputs, True))
        groups_of_watched = groups[places] if len(groups) == rows.rows else None
        held_out = HeldOut(watched, trees(watched.features), groups_of_watched, is_latest)
        return held_out.in_units_of(rows.label_scale)

    def tuning_sample(self, params: dict[str, Any]) -> xgboost.DMatrix:
        """As many of the rows as fit in memory."""
        most = tuning_rows(self._shape(params), self.parallelism.memory_bytes)
        return self.matrices.in_memory(math.ceil(self.train.rows / most))

    def _own_trees(
        self,
        params: dict[str, Any],
        rounds: int,
        patience: int | None,
        watched: Rows | None,
        base: xgboost.Booster | None,
        checkpoint: Checkpoint,
    ) -> GrownModel:
        train, options, parallelism = self.train, self.job.options, self.parallelism
        samples = train.loaded(matrices.sample_rows(train.width)).features.T
        is_whole = len(samples[0]) == train.all_rows
        bins = Bins.of(samples, self.feature_set, int(params.get("max_bin", MOST_BINS)), is_whole)
        del samples
        format = PageFormat(
            bins.words, train.target.outputs, bool(options.weight), base is not None
        )
        format = format.shared_by(parallelism.worker_count, train.all_rows)
        labels = train.target, train.label_scale, train.weight_scale
        builder = PageBuilder(self.feature_set, options, *labels, bins, base, format)
        room = room_beside_libraries(parallelism.memory_bytes)
        booster = Booster(builder, train, params, parallelism, room, options.method, watched)
        method = Method("memory" if booster.is_in_memory else "streaming")
        self._announce(method, booster.is_on_dask)
        name = digest_of([train.rows, train.all_rows, format.page_rows])
        folder = self.job.work_dir / "binned" / name
        forest, progress = booster.boost(rounds, patience, checkpoint, folder)
        grown = self._grown(forest, progress, method, booster.has_gaps | self.has_gaps)
        return grown if watched else replace(grown, replay=booster.replay)

    def _xgboost(
        self,
        params: dict[str, Any],
        rounds: int,
        patience: int | None,
        watched: Rows | None,
        base: xgboost.Booster | None,
        checkpoint: Checkpoint,
    ) -> GrownModel:
        shape, budget, options = (
            self._shape(params),
            self.parallelism.memory_bytes,
            self.job.options,
        )
        if (
            options.method == "auto"
            and options.streaming_problems()
            and not fits_xgboost(shape, budget)
        ):
            raise over_budget(shape, budget, options)
        self._announce(method := xgboost_method(shape, budget, options))
        progress = checkpoint.read(partial(Progress.decode, patience=patience))
        progress, folder = progress or Progress(base, patience), self.job.work_dir
        with progress_bar("Growing trees", rounds, lambda: progress.rounds):
            if method.name == "external":
                check_disk(folder, shape.rows * shape.binned_row_bytes, "XGBoost's pages")
                matrix = self.matrices.external(method.page_bytes, folder / PAGES_FOLDER)
            else:
                matrix = self.matrices.in_memory()
            boost(
                progress,
                params,
                rounds,
                matrix,
                watched and self.matrices.plain(watched),
                checkpoint,
            )
        return self._grown(Forest(progress.kept_trees()), progress, method, self.has_gaps)

    def _grown(
        self, forest: Forest, progress: Progress, method: Method, has_gaps: np.ndarray
    ) -> GrownModel:
        kept, rows = progress.kept_rounds, self.train.all_rows
        return GrownModel(forest, kept, rows, progress.curve, method.name, has_gaps)

    def _shape(self, params: dict[str, Any]) -> Shape:
        train, bins = self.train, self.matrices.bins
        return Shape(
            train.rows,
            train.width,
            train.target.outputs,
            has_missing=bool(train.has_missing.any()),
            widest_bins=int(bins.max()),
            histogram_bytes=matrices.histogram_bytes(params, int(bins.sum())),
        )

    def _announce(self, method: Method, is_on_dask: bool = False) -> None:
        size = f"{self.train.all_rows:,} rows of {self.train.width} features"
        notify(f"Training {self.train.target.task} trees on {size}, {method.description}.")
        if not self.parallelism.is_local:
            notify(f"The trees grow on {'the Dask workers' if is_on_dask else 'this machine'}.")
        if (resident := machine.resident_memory()) > (budget := self.parallelism.memory_bytes):
            notify(
                f"The loaded libraries hold {resident / 1e9:.1f} GB, so training cannot keep to a "
                f"budget of {budget / 1e9:.1f} GB."
            )
