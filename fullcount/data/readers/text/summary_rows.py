"""Finds the rows that are no data: notes below a table, and totals.

A row is totals if it looks so and its numbers add up, since "Total" is also a company.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fullcount.data.amounts import Amounts, is_amount
from fullcount.data.conversion import without_words
from fullcount.data.readers.bad_rows import NOTES, TOTALS
from fullcount.data.readers.dataset import Planning
from fullcount.data.readers.text.cells import NUMBERS, TEXTS, ColumnPlan, build_columns
from fullcount.data.readers.text.dialect import Dialect
from fullcount.data.readers.text.header import has_value, is_value
from fullcount.data.readers.text.prescan import (
    RowRules,
    Scanned,
    TextRange,
    classify_records,
    read_tokens,
)
from fullcount.data.readers.text.tokenizer import EMPTY_LINE, ONLY_DELIMITERS, ROW, tokenize
from fullcount.data.shapes import with_plain_digits
from fullcount.engine import Receipt
from fullcount.engine.kernels.buffers import validity, view
from fullcount.engine.kernels.numbers import DOT, TEXT, spellings
from fullcount.errors import InputError, quote

_TOTAL = re.compile(
    r"(?i)\W*((grand |sub-?)?total[se]?( .*)?|.* totals?"
    r"|sum(me|a)?|gesamt\w*|totaal|合計|[合总]计|итого)\W*"
)
_STATISTIC = re.compile(r"(?i)\W*(average|avg|mean|median|min(imum)?|max(imum)?|count|std|all)\W*")
_NOTE = re.compile(
    r"(?i)[#*©(].* .*|\W*(sources?|notes?|\w+ed( \w+)?)\s*:.*|\W*\d+ (rows?|records?)\b.*"
)
# The columns that are added up, and the rows above which an unlabelled sum is no coincidence.
_MOST_COLUMNS, _FEWEST_ROWS = 32, 10
# Totals are often of unrounded numbers.
_TOLERANCE = 1e-3
# The share of labelled rows that must add up, for all of them to be subtotals.
_SUBTOTALS_SHARE = 0.8

# By a range's position in its file and a record's number in the range, why it is left out.
LeftOut = dict[tuple[int, int], str]


class _Suspect(NamedTuple):
    """A row that may be totals. `is_last` says that only such rows and notes follow it."""

    position: int
    record: int
    label: str
    is_last: bool


@dataclass(frozen=True)
class _SumRange(TextRange):
    """Asks for the sums of `columns` between the `records`."""

    records: Sequence[int] = ()
    columns: Sequence[int] = ()


@dataclass
class _Sums:
    """The suspects' numbers, and the sums and counts of the rows before each and after the last."""

    numbers: list[np.ndarray] = field(default_factory=list)
    between: list[np.ndarray] = field(default_factory=list)


def find_summary_rows(files: Sequence[Scanned], planning: Planning) -> list[LeftOut]:
    """In scoring every row gets a prediction, so only notes that are no rows are left out."""
    left_out: list[LeftOut] = []
    suspects: dict[int, list[_Suspect]] = {}
    units: list[_SumRange] = []
    for number, ranges in enumerate(files):
        dialect, last = ranges[0][0].dialect, len(ranges) - 1
        tail = list(_tail(ranges)) if len(dialect.names) > 1 and not _ends_plainly(ranges) else []
        notes = _count_notes(tail, ranges, keeps_rows=bool(planning.scoring))
        left_out.append({(last, record): NOTES for record, cells in tail[:notes] if any(cells)})
        if left_out[-1] or planning.scoring or any(s.dropped[TOTALS] for _, s in ranges):
            continue  # Totals are looked for once the notes are gone.
        if found := _suspects([row for row in tail if row[1]], ranges):
            suspects[number] = found
            units += _sum_ranges(ranges, found)
    receipts = iter(planning.prescan(_add_up, units, "Checking totals"))
    for number, found in suspects.items():
        sums = [next(receipts).value for _ in files[number]]
        totals = _totals(found, sums, files[number][0][0].dialect)
        left_out[number] |= {(row.position, row.record): TOTALS for row in totals}
    return left_out


