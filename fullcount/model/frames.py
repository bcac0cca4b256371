"""Converts between a Predictor's columns and the caller's: Arrow, pandas, Polars or dicts."""

import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache, partial
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fullcount.data.column_formats import ColumnFormat, ColumnFormats
from fullcount.data.conversion import ConversionError, read_as
from fullcount.data.frames import UNREADABLE, from_objects, from_polars, ranges_as_text
from fullcount.data.names import renames
from fullcount.data.readers.schemas import flatten
from fullcount.data.uuids import holds_uuids, uuids_as_text
from fullcount.engine.kernels.buffers import list_array, offsets_of
from fullcount.engine.kernels.columns import (
    cast,
    is_list,
    make_batch,
    shortest_doubles,
    single_batch,
)
from fullcount.errors import InputError, listing, quote

Columns = Mapping[str, Sequence[Any]]
_LISTS = (list, tuple, set, np.ndarray)
_MAP_FIELDS = ("key", "value")

Outputs = Mapping[str, np.ndarray]
_ToArrow = Callable[[np.ndarray], pa.Array]
# Up to this many rows, Python values are faster than Arrow, which has a fixed cost per column.
_FEW_ROWS = 32
_ISO_CLOCK = re.compile(
    r"(19|20)\d\d-\d\d-\d\d[T ]([01]\d|2[0-3]):\d\d:\d\d(\.\d{3}|\.\d{6})?", re.ASCII
)
_ISO_INSTANT = re.compile(rf"{_ISO_CLOCK.pattern}(Z|[-+](0\d|1[0-4]):[0-5]\d)", re.ASCII)
# The types that lose nothing when converted to Python values.
_PLAIN_TYPES = {pa.int64(), pa.int32(), pa.float64(), pa.string(), pa.large_string(), pa.bool_()}


class Frame(NamedTuple):
    """The model's inputs, as Python's values or in Arrow, and how to give outputs the same form."""

    inputs: Columns | pa.Table
    rows: int
    like: Callable[[Outputs], Any]


def frame_of(data: Any, formats: ColumnFormats, as_arrow: _ToArrow) -> Frame:
    """Takes the columns named in `formats` from `data`. `as_arrow` converts an output."""
    if isinstance(data, list | tuple):
        return Frame(columns_of_rows(data, formats), len(data), as_rows)
    if isinstance(data, pa.RecordBatch | pa.Table):
        like = partial(_as_arrow, kind=type(data), as_arrow=as_arrow)
        return Frame(_from_arrow(data, formats), data.num_rows, like)
    # Neither is loaded here: whoever has such a frame has loaded its library.
    if (pandas := sys.modules.get("pandas")) and isinstance(data, pandas.DataFrame):
        like = partial(pandas.DataFrame, index=data.index)
        return Frame(_from_pandas(data, formats), len(data), like)
    if (polars := sys.modules.get("polars")) and isinstance(data, polars.DataFrame):
        table = from_polars(
            data[:, list(_positions_of(data.columns, formats).values())], "The input"
        )
        like = partial(_as_polars, polars=polars, as_arrow=as_arrow)
        return Frame(_from_arrow(table, formats), len(data), like)
    raise InputError(
        "A Predictor takes a RecordBatch, a Table, a pandas or Polars DataFrame, or a list of "
        f"dicts, not a {type(data).__name__}."
    )


def has_column(data: Any, name: str) -> bool:
    """In any spelling. `data` is what `frame_of` takes, or columns by their names."""
    if isinstance(data, list | tuple):
        names = [*{key for row in data if isinstance(row, Mapping) for key in row}]
    elif isinstance(data, pa.RecordBatch | pa.Table):
        names = data.schema.names
    else:
        names = [*getattr(data, "columns", data if isinstance(data, Mapping) else ())]
        names += getattr(getattr(data, "index", None), "names", ())
    return name in _positions_of(names, {name: ColumnFormat()})


def lacking(names: Sequence[str], place: str = "The input") -> InputError:
    error = ConversionError(
        f"{place} lacks {listing(names)}, which the model uses. Check the names; a value that is "
        "unknown can be null."
    )
    error.column = names[0]
    return error


