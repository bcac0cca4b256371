"""pandas' periods, which Parquet and Arrow store as numbers, and everything else as text."""

import json
import re
from collections.abc import Mapping
from functools import partial
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.engine.kernels.buffers import validity, words_of
from fullcount.engine.kernels.columns import map_values
from fullcount.errors import InputError, quote

Rows = TypeVar("Rows", pa.RecordBatch, pa.Table)

_TYPE_NAME = "pandas.period"
# By frequency, with its name before pandas 2.2 too: NumPy's unit, which counts from the same start.
_UNITS = {"Y": "Y", "A": "Y", "M": "M", "D": "D", "h": "h", "H": "h", "min": "m", "T": "m"}
_UNITS |= {"s": "s", "S": "s", "ms": "ms", "L": "ms", "us": "us", "U": "us", "ns": "ns", "N": "ns"}
# Of the week with the number 0, the last day is this many days after 1970-01-01.
_WEEK_ENDS = {"SUN": -4, "MON": -3, "TUE": -2, "WED": -1, "THU": 0, "FRI": 1, "SAT": 2}


def period_frequencies(schema: pa.Schema) -> dict[str, str]:
    """For the columns of periods. Their type is an extension only once pandas has registered it."""
    frequencies = {}
    for field in schema if b"pandas" in (schema.metadata or {}) else ():
        if getattr(field.type, "extension_name", None) == _TYPE_NAME:
            frequencies[field.name] = field.type.freq
        elif (field.metadata or {}).get(b"ARROW:extension:name") == _TYPE_NAME.encode():
            frequencies[field.name] = json.loads(field.metadata[b"ARROW:extension:metadata"])[
                "freq"
            ]
    return frequencies


def periods_as_text(rows: Rows, frequencies: Mapping[str, str]) -> Rows:
    """Spells the periods in these columns as `str(period)` does."""
    if frequencies and isinstance(rows, pa.Table):
        batches = [periods_as_text(batch, frequencies) for batch in rows.to_batches()]
        return pa.Table.from_batches(batches) if batches else rows
    for name, frequency in frequencies.items():
        rows = map_values(rows, [name], partial(_as_text, name=name, frequency=frequency))
    return rows


def _as_text(periods: pa.Array, name: str, frequency: str) -> pa.Array:
    periods = getattr(periods, "storage", periods)
    is_missing = ~validity(periods)
    numbers = np.where(is_missing, 0, words_of(periods))
    base, _, anchor = re.sub(r"^\d+", "", frequency).partition("-")

    def spelled(values: np.ndarray) -> pa.Array:
        return pa.array(values.astype(str), pa.string(), mask=is_missing)

    if base == "Q":
        return pc.binary_join_element_wise(
            spelled(1970 + numbers // 4), spelled(numbers % 4 + 1), "Q"
        )
    if base == "W":
        ends = (7 * numbers + _WEEK_ENDS[anchor or "SUN"]).astype("M8[D]")
        return pc.binary_join_element_wise(spelled(ends - 6), spelled(ends), "/")
    if base == "B":
        return spelled(np.busday_offset(np.datetime64(0, "D"), numbers))
    if base not in _UNITS:
        raise InputError(
            f"column {quote(name)} has periods of the unknown frequency {quote(frequency)}. Save "
            "them as times or text."
        )
    times = numbers.astype(f"M8[{_UNITS[base]}]")
    return pc.replace_substring(spelled(times.astype("M8[m]") if base in "hH" else times), "T", " ")
