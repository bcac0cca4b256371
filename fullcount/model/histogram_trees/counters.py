"""Adds rows to histograms.

Gradients and hessians are rounded to integers, so that their sums do not depend on their order.
A usual pair is narrow enough to share one word, which halves the work. The others are added wide.
"""

import threading
from typing import Any, NamedTuple

import numpy as np

from fullcount.engine.kernels.compiler import add_pair, kernel, prefetch
from fullcount.model.histogram_trees.bins import WORD_BYTES
from fullcount.model.options import MOST_BINS

_NARROW_LIMIT, _HALF_WORD = 2**15, 2**31
# A byte's counters are this far apart. At a power of two, common bins would evict each other.
_STRIDE = MOST_BINS + 8
_SLOT_COUNTERS = WORD_BYTES * _STRIDE
# A further thread shares the counters for each so many words. They outgrow the processor's cache.
_WORDS_A_THREAD = 32


def copies_for(words: int, threads: int) -> int:
    """How many `Counters` the threads need."""
    return -(-threads // max(1, words // _WORDS_A_THREAD))


def even_ranges(size: int, most: int) -> list[range]:
    count = max(1, min(most, size))
    return [range(size * at // count, size * (at + 1) // count) for at in range(count)]


class ChosenRows(NamedTuple):
    """Some `rows` of a page with these `words`. The other arrays start with an entry for each.

    `floats` has their gradients and hessians, and `pairs` and `starts` are scratch.
    """

    words: np.ndarray
    rows: np.ndarray
    floats: np.ndarray
    pairs: np.ndarray
    starts: np.ndarray


class Counters:
    """The sums of a pass, for `threads` that take turns at ranges of words.

    Between passes they are all zeros.
    """

    def __init__(self, words: int, most_slots: int, threads: int) -> None:
        self._words, self._has_wide = words, False
        self._narrow = np.zeros(words * most_slots * _SLOT_COUNTERS, np.int64)
        self._wide = np.zeros((most_slots, words * WORD_BYTES, 2 * MOST_BINS), np.int64)
        # With more ranges than threads, one is always free.
        ranges = even_ranges(words, 2 * threads if threads > 1 else 1)
        self._locks = {words: threading.Lock() for words in ranges}
        self._loads = dict.fromkeys(ranges, 0)

    def _narrow_for(self, slots: int) -> np.ndarray:
        return self._narrow[: self._words * slots * _SLOT_COUNTERS].reshape(self._words, -1)

    def add(
        self,
        chosen: ChosenRows,
        nodes: np.ndarray,
        slots: np.ndarray,
        size: int,
        scales: np.ndarray,
    ) -> None:
        """`nodes` are by the page's row, and `slots` by node. The pass has `size` slots."""
        narrow, waiting = self._narrow_for(size), [*self._locks]
        load, wide = _prepare(*chosen[1:], nodes, slots, scales)
        while waiting:
            waiting.remove(words := min(waiting, key=lambda words: self._locks[words].locked()))
            with self._locks[words]:
                if self._loads[words] + load >= _HALF_WORD:
                    _widen(narrow, words.start, words.stop, True, self._wide, np.arange(size))
                    self._loads[words], self._has_wide = 0, True
                self._loads[words] += load
                if wide < len(chosen.rows):
                    _add_narrow(*chosen, words.start, words.stop, narrow)
                if wide:
                    _add_wide(*chosen, words.start, words.stop, scales, self._wide)
                    self._has_wide = True

    def move_to(self, sums: np.ndarray, places: np.ndarray, words: range, is_added: bool) -> None:
        """Hands over some words' sums. Call `reset` once all have gone."""
        _widen(self._narrow_for(len(places)), words.start, words.stop, is_added, sums, places)
        if self._has_wide:
            _move_wide(self._wide, WORD_BYTES * words.start, WORD_BYTES * words.stop, sums, places)

    def reset(self) -> None:
        self._loads, self._has_wide = dict.fromkeys(self._loads, 0), False


@kernel
def _prepare(
    rows: np.ndarray,
    floats: np.ndarray,
    pairs: np.ndarray,
    starts: np.ndarray,
    nodes: np.ndarray,
    slots: np.ndarray,
    scales: np.ndarray,
) -> tuple[int, int]:
    """Finds where each row's counters start, and packs its pair into a word, or 0 if it is wide.

    Returns the most that the narrow ones can add to a sum, and how many are wide.
    """
    for place in range(len(rows)):
        starts[place] = slots[nodes[rows[place]]] * _SLOT_COUNTERS
    gradients, hessians, gradient_scale, hessian_scale = floats[0], floats[1], scales[0], scales[1]
    load: Any = 0
    wide = 0
    for place in range(len(rows)):
        gradient = np.rint(gradients[place] * gradient_scale)
        hessian = np.rint(hessians[place] * hessian_scale)
        is_narrow = max(abs(gradient), hessian) < _NARROW_LIMIT
        high, low = np.int32(gradient if is_narrow else 0), np.int32(hessian if is_narrow else 0)
        pairs[place] = np.int64(high) << 32 | np.int64(low)
        load += max(abs(high), low)
        wide += not is_narrow
    return load, wide


@kernel
def _add_narrow(
    words: np.ndarray,
    rows: np.ndarray,
    floats: np.ndarray,
    pairs: np.ndarray,
    starts: np.ndarray,
    first: int,
    end: int,
    sums: np.ndarray,
) -> None:
    """For the words from `first` to `end`. `sums` are by word, slot, byte and code."""
    for group in range(first, end):
        packed, counters = words[group], sums[group]
        following = words[min(group + 1, end - 1)]
        for place in range(len(rows)):
            # The processor does not foresee reads that skip rows.
            prefetch(following, WORD_BYTES * np.int64(rows[place]))
            word, start = np.uint64(packed[rows[place]]), np.uint64(starts[place])
            pair = pairs[place]
            for byte in range(WORD_BYTES):
                code = word >> np.uint64(8 * byte) & np.uint64(255)
                counters[start + np.uint64(_STRIDE * byte) + code] += pair


@kernel
def _add_wide(
    words: np.ndarray,
    rows: np.ndarray,
    floats: np.ndarray,
    pairs: np.ndarray,
    starts: np.ndarray,
    first: int,
    end: int,
    scales: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Adds the rows whose pair is 0 to `sums`, by slot, byte and code."""
    for place in range(len(rows)):
        if pairs[place]:
            continue
        gradient = np.int64(np.rint(floats[0, place] * scales[0]))
        hessian = np.int64(np.rint(floats[1, place] * scales[1]))
        counters = sums[starts[place] // _SLOT_COUNTERS]
        for group in range(first, end):
            word = np.int64(words[group, rows[place]])
            for byte in range(WORD_BYTES):
                at = (WORD_BYTES * group + byte) * MOST_BINS + (word >> 8 * byte & 255)
                add_pair(counters, at, gradient, hessian)


@kernel
def _widen(
    narrow: np.ndarray, first: int, end: int, is_added: bool, wide: np.ndarray, places: np.ndarray
) -> None:
    """Moves the narrow sums of the words from `first` to `end` to their slots' `places`."""
    for group in range(first, end):
        for slot in range(len(places)):
            for byte in range(WORD_BYTES):
                start = slot * _SLOT_COUNTERS + byte * _STRIDE
                counters = narrow[group, start : start + MOST_BINS]
                sums = wide[places[slot], WORD_BYTES * group + byte]
                for code in range(MOST_BINS):
                    pair, counters[code] = counters[code], 0
                    sums[2 * code] = (sums[2 * code] if is_added else 0) + (pair >> 32)
                    sums[2 * code + 1] = (sums[2 * code + 1] if is_added else 0) + (
                        pair & 2**32 - 1
                    )


@kernel
def _move_wide(
    wide: np.ndarray, first: int, end: int, sums: np.ndarray, places: np.ndarray
) -> None:
    for slot in range(len(places)):
        for column in range(first, end):
            source, target = wide[slot, column], sums[places[slot], column]
            for at in range(len(source)):
                target[at], source[at] = target[at] + source[at], 0
