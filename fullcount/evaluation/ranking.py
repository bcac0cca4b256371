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
from fullcount.errors import LedgerError
from fullcount.storage.spans import Span, located

_KEY, _WEIGHT, _SLICES = range(3)
_BITS_OF_ONE = np.float32(1).view(np.uint32)
_MERGED_ROWS, _LEAST_HEAD_ROWS = 2**18, 256
_CURVE_CELLS = 400
# Three digits hold a key, which has 30 bits.
_DIGIT_BITS = 10
# A slice's state. Of the rows that tie, and of those before them: the sums of the weights, and of
# their squares. Then the two areas before they are scaled, and the moments of DeLong's variance.
_TIED_KEY, _TIED_HITS, _TIED_MISSES, _TIED_HITS_2, _TIED_MISSES_2 = range(5)
_HITS, _MISSES, _HITS_2, _MISSES_2, _ROC_AREA, _PR_AREA = range(5, 11)
_HIT_MOMENT, _HIT_MOMENT_2, _MISS_MOMENT, _MISS_MOMENT_2, _STATE_WIDTH = range(11, 16)


class Run(NamedTuple):
    path: Path
    offset: int
    rows: int


class Ranking(NamedTuple):
    """Of one class against the rest, for each slice. A figure that is undefined is NaN.

    Attributes:
        hits, misses: How many rows of equal weight the class's rows, and the others, are worth.
        roc: For all rows, pairs of a false and a true positive rate.
    """

    auc: np.ndarray
    auc_variance: np.ndarray
    pr_auc: np.ndarray
    hits: np.ndarray
    misses: np.ndarray
    roc: np.ndarray


@dataclass(frozen=True, kw_only=True)
class RankingUnit(Unit):
    """`totals` are the weights of the class's rows and of the others."""

    runs: Sequence[Run]
    slicings: int
    slices: int
    totals: tuple[float, float]

    def reads(self) -> Iterator[Span]:
        size = record_bytes(self.slicings)
        return (Span(str(run.path), run.offset, run.rows * size) for run in self.runs)


def record_bytes(slicings: int) -> int:
    return 4 * (_SLICES + slicings)


def sorted_records(
    scores: np.ndarray, is_hit: np.ndarray, weights: np.ndarray, slices: np.ndarray
) -> np.ndarray:
    """`scores` are float32, from 0 to 1."""
    order = _order(keys := _BITS_OF_ONE - np.abs(scores).view(np.uint32))
    records = scratch((len(keys), _SLICES + slices.shape[1]), np.uint32)
    _fill(order, keys, is_hit, weights, slices, records, records.view(np.float32))
    return records


def _order(keys: np.ndarray) -> np.ndarray:
    """A radix sort, which is four times as fast as NumPy's on these."""
    lowest, (pairs, spare) = keys.min(), scratch((2, len(keys), 2), np.uint32)
    pairs[:, 0], pairs[:, 1] = keys - lowest, np.arange(len(keys), dtype=np.uint32)
    for shift in range(0, int(keys.max() - lowest).bit_length(), _DIGIT_BITS):
        starts = np.zeros(2**_DIGIT_BITS + 1, np.uint32)
        _deal(pairs.view(np.uint64).ravel(), shift, starts, spare.view(np.uint64).ravel())
        pairs, spare = spare, pairs
    return pairs[:, 1]


@kernel
def _deal(pairs: np.ndarray, shift: int, starts: np.ndarray, dealt: np.ndarray) -> None:
    """By one digit of the keys, keeping the order within each."""
    mask = np.uint64(2**_DIGIT_BITS - 1)
    for pair in pairs:
        starts[(pair >> np.uint64(shift) & mask) + np.uint64(1)] += 1
    for digit in range(1, len(starts)):
        starts[digit] += starts[digit - 1]
    for pair in pairs:
        digit = pair >> np.uint64(shift) & mask
        dealt[starts[digit]] = pair
        starts[digit] += 1


@kernel
def _fill(
    order: np.ndarray,
    keys: np.ndarray,
    is_hit: np.ndarray,
    weights: np.ndarray,
    slices: np.ndarray,
    records: np.ndarray,
    floats: np.ndarray,
) -> None:
    for place in range(len(order)):
        row = order[place]
        records[place, _KEY] = keys[row]
        floats[place, _WEIGHT] = weights[row] * np.float32(2 * is_hit[row] - 1)
        for slicing in range(slices.shape[1]):
            records[place, _SLICES + slicing] = slices[row, slicing]


