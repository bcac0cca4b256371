"""Kernels on one page: they move its rows down a tree, and add them to histograms.

Gradients and hessians are rounded to integers, so that their sums do not depend on their order.
A usual pair is narrow enough to share one word, which halves the work. The others are added wide.
"""

from typing import Any

import numpy as np

from fullcount.engine.kernels.compiler import add_pair, kernel, prefetch
from fullcount.engine.kernels.hashing import GOLDEN_GAMMA, mix
from fullcount.engine.kernels.selection import gather
from fullcount.model.histogram_trees.bins import WORD_BYTES
from fullcount.model.histogram_trees.losses import derivatives
from fullcount.model.options import MOST_BINS

# No page has more rows, so that its narrow sums fit half a word.
MOST_PAGE_ROWS = 2**16
_NARROW_LIMIT, _HALF_WORD = 2**15, 2**31
# The median gradient and hessian get this many bits.
_MEDIAN_BITS = 10
# With fewer cells, little time goes to the sums, and they keep all the bits that they can.
_FEWEST_NARROW_CELLS = 2**19
# A byte's counters are this far apart. At a power of two, common bins would evict each other.
STRIDE = MOST_BINS + 8
_SLOT_COUNTERS = WORD_BYTES * STRIDE
EXPONENTS = 256
_EXPONENT_BIAS, _FRACTION_BITS = 127, 23
# The rows' draws are compared with a share of this.
DRAWS = 2**32


def scales_for(exponents: np.ndarray, cells: int) -> np.ndarray:
    """The powers of two to multiply by before rounding. The last axis has `count_exponents`."""
    bounds = 2.0 ** (np.arange(EXPONENTS) - _EXPONENT_BIAS + 1)
    bits = 61 - np.frexp((exponents * bounds).sum(axis=-1))[1]  # Then no sum can overflow.
    if cells >= _FEWEST_NARROW_CELLS:
        ranks = exponents[..., 1:].cumsum(axis=-1)  # Zeros need no bits.
        medians = (2 * ranks < ranks[..., -1:]).sum(axis=-1) + 1 - _EXPONENT_BIAS
        bits = np.minimum(bits, _MEDIAN_BITS - medians)
    return 2.0**bits


@kernel
def count_exponents(gradients: np.ndarray, hessians: np.ndarray, counts: np.ndarray) -> None:
    for row in range(len(gradients)):
        counts[0, _exponent(gradients[row])] += 1
        counts[1, _exponent(hessians[row])] += 1


@kernel
def _exponent(number: Any) -> Any:
    return np.uint8(np.float32(number).view(np.uint32) >> np.uint32(_FRACTION_BITS))


@kernel
def descend(
    codes: np.ndarray,
    nodes: np.ndarray,
    lefts: np.ndarray,
    starts: np.ndarray,
    goes_right: np.ndarray,
    levels: int,
) -> None:
    """Takes each row to a child of its node, `levels` times. A leaf is its own left child.

    `starts` has, for each node, the place in `codes` of the first row's byte that it splits on.
    """
    for _ in range(levels):
        for row in range(np.uint64(len(nodes))):
            node = nodes[row]
            code = codes[starts[node] + np.uint64(WORD_BYTES) * np.uint64(row)]
            nodes[row] = lefts[node] + goes_right[np.uint64(node) << np.uint64(8) | np.uint64(code)]


@kernel
def add_leaves(values: np.ndarray, nodes: np.ndarray, margins: np.ndarray) -> None:
    for row in range(len(nodes)):
        margins[row] += values[nodes[row]]


@kernel
def choose_rows(
    nodes: np.ndarray, slots: np.ndarray, first_draw: int, limit: int, chosen: np.ndarray
) -> Any:
    """Lists the rows whose node has a slot and whose draw is under `limit`. Returns how many."""
    count = np.uint64(0)
    for row in range(len(nodes)):
        chosen[count] = row
        count += np.uint64(slots[nodes[row]] >= 0)
    if limit < DRAWS:
        candidates, count = count, np.uint64(0)
        for place in range(candidates):
            mixed = mix(np.uint64(first_draw + chosen[place]) * GOLDEN_GAMMA)
            chosen[count] = chosen[place]
            count += np.uint64(np.int64(mixed >> np.uint64(32)) < limit)
    return np.int64(count)


