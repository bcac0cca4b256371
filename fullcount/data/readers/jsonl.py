"""Reads JSON Lines files as byte ranges, after a prescan of all their keys and types.

A kernel finds the lines, and any that would make a parser run out of memory or stack. Arrow then
parses them. Where it fails or could lose digits, Python parses them one at a time.
"""

import codecs
import functools
import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from fullcount.data.column_formats import ColumnFormat
from fullcount.data.readers import streams
from fullcount.data.readers.bad_rows import BadRow, UnitScan, merge_scans
from fullcount.data.readers.dataset import Columns, Dataset, InputUnit, Planning, unit_key
from fullcount.data.readers.json_columns import (
    placeholders,
    with_absent_fields,
    without_nan,
)
from fullcount.data.readers.schemas import (
    ITEMS,
    common_schema,
    flatten,
    report_joined,
    unify,
    with_types,
)
from fullcount.data.readers.sniff import with_encoding
from fullcount.data.readers.streams import (
    BATCH_CELLS,
    MAX_COLUMNS,
    MAX_NESTING,
    RecordTooLarge,
    Source,
    Window,
)
from fullcount.engine import Receipt, map_in_order
from fullcount.engine.kernels.buffers import (
    bitmap,
    byte_at,
    copy_bytes,
    list_array,
    offsets_of,
    scratch,
    validity,
    view,
    word_at,
)
from fullcount.engine.kernels.columns import (
    MAX_EXACT_FLOAT,
    as_floats,
    is_list,
    list_parts,
    make_batch,
    named_columns,
    single_batch,
    value_type,
)
from fullcount.engine.kernels.compiler import kernel
from fullcount.errors import InputError, notify, quote

# What a line is. Arrow's parser may round a long number, and accepts some irregular lines.
_BLANK, _OBJECT, _LONG_NUMBER, _IRREGULAR, _TOO_DEEP, _TOO_WIDE = range(6)
_KEY_SLOTS = 2**16  # A power of two, over twice MAX_COLUMNS.
_LF, _QUOTE, _BACKSLASH, _COLON, _DOT, _ZERO, _NINE, _OPEN, _CLOSE = b'\n"\\:.09{}'
_EXACT_DIGITS = 15
_UPPER_I, _UPPER_N = b"IN"
_NAN, _INF, _INFINITY = (int.from_bytes(word, "little") for word in (b"NaN", b"Inf", b"Infinity"))
# For NaN and for Infinity. The space keeps a digit after the word from joining the number.
_STAND_INS = (b"1.73205e-291 ", b"2.64575e-291 ")
_STAND_IN_TEXT = np.array([list(text) for text in _STAND_INS], np.uint8)


@dataclass(frozen=True)
class _Lines:
    """Consecutive lines: line i is `data[starts[i]:starts[i + 1]]`.

    `non_finite` counts the Ns and Is outside strings, and so bounds the NaNs and Infinities.
    """

    data: np.ndarray
    starts: np.ndarray
    kinds: np.ndarray
    non_finite: int

    def raw(self, line: int) -> bytes:
        return self.data[self.starts[line] : self.starts[line + 1]].tobytes().strip()


def _read_lines(source: Source, start: int, end: int) -> Iterator[_Lines]:
    """Runs of lines, each few enough that its rows times its keys fit in one batch."""
    window, rest, first = Window(source, start, end), view(b""), start == 0
    while not window.finished:
        data = window.advance(rest)
        if first and data[:3].tobytes() == codecs.BOM_UTF8:
            data = data[3:]
        if window.finished and len(data) and data[-1] != _LF:
            data = view(data.tobytes() + b"\n")
        whole, first = _after_last_line_feed(data), False
        data, rest = data[:whole], data[whole:]
        while len(data):
            starts, kinds = np.empty(len(data) + 1, np.int32), np.empty(len(data), np.int8)
            count, non_finite = _scan_lines(data, np.zeros(_KEY_SLOTS, np.int64), starts, kinds)
            yield _Lines(data[: starts[count]], starts[: count + 1], kinds[:count], non_finite)
            data = data[starts[count] :]


@kernel
def _after_last_line_feed(data: np.ndarray) -> int:
    at = len(data)
    while at and data[at - 1] != _LF:
        at -= 1
    return at


