"""How each column was read in training. A model keeps these, so that scoring guesses nothing.

A format starts from the column's Arrow type, and is completed from what all its values show.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import pyarrow as pa
from pyarrow import types

from fullcount.data.spellings import FIRST_YEAR, STANDARD, WITH_OFFSET
from fullcount.data.times import PLAIN, UTC, WRITTEN, is_utc_name
from fullcount.engine.kernels.columns import is_whole_decimal, unit_of, value_type
from fullcount.engine.kernels.numbers import DEFAULT_NULLS
from fullcount.read_options import ReadOptions

# The date order of a column in which no day is beyond 12.
EITHER_ORDER = "either"
# What 1,234 has in a column with a decimal point, and 1.234 in one with a decimal comma.
THOUSANDS, DECIMALS, UNCLEAR = "thousands", "decimals", "unclear"
_ZONE = re.compile(r"(Z|UTC|GMT|%[:#]?z|[-+]\d\d:?(\d\d)?)$")
_PLAIN_TYPES = {"int": pa.int64(), "float": pa.float64(), "bool": pa.bool_(), "date": pa.date32()}

# What pandas calls an index without a name, when it stores one and when it reads one from CSV.
UNNAMED_INDEX, READ_BACK_INDEX = re.compile(r"__index_level_\d+__"), "Unnamed: 0"


@dataclass(frozen=True)
class ColumnFormat:
    """How to read one column. The fields' names are part of a stored model.

    Attributes:
        type: "int", "float", "string", "bool", "date", "time", "clock" (of day) or "duration".
        unit: Of a time, clock or duration.
        is_utc: The times are instants, and not only what a clock showed.
        zone: Whose clock gives the calendar parts: a zone's name, an offset, PLAIN or WRITTEN.
            None, as in a model from before version 0.2, reads every time in UTC.
        home_zone: Of WRITTEN offsets that follow one zone's clock. Times in UTC are moved there.
        scale: The digits after the point, of numbers that were stored as decimals.
        amount_unit: What the numbers were written with, such as "$", "%" or "kg".
        decimal: The mark of numbers written as text. None if training's files differed.
        other_mark: THOUSANDS, DECIMALS or UNCLEAR, as far as training's numbers tell.
        nulls: The words that mean missing. None is the default ones, or for a string no word.
        has_bare_nulls: The file quoted its text, so a word such as NA is missing if it is bare.
        first_year: The earliest that a year of two digits stands for.
        meaning: For a string whose values all parse as a "bool", "time", "clock" or "duration".
        spelling: The pattern in which such a value, or a time, was written, such as "%Y-%m-%d".
        respells: False if training mixed several patterns, and the model saw each as written.
        width: How many values every list holds, if all hold the same number.
        maps: The maps whose keys or values it holds, as `m` for the column `m.key`.
        has_gaps: Some lists hold nulls.
        fills_gaps: Those nulls become NaN or empty text, so that later values keep their places.
        has_namesake: Another column's name was alike, so no other spelling stands for this one.
        is_huge: Some integers are beyond int64.
        is_index: It holds a data frame's row labels.
        is_shuffled: Its whole numbers all differ, and are in no order, unlike row numbers.
        keeps_float32: Such values, and decimals if it has a `scale`, do not become doubles. SQL and
            categories take them as they were written, and other features need no more digits.
        allows_fractions: Whole numbers are read as floats wherever a fraction is among them.
    """

    type: str = "string"
    unit: str | None = None
    is_utc: bool = False
    zone: str | None = None
    home_zone: str | None = None
    scale: int | None = None
    amount_unit: str | None = None
    decimal: str | None = "."
    other_mark: str = THOUSANDS
    nulls: Sequence[str] | None = None
    has_bare_nulls: bool = False
    date_order: str | None = None
    first_year: int = FIRST_YEAR
    meaning: str | None = None
    spelling: str | None = None
    respells: bool = True
    width: int | None = None
    maps: Sequence[str] | None = None
    has_gaps: bool = False
    fills_gaps: bool = False
    has_line_breaks: bool = False
    has_namesake: bool = False
    is_huge: bool = False
    is_index: bool = False
    is_shuffled: bool = False
    keeps_float32: bool = False
    allows_fractions: bool = False

    @property
    def arrow_type(self) -> pa.DataType:
        if self.type == "time":
            zone = UTC if self.zone in (None, WRITTEN) else self.zone
            return pa.timestamp(self.unit, zone if self.is_utc else None)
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
        zone = getattr(kind, "tz", None)
        scale = kind.scale if name == "float" and types.is_decimal(kind) else None
        column_format = replace(self, type=name, unit=unit_of(kind), is_utc=bool(zone), scale=scale)
        if name not in ("date", "time"):
            return column_format
        return replace(column_format, zone=UTC if zone and is_utc_name(zone) else zone or PLAIN)


ColumnFormats = Mapping[str, ColumnFormat]
# What a name in the `types` setting asks for.
DECLARED = {name: ColumnFormat(name) for name in ("int", "float", "string", "bool")} | {
    "time": ColumnFormat("time", "us", is_utc=True, zone=UTC),
    "date": ColumnFormat("date", zone=PLAIN),
    "duration": ColumnFormat("duration", "us"),
}


def declared_formats(options: ReadOptions) -> dict[str, ColumnFormat]:
    """For the columns in `types` that the readers deliver as text, or as they are stored."""
    return {
        name: replace(DECLARED[kind], nulls=options.null_values, date_order=options.date_order)
        for name, kind in options.types.items()
        if kind not in ("int", "float", "string") and name not in options.exclude
    }


def meaning_of_other_mark(has_thousands: bool, has_three_decimals: bool) -> str:
    """In a column of fractions, from how training wrote them."""
    return THOUSANDS if has_thousands else DECIMALS if has_three_decimals else UNCLEAR


def typed(column_format: ColumnFormat) -> ColumnFormat:
    """The format of the column's parsed values. It is the same whether or not they were text."""
    if column_format.meaning and column_format.date_order != EITHER_ORDER:
        spelling = str(column_format.spelling)
        is_date = column_format.meaning == "time" and "%M" not in spelling
        return ColumnFormat(
            "date" if is_date else column_format.meaning,
            "us",
            is_utc=column_format.meaning == "time" and bool(_ZONE.search(spelling)),
            zone=column_format.zone,
            home_zone=column_format.home_zone,
            nulls=[*DEFAULT_NULLS, *(column_format.nulls or ())],
            date_order=column_format.date_order,
            first_year=column_format.first_year,
        )
    kind = "float" if column_format.is_huge else column_format.type
    zones = column_format.zone, column_format.home_zone
    return ColumnFormat(kind, column_format.unit and "us", column_format.is_utc, *zones)


