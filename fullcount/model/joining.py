"""Gives the rows that a model scores the features of its related tables."""

import os
import time
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from fullcount.data.column_formats import ColumnFormat, ColumnFormats
from fullcount.data.conversion import read_as, single_values
from fullcount.data.derived_columns import Derivation
from fullcount.data.frames import is_path, write_frame
from fullcount.data.related.in_memory import LoadedTables
from fullcount.data.related.index import Found
from fullcount.data.related.keys import plain_keys
from fullcount.data.related.matching import note_few_matches
from fullcount.data.related.plan import JoinPlan
from fullcount.data.related.settings import MOMENT
from fullcount.engine.kernels.columns import make_batch, named_columns
from fullcount.errors import quote
from fullcount.model.frames import Columns, arrow_column
from fullcount.storage.files import Scratch
from fullcount.storage.paths import scheme_of


class RowKeys:
    """Completes rows with their keys and moments.

    Attributes:
        formats: Of the columns that this reads.
        converted: Those of them that are more than a key: the moment, and what SQL reads.
    """

    def __init__(self, plan: JoinPlan) -> None:
        self._derivation, self._columns = Derivation.from_stored(plan.derivation), plan.row_columns
        known = {**self._derivation.formats, **plan.formats}
        self.formats: ColumnFormats = {n: known[n] for n in self._derivation.sources(self._columns)}
        self._has_default_moment = bool(plan.outcome) and MOMENT in self.formats
        derived = self._derivation.expressions.keys() & set(self._columns)
        self.has_sql, self.converted = (
            bool(derived),
            {plan.time, *self._derivation.sources(derived)},
        )

    def __call__(self, batch: pa.RecordBatch, at: int | None = None) -> pa.RecordBatch:
        batch = self._derivation.added(batch, self._columns)
        return with_moments(batch, self.formats[MOMENT], at) if self._has_default_moment else batch


def with_moments(
    batch: pa.RecordBatch, moment_format: ColumnFormat, at: int | None = None
) -> pa.RecordBatch:
    """An outcome's moment is by default `at`, or else the present."""
    columns = named_columns(batch)
    given = single_values(columns.get(MOMENT, pa.nulls(len(batch))), MOMENT)
    if (moments := read_as(given, moment_format, MOMENT)).null_count:
        default = time.time_ns() // 1000 if at is None else at
        moments = moments.fill_null(pa.scalar(default, moments.type))
    return make_batch(columns | {MOMENT: moments}, len(batch))


class Joiner:
    """For the features among `inputs`. `tables` has paths or frames in place of training's.

    Attributes:
        whole: The plan with every feature, and `plan` the part that is needed.
        loaded: The tables in memory. They are read on first use.
        moment_format: That of an outcome's moment, if features are made from it too.
    """

    def __init__(self, plan: JoinPlan, inputs: ColumnFormats, tables: Mapping[str, Any]) -> None:
        paths, self._scratches = dict[str, str](), list[Scratch]()
        for name, table in tables.items():
            if not is_path(table):
                self._scratches.append(scratch := Scratch())
                write_frame(table, path := scratch.path / "frame.parquet", f"Table {quote(name)}")
                table = path
            paths[name] = table if scheme_of(os.fspath(table)) else os.path.abspath(table)
        self.whole = plan.with_paths(paths)
        self.plan = self.whole.only(inputs)
        self.keys, self.loaded = RowKeys(self.plan), LoadedTables(self.plan)
        self.moment_format = inputs.get(MOMENT) if plan.outcome else None

    def added(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        batch = with_moments(batch, self.moment_format) if self.moment_format else batch
        columns = named_columns(batch)
        for found in self._found(batch):
            columns |= found.as_arrow()
        return make_batch(columns, len(batch))

    def values(self, columns: Columns, rows: int) -> dict[str, Any]:
        """The features of rows that are Python's values, as such values."""
        features: dict[str, Any] = {}
        if self.moment_format:
            moments = arrow_column(columns.get(MOMENT, [None] * rows), self.moment_format, MOMENT)
            completed = with_moments(make_batch({MOMENT: moments}, rows), self.moment_format)
            features[MOMENT] = completed[MOMENT].to_pylist()
            columns = {**columns, **features}
        given = {name: f for name, f in self.keys.formats.items() if name in columns}
        direct = given.keys() - self.keys.converted
        plain = {name: keys for name in direct if (keys := plain_keys(columns[name], given[name]))}
        arrays = {n: arrow_column(columns[n], given[n], n) for n in given if n not in plain}
        for found in self._found(make_batch(arrays, rows), plain):
            features |= found.as_values()
        return features

    def _found(self, batch: pa.RecordBatch, plain: Any = None) -> list[Found]:
        if not self.loaded.tables:
            self.loaded.refresh()
        found = self.loaded.find(self.keys(batch), plain)
        note_few_matches(self.plan, found, len(batch))
        return found