@kernel
def _is_new(keys: np.ndarray, code: int) -> bool:
    slot = (code >> 40) & (_KEY_SLOTS - 1)
    while keys[slot] != 0 and keys[slot] != code | 1:
        slot = (slot + 1) & (_KEY_SLOTS - 1)
    new = keys[slot] == 0
    keys[slot] = code | 1
    return new


@kernel
def _scan_lines(
    data: np.ndarray, keys: np.ndarray, starts: np.ndarray, kinds: np.ndarray
) -> tuple[int, int]:
    """`data` ends with a line feed, which stops every inner loop."""
    at = lines = width = non_finite = 0
    starts[0] = 0
    while at < len(data) and lines * width <= BATCH_CELLS:
        kind, depth, digits, code = _BLANK, 0, 0, 0
        while byte_at(data, at) != _LF:
            byte = byte_at(data, at)
            at += 1
            if byte > 0x20 and depth <= 0:
                kind = max(kind, _OBJECT if kind == _BLANK and byte == _OPEN else _IRREGULAR)
            # Digits after a decimal point are no integer that a double would round.
            digits = digits + 1 if _ZERO <= byte <= _NINE else -(2**30) if byte == _DOT else 0
            if digits > _EXACT_DIGITS:
                kind = max(kind, _LONG_NUMBER)
            if byte == _QUOTE:
                code = depth
                while byte_at(data, at) != _QUOTE and byte_at(data, at) != _LF:
                    code = (code + byte_at(data, at)) * 0x5851F42D4C957F2D
                    at += (
                        2 if byte_at(data, at) == _BACKSLASH and byte_at(data, at + 1) != _LF else 1
                    )
                at += byte_at(data, at) == _QUOTE
            elif byte == _COLON and kind != _TOO_DEEP:
                width += width <= MAX_COLUMNS and _is_new(keys, code)
                kind = _TOO_WIDE if width > MAX_COLUMNS else kind
            elif byte | 0x20 == _OPEN:  # Either bracket.
                depth += 1
                kind = max(kind, _TOO_DEEP) if depth > MAX_NESTING else kind
            elif byte | 0x20 == _CLOSE:
                depth -= 1
            else:
                non_finite += (byte == _UPPER_N) | (byte == _UPPER_I)
        at += 1
        kinds[lines] = max(kind, _IRREGULAR) if depth else kind
        lines += 1
        starts[lines] = at
    return lines, non_finite


@dataclass
class _Parsed:
    """Some lines as a batch.

    Attributes:
        large_integers: The columns with an integer that a double would round.
        numeric: The columns with a number.
        joined: The columns with lists of lists.
    """

    batch: pa.RecordBatch
    bad_rows: list[BadRow] = field(default_factory=list)
    large_integers: set[str] = field(default_factory=set)
    numeric: set[str] = field(default_factory=set)
    joined: set[str] = field(default_factory=set)


def _parse_lines(lines: _Lines, exclude: Collection[str]) -> _Parsed:
    rows = int((lines.kinds != _BLANK).sum())
    if rows and lines.kinds.max() <= _LONG_NUMBER:
        batch = _parse_with_arrow(lines, exclude, joined := set[str]())
        if batch is not None and batch.num_rows == rows:
            batch = without_nan(batch) if lines.non_finite else batch
            large = {name: _large_kind(column) for name, column in named_columns(batch).items()}
            if lines.kinds.max() < _LONG_NUMBER or "float" not in large.values():
                integers = {name for name, kind in large.items() if kind == "int"}
                numeric = {f.name for f in batch.schema if _is_numeric(f.type)}
                return _Parsed(batch, [], integers, numeric, joined)
    return _parse_each(lines, exclude)


def _parse_with_arrow(
    lines: _Lines, exclude: Collection[str], joined: set[str]
) -> pa.RecordBatch | None:
    """None where Arrow fails.

    Python writes NaN and Infinity, which are not JSON and which a new pyarrow refuses. So that
    such files stay fast, rare numbers stand in for them while Arrow parses.
    """
    if not lines.non_finite or _arrow_takes_nan():
        return _read_json(lines.data, exclude, joined)
    rewritten = scratch(len(lines.data) + lines.non_finite * _STAND_IN_TEXT.shape[1], np.uint8)
    size, replaced = _replace_non_finite(lines.data, rewritten)
    if (batch := _read_json(rewritten[:size], exclude, joined)) is None:
        return None
    columns = named_columns(batch)
    for name, column in columns.items():
        if value_type(column.type) == pa.float64():
            columns[name], restored = _restore_non_finite(column)
            replaced -= restored
    # More stand-ins than were put there means that the data holds those very numbers.
    return make_batch(columns, batch.num_rows) if replaced >= 0 else None


