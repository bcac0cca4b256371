"""Exact areas under the ROC and precision-recall curves, in flat memory.

Each unit writes its rows in sorted runs. Merging the runs streams them, best score first, through
a few sums for each slice. A record holds a key, a weight and the row's slices, 32 bits each. The
key falls as the score rises, and the weight is negative unless the row has the ranked class.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fullcount.engine import Receipt, Unit, map_in_order
from fullcount.engine.kernels.buffers import concatenated, scratch
from fullcount.engine.kernels.compiler import kernel
from fullcount.storage.byte_ranges import ByteRange, read_array

_KEY, _WEIGHT, _SLICES = range(3)
_BITS_OF_ONE = np.float32(1).view(np.uint32)
_MERGED_ROWS, _LEAST_HEAD_ROWS = 2**18, 256
_CURVE_CELLS = 400
# Three digits hold a key, which has 30 bits.
_DIGIT_BITS = 10
# A slice's state. For the rows that tie, and for those before them: the sums of the weights and of
# their squares. Then the two areas before they are scaled, and the moments of DeLong's variance.
_TIED_KEY, _TIED_POS, _TIED_NEG, _TIED_POS_2, _TIED_NEG_2 = range(5)
_POS, _NEG, _POS_2, _NEG_2, _ROC_AREA, _PR_AREA = range(5, 11)
_POS_MOMENT, _POS_MOMENT_2, _NEG_MOMENT, _NEG_MOMENT_2 = range(11, 15)
# The key of the last rows that were added to those.
_CLOSED_KEY, _STATE_WIDTH = range(15, 17)


class Run(NamedTuple):
    path: Path
    offset: int
    rows: int


class Ranking(NamedTuple):
    """One class against the rest, for each slice. A figure that is undefined is NaN.

    Attributes:
        positives, negatives: The effective sample sizes of the class's rows and of the others.
        roc: For all rows, pairs of a false and a true positive rate.
        cuts: For each of those but the first, the lowest score that it flags.
    """

    auc: np.ndarray
    auc_variance: np.ndarray
    pr_auc: np.ndarray
    positives: np.ndarray
    negatives: np.ndarray
    roc: np.ndarray
    cuts: np.ndarray


@dataclass(frozen=True, kw_only=True)
class RankingUnit(Unit):
    """`totals` are the weights of the class's rows and of the others."""

    runs: Sequence[Run]
    slicings: int
    slices: int
    totals: tuple[float, float]

    def reads(self) -> Iterator[ByteRange]:
        size = record_bytes(self.slicings)
        return (ByteRange(str(run.path), run.offset, run.rows * size) for run in self.runs)


def record_bytes(slicings: int) -> int:
    return 4 * (_SLICES + slicings)


def sorted_records(
    scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray, slices: np.ndarray
) -> np.ndarray:
    """`scores` are float32, from 0 to 1."""
    order = _order(keys := _BITS_OF_ONE - np.abs(scores).view(np.uint32))
    records = scratch((len(keys), _SLICES + slices.shape[1]), np.uint32)
    _fill(order, keys, is_positive, weights, slices, records, records.view(np.float32))
    return records


def _order(keys: np.ndarray) -> np.ndarray:
    """A radix sort, which is four times as fast as NumPy's on these."""
    lowest, (pairs, spare) = keys.min(), scratch((2, len(keys), 2), np.uint32)
    pairs[:, 0], pairs[:, 1] = keys - lowest, np.arange(len(keys), dtype=np.uint32)
    for shift in range(0, int(keys.max() - lowest).bit_length(), _DIGIT_BITS):
        starts = np.zeros(2**_DIGIT_BITS + 1, np.uint32)
        _radix_pass(pairs.view(np.uint64).ravel(), shift, starts, spare.view(np.uint64).ravel())
        pairs, spare = spare, pairs
    return pairs[:, 1]


@kernel
def _radix_pass(pairs: np.ndarray, shift: int, starts: np.ndarray, target: np.ndarray) -> None:
    """One stable counting sort, by one digit of the keys."""
    mask = np.uint64(2**_DIGIT_BITS - 1)
    for pair in pairs:
        starts[(pair >> np.uint64(shift) & mask) + np.uint64(1)] += 1
    for digit in range(1, len(starts)):
        starts[digit] += starts[digit - 1]
    for pair in pairs:
        digit = pair >> np.uint64(shift) & mask
        target[starts[digit]] = pair
        starts[digit] += 1


@kernel
def _fill(
    order: np.ndarray,
    keys: np.ndarray,
    is_positive: np.ndarray,
    weights: np.ndarray,
    slices: np.ndarray,
    records: np.ndarray,
    floats: np.ndarray,
) -> None:
    for place in range(len(order)):
        row = order[place]
        records[place, _KEY] = keys[row]
        floats[place, _WEIGHT] = weights[row] * np.float32(2 * is_positive[row] - 1)
        for slicing in range(slices.shape[1]):
            records[place, _SLICES + slicing] = slices[row, slicing]


def rank(unit: RankingUnit) -> Receipt:
    states, curve, rows = np.zeros((unit.slices, _STATE_WIDTH)), np.zeros((_CURVE_CELLS + 1, 3)), 0
    scales = np.array([_CURVE_CELLS / 2 / total if total else 0 for total in unit.totals])
    chunks = _merged(unit.runs, _SLICES + unit.slicings)
    for records, order in map_in_order(lambda chunk: (chunk, _order(chunk[:, _KEY])), chunks):
        _stream(order, records, records.view(np.float32), states, scales, curve)
        rows += len(records)
    _finish(states, scales, curve)
    return Receipt(unit.key, rows, rows, value=_ranking(states.T, curve))


