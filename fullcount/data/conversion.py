"""Converts a column to what a ColumnFormat describes, whatever kind of file it came from.

Each value is converted by itself, so that its neighbours cannot change it, unless it is a number
such as 1.234 that has two readings. A value that is not of its column's type is an *odd cell*: an
error or, if `is_lenient`, a missing value.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from fullcount.data import spellings
from fullcount.data.amounts import POINT_CURRENCIES, Amounts, is_currency
from fullcount.data.column_formats import (
    DECIMALS,
    EITHER_ORDER,
    THOUSANDS,
    UNCLEAR,
    ColumnFormat,
    ColumnFormats,
    as_time,
    typed,
)
from fullcount.data.shapes import with_plain_digits
from fullcount.data.times import Times
from fullcount.engine.kernels import buffers, numbers
from fullcount.engine.kernels.columns import (
    MAX_EXACT_FLOAT,
    cast,
    count_true,
    is_bytes,
    is_list,
    is_text,
    list_parts,
    make_batch,
    named_columns,
    shortest_doubles,
    value_type,
)
from fullcount.errors import InputError, quote

_NUMBERS, _TIMES = ("int", "float", "bool"), ("date", "time")
# For each type, the others that it can be made from, besides text.
_MADE_FROM = {
    **dict.fromkeys(_NUMBERS, _NUMBERS),
    **dict.fromkeys(_TIMES, _TIMES),
    "clock": ("clock",),
    "duration": ("duration", "int", "float"),  # A number counts its unit, as for TensorFlow.
}
_NOUNS = {"int": "a whole number", "float": "a number", "bool": "true or false"}


class ConversionError(InputError):
    """A value that is not of its column's type."""

    column = ""


class _FractionError(ConversionError):
    pass


def converted(
    batch: pa.RecordBatch, formats: ColumnFormats, is_lenient: bool = False
) -> pa.RecordBatch:
    """Columns without a format stay as they are."""
    if not formats:
        return batch
    columns = named_columns(batch)
    for name in formats.keys() & columns.keys():
        columns[name] = read_as(columns[name], formats[name], name, is_lenient)
    return make_batch(columns, batch.num_rows)


def read_as(
    column: pa.Array, column_format: ColumnFormat, name: str, is_lenient: bool = False
) -> pa.Array:
    if is_list(column.type):
        lengths, values = list_parts(column)
        values = read_as(values, column_format, name, is_lenient)
        if column_format.fills_gaps and values.null_count:
            values = values.fill_null(np.nan if column_format.type == "float" else "")
        return buffers.list_array(buffers.offsets_of(lengths), values, buffers.validity(column))
    if column.null_count == len(column):
        return pa.nulls(len(column), column_format.arrow_type)
    is_number = column_format.type in ("int", "float")
    if is_number and column.type == column_format.arrow_type and not column_format.nulls:
        return column
    if column_format.type in _TIMES and column.type == column_format.arrow_type:
        return column
    is_decimal = column_format.scale and types.is_decimal(column.type)
    if column_format.keeps_float32 and (column.type == pa.float32() or is_decimal):
        return _without_numbers(column, column_format.nulls) if column_format.nulls else column
    try:
        if column_format.type == "string":
            return _as_string(column, column_format, is_lenient)
        if column_format.type in _TIMES:
            instants = _as_times(column, column_format, is_lenient).instants
            return _as_type(instants, column_format)
        if _is_textual(column):
            column = _parsed(_cells(column, column_format), column_format, is_lenient)
        elif column_format.nulls and ColumnFormat().typed_as(column.type).type in ("int", "float"):
            column = _without_numbers(column, column_format.nulls)
        return _as_type(column, column_format)
    except _FractionError as error:
        if column_format.allows_fractions:
            floats = read_as(column, replace(column_format, type="float"), name, is_lenient)
            if pc.max(pc.abs(floats)).as_py() < MAX_EXACT_FLOAT:  # Or long codes would merge.
                return floats
        raise _naming_column(error, column_format, name) from None
    except (ConversionError, pa.ArrowException) as error:
        raise _naming_column(error, column_format, name) from None


def wall_clock(column: pa.Array, column_format: ColumnFormat, name: str) -> pa.Array:
    """What the clock showed at these times, in microseconds and without a zone."""
    if column.null_count == len(column):
        return pa.nulls(len(column), pa.timestamp("us"))
    column_format = as_time(column_format)
    try:
        clock = _as_times(column, column_format, is_lenient=False).clock
        return _as_type(clock, ColumnFormat("time", "us"))
    except (ConversionError, pa.ArrowException) as error:
        raise _naming_column(error, column_format, name) from None


