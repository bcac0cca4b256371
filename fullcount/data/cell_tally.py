"""Counts the cells of a text column by how each is written. Tallies merge in any grouping."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.data import spellings
from fullcount.data.amounts import Amounts, is_amount
from fullcount.data.column_formats import EITHER_ORDER
from fullcount.data.conversion import without_words
from fullcount.data.home_zones import Sightings
from fullcount.data.shapes import rows_by_shape, with_plain_digits
from fullcount.data.times import NO_OFFSET, Times
from fullcount.engine.kernels.buffers import validity, words_of
from fullcount.engine.kernels.numbers import DECIMAL_MARK, GROUPED, TEXT

# A column with more distinct values than this is varied. A tally keeps one more, to tell.
FEW_VALUES = 20
ORDERS = ("dmy", "mdy")
# A word, and what a program writes where it has no number or date.
WORD, ERROR = "word", "error"
ERROR_CELL = r"^(#[A-Z/0]+[!?]|#{2,}|Err:\d+|0000-00-00.*)$"
# Numbers and times have far fewer shapes, so a batch with more is all words.
_MOST_SHAPES = 2000
_LONGEST_TIME = 64
_DOTTED = r"^\D*\d\d?\."
_SHORT_YEAR = r"^\D*\d\d?[-/]\w+[-/](?P<year>\d\d)(?:\D|$)"


class Kind(NamedTuple):
    """How a cell is written.

    Attributes:
        meaning: "number", "time", "clock", "duration", "bool", WORD or ERROR.
        unit: Of a number. For a boolean, its pair of words; for a time, "date" or its precision.
        convention: The decimal mark or date order that it needs, if any. One that fits both with
            different values has EITHER_ORDER, or a "?" and the mark that it holds.
        offset: Of a time that gives one, in seconds.
    """

    meaning: str
    unit: str = ""
    convention: str = ""
    offset: int | None = None


@dataclass(frozen=True)
class Cells:
    """The cells of one kind: the `first` one's row, some `values` and their number `flags`."""

    count: int
    first: int
    values: Counter[str]
    flags: int = 0

    def __add__(self, other: "Cells") -> "Cells":
        values = Counter(dict(sorted((self.values + other.values).items())[: FEW_VALUES + 1]))
        first = min(self.first, other.first)
        return Cells(self.count + other.count, first, values, self.flags | other.flags)


@dataclass
class Tally:
    """Some consecutive `rows` of a column.

    Attributes:
        patterns: By meaning and date order, those that write every such cell back as it was.
        has_null_words: Some cells say that they are missing, other than by being empty.
        sightings: When the times had which offsets.
        short_years: The years that were written with two digits.
    """

    rows: int = 0
    kinds: dict[Kind, Cells] = field(default_factory=dict)
    patterns: dict[tuple[str, str | None], list[str]] = field(default_factory=dict)
    has_null_words: bool = False
    sightings: Sightings = field(default_factory=Sightings)
    short_years: set[int] = field(default_factory=set)

    @classmethod
    def of(cls, text: pa.Array, nulls: Collection[str]) -> "Tally":
        cells = without_words(with_plain_digits(text), [""])
        encoded = without_words(cells, list(nulls)).dictionary_encode()
        tally = cls(len(text), has_null_words=encoded.null_count > cells.null_count)
        if not len(values := encoded.dictionary):
            return tally
        values = values.cast(pa.string())  # Arrays of large strings equal no others.
        rows, codes = np.flatnonzero(validity(encoded)), encoded.indices.drop_null().to_numpy()
        # Values are numbered in the order of their first rows.
        firsts = rows[np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))]
        counts = np.bincount(codes)
        for kind, places, flags in tally._classify(values):
            if len(places):
                kept = places[: FEW_VALUES + 1]
                pairs = zip(values.take(kept).to_pylist(), counts[kept].tolist(), strict=True)
                count, first = int(counts[places].sum()), int(firsts[places].min())
                tally._add(kind, Cells(count, first, Counter(dict(pairs)), flags))
        return tally

    def extend(self, later: "Tally") -> None:
        for kind, cells in later.kinds.items():
            self._add(kind, replace(cells, first=self.rows + cells.first))
        for key, patterns in later.patterns.items():
            self._keep_patterns(key, patterns)
        self.rows += later.rows
        self.has_null_words |= later.has_null_words
        self.sightings += later.sightings
        self.short_years |= later.short_years

    def _add(self, kind: Kind, cells: Cells) -> None:
        self.kinds[kind] = self.kinds[kind] + cells if kind in self.kinds else cells

    def _classify(self, values: pa.Array) -> Iterator[tuple[Kind, np.ndarray, int]]:
        """Divides distinct values by kind. Gives the places of each kind's, and their flags."""
        is_left, groups = np.ones(len(values), bool), _by_meaning(values)
        for meaning, rows in groups.items():
            text = values.take(rows)
            if meaning == "number":
                parts = _number_kinds(text)
            elif meaning.startswith("time"):
                parts = self._time_kinds(text, meaning.removeprefix("time "))
            else:
                parts = self._other_kinds(text, meaning)
            for kind, mask, flags in parts:
                is_left[rows[mask]] = False
                yield kind, rows[mask], flags
        rows = np.flatnonzero(is_left)
        is_error = pc.match_substring_regex(values.take(rows), ERROR_CELL).to_numpy(False)
        yield from ((Kind(ERROR), rows[is_error], 0), (Kind(WORD), rows[~is_error], 0))

    def _time_kinds(self, text: pa.Array, unit: str) -> Iterator[tuple[Kind, np.ndarray, int]]:
        usual, has_dots = spellings.parse_times(text, None), pc.match_substring_regex(text, _DOTTED)
        is_plain = not (usual.clock.null_count or pc.any(has_dots).as_py())
        parsed = {o: usual if is_plain else spellings.parse_times(text, o) for o in ORDERS}
        shared = _time_patterns(text, usual, None) if is_plain else None
        for order, times in parsed.items():
            if times.clock.null_count < len(text):
                self._keep_patterns(("time", order), shared or _time_patterns(text, times, order))
        dmy, mdy = (validity(times.clock) for times in parsed.values())
        is_same = pc.equal(*(t.clock for t in parsed.values())).fill_null(False).to_numpy(False)
        is_unclear = dmy & mdy & ~is_same
        (years,) = (
            pc.extract_regex(text.filter(pa.array(dmy | mdy)), _SHORT_YEAR).drop_null().flatten()
        )
        self.short_years.update(map(int, years.unique().to_pylist()))
        # Where dots divide a date, the day comes first unless other dates show otherwise.
        is_dotted = validity(usual.clock)
        masks = {"": is_same, "dmy": dmy & ~mdy, "mdy": mdy & ~dmy}
        masks |= {"dotted": is_unclear & is_dotted, EITHER_ORDER: is_unclear & ~is_dotted}
        offsets = np.maximum(*(times.offsets for times in parsed.values()))
        clocks = words_of(pc.coalesce(*(times.clock for times in parsed.values())))
        for offset in pa.array(offsets).unique().to_pylist():
            if offset != NO_OFFSET:
                seconds = clocks[(offsets == offset) & ~is_unclear] // 10**6 - offset
                self.sightings += Sightings.of(offset, seconds)
            for convention, mask in masks.items():
                kind = Kind("time", unit, convention, None if offset == NO_OFFSET else offset)
                yield kind, mask & (offsets == offset), 0

    def _other_kinds(self, text: pa.Array, meaning: str) -> Iterator[tuple[Kind, np.ndarray, int]]:
        meaning, _, pair = meaning.partition(" ")
        parsed = spellings.parse(text, meaning)
        if (is_valid := validity(parsed)).any():
            text, parsed = text.filter(parsed.is_valid()), parsed.drop_null()
            possible = spellings.spellings_of(text[0].as_py(), meaning, None)
            fitting = [p for p in possible if spellings.spell(parsed, meaning, p).equals(text)]
            self._keep_patterns((meaning, None), fitting)
        yield Kind(meaning, pair), is_valid, 0

    def _keep_patterns(self, key: tuple[str, str | None], patterns: list[str]) -> None:
        self.patterns[key] = [p for p in self.patterns.get(key, patterns) if p in patterns]


