"""Decides from its tally what a column of text holds. This is the one rule for every format.

A column has the type that its cells have, apart from *odd cells*. They may be few, or be a few
words that mark missing values among varied ones.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import add
from typing import NamedTuple

from fullcount.data import spellings
from fullcount.data.amounts import POINT_CURRENCIES, is_currency
from fullcount.data.cell_tally import ERROR, FEW_VALUES, ORDERS, WORD, Cells, Kind, Tally
from fullcount.data.column_formats import EITHER_ORDER, ColumnFormat, meaning_of_other_mark
from fullcount.data.conversion import fits_unit
from fullcount.data.times import PER_SECOND, PLAIN, WRITTEN, zone_name
from fullcount.engine.kernels import numbers
from fullcount.engine.kernels.numbers import DECIMAL_MARK, FRACTION, GROUPED
from fullcount.errors import InputError, listing, quote

# The share of odd cells that a column may have: of varied values, of few values (where a word that
# recurs is one more category), and where the odd cells look like codes, as V58 among diagnoses.
MOST_ODD, _MOST_ODD_OF_FEW, _MOST_CODES = 0.25, 0.01, 0.005
# One odd cell is rare among this many. This many different words can all mean missing.
FEWEST_CELLS, _MOST_MARKERS = 10, 3
# With more different words after its numbers, a column holds something like addresses.
_MOST_UNITS = 5
# A unit or decimal mark that is this much rarer than another is a slip.
_RARE = 0.05
# Debit and credit, which are signs, though no rule says which.
_SIGNS = ("cr", "dr")
_STREET = re.compile(r".+ (st|street|ave|avenue|rd|road|ln|lane|dr|drive|blvd|way|ct|court|pl)")
# Spreadsheets put a year from 30 on in the 1900s. New rows may be a little older than any so far.
_SPREADSHEETS_FIRST, _OLDEST_BIRTH, _SPARE_YEARS = 30, 15, 5
_NAMED_CATEGORY = re.compile(r"\d+([A-Z]+|st|nd|rd|th|-)")  # As 4G, 2WD, 1st or 65-.

_Kinds = Mapping[Kind, Cells]


class Inferred(NamedTuple):
    """A column's format, its odd kinds of cell, and the values among those that mean missing."""

    column_format: ColumnFormat
    odd_kinds: Sequence[Kind] = ()
    markers: Sequence[str] = ()


class Hints(NamedTuple):
    """What a setting or the other columns say.

    Attributes:
        is_declared_text: The file gives columns their types, so whole numbers in text are codes.
        is_birth: The column is named as a date of birth.
    """

    decimal: str | None = None
    date_order: str | None = None
    is_declared_text: bool = False
    is_birth: bool = False


def infer(tally: Tally, hints: Hints) -> Inferred | None:
    """None for plain text. The date order may be EITHER_ORDER. Other doubts raise InputError."""
    counts = _counts(tally.kinds, lambda kind: kind.meaning)
    meaning = max(sorted(counts.keys() - {WORD, ERROR}), key=counts.__getitem__, default=None)
    fitting = {kind: cells for kind, cells in tally.kinds.items() if kind.meaning == meaning}
    if meaning is None or not _is_tolerable(tally, fitting):
        return None
    if meaning == "number":
        return _as_numbers(tally, fitting, hints)
    if meaning == "time":
        return _as_times(tally, fitting, hints)
    # A boolean has one pair of words, since "y" beside "t" is likelier a code.
    if meaning == "bool" and len(tally.kinds) > 1:
        return None
    return _with_odd_kinds(_as_text(meaning, tally.patterns[meaning, None]), tally, fitting)


def _counts(kinds: _Kinds, key: Callable[[Kind], str]) -> Counter[str]:
    counts = Counter[str]()
    for kind, cells in kinds.items():
        counts[key(kind)] += cells.count
    return counts