def odd_rows(column: pa.Array, column_format: ColumnFormat, name: str) -> np.ndarray:
    """Marks the odd cells. A number or date that could be read in two ways is not one."""
    is_odd = np.zeros(len(column), bool)
    if is_text(column.type) and typed(column_format).type not in ("string", "bool"):
        is_odd = _is_unparsed(column, column_format)
    if column_format.type == "int" and not (column_format.allows_fractions or is_list(column.type)):
        floats = read_as(column, replace(column_format, type="float"), name, is_lenient=True)
        is_odd |= _is_fraction(floats).to_numpy(zero_copy_only=False)
    return is_odd


def _is_unparsed(text: pa.Array, column_format: ColumnFormat) -> np.ndarray:
    cells, meaning = _cells(text, column_format), typed(column_format).type
    if meaning in _TIMES:
        values = pc.coalesce(*(spellings.parse_times(cells, o).clock for o in ("dmy", "mdy")))
    else:
        kind = "float" if meaning == "int" else meaning
        values = _parsed(cells, replace(column_format, type=kind, decimal="."), is_lenient=True)
    return buffers.validity(cells) & ~buffers.validity(values)


def single_values(column: pa.Array, name: str) -> pa.Array:
    """A column that holds one value a row, which tf.Example stores as a list."""
    try:
        return cast(column, value_type(column.type))
    except pa.ArrowInvalid:
        raise InputError(
            f"column {quote(name)} holds several values in a row, where one is expected. Correct "
            "the row, or the column's shape in the schema."
        ) from None


def without_words(text: pa.Array, words: Sequence[str]) -> pa.Array:
    """The text with a null for each of `words`."""
    if not words:
        return text
    is_null = pc.is_in(text, value_set=pa.array(words, text.type))
    return pc.if_else(is_null, pa.scalar(None, text.type), text) if count_true(is_null) else text


def _naming_column(error: Exception, column_format: ColumnFormat, name: str) -> ConversionError:
    is_ours = isinstance(error, ConversionError)
    cause = error if is_ours else f"{str(error)[:120]}. Correct the value."
    target = column_format.meaning or column_format.type
    failure = ConversionError(f"column {quote(name)} cannot be read as {target}: {cause}")
    failure.column = name
    return failure


def _is_textual(column: pa.Array) -> bool:
    return is_text(column.type) or is_bytes(column.type)


def _cells(column: pa.Array, column_format: ColumnFormat) -> pa.Array:
    """Text that is ready to parse, with a null for each word that means missing."""
    nulls = numbers.DEFAULT_NULLS if column_format.nulls is None else column_format.nulls
    text = without_words(column.cast(pa.string()), nulls)
    return without_words(with_plain_digits(text), ["", *nulls])


def _as_string(column: pa.Array, column_format: ColumnFormat, is_lenient: bool) -> pa.Array:
    meaning, spelling = column_format.meaning, str(column_format.spelling)
    nulls = column_format.nulls or ()
    if meaning is None:
        return without_words(column if _is_textual(column) else _as_code(column), nulls)
    if column_format.date_order == EITHER_ORDER:
        return _of_unknown_order(column, column_format)
    text = without_words(column.cast(pa.string()), nulls) if _is_textual(column) else None
    if text is not None and not (column_format.respells or is_lenient):
        return text
    source = column if text is None else with_plain_digits(text)
    if meaning == "time":
        times = _typed_times(column) if text is None else _parse_times(source, column_format, "us")
        spelled = spellings.spell_times(
            times.in_zone(column_format.zone, column_format.home_zone), spelling
        )
    elif text is None:
        spelled = spellings.spell(_as_type(column, ColumnFormat(meaning, "us")), meaning, spelling)
    else:
        spelled = spellings.spell(spellings.parse(source, meaning), meaning, spelling)
    if text is None:
        return spelled
    if is_lenient and meaning != "bool":
        return spelled if column_format.respells else pc.if_else(spelled.is_valid(), text, None)
    if spelled.null_count > text.null_count and meaning != "bool":  # As a spreadsheet's day count.
        is_number = pc.match_substring_regex(text, r"^\d+([.,]\d+)?$").fill_null(False)
        _refuse_any(text, is_number.to_numpy(zero_copy_only=False), ColumnFormat(meaning))
    # Other text stays, as a value that training did not see.
    return pc.coalesce(spelled, text) if column_format.respells else text


