"""Derived columns: what each needs, and adding them to rows, in ExampleGen and in scoring."""

import graphlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from fullcount.data.column_formats import (
    ColumnFormat,
    ColumnFormats,
    from_stored,
    stored_form,
    typed,
)
from fullcount.data.conversion import read_as, single_values, wall_clock
from fullcount.data.times import UTC
from fullcount.engine.kernels.columns import (
    cast,
    make_batch,
    named_columns,
    value_type,
    with_values,
)
from fullcount.engine.kernels.numbers import DEFAULT_NULLS
from fullcount.errors import InputError, listing, quote, refuse

if TYPE_CHECKING:  # DuckDB is loaded only where there is SQL.
    from fullcount.data.sql import Expression
    from fullcount.data.sql_evaluation import Operand

_VERSION = 2


@dataclass(frozen=True)
class Derivation:
    """The derived columns. Each of `expressions` comes after the ones that it reads.

    Attributes:
        formats: The formats of the input columns that the expressions read.
        lists: Which of those columns hold lists.
        version: Of the SQL's meaning. In 1, NaN is a number inside an expression, a float32 is
            merely widened, and a whole number beyond int64 is a float.
    """

    expressions: Mapping[str, "Expression"] = field(default_factory=dict)
    formats: ColumnFormats = field(default_factory=dict)
    lists: Collection[str] = ()
    version: int = _VERSION

    @classmethod
    def of(
        cls, derive: Mapping[str, str], columns: Collection[str], section: str = "input"
    ) -> "Derivation":
        """Compiles the SQL against the input's `columns`. The formats are added later."""
        if not derive:
            return cls()
        from fullcount.data.sql import compiled

        expressions, problems = {}, []
        for name in sorted(derive):
            key = f"{section}.derive.{name}"
            try:
                if name in columns:
                    raise InputError(f"{key}: the data has a column of this name. Choose another.")
                others = [other for other in (*columns, *derive) if other != name]
                expressions[name] = compiled(key, derive[name], others)
            except InputError as error:
                problems.append(str(error))
        refuse("", problems)
        needs = {
            name: [c for c in expression.columns if c in expressions]
            for name, expression in expressions.items()
        }
        try:
            return cls(
                {n: expressions[n] for n in graphlib.TopologicalSorter(needs).static_order()}
            )
        except graphlib.CycleError as error:
            circle = error.args[1][:-1]
            raise InputError(
                f"{section}.derive.{circle[0]}: {listing(circle)} are derived from each other. "
                "Derive one of them from the data's own columns."
            ) from None

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any] | None, section: str = "input") -> "Derivation":
        """The SQL is vetted again, since a model may come from anywhere."""
        if not stored:
            return cls()
        if (version := stored.get("version", 1)) > _VERSION:
            raise InputError("A later release wrote this model's SQL. Upgrade fullcount.")
        from fullcount.data.sql import DUCKDB_MAJOR

        if (major := stored.get("duckdb", DUCKDB_MAJOR)) != DUCKDB_MAJOR:
            python = "3.10" if major == 1 else "3.11 or later"
            raise InputError(
                f"The SQL was run by DuckDB {major}, and may mean something else to DuckDB "
                f"{DUCKDB_MAJOR}. Use Python {python}, or train again here."
            )
        formats = from_stored(stored["readings"]) or {}
        expressions = cls.of(stored["sql"], formats, section).expressions
        return cls(expressions, formats, stored["lists"], version)

    def stored_form(self, names: Collection[str] | None = None) -> dict[str, Any] | None:
        """Plain data for deriving `names`, or else every column."""
        needed = self.behind(n for n in self.expressions if names is None or n in names)
        if not (
            sql := {
                name: expression.text
                for name, expression in self.expressions.items()
                if name in needed
            }
        ):
            return None
        from fullcount.data.sql import DUCKDB_MAJOR

        formats = {name: self.formats[name] for name in needed if name not in sql}
        lists = [name for name in formats if name in self.lists]
        return {
            "version": self.version,
            "duckdb": DUCKDB_MAJOR,
            "sql": sql,
            "readings": stored_form(formats),
            "lists": lists,
        }

    def behind(self, names: Iterable[str]) -> list[str]:
        """These columns, and all that they are computed from."""
        needed = dict.fromkeys(names)
        for name, expression in reversed(list(self.expressions.items())):
            if name in needed:
                needed |= dict.fromkeys(expression.columns)
        return list(needed)

    def sources(self, names: Iterable[str]) -> list[str]:
        """The input columns that are needed to produce `names`."""
        return [name for name in self.behind(names) if name not in self.expressions]

    @cached_property
    def huge_inputs(self) -> set[str]:
        """The columns of whole numbers beyond int64, which SQL needs with all their digits."""
        huge = {name for name, column_format in self.formats.items() if column_format.is_huge}
        return huge.difference(self.lists) if self.version > 1 else set()

    def added(self, batch: pa.RecordBatch, names: Iterable[str]) -> pa.RecordBatch:
        """Adds the derived columns among `names`. An input column that is absent counts as null."""
        if not (derived := [name for name in names if name in self.expressions]):
            return batch
        operands = self._operands(batch, derived)
        return make_batch(
            named_columns(batch) | {n: operands[n].values for n in derived}, batch.num_rows
        )

    def evaluate(self, expression: "Expression", batch: pa.RecordBatch) -> pa.Array:
        from fullcount.data.sql_evaluation import evaluate

        operands = self._operands(batch, expression.columns)
        return evaluate(expression, operands, batch.num_rows, self.version == 1).values

    def _operands(self, batch: pa.RecordBatch, names: Iterable[str]) -> dict[str, "Operand"]:
        from fullcount.data.sql_evaluation import evaluate

        needed, columns, rows = self.behind(names), named_columns(batch), batch.num_rows
        operands = {
            n: self._operand(n, columns.get(n, pa.nulls(rows))) for n in self.sources(needed)
        }
        for name in (name for name in self.expressions if name in needed):
            operands[name] = evaluate(self.expressions[name], operands, rows, self.version == 1)
        return operands

    def _operand(self, name: str, column: pa.Array) -> "Operand":
        from fullcount.data.sql_evaluation import Operand, whole_decimals

        if name in self.huge_inputs:
            as_text = ColumnFormat(nulls=["", *(self.formats[name].nulls or DEFAULT_NULLS)])
            return Operand(
                whole_decimals(read_as(single_values(column, name), as_text, name), name)
            )
        column_format = typed(self.formats[name])
        if self.version == 1 and value_type(column.type) == pa.float32():
            column = cast(column, with_values(column.type, pa.float64()))
        values, zone = self._typed(name, column), column_format.zone
        if (scale := self.formats[name].scale) and name not in self.lists:
            digits = cast(column, pa.string()) if pa.types.is_decimal(column.type) else None
            return Operand(values, scale=scale, digits=digits)
        if not column_format.is_utc or zone in (None, UTC) or name in self.lists:
            return Operand(values)
        return Operand(values, zone, wall_clock(single_values(column, name), column_format, name))

    def _typed(self, name: str, column: pa.Array) -> pa.Array:
        """The column as SQL sees it, in a type that does not depend on the file's format."""
        column_format = typed(self.formats[name])
        values = column_format.arrow_type
        kind = pa.large_list(values) if name in self.lists else values
        if column.null_count == len(column):
            return pa.nulls(len(column), kind)
        column = read_as(
            column if name in self.lists else single_values(column, name), column_format, name
        )
        try:
            return column.cast(with_values(column.type, values))
        except pa.ArrowInvalid:
            raise InputError(
                f"column {quote(name)} holds bytes that are not UTF-8, which SQL cannot take."
            ) from None
