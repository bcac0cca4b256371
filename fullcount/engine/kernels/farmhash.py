"""FarmHash's Fingerprint64, by which TensorFlow puts text into hash buckets.

No library that we can load without TensorFlow computes it for a whole column.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from fullcount.engine.kernels.buffers import binary_parts, byte_at, word_at
from fullcount.engine.kernels.compiler import kernel, load_word

_K0, _K1, _K2 = map(np.uint64, (0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F))
_ZERO, _SEED = np.uint64(0), np.uint64(81)


def fingerprints(text: pa.Array) -> np.ndarray:
    offsets, data = binary_parts(text)
    found = np.empty(len(text), np.uint64)
    _fingerprint_all(data, offsets, found)
    return found


@kernel
def _fingerprint_all(data: np.ndarray, offsets: np.ndarray, found: np.ndarray) -> None:
    for row in range(len(found)):
        start, end = offsets[row], offsets[row + 1]
        if end - start <= 16:
            found[row] = _of_short(data, start, end)
        elif end - start <= 64:
            found[row] = _of_medium(data, start, end)
        else:
            found[row] = _of_long(data, start, end)


@kernel
def _turned(word: Any, bits: int) -> Any:
    return word >> np.uint64(bits) | word << np.uint64(64 - bits)


@kernel
def _folded(word: Any) -> Any:
    return word ^ word >> np.uint64(47)


@kernel
def _joined(first: Any, second: Any, factor: Any) -> Any:
    return _folded((second ^ _folded((first ^ second) * factor)) * factor) * factor


@kernel
def _of_short(data: np.ndarray, start: int, end: int) -> Any:
    length = np.uint64(end - start)
    factor = _K2 + length + length
    if end - start >= 8:
        head, tail = load_word(data, start) + _K2, load_word(data, end - 8)
        return _joined(
            _turned(tail, 37) * factor + head, (_turned(head, 25) + tail) * factor, factor
        )
    if end - start >= 4:
        head = length + (word_at(data, start, 4) << np.uint64(3))
        return _joined(head, word_at(data, end - 4, 4), factor)
    if end == start:
        return _K2
    head = np.uint64(byte_at(data, start) + (byte_at(data, start + (end - start) // 2) << 8))
    tail = length + np.uint64(byte_at(data, end - 1) << 2)
    return _folded(head * _K2 ^ tail * _K0) * _K2


@kernel
def _of_medium(data: np.ndarray, start: int, end: int) -> Any:
    factor = _K2 + np.uint64(2 * (end - start))
    first = load_word(data, start) * (_K1 if end - start <= 32 else _K2)
    second, last = load_word(data, start + 8), load_word(data, end - 8) * factor
    outer = _turned(first + second, 43) + _turned(last, 30) + load_word(data, end - 16) * _K2
    result = _joined(outer, first + _turned(second + _K2, 18) + last, factor)
    if end - start <= 32:
        return result
    third, fourth = load_word(data, start + 16) * factor, load_word(data, start + 24)
    last = (outer + load_word(data, end - 32)) * factor
    inner = _turned(third + fourth, 43) + _turned(last, 30)
    inner += (result + load_word(data, end - 24)) * factor
    return _joined(inner, third + _turned(fourth + first, 18) + last, factor)


@kernel
def _absorbed(data: np.ndarray, at: int, low: Any, high: Any) -> tuple[Any, Any]:
    """A pair of words after 32 more bytes."""
    low += load_word(data, at)
    summed, last = (
        low + load_word(data, at + 8) + load_word(data, at + 16),
        load_word(data, at + 24),
    )
    return summed + last, _turned(high + low + last, 21) + _turned(summed, 44) + low


@kernel
def _of_long(data: np.ndarray, start: int, end: int) -> Any:
    """Takes blocks of 64 bytes. The last ends with the text, and so may overlap the one before."""
    y = _SEED * _K1 + np.uint64(113)
    x, z = _SEED * _K2 + load_word(data, start), _folded(y * _K2 + np.uint64(113)) * _K2
    v0 = v1 = w0 = w1 = _ZERO
    factor, extra = _K1, np.uint64(1)
    for block in range(start, end, 64):
        at = block
        if block + 64 >= end:
            at, factor, extra = end - 64, _K1 + ((z & np.uint64(255)) << np.uint64(1)), np.uint64(9)
            w0 += np.uint64((end - start - 1) & 63)
            v0 += w0
            w0 += v0
        x = _turned(x + y + v0 + load_word(data, at + 8), 37) * factor ^ w1 * extra
        y = _turned(y + v1 + load_word(data, at + 48), 42) * factor
        y += v0 * extra + load_word(data, at + 40)
        z = _turned(z + w0, 33) * factor
        v0, v1 = _absorbed(data, at, v1 * factor, x + w0)
        w0, w1 = _absorbed(data, at + 32, z + w1, y + load_word(data, at + 16))
        x, z = z, x
    low = _joined(v0, w0, factor) + _folded(y) * _K0 + z
    return _joined(low, _joined(v1, w1, factor) + x, factor)
