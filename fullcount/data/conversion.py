"""Converts a column to what a ColumnFormat describes, whatever kind of file it came from.

Each value is converted by itself, so that its neighbours cannot change it.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from fullcount.data import spellings
from fullcount.data.column_formats import EITHER_ORDER, ColumnFormat, ColumnFormats
from fullcount.engine.kernels import buffers, numbers
from fullcount.engine.kernels.columns import (
    cast,
    is_bytes,
    is_list,
    is_text,
    list_parts,
    make_batch,
    named_columns,
    value_type,
)
from fullcount.engine.kernels.compiler import kernel
from fullcount.errors import InputError, quote

_NUMBERS = ("int", "float", "bool")
# For each type, the others that it can be made from, besides text.
_MADE_FROM = {
    **dict.fromkeys(_NUMBERS, _NUMBERS),
    **dict.fromkeys(("date", "time"), ("date", "time")),
    "clock": ("clock",),
    "duration": ("duration", "int", "float"),  # A number counts its unit, as for TensorFlow.
}
_NOUNS = {"int": "a whole number", "float": "a number", "bool": "true or false"}


class ConversionError(InputError):
    """A value that is not of its column's type."""

    column = ""


def converted(batch: pa.RecordBatch, formats: ColumnFormats) -> pa.RecordBatch:
    """Columns without a format stay as they are."""
    if not formats:
        return batch
    columns = named_columns(batch)
    columns |= {
        n: read_as(columns[n], column_format, n)
        for n, column_format in formats.items()
        if n in columns
    }
    return make_batch(columns, batch.num_rows)


def read_as(column: pa.Array, column_format: ColumnFormat, name: str) -> pa.Array:
    if is_list(column.type):
        lengths, values = list_parts(column)
        values = read_as(values, column_format, name)
        if column_format.fills_gaps and values.null_count:
            values = values.fill_null(np.nan if column_format.type == "float" else "")
        return buffers.list_array(buffers.offsets_of(lengths), values, buffers.validity(column))
    if column.null_count == len(column):
        return pa.nulls(len(column), column_format.arrow_type)
    if (
        column_format.type in ("int", "float")
        and column.type == column_format.arrow_type
        and not column_format.nulls
    ):
        return column
    try:
        if column_format.type == "string":
            return _as_string(column, column_format)
        if is_text(column.type) or is_bytes(column.type):
            column = _parsed(column.cast(pa.string()), column_format)
        elif column_format.nulls and ColumnFormat().typed_as(column.type).type in ("int", "float"):
            column = _without_numbers(column, column_format.nulls)
        return _as_type(column, column_format)
    except (ConversionError, pa.ArrowException) as error:
        cause = (
            error
            if isinstance(error, ConversionError)
            else f"{str(error)[:120]}. Correct the value."
        )
        target = column_format.meaning or column_format.type
        failure = ConversionError(f"column {quote(name)} cannot be read as {target}: {cause}")
        failure.column = name
        raise failure from None


def single_values(column: pa.Array, name: str) -> pa.Array:
    """A column that holds one value a row, which tf.Example stores as a list."""
    try:
        return cast(column, value_type(column.type))
    except pa.ArrowInvalid:
        raise InputError(
            f"column {quote(name)} holds several values in a row, where one is expected. Correct "
            "the row, or the column's shape in the schema."
        ) from None


def _as_string(column: pa.Array, column_format: ColumnFormat) -> pa.Array:
    meaning, spelling = column_format.meaning, str(column_format.spelling)
    is_typed = not (is_text(column.type) or is_bytes(column.type))
    if meaning is None or (not is_typed and not column_format.respells):
        return _without(
            cast(column, pa.string()) if is_typed else column, column_format.nulls or ()
        )
    if column_format.date_order == EITHER_ORDER:
        return _of_unknown_order(column, column_format)
    if is_typed:
        return spellings.spell(_as_type(column, ColumnFormat(meaning, "us")), meaning, spelling)
    text = _without(column.cast(pa.string()), column_format.nulls or ())
    # Other text stays, as a value that training did not see.
    values = _parse_values(pc.ascii_trim(text, " "), meaning, column_format.date_order, "us")
    if values.null_count > text.null_count and meaning != "bool":  # As a spreadsheet's day count.
        is_number = pc.match_substring_regex(text, r"^\d+([.,]\d+)?$").fill_null(False)
        _refuse_any(text, is_number.to_numpy(zero_copy_only=False), ColumnFormat(meaning))
    return pc.coalesce(spellings.spell(values, meaning, spelling), text)


def _of_unknown_order(column: pa.Array, column_format: ColumnFormat) -> pa.Array:
    text = _without(cast(column, pa.string()), column_format.nulls or ())
    if spellings.parse(text, "time", None).null_count < len(text):
        raise ConversionError(
            "training's dates did not show whether the day or the month comes first, so no other "
            "spelling can be matched to them. Set `date_order` and train again."
        )
    return text


def _without(text: pa.Array, nulls: Sequence[str]) -> pa.Array:
    if not nulls:
        return text
    is_null = pc.is_in(text, value_set=pa.array(nulls, text.type))
    return pc.if_else(is_null, pa.scalar(None, text.type), text)


def _without_numbers(column: pa.Array, nulls: Sequence[str]) -> pa.Array:
    """A null value such as -999 means missing also where it is stored as a number."""
    null_numbers = []
    for spelling in nulls:
        with suppress(ValueError):
            null_numbers.append(float(spelling))
    is_null = pc.is_in(
        cast(column, pa.float64(), exact=False), pa.array(null_numbers, pa.float64())
    )
    return column.take(pa.array(np.arange(len(column)), mask=is_null.to_numpy(False)))


