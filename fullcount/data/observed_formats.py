"""Completes the columns' formats with what their values show as they pass by."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.data.cell_tally import Tally, meaning_of
from fullcount.data.column_formats import (
    EITHER_ORDER,
    UNCLEAR,
    ColumnFormat,
    ColumnFormats,
    as_written,
)
from fullcount.data.names import is_named_as_birth, name_key
from fullcount.data.type_inference import Hints, infer
from fullcount.engine.kernels import buffers
from fullcount.engine.kernels.columns import (
    cast,
    is_bytes,
    is_list,
    is_text,
    is_whole_decimal,
    list_parts,
    named_columns,
)
from fullcount.engine.kernels.compiler import kernel
from fullcount.engine.kernels.numbers import DEFAULT_NULLS
from fullcount.errors import listing, naming, notify, quote
from fullcount.read_options import ReadOptions

_LF, _CR = b"\n\r"
_FIRST_ROWS = 256


@dataclass
class Observed:
    """What one column's values have shown.

    Attributes:
        tally: Of text that no reader has typed, as in tf.Examples, lists and derived columns. None
            once it is known to be plain text.
        is_shuffled: Of the first whole numbers. None before there are any.
    """

    tally: Tally | None = field(default_factory=Tally)
    lengths: frozenset[int] = frozenset()
    has_gaps: bool = False
    has_line_breaks: bool = False
    is_huge: bool = False
    is_shuffled: bool | None = None

    def add(self, column: pa.Array) -> None:
        values = column
        if is_list(column.type):
            lengths, values = list_parts(column)
            if len(lengths := lengths[lengths > 0]):
                self.lengths |= {int(lengths.min()), int(lengths.max())}
            self.has_gaps |= values.null_count > 0
        if values.null_count == len(values):
            return
        if self.is_shuffled is None and pa.types.is_integer(column.type):
            self.is_shuffled = _is_shuffled(column.slice(0, _FIRST_ROWS).drop_null().to_numpy())
        if is_text(values.type) or is_bytes(values.type):
            offsets, data = buffers.binary_parts(values)
            self.has_line_breaks |= _has_line_break(data[offsets[0] : offsets[-1]])
            self._extend(self.tally and _tally_of(values))
        elif values.type == pa.uint64() or is_whole_decimal(values.type):
            bounds = pc.min_max(values).as_py()
            self.is_huge |= not -(2**63) <= bounds["min"] <= bounds["max"] < 2**63

    def merge(self, other: "Observed") -> None:
        self._extend(other.tally)
        self.lengths |= other.lengths
        self.has_gaps |= other.has_gaps
        self.has_line_breaks |= other.has_line_breaks
        self.is_huge |= other.is_huge
        self.is_shuffled = other.is_shuffled if self.is_shuffled is None else self.is_shuffled

    def _extend(self, later: Tally | None) -> None:
        if self.tally and later:
            self.tally.extend(later)
        else:
            self.tally = None


def observe(
    observed: dict[str, Observed], batch: pa.RecordBatch, typed_text: Collection[str] = ()
) -> None:
    """The reader has judged the text of the columns in `typed_text`."""
    for name, column in named_columns(batch).items():
        if name not in observed:
            observed[name] = Observed(None if name in typed_text else Tally())
        observed[name].add(column)


def complete_formats(
    schema: pa.Schema,
    known: ColumnFormats,
    parts: Iterable[Mapping[str, Observed]],
    options: ReadOptions,
) -> dict[str, ColumnFormat]:
    """Completes the formats `known` to the reader with each column's type and observed values."""
    observed = {name: Observed() for name in schema.names}
    for part in parts:
        for name in part.keys() & observed.keys():
            observed[name].merge(part[name])
    names = {*schema.names, *options.exclude}
    formats, alike = {}, Counter(map(name_key, names))
    for name, kind in zip(schema.names, schema.types, strict=True):
        seen, column_format = observed[name], known.get(name, ColumnFormat()).typed_as(kind)
        if column_format.type == "float" and name not in known:  # They were never text.
            column_format = replace(column_format, other_mark=UNCLEAR)
        if seen.tally and column_format.type == "string" and name not in options.types:
            with naming(f"Column {quote(name)}"):
                hints = Hints(date_order=options.date_order, is_birth=is_named_as_birth(name))
                column_format = _with_meaning(column_format, seen.tally, hints)
        formats[name] = replace(
            column_format,
            width=min(seen.lengths) if is_list(kind) and len(seen.lengths) == 1 else None,
            maps=_enclosing_maps(name, names) if is_list(kind) else None,
            has_gaps=seen.has_gaps,
            has_line_breaks=seen.has_line_breaks,
            has_namesake=alike[name_key(name)] > 1,
            is_huge=seen.is_huge,
            is_shuffled=bool(seen.is_shuffled),
        )
    if unclear := [name for name in formats if formats[name].date_order == EITHER_ORDER]:
        notify(
            f"In {listing(unclear)} the day or the month may come first, so the dates are matched "
            "only as they are written. Set `date_order` to dmy or mdy."
        )
    return formats


def _enclosing_maps(name: str, names: Collection[str]) -> list[str] | None:
    """A map is read as the lists `m.key` and `m.value`, which may have fields of their own."""
    parents = (name[: field.start()] for field in re.finditer(r"\.(key|value)(?=\.|$)", name))
    return [parent for parent in parents if _fields(parent, names) == {"key", "value"}] or None


def _fields(parent: str, names: Collection[str]) -> set[str]:
    inside = (name.removeprefix(f"{parent}.") for name in names if name.startswith(f"{parent}."))
    return {name.partition(".")[0] for name in inside}


def _with_meaning(known: ColumnFormat, tally: Tally, hints: Hints) -> ColumnFormat:
    """The text is stored as it is, so it has a meaning only if all of it does."""
    meanings = {kind.meaning for kind in tally.kinds}
    if len(meanings) != 1 or "number" in meanings:
        return known
    if (inferred := infer(tally, hints)) is None or inferred.odd_kinds:
        return known
    return replace(as_written(inferred.column_format), nulls=known.nulls, is_index=known.is_index)


def _is_shuffled(numbers: np.ndarray) -> bool:
    rises = int((numbers[1:] > numbers[:-1]).sum())
    is_mixed = 4 * min(rises, len(numbers) - 1 - rises) > len(numbers)
    return is_mixed and len(set(numbers.tolist())) == len(numbers)


def _tally_of(values: pa.Array) -> Tally | None:
    """Most text is ruled out by its first value."""
    with suppress(pa.ArrowInvalid):  # Bytes that are not text.
        first = cast(values.slice(int(buffers.validity(values).argmax()), 1), pa.string())[
            0
        ].as_py()
        if first in ("", *DEFAULT_NULLS) or meaning_of(first) not in (None, "number"):
            return Tally.of(cast(values, pa.string()), DEFAULT_NULLS)
    return None


@kernel
def _has_line_break(data: np.ndarray) -> bool:
    has_break = False
    for at in range(len(data)):
        has_break |= (data[np.uint64(at)] == _LF) | (data[np.uint64(at)] == _CR)
    return has_break
