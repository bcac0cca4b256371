"""The Evaluator's main job: scores a unit's rows, and leaves their sums and sorted runs.

Runs the Evaluator's two jobs, and gives each model's figures on each group of splits.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from fullcount.data.readers.dataset import Chain, ChainUnit, Columns
from fullcount.engine import (
    Ledger,
    Needs,
    Parallelism,
    Receipt,
    always,
    map_in_order,
    reconcile,
    run_units,
)
from fullcount.engine.kernels.buffers import concatenated
from fullcount.engine.runner import shares_only_a_store
from fullcount.errors import InputError, naming
from fullcount.evaluation.labels import Labelled, Labeller
from fullcount.evaluation.metrics import Measure, Sums, figures_of
from fullcount.evaluation.ranking import RankingUnit, Run, rank, record_bytes, sorted_records
from fullcount.evaluation.slices import Slices
from fullcount.storage.files import atomic_path, check_disk
from fullcount.storage.spans import located

MODEL, BASELINE = "model", "baseline"
# Scores in a run: few runs merge faster, and short ones sort faster.
_RUN_CELLS = 2**19


class ScoredModel(NamedTuple):
    """It scores the chain's datasets before `end`."""

    score: Callable[[pa.RecordBatch], np.ndarray]
    measure: Measure
    end: int


@dataclass
class Account:
    """Of one contestant on one unit. `runs` are by ranked class, and `fault` is a baseline's."""

    sums: Path
    runs: dict[int, list[Run]] = field(default_factory=dict)
    fault: str | None = None


class _Tally:
    def __init__(self, measure: Measure, path: Path, file: BinaryIO) -> None:
        self._measure, self._path, self._file = measure, path, file
        self._sums, self._pending = measure.zeros(), list[Sequence[np.ndarray]]()
        self.account = Account(path.with_name(f"{path.name}.sums"))

    def add(self, rows: Labelled, scores: np.ndarray, slices: np.ndarray) -> None:
        parts = rows.labels, np.ascontiguousarray(rows.kept(scores)), rows.weights, slices
        self._measure.add(self._sums, *parts)
        if self._measure.classes:
            self._pending.append(parts)
            if sum(len(own[0]) for own in self._pending) * len(self._measure.ranked) >= _RUN_CELLS:
                self._write_runs()

    def close(self) -> None:
        self._write_runs()
        with atomic_path(self.account.sums) as path, path.open("wb") as file:
            file.writelines(own.data for own in self._sums)

    def _write_runs(self) -> None:
        if not self._pending:
            return
        labels, scores, weights, slices = map(concatenated, zip(*self._pending, strict=True))
        self._pending = []
        for ranked in self._measure.ranked:
            run = Run(self._path, self._file.tell(), len(labels))
            self.account.runs.setdefault(ranked, []).append(run)
            self._file.write(
                sorted_records(scores[:, ranked], labels == ranked, weights, slices).data
            )


@dataclass(frozen=True)
class Scoring:
    """Called with each unit. The receipt's value has an Account for each of its contestants."""

    chain: Chain
    columns: Columns
    batch_rows: int
    labeller: Labeller
    encoder: Callable[[Labelled, Receipt], Labelled]
    slices: Slices
    scored_models: Mapping[str, ScoredModel]
    folder: Path

    def __call__(self, unit: ChainUnit) -> Receipt:
        receipt, tallies = Receipt(unit.key), {}
        with ExitStack() as stack, naming(unit.source):
            for name, own in self.scored_models.items():
                if unit.dataset < own.end:
                    path = self.folder / f"{unit.key}-{name}"
                    file = stack.enter_context(stack.enter_context(atomic_path(path)).open("wb"))
                    tallies[name] = _Tally(own.measure, path, file)

            def scored(item: tuple[Labelled, np.ndarray]) -> tuple[Any, ...]:
                return *item, self._scores(item[0].batch, tallies)

            for rows, slices, scores in map_in_order(scored, self._labelled(unit, receipt)):
                receipt.rows_out += len(rows.labels)
                for name, own_scores in scores.items():
                    tallies[name].add(rows, own_scores, slices)
            for tally in tallies.values():
                tally.close()
        receipt.value = {name: tally.account for name, tally in tallies.items()}
        return receipt

    def _labelled(self, unit: ChainUnit, receipt: Receipt) -> Iterator[tuple[Labelled, np.ndarray]]:
        """With the slices of the rows that count."""
        for batch in self.chain.read(unit, self.columns, self.batch_rows):
            slices = self.slices.of_rows(unit, receipt.rows_in, len(batch))
            rows = self.encoder(self.labeller(batch, receipt), receipt)
            if rows.keep.any():
                yield rows, rows.kept(slices if rows.places is None else slices[rows.places])

    def _scores(
        self, batch: pa.RecordBatch, tallies: Mapping[str, _Tally]
    ) -> dict[str, np.ndarray]:
        """Rows that a baseline cannot read are no fault of the new model's."""
        scores = {MODEL: self.scored_models[MODEL].score(batch)}
        if BASELINE in tallies and not (account := tallies[BASELINE].account).fault:
            try:
                scores[BASELINE] = self.scored_models[BASELINE].score(batch)
            except InputError as error:
                account.fault = str(error)
        return scores


