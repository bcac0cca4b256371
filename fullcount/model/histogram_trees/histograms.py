"""Kernels on one page: they move its rows down a tree, and give their gradients and residuals."""

from typing import Any

import numpy as np

from fullcount.engine.kernels.compiler import kernel
from fullcount.engine.kernels.hashing import GOLDEN_GAMMA, mix
from fullcount.engine.kernels.selection import gather
from fullcount.model.histogram_trees.bins import WORD_BYTES
from fullcount.model.histogram_trees.losses import derivatives

# No page has more rows, so that its narrow sums fit half a word.
MOST_PAGE_ROWS = 2**16
# The median gradient and hessian get this many bits.
_MEDIAN_BITS = 10
# With fewer cells, little time goes to the sums, and they keep all the bits that they can.
_FEWEST_NARROW_CELLS = 2**19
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
