"""The rows that an Evaluator scores, and their slices.

A slicing is one entry of `slices`, and a cell is one combination of its columns' values. The
Evaluator's first job finds the cells that occur, and numbers them as slices. Slice 0 is all rows.
"""

import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fullcount.data.column_formats import ColumnFormat, ColumnFormats, common_formats
from fullcount.data.conversion import single_values, wall_clock
from fullcount.data.examples import Examples
from fullcount.data.readers.dataset import Chain, ChainUnit
from fullcount.data.sampling import sample_rows
from fullcount.data.times import DAY
from fullcount.engine import Parallelism, Receipt, always, reconcile, run_units
from fullcount.engine.kernels.buffers import scratch, validity, words_of
from fullcount.engine.kernels.columns import (
    as_floats,
    cast,
    is_bytes,
    is_present,
    is_text,
    named_columns,
    wrapped,
)
from fullcount.engine.kernels.compiler import kernel
from fullcount.errors import InputError, listing, naming, quote, require_known
from fullcount.evaluation.options import Dimension, EvaluationOptions
from fullcount.features.columns import is_number
from fullcount.storage.byte_ranges import read_array
from fullcount.storage.files import atomic_path

SLICES = "evaluation.slices"
# A value for each dimension of a slicing. None is missing.
Cell = tuple[Any, ...]
_NARROW_SPAN = 2**16
_Coded = tuple[pa.Array, np.ndarray]

_BATCH_ROWS = 2**18

EVAL, TEST = "eval", "test"


@dataclass(frozen=True)
class _Axis:
    dimension: Dimension
    column_format: ColumnFormat
    edges: tuple[float, ...] = ()

    def values(self, batch: pa.RecordBatch) -> pa.Array:
        name = self.dimension.column
        values = single_values(named_columns(batch).get(name, pa.nulls(len(batch))), name)
        if self.dimension.buckets and not is_number(values.type):
            raise InputError(f"column {quote(name)} holds no numbers to put in buckets.")
        if self.dimension.is_day and is_number(values.type) and values.null_count < len(values):
            raise InputError(
                f"column {quote(name)} holds numbers, which have no day. Derive a time from it."
            )
        return values

    def coded(self, batch: pa.RecordBatch) -> _Coded:
        """The distinct keys, and each row's place among them."""
        values = self.values(batch)
        if self.dimension.is_day:
            times = wall_clock(values, self.column_format, self.dimension.column).view(pa.int64())
            days = times.fill_null(0).to_numpy() // DAY
            values = pa.array(days, mask=~validity(times))
        elif self.dimension.buckets:
            numbers = as_floats(values)
            places = np.searchsorted(self.edges, numbers, "right")
            values = pa.array(places, mask=np.isnan(numbers))
        elif pa.types.is_floating(values.type):
            values = pa.array(as_floats(values) + 0.0, from_pandas=True)
        elif not (_is_plain(values.type) or is_bytes(values.type)):
            values = cast(values, pa.string())
        return _coded(values)

    def spell(self, key: Any) -> Any:
        """A key as plain data for JSON."""
        if key is None:
            return None
        if self.dimension.is_day:
            return str(np.datetime64(key, "D"))
        if self.dimension.buckets:
            bounds = ["-inf", *(f"{edge:.15g}" for edge in self.edges), "inf"]
            return f"[{bounds[key]}, {bounds[key + 1]})"
        if isinstance(key, bytes):
            return key.decode(errors="backslashreplace")
        return str(key) if isinstance(key, float) and math.isinf(key) else key


def _coded(values: pa.Array) -> _Coded:
    if values.type == pa.int64() and len(values) and not values.null_count:
        numbers = words_of(values)
        if (span := int(numbers.max()) - (lowest := int(numbers.min()))) < _NARROW_SPAN:
            table, places = np.full(span + 1, -1, np.int32), scratch(len(numbers), np.int32)
            distinct = np.empty(span + 1, np.int64)
            return wrapped(distinct[: _look_up(numbers, lowest, table, distinct, places)]), places
    encoded = values.dictionary_encode(null_encoding="encode")
    return encoded.dictionary, encoded.indices.to_numpy()


