"""JSON lines to Arrow: by Arrow's parser, or one at a time where it fails or could lose digits."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from fullcount.errors import InputError, quote
from fullcount.kernels.columns import (
    MAX_EXACT_FLOAT,
    list_parts,
    make_batch,
    named_columns,
    single_batch,
    value_type,
)
from fullcount.readers import limits
from fullcount.readers.bad_rows import BadRow
from fullcount.readers.jsonl.lines import BLANK, LONG_NUMBER, TOO_DEEP, TOO_WIDE, Lines
from fullcount.readers.nesting import flatten


@dataclass
class Parsed:
    """`numeric` names the columns with a number, `large_integers` those beyond a double.

    `joined` names those with lists of lists.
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
            large = {name: _large_kind(column) for name, column in named_columns(batch).items()}
            if lines.kinds.max() < LONG_NUMBER or "float" not in large.values():
                integers = {name for name, kind in large.items() if kind == "int"}
                numeric = {f.name for f in batch.schema if _is_numeric(f.type)}
                return Parsed(batch, [], integers, numeric, joined)
    return _parse_each(lines, exclude)


def _parse_with_arrow(
    lines: Lines, exclude: Collection[str], joined: set[str]
) -> pa.RecordBatch | None:
    def read(schema: pa.Schema | None) -> pa.Table:
        return pyarrow.json.read_json(
            pa.BufferReader(pa.py_buffer(lines.data)),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines.data) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema),
        )

    try:
        table = read(None)
        as_written = pa.schema([f.with_type(_without_timestamps(f.type)) for f in table.schema])
        if as_written != table.schema:
            table = read(as_written)
        table.validate(full=True)
        return flatten(single_batch(table), exclude, joined)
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
                BadRow(line, f"{limits.TOO_MANY_COLUMNS}. Export fewer keys", fatal=True)
            )
            break
        try:
            if lines.kinds[line] == TOO_DEEP:
                raise ValueError(limits.TOO_DEEP)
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
    numeric = {
        name for name, cells in columns.items() if {int, float} & set(map(type, cells.values()))
    }
    return Parsed(make_batch(arrays, rows), bad_rows, large, numeric, joined)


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
        for leaf in dict.fromkeys(key for item in items for key in item) or [name]:
            own = [item.get(leaf) for item in items]
            if any(isinstance(inner, list) for inner in own):
                joined.add(leaf)
                lists = (v if isinstance(v, list) else [v] for v in own if v is not None)
                own = [value for inner in lists for value in inner]
            yield leaf, own
    else:
        yield name, value


def _array(cells: list[Any]) -> pa.Array:
    """Numbers if every value is one and none would change; otherwise text."""
    lists = [cell if isinstance(cell, list) or cell is None else [cell] for cell in cells]
    values = [value for cell in lists for value in cell or () if value is not None]
    kinds = set(map(type, values))
    bound = MAX_EXACT_FLOAT if float in kinds else 2**63 - 1
    fits = all(-bound - 1 <= value <= bound for value in values if type(value) is int)
    if kinds == {bool} or (kinds <= {int, float} and fits):
        kind = pa.float64() if float in kinds else pa.infer_type(values[:1])
    else:
        kind = pa.string()
        lists = [
            cell and [v if v is None or isinstance(v, str) else json.dumps(v) for v in cell]
            for cell in lists
        ]
    if any(isinstance(cell, list) for cell in cells):
        return pa.array(lists, pa.large_list(kind))
    return pa.array([cell[0] if cell else None for cell in lists], kind)