def _with_odd_kinds(column_format: ColumnFormat, tally: Tally, fitting: _Kinds) -> Inferred:
    """A marker may look like another type, as T among numbers or 0 among dates."""
    odd_kinds = [kind for kind in tally.kinds if kind not in fitting]
    meanings = {kind.meaning for kind in fitting}
    words = (tally.kinds[kind].values for kind in odd_kinds if kind.meaning not in meanings)
    markers = [w for counts in words if len(counts) <= FEW_VALUES for w in counts if counts[w] > 1]
    return Inferred(column_format, odd_kinds, sorted(markers))


def _is_tolerable(tally: Tally, fitting: _Kinds) -> bool:
    """Whether the cells that are not `fitting` can be taken for missing."""
    others = [c for kind, c in tally.kinds.items() if kind not in fitting and kind.meaning != ERROR]
    if not (others and fitting):
        return bool(fitting)
    odd, fit = reduce(add, others), reduce(add, fitting.values())
    share, meaning = odd.count / (odd.count + fit.count), next(iter(fitting)).meaning
    if odd.count == 1 and fit.count + 1 >= FEWEST_CELLS:
        return True
    if len(fit.values) <= FEW_VALUES:
        return share <= (_MOST_ODD_OF_FEW if meaning == "number" else MOST_ODD)
    if len(odd.values) <= _MOST_MARKERS:
        return True
    is_whole = not fit.flags & FRACTION
    codes = [v for v in odd.values if any(map(str.isdigit, v)) and (is_whole or v[0].isalpha())]
    are_codes = meaning == "number" and len(codes) > _MOST_MARKERS
    return share <= (_MOST_CODES if are_codes else MOST_ODD)


def _as_numbers(tally: Tally, amounts: _Kinds, hints: Hints) -> Inferred | None:
    cells, unit = reduce(add, amounts.values()), _main_unit(amounts)
    if len(cells.values) <= FEW_VALUES and all(map(_NAMED_CATEGORY.fullmatch, cells.values)):
        return None
    if any(_STREET.fullmatch(kind.unit) for kind in amounts):
        return None
    fitting = {kind: amounts[kind] for kind in amounts if fits_unit(kind.unit, unit)}
    in_other_units = sum(amounts[kind].count for kind in amounts if kind not in fitting)
    if in_other_units > max(1, _MOST_ODD_OF_FEW * cells.count) or unit in _SIGNS:
        _refuse_units(amounts)
        return None
    is_bare = len(fitting) == len(tally.kinds) and not tally.has_null_words
    if not _is_tolerable(tally, fitting) or (not unit and _are_codes(fitting, hints, is_bare)):
        return None
    if cells.flags & (numbers.BEYOND_FLOAT if cells.flags & FRACTION else numbers.BEYOND_INT):
        return None
    if unit == "%":
        _refuse_bare_percentages(fitting)
    mark = _decimal_mark(fitting, unit, hints.decimal)
    has_fractions = unit == "%" or any(
        kind.convention == f"?{mark}" if "?" in kind.convention else fitting[kind].flags & FRACTION
        for kind in fitting
    )
    column_format = ColumnFormat(
        "float" if has_fractions else "int", decimal=mark, amount_unit=unit or None
    )
    if has_fractions and mark:
        marks = {kind.convention for kind in fitting}
        is_grouped = any(c.flags & GROUPED for k, c in fitting.items() if k.convention == mark)
        has_thousands = is_grouped or bool(marks & {"?.", "?,"} - {f"?{mark}"})
        meaning = meaning_of_other_mark(has_thousands, f"?{mark}" in marks)
        column_format = replace(column_format, other_mark=meaning)
    return _with_odd_kinds(column_format, tally, fitting)


