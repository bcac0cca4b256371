"""Text that spells a time, a time of day, a duration or a yes/no: parsing it, and writing it.

A spelling is a strftime format whose zone, if it has one, is written out. For a yes/no it is the
two words, as "True/False".
"""

import re
from collections.abc import Iterator
from datetime import timedelta
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.engine.kernels.buffers import binary_array, binary_parts, validity

# For values that came in several spellings.
STANDARD = {
    "bool": "true/false",
    "time": "%Y-%m-%dT%H:%M:%S%.fZ",
    "clock": "%H:%M:%S%.f",
    "duration": "days",
}
_WORD_PAIRS = (("true", "false"), ("yes", "no"), ("t", "f"), ("y", "n"))
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
# By pattern, the format where days come first and where months do. {0} and {1} are its groups.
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
_DIGITS_AS_ZERO = np.frombuffer(bytes.maketrans(b"123456789", b"0" * 9), np.uint8)


def meaning_of(example: str) -> str | None:
    """What one value looks like."""
    if any(example.lower() in pair for pair in _WORD_PAIRS):
        return "bool"
    if re.fullmatch(_DURATION, example) and example.strip("-PT"):
        return "duration"
    return next((name for name in ("time", "clock") if _format(example, name, "dmy")), None)


def spellings_of(example: str, meaning: str, order: str | None) -> list[str]:
    """Every spelling that might give this value, the likeliest first."""
    if meaning == "bool":
        pairs = ("/".join(pair) for pair in _WORD_PAIRS if example.lower() in pair)
        return [case(pair) for pair in pairs for case in (str.lower, str.title, str.upper)]
    if meaning == "duration":
        return [STANDARD[meaning]]
    if (format := _format(example, meaning, order)) is None:
        return []
    fractions = ("", "%.3f", "%.6f", "%.9f", "%.f")
    found = (
        re.sub("%([HI])", rf"%{hour}\1", re.sub("%([dm])", rf"%{day}\1", format)).replace("%.f", f)
        for day, hour, f in product(("", "-"), ("", "-"), fractions)
    )
    return list(dict.fromkeys(found))


def parse(text: pa.Array, meaning: str, order: str | None, unit: str = "us") -> pa.Array:
    """Null where the text is no such value. A time comes without a zone, as UTC.

    Without an `order` of "dmy" or "mdy", that includes dates such as 1/2/2024 and 25/2/2024.
    """
    if meaning == "bool":
        words = pa.array([word for pair in (*_WORD_PAIRS, ("1", "0")) for word in pair])
        places = pc.index_in(pc.ascii_lower(text), value_set=words)
        return pc.equal(pc.bit_wise_and(places, 1), 0)
    if meaning == "duration":
        return _parse_durations(text, unit)
    ticks, valid = np.zeros(len(text), np.int64), np.zeros(len(text), bool)
    for rows in _of_one_shape(text):
        if format := _format(text[rows[0]].as_py(), meaning, order):
            parsed = _parse_alike(text.take(rows), meaning, format, unit)
            ticks[rows], valid[rows] = parsed.fill_null(0).to_numpy(), validity(parsed)
    return pa.array(ticks, mask=~valid).view(_parsed_type(meaning, unit))


def spell(values: pa.Array, meaning: str, spelling: str) -> pa.Array:
    """The text for what `parse` gives."""
    if meaning == "bool":
        return pc.if_else(values, *spelling.split("/"))
    if meaning == "duration":
        distinct = values.cast(pa.int64()).dictionary_encode()
        words = [str(own) for own in distinct.dictionary.view(values.type).to_pandas()]
        return pa.array(words, pa.string()).take(distinct.indices)
    import polars

    series = polars.Series(values)
    if meaning == "time" and (zone := _OFFSET.search(spelling)):
        series += timedelta(hours=int(zone[2]), minutes=int(zone[3] or 0)) * int(f"{zone[1]}1")
    return series.dt.to_string(spelling).to_arrow().cast(pa.string())


def _parsed_type(meaning: str, unit: str) -> pa.DataType:
    return pa.timestamp(unit) if meaning == "time" else pa.time64("ns")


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


def _clock_format(found: re.Match[str]) -> str:
    seconds = ":%S%.f" if found["seconds"] else ""
    return f"%I:%M{seconds}{found['gap']}%p" if found["half"] else f"%H:%M{seconds}"


def _of_one_shape(text: pa.Array) -> Iterator[np.ndarray]:
    """The rows of values that differ only in their digits, and so share a format."""
    offsets, data = binary_parts(text)
    zeroed = _DIGITS_AS_ZERO[data[offsets[0] : offsets[-1]]]
    shapes = binary_array(pa.large_binary(), offsets - offsets[0], zeroed).dictionary_encode()
    rows = np.flatnonzero(validity(text))
    numbers = shapes.indices.to_numpy()[rows]
    order = np.argsort(numbers, kind="stable")
    yield from filter(len, np.split(rows[order], np.flatnonzero(np.diff(numbers[order])) + 1))


def _parse_alike(text: pa.Array, meaning: str, format: str, unit: str) -> pa.Array:
    import polars

    kind = polars.Time if meaning == "clock" else polars.Datetime(unit)
    parsed = polars.Series(text).str.strptime(kind, _OFFSET.sub("%#z", format), strict=False)
    return parsed.to_physical().to_arrow()


def _parse_durations(text: pa.Array, unit: str) -> pa.Array:
    """As pandas, Python and ISO 8601 write them."""
    import pandas

    fits = pc.match_substring_regex(text, rf"^({_DURATION}|\d+:\d\d:[\d.]+)$")
    distinct = pc.if_else(fits, text, None).dictionary_encode()
    parsed = pandas.to_timedelta(distinct.dictionary.to_numpy(False), errors="coerce")
    return pa.array(parsed).cast(pa.duration(unit), safe=False).take(distinct.indices)
