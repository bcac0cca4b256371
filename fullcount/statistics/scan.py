"""The pass over the data: each unit becomes summaries of its columns, saved in the work area.

Each saved record is (slice, column name, summary), or (slice, None, a column group's raw values).
"""

import pickle
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from fullcount.data.feature_types import feature_parts
from fullcount.data.readers import streams
from fullcount.data.readers.dataset import UnitGroup
from fullcount.data.readers.schemas import one_type
from fullcount.engine import Receipt, Unit, map_in_order
from fullcount.engine.kernels.columns import (
    empty_batch,
    is_list,
    list_parts,
    make_batch,
    named_columns,
    take,
)
from fullcount.errors import InputError, naming, quote
from fullcount.statistics.settings import SummarySettings
from fullcount.statistics.summary import Summary, kind_of, summarize
from fullcount.storage.files import atomic_path

# Rows summarised together. More leaves fewer tables to merge; this keeps a worker near 170 MB.
SUMMARY_BYTES = 56 * 2**20
# And of one column, since each of its values takes some 50 bytes while they are counted.
_SUMMARY_VALUES = 2**21
# Columns are merged in this many groups, so that a wide table does not make a unit of each.
_GROUPS = 64
# A summary of fewer rows is mostly fixed cost, if they are wide or take few bytes. The merge gets
# the values instead.
_FEWEST_ROWS, _FEW_BYTES = 2**14, 2**16
# Those values are kept for later runs. LZ4 costs less time than writing the bytes that it saves.
_COMPRESSED = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)

Slicer = Callable[[pa.RecordBatch], Iterable[tuple[str, pa.RecordBatch]]]


@dataclass
class Scanned:
    """Where a unit group's summaries are, and the receipts of its units.

    `places` has, by group of columns, the summaries' offsets and sizes in `path`, and `sizes` their
    bytes once they are loaded.
    """

    path: Path
    receipts: list[Receipt] = field(default_factory=list)
    rows: Counter[str] = field(default_factory=Counter)
    row_weights: Counter[tuple[str, str]] = field(default_factory=Counter)
    names: dict[str, None] = field(default_factory=dict)
    places: dict[int, list[tuple[int, int]]] = field(default_factory=dict)
    sizes: Counter[int] = field(default_factory=Counter)

    def append(self, file: BinaryIO, group: int, record: Any, loaded_size: int = 0) -> None:
        """Writes a record to `file`, and notes its place."""
        start = file.tell()
        pickle.dump(record, file, protocol=5)
        self.places.setdefault(group, []).append((start, size := file.tell() - start))
        self.sizes[group] += loaded_size or size


def slice_totals(scans: Iterable[Scanned]) -> tuple[Counter[str], Counter[tuple[str, str]]]:
    """The rows of each slice, and their weight by slice and weight feature."""
    rows: Counter[str] = Counter()
    weights: Counter[tuple[str, str]] = Counter()
    for scanned in scans:
        rows.update(scanned.rows)
        weights.update(scanned.row_weights)
    return rows, weights


@dataclass
class SampledBatches:
    """A unit's batches after sampling and the allowlist, counted as they pass."""

    dataset: Any
    unit: Unit
    settings: SummarySettings
    read: int = 0
    kept: int = 0

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        allowed, rate = self.settings.allowlist, self.settings.sample_rate
        random = np.random.default_rng(zlib.crc32(self.unit.key.encode()))
        for batch in self._batches():
            self.read += batch.num_rows
            if allowed is not None:
                needed = {*allowed, *weight_features(self.settings)}
                columns = {n: c for n, c in named_columns(batch).items() if n in needed}
                batch = make_batch(columns, batch.num_rows)
            if rate is not None:
                chosen = random.random(batch.num_rows) < rate
                batch = take(batch, np.flatnonzero(chosen))
            self.kept += batch.num_rows
            yield batch

    def _batches(self) -> Iterator[pa.RecordBatch]:
        yield from self.dataset.read(self.unit)
        if self.read == 0 and (schema := getattr(self.dataset, "schema", None)):
            yield empty_batch(schema)  # A table with no rows still has columns.

    def receipt(self, key: str, value: Any) -> Receipt:
        dropped = {"not_sampled": self.read - self.kept} if self.read > self.kept else {}
        return Receipt(key, self.read, self.kept, dropped, value=value)


def weight_features(settings: SummarySettings) -> set[str]:
    return set(filter(None, [settings.weight_feature, *settings.weight_overrides.values()]))


