"""Counts each column's missing and unseen values, so that new rows can be compared with old."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from operator import add

import numpy as np
import pyarrow as pa

from fullcount.data.readers.dataset import Chain
from fullcount.engine.kernels.columns import has_any_value, is_list, is_present, take
from fullcount.errors import naming
from fullcount.features.plan import Plan, Shares

# Looking values up costs as much as encoding them, so only this many rows of a batch are.
_LOOKED_UP_ROWS = 2048
# The usual shares of a split with more rows are measured on this many stretches of it.
_STRETCHES, _STRETCH_ROWS = 4, 8192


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


def coverage_of(plan: Plan, batch: pa.RecordBatch, is_derived: bool = False) -> dict[str, Coverage]:
    """For the plan's input columns, and for its derived ones that have a vocabulary."""
    coverage = {
        name: Coverage(len(batch), len(batch) - int(_has_value(batch, name).sum()))
        for name in plan.derivation.sources(plan.columns)
    }
    if not plan.categories:
        return coverage
    if len(batch) > _LOOKED_UP_ROWS:  # At random, since rows may have a period.
        rows = np.random.default_rng(0).choice(len(batch), _LOOKED_UP_ROWS, replace=False)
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


def usual_shares(plan: Plan, train: Chain, evaluation: Chain) -> dict[str, Shares]:
    """What is missing in `train`, and what is unseen there or, if that is more, in `evaluation`."""
    trained, later = _sampled(plan, train), _sampled(plan, evaluation) if plan.categories else {}
    return {
        name: found.shares._replace(
            unseen=max(found.shares.unseen, later.get(name, Coverage()).shares.unseen)
        )
        for name, found in trained.items()
    }


def _has_value(batch: pa.RecordBatch, name: str) -> np.ndarray:
    position = batch.schema.get_field_index(name)
    if position < 0 or is_list(batch.column(position).type):
        return has_any_value(batch, name)
    return is_present(batch.column(position))


def _sampled(plan: Plan, chain: Chain) -> dict[str, Coverage]:
    parts = []
    for source, batch in _stretches(chain, plan.derivation.behind(plan.columns)):
        with naming(source):
            parts.append(coverage_of(plan, batch, is_derived=True))
    return total_coverage(parts)


def _stretches(chain: Chain, names: Sequence[str]) -> Iterator[tuple[str, pa.RecordBatch]]:
    """Evenly spaced rows and their files. A unit that is not counted yet is taken for a stretch."""
    sizes = [_STRETCH_ROWS if unit.rows is None else unit.rows for unit in chain.units]
    total, stretches = sum(sizes), [(0, sum(sizes))]
    if total > _STRETCHES * _STRETCH_ROWS:
        firsts = np.linspace(0, total - _STRETCH_ROWS, _STRETCHES).astype(int).tolist()
        stretches = [(first, first + _STRETCH_ROWS) for first in firsts]
    start = 0
    for unit, size in zip(chain.units, sizes, strict=True):
        dataset, inner = chain.datasets[unit.dataset], chain.inner_unit(unit)
        for low, high in stretches:
            first, end = max(low - start, 0), min(high - start, size)
            for batch in dataset.read_rows(inner, first, end - first, names):
                yield unit.source, batch
        start += size
