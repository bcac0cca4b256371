"""How each column was read in training. A model keeps these, so that scoring guesses nothing.

A format starts from the column's Arrow type, and is completed from what all its values show.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from fullcount.data import spellings
from fullcount.data.spellings import STANDARD
from fullcount.engine.kernels import buffers
from fullcount.engine.kernels.columns import (
    cast,
    is_bytes,
    is_list,
    is_text,
    is_whole_decimal,
    list_parts,
    named_columns,
    unit_of,
    value_type,
)
from fullcount.engine.kernels.compiler import kernel
from fullcount.engine.kernels.numbers import DEFAULT_NULLS
from fullcount.errors import InputError, listing, notify, quote
from fullcount.read_options import ReadOptions

# The date order of a column in which no day is beyond 12.
EITHER_ORDER = "either"
_ZONE = re.compile(r"(Z|UTC|[-+]\d\d:?(\d\d)?)$")
_PLAIN_TYPES = {"int": pa.int64(), "float": pa.float64(), "bool": pa.bool_(), "date": pa.date32()}

# What pandas calls an index without a name, when it stores one.
UNNAMED_INDEX = re.compile(r"__index_level_\d+__")
_NO_VALUE = ("", *DEFAULT_NULLS)
_LF, _CR = b"\n\r"
_LONGEST_TIME = 64


@dataclass(frozen=True)
class ColumnFormat:
    """How to read one column. The fields' names are part of a stored model.

    Attributes:
        type: "int", "float", "string", "bool", "date", "time", "clock" (of day) or "duration".
        unit, is_utc: Of a time, clock or duration.
        decimal: The mark of numbers written as text. None if training's files differed.
        nulls: The words that mean missing. None is the default ones, or for a string no word.
        meaning: For a string whose values all parse as a "bool", "time", "clock" or "duration".
        spelling: The pattern in which the model sees such a value, such as "%Y-%m-%d".
        respells: False if training mixed several patterns, and the model saw each as written.
        width: How many values every list holds, if all hold the same number.
        has_gaps: Some lists hold nulls.
        fills_gaps: Those nulls become NaN or empty text, so that later values keep their places.
        is_huge: Some integers are beyond int64.
        is_index: It holds a data frame's row labels.
    """

    type: str = "string"
    unit: str | None = None
    is_utc: bool = False
    decimal: str | None = "."
    nulls: Sequence[str] | None = None
    date_order: str | None = None
    meaning: str | None = None
    spelling: str | None = None
    respells: bool = True
    width: int | None = None
    has_gaps: bool = False
    fills_gaps: bool = False
    has_line_breaks: bool = False
    is_huge: bool = False
    is_index: bool = False

    @property
    def arrow_type(self) -> pa.DataType:
        if self.type == "time":
            return pa.timestamp(self.unit, "UTC" if self.is_utc else None)
        if self.type == "clock":
            return (pa.time32 if self.unit in ("s", "ms") else pa.time64)(self.unit)
        if self.type == "duration":
            return pa.duration(self.unit)
        return _PLAIN_TYPES.get(self.type, pa.string())

    def typed_as(self, column_type: pa.DataType) -> "ColumnFormat":
        kind = value_type(column_type)
        names = {
            "int": types.is_integer(kind) or is_whole_decimal(kind),
            "float": types.is_floating(kind) or types.is_decimal(kind),
            "bool": types.is_boolean(kind),
            "date": types.is_date(kind),
            "time": types.is_timestamp(kind),
            "clock": types.is_time(kind),
            "duration": types.is_duration(kind),
        }
        name = next((name for name, fits in names.items() if fits), "string")
        return replace(self, type=name, unit=unit_of(kind), is_utc=bool(getattr(kind, "tz", None)))


ColumnFormats = Mapping[str, ColumnFormat]
# What a name in the `types` setting asks for.
DECLARED = {name: ColumnFormat(name) for name in ("int", "float", "string", "bool", "date")} | {
    "time": ColumnFormat("time", "us", is_utc=True),
    "duration": ColumnFormat("duration", "us"),
}


def declared_formats(options: ReadOptions) -> dict[str, ColumnFormat]:
    """For the columns in `types` that the readers deliver as text, or as they are stored."""
    return {
        name: replace(DECLARED[kind], nulls=options.null_values, date_order=options.date_order)
        for name, kind in options.types.items()
        if kind not in ("int", "float", "string") and name not in options.exclude
    }


def typed(column_format: ColumnFormat) -> ColumnFormat:
    """The format of the column's parsed values. It is the same whether or not they were text."""
    if column_format.meaning and column_format.date_order != EITHER_ORDER:
        spelling = str(column_format.spelling)
        is_date = column_format.meaning == "time" and "%M" not in spelling
        return ColumnFormat(
            "date" if is_date else column_format.meaning,
            "us",
            is_utc=column_format.meaning == "time" and bool(_ZONE.search(spelling)),
            nulls=[*DEFAULT_NULLS, *(column_format.nulls or ())],
            date_order=column_format.date_order,
        )
    kind = "float" if column_format.is_huge else column_format.type
    return ColumnFormat(kind, column_format.unit and "us", column_format.is_utc)


