"""Scores raw files into one CSV or Parquet file: a prediction for each row, in input order."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import dropwhile
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from fullcount.data.column_formats import ColumnFormats
from fullcount.data.conversion import converted
from fullcount.data.odd_cells import OddRows, check_odd_cells, converted_or_missing, with_later
from fullcount.data.readers.dataset import Dataset, InputUnit
from fullcount.data.readers.tables import find_input
from fullcount.data.related.join import Joined
from fullcount.data.spellings import STANDARD, spell
from fullcount.engine import Needs, Parallelism, Receipt, map_in_order, reconcile, run_units
from fullcount.engine.job import job_area
from fullcount.engine.kernels.columns import (
    cast,
    conform,
    count_true,
    is_bytes,
    is_list,
    is_text,
    is_utf8,
    make_batch,
    named_columns,
)
from fullcount.engine.processes import POOL
from fullcount.errors import InputError, LedgerError, listing, naming, notify, quote, require_known
from fullcount.features.columns import values_of
from fullcount.features.coverage import Coverage, coverage_of, total_coverage
from fullcount.model.batch_join import BatchJoin
from fullcount.model.input_checks import check_columns, check_coverage, check_header, history_notes
from fullcount.model.predictor import Predictor
from fullcount.model.scoring_input import open_for_scoring
from fullcount.read_options import ReadOptions
from fullcount.storage.digests import check_unchanged
from fullcount.storage.files import atomic_path
from fullcount.storage.locations import is_file, is_same_file, written_to
from fullcount.storage.outputs import Kind, output_file
from fullcount.storage.paths import Location, Paths, StrPath, output_location

_SUFFIXES = (".csv", ".parquet")
_OUTPUT_NAME = re.compile(r"(prediction|lower|upper)$|probability_|contribution_")
# What a spreadsheet would run: a formula, or a sign before a call, a program or another sheet.
# It skips the spaces and control characters before them.
_FORMULA = r"(?s)^[\x00- ]*(=|[-+@].*[(|!])"

# A Parquet writer keeps a kilobyte for each column of each row group, so wide ones must be long.
_COLUMN_CHUNK_BYTES, _ROW_GROUP_BYTES = 2**17, 2**27

_Types = dict[str, list[pa.DataType]]


def predict(
    model: StrPath,
    input: Paths | None,
    to: StrPath,
    *,
    keep: Sequence[str] = (),
    options: ReadOptions | None = None,
    parallelism: Parallelism | None = None,
    raw_cells: bool = False,
    explain: bool = False,
    allow_unseen: Collection[str] = (),
    tables: Mapping[str, Any] | None = None,
    at: str | None = None,
) -> int:
    """Writes `prediction` and, for classes, `probability_<class>`. Returns the number of rows.

    Args:
        model: A Model artifact of the tree Trainer, or a folder that Pusher wrote.
        input: Raw files, in any format. They need no label column. For an outcome's model,
            None stands for every entity that is known `at` the moment.
        to: A .csv or .parquet file. It is replaced only once every row is scored.
        keep: Columns of the input or of related tables to copy beside the predictions.
        options: How the input is laid out. The model knows how to read its values.
        raw_cells: In CSV, put no apostrophe before text that a spreadsheet would run.
        explain: Add `contribution_<column>` and `contribution_bias`, which sum to the margin.
        allow_unseen: Columns to score even if the model knows none of their values.
        tables: By name, a path or a data frame to read in place of a related table of training.
        at: For an outcome's model, the moment of rows that have none. By default, the present.
    """
    to, parallelism = output_location(to).absolute(), parallelism or Parallelism()
    if Path(to).suffix.lower() not in _SUFFIXES or os.path.isdir(to):
        raise InputError(f"{to}: predictions go to a file whose name ends in .csv or .parquet.")
    if (
        input is not None
        and is_file(to)
        and any(is_same_file(to, file) for file in find_input(input, quiet=True).files)
    ):
        raise InputError(f"{to} is one of the input files. Write the predictions elsewhere.")
    output_file(to, Kind("a file of predictions", _has_predictions))
    predictor = Predictor(model, threads=1, tables=tables)
    join = BatchJoin(predictor, keep, at, input is not None, to)
    outputs = predictor.output_schema(explain)
    for name in allow_unseen:
        known = [*(predictor.plan.columns if predictor.plan else ()), *predictor.inputs]
        require_known(name, known, "--allow-unseen: the model uses no column {}")
    if clashes := [name for name in keep if name in outputs.names]:
        raise InputError(f"Cannot keep {listing(clashes)}: the predictions use that name.")
    with POOL.kept(), job_area(parallelism, to.parent) as work_dir:
        options = options or ReadOptions()
        if input is None:
            input, keys = join.entities(parallelism, work_dir)
            options, keep = ReadOptions(), [*keys, *keep]
        copied = [name for name in keep if name not in join.features]
        read = list(dict.fromkeys([*predictor.inputs, *copied, *join.formats]))
        dataset, formats = open_for_scoring(
            input, options, predictor, read, parallelism, work_dir, join.formats
        )
        if dataset.schema is not None:
            check_header(dataset, dataset.schema.names, predictor, [*copied, *join.further_keys])
        if "prediction" not in predictor.inputs:
            _refuse_earlier_predictions(dataset)
        joined = join.run(dataset, formats, allow_unseen, parallelism, work_dir)
        scorer = predictor.for_joined_rows()
        score = _Score(
            scorer,
            dataset,
            read,
            formats,
            joined,
            join.add_moments,
            keep,
            options.types,
            work_dir,
            explain,
        )
        needs = Needs(runs_user_code=predictor.graph is not None)
        receipts = run_units(
            score, dataset.units, parallelism, work_dir, label="Predicting", needs=needs
        )
        check_unchanged(dataset.file_states)
        rows = reconcile(dataset.units, receipts).total.rows_out
        types: _Types = {}
        for receipt in receipts:
            _narrow(types, receipt.value.types)
        check_odd_cells(dataset, [receipt.value.odd for receipt in receipts], rows, formats)
        found = [(receipt.value.columns, receipt.rows_in) for receipt in receipts]
        check_columns(input, dataset, found, predictor, copied)
        if predictor.plan and rows:
            coverage = total_coverage(receipt.value.coverage for receipt in receipts)
            history = {name: coverage.pop(name) for name in [*coverage] if name in join.history}
            check_coverage(coverage, predictor.plan, allow_unseen)
            for note in history_notes(history, predictor.plan):
                notify(note)
        kept = [(name, types.get(name, [pa.string()])[0]) for name in dict.fromkeys(keep)]
        schema = pa.schema([*kept, *outputs])
        parts = [work_dir / unit.key for unit in dataset.units]
        _write_predictions(parts, schema, rows, to, raw_cells)
    return rows


@dataclass
class _Found:
    """What some rows held. `types` are those that hold each column's values, the best first."""

    columns: set[str] = field(default_factory=set)
    types: _Types = field(default_factory=dict)
    coverage: dict[str, Coverage] = field(default_factory=dict)
    odd: dict[str, OddRows] = field(default_factory=dict)

    def add(self, other: "_Found", rows_before: int) -> None:
        self.odd = with_later(self.odd, other.odd, rows_before)
        self.columns |= other.columns
        _narrow(self.types, other.types)
        self.coverage = total_coverage([self.coverage, other.coverage])


