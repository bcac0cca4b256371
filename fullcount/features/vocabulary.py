"""Turns token counts into vocabulary files, byte for byte as tf.Transform writes them.

It takes two jobs and bounded memory. The first totals and ranks each hash partition of each
vocabulary. The second merges a vocabulary's partitions into its file.
"""

import hashlib
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.data.readers.tfrecord import frame
from fullcount.engine import Parallelism, Receipt, Unit, always, reconcile, run_units
from fullcount.engine.runner import shares_only_a_store
from fullcount.errors import InputError, LedgerError
from fullcount.features.token_counts import (
    COUNT,
    TOKEN,
    SpillBlock,
    SpillWriter,
    bucket_ranges,
    copied,
    count_tokens,
    descending,
    merge_descending,
    partition_counts,
)
from fullcount.storage.byte_ranges import ByteRange
from fullcount.storage.files import atomic_path

_RANK = "rank"
_GZIP = zlib.MAX_WBITS | 16
# About a million short tokens. Totalling and sorting them takes some six times this.
PARTITION_BYTES = 24 * 2**20
_ORDER = (COUNT, TOKEN)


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


@dataclass(frozen=True)
class Vocabulary:
    counts: Sequence[SpillBlock]
    threshold: float
    top_k: int | None
    file: VocabularyFile


@dataclass(frozen=True)
class VocabularySizes:
    distinct: int
    kept: int


@dataclass(frozen=True, kw_only=True)
class _Partition(Unit):
    """With `is_split`, the vocabulary's counts are only this partition's."""

    vocabulary: Vocabulary
    buckets: range
    path: Path
    is_split: bool = False

    def reads(self) -> Iterator[ByteRange]:
        return (block.byte_range for block in self.vocabulary.counts)


@dataclass(frozen=True, kw_only=True)
class _Merge(Unit):
    vocabulary: Vocabulary
    runs: Sequence[SpillBlock] = field(default=())

    def reads(self) -> Iterator[ByteRange]:
        return (run.byte_range for run in self.runs)


def write_vocabularies(
    vocabularies: Sequence[Vocabulary], parallelism: Parallelism, work_dir: Path
) -> list[VocabularySizes]:
    partitions = [
        partition
        for index, vocabulary in enumerate(vocabularies)
        for partition in _partitions(vocabulary, work_dir / f"ranked-{index}")
    ]
    if shares_only_a_store(parallelism, work_dir):
        partitions = _with_split_counts(partitions, parallelism, work_dir)
    receipts = run_units(
        _rank, partitions, parallelism, work_dir, label="Ranking tokens", stays=always
    )
    totals = reconcile(partitions, receipts).files
    runs = defaultdict(list)
    for partition, receipt in zip(partitions, receipts, strict=True):
        runs[partition.source].append(receipt.value)

    merges, sizes = [], []
    for index, vocabulary in enumerate(vocabularies):
        name, total = vocabulary.file.path.name, totals[vocabulary.file.path.name]
        if total.rows_in != (spilled := sum(block.rows for block in vocabulary.counts)):
            raise LedgerError(f"{name}: read {total.rows_in:,} of {spilled:,} token counts.")
        kept = min(total.rows_out, vocabulary.top_k or total.rows_out)
        sizes.append(VocabularySizes(total.rows_out + total.rows_dropped.get("pruned", 0), kept))
        size = sum(run.size for run in runs[name])
        merges.append(_Merge(str(index), name, size, kept, vocabulary=vocabulary, runs=runs[name]))
    reconcile(merges, run_units(_merge, merges, parallelism, work_dir, label="Writing tokens"))
    for partition in partitions:
        partition.path.unlink(missing_ok=True)
    return sizes


def write_from_totals(totals: pa.RecordBatch, vocabulary: Vocabulary) -> VocabularySizes:
    """Writes a vocabulary from finished counts, in which each token occurs once."""
    kept = _ranked(totals, vocabulary)
    vocabulary.file.write([kept])
    return VocabularySizes(totals.num_rows, kept.num_rows)