def meaning_of(value: str) -> str | None:
    """What a value looks like, with the pair of words of a boolean and the precision of a time."""
    meaning = spellings.meaning_of(value) if len(value) <= _LONGEST_TIME else None
    if meaning == "bool":
        return f"bool {spellings.spellings_of(value, meaning, None)[0]}"
    if meaning == "time":
        fraction = re.search(r":\d\d\.(\d+)", value)
        unit = ("s", "ms", "us", "ns")[(len(fraction[1]) + 2) // 3] if fraction else "s"
        return f"time {unit if ':' in value else 'date'}"
    is_number = is_amount(value) or re.fullmatch(r"(?i)[-+]?([\d.,]+e[-+]?\d+|nan|inf\w*)", value)
    return meaning or ("number" if is_number else None)


def _by_meaning(values: pa.Array) -> dict[str, np.ndarray]:
    shapes = list(islice(rows_by_shape(values), _MOST_SHAPES + 1))
    groups = defaultdict(list)
    for rows in shapes if len(shapes) <= _MOST_SHAPES else ():
        if meaning := meaning_of(values[rows[0]].as_py()):
            groups[meaning].append(rows)
    return {meaning: np.sort(np.concatenate(parts)) for meaning, parts in groups.items()}


def _number_kinds(text: pa.Array) -> Iterator[tuple[Kind, np.ndarray, int]]:
    amounts = Amounts.of(text)
    with_dot, with_comma = amounts.with_dot, amounts.with_comma
    dot, comma = with_dot & TEXT == 0, with_comma & TEXT == 0
    is_unclear = dot & comma & (with_dot & (DECIMAL_MARK | GROUPED) != 0)
    masks = {"": dot & comma & ~is_unclear, ".": dot & ~comma, ",": comma & ~dot}
    masks |= {
        "?.": is_unclear & (with_dot & GROUPED == 0),
        "?,": is_unclear & (with_dot & GROUPED != 0),
    }
    flags = np.where(dot, with_dot, with_comma)
    for number, unit in enumerate(amounts.units):
        for convention, fits in masks.items():
            mask = fits & (amounts.unit_numbers == number)
            yield Kind("number", unit, convention), mask, int(np.bitwise_or.reduce(flags[mask]))


def _time_patterns(text: pa.Array, times: Times, order: str | None) -> list[str]:
    rows = np.flatnonzero(validity(times.clock))
    possible = spellings.spellings_of(text[rows[0]].as_py(), "time", order)
    for some in (rows[:16], rows):  # Most are ruled out by a few values.
        part, written = Times(times.clock.take(some), times.offsets[some]), text.take(some)
        possible = [p for p in possible if spellings.spell_times(part, p).equals(written)]
    return possible