def columns_of_rows(
    rows: Sequence[Any], formats: ColumnFormats, has_optional_keys: bool = False
) -> Columns:
    """A column `a.b` may also be the key `b` of a dict under `a`.

    Args:
        has_optional_keys: As in training on a frame, a key that only some dicts have is missing
            in the others.
    """
    with suppress(LookupError, TypeError):
        return {name: list(map(itemgetter(name), rows)) for name in formats}
    maps = {name for column_format in formats.values() for name in column_format.maps or ()}
    if not maps:
        with suppress(InputError):
            return _nested_columns(rows, formats)
    wanted = dict.fromkeys(_with_parents(formats), ColumnFormat()) | dict(formats)
    respelling = cache(partial(_respelling, wanted))  # The rows mostly share their keys.
    rows = [_renamed(row, respelling, maps) for row in rows]
    columns = _nested_columns(rows, formats, None if has_optional_keys else KeyError)
    if has_optional_keys and len(rows) > _FEW_ROWS:  # A few rows may all lack a key by chance.
        _nested_columns(rows, [name for name in formats if all(map(_is_blank, columns[name]))])
    return columns


def _nested_columns(rows: Sequence[Any], names: Collection[str], absent: Any = KeyError) -> Columns:
    """`absent` is the value of a key that is not there. KeyError refuses the row."""
    values = []
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise InputError(
                f"Row {number} is {type(row).__name__}, not columns with their values."
            )
        values.append([_nested(row, name, absent) for name in names])
        if lacked := [
            name for name, value in zip(names, values[-1], strict=True) if value is KeyError
        ]:
            raise lacking(lacked, f"Row {number}")
    return dict(zip(names, zip(*values, strict=True), strict=True))


def _with_parents(names: Collection[str]) -> set[str]:
    """These names, and those of the dicts that they may be fields of."""
    dotted = (name for name in names if "." in name)
    return {*names, *(name[:at] for name in dotted for at, sign in enumerate(name) if sign == ".")}


def _renamed(
    value: Any,
    respelling: Callable[..., Mapping[str, str]],
    maps: Collection[str],
    parent: str = "",
) -> Any:
    """A row, or its part under `parent`, with only the wanted keys, as the model spells them."""
    if isinstance(value, _LISTS) and not _is_map_entry(value):
        return [_renamed(item, respelling, maps, parent) for item in value]
    if not isinstance(value, Mapping):
        return value
    fields = {}
    for old, new in respelling(parent, tuple(value)).items():
        field = _entries(value[old]) if parent + new in maps else value[old]
        fields[new] = _renamed(field, respelling, maps, f"{parent}{new}.")
    return fields


def _entries(value: Any) -> Any:
    """A map, given as a dict or as pairs, as a list of dicts with a key and a value."""
    if isinstance(value, Mapping) and not isinstance(value.get("key"), _LISTS):
        value = list(value.items())
    return list(map(_entry, value)) if isinstance(value, _LISTS) else value


def _entry(item: Any) -> Any:
    if _is_map_entry(item):
        return dict(zip(_MAP_FIELDS, item, strict=True))
    is_entry = isinstance(item, Mapping) and not item.keys().isdisjoint(_MAP_FIELDS)
    return item if is_entry else _entries(item)  # Or it is one of a list of maps.


def _respelling(wanted: ColumnFormats, parent: str, keys: Sequence[Any]) -> dict[Any, str]:
    formats = {n.removeprefix(parent): wanted[n] for n in wanted if n.startswith(parent)}
    return {keys[at]: name for name, at in _positions_of(keys, formats).items()}


