"""Parses and formats times, times of day, durations and booleans that are written as text.

A pattern is a strftime format. `%.f` is a fraction of 0, 3, 6 or 9 digits. `%z`, `%:z` and `%#z`
are an offset as +0100, +01:00 and +01; a stored model may have one written out. For a boolean the
pattern is the two words, as "True/False".

Arrow's strptime takes no fraction and accepts 30 February, and its strftime needs a time zone
database. So the digits are read and written here, a field of all the rows at a time.
"""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.data.shapes import rows_by_shape
from fullcount.data.times import NO_OFFSET, PER_SECOND, Times, offset_in, zone_name
from fullcount.engine.kernels.buffers import (
    binary_array,
    binary_parts,
    bitmap,
    offsets_of,
    validity,
    words_of,
)
from fullcount.engine.kernels.columns import unit_of

# The patterns for a column that mixes several.
STANDARD = {
    "bool": "true/false",
    "time": "%Y-%m-%dT%H:%M:%S%.fZ",
    "clock": "%H:%M:%S%.f",
    "duration": "days",
}
WITH_OFFSET = "%Y-%m-%dT%H:%M:%S%.f%:z"
_WORD_PAIRS = (("true", "false"), ("yes", "no"), ("t", "f"), ("y", "n"))
_MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
_MONTH = f"(?i:{'|'.join(name[:3] for name in _MONTHS)})"
_MONTH_NUMBERS = {
    word.lower(): number for number, name in enumerate(_MONTHS, 1) for word in (name, name[:3])
} | {"sept": 9}
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_WEEKDAY = re.compile(rf"(?:({'|'.join(_WEEKDAYS)})|{'|'.join(d[:3] for d in _WEEKDAYS)})(,? )")
# By regex, the format where days come first and where months do. {0} and {1} are its groups.
_DATES = {
    r"\d{4}([-/.])\d\d?\1\d\d?": ("%Y{0}%m{0}%d",) * 2,
    rf"\d\d?([- ]){_MONTH}\1\d{{4}}": ("%d{0}%b{0}%Y",) * 2,
    rf"\d\d?([- ]){_MONTH}[a-z]+\1\d{{4}}": ("%d{0}%B{0}%Y",) * 2,
    rf"\d\d?-{_MONTH}-\d\d": ("%d-%b-%y",) * 2,
    rf"{_MONTH} \d\d?(,?) \d{{4}}": ("%b %d{0} %Y",) * 2,
    rf"{_MONTH}[a-z]+ \d\d?(,?) \d{{4}}": ("%B %d{0} %Y",) * 2,
    r"\d\d?\.\d\d?\.\d{4}": ("%d.%m.%Y", "%m.%d.%Y"),
    r"\d\d?([-/])\d\d?\1\d{4}": ("%d{0}%m{0}%Y", "%m{0}%d{0}%Y"),
    r"\d\d?/\d\d?/\d\d": ("%d/%m/%y", "%m/%d/%y"),
    r"\d{4}年\d\d?月\d\d?日": ("%Y年%m月%d日",) * 2,
    r"\d{4}-\d\d$": ("%Y-%m",) * 2,
    rf"{_MONTH}([- ])\d{{4}}$": ("%b{0}%Y",) * 2,
    rf"{_MONTH}[a-z]+ \d{{4}}$": ("%B %Y",) * 2,
}
_CLOCK = re.compile(r"\d\d?:\d\d(?P<seconds>:\d\d(\.\d{1,9})?)?((?P<gap> ?)(?P<half>[AP]M|[ap]m))?")
_AFTER_DATE = re.compile(
    rf"(?P<joint>T|,? )(?P<clock>{_CLOCK.pattern})"
    r"(?:(?P<utc>Z| ?UTC| ?GMT)|(?P<space> ?)[-+]\d\d(?P<minutes>:?\d\d)?)?"
)
_DURATION = r"-?\d+ days?(,? \+?\d+:\d\d:[\d.]+)?|-?P(\d+D|\d+DT|T)(\d+H)?(\d+M)?([\d.]+S)?"
_DURATION_FIELDS = (
    r"(?:(?P<minus>-)?(?P<d>\d+) days?)?(?:,? \+?)?"
    r"(?:(?P<H>\d+):(?P<M>\d\d):(?P<S>\d*)(?:\.(?P<f>\d+))?)?",
    r"(?P<minus>-)?P(?=.*\d)(?:(?P<d>\d+)D)?T?(?:(?P<H>\d+)H)?(?:(?P<M>\d+)M)?"
    r"(?:(?=[\d.])(?P<S>\d*)(?:\.(?P<f>\d+))?S)?",
)
_DIRECTIVE = re.compile(r"(%(?:\.\d?f|[-#:]?[a-zA-Z]))")
# The regex for each directive. The others are one or two digits.
_FIELDS = {
    "%Y": r"(?P<Y>\d{4})",
    "%.f": r"(?:\.(?P<f>\d+))?",
    **dict.fromkeys(("%p", "%P"), "(?P<p>[APap])[Mm]"),
    **dict.fromkeys(("%z", "%:z", "%#z"), r"(?P<sign>[-+])(?P<zH>\d\d):?(?P<zM>\d\d)?"),
    **dict.fromkeys(("%a", "%A"), "[A-Za-z]+"),
    **dict.fromkeys(("%b", "%B"), "(?P<b>[A-Za-z]+)"),
}
_DAY_SECONDS = 86_400
# The earliest that two digits stand for, unless a column shows otherwise.
FIRST_YEAR = 1970
# Nanoseconds in an int64 reach this far from 1970, or from zero.
_MAX_SECONDS = 2**63 // 10**9 - 1
# Tables from a number to its text. NumPy pads the short entries with NULs.
_UNPADDED, _TWO_DIGITS = (np.array([form % n for n in range(100)]) for form in (b"%d", b"%02d"))
_THREE_DIGITS = np.array([b"%03d" % n for n in range(1000)])
_MONTH_NAMES, _WEEKDAY_NAMES = np.array(_MONTHS, "S"), np.array(_WEEKDAYS, "S")
# pandas writes the second once a value is missing.
_DIGIT_PAIRS = ("1", "0"), ("1.0", "0.0")


