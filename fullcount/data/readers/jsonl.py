"""Reads JSON Lines files as byte ranges, after a prescan of all their keys and types."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
import pyarrow as pa

from fullcount.data.column_formats import ColumnFormat
from fullcount.data.readers import streams
from fullcount.data.readers.bad_rows import BadRow, UnitScan, merge_scans
from fullcount.data.readers.dataset import Columns, Dataset, InputUnit, Planning, unit_key
from fullcount.data.readers.json_columns import placeholders, with_absent_fields
from fullcount.data.readers.json_parsing import Parsed, parse_lines
from fullcount.data.readers.json_scanning import BLANK, Lines, read_lines
from fullcount.data.readers.schemas import common_schema, report_joined, unify, with_types
from fullcount.data.readers.sniff import with_encoding
from fullcount.data.readers.streams import RecordTooLarge, Source
from fullcount.engine import Receipt, map_in_order
from fullcount.engine.kernels.columns import is_list, value_type
from fullcount.errors import InputError, notify, quote


@dataclass(frozen=True)
class _JsonReader:
    source: Source
    exclude: Sequence[str]
    first_line: int = 1
    joined: Sequence[str] = ()
    scalars: Sequence[str] = ()

    def read(self, unit: InputUnit, columns: Columns) -> Iterator[pa.RecordBatch]:
        fields = [name for name in columns or () if "." in name and name not in self.scalars]
        for _, parsed in self.parse(unit):
            yield with_absent_fields(parsed.batch, fields, self.joined)

    def sampling(self) -> "_JsonReader":
        return replace(self, source=self.source.sampling())

    def lines(self, unit: InputUnit, rows: Sequence[int]) -> list[int]:
        numbers, first = [], self.first_line
        for lines, parsed in self.parse(unit):
            is_row = lines.kinds != BLANK
            is_row[[row.place for row in parsed.bad_rows]] = False
            numbers.append(first + np.flatnonzero(is_row))
            first += len(is_row)
        return np.concatenate(numbers)[list(rows)].tolist()

    def parse(self, unit: InputUnit) -> Iterator[tuple[Lines, Parsed]]:
        runs = read_lines(self.source, unit.start, unit.end)
        return map_in_order(lambda lines: (lines, parse_lines(lines, self.exclude)), runs)


@dataclass
class _JsonScan(UnitScan):
    schema: pa.Schema = field(default_factory=lambda: pa.schema([]))
    large_integers: set[str] = field(default_factory=set)
    numeric: set[str] = field(default_factory=set)
    joined: set[str] = field(default_factory=set)
    values: int = 0


def plan(sources: Sequence[Source], planning: Planning) -> Dataset:
    units = [
        unit
        for number, source in enumerate(sources)
        for unit in _cut(number, with_encoding(source, planning.options.encoding), planning)
    ]
    receipts = planning.prescan(_scan, units)
    scans = [(unit.source, r.value) for unit, r in zip(units, receipts, strict=True)]
    set_aside, quarantine = merge_scans(scans, "line")
    by_file = defaultdict(list)
    for source, scan in scans:
        by_file[source].append(scan.schema)
    unread = placeholders(unify(scan.schema for _, scan in scans))
    file_schemas = {
        source: pa.schema(f for f in unify(schemas) if f.name not in unread)
        for source, schemas in by_file.items()
    }
    schema = common_schema(file_schemas)
    rows, values = (sum(getattr(s, count) for _, s in scans) for count in ("rows", "values"))
    if cause := _beyond_limits(schema, rows, values):
        raise InputError(f"{sources[0].path} and others: {cause}.")
    large = {name for _, scan in scans for name in scan.large_integers}
    lossy = [f.name for f in schema if f.name in large and value_type(f.type) == pa.float64()]
    schema = with_types(schema, dict.fromkeys(lossy, "string"), ())
    numeric = {name for _, scan in scans for name in scan.numeric} - set(planning.options.types)
    joined = sorted({name for _, scan in scans for name in scan.joined})
    report_joined({*joined} - unread)
    scalars = [f.name for f in schema if "." in f.name and not is_list(f.type)]
    counted, lines = [], Counter[str]()
    for unit, (source, scan) in zip(units, scans, strict=True):
        reader = replace(
            _reader_of(unit), first_line=lines[source] + 1, joined=joined, scalars=scalars
        )
        counted.append(replace(unit, rows=scan.rows, reader=reader))
        lines[source] += scan.places
    # Numbers that became text have a point, whatever mark the text beside them has.
    mixed = (f.name for f in schema if f.name in numeric and value_type(f.type) == pa.string())
    formats = dict.fromkeys(mixed, ColumnFormat(decimal=None))
    return Dataset(
        "jsonl", counted, schema, set_aside, quarantine, formats, file_schemas=file_schemas
    )


def _reader_of(unit: InputUnit) -> _JsonReader:
    assert isinstance(unit.reader, _JsonReader)
    return unit.reader


def _cut(number: int, source: Source, planning: Planning) -> Iterator[InputUnit]:
    if source.encoding and not planning.options.encoding:
        notify(f"{source.path}: the text is {source.encoding} (override with `encoding`).")
    count = (
        max(1, round(source.size / planning.unit_bytes(source.size))) if source.splittable else 1
    )
    starts = {_next_line(source, source.size * position // count) for position in range(1, count)}
    bounds = sorted({0, *starts, source.size})
    reader = _JsonReader(source, planning.options.exclude)
    for position, (start, end) in enumerate(pairwise(bounds)):
        size = source.estimated_size if source.compression else end - start
        yield InputUnit(
            unit_key(number, position), source.path, size, None, start, end, reader=reader
        )


def _next_line(source: Source, position: int) -> int:
    """JSON escapes line feeds inside text, so any line feed ends a record."""
    end = min(source.size, position + streams.MAX_RECORD_BYTES)
    for chunk in replace(source, encoding=None).chunks(position, end, size=2**16):
        if b"\n" in chunk:
            return position + chunk.index(b"\n") + 1
        position += len(chunk)
    return source.size


def _scan(unit: InputUnit, planning: Planning) -> Receipt:
    scan = _JsonScan()
    try:
        for lines, parsed in _reader_of(unit).parse(unit):
            scan.reject(parsed.bad_rows, planning.quarantine_path(unit))
            scan.rows += parsed.batch.num_rows
            scan.schema = unify([scan.schema, parsed.batch.schema])
            scan.large_integers |= parsed.large_integers
            scan.numeric |= parsed.numeric
            scan.joined |= parsed.joined
            scan.values += sum(len(column) - column.null_count for column in parsed.batch.columns)
            if not scan.fault and (cause := _beyond_limits(scan.schema, scan.rows, scan.values)):
                scan.reject([BadRow(0, cause, fatal=True)], None)
            if scan.fault:
                break
            scan.places += len(lines.kinds)
    except RecordTooLarge as error:
        scan.reject([BadRow(0, f"{error}. Write one a line", fatal=True)], None)
    return scan.receipt(unit)


def _beyond_limits(schema: pa.Schema, rows: int, values: int) -> str | None:
    """Every row gets every column, so keys that are really data cost rows times keys."""
    if (columns := len(schema)) > streams.MAX_COLUMNS:
        return streams.TOO_MANY_COLUMNS
    least = columns / streams.SPARSE_COLUMNS / 100
    if columns > streams.SPARSE_COLUMNS and values < least * rows * columns:
        return (
            f"the rows have at least {columns:,} different keys, such as "
            f"{quote(schema.names[-1])}, and a row has under the {least:.0%} of them that so many "
            "need. Write such keys as values, or name their parent in `exclude`"
        )
    return None