def _nested(value: Any, name: str, absent: Any = KeyError) -> Any:
    """Looks up a dotted name. Returns `absent` for a key that is not there."""
    if _is_missing(value):
        return None
    if name in _MAP_FIELDS and _is_map_entry(value):
        return value[_MAP_FIELDS.index(name)]
    if isinstance(value, _LISTS):
        items = [_nested(item, name, absent) for item in value]
        return KeyError if any(value is KeyError for value in items) else items
    if not isinstance(value, Mapping):
        return KeyError
    for at in (at for at, letter in enumerate(name) if letter == "." and name not in value):
        if name[:at] in value:
            return _nested(value[name[:at]], name[at + 1 :], absent)
    return value.get(name, KeyError if name in _MAP_FIELDS else absent)  # It may be a map.


def _is_map_entry(value: Any) -> bool:
    """Arrow gives a map to Python as a list of pairs."""
    return isinstance(value, tuple) and len(value) == 2 and not isinstance(value[0], Mapping)


def arrow_column(values: Sequence[Any], column_format: ColumnFormat, name: str) -> pa.Array:
    """Each Python type is converted by itself, so that a value's neighbours cannot change it."""
    kinds = set(map(type, values)) - {type(None)}
    if any(issubclass(kind, _LISTS) for kind in kinds):
        return _lists(values, column_format, name)
    if len(kinds) <= 1:
        return _of_one_type(values, column_format, name)
    parts, places = [], list[int]()
    for kind in sorted({*kinds, type(None)}, key=str):
        places += (rows := [at for at, value in enumerate(values) if type(value) is kind])
        part = _of_one_type([values[at] for at in rows], column_format, name)
        parts.append(
            part.cast(pa.binary() if bytes in kinds and _is_text(column_format) else part.type)
        )
    if any(part.type == pa.float64() for part in parts):  # As with a fraction among whole numbers.
        parts = [cast(shortest_doubles(part), pa.float64(), exact=False) for part in parts]
    return pa.concat_arrays(parts).take(np.argsort(places))


def _is_text(column_format: ColumnFormat) -> bool:
    return column_format.type == "string"


def _lists(values: Sequence[Any], column_format: ColumnFormat, name: str) -> pa.Array:
    is_there = np.array([isinstance(value, _LISTS) or not _is_missing(value) for value in values])
    rows = [
        (value if isinstance(value, _LISTS) else [value]) if present else ()
        for value, present in zip(values, is_there, strict=True)
    ]
    items = arrow_column(list(chain.from_iterable(rows)), column_format, name)
    offsets = offsets_of(np.array(list(map(len, rows))))
    if is_list(items.type):  # As in files, a row's lists of lists are one list.
        offsets, items = items.offsets.to_numpy()[offsets], items.values
    return read_as(list_array(offsets, items, is_there), column_format, name)


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value != value)


def _iso_times(values: Sequence[Any], column_format: ColumnFormat) -> pa.Array | None:
    """A request's time is new each time, and Python parses one far sooner than a kernel starts."""
    if len(values) > _FEW_ROWS or column_format.nulls or column_format.unit not in ("us", "ns"):
        return None
    pattern = _ISO_INSTANT if column_format.is_utc else _ISO_CLOCK
    with suppress(TypeError, ValueError, OverflowError):
        if all(map(pattern.fullmatch, values)):
            times = [datetime.fromisoformat(text.replace("Z", "+00:00")) for text in values]
            return pa.array(times, column_format.arrow_type)
    return None


def _of_one_type(values: Sequence[Any], column_format: ColumnFormat, name: str) -> pa.Array:
    if column_format.type == "time" and (times := _iso_times(values, column_format)) is not None:
        return times
    try:
        column = from_objects(values)
    except UNREADABLE:
        column = None
    if column is None or pa.types.is_nested(column.type):
        kind = next(type(value).__name__ for value in values if value is not None)
        error = ConversionError(
            f"column {quote(name)} holds a {kind} that cannot be read as "
            f"{column_format.meaning or column_format.type}. Give a number, valid text or null."
        )
        error.column = name
        raise error
    return read_as(column, column_format, name)


