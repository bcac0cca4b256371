"""Protobuf's varints and length-delimited fields, for messages too many to build in Python."""

from typing import Any

import numpy as np

from fullcount.kernels.compiler import kernel, leading_zeros


@kernel
def varint_size(value: int) -> int:
    if value < 0:
        return 10
    return (70 - leading_zeros(value | 1)) // 7


@kernel
def field_size(length: int) -> int:
    return length + (2 if length <= 0x7F else 1 + varint_size(length))


@kernel
def put_varint(out: np.ndarray, at: int, value: int) -> int:
    rest: Any = np.uint64(value)
    while rest > np.uint64(0x7F):
        out[np.uint64(at)] = rest | np.uint64(0x80)
        rest >>= np.uint64(7)
        at += 1
    out[np.uint64(at)] = rest
    return at + 1


@kernel
def put_field(out: np.ndarray, at: int, tag: int, length: int) -> int:
    out[np.uint64(at)] = tag
    if length <= 0x7F:
        out[np.uint64(at + 1)] = length
        return at + 2
    return put_varint(out, at + 1, length)
