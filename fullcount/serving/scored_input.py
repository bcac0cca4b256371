"""Opens the files to score, so that each column is read as it was in training."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fullcount.artifacts.examples import open_dataset
from fullcount.engine import Parallelism
from fullcount.errors import InputError, listing, notify
from fullcount.read_options import ReadOptions
from fullcount.readers.dataset import Dataset, Scoring
from fullcount.readers.planning import plan_files
from fullcount.readers.readings import EITHER_ORDER, Reading, Readings
from fullcount.readers.tables import Listing
from fullcount.serving.predictor import Predictor
from fullcount.storage.paths import Paths

_QUARANTINE_HINT = ", or set `on_bad_row` to quarantine"


def open_for_scoring(
    input: Paths,
    options: ReadOptions,
    predictor: Predictor,
    keep: Sequence[str],
    parallelism: Parallelism,
    work_dir: Path,
) -> tuple[Dataset, Readings, ReadOptions]:
    """The rows, with text as it is written; how to read it; and the settings that opened them."""
    wanted = [*predictor.inputs, *keep]
    # Setting a bad row aside would shift every later prediction by one.
    plain = replace(options, types={}, on_bad_row="fail", expected_rows=None, inference="lossless")
    attempts = [plain, replace(plain, exclude=())]
    if options.columns:
        names = [name for name in options.columns if name not in predictor.label_inputs]
        attempts += [replace(attempt, columns=names) for attempt in attempts]
    if set(wanted) & set(options.exclude):
        attempts = attempts[1::2]
    faults = []
    for attempt in (own for place, own in enumerate(attempts) if own not in attempts[:place]):
        try:
            readings = _overridden(predictor.readings, options)
            scoring = Scoring(wanted, _decimals(readings))
            dataset = open_dataset(input, attempt, parallelism, work_dir, scoring)
            if not readings:
                found = replace(attempt, inference=options.inference)
                readings = _guessed(input, found, dataset, predictor, parallelism, work_dir)
            return dataset, _allowing_for_points(readings, dataset), attempt
        except InputError as error:
            faults.append(str(error).replace(_QUARANTINE_HINT, ""))
    raise InputError(faults[0])


def raise_at_its_line(
    source: str, name: str, reading: Reading, options: ReadOptions, work_dir: Path
) -> None:
    """Has the survey of delimited text find a cell that is no number, since it counts lines."""
    if reading.type in ("int", "float"):
        strict = replace(options, types={name: "float"}, null_values=reading.nulls, exclude=())
        try:
            plan_files(
                Listing([source]), strict, Parallelism(), work_dir, scoring=Scoring([name], {})
            )
        except InputError as error:
            if ", line " in str(error):
                raise InputError(str(error).replace(_QUARANTINE_HINT, "")) from None


def _decimals(readings: Readings) -> dict[str, str]:
    numeric = {name: own for name, own in readings.items() if own.type in ("int", "float")}
    return {name: own.decimal for name, own in numeric.items() if own.decimal}


def _allowing_for_points(readings: Readings, dataset: Dataset) -> Readings:
    """JSON's numbers become text with a point, where other rows of the column hold text."""
    mixed = (name for name, own in dataset.readings.items() if own.decimal is None)
    unsure = [name for name in mixed if _decimals(readings).get(name) == ","]
    return {**readings, **{name: replace(readings[name], decimal=None) for name in unsure}}


def _overridden(readings: Readings, options: ReadOptions) -> Readings:
    """A setting is no guess, so it describes these files in place of training's."""
    nulls = None if options.null_values is None else ["", *options.null_values]
    settings = {"decimal": options.decimal, "nulls": nulls, "date_order": options.date_order}
    given: Any = {key: value for key, value in settings.items() if value}
    return {
        name: own if own.date_order == EITHER_ORDER else replace(own, **given)
        for name, own in readings.items()
    }


def _guessed(
    input: Paths,
    options: ReadOptions,
    dataset: Dataset,
    predictor: Predictor,
    parallelism: Parallelism,
    work_dir: Path,
) -> Readings:
    """For a model that keeps only TensorFlow's types, what delimited text itself suggests."""
    if dataset.format != "csv" or dataset.schema is None:
        texts = [f for f in dataset.schema or () if predictor.inputs.get(f.name) == "string"]
        if typed := [f.name for f in texts if Reading().typed_as(f.type).type in ("bool", "time")]:
            notify(
                f"The model does not say how training spelled {listing(typed)}, so they match only "
                "if they had these types. Train it again to score any format."
            )
        return {}
    present = {
        name: kind for name, kind in predictor.inputs.items() if name in dataset.schema.names
    }
    options = replace(options, types={n: k for n, k in present.items() if k == "string"})
    found = open_dataset(input, options, parallelism, work_dir).readings
    readings = {name: replace(found.get(name, Reading()), type=k) for name, k in present.items()}
    return {
        name: own if own.type == "string" else replace(own, nulls=options.null_values)
        for name, own in readings.items()
    }