@kernel
def _look_up(
    numbers: np.ndarray, lowest: int, table: np.ndarray, distinct: np.ndarray, places: np.ndarray
) -> int:
    """Numbers that are close together need no hashing. Returns how many are distinct."""
    count = 0
    for row in range(len(numbers)):
        if table[numbers[row] - lowest] < 0:
            table[numbers[row] - lowest], distinct[count] = count, numbers[row]
            count += 1
        places[row] = table[numbers[row] - lowest]
    return count


def _is_plain(kind: pa.DataType) -> bool:
    return is_text(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)


@dataclass(frozen=True)
class Slicer:
    slicings: Sequence[Sequence[_Axis]]
    limit: int

    @property
    def columns(self) -> list[str]:
        return list({axis.dimension.column: 0 for axes in self.slicings for axis in axes})

    def cells(self, batch: pa.RecordBatch) -> list[tuple[list[Cell], np.ndarray]]:
        """For each slicing: the cells that the batch has, and each row's place among them."""
        with naming(SLICES):
            coded = {axis.dimension: axis for axes in self.slicings for axis in axes}
            keys = {dimension: axis.coded(batch) for dimension, axis in coded.items()}
        return [self._crossed(axes, [keys[a.dimension] for a in axes]) for axes in self.slicings]

    def _crossed(
        self, axes: Sequence[_Axis], parts: Sequence[_Coded]
    ) -> tuple[list[Cell], np.ndarray]:
        cells: list[Cell] = [()]
        for position, (distinct, places) in enumerate(parts):
            width, pairs = len(distinct), np.arange(len(distinct))
            if position == 0:
                codes = places
            else:
                joint, codes = _coded(wrapped(codes.astype(np.int64) * width + places))
                pairs = joint.to_numpy()
            if len(pairs) > self.limit:
                raise self._too_many(axes)
            present = zip(distinct.to_pylist(), is_present(distinct), strict=True)
            keys = [key if is_there else None for key, is_there in present]
            cells = [(*cells[pair // width], keys[pair % width]) for pair in pairs.tolist()]
        return cells, codes

    def name(self, slicing: int, cell: Cell) -> dict[str, Any]:
        pairs = zip(self.slicings[slicing], cell, strict=True)
        return {axis.dimension.column: axis.spell(key) for axis, key in pairs}

    def check_count(self, cells: Collection[tuple[int, Cell]]) -> None:
        if len(cells) > self.limit:
            raise self._too_many(self.slicings[statistics.mode(slicing for slicing, _ in cells)])

    def _too_many(self, axes: Sequence[_Axis]) -> InputError:
        columns = " by ".join(quote(axis.dimension.column) for axis in axes)
        return InputError(
            f"{SLICES}: there would be more than {self.limit:,} slices, most of them from "
            f"{columns}. Use `buckets`, `day` or a column with fewer values, or raise `max_slices`."
        )


def build_slicer(
    options: EvaluationOptions, sample: pa.RecordBatch, formats: ColumnFormats
) -> Slicer:
    """Buckets that are given as a count get their boundaries from `sample`."""

    def axis(dimension: Dimension) -> _Axis:
        plain = _Axis(dimension, formats.get(dimension.column, ColumnFormat()))
        if not isinstance(count := dimension.buckets, int):
            return replace(plain, edges=tuple(map(float, count or ())))
        numbers = as_floats(plain.values(sample))
        numbers = np.sort(numbers[np.isfinite(numbers)])
        count = min(count, len(numbers))
        edges = np.unique(numbers[np.arange(1, count) * len(numbers) // max(1, count)])
        return replace(plain, edges=tuple(edges[edges > numbers[:1].sum()].tolist()))

    with naming(SLICES):
        slicings = [list(map(axis, slicing)) for slicing in options.slicings]
    return Slicer(slicings, options.max_slices)


@dataclass(frozen=True)
class Slices:
    """Each unit has left its rows' slices in `folder`, under local numbers.

    Attributes:
        names: Each slice's columns and values, in order of number.
        numbers: By unit, the slice for each of its local numbers.
    """

    names: Sequence[Mapping[str, Any]]
    slicings: int
    numbers: Mapping[str, np.ndarray]
    folder: Path

    def of_rows(self, unit: ChainUnit, first: int, rows: int) -> np.ndarray:
        """Each row's slice in each slicing."""
        if not self.slicings:
            return np.empty((rows, 0), np.uint32)
        count, start = rows * self.slicings, 2 * first * self.slicings
        local = read_array(self.folder / unit.key, start, np.uint16, count)
        return self.numbers[unit.key].take(local).reshape(rows, self.slicings)


def _find_slices(slicer: Slicer, chain: Chain, parallelism: Parallelism, folder: Path) -> Slices:
    """Reads only the slices' columns."""
    units = chain.units if slicer.slicings else []
    work = partial(_number_rows, chain=chain, slicer=slicer, folder=folder)
    receipts = run_units(
        work, units, parallelism, folder, label="Finding slices", resume="", stays=always
    )
    reconcile(units, receipts)
    slicer.check_count(
        cells := dict.fromkeys(cell for receipt in receipts for cell in receipt.value)
    )
    ordered = sorted(cells, key=lambda cell: (cell[0], [(key is None, key) for key in cell[1]]))
    numbered = {cell: number for number, cell in enumerate(ordered, 1)}
    numbers = {r.unit: np.array([numbered[cell] for cell in r.value], np.uint32) for r in receipts}
    names = [{}, *(slicer.name(*cell) for cell in ordered)]
    return Slices(names, len(slicer.slicings), numbers, folder)


def _number_rows(unit: ChainUnit, chain: Chain, slicer: Slicer, folder: Path) -> Receipt:
    seen, rows = dict[tuple[int, Cell], int](), 0
    with atomic_path(folder / unit.key) as path, path.open("wb") as file:
        for batch in chain.read(unit, slicer.columns, _BATCH_ROWS):
            numbers = np.empty((len(batch), len(slicer.slicings)), np.uint16)
            for slicing, (cells, places) in enumerate(slicer.cells(batch)):
                local = [seen.setdefault((slicing, cell), len(seen)) for cell in cells]
                slicer.check_count(seen)
                numbers[:, slicing] = np.array(local, np.uint16).take(places)
            file.write(numbers.data)
            rows += len(batch)
    return Receipt(unit.key, rows, rows, value=list(seen))


class Splits:
    """The eval rows, which the gate checks, followed by those of `test`, which are only reported.

    `groups` has EVAL or TEST for each dataset of `scored`.
    """

    def __init__(self, spans: Sequence[Examples], eval_names: Sequence[str]) -> None:
        self.spans, self.eval_names = spans, eval_names
        evaluated = [span.dataset(name) for name in eval_names for span in spans]
        tested = [s.dataset(TEST) for s in spans if TEST in s.splits and TEST not in eval_names]
        self.eval_rows, self.scored = Chain(evaluated), Chain([*evaluated, *tested])
        self.groups = [EVAL] * len(evaluated) + [TEST] * len(tested)
        self.formats = common_formats([span.formats or {} for span in spans])
        schemas = [dataset.schema.names for dataset in evaluated if dataset.schema is not None]
        self._known = schemas[-1] if schemas else list(self.formats)

    @property
    def columns(self) -> list[str]:
        """Stock's TFRecords do not list their columns, so those of the first rows are taken."""
        batches = (batch for unit in self.eval_rows.units for batch in self.eval_rows.read(unit))
        return self._known or next((batch.schema.names for batch in batches), [])

    def lacking(self, names: Sequence[str]) -> list[str]:
        return [name for name in dict.fromkeys(names) if self._known and name not in self._known]

    def require(self, names: Sequence[str]) -> None:
        if absent := self.lacking(names):
            raise InputError(
                f"{self.spans[-1].uri} lacks {listing(absent)}, which the model needs. Give the "
                "Evaluator the raw examples that ExampleGen wrote."
            )

    def find_slices(
        self, options: EvaluationOptions, parallelism: Parallelism, work_dir: Path
    ) -> Slices:
        """Finds those of all the scored rows. The boundaries of buckets come from the eval rows."""
        for name in self.lacking(options.slice_columns):
            require_known(name, self._known, f"{SLICES}: the examples have no column {{}}")
        counted = {
            d.column for slicing in options.slicings for d in slicing if isinstance(d.buckets, int)
        }
        sample, _ = sample_rows(self.eval_rows, sorted(counted), parallelism, work_dir)
        slicer = build_slicer(options, sample, self.formats)
        return _find_slices(slicer, self.scored, parallelism, work_dir / "slices")