def _partitions(vocabulary: Vocabulary, stem: Path) -> Iterator[_Partition]:
    size = sum(block.size for block in vocabulary.counts)
    ranges = bucket_ranges(size, PARTITION_BYTES)
    for buckets in ranges:
        path = stem.with_name(f"{stem.name}-{buckets.start}")
        unit = path.name, vocabulary.file.path.name, size // len(ranges)
        yield _Partition(*unit, vocabulary=vocabulary, buckets=buckets, path=path)


def _with_split_counts(
    partitions: Sequence[_Partition], parallelism: Parallelism, work_dir: Path
) -> list[_Partition]:
    by_name = defaultdict(list)
    for partition in partitions:
        by_name[partition.source].append(partition)
    several = {
        name: (group[0].vocabulary.counts, [partition.buckets for partition in group])
        for name, group in by_name.items()
        if len(group) > 1
    }
    by_range = partition_counts(several, parallelism, work_dir)
    return [
        replace(partition, vocabulary=replace(partition.vocabulary, counts=counts), is_split=True)
        if (counts := by_range.get((partition.source, partition.buckets)))
        else partition
        for partition in partitions
    ]


def _rank(partition: _Partition) -> Receipt:
    """Totals and ranks one partition. The receipt counts tokens as rows."""
    vocabulary = partition.vocabulary
    parts = [
        block.read_rows(0, block.rows)
        if partition.is_split
        else block.read_buckets(partition.buckets)
        for block in vocabulary.counts
    ]
    parts = parts or [count_tokens([pa.array([], pa.large_binary())])]
    rows_in = sum(part.num_rows for part in parts)
    totals = count_tokens([p.column(TOKEN) for p in parts], [p.column(COUNT) for p in parts])
    del parts
    kept = _ranked(totals, vocabulary)
    with atomic_path(partition.path) as path, path.open("wb") as file:
        run = replace(SpillWriter(file).append(copied(kept)), path=partition.path)
    dropped = {"repeated": rows_in - totals.num_rows, "pruned": totals.num_rows - kept.num_rows}
    return Receipt(partition.key, rows_in, kept.num_rows, dropped, value=run)


def _ranked(totals: pa.RecordBatch, vocabulary: Vocabulary) -> pa.RecordBatch:
    return descending(_candidates(totals, vocabulary), _ORDER).slice(0, vocabulary.top_k)


def _candidates(totals: pa.RecordBatch, vocabulary: Vocabulary) -> pa.RecordBatch:
    """Leaves out, before the costly sort, the tokens whose count is too low to be kept."""
    if vocabulary.threshold > 0:
        totals = totals.filter(pa.array(totals.column(COUNT).to_numpy() >= vocabulary.threshold))
    counts = totals.column(COUNT).to_numpy()
    if np.isnan(counts).any():
        raise InputError(
            f"Vocabulary {vocabulary.file.path.name}: a token's weights add up to NaN, so it has "
            "no rank. Replace NaN weights in the preprocessing_fn."
        )
    if vocabulary.top_k is None or len(counts) <= vocabulary.top_k:
        return totals
    lowest = np.partition(counts, -vocabulary.top_k)[-vocabulary.top_k]
    return totals.filter(pc.greater_equal(totals.column(COUNT), lowest))


def _merge(merge: _Merge) -> Receipt:
    vocabulary, written = merge.vocabulary, 0

    def top_blocks() -> Iterator[pa.RecordBatch]:
        nonlocal written
        for block in merge_descending(merge.runs, _ORDER):
            if vocabulary.top_k is not None:
                block = block.slice(0, vocabulary.top_k - written)
            written += block.num_rows
            yield block
            if written == vocabulary.top_k:
                return
        if vocabulary.top_k is not None and not written:  # As stock does, even after reserved ones.
            yield entries_of([(1, vocabulary.file.dummy)])

    vocabulary.file.write(top_blocks())
    return Receipt(merge.key, written, written)