def as_time(column_format: ColumnFormat, date_order: str | None = None) -> ColumnFormat:
    """For a column that a setting calls a time. Text that is no time is then an error."""
    if typed(column_format).type in ("date", "time"):
        return replace(typed(column_format), type="time", unit="us")
    return ColumnFormat("time", "us", nulls=column_format.nulls, date_order=date_order)


def stored_form(formats: ColumnFormats) -> dict[str, Any]:
    """Plain data: each column's type, and whatever else is not the default."""
    usual = {field.name: field.default for field in fields(ColumnFormat) if field.name != "type"}
    return {
        name: {
            key: v
            for key, v in asdict(column_format).items()
            if key not in usual or v != usual[key]
        }
        for name, column_format in formats.items()
    }


def from_stored(stored: Mapping[str, Any] | None) -> ColumnFormats | None:
    return (
        None
        if stored is None
        else {name: ColumnFormat(**column_format) for name, column_format in stored.items()}
    )


def common_formats(spans: Sequence[ColumnFormats]) -> dict[str, ColumnFormat]:
    """The latest span's formats, widened to fit what the other spans hold."""
    common = {name: other for span in spans for name, other in span.items()}
    for name, latest in common.items():
        same_column = [span[name] for span in spans if name in span]
        flags = ("has_gaps", "has_line_breaks", "is_huge")
        changes: Any = {flag: any(getattr(other, flag) for other in same_column) for flag in flags}
        if any(other.width != latest.width for other in same_column):
            changes["width"] = None
        if any(
            (other.meaning, other.date_order) != (latest.meaning, latest.date_order)
            for other in same_column
        ):
            changes |= dict.fromkeys(("meaning", "date_order", "spelling"))
        elif any(other.spelling != latest.spelling or not other.respells for other in same_column):
            changes |= {"respells": False, "spelling": STANDARD.get(str(latest.meaning))}
        common[name] = replace(latest, **changes)
    return common


def for_tensors(formats: ColumnFormats) -> dict[str, ColumnFormat]:
    """Lists of one length keep each value in its place, so their nulls need a value to stand in."""

    def filled(column_format: ColumnFormat) -> ColumnFormat:
        if not (
            column_format.width
            and column_format.has_gaps
            and column_format.type in ("int", "bool", "float", "string")
        ):
            return column_format
        return replace(
            column_format,
            type="string" if column_format.type == "string" else "float",
            fills_gaps=True,
        )

    return {name: filled(column_format) for name, column_format in formats.items()}


def differing(target: ColumnFormats, source: ColumnFormats) -> dict[str, ColumnFormat]:
    """The formats in `target` that would change a value which was read with `source`."""

    def form(column_format: ColumnFormat, has_gaps: bool) -> tuple[Any, ...]:
        return (
            column_format.arrow_type,
            column_format.respells and column_format.spelling,
            has_gaps and column_format.fills_gaps,
        )

    return {
        name: target[name]
        for name, column_format in source.items()
        if form(target[name], column_format.has_gaps) != form(column_format, column_format.has_gaps)
    }


def unused_indexes(formats: ColumnFormats, named: Collection[str | None]) -> list[str]:
    """The data frame indexes that no setting has `named`. They are not used as features."""
    if unused := [
        name
        for name, column_format in formats.items()
        if column_format.is_index and name not in named
    ]:
        notify(
            f"{listing(unused)} is a data frame's index, and so not a feature. To use it, give it "
            "a type in `types`."
        )
    return unused


# What a text column could mean. Each key is a meaning with a date order or a pair of words, and
# has the patterns that write every value back as it was.
_Senses = Mapping[tuple[str, str | None], list[str]]


@dataclass
class Observed:
    """What one column's values have shown. `senses` is None until it has had a value."""

    senses: _Senses | None = None
    lengths: frozenset[int] = frozenset()
    has_gaps: bool = False
    has_line_breaks: bool = False
    is_huge: bool = False

    def add(self, column: pa.Array) -> None:
        values = column
        if is_list(column.type):
            lengths, values = list_parts(column)
            if len(lengths := lengths[lengths > 0]):
                self.lengths |= {int(lengths.min()), int(lengths.max())}
            self.has_gaps |= values.null_count > 0
        if values.null_count == len(values):
            return
        if is_text(values.type) or is_bytes(values.type):
            offsets, data = buffers.binary_parts(values)
            self.has_line_breaks |= _has_line_break(data[offsets[0] : offsets[-1]])
            if self.senses != {}:
                self.senses = _shared(self.senses, _senses_of(values))
        elif values.type == pa.uint64() or is_whole_decimal(values.type):
            bounds = pc.min_max(values).as_py()
            self.is_huge |= not -(2**63) <= bounds["min"] <= bounds["max"] < 2**63

    def merge(self, other: "Observed") -> None:
        self.senses = _shared(self.senses, other.senses)
        self.lengths |= other.lengths
        self.has_gaps |= other.has_gaps
        self.has_line_breaks |= other.has_line_breaks
        self.is_huge |= other.is_huge