def rank(unit: RankingUnit) -> Receipt:
    states, curve, rows = np.zeros((unit.slices, _STATE_WIDTH)), np.zeros((_CURVE_CELLS + 1, 2)), 0
    scales = np.array([_CURVE_CELLS / 2 / total if total else 0 for total in unit.totals])
    chunks = _merged(unit.runs, _SLICES + unit.slicings)
    for records, order in map_in_order(lambda own: (own, _order(own[:, _KEY])), chunks):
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
        path, offset = located(run.path, run.offset + 4 * first * width, 4 * count)
        block = np.fromfile(path, np.uint32, count, offset=offset)
        if len(block) != count:
            raise LedgerError("A scratch file of the Evaluator was cut short. Run again.")
        yield block.reshape(-1, width)


@kernel
def _settle(states: np.ndarray, own: Any) -> None:
    """Counts the rows that tie."""
    hits, misses = states[own, _TIED_HITS], states[own, _TIED_MISSES]
    hits_2, misses_2 = states[own, _TIED_HITS_2], states[own, _TIED_MISSES_2]
    hits_above, misses_above = states[own, _HITS] + hits / 2, states[own, _MISSES] + misses / 2
    states[own, _ROC_AREA] += misses * hits_above
    states[own, _HIT_MOMENT] += hits_2 * misses_above
    states[own, _HIT_MOMENT_2] += hits_2 * misses_above * misses_above
    states[own, _MISS_MOMENT] += misses_2 * hits_above
    states[own, _MISS_MOMENT_2] += misses_2 * hits_above * hits_above
    all_hits, all_misses = states[own, _HITS] + hits, states[own, _MISSES] + misses
    states[own, _PR_AREA] += hits * all_hits / max(all_hits + all_misses, 1e-300)
    states[own, _HITS], states[own, _MISSES] = all_hits, all_misses
    states[own, _HITS_2] += hits_2
    states[own, _MISSES_2] += misses_2
    states[own, _TIED_HITS] = states[own, _TIED_MISSES] = 0
    states[own, _TIED_HITS_2] = states[own, _TIED_MISSES_2] = 0


@kernel
def _trace(states: np.ndarray, scales: np.ndarray, curve: np.ndarray) -> None:
    """Keeps the last point in each short stretch of the curve of all rows."""
    hits, misses = states[0, _HITS], states[0, _MISSES]
    cell = min(np.int64(hits * scales[0] + misses * scales[1]), _CURVE_CELLS)
    curve[cell, 0], curve[cell, 1] = misses, hits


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
        hit, miss = np.maximum(weight, 0.0), np.maximum(-weight, 0.0)
        for place in range(_SLICES - 1, records.shape[1]):
            own = np.uint64(records[row, place] if place >= _SLICES else 0)
            if states[own, _TIED_KEY] != key:
                _settle(states, own)
                states[own, _TIED_KEY] = key
            states[own, _TIED_HITS] += hit
            states[own, _TIED_MISSES] += miss
            states[own, _TIED_HITS_2] += hit * hit
            states[own, _TIED_MISSES_2] += miss * miss
        _trace(states, scales, curve)


@kernel
def _finish(states: np.ndarray, scales: np.ndarray, curve: np.ndarray) -> None:
    for own in range(len(states)):
        _settle(states, np.uint64(own))
    _trace(states, scales, curve)


def _ranking(sums: np.ndarray, curve: np.ndarray) -> Ranking:
    hits, misses = sums[_HITS], sums[_MISSES]
    with np.errstate(invalid="ignore", divide="ignore"):
        auc = sums[_ROC_AREA] / (hits * misses)

        def variance(mean: np.ndarray, others: np.ndarray, *places: int) -> np.ndarray:
            """Of the share of the `others` that rank above each row, before it is scaled."""
            weight, first, second = sums[list(places)]
            return np.maximum(0, second / others**2 - 2 * mean * first / others + mean**2 * weight)

        spread = variance(1 - auc, misses, _HITS_2, _HIT_MOMENT, _HIT_MOMENT_2) / hits**2
        spread += variance(auc, hits, _MISSES_2, _MISS_MOMENT, _MISS_MOMENT_2) / misses**2
        worth = hits**2 / sums[_HITS_2], misses**2 / sums[_MISSES_2]
        roc = np.vstack([[0, 0], curve[curve.any(axis=1)]]) / [misses[0], hits[0]]
        return Ranking(auc, spread, sums[_PR_AREA] / hits, *worth, roc)