def as_written(column_format: ColumnFormat) -> ColumnFormat:
    """The format that makes text again of times that were read from text."""
    if column_format.type not in ("date", "time") or not column_format.spelling:
        return column_format
    nulls = DEFAULT_NULLS if column_format.nulls is None else column_format.nulls
    return replace(
        column_format, type="string", unit=None, is_utc=False, meaning="time", nulls=["", *nulls]
    )


def with_all_digits(column_format: ColumnFormat) -> ColumnFormat:
    """Whole numbers beyond int64 are read as text, since a float would merge some."""
    return replace(column_format, type="string") if column_format.is_huge else column_format


def with_fractions(column_format: ColumnFormat) -> ColumnFormat:
    """For scoring: an amount that happened to be whole in training need not stay so."""
    return replace(column_format, allows_fractions=column_format.type == "int")


def written_times(formats: ColumnFormats) -> dict[str, ColumnFormat]:
    """The conversions that give times as they were written, for TensorFlow and split hashes."""
    return {name: text for name in formats if (text := as_written(formats[name])) != formats[name]}


def as_time(column_format: ColumnFormat, date_order: str | None = None) -> ColumnFormat:
    """For a column that a setting calls a time. Text that is no time is then an error."""
    if typed(column_format).type in ("date", "time"):
        # TFRecord and tensors hold typed times as text again.
        written = {key: getattr(column_format, key) for key in ("date_order", "first_year")}
        return replace(typed(column_format), type="time", unit="us", **written)
    return ColumnFormat("time", "us", nulls=column_format.nulls, date_order=date_order)


def stored_form(formats: ColumnFormats) -> dict[str, Any]:
    """Plain data: each column's type, and whatever else is not the default."""
    usual = {field.name: field.default for field in fields(ColumnFormat) if field.name != "type"}
    return {
        name: {
            key: v for key, v in vars(column_format).items() if key not in usual or v != usual[key]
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
        if latest.type == "int" and any(other.type == "float" for other in same_column):
            changes["type"] = "float"
        common[name] = replace(_with_common_meaning(latest, same_column), **changes)
    return common


def _with_common_meaning(latest: ColumnFormat, spans: Sequence[ColumnFormat]) -> ColumnFormat:
    """Times that are typed in one span may be text in another, as they are in earlier versions."""
    texts = [as_written(span) for span in spans if as_written(span).type == "string"]
    if len({(text.meaning, text.date_order) for text in texts}) > 1 or (
        latest.type == "string"
        and any(span.type not in ("string", "date", "time") for span in spans)
    ):
        return replace(as_written(latest), meaning=None, date_order=None, spelling=None)
    zones = {span.zone for span in spans} - {None, PLAIN, UTC}
    if zones and latest.spelling and zones != {latest.zone}:  # As between winter and summer.
        written = replace(as_written(latest), zone=WRITTEN, spelling=WITH_OFFSET, respells=False)
        return replace(written, home_zone=_home_zone(spans))
    if latest.meaning and any(t.spelling != latest.spelling or not t.respells for t in texts):
        spelling = WITH_OFFSET if zones else STANDARD[latest.meaning]
        return replace(latest, respells=False, spelling=spelling)
    return latest


def _home_zone(spans: Sequence[ColumnFormat]) -> str | None:
    """One that a span showed or else, as for a single span, the latest offset."""
    if found := [span.home_zone for span in spans if span.home_zone]:
        return found[-1]
    return None if {span.zone for span in spans} & {None, PLAIN, UTC, WRITTEN} else spans[-1].zone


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
            column_format.type == "string" and column_format.respells and column_format.spelling,
            has_gaps and column_format.fills_gaps,
        )

    return {
        name: target[name]
        for name, column_format in source.items()
        if form(target[name], column_format.has_gaps) != form(column_format, column_format.has_gaps)
    }