def observe(observed: dict[str, Observed], batch: pa.RecordBatch) -> None:
    for name, column in named_columns(batch).items():
        observed.setdefault(name, Observed()).add(column)


def complete_formats(
    schema: pa.Schema,
    known: ColumnFormats,
    parts: Iterable[Mapping[str, Observed]],
    options: ReadOptions,
) -> dict[str, ColumnFormat]:
    """Completes the formats `known` to the reader with each column's type and observed values."""
    observed = {name: Observed() for name in schema.names}
    for part in parts:
        for name in part.keys() & observed.keys():
            observed[name].merge(part[name])
    formats = {}
    for name, kind in zip(schema.names, schema.types, strict=True):
        seen, column_format = observed[name], known.get(name, ColumnFormat()).typed_as(kind)
        is_open = column_format.type == "string" and name not in options.types
        formats[name] = replace(
            column_format,
            **_chosen_format(name, seen.senses or {}, options.date_order) if is_open else {},
            width=min(seen.lengths) if is_list(kind) and len(seen.lengths) == 1 else None,
            has_gaps=seen.has_gaps,
            has_line_breaks=seen.has_line_breaks,
            is_huge=seen.is_huge,
        )
    if unclear := [
        name for name, column_format in formats.items() if column_format.date_order == EITHER_ORDER
    ]:
        notify(
            f"In {listing(unclear)} the day or the month may come first, so the dates are matched "
            "only as they are written. Set `date_order` to dmy or mdy."
        )
    return formats


def _chosen_format(name: str, senses: _Senses, order: str | None) -> dict[str, Any]:
    if not senses:
        return {}
    meaning, orders = next(iter(senses))[0], [sense_order for _, sense_order in senses]
    if order and meaning == "time" and order not in orders:
        raise InputError(
            f"Column {quote(name)} holds dates that cannot be in the order {order}. Correct "
            "`date_order`, or make the column a string in `types`."
        )
    if order not in orders:
        order = None if None in orders else orders[0] if len(orders) == 1 else EITHER_ORDER
    fitting = senses.get((meaning, order), [])
    return {
        "meaning": meaning,
        "date_order": order if meaning == "time" else None,
        "spelling": fitting[0] if fitting else spellings.STANDARD[meaning],
        "respells": bool(fitting) or order == EITHER_ORDER,
    }


def _shared(first: _Senses | None, second: _Senses | None) -> _Senses | None:
    if first is None or second is None:
        return second if first is None else first
    return {
        key: [s for s in patterns if s in second[key]]
        for key, patterns in first.items()
        if key in second
    }


def _senses_of(values: pa.Array) -> _Senses | None:
    """Most text is ruled out by its first value."""
    first = values[int(buffers.validity(values).argmax())].as_py()[:_LONGEST_TIME]
    first = first.decode(errors="replace") if isinstance(first, bytes) else first
    if first not in ("", *DEFAULT_NULLS) and spellings.meaning_of(first) is None:
        return {}
    try:
        text = cast(values, pa.string()).unique().drop_null()
    except pa.ArrowInvalid:
        return {}
    if not len(text := text.filter(pc.invert(pc.is_in(text, pa.array(_NO_VALUE))))):
        return None
    example, senses = text[0].as_py(), dict[tuple[str, str | None], list[str]]()
    if (meaning := spellings.meaning_of(example)) is None:
        return {}
    if meaning == "bool":  # Only one pair of words, since "y" beside "t" is likelier a code.
        possible = spellings.spellings_of(example, meaning, None)
        if not set(pc.ascii_lower(text).to_pylist()) <= set(possible[0].split("/")):
            return {}
        parsed = spellings.parse(text, meaning, None)
        return {(meaning, possible[0]): _round_trips(text, parsed, meaning, possible)}
    for order in (None, "dmy", "mdy") if meaning == "time" else (None,):
        possible = spellings.spellings_of(example, meaning, order)
        if (meaning, None) in senses and possible == spellings.spellings_of(example, meaning, None):
            senses[meaning, order] = senses[meaning, None]
        elif not (parsed := spellings.parse(text, meaning, order)).null_count:
            senses[meaning, order] = _round_trips(text, parsed, meaning, possible)
    return senses


def _round_trips(text: pa.Array, parsed: pa.Array, meaning: str, possible: list[str]) -> list[str]:
    for rows in (16, len(text)):  # Most are ruled out by a few values.
        some, written = parsed.slice(0, rows), text.slice(0, rows)
        possible = [s for s in possible if spellings.spell(some, meaning, s).equals(written)]
    return possible


@kernel
def _has_line_break(data: np.ndarray) -> bool:
    has_break = False
    for at in range(len(data)):
        has_break |= (data[np.uint64(at)] == _LF) | (data[np.uint64(at)] == _CR)
    return has_break
