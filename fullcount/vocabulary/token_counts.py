"""Arrow kernels over batches of tokens and their counts."""

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.kernels.counting import count_values
from fullcount.kernels.hashing import hash_bytes
from fullcount.readers.schemas import concatenate
from fullcount.vocabulary.spill import Extent

COUNT, TOKEN = "count", "token"
# Rows in memory during a merge, over all runs.
_MERGE_ROWS = 2**18
_MIN_ROWS_PER_RUN = 256


def count_tokens(
    tokens: Sequence[pa.Array], weights: Sequence[pa.Array] | None = None
) -> pa.RecordBatch:
    """Each distinct token as bytes, with its count or the sum of its weights, in 64 bits."""
    distinct, counts = count_values(tokens, weights and [part.to_numpy() for part in weights])
    if pa.types.is_integer(distinct.type):
        distinct = distinct.cast(pa.large_string()).cast(pa.large_binary())
    return pa.RecordBatch.from_arrays([counts, distinct], [COUNT, TOKEN])


def without_line_breaks(counts: pa.RecordBatch) -> pa.RecordBatch:
    """Leaves out what cannot be a line of a text file: empty tokens and those with CR or LF."""
    tokens = counts.column(TOKEN)
    unfit = pc.equal(pc.binary_length(tokens), 0)
    text = np.frombuffer(tokens.buffers()[2] or b"", np.uint8)
    for line_break in "\r\n":
        if np.any(text == ord(line_break)):
            unfit = pc.or_(unfit, pc.match_substring(tokens, line_break))
    return counts.filter(pc.invert(unfit))


def token_buckets(counts: pa.RecordBatch) -> np.ndarray:
    return (hash_bytes(counts.column(TOKEN)) >> np.uint64(48)).astype(np.uint16)


def descending(batch: pa.RecordBatch, keys: Sequence[str]) -> pa.RecordBatch:
    return batch.take(pc.sort_indices(batch, sort_keys=[(key, "descending") for key in keys]))


def merge_descending(runs: Sequence[Extent], keys: Sequence[str]) -> Iterator[pa.RecordBatch]:
    """Merges runs that are each in descending order of `keys`, a block at a time."""
    positions = {run: 0 for run in runs if run.rows}
    while positions:
        rows_each = max(_MIN_ROWS_PER_RUN, _MERGE_ROWS // len(positions))
        blocks = {run: run.read_rows(first, rows_each) for run, first in positions.items()}
        # No unread row comes before the end of its run's block.
        ends = [
            [block.column(key)[-1].as_py() for key in keys]
            for run, block in blocks.items()
            if positions[run] + block.num_rows < run.rows
        ]
        ready = []
        for run, block in blocks.items():
            rows = _rows_at_least(block, keys, max(ends)) if ends else block.num_rows
            ready.append(block.slice(0, rows))
            positions[run] += rows
            if positions[run] == run.rows:
                del positions[run]
        yield ready[0] if len(ready) == 1 else descending(concatenate(ready), keys)


def _rows_at_least(block: pa.RecordBatch, keys: Sequence[str], limit: Sequence[object]) -> int:
    def compare(later_keys_pass: pa.Array | bool, position: int) -> pa.Array:
        column = block.column(keys[position])
        value = pa.scalar(limit[position], column.type)
        return pc.or_(pc.greater(column, value), pc.and_(pc.equal(column, value), later_keys_pass))

    return pc.sum(reduce(compare, reversed(range(len(keys))), True)).as_py()