def _tail(ranges: Scanned) -> Iterator[tuple[int, list[str]]]:
    """The number and the cells of the file's last records, from the last. A blank one has none."""
    unit, scan = ranges[-1]
    tokens = tokenize(view(scan.tail), unit.dialect.syntax, final=True)
    for record in reversed(range(count := len(tokens.kinds))):
        if (kind := tokens.kinds[record]) not in (ROW, EMPTY_LINE, ONLY_DELIMITERS):
            return
        cells = tokens.texts(record, unit.dialect.syntax) if kind == ROW else []
        if (number := scan.records - count + record) not in unit.left_out:
            yield number, [cell.strip() for cell in cells]


def _ends_plainly(ranges: Scanned) -> bool:
    """Whether the last record is neither a note nor a total, which spares reading those above."""
    _, cells = next(_tail(ranges), (0, []))
    return len(cells) == len(ranges[0][0].dialect.names) and len(_first_words(cells)) > 1


def _first_words(cells: Sequence[str]) -> list[str]:
    """Up to two of the cells that are text. A row of totals has at most one, its label."""
    return list(islice((cell for cell in cells if has_value(cell) and not is_value(cell)), 2))


def _count_notes(tail: Sequence[tuple[int, list[str]]], ranges: Scanned, keeps_rows: bool) -> int:
    """How many of the `tail`'s records are notes or blank. A row that was cut short is neither."""
    width, first_column = len(ranges[0][0].dialect.names), ranges[-1][1].evidence[0]
    is_numeric, count = first_column[NUMBERS] > 2 * first_column[TEXTS], 0
    for index, (_, cells) in enumerate(tail):
        if not cells:
            count = index + 1  # What follows a blank row is set apart.
            continue
        is_phrase = " " in cells[0] and not any(cells[1:]) and not is_value(cells[0])
        is_marked = _NOTE.fullmatch(cells[0]) and (is_phrase or len(cells) != width)
        if not (is_phrase or is_marked) or (keeps_rows and len(cells) == width):
            break
        count = index + 1 if is_marked or is_numeric else count
    return count


def _suspects(last_rows: Sequence[tuple[int, list[str]]], ranges: Scanned) -> list[_Suspect]:
    if any(scan.fault for _, scan in ranges):
        return []
    found = {
        (position, record): _Suspect(position, record, label, False)
        for position, (_, scan) in enumerate(ranges)
        for record, label in (scan.labelled or {}).items()
        if _TOTAL.fullmatch(label)
    }
    for index, (record, cells) in enumerate(last_rows):
        label, *more = _first_words(cells) or [""]
        is_labelled = _TOTAL.fullmatch(label) or _STATISTIC.fullmatch(label)
        if more or not (is_labelled or _stands_out(cells, last_rows[index + 1 :])):
            break
        found[len(ranges) - 1, record] = _Suspect(len(ranges) - 1, record, label, True)
    return sorted(found.values())


def _stands_out(cells: Sequence[str], above: Sequence[tuple[int, list[str]]]) -> bool:
    """Whether most of its numbers are over twice as large as any just above."""
    rows = [row for _, row in above if len(row) == len(cells)]
    sizes = {at: size for at, cell in enumerate(cells[:_MOST_COLUMNS]) if (size := _size(cell))}
    larger = [at for at in sizes if not any(sizes[at] <= 2 * _size(row[at]) for row in rows)]
    return len(rows) >= _FEWEST_ROWS and 2 * len(larger) > len(sizes)


def _size(cell: str) -> float:
    """Roughly how large an amount is, without the cost of parsing a column."""
    try:
        return abs(float(cell))
    except ValueError:
        digits = re.sub(r"[.,]\d\d?\D*$|\D", "", cell) if is_amount(cell) else ""
        return float(digits or 0)


def _numbers(text: pa.Array, mark: str) -> np.ndarray:
    text = without_words(with_plain_digits(text), [""])
    amounts = Amounts.of(text)
    flags, has_comma = amounts.flags(mark)
    digits = amounts.digits(validity(text) & (flags & TEXT == 0), has_comma)
    return digits.cast(pa.float64()).to_numpy(zero_copy_only=False)