def meaning_of(example: str) -> str | None:
    """What one value looks like."""
    if any(example.lower() in pair for pair in _WORD_PAIRS):
        return "bool"
    if re.fullmatch(_DURATION, example) and example.strip("-PT"):
        return "duration"
    return next((name for name in ("time", "clock") if _format(example, name, "dmy")), None)


def spellings_of(example: str, meaning: str, order: str | None) -> list[str]:
    """Every pattern that might give this value, the likeliest first."""
    if meaning == "bool":
        pairs = ("/".join(pair) for pair in _WORD_PAIRS if example.lower() in pair)
        return [case(pair) for pair in pairs for case in (str.lower, str.title, str.upper)]
    if meaning == "duration":
        return [STANDARD[meaning]]
    if (format := _format(example, meaning, order)) is None:
        return []
    digits = re.search(r":\d\d\.(\d+)", example)
    fractions = (f"%.{-(-len(digits[1]) // 3) * 3}f" if digits else "", "%.f")
    patterns = (
        re.sub("%([HI])", rf"%{hour}\1", re.sub("%([dm])", rf"%{day}\1", format)).replace("%.f", f)
        for day, hour, f in product(("", "-"), ("", "-"), fractions)
    )
    return list(dict.fromkeys(patterns))


def parse_times(
    text: pa.Array, order: str | None, unit: str = "us", first_year: int = FIRST_YEAR
) -> Times:
    """Null where the text is no time. A year of two digits is `first_year` or a later one.

    Without an `order` of "dmy" or "mdy", that includes dates such as 1/2/2024 and 25/2/2024.
    """
    return Times(*_parse(text, "time", order, pa.timestamp(unit), first_year))


def parse(text: pa.Array, meaning: str, unit: str = "us") -> pa.Array:
    """Null where the text is no "bool", "clock" or "duration", whichever is the `meaning`."""
    if meaning == "bool":
        words = pa.array([word for pair in (*_WORD_PAIRS, *_DIGIT_PAIRS) for word in pair])
        places = pc.index_in(pc.ascii_lower(text), value_set=words)
        return pc.equal(pc.bit_wise_and(places, 1), 0)
    kind = pa.time64("ns") if meaning == "clock" else pa.duration(unit)
    return _parse(text, meaning, None, kind)[0]


