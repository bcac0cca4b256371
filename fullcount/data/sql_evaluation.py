"""Evaluates SQL expressions on Arrow columns."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.data import old_pyarrow
from fullcount.data.names import quoted
from fullcount.data.sql import (
    Expression,
    function_of,
    nodes,
    parsed_expression,
    replace_node,
    session,
    sql_of,
)
from fullcount.data.sql_decimals import digits_column, with_exact_decimals
from fullcount.data.sql_memory import within_memory
from fullcount.data.sql_rewriting import ZONED, Rewriter, offset_column
from fullcount.data.times import UTC, WRITTEN
from fullcount.engine.kernels.buffers import list_array, offsets_of, validity
from fullcount.engine.kernels.columns import (
    cast,
    empty_batch,
    is_list,
    list_parts,
    shortest_doubles,
    single_batch,
    value_type,
)
from fullcount.errors import InputError, listing, quote

_WHEN_A_VALUE_FAILS = "Inside TRY(...), a value that fails is missing instead."
_WHEN_TYPES_DIFFER = "Check the types of its columns, and CAST where they differ."
_NEEDS_AGGREGATE = "Give an aggregate of the events, such as count(*) > 0 or sum(amount)."
_OF_NO_ROWS = dict.fromkeys(["sum", "fsum", "kahan_sum", "count_if", "countif"], "0")
_OF_NO_ROWS["bool_or"] = "false"
# By a pattern for DuckDB's types: the one it is cast to, and the column's type in Examples.
_RESULTS = {
    "BOOLEAN": ("BOOLEAN", pa.bool_()),
    "U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER": ("BIGINT", pa.int64()),
    "FLOAT": ("FLOAT", pa.float64()),
    r"DOUBLE|DECIMAL\(.*\)": ("DOUBLE", pa.float64()),
    r'VARCHAR|JSON|UUID|ENUM\(.*\)|"NULL"': ("VARCHAR", pa.string()),
    "DATE": ("DATE", pa.date32()),
    "TIMESTAMP(_.*)?": ("TIMESTAMP", pa.timestamp("us")),
    ZONED: ("TIMESTAMP", pa.timestamp("us", UTC)),
    "TIME(_NS)?": ("TIME", pa.time64("us")),
    "INTERVAL": ("BIGINT", pa.duration("us")),
}


class Operand(NamedTuple):
    """A column. For times in a `zone` other than UTC, `clock` has what the clock there showed.

    With a `scale`, its doubles stand for decimals, whose text may be in `digits`.
    """

    values: pa.Array
    zone: str | None = None
    clock: pa.Array | None = None
    scale: int | None = None
    digits: pa.Array | None = None


class _Input(NamedTuple):
    """What a query depends on in a column, besides its type."""

    name: str
    zone: str | None
    scale: int | None


class _Query(NamedTuple):
    """What DuckDB runs: `sql`, and then `stored` on its value `v`. `clock` is for a zoned time.

    With a `scale`, `v` is a decimal's text.
    """

    sql: str
    stored: str
    kind: pa.DataType
    zone: str | None = None
    clock: str | None = None
    scale: int | None = None


def evaluate(
    expression: Expression, operands: Mapping[str, Operand], rows: int, is_plain: bool = False
) -> Operand:
    """NaN counts as missing, and a float32 as the number that was written.

    Args:
        is_plain: Leaves both to DuckDB inside the expression, as an older model expects.
    """
    inputs, columns = {}, []
    for name in expression.columns:
        values, zone, clock, scale, digits = operands[name]
        columns.append(_Input(name, None if clock is None else zone, scale))
        inputs[name] = values if is_plain and is_list(values.type) else _without_nan(values)
        if zone and clock is not None:
            ticks = (times.view(pa.int64()) for times in (clock, values))
            inputs[offset_column(name)] = pc.subtract(*ticks)
        if scale:
            inputs[digits_column(name)] = cast(
                inputs[name] if digits is None else digits, pa.string()
            )
    table = pa.table(inputs or {"row": pa.nulls(rows, pa.int8())})
    query = _query(expression, table.schema, tuple(columns), is_plain)
    run = functools.partial(_run, expression.key, query)
    result = within_memory(run, expression.key, expression.sql, table)
    values, *further = single_batch(result).columns
    if len(values) != rows:
        raise InputError(f"{expression.key}: it must give one value for each row.")
    values = cast(values if is_plain else shortest_doubles(values), query.kind)
    values = values if is_list(values.type) else _without_nan(values)
    if query.scale:
        return Operand(values, scale=query.scale, digits=further[0])
    return Operand(values, query.zone, *further)


def _run(key: str, query: _Query, table: pa.Table) -> pa.Table:
    with session(key, _remedy(_WHEN_A_VALUE_FAILS, table.schema)) as connection:
        selected = f"{query.sql} AS v" + (f", {query.clock} AS clock" if query.clock else "")
        stored = query.stored + (", clock" if query.clock else ", v" if query.scale else "")
        return _relation(connection, table).project(selected).project(stored).to_arrow_table()


def _remedy(usual: str, schema: pa.Schema) -> str:
    """A cast would not bring back text such as Yes or 2024-01, and TRY would only hide that."""
    typed = [f.name for f in schema if f.type in (pa.bool_(), pa.date32())]
    if not typed:
        return usual
    return (
        f"Text such as Yes or 2024-01 is read as a boolean or a date. To take {listing(typed)} as "
        f"written, make it a `string` in `types`. {usual}"
    )


def aggregate(
    expression: Expression,
    columns: Mapping[str, pa.Array],
    scales: Mapping[str, int],
    groups: np.ndarray,
    count: int,
) -> pa.Array:
    """Its value for each of `count` groups, of which some may have no rows.

    `scales` has those of the columns that stand for decimals.
    """
    group = "_".join(["group", *columns])  # No column has this name.
    inputs = {name: _without_nan(column) for name, column in columns.items()}
    inputs |= {digits_column(name): cast(inputs[name], pa.string()) for name in scales}
    table = pa.table(inputs | {group: pa.array(groups)})
    sql = _aggregate_sql(expression, table.schema, tuple(scales.items()))
    with session(expression.key, _NEEDS_AGGREGATE) as connection:
        of_none = _relation(connection, table.slice(0, 0)).aggregate(f"{sql} AS v, count(*) AS n")
        stored, kind = _stored_as(expression.key, str(of_none.types[0]))
        otherwise = single_batch(of_none.project(stored).to_arrow_table()).column(0)
    if not len(otherwise):  # DuckDB has grouped by a column that is outside any aggregate.
        raise InputError(f"{expression.key}: it has a value for each event. {_NEEDS_AGGREGATE}")
    with session(expression.key, _WHEN_A_VALUE_FAILS) as connection:
        name = quoted(group)
        grouped = _relation(connection, table).aggregate(f"{sql} AS v, {name} AS n", name)
        values, numbers = single_batch(grouped.project(f"{stored}, n").to_arrow_table()).columns
    places = np.full(count, len(values))
    places[numbers.to_numpy()] = np.arange(len(values))
    return _without_nan(pa.concat_arrays([cast(values, kind), cast(otherwise, kind)]).take(places))


@functools.lru_cache
def _aggregate_sql(
    expression: Expression, schema: pa.Schema, scales: tuple[tuple[str, int], ...]
) -> str:
    with session(expression.key, _NEEDS_AGGREGATE) as connection:
        inputs, sql = _relation(connection, _no_rows(schema)), _with_zero_totals(expression)
        sql, scale = with_exact_decimals(
            expression.key, sql, inputs, dict(scales), is_aggregate=True
        )
    return f"({sql})::DOUBLE" if scale else sql


def _no_rows(schema: pa.Schema) -> pa.Table:
    return pa.Table.from_batches([empty_batch(schema)])


def _with_zero_totals(expression: Expression) -> str:
    """In SQL a sum of nothing is missing, which would drop everyone who spends nothing."""
    tree = parsed_expression(expression.sql)
    for node in reversed(list(nodes(tree))):
        if zero := _OF_NO_ROWS.get(function_of(node)):
            replace_node(node, f"coalesce({sql_of(node, expression.key)}, {zero})")
    return sql_of(tree, expression.key)


def whole_decimals(digits: pa.Array, name: str) -> pa.Array:
    """Exact up to 38 digits. pyarrow 10 cannot parse decimals."""
    with session(f"column {quote(name)}", "Correct the value.") as connection:
        parsed = _relation(connection, pa.table({"v": digits})).project("v::DECIMAL(38, 0)")
        return single_batch(parsed.to_arrow_table()).column(0)


@functools.lru_cache(maxsize=4096)
def _query(
    expression: Expression,
    schema: pa.Schema,
    columns: tuple[_Input, ...],
    is_plain: bool,
) -> _Query:
    """What an expression means depends on its columns' types."""
    with session(expression.key, _remedy(_WHEN_TYPES_DIFFER, schema)) as connection:
        inputs, sql = _relation(connection, _no_rows(schema)), expression.sql
        sql_type = str(inputs.project(f"{sql} AS v").types[0])  # So that an error is in its words.
        if is_plain:
            return _Query(sql, *_stored_as(expression.key, sql_type))
        scales = {name: scale for name, _, scale in columns if scale}
        sql, scale = with_exact_decimals(expression.key, sql, inputs, scales)
        rewriter = Rewriter(
            expression.key, inputs, {name: zone for name, zone, _ in columns if zone}
        )
        sql = rewriter.rewritten(sql)
        sql_type = "DOUBLE" if scale else str(inputs.project(f"{sql} AS v").types[0])
    query = _Query(sql, *_stored_as(expression.key, sql_type), scale=scale)
    if sql_type != ZONED or not (zoned := rewriter.zoned_columns(tree := parsed_expression(sql))):
        return query
    distinct = {rewriter.zones[name] for name in zoned}
    zone = distinct.pop() if len(distinct) == 1 else WRITTEN
    kind = pa.timestamp("us", UTC if zone == WRITTEN else zone)
    return query._replace(kind=kind, zone=zone, clock=rewriter.clock(tree))


