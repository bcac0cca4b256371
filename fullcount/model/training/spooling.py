"""Reads the examples for the trees: all of them onto disk or, to stream them, only a sample."""

from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from fullcount.engine import Ledger, Parallelism, reconcile, run_units
from fullcount.errors import InputError, quote
from fullcount.model.inputs import FeatureSet
from fullcount.model.options import MOST_BINS
from fullcount.model.target import settle_target
from fullcount.model.training import matrices
from fullcount.model.training.job import TreeJob, held_share
from fullcount.model.training.matrices import sample_rows
from fullcount.model.training.memory import Shape, choose_method, fits_xgboost, over_budget
from fullcount.model.training.spool import Spool, SpoolUnit, row_bytes, spool_unit
from fullcount.model.tree_model import TreeModel
from fullcount.storage.files import check_disk
from fullcount.storage.places import discard

_COPY_FOLDER = "rows"
# Of the most rows that a sample may have. Chance must not take it beyond that.
_SAMPLE_SHARE = 0.9


class Spools(NamedTuple):
    """The rows to train on, those held out of them, and the eval rows."""

    train: Spool
    held: Spool
    evaluation: Spool


class Spooler:
    def __init__(self, job: TreeJob, feature_set: FeatureSet, parallelism: Parallelism) -> None:
        self._job, self._feature_set, self._parallelism = job, feature_set, parallelism
        inner = [
            (dataset, own, is_train)
            for split, is_train in ((job.train, True), (job.evaluation, False))
            for dataset in split
            for own in dataset.units
        ]
        units = [
            SpoolUnit(f"{number:06d}", own.source, own.size, own.rows, dataset, own, is_train)
            for number, (dataset, own, is_train) in enumerate(inner)
        ]
        self._train = _holding_out([unit for unit in units if unit.shuffled], job)
        self._evaluation = units[len(self._train) :]

    def read(self) -> tuple[Ledger, Spools]:
        """Whether to stream is judged from the files' sizes first, and then from what was read."""
        if self._job.options.streaming_problems():
            self._refuse_if_over_budget()
            return self._copy()
        is_sample = self._streams(self._likely_rows(self._train), outputs=1)
        ledger, spools = self._sample() if is_sample else self._copy()
        rows = spools.train.all_rows + spools.held.all_rows
        if self._streams(rows, spools.train.target.outputs) == is_sample:
            return ledger, spools
        if is_sample:
            return self._copy()
        discard([self._job.work_dir / _COPY_FOLDER])
        return self._sample()

    def _likely_rows(self, units: list[SpoolUnit]) -> int:
        """Where they are not known, a cell is taken to need a byte."""
        width = self._feature_set.width
        return sum(own.size // width if own.rows is None else own.rows for own in units)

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
        units = [replace(own, kept_shares=(0.0, 0.0)) for own in (*self._train, *self._evaluation)]
        train, held, _ = self._spool(units, "labels", FeatureSet(()))[1]
        rows, outputs = train.all_rows + held.all_rows, train.target.outputs
        if not fits_xgboost(replace(shape, rows=train.all_rows, outputs=outputs), budget):
            raise over_budget(self._largest_shape(rows, outputs), budget, options)

    def _copy(self) -> tuple[Ledger, Spools]:
        (folder := self._job.work_dir / _COPY_FOLDER).mkdir(parents=True, exist_ok=True)
        known_rows = sum(unit.rows or 0 for unit in (*self._train, *self._evaluation))
        # What an interrupted run copied still serves.
        copied = sum(path.stat().st_size for path in folder.iterdir() if path.is_file())
        needed = known_rows * row_bytes(self._feature_set.width) - copied
        check_disk(folder, needed, "a float32 copy of the rows", ", or set `method: streaming`")
        return self._spool([*self._train, *self._evaluation], _COPY_FOLDER, self._feature_set)

    def _sample(self) -> tuple[Ledger, Spools]:
        """A second time, if so many fewer rows have a label than expected that it fell short."""
        rows, most = self._likely_rows(self._train), sample_rows(self._feature_set.width)
        held = int(rows * held_share(None if self._job.latest else rows))
        counts = [rows, held, self._likely_rows(self._evaluation)]
        for attempt in range(2):
            shares = [1.0 if own <= most else _SAMPLE_SHARE * most / own for own in counts]
            units = [replace(own, kept_shares=(shares[0], shares[1])) for own in self._train]
            units += [replace(own, kept_shares=(shares[2], 1.0)) for own in self._evaluation]
            ledger, spools = self._spool(units, f"sample-{attempt}", self._feature_set)
            if all(min(own.all_rows, most / 2) <= own.rows <= 2 * most for own in spools):
                break
            counts = [own.all_rows for own in spools]
        return ledger, Spools(*(replace(own, is_sample=True) for own in spools))

    def _spool(
        self, units: list[SpoolUnit], name: str, features: FeatureSet
    ) -> tuple[Ledger, Spools]:
        job, count, folder = self._job, len(self._train), self._job.work_dir / name
        write = partial(spool_unit, inputs=features, options=job.options, folder=folder)
        receipts = run_units(
            write, units, self._parallelism, folder, label="Reading examples", resume=""
        )
        ledger = reconcile(units, receipts)
        if not any(receipt.rows_out for receipt in receipts[:count]):
            rows, label = sum(own.rows_in for own in receipts[:count]), quote(job.options.label)
            raise InputError(
                f"None of the {rows:,} training rows has a value for label {label}"
                f"{' and a weight' if job.options.weight else ''}. Check the label and the splits."
            )
        files, held = zip(*(receipt.value for receipt in receipts), strict=True)
        for unit, *own in zip(units, files, held, strict=True):
            own[0].examples = own[1].examples = unit
        readers = [file.labels for file in files]
        target = settle_target(readers[:count], readers[count:], job.options)
        if job.base_model and not target.classes:  # Its trees fix what is added to them.
            target = replace(target, offset=TreeModel.load(job.base_model).target.offset)
        splits = files[:count], [own for own in held if own.rows], files[count:]
        return ledger, Spools(*(Spool(own, features.width, target) for own in splits))


def _holding_out(units: list[SpoolUnit], job: TreeJob) -> list[SpoolUnit]:
    rows = [unit.rows or 0 for unit in units]
    if not job.options.is_automatic:
        return units
    if job.latest:
        firsts = accumulate(rows, initial=0)
        return [replace(u, latest=(job.latest, at)) for u, at in zip(units, firsts, strict=False)]
    return [replace(unit, held_share=held_share(sum(rows))) for unit in units]
