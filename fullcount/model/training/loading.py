"""Loads the examples for the trees: copies all of them to disk or, for streaming, only a sample."""

from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from fullcount.engine import Ledger, Parallelism, reconcile, run_units
from fullcount.errors import InputError, quote
from fullcount.model.inputs import FeatureSet
from fullcount.model.options import MOST_BINS
from fullcount.model.target import infer_target
from fullcount.model.training import matrices
from fullcount.model.training.job import TreeJob, holdout_share
from fullcount.model.training.matrices import sample_rows
from fullcount.model.training.memory import Shape, choose_method, fits_xgboost, over_budget
from fullcount.model.training.row_copy import CopyUnit, RowCopy, copy_unit, row_bytes
from fullcount.model.tree_model import TreeModel
from fullcount.storage.files import check_disk
from fullcount.storage.locations import discard

_COPY_FOLDER = "rows"
# A random sample aims at this share of its limit, so that it stays under the limit.
_SAMPLE_SHARE = 0.9


class LoadedSplits(NamedTuple):
    """The rows to train on, those held out of them, and the eval rows."""

    train: RowCopy
    holdout: RowCopy
    evaluation: RowCopy


class Loader:
    def __init__(self, job: TreeJob, feature_set: FeatureSet, parallelism: Parallelism) -> None:
        self._job, self._feature_set, self._parallelism = job, feature_set, parallelism
        inner = [
            (dataset, unit, is_train)
            for split, is_train in ((job.train, True), (job.evaluation, False))
            for dataset in split
            for unit in dataset.units
        ]
        units = [
            CopyUnit(f"{number:06d}", unit.source, unit.size, unit.rows, dataset, unit, is_train)
            for number, (dataset, unit, is_train) in enumerate(inner)
        ]
        self._train = _holding_out([unit for unit in units if unit.shuffled], job)
        self._evaluation = units[len(self._train) :]

    def read(self) -> tuple[Ledger, LoadedSplits]:
        """Decides whether to stream from the files' sizes first, and again from what was read."""
        if self._job.options.streaming_problems():
            self._refuse_if_over_budget()
            return self._copy()
        is_sample = self._streams(self._likely_rows(self._train), outputs=1)
        ledger, copies = self._sample() if is_sample else self._copy()
        rows = copies.train.all_rows + copies.holdout.all_rows
        if self._streams(rows, copies.train.target.outputs) == is_sample:
            return ledger, copies
        if is_sample:
            return self._copy()
        discard([self._job.work_dir / _COPY_FOLDER])
        return self._sample()

    def _likely_rows(self, units: list[CopyUnit]) -> int:
        """Estimates a unit that has no row count at one byte a cell."""
        width = self._feature_set.width
        return sum(unit.size // width if unit.rows is None else unit.rows for unit in units)

    def _streams(self, rows: int, outputs: int) -> bool:
        shape, budget = self._largest_shape(rows, outputs), self._parallelism.memory_bytes
        return choose_method(shape, budget, self._job.options).name == "streaming"

    def _largest_shape(self, rows: int, outputs: int) -> Shape:
        """The bins are not known yet, so every feature is taken to have all that it may."""
        params, width = self._job.options.params, self._feature_set.width
        categories = max(feature.categories or 0 for feature in self._feature_set.features)
        bins = max(MOST_BINS, int(params.get("max_bin", 0)), categories + 1)
        return Shape(
            rows, width, outputs, True, bins, matrices.histogram_bytes(params, bins * width)
        )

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
        check_disk(folder, needed, "a float32 copy of the rows", ", or set `method: streaming`")
        return self._run_copy([*self._train, *self._evaluation], _COPY_FOLDER, self._feature_set)

    def _sample(self) -> tuple[Ledger, LoadedSplits]:
        """Samples a second time if the first fell short, as when many rows have no label."""
        rows, most = self._likely_rows(self._train), sample_rows(self._feature_set.width)
        holdout = int(rows * holdout_share(None if self._job.latest else rows))
        counts = [rows, holdout, self._likely_rows(self._evaluation)]
        for attempt in range(2):
            shares = [1.0 if count <= most else _SAMPLE_SHARE * most / count for count in counts]
            units = [replace(unit, kept_shares=(shares[0], shares[1])) for unit in self._train]
            units += [replace(unit, kept_shares=(shares[2], 1.0)) for unit in self._evaluation]
            ledger, copies = self._run_copy(units, f"sample-{attempt}", self._feature_set)
            if all(
                min(row_copy.all_rows, most / 2) <= row_copy.rows <= 2 * most for row_copy in copies
            ):
                break
            counts = [row_copy.all_rows for row_copy in copies]
        return ledger, LoadedSplits(*(replace(row_copy, is_sample=True) for row_copy in copies))

    def _run_copy(
        self, units: list[CopyUnit], name: str, features: FeatureSet
    ) -> tuple[Ledger, LoadedSplits]:
        job, count, folder = self._job, len(self._train), self._job.work_dir / name
        write = partial(copy_unit, inputs=features, options=job.options, folder=folder)
        receipts = run_units(
            write, units, self._parallelism, folder, label="Reading examples", resume=""
        )
        ledger = reconcile(units, receipts)
        if not any(receipt.rows_out for receipt in receipts[:count]):
            rows = sum(receipt.rows_in for receipt in receipts[:count])
            label = quote(job.options.label)
            raise InputError(
                f"None of the {rows:,} training rows has a value for label {label}"
                f"{' and a weight' if job.options.weight else ''}. Check the label and the splits."
            )
        files, holdout = zip(*(receipt.value for receipt in receipts), strict=True)
        for unit, *pair in zip(units, files, holdout, strict=True):
            pair[0].examples = pair[1].examples = unit
        readers = [file.labels for file in files]
        target = infer_target(readers[:count], readers[count:], job.options)
        if job.base_model and not target.classes:  # New trees must share its offset.
            target = replace(target, offset=TreeModel.load(job.base_model).target.offset)
        splits = files[:count], [file for file in holdout if file.rows], files[count:]
        return ledger, LoadedSplits(*(RowCopy(split, features.width, target) for split in splits))


def _holding_out(units: list[CopyUnit], job: TreeJob) -> list[CopyUnit]:
    rows = [unit.rows or 0 for unit in units]
    if not job.options.is_automatic:
        return units
    if job.latest:
        firsts = accumulate(rows, initial=0)
        return [replace(u, latest=(job.latest, at)) for u, at in zip(units, firsts, strict=False)]
    return [replace(unit, holdout_share=holdout_share(sum(rows))) for unit in units]
