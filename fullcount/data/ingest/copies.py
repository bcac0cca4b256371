"""Tells rows and files that were copied from those that are alike by chance."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fullcount.data.ingest.blocks import Block, read_block
from fullcount.data.readers.dataset import Dataset
from fullcount.data.sampling import evenly_spaced
from fullcount.engine import Ledger, Parallelism, Receipt, Unit, reconcile, run_units
from fullcount.engine.kernels.columns import named_columns
from fullcount.engine.kernels.hashing import hash_cells, mix
from fullcount.engine.kernels.packing import Packer
from fullcount.errors import InputError
from fullcount.storage.byte_ranges import ByteRange
from fullcount.storage.digests import file_digest
from fullcount.storage.paths import is_remote

# Smaller files can be equal by chance.
_FEWEST_FILE_ROWS = 20
# Copies count if they are this many times what chance gives, and this share of the rows beyond.
_OVER_CHANCE, _LEAST_SHARE = 2, 0.005
# Rows with their own ids may be different things. A shop's products were alike 3.5 times as often.
OVER_CHANCE_WITH_IDS = 5
# A table with fewer distinct rows just has few possible ones.
_FEWEST_DISTINCT = 100
_SAMPLE_CELLS, _SAMPLE_ROWS, _SAMPLED_BLOCKS = 4_000_000, 500_000, 4
# A row has no copies by chance if it is expected to have fewer than this.
_UNLIKELY = 0.1
_FEWEST_TOGETHER = 16
# Rows that recur by popularity do so in many counts, the highest this many times the usual one.
_FEWEST_POPULARITIES, _POPULAR = 15, 10


def refuse_repeated_files(dataset: Dataset, ledger: Ledger) -> None:
    """Files in partitions with other values hold other rows. An ETag does not prove a copy."""
    by_size = defaultdict(list)
    for file in dict.fromkeys(unit.source for unit in dataset.units):
        rows = ledger.files[file].rows_in if file in ledger.files else 0
        if rows >= _FEWEST_FILE_ROWS and not is_remote(file):
            values = dataset.partition_of(file).values()
            by_size[(os.path.getsize(file), rows, *values)].append(file)
    for files in (files for files in by_size.values() if len(files) > 1):
        first_with: dict[str, str] = {}
        for file in files:
            if (first := first_with.setdefault(file_digest(file), file)) != file:
                raise InputError(
                    f"{file} is a copy of {first}, so its rows would count twice. Remove one, or "
                    "leave it out of the input's path."
                )


@dataclass(frozen=True, kw_only=True)
class _Sample(Unit):
    blocks: Sequence[Block]
    block_rows: int

    def reads(self) -> Iterator[ByteRange]:
        return (block.byte_range for block in self.blocks)


@dataclass(frozen=True)
class CopyJudge:
    """`schema` is that of the rows, which `packer` may have packed into their `blocks`."""

    blocks: Sequence[Block]
    schema: pa.Schema
    packer: Packer | None
    unhashed: Collection[str]
    parallelism: Parallelism
    work_dir: Path

    @property
    def rows(self) -> int:
        return sum(block.rows for block in self.blocks)

    def __call__(self, copies: int, over_chance: float = _OVER_CHANCE) -> int:
        """How many copies of a row stay together, given that so many rows repeat earlier ones."""
        rows = self.rows
        if copies <= _LEAST_SHARE * rows or rows - copies < _FEWEST_DISTINCT:
            return 1
        most = min(_SAMPLE_ROWS, _SAMPLE_CELLS // len(self.schema))
        blocks = evenly_spaced(self.blocks, 0 if rows <= most else _SAMPLED_BLOCKS)
        block_rows = most if rows <= most else most // len(blocks)
        size = sum(block.size for block in blocks)
        units = [_Sample("copies", blocks[0].source, size, blocks=blocks, block_rows=block_rows)]
        work = partial(_judge, schema=self.schema, packer=self.packer, unhashed=self.unhashed)
        receipts = run_units(work, units, self.parallelism, self.work_dir, label="Judging copies")
        reconcile(units, receipts)
        sample: _SampledCopies = receipts[0].value
        # The share of copies by chance grows with the rows, but no faster than they do.
        explained = over_chance * sample.share_by_chance * rows / sample.rows
        if sample.are_popular or copies / rows <= explained + _LEAST_SHARE:
            return 1
        return max(_FEWEST_TOGETHER, 1 << (sample.most * rows // sample.rows).bit_length())


class _SampledCopies(NamedTuple):
    """`most` is the largest number of equal rows that chance does not explain."""

    rows: int
    share_by_chance: float
    most: int
    are_popular: bool


def _judge(
    unit: _Sample, schema: pa.Schema, packer: Packer | None, unhashed: Collection[str]
) -> Receipt:
    parts = defaultdict[str, list[np.ndarray]](list)
    for block in unit.blocks:
        stored = read_block(block, packer.schema if packer else schema).slice(0, unit.block_rows)
        for batch in packer.unpack(stored, 2**25) if packer else [stored]:
            for name, column in named_columns(batch).items():
                parts[name] += [] if name in unhashed else [hash_cells(column)]
    expected, equal = chance_copies([np.concatenate(part) for part in parts.values() if part])
    expected = expected.clip(1e-9)
    share = float(np.mean(1 + np.expm1(-expected) / expected))
    most = int(equal[expected < _UNLIKELY].max(initial=0))
    return Receipt(
        unit.key, value=_SampledCopies(len(equal), share, most, _recur_by_popularity(equal))
    )


def _recur_by_popularity(equal: np.ndarray) -> bool:
    """Exports and oversampling repeat rows about equally often. New rows do repeat best sellers.

    `equal` has, for each row, how many rows equal it.
    """
    sizes, rows = np.unique(equal[equal > 1], return_counts=True)
    if len(sizes) < _FEWEST_POPULARITIES:
        return False
    by_kind = np.repeat(sizes, rows // sizes)
    return bool(by_kind[-3] > _POPULAR * np.median(by_kind))  # One or two may be blank records.


def chance_copies(columns: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """For each row, how many copies chance would give it, and how many rows equal it.

    Columns depend on each other, so the product of the cells' shares is only a lower bound. Where
    chance makes copies it also makes rows that differ in a single cell, and those give a better.
    A column that follows from the others, as a total does, would hide them and is left out.
    """
    scramble, rows = mix.py_func, len(columns[0])  # type: ignore[attr-defined]
    terms = [scramble(cells + np.uint64(place)) for place, cells in enumerate(columns)]
    whole, frequencies = sum(terms[1:], terms[0]), [*map(_frequencies, terms)]
    equal, expected, telling = _frequencies(whole), np.zeros(rows), []
    for at in np.argsort([alike.mean() for alike in frequencies], kind="stable"):
        if np.array_equal(_frequencies(whole - terms[at]), equal):
            whole = whole - terms[at]
        else:
            telling.append(at)
    for at in telling:
        near, alike = _frequencies(whole - terms[at]) - equal, frequencies[at]
        expected = np.maximum(expected, near * (alike - equal) / np.maximum(1, rows - alike))
    independent = (rows - 1) * np.prod([alike / rows for alike in frequencies], axis=0)
    return np.maximum(expected, independent), equal


def _frequencies(hashes: np.ndarray) -> np.ndarray:
    _, places, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    return counts[places]
