"""Joins rows with partitioned tables, in bounded memory and as work units.

The rows' keys go to the tables' buckets. Each bucket is indexed and answers for its keys, and the
answers go back to the rows' own places. So a row can be neither lost nor multiplied.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fullcount.data.column_formats import ColumnFormats
from fullcount.data.ingest.blocks import Block, read_block, spill_file, write_buckets
from fullcount.data.ingest.time_split import NO_TIME
from fullcount.data.readers.dataset import joined, slices_of
from fullcount.data.readers.schemas import concatenate
from fullcount.data.related.index import EventIndex, RecentEvents
from fullcount.data.related.keys import KEY, TIME, KeyedBatch
from fullcount.data.related.partitioning import (
    BUCKET_CELLS,
    EVENT_CELLS,
    PartitionedTable,
    Partitions,
    buckets_of,
    partition_table,
    read_events,
)
from fullcount.data.related.plan import NEVER, Grouping, JoinPlan, TablePlan
from fullcount.data.related.reading import Batches, TableReader, open_table
from fullcount.engine import Needs, Parallelism, Receipt, Unit, always, reconcile, run_units
from fullcount.engine.kernels.buffers import validity, words_of
from fullcount.engine.kernels.columns import make_batch, named_columns
from fullcount.errors import LedgerError, naming
from fullcount.storage.byte_ranges import ByteRange
from fullcount.storage.files import atomic_path

_CHUNK, _ROW = "\0chunk", "\0row"
# The features that are in memory at once, and the bounds of the rows that have them.
_CHUNK_CELLS, _FEWEST_ROWS, _MOST_ROWS = 2**22, 2**10, 2**18
# A bucket with more than this many times its share of the cells holds a hot key, and is divided.
_OVERFULL = 3
_CELL_BYTES = 32


class Rows(NamedTuple):
    """`read` gives a unit's rows with their keys and moments, always in the same order."""

    units: Sequence[Any]
    read: Callable[[Any], Batches]
    formats: ColumnFormats
    time: str | None = None


@dataclass(frozen=True, kw_only=True)
class Chunk(Unit):
    """`rows` consecutive rows of a unit, from its row `first`, and the blocks of their features.

    The blocks are by the features that they hold.
    """

    unit: Any
    first: int
    blocks: Mapping[tuple[str, ...], Sequence[Block]]

    def reads(self) -> Iterator[ByteRange]:
        return (block.byte_range for blocks in self.blocks.values() for block in blocks)

    def features(self, schema: pa.Schema) -> pa.RecordBatch:
        rows, columns = self.rows or 0, dict[str, pa.Array]()
        for blocks in self.blocks.values():
            answers = named_columns(concatenate([read_block(block) for block in blocks]))
            answered, places = words_of(answers.pop(_ROW)), np.full(rows, -1)
            places[answered] = np.arange(len(answered))
            if not np.array_equal(places, np.arange(rows)):
                order = pa.array(places, mask=places < 0)
                answers = {name: column.take(order) for name, column in answers.items()}
            columns |= answers
        filled = {f.name: columns.get(f.name, pa.nulls(rows, f.type)) for f in schema}
        return make_batch(filled, rows)


@dataclass(frozen=True)
class Joined:
    """The features of some rows, on disk.

    Attributes:
        chunks: By the key of the rows' unit.
        matched: For each table and grouping, how many of the `rows` have an earlier event.
        example_keys: For each of those, a key that the rows have.
        late: By table, how many of the rows come long after its last event.
    """

    schema: pa.Schema
    chunks: Mapping[str, Sequence[Chunk]]
    rows: int
    matched: Mapping[tuple[str, int], int]
    example_keys: Mapping[tuple[str, int], bytes]
    late: Mapping[str, int]

    def added(self, unit: Unit, batches: Batches) -> Iterator[pa.RecordBatch]:
        return with_features(batches, self.chunks[unit.key], self.schema)


def with_features(
    batches: Batches, chunks: Iterable[Chunk], schema: pa.Schema
) -> Iterator[pa.RecordBatch]:
    """The chunks' own rows, read again, with their features."""
    later, features = (chunk.features(schema) for chunk in chunks if chunk.rows), make_batch({}, 0)
    for batch in batches:
        while len(batch):
            if not len(features) and (features := next(later, None)) is None:
                raise LedgerError("The input grew while it was joined. Run again.")
            rows = min(len(batch), len(features))
            columns = named_columns(batch.slice(0, rows)) | named_columns(features.slice(0, rows))
            yield make_batch(columns, rows)
            batch, features = batch.slice(rows), features.slice(rows)
    if len(features) or next(later, None) is not None:
        raise LedgerError("The input shrank while it was joined. Run again.")


class _Side(NamedTuple):
    """One grouping of a table, with the features that are wanted of it."""

    table: PartitionedTable
    number: int
    partitions: Partitions
    grouping: Grouping