@functools.cache
def _arrow_takes_nan() -> bool:
    return _read_json(view(b'{"a": NaN}'), (), set()) is not None


def _read_json(
    data: np.ndarray, exclude: Collection[str], joined: set[str]
) -> pa.RecordBatch | None:
    def read(schema: pa.Schema | None) -> pa.Table:
        return pyarrow.json.read_json(
            pa.BufferReader(pa.py_buffer(data)),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema),
        )

    try:
        table = read(None)
        as_written = pa.schema([f.with_type(_without_timestamps(f.type)) for f in table.schema])
        if as_written != table.schema:
            table = read(as_written)
        table.validate(full=True)
        return flatten(single_batch(table), exclude, joined, keeps_lists=True)
    except (pa.ArrowException, UnicodeDecodeError, InputError):
        return None


@kernel
def _replace_non_finite(data: np.ndarray, out: np.ndarray) -> tuple[int, int]:
    """Copies JSON with stand-ins for those words. Returns the copy's size, and how many it has."""
    at = copied = size = replaced = 0
    while at < len(data):
        byte = byte_at(data, at)
        if byte == _QUOTE:  # Strings end as in `_scan_lines`, whose count sized `out`.
            at += 1
            while byte_at(data, at) != _QUOTE and byte_at(data, at) != _LF:
                at += 1 + (byte_at(data, at) == _BACKSLASH and byte_at(data, at + 1) != _LF)
        elif byte in (_UPPER_I, _UPPER_N) and at and not _DOT <= byte_at(data, at - 1) <= _NINE:
            word = np.int64(word_at(data, at, min(8, len(data) - at)))
            length = 8 if word == _INFINITY else 3
            if (length == 8 or word & 0xFFFFFF in (_INF, _NAN)) and at + length < len(data):
                stand_in = _STAND_IN_TEXT[int(byte == _UPPER_I)]
                size = copy_bytes(data, copied, out, size, at - copied)
                size = copy_bytes(stand_in, 0, out, size, len(stand_in))
                at, copied, replaced = at + length - 1, at + length, replaced + 1
        at += 1
    return copy_bytes(data, copied, out, size, len(data) - copied), replaced


def _restore_non_finite(column: pa.Array) -> tuple[pa.Array, int]:
    """The column without stand-ins, and how many it had."""
    if is_list(column.type):
        lengths, values = list_parts(column)
        values, count = _restore_non_finite(values)
        return list_array(offsets_of(lengths), values, validity(column)), count
    numbers = as_floats(column)
    is_nan, is_infinite = (np.abs(numbers) == float(text) for text in _STAND_INS)
    numbers[is_nan], numbers[is_infinite] = np.nan, np.copysign(np.inf, numbers[is_infinite])
    buffers = [bitmap(validity(column)), pa.py_buffer(numbers)]
    return pa.Array.from_buffers(column.type, len(column), buffers), int(
        (is_nan | is_infinite).sum()
    )


