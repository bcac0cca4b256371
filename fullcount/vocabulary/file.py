"""Writes vocabulary files, byte for byte as tf.Transform does."""

import hashlib
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.readers.tfrecord.framing import frame
from fullcount.storage.files import atomic_path
from fullcount.vocabulary.spill import SpillWriter
from fullcount.vocabulary.token_counts import COUNT, TOKEN, descending, merge_descending

_RANK = "rank"
_GZIP = zlib.MAX_WBITS | 16


@dataclass(frozen=True)
class VocabularyFile:
    """`dummy` stands in for the tokens of an empty vocabulary, which TensorFlow cannot load."""

    path: Path
    is_tfrecord: bool
    store_frequency: bool
    fingerprint_shuffle: bool
    reserved: tuple[bytes, ...]
    dummy: bytes

    def write(self, blocks: Iterable[pa.RecordBatch]) -> None:
        """Takes tokens and their counts, in order. A count may already be text."""
        if self.fingerprint_shuffle:
            blocks = _by_fingerprint(blocks, self.path.parent)
        compressor = zlib.compressobj(zlib.Z_DEFAULT_COMPRESSION, zlib.DEFLATED, _GZIP)
        with atomic_path(self.path) as path, path.open("wb") as file:
            for entries in map(self._entries, self._with_special_tokens(blocks)):
                if self.is_tfrecord:
                    file.write(compressor.compress(frame(entries).data))
                else:
                    lines = _joined(entries, pa.scalar(b"", entries.type), b"\n")
                    file.write(lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()])
            if self.is_tfrecord:
                file.write(compressor.flush())

    def _with_special_tokens(self, blocks: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        reserved = entries_of([(-1, token) for token in self.reserved])
        is_empty = not self.reserved
        if self.reserved:
            yield reserved
        for block in blocks:
            if self.reserved:
                is_reserved = pc.is_in(block.column(TOKEN), reserved.column(TOKEN))
                block = block.filter(pc.invert(is_reserved))
            if block.num_rows:
                is_empty = False
                yield block
        if is_empty:
            yield entries_of([(1, self.dummy)])

    def _entries(self, block: pa.RecordBatch) -> pa.Array:
        if not self.store_frequency:
            return block.column(TOKEN)
        return _joined(_as_text(block.column(COUNT)), block.column(TOKEN), b" ")


def entries_of(pairs: Iterable[tuple[object, bytes]]) -> pa.RecordBatch:
    """A block for `VocabularyFile.write` from (count, token) pairs."""
    pairs = list(pairs)
    columns = [[f"{count}".encode() for count, _ in pairs], [token for _, token in pairs]]
    return pa.RecordBatch.from_arrays(
        [pa.array(column, pa.large_binary()) for column in columns], [COUNT, TOKEN]
    )


def _as_text(counts: pa.Array) -> pa.Array:
    if pa.types.is_floating(counts.type):  # NumPy spells floats as Python does; Arrow does not.
        distinct, positions = np.unique(counts.to_numpy(), return_inverse=True)
        return pa.array(distinct.astype("S32")).cast(pa.large_binary()).take(positions)
    if pa.types.is_integer(counts.type):
        counts = counts.cast(pa.large_string())
    return counts.cast(pa.large_binary())


def _joined(left: pa.Array, right: pa.Array | pa.Scalar, separator: bytes) -> pa.Array:
    return pc.binary_join_element_wise(left, right, pa.scalar(separator, pa.large_binary()))


def _by_fingerprint(blocks: Iterable[pa.RecordBatch], folder: Path) -> Iterator[pa.RecordBatch]:
    """In ascending order of the tokens' SHA-1, which is descending order of its complement."""
    complement = bytes(reversed(range(256)))
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        spill, runs = SpillWriter(file), []
        for block in blocks:
            tokens = block.column(TOKEN).to_pylist()
            ranks = [hashlib.sha1(token).digest().translate(complement) for token in tokens]
            columns = [*block.columns, pa.array(ranks, pa.large_binary())]
            ranked = pa.RecordBatch.from_arrays(columns, [COUNT, TOKEN, _RANK])
            runs.append(replace(spill.append(descending(ranked, [_RANK])), path=Path(file.name)))
        file.flush()
        yield from merge_descending(runs, [_RANK])