@dataclass(frozen=True)
class _Score:
    """Writes a unit's predictions as Arrow batches.

    The value of its receipt is what it `_Found`. `types` is the user's setting.
    """

    predictor: Predictor
    dataset: Dataset
    names: Sequence[str]
    formats: ColumnFormats
    joined: Joined | None
    add_moments: Callable[[pa.RecordBatch], pa.RecordBatch] | None
    keep: Sequence[str]
    types: Mapping[str, str]
    folder: Path
    explain: bool

    def __call__(self, unit: InputUnit) -> Receipt:
        receipt = Receipt(unit.key, value=_Found())
        # In each file's own types, and not those that would hold the other files' values too.
        read = replace(self.dataset, schema=None).read(unit, self.names)
        read = self.joined.added(unit, read) if self.joined else read
        step = self.predictor.batch_rows
        batches = (rows.slice(first, step) for rows in read for first in range(0, len(rows), step))
        with atomic_path(self.folder / unit.key) as path, pa.OSFile(str(path), "wb") as file:
            for batch, found in map_in_order(partial(self._score, source=unit.source), batches):
                receipt.value.add(found, receipt.rows_in)
                receipt.rows_in = receipt.rows_out = receipt.rows_in + batch.num_rows
                # A stream for each batch, since a batch of tf.Examples may lack a kept column.
                with pa.ipc.new_stream(file, batch.schema) as writer:
                    writer.write_batch(batch)
        return receipt

    def _score(self, batch: pa.RecordBatch, source: str) -> tuple[pa.RecordBatch, _Found]:
        with naming(source):
            plan, (inputs, odd) = self.predictor.plan, converted_or_missing(batch, self.formats)
            inputs = converted(inputs, self.predictor.formats) if self.joined else inputs
            inputs = self.add_moments(inputs) if self.add_moments else inputs
            predictions = self.predictor.score(inputs, self.explain)
            coverage = coverage_of(plan, inputs) if plan and plan.shares else {}
            present, added = named_columns(batch), self.joined.schema.names if self.joined else ()
            copied = [name for name in self.keep if name not in added]
            if (schema := self.dataset.schema) is not None:
                present = named_columns(conform(batch, pa.schema(map(schema.field, copied))))
            else:  # Columns kept from tf.Examples become single values.
                present = {name: column for name, column in present.items() if is_list(column.type)}
                present |= {n: values_of(batch, n) for n in copied if n in present}
            present |= {name: batch[name] for name in self.keep if name in added}
        if predictions.num_rows != batch.num_rows:
            raise InputError(
                "The model's preprocessing_fn changes the number of rows, so predictions cannot be "
                "matched with the input. Train it again, filtering with tf.boolean_mask."
            )
        types = {name: [column.type] for name, column in present.items()}
        kept = {name: present[name] for name in self.keep if name in present}
        for name, column in kept.items():
            is_untyped = (
                self.dataset.format == "csv" and name in copied
            ) or name in self.dataset.partitions
            if is_untyped and is_text(column.type) and self.types.get(name) != "string":
                types[name][:0] = _lossless_types(column)
        found = _Found(set(batch.schema.names), types, coverage, odd)
        return make_batch(kept | named_columns(predictions), batch.num_rows), found


