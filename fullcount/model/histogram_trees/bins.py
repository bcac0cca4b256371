"""Bins: each feature's values as small numbers, packed into the bytes of a row.

Features with few bins share a byte, as the digits of one code. A histogram of that byte then gives
all of theirs, at the cost of one.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fullcount.engine.kernels.buffers import scratch
from fullcount.engine.kernels.compiler import kernel
from fullcount.model.inputs import FeatureSet
from fullcount.model.options import MOST_BINS

# A row's bytes are stored this many together, and read with one instruction.
WORD_BYTES = 4
# Beyond every value that a FeatureSet gives.
_LAST_END = np.float32(3e38)
_CAPPING_ROUNDS = 4
_FAR_COMMONER = 100
_BLOCK_ROWS, _COMPARED_ENDS = 1024, 16


class Layout(NamedTuple):
    """By feature: its byte, its bin's factor in that byte's code, and its bin for each code."""

    columns: np.ndarray
    factors: np.ndarray
    bins_by_code: np.ndarray


@dataclass(frozen=True)
class Bins:
    """A feature has `counts` bins for values. A missing number is in the one after them.

    Attributes:
        ends: By feature and bin, the lowest number that is beyond the bin. Padded with infinity.
    """

    ends: np.ndarray
    counts: np.ndarray
    is_category: np.ndarray

    @classmethod
    def of(cls, samples: np.ndarray, feature_set: FeatureSet, most: int, is_whole: bool) -> "Bins":
        """Gives each number up to `most` bins, of about equally many of its sampled values."""
        categories = [f.categories for f in feature_set.features for _ in range(f.width)]
        ends = np.full((len(categories), MOST_BINS), np.inf, np.float32)
        counts = np.array([(count or 0) + 1 for count in categories])
        for feature in (at for at, count in enumerate(categories) if count is None):
            cuts = _cuts(samples[feature], min(most, MOST_BINS - 1), is_whole)
            ends[feature, : len(cuts) + 1], counts[feature] = [*cuts, _LAST_END], len(cuts) + 1
        return cls(ends, counts, np.array([count is not None for count in categories]))

    @cached_property
    def layout(self) -> Layout:
        """Fills each byte with the largest feature left, and then with the smallest that fit."""
        sizes = self.counts + ~self.is_category
        left, column = np.argsort(sizes, kind="stable").tolist(), 0
        columns, factors = np.zeros((2, len(sizes)), np.int64)
        while left:
            feature, factor = left.pop(), 1
            while True:
                columns[feature], factors[feature] = column, factor
                factor *= sizes[feature]
                if not left or factor * sizes[left[0]] > MOST_BINS:
                    break
                feature = left.pop(0)
            column += 1
        bins_by_code = np.arange(MOST_BINS) // factors[:, None] % sizes[:, None]
        return Layout(columns, factors, bins_by_code.astype(np.uint8))

    @cached_property
    def words(self) -> int:
        """How many a row takes."""
        return int(self.layout.columns.max()) // WORD_BYTES + 1

    @property
    def bytes(self) -> int:
        return WORD_BYTES * self.words

    def has_gaps(self, has_code: np.ndarray) -> np.ndarray:
        """Which features have a missing number or category, given the codes that occur."""
        missing = self.counts - self.is_category
        is_missing = self.layout.bins_by_code == missing[:, None]
        return (has_code[self.layout.columns] & is_missing).any(axis=1)

    def packed(self, by_feature: np.ndarray) -> np.ndarray:
        """The rows' words, by word and row, from their values by feature and row."""
        words = scratch((self.words, by_feature.shape[1]), np.uint32)
        words.fill(0)
        described = self.ends, self.counts, self.is_category, *self.layout[:2]
        _pack(by_feature, *described, np.empty(_BLOCK_ROWS, np.uint32), words)
        return words


def _cuts(values: np.ndarray, most: int, is_whole: bool) -> np.ndarray:
    """The lowest value of each bin but the first.

    Values beyond a sample's range get bins too, or a flag that it never sets could not be split on.
    """
    values = np.sort(values)
    if not len(values := values[: values.searchsorted(np.float32("nan"))]):
        return values
    starts = np.flatnonzero(np.append(True, values[1:] != values[:-1]))
    distinct, counts = values[starts], np.diff(starts, append=len(values))
    firsts = np.arange(1, len(distinct))
    if len(distinct) > most:
        # A very common value takes one bin, and leaves the rest of its share to the others.
        capped = counts
        for _ in range(_CAPPING_ROUNDS):
            capped = np.minimum(capped, -(-capped.sum() // most))
        shares = (np.cumsum(capped) - capped / 2) * most // capped.sum()
        firsts = np.flatnonzero(np.diff(shares)) + 1
    cuts = distinct[firsts]
    if is_whole:
        return cuts
    # What the sample lacks is rare, and so must not share a bin with a common value such as zero.
    after = counts[firsts - 1] >= _FAR_COMMONER * counts[firsts]
    cuts[after] = np.minimum(cuts[after], just_above(distinct[firsts - 1][after], cuts[after]))
    if most < len(distinct) + 2:
        return cuts
    return np.concatenate([distinct[:1], cuts, just_above(distinct[-1:], np.float32(1))])


def just_above(values: np.ndarray, scale_of_zero: np.ndarray | np.float32) -> np.ndarray:
    """Not the very next numbers, which after zero some processors read as zero."""
    steps = np.abs(np.where(values == 0, scale_of_zero, values)) * np.float32(2**-20)
    return np.maximum(values + steps, np.nextafter(values, _LAST_END))


@kernel
def _pack(
    by_feature: np.ndarray,
    ends: np.ndarray,
    counts: np.ndarray,
    is_category: np.ndarray,
    columns: np.ndarray,
    factors: np.ndarray,
    bins: np.ndarray,
    words: np.ndarray,
) -> None:
    for feature in range(len(counts)):
        values, missing = by_feature[feature], np.uint32(counts[feature])
        word, place = divmod(columns[feature], WORD_BYTES)
        packed, factor = words[word], np.uint32(factors[feature] << 8 * place)
        if is_category[feature]:
            for row in range(len(packed)):
                packed[row] += np.uint32(np.int32(values[row])) * factor
            continue
        for first in range(0, len(packed), len(bins)):
            block, sums = values[first : first + len(bins)], packed[first:]
            _search(block, ends[feature], counts[feature], bins)
            for row in range(len(block)):
                sums[row] += (missing if block[row] != block[row] else bins[row]) * factor


@kernel
def _search(values: np.ndarray, ends: np.ndarray, count: int, bins: np.ndarray) -> None:
    """Compares all values with a few of the ends, since that vectorises best, and then bisects."""
    step = 1
    while step * _COMPARED_ENDS < count:
        step *= 2
    for row in range(len(values)):
        bins[row] = 0
    for end in ends[step - 1 : count - 1 : step]:
        for row in range(len(values)):
            bins[row] += np.uint32(step) if values[row] >= end else np.uint32(0)
    while step > 1:
        step //= 2
        later = ends[step - 1 :]
        for row in range(len(values)):
            bins[row] += np.uint32(step) if values[row] >= later[bins[row]] else np.uint32(0)
