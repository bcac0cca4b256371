"""Scores raw files into one CSV or Parquet file: a prediction for each row, in input order."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from fullcount.artifacts.examples import open_dataset
from fullcount.engine import Parallelism, Receipt, map_in_order, reconcile, run_units
from fullcount.engine.processes import POOL
from fullcount.errors import (
    InputError,
    LedgerError,
    listing,
    naming,
    notify,
    require_known,
)
from fullcount.kernels.columns import conform, is_list, is_text, make_batch, named_columns
from fullcount.read_options import ReadOptions
from fullcount.readers.dataset import Dataset, InputUnit
from fullcount.serving.predictor import Predictor
from fullcount.storage.files import atomic_path, work_area
from fullcount.storage.listing import list_files
from fullcount.storage.paths import Paths, StrPath, is_remote
from fullcount.training import columns

_SUFFIXES = (".csv", ".parquet")
# In these a column exists only where some row has a value for it.
_SPARSE_FORMATS = ("jsonl", "tfrecord")


def predict(
    model: StrPath,
    input: Paths,
    to: StrPath,
    *,
    keep: Sequence[str] = (),
    options: ReadOptions | None = None,
    parallelism: Parallelism | None = None,
) -> int:
    """Writes `prediction` and, for classes, `probability_<class>`. Returns the number of rows.

    Args:
        model: A Model artifact of the tree Trainer, or a folder that Pusher wrote.
        input: Raw files, in any format. They need no label column.
        to: A .csv or .parquet file. It is replaced only once every row is scored.
        keep: Input columns to copy beside the predictions, such as an id.
        options: How to read the input; those used for training will do.
    """
    to, parallelism = Path(to).absolute(), parallelism or Parallelism()
    if to.suffix.lower() not in _SUFFIXES or to.is_dir():
        raise InputError(f"{to}: predictions go to a file whose name ends in .csv or .parquet.")
    if to.exists() and any(
        os.path.samefile(to, file) for file in list_files(input) if not is_remote(file)
    ):
        raise InputError(f"{to} is one of the input files. Write the predictions elsewhere.")
    predictor = Predictor(model, threads=1)
    outputs = predictor.model.output_schema
    if clashes := [name for name in keep if name in outputs.names]:
        raise InputError(f"Cannot keep {listing(clashes)}: the predictions use that name.")
    shared = None if parallelism.is_local else to.parent
    with POOL.kept(), work_area(shared, "fullcount-predict") as work_dir:
        dataset = _open(input, options or ReadOptions(), predictor, keep, parallelism, work_dir)
        if dataset.schema is not None:
            _check_columns(dataset, dataset.schema.names, predictor, keep)
        score = partial(_score, predictor=predictor, dataset=dataset, keep=keep, folder=work_dir)
        receipts = run_units(score, dataset.units, parallelism, work_dir, label="Predicting")
        rows = reconcile(dataset.units, receipts).total.rows_out
        types = {name: kind for receipt in receipts for name, kind in receipt.value.items()}
        if dataset.schema is None and rows:
            _check_columns(dataset, list(types), predictor, keep)
        kept = [(name, types.get(name, pa.string())) for name in dict.fromkeys(keep)]
        schema = pa.schema([*kept, *outputs])
        _write([work_dir / unit.key for unit in dataset.units], schema, rows, to)
    return rows


def _open(
    input: Paths,
    options: ReadOptions,
    predictor: Predictor,
    keep: Sequence[str],
    parallelism: Parallelism,
    work_dir: Path,
) -> Dataset:
    """Opens the input with training's settings, less those about columns it need not have."""
    wanted = {*predictor.inputs, *keep}
    types = {name: kind for name, kind in options.types.items() if name in wanted}
    # Setting a bad row aside would shift every later prediction by one.
    options = replace(options, types=types, on_bad_row="fail", expected_rows=None)
    attempts = [options, replace(options, exclude=())]
    if options.columns:
        names = [name for name in options.columns if name not in predictor.label_inputs]
        attempts += [replace(attempt, columns=names) for attempt in attempts]
    if wanted & set(options.exclude):
        attempts = attempts[1::2]
    faults = []
    for position, attempt in enumerate(attempts):
        if attempt in attempts[:position]:
            continue
        try:
            dataset = open_dataset(input, attempt, parallelism, work_dir)
        except InputError as error:
            faults.append(str(error).replace(", or set `on_bad_row` to quarantine", ""))
            continue
        # A few rows can look like another type: zip codes read as numbers would lose their zeros.
        misread = {
            field.name: predictor.inputs[field.name]
            for field in dataset.schema or ()
            if dataset.format == "csv"
            and field.name in predictor.inputs
            and (predictor.inputs[field.name] == "string") != is_text(field.type)
        }
        if misread:
            attempt = replace(attempt, types={**types, **misread})
            return open_dataset(input, attempt, parallelism, work_dir)
        return dataset
    raise InputError(faults[0])


