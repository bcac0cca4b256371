"""Samples rows by a hash of their places, so that neither their order nor their batches matter."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa

from fullcount.data.readers.dataset import Chain, UnitGroup, group_units
from fullcount.data.readers.schemas import concatenate
from fullcount.engine import Parallelism, Receipt, Unit, reconcile, run_units
from fullcount.engine.kernels.columns import make_batch
from fullcount.engine.kernels.hashing import GOLDEN_GAMMA, mix
from fullcount.engine.kernels.selection import reordered

Item = TypeVar("Item")

# No unit has this many rows, so the rows of uncounted ones still get different places.
_UNCOUNTED_ROWS = 2**40
_SAMPLE_ROWS, _SAMPLE_BYTES = 50_000, 32 * 2**20


def draws_for(places: np.ndarray, *seeds: int) -> np.ndarray:
    """For each place a random number from 0 up to 1, which only the seeds change."""
    start = np.random.SeedSequence(seeds).generate_state(1, np.uint64)
    mixed = mix.py_func(places.astype(np.uint64) * GOLDEN_GAMMA + start)  # type: ignore[attr-defined]
    return (mixed >> np.uint64(11)).astype(np.int64) * 2.0**-53


def evenly_spaced(items: Sequence[Item], most: int) -> Sequence[Item]:
    """At most this many of the items, or all if that is 0."""
    count = min(most or len(items), len(items))
    return [items[(2 * at + 1) * len(items) // (2 * count)] for at in range(count)]


def first_places(units: Sequence[Unit]) -> list[int]:
    """The place of each unit's first row."""
    counts = (_UNCOUNTED_ROWS if unit.rows is None else unit.rows for unit in units)
    return list(accumulate(counts, initial=0))[:-1]


def sample_rows(
    chain: Chain,
    names: Sequence[str],
    parallelism: Parallelism,
    work_dir: Path,
    most_rows: int = 0,
    most_units: int = 0,
) -> tuple[pa.RecordBatch, int]:
    """Some rows from all over the chain, in random order, and how many were read for that.

    With `most_units`, only that many groups of units are read.
    """
    groups = evenly_spaced(group_units(chain.units), most_units) if names else []
    is_counted = all(group.rows is not None for group in groups)
    sizes = {group.key: (group.rows if is_counted else group.size) or 0 for group in groups}
    shares = {key: size / max(1, sum(sizes.values())) for key, size in sizes.items()}
    places = dict(zip((unit.key for unit in chain.units), first_places(chain.units), strict=True))
    sampler = _Sampler(chain, names, most_rows or _SAMPLE_ROWS, shares, places)
    receipts = run_units(sampler, groups, parallelism, work_dir, label="Sampling")
    total = reconcile(groups, receipts).total.rows_in
    if not (parts := [receipt.value for receipt in receipts if receipt.value]):
        return make_batch({}, 0), 0
    return _lowest(parts, total)[0], total


# Rows, and the draw of each.
_Drawn = tuple[pa.RecordBatch, np.ndarray]


@dataclass(frozen=True)
class _Sampler:
    """Called with each group of units, of which it keeps the rows with the lowest draws."""

    chain: Chain
    names: Sequence[str]
    most_rows: int
    shares: dict[str, float]
    places: dict[str, int]

    def __call__(self, group: UnitGroup) -> Receipt:
        share, kept, rows = self.shares[group.key], list[_Drawn](), 0
        quota = max(1, math.ceil(share * self.most_rows))
        for batch in group.batches(lambda unit: self.chain.read(unit, self.names)):
            draws = draws_for(self.places[group.key] + rows + np.arange(len(batch)), 0)
            rows += len(batch)
            # Taking rows of lists costs several times their size, so take few more than can stay.
            fitting = share * _SAMPLE_BYTES * len(batch) / max(1, batch.nbytes)
            drawn = _lowest([(batch, draws)], min(quota, 1 + int(2 * fitting)))
            kept = [_lowest([*kept, drawn], quota) if kept else drawn]
            if (size := kept[0][0].nbytes) > share * _SAMPLE_BYTES:
                quota = max(1, int(len(kept[0][1]) * share * _SAMPLE_BYTES / size))
        if kept and len(kept[0][1]) > quota:  # A slice would be pickled with all of its batch.
            kept = [_lowest(kept, quota)]
        return Receipt(group.key, rows, rows, value=kept and kept[0])


def _lowest(parts: Sequence[_Drawn], count: int) -> _Drawn:
    rows = concatenate([batch for batch, _ in parts])
    draws = np.concatenate([draws for _, draws in parts])
    chosen = np.argpartition(draws, min(count, len(draws)) - 1)[:count]
    chosen = chosen[np.argsort(draws[chosen])]
    return reordered(rows, chosen), draws[chosen]
