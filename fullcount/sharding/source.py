"""The files to be sharded, as a list of parts that can be counted and read by row range."""

import functools
import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from fullcount.engine import Ledger, Parallelism, Receipt, Unit, reconcile, run_units, work_area
from fullcount.errors import InputError, LedgerError
from fullcount.formats import Dataset, ReadOptions, open_dataset
from fullcount.formats.files import Paths
from fullcount.sharding import streams
from fullcount.sharding.streams import Batches


@dataclass(frozen=True)
class RowFilter:
    """Keeps the rows that `mask` marks, given a batch with `column`. The rest count as `reason`."""

    column: str
    mask: Callable[[pa.RecordBatch], np.ndarray]
    reason: str


class Source:
    def __init__(
        self, datasets: Sequence[Dataset], parallelism: Parallelism, keep: RowFilter | None = None
    ) -> None:
        self._parts = [(dataset, unit) for dataset in datasets for unit in dataset.units]
        self._parallelism = parallelism
        self._keep = keep
        self.schema = datasets[0].schema
        files: dict[tuple[int, str], list[int]] = {}
        for part, (dataset, unit) in enumerate(self._parts):
            files.setdefault((id(dataset), unit.source), []).append(part)
        #: The parts of each file, in input order.
        self.files = list(files.values())

    @classmethod
    def open(
        cls,
        path: Paths,
        options: ReadOptions | None = None,
        parallelism: Parallelism | None = None,
        keep: RowFilter | None = None,
    ) -> "Source":
        parallelism = parallelism or Parallelism()
        scratch = tempfile.mkdtemp(prefix="fullcount-")
        try:
            dataset = open_dataset(path, options or ReadOptions(), parallelism, scratch)
        except BaseException:
            shutil.rmtree(scratch, ignore_errors=True)
            raise
        source = cls([dataset], parallelism, keep)
        weakref.finalize(source, shutil.rmtree, scratch, ignore_errors=True)
        return source

    @property
    def ledger(self) -> Ledger:
        return self._census[0]

    @property
    def counts(self) -> list[int]:
        """The rows of each part. Those that no manifest or footer gives are read to count them."""
        return self._census[1]

    def read(self, part: int, columns: Sequence[str] | None, rows: range | None = None) -> Batches:
        """A part's rows or, given `rows`, those of them."""
        dataset, unit = self._parts[part]
        whole = self.counts[part] if self._keep else unit.rows
        if self._keep and whole != unit.rows:
            batches = self._read_kept(part, columns, self._keep)
            if rows is not None:
                batches = streams.in_slot(batches, 0, self.counts[part], rows)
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

    def _read_kept(self, part: int, columns: Sequence[str] | None, keep: RowFilter) -> Batches:
        dataset, unit = self._parts[part]
        needed = None if columns is None else list(dict.fromkeys([*columns, keep.column]))
        for batch in dataset.read(unit, needed):
            yield streams.take(batch, np.flatnonzero(keep.mask(batch)))

    @cached_property
    def _census(self) -> tuple[Ledger, list[int]]:
        units = [Unit(str(i), u.source, u.size, u.rows) for i, (_, u) in enumerate(self._parts)]
        if self._keep is None and all(unit.rows is not None for unit in units):
            receipts = [Receipt(unit.key, unit.rows or 0, unit.rows or 0) for unit in units]
        else:
            count = functools.partial(_count, parts=self._parts, keep=self._keep)
            # On this machine, whatever the runner: the trainer must be able to read them anyway.
            local = Parallelism(self._parallelism.worker_count, self._parallelism.memory_bytes)
            with work_area(None, "fullcount") as scratch:
                receipts = run_units(count, units, local, scratch, label="Counting rows")
        return reconcile(units, receipts), [receipt.rows_out for receipt in receipts]


def _count(unit: Unit, parts: Sequence[tuple], keep: RowFilter | None) -> Receipt:
    dataset, part = parts[int(unit.key)]
    receipt = Receipt(unit.key)
    for batch in dataset.read(part, [keep.column] if keep else []):
        receipt.rows_in += batch.num_rows
        try:
            receipt.rows_out += int(keep.mask(batch).sum()) if keep else batch.num_rows
        except InputError as error:
            raise InputError(f"{unit.source}: {error}") from None
    if keep and receipt.rows_out < receipt.rows_in:
        receipt.dropped[keep.reason] = receipt.rows_in - receipt.rows_out
    return receipt