def _parse(
    text: pa.Array, meaning: str, order: str | None, kind: pa.DataType, first_year: int = FIRST_YEAR
) -> tuple[pa.Array, np.ndarray]:
    ticks, valid = np.zeros(len(text), np.int64), np.zeros(len(text), bool)
    zone_offsets = np.full(len(text), NO_OFFSET)
    parse_fields: Any = partial(_parse_times, first_year=first_year)
    parse_fields = _parse_durations if meaning == "duration" else parse_fields
    for rows in rows_by_shape(text):
        if match := _match_fields(text[rows[0]].as_py(), meaning, order):
            offsets, data = binary_parts(text if len(rows) == len(text) else text.take(rows))
            fields = _Fields(match, data[offsets[0] : offsets[-1]].reshape(len(rows), -1))
            ticks[rows], valid[rows] = parse_fields(fields, str(unit_of(kind)))
            zone_offsets[rows] = fields.offsets()
    values = pa.Array.from_buffers(kind, len(text), [bitmap(valid), pa.py_buffer(ticks)])
    return values, np.where(valid, zone_offsets, NO_OFFSET)


def spell_times(times: Times, spelling: str) -> pa.Array:
    """The text for what `parse_times` gives."""
    offsets = np.where(times.offsets == NO_OFFSET, 0, times.offsets)
    if offset := offset_in(spelling):
        times = Times(times.instants, np.zeros_like(offsets)).in_zone(zone_name(offset))
    return spell(times.clock, "time", spelling, offsets)


