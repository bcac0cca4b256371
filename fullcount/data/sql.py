"""Parses SQL expressions, and evaluates them on Arrow columns with DuckDB.

An expression is refused if its value could depend on more than its own row. The process has one
database, which is empty and can reach no file or network.
"""

import functools
import json
import re
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import duckdb
import pyarrow as pa

from fullcount.data import old_pyarrow
from fullcount.engine.kernels.columns import cast, is_list, single_batch
from fullcount.errors import InputError, listing, quote, suggestion

_SETTINGS: Any = {
    "threads": 1,  # A query then runs on its caller's thread alone.
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",
}
_CAUSE_CHARACTERS = 240
_opening = threading.Lock()

_MAX_CHARACTERS = 20_000
_ONE_ROW = "An expression sees one row at a time"
_REFUSED_CLASSES = {
    "WINDOW": f"a window function looks at other rows. {_ONE_ROW}",
    "SUBQUERY": f"a subquery reads other rows or files. {_ONE_ROW}",
    **dict.fromkeys(("STAR", "POSITIONAL_REFERENCE"), "columns must be named, one by one"),
    "PARAMETER": "there are no parameters. Write the value itself",
}
_UNREPEATABLE = "can give another value in another run, or when scoring. Use a column or a constant"
# DuckDB marks these no differently from functions that only depend on the time zone.
_READS_SURROUNDINGS = ("current_setting", "current_schemas", "getvariable", "getenv", "version")
# Parsed as columns, and called as functions if no column has the name.
_CLOCK_WORDS = ("current_date", "current_time", "current_timestamp", "localtime", "localtimestamp")
_ONLY_THE_EXPRESSION = {"type", "select_list", "from_table", "aggregate_handling", "cte_map"}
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


@functools.cache
def _database() -> Any:
    database = duckdb.connect(config=_SETTINGS)
    # Both would otherwise follow the machine's locale.
    database.execute("SET GLOBAL TimeZone = 'UTC'; SET GLOBAL Calendar = 'gregorian'")
    return database


@contextmanager
def session(key: str, remedy: str = "") -> Iterator[Any]:
    """A connection for one thread. Its errors name the setting `key`."""
    with _opening:
        connection = _database().cursor()
    try:
        with connection:
            yield connection
    except duckdb.Error as error:
        cause = re.sub(r"^[\w ]+ Error: ", "", str(error)).split("\n")[0][:_CAUSE_CHARACTERS]
        raise InputError(f"{key}: {cause.rstrip('. ')}. {remedy}".strip()) from None


Node = dict[str, Any]


@dataclass(frozen=True)
class Expression:
    """The setting `key`, as written in `text`. In `sql`, `columns` have their exact names."""

    key: str
    text: str
    sql: str
    columns: tuple[str, ...]


@dataclass
class _Overloads:
    """What DuckDB's catalogue says of the functions of one name."""

    kinds: set[str] = field(default_factory=set)
    stabilities: set[str] = field(default_factory=set)
    macros: set[str] = field(default_factory=set)


def vet(key: str, text: str) -> Node:
    """The parsed statement that selects the expression."""
    if len(text) > _MAX_CHARACTERS:
        raise InputError(f"{key}: the limit is {_MAX_CHARACTERS:,} characters. Derive it in steps.")
    parsed = _parsed(key, text)
    try:
        (statement,) = parsed["statements"]
        select = statement["node"]
        (expression,) = select["select_list"]
    except (KeyError, ValueError):
        select = expression = {}
    clauses = {name for name, value in select.items() if value} - _ONLY_THE_EXPRESSION
    if not select or clauses or select["from_table"]["type"] != "EMPTY" or expression["alias"]:
        raise InputError(
            f"{key}: {quote(text)} is not one expression, such as `price * quantity > 100`. Put "
            "a column's name in double quotes if it holds spaces."
        )
    if fault := next(_faults(key, expression), None):
        raise InputError(f"{key}: {fault}.")
    return parsed


def compiled(key: str, text: str, known: Collection[str]) -> Expression:
    """As in SQL, a name's case matters only between columns that differ in nothing else."""
    parsed, columns = vet(key, text), dict[str, str]()
    lambdas = [node["lhs"] for node in _nodes(parsed) if node["class"] == "LAMBDA"]
    parameters = {reference["column_names"][0] for reference in _references(lambdas)}
    for reference in _references(parsed):
        name = ".".join(reference["column_names"])  # A nested field is a column of that name.
        matches = [name] if name in known else [n for n in known if n.lower() == name.lower()]
        if len(matches) == 1:
            reference["column_names"] = matches
            if columns.setdefault(name.lower(), matches[0]) != matches[0]:
                pair = listing([columns[name.lower()], *matches])
                raise InputError(f"{key}: SQL cannot tell {pair} apart. Derive a copy of one.")
        elif name.lower() in _CLOCK_WORDS:
            raise InputError(f"{key}: {name} {_UNREPEATABLE}.")
        elif reference["column_names"][0] not in parameters:
            raise InputError(
                f"{key}: the data has no column {quote(name)}. {suggestion(name, known)}"
                + " Text goes in single quotes." * (f'"{name}"' in text)
            )
    with session(key) as connection:
        query = connection.execute("SELECT json_deserialize_sql(?)", [json.dumps(parsed)])
        sql = query.fetchone()[0].removeprefix("SELECT ")
    return Expression(key, text, sql, tuple(columns.values()))


