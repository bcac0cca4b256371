"""The files to be sharded, as a list of units that can be counted and read by row range."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from fullcount.artifacts.examples import open_dataset
from fullcount.engine import Ledger, Parallelism, Receipt, Unit, reconcile, run_units
from fullcount.errors import LedgerError, naming
from fullcount.kernels.columns import take
from fullcount.read_options import ReadOptions
from fullcount.readers.dataset import Dataset
from fullcount.sharding import streams
from fullcount.sharding.streams import Batches
from fullcount.storage.files import Scratch, work_area
from fullcount.storage.paths import Paths


@dataclass(frozen=True)
class RowFilter:
    """Keeps the rows that `mask` marks, given a batch with `column`. The rest count as `reason`."""

    column: str
    mask: Callable[[pa.RecordBatch], np.ndarray]
    reason: str


class CountedInput:
    _scratch: Scratch

    def __init__(
        self, datasets: Sequence[Dataset], parallelism: Parallelism, keep: RowFilter | None = None
    ) -> None:
        self._units = [(dataset, unit) for dataset in datasets for unit in dataset.units]
        self._parallelism = parallelism
        self._keep = keep
        self.schema = datasets[0].schema
        files: dict[tuple[int, str], list[int]] = {}
        for number, (dataset, unit) in enumerate(self._units):
            files.setdefault((id(dataset), unit.source), []).append(number)
        #: The numbers of each file's units, in input order.
        self.files = list(files.values())

    @classmethod
    def open(cls, path: Paths, options: ReadOptions | None = None, **others: Any) -> "CountedInput":
        scratch, parallelism = Scratch(), others.pop("parallelism", Parallelism())
        dataset = open_dataset(path, options or ReadOptions(), parallelism, scratch.path)
        counted = cls([dataset], parallelism, **others)
        counted._scratch = scratch
        return counted

    @property
    def ledger(self) -> Ledger:
        return self._census[0]

    @property
    def counts(self) -> list[int]:
        """The rows of each unit. Those that no manifest or footer gives are read to count them."""
        return self._census[1]

    def read(
        self, number: int, columns: Sequence[str] | None, rows: range | None = None
    ) -> Batches:
        """The rows of the unit `number` or, given `rows`, those of them."""
        dataset, unit = self._units[number]
        whole = self.counts[number] if self._keep else unit.rows
        if self._keep and whole != unit.rows:
            batches = self._read_kept(number, columns, self._keep)
            if rows is not None:
                batches = streams.in_slot(batches, 0, self.counts[number], rows)
        elif rows is None:
            batches = dataset.read(unit, columns)
        else:
            batches = dataset.read_rows(unit, rows.start, len(rows), columns)
        expected, found = whole if rows is None else len(rows), 0
        for batch in batches:
            found += batch.num_rows
            yield batch
        if expected not in (None, found):
            raise LedgerError(
                f"{unit.source} gave {found:,} rows where {expected:,} were counted before. "
                "Check that the file did not change during training."
            )

    def _read_kept(self, number: int, columns: Sequence[str] | None, keep: RowFilter) -> Batches:
        dataset, unit = self._units[number]
        needed = None if columns is None else list(dict.fromkeys([*columns, keep.column]))
        for batch in dataset.read(unit, needed):
            yield take(batch, np.flatnonzero(keep.mask(batch)))

    @cached_property
    def _census(self) -> tuple[Ledger, list[int]]:
        units = [Unit(str(i), u.source, u.size, u.rows) for i, (_, u) in enumerate(self._units)]
        if self._keep is None and all(unit.rows is not None for unit in units):
            receipts = [Receipt(unit.key, unit.rows or 0, unit.rows or 0) for unit in units]
        else:
            count = functools.partial(_count, units=self._units, keep=self._keep)
            # On this machine, whatever the runner: the trainer must be able to read them anyway.
            local = Parallelism(self._parallelism.worker_count, self._parallelism.memory_bytes)
            with work_area() as scratch:
                receipts = run_units(count, units, local, scratch, label="Counting rows")
        return reconcile(units, receipts), [receipt.rows_out for receipt in receipts]


def _count(unit: Unit, units: Sequence[tuple], keep: RowFilter | None) -> Receipt:
    dataset, inner = units[int(unit.key)]
    receipt = Receipt(unit.key)
    for batch in dataset.read(inner, [keep.column] if keep else []):
        receipt.rows_in += batch.num_rows
        with naming(unit.source):
            receipt.rows_out += int(keep.mask(batch).sum()) if keep else batch.num_rows
    if keep and receipt.rows_out < receipt.rows_in:
        receipt.dropped[keep.reason] = receipt.rows_in - receipt.rows_out
    return receipt
