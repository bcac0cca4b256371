"""Takes a data frame in where a file is expected."""

import os
import sys
from datetime import date
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fullcount.errors import InputError, listing, quote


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
        return data.to_arrow()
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


def holds_ranges(dtype: Any) -> bool:
    """Whether a pandas column has periods, or intervals as from `cut`. They are read as text."""
    if dtype.kind != "O":
        return False
    of_values = dtype.categories.dtype if dtype.name == "category" else dtype
    return of_values.name.startswith(("interval", "period"))


def ranges_as_text(series: Any) -> Any:
    return (
        series.astype(object).map(str, na_action="ignore") if holds_ranges(series.dtype) else series
    )


def _from_series(series: Any, name: str, subject: str) -> Any:
    try:
        return pa.array(ranges_as_text(series), from_pandas=True)
    except (pa.ArrowException, TypeError, OverflowError) as error:
        if series.dtype == object and series.dropna().map(_is_scalar).all():
            # Numbers and text in one column are read as they would be from CSV.
            return pa.array(series.map(str, na_action="ignore"), pa.string(), from_pandas=True)
        raise InputError(
            f"{subject}: column {quote(name)} cannot be read ({str(error)[:120]}). Convert it to "
            "numbers, text or times."
        ) from None


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | Number | date | np.bool_)
