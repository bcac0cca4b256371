"""Evaluates one expression on Arrow columns."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars
import pyarrow as pa

from fullcount.errors import InputError
from fullcount.expressions.database import session
from fullcount.expressions.syntax import Expression
from fullcount.kernels.columns import cast, is_list, single_batch

_WHEN_A_VALUE_FAILS = "Inside TRY(...), a value that fails is missing instead."
_WHEN_TYPES_DIFFER = "Check the types of its columns, and CAST where they differ."
# By a pattern for DuckDB's types: the one it is cast to, and the column's type in Examples.
_RESULTS = {
    "BOOLEAN": ("BOOLEAN", pa.bool_()),
    "U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER": ("BIGINT", pa.int64()),
    r"FLOAT|DOUBLE|DECIMAL\(.*\)": ("DOUBLE", pa.float64()),
    r'VARCHAR|JSON|UUID|ENUM\(.*\)|"NULL"': ("VARCHAR", pa.string()),
    "DATE": ("DATE", pa.date32()),
    "TIMESTAMP(_.*)?": ("TIMESTAMP", pa.timestamp("us")),
    "TIMESTAMP WITH TIME ZONE": ("TIMESTAMP", pa.timestamp("us", "UTC")),
    "TIME(_NS)?": ("TIME", pa.time64("us")),
    "INTERVAL": ("BIGINT", pa.duration("us")),
}


@dataclass(frozen=True)
class _Stream:
    """DuckDB takes this interface, which pyarrow 10 lacks, and refuses that version's tables."""

    frame: Any

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return self.frame.__arrow_c_stream__()


def evaluate(expression: Expression, columns: Mapping[str, pa.Array], rows: int) -> pa.Array:
    """NaN counts as missing, going in and coming out. SQL would rank it above every number."""
    given = {name: _without_nan(columns[name]) for name in expression.columns}
    frame = polars.DataFrame(given or {"row": np.zeros(rows, np.int8)})
    with session(expression.key, _WHEN_A_VALUE_FAILS if rows else _WHEN_TYPES_DIFFER) as connection:
        result = connection.from_arrow(_Stream(frame)).project(f"{expression.sql} AS v")
        sql, kind = _stored_as(expression.key, str(result.types[0]))
        values = single_batch(result.project(sql).to_arrow_table()).column(0)
    if len(values) != rows:
        raise InputError(f"{expression.key}: it must give one value for each row.")
    return _without_nan(cast(values, kind))


def _stored_as(key: str, found: str) -> tuple[str, pa.DataType]:
    element = re.sub(r"\[\d*\]$", "", found)
    for pattern, (sql, kind) in _RESULTS.items():
        if re.fullmatch(pattern, element):
            if element != found:
                return f"v::{sql}[]", pa.large_list(kind)
            return "epoch_us(v)" if found == "INTERVAL" else f"v::{sql}", kind
    raise InputError(
        f"{key}: it gives {found[:60]}, which a column cannot hold. Make it a number, text, a "
        "time, true or false, or a list of those."
    )


def _without_nan(column: pa.Array) -> pa.Array:
    if is_list(column.type) or not pa.types.is_floating(column.type):
        return column
    return pa.array(column.to_numpy(zero_copy_only=False), from_pandas=True)
