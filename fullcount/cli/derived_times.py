"""Writes SQL for what may be a row's time: spread over columns, or in text of an unusual form."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.cli.time_choice import NAMED_AS_TIME, YEARS, within
from fullcount.data.names import is_named_as_birth, is_named_as_deadline, quoted, words
from fullcount.engine.kernels.columns import count_true
from fullcount.features.automatic import Sample
from fullcount.features.columns import Column


class _Part(NamedTuple):
    """A part of a year: the words for it, and SQL for the day on which the `n`th starts."""

    marks: str
    start: str


_PARTS = {
    "month": _Part("m|mo|month", "TRY(make_date({year}, {n}, {day}))"),
    "week": _Part("w|wk|cw|kw|week", "TRY(make_date({year}, 1, 1) + 7 * ({n} - 1))"),
    "quarter": _Part("q|qtr|quarter", "TRY(make_date({year}, 3 * {n} - 2, 1))"),
    # A fiscal year may have 13 of them.
    "period": _Part("p|period", "TRY(make_date({year}, 1, 1) + 28 * ({n} - 1))"),
}
# A year in the middle of a name is more often a thing's, as in year_built, than the row's.
_OF_THE_ROW = re.compile(r"year$|sold|sale|order|purchas")
# What a running number may count. A letter alone is as often a product's or a warehouse's.
_COUNTED = re.compile(r"\b(year|quarter|month|week|day|period|wave|era|step)$")
_SHORT_NAMES = {"d": "day", "wk": "week", "fy": "year", "season": "year"}
# Text that features do not read as a time, and its format for strptime.
_RARE_FORMS = {
    r"\d\d/[A-Z][a-z]{2}/\d{4}:[\d:]{8} [-+]\d{4}": "%d/%b/%Y:%H:%M:%S %z",
    r"([A-Z][a-z]{2} ){2}\d\d [\d:]{8} [-+]\d{4} \d{4}": "%a %b %d %H:%M:%S %z %Y",
    r"\d{8}T\d{6}": "%Y%m%dT%H%M%S",
}
# A date within text, and its possible formats. One that does not fit leaves rows without a time.
_INNER_DATES = {
    r"\d{4}-\d\d-\d\d": ["%Y-%m-%d"],
    r"\d{4}/\d\d/\d\d": ["%Y/%m/%d"],
    r"\d\d?/\d\d?/\d{4}": ["%m/%d/%Y", "%d/%m/%Y"],
    r"\d\d?\.\d\d?\.\d{4}": ["%d.%m.%Y"],
}
# A month in a column of any other name may be a card's expiry.
_MAY_HOLD_MONTHS = re.compile(r"\b(month|monat|mois|mes|date|d|period|ym)$|yearmonth")
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
# The rest may be words such as "unknown".
_NEARLY_ALL = 0.98
# These tell a column's spelling.
_MOST_TEXTS = 1000


class DerivedTime(NamedTuple):
    """A running number is judged by its `name`, as a column of the input would be."""

    sql: str
    name: str = "period"


def derivable_times(columns: Mapping[str, Column], sample: Sample) -> Iterator[DerivedTime]:
    single = [c for name, c in columns.items() if not (c.is_list or is_named_as_birth(name))]
    yield from map(DerivedTime, _dates_from_parts(single, sample))
    for column in single:
        if column.meaning == "string":
            texts = _texts(column, sample)
            yield from map(DerivedTime, _dates_in_text(column.name, texts))
            yield from _periods_in_text(column.name, texts)
        elif column.meaning in ("int", "float"):
            numbers, name = column.numbers(column.values(sample.rows)[0]), column.name
            for scale in 1, 10**4:  # The month 05.2012 is read as a fraction.
                number = f"TRY_CAST({quoted(name)} * {scale} AS INTEGER)"
                yield from _periods_in_digits(name, number, np.round(numbers * scale, 2))


def _dates_from_parts(columns: list[Column], sample: Sample) -> Iterator[str]:
    """From columns such as `year` and `month`."""
    parts = {c.name.lower(): c for c in columns if c.meaning in ("int", "float", "string")}
    for name in (name for name in parts if re.search("year|yr", name) and _OF_THE_ROW.search(name)):
        if "year" in name:
            names = {part: name.replace("year", part) for part in ("year", *_PARTS, "day")}
        else:
            names = {"year": name, "month": name.replace("yr", "mo")}
        found = {p: _as_integer(parts[n], sample) for p, n in names.items() if n in parts}
        for part in (part for part in _PARTS if part in found):
            yield _start(part, found["year"], found[part], found.get("day", "1"))


def _as_integer(column: Column, sample: Sample) -> str:
    """SQL for a part of a date, which may be spelled as `May` or `Q2`."""
    if column.meaning == "string":
        texts = _texts(column, sample)
        if _are_spelled(texts, r"[A-Za-z]{3,9}"):
            return _month_number(f"left({quoted(column.name)}, 3)")
        if _are_spelled(texts, r"\pL+\W?\d+"):
            return _number(column.name, 0)
    return f"TRY_CAST({quoted(column.name)} AS INTEGER)"


def _dates_in_text(name: str, texts: pa.Array) -> Iterator[str]:
    text, is_named_as_time = quoted(name), NAMED_AS_TIME.search(words(name))
    for pattern, form in _RARE_FORMS.items():
        if _are_spelled(texts, pattern):
            yield f"try_strptime({text}, '{form}')"
    # As in "Week of 2024-02-05", a range of days, or a zone that has no standard spelling.
    for pattern, forms in _INNER_DATES.items():
        if _are_spelled(texts, rf"(?i)((week|month)\D*)?{pattern}(\D.*)?"):
            date = f"regexp_extract({text}, '{pattern}')"
            yield from (f"try_strptime({date}, '{form}')::DATE" for form in forms)
    if is_named_as_time and _are_spelled(texts, r"\d{8}"):
        yield f"try_strptime({text}, '%Y%m%d')::DATE"
    if is_named_as_time and _are_spelled(texts, r"1\d{9}(\d{3})?"):
        yield f"to_timestamp(TRY_CAST(left({text}, 10) AS BIGINT))"


def _periods_in_text(name: str, texts: pa.Array) -> Iterator[DerivedTime]:
    """From text such as `2024-W05`, `Q1 FY96`, `2012 May`, `1919-20` or `Week 5`.

    In a text's shape, # stands for a number and @ for a month's name.
    """
    if not _are_spelled(texts, r"\D{0,16}(\d+\D{0,16}){1,3}"):
        return
    spellings = defaultdict(list)
    for cell in texts.cast(pa.large_binary()).to_pylist():
        text = re.sub(f"({_MONTHS})[a-z]*", "@", cell.decode(errors="replace").lower())
        spellings[re.sub("[0-9]+", "#", text)].append(re.findall("[0-9]+", text))
    shape = max(spellings, key=lambda shape: len(spellings[shape]))
    if len(spellings[shape]) < _NEARLY_ALL * len(texts):
        return
    numbers = np.array(spellings[shape], float).T
    unit = _SHORT_NAMES.get(words(name), words(name))
    if "@" in shape:
        if len(numbers) == 1 and _named_part(name, 12) == "month":
            month = _month_number(f"regexp_extract({quoted(name)}, '(?i){_MONTHS}')")
            yield DerivedTime(_start("month", _year(name, 0, numbers[0]), month))
    elif len(numbers) == 1:
        yield from _periods_in_digits(f"{name} {shape}", _number(name, 0), numbers[0])
        counted = _COUNTED.search(words(shape)) or _COUNTED.search(unit)
        if counted and shape.endswith("#"):  # "5 days" is a duration.
            yield DerivedTime(_number(name, 0), f"{counted[1]}_number")
    elif within(numbers[0], YEARS) and not ((numbers[1] - numbers[0] - 1) % 100).any():
        if _COUNTED.search(unit):  # A season, which spans two years.
            yield DerivedTime(_number(name, 0), "year_number")
    elif found := _year_and_part(name, shape, numbers):
        part, year, n = found
        yield DerivedTime(_start(part, _year(name, year, numbers[year]), _number(name, n)))


def _year_and_part(name: str, shape: str, numbers: np.ndarray) -> tuple[str, int, int] | None:
    """The part of a year that the first two numbers give, and the places of the year and of it."""
    years = [place for place in (0, 1) if within(numbers[place], YEARS)]
    spelled = re.sub(r"\b(f?y|year)\b", "", shape)
    for part, (marks, _) in _PARTS.items():
        if mark := re.fullmatch(rf"([\W_]*)(?:{marks})[\W_]*", spelled):
            # A mark comes before its number, except in "1Q96".
            follows = spelled == "#q#" and numbers[1].max() > 4
            n = 1 - years[0] if years else int("#" in mark[1] and not follows)
            if years or "fy" in shape or _named_part(name, numbers[n].max()):
                return part, 1 - n, n
    years = years or [place for place in (0, 1) if 53 < numbers[place].max() < 100]
    if len(numbers) == 2 and len(years) == 1 and not re.search("[a-z]", shape):
        named = _named_part(name, numbers[1 - years[0]].max())
        return (named, years[0], 1 - years[0]) if named else None
    return None


def _named_part(name: str, greatest: float) -> str | None:
    """The part of a year that a column's name gives its numbers."""
    if is_named_as_deadline(name):
        return None
    if _MAY_HOLD_MONTHS.search(words(name)) and greatest <= 12:
        return "month"
    named = (p for p, (marks, _) in _PARTS.items() if re.search(rf"\b({marks})$", words(name)))
    return next(named, None)