def scan(
    unit_group: UnitGroup,
    dataset: Any,
    settings: SummarySettings,
    slicer: Slicer | None,
    path: Path,
) -> Scanned:
    scanned = Scanned(path)
    check = _BatchCheck(settings)

    def read(unit: Unit) -> Iterator[pa.RecordBatch]:
        rows = SampledBatches(dataset, unit, settings)
        for batch in rows:
            with naming(unit.source):
                check(batch)
            yield batch
        scanned.receipts.append(rows.receipt(unit.key, None))

    with atomic_path(path) as temporary, temporary.open("wb") as file:
        for together in _enough_to_summarize(unit_group.batches(read)):
            slices = defaultdict(list)
            for batch in together:
                for key, sliced in slicer(batch) if slicer else [("", batch)]:
                    slices[key].append(sliced)
            with naming(unit_group.source):
                for key, batches in slices.items():
                    _save(key, batches, settings, scanned, file)
    return scanned


@dataclass
class _BatchCheck:
    """Finds bad weights and changes of type while it is still known which file holds them."""

    settings: SummarySettings
    schema: pa.Schema | None = None
    kinds: dict[str, str | None] = field(default_factory=dict)

    def __call__(self, batch: pa.RecordBatch) -> None:
        for name in weight_features(self.settings):
            _weights(name, named_columns(batch).get(name), batch.num_rows)
        if self.schema is None or batch.schema != self.schema:
            self.schema = batch.schema
            for name, kind in zip(batch.schema.names, batch.schema.types, strict=True):
                self.kinds[name] = one_type(name, [self.kinds.get(name), kind_of(kind)])


def _enough_to_summarize(batches: Iterable[pa.RecordBatch]) -> Iterator[list[pa.RecordBatch]]:
    together: list[pa.RecordBatch] = []
    size = values = 0
    for batch in batches:
        together.append(batch)
        size += streams.weight(batch.nbytes, batch.num_rows)
        lists = (batch.column(at) for at, kind in enumerate(batch.schema.types) if is_list(kind))
        values += max([batch.num_rows, *(len(list_parts(column)[1]) for column in lists)])
        if size >= SUMMARY_BYTES or values >= _SUMMARY_VALUES:
            yield together
            together.clear()
            size = values = 0
    if together:
        yield together


def _save(
    key: str,
    batches: Sequence[pa.RecordBatch],
    settings: SummarySettings,
    scanned: Scanned,
    file: BinaryIO,
) -> None:
    tables, rows = [named_columns(batch) for batch in batches], sum(map(len, batches))
    weights = {
        name: [_weights(name, t.get(name), len(b)) for t, b in zip(tables, batches, strict=True)]
        for name in weight_features(settings)
    }
    scanned.rows[key] += rows
    scanned.row_weights.update({(key, n): sum(w.sum() for w in weights[n]) for n in weights})
    if not settings.add_default_generators:
        return
    names = list(dict.fromkeys(name for table in tables for name in table))
    if settings.allowlist is not None:
        names = [name for name in names if name in settings.allowlist]
    scanned.names.update(dict.fromkeys(names))

    is_short = rows < _FEWEST_ROWS and not weights
    if is_short and (len(names) > _GROUPS or sum(b.nbytes for b in batches) < _FEW_BYTES):
        for table in tables:
            for group, values in _by_group(table):
                scanned.append(file, group, (key, None, _compressed(values)), values.nbytes)
        return
    summaries = map_in_order(partial(_summarize_column, tables, weights, settings), names)
    for name, summary in zip(names, summaries, strict=True):
        scanned.append(file, _group_of(name), (key, name, summary))


def _summarize_column(
    tables: Sequence[Mapping[str, pa.Array]],
    weights: Mapping[str, Sequence[np.ndarray]],
    settings: SummarySettings,
    name: str,
) -> Summary:
    holders = [index for index, table in enumerate(tables) if name in table]
    weight = settings.weight_of(name)
    return summarize(
        name,
        [tables[index][name] for index in holders],
        categorical=name in settings.categorical,
        image=name in settings.images,
        weights=None if weight is None else [weights[weight][index] for index in holders],
    )


def _group_of(name: str) -> int:
    return zlib.crc32(name.encode()) % _GROUPS


def _by_group(columns: Mapping[str, pa.Array]) -> Iterator[tuple[int, pa.RecordBatch]]:
    groups: dict[int, dict[str, pa.Array]] = defaultdict(dict)
    for name, column in columns.items():
        groups[_group_of(name)][name] = column
    return ((group, make_batch(members, 0)) for group, members in groups.items())


def _compressed(batch: pa.RecordBatch) -> pa.Buffer:
    stream = pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, batch.schema, options=_COMPRESSED) as writer:
        writer.write_batch(batch)
    return stream.getvalue()


def _weights(name: str, column: pa.Array | None, rows: int) -> np.ndarray:
    lengths, values = feature_parts(pa.nulls(rows) if column is None else column)
    numeric = pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
    weights = values.to_numpy().astype(np.float64) if numeric else np.zeros(0)
    if (lengths != 1).any() or len(weights) != rows or not np.isfinite(weights).all():
        raise InputError(
            f"the weight feature {quote(name)} must hold one finite number in every row. "
            "Fill it in, or change `weight_feature`."
        )
    return weights