def _main_unit(amounts: _Kinds) -> str:
    """A bare number is in any unit, except that 85123 is another code than 85123A."""
    units = _counts(amounts, lambda kind: kind.unit)
    unit = max(sorted(units.keys() - {""}), key=units.__getitem__, default="")
    if not unit or is_currency(unit):
        return unit
    values = (value for kind in amounts if kind.unit == unit for value in amounts[kind].values)
    is_code = units[""] > 1 and all(re.fullmatch(r"\d+[A-Za-z]+", value) for value in values)
    return "" if is_code or units[unit] < _RARE * units[""] else unit


def _are_codes(amounts: _Kinds, hints: Hints, is_bare: bool) -> bool:
    """Whether numbers would not keep them, as 02134, or are not meant, as in 1,2 or 10.100.200.

    `is_bare` says that no other cell could be why a typed file has them as text.
    """
    cells, marks = reduce(add, amounts.values()), {kind.convention for kind in amounts}
    if "," in marks and "." not in marks and hints.decimal != ",":
        return hints.decimal == "." or not cells.flags & DECIMAL_MARK
    if cells.flags & numbers.LEADING_ZERO:  # Padded amounts all have as many decimals.
        decimals = {len(re.sub(r"^[^.,]*|\D*$", "", value)) for value in cells.values}
        return len(decimals) > 1 or not cells.flags & DECIMAL_MARK
    if hints.is_declared_text and _are_versions(cells):
        return True
    is_digits = all(re.fullmatch(r"-?\d+", value) for value in cells.values)
    return hints.is_declared_text and is_bare and is_digits and not cells.flags & FRACTION


def _are_versions(cells: Cells) -> bool:
    """Whether few values include two that numbers would merge, as 3.1 and 3.10."""
    dotted = [value for value in cells.values if re.fullmatch(r"\d+\.\d*[1-9]0*", value)]
    return len(cells.values) <= FEW_VALUES and len({v.rstrip("0") for v in dotted}) < len(dotted)


def _refuse_units(amounts: _Kinds) -> None:
    """Varied amounts would be useless as categories. A letter after a whole number is a seat."""
    cells, units = reduce(add, amounts.values()), sorted({kind.unit for kind in amounts})
    is_measured = cells.flags & DECIMAL_MARK or any(len(u) > 1 or is_currency(u) for u in units)
    is_varied = any(len(of_kind.values) > FEW_VALUES for of_kind in amounts.values())
    if is_measured and is_varied and len(units) <= _MOST_UNITS:
        examples = {kind.unit: min(amounts[kind].values) for kind in amounts}
        raise InputError(
            f"its numbers are in different units, as in {listing(examples.values())}. Convert them "
            "to one, or make the column a string in `types` and compute the amount under `derive`."
        )


def _refuse_bare_percentages(amounts: _Kinds) -> None:
    bare = (value for kind, cells in amounts.items() if not kind.unit for value in cells.values)
    for value in sorted(bare):
        if value.lstrip("-+0")[:1].isdigit() and value != "1":
            raise InputError(
                f"among percentages, {quote(value)} may or may not be one. Add its sign, or make "
                "the column a string in `types`."
            )


def _decimal_mark(amounts: _Kinds, unit: str, hinted: str | None) -> str | None:
    """None if the cells use both, and each shows which."""
    conventions = _counts(amounts, lambda kind: kind.convention)
    commonest = max(conventions["."], conventions[","])
    shown = {mark for mark in ".," if conventions[mark] > _RARE * commonest}
    unclear = [cells for kind, cells in amounts.items() if "?" in kind.convention]
    if len(shown) == 1:
        return shown.pop()
    if not unclear:
        return None if shown else hinted or "."
    if not shown and (hinted or unit.endswith(POINT_CURRENCIES)):
        return hinted or "."
    if not (shown or "?," in conventions or is_currency(unit) or (unit and "" in conventions)):
        return "."
    raise InputError(
        f"{quote(min(unclear[0].values))} could have decimals or thousands, and no other cell "
        "tells. Set `decimal` to '.' or ','."
    )


