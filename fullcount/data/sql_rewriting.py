"""Rewrites an expression where DuckDB's meaning is not ours.

DuckDB ranks NaN above every number, where we take it for null. And it has one time zone for all
values, where each of our times has the clock of its own column or row.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from fullcount.data.names import quoted
from fullcount.data.sql import (
    Node,
    child_nodes,
    function_of,
    names_in,
    nodes,
    parsed_expression,
    replace_node,
    sql_of,
    type_of,
)
from fullcount.data.times import WRITTEN, offset_in

ZONED = "TIMESTAMP WITH TIME ZONE"
_FLOATS = ("DOUBLE", "FLOAT")
# NaN goes through these as null does, so it is enough to catch it in their result.
_ARITHMETIC = ("+", "-", "*", "/", "abs", "sqrt", "exp", "ln", "log2", "log10", "sin", "cos")
_NAN_TESTS = ("isnan", "isfinite", "isinf")
# `nullif` is a macro that repeats its argument, so each one that is nested doubles the work.
_MOST_NULLIFS = 4
_CALENDAR_FUNCTIONS = {
    *("millennium", "century", "decade", "era", "year", "isoyear", "quarter", "month", "monthname"),
    *("week", "weekofyear", "yearweek", "day", "dayname", "dayofmonth", "dayofweek", "dayofyear"),
    *("weekday", "isodow", "julian", "last_day", "days_in_month", "hour", "minute", "second"),
    *("date_part", "datepart", "date_trunc", "datetrunc", "time_bucket", "strftime"),
}
# A part or a format that is about the instant, or that says which zone it is in.
_OF_THE_INSTANT = re.compile(r"'(?i:epoch|timezone\w*)'|%[zZ]")
_WITHIN_A_DAY = re.compile(r"(?i)'(h|hrs?|hours?|m|min\w*|s|\w*sec\w*|[mu]s|epoch)'")
# DuckDB parses `INTERVAL 1 MONTH` as a call, and `INTERVAL '1 month'` as a cast.
_CALENDAR_INTERVAL = re.compile(
    r"(?i)\bto_(days|weeks|months|quarters|years|decades)\(|\d *(d|w|mon|y)[^']*' AS \W?INTERVAL"
)
# A lambda's parameter. Repeating the time itself would multiply the SQL with each interval.
_BOUND_TIME = '"the time to move"'
_PLAIN_TIME = re.compile(r"DATE|TIME(STAMP)?(_\w+)?")


def offset_column(name: str) -> str:
    """The input that says how far a zoned column's clock is ahead of UTC, in microseconds."""
    return f"{name} (offset from UTC)"


class _Place(NamedTuple):
    """A node, the node above it, and the calls whose lambdas enclose it, outermost first."""

    node: Node
    parent: Node | None = None
    calls: tuple[Node, ...] = ()