@kernel
def derive_chosen(
    rows: np.ndarray,
    loss: int,
    parameter: float,
    output: int,
    margins: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    terms: np.ndarray,
    floats: np.ndarray,
) -> None:
    """Puts the rows' gradients and hessians in `floats`, whose further rows are scratch."""
    count, has_terms = len(rows), terms.shape[1] > 0
    gather(margins, rows, floats[2])
    gather(labels, rows, floats[3])
    gather(weights, rows[: count if len(weights) else 0], floats[4])
    for term in range(2 * has_terms):
        gather(terms[term], rows, floats[5 + term])
    inputs = floats[2], floats[3], floats[4, : count if len(weights) else 0], floats[5], floats[6]
    derivatives(loss, parameter, output, *inputs, floats[0, :count], floats[1, :count])


@kernel
def round_pairs(
    floats: np.ndarray, count: int, scales: np.ndarray, pairs: np.ndarray
) -> tuple[int, int]:
    """Packs each narrow pair into a word, and gives the others a zero.

    Returns the most that the narrow ones can add to a sum, and how many are wide.
    """
    gradients, hessians, gradient_scale, hessian_scale = floats[0], floats[1], scales[0], scales[1]
    load: Any = 0
    wide = 0
    for row in range(count):
        gradient = np.rint(gradients[row] * gradient_scale)
        hessian = np.rint(hessians[row] * hessian_scale)
        is_narrow = max(abs(gradient), hessian) < _NARROW_LIMIT
        high, low = np.int32(gradient if is_narrow else 0), np.int32(hessian if is_narrow else 0)
        pairs[row] = np.int64(high) << 32 | np.int64(low)
        load += max(abs(high), low)
        wide += not is_narrow
    return load, wide