def _periods_in_digits(name: str, number: str, numbers: np.ndarray) -> Iterator[DerivedTime]:
    """From a part of a year and then the year, as in 52012, whose order is not that of time."""
    parts, years = np.divmod(numbers[np.isfinite(numbers)], 10**4)
    part = _named_part(name, parts.max()) if len(parts) else None
    if part and within(years, YEARS) and within(parts, (1, 53)) and not (years % 1).any():
        yield DerivedTime(_start(part, f"{number} % 10000", f"{number} // 10000"))


def _start(part: str, year: str, n: str, day: str = "1") -> str:
    return _PARTS[part].start.format(year=year, n=n, day=day)


def _number(name: str, place: int) -> str:
    return f"TRY_CAST(regexp_extract_all({quoted(name)}, '\\d+')[{place + 1}] AS INTEGER)"


def _year(name: str, place: int, years: np.ndarray) -> str:
    """As in strptime, two digits are a year from 1969 to 2068."""
    number = _number(name, place)
    return number if years.max() > 99 else f"1969 + ({number} + 31) % 100"


def _month_number(text: str) -> str:
    return f"month(try_strptime({text}, '%b'))"


def _texts(column: Column, sample: Sample) -> pa.Array:
    texts = column.tokens(column.values(sample.rows)[0]).drop_null()
    return texts[:: len(texts) // _MOST_TEXTS + 1]


def _are_spelled(texts: pa.Array, pattern: str) -> bool:
    matches = count_true(pc.match_substring_regex(texts, f"^{pattern}$"))
    return matches > _NEARLY_ALL * len(texts)
