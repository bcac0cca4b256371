"""Parses the `features` setting. It imports no library, so that checking a config stays quick."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from fullcount.errors import InputError, listing, quote, refuse, suggestion

_TIME_PARTS = ("elapsed", "year", "month", "day", "day_of_year", "weekday", "hour", "minute")
# Each bucket or counted word is held for every row.
_MAX_WIDTH = 10_000
_Check = tuple[Callable[[Any], bool], str]
_EXCLUDING = [("buckets", "log"), ("buckets", "scale"), ("hash", "top"), ("hash", "min_count")]


def _whole(least: int, most: int) -> _Check:
    description = f"a whole number from {least} to {most:,}"
    return lambda value: type(value) is int and least <= value <= most, description


def _is_fill(value: Any) -> bool:
    return value in ("mean", "median") or (type(value) in (int, float) and abs(value) < math.inf)


def _are_parts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(part in _TIME_PARTS for part in value)


def _token_options(most: int) -> dict[str, _Check]:
    return {"min_count": _whole(1, 2**31 - 1), "top": _whole(1, most), "hash": _whole(2, most)}


_VOCABULARY_OPTIONS = {"min_count": _whole(1, 2**31 - 1), "top": _whole(1, 2**31 - 1)}
_OPTIONS: dict[str, dict[str, _Check]] = {
    "number": {
        "fill": (_is_fill, "a number, mean or median"),
        "log": (lambda value: isinstance(value, bool), "true or false"),
        "scale": (lambda value: value in (True, False, "standard", "range"), "standard or range"),
        "buckets": _whole(2, _MAX_WIDTH),
    },
    "category": _token_options(2**31 - 1),
    "time": {"parts": (_are_parts, f"a list of some of {', '.join(_TIME_PARTS)}")},
    "text": _token_options(_MAX_WIDTH),
    "list": _token_options(_MAX_WIDTH),
    "label_mean": _VOCABULARY_OPTIONS,
    "word_score": _VOCABULARY_OPTIONS,
    "ignore": {},
    "auto": {},
}
# An option by itself stands for its encoding.
_IMPLIED = {option: kind for kind in ("number", "category") for option in _OPTIONS[kind]}


@dataclass(frozen=True)
class EncodingSpec:
    """One encoding with its options. `key` is the setting that errors about it name.

    One that `auto` chose is `is_tentative`, and is left out if fitting shows it to be of no use.
    """

    kind: str
    options: Mapping[str, Any] = field(default_factory=dict)
    key: str = field(default="features", compare=False)
    is_tentative: bool = field(default=False, compare=False)


def spec_problems(features: Any) -> Iterator[str]:
    """The mistakes in a `features` setting. Each message starts with its key."""
    if not isinstance(features, Mapping):
        if features != "auto":
            yield f"features must be `auto`, or a line for each column, not {features!r:.60}."
        return
    for pattern, setting in features.items():
        try:
            _parse_specs(f"features.{pattern}", setting)
        except InputError as error:
            yield str(error)


def specs_by_column(
    features: Any, columns: Collection[str], reserved: Collection[str]
) -> dict[str, list[EncodingSpec]]:
    """The specs of the columns that `features` names or matches. Patterns skip `reserved`.

    A name beats any pattern, and a longer pattern a shorter one, so their order does not matter.
    """
    asked = {} if features == "auto" else dict(features)
    parsed = {
        pattern: _parse_specs(f"features.{pattern}", setting) for pattern, setting in asked.items()
    }
    patterns = [pattern for pattern in parsed if pattern not in columns]
    by_column, problems = {name: parsed[name] for name in columns if name in parsed}, []
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in columns):
            fault = "no column matches" if set(pattern) & set("*?[") else "the data has no column"
            hint = suggestion(pattern, columns)
            problems.append(f"features.{pattern}: {fault} {quote(pattern)}. {hint}")
    for name in (name for name in columns if name not in by_column and name not in reserved):
        matching = [pattern for pattern in patterns if fnmatchcase(name, pattern)]
        best = [p for p in matching if _letters(p) == max(map(_letters, matching))]
        if any(parsed[pattern] != parsed[best[0]] for pattern in best):
            problems.append(
                f"features.{best[-1]}: {quote(name)} matches {listing(best)} equally well. Give it "
                "a line of its own."
            )
        by_column |= {name: parsed[best[0]]} if best else {}
    refuse("", problems)
    return by_column


def _letters(pattern: str) -> int:
    return len(pattern.replace("*", ""))


def _parse_specs(key: str, setting: Any) -> list[EncodingSpec]:
    specs = [
        _parse_spec(key, item)
        for item in (setting if isinstance(setting, list) and setting else [setting])
    ]
    if len(specs) > 1 and any(spec.kind == "ignore" for spec in specs):
        raise InputError(f"{key}: `ignore` cannot stand beside an encoding. Remove one.")
    return specs


def _parse_spec(key: str, setting: Any) -> EncodingSpec:
    if isinstance(setting, str):
        setting = {setting: True if setting in _IMPLIED else None}
    if not isinstance(setting, Mapping) or not setting:
        raise InputError(f"{key}: name an encoding. Choose from {listing(_OPTIONS)}.")
    kind, options = next(iter(setting.items()))
    if unknown := [str(name) for name in setting if name not in _OPTIONS and name not in _IMPLIED]:
        hint = suggestion(unknown[0], [*_OPTIONS, *_IMPLIED])
        raise InputError(f"{key}: there is no encoding {quote(unknown[0])}. {hint}")
    if len({_IMPLIED.get(name, f"{name}:") for name in setting}) > 1:
        raise InputError(
            f"{key}: {listing(setting)} are not one encoding. Put options inside theirs, as "
            "{number: {log: true}}, and several encodings in a list."
        )
    if kind in _IMPLIED:
        kind, options = _IMPLIED[kind], setting
    elif kind == "time" and isinstance(options, list):
        options = {"parts": options}
    _check_options(key, kind, options := {} if options is None else options)
    return EncodingSpec(kind, dict(options), key)


def _check_options(key: str, kind: str, options: Any) -> None:
    known = _OPTIONS[kind]
    if not isinstance(options, Mapping):
        raise InputError(f"{key}: the options of {kind} must be `key: value` pairs.")
    for name, value in options.items():
        if name not in known:
            hint = suggestion(str(name), known) if known else "Remove it."
            raise InputError(f"{key}: {kind} has no option {quote(str(name))}. {hint}")
        if not known[name][0](value):
            raise InputError(f"{key}: {name} must be {known[name][1]}, not {value!r:.60}.")
    for first, second in _EXCLUDING:
        if options.get(first) and options.get(second):
            raise InputError(f"{key}: with {first}, {second} would change nothing. Remove one.")
