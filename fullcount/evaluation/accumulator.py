"""Turns scored rows into metrics in flat memory, for the Trainer and the Evaluator alike.

Each unit leaves its sums and its sorted runs on disk. What it leaves depends only on its rows, and
not on how they were batched or sliced. So both steps get the same metrics, to the last bit.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np

from fullcount.engine import Parallelism, reconcile, run_units
from fullcount.engine.kernels.buffers import concatenated
from fullcount.evaluation.metrics import MetricSpec, Sums, figures_of
from fullcount.evaluation.ranking import RankingUnit, Run, rank, record_bytes, sorted_records
from fullcount.storage.byte_ranges import local_range
from fullcount.storage.files import atomic_path

Key = TypeVar("Key", bound=Hashable)

# Scores in a run: few runs merge faster, and short ones sort faster.
_RUN_CELLS = 2**19
# With many classes, each run's fixed cost and place in memory would outweigh its rows.
_LEAST_RUN_ROWS = 2**12


@dataclass
class UnitResult:
    """What one model left on one unit. `runs` are by ranked class, and `fault` is a baseline's."""

    sums: Path
    runs: dict[int, list[Run]] = field(default_factory=dict)
    fault: str | None = None


class Accumulator:
    def __init__(self, spec: MetricSpec, path: Path, file: BinaryIO) -> None:
        self._spec, self._path, self._file = spec, path, file
        self._sums, self._pending = spec.zeros(), list[Sequence[np.ndarray]]()
        self._run_rows = max(_LEAST_RUN_ROWS, _RUN_CELLS // max(1, len(spec.ranked)))
        self.result = UnitResult(path.with_name(f"{path.name}.sums"))

    def add(
        self, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray, slices: np.ndarray
    ) -> None:
        """The arguments are those of `MetricSpec.add`."""
        arrays = labels, np.ascontiguousarray(scores), weights, slices
        self._spec.add(self._sums, *arrays)
        if self._spec.classes:
            self._pending.append(arrays)
            rows = self._pending_rows
            self._write_runs(rows - rows % self._run_rows)

    def close(self) -> None:
        self._write_runs(self._pending_rows)
        with atomic_path(self.result.sums) as path, path.open("wb") as file:
            file.writelines(array.data for array in self._sums)

    @property
    def _pending_rows(self) -> int:
        return sum(len(arrays[0]) for arrays in self._pending)

    def _write_runs(self, rows: int) -> None:
        """Writes the first `rows` of those pending."""
        if not rows:
            return
        arrays = list(map(concatenated, zip(*self._pending, strict=True)))
        self._pending = [[array[rows:] for array in arrays]]
        for first in range(0, rows, self._run_rows):
            labels, scores, weights, slices = (array[first:][: self._run_rows] for array in arrays)
            for ranked in self._spec.ranked:
                run = Run(self._path, self._file.tell(), len(labels))
                self.result.runs.setdefault(ranked, []).append(run)
                records = sorted_records(scores[:, ranked], labels == ranked, weights, slices)
                self._file.write(records.data)


@contextmanager
def accumulating(spec: MetricSpec, path: Path) -> Iterator[Accumulator]:
    """Its files appear at `path` only if the block succeeds."""
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        yield (accumulator := Accumulator(spec, path, file))
        accumulator.close()


def summarize(
    results: Mapping[Key, tuple[MetricSpec, Sequence[UnitResult]]],
    slicings: int,
    parallelism: Parallelism,
    folder: Path,
) -> dict[Key, list[dict[str, Any]]]:
    """For each key, merges its units into each slice's figures. One job ranks them all."""
    sums = {key: _total(spec, units) for key, (spec, units) in results.items()}
    plans = {
        key: [
            _ranking_unit(f"{number}-{ranked}", ranked, units, sums[key], slicings)
            for ranked in spec.ranked
        ]
        for number, (key, (spec, units)) in enumerate(results.items())
    }
    planned = [unit for plan in plans.values() for unit in plan]
    reconcile(planned, receipts := run_units(rank, planned, parallelism, folder, label="Ranking"))
    rankings = {receipt.unit: receipt.value for receipt in receipts}
    return {
        key: figures_of(spec, sums[key], [rankings[unit.key] for unit in plans[key]])
        for key, (spec, _) in results.items()
    }


def _total(spec: MetricSpec, results: Sequence[UnitResult]) -> Sums:
    total = spec.zeros()
    for result in results:
        path, offset = local_range(result.sums, 0, sum(array.nbytes for array in total))
        with open(path, "rb") as file:
            file.seek(offset)
            for array in total:
                array += np.fromfile(file, count=array.size).reshape(array.shape)
    return total


def _ranking_unit(
    key: str, ranked: int, results: Sequence[UnitResult], sums: Sums, slicings: int
) -> RankingUnit:
    runs = [run for result in results for run in result.runs.get(ranked, ())]
    by_class, rows = sums.confusion[0, ..., 0].sum(axis=1), int(sums.rows[0])
    totals = float(by_class[ranked]), float(np.delete(by_class, ranked).sum())
    size, sizes = rows * record_bytes(slicings), {"slicings": slicings, "slices": len(sums.rows)}
    return RankingUnit(key, "the sorted scores", size, rows, runs=runs, totals=totals, **sizes)
