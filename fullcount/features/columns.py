"""The columns that encodings read, and their values as numbers, tokens or times.

A column is read the same way whether it is flat (Parquet) or a list (TFRecord).
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.data.column_formats import ColumnFormat, as_time, typed
from fullcount.data.conversion import read_as, wall_clock
from fullcount.data.feature_types import FLOAT, INT, feature_parts, feature_type
from fullcount.engine.kernels.buffers import list_array, offsets_of
from fullcount.engine.kernels.columns import (
    WORD_TYPES,
    as_floats,
    cast,
    is_bytes,
    is_list,
    is_text,
    list_parts,
    shortest_doubles,
)
from fullcount.errors import InputError, quote

# A vocabulary has a line for each token, so these stand in for line breaks.
LINE_BREAKS = {"\n": "\N{SYMBOL FOR LINE FEED}", "\r": "\N{SYMBOL FOR CARRIAGE RETURN}"}
DURATIONS = ("duration", "clock")


def is_number(kind: pa.DataType) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    return any(check(kind) for check in (*checks, pa.types.is_duration, pa.types.is_null))


def values_of(batch: pa.RecordBatch, name: str, width: int = 1) -> pa.Array:
    """`width` values for each row, in row order, null where a row has none."""
    position = batch.schema.get_field_index(name)
    if position < 0:  # A batch of tf.Examples leaves out features that none of them has.
        return pa.nulls(batch.num_rows * width)
    column = batch.column(position)
    if is_list(column.type):
        return _spread(column, name, width)
    if column.null_count == len(column):  # Rows without a value do not show that they are lists.
        return pa.nulls(batch.num_rows * width, column.type)
    if width != 1:
        raise InputError(f"column {quote(name)} holds one value a row, where {width} are expected.")
    return column


def numbers_of(batch: pa.RecordBatch, name: str, kind: pa.DataType, width: int = 1) -> np.ndarray:
    """`values_of` as floating-point numbers, NaN where missing."""
    values = values_of(batch, name, width)
    if not is_number(values.type):
        raise InputError(f"column {quote(name)} holds {values.type}, where numbers are expected.")
    return cast(values, kind, exact=False).to_numpy(zero_copy_only=False)


def _spread(lists: pa.Array, name: str, width: int) -> pa.Array:
    lengths, values = list_parts(lists)
    full = lengths == width
    if full.all():
        return values
    if (odd := lengths[~full & (lengths > 0)]).size:
        raise InputError(
            f"column {quote(name)} holds {odd[0]} values in a row, where trees need {width}. "
            "Correct the row, give the column a fixed length, or list it under `exclude`."
        )
    filled = np.repeat(full, width)
    return values.take(pa.array(np.cumsum(filled) - 1, mask=~filled))


@dataclass(frozen=True)
class Column:
    """A raw column. `type` is the schema's: "int", "float" or "string".

    Attributes:
        is_wide: Its file holds numbers that float32 could round.
    """

    name: str
    type: str
    column_format: ColumnFormat
    is_list: bool = False
    is_wide: bool = False

    @property
    def width(self) -> int | None:
        """How many values every row has. None if that varies."""
        return self.column_format.width if self.is_list else 1

    @property
    def meaning(self) -> str:
        """The logical type of the values, even if the file stores them as text."""
        if self.column_format.is_huge and self.type == "string":
            return "int"
        logical = typed(self.column_format).type
        return self.type if logical in ("int", "float", "string") else logical

    def values(self, batch: pa.RecordBatch) -> tuple[pa.Array, np.ndarray | None]:
        """All rows' values end to end and, if `width` is None, how many each row has."""
        if self.width:
            return values_of(batch, self.name, self.width), None
        is_absent = batch.schema.get_field_index(self.name) < 0
        lengths, values = feature_parts(pa.nulls(len(batch)) if is_absent else batch[self.name])
        return values, lengths

    def mapped(self, batch: pa.RecordBatch, function: Callable[[pa.Array], pa.Array]) -> pa.Array:
        """`function` of each value, in the column's own shape."""
        values, lengths = self.values(batch)
        if not self.is_list:
            return function(values)
        lengths = np.full(batch.num_rows, self.width) if lengths is None else lengths
        return list_array(offsets_of(lengths), function(values), None)

    def numbers(
        self, values: pa.Array, in_seconds: bool = True, fill: float | None = None
    ) -> np.ndarray:
        """Doubles, with `fill` or NaN where missing. A duration may count its own unit."""
        if in_seconds and self.column_format.type == "duration":  # A tf.Example counts its unit.
            values = read_as(values, self.column_format, self.name)
        if values.type.id in WORD_TYPES:
            pass
        elif in_seconds and self.meaning in DURATIONS:
            ticks = read_as(values, typed(self.column_format), self.name)
            values = pa.array(as_floats(ticks.view(pa.int64())) / 1e6)
        elif is_text(values.type) or is_bytes(values.type):
            number_format = (
                typed(self.column_format) if self.meaning == "bool" else ColumnFormat("float")
            )
            values = read_as(values, number_format, self.name)
        return as_floats(values, np.nan if fill is None else fill)

    def tokens(self, values: pa.Array) -> pa.Array:
        """The values as text, spelled as TensorFlow sees them."""
        if not (is_text(values.type) or is_bytes(values.type)):
            if feature_type(values.type) is FLOAT and self.type == "int":
                return read_as(values, ColumnFormat(), self.name)
            if feature_type(values.type) is FLOAT:
                values = self._as_in_training(values)
            elif self.column_format.unit == "s":  # Parquet stores these as milliseconds.
                values = read_as(values, self.column_format, self.name)
            if feature_type(values.type) is INT and not pa.types.is_decimal(values.type):
                values = cast(values, values.type if values.type == pa.uint64() else pa.int64())
            return cast(values, pa.string())
        for line_break, symbol in LINE_BREAKS.items() if self.column_format.has_line_breaks else ():
            values = pc.replace_substring(values, line_break, symbol)
        return values

    def _as_in_training(self, fractions: pa.Array) -> pa.Array:
        """One spelling for a number, whether it comes as a decimal or as a float of any width."""
        fractions = fractions if self.column_format.keeps_float32 else shortest_doubles(fractions)
        numbers = as_floats(fractions) + 0.0  # Which makes -0 be 0.
        with np.errstate(over="ignore"):
            numbers = numbers.astype(np.float32) if self.column_format.keeps_float32 else numbers
        return pa.array(numbers, from_pandas=True)

    def times(self, values: pa.Array) -> pa.Array:
        """Microseconds since 1970, in UTC."""
        return read_as(values, as_time(self.column_format), self.name).view(pa.int64())

    def clock(self, values: pa.Array) -> pa.Array:
        """Microseconds since 1970, by the local clock."""
        return wall_clock(values, self.column_format, self.name).view(pa.int64())
