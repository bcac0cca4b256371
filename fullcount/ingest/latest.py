"""Marks the latest training rows of a split by time, which the Trainer holds out."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from fullcount.artifacts.marks import read_marks, write_marks
from fullcount.engine import Parallelism, Receipt, reconcile, run_units
from fullcount.errors import naming
from fullcount.ingest.time_split import TimeSplit
from fullcount.ingest.timeline import TimeColumn, Timeline
from fullcount.kernels.columns import make_batch
from fullcount.readers.conversion import single_values
from fullcount.readers.dataset import Dataset, InputUnit
from fullcount.readers.readings import Reading, stored_form

_LATEST_SHARE = 0.1


def describe_latest(split: TimeSplit, timeline: Timeline) -> dict[str, Any] | None:
    """Where they start. None if all of the first split has one time."""
    first, rows = int(timeline.rows_before(split.starts[:1])[0]), split.rows[0]
    key = timeline.key_at(first + int(rows * (1 - _LATEST_SHARE)))
    key += key == timeline.key_at(first)
    if key > timeline.key_at(first + rows - 1):
        return None
    return {"key": int(key), "reading": stored_form({"": split.column.reading})[""]}


def mark_latest(
    train: Dataset, described: Mapping[str, Any], path: Path, parallelism: Parallelism, folder: Path
) -> None:
    """`described` is the `time_split` of the examples' manifest."""
    column = TimeColumn(described["column"], Reading(**described["latest"]["reading"]))
    work = partial(_mark, train=train, column=column, key=described["latest"]["key"], folder=folder)
    receipts = run_units(work, train.units, parallelism, folder, label="Finding the latest rows")
    reconcile(train.units, receipts)
    write_marks(path, (read_marks(folder / own.unit, 0, own.rows_in) for own in receipts))


def _mark(unit: InputUnit, train: Dataset, column: TimeColumn, key: int, folder: Path) -> Receipt:
    parts = []
    with naming(unit.source):
        for batch in filter(len, train.read(unit, [column.name])):
            times = single_values(batch.column(column.name), column.name)
            parts.append(column.keys(make_batch({column.name: times}, len(times))) >= key)
    write_marks(folder / unit.key, parts)
    return Receipt(unit.key, rows := sum(map(len, parts)), rows)
