"""Helpers for Arrow columns: casts, lists, missing values, and columns as NumPy floats.

Every format is read into one table shape: flat columns of scalars, or of lists of scalars.
"""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from fullcount.engine.kernels import buffers
from fullcount.engine.kernels.buffers import list_array, offsets_of, validity
from fullcount.engine.kernels.compiler import kernel
from fullcount.engine.kernels.selection import without_nulls
from fullcount.errors import InputError, quote

# The largest integer that a double holds together with all smaller ones.
MAX_EXACT_FLOAT = 2**53
_DOUBLE = pa.float64().id
WORD_TYPES = (pa.int64().id, _DOUBLE)
_TYPES = {np.dtype(np.int64): pa.int64(), np.dtype(np.float32): pa.float32()}
# Up to here, comparing with every boundary is faster than a search with its branches.
_FEW_BOUNDARIES = 64
_MINUS, _POINT, _ZERO = b"-.0"
# Well-formed UTF-8, as RFC 3629 defines it. Arrow matches a binary column byte by byte.
_UTF8 = (
    r"\A([\x00-\x7F]|([\xC2-\xDF]|\xE0[\xA0-\xBF]|\xED[\x80-\x9F]|([\xE1-\xEC\xEE\xEF]"
    r"|\xF0[\x90-\xBF]|[\xF1-\xF3][\x80-\xBF]|\xF4[\x80-\x8F])[\x80-\xBF])[\x80-\xBF])*\z"
)


def is_list(kind: pa.DataType) -> bool:
    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def is_text(kind: pa.DataType) -> bool:
    return types.is_string(kind) or types.is_large_string(kind)


def is_bytes(kind: pa.DataType) -> bool:
    return types.is_binary(kind) or types.is_large_binary(kind)


def is_whole_decimal(kind: pa.DataType) -> bool:
    """How warehouses store integers."""
    return types.is_decimal(kind) and kind.scale == 0


