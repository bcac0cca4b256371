"""Reads the values of a column the same way whether it is flat (Parquet) or a list (TFRecord)."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.errors import InputError, quote
from fullcount.formats.columns import is_bytes, is_list, is_text, list_parts


def is_number(kind: pa.DataType) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    return any(check(kind) for check in checks) or pa.types.is_null(kind)


def values_of(batch: pa.RecordBatch, name: str, width: int = 1) -> pa.Array:
    """`width` values for each row, in row order, null where a row has none."""
    position = batch.schema.get_field_index(name)
    if position < 0:  # A batch of tf.Examples leaves out features that none of them has.
        return pa.nulls(batch.num_rows * width)
    column = batch.column(position)
    if is_list(column.type):
        return _spread(column, name, width)
    if pa.types.is_null(column.type):
        return pa.nulls(batch.num_rows * width)
    if width != 1:
        raise InputError(f"column {quote(name)} holds one value a row, where {width} are expected.")
    return column


def numbers_of(batch: pa.RecordBatch, name: str, kind: pa.DataType, width: int = 1) -> np.ndarray:
    """`values_of` as floating-point numbers, NaN where missing."""
    values = values_of(batch, name, width)
    if not is_number(values.type):
        raise InputError(f"column {quote(name)} holds {values.type}, where numbers are expected.")
    return values.cast(kind, safe=False).to_numpy(zero_copy_only=False)


def is_present(values: pa.Array) -> np.ndarray:
    """False for null, NaN and the empty string, the three spellings of a missing label."""
    if pa.types.is_null(values.type):
        return np.zeros(len(values), bool)
    if is_text(values.type) or is_bytes(values.type):
        present = pc.greater(pc.binary_length(values), 0)
    elif pa.types.is_floating(values.type):
        present = pc.invert(pc.is_nan(values))
    else:
        present = values.is_valid()
    return present.fill_null(False).to_numpy(zero_copy_only=False)


def has_any_value(batch: pa.RecordBatch, name: str) -> np.ndarray:
    """Marks the rows with a value that `is_present`, however many values a row holds."""
    if name not in batch.schema.names:
        return np.zeros(batch.num_rows, bool)
    lengths, values = list_parts(batch.column(name))
    rows = np.repeat(np.arange(batch.num_rows), lengths)
    return np.bincount(rows[is_present(values)], minlength=batch.num_rows) > 0


def _spread(lists: pa.Array, name: str, width: int) -> pa.Array:
    lengths, values = list_parts(lists)
    full = lengths == width
    if full.all():
        return values
    if (odd := lengths[~full & (lengths > 0)]).size:
        raise InputError(
            f"column {quote(name)} holds {odd[0]} values in a row, where trees need {width}. "
            "Give it a fixed length in the preprocessing_fn, or list it under `exclude`."
        )
    filled = np.repeat(full, width)
    return values.take(pa.array(np.cumsum(filled) - 1, mask=~filled))
