"""Turns nested fields into flat columns."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from fullcount.errors import InputError, listing, notify, quote
from fullcount.kernels.buffers import binary_parts, list_array, offsets_of, validity, view
from fullcount.kernels.columns import (
    is_bytes,
    is_list,
    list_parts,
    make_batch,
    named_columns,
    value_type,
)
from fullcount.readers import limits

_DAY_MILLISECONDS = 86_400_000
_PLAIN_TYPES = {kind.id for kind in (pa.int64(), pa.float32(), pa.float64(), pa.string())}


def flatten(
    batch: pa.RecordBatch, exclude: Collection[str] = (), joined: set[str] | None = None
) -> pa.RecordBatch:
    """Turns nested fields into columns named `parent.child`, and decodes dictionaries.

    A row's lists of lists become one list. `joined` receives the names of such columns.
    """
    columns: dict[str, pa.Array] = {}
    for parent, column in zip(batch.schema.names, batch.columns, strict=True):
        for name, leaf in _leaves(
            parent, column, exclude, set() if joined is None else joined, depth=1
        ):
            if name in columns:
                raise InputError(f"two columns are named {quote(name)}. Rename one.")
            columns[name] = leaf
    if len(columns) > limits.MAX_COLUMNS:
        raise InputError(f"{limits.TOO_MANY_COLUMNS}. Export fewer.")
    return make_batch(columns, batch.num_rows)


def is_plain(schema: pa.Schema) -> bool:
    """Whether it has only the usual numbers and text, so that no column needs a closer look."""
    return {kind.id for kind in schema.types} <= _PLAIN_TYPES


def report_joined(names: Iterable[str]) -> None:
    if names := sorted(names):
        notify(f"The lists of lists in {listing(names)} are read as one list for each row.")


def packed_intervals(batch: pa.RecordBatch, names: Collection[str]) -> pa.RecordBatch:
    """Makes durations of these columns, which hold months, days and milliseconds in 12 bytes."""
    if not names:
        return batch
    columns = named_columns(batch)
    for name in names:
        if name in columns and is_bytes(value_type(columns[name].type)):
            columns[name] = _unpacked(columns[name])
    return make_batch(columns, batch.num_rows)


def _unpacked(column: pa.Array) -> pa.Array:
    if is_list(column.type):
        lengths, values = list_parts(column)
        return list_array(offsets_of(lengths), _unpacked(values), validity(column))
    offsets, data = binary_parts(column.fill_null(bytes(12)))
    parts = data[offsets[0] : offsets[-1]].copy().view("<u4").reshape(-1, 3).T
    return _durations(parts, validity(column))


def milliseconds_of(months: Any, days: Any, milliseconds: Any) -> Any:
    """Of an interval. A month counts as 30 days, as it does when SQL compares them."""
    return (np.int64(months) * 30 + days) * _DAY_MILLISECONDS + milliseconds


def _durations(parts: Iterable[np.ndarray], valid: np.ndarray) -> pa.Array:
    return pa.array(np.atleast_1d(milliseconds_of(*parts)), mask=~valid).view(pa.duration("ms"))


def _leaves(
    name: str, column: pa.Array, exclude: Collection[str], joined: set[str], depth: int
) -> Iterator[tuple[str, pa.Array]]:
    kind = column.type
    if depth > limits.MAX_NESTING:
        raise InputError(f"in column {quote(name)}, {limits.TOO_DEEP}. Flatten it.")
    if name in exclude:
        yield name, pa.nulls(len(column))  # Still named, so that a mistyped exclusion is noticed.
    elif isinstance(kind, pa.BaseExtensionType):
        yield from _leaves(name, column.storage, exclude, joined, depth)
    elif types.is_dictionary(kind):
        yield from _leaves(name, column.dictionary_decode(), exclude, joined, depth)
    elif types.is_struct(kind):
        for field, child in zip(kind, column.flatten(), strict=True):
            yield from _leaves(f"{name}.{field.name}", child, exclude, joined, depth + 1)
    elif types.is_map(kind):
        offsets = column.offsets.to_numpy() if len(column) else np.zeros(1, np.int64)
        entries = list_array(offsets, column.values, validity(column))
        yield from _leaves(name, entries, exclude, joined, depth)
    elif is_list(kind):
        lengths, values = list_parts(column)
        for leaf_name, leaf in _leaves(name, values, exclude, joined, depth + 1):
            offsets = offsets_of(lengths)
            if is_list(leaf.type):
                joined.add(leaf_name)
                inner_lengths, leaf = list_parts(leaf)
                offsets = offsets_of(inner_lengths)[offsets]
            yield leaf_name, list_array(offsets, leaf, validity(column))
    elif types.is_interval(kind):
        parts = view(column.buffers()[1], np.int64)[2 * column.offset :][: 2 * len(column)]
        months, days = parts[::2].copy().view(np.int32).reshape(-1, 2).T
        yield name, _durations([months, days, parts[1::2] // 10**6], validity(column))
    elif types.is_fixed_size_binary(kind):
        yield name, column.cast(pa.binary())
    else:
        yield name, column