def join_rows(
    rows: Rows,
    tables: Sequence[PartitionedTable],
    names: Sequence[str],
    parallelism: Parallelism,
    work_dir: Path,
) -> Joined:
    """The features with these `names`. Jobs in `work_dir` resume, so it is for them alone."""
    sides = [
        _Side(table, number, partitions, grouping)
        for table in tables
        for number, partitions in enumerate(table.partitions)
        if (grouping := partitions.grouping.only(set(names))).features
    ]
    chunk_rows = int(np.clip(_CHUNK_CELLS // max(1, len(names)), _FEWEST_ROWS, _MOST_ROWS))
    run = partial(run_units, parallelism=parallelism, work_dir=work_dir, resume="", stays=always)
    keyings = [
        _Keying(
            s.table.plan, s.grouping.row_columns, len(s.partitions.buckets), s.table.stale_after
        )
        for s in sides
    ]
    numbers = {unit.key: number for number, unit in enumerate(rows.units)}
    work = partial(_partition_rows, rows, keyings, chunk_rows, numbers, work_dir / "keys")
    keyed = run(work, rows.units, label="Finding keys")
    total = reconcile(rows.units, keyed).total.rows_out
    sweeps = list(_sweeps(sides, [receipt.value for receipt in keyed], work_dir / "features"))
    needs = Needs(max([Needs().unit, *(sweep.cells * _CELL_BYTES for sweep in sweeps)]))
    swept = run(partial(_sweep, chunk_rows=chunk_rows), sweeps, label="Joining", needs=needs)
    reconcile(sweeps, swept)
    answers = defaultdict[int, Any](lambda: defaultdict(list))
    matched = Counter[tuple[int, int]]()
    for sweep, receipt in zip(sweeps, swept, strict=True):
        blocks, matched_rows = receipt.value
        matched[sweep.side, sweep.part] += matched_rows
        for chunk, block in blocks:
            answers[chunk][tuple(f.name for f in sweep.grouping.features)].append(block)
    _check_each_row_is_answered(sides, [receipt.value for receipt in keyed], answers.values())
    chunks = {
        unit.key: list(_chunks(unit, numbers[unit.key], receipt.value.sizes, answers))
        for unit, receipt in zip(rows.units, keyed, strict=True)
    }
    places = [(side.table.plan.name, side.number) for side in sides]
    examples = {places[at]: key for r in reversed(keyed) for at, key in r.value.examples.items()}
    counts = {place: matched[at, 0] for at, place in enumerate(places)}
    late = {name: sum(r.value.late[at] for r in keyed) for at, (name, _) in enumerate(places)}
    return Joined(_schema_of(sides, names), chunks, total, counts, examples, late)


def _check_each_row_is_answered(
    sides: Sequence[_Side],
    keyed: Sequence["_Keyed"],
    answers: Iterable[Mapping[tuple[str, ...], Sequence[Block]]],
) -> None:
    """`answers` has each chunk's blocks, by the names of their features."""
    answered = Counter[str]()
    for chunk in answers:
        for features, blocks in chunk.items():
            answered.update(dict.fromkeys(features, sum(block.rows for block in blocks)))
    for at, side in enumerate(sides):
        buckets = (blocks for unit in keyed for blocks in unit.blocks[at].values())
        asked = sum(block.rows for blocks in buckets for block in blocks)
        if any(answered[feature.name] != asked for feature in side.grouping.features):
            raise LedgerError(f"{side.table.plan.key}: not each row was joined once. Run again.")


def _schema_of(sides: Sequence[_Side], names: Sequence[str]) -> pa.Schema:
    types = dict[str, pa.DataType]()
    for side in sides:
        no_events = side.partitions.empty
        index = EventIndex(no_events, side.table.plan, side.grouping)
        found = index(no_events[KEY], words_of(no_events[TIME])).as_arrow()
        types |= {name: column.type for name, column in found.items()}
    return pa.schema([(name, types[name]) for name in names])


def _chunk_number(unit: int, place: int) -> int:
    return unit << 32 | place


def _chunks(unit: Any, number: int, sizes: Sequence[int], answers: Any) -> Iterator[Chunk]:
    """A unit without rows has one too, so that its split gets a file."""
    first = 0
    for place, rows in enumerate(sizes or [0]):
        blocks = dict(answers.get(_chunk_number(number, place), {}))
        size = sum(block.size for same in blocks.values() for block in same)
        key = f"{unit.key}-{place}"
        yield Chunk(key, unit.source, size, rows, unit=unit, first=first, blocks=blocks)
        first += rows


class _Keying(NamedTuple):
    """What the rows' side of a join needs to know of the table's."""

    table: TablePlan
    columns: Sequence[str]
    buckets: int
    stale_after: int


class _Keyed(NamedTuple):
    """A unit's chunks' `sizes`. For each side: its blocks by bucket, a key, and its late rows."""

    sizes: list[int]
    blocks: list[dict[int, list[Block]]]
    examples: dict[int, bytes]
    late: Counter[int]


def _partition_rows(
    rows: Rows,
    keyings: Sequence[_Keying],
    chunk_rows: int,
    numbers: Mapping[str, int],
    folder: Path,
    unit: Any,
) -> Receipt:
    result, path = _Keyed([], [{} for _ in keyings], {}, Counter()), folder / unit.key
    with atomic_path(path) as temporary, spill_file(temporary) as file, naming(unit.source):
        for batch in slices_of(rows.read(unit), chunk_rows):
            keyed, chunk = (
                KeyedBatch(batch, rows.formats),
                _chunk_number(numbers[unit.key], len(result.sizes)),
            )
            places = {_CHUNK: np.full(len(batch), chunk), _ROW: np.arange(len(batch))}
            result.sizes.append(len(batch))
            for at, (table, columns, count, stale_after) in enumerate(keyings):
                keys, moments = keyed.keys(columns), keyed.moments(rows.time, table)
                result.late[at] += int((moments > stale_after).sum())
                asked = pa.record_batch([keys, moments, *places.values()], [KEY, TIME, *places])
                asked = asked.filter(pa.array(validity(keys) & (moments != NO_TIME)))
                if len(asked):
                    result.examples.setdefault(at, asked[KEY][0].as_py())
                buckets = buckets_of(asked[KEY], count)
                for bucket, block in write_buckets(asked, buckets, file, str(unit.source), path):
                    result.blocks[at].setdefault(bucket, []).append(block)
    return Receipt(unit.key, sum(result.sizes), sum(result.sizes), value=result)


@dataclass(frozen=True, kw_only=True)
class _Sweep(Unit):
    """Answers the rows in `asked` whose moments are in a range, from one bucket's `events`.

    Attributes:
        part: Which part of the side's features `grouping` has.
        cells: An estimate of those that it holds in memory.
    """

    side: int
    part: int
    table: TablePlan
    grouping: Grouping
    events: Sequence[Block]
    no_events: pa.RecordBatch
    asked: Sequence[Block]
    moments: tuple[int, int]
    cells: int
    path: Path

    def reads(self) -> Iterator[ByteRange]:
        return (block.byte_range for block in (*self.events, *self.asked))


def _sweeps(sides: Sequence[_Side], keyed: Sequence[_Keyed], folder: Path) -> Iterator[_Sweep]:
    for at, (table, _, partitions, grouping) in enumerate(sides):
        key_formats = {
            n: table.plan.formats[n] for g in table.plan.groupings for n in g.key_columns
        }
        plan = replace(table.plan, formats=key_formats, groupings=(), lookups=())  # For an error.
        cuts = [
            _divided(table, grouping, sum(b.rows for b in blocks)) for blocks in partitions.buckets
        ]
        # All buckets share the parts, so that a chunk's blocks for one feature have one schema.
        parts = max((parts for _, parts, _ in cuts), key=len)
        for bucket, (events, (ranges, _, held)) in enumerate(
            zip(partitions.buckets, cuts, strict=True)
        ):
            asked = [block for unit in keyed for block in unit.blocks[at].get(bucket, ())]
            if not asked and plan.table.time:  # A lookup must still be checked for repeats.
                continue
            # Where rows far outnumber events, several workers index the same bucket.
            copies = max(1, sum(block.rows for block in asked) // max(4 * held, 4 * _MOST_ROWS))
            step = max(1, math.ceil(len(asked) / copies))
            shares = [asked[first : first + step] for first in range(0, max(1, len(asked)), step)]
            for number, (moments, (part, features), share) in enumerate(
                product(ranges, enumerate(parts), shares)
            ):
                key = f"{at}-{bucket}-{number}"
                cells = held * (len(features.value_columns) + EVENT_CELLS)
                answers = sum(block.rows for block in share) * len(features.features) // len(ranges)
                yield _Sweep(
                    key,
                    plan.table.path,
                    8 * (cells + answers),
                    side=at,
                    part=part,
                    table=plan,
                    grouping=features,
                    events=events,
                    no_events=partitions.empty,
                    asked=share,
                    moments=moments,
                    cells=cells,
                    path=folder / key,
                )


def _divided(
    table: PartitionedTable, grouping: Grouping, events: int
) -> tuple[list[tuple[int, int]], list[Grouping], int]:
    """A bucket with a hot key is divided by time, as far as the windows allow, then by column.

    Also gives the events that each piece holds.
    """
    columns, limit = grouping.value_columns, _OVERFULL * BUCKET_CELLS
    if (cells := events * (len(columns) + EVENT_CELLS)) <= limit:
        return [(NO_TIME, NEVER)], [grouping], events
    ranges = table.time_ranges(math.ceil(2 * cells / limit), grouping.longest_window)
    held = min(events, 2 * events // len(ranges))
    width, parts = max(1, limit // held - EVENT_CELLS), defaultdict(list)
    for feature in grouping.features:
        parts[0 if feature.column is None else columns.index(feature.column) // width].append(
            feature
        )
    return ranges, [grouping._replace(features=features) for features in parts.values()], held


def _sweep(sweep: _Sweep, chunk_rows: int) -> Receipt:
    (start, end), columns = sweep.moments, sweep.grouping.value_columns
    recent = RecentEvents(max(NO_TIME, start - sweep.grouping.longest_window))
    recent.extend([make_batch({n: sweep.no_events[n] for n in (KEY, TIME, *columns)}, 0)])
    recent.extend(_between(events, NO_TIME, end) for events in read_events(sweep.events, columns))
    index = EventIndex(recent.events(), sweep.table, sweep.grouping)
    rows, matched, blocks = 0, 0, []
    with atomic_path(sweep.path) as temporary, spill_file(temporary) as file:
        batches = (_between(read_block(block), start, end) for block in sweep.asked)
        for asked in filter(len, joined(batches, chunk_rows)):
            found = index(asked[KEY], words_of(asked[TIME]))
            answers = make_batch({_ROW: asked[_ROW], **found.as_arrow()}, len(asked))
            chunks, firsts = np.unique(words_of(asked[_CHUNK]), return_index=True)
            for chunk, first, last in zip(chunks, firsts, [*firsts[1:], len(asked)], strict=True):
                in_one = answers.slice(first, last - first), np.zeros(last - first, np.int64)
                written = write_buckets(*in_one, file, str(sweep.source), sweep.path)
                blocks += [(int(chunk), block) for _, block in written]
            rows, matched = rows + len(asked), matched + found.matched
    return Receipt(sweep.key, rows, rows, value=(blocks, matched))


def _between(batch: pa.RecordBatch, start: int, end: int) -> pa.RecordBatch:
    is_within = ((times := words_of(batch[TIME])) >= start) & (times < end)
    return batch if is_within.all() else batch.filter(pa.array(is_within))


class Match(NamedTuple):
    """Some tables, and how they joined some rows: the input's, or those of the table above."""

    tables: Sequence[PartitionedTable]
    joined: Joined


def with_lookups(
    reader: TableReader,
    readers: Mapping[str, TableReader],
    parallelism: Parallelism,
    work_dir: Path,
) -> tuple[TableReader, list[Match]]:
    """A reader that adds the table's own lookups. `readers` has any that are open already."""
    if reader.add_lookups or not (lookups := reader.lookups):
        return reader, []
    tables, matches = partition_tables(lookups, readers, parallelism, work_dir)
    # A filter leaves fewer rows than the units have.
    units = {unit.key: unit for unit in reader.dataset.units}
    uncounted = [Unit(unit.key, unit.source, unit.size) for unit in units.values()]
    keys = list({name: 0 for lookup in lookups for name in lookup.groupings[0].row_columns})
    read = partial(_read_by_key, replace(reader, names=keys), units)
    names = [feature.name for lookup in lookups for feature in lookup.features]
    rows, folder = (
        Rows(uncounted, read, reader.plan.formats),
        work_dir / "lookups" / reader.plan.key,
    )
    joined = join_rows(rows, tables, names, parallelism, folder)
    return replace(reader, add_lookups=joined.added), [Match(tables, joined), *matches]


def _read_by_key(reader: TableReader, units: Mapping[str, Any], unit: Unit) -> Batches:
    return reader.read(units[unit.key])


def partition_tables(
    plans: Sequence[TablePlan],
    readers: Mapping[str, TableReader],
    parallelism: Parallelism,
    work_dir: Path,
) -> tuple[list[PartitionedTable], list[Match]]:
    """A table that is not among `readers` is opened as it is now. Also gives its lookups' joins."""
    tables, matches = [], []
    for plan in plans:
        if plan.key in readers:
            reader = replace(readers[plan.key], plan=plan, names=plan.columns)
        else:
            reader = open_table(plan, plan.columns, parallelism, work_dir)
        reader, inner = with_lookups(reader, readers, parallelism, work_dir)
        tables.append(partition_table(reader, plan, parallelism, work_dir))
        matches += inner
    return tables, matches


def join_as_now(
    plan: JoinPlan, rows: Rows, parallelism: Parallelism, work_dir: Path
) -> list[Match]:
    """Joins the plan's features from the tables as they are now. The rows' match is first."""
    tables, matches = partition_tables(plan.tables, {}, parallelism, work_dir)
    joined = join_rows(rows, tables, list(plan.feature_formats), parallelism, work_dir / "rows")
    return [Match(tables, joined), *matches]