def _narrow(types: _Types, more: _Types) -> None:
    for name, kinds in more.items():
        types[name] = [kind for kind in types.get(name, kinds) if kind in kinds] or kinds


def _has_predictions(file: BinaryIO, _: int) -> bool:
    with suppress(OSError, pa.ArrowException):
        return _end_in_predictions(pq.read_schema(file).names)
    file.seek(0)
    header = file.readline(2**20).strip().decode(errors="replace")
    return _end_in_predictions(re.findall(r'(?:"[^"]*")+|[^,]+', header))


def _end_in_predictions(names: Sequence[str]) -> bool:
    """Not if somebody has added a column, whose work would be lost with the file."""
    last = [*dropwhile(lambda name: name != "prediction", (name.strip('"') for name in names))]
    return bool(last) and all(map(_OUTPUT_NAME.match, last))


def _refuse_earlier_predictions(dataset: Dataset) -> None:
    """With kept columns, predictions that were written beside their rows look like more rows."""
    scored = [f for f, schema in dataset.file_schemas.items() if _end_in_predictions(schema.names)]
    if 0 < len(scored) < len(dataset.file_schemas):
        raise InputError(
            f"{scored[0]} holds predictions, which would be scored as rows. Move it elsewhere."
        )


def _lossless_types(text: pa.Array) -> list[pa.DataType]:
    """The numeric types from which every cell would be written back exactly as it is."""
    types = []
    for kind in (pa.int64(), pa.float64()):
        with suppress(pa.ArrowInvalid):
            if text.cast(kind).cast(text.type).equals(text):
                types.append(kind)
    return types


