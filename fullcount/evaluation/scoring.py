"""The Evaluator's main job: each unit's rows are labelled, scored and added to their slices."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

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
from fullcount.engine.runner import shares_only_a_store
from fullcount.errors import InputError, naming
from fullcount.evaluation.accumulator import Accumulator, UnitResult, accumulating, summarize
from fullcount.evaluation.comparison import Losses, Pairing
from fullcount.evaluation.eval_predictions import OtherRows, ScoreReader, StoredScores
from fullcount.evaluation.labels import Labelled, Labeller
from fullcount.evaluation.metrics import MetricSpec
from fullcount.evaluation.ranking import record_bytes
from fullcount.evaluation.slices import Slices
from fullcount.storage.files import check_disk

# COMPARED is the model too, but only on the rows and classes that are fair to the baseline.
MODEL, BASELINE, COMPARED, CONSTANT = "model", "baseline", "compared", "constant"


class ScoredModel(NamedTuple):
    """It reads `columns`, and is measured on the chain's datasets before `end`."""

    score: Callable[[pa.RecordBatch], np.ndarray]
    columns: Sequence[str]
    spec: MetricSpec
    end: int


class Measured(NamedTuple):
    """`figures` has an entry for each slice, by group and model. `fault` is the baseline's.

    `losses` pair the model's on eval with the baseline's and the constant's.
    """

    ledger: Ledger
    figures: Mapping[tuple[str, str], list[dict[str, Any]]]
    fault: str | None
    losses: Mapping[str, Losses]


def columns_to_read(labeller: Labeller, *by_model: Sequence[str]) -> Columns:
    """None is all of them, for a model that does not say which it reads."""
    if not all(by_model):
        return None
    return list(dict.fromkeys(name for names in (*by_model, labeller.columns) for name in names))


@dataclass(frozen=True)
class Scoring:
    """Called with each unit. The receipt's value has UnitResults and paired losses, by name."""

    chain: Chain
    batch_rows: int
    labeller: Labeller
    encoder: Callable[[Labelled, Receipt], Labelled]
    slices: Slices
    models: Mapping[str, ScoredModel]
    stored: StoredScores | None
    folder: Path
    pairing: Pairing | None

    def __call__(self, unit: ChainUnit) -> Receipt:
        if self.stored and unit.key in self.stored.row_groups:
            with suppress(OtherRows), self.stored.reading(unit.key) as reader:
                return self._measure(unit, reader)
        return self._measure(unit, None)

    def _measure(self, unit: ChainUnit, reader: ScoreReader | None) -> Receipt:
        """With a `reader`, the new model is not run."""
        receipt, paired = Receipt(unit.key), defaultdict[str, Any](float)
        pairing = self.pairing if self.pairing and unit.dataset < self.pairing.datasets else None
        with ExitStack() as stack, naming(unit.source):
            accumulators = {
                name: stack.enter_context(
                    accumulating(model.spec, self.folder / f"{unit.key}-{name}")
                )
                for name, model in self.models.items()
                if unit.dataset < model.end
            }
            names = [BASELINE] if reader else [MODEL, BASELINE]
            to_run = {name: accumulators[name] for name in names if name in accumulators}
            needed = [self.models[name].columns for name in to_run]
            needed += [pairing.blocks.columns] if pairing and pairing.blocks.columns else []

            def scored(item: tuple[Labelled, np.ndarray]) -> tuple[Any, ...]:
                return *item, self._scores(item[0], to_run)

            batches = self._labelled(unit, columns_to_read(self.labeller, *needed), receipt)
            for rows, slices, scores in map_in_order(scored, batches):
                labels, weights = rows.labels, rows.weights
                blocks = pairing.blocks_of(rows, receipt.rows_out) if pairing else labels
                receipt.rows_out += len(labels)
                ours = reader.take(labels) if reader else scores[MODEL]
                accumulators[MODEL].add(labels, ours, weights, slices)
                if pairing and pairing.target.constant:
                    constant = pairing.constant_scores(len(labels))
                    paired[CONSTANT] += pairing.sums(labels, weights, blocks, ours, constant)
                if (theirs := scores.get(BASELINE)) is None:
                    continue
                if COMPARED in accumulators:
                    baseline: Any = self.models[BASELINE].score
                    is_fair, ours = baseline.fair_rows(rows), baseline.comparable(ours)
                    labels, weights, slices, blocks, ours, theirs = (
                        array[is_fair] for array in (labels, weights, slices, blocks, ours, theirs)
                    )
                    accumulators[COMPARED].add(labels, ours, weights, slices)
                accumulators[BASELINE].add(labels, theirs, weights, slices)
                if pairing:
                    paired[BASELINE] += pairing.sums(labels, weights, blocks, ours, theirs)
            if reader:
                reader.require_end()
        results = {name: accumulator.result for name, accumulator in accumulators.items()}
        receipt.value = results, dict(paired)
        return receipt

    def _labelled(
        self, unit: ChainUnit, columns: Columns, receipt: Receipt
    ) -> Iterator[tuple[Labelled, np.ndarray]]:
        """Each batch, with the slices of its labelled rows."""
        for batch in self.chain.read(unit, columns, self.batch_rows):
            slices = self.slices.of_rows(unit, receipt.rows_in, len(batch))
            rows = self.encoder(self.labeller(batch, receipt), receipt)
            if rows.keep.any():
                yield rows, rows.kept(slices if rows.places is None else slices[rows.places])

    def _scores(self, rows: Labelled, to_run: Mapping[str, Accumulator]) -> dict[str, np.ndarray]:
        """Rows that a baseline cannot read are no fault of the new model's."""
        scores = {}
        if MODEL in to_run:
            scores[MODEL] = rows.kept(self.models[MODEL].score(rows.batch))
        if BASELINE in to_run and not (result := to_run[BASELINE].result).fault:
            try:
                scores[BASELINE] = rows.kept(self.models[BASELINE].score(rows.batch))
            except InputError as error:
                result.fault = str(error)
        return scores


