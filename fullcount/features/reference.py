"""Measures the training rows' gaps and distributions, with which new rows are later compared."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fullcount.data.readers import streams
from fullcount.data.readers.dataset import Chain
from fullcount.data.sampling import sample_rows
from fullcount.engine import Needs, Parallelism, Receipt, Unit, reconcile, run_units
from fullcount.engine.kernels.columns import make_batch, wrapped
from fullcount.features.columns import Column
from fullcount.features.coverage import coverage_of
from fullcount.features.plan import Plan, Shares
from fullcount.features.profiles import stored_profiles
from fullcount.statistics.value_counts import SAMPLE_ROWS, SavedCounts

_COLUMN_GROUPS = 16
# StatisticsGen counts values of these types as they are.
_COUNTED_TYPES = ("int", "float", "string", "bool")


def sampled_columns(
    chain: Chain, names: Sequence[str], parallelism: Parallelism, work_dir: Path
) -> pa.RecordBatch:
    return sample_rows(chain, names, parallelism, work_dir, SAMPLE_ROWS)[0].slice(0, SAMPLE_ROWS)


def measure_columns(
    plan: Plan,
    train: Chain,
    evaluation: Chain,
    value_counts: SavedCounts | None,
    parallelism: Parallelism,
    work_dir: Path,
) -> tuple[dict[str, Shares], dict[str, Any]]:
    """Each column's shares, and its profile in train.

    The shares are what is missing in train, and what is unseen there or, if that is more, in eval.
    """
    names, where = plan.derivation.behind(plan.columns), (parallelism, work_dir)
    trained = _Sample.of(train, names, plan.columns.values(), value_counts, *where)
    categories = [plan.columns[name] for name in plan.categories]
    eval_counts = value_counts.of_eval if value_counts else None
    later = _Sample.of(evaluation, list(plan.categories), categories, eval_counts, *where)

    groups = [list(plan.columns)[at::_COLUMN_GROUPS] for at in range(_COLUMN_GROUPS)]
    size = plan.lookup_bytes // _COLUMN_GROUPS
    units = [_Columns(str(at), "", size, names=group) for at, group in enumerate(groups) if group]
    work = partial(_measure, plan=plan, samples=(trained, later))
    workers = parallelism if parallelism.is_local else parallelism.on_threads
    needs = Needs(holds_gil=streams.is_wide(len(plan.columns)))
    receipts = run_units(work, units, workers, work_dir, label="Measuring columns", needs=needs)
    reconcile(units, receipts)
    shares, profiles = dict[str, Shares](), dict[str, Any]()
    for receipt in receipts:
        shares |= receipt.value[0]
        profiles |= receipt.value[1]
    if value_counts:
        for name, missing in _exact_gaps(plan, train, value_counts).items():
            if name in shares:
                shares[name] = shares[name]._replace(missing=missing)
    return dict(sorted(shares.items())), {name: profiles[name] for name in plan.columns}


@dataclass(frozen=True)
class _Sample:
    """Some values of each column from all of a split, whose rows need not belong together.

    StatisticsGen has sampled the `saved` columns into `value_counts`. The others were `read`.
    """

    read: pa.RecordBatch
    saved: Collection[str]
    value_counts: SavedCounts | None

    @classmethod
    def of(
        cls,
        chain: Chain,
        names: Sequence[str],
        columns: Iterable[Column],
        value_counts: SavedCounts | None,
        parallelism: Parallelism,
        work_dir: Path,
    ) -> "_Sample":
        """Of `columns`, a saved sample serves if StatisticsGen saw the values as a plan does."""
        saved = {
            column.name
            for column in columns
            if column.column_format.type in _COUNTED_TYPES
            and not (column.is_list or column.column_format.is_huge)
            and not chain.is_converted(column.name)
            and value_counts
            and value_counts.has_sample(column.name)
        }
        unread = [name for name in names if name not in saved]
        return cls(sampled_columns(chain, unread, parallelism, work_dir), saved, value_counts)

    def batch(self, names: Iterable[str]) -> pa.RecordBatch:
        """With those of the columns that were sampled."""
        columns = {}
        for name in names:
            if self.value_counts and name in self.saved:
                columns[name] = self._as_long_as_read(self.value_counts.sample(name))
            elif self.read.schema.get_field_index(name) >= 0:
                columns[name] = self.read[name]
        return make_batch(columns, len(self.read))

    def _as_long_as_read(self, values: pa.Array) -> pa.Array:
        """Long values may have left room for fewer rows."""
        if (rows := len(self.read)) in (0, len(values)):
            return values
        return values.take(wrapped((2 * np.arange(rows) + 1) * len(values) // (2 * rows)))


@dataclass(frozen=True, kw_only=True)
class _Columns(Unit):
    names: Sequence[str]


def _measure(unit: _Columns, plan: Plan, samples: tuple[_Sample, _Sample]) -> Receipt:
    """The vocabularies that it loads are freed afterwards."""
    part = replace(plan, encodings=[e for e in plan.encodings if e.column.name in unit.names])
    names = plan.derivation.behind([*unit.names, *part.columns])
    batches = [sample.batch(names) for sample in samples]
    trained, later = (coverage_of(part, batch, True, SAMPLE_ROWS) for batch in batches)
    shares = {
        name: found.shares._replace(unseen=max(found.shares.unseen, later[name].shares.unseen))
        for name, found in trained.items()
    }
    profiles = stored_profiles((plan.columns[name] for name in unit.names), batches[0])
    return Receipt(unit.key, value=(shares, profiles))


def _exact_gaps(plan: Plan, train: Chain, value_counts: SavedCounts) -> dict[str, float]:
    """The share that is missing, for the columns of single values that were counted as they are."""
    rows = sum(unit.rows or 0 for unit in train.units)
    return {
        name: (rows - value_counts.rows_with_a_value(name)) / rows
        for name, column in plan.columns.items()
        if rows and not (column.is_list or train.is_converted(name))
        if value_counts.path(name).exists()
    }
