"""A dataset: input files planned as work units, each of which streams Arrow batches."""

import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby, islice, takewhile
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from fullcount.data.column_formats import ColumnFormats
from fullcount.data.conversion import converted
from fullcount.data.readers import streams
from fullcount.data.readers.schemas import coalesced, concatenate
from fullcount.engine import Ledger, Parallelism, Receipt, Unit, reconcile
from fullcount.engine.kernels.columns import cast, conform, make_batch, named_columns, with_values
from fullcount.engine.ledger import ranges_by_size
from fullcount.engine.unit_cache import run_cached
from fullcount.errors import file_range, naming
from fullcount.read_options import ReadOptions

Columns = Sequence[str] | None

# Up to this many units stay apart: they cost little, and spread better over the workers.
FEW_UNITS = 64
_GROUP_BYTES = 16 * 2**20
_UNITS_OF_A_LARGE_FILE, _MAX_UNIT_BYTES = 18, 64 * 2**20
# Opening a file costs about as much as parsing this much of it.
_FILE_BYTES, _FILE_ROWS = 2**16, 100
_JOINED_ROWS, _SHORT_ROWS = 2**15, 2**13
_JOINED_BYTES = 32 * 2**20
# Large enough that the fixed cost of a graph call is a few percent for a graph of 2,500 operations.
BATCH_ROWS = 2**15


class FileReader(Protocol):
    """What planning learned about one file: enough to read any of its units.

    A reader may also have `narrow`, to start at a row; `sampling`, a copy that reads little at a
    time; and `lines`, the line numbers of some rows.
    """

    def read(self, unit: "InputUnit", columns: Columns) -> Iterator[pa.RecordBatch]: ...


@dataclass(frozen=True)
class InputUnit(Unit):
    """Part of one file: a range of bytes or, for Parquet, of row groups."""

    start: int = 0
    end: int = 0
    reader: FileReader = field(kw_only=True, compare=False, repr=False)


@dataclass(frozen=True)
class Scoring:
    """Asks for text as it is written, since a model knows how to read its columns.

    Attributes:
        columns: The columns that will be read. They show where a header is, and what folders add.
        formats: How training read them.
        keeps_stored_values: The model is from before 0.2, which did not spell UUIDs or periods.
    """

    columns: Collection[str]
    formats: ColumnFormats
    keeps_stored_values: bool = False


