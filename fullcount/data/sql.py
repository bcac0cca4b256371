"""Parses and vets SQL expressions with DuckDB.

An expression is refused if its value could depend on more than its own row. The process has one
database, which is empty and can reach no file or network.
"""

import functools
import json
import re
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import duckdb

from fullcount.errors import InputError, listing, quote, suggestion

# Each major version gives SQL another meaning. Python 3.10 has only the first.
DUCKDB_MAJOR = int(duckdb.__version__.split(".")[0])
_SETTINGS: Any = {
    "threads": 1,  # A query then runs on its caller's thread alone.
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",
    # `n % 0` is then null, as `0 / 0` is.
    **({"error_on_division_by_zero": False} if DUCKDB_MAJOR > 1 else {}),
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
_TOTALS = {"count", "count_star", "count_if", "countif", "sum", "avg", "mean"}
_ARITHMETIC = {"+", "-", "*", "/", "round"}
_ONLY_THE_EXPRESSION = {"type", "select_list", "from_table", "aggregate_handling", "cte_map"}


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
    results: set[str] = field(default_factory=set)


def vet(key: str, text: str, is_aggregate: bool = False) -> Node:
    """The expression's tree. Only with `is_aggregate` may it summarise rows."""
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
    if fault := next(_faults(key, expression, is_aggregate), None):
        raise InputError(f"{key}: {fault}.")
    return expression


def compiled(key: str, text: str, known: Collection[str], is_aggregate: bool = False) -> Expression:
    """As in SQL, a name's case matters only between columns that differ in nothing else."""
    parsed, columns = vet(key, text, is_aggregate), dict[str, str]()
    parameters = lambda_parameters(parsed)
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
    return Expression(key, text, sql_of(parsed, key), tuple(columns.values()))


def column_names(text: str) -> list[str]:
    """The columns that an expression names, as it spells them."""
    parsed = vet("SQL", text)
    parameters = lambda_parameters(parsed)
    paths = (reference["column_names"] for reference in _references(parsed))
    return [".".join(path) for path in paths if path[0] not in parameters]


def is_amount(node: Node) -> bool:
    """Whether it is a count, a sum or a mean, or arithmetic on one."""
    if function_of(node) in _ARITHMETIC or node["type"] == "OPERATOR_COALESCE":
        return any(map(is_amount, child_nodes(node)))
    return function_of(node) in _TOTALS


def lambda_parameters(parsed: Node) -> set[str]:
    lambdas = [node["lhs"] for node in nodes(parsed) if node["class"] == "LAMBDA"]
    return set(names_in(lambdas))


def parsed_expression(sql: str) -> Node:
    """The tree of text that is known to be one expression."""
    return _parsed("SQL", sql)["statements"][0]["node"]["select_list"][0]


def sql_of(expression: Node, key: str) -> str:
    selection = {**_any_select()["node"], "select_list": [{**expression, "alias": ""}]}
    statements = {"error": False, "statements": [{**_any_select(), "node": selection}]}
    with session(key, "Derive it in steps.") as connection:  # It fails only on deep nesting.
        query = connection.execute("SELECT json_deserialize_sql(?)", [json.dumps(statements)])
        return query.fetchone()[0].removeprefix("SELECT ")


@functools.cache
def _any_select() -> Node:
    return _parsed("SQL", "1")["statements"][0]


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


def nodes(tree: Any) -> Iterator[Node]:
    """All that are in a node or a list, in the order of the text."""
    pending = [*reversed(child_nodes([tree]))]
    while pending:
        yield (node := pending.pop())
        pending += reversed(child_nodes(node))


def child_nodes(parent: Node | list[Any]) -> list[Node]:
    children = []
    for item in parent.values() if isinstance(parent, dict) else parent:
        if isinstance(item, dict) and "class" in item:
            children.append(item)
        elif isinstance(item, dict | list):
            children += child_nodes(item)
    return children


def function_of(node: Node | None) -> str:
    return node.get("function_name", "").lower() if node else ""


def names_in(tree: Any) -> Iterator[str]:
    return (reference["column_names"][0] for reference in _references(tree))


def replace_node(node: Node, sql: str) -> None:
    replacement = parsed_expression(sql) | {"alias": node.get("alias", "")}
    node.clear()
    node.update(replacement)


def type_of(inputs: Any, sql: str, is_aggregate: bool = False) -> str:
    """Empty if it cannot be told. If that is the user's fault, the evaluation says so."""
    select = inputs.aggregate if is_aggregate else inputs.project
    try:
        return str(select(f"{sql} AS v").types[0])
    except duckdb.Error:
        return ""


def _references(tree: Any) -> Iterator[Node]:
    return (node for node in nodes(tree) if node["class"] == "COLUMN_REF")


def _faults(
    key: str, tree: Any, is_aggregate: bool, callers: tuple[str, ...] = ()
) -> Iterator[str]:
    for node in nodes(tree):
        if node["class"] in _REFUSED_CLASSES:
            yield _REFUSED_CLASSES[node["class"]]
        elif node["class"] == "FUNCTION" and node["function_name"].lower() not in callers:
            yield from _call_faults(key, node, is_aggregate, callers)
        elif callers and node.get("column_names", [""])[0] in _CLOCK_WORDS:
            yield f"{callers[0]}() {_UNREPEATABLE}"


def _call_faults(
    key: str, call: Node, is_aggregate: bool, callers: tuple[str, ...]
) -> Iterator[str]:
    name = call["function_name"].lower()
    known, arguments = catalogue().get(name), call.get("arguments") or call.get("children", ())
    if known is None:
        return  # DuckDB names the nearest function when it binds the expression.
    if "aggregate" in known.kinds:
        if not is_aggregate:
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
        yield from _faults(key, _parsed(key, definition), is_aggregate, (*callers, name))


@functools.cache
def catalogue() -> dict[str, _Overloads]:
    query = (
        "SELECT function_name, function_type, stability, macro_definition, return_type "
        "FROM duckdb_functions()"
    )
    functions: dict[str, _Overloads] = defaultdict(_Overloads)
    with session("SQL") as connection:
        for name, kind, stability, definition, result in connection.execute(query).fetchall():
            functions[name].kinds.add(kind)
            functions[name].stabilities.add(stability)
            functions[name].results.add(result)
            functions[name].macros |= {definition} if kind == "macro" else set()
    return dict(functions)
