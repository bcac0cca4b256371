"""Counts each column's missing and unseen values, so that new rows can be compared with old."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial
from operator import add
from pathlib import Path

import numpy as np
import pyarrow as pa

from fullcount.data.readers.dataset import Chain
from fullcount.data.sampling import sample_rows
from fullcount.engine import Parallelism, Receipt, Unit, reconcile, run_units
from fullcount.engine.kernels.columns import (
    has_any_value,
    is_list,
    is_present,
    make_batch,
    named_columns,
    take,
    wrapped,
)
from fullcount.features.columns import Column
from fullcount.features.plan import Plan, Shares
from fullcount.statistics.value_counts import SAMPLE_ROWS, SavedCounts

# Looking values up costs as much as encoding them, so only this many rows of a batch are.
_LOOKED_UP_ROWS = 2048
_COLUMN_GROUPS = 16
# StatisticsGen counts values of these types as they are.
_COUNTED_TYPES = ("int", "float", "string", "bool")


@dataclass(frozen=True)
class Coverage:
    """A column's rows, and those without a value. `unseen` counts among the values `looked_up`."""

    rows: int = 0
    missing: int = 0
    looked_up: int = 0
    unseen: int = 0

    def __add__(self, other: "Coverage") -> "Coverage":
        return Coverage(*map(add, astuple(self), astuple(other)))

    @property
    def shares(self) -> Shares:
        return Shares(self.missing / max(1, self.rows), self.unseen / max(1, self.looked_up))


def coverage_of(
    plan: Plan, batch: pa.RecordBatch, is_derived: bool = False, most: int = _LOOKED_UP_ROWS
) -> dict[str, Coverage]:
    """For the plan's input columns, and for its derived ones that have a vocabulary."""
    coverage = {
        name: Coverage(len(batch), len(batch) - int(_has_value(batch, name).sum()))
        for name in plan.derivation.sources(plan.columns)
    }
    if not plan.categories:
        return coverage
    if len(batch) > most:  # At random, since rows may have a period.
        rows = np.random.default_rng(0).choice(len(batch), most, replace=False)
        batch = take(batch, rows)
    batch = batch if is_derived else plan.with_derived(batch)
    for name, encodings in plan.categories.items():
        unseen = np.all([encoding.unseen(batch, plan.vocabularies) for encoding in encodings], 0)
        found = Coverage(looked_up=int(_has_value(batch, name).sum()), unseen=int(unseen.sum()))
        coverage[name] = coverage.get(name, Coverage()) + found
    return coverage


def total_coverage(parts: Iterable[dict[str, Coverage]]) -> dict[str, Coverage]:
    total: dict[str, Coverage] = {}
    for part in parts:
        total |= {name: total.get(name, Coverage()) + found for name, found in part.items()}
    return total


def _saved_samples(
    columns: Iterable[Column], chain: Chain, value_counts: SavedCounts
) -> dict[str, pa.Array]:
    """StatisticsGen's samples of those columns whose values it saw as a plan does."""
    changed = {name for dataset in chain.datasets for name in dataset.conversions}
    return {
        column.name: sample
        for column in columns
        if column.column_format.type in _COUNTED_TYPES
        and not (column.is_list or column.column_format.is_huge or column.name in changed)
        and (sample := value_counts.sample(column.name)) is not None
    }


def usual_values(
    chain: Chain,
    names: Sequence[str],
    parallelism: Parallelism,
    work_dir: Path,
    columns: Iterable[Column] = (),
    value_counts: SavedCounts | None = None,
) -> pa.RecordBatch:
    """A sample of each named column from all of a split, whose rows need not belong together.

    Those `columns` that `value_counts` has sampled are not read.
    """
    saved = _saved_samples(columns, chain, value_counts) if value_counts else {}
    unread = [name for name in names if name not in saved]
    read = sample_rows(chain, unread, parallelism, work_dir, SAMPLE_ROWS)[0].slice(0, SAMPLE_ROWS)
    if not (saved and unread):
        return make_batch(saved, 0) if saved else read
    # Long values may have left room for fewer rows.
    size = len(next(iter(saved.values())))
    kept = wrapped((2 * np.arange(len(read)) + 1) * size // (2 * max(1, len(read))))
    thinned = {name: sample.take(kept) for name, sample in saved.items()}
    return make_batch(named_columns(read) | thinned, len(read))


def usual_shares(
    plan: Plan,
    train: Chain,
    samples: tuple[pa.RecordBatch, pa.RecordBatch],
    value_counts: SavedCounts | None,
    parallelism: Parallelism,
    work_dir: Path,
) -> dict[str, Shares]:
    """What is missing in train, and what is unseen there or, if that is more, in eval.

    `samples` are the `usual_values` of train and of eval.
    """
    groups = [list(plan.columns)[at::_COLUMN_GROUPS] for at in range(_COLUMN_GROUPS)]
    size = plan.lookup_bytes // _COLUMN_GROUPS
    units = [_Columns(str(at), "", size, names=group) for at, group in enumerate(groups) if group]
    work = partial(_cover, plan=plan, samples=samples)
    receipts = run_units(work, units, parallelism.on_threads, work_dir, label="Measuring gaps")
    reconcile(units, receipts)
    shares = {name: found for receipt in receipts for name, found in receipt.value.items()}
    rows = sum(unit.rows or 0 for unit in train.units)
    changed = {name for dataset in train.datasets for name in dataset.conversions}
    for name in (name for name in shares if name in plan.columns and name not in changed):
        is_single = rows and not plan.columns[name].is_list
        if is_single and value_counts and value_counts.path(name).exists():
            shares[name] = shares[name]._replace(
                missing=(rows - value_counts.rows_with_a_value(name)) / rows
            )
    return dict(sorted(shares.items()))


@dataclass(frozen=True, kw_only=True)
class _Columns(Unit):
    names: Sequence[str]


def _cover(unit: _Columns, plan: Plan, samples: Sequence[pa.RecordBatch]) -> Receipt:
    """The vocabularies that it loads are freed afterwards."""
    part = replace(plan, encodings=[e for e in plan.encodings if e.column.name in unit.names])
    trained, later = (coverage_of(part, rows, True, SAMPLE_ROWS) for rows in samples)
    shares = {
        name: found.shares._replace(unseen=max(found.shares.unseen, later[name].shares.unseen))
        for name, found in trained.items()
    }
    return Receipt(unit.key, value=shares)


def _has_value(batch: pa.RecordBatch, name: str) -> np.ndarray:
    position = batch.schema.get_field_index(name)
    if position < 0 or is_list(batch.column(position).type):
        return has_any_value(batch, name)
    return is_present(batch.column(position))
