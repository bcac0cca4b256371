"""How training read a column. A model keeps these, so that scoring guesses nothing again."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import pyarrow as pa
from pyarrow import types

from fullcount.errors import listing, notify
from fullcount.kernels.columns import is_whole_decimal, unit_of, value_type
from fullcount.kernels.numbers import DEFAULT_NULLS
from fullcount.read_options import ReadOptions
from fullcount.readers.spellings import STANDARD

# The date order of a column in which no day is beyond 12.
EITHER_ORDER = "either"
_ZONE = re.compile(r"(Z|UTC|[-+]\d\d:?(\d\d)?)$")
_PLAIN_TYPES = {"int": pa.int64(), "float": pa.float64(), "bool": pa.bool_(), "date": pa.date32()}


@dataclass(frozen=True)
class Reading:
    """docs/prediction.md describes the stored form.

    Attributes:
        type: "int", "float", "string", "bool", "date", "time", "clock" (of day) or "duration".
        unit, is_utc: Of a time, clock or duration.
        decimal: The mark of numbers written as text. None if training's files differed.
        nulls: The spellings that mean missing. None is the usual ones, or for a string none.
        meaning: For a string whose values all spell a "bool", "time", "clock" or "duration".
        spelling: How the model sees such a value.
        respells: False if training had several spellings, and the model saw each as written.
        width: How many values every list holds, if all hold the same number.
        has_gaps: Some lists hold nulls.
        fills_gaps: Those become NaN or empty text, so that later values keep their places.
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

    def typed_as(self, column_type: pa.DataType) -> "Reading":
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


Readings = Mapping[str, Reading]
# What pandas calls an index without a name, when it stores one.
UNNAMED_INDEX = re.compile(r"__index_level_\d+__")
# What a name in the `types` setting asks for.
DECLARED = {name: Reading(name) for name in ("int", "float", "string", "bool", "date")} | {
    "time": Reading("time", "us", is_utc=True),
    "duration": Reading("duration", "us"),
}


def declared_readings(options: ReadOptions) -> dict[str, Reading]:
    """For the columns in `types` that the readers deliver as text, or as they are stored."""
    return {
        name: replace(DECLARED[kind], nulls=options.null_values, date_order=options.date_order)
        for name, kind in options.types.items()
        if kind not in ("int", "float", "string") and name not in options.exclude
    }


def typed(reading: Reading) -> Reading:
    """The values that a column stands for, in one type whether or not its file stored text."""
    if reading.meaning and reading.date_order != EITHER_ORDER:
        spelling = str(reading.spelling)
        is_date = reading.meaning == "time" and "%M" not in spelling
        return Reading(
            "date" if is_date else reading.meaning,
            "us",
            is_utc=reading.meaning == "time" and bool(_ZONE.search(spelling)),
            nulls=[*DEFAULT_NULLS, *(reading.nulls or ())],
            date_order=reading.date_order,
        )
    kind = "float" if reading.is_huge else reading.type
    return Reading(kind, reading.unit and "us", reading.is_utc)


def as_time(reading: Reading, date_order: str | None = None) -> Reading:
    """For a column that a setting calls a time. Text that is none then fails by its value."""
    if typed(reading).type in ("date", "time"):
        return replace(typed(reading), type="time", unit="us")
    return Reading("time", "us", nulls=reading.nulls, date_order=date_order)


def stored_form(readings: Readings) -> dict[str, Any]:
    """Plain data: each column's type, and whatever else is not the default."""
    usual = {field.name: field.default for field in fields(Reading) if field.name != "type"}
    return {
        name: {key: v for key, v in asdict(own).items() if key not in usual or v != usual[key]}
        for name, own in readings.items()
    }


def from_stored(stored: Mapping[str, Any] | None) -> Readings | None:
    return None if stored is None else {name: Reading(**own) for name, own in stored.items()}


def common_readings(spans: Sequence[Readings]) -> dict[str, Reading]:
    """The latest span's, allowing for what the others hold."""
    common = {name: own for span in spans for name, own in span.items()}
    for name, latest in common.items():
        every = [span[name] for span in spans if name in span]
        flags = ("has_gaps", "has_line_breaks", "is_huge")
        found: Any = {flag: any(getattr(own, flag) for own in every) for flag in flags}
        if any(own.width != latest.width for own in every):
            found["width"] = None
        if any(
            (own.meaning, own.date_order) != (latest.meaning, latest.date_order) for own in every
        ):
            found |= dict.fromkeys(("meaning", "date_order", "spelling"))
        elif any(own.spelling != latest.spelling or not own.respells for own in every):
            found |= {"respells": False, "spelling": STANDARD.get(str(latest.meaning))}
        common[name] = replace(latest, **found)
    return common


def for_tensors(readings: Readings) -> dict[str, Reading]:
    """Lists of one length keep each value in its place, so their nulls need a value to stand in."""

    def filled(own: Reading) -> Reading:
        if not (own.width and own.has_gaps and own.type in ("int", "bool", "float", "string")):
            return own
        return replace(own, type="string" if own.type == "string" else "float", fills_gaps=True)

    return {name: filled(own) for name, own in readings.items()}


def differing(wanted: Readings, found: Readings) -> dict[str, Reading]:
    """Those of `wanted` that would change a value which was read as `found`."""

    def form(own: Reading, has_gaps: bool) -> tuple[Any, ...]:
        return own.arrow_type, own.respells and own.spelling, has_gaps and own.fills_gaps

    return {
        name: wanted[name]
        for name, own in found.items()
        if form(wanted[name], own.has_gaps) != form(own, own.has_gaps)
    }


def unused_indexes(readings: Readings, named: Collection[str | None]) -> list[str]:
    """The row labels that are no features, among the columns that no setting has `named`."""
    if found := [name for name, own in readings.items() if own.is_index and name not in named]:
        notify(
            f"{listing(found)} is a data frame's index, and so not a feature. To use it, give it a "
            "type in `types`."
        )
    return found