def measure(
    scoring: Scoring, groups: Sequence[str], parallelism: Parallelism, needs: Needs
) -> Measured:
    """`groups` names the group of each of the chain's datasets."""
    units, folder = scoring.chain.units, scoring.folder
    if not shares_only_a_store(parallelism, folder):
        _check_room(scoring)
    receipts = run_units(
        scoring, units, parallelism, folder, label="Scoring", needs=needs, resume="", stays=always
    )
    ledger = reconcile(units, receipts)
    results = {
        (group, name): (model.spec, list[UnitResult]())
        for name, model in scoring.models.items()
        for group in groups[: model.end]
    }
    faults: dict[tuple[str, str], str] = {}
    for unit, receipt in zip(units, receipts, strict=True):
        for name, result in receipt.value[0].items():
            results[key := (groups[unit.dataset], name)][1].append(result)
            if result.fault:
                faults.setdefault(key, result.fault)
    sound = {key: results[key] for key in results if key not in faults}
    figures = summarize(sound, scoring.slices.slicings, parallelism, folder)
    names = [CONSTANT] if faults else [CONSTANT, BASELINE]
    sums: dict[str, Any] = {
        name: sum(r.value[1].get(name, 0.0) for r in receipts) for name in names
    }
    losses = {name: Losses.of(total) for name, total in sums.items() if np.any(total)}
    return Measured(ledger, figures, next(iter(faults.values()), None), losses)


def _check_room(scoring: Scoring) -> None:
    scoring.folder.mkdir(parents=True, exist_ok=True)
    records = sum(
        (unit.rows or 0) * len(model.spec.ranked)
        for unit in scoring.chain.units
        for model in scoring.models.values()
        if unit.dataset < model.end
    )
    written = sum(path.stat().st_size for path in scoring.folder.iterdir())
    needed = records * record_bytes(scoring.slices.slicings) - written
    check_disk(scoring.folder, needed, "the Evaluator's sorted scores")
