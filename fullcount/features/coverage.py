"""Counts each column's missing and unseen values, so that new rows can be compared with old."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass
from operator import add

import numpy as np
import pyarrow as pa

from fullcount.engine.kernels.columns import has_any_value, is_list, is_present, take
from fullcount.features.plan import Plan, Shares

# Looking values up costs as much as encoding them, so only this many rows of a batch are.
_LOOKED_UP_ROWS = 2048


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


def _has_value(batch: pa.RecordBatch, name: str) -> np.ndarray:
    position = batch.schema.get_field_index(name)
    if position < 0 or is_list(batch.column(position).type):
        return has_any_value(batch, name)
    return is_present(batch.column(position))