def _without_timestamps(kind: pa.DataType) -> pa.DataType:
    """Arrow turns text that looks like a date into one, and forgets how it was written."""
    if pa.types.is_struct(kind):
        return pa.struct([child.with_type(_without_timestamps(child.type)) for child in kind])
    if pa.types.is_list(kind):
        return pa.list_(_without_timestamps(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _is_numeric(kind: pa.DataType) -> bool:
    return value_type(kind) in (pa.int64(), pa.float64())


def _large_kind(column: pa.Array) -> str | None:
    if not _is_numeric(column.type):
        return None
    bounds = pc.min_max(list_parts(column)[1]).as_py()
    if max(-(bounds["min"] or 0), bounds["max"] or 0) < MAX_EXACT_FLOAT:
        return None
    return "int" if value_type(column.type) == pa.int64() else "float"


def _parse_each(lines: _Lines, exclude: Collection[str]) -> _Parsed:
    columns: dict[str, dict[int, Any]] = defaultdict(dict)
    bad_rows, rows, joined = [], 0, set[str]()
    for line in np.flatnonzero(lines.kinds != _BLANK).tolist():
        raw = lines.raw(line)
        if lines.kinds[line] == _TOO_WIDE:
            bad_rows.append(
                BadRow(line, f"{streams.TOO_MANY_COLUMNS}. Export fewer keys", fatal=True)
            )
            break
        try:
            if lines.kinds[line] == _TOO_DEEP:
                raise ValueError(streams.TOO_DEEP)
            cells = _cells(raw, exclude, joined)
        except ValueError as error:
            bad_rows.append(BadRow(line, str(error), raw))
            continue
        for name, value in cells.items():
            columns[name][rows] = value
        rows += 1
    arrays = {
        name: _array([cells.get(row) for row in range(rows)]) for name, cells in columns.items()
    }
    large = {name for name, array in arrays.items() if _large_kind(array) == "int"}
    numeric = {name for name, cells in columns.items() if any(map(_is_number, cells.values()))}
    return _Parsed(without_nan(make_batch(arrays, rows)), bad_rows, large, numeric, joined)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and value == value


def _cells(raw: bytes, exclude: Collection[str], joined: set[str]) -> dict[str, Any]:
    try:
        record = json.loads(raw.decode(), object_pairs_hook=_unique_keys)
        json.dumps(record, ensure_ascii=False).encode()  # Refuses half a surrogate pair.
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON ({error.msg}, character {error.pos + 1})") from None
    except UnicodeError:
        raise ValueError("the line is not UTF-8 (see the `encoding` setting)") from None
    if not isinstance(record, dict):
        raise ValueError(f"the line is not a JSON object: {quote(raw)}")
    return _unique_keys(
        [leaf for key, value in record.items() for leaf in _leaves(key, value, exclude, joined)]
    )


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {quote(max(keys, key=keys.count))} appears twice")
    return record


def _leaves(
    name: str, value: Any, exclude: Collection[str], joined: set[str]
) -> Iterator[tuple[str, Any]]:
    """The same flattening as `flatten`, for one parsed value."""
    if name in exclude:
        yield name, None
    elif isinstance(value, dict):
        for key, child in value.items():
            yield from _leaves(f"{name}.{key}", child, exclude, joined)
    elif isinstance(value, list):
        items = [dict(_leaves(name, item, exclude, joined)) for item in value]
        if all(item is None or isinstance(item, dict) for item in value):
            yield name + ITEMS, [None] * len(value)
        for leaf in dict.fromkeys(key for item in items for key in item) or [name]:
            cells = [item.get(leaf) for item in items]
            if any(isinstance(inner, list) for inner in cells):
                joined.add(leaf)
                lists = (v if isinstance(v, list) else [v] for v in cells if v is not None)
                cells = [value for inner in lists for value in inner]
            yield leaf, cells
    else:
        yield name, value


def _array(cells: list[Any]) -> pa.Array:
    """Numbers if every value is one and none would change; otherwise text."""
    if not {*map(type, cells)} <= {int, float, type(None)}:
        cells = [cell if cell == cell else None for cell in cells]  # NaN stands for a gap.
    lists = [cell if isinstance(cell, list) or cell is None else [cell] for cell in cells]
    values = [value for cell in lists for value in cell or () if value is not None]
    kinds = set(map(type, values))
    bound = MAX_EXACT_FLOAT if float in kinds else 2**63 - 1
    fits = all(-bound - 1 <= value <= bound for value in values if type(value) is int)
    if kinds == {bool} or (kinds <= {int, float} and fits):
        kind = pa.float64() if float in kinds else pa.infer_type(values[:1])
    else:
        kind = pa.string()
        lists = [cell and [*map(_as_text, cell)] for cell in lists]
    if any(isinstance(cell, list) for cell in cells):
        return pa.array(lists, pa.large_list(kind))
    return pa.array([cell[0] if cell else None for cell in lists], kind)


def _as_text(value: Any) -> str | None:
    if value is None or value != value:
        return None
    return value if isinstance(value, str) else json.dumps(value)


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
            is_row = lines.kinds != _BLANK
            is_row[[row.place for row in parsed.bad_rows]] = False
            numbers.append(first + np.flatnonzero(is_row))
            first += len(is_row)
        return np.concatenate(numbers)[list(rows)].tolist()

    def parse(self, unit: InputUnit) -> Iterator[tuple[_Lines, _Parsed]]:
        runs = _read_lines(self.source, unit.start, unit.end)
        return map_in_order(lambda lines: (lines, _parse_lines(lines, self.exclude)), runs)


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
