"""Plans Parquet files as runs of row groups, and reads them.

pyarrow reads every column that it can, and DuckDB the others.
"""

import json
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import islice, zip_longest

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fullcount.data import old_pyarrow
from fullcount.data.column_formats import READ_BACK_INDEX, UNNAMED_INDEX, ColumnFormat
from fullcount.data.names import name_key
from fullcount.data.periods import period_frequencies, periods_as_text
from fullcount.data.readers import parquet_duckdb, streams
from fullcount.data.readers.dataset import Columns, Dataset, InputUnit, Planning
from fullcount.data.readers.parquet_checksums import ColumnChunk, verify_pages
from fullcount.data.readers.schemas import (
    common_schema,
    concatenate,
    flatten,
    is_plain,
    packed_intervals,
    report_joined,
)
from fullcount.data.readers.streams import Source, random_access, seekable_path
from fullcount.data.times import made_finite, may_be_infinite
from fullcount.data.uuids import uuids_as_text
from fullcount.engine import Receipt
from fullcount.engine.kernels.columns import (
    empty_batch,
    list_parts,
    make_batch,
    map_values,
    named_columns,
    single_batch,
    value_type,
    with_values,
)
from fullcount.errors import InputError, listing, naming, notify

_ARROW_ERRORS = (OSError, UnicodeDecodeError, pa.ArrowException)
_LACKING = re.compile(
    r"not (yet )?(supported|implemented|built)|unsupported|only support|encoding type\.|crypt",
    re.I,
)
_VARIANT = re.compile(r"^ *\w+ group .* \(Variant(\(\d+\))?\) \{$", re.MULTILINE)
_NEWER_TYPES = re.compile(r"_view\b|halffloat|decimal(32|64)")
_CHANGED_BY_DUCKDB = re.compile(r"time32|timestamp\[ms|decimal256")
# A dictionary hides how long its values are, so such rows are decoded this many at a time.
_STEP_ROWS = 2**13
# Long values may all lie in a few rows, so an average step is small: a thirty-second of a batch,
# or as much for each column as hides the column's fixed cost.
_STEP_BYTES, _COLUMN_STEP_BYTES = 2**20, 2**17
_LAST_NANOSECOND_MS = 2**63 // 10**6 - 1
_LIST_LEVELS = re.compile(
    r"\.(list|bag)\.(element|item|array|array_element)\b|\.(array|key_value)\b"
)


@dataclass(frozen=True)
class _Footer:
    """A file's metadata. `rows` and `sizes` have an entry for each row group.

    Attributes:
        opens_in_arrow: Otherwise DuckDB reads all of it.
        int96, intervals, uuids: The flattened columns of these Parquet types.
        indexes: The columns that pandas stored its index in.
        periods: The frequency of each column of pandas' periods.
    """

    path: str
    schema: pa.Schema
    rows: Sequence[int]
    sizes: Sequence[int]
    opens_in_arrow: bool = False
    int96: Sequence[str] = ()
    intervals: Sequence[str] = ()
    indexes: Sequence[str] = ()
    uuids: Sequence[str] = ()
    periods: Mapping[str, str] = field(default_factory=dict)

    @property
    def types(self) -> tuple[object, ...]:
        return self.schema, self.intervals, self.uuids, self.periods

    def flattened(
        self, batch: pa.RecordBatch, exclude: Sequence[str], joined: set[str] | None = None
    ) -> pa.RecordBatch:
        flat = packed_intervals(flatten(batch, exclude, joined), self.intervals)
        return periods_as_text(uuids_as_text(flat, self.uuids), self.periods)


@contextmanager
def _as_input_error(source: str, place: str) -> Iterator[None]:
    try:
        with naming(source):
            yield
    except _ARROW_ERRORS as error:
        cause = " ".join(str(error).split())[:200]
        if _LACKING.search(cause):
            fault = f"a feature of this Parquet file is not supported ({cause}). Export it without"
            raise InputError(f"{source}, {place}: {fault} that, or use `exclude`.") from None
        raise InputError(
            f"{source}, {place}: the Parquet file is cut or corrupt ({cause}). Copy or export it "
            "again."
        ) from None


