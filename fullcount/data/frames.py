"""Takes a data frame in where a file is expected."""

import os
import sys
from datetime import date
from numbers import Number
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fullcount.data.uuids import holds_uuids
from fullcount.errors import InputError, listing, quote

# pyarrow raises a ValueError for half a surrogate pair, and a TypeError for a dtype that it lacks.
UNREADABLE = (pa.ArrowException, OverflowError, TypeError, ValueError)


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def is_frame(data: Any) -> bool:
    return (
        isinstance(data, pa.Table | pa.RecordBatch)
        or _is_of("pandas", data)
        or _is_of("polars", data)
    )


def _is_of(library: str, data: Any) -> bool:
    return (module := sys.modules.get(library)) is not None and isinstance(data, module.DataFrame)


def has_unnamed_times(data: Any) -> bool:
    """Whether it is a pandas frame whose index holds times or periods, and has no name."""
    if not _is_of("pandas", data) or data.index.name is not None:
        return False
    return data.index.dtype.name.startswith(("datetime64", "period"))


def table_of(data: Any, subject: str, with_index: bool = True) -> pa.Table:
    """`data` is a pandas or Polars DataFrame, or Arrow's rows, and `subject` names it."""
    if not is_frame(data):
        raise InputError(
            f"{subject} is a {type(data).__name__}. Give a pandas or Polars DataFrame, an Arrow "
            "Table, or a path."
        )
    if _is_of("pandas", data):
        return _from_pandas(data if with_index else data.reset_index(drop=True), subject)
    if _is_of("polars", data):
        return from_polars(data, subject)
    return data if isinstance(data, pa.Table) else pa.Table.from_batches([data])


def write_frame(data: Any, path: Path, subject: str) -> None:
    """Writes it as Parquet."""
    table = table_of(data, subject)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        pq.write_table(table, path, version="2.6", row_group_size=2**17)
    except pa.ArrowException as error:
        raise InputError(f"{subject} cannot be read: {error}. Convert that column.") from None


def _from_pandas(frame: Any, subject: str) -> pa.Table:
    """A named index is a column too."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    names = list(map(str, frame.columns))
    if twice := [name for name in dict.fromkeys(names) if names.count(name) > 1]:
        raise InputError(f"{subject} has two columns named {listing(twice)}. Rename one.")
    columns = [_from_series(frame.iloc[:, at], name, subject) for at, name in enumerate(names)]
    return pa.table(columns, names)


def from_polars(frame: Any, subject: str) -> pa.Table:
    """Polars would export the addresses of Python's objects, and not the objects."""
    columns = []
    for series in frame.iter_columns():
        try:
            is_objects = series.dtype == sys.modules["polars"].Object
            columns.append(from_objects(series.to_list()) if is_objects else series.to_arrow())
        except UNREADABLE as error:
            raise _unreadable(subject, series.name, error) from None
    return pa.table(columns, frame.columns)


def _holds_ranges(dtype: Any) -> bool:
    """Whether a pandas column has periods, or intervals as from `cut`. They are read as text."""
    if dtype.kind != "O":
        return False
    of_values = dtype.categories.dtype if dtype.name == "category" else dtype
    return of_values.name.startswith(("interval", "period"))


def ranges_as_text(series: Any) -> Any:
    return (
        series.astype(object).map(str, na_action="ignore")
        if _holds_ranges(series.dtype)
        else series
    )


def _from_series(series: Any, name: str, subject: str) -> Any:
    series = series.sparse.to_dense() if hasattr(series, "sparse") else ranges_as_text(series)
    has_objects = series.dtype == object
    if series.dtype.name == "category":
        has_objects = series.dtype.categories.inferred_type.startswith("mixed")
    try:
        if has_objects:
            return from_objects(series.to_numpy(object, na_value=None))
        return pa.array(series, from_pandas=True)
    except UNREADABLE as error:
        raise _unreadable(subject, name, error) from None


def from_objects(values: Any) -> pa.Array:
    """Values of several types, and those that Arrow lacks, are read as they would be from CSV."""
    try:
        if not holds_uuids((column := pa.array(values, from_pandas=True)).type):
            return column
    except UNREADABLE:
        if not all(value is None or _has_spelling(value) for value in values):
            raise
    return pa.array([value if value is None else str(value) for value in values], pa.string())


def _has_spelling(value: Any) -> bool:
    """Whether `str` gives the value as a file would have it."""
    pandas = sys.modules.get("pandas")
    ranges = (pandas.Interval, pandas.Period) if pandas else ()
    return isinstance(value, (str, Number, date, np.bool_, UUID, *ranges))


def _unreadable(subject: str, name: str, error: Exception) -> InputError:
    cause = str(error)[:120].encode(errors="backslashreplace").decode()
    return InputError(
        f"{subject}: column {quote(name)} cannot be read ({cause}). Convert it to numbers, text "
        "or times."
    )
