"""Fits the encodings that learn from the label. A unit reads all rows of some of their columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from fullcount.engine import Needs, Parallelism, Receipt, Unit, reconcile, run_units
from fullcount.errors import naming
from fullcount.features.label_coding import LabelCoding
from fullcount.features.label_means import MeanLearner
from fullcount.features.scores import LabelMean, Score, fold_numbers
from fullcount.features.tokens import Vocabularies
from fullcount.features.word_scores import WordLearner
from fullcount.readers.chain import Chain
from fullcount.storage.files import atomic_path

# Each unit reads the label again and, unless the rows are Parquet, everything else.
_FEWEST_UNITS, _UNIT_BYTES = 16, 64 * 2**20
# Beside its sums, a learner's last step holds a few arrays of their size.
_PEAK_PER_BYTE = 4


@dataclass(frozen=True, kw_only=True)
class _Columns(Unit):
    scores: Sequence[Score]


def learn_scores(
    scores: Sequence[Score],
    coding: LabelCoding,
    chain: Chain,
    plan_folder: Path,
    folds_folder: Path,
    parallelism: Parallelism,
) -> set[str | None]:
    """Writes their tables. Returns the vocabulary files of those that say anything of the label."""
    vocabularies, groups, held = Vocabularies(plan_folder), list[list[Score]](), list[int]()
    for score in scores:
        size = _bytes_for(score) + vocabularies.bytes_of(score.indexing)
        if (
            not groups
            or len(groups[-1]) * _FEWEST_UNITS >= len(scores)
            or held[-1] + size > _UNIT_BYTES
        ):
            groups, held = [*groups, []], [*held, 0]
        groups[-1].append(score)
        held[-1] += size
    counts = [unit.rows for unit in chain.units]
    rows = None if None in counts else sum(filter(None, counts))
    units = [
        _Columns(str(number), own[0].column.name, 16 * len(own) * (rows or 10**6), rows, scores=own)
        for number, own in enumerate(groups)
    ]
    work = partial(_learn, coding=coding, chain=chain, plan_folder=plan_folder, folder=folds_folder)
    needs = Needs(max(Needs.unit, _PEAK_PER_BYTE * max(held, default=0)))
    receipts = run_units(
        work, units, parallelism, folds_folder, label="Learning from the label", needs=needs
    )
    reconcile(units, receipts)
    return {file for receipt in receipts for file in receipt.value}


def _bytes_for(score: Score) -> int:
    if isinstance(score, LabelMean):
        return MeanLearner.bytes_for(score)
    return WordLearner.bytes_for(score)


def _learn(
    unit: _Columns, coding: LabelCoding, chain: Chain, plan_folder: Path, folder: Path
) -> Receipt:
    vocabularies, receipt = Vocabularies(plan_folder), Receipt(unit.key, value=[])
    learners = [
        MeanLearner(own, vocabularies)
        if isinstance(own, LabelMean)
        else WordLearner(own, vocabularies)
        for own in unit.scores
    ]
    names = list(dict.fromkeys([*coding.names, *(own.column.name for own in unit.scores)]))
    for inner in chain.units:
        first = 0
        for batch in chain.read(inner, names):
            with naming(inner.source):
                labels, folds = coding(batch), fold_numbers(first, len(batch))
                for learner in learners:
                    learner.add(batch, *labels, folds)
            first += len(batch)
        receipt.rows_in = receipt.rows_out = receipt.rows_in + first
    for score, learner in zip(unit.scores, learners, strict=True):
        learned, file = learner.learned(), score.indexing.file
        _save(vocabularies.table_path(file), learned.table)
        _save(folder / f"{file}.npy", learned.fold_tables)
        receipt.value += [file] * learned.has_signal
    return receipt


def _save(path: Path, table: np.ndarray) -> None:
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        np.save(file, table)