def _parsed(text: pa.Array, column_format: ColumnFormat) -> pa.Array:
    nulls = numbers.DEFAULT_NULLS if column_format.nulls is None else column_format.nulls
    text = _without(pc.ascii_trim(text, " "), ["", *nulls])
    meaning = "time" if column_format.type == "date" else column_format.type
    if meaning in ("int", "float") or (meaning == "duration" and _are_counts(text)):
        return _parse_numbers(text, column_format)
    unit = "ns" if column_format.unit == "ns" else "us"
    values = _parse_values(text, meaning, column_format.date_order, unit)
    _refuse_any(text, buffers.validity(text) & ~buffers.validity(values), column_format)
    return values


def _are_counts(text: pa.Array) -> bool:
    return pc.all(pc.match_substring_regex(text, r"^-?\d+$")).as_py() is not False


def _parse_values(text: pa.Array, meaning: str, order: str | None, unit: str) -> pa.Array:
    values = spellings.parse(text, meaning, order, unit)
    if meaning != "time" or values.null_count == text.null_count:
        return values
    rest = pc.if_else(values.is_null(), text, None)
    days_first, months_first = (spellings.parse(rest, meaning, o, unit) for o in ("dmy", "mdy"))
    either = pc.coalesce(days_first, months_first)
    if order and either.null_count < len(either):
        example = quote(text.filter(either.is_valid())[0].as_py())
        raise ConversionError(
            f"{example} is no date in the order {order}. Correct it, or set `date_order`."
        )
    if len(unclear := text.filter(pc.not_equal(days_first, months_first))):
        raise ConversionError(
            f"in {quote(unclear[0].as_py())} the day or the month may come first. Set "
            "`date_order` to dmy or mdy."
        )
    return pc.coalesce(values, either)


def _parse_numbers(text: pa.Array, column_format: ColumnFormat) -> pa.Array:
    offsets, data = buffers.binary_parts(text)
    valid, mark = buffers.validity(text).copy(), ord(column_format.decimal or "\0")
    flags, bounds = np.zeros(len(text), np.int64), np.zeros(len(text) + 1, np.int64)
    digits = np.empty(offsets[-1] - offsets[0], np.uint8)
    _normalize_all(data, offsets, valid, mark, flags, digits, bounds)
    _refuse_any(text, flags & numbers.TEXT != 0, column_format)

    def among(rows: np.ndarray, kind: pa.DataType) -> pa.Array:
        return buffers.binary_array(pa.large_string(), bounds, digits, rows).cast(kind)

    if column_format.type == "float":
        return among(valid, pa.float64())
    is_whole = flags & numbers.FRACTION == 0  # These may be more exact than a double.
    others = _as_type(among(valid & ~is_whole, pa.float64()), ColumnFormat("int"))
    return pc.coalesce(among(valid & is_whole, pa.int64()), others)


@kernel
def _normalize_all(
    data: np.ndarray,
    offsets: np.ndarray,
    valid: np.ndarray,
    mark: int,
    flags: np.ndarray,
    digits: np.ndarray,
    bounds: np.ndarray,
) -> None:
    """Reads each cell with `mark`, or with the other decimal mark if only that one fits."""
    for row in range(len(valid)):
        start, end, bounds[row + 1] = offsets[row], offsets[row + 1], bounds[row]
        if not valid[row]:
            continue
        chosen = mark or numbers.DOT
        flags[row] = numbers.classify(data, start, end, chosen)
        if flags[row] & numbers.TEXT or not mark:
            other = numbers.DOT + numbers.COMMA - chosen
            others = numbers.classify(data, start, end, other)
            if flags[row] & numbers.TEXT:
                chosen, flags[row] = other, others
            elif (flags[row] | others) & numbers.GROUPED and not others & numbers.TEXT:
                flags[row] = numbers.TEXT
        if not flags[row] & numbers.TEXT:
            bounds[row + 1] = numbers.normalize(data, start, end, chosen, digits, bounds[row])


def _refuse_any(text: pa.Array, unfit: np.ndarray, column_format: ColumnFormat) -> None:
    if unfit.any():
        remedy = "" if column_format.decimal else ", or set `decimal`"
        noun = _NOUNS.get(column_format.type, f"a {column_format.type}")
        raise ConversionError(
            f"{quote(text[int(unfit.argmax())].as_py())} is not {noun}. If it marks a missing "
            f"value, add it to `null_values`{remedy}."
        )


def _as_type(column: pa.Array, column_format: ColumnFormat) -> pa.Array:
    kind, source = column_format.arrow_type, ColumnFormat().typed_as(column.type).type
    if source not in _MADE_FROM[column_format.type]:
        raise ConversionError(f"it holds {column.type}. Export it as it was in training.")
    if source == "float" and column_format.type != "float":
        column = cast(column, pa.float64())
        column = pc.if_else(pc.is_nan(column), None, column)
    if source in ("int", "float") and column_format.type in ("bool", "duration"):
        column = cast(column, pa.int64())
        if column_format.type == "bool" and len(
            other := column.filter(pc.not_equal(column, pc.bit_wise_and(column, 1)))
        ):
            raise ConversionError(f"{other[0]} is neither 0 nor 1. Correct it.")
    if types.is_timestamp(column.type):
        column = column.view(pa.timestamp(column.type.unit))  # The instant, as UTC.
    if types.is_temporal(column.type):
        return column.cast(options=pc.CastOptions(kind, allow_time_truncate=True))
    return cast(column, kind, exact=column_format.type != "float")