def _merged(runs: Sequence[Run], width: int) -> Iterator[np.ndarray]:
    """Chunks of records, none with a lower key than any chunk before it."""
    size = max(_LEAST_HEAD_ROWS, _MERGED_ROWS // max(1, len(runs)))
    readers = [_blocks(run, width, size) for run in runs]
    heads = {reader: next(reader) for reader, run in zip(readers, runs, strict=True) if run.rows}
    while heads:
        bound = min(head[-1, _KEY] for head in heads.values())
        taken = []
        for reader, head in list(heads.items()):
            end = head[:, _KEY].searchsorted(bound, "right")
            taken.append(head[:end])
            heads[reader] = head = head[end:]
            if len(head) < size // 2 and (more := next(reader, None)) is not None:
                heads[reader] = np.concatenate([head, more])
            elif not len(head):
                del heads[reader]
        yield concatenated(taken)


def _blocks(run: Run, width: int, size: int) -> Iterator[np.ndarray]:
    for first in range(0, run.rows, size):
        count = min(size, run.rows - first) * width
        offset = run.offset + 4 * first * width
        yield read_array(run.path, offset, np.uint32, count).reshape(-1, width)


@kernel
def _close_tie(states: np.ndarray, number: Any) -> None:
    """Adds a slice's group of tied rows to its areas, and starts a new group."""
    positives, negatives = states[number, _TIED_POS], states[number, _TIED_NEG]
    positives_2, negatives_2 = states[number, _TIED_POS_2], states[number, _TIED_NEG_2]
    pos_above = states[number, _POS] + positives / 2
    neg_above = states[number, _NEG] + negatives / 2
    states[number, _ROC_AREA] += negatives * pos_above
    states[number, _POS_MOMENT] += positives_2 * neg_above
    states[number, _POS_MOMENT_2] += positives_2 * neg_above * neg_above
    states[number, _NEG_MOMENT] += negatives_2 * pos_above
    states[number, _NEG_MOMENT_2] += negatives_2 * pos_above * pos_above
    all_pos, all_neg = states[number, _POS] + positives, states[number, _NEG] + negatives
    states[number, _PR_AREA] += positives * all_pos / max(all_pos + all_neg, 1e-300)
    states[number, _POS], states[number, _NEG] = all_pos, all_neg
    states[number, _CLOSED_KEY] = states[number, _TIED_KEY]
    states[number, _POS_2] += positives_2
    states[number, _NEG_2] += negatives_2
    states[number, _TIED_POS] = states[number, _TIED_NEG] = 0
    states[number, _TIED_POS_2] = states[number, _TIED_NEG_2] = 0


@kernel
def _trace(states: np.ndarray, scales: np.ndarray, curve: np.ndarray) -> None:
    """Keeps the last point in each short stretch of the curve of all rows."""
    positives, negatives = states[0, _POS], states[0, _NEG]
    cell: Any = min(np.int64(positives * scales[0] + negatives * scales[1]), _CURVE_CELLS)
    curve[cell, 0], curve[cell, 1], curve[cell, 2] = negatives, positives, states[0, _CLOSED_KEY]


@kernel
def _stream(
    order: np.ndarray,
    records: np.ndarray,
    floats: np.ndarray,
    states: np.ndarray,
    scales: np.ndarray,
    curve: np.ndarray,
) -> None:
    for row in order:
        key, weight = np.float64(records[row, _KEY]), np.float64(floats[row, _WEIGHT])
        positive, negative = np.maximum(weight, 0.0), np.maximum(-weight, 0.0)
        for place in range(_SLICES - 1, records.shape[1]):
            number = np.uint64(records[row, place] if place >= _SLICES else 0)
            if states[number, _TIED_KEY] != key:
                _close_tie(states, number)
                states[number, _TIED_KEY] = key
            states[number, _TIED_POS] += positive
            states[number, _TIED_NEG] += negative
            states[number, _TIED_POS_2] += positive * positive
            states[number, _TIED_NEG_2] += negative * negative
        _trace(states, scales, curve)


@kernel
def _finish(states: np.ndarray, scales: np.ndarray, curve: np.ndarray) -> None:
    for number in range(len(states)):
        _close_tie(states, np.uint64(number))
    _trace(states, scales, curve)


def _ranking(sums: np.ndarray, curve: np.ndarray) -> Ranking:
    positives, negatives = sums[_POS], sums[_NEG]
    with np.errstate(invalid="ignore", divide="ignore"):
        auc = sums[_ROC_AREA] / (positives * negatives)

        def variance(mean: np.ndarray, others: np.ndarray, *places: int) -> np.ndarray:
            """The unscaled variance of the share of `others` that rank above each row."""
            weight, first, second = sums[list(places)]
            return np.maximum(0, second / others**2 - 2 * mean * first / others + mean**2 * weight)

        spread = variance(1 - auc, negatives, _POS_2, _POS_MOMENT, _POS_MOMENT_2) / positives**2
        spread += variance(auc, positives, _NEG_2, _NEG_MOMENT, _NEG_MOMENT_2) / negatives**2
        effective_rows = positives**2 / sums[_POS_2], negatives**2 / sums[_NEG_2]
        points = curve[curve[:, :2].any(axis=1)]
        roc = np.vstack([[0, 0], points[:, :2]]) / [negatives[0], positives[0]]
        cuts = (_BITS_OF_ONE - points[:, 2].astype(np.uint32)).view(np.float32)
        pr_auc = sums[_PR_AREA] / positives
        return Ranking(auc, spread, pr_auc, effective_rows[0], effective_rows[1], roc, cuts)