def _write_predictions(
    parts: Sequence[Path], schema: pa.Schema, rows: int, to: Location, raw_cells: bool
) -> None:
    """`parts` hold Arrow streams of one batch each. `to` is replaced only if they hold `rows`."""
    is_csv = Path(to).suffix.lower() == ".csv"
    if is_csv and (lists := [field.name for field in schema if is_list(field.type)]):
        raise InputError(f"{listing(lists)} hold lists, which CSV cannot. Write a .parquet file.")
    stored, written = schema, 0
    group_bytes = min(_COLUMN_CHUNK_BYTES * len(schema), _ROW_GROUP_BYTES)
    if is_csv:
        names = schema.names if raw_cells else _without_formulas(pa.array(schema.names)).to_pylist()
        kinds = [_for_csv(pa.nulls(0, kind)).type for kind in schema.types]
        stored = pa.schema(zip(names, kinds, strict=True))
    try:
        with (
            written_to(to) as path,
            (pyarrow.csv.CSVWriter if is_csv else pq.ParquetWriter)(str(path), stored) as writer,
        ):
            held, held_bytes = [], 0
            for batch in _batches(parts):
                columns = conform(batch, schema).columns
                if is_csv:
                    _require_text(schema.names, columns)
                    columns = [
                        _for_csv(column if raw_cells else _without_formulas(column))
                        for column in columns
                    ]
                held.append(pa.RecordBatch.from_arrays(columns, schema=stored))
                written, held_bytes = written + len(batch), held_bytes + batch.nbytes
                if is_csv or written == rows or held_bytes >= group_bytes:
                    writer.write_table(pa.Table.from_batches(held))
                    held, held_bytes = [], 0
            if written != rows:
                raise LedgerError(f"{to}: {written:,} predictions for {rows:,} rows. Run again.")
    except (OSError, pa.ArrowInvalid) as error:
        raise InputError(f"{to} cannot be written: {error}") from None


def _batches(parts: Sequence[Path]) -> Iterator[pa.RecordBatch]:
    for part in parts:
        with pa.OSFile(str(part)) as file:
            while file.tell() < file.size():
                yield from pa.ipc.open_stream(file)


def _require_text(names: Sequence[str], columns: Sequence[pa.Array]) -> None:
    for name, column in zip(names, columns, strict=True):
        if is_bytes(column.type) and count_true(pc.invert(is_utf8(column))):
            raise InputError(
                f"{quote(name)} holds bytes that are not text, which CSV cannot. Write a .parquet "
                "file."
            )


def _for_csv(column: pa.Array) -> pa.Array:
    """Turns the types that pyarrow 10's CSV writer fails on into text."""
    if pa.types.is_duration(column.type):
        return spell(column, "duration", STANDARD["duration"])
    is_unknown = pa.types.is_decimal(column.type) or getattr(column.type, "tz", None)
    return cast(column, pa.string()) if is_unknown else column


def _without_formulas(column: pa.Array) -> pa.Array:
    """Puts an apostrophe before each cell that a spreadsheet would not take for text."""
    if not (is_text(column.type) or is_bytes(column.type)):
        return column
    if not pc.any(is_formula := pc.match_substring_regex(column, _FORMULA)).as_py():
        return column
    apostrophe, nothing = (pa.scalar(text, column.type) for text in ("'", ""))
    return pc.if_else(is_formula, pc.binary_join_element_wise(apostrophe, column, nothing), column)