def _sum_ranges(ranges: Scanned, suspects: Sequence[_Suspect]) -> Iterator[_SumRange]:
    columns = range(min(_MOST_COLUMNS, len(ranges[0][0].dialect.names)))
    for position, (unit, _) in enumerate(ranges):
        records = [row.record for row in suspects if row.position == position]
        yield _SumRange(**vars(unit), records=records, columns=columns)


def _add_up(unit: _SumRange, planning: Planning) -> Receipt:
    syntax, records = unit.dialect.syntax, np.array(unit.records, int)
    mark = planning.options.decimal or ("," if syntax.delimiter == ord(";") else ".")
    plans = [ColumnPlan(position, pa.string(), DOT) for position in unit.columns]
    between, sums = np.zeros((len(records) + 1, 2, len(plans))), _Sums()
    for tokens in read_tokens(unit.dialect, unit.start, unit.end):
        rows = classify_records(tokens, unit.dialect, RowRules.of(planning), unit.left_out).rows
        texts = build_columns(tokens, rows, plans, syntax, spellings(()))
        numbers = np.column_stack(list(map(partial(_numbers, mark=mark), texts)))
        is_suspect = np.isin(rows + tokens.first_record, records)
        sums.numbers.extend(numbers[is_suspect])
        groups = records.searchsorted(rows[~is_suspect] + tokens.first_record)
        is_number = np.isfinite(numbers := numbers[~is_suspect])
        np.add.at(between, groups, np.stack([np.where(is_number, numbers, 0), is_number], axis=1))
    sums.between = list(between)
    return Receipt(unit.key, value=sums)


def _totals(
    suspects: Sequence[_Suspect], sums: Sequence[_Sums], dialect: Dialect
) -> list[_Suspect]:
    """The suspects that add up their group of rows, those since an earlier total, or all rows."""
    numbers, between = [row for part in sums for row in part.numbers], [sums[0].between[0] * 0]
    for part in sums:
        between[-1:] = [between[-1] + part.between[0], *part.between[1:]]
    before = np.cumsum(between, axis=0)
    adds_up, before_group = [], before[0] * 0
    for index, row in enumerate(suspects):
        spans = [between[index], before[-1], before[index] - before_group]
        adds_up.append(any(_adds_up(row.label, numbers[index], *span) for span in spans))
        if index and not between[index][1].any():  # A total below a subtotal ends a larger group.
            before_group = before[index]
    labelled = [
        fits for row, fits in zip(suspects, adds_up, strict=True) if _TOTAL.fullmatch(row.label)
    ]
    are_totals = sum(labelled) >= _SUBTOTALS_SHARE * len(labelled) > 0
    is_footer = any(fits and row.is_last for row, fits in zip(suspects, adds_up, strict=True))
    if len(suspects) == len(labelled) == 1 and suspects[0].is_last and not is_footer:
        raise InputError(
            f"{dialect.source.path}: the last row, {quote(suspects[0].label)}, looks like totals, "
            "but the rows above do not add up to it. Delete it, or set `keep_all_rows`."
        )
    return [
        row
        for row, fits in zip(suspects, adds_up, strict=True)
        if (are_totals and _TOTAL.fullmatch(row.label))
        or (row.is_last and is_footer and (fits or _STATISTIC.fullmatch(row.label)))
    ]


def _adds_up(label: str, numbers: np.ndarray, sums: np.ndarray, counts: np.ndarray) -> bool:
    """One column suffices for a row that says "total". Any other row needs most."""
    is_shown = np.isfinite(numbers) & (numbers != 0) & (counts > 0)
    fits = np.isclose(numbers, sums, _TOLERANCE)
    if _TOTAL.fullmatch(label):
        is_rounded = (numbers == np.round(sums)) | (numbers == counts) & (counts >= _FEWEST_ROWS)
        return bool((is_shown & (fits | is_rounded)).any() or (counts.any() and not is_shown.any()))
    if _STATISTIC.fullmatch(label):
        means = sums / np.maximum(counts, 1)
        fits |= (np.abs(numbers - means) <= 0.005 + _TOLERANCE * np.abs(means)) & (numbers % 1 != 0)
    return bool(2 * (is_shown & fits & (counts >= _FEWEST_ROWS)).sum() > is_shown.sum())
