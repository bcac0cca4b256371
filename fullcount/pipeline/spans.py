"""Fills in the {SPAN}, {VERSION} and date fields of split patterns, by TFX's rules."""

import glob
import os
import re
from collections.abc import Mapping
from datetime import date

from fullcount.errors import InputError, quote
from fullcount.storage.paths import is_remote

FIELD = re.compile(r"\{(SPAN|VERSION|YYYY|MM|DD)(?::([^}]*))?\}")
_DATE_WIDTHS = {"YYYY": "4", "MM": "2", "DD": "2"}
_COMBINATIONS = [
    sorted([*span, *version]) for span in (["SPAN"], _DATE_WIDTHS) for version in ([], ["VERSION"])
]
_WILDCARDS = {r"\*": "[^/]*", r"\?": "[^/]", r"\[!": "[^", r"\[": "[", r"\]": "]", r"\-": "-"}


def has_spans(patterns: Mapping[str, str]) -> bool:
    return any(map(FIELD.search, patterns.values()))


def find_span(
    base: str, patterns: Mapping[str, str], wanted: int | None
) -> tuple[dict[str, str], int, int | None]:
    """The patterns for the latest version of the `wanted` or the latest span, and those numbers."""
    if is_remote(base):
        raise InputError(
            f"{base}: spans cannot be looked for in an object store. Put the span's number in the "
            "pattern."
        )
    found = {name: _latest(base, pattern, wanted) for name, pattern in patterns.items()}
    (span, version), *others = dict.fromkeys(latest[:2] for latest in found.values())
    if others:
        spans = ", ".join(f"{name} has {quote(latest[2])}" for name, latest in found.items())
        raise InputError(
            f"{base}: the splits end at different spans or versions: {spans}. Add the files that "
            "are missing."
        )
    return {name: latest[2] for name, latest in found.items()}, span, version


def _latest(base: str, pattern: str, wanted: int | None) -> tuple[int, int | None, str]:
    place, widths = os.path.join(base, pattern), dict(fields := FIELD.findall(pattern))
    if sorted(name for name, _ in fields) not in _COMBINATIONS or not all(
        re.fullmatch(r"([1-9]\d*)?", width) for width in widths.values()
    ):
        raise InputError(
            f"{place}: each pattern needs one {{SPAN}} or one each of {{YYYY}}, {{MM}} and {{DD}}, "
            "and may have one {VERSION}. A width is written {SPAN:3}."
        )
    regex, found = re.escape(FIELD.sub("\0", os.path.normpath(place))), []
    for wildcard, meaning in _WILDCARDS.items():
        regex = regex.replace(wildcard, meaning)
    for name, width in widths.items():
        digits = _DATE_WIDTHS.get(name, width) or "1,"
        regex = regex.replace("\0", rf"(?P<{name}>\d{{{digits}}})", 1)
    for path in glob.glob(FIELD.sub("*", place)):
        try:
            texts = re.fullmatch(regex, os.path.normpath(path)).groupdict()  # type: ignore[union-attr]
            numbers = {name: int(text) for name, text in texts.items()}
            if "SPAN" not in numbers:
                day = date(*(numbers[name] for name in _DATE_WIDTHS))
                numbers["SPAN"] = (day - date(1970, 1, 1)).days
        except (AttributeError, ValueError):
            if wanted is not None:
                continue
            raise InputError(
                f"{path} has no number or date where {quote(pattern)} has a field. Move it away."
            ) from None
        if wanted in (None, numbers["SPAN"]):
            filled = FIELD.sub(lambda field: texts[field[1]], pattern)  # noqa: B023
            found.append((numbers["SPAN"], numbers.get("VERSION"), filled))
    if not found:
        span = "" if wanted is None else f" for span {wanted}"
        raise InputError(f"{place}: no data files found{span}. Check the pattern.")
    return max(found)