def _as_code(column: pa.Array) -> pa.Array:
    """A long code that became a float keeps its digits, where Arrow writes an exponent."""
    text = cast(column, pa.string())
    if not types.is_float64(column.type):
        return text
    is_whole = pc.and_(
        pc.equal(pc.floor(column), column), pc.less(pc.abs(column), float(MAX_EXACT_FLOAT))
    )
    return pc.coalesce(pc.if_else(is_whole, column, None).cast(pa.int64()).cast(pa.string()), text)


def _of_unknown_order(column: pa.Array, column_format: ColumnFormat) -> pa.Array:
    text = without_words(cast(column, pa.string()), column_format.nulls or ())
    if spellings.parse_times(text, None).clock.null_count < len(text):
        raise ConversionError(
            "training's dates did not show whether the day or the month comes first, so no other "
            "spelling can be matched to them. Set `date_order` and train again."
        )
    return text


def _without_numbers(column: pa.Array, nulls: Sequence[str]) -> pa.Array:
    """A null value such as -999 means missing also where it is stored as a number."""
    null_numbers = []
    for spelling in nulls:
        with suppress(ValueError):
            null_numbers.append(float(spelling))
    values = cast(column, pa.float64(), exact=False)
    is_null = pc.is_in(values, pa.array(null_numbers, pa.float64()))
    return column.take(pa.array(np.arange(len(column)), mask=is_null.to_numpy(False)))


def _parsed(text: pa.Array, column_format: ColumnFormat, is_lenient: bool) -> pa.Array:
    meaning = column_format.type
    if meaning in ("int", "float") or (meaning == "duration" and _are_counts(text)):
        return _parse_numbers(text, column_format, is_lenient)
    values = spellings.parse(text, meaning, "ns" if column_format.unit == "ns" else "us")
    if not is_lenient:
        _refuse_any(text, buffers.validity(text) & ~buffers.validity(values), column_format)
    return values


def _are_counts(text: pa.Array) -> bool:
    return pc.all(pc.match_substring_regex(text, r"^-?\d+$")).as_py() is not False


def _as_times(column: pa.Array, column_format: ColumnFormat, is_lenient: bool) -> Times:
    if not _is_textual(column):
        return _typed_times(column).in_zone(column_format.zone, column_format.home_zone)
    text, unit = _cells(column, column_format), "ns" if column_format.unit == "ns" else "us"
    if is_lenient and column_format.date_order:
        times = spellings.parse_times(
            text, column_format.date_order, unit, column_format.first_year
        )
    else:
        times = _parse_times(text, column_format, unit)
    if not is_lenient:
        _refuse_any(text, buffers.validity(text) & ~buffers.validity(times.clock), column_format)
    return times.in_zone(column_format.zone, column_format.home_zone)


def _typed_times(column: pa.Array) -> Times:
    _require_source(column, ColumnFormat("time"))
    return Times.of(column)


def _parse_times(text: pa.Array, column_format: ColumnFormat, unit: str) -> Times:
    """Without a date order, a date is read in the only order that it can have."""
    parse = partial(spellings.parse_times, unit=unit, first_year=column_format.first_year)
    times = parse(text, order := column_format.date_order)
    if times.clock.null_count == text.null_count:
        return times
    rest = pc.if_else(times.clock.is_null(), text, None)
    days_first, months_first = parse(rest, "dmy"), parse(rest, "mdy")
    either = pc.coalesce(days_first.clock, months_first.clock)
    if order and either.null_count < len(either):
        example = quote(text.filter(either.is_valid())[0].as_py())
        raise ConversionError(
            f"{example} is no date in the order {order}. Correct it, or set `date_order`."
        )
    if len(unclear := text.filter(pc.not_equal(days_first.clock, months_first.clock))):
        raise ConversionError(
            f"in {quote(unclear[0].as_py())} the day or the month may come first. Set "
            "`date_order` to dmy or mdy."
        )
    offsets = np.maximum.reduce([times.offsets, days_first.offsets, months_first.offsets])
    return Times(pc.coalesce(times.clock, either), offsets)


def fits_unit(unit: str, column_unit: str | None) -> bool:
    """A bare number is in its column's unit, and a column of bare numbers may be money."""
    return unit in ("", column_unit) or (not column_unit and is_currency(unit))