def _stored_as(key: str, sql_type: str) -> tuple[str, pa.DataType]:
    element = re.sub(r"\[\d*\]$", "", sql_type)
    for pattern, (sql, kind) in _RESULTS.items():
        if re.fullmatch(pattern, element):
            if element != sql_type:
                return f"v::{sql}[]", pa.large_list(kind)
            return "epoch_us(v)" if sql_type == "INTERVAL" else f"v::{sql}", kind
    raise InputError(
        f"{key}: it gives {sql_type[:60]}, which a column cannot hold. Make it a number, text, a "
        "time, true or false, or a list of those."
    )


@dataclass(frozen=True)
class _Stream:
    """Shows DuckDB only the C stream interface. Given a Table, it would import pyarrow.dataset."""

    table: Any

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return self.table.__arrow_c_stream__()


def _relation(connection: Any, table: pa.Table) -> Any:
    stream = _Stream(table) if old_pyarrow.HAS_C_STREAM else old_pyarrow.CStream(table)
    return connection.from_arrow(stream)


def _without_nan(column: pa.Array) -> pa.Array:
    if not pa.types.is_floating(value_type(column.type)):
        return column
    if is_list(column.type):
        lengths, values = list_parts(column)
        return list_array(offsets_of(lengths), _without_nan(values), validity(column))
    return pa.array(column.to_numpy(zero_copy_only=False), from_pandas=True)