def value_type(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if is_list(kind) else kind


def unit_of(kind: pa.DataType) -> str | None:
    """Of a time or a duration. pyarrow 10 has no attribute for that of a time of day."""
    match = re.search(r"\[(s|ms|us|ns)\b", str(kind)) if not types.is_date(kind) else None
    return match[1] if match else None


def with_values(kind: pa.DataType, values: pa.DataType) -> pa.DataType:
    """`kind` with another type of value."""
    return pa.large_list(values) if is_list(kind) else values


def list_parts(column: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """How many values each row holds, and those values. A scalar is a list of one."""
    if types.is_null(column.type):
        return np.zeros(len(column), np.int64), column.slice(0, 0)
    if not is_list(column.type):
        return validity(column).astype(np.int64), without_nulls(column)
    if len(column) and not types.is_fixed_size_list(column.type):
        offsets = column.offsets.to_numpy()
        lengths = np.diff(offsets).astype(np.int64, copy=False)
        if not (
            column.null_count and (lengths * ~validity(column)).any()
        ):  # No values under a null.
            return lengths, column.values[offsets[0] : offsets[-1]]
    lengths = pc.list_value_length(column).fill_null(0).to_numpy().astype(np.int64, copy=False)
    return lengths, column.flatten()


def make_batch(columns: Mapping[str, pa.Array], rows: int) -> pa.RecordBatch:
    """A batch that knows its row count even with no columns."""
    if columns:
        return pa.RecordBatch.from_arrays(list(columns.values()), list(columns))
    return pa.RecordBatch.from_struct_array(pa.Array.from_buffers(pa.struct([]), rows, [None]))


def empty_batch(schema: pa.Schema) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([pa.nulls(0, kind) for kind in schema.types], schema.names)


def named_columns(batch: pa.RecordBatch) -> dict[str, pa.Array]:
    return dict(zip(batch.schema.names, batch.columns, strict=True))


def map_values(
    batch: pa.RecordBatch, names: Collection[str], convert: Callable[[pa.Array], pa.Array]
) -> pa.RecordBatch:
    """Converts the values, or the lists' items, in those of these columns that have a type."""
    if not names:
        return batch
    columns = named_columns(batch)
    for name in (name for name in names if name in columns):
        if is_list((column := columns[name]).type):
            lengths, values = list_parts(column)
            columns[name] = list_array(offsets_of(lengths), convert(values), validity(column))
        elif not types.is_null(column.type):
            columns[name] = convert(column)
    return make_batch(columns, batch.num_rows)


def single_batch(table: pa.Table) -> pa.RecordBatch:
    if not table.num_columns:
        return make_batch({}, table.num_rows)
    chunks = (column.chunks or [pa.nulls(0, column.type)] for column in table.columns)
    arrays = [parts[0] if len(parts) == 1 else pa.concat_arrays(parts) for parts in chunks]
    return pa.RecordBatch.from_arrays(arrays, schema=table.schema)


def conform(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """The batch with exactly the schema's columns: absent ones as nulls, others cast."""
    if batch.schema == schema:
        return batch
    present = named_columns(batch)
    columns = {}
    for name, kind in zip(schema.names, schema.types, strict=True):
        try:
            column = present.get(name)
            if column is not None and value_type(kind) == pa.float64():
                column = shortest_doubles(column)
            columns[name] = pa.nulls(batch.num_rows, kind) if column is None else cast(column, kind)
        except pa.ArrowException as error:
            raise InputError(
                f"column {quote(name)} cannot be read as {kind} without loss "
                f"({str(error)[:120]}). Set its entry in `types` to string."
            ) from None
    return make_batch(columns, batch.num_rows)


def cast(column: pa.Array, kind: pa.DataType, exact: bool = True) -> pa.Array:
    """A cast that also turns scalars into lists of one, and such lists into scalars.

    Unless `exact`, an integer may be rounded to the nearest float.
    """
    if column.type == kind:
        return column
    if column.null_count == len(column):
        return pa.nulls(len(column), kind)
    if is_list(kind):
        lengths, values = list_parts(column)
        return list_array(
            offsets_of(lengths), cast(values, kind.value_type, exact), validity(column)
        )
    if is_list(column.type):
        lengths, values = list_parts(column)
        if lengths.max() > 1:
            raise pa.ArrowInvalid("a row holds several values")
        if not lengths.all():
            values = values.take(pa.array(offsets_of(lengths)[:-1], mask=lengths == 0))
        return cast(values, kind, exact)
    if types.is_duration(column.type) and not types.is_duration(kind):  # A count of its unit.
        return cast(column.cast(pa.int64()), kind, exact)
    if types.is_float16(column.type):
        widened = column.to_numpy(zero_copy_only=False).astype(np.float32)
        return cast(pa.array(widened, mask=~validity(column)), kind)
    if (is_text(kind) or is_bytes(kind)) and not _holds_bytes(column.type):
        return _as_text(column).cast(kind)
    if types.is_decimal(column.type) and types.is_floating(kind):  # Arrow's is off by a bit.
        return _as_text(column).cast(pa.float64()).cast(kind)
    if types.is_decimal(kind) and types.is_integer(column.type):
        column = column.cast(pa.decimal128(20, 0))
    return column.cast(kind, safe=exact)


def shortest_doubles(column: pa.Array) -> pa.Array:
    """Each float32 as its shortest decimal. Merely widened, 0.2 would be above 0.2."""
    if value_type(column.type) != pa.float32():
        return column
    text = cast(column, with_values(column.type, pa.string()))
    return cast(text, with_values(column.type, pa.float64()))


def count_true(mask: pa.Array) -> int:
    """Before pyarrow 16, `true_count` and `false_count` can crash the process (GH-41016)."""
    return pc.sum(mask, min_count=0).as_py()


def is_utf8(values: pa.Array) -> pa.Array:
    """For each value of a binary column, whether it is text."""
    return pc.match_substring_regex(values, _UTF8)


def text_or_hex(values: pa.Array) -> pa.Array:
    """A binary column as text, with hexadecimal digits for each value that is not UTF-8."""
    with suppress(pa.ArrowInvalid):
        return values.cast(pa.large_string())
    offsets, data = buffers.binary_parts(values)
    digits = buffers.view(data[offsets[0] : offsets[-1]].tobytes().hex().encode())
    in_hex = buffers.binary_array(pa.large_binary(), 2 * (offsets - offsets[0]), digits)
    return pc.if_else(is_utf8(values), values.cast(in_hex.type), in_hex).cast(pa.large_string())


def _holds_bytes(kind: pa.DataType) -> bool:
    """Text or bytes in any layout: plain, large, view or of a fixed size."""
    return str(kind).removeprefix("large_").startswith(("string", "binary", "fixed_size_binary"))


def _as_text(column: pa.Array) -> pa.Array:
    if types.is_timestamp(column.type) and column.type.tz:  # As UTC: needs no time zone database.
        naive = column.view(pa.timestamp(column.type.unit)).cast(pa.string())
        return pc.binary_join_element_wise(naive, "Z", "")
    if types.is_decimal(column.type):
        return _decimal_text(column)
    return column.cast(pa.string())


def _decimal_text(column: pa.Array) -> pa.Array:
    """In plain digits. Arrow's cast writes 1E-7, and pyarrow 10 has none."""
    kind, rows = column.type, len(column)
    if kind.scale < 0:
        return _decimal_text(column.cast(pa.decimal256(76, 0)))
    limbs = buffers.view(column.buffers()[1], np.uint32)
    width, valid = kind.byte_width // 4, validity(column)
    limbs = limbs[column.offset * width :][: rows * width].reshape(rows, width)
    longest = max(10 * width, kind.scale + 1) + 2
    offsets, text = np.zeros(rows + 1, np.int64), buffers.scratch(rows * longest, np.uint8)
    _write_decimals(limbs, valid, kind.scale, np.empty(width, np.int64), offsets, text)
    return buffers.binary_array(pa.large_string(), offsets, text, valid).cast(pa.string())


def is_present(values: pa.Array) -> np.ndarray:
    """False for null, NaN and the empty string, the three forms of a missing label."""
    if types.is_null(values.type):
        return np.zeros(len(values), bool)
    if is_text(values.type) or is_bytes(values.type):
        offsets, _ = buffers.binary_parts(values)
        return (offsets[1:] > offsets[:-1]) & validity(values)
    if types.is_floating(values.type):
        return ~np.isnan(values.to_numpy(zero_copy_only=False))
    return validity(values)


def has_any_value(batch: pa.RecordBatch, name: str) -> np.ndarray:
    """Marks the rows with a value that `is_present`, however many values a row holds."""
    if name not in batch.schema.names:
        return np.zeros(batch.num_rows, bool)
    lengths, values = list_parts(batch.column(name))
    rows = np.repeat(np.arange(batch.num_rows), lengths)
    return np.bincount(rows[is_present(values)], minlength=batch.num_rows) > 0


def take(batch: pa.RecordBatch, rows: np.ndarray) -> pa.RecordBatch:
    return batch.take(pa.array(rows)) if batch.num_columns else make_batch({}, len(rows))


def as_floats(column: pa.Array, fill: float = np.nan) -> np.ndarray:
    """Doubles, with `fill` for each null and NaN."""
    if column.null_count == len(column):
        return np.full(len(column), float(fill))
    if column.type.id not in WORD_TYPES:
        column = cast(column, pa.float64(), exact=False)
    words, floats = buffers.words_of(column), buffers.scratch(len(column), np.float64)
    numbers = words.view(np.float64) if column.type.id == _DOUBLE else words
    _convert(numbers, buffers.validity(column), float(fill), floats)
    return floats


def bucket_numbers(numbers: np.ndarray, boundaries: np.ndarray) -> np.ndarray:
    """How many boundaries are not above each number as a float32, or -1 for NaN."""
    if len(boundaries) > _FEW_BOUNDARIES:
        with np.errstate(over="ignore"):
            buckets = boundaries.searchsorted(numbers.astype(np.float32), "right")
        return np.where(np.isnan(numbers), -1, buckets)
    buckets = buffers.scratch(len(numbers), np.int64)
    _count_below(numbers, boundaries, buckets)
    return buckets


def wrapped(numbers: np.ndarray) -> pa.Array:
    """Contiguous int64 or float32. `pa.array` would load pandas, and hold the GIL for longer."""
    return pa.Array.from_buffers(_TYPES[numbers.dtype], len(numbers), [None, pa.py_buffer(numbers)])


@kernel
def _convert(numbers: np.ndarray, valid: np.ndarray, fill: float, floats: np.ndarray) -> None:
    for row in range(len(floats)):
        number = np.float64(numbers[row])
        floats[row] = number if valid[row] & (number == number) else fill


@kernel
def _count_below(numbers: np.ndarray, boundaries: np.ndarray, buckets: np.ndarray) -> None:
    for first in range(0, len(numbers), 1024):  # A tile stays in the cache for every boundary.
        tile, counts = numbers[first : first + 1024], buckets[first : first + 1024]
        for row in range(len(tile)):
            counts[row] = -1 if np.isnan(tile[row]) else 0
        for boundary in boundaries:
            for row in range(len(tile)):
                counts[row] += np.float32(tile[row]) >= boundary


@kernel
def _write_decimals(
    limbs: np.ndarray,
    valid: np.ndarray,
    scale: int,
    rest: np.ndarray,
    offsets: np.ndarray,
    text: np.ndarray,
) -> None:
    """Each row of `limbs` is an integer in two's complement, with its lowest 32 bits first."""
    at = 0
    for row in range(len(limbs)):
        if valid[row]:
            carry = negative = np.int64(limbs[row, -1] >> 31)
            used = 0
            for index in range(len(rest)):
                carry += np.int64(limbs[row, index]) ^ (0xFFFFFFFF * negative)
                rest[index], carry = carry & 0xFFFFFFFF, carry >> 32
                used = index + 1 if rest[index] else used
            digits = group = 0
            while used or group or digits <= scale:  # The digits are written last to first.
                if digits % 9 == 0:
                    for index in range(used - 1, -1, -1):
                        rest[index], group = divmod(group << 32 | rest[index], 10**9)
                    while used and not rest[used - 1]:
                        used -= 1
                if scale and digits == scale:
                    text[at], at = _POINT, at + 1
                tens = group * 0xCCCCCCCD >> 35  # Divides a number below 2**31 by ten.
                text[np.uint64(at)], group = _ZERO + group - 10 * tens, tens
                at, digits = at + 1, digits + 1
            if negative:
                text[at], at = _MINUS, at + 1
            for step in range((at - offsets[row]) // 2):
                left, right = np.uint64(offsets[row] + step), np.uint64(at - 1 - step)
                text[left], text[right] = text[right], text[left]
        offsets[row + 1] = at
