"""The times of all the rows, in sorted runs on disk, so that any can be ranked in flat memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from fullcount.engine import Parallelism, Receipt, reconcile, run_units
from fullcount.errors import InputError, naming, quote
from fullcount.ingest.settings import TIME
from fullcount.ingest.shaping import Shaping
from fullcount.kernels.buffers import validity, words_of
from fullcount.kernels.columns import cast, is_list
from fullcount.readers.bundles import Bundle, bundled
from fullcount.readers.conversion import read_as
from fullcount.readers.dataset import Dataset, InputUnit
from fullcount.readers.readings import Reading, as_time, typed
from fullcount.storage.files import atomic_path

# The key of a row without a time. It is below every other.
NO_TIME = np.iinfo(np.int64).min
_RUN_ROWS = 2**20
_PROBES = 1024


@dataclass(frozen=True)
class TimeColumn:
    """Gives each row an int64 key in the order of its time: microseconds, unless it is a number."""

    name: str
    reading: Reading

    @classmethod
    def of(cls, name: str, kind: pa.DataType, reading: Reading, order: str | None) -> "TimeColumn":
        meant = typed(reading).type
        if is_list(kind) or meant not in ("int", "float", "date", "time", "string"):
            held = "lists" if is_list(kind) else f"values of type {meant}"
            raise InputError(
                f"{TIME}: {quote(name)} holds {held}. Name a column of dates or times."
            )
        return cls(name, Reading(meant) if meant in ("int", "float") else as_time(reading, order))

    @property
    def is_number(self) -> bool:
        return self.reading.type != "time"

    def keys(self, batch: pa.RecordBatch) -> np.ndarray:
        values = read_as(batch.column(self.name), self.reading, self.name)
        if values.null_count == len(values):
            return np.full(len(values), NO_TIME)
        if self.reading.type != "float":
            return np.where(validity(values), words_of(values), NO_TIME)
        numbers = cast(values, pa.float64()).to_numpy(zero_copy_only=False) + 0.0
        return np.where(np.isfinite(numbers), _mirrored(numbers.view(np.int64)), NO_TIME)

    def spell(self, key: int) -> str | int | float:
        if self.reading.type == "float":
            return _mirrored(np.array([key])).view(np.float64).item()
        if self.is_number:
            return key
        return str(np.datetime64(key, "us")).removesuffix(".000000") + "Z" * self.reading.is_utc


def _mirrored(bits: np.ndarray) -> np.ndarray:
    """Puts the bits of doubles in their order as integers. It is its own inverse."""
    return bits ^ (bits >> 63 & np.iinfo(np.int64).max)


@dataclass(frozen=True)
class _Run:
    """`rows` sorted keys, from `first` to `last`, at `offset` in `path`."""

    path: Path
    offset: int
    rows: int
    first: int
    last: int


@dataclass(frozen=True)
class Timeline:
    runs: Sequence[_Run]

    @property
    def rows(self) -> int:
        return sum(run.rows for run in self.runs)

    @property
    def span(self) -> tuple[int, int]:
        return min(run.first for run in self.runs), max(run.last for run in self.runs)

    def rows_before(self, keys: Sequence[int]) -> np.ndarray:
        probes, total = np.array(keys, np.int64), np.zeros(len(keys), np.int64)
        for run in self.runs:
            if ((run.first < probes) & (probes <= run.last)).any():
                total += np.memmap(run.path, np.int64, "r", run.offset, run.rows).searchsorted(
                    probes
                )
            else:
                total += run.rows * (probes > run.last)
        return total

    def key_at(self, rank: int) -> int:
        """That of the row with `rank` rows before it."""
        low, high = self.span
        while low < high:
            probes = [low + (high + 1 - low) * step // _PROBES for step in range(_PROBES)]
            place = int(np.searchsorted(self.rows_before(probes), rank, "right"))
            low, high = probes[place - 1], probes[place] - 1 if place < _PROBES else high
        return low


def survey_times(
    dataset: Dataset, shaping: Shaping, column: TimeColumn, parallelism: Parallelism, work_dir: Path
) -> Timeline:
    """Of the rows that pass the filter."""
    bundles, folder = bundled(dataset.units), work_dir / "times"
    work = partial(_sort_times, dataset=dataset, shaping=shaping, column=column, folder=folder)
    receipts = run_units(work, bundles, parallelism, work_dir, label="Finding times", resume="")
    reconcile(bundles, receipts)
    return Timeline([run for receipt in receipts for run in receipt.value])


def _sort_times(
    bundle: Bundle, dataset: Dataset, shaping: Shaping, column: TimeColumn, folder: Path
) -> Receipt:
    receipt, path = Receipt(bundle.key, value=[]), folder / bundle.key

    def keys_of(unit: InputUnit) -> Iterator[np.ndarray]:
        for batch in dataset.read(unit, shaping.sources([column.name])):
            receipt.rows_in = receipt.rows_out = receipt.rows_in + batch.num_rows
            with naming(unit.source):
                keys = column.keys(shaping(batch, [column.name]))
            yield keys[keys != NO_TIME]

    with atomic_path(path) as temporary, temporary.open("wb") as file:
        for keys in _sorted_runs(own for unit in bundle.units for own in keys_of(unit)):
            receipt.value.append(_Run(path, file.tell(), len(keys), *keys[[0, -1]].tolist()))
            file.write(keys.data)
    return receipt


def _sorted_runs(parts: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    held: list[np.ndarray] = []
    for part in filter(len, parts):
        held.append(part)
        if sum(map(len, held)) >= _RUN_ROWS:
            yield np.sort(np.concatenate(held))
            held = []
    if held:
        yield np.sort(np.concatenate(held))
