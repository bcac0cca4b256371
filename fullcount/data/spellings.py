"""Parses and formats times, times of day, durations and booleans that are written as text.

A pattern is a strftime format whose zone, if it has one, is written out. `%.f` is a fraction of
0, 3, 6 or 9 digits. For a boolean the pattern is the two words, as "True/False".

Arrow's strptime takes no fraction and accepts 30 February, and its strftime needs a time zone
database. So the digits are read and written here, a field of all the rows at a time.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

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
_WORD_PAIRS = (("true", "false"), ("yes", "no"), ("t", "f"), ("y", "n"))
_MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
_MONTH = f"(?i:{'|'.join(name[:3] for name in _MONTHS)})"
_MONTH_NUMBERS = {
    word.lower(): number for number, name in enumerate(_MONTHS, 1) for word in (name, name[:3])
}
# By regex, the format where days come first and where months do. {0} and {1} are its groups.
_DATES = {
    r"\d{4}([-/.])\d\d?\1\d\d?": ("%Y{0}%m{0}%d",) * 2,
    rf"\d\d?([- ]){_MONTH}\1\d{{4}}": ("%d{0}%b{0}%Y",) * 2,
    rf"\d\d?-{_MONTH}-\d\d": ("%d-%b-%y",) * 2,
    rf"{_MONTH} \d\d?(,?) \d{{4}}": ("%b %d{0} %Y",) * 2,
    rf"{_MONTH}[a-z]+ \d\d?(,?) \d{{4}}": ("%B %d{0} %Y",) * 2,
    r"\d\d?\.\d\d?\.\d{4}": ("%d.%m.%Y", "%m.%d.%Y"),
    r"\d\d?([-/])\d\d?\1\d{4}": ("%d{0}%m{0}%Y", "%m{0}%d{0}%Y"),
    r"\d\d?/\d\d?/\d\d": ("%d/%m/%y", "%m/%d/%y"),
}
_CLOCK = re.compile(r"\d\d?:\d\d(?P<seconds>:\d\d(\.\d{1,9})?)?((?P<gap> ?)(?P<half>[AP]M))?")
_OFFSET = re.compile(r"([-+])(\d\d):?(\d\d)?$")
_AFTER_DATE = re.compile(
    rf"(?P<joint>[T ])(?P<clock>{_CLOCK.pattern})(?P<zone>Z| ?UTC| ?[-+]\d\d(:?\d\d)?)?"
)
_DURATION = r"-?\d+ days?(,? \+?\d+:\d\d:[\d.]+)?|-?P(\d+D|\d+DT|T)(\d+H)?(\d+M)?([\d.]+S)?"
_DURATION_FIELDS = (
    r"(?:(?P<minus>-)?(?P<d>\d+) days?)?(?:,? \+?)?"
    r"(?:(?P<H>\d+):(?P<M>\d\d):(?P<S>\d*)(?:\.(?P<f>\d+))?)?",
    r"(?P<minus>-)?P(?=.*\d)(?:(?P<d>\d+)D)?T?(?:(?P<H>\d+)H)?(?:(?P<M>\d+)M)?"
    r"(?:(?=[\d.])(?P<S>\d*)(?:\.(?P<f>\d+))?S)?",
)
_DIRECTIVE = re.compile(r"(%(?:\.\d?f|[-#]?[a-zA-Z]))")
# The regex for each directive. The others are one or two digits.
_FIELDS = {
    "%Y": r"(?P<Y>\d{4})",
    "%.f": r"(?:\.(?P<f>\d+))?",
    "%p": "(?P<p>[AP]M)",
    "%#z": r"(?P<sign>[-+])(?P<zH>\d\d):?(?P<zM>\d\d)?",
    **dict.fromkeys(("%b", "%B"), "(?P<b>[A-Za-z]+)"),
}
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_DAY_SECONDS = 86_400
# Nanoseconds in an int64 reach this far from 1970, or from zero.
_MAX_SECONDS = 2**63 // 10**9 - 1
# Tables from a number to its text. NumPy pads the short entries with NULs.
_UNPADDED, _TWO_DIGITS = (np.array([form % n for n in range(100)]) for form in (b"%d", b"%02d"))
_THREE_DIGITS = np.array([b"%03d" % n for n in range(1000)])
_MONTH_NAMES = np.array(_MONTHS, "S")
_DIGITS_AS_ZERO = np.frombuffer(bytes.maketrans(b"123456789", b"0" * 9), np.uint8)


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
    fractions = ("", "%.3f", "%.6f", "%.9f", "%.f")
    patterns = (
        re.sub("%([HI])", rf"%{hour}\1", re.sub("%([dm])", rf"%{day}\1", format)).replace("%.f", f)
        for day, hour, f in product(("", "-"), ("", "-"), fractions)
    )
    return list(dict.fromkeys(patterns))


def parse(text: pa.Array, meaning: str, order: str | None, unit: str = "us") -> pa.Array:
    """Null where the text is no such value. A time comes without a zone, as UTC.

    Without an `order` of "dmy" or "mdy", that includes dates such as 1/2/2024 and 25/2/2024.
    """
    if meaning == "bool":
        words = pa.array([word for pair in (*_WORD_PAIRS, ("1", "0")) for word in pair])
        places = pc.index_in(pc.ascii_lower(text), value_set=words)
        return pc.equal(pc.bit_wise_and(places, 1), 0)
    ticks, valid = np.zeros(len(text), np.int64), np.zeros(len(text), bool)
    for rows in _of_one_shape(text):
        example = text[rows[0]].as_py()
        if match := _match_fields(example, meaning, order):
            offsets, data = binary_parts(text if len(rows) == len(text) else text.take(rows))
            fields = _Fields(match, data[offsets[0] : offsets[-1]].reshape(len(rows), -1))
            parse_fields = _parse_durations if meaning == "duration" else _parse_times
            ticks[rows], valid[rows] = parse_fields(fields, "ns" if meaning == "clock" else unit)
    kinds = {"time": pa.timestamp(unit), "clock": pa.time64("ns"), "duration": pa.duration(unit)}
    return pa.Array.from_buffers(kinds[meaning], len(text), [bitmap(valid), pa.py_buffer(ticks)])


def spell(values: pa.Array, meaning: str, spelling: str) -> pa.Array:
    """The text for what `parse` gives."""
    if meaning == "bool":
        return pc.if_else(values, *spelling.split("/"))
    if values.null_count == len(values):
        return pa.nulls(len(values), pa.string())
    valid, per_second = validity(values), _PER_SECOND[str(unit_of(values.type))]
    seconds, fraction = _divide(words_of(values) * valid, per_second)
    nanoseconds = fraction * (10**9 // per_second)
    if meaning == "duration":
        return _concatenated(_duration_parts(seconds, nanoseconds), valid)
    if meaning == "time" and (zone := _OFFSET.search(spelling)):
        seconds += (int(zone[2]) * 3600 + int(zone[3] or 0) * 60) * int(f"{zone[1]}1")
    return _concatenated(list(_time_parts(spelling, seconds, nanoseconds)), valid)


def _format(example: str, meaning: str, order: str | None) -> str | None:
    if meaning == "clock":
        return (clock := _CLOCK.fullmatch(example)) and _clock_format(clock)
    for pattern, formats in _DATES.items():
        if date := re.match(rf"{pattern}(?=$|[T ])", example):
            # Where dots divide a date, the day comes first.
            if order is None and formats[0] != formats[1] and "." not in formats[0]:
                return None
            format, rest = formats[order == "mdy"].format(*date.groups()), example[date.end() :]
            if after := _AFTER_DATE.fullmatch(rest):
                return format + after["joint"] + _clock_format(after) + (after["zone"] or "")
            return None if rest else format
    return None


def _clock_format(clock: re.Match[str]) -> str:
    seconds = ":%S%.f" if clock["seconds"] else ""
    return f"%I:%M{seconds}{clock['gap']}%p" if clock["half"] else f"%H:%M{seconds}"


def _of_one_shape(text: pa.Array) -> Iterator[np.ndarray]:
    """The rows of values that differ only in their digits, and so share a format."""
    offsets, data = binary_parts(text)
    zeroed = _DIGITS_AS_ZERO[data[offsets[0] : offsets[-1]]]
    shapes = binary_array(pa.large_binary(), offsets - offsets[0], zeroed).dictionary_encode()
    rows = np.flatnonzero(validity(text))
    numbers = shapes.indices.to_numpy()[rows]
    order = np.argsort(numbers, kind="stable")
    yield from filter(len, np.split(rows[order], np.flatnonzero(np.diff(numbers[order])) + 1))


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
        for part in _DIRECTIVE.split(_OFFSET.sub("%#z", format))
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
        columns = range(*self._match.span(name)) if name in self.words else range(0)
        for count, column in enumerate(columns[:max_digits]):
            number *= 10
            number += self._characters[:, column] & 0xF
            if count > 10:
                np.minimum(number, 10**12, out=number)
        return number

    def nanoseconds(self) -> np.ndarray:
        return self.number("f", 9) * 10 ** max(0, 9 - len(self.words.get("f", "")))


def _parse_times(fields: _Fields, unit: str) -> tuple[np.ndarray, np.ndarray]:
    """The ticks of times or times of day, and which are valid. A leap second rolls over."""
    hour, minute, second = map(fields.number, "HMS")
    valid = (hour < 24) & (minute < 60) & (second <= 60)
    if half := fields.words.get("p"):
        hour = fields.number("I")
        valid &= (hour >= 1) & (hour <= 12)
        hour = hour % 12 + 12 * (half == "PM")
    seconds = hour * 3600 + minute * 60 + second
    if sign := fields.words.get("sign"):
        hours, minutes = fields.number("zH"), fields.number("zM")
        valid &= (hours < 24) & (minutes < 60)
        seconds -= (hours * 3600 + minutes * 60) * int(f"{sign}1")
    if "d" in fields.words:
        days, is_date = _parse_dates(fields)
        seconds += days * _DAY_SECONDS
        valid &= is_date if unit != "ns" else is_date & (np.abs(seconds) <= _MAX_SECONDS)
    else:
        valid &= seconds < _DAY_SECONDS
    per_second = _PER_SECOND[unit]
    return seconds * per_second + fields.nanoseconds() // (10**9 // per_second), valid


def _parse_dates(fields: _Fields) -> tuple[np.ndarray, np.ndarray]:
    """The days since 1970, and which dates exist."""
    year, month, day = map(fields.number, "Ymd")
    if "y" in fields.words:
        year = 1970 + (fields.number("y") + 30) % 100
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
    ticks = np.sign(nanoseconds) * (np.abs(nanoseconds) // (10**9 // _PER_SECOND[unit]))
    return ticks, np.abs(seconds) <= _MAX_SECONDS


def _time_parts(pattern: str, seconds: np.ndarray, nanoseconds: np.ndarray) -> Iterator[np.ndarray]:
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
        elif letter == "p":
            yield np.where(hour < 12, b"AM", b"PM")
        elif letter == "f":
            yield from _fraction_parts(nanoseconds, int(part[2:-1] or 0))
        elif year.min() >= 0 and year.max() <= 9999:
            yield from (_TWO_DIGITS[half] for half in _divide(year, 100))
        else:  # ISO 8601 gives such years a sign.
            distinct, indices = np.unique(year, return_inverse=True)
            yield np.array([(b"%04d" if 0 <= y <= 9999 else b"%+05d") % y for y in distinct])[
                indices
            ]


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