def _as_times(tally: Tally, times: _Kinds, hints: Hints) -> Inferred:
    order = _date_order(times, hints.date_order)
    fitting = {k: cells for k, cells in times.items() if k.convention not in {*ORDERS} - {order}}
    patterns = tally.patterns.get(("time", order if order in ORDERS else ORDERS[0]), [])
    units = {kind.unit for kind in fitting} - {"date"}
    offsets = {kind.offset for kind in fitting if kind.unit != "date"}
    if None in offsets and len(offsets) > 2:
        plain = min(
            min(c.values) for k, c in fitting.items() if k.offset is None and k.unit in units
        )
        raise InputError(
            f"{quote(plain)} has no time zone, and the other times have several. Give it one, or "
            "make the column a `time` in `types`, which takes it as UTC."
        )
    zones = [zone_name(offset) for offset in offsets if offset is not None]
    zone = WRITTEN if len(zones) > 1 else zones[0] if zones else PLAIN
    column_format = replace(_as_text("time", patterns), date_order=order, zone=zone)
    if years := sorted(tally.short_years):
        column_format = replace(column_format, first_year=_first_year(years, hints.is_birth))
    if zone == WRITTEN:
        column_format = replace(column_format, home_zone=tally.sightings.home_zone())
    if order == EITHER_ORDER:
        return Inferred(replace(column_format, respells=True))
    has_offsets = offsets - {None, 0}
    if not patterns:
        spelling = spellings.WITH_OFFSET if has_offsets else spellings.STANDARD["time"]
        spelling = spelling.removesuffix("" if zones else "Z") if units else "%Y-%m-%d"
        column_format = replace(column_format, spelling=spelling)
    # No type of Arrow's holds each row's offset, and the pipeline's times are in microseconds.
    if not has_offsets and "ns" not in units:
        unit, kind = (
            max(units, key=PER_SECOND.__getitem__, default=None),
            "time" if units else "date",
        )
        column_format = replace(
            column_format, type=kind, unit=unit, is_utc=bool(zones), meaning=None, respells=True
        )
    return _with_odd_kinds(column_format, tally, fitting)


def _first_year(years: Sequence[int], is_birth: bool) -> int:
    """Years of two digits start after the longest stretch that has none, as 29 to 99 to 05 do."""
    usual = spellings.FIRST_YEAR % 100
    gaps = {year: (year - years[at - 1] - 1) % 100 for at, year in enumerate(years)}
    if is_birth and any(_SPREADSHEETS_FIRST <= year < usual for year in years):
        first = max((year for year in years if year >= _OLDEST_BIRTH), key=gaps.__getitem__)
        return 1900 + first - min(_SPARE_YEARS, gaps[first] // 2)
    first = max(years, key=gaps.__getitem__)
    if (first - usual) % 100 <= gaps[first]:  # The usual century starts within that stretch.
        return spellings.FIRST_YEAR
    century = 2000 if first == years[0] and first < _SPREADSHEETS_FIRST else 1900
    return century + first - min(_SPARE_YEARS, gaps[first] // 2)


def _date_order(times: _Kinds, stated: str | None) -> str | None:
    counts = _counts(times, lambda kind: kind.convention)
    shown = max(ORDERS, key=counts.__getitem__) if counts.keys() & ORDERS else None
    order = stated or shown
    other = next((cells for k, cells in times.items() if k.convention in {*ORDERS} - {order}), None)
    if other and (counts[ORDERS[order == "dmy"]] > 1 or counts.total() < FEWEST_CELLS):
        remedy = "Correct `date_order`" if stated else "Write all dates in one order"
        raise InputError(
            f"{quote(min(other.values))} cannot be in the order {order}. {remedy}, or make the "
            "column a string in `types`."
        )
    return order or (EITHER_ORDER if EITHER_ORDER in counts else None)


def _as_text(meaning: str, patterns: Sequence[str]) -> ColumnFormat:
    spelling = patterns[0] if patterns else spellings.STANDARD[meaning]
    return ColumnFormat(meaning=meaning, spelling=spelling, respells=bool(patterns))
