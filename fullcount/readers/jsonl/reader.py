"""Plans JSON Lines files as byte ranges, surveyed in full for their keys and types."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import pyarrow as pa

from fullcount.engine import Receipt, map_in_order
from fullcount.errors import InputError, listing, notify, quote
from fullcount.kernels.columns import value_type
from fullcount.readers import limits
from fullcount.readers.bad_rows import BadRow, UnitSurvey, settle
from fullcount.readers.dataset import Columns, Dataset, InputUnit, Planning, unit_key
from fullcount.readers.jsonl.lines import Lines, read_lines
from fullcount.readers.jsonl.parsing import Parsed, parse_lines
from fullcount.readers.nesting import report_joined
from fullcount.readers.readings import Reading
from fullcount.readers.schemas import common_schema, unify, with_types
from fullcount.readers.sniff import with_encoding
from fullcount.readers.streams import RecordTooLarge, Source


@dataclass(frozen=True)
class JsonReader:
    source: Source
    exclude: Sequence[str]

    def read(self, unit: InputUnit, columns: Columns) -> Iterator[pa.RecordBatch]:
        return (parsed.batch for _, parsed in self.parse(unit))

    def parse(self, unit: InputUnit) -> Iterator[tuple[Lines, Parsed]]:
        runs = read_lines(self.source, unit.start, unit.end)
        return map_in_order(lambda lines: (lines, parse_lines(lines, self.exclude)), runs)


@dataclass
class JsonSurvey(UnitSurvey):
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
    receipts = planning.survey(_survey, units)
    surveys = [(unit.source, r.value) for unit, r in zip(units, receipts, strict=True)]
    set_aside, quarantine = settle(surveys, "line")
    by_file = defaultdict(list)
    for source, found in surveys:
        by_file[source].append(found.schema)
    schema = common_schema({source: unify(schemas) for source, schemas in by_file.items()})
    rows, values = (sum(getattr(s, count) for _, s in surveys) for count in ("rows", "values"))
    if cause := _beyond_limits(schema, rows, values):
        raise InputError(f"{sources[0].path} and others: {cause}.")
    large = {name for _, found in surveys for name in found.large_integers}
    lossy = [f.name for f in schema if f.name in large and value_type(f.type) == pa.float64()]
    schema = with_types(_without_empty_parents(schema), dict.fromkeys(lossy, "string"), ())
    numeric = {name for _, found in surveys for name in found.numeric} - set(planning.options.types)
    if mixed := [f.name for f in schema if f.name in numeric and value_type(f.type) == pa.string()]:
        notify(
            "Columns that mix numbers with text, or hold integers too large to keep, are read as "
            f"text: {listing(mixed)}."
        )
    report_joined({name for _, found in surveys for name in found.joined})
    units = [replace(unit, rows=r.rows_out) for unit, r in zip(units, receipts, strict=True)]
    # Numbers that became text have a point, whatever mark the text beside them has.
    readings = {name: Reading(decimal=None) for name in mixed}
    return Dataset("jsonl", units, schema, set_aside, quarantine, readings)


def _cut(number: int, source: Source, planning: Planning) -> Iterator[InputUnit]:
    if source.encoding and not planning.options.encoding:
        notify(f"{source.path}: the text is {source.encoding} (override with `encoding`).")
    count = max(1, round(source.size / planning.unit_bytes)) if source.splittable else 1
    starts = {_next_line(source, source.size * position // count) for position in range(1, count)}
    bounds = sorted({0, *starts, source.size})
    reader = JsonReader(source, planning.options.exclude)
    for position, (start, end) in enumerate(pairwise(bounds)):
        size = source.estimated_size if source.compression else end - start
        yield InputUnit(
            unit_key(number, position), source.path, size, None, start, end, reader=reader
        )


def _next_line(source: Source, position: int) -> int:
    """JSON escapes line feeds inside text, so any line feed ends a record."""
    end = min(source.size, position + limits.MAX_RECORD_BYTES)
    for chunk in replace(source, encoding=None).chunks(position, end, size=2**16):
        if b"\n" in chunk:
            return position + chunk.index(b"\n") + 1
        position += len(chunk)
    return source.size


def _survey(unit: InputUnit, planning: Planning) -> Receipt:
    assert isinstance(unit.reader, JsonReader)
    survey = JsonSurvey()
    try:
        for lines, parsed in unit.reader.parse(unit):
            survey.reject(parsed.bad_rows, planning.quarantine_path(unit))
            survey.rows += parsed.batch.num_rows
            survey.schema = unify([survey.schema, parsed.batch.schema])
            survey.large_integers |= parsed.large_integers
            survey.numeric |= parsed.numeric
            survey.joined |= parsed.joined
            survey.values += sum(len(own) - own.null_count for own in parsed.batch.columns)
            if not survey.fault and (
                cause := _beyond_limits(survey.schema, survey.rows, survey.values)
            ):
                survey.reject([BadRow(0, cause, fatal=True)], None)
            if survey.fault:
                break
            survey.places += len(lines.kinds)
    except RecordTooLarge as error:
        survey.reject([BadRow(0, f"{error}. Write one a line", fatal=True)], None)
    return survey.receipt(unit)


def _beyond_limits(schema: pa.Schema, rows: int, values: int) -> str | None:
    """Every row gets every column, so keys that are really data cost rows times keys."""
    if (columns := len(schema)) > limits.MAX_COLUMNS:
        return limits.TOO_MANY_COLUMNS
    least = columns / limits.SPARSE_COLUMNS / 100
    if columns > limits.SPARSE_COLUMNS and values < least * rows * columns:
        return (
            f"the rows have at least {columns:,} different keys, such as "
            f"{quote(schema.names[-1])}, and a row has under the {least:.0%} of them that so many "
            "need. Write such keys as values, or name their parent in `exclude`"
        )
    return None


def _without_empty_parents(schema: pa.Schema) -> pa.Schema:
    """`"a": null` or `"a": []` is no column of its own when other rows show that `a` has fields."""
    parents = {name[:at] for name in schema.names for at, char in enumerate(name) if char == "."}
    return pa.schema(f for f in schema if f.name not in parents or value_type(f.type) != pa.null())
