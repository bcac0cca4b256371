"""TFDV's rank histogram. A wide table has a million buckets, so a kernel encodes them."""

import numpy as np
import pyarrow as pa

from fullcount.kernels.buffers import binary_parts, copy_bytes, view
from fullcount.kernels.compiler import kernel, store_word
from fullcount.kernels.protobuf import field_size, put_field, put_varint, varint_size

# The tags of RankHistogram's buckets, and of a bucket's fields.
_BUCKET, _LOW_RANK, _HIGH_RANK, _LABEL, _SAMPLE_COUNT = 0x0A, 0x08, 0x10, 0x22, 0x29
_MOST_BYTES_BESIDE_LABEL = 48


def rank_histogram(labels: pa.Array, weights: np.ndarray) -> bytes:
    """Serialised, with a bucket for each label in turn."""
    offsets, text = binary_parts(labels)
    message = np.empty(len(text) + _MOST_BYTES_BESIDE_LABEL * len(labels), np.uint8)
    counts = view(weights.astype(np.float64), np.uint64)
    return message[: _encode(text, offsets, counts, message)].tobytes()


@kernel
def _encode(text: np.ndarray, offsets: np.ndarray, counts: np.ndarray, out: np.ndarray) -> int:
    at = 0
    for rank in range(len(counts)):
        length = offsets[rank + 1] - offsets[rank]
        at = put_field(out, at, _BUCKET, 2 * (1 + varint_size(rank)) + field_size(length) + 9)
        for tag in (_LOW_RANK, _HIGH_RANK):
            out[at] = tag
            at = put_varint(out, at + 1, rank)
        at = copy_bytes(text, offsets[rank], out, put_field(out, at, _LABEL, length), length)
        out[at] = _SAMPLE_COUNT
        store_word(out, at + 1, counts[rank])
        at += 9
    return at
