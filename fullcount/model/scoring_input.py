"""Opens raw files for a model, which reads each column in the format that it had in training."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fullcount.data.column_formats import (
    DECIMALS,
    EITHER_ORDER,
    THOUSANDS,
    ColumnFormat,
    ColumnFormats,
)
from fullcount.data.examples import open_dataset
from fullcount.data.readers.dataset import Dataset, Scoring
from fullcount.engine import Parallelism
from fullcount.errors import InputError, listing, notify
from fullcount.model.predictor import Predictor
from fullcount.read_options import ReadOptions
from fullcount.storage.paths import Paths

_QUARANTINE_HINT = ", or set `on_bad_row` to quarantine"


def open_for_scoring(
    input: Paths,
    options: ReadOptions,
    predictor: Predictor,
    others: Sequence[str],
    parallelism: Parallelism,
    work_dir: Path,
    other_formats: ColumnFormats | None = None,
    may_quarantine: bool = False,
) -> tuple[Dataset, ColumnFormats]:
    """Returns the rows with their text unparsed, and its formats.

    `others` are columns to read beside the model's inputs, and may have `other_formats`.
    """
    needed = list(dict.fromkeys([*predictor.inputs, *others]))
    plain = replace(options, types={}, expected_rows=None, inference="lossless")
    if not may_quarantine:  # It would shift every later prediction by one.
        plain = replace(plain, on_bad_row="fail")
    attempts = [plain, replace(plain, exclude=())]
    if options.columns:
        names = [name for name in options.columns if name not in predictor.label_inputs]
        attempts += [replace(attempt, columns=names) for attempt in attempts]
    if set(needed) & set(options.exclude):
        attempts = attempts[1::2]
    faults = []
    for attempt in (
        candidate for place, candidate in enumerate(attempts) if candidate not in attempts[:place]
    ):
        try:
            formats = _overridden({**(other_formats or {}), **predictor.formats}, options)
            scoring = Scoring(needed, formats, predictor.model.learned_stored_values)
            dataset = open_dataset(input, attempt, parallelism, work_dir, scoring)
            if not predictor.formats:
                inferring = replace(attempt, inference=options.inference)
                formats = _inferred_formats(
                    input, inferring, dataset, predictor, parallelism, work_dir
                )
            return dataset, _with_marks_shown(formats, dataset)
        except InputError as error:
            faults.append(str(error).replace(_QUARANTINE_HINT, _QUARANTINE_HINT * may_quarantine))
    raise InputError(faults[0])


def _with_marks_shown(formats: ColumnFormats, dataset: Dataset) -> ColumnFormats:
    """With the decimal marks that the reader found in these files."""
    if dataset.format == "csv":
        return dict(formats) | {
            name: replace(formats[name], decimal=shown.decimal, other_mark=THOUSANDS)
            for name, shown in dataset.formats.items()
        }
    # JSON's numbers become text with a point, where other rows of the column hold text.
    mixed = (name for name, column in dataset.formats.items() if column.decimal is None)
    unsure = [name for name in mixed if name in formats and formats[name].decimal == ","]
    marks = {name: "." if formats[name].other_mark == DECIMALS else None for name in unsure}
    return {**formats, **{name: replace(formats[name], decimal=marks[name]) for name in unsure}}


def _overridden(formats: ColumnFormats, options: ReadOptions) -> ColumnFormats:
    """Explicit read options describe these files, and so override training's formats."""
    nulls = None if options.null_values is None else ["", *options.null_values]
    settings = {"decimal": options.decimal, "nulls": nulls, "date_order": options.date_order}
    overrides: Any = {key: value for key, value in settings.items() if value}
    overrides |= {"other_mark": THOUSANDS} if options.decimal else {}
    return {
        name: column if column.date_order == EITHER_ORDER else replace(column, **overrides)
        for name, column in formats.items()
    }


def _inferred_formats(
    input: Paths,
    options: ReadOptions,
    dataset: Dataset,
    predictor: Predictor,
    parallelism: Parallelism,
    work_dir: Path,
) -> ColumnFormats:
    """Infers the formats from delimited text, for a version 1 model, which stores none."""
    if dataset.format != "csv" or dataset.schema is None:
        texts = [f for f in dataset.schema or () if predictor.inputs.get(f.name) == "string"]
        if typed := [
            f.name for f in texts if ColumnFormat().typed_as(f.type).type in ("bool", "time")
        ]:
            notify(
                f"The model does not say how training spelled {listing(typed)}, so they match only "
                "if they had these types. Train it again to score any format."
            )
        return {}
    present = {
        name: kind for name, kind in predictor.inputs.items() if name in dataset.schema.names
    }
    options = replace(options, types={n: k for n, k in present.items() if k == "string"})
    inferred = open_dataset(input, options, parallelism, work_dir).formats
    formats = {
        name: replace(inferred.get(name, ColumnFormat()), type=k) for name, k in present.items()
    }
    return {
        name: column if column.type == "string" else replace(column, nulls=options.null_values)
        for name, column in formats.items()
    }