def _check_columns(
    dataset: Dataset, names: Sequence[str], predictor: Predictor, keep: Sequence[str]
) -> None:
    source = dataset.units[0].source
    for name in keep:
        require_known(name, names, f"{source} has no column {{}} to keep")
    if not (absent := [name for name in predictor.inputs if name not in names]):
        return
    if dataset.format in _SPARSE_FORMATS and len(absent) < len(predictor.inputs):
        notify("No row has a value for %s, which the model uses.", listing(absent))
        return
    raise InputError(
        f"{source} lacks {listing(absent)}, which the model uses. Check the column names; a column "
        "whose values are unknown can be left empty."
    )


def _score(
    unit: InputUnit, predictor: Predictor, dataset: Dataset, keep: Sequence[str], folder: Path
) -> Receipt:
    """Writes a unit's predictions as Arrow batches. Its receipt gives the columns' types."""

    def score(batch: pa.RecordBatch) -> tuple[dict[str, pa.Array], pa.RecordBatch, int]:
        with naming(unit.source):
            given = named_columns(batch)
            if dataset.schema is None:  # Columns kept from tf.Examples become single values.
                given = {name: column for name, column in given.items() if is_list(column.type)}
                given |= {name: columns.values_of(batch, name) for name in keep if name in given}
            return given, predictor(batch), batch.num_rows

    receipt = Receipt(unit.key, value={})
    batches = filter(len, dataset.read(unit, list(dict.fromkeys([*predictor.inputs, *keep]))))
    with atomic_path(folder / unit.key) as path, pa.OSFile(str(path), "wb") as file:
        for given, predictions, rows in map_in_order(score, batches):
            if predictions.num_rows != rows:
                raise InputError(
                    "The model's preprocessing_fn changes the number of rows, so predictions "
                    "cannot be matched with the input. Filter rows before ExampleGen instead."
                )
            receipt.rows_in += rows
            receipt.rows_out += predictions.num_rows
            receipt.value.update({name: column.type for name, column in given.items()})
            kept = {name: given[name] for name in keep if name in given}
            batch = make_batch(kept | named_columns(predictions), rows)
            # A stream for each batch, since a batch of tf.Examples may lack a kept column.
            with pa.ipc.new_stream(file, batch.schema) as writer:
                writer.write_batch(batch)
    return receipt


def _write(parts: Sequence[Path], schema: pa.Schema, rows: int, to: Path) -> None:
    is_csv = to.suffix.lower() == ".csv"
    if is_csv and (lists := [field.name for field in schema if is_list(field.type)]):
        raise InputError(f"{listing(lists)} hold lists, which CSV cannot. Write a .parquet file.")
    written = 0
    try:
        with (
            atomic_path(to) as path,
            (pyarrow.csv.CSVWriter if is_csv else pq.ParquetWriter)(str(path), schema) as writer,
        ):
            for part in parts:
                with pa.OSFile(str(part)) as file:
                    while file.tell() < file.size():
                        (batch,) = pa.ipc.open_stream(file)
                        writer.write_table(pa.Table.from_batches([conform(batch, schema)]))
                        written += batch.num_rows
            if written != rows:
                raise LedgerError(f"{to}: {written:,} predictions for {rows:,} rows. Run again.")
    except (OSError, pa.ArrowInvalid) as error:
        raise InputError(f"{to} cannot be written: {error}") from None