def _read_footer(path: str, exclude: Sequence[str]) -> _Footer:
    with random_access(path) as stored:
        if stored.read(4) == b"PARE":
            raise OSError("it is encrypted")
        try:
            file = pq.ParquetFile(stored)
            schema = file.schema_arrow
            leaves = [] if is_plain(schema) else list(file.schema)
            opens_in_arrow = not (leaves and _needs_duckdb(file))
        except _ARROW_ERRORS:
            opens_in_arrow = False
        if not opens_in_arrow:
            with parquet_duckdb.opened(path) as duckdb_file:
                schema, indexes = (
                    duckdb_file.schema(exclude),
                    _pandas_indexes(duckdb_file.metadata(b"pandas")),
                )
                rows, sizes = duckdb_file.row_groups()
                return _Footer(path, schema, rows, sizes, indexes=indexes, uuids=duckdb_file.uuids)
        groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
        return _Footer(
            path,
            schema.remove_metadata(),
            [group.num_rows for group in groups],
            [group.total_byte_size for group in groups],
            opens_in_arrow=True,
            int96=[_LIST_LEVELS.sub("", c.path) for c in leaves if c.physical_type == "INT96"],
            intervals=[
                _LIST_LEVELS.sub("", c.path) for c in leaves if c.converted_type == "INTERVAL"
            ],
            indexes=_pandas_indexes((schema.metadata or {}).get(b"pandas")),
            uuids=[_LIST_LEVELS.sub("", c.path) for c in leaves if c.logical_type.type == "UUID"],
            periods=period_frequencies(schema),
        )


def _needs_duckdb(file: pq.ParquetFile) -> bool:
    """Whether a new pyarrow would give other values than DuckDB, which reads it for pyarrow 10.

    pyarrow gives a variant's encoded parts. And DuckDB turns milliseconds into microseconds and
    the widest decimals into doubles, which shows in a row's hash, and so in its split.
    """
    kinds = " ".join(map(str, file.schema_arrow.types))
    annotations = str(file.schema)
    is_newer = _NEWER_TYPES.search(kinds) or " (Geo" in annotations
    return bool(_VARIANT.search(annotations) or (is_newer and _CHANGED_BY_DUCKDB.search(kinds)))


def _pandas_indexes(stored: bytes | None) -> list[str]:
    """The columns that pandas' metadata names as its index. A RangeIndex takes none."""
    with suppress(TypeError, ValueError, KeyError):
        return [name for name in json.loads(stored or "")["index_columns"] if isinstance(name, str)]
    return []