@dataclass(frozen=True)
class Planning:
    """What a format needs to plan its files."""

    options: ReadOptions
    parallelism: Parallelism
    work_dir: Path
    smallest_unit_bytes: int
    scoring: Scoring | None = None
    table_schemas: Mapping[str, pa.Schema] = field(default_factory=dict)  # By a Delta table's file.
    has_own_files: bool = False  # A step wrote them, in row groups that fit in memory.

    @property
    def model_columns(self) -> Collection[str]:
        return self.scoring.columns if self.scoring else ()

    def unit_bytes(self, file_bytes: int, columns: int = 1) -> int:
        """It follows from the file alone, so that other files do not change its units."""
        smallest = self.smallest_unit_bytes * streams.widening(columns) ** 2
        return min(
            max(file_bytes // _UNITS_OF_A_LARGE_FILE, smallest), max(smallest, _MAX_UNIT_BYTES)
        )

    def prescan(
        self,
        function: Callable[..., Receipt],
        units: Sequence[Unit],
        label: str = "Scanning",
        decided_by: Callable[[Any], Any] = lambda unit: unit,
    ) -> list[Receipt]:
        """Calls `function(unit, planning)` for each unit, and checks that its rows add up."""
        name = getattr(function, "func", function).__qualname__
        receipts = run_cached(
            partial(function, planning=self),
            units,
            self.parallelism,
            self.work_dir,
            label=label,
            decided_by=lambda unit: (name, self.options, self.scoring, decided_by(unit)),
        )
        reconcile(units, receipts)
        return receipts

    def block_units(
        self,
        number: int,
        path: str,
        sizes: Sequence[int],
        rows: Sequence[int],
        reader: FileReader,
        columns: int = 1,
    ) -> Iterator[InputUnit]:
        """A file of blocks with known sizes and rows, as runs of them."""
        for position, (start, end) in enumerate(
            ranges_by_size(sizes, self.unit_bytes(sum(sizes), columns))
        ):
            key, totals = unit_key(number, position), (sum(sizes[start:end]), sum(rows[start:end]))
            yield InputUnit(key, path, *totals, start, end, reader=reader)

    def quarantine_path(self, unit: Unit) -> Path | None:
        """Where the unit's malformed rows go, or None if they fail the run."""
        quarantines = self.options.on_bad_row == "quarantine"
        return self.work_dir / "quarantine" / unit.key if quarantines else None


@dataclass(frozen=True)
class Dataset:
    """Input files as work units, in input order.

    Attributes:
        schema: The columns of every batch. None for TFRecord, whose features are only known by
            reading it: its batches hold list columns, and omit features that all their rows lack.
        set_aside: Rows that planning dropped, by file and reason. `read` does not yield them.
        quarantine: JSON Lines files, in the work area, that hold the malformed ones.
        formats: What the reader found out about its columns, beyond their types.
        partitions: For each column that is in the files' paths, a value for each file.
        file_schemas: Each file's own columns and types, where its format has them.
        aliases: The other names that files have for a column.
        typed_text: The columns of text whose type was inferred, or that stay plain text.
        inferred: The conversions of such text, in which an odd cell becomes missing.
        conversions: Applied to each batch after those.
        uuids: The columns of text that every file stores as UUIDs.
        file_states: Of the user's local files before they were planned, for `check_unchanged`.
    """

    format: str
    units: Sequence[InputUnit]
    schema: pa.Schema | None
    set_aside: Ledger = field(default_factory=Ledger)
    quarantine: Sequence[Path] = ()
    formats: ColumnFormats = field(default_factory=dict)
    partitions: Mapping[str, pa.Array] = field(default_factory=dict)
    file_numbers: Mapping[str, int] = field(default_factory=dict)
    file_schemas: Mapping[str, pa.Schema] = field(default_factory=dict)
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)
    typed_text: Collection[str] = ()
    inferred: ColumnFormats = field(default_factory=dict)
    conversions: ColumnFormats = field(default_factory=dict)
    uuids: Sequence[str] = ()
    file_states: Mapping[str, list[int | str]] = field(default_factory=dict)

    def read_as(self, formats: ColumnFormats) -> "Dataset":
        """The same rows, with these columns converted."""
        conversions = {**self.conversions, **formats}
        return replace(self, schema=self._schema_with(formats), conversions=conversions)

    def with_inferred(self, formats: ColumnFormats) -> "Dataset":
        """The same rows, with these columns of text typed. What stays text is not respelled."""
        inferred = {name: replace(formats[name], respells=False) for name in formats}
        schema, known = self._schema_with(formats), {**self.formats, **formats}
        return replace(self, schema=schema, formats=known, inferred=inferred)

    def reading(self, units: Sequence[InputUnit]) -> Any:
        """All that decides what `read` gives for these units, with nothing of other files."""
        keys = [self.partition_of(unit.source) for unit in units if self.partitions]
        typing = self.formats, self.aliases, self.typed_text, self.inferred, self.conversions
        return self.format, self.schema, *typing, self.uuids, keys, units

    def partition_of(self, file: str) -> dict[str, str | None]:
        """As text, since Python cannot hold every date."""
        at = self.file_numbers[file] if self.partitions else 0
        partitions = self.partitions.items()
        return {
            key: cast(values[at : at + 1], pa.string())[0].as_py() for key, values in partitions
        }

    def _schema_with(self, formats: ColumnFormats) -> pa.Schema | None:
        return self.schema and pa.schema(
            (f.name, with_values(f.type, formats[f.name].arrow_type)) if f.name in formats else f
            for f in self.schema
        )

    def read(
        self, unit: InputUnit, columns: Columns = None, watch: Callable[..., None] | None = None
    ) -> Iterator[pa.RecordBatch]:
        """The unit's rows. Any of `columns` that the data lacks is left out.

        `watch` sees each batch as its file has it.
        """
        if (schema := self.schema) is not None:
            if columns is not None:
                present = set(schema.names)
                schema = pa.schema([schema.field(name) for name in columns if name in present])
            columns = schema.names
        aliases = {alias: name for name in columns or () for alias in self.aliases.get(name, ())}
        with naming(unit.source):
            for batch in unit.reader.read(unit, columns and [*columns, *aliases]):
                batch = _renamed(batch, aliases)
                if watch:
                    watch(batch)
                batch = self._typed(self._with_partitions(batch, unit, columns))
                batch = converted(batch, self.conversions)
                yield batch if schema is None else conform(batch, schema)
                del batch  # Or it would stay in memory while the next is decoded.

    def _typed(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Some files may have such a column in a type of their own."""
        if not (names := self.inferred.keys() & batch.schema.names if self.inferred else ()):
            return batch
        texts = {name: cast(batch.column(name), pa.string()) for name in names}
        batch = make_batch(named_columns(batch) | texts, batch.num_rows)
        return converted(batch, self.inferred, is_lenient=True)

    def _with_partitions(
        self, batch: pa.RecordBatch, unit: InputUnit, columns: Columns
    ) -> pa.RecordBatch:
        """A file that holds the column itself keeps its own values."""
        if not (keys := [key for key in self.partitions if key in (columns or ())]):
            return batch
        number = np.full(batch.num_rows, self.file_numbers[unit.source], np.int32)
        added = {key: self.partitions[key].take(number) for key in keys}
        return make_batch(added | named_columns(batch), batch.num_rows)

    def head(self, columns: Columns, rows: int) -> Iterator[pa.RecordBatch]:
        """About that many rows, from the start of the first units."""
        for unit in self.units:
            reader = getattr(unit.reader, "sampling", lambda: unit.reader)()  # noqa: B023
            for batch in islice(filter(len, self.read(replace(unit, reader=reader), columns)), 1):
                yield batch.slice(0, rows)
                rows -= max(batch.num_rows, _FILE_ROWS)
            if rows <= 0:
                return

    def places(self, unit: InputUnit, rows: Sequence[int]) -> list[str]:
        """Where some of the unit's rows are in its file, as "line 7" or "row 6"."""
        if lines := getattr(unit.reader, "lines", None):
            return [f"line {line}" for line in lines(unit, rows)]
        earlier = takewhile(lambda other: other.key != unit.key, self.units)
        first = sum(other.rows or 0 for other in earlier if other.source == unit.source)
        return [f"row {first + row + 1}" for row in rows]

    def read_rows(
        self, unit: InputUnit, first: int, count: int, columns: Columns = None
    ) -> Iterator[pa.RecordBatch]:
        """`count` of the unit's rows, starting at its row `first`."""
        if count <= 0:
            return
        if narrow := getattr(unit.reader, "narrow", None):
            unit, first = narrow(unit, first, count)
        for batch in self.read(unit, columns):
            if first < batch.num_rows:
                part = batch.slice(first, min(count, batch.num_rows - first))
                yield part
                count -= part.num_rows
                if count == 0:
                    return
            first = max(0, first - batch.num_rows)


def _renamed(batch: pa.RecordBatch, names: Mapping[str, str]) -> pa.RecordBatch:
    if not names:
        return batch
    columns = dict[str, pa.Array]()
    # A row that has several spellings of a key is read by the column's own.
    for written in sorted(batch.schema.names, key=names.__contains__):
        name, column = names.get(written, written), batch.column(written)
        columns[name] = coalesced(columns[name], column) if name in columns else column
    return make_batch(columns, batch.num_rows)


def unit_key(file_number: int, position: int) -> str:
    return f"{file_number:05d}-{position:05d}"


@dataclass(frozen=True)
class UnitGroup(Unit):
    """Consecutive small units that run as one, since a unit has a fixed cost in Python.

    A group of one has that unit's key and source.
    """

    units: Sequence[Any] = ()

    @property
    def members(self) -> Sequence[Unit]:
        return self.units

    def batches(self, read: Callable[[Any], Iterable[pa.RecordBatch]]) -> Iterator[pa.RecordBatch]:
        """What `read` gives for each unit, with the short batches of small or wide files joined."""
        batches = (batch for unit in self.units for batch in read(unit))
        return joined(batches, _JOINED_ROWS if len(self.units) > 1 else _SHORT_ROWS)


def group_units(
    units: Sequence[Any], apart: Callable[[Any], object] = lambda _: None
) -> list[UnitGroup]:
    """Groups the units, in order. Units for which `apart` differs are never in one group."""
    if len(units) <= FEW_UNITS:
        return [_group([unit]) for unit in units]
    groups: list[UnitGroup] = []
    for (_, is_small), run in groupby(units, lambda u: (apart(u), 2 * u.size < _GROUP_BYTES)):
        alike = list(run)
        groups += map(_group, _runs_of(alike) if is_small else ([unit] for unit in alike))
    return groups


def _runs_of(units: Sequence[Unit]) -> Iterator[Sequence[Unit]]:
    """A run ends by a hash of its last unit's size, so that most outlast a change of the first."""
    start = total = 0
    for end, unit in enumerate(units, 1):
        total += (size := unit.size + _FILE_BYTES)
        is_marked = zlib.crc32(f"{unit.size} {unit.rows}".encode()) % (_GROUP_BYTES // 2) < size
        if end == len(units) or total >= (_GROUP_BYTES // 2 if is_marked else 2 * _GROUP_BYTES):
            yield units[start:end]
            start, total = end, 0


def _group(units: Sequence[Unit]) -> UnitGroup:
    first, last, counts = units[0], units[-1], [unit.rows for unit in units]
    source = file_range(first.source, last.source)
    rows = None if None in counts else sum(filter(None, counts))
    return UnitGroup(first.key, source, sum(unit.size for unit in units), rows, units)


def joined(batches: Iterable[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
    """Joins consecutive batches of one schema, as far as they stay within `rows`."""
    held: list[pa.RecordBatch] = []
    held_rows = held_bytes = 0
    for batch in batches:
        if not held and 2 * batch.num_rows > rows:
            yield batch
            continue
        size = batch.nbytes
        held_rows, held_bytes = held_rows + batch.num_rows, held_bytes + size
        is_full = held_rows > rows or held_bytes > _JOINED_BYTES
        if held and (is_full or not batch.num_columns or batch.schema != held[0].schema):
            yield concatenate(held)
            held, held_rows, held_bytes = [], batch.num_rows, size
        held.append(batch)
    if held:
        yield concatenate(held)


def slices_of(batches: Iterable[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
    """The same rows in batches of 1 to `rows`."""
    for batch in joined(batches, rows):
        slices = -(-batch.num_rows // rows)
        for number in range(slices):
            first = batch.num_rows * number // slices
            yield batch.slice(first, batch.num_rows * (number + 1) // slices - first)


@dataclass(frozen=True, kw_only=True)
class ChainUnit(Unit):
    """The unit at `position` in the dataset at index `dataset`."""

    dataset: int
    position: int


class Chain:
    """Datasets end to end as one list of units, with only `columns` unless `read` names others."""

    def __init__(self, datasets: Sequence[Dataset], columns: Columns = None) -> None:
        self.datasets, self._columns = datasets, columns
        self.units = [
            ChainUnit(f"{i}-{unit.key}", unit.source, unit.size, unit.rows, dataset=i, position=p)
            for i, dataset in enumerate(datasets)
            for p, unit in enumerate(dataset.units)
        ]

    def is_converted(self, name: str) -> bool:
        """Whether the column is read otherwise than some dataset stores it."""
        return any(name in dataset.conversions for dataset in self.datasets)

    def inner_unit(self, unit: ChainUnit) -> InputUnit:
        return self.datasets[unit.dataset].units[unit.position]

    def read(
        self, unit: ChainUnit, columns: Columns = None, rows: int = BATCH_ROWS
    ) -> Iterator[pa.RecordBatch]:
        """Batches of 1 to `rows` rows. Their bounds depend on the data alone."""
        columns = self._columns if columns is None else columns
        return slices_of(self.datasets[unit.dataset].read(self.inner_unit(unit), columns), rows)
