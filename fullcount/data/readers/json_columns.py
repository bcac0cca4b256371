"""Gives a row of JSON the same columns, whichever rows were parsed together with it.

A list of objects has a column of its own, with a null for each item. From it, a field that no
item has gets its nulls.
"""

from collections.abc import Collection, Iterable

import numpy as np
import pyarrow as pa

from fullcount.data.names import name_key
from fullcount.data.readers.schemas import ITEMS, coalesced
from fullcount.engine.kernels.buffers import list_array, validity
from fullcount.engine.kernels.columns import make_batch, named_columns, value_type


def with_absent_fields(
    batch: pa.RecordBatch, names: Iterable[str], joined: Collection[str]
) -> pa.RecordBatch:
    """Fills the columns `names` where their list is there. `joined` are lists of lists."""
    columns = named_columns(batch)
    if not (lists := {name.removesuffix(ITEMS) for name in columns if name.endswith(ITEMS)}):
        return batch
    spellings = set(map(name_key, columns))
    for name in (n for n in names if n in columns or name_key(n) not in spellings):
        if parent := max(lists.intersection(_parents(name)), key=len, default=None):
            absent = columns[parent + ITEMS]
            if name in joined and parent + ITEMS not in joined:  # Each item lacks a whole list.
                offsets = np.zeros(len(batch) + 1, np.int64)
                absent = list_array(offsets, pa.nulls(0), validity(absent))
            columns[name] = coalesced(columns[name], absent) if name in columns else absent
    return make_batch({n: c for n, c in columns.items() if not n.endswith(ITEMS)}, len(batch))


def placeholders(schema: pa.Schema) -> set[str]:
    """Those columns, and `"a": null` or `"a": []` where other rows show that `a` has fields."""
    parents = {parent for name in schema.names for parent in _parents(name)}
    empty = (field.name for field in schema if value_type(field.type) == pa.null())
    return {name for name in empty if name in parents or name.endswith(ITEMS)}


def without_nan(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Python writes NaN for a gap in a column of any type, so NaN alone says nothing of that."""
    columns = named_columns(batch)
    for name in (f.name for f in batch.schema if f.type == pa.float64()):
        numbers = pa.array(columns[name].to_numpy(zero_copy_only=False), from_pandas=True)
        columns[name] = numbers if numbers.null_count < len(batch) else pa.nulls(len(batch))
    return make_batch(columns, len(batch))


def _parents(name: str) -> list[str]:
    return [name[:at] for at, character in enumerate(name) if character == "."]