def _parsed(key: str, text: str) -> Node:
    with session(key) as connection:
        query = connection.execute("SELECT json_serialize_sql(?::VARCHAR)", [f"SELECT {text}"])
        try:
            parsed = json.loads(query.fetchone()[0])
        except RecursionError:
            raise InputError(f"{key}: it is nested too deeply. Derive it in steps.") from None
    if parsed["error"]:
        cause = parsed["error_message"].split("\n")[0][:120]
        raise InputError(f"{key}: {quote(text)} is not a SQL expression: {cause}.")
    return parsed


def _nodes(tree: Any) -> Iterator[Node]:
    pending = [tree]
    while pending:
        if isinstance(item := pending.pop(), list):
            pending += reversed(item)
        elif isinstance(item, dict):
            pending += reversed(item.values())
            if "class" in item:
                yield item


def _references(tree: Any) -> Iterator[Node]:
    return (node for node in _nodes(tree) if node["class"] == "COLUMN_REF")


def _faults(key: str, tree: Any, callers: tuple[str, ...] = ()) -> Iterator[str]:
    for node in _nodes(tree):
        if node["class"] in _REFUSED_CLASSES:
            yield _REFUSED_CLASSES[node["class"]]
        elif node["class"] == "FUNCTION" and node["function_name"].lower() not in callers:
            yield from _call_faults(key, node, callers)
        elif callers and node.get("column_names", [""])[0] in _CLOCK_WORDS:
            yield f"{callers[0]}() {_UNREPEATABLE}"


def _call_faults(key: str, call: Node, callers: tuple[str, ...]) -> Iterator[str]:
    name = call["function_name"].lower()
    known, arguments = _catalogue().get(name), call.get("arguments") or call.get("children", ())
    if known is None:
        return  # DuckDB names the nearest function when it binds the expression.
    if "aggregate" in known.kinds:
        yield f"{name.removesuffix('_star')}() is an aggregate of many rows. {_ONE_ROW}"
    elif not known.kinds & {"scalar", "macro"}:
        yield f"{name}() reads or makes a table. {_ONE_ROW}"
    elif (
        "VOLATILE" in known.stabilities
        or ("CONSISTENT_WITHIN_QUERY" in known.stabilities and not arguments)
        or (name, len(arguments)) == ("age", 1)
        or name in _READS_SURROUNDINGS
    ):
        yield f"{(*callers, name)[0]}() {_UNREPEATABLE}"
    for definition in known.macros:
        yield from _faults(key, _parsed(key, definition), (*callers, name))


@functools.cache
def _catalogue() -> dict[str, _Overloads]:
    query = (
        "SELECT function_name, function_type, stability, macro_definition FROM duckdb_functions()"
    )
    functions: dict[str, _Overloads] = defaultdict(_Overloads)
    with session("SQL") as connection:
        for name, kind, stability, definition in connection.execute(query).fetchall():
            functions[name].kinds.add(kind)
            functions[name].stabilities.add(stability)
            functions[name].macros |= {definition} if kind == "macro" else set()
    return dict(functions)


@dataclass(frozen=True)
class _Stream:
    """Shows DuckDB only the C stream interface. Given a Table, it would import pyarrow.dataset."""

    table: Any

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return self.table.__arrow_c_stream__()


def evaluate(expression: Expression, columns: Mapping[str, pa.Array], rows: int) -> pa.Array:
    """NaN counts as missing, going in and coming out. SQL would rank it above every number."""
    inputs = {name: _without_nan(columns[name]) for name in expression.columns}
    table = pa.table(inputs or {"row": pa.nulls(rows, pa.int8())})
    stream = _Stream(table) if old_pyarrow.HAS_C_STREAM else old_pyarrow.CStream(table)
    with session(expression.key, _WHEN_A_VALUE_FAILS if rows else _WHEN_TYPES_DIFFER) as connection:
        result = connection.from_arrow(stream).project(f"{expression.sql} AS v")
        sql, kind = _stored_as(expression.key, str(result.types[0]))
        values = single_batch(result.project(sql).to_arrow_table()).column(0)
    if len(values) != rows:
        raise InputError(f"{expression.key}: it must give one value for each row.")
    return _without_nan(cast(values, kind))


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


def _without_nan(column: pa.Array) -> pa.Array:
    if is_list(column.type) or not pa.types.is_floating(column.type):
        return column
    return pa.array(column.to_numpy(zero_copy_only=False), from_pandas=True)
