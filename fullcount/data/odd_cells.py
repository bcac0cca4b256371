"""In a file that a model scores, a rare cell that is not of its column's type is missing."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.data.cell_tally import ERROR_CELL
from fullcount.data.column_formats import ColumnFormats, typed
from fullcount.data.conversion import ConversionError, converted, odd_rows
from fullcount.data.readers.dataset import Dataset, InputUnit
from fullcount.data.type_inference import FEWEST_CELLS, MOST_ODD
from fullcount.engine import OddCells
from fullcount.engine.kernels.columns import cast, count_true, make_batch, named_columns
from fullcount.errors import InputError, notify, quote


@dataclass(frozen=True)
class OddRows:
    """A column's odd cells in some rows. `errors` are a spreadsheet's, and may be any number."""

    count: int
    errors: int
    first: int
    example: str

    def are_slips(self, rows: int) -> bool:
        """Whether they are few enough, among so many rows, to be scored as missing."""
        words = self.count - self.errors
        return not words or (words <= MOST_ODD * rows and rows >= FEWEST_CELLS)


def with_later(
    earlier: Mapping[str, OddRows], later: Mapping[str, OddRows], rows_before: int
) -> dict[str, OddRows]:
    """By column, the odd cells of some rows and of those that follow them."""
    total = dict(earlier)
    for name, odd in later.items():
        first = earlier.get(name) or OddRows(0, 0, rows_before + odd.first, odd.example)
        total[name] = replace(
            first, count=first.count + odd.count, errors=first.errors + odd.errors
        )
    return total


def converted_or_missing(
    batch: pa.RecordBatch, formats: ColumnFormats
) -> tuple[pa.RecordBatch, dict[str, OddRows]]:
    try:
        return converted(batch, formats), {}
    except ConversionError:
        cleaned, odd = _without_odd_cells(batch, formats)
        return converted(cleaned, formats), odd


def _without_odd_cells(
    batch: pa.RecordBatch, formats: ColumnFormats
) -> tuple[pa.RecordBatch, dict[str, OddRows]]:
    columns, found = named_columns(batch), {}
    for name, column in columns.items():
        if name in formats and (is_odd := odd_rows(column, formats[name], name)).any():
            odd = cast(column.filter(pa.array(is_odd)), pa.string())
            errors = count_true(pc.match_substring_regex(odd, ERROR_CELL))
            found[name] = OddRows(len(odd), errors, int(np.argmax(is_odd)), odd[0].as_py())
            columns[name] = column.take(pa.array(np.arange(len(column)), mask=is_odd))
    return make_batch(columns, batch.num_rows), found


def check_odd_cells(
    dataset: Dataset, by_unit: Sequence[Mapping[str, OddRows]], rows: int, formats: ColumnFormats
) -> None:
    """Reports each column's odd cells, or refuses them if they are too many to be slips."""
    columns = defaultdict[str, list[tuple[InputUnit, OddRows]]](list)
    for unit, found in zip(dataset.units, by_unit, strict=True):
        for name, odd in found.items():
            columns[name].append((unit, odd))
    for name, parts in columns.items():
        (unit, first), count = parts[0], sum(odd.count for _, odd in parts)
        (place,), errors = dataset.places(unit, [first.first]), sum(odd.errors for _, odd in parts)
        if not replace(first, count=count, errors=errors).are_slips(rows):
            kind = formats[name].amount_unit or typed(formats[name]).type
            raise InputError(
                f"{unit.source}, {place}: column {quote(name)} was read as {kind} in training, but "
                f"holds {quote(first.example)}. If that marks a missing value, add it to "
                "`null_values`."
            )
        notify(
            f"{OddCells(count, unit.source, place).describe(name)} It is {quote(first.example)}."
        )