@dataclass(frozen=True)
class Rewriter:
    """For the setting `key`. `inputs` is a relation. `zones` has its times that are not UTC's."""

    key: str
    inputs: Any
    zones: Mapping[str, str]

    def rewritten(self, sql: str) -> str:
        tree = parsed_expression(sql)
        if self.zones:
            for place in reversed(list(_places(tree))):
                self._add_days_by_the_clock(place)
                self._read_clocks(place)
        self._make_nan_null(tree)
        return sql_of(tree, self.key)

    def zoned_columns(self, tree: Node) -> list[str]:
        """Those that the value comes from, and not those of a condition or an interval."""
        if tree["class"] == "COLUMN_REF":
            return [name for name in tree["column_names"][:1] if name in self.zones]
        found = ((child, self.zoned_columns(child)) for child in child_nodes(tree))
        sources = (
            names
            for child, names in found
            if names and self._type_of(child, ()) not in ("BOOLEAN", "INTERVAL")
        )
        return list(dict.fromkeys(name for names in sources for name in names))

    def clock(self, time: Node, sql: str = "") -> str:
        """What the clock showed at a zoned time: that of the column which it is, or comes from.

        `sql` may name its value.
        """
        sql, columns = sql or f"({sql_of(time, self.key)})", self.zoned_columns(time)
        clocks = {}
        for name in columns:
            zone, offset = self.zones[name], quoted(offset_column(name))
            if time["class"] == "COLUMN_REF" or _is_offset(zone):
                clocks[name] = f"make_timestamp(epoch_us({sql}) + {offset})"
            else:  # It may lie beyond a change of the clocks.
                clocks[name] = f"timezone({_literal(zone)}, {sql})"
        if len({*clocks.values()}) == 1:
            return clocks[columns[0]]
        cases = " ".join(f"WHEN {quoted(name)} THEN {clocks[name]}" for name in columns)
        return f"CASE {sql} {cases} ELSE coalesce({', '.join(clocks.values())}) END"

    def _read_clocks(self, place: _Place) -> None:
        """Gives a node its zoned operands as clocks, if it wants a calendar or has a plain time."""
        node = place.node
        operands = [child for child in child_nodes(node) if child["class"] != "TYPE"]
        zoned = [
            operand
            for operand in operands
            if self.zoned_columns(operand) and self._type_of(operand, place.calls) == ZONED
        ]
        if not zoned:
            return
        if function_of(node) in _CALENDAR_FUNCTIONS:
            constants = (operand for operand in operands if not _reads_columns(operand))
            wants_clock = not any(_OF_THE_INSTANT.search(sql_of(c, self.key)) for c in constants)
        else:
            beside = [node] if node["class"] == "CAST" else filter(_reads_columns, operands)
            wants_clock = any(_PLAIN_TIME.fullmatch(self._type_of(n, place.calls)) for n in beside)
        if function_of(node) in ("date_diff", "datediff"):  # It counts the midnights between.
            wants_clock |= not _WITHIN_A_DAY.search(sql_of(operands[0], self.key))
        for operand in zoned if wants_clock else ():
            replace_node(operand, self.clock(operand))

    def _add_days_by_the_clock(self, place: _Place) -> None:
        """A month after the evening of 29 February is the evening of 29 March, in any zone."""
        sign = {"+": "+", "-": "-", "date_add": "+"}.get(function_of(place.node))
        if not sign or len(operands := child_nodes(place.node)) != 2:
            return
        time, interval = operands if self.zoned_columns(operands[0]) else operands[::-1]
        added, columns = sql_of(interval, self.key), self.zoned_columns(time)
        if not (columns and _CALENDAR_INTERVAL.search(added)):
            return
        if self._type_of(place.node, place.calls) != ZONED:
            return
        rest = f"to_microseconds(epoch_us(({added}) - date_trunc('day', {added})))"
        start = self.clock(time, _BOUND_TIME)
        moved = f"({start} {sign} date_trunc('day', {added}))"
        zone, *others = {self.zones[name] for name in columns}
        if not (others or _is_offset(zone)):
            moved, start = f"timezone({_literal(zone)}, {moved})", _BOUND_TIME
        shifted = f"{_BOUND_TIME} + to_microseconds(epoch_us({moved}) - epoch_us({start}))"
        each = f"lambda {_BOUND_TIME}: {shifted} {sign} {rest}"
        replace_node(place.node, f"list_transform([{sql_of(time, self.key)}], {each})[1]")

    def _make_nan_null(self, tree: Node) -> None:
        caught, floats = list[tuple[Node, bool]](), set[int]()
        for node, parent, calls in _places(tree):
            if node["class"] not in ("FUNCTION", "CAST"):
                continue
            if function_of(parent) in _NAN_TESTS or (
                id(parent) in floats and function_of(parent) in _ARITHMETIC
            ):
                floats.add(id(node))
            elif (sql_type := self._type_of(node, calls)) in _FLOATS:
                floats.add(id(node))
                caught.append((node, False))
            elif node["class"] == "CAST" and re.sub(r"\[\d*\]$", "", sql_type) in _FLOATS:
                caught.append((node, True))
        for node, is_list in reversed(caught):
            sql, each = sql_of(node, self.key), "lambda v: nullif(v, 'NaN')"
            if is_list:
                replace_node(node, f"list_transform({sql}, {each})")
            elif sql.count("'NaN'") < _MOST_NULLIFS:
                replace_node(node, f"nullif({sql}, 'NaN')")
            else:
                replace_node(node, f"list_transform([{sql}], {each})[1]")

    def _type_of(self, node: Node, calls: tuple[Node, ...]) -> str:
        sql = sql_of(node, self.key)
        for call in reversed(calls):
            items, *others = child_nodes(call)
            head = next(other["lhs"] for other in others if other["class"] == "LAMBDA")
            parameters = ", ".join(map(quoted, names_in(head)))
            sql = f"list_transform({sql_of(items, self.key)}, lambda {parameters}: {sql})[1]"
        return type_of(self.inputs, sql)


def _places(tree: Node) -> Iterator[_Place]:
    """Each node before those below it."""
    pending = [_Place(tree)]
    while pending:
        yield (place := pending.pop())
        node, parent, calls = place
        if parent and node["class"] == "LAMBDA" and _is_lambda(node, parent):
            pending.append(_Place(node["expr"], node, (*calls, parent)))
        else:
            pending += (_Place(child, node, calls) for child in child_nodes(node))


def _is_lambda(node: Node, call: Node) -> bool:
    """The parser gives JSON's arrow the same class, and DuckDB 1 does not mark which it is."""
    if "syntax_type" in node:
        return node["syntax_type"] == "LAMBDA_KEYWORD"
    return function_of(call).endswith(("apply", "transform", "filter", "reduce"))


def _is_offset(zone: str) -> bool:
    return zone == WRITTEN or offset_in(zone) is not None


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _reads_columns(tree: Node) -> bool:
    return any(node["class"] == "COLUMN_REF" for node in nodes(tree))
