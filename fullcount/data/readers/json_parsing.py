"""Parses lines of JSON into a batch.

Arrow parses them together. Where it fails or could lose digits, Python parses them one at a time.
"""

import functools
import json
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from fullcount.data.readers import streams
from fullcount.data.readers.bad_rows import BadRow
from fullcount.data.readers.json_columns import without_nan
from fullcount.data.readers.json_scanning import (
    BLANK,
    LONG_NUMBER,
    TOO_DEEP,
    TOO_WIDE,
    Lines,
    with_stand_ins,
    without_stand_ins,
)
from fullcount.data.readers.schemas import ITEMS, flatten
from fullcount.engine.kernels.buffers import view
from fullcount.engine.kernels.columns import (
    MAX_EXACT_FLOAT,
    list_parts,
    make_batch,
    named_columns,
    single_batch,
    value_type,
)
from fullcount.errors import InputError, quote


@dataclass
class Parsed:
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


def parse_lines(lines: Lines, exclude: Collection[str]) -> Parsed:
    rows = int((lines.kinds != BLANK).sum())
    if rows and lines.kinds.max() <= LONG_NUMBER:
        batch = _parse_with_arrow(lines, exclude, joined := set[str]())
        if batch is not None and batch.num_rows == rows:
            batch = without_nan(batch) if lines.non_finite else batch
            large = {name: _large_kind(column) for name, column in named_columns(batch).items()}
            if lines.kinds.max() < LONG_NUMBER or "float" not in large.values():
                integers = {name for name, kind in large.items() if kind == "int"}
                numeric = {f.name for f in batch.schema if _is_numeric(f.type)}
                return Parsed(batch, [], integers, numeric, joined)
    return _parse_each(lines, exclude)


def _parse_with_arrow(
    lines: Lines, exclude: Collection[str], joined: set[str]
) -> pa.RecordBatch | None:
    """None where Arrow fails.

    Python writes NaN and Infinity, which are not JSON and which a new pyarrow refuses. So that
    such files stay fast, rare numbers stand in for them while Arrow parses.
    """
    if not lines.non_finite or _arrow_takes_nan():
        return _read_json(lines.data, exclude, joined)
    rewritten, replaced = with_stand_ins(lines)
    if (batch := _read_json(rewritten, exclude, joined)) is None:
        return None
    columns = named_columns(batch)
    for name, column in columns.items():
        if value_type(column.type) == pa.float64():
            columns[name], restored = without_stand_ins(column)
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


def _parse_each(lines: Lines, exclude: Collection[str]) -> Parsed:
    columns: dict[str, dict[int, Any]] = defaultdict(dict)
    bad_rows, rows, joined = [], 0, set[str]()
    for line in np.flatnonzero(lines.kinds != BLANK).tolist():
        raw = lines.raw(line)
        if lines.kinds[line] == TOO_WIDE:
            bad_rows.append(
                BadRow(line, f"{streams.TOO_MANY_COLUMNS}. Export fewer keys", fatal=True)
            )
            break
        try:
            if lines.kinds[line] == TOO_DEEP:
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
    return Parsed(without_nan(make_batch(arrays, rows)), bad_rows, large, numeric, joined)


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
