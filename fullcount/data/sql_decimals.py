"""Makes an expression's arithmetic on decimals exact.

A decimal column reaches DuckDB twice: as doubles, and as the text of its digits. The parts of an
expression that have an exact result are computed from the digits, and all others from the doubles.
Given only decimals, DuckDB would fail where a result needs over 38 digits, and drop places where
two scales meet.
"""

import copy
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from fullcount.data.names import quoted
from fullcount.data.sql import (
    Node,
    child_nodes,
    function_of,
    lambda_parameters,
    names_in,
    parsed_expression,
    replace_node,
    sql_of,
    type_of,
)

_EXACT_TYPE = re.compile(
    r"U?(?:TINY|SMALL|BIG|HUGE)INT|U?INTEGER|\W?NULL\W?|DECIMAL\(\d+, ?(\d+)\)"
)
# These take operands of one scale. The second kind round their first operand.
_ALIGNED = {
    *("+", "-", "%", "mod", "abs", "greatest", "least", "ifnull", "nullif", "if"),
    *("sum", "min", "max"),
}
_ROUNDING = {"round", "trunc", "floor", "ceil", "ceiling"}
_CHOICES = ("CASE_EXPR", "OPERATOR_COALESCE")
# Of the 38 digits, these leave 8 and 14 before the point.
_MOST_PLACES, _PRODUCT_PLACES = 30, 24


def digits_column(name: str) -> str:
    return f"{name} (digits)"


class _Exact(NamedTuple):
    """SQL for a DECIMAL(38, `scale`), or for a comparison of such values."""

    sql: str
    scale: int

    def at(self, scale: int) -> str:
        return self.sql if scale == self.scale else _decimal(self.sql, scale).sql


def _decimal(sql: str, scale: int) -> _Exact:
    return _Exact(f"({sql})::DECIMAL(38, {scale})", scale)


def with_exact_decimals(
    key: str, sql: str, inputs: Any, scales: Mapping[str, int], is_aggregate: bool = False
) -> tuple[str, int | None]:
    """The SQL to run on the relation `inputs` and, if its value is a decimal, that value's scale.

    Such a value is given as text, which keeps its digits.
    """
    if not scales:
        return sql, None
    tree = parsed_expression(sql)
    hidden = lambda_parameters(tree)
    scales = {name: min(scales[name], _MOST_PLACES) for name in scales.keys() - hidden}
    rewriter = _Rewriter(key, inputs, scales, is_aggregate)
    if (exact := rewriter.exact(tree)) and exact.scale and (text := rewriter.text(tree)):
        return text, exact.scale
    return rewriter.rewritten(tree), None


class _Rewriter:
    def __init__(
        self, key: str, inputs: Any, scales: Mapping[str, int], is_aggregate: bool
    ) -> None:
        self._key, self._inputs, self._scales = key, inputs, scales
        self._is_aggregate = is_aggregate
        self._found: dict[str, _Exact | None] = {}

    def rewritten(self, node: Node) -> str:
        """With the same type, and its largest exact parts computed from the digits."""
        if node["class"] == "COLUMN_REF" or not self._columns(node):
            return self._sql(node)
        if text := self.text(node):
            return f"({text})::{self._type(node)}"
        return self._with(
            node, [self.rewritten(c) if self._columns(c) else None for c in _operands(node)]
        )

    def text(self, node: Node) -> str | None:
        """Its exact value. Doubles serve a row that overflows, or has places beyond its scale."""
        exact = self._computed(node)
        if not (
            exact and self._type(node) and type_of(self._inputs, exact.sql, self._is_aggregate)
        ):
            return None
        if self._is_aggregate:  # TRY cannot hold one.
            return f"({exact.sql})::VARCHAR"
        pairs = ((self._digits(name).sql, quoted(name)) for name in self._columns(node))
        fits = " AND ".join(
            f"({b} IS NULL OR abs({a} - {b}) <= 1e-15 * abs({b}))" for a, b in pairs
        )
        # In a list, so that a null value is not taken for a failure.
        tried = f"TRY(CASE WHEN {fits} THEN [({exact.sql})::VARCHAR] END)"
        return f"coalesce({tried}, [({self._sql(node)})::VARCHAR])[1]"

    def exact(self, node: Node) -> _Exact | None:
        """None for a double."""
        if computed := self._computed(node):
            return computed
        kind = _EXACT_TYPE.fullmatch(self._type(node))
        return _decimal(self.rewritten(node), int(kind[1] or 0)) if kind else None

    def _computed(self, node: Node) -> _Exact | None:
        """If it is a decimal column, or an exact operation that reads one."""
        if (sql := self._sql(node)) not in self._found:
            self._found[sql] = self._from_operands(node) if self._columns(node) else None
        return self._found[sql]

    def _from_operands(self, node: Node) -> _Exact | None:
        if node["class"] == "COLUMN_REF":
            return self._digits(node["column_names"][0])
        function, operands = function_of(node), _operands(node)
        if function in _ROUNDING or node["class"] == "CAST":
            target = _EXACT_TYPE.fullmatch(self._type(node))
            if not ((first := self._computed(operands[0])) and (function or target)):
                return None
            scale = int(target[1] or 0) if target else first.scale
            return _decimal(self._with(node, [first.sql]), scale)
        is_comparison = node["type"].startswith("COMPARE_")
        if not (is_comparison or node["type"] in _CHOICES or function in ("*", *_ALIGNED)):
            return None
        conditions = {
            at: self.rewritten(o) for at, o in enumerate(operands) if self._type(o) == "BOOLEAN"
        }
        values: dict[int, Any] = {
            at: self.exact(o) for at, o in enumerate(operands) if at not in conditions
        }
        if not values or None in values.values():
            return None
        if function == "*":
            return _product(*values.values())
        scale = max(value.scale for value in values.values())
        parts = [conditions.get(at) or values[at].at(scale) for at in range(len(operands))]
        return _Exact(self._with(node, parts), 0 if is_comparison else scale)

    def _digits(self, name: str) -> _Exact:
        # DuckDB 1 computes a repeated part outside the TRY around it.
        cast, scale = "CAST" if self._is_aggregate else "TRY_CAST", self._scales[name]
        return _Exact(f"{cast}({quoted(digits_column(name))} AS DECIMAL(38, {scale}))", scale)

    def _with(self, node: Node, operands: list[Any]) -> str:
        """Its SQL with other first operands, where these are not None."""
        node = copy.deepcopy(node)
        for operand, sql in zip(_operands(node), operands, strict=False):
            if sql:
                replace_node(operand, sql)
        return self._sql(node)

    def _columns(self, node: Node) -> list[str]:
        return [name for name in dict.fromkeys(names_in(node)) if name in self._scales]

    def _sql(self, node: Node) -> str:
        return sql_of(node, self._key)

    def _type(self, node: Node) -> str:
        return type_of(self._inputs, self._sql(node), self._is_aggregate)


def _operands(node: Node) -> list[Node]:
    return [child for child in child_nodes(node) if child["class"] != "TYPE"]


def _product(first: _Exact, second: _Exact) -> _Exact:
    """With too many places, it has the 15 digits that a product of doubles gets right."""
    if (scale := first.scale + second.scale) <= max(_PRODUCT_PLACES, first.scale, second.scale):
        return _Exact(f"({first.sql}) * ({second.sql})", scale)
    doubles = f"({first.sql})::VARCHAR::DOUBLE * ({second.sql})::VARCHAR::DOUBLE"
    return _decimal(f"printf('%.14e', {doubles})", _PRODUCT_PLACES)
