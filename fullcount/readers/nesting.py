"""Turns nested fields into flat columns."""

from collections.abc import Collection, Iterator

import pyarrow as pa
from pyarrow import types

from fullcount.errors import InputError, quote
from fullcount.kernels.buffers import list_array, offsets_of, validity
from fullcount.kernels.columns import is_list, list_parts, make_batch
from fullcount.readers import limits


def flatten(batch: pa.RecordBatch, exclude: Collection[str] = ()) -> pa.RecordBatch:
    """Turns nested fields into columns named `parent.child`, and decodes dictionaries."""
    columns: dict[str, pa.Array] = {}
    for parent, column in zip(batch.schema.names, batch.columns, strict=True):
        for name, leaf in _leaves(parent, column, exclude, depth=1):
            if name in columns:
                raise InputError(f"two columns are named {quote(name)}. Rename one.")
            columns[name] = leaf
    if len(columns) > limits.MAX_COLUMNS:
        raise InputError(f"{limits.TOO_MANY_COLUMNS}. Export fewer.")
    return make_batch(columns, batch.num_rows)


def _leaves(
    name: str, column: pa.Array, exclude: Collection[str], depth: int
) -> Iterator[tuple[str, pa.Array]]:
    kind = column.type
    if depth > limits.MAX_NESTING:
        raise InputError(f"in column {quote(name)}, {limits.TOO_DEEP}. Flatten it.")
    if name in exclude:
        yield name, pa.nulls(len(column))  # Still named, so that a mistyped exclusion is noticed.
    elif isinstance(kind, pa.BaseExtensionType):
        yield from _leaves(name, column.storage, exclude, depth)
    elif types.is_dictionary(kind):
        yield from _leaves(name, column.dictionary_decode(), exclude, depth)
    elif types.is_struct(kind):
        for field, child in zip(kind, column.flatten(), strict=True):
            yield from _leaves(f"{name}.{field.name}", child, exclude, depth + 1)
    elif types.is_map(kind):
        entries = pa.struct([kind.key_field, kind.item_field])
        yield from _leaves(name, column.view(pa.list_(entries)), exclude, depth)
    elif is_list(kind):
        lengths, values = list_parts(column)
        for leaf_name, leaf in _leaves(name, values, exclude, depth + 1):
            if is_list(leaf.type):
                raise InputError(
                    f"column {quote(leaf_name)} holds lists of lists, which tf.Example cannot "
                    "express. Flatten it, or name it in `exclude`."
                )
            yield leaf_name, list_array(offsets_of(lengths), leaf, validity(column))
    elif types.is_fixed_size_binary(kind):
        yield name, column.cast(pa.binary())
    else:
        yield name, column