def spell(
    values: pa.Array, meaning: str, spelling: str, offsets: np.ndarray | None = None
) -> pa.Array:
    """The text for what `parse` gives."""
    if meaning == "bool":
        return pc.if_else(values, *spelling.split("/"))
    if values.null_count == len(values):
        return pa.nulls(len(values), pa.string())
    valid, per_second = validity(values), PER_SECOND[str(unit_of(values.type))]
    seconds, fraction = _divide(words_of(values) * valid, per_second)
    nanoseconds = fraction * (10**9 // per_second)
    if meaning == "duration":
        return _concatenated(_duration_parts(seconds, nanoseconds), valid)
    return _concatenated(list(_time_parts(spelling, seconds, nanoseconds, offsets)), valid)


def _format(example: str, meaning: str, order: str | None) -> str | None:
    if meaning == "clock":
        return (clock := _CLOCK.fullmatch(example)) and _clock_format(clock)
    if weekday := _WEEKDAY.match(example):
        rest = _format(example[weekday.end() :], meaning, order)
        return rest and f"%{'A' if weekday[1] else 'a'}{weekday[2]}{rest}"
    for pattern, formats in _DATES.items():
        if date := re.match(rf"{pattern}(?=$|[T, ])", example):
            # Where dots divide a date, the day comes first.
            if order is None and formats[0] != formats[1] and "." not in formats[0]:
                return None
            format, rest = formats[order == "mdy"].format(*date.groups()), example[date.end() :]
            if after := _AFTER_DATE.fullmatch(rest):
                return format + after["joint"] + _clock_format(after) + _zone_format(after)
            return None if rest else format
    return None


def _zone_format(after: re.Match[str]) -> str:
    if after["space"] is None:
        return after["utc"] or ""
    minutes = after["minutes"]
    return after["space"] + ("%#z" if not minutes else "%:z" if ":" in minutes else "%z")


def _clock_format(clock: re.Match[str]) -> str:
    seconds = ":%S%.f" if clock["seconds"] else ""
    half = "%P" if str(clock["half"]).islower() else "%p"
    return f"%I:%M{seconds}{clock['gap']}{half}" if clock["half"] else f"%H:%M{seconds}"


def _match_fields(example: str, meaning: str, order: str | None) -> re.Match[str] | None:
    """Finds where each field is. The groups are named after strftime's letters."""
    if meaning == "duration":
        if not re.fullmatch(rf"{_DURATION}|\d+:\d\d:[\d.]+", example):
            return None
        return re.fullmatch(_DURATION_FIELDS["P" in example], example, re.ASCII)
    if (format := _format(example, meaning, order)) is None:
        return None
    regex = "".join(
        _FIELDS.get(part, rf"(?P<{part[-1]}>\d\d?)") if part.startswith("%") else re.escape(part)
        for part in _DIRECTIVE.split(format)
    )
    return re.fullmatch(regex, example, re.ASCII)


class _Fields:
    """Values of one shape, as a row of bytes each. `match` is that of one of them."""

    def __init__(self, match: re.Match[str], characters: np.ndarray) -> None:
        self._match, self._characters = match, characters
        self.is_iso = "P" in match.string[:2]
        self.words = {name: word for name, word in match.groupdict().items() if word}

    def number(self, name: str, max_digits: int | None = None) -> np.ndarray:
        """Zero if the field is absent. One that is too long for any time stops growing."""
        number = np.zeros(len(self._characters), np.int64)
        span = self._match.span(name) if name in self.words else (0, 0)
        columns = range(*(len(self._match.string[:end].encode()) for end in span))
        for count, column in enumerate(columns[:max_digits]):
            number *= 10
            number += self._characters[:, column] & 0xF
            if count > 10:
                np.minimum(number, 10**12, out=number)
        return number

    def nanoseconds(self) -> np.ndarray:
        return self.number("f", 9) * 10 ** max(0, 9 - len(self.words.get("f", "")))

    def offsets(self) -> np.ndarray | int:
        if sign := self.words.get("sign"):
            return (self.number("zH") * 3600 + self.number("zM") * 60) * int(f"{sign}1")
        return 0 if self._match.string.endswith(("Z", "UTC", "GMT")) else NO_OFFSET


def _parse_times(fields: _Fields, unit: str, first_year: int) -> tuple[np.ndarray, np.ndarray]:
    """The ticks of times or times of day, and which are valid. A leap second rolls over."""
    hour, minute, second = map(fields.number, "HMS")
    valid = (hour < 24) & (minute < 60) & (second <= 60)
    if half := fields.words.get("p"):
        hour = fields.number("I")
        valid &= (hour >= 1) & (hour <= 12)
        hour = hour % 12 + 12 * (half in "Pp")
    seconds = hour * 3600 + minute * 60 + second
    valid &= (fields.number("zH") < 24) & (fields.number("zM") < 60)
    if fields.words.keys() & {"Y", "y"}:
        days, is_date = _parse_dates(fields, first_year)
        seconds += days * _DAY_SECONDS
        valid &= is_date if unit != "ns" else is_date & (np.abs(seconds) <= _MAX_SECONDS)
    else:
        valid &= seconds < _DAY_SECONDS
    per_second = PER_SECOND[unit]
    return seconds * per_second + fields.nanoseconds() // (10**9 // per_second), valid


def _parse_dates(fields: _Fields, first_year: int) -> tuple[np.ndarray, np.ndarray]:
    """The days since 1970, and which dates exist."""
    year, month, day = map(fields.number, "Ymd")
    if "d" not in fields.words:  # Only in these years is 1234-05 likelier a month than a code.
        day += (year >= 1800) & (year < 2200)
    if "y" in fields.words:
        year = first_year + (fields.number("y") - first_year) % 100
    if name := fields.words.get("b"):
        month += _MONTH_NUMBERS.get(name.lower(), 0)
    months = (year - 1970) * 12 + month - 1
    first, following = ((months + n).view("M8[M]").astype("M8[D]").view(np.int64) for n in (0, 1))
    return first + day - 1, (month >= 1) & (month <= 12) & (day >= 1) & (day <= following - first)


def _parse_durations(fields: _Fields, unit: str) -> tuple[np.ndarray, np.ndarray]:
    """A minus covers all of an ISO 8601 duration, but only the days of Python's and pandas'."""
    days, hours, minutes, seconds = map(fields.number, "dHMS")
    seconds += hours * 3600 + minutes * 60
    sign = -1 if "minus" in fields.words else 1
    clock_sign = sign if fields.is_iso else 1
    seconds = sign * days * _DAY_SECONDS + clock_sign * seconds
    nanoseconds = seconds * 10**9 + clock_sign * fields.nanoseconds()
    ticks = np.sign(nanoseconds) * (np.abs(nanoseconds) // (10**9 // PER_SECOND[unit]))
    return ticks, np.abs(seconds) <= _MAX_SECONDS


def _time_parts(
    pattern: str, seconds: np.ndarray, nanoseconds: np.ndarray, offsets: np.ndarray | None = None
) -> Iterator[np.ndarray]:
    """The bytes for each part of the pattern: one entry for each row, or one for all."""
    days, seconds = _divide(seconds, _DAY_SECONDS)
    minutes, second = _divide(seconds, 60)
    hour, minute = _divide(minutes, 60)
    months = days.view("M8[D]").astype("M8[M]")
    years, month = _divide(months.view(np.int64), 12)
    year, day = years + 1970, days - months.astype("M8[D]").view(np.int64)
    numbers = {"m": month + 1, "d": day + 1, "H": hour, "M": minute, "S": second}
    for part in filter(None, _DIRECTIVE.split(pattern)):
        letter, digits = part[-1], _UNPADDED if "-" in part else _TWO_DIGITS
        if not part.startswith("%"):
            yield np.array(part.encode())
        elif letter in numbers:
            yield digits[numbers[letter]]
        elif letter in "Iy":
            yield digits[(hour + 11) % 12 + 1 if letter == "I" else year % 100]
        elif letter in "bB":
            yield (_MONTH_NAMES.astype("S3") if letter == "b" else _MONTH_NAMES)[month]
        elif letter in "aA":
            yield (_WEEKDAY_NAMES.astype("S3") if letter == "a" else _WEEKDAY_NAMES)[(days + 3) % 7]
        elif letter in "pP":
            yield np.where(hour < 12, *((b"AM", b"PM") if letter == "p" else (b"am", b"pm")))
        elif letter == "z" and offsets is not None:
            yield from _offset_parts(part, offsets)
        elif letter == "f":
            yield from _fraction_parts(nanoseconds, int(part[2:-1] or 0))
        elif year.min() >= 0 and year.max() <= 9999:
            yield from (_TWO_DIGITS[half] for half in _divide(year, 100))
        else:  # ISO 8601 gives such years a sign.
            distinct, indices = np.unique(year, return_inverse=True)
            yield np.array([(b"%04d" if 0 <= y <= 9999 else b"%+05d") % y for y in distinct])[
                indices
            ]


def _offset_parts(directive: str, offsets: np.ndarray) -> list[np.ndarray]:
    hours, minutes = _divide(np.abs(offsets) // 60, 60)
    rest = [np.array(b"" if directive == "%z" else b":"), _TWO_DIGITS[minutes]]
    rest = [np.where(minutes, part, b"") for part in rest] if directive == "%#z" else rest
    return [np.where(offsets < 0, b"-", b"+"), _TWO_DIGITS[hours], *rest]


def _duration_parts(seconds: np.ndarray, nanoseconds: np.ndarray) -> list[np.ndarray]:
    """As pandas writes them, with 0, 6 or 9 digits of fraction."""
    days = seconds // _DAY_SECONDS
    fraction = _fraction_parts(nanoseconds, 9)
    shown = [nanoseconds != 0] * 3 + [nanoseconds % 1000 != 0]
    return [
        days.astype(f"S{len(str(np.abs(days).max())) + 1}"),
        np.where(days < 0, b" days +", b" days "),
        *_time_parts("%H:%M:%S", seconds, nanoseconds),
        *(np.where(rows, part, b"") for rows, part in zip(shown, fraction, strict=True)),
    ]


def _fraction_parts(nanoseconds: np.ndarray, digits: int) -> list[np.ndarray]:
    """The point and each three digits. With `digits` 0, each row has as many as it needs."""
    if not (digits or nanoseconds.any()):
        return []
    parts, rest = [np.array(b".") if digits else np.where(nanoseconds, b".", b"")], nanoseconds
    for scale in (10**6, 10**3, 1)[: digits // 3 or 3]:
        is_needed, (group, rest) = rest != 0, _divide(rest, scale)
        parts.append(
            _THREE_DIGITS[group] if digits else np.where(is_needed, _THREE_DIGITS[group], b"")
        )
    return parts


def _concatenated(parts: Sequence[np.ndarray], valid: np.ndarray) -> pa.Array:
    """Joins each row's parts, without the NULs that pad them."""
    table = np.empty(len(valid), [(str(index), part.dtype) for index, part in enumerate(parts)])
    for index, part in enumerate(parts):
        table[str(index)] = part
    characters = table.view(np.uint8).reshape(len(valid), -1)
    if characters.all():
        offsets, data = np.arange(len(valid) + 1) * table.itemsize, characters.ravel()
    else:
        is_used = characters != 0
        offsets, data = offsets_of(is_used.sum(axis=1)), characters[is_used]
    return binary_array(pa.large_string(), offsets, data, valid).cast(pa.string())


def _divide(numbers: np.ndarray, divisor: int) -> tuple[np.ndarray, np.ndarray]:
    """`divmod`, which NumPy does not vectorise as it does `//`."""
    quotient = numbers // divisor
    return quotient, numbers - quotient * divisor
