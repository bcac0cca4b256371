"""Gives a row of JSON the same columns, whichever rows were parsed together with it.

A list of objects has a column of its own name, with a null for each item. From it, a field that no
item has gets its nulls.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable

import numpy as np
import pyarrow as pa

from fullcount.data.names import name_key
from fullcount.data.readers.schemas import coalesced
from fullcount.engine.kernels.buffers import list_array, validity
from fullcount.engine.kernels.columns import (
    is_list,
    make_batch,
    named_columns,
    value_type,
)


def with_absent_fields(
    batch: pa.RecordBatch, names: Iterable[str], joined: Collection[str]
) -> pa.RecordBatch:
    """Fills the columns `names` where their list is there. `joined` are lists of lists."""
    columns = named_columns(batch)
    if not (lists := {f.name for f in batch.schema if _holds_only_nulls(f.type)}):
        return batch
    for name in names:
        if parent := max(lists.intersection(_parents(name)), key=len, default=None):
            absent = columns[parent]
            if name in joined and parent not in joined:  # Each item lacks a whole list.
                offsets = np.zeros(len(batch) + 1, np.int64)
                absent = list_array(offsets, pa.nulls(0), validity(absent))
            columns[name] = coalesced(columns[name], absent) if name in columns else absent
    return make_batch(columns, len(batch))


def empty_parents(schema: pa.Schema) -> set[str]:
    """`"a": null` or `"a": []` is no column of its own when other rows show that `a` has fields."""
    parents = {parent for name in schema.names for parent in _parents(name)}
    return {f.name for f in schema if f.name in parents and value_type(f.type) == pa.null()}


def without_nan(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Python writes NaN for a gap in a column of any type, so NaN alone says nothing of that."""
    columns = named_columns(batch)
    for name in (f.name for f in batch.schema if f.type == pa.float64()):
        numbers = pa.array(columns[name].to_numpy(zero_copy_only=False), from_pandas=True)
        columns[name] = numbers if numbers.null_count < len(batch) else pa.nulls(len(batch))
    return make_batch(columns, len(batch))


def clashing_keys(batch: pa.RecordBatch) -> set[str]:
    """The `name_key`s of which some row has several spellings."""
    alike = defaultdict(list)
    for name, column in named_columns(batch).items():
        alike[name_key(name)].append(column)
    several = {key: columns for key, columns in alike.items() if len(columns) > 1}
    return {key for key in several if np.sum([*map(validity, several[key])], axis=0).max() > 1}


def _parents(name: str) -> list[str]:
    return [name[:at] for at, character in enumerate(name) if character == "."]


def _holds_only_nulls(kind: pa.DataType) -> bool:
    return is_list(kind) and value_type(kind) == pa.null()
