"""Divides the training rows as the splits were divided: at random, by a key, or by time.

Whatever learns on some training rows and is judged on others uses this, so that it is judged as the
eval rows will judge it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fullcount.data.column_formats import ColumnFormat
from fullcount.data.conversion import single_values
from fullcount.data.ingest.time_split import TimeColumn
from fullcount.data.readers.dataset import Chain, ChainUnit
from fullcount.data.sampling import draws_for
from fullcount.engine import Parallelism, Receipt, reconcile, run_units
from fullcount.engine.kernels.columns import make_batch, named_columns
from fullcount.engine.kernels.hashing import GOLDEN_GAMMA, hash_keys, hash_rows
from fullcount.errors import naming
from fullcount.storage.files import atomic_path

FOLDS = 5
# Rows with one key share one of this many groups, so that a row's group is one byte.
GROUPS = 256
# The groups under a split by time. A row in the gap is neither learned from nor judged on.
EARLY, LATEST, GAP = range(3)
# In transformed examples, the group of each training row. The second has a bit for LATEST instead.
GROUPS_FILE, LATEST_FILE = "_groups.bin", "_latest.bits"


@dataclass(frozen=True)
class Folding:
    """With neither `keys` nor `time`, each row stands alone.

    Attributes:
        keys: Rows that agree in these columns stay together.
        starts: Where each period after the first starts. The last period has the latest rows.
        ends: For each of those, where the rows that it may learn from end.
    """

    keys: Sequence[str] = ()
    time: TimeColumn | None = None
    starts: Sequence[int] = ()
    ends: Sequence[int] = ()

    @classmethod
    def of(cls, details: Mapping[str, Any]) -> "Folding":
        """From the manifest that ExampleGen wrote."""
        if latest := (by_time := details.get("time_split") or {}).get("latest"):
            time = TimeColumn(by_time["column"], ColumnFormat(**latest["reading"]))
            starts = latest.get("starts") or [latest["key"]]
            return cls((), time, starts, latest.get("ends", starts))
        if details.get("copies_together"):
            return cls(sorted(details["readings"].keys() - details.get("row_ids", ())))
        return cls([details["split_by"]] if "split_by" in details else ())

    @property
    def kind(self) -> str:
        return "time" if self.time else "key" if self.keys else "random"

    @property
    def columns(self) -> list[str]:
        return [self.time.name] if self.time else list(self.keys)

    @property
    def sources(self) -> np.ndarray:
        """For each fold, the parts that it may learn from: all others, or the earlier ones."""
        if self.time:
            return np.tri(len(self.starts) + 1, k=-1, dtype=bool)
        return ~np.eye(FOLDS, dtype=bool)

    def folds(self, batch: pa.RecordBatch, row_numbers: np.ndarray) -> np.ndarray:
        """`row_numbers` are the rows' places in their unit."""
        if self.time:
            return np.searchsorted(self.starts, self.times(batch), "right")
        return self.groups(batch, row_numbers).astype(np.intp) * FOLDS // GROUPS

    def parts(self, batch: pa.RecordBatch, row_numbers: np.ndarray) -> np.ndarray:
        """A row's fold, but for a row in a gap, which counts towards a later one."""
        if self.time:
            return np.searchsorted(self.ends, self.times(batch), "right")
        return self.folds(batch, row_numbers)

    def groups(self, batch: pa.RecordBatch, row_numbers: np.ndarray) -> np.ndarray:
        if self.time:
            is_latest, is_late = (self.times(batch) >= at[-1] for at in (self.starts, self.ends))
            return np.select([is_latest, is_late], [LATEST, GAP], EARLY).astype(np.uint8)
        # By a hash of the number, since rows may have a period.
        groups = (row_numbers.astype(np.uint64) * GOLDEN_GAMMA >> np.uint64(56)).astype(np.uint8)
        if not (keys := {n: c for n, c in named_columns(batch).items() if n in self.keys}):
            return groups
        rows = make_batch(keys, len(batch))
        hashes = hash_keys(rows.column(0)) if len(self.keys) == 1 else hash_rows(rows)
        return np.where(hashes == 0, groups, draws_for(hashes, 0) * GROUPS).astype(np.uint8)

    def times(self, batch: pa.RecordBatch) -> np.ndarray:
        assert self.time
        values = single_values(batch.column(name := self.time.name), name)
        return self.time.keys(make_batch({name: values}, len(batch)))


def write_groups(
    folding: Folding,
    train: Chain,
    path: Path,
    parallelism: Parallelism,
    folder: Path,
    kept: Callable[[pa.RecordBatch], Any] | None = None,
) -> None:
    """Writes each row's group as a byte, in the rows' order. `kept` picks a batch's rows."""
    work = partial(_write_unit, folding=folding, train=train, folder=folder, kept=kept)
    receipts = run_units(work, train.units, parallelism, folder, label="Finding folds")
    reconcile(train.units, receipts)
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        file.writelines((folder / unit.key).read_bytes() for unit in train.units)


def _write_unit(
    unit: ChainUnit,
    folding: Folding,
    train: Chain,
    folder: Path,
    kept: Callable[[pa.RecordBatch], Any] | None,
) -> Receipt:
    rows = 0
    with atomic_path(folder / unit.key) as path, path.open("wb") as file, naming(unit.source):
        for batch in train.read(unit, None if kept else folding.columns):
            groups = folding.groups(batch, rows + np.arange(len(batch)))
            file.write((groups[kept(batch)] if kept else groups).data)
            rows += len(batch)
    return Receipt(unit.key, rows, rows)


def stored_groups(uri: Path, details: Mapping[str, Any]) -> tuple[str, bytes] | None:
    """The Folding's kind and the groups that Transform left with these transformed examples."""
    if (uri / GROUPS_FILE).exists():
        return details["folding"], (uri / GROUPS_FILE).read_bytes()
    if (uri / LATEST_FILE).exists():
        bits = np.unpackbits(np.fromfile(uri / LATEST_FILE, np.uint8))
        return "time", bits[: details["split_rows"]["train"]].tobytes()
    return None