def _parse_numbers(text: pa.Array, column_format: ColumnFormat, is_lenient: bool) -> pa.Array:
    amounts = Amounts.of(text)
    mark = column_format.decimal
    if mark and not is_lenient:
        mark = _decimal_mark(text, amounts, column_format)
    flags, has_comma = amounts.flags(mark)
    is_in_unit = np.array([fits_unit(unit, column_format.amount_unit) for unit in amounts.units])
    is_odd = (flags & numbers.TEXT != 0) | ~is_in_unit[amounts.unit_numbers]
    if not is_lenient:
        _refuse_any(text, is_odd, column_format)
    valid = buffers.validity(text) & ~is_odd
    if column_format.type == "float":
        return amounts.digits(valid, has_comma).cast(pa.float64())
    is_whole = flags & numbers.FRACTION == 0  # These may be more exact than a double.
    whole = amounts.digits(valid & is_whole, has_comma).cast(pa.int64())
    if is_whole[valid].all():
        return whole
    others = amounts.digits(valid & ~is_whole, has_comma).cast(pa.float64())
    return pc.coalesce(whole, _as_type(others, ColumnFormat("int")))


def _decimal_mark(text: pa.Array, amounts: Amounts, column_format: ColumnFormat) -> str:
    """For numbers such as 1.234. Training or the other values must tell, and must not disagree."""
    mark, other_mark = (",", ".") if column_format.decimal == "," else (".", ",")
    flags = {".": amounts.with_dot, ",": amounts.with_comma}
    fits_own, fits_other = (flags[under] & numbers.TEXT == 0 for under in (mark, other_mark))
    if not (is_unclear := fits_own & fits_other & (flags["."] != flags[","])).any():
        return mark
    is_grouped, meaning = flags[mark] & numbers.GROUPED != 0, column_format.other_mark
    if mark == "." and any(unit.endswith(POINT_CURRENCIES) for unit in amounts.units):
        meaning = THOUSANDS
    shows_own, shows_other = (fits_own & ~fits_other).any(), (fits_other & ~fits_own).any()
    may_switch = meaning != THOUSANDS and is_grouped[is_unclear].all()
    if shows_other and not shows_own:
        if may_switch:
            return other_mark
    elif meaning == THOUSANDS or not is_grouped[is_unclear].any():
        return mark
    elif shows_own and not shows_other:
        if meaning == UNCLEAR or mark == "." or is_grouped[fits_own & ~fits_other].any():
            return mark
    elif meaning == DECIMALS and may_switch and other_mark == ".":
        return other_mark  # Programs write points in every country, but not commas.
    example = text[int(is_unclear.argmax())].as_py()
    raise ConversionError(
        f"{quote(example)} could have decimals or thousands. Give it as a number, or set `decimal`."
    )


def _refuse_any(text: pa.Array, is_odd: np.ndarray, column_format: ColumnFormat) -> None:
    if is_odd.any():
        remedy = "" if column_format.decimal else ", or set `decimal`"
        noun = _NOUNS.get(column_format.type, f"a {column_format.type}")
        if column_format.amount_unit:
            noun += f" in {quote(column_format.amount_unit)}"
        raise ConversionError(
            f"{quote(text[int(is_odd.argmax())].as_py())} is not {noun}. If it marks a missing "
            f"value, add it to `null_values`{remedy}."
        )


def _require_source(column: pa.Array, column_format: ColumnFormat) -> str:
    source = ColumnFormat().typed_as(column.type).type
    if source not in _MADE_FROM[column_format.type]:
        raise ConversionError(f"it holds {column.type}. Export it as it was in training.")
    return source


def _is_fraction(numbers: pa.Array) -> pa.Array:
    return pc.less(pc.floor(numbers), numbers).fill_null(False)


def _as_type(column: pa.Array, column_format: ColumnFormat) -> pa.Array:
    kind, source = column_format.arrow_type, _require_source(column, column_format)
    if source == "float" and column_format.type != "float":
        column = cast(column, pa.float64())
        column = pc.if_else(pc.is_nan(column), None, column)
        if column_format.type == "int" and len(odd := column.filter(_is_fraction(column))):
            raise _FractionError(
                f"{odd[0]} is not a whole number. Round it, or train with the column as a float "
                "in `types`."
            )
    if source in ("int", "float") and column_format.type in ("bool", "duration"):
        column = cast(column, pa.int64())
        others = column.filter(pc.not_equal(column, pc.bit_wise_and(column, 1)))
        if column_format.type == "bool" and len(others):
            raise ConversionError(f"{others[0]} is neither 0 nor 1. Correct it.")
    if types.is_temporal(column.type):
        return column.cast(options=pc.CastOptions(kind, allow_time_truncate=True))
    return cast(shortest_doubles(column), kind, exact=column_format.type != "float")
