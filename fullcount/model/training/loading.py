"""Chooses the learner, and copies rows for it: a sample for our own trees, or all for XGBoost."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import NamedTuple

import numpy as np

from fullcount.data.folds import GROUPS
from fullcount.data.sampling import first_places
from fullcount.engine import Ledger, Parallelism, reconcile, run_units
from fullcount.errors import InputError, quote
from fullcount.model.inputs import FeatureSet
from fullcount.model.options import MOST_BINS
from fullcount.model.target import infer_target
from fullcount.model.training import matrices
from fullcount.model.training.job import TreeJob, choose_defaults, holdout_share
from fullcount.model.training.labelled_rows import GAP, HOLDOUT, TRAIN, TrainingUnit
from fullcount.model.training.memory import Shape, fits_xgboost, over_budget, tuning_rows
from fullcount.model.training.refit import is_blend
from fullcount.model.training.row_copy import RowCopy, copy_unit, row_bytes, sample_share
from fullcount.model.training.scaling import offset_for
from fullcount.model.tree_model import TreeModel, training_report
from fullcount.storage.files import check_disk
from fullcount.storage.locations import discard

# With fewer rows, XGBoost is the faster.
_FEWEST_ROWS = 20_000
_COPY_FOLDER = "rows"


class LoadedSplits(NamedTuple):
    """The rows to train on, those held out of them together with any gap, and the eval rows."""

    train: RowCopy
    holdout: RowCopy
    evaluation: RowCopy


class Loader:
    def __init__(self, job: TreeJob, feature_set: FeatureSet, parallelism: Parallelism) -> None:
        self._job, self._feature_set, self._parallelism = job, feature_set, parallelism
        units = list(_units(job))
        self._train = _holding_out([unit for unit in units if unit.is_train], job)
        self._evaluation = units[len(self._train) :]

    def read(self) -> tuple[Ledger, LoadedSplits]:
        ledger, copies = self._for_the_learner()
        if (target := copies.train.target).classes:
            return ledger, copies
        if base := self._job.base_model:  # New trees must share its offset.
            target = replace(target, offset=TreeModel.load(base).target.offset)
        else:
            target = replace(target, offset=offset_for(copies.train, self._job.options))
        return ledger, LoadedSplits(*(replace(row_copy, target=target) for row_copy in copies))

    def _for_the_learner(self) -> tuple[Ledger, LoadedSplits]:
        """Chooses the learner from the files' sizes first, and again from what was read."""
        options = self._job.options
        if options.streaming_problems() or options.method == "external":
            self._refuse_if_over_budget()
            return self._copy()
        is_sample = self._suits_own_trees(self._likely_rows(self._train), outputs=1)
        ledger, copies = self._sample() if is_sample else self._copy()
        rows = copies.train.all_rows + copies.holdout.all_rows
        if self._suits_own_trees(rows, copies.train.target.outputs) == is_sample:
            return ledger, copies
        if is_sample:
            return self._copy()
        discard([self._job.work_dir / _COPY_FOLDER])
        return self._sample()

    def _likely_rows(self, units: Sequence[TrainingUnit]) -> int:
        """Estimates a unit that has no row count at one byte a cell."""
        width = self._feature_set.width
        return sum(unit.size // width if unit.rows is None else unit.rows for unit in units)

    def _suits_own_trees(self, rows: int, outputs: int) -> bool:
        options, budget = self._job.options, self._parallelism.memory_bytes
        width = self._feature_set.width
        if options.needs_own_trees:
            return True
        is_small = rows < _FEWEST_ROWS or (
            options.is_automatic and choose_defaults(rows, width, outputs).folds > 1
        )
        if judged := self._job.judged_model:
            is_small |= is_blend(training_report(judged))
        # From version 3.4 XGBoost smooths this loss, and then a few outliers spoil the medians.
        is_small &= options.params.get("objective") != "reg:absoluteerror"
        shape = self._largest_shape(rows, outputs)
        # However few the rows, XGBoost holds a histogram of every feature for every node.
        fits = fits_xgboost(shape, budget) and shape.histogram_bytes <= budget
        fits |= options.method == "memory"
        return options.method == "streaming" or not (is_small and fits)

    def _largest_shape(self, rows: int, outputs: int) -> Shape:
        """The bins are not known yet, so every feature is taken to have all that it may."""
        params, width = self._job.options.params, self._feature_set.width
        categories = max(feature.categories or 0 for feature in self._feature_set.features)
        bins = max(MOST_BINS, int(params.get("max_bin", 0)), categories + 1)
        histograms = matrices.histogram_bytes(params, min(bins, rows or bins) * width)
        return Shape(rows, width, outputs, True, bins, histograms)

    def _refuse_if_over_budget(self) -> None:
        """Refuses rows that XGBoost cannot fit whatever their bins, before any is copied."""
        options, budget = self._job.options, self._parallelism.memory_bytes
        shape = Shape(self._likely_rows(self._train), self._feature_set.width, 1, False, 1, 0)
        if options.method != "auto" or fits_xgboost(shape, budget):
            return
        # Rows without a label take no memory, so count the others. That reads only the labels.
        units = [
            replace(unit, kept_shares=(0.0, 0.0)) for unit in (*self._train, *self._evaluation)
        ]
        train, holdout, _ = self._run_copy(units, "labels", FeatureSet(()))[1]
        rows, outputs = train.all_rows + holdout.all_rows, train.target.outputs
        if not fits_xgboost(replace(shape, rows=train.all_rows, outputs=outputs), budget):
            raise over_budget(self._largest_shape(rows, outputs), budget, options)

    def _copy(self) -> tuple[Ledger, LoadedSplits]:
        (folder := self._job.work_dir / _COPY_FOLDER).mkdir(parents=True, exist_ok=True)
        known_rows = sum(unit.rows or 0 for unit in (*self._train, *self._evaluation))
        # What an interrupted run copied is reused.
        copied_bytes = sum(path.stat().st_size for path in folder.iterdir() if path.is_file())
        needed = known_rows * row_bytes(self._feature_set.width) - copied_bytes
        check_disk(folder, needed, "XGBoost's float32 copy of the rows")
        return self._run_copy([*self._train, *self._evaluation], _COPY_FOLDER, self._feature_set)

    def _sample(self) -> tuple[Ledger, LoadedSplits]:
        """Samples a second time if the first fell short, as when many rows have no label.

        Of a large eval split only the labels are read, since scoring it will take the sample.
        """
        train, evaluation = self._train, self._evaluation
        rows, limits = self._likely_rows(train), self._sample_limits()
        holdout, groups = int(rows * holdout_share(rows, self._job.options)), self._job.groups
        if groups and groups.is_by_time:
            holdout = int(np.count_nonzero(np.memmap(groups.path, np.uint8, "r")))
        counts = [rows - holdout * bool(groups), holdout, self._likely_rows(evaluation)]
        for attempt in range(2):
            of_train = sample_share(counts[0], limits[0]), sample_share(counts[1], limits[1])
            of_eval = float(counts[2] <= limits[2]), 0.0
            units = [replace(unit, kept_shares=of_train) for unit in train]
            units += [replace(unit, kept_shares=of_eval) for unit in evaluation]
            ledger, copies = self._run_copy(
                units, f"sample-{limits[0]}-{attempt}", self._feature_set
            )
            if copies.evaluation.rows <= 2 * limits[2] and all(
                min(row_copy.all_rows, most / 2) <= row_copy.rows <= 2 * most
                for row_copy, most in zip(copies[:2], limits, strict=False)
            ):
                break
            counts = [row_copy.all_rows for row_copy in copies]
        return ledger, LoadedSplits(*(replace(row_copy, is_sample=True) for row_copy in copies))

    def _sample_limits(self) -> list[int]:
        """For train, holdout and eval. Train's rows give the bin edges, and serve any tuning."""
        options, width = self._job.options, self._feature_set.width
        train = min(matrices.sample_rows(width), matrices.ENOUGH_ROWS)
        if options.tune is not None:
            train = max(
                train, tuning_rows(self._largest_shape(0, 1), self._parallelism.memory_bytes)
            )
        return [train, *(matrices.watched_rows(width, 1, stops) for stops in (True, False))]

    def _run_copy(
        self, units: list[TrainingUnit], name: str, features: FeatureSet
    ) -> tuple[Ledger, LoadedSplits]:
        job, count, folder = (
            self._job,
            sum(unit.is_train for unit in units),
            self._job.work_dir / name,
        )
        write = partial(copy_unit, feature_set=features, options=job.options, folder=folder)
        label, needs = "Reading examples", units[0].needs if units else None
        receipts = run_units(
            write, units, self._parallelism, folder, label=label, needs=needs, resume=""
        )
        ledger = reconcile(units, receipts)
        if not any(receipt.rows_out for receipt in receipts[:count]):
            rows = sum(receipt.rows_in for receipt in receipts[:count])
            label = quote(job.options.label)
            raise InputError(
                f"None of the {rows:,} training rows has a value for label {label}"
                f"{' and a weight' if job.options.weight else ''}. Check the label and the splits."
            )
        files = [receipt.value[0] for receipt in receipts]
        holdout = [file for receipt in receipts for file in receipt.value[1:]]
        for unit, receipt in zip(units, receipts, strict=True):
            for file in receipt.value:
                file.examples = unit
        readers = [file.labels for file in files]
        target = infer_target(readers[:count], readers[count:], job.options)
        splits = files[:count], [file for file in holdout if file.all_rows], files[count:]
        return ledger, LoadedSplits(*(RowCopy(split, features.width, target) for split in splits))


def _units(job: TreeJob) -> Iterator[TrainingUnit]:
    encoders, number = iter(job.encoders or repeat(None)), 0
    for split, is_train in (job.train, True), (job.evaluation, False):
        places = iter(first_places([unit for dataset in split for unit in dataset.units]))
        for dataset, encoder in zip(split, encoders, strict=False):
            for inner in dataset.units:
                named, number = (f"{number:06d}", inner.source, inner.size, inner.rows), number + 1
                yield TrainingUnit(*named, dataset, inner, is_train, next(places), encoder)


def _holding_out(units: list[TrainingUnit], job: TreeJob) -> list[TrainingUnit]:
    if not job.options.holds_out:
        return units
    share = holdout_share(sum(unit.rows or 0 for unit in units), job.options)
    if groups := job.groups:
        sides = bytes([TRAIN, HOLDOUT, GAP]) if groups.is_by_time else _sides(job, share)
        if HOLDOUT in sides:
            return [replace(unit, groups=groups.path, sides=sides) for unit in units]
    return [replace(unit, holdout_share=share) for unit in units]


def _sides(job: TreeJob, share: float) -> bytes:
    """Holds out groups at random until they have this share of the rows, but never over half."""
    assert job.groups
    groups, sides, held = np.memmap(job.groups.path, np.uint8, "r"), bytearray(GROUPS), 0
    parts = np.array_split(groups, 1 + len(groups) // 2**22)
    rows = np.sum([np.bincount(part, minlength=GROUPS) for part in parts], axis=0)
    for group in np.random.default_rng(job.options.seed).permutation(np.flatnonzero(rows)):
        if held < share * len(groups) and held + rows[group] <= len(groups) / 2:
            sides[group], held = HOLDOUT, held + rows[group]
    return bytes(sides)