@kernel
def add_narrow(
    words: np.ndarray,
    rows: np.ndarray,
    nodes: np.ndarray,
    slots: np.ndarray,
    pairs: np.ndarray,
    starts: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Adds the rows' pairs to `sums`, which are by word, slot, byte and code. Fills `starts`."""
    for place in range(len(rows)):
        starts[place] = slots[nodes[rows[place]]] * _SLOT_COUNTERS
    for group in range(len(words)):
        packed, counters = words[group], sums[group]
        following = words[min(group + 1, len(words) - 1)]
        for place in range(len(rows)):
            # The processor does not foresee reads that skip rows.
            prefetch(following, WORD_BYTES * np.int64(rows[place]))
            word, start = np.uint64(packed[rows[place]]), np.uint64(starts[place])
            pair = pairs[place]
            for byte in range(WORD_BYTES):
                code = word >> np.uint64(8 * byte) & np.uint64(255)
                counters[start + np.uint64(STRIDE * byte) + code] += pair


@kernel
def add_wide(
    words: np.ndarray,
    rows: np.ndarray,
    nodes: np.ndarray,
    slots: np.ndarray,
    gradients: np.ndarray,
    hessians: np.ndarray,
    scales: np.ndarray,
    pairs: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Adds the rows that `round_pairs` gave a zero to `sums`, by slot, byte and code."""
    for place in range(len(rows)):
        if pairs[place]:
            continue
        row = rows[place]
        gradient = np.int64(np.rint(gradients[place] * scales[0]))
        hessian = np.int64(np.rint(hessians[place] * scales[1]))
        counters = sums[slots[nodes[row]]]
        for group in range(len(words)):
            word = np.int64(words[group, row])
            for byte in range(WORD_BYTES):
                at = (WORD_BYTES * group + byte) * MOST_BINS + (word >> 8 * byte & 255)
                add_pair(counters, at, gradient, hessian)


@kernel
def widen(
    narrow: np.ndarray, first: int, end: int, is_added: bool, wide: np.ndarray, places: np.ndarray
) -> None:
    """Moves the narrow sums of the words from `first` to `end` to their slots' `places`."""
    for group in range(first, end):
        for slot in range(len(places)):
            for byte in range(WORD_BYTES):
                start = slot * _SLOT_COUNTERS + byte * STRIDE
                counters = narrow[group, start : start + MOST_BINS]
                sums = wide[places[slot], WORD_BYTES * group + byte]
                for code in range(MOST_BINS):
                    pair, counters[code] = counters[code], 0
                    sums[2 * code] = (sums[2 * code] if is_added else 0) + (pair >> 32)
                    sums[2 * code + 1] = (sums[2 * code + 1] if is_added else 0) + (
                        pair & 2**32 - 1
                    )


@kernel
def count_residuals(
    rows: np.ndarray,
    nodes: np.ndarray,
    slots: np.ndarray,
    margins: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    scale: float,
    prefixes: np.ndarray,
    shift: int,
    counts: np.ndarray,
) -> None:
    """Weighs the byte at `shift` of each residual's key, if it starts with its slot's prefix."""
    for row in rows:
        bits = np.int64(np.float32(labels[row] - margins[row]).view(np.int32))
        key, slot = (bits ^ (bits >> 31 | 2**31)) & 2**32 - 1, slots[nodes[row]]
        if key >> shift + 8 == prefixes[slot]:
            weight = np.int64(np.rint(weights[row] * scale)) if len(weights) else 1
            counts[slot, key >> shift & 255] += weight


def residuals_of(keys: np.ndarray) -> np.ndarray:
    """The numbers for which `count_residuals` has these keys."""
    return np.where(keys >> 31, keys ^ 2**31, ~keys).astype(np.uint32).view(np.float32)


class Counters:
    """One thread's sums in a pass. Between passes they are all zeros."""

    def __init__(self, words: int, most_slots: int) -> None:
        self._words, self._load, self._has_wide = words, 0, False
        self._narrow = np.zeros(words * most_slots * _SLOT_COUNTERS, np.int64)
        self._wide = np.zeros((most_slots, words * WORD_BYTES, 2 * MOST_BINS), np.int64)
        self._pairs = np.empty(MOST_PAGE_ROWS, np.int64)
        self._starts = np.empty(MOST_PAGE_ROWS, np.uint32)

    def narrow(self, slots: int) -> np.ndarray:
        return self._narrow[: self._words * slots * _SLOT_COUNTERS].reshape(self._words, -1)

    def add(
        self,
        placed: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
        slots: int,
        floats: np.ndarray,
        scales: np.ndarray,
    ) -> None:
        """`placed` are a page's words, some of its rows, their nodes and the nodes' slots."""
        count, pairs, narrow = len(placed[1]), self._pairs, self.narrow(slots)
        load, wide = round_pairs(floats, count, scales, pairs)
        if self._load + load >= _HALF_WORD:
            widen(narrow, 0, self._words, True, self._wide, np.arange(slots))
            self._load, self._has_wide = 0, True
        if wide < count:
            add_narrow(*placed, pairs, self._starts, narrow)
        if wide:
            add_wide(*placed, floats[0], floats[1], scales, pairs, self._wide)
        self._load, self._has_wide = self._load + load, self._has_wide or wide > 0

    def move_to(self, sums: np.ndarray, places: np.ndarray, words: range, is_added: bool) -> None:
        """Hands over some words' sums. Call `reset` once all have gone."""
        widen(self.narrow(len(places)), words.start, words.stop, is_added, sums, places)
        if self._has_wide:
            _move_wide(self._wide, WORD_BYTES * words.start, WORD_BYTES * words.stop, sums, places)

    def reset(self) -> None:
        self._load, self._has_wide = 0, False


@kernel
def _move_wide(
    wide: np.ndarray, first: int, end: int, sums: np.ndarray, places: np.ndarray
) -> None:
    for slot in range(len(places)):
        for column in range(first, end):
            source, target = wide[slot, column], sums[places[slot], column]
            for at in range(len(source)):
                target[at], source[at] = target[at] + source[at], 0
