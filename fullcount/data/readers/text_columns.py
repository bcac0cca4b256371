"""Types the columns that a reader delivers as text, and counts their odd cells in the ledger.

A sample rules out plain text, and a pass over the other columns tallies all their cells.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, islice, pairwise

import pyarrow as pa

from fullcount.data.cell_tally import ORDERS, Tally, meaning_of
from fullcount.data.column_formats import EITHER_ORDER, ColumnFormat
from fullcount.data.names import is_named_as_birth
from fullcount.data.readers.dataset import Dataset, Planning, UnitGroup, group_units
from fullcount.data.readers.partition_types import are_versions
from fullcount.data.shapes import with_plain_digits
from fullcount.data.spellings import FIRST_YEAR
from fullcount.data.type_inference import Hints, Inferred, infer
from fullcount.engine import Ledger, OddCells, Receipt, map_in_order
from fullcount.engine.kernels.buffers import binary_parts
from fullcount.engine.kernels.columns import is_text, named_columns
from fullcount.engine.kernels.numbers import DEFAULT_NULLS, PROGRAM_NULLS
from fullcount.errors import InputError, listing, naming, notify, quote

_SAMPLE_ROWS, _SAMPLE_VALUES = 1000, 32
# A tally takes about eight times the memory of its text.
_TALLIED_BYTES = 4 * 2**20

_Tallies = Mapping[str, Tally]


def with_text_typed(dataset: Dataset, planning: Planning, is_sample: bool) -> Dataset:
    """With `is_sample`, rows that were not read may yet show the order of dates."""
    options, schema = planning.options, dataset.schema or ()
    versions = (name for name, values in dataset.partitions.items() if are_versions(values))
    settled = {*options.types, *dataset.conversions, *versions}
    names = [field.name for field in schema if is_text(field.type) and field.name not in settled]
    nulls = DEFAULT_NULLS if options.null_values is None else tuple(options.null_values)
    candidates = _candidates(dataset, names, nulls)
    groups = group_units(dataset.units) if candidates else []
    work = partial(_tally_units, dataset=dataset, names=candidates, nulls=nulls)
    receipts = planning.prescan(
        work, groups, "Typing text", lambda group: (dataset.reading(group.units), candidates)
    )
    tallies = {name: _joined(receipt.value[name] for receipt in receipts) for name in candidates}
    found = _infer_all(dataset, tallies, options.date_order, is_sample)
    formats = {
        name: _with_nulls(inferred, tallies[name], dataset.formats.get(name), nulls)
        for name, inferred in found.items()
    }
    odd_cells = _count_odd_cells(dataset, found, tallies)
    _announce(formats, tallies, found, odd_cells)
    return replace(
        dataset.with_inferred(formats),
        typed_text=frozenset(names),
        set_aside=dataset.set_aside + Ledger(odd_cells=odd_cells),
    )


def _candidates(dataset: Dataset, names: Sequence[str], nulls: Collection[str]) -> list[str]:
    """The columns whose first values are not mostly different words."""
    samples = {name: set[str]() for name in names}
    for batch in dataset.head(names, _SAMPLE_ROWS) if names else ():
        for name in (name for name in names if len(samples[name]) < _SAMPLE_VALUES):
            distinct = batch.column(name).unique().drop_null()[:_SAMPLE_VALUES]
            samples[name].update(with_plain_digits(distinct).to_pylist())

    def may_be_typed(sample: set[str]) -> bool:
        values = sample.difference(nulls, [""])
        words, most = (v for v in values if meaning_of(v) is None), max(1, len(values) // 2)
        return len([*islice(words, most + 1)]) <= most

    return [name for name in names if may_be_typed(samples[name])]


def _tally_units(
    group: UnitGroup,
    planning: Planning,
    dataset: Dataset,
    names: Sequence[str],
    nulls: Collection[str],
) -> Receipt:
    def tallied(batch: pa.RecordBatch) -> _Tallies:
        return {
            name: _joined(Tally.of(part, nulls) for part in _slices(text))
            for name, text in named_columns(batch).items()
        }

    parts = list(map_in_order(tallied, group.batches(partial(dataset.read, columns=names))))
    tallies = {name: _joined(part[name] for part in parts) for name in names}
    return Receipt(group.key, rows := tallies[names[0]].rows, rows, value=tallies)


def _slices(text: pa.Array) -> list[pa.Array]:
    """Of about _TALLIED_BYTES each. Long values may all lie in a few of the rows."""
    offsets, _ = binary_parts(text)
    cuts = offsets.searchsorted(range(offsets[0] + _TALLIED_BYTES, offsets[-1], _TALLIED_BYTES))
    return [text[first:end] for first, end in pairwise(sorted({0, *cuts.tolist(), len(text)}))]


def _joined(parts: Iterable[Tally]) -> Tally:
    whole = Tally()
    for part in parts:
        whole.extend(part)
    return whole


def _infer_all(
    dataset: Dataset, tallies: _Tallies, date_order: str | None, is_sample: bool
) -> dict[str, Inferred]:
    """A column whose dates fit either order follows the other columns, if those agree."""
    orders = {kind.convention for tally in tallies.values() for kind in tally.kinds} & {*ORDERS}
    usual_order, found = orders.pop() if len(orders) == 1 else ORDERS[0] * is_sample, {}
    others = len({unit.source for unit in dataset.units}) - 1
    for name, tally in tallies.items():
        decimal = dataset.formats[name].decimal if name in dataset.formats else None
        is_declared_text = dataset.format not in ("csv", "jsonl")
        hints = Hints(decimal, date_order, is_declared_text, is_named_as_birth(name))
        files = dataset.units[0].source + (f" and {others:,} more" if others else "")
        with naming(f"{files}, column {quote(name)}"):
            inferred = infer(tally, hints)
            if inferred and inferred.column_format.date_order == EITHER_ORDER:
                if not usual_order:
                    raise _unknown_order(tally)
                inferred = infer(tally, hints._replace(date_order=usual_order))
        if inferred:
            found[name] = inferred
    return found


def _unknown_order(tally: Tally) -> InputError:
    unclear = next(cells for kind, cells in tally.kinds.items() if kind.convention == EITHER_ORDER)
    return InputError(
        f"in {quote(min(unclear.values))} the day or the month may come first, and no other date "
        "tells. Set `date_order` to dmy or mdy."
    )


def _with_nulls(
    inferred: Inferred, tally: Tally, known: ColumnFormat | None, nulls: Sequence[str]
) -> ColumnFormat:
    """Adds the words that mean missing, so that they do in scoring too."""
    known = known or ColumnFormat()
    column_format = replace(inferred.column_format, is_index=known.is_index)
    if column_format.meaning == "bool":  # Beside yes and no, "none" is a third answer.
        words = [word for word in PROGRAM_NULLS if word in nulls and tally.has_null_words]
        return replace(column_format, nulls=sorted({*(known.nulls or ()), *words}) or None)
    words = [*nulls, *inferred.markers]
    if column_format.type == "string":
        return replace(column_format, nulls=["", *words])
    return replace(column_format, nulls=None if tuple(words) == DEFAULT_NULLS else words)


def _count_odd_cells(
    dataset: Dataset, found: Mapping[str, Inferred], tallies: _Tallies
) -> dict[str, OddCells]:
    starts = [0, *accumulate(unit.rows or 0 for unit in dataset.units)]
    counts, first_rows = dict[str, int](), defaultdict[int, dict[str, int]](dict)
    for name, inferred in found.items():
        if odd := [tallies[name].kinds[kind] for kind in inferred.odd_kinds]:
            counts[name], first = sum(c.count for c in odd), min(c.first for c in odd)
            number = bisect_right(starts, first) - 1
            first_rows[number][name] = first - starts[number]
    odd_cells = {}
    for number, rows in first_rows.items():
        places = dataset.places(unit := dataset.units[number], list(rows.values()))
        for name, place in zip(rows, places, strict=True):
            odd_cells[name] = OddCells(counts[name], unit.source, place)
    return odd_cells


def _announce(
    formats: Mapping[str, ColumnFormat],
    tallies: _Tallies,
    found: Mapping[str, Inferred],
    odd_cells: Mapping[str, OddCells],
) -> None:
    for name, odd in odd_cells.items():
        first = min((tallies[name].kinds[k] for k in found[name].odd_kinds), key=lambda c: c.first)
        notify(
            f"{odd.describe(name)} One is {quote(min(first.values))}. Make the column a string in "
            "`types` to keep them."
        )
    for name in formats:
        if (year := formats[name].first_year) != FIRST_YEAR:
            notify(f"Reading the two-digit years in {quote(name)} as {year} to {year + 99}.")
    if shares := [name for name in formats if formats[name].amount_unit == "%"]:
        notify(f"Reading the percentages in {listing(shares)} as fractions of 1.")
    for name in (name for name in tallies if name not in found):
        kinds = tallies[name].kinds
        numbers = sum(cells.count for kind, cells in kinds.items() if kind.meaning == "number")
        others = [cells for kind, cells in kinds.items() if kind.meaning != "number"]
        if others and numbers > sum(cells.count for cells in others):
            notify(
                f"Column {quote(name)} is read as text, since too many of its values are no "
                f"numbers, such as {quote(min(others[0].values))}. If they mean missing, set "
                "`null_values`."
            )
