"""Partitions a table by key into buckets on disk, so that each bucket fits in memory."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fullcount.data.ingest.blocks import Block, read_block, spill_file, write_buckets
from fullcount.data.ingest.time_split import MISSING_TIME, NO_TIME
from fullcount.data.odd_cells import OddRows, check_odd_cells
from fullcount.data.readers.dataset import UnitGroup, group_units, joined
from fullcount.data.related.keys import KEY, TIME, KeyedBatch
from fullcount.data.related.plan import NEVER, Grouping, TablePlan
from fullcount.data.related.reading import Progress, TableReader, no_rows
from fullcount.data.times import DAY
from fullcount.engine import Ledger, Parallelism, Receipt, always, reconcile, run_units
from fullcount.engine.kernels.columns import make_batch
from fullcount.engine.kernels.hash_table import count_values
from fullcount.engine.kernels.hashing import hash_bytes
from fullcount.errors import naming
from fullcount.storage.digests import check_unchanged
from fullcount.storage.files import atomic_path

MISSING_KEY = "missing_key"
# A bucket's cells. With its index, each takes about 30 bytes. No setting changes the buckets.
BUCKET_CELLS = 2**22
# What an event's key, time and place in the index weigh, in cells.
EVENT_CELLS = 3
_MOST_BUCKETS = 4096
# Rows are gathered up to this many, so that each bucket gets blocks of some size.
_ROWS_AT_ONCE = 2**18
_TIMES_A_BATCH = 64
_UNCOUNTED_ROW_BYTES = 20


def buckets_of(keys: pa.Array, count: int) -> np.ndarray:
    if count == 1:
        return np.zeros(len(keys), np.int64)
    return (hash_bytes(keys) % np.uint64(count)).astype(np.int64)


@dataclass(frozen=True)
class Partitions:
    """A table's events for one grouping: each bucket's blocks, in the order of the files.

    Attributes:
        empty: A batch with their columns.
        without_key: How many of the table's other rows lack this key.
    """

    grouping: Grouping
    buckets: Sequence[Sequence[Block]]
    empty: pa.RecordBatch
    without_key: int

    @property
    def rows(self) -> int:
        return sum(block.rows for blocks in self.buckets for block in blocks)


def read_events(blocks: Sequence[Block], columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    """Only these columns stay in memory, beside the key and the time."""
    for block in blocks:
        events, names = read_block(block), [KEY, TIME, *columns]
        is_whole = len(names) == events.num_columns
        copy = (lambda column: column) if is_whole else (lambda column: pa.concat_arrays([column]))
        yield make_batch({name: copy(events[name]) for name in names}, len(events))


@dataclass(frozen=True)
class PartitionedTable:
    """A table on disk.

    Attributes:
        times: A sorted sample of the times at which its rows became known, with both ends.
        days: How many became known on each day since 1970.
    """

    plan: TablePlan
    partitions: Sequence[Partitions]
    ledger: Ledger
    times: np.ndarray
    days: Counter[int]

    @property
    def stale_after(self) -> int:
        return self.plan.stale_after(int(self.times[-1])) if len(self.times) else NEVER

    def time_ranges(self, most: int, shortest: int) -> list[tuple[int, int]]:
        """Cuts all of time into ranges that hold about as many events each."""
        cuts = self.times[:1].tolist()
        for cut in self.times[np.arange(1, most) * len(self.times) // most].tolist():
            if cut - cuts[-1] >= max(1, shortest):
                cuts.append(cut)
        return list(pairwise([NO_TIME, *cuts[1:], NEVER]))


@dataclass
class _Written:
    """`blocks` are by grouping and bucket. `receipts` and `odd` are by unit of the group."""

    blocks: dict[tuple[int, int], list[Block]] = field(default_factory=lambda: defaultdict(list))
    without_key: Counter[int] = field(default_factory=Counter)
    times: list[int] = field(default_factory=list)
    days: Counter[int] = field(default_factory=Counter)
    receipts: list[Receipt] = field(default_factory=list)
    odd: list[Mapping[str, OddRows]] = field(default_factory=list)


def partition_table(
    reader: TableReader, plan: TablePlan, parallelism: Parallelism, work_dir: Path
) -> PartitionedTable:
    """Once for each of the plan's groupings, with the columns that its features read."""
    units, folder = reader.dataset.units, work_dir / "events" / plan.key
    rows = sum(u.size // _UNCOUNTED_ROW_BYTES if u.rows is None else u.rows for u in units)
    cells = (rows * (len(grouping.value_columns) + EVENT_CELLS) for grouping in plan.groupings)
    counts = [int(np.clip(math.ceil(n / BUCKET_CELLS), 1, _MOST_BUCKETS)) for n in cells]
    work, groups = partial(_partition, reader, plan, counts, folder), group_units(units)
    label = f"Reading {plan.name}"
    receipts = run_units(work, groups, parallelism, folder, label=label, resume="", stays=always)
    check_unchanged(reader.dataset.file_states)
    reconcile(groups, receipts)
    written: list[_Written] = [receipt.value for receipt in receipts]
    ledger = reconcile(units, [receipt for part in written for receipt in part.receipts])
    odd = [found for part in written for found in part.odd]
    check_odd_cells(reader.dataset, odd, ledger.total.rows_in, plan.formats)
    partitions = [
        Partitions(
            grouping,
            [[b for part in written for b in part.blocks.get((at, n), ())] for n in range(count)],
            KeyedBatch(no_rows(reader), plan.formats).events(plan, grouping),
            sum(part.without_key[at] for part in written),
        )
        for at, (grouping, count) in enumerate(zip(plan.groupings, counts, strict=True))
    ]
    times = np.array(sorted(time for part in written for time in part.times), np.int64)
    days = Counter[int]()
    for part in written:
        days.update(part.days)
    return PartitionedTable(plan, partitions, ledger + reader.dataset.set_aside, times, days)


def _partition(
    reader: TableReader, plan: TablePlan, counts: Sequence[int], folder: Path, group: UnitGroup
) -> Receipt:
    written, path = _Written(), folder / group.key

    def usable_rows(unit: Any) -> Iterator[pa.RecordBatch]:
        progress = Progress()
        with naming(unit.source):
            for batch in reader.read(unit, progress):
                keyed = KeyedBatch(batch, plan.formats)
                has_time = keyed.known_at(plan) != NO_TIME
                has_key = np.logical_or.reduce(
                    [keyed.has_key(g.key_columns) for g in plan.groupings]
                )
                progress.dropped[MISSING_TIME] += int((~has_time).sum())
                progress.dropped[MISSING_KEY] += int((has_time & ~has_key).sum())
                is_usable = has_time & has_key
                yield batch if is_usable.all() else batch.filter(pa.array(is_usable))
        written.receipts.append(progress.receipt(unit))
        written.odd.append(progress.odd)

    with atomic_path(path) as temporary, spill_file(temporary) as file:
        batches = (batch for unit in group.units for batch in usable_rows(unit))
        for batch in filter(len, joined(batches, _ROWS_AT_ONCE)):
            times = (keyed := KeyedBatch(batch, plan.formats)).known_at(plan)
            sampled = times[:: max(1, len(times) // _TIMES_A_BATCH)]
            written.times += [int(times.min()), int(times.max()), *sampled.tolist()]
            days, rows = count_values([pa.array(times // DAY)])
            written.days.update(dict(zip(days.to_pylist(), rows.tolist(), strict=True)))
            for at, (grouping, count) in enumerate(zip(plan.groupings, counts, strict=True)):
                events = keyed.events(plan, grouping)
                written.without_key[at] += len(batch) - len(events)
                buckets = buckets_of(events[KEY], count)
                for bucket, block in write_buckets(events, buckets, file, str(group.source), path):
                    written.blocks[at, bucket].append(block)
    written.blocks = dict(written.blocks)
    total = reconcile(group.units, written.receipts).total
    # Rows out are those that reached the file, whatever the units claim.
    stored = sum(b.rows for (at, _), blocks in written.blocks.items() for b in blocks if at == 0)
    dropped = dict(total.rows_dropped)
    return Receipt(
        group.key, total.rows_in, stored + written.without_key[0], dropped, value=written
    )
