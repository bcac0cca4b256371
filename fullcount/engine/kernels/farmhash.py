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
    hashes = np.empty(len(text), np.uint64)
    _fingerprint_all(data, offsets, hashes)
    return hashes


@kernel
def _fingerprint_all(data: np.ndarray, offsets: np.ndarray, hashes: np.ndarray) -> None:
    for row in range(len(hashes)):
        start, end = offsets[row], offsets[row + 1]
        if end - start <= 16:
            hashes[row] = _hash_short(data, start, end)
        elif end - start <= 64:
            hashes[row] = _hash_medium(data, start, end)
        else:
            hashes[row] = _hash_long(data, start, end)


@kernel
def _rotate(word: Any, bits: int) -> Any:
    return word >> np.uint64(bits) | word << np.uint64(64 - bits)


@kernel
def _shift_mix(word: Any) -> Any:
    return word ^ word >> np.uint64(47)


@kernel
def _hash_pair(first: Any, second: Any, factor: Any) -> Any:
    return _shift_mix((second ^ _shift_mix((first ^ second) * factor)) * factor) * factor


@kernel
def _hash_short(data: np.ndarray, start: int, end: int) -> Any:
    length = np.uint64(end - start)
    factor = _K2 + length + length
    if end - start >= 8:
        head, tail = load_word(data, start) + _K2, load_word(data, end - 8)
        return _hash_pair(
            _rotate(tail, 37) * factor + head, (_rotate(head, 25) + tail) * factor, factor
        )
    if end - start >= 4:
        head = length + (word_at(data, start, 4) << np.uint64(3))
        return _hash_pair(head, word_at(data, end - 4, 4), factor)
    if end == start:
        return _K2
    head = np.uint64(byte_at(data, start) + (byte_at(data, start + (end - start) // 2) << 8))
    tail = length + np.uint64(byte_at(data, end - 1) << 2)
    return _shift_mix(head * _K2 ^ tail * _K0) * _K2


@kernel
def _hash_medium(data: np.ndarray, start: int, end: int) -> Any:
    factor = _K2 + np.uint64(2 * (end - start))
    first = load_word(data, start) * (_K1 if end - start <= 32 else _K2)
    second, last = load_word(data, start + 8), load_word(data, end - 8) * factor
    outer = _rotate(first + second, 43) + _rotate(last, 30) + load_word(data, end - 16) * _K2
    result = _hash_pair(outer, first + _rotate(second + _K2, 18) + last, factor)
    if end - start <= 32:
        return result
    third, fourth = load_word(data, start + 16) * factor, load_word(data, start + 24)
    last = (outer + load_word(data, end - 32)) * factor
    inner = _rotate(third + fourth, 43) + _rotate(last, 30)
    inner += (result + load_word(data, end - 24)) * factor
    return _hash_pair(inner, third + _rotate(fourth + first, 18) + last, factor)


@kernel
def _absorb(data: np.ndarray, at: int, low: Any, high: Any) -> tuple[Any, Any]:
    """A pair of words after 32 more bytes."""
    low += load_word(data, at)
    summed, last = (
        low + load_word(data, at + 8) + load_word(data, at + 16),
        load_word(data, at + 24),
    )
    return summed + last, _rotate(high + low + last, 21) + _rotate(summed, 44) + low


@kernel
def _hash_long(data: np.ndarray, start: int, end: int) -> Any:
    """Takes blocks of 64 bytes. The last ends with the text, and so may overlap the one before."""
    y = _SEED * _K1 + np.uint64(113)
    x, z = _SEED * _K2 + load_word(data, start), _shift_mix(y * _K2 + np.uint64(113)) * _K2
    v0 = v1 = w0 = w1 = _ZERO
    factor, extra = _K1, np.uint64(1)
    for block in range(start, end, 64):
        at = block
        if block + 64 >= end:
            at, factor, extra = end - 64, _K1 + ((z & np.uint64(255)) << np.uint64(1)), np.uint64(9)
            w0 += np.uint64((end - start - 1) & 63)
            v0 += w0
            w0 += v0
        x = _rotate(x + y + v0 + load_word(data, at + 8), 37) * factor ^ w1 * extra
        y = _rotate(y + v1 + load_word(data, at + 48), 42) * factor
        y += v0 * extra + load_word(data, at + 40)
        z = _rotate(z + w0, 33) * factor
        v0, v1 = _absorb(data, at, v1 * factor, x + w0)
        w0, w1 = _absorb(data, at + 32, z + w1, y + load_word(data, at + 16))
        x, z = z, x
    low = _hash_pair(v0, w0, factor) + _shift_mix(y) * _K0 + z
    return _hash_pair(low, _hash_pair(v1, w1, factor) + x, factor)
