"""Learns from all of a table's rows what its schema cannot tell, for the columns' readings."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.errors import InputError, listing, notify, quote
from fullcount.kernels import buffers
from fullcount.kernels.columns import (
    cast,
    is_bytes,
    is_list,
    is_text,
    is_whole_decimal,
    list_parts,
    named_columns,
)
from fullcount.kernels.compiler import kernel
from fullcount.kernels.numbers import DEFAULT_NULLS
from fullcount.read_options import ReadOptions
from fullcount.readers import spellings
from fullcount.readers.readings import EITHER_ORDER, Reading, Readings

_NO_VALUE = pa.array(["", *DEFAULT_NULLS])
_LF, _CR = b"\n\r"
_LONGEST_SPELLING = 64

# By meaning, and date order or pair of words: the spellings that give every value back as written.
Senses = Mapping[tuple[str, str | None], list[str]]


@dataclass
class Observed:
    """Of one column. `senses` is None until it has had a value."""

    senses: Senses | None = None
    lengths: frozenset[int] = frozenset()
    has_gaps: bool = False
    has_line_breaks: bool = False
    is_huge: bool = False

    def add(self, column: pa.Array) -> None:
        values = column
        if is_list(column.type):
            lengths, values = list_parts(column)
            if len(lengths := lengths[lengths > 0]):
                self.lengths |= {int(lengths.min()), int(lengths.max())}
            self.has_gaps |= values.null_count > 0
        if values.null_count == len(values):
            return
        if is_text(values.type) or is_bytes(values.type):
            offsets, data = buffers.binary_parts(values)
            self.has_line_breaks |= _has_line_break(data[offsets[0] : offsets[-1]])
            if self.senses != {}:
                self.senses = _shared(self.senses, _senses_of(values))
        elif values.type == pa.uint64() or is_whole_decimal(values.type):
            bounds = pc.min_max(values).as_py()
            self.is_huge |= not -(2**63) <= bounds["min"] <= bounds["max"] < 2**63

    def merge(self, other: "Observed") -> None:
        self.senses = _shared(self.senses, other.senses)
        self.lengths |= other.lengths
        self.has_gaps |= other.has_gaps
        self.has_line_breaks |= other.has_line_breaks
        self.is_huge |= other.is_huge


def observe(observed: dict[str, Observed], batch: pa.RecordBatch) -> None:
    for name, column in named_columns(batch).items():
        observed.setdefault(name, Observed()).add(column)


def complete_readings(
    schema: pa.Schema,
    known: Readings,
    parts: Iterable[Mapping[str, Observed]],
    options: ReadOptions,
) -> dict[str, Reading]:
    """What is `known` from the reader, with each column's type and what was observed of it."""
    observed = {name: Observed() for name in schema.names}
    for part in parts:
        for name in part.keys() & observed.keys():
            observed[name].merge(part[name])
    readings = {}
    for name, kind in zip(schema.names, schema.types, strict=True):
        own, reading = observed[name], known.get(name, Reading()).typed_as(kind)
        is_open = reading.type == "string" and name not in options.types
        readings[name] = replace(
            reading,
            **_settled(name, own.senses or {}, options.date_order) if is_open else {},
            width=min(own.lengths) if is_list(kind) and len(own.lengths) == 1 else None,
            has_gaps=own.has_gaps,
            has_line_breaks=own.has_line_breaks,
            is_huge=own.is_huge,
        )
    if unclear := [name for name, own in readings.items() if own.date_order == EITHER_ORDER]:
        notify(
            f"In {listing(unclear)} the day or the month may come first, so the dates are matched "
            "only as they are written. Set `date_order` to dmy or mdy."
        )
    return readings


def _settled(name: str, senses: Senses, order: str | None) -> dict[str, Any]:
    if not senses:
        return {}
    meaning, orders = next(iter(senses))[0], [own for _, own in senses]
    if order and meaning == "time" and order not in orders:
        raise InputError(
            f"Column {quote(name)} holds dates that cannot be in the order {order}. Correct "
            "`date_order`, or make the column a string in `types`."
        )
    if order not in orders:
        order = None if None in orders else orders[0] if len(orders) == 1 else EITHER_ORDER
    fitting = senses.get((meaning, order), [])
    return {
        "meaning": meaning,
        "date_order": order if meaning == "time" else None,
        "spelling": fitting[0] if fitting else spellings.STANDARD[meaning],
        "respells": bool(fitting) or order == EITHER_ORDER,
    }


def _shared(first: Senses | None, second: Senses | None) -> Senses | None:
    if first is None or second is None:
        return second if first is None else first
    return {
        key: [s for s in own if s in second[key]] for key, own in first.items() if key in second
    }


def _senses_of(values: pa.Array) -> Senses | None:
    """Most text is ruled out by its first value."""
    first = values[int(buffers.validity(values).argmax())].as_py()[:_LONGEST_SPELLING]
    first = first.decode(errors="replace") if isinstance(first, bytes) else first
    if first not in ("", *DEFAULT_NULLS) and spellings.meaning_of(first) is None:
        return {}
    try:
        text = cast(values, pa.string()).unique().drop_null()
    except pa.ArrowInvalid:
        return {}
    if not len(text := text.filter(pc.invert(pc.is_in(text, _NO_VALUE)))):
        return None
    example, senses = text[0].as_py(), dict[tuple[str, str | None], list[str]]()
    if (meaning := spellings.meaning_of(example)) is None:
        return {}
    if meaning == "bool":  # Only one pair of words, since "y" beside "t" is likelier a code.
        possible = spellings.spellings_of(example, meaning, None)
        if not set(pc.ascii_lower(text).to_pylist()) <= set(possible[0].split("/")):
            return {}
        parsed = spellings.parse(text, meaning, None)
        return {(meaning, possible[0]): _giving_back(text, parsed, meaning, possible)}
    for order in (None, "dmy", "mdy") if meaning == "time" else (None,):
        possible = spellings.spellings_of(example, meaning, order)
        if (meaning, None) in senses and possible == spellings.spellings_of(example, meaning, None):
            senses[meaning, order] = senses[meaning, None]
        elif not (parsed := spellings.parse(text, meaning, order)).null_count:
            senses[meaning, order] = _giving_back(text, parsed, meaning, possible)
    return senses


def _giving_back(text: pa.Array, parsed: pa.Array, meaning: str, possible: list[str]) -> list[str]:
    for rows in (16, len(text)):  # Most are ruled out by a few values.
        some, written = parsed.slice(0, rows), text.slice(0, rows)
        possible = [s for s in possible if spellings.spell(some, meaning, s).equals(written)]
    return possible


@kernel
def _has_line_break(data: np.ndarray) -> bool:
    found = False
    for at in range(len(data)):
        found |= (data[np.uint64(at)] == _LF) | (data[np.uint64(at)] == _CR)
    return found