class _Decoder:
    """Decodes the row groups of one open file."""

    def __init__(self, footer: _Footer, int96_unit: str, stack: ExitStack) -> None:
        self._footer, self._stack = footer, stack
        self._stored = stack.enter_context(random_access(footer.path))
        if footer.opens_in_arrow:
            # Buffered, so that a huge row group streams instead of being loaded whole.
            self._file = pq.ParquetFile(
                self._stored,
                buffer_size=2**16,
                pre_buffer=False,
                coerce_int96_timestamp_unit=int96_unit,
                **{"page_checksum_verification": True} if old_pyarrow.VERIFIES_CHECKSUMS else {},
            )

    @cached_property
    def _duckdb(self) -> parquet_duckdb.DuckFile:
        return self._stack.enter_context(parquet_duckdb.opened(self._footer.path))

    def batches(self, group: int, names: Sequence[str], most: int) -> Iterator[pa.RecordBatch]:
        """The group's rows in even batches of at most `most`."""
        left = rows = self._footer.rows[group]
        if not (names and rows):
            yield make_batch({}, rows)
            return
        for batch in self._decoded(group, names, -(-rows // -(-rows // most))):
            left -= batch.num_rows
            yield batch
            del batch  # Or it would stay in memory while the next is decoded.
        if left:
            raise OSError(f"row group {group} is {left:,} rows short")

    def _decoded(self, group: int, names: Sequence[str], size: int) -> Iterator[pa.RecordBatch]:
        footer, done = self._footer, 0
        start = sum(footer.rows[:group])
        rows = range(start, start + footer.rows[group])
        if not (footer.opens_in_arrow and old_pyarrow.VERIFIES_CHECKSUMS):
            self._verify(group, names)
        if not footer.opens_in_arrow:
            yield from self._duckdb.batches(footer.schema, names, rows, size)
        elif not old_pyarrow.READS_GZIP_MEMBERS and old_pyarrow.has_gzip_members(
            self._stored, self._file.metadata, group, names
        ):
            with streams.open_file(footer.path) as file:
                yield from old_pyarrow.read_gzip_members(file, names, rows, size)
        else:
            try:
                for batch in self._by_arrow(group, names, size):
                    done += 1
                    yield batch
                    del batch
            except _ARROW_ERRORS as error:
                if not (
                    _LACKING.search(str(error)) or re.search(old_pyarrow.PARQUET_BUGS, str(error))
                ):
                    raise  # DuckDB checks less, and would read on through the damage.
                yield from islice(self._by_both(group, names, rows, size, error), done, None)

    def _verify(self, group: int, names: Sequence[str]) -> None:
        wanted = set(names)
        verify_pages(self._stored, (chunk for chunk in self._chunks(group) if chunk.is_of(wanted)))

    def _chunks(self, group: int) -> Iterator[ColumnChunk]:
        if not self._footer.opens_in_arrow:
            yield from self._duckdb.column_chunks(group)
        elif not old_pyarrow.is_signed(self._stored, self._file.metadata):
            row_group = self._file.metadata.row_group(group)
            for chunk in map(row_group.column, range(row_group.num_columns)):
                offsets = chunk.dictionary_page_offset, chunk.data_page_offset
                yield ColumnChunk.of(chunk.path_in_schema, *offsets, chunk.total_compressed_size)

    def _by_arrow(self, group: int, names: Sequence[str], size: int) -> Iterator[pa.RecordBatch]:
        if size < self._footer.rows[group]:
            yield from self._file.iter_batches(size, [group], names, use_threads=False)
        else:  # This checks the columns' lengths, where pyarrow 10's stream crashes on uneven ones.
            yield single_batch(self._file.read_row_group(group, names, use_threads=False))

    def _by_both(
        self, group: int, names: Sequence[str], rows: range, size: int, error: Exception
    ) -> Iterator[pa.RecordBatch]:
        """Arrow keeps the columns that it can read, since only it knows all their types."""
        sound = []
        for name in names:
            with suppress(*_ARROW_ERRORS):
                deque(self._by_arrow(group, [name], size), maxlen=0)
                sound.append(name)
        if not (others := [name for name in names if name not in sound]):
            raise error
        self._verify(group, others)
        readers = [self._duckdb.batches(self._footer.schema, others, rows, size)]
        readers += [self._by_arrow(group, sound, size)] if sound else []
        for parts in zip_longest(*readers):
            if len({None if part is None else part.num_rows for part in parts}) > 1:
                raise error
            columns = {
                name: column for part in parts for name, column in named_columns(part).items()
            }
            yield make_batch(columns, parts[0].num_rows)


@dataclass(frozen=True)
class _ParquetReader:
    """Reads one file.

    Attributes:
        int96_unit: For the timestamps that Spark, Hive and Impala write.
        stored_as: The columns whose names the file spells otherwise than its table does.
        has_uneven_rows: Its text or lists may be far longer in some rows than its sizes show.
        endless: The columns of dates and times that may hold infinity.
    """

    footer: _Footer
    batch_rows: int
    exclude: Sequence[str]
    int96_unit: str = "ns"
    stored_as: Mapping[str, str] = field(default_factory=dict)
    has_uneven_rows: bool = False
    endless: Sequence[str] = ()

    def read(self, unit: InputUnit, columns: Columns) -> Iterator[pa.RecordBatch]:
        columns = columns and [self.stored_as.get(name, name) for name in columns]
        names = _stored_names(self.footer.schema, columns, self.exclude)
        place = f"row groups {unit.start}-{unit.end - 1}"
        with _as_input_error(unit.source, place), ExitStack() as stack:
            decoder = _Decoder(self.footer, self.int96_unit, stack)
            for group in range(unit.start, unit.end):
                step = self._step_rows(group)
                batches = map(self._as_in_table, decoder.batches(group, names, step))
                yield from self._gathered(batches, step) if step < self.batch_rows else batches

    def _step_rows(self, group: int) -> int:
        """How many of a row group's rows to decode at once."""
        if not self.has_uneven_rows:
            return self.batch_rows
        size = max(_STEP_BYTES, _COLUMN_STEP_BYTES * len(self.footer.schema))
        rows = size * self.footer.rows[group] // max(1, self.footer.sizes[group])
        return max(1, min(rows, _STEP_ROWS, self.batch_rows))

    def _gathered(self, steps: Iterator[pa.RecordBatch], most: int) -> Iterator[pa.RecordBatch]:
        """Joins steps of at most `most` rows into batches of the usual size."""
        held, rows, size = list[pa.RecordBatch](), 0, 0
        for step in steps:
            held.append(step)
            rows, size = rows + len(step), size + step.get_total_buffer_size()
            if rows + most > self.batch_rows or size >= _batch_bytes(self.footer):
                batch, held, rows, size = concatenate(held), [], 0, 0
                yield batch
                del batch
        if held:
            batch, held = concatenate(held), []
            yield batch

    def _as_in_table(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        batch = map_values(self.footer.flattened(batch, self.exclude), self.endless, made_finite)
        if not self.stored_as:
            return batch
        names = {stored: name for name, stored in self.stored_as.items()}
        columns = {names.get(name, name): column for name, column in named_columns(batch).items()}
        return make_batch(columns, batch.num_rows)

    def sampling(self) -> "_ParquetReader":
        return replace(self, batch_rows=min(self.batch_rows, 1024))

    def narrow(self, unit: InputUnit, first: int, count: int) -> tuple[InputUnit, int]:
        """The unit without the row groups before its row `first`, and that row's new number."""
        start = unit.start
        while start < unit.end and first >= self.footer.rows[start]:
            first -= self.footer.rows[start]
            start += 1
        return replace(unit, start=start), first


def _batch_bytes(footer: _Footer) -> int:
    return 4 * streams.CHUNK_BYTES * streams.widening(len(footer.schema))


def plan(sources: Sequence[Source], planning: Planning) -> Dataset:
    units: list[InputUnit] = []
    schemas, joined, indexes, uuids = {}, set[str](), set[str](), Counter[str]()
    exclude, last = planning.options.exclude, None
    flat_table = cache(lambda table: flatten(empty_batch(table), exclude, joined).schema)
    for number, source in enumerate(sources):
        with _as_input_error(source.path, "footer"):
            footer = _read_footer(seekable_path(source, planning.work_dir), exclude)
            if planning.scoring and planning.scoring.keeps_stored_values:
                footer = replace(footer, uuids=(), periods={})
            if not (last and last.types == footer.types):
                flat = footer.flattened(empty_batch(footer.schema), exclude, joined).schema
            schemas[source.path], last = flat, footer
        indexes.update(footer.indexes)
        uuids.update(footer.uuids)
        # Encoded sizes understate decoded ones, so a cell counts as 8 bytes at least.
        sizes = [
            max(size, 8 * rows * len(footer.schema))
            for size, rows in zip(footer.sizes, footer.rows, strict=True)
        ]
        for group, (size, rows) in enumerate(zip(sizes, footer.rows, strict=True)):
            if rows and size > rows * streams.MAX_RECORD_BYTES:
                cause = streams.record_too_large(streams.MAX_RECORD_BYTES)
                raise InputError(
                    f"{source.path}, row group {group}: {cause}. Export less in a row."
                )
        batch_rows = max(1, _batch_bytes(footer) * sum(footer.rows) // max(1, sum(sizes)))
        is_uneven = not (planning.has_own_files or all(map(pa.types.is_primitive, flat.types)))
        reader = _ParquetReader(footer, batch_rows, exclude, has_uneven_rows=is_uneven)
        if not planning.has_own_files:
            endless = [f.name for f in flat if may_be_infinite(value_type(f.type))]
            reader = replace(reader, endless=endless)
        if (table := planning.table_schemas.get(source.path)) is not None:
            schemas[source.path] = flat_table(table)
            stored_as = _spellings(flat_table(table).names, flat.names)
            reader = replace(reader, int96_unit="us", stored_as=stored_as)  # Delta's own unit.
        units += planning.block_units(number, source.path, sizes, footer.rows, reader, len(flat))
    report_joined(joined)
    sampled = {source.path for source in sources if source.sampled}
    schema = _without_unnamed_indexes(common_schema(schemas), planning)
    if far := _far_times([u for u in units if u.source not in sampled or not u.start], planning):
        units = [replace(u, reader=replace(_reader_of(u), int96_unit="us")) for u in units]
        schema = pa.schema(
            (f.name, with_values(f.type, pa.timestamp("us"))) if f.name in far else f
            for f in schema
        )
    indexes.update(name for name in schema.names[:1] if name == READ_BACK_INDEX)
    formats = {name: ColumnFormat(is_index=True) for name in indexes}
    in_all = _in_every_file(uuids, schemas.values())
    return Dataset("parquet", units, schema, formats=formats, file_schemas=schemas, uuids=in_all)


def _in_every_file(counts: Counter[str], schemas: Iterable[pa.Schema]) -> list[str]:
    """The columns that were counted for every file that has them, in any spelling."""
    files = Counter(
        name_key(name) for schema in (schemas if counts else ()) for name in schema.names
    )
    return [name for name in counts if counts[name] == files[name_key(name)]]


def _spellings(names: Sequence[str], stored_names: Sequence[str]) -> dict[str, str]:
    """Delta's names have no letter case."""
    stored = {name.lower(): name for name in stored_names}
    return {n: stored[n.lower()] for n in set(names) - set(stored_names) if n.lower() in stored}


def _without_unnamed_indexes(schema: pa.Schema, planning: Planning) -> pa.Schema:
    """Leaves out pandas' row numbers, unless a setting or a model names them."""
    named = {*planning.options.types, *planning.options.exclude, *planning.model_columns}
    if left_out := [n for n in schema.names if UNNAMED_INDEX.fullmatch(n) and n not in named]:
        notify(f"Left out pandas' index {listing(left_out)}. Give it a type in `types` to keep it.")
    return pa.schema(field for field in schema if field.name not in left_out)


def _far_times(units: Sequence[InputUnit], planning: Planning) -> set[str]:
    """The INT96 columns that nanoseconds cannot hold. Only reading their values shows it."""
    holders = [
        replace(unit, rows=None)
        for unit in units
        if _reader_of(unit).footer.int96 and _reader_of(unit).int96_unit == "ns"
    ]
    return {
        name for receipt in planning.prescan(_find_far_times, holders) for name in receipt.value
    }


def _find_far_times(unit: InputUnit, planning: Planning) -> Receipt:
    reader, far = replace(_reader_of(unit), int96_unit="ms"), set()
    for batch in reader.read(unit, reader.footer.int96):
        for name, column in named_columns(batch).items():
            if name in reader.footer.int96 and len(times := list_parts(column)[1].drop_null()):
                ticks = times.cast(pa.timestamp("ms"), safe=False).view(pa.int64())
                if pc.max(pc.abs(ticks)).as_py() > _LAST_NANOSECOND_MS:
                    far.add(name)
    return Receipt(unit.key, value=far)


def _reader_of(unit: InputUnit) -> _ParquetReader:
    assert isinstance(unit.reader, _ParquetReader)
    return unit.reader


def _stored_names(schema: pa.Schema, columns: Columns, exclude: Sequence[str]) -> list[str]:
    """The top-level fields that hold the wanted columns, nested ones included."""
    if columns is None:
        return [name for name in schema.names if name not in exclude]
    needed = set(columns)
    needed.update(name[:at] for name in columns for at, char in enumerate(name) if char == ".")
    return [name for name in schema.names if name in needed]