class Measured(NamedTuple):
    """`figures` has a line for each slice, by group and contestant. `fault` is the baseline's."""

    ledger: Ledger
    figures: Mapping[tuple[str, str], list[dict[str, Any]]]
    fault: str | None


def measure(
    scoring: Scoring, groups: Sequence[str], parallelism: Parallelism, needs: Needs
) -> Measured:
    """`groups` names the group of each of the chain's datasets."""
    units, folder, slicings = scoring.chain.units, scoring.folder, scoring.slices.slicings
    if not shares_only_a_store(parallelism, folder):
        _check_room(scoring, folder)
    receipts = run_units(
        scoring, units, parallelism, folder, label="Scoring", needs=needs, resume="", stays=always
    )
    ledger = reconcile(units, receipts)
    accounts: dict[tuple[str, str], list[Account]] = {
        (group, name): []
        for name, own in scoring.scored_models.items()
        for group in groups[: own.end]
    }
    for unit, receipt in zip(units, receipts, strict=True):
        for name, account in receipt.value.items():
            accounts[groups[unit.dataset], name].append(account)
    faults = {key: a.fault for key, own in accounts.items() for a in reversed(own) if a.fault}
    measures = {key: scoring.scored_models[key[1]].measure for key in accounts if key not in faults}
    sums = {key: _added(own, accounts[key], slicings) for key, own in measures.items()}
    plans = {
        key: [
            _ranking_unit(f"{place}-{ranked}", ranked, accounts[key], sums[key], slicings)
            for ranked in own.ranked
        ]
        for place, (key, own) in enumerate(measures.items())
    }
    planned = [unit for own in plans.values() for unit in own]
    reconcile(planned, done := run_units(rank, planned, parallelism, folder, label="Ranking"))
    rankings = {receipt.unit: receipt.value for receipt in done}
    figures = {
        key: figures_of(measures[key], sums[key], [rankings[unit.key] for unit in own])
        for key, own in plans.items()
    }
    return Measured(ledger, figures, next(iter(faults.values()), None))


def _check_room(scoring: Scoring, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    records = sum(
        (unit.rows or 0) * len(own.measure.ranked)
        for unit in scoring.chain.units
        for own in scoring.scored_models.values()
        if unit.dataset < own.end
    )
    written = sum(path.stat().st_size for path in folder.iterdir())
    needed = records * record_bytes(scoring.slices.slicings) - written
    check_disk(folder, needed, "the Evaluator's sorted scores")


def _added(measure: Measure, accounts: Sequence[Account], slicings: int) -> Sums:
    total = measure.zeros()
    for account in accounts:
        path, offset = located(account.sums, 0, sum(array.nbytes for array in total))
        with open(path, "rb") as file:
            file.seek(offset)
            for array in total:
                array += np.fromfile(file, count=array.size).reshape(array.shape)
    total.add_up(slicings)
    return total


def _ranking_unit(
    key: str, ranked: int, accounts: Sequence[Account], sums: Sums, slicings: int
) -> RankingUnit:
    runs = [run for account in accounts for run in account.runs.get(ranked, ())]
    by_class, rows = sums.confusion[0, ..., 0].sum(axis=1), int(sums.rows[0])
    totals = float(by_class[ranked]), float(np.delete(by_class, ranked).sum())
    size, sizes = rows * record_bytes(slicings), {"slicings": slicings, "slices": len(sums.rows)}
    return RankingUnit(key, "the sorted scores", size, rows, runs=runs, totals=totals, **sizes)