def _positions_of(present: Sequence[Any], formats: ColumnFormats) -> dict[str, int]:
    """By the model's spelling, the columns that have these names, or whose fields may."""
    present, wanted = list(map(str, present)), _with_parents(formats)
    if not set(present).issuperset(formats):
        spelled = renames(present, wanted, formats)
        present = [spelled.get(column, column) for column in present]
    selected = [column for column in present if column in wanted]
    if len(set(selected)) < len(selected):
        twice = dict.fromkeys(column for column in selected if selected.count(column) > 1)
        raise InputError(f"The input has two columns named {listing(twice)}. Rename one.")
    return {column: at for at, column in enumerate(present) if column in wanted}


def _flat(batch: pa.RecordBatch) -> pa.RecordBatch:
    return uuids_as_text(flatten(batch), [f.name for f in batch.schema if holds_uuids(f.type)])


def _from_arrow(data: Any, formats: ColumnFormats) -> Columns | pa.Table:
    present = data.schema.names
    columns = {name: data.column(at) for name, at in _positions_of(present, formats).items()}
    if not _PLAIN_TYPES.issuperset(column.type for column in columns.values()):
        table = pa.table(columns)
        table = pa.Table.from_batches(map(_flat, table.to_batches() or [single_batch(table)]))
        places = _positions_of(table.column_names, formats)
        columns = {name: table.column(at) for name, at in places.items()}
    if absent := [name for name in formats if name not in columns]:
        raise lacking(absent)
    if data.num_rows <= _FEW_ROWS and _PLAIN_TYPES.issuperset(columns[n].type for n in formats):
        return {name: columns[name].to_pylist() for name in formats}
    return pa.table({name: columns[name] for name in formats})


def _from_pandas(data: Any, formats: ColumnFormats) -> Columns | pa.Table:
    places = _positions_of(data.columns, formats)
    levels = [name for name in data.index.names if name is not None and name not in data.columns]
    if levels and not places.keys() >= formats.keys():  # A named index is a column too.
        return _from_pandas(data.reset_index(levels), formats)
    if not places.keys() >= formats.keys():  # Unless they are fields of dicts, this is an error.
        rows = data.iloc[:, list(places.values())].set_axis(list(places), axis=1)
        if not (len(rows) and places.keys() - formats.keys()):
            raise lacking([name for name in formats if name not in places])
        return columns_of_rows(rows.to_dict("records"), formats, has_optional_keys=True)
    # As a Python float, a float32 would no longer be the number that was written.
    if len(data) <= _FEW_ROWS and not any(map(_is_narrow_float, data.dtypes)):
        values = data.to_numpy(object).T.tolist()
        return {name: values[places[name]] for name in formats}
    columns = {name: ranges_as_text(data.iloc[:, places[name]]) for name in formats}
    arrays = {name: _from_series(series, formats, name) for name, series in columns.items()}
    return pa.Table.from_batches([_flat(make_batch(arrays, len(data)))])


def _is_blank(value: Any) -> bool:
    return all(map(_is_blank, value)) if isinstance(value, list) else value is None


def _is_narrow_float(dtype: Any) -> bool:
    return dtype.kind == "f" and getattr(dtype, "itemsize", 8) < 8


def _from_series(series: Any, formats: ColumnFormats, name: str) -> pa.Array:
    if series.dtype == object:  # Its values may be of several types.
        return arrow_column(series.tolist(), formats[name], name)
    try:
        return single_batch(pa.table([pa.array(series, from_pandas=True)], [name])).column(0)
    except (pa.ArrowException, TypeError):
        return arrow_column(series.tolist(), formats[name], name)


def as_rows(outputs: Outputs) -> list[dict[str, Any]]:
    rows = zip(*(values.tolist() for values in outputs.values()), strict=True)
    return [dict(zip(outputs, row, strict=True)) for row in rows]


def _as_arrow(outputs: Outputs, kind: Any, as_arrow: _ToArrow) -> Any:
    return kind.from_arrays(list(map(as_arrow, outputs.values())), list(outputs))


def _as_polars(outputs: Outputs, polars: Any, as_arrow: _ToArrow) -> Any:
    columns = {
        n: as_arrow(values) if values.dtype == object else values for n, values in outputs.items()
    }
    return polars.DataFrame(columns)
