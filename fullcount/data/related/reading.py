"""Reads a related table: to find its columns' formats, or in those that training found."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from fullcount.data.column_formats import ColumnFormat, with_all_digits
from fullcount.data.conversion import converted
from fullcount.data.derived_columns import Derivation
from fullcount.data.examples import open_dataset
from fullcount.data.ingest.prescan import FILTERED, InputSql, observed_columns, with_schema
from fullcount.data.observed_formats import complete_formats
from fullcount.data.odd_cells import OddRows, converted_or_missing, with_later
from fullcount.data.readers.dataset import Dataset, InputUnit, Scoring
from fullcount.data.readers.planning import options_for, plan_files
from fullcount.data.readers.tables import Listing, find_input
from fullcount.data.related.plan import TablePlan
from fullcount.data.related.settings import Table
from fullcount.engine import Parallelism, Receipt, Unit
from fullcount.engine.kernels.columns import (
    conform,
    empty_batch,
    is_bytes,
    is_list,
    make_batch,
    named_columns,
    text_or_hex,
)
from fullcount.errors import InputError, listing, naming
from fullcount.read_options import ReadOptions

Batches = Iterable[pa.RecordBatch]


@dataclass
class Progress:
    """What reading a unit has met so far."""

    rows: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    odd: dict[str, OddRows] = field(default_factory=dict)

    def receipt(self, unit: Unit) -> Receipt:
        kept = self.rows - self.dropped.total()
        return Receipt(unit.key, self.rows, kept, dict(+self.dropped))


@dataclass(frozen=True)
class TableReader:
    """Gives the rows that pass the table's filter, with its derived columns among `names`.

    `add_lookups` adds the columns of the table's own lookups to a unit's batches.
    """

    plan: TablePlan
    dataset: Dataset
    sql: InputSql
    names: Sequence[str]
    add_lookups: Callable[[Unit, Batches], Batches] | None = None

    @property
    def lookups(self) -> list[TablePlan]:
        """The parts of its lookups that give some of `names`."""
        parts = (lookup.only(self.names) for lookup in self.plan.lookups)
        return [lookup for lookup in parts if lookup.groupings]

    @property
    def own_names(self) -> list[str]:
        """With the lookups' keys in place of their columns."""
        looked_up = {feature.name for lookup in self.lookups for feature in lookup.features}
        keys = (name for lookup in self.lookups for name in lookup.groupings[0].row_columns)
        return [name for name in dict.fromkeys([*self.names, *keys]) if name not in looked_up]

    def read(self, unit: InputUnit, progress: Progress | None = None) -> Batches:
        batches = self._own_columns(unit, progress or Progress())
        return self.add_lookups(unit, batches) if self.add_lookups else batches

    def _own_columns(self, unit: InputUnit, progress: Progress) -> Iterator[pa.RecordBatch]:
        names, formats = self.own_names, self.plan.formats
        sources = self.sql.sources(names)
        read = {name: formats[name] for name in sources}
        exact = self.sql.derivation.huge_inputs.intersection(self.sql.sources(), sources)
        read |= {name: with_all_digits(read[name]) for name in exact}
        after_sql = {name: formats[name] for name in names if name in exact or name not in read}
        schema = pa.schema((name, self.plan.type_of(name)) for name in names)
        with naming(unit.source):
            for batch in self.dataset.read(unit, sources):
                batch, odd = converted_or_missing(_without_bytes(batch), read)
                progress.odd = with_later(progress.odd, odd, progress.rows)
                kept = converted(self.sql(batch, names), after_sql)
                progress.rows += len(batch)
                progress.dropped[FILTERED] += len(batch) - len(kept)
                yield conform(kept, schema)


def _without_bytes(batch: pa.RecordBatch) -> pa.RecordBatch:
    columns = named_columns(batch).items()
    return make_batch(
        {n: text_or_hex(c) if is_bytes(c.type) else c for n, c in columns}, len(batch)
    )


def inspect_table(key: str, table: Table, parallelism: Parallelism, work_dir: Path) -> TableReader:
    """A reader of all columns, whose plan has their formats and nothing else yet."""
    with naming(key):
        where = parallelism, work_dir / key
        dataset = open_dataset(table.path, table.options, *where, may_copy=True)
        dataset = with_schema(dataset, table.options, *where)
        schema: Any = dataset.schema
        observed = observed_columns(dataset, schema.names, *where)
        formats = complete_formats(schema, dataset.formats, observed, table.options)
        keys = {name for keys in table.by for _, name in keys}
        keys |= {name for lookup in table.tables.values() for name, _ in lookup.by[0]}
        formats = {name: _for_join(formats[name], name in keys) for name in formats}
        sql = InputSql.of(table.sql, schema.names, key).with_input(schema, formats)
        schema = sql(converted(empty_batch(schema), formats)).schema
    formats |= {f.name: ColumnFormat().typed_as(f.type) for f in schema if f.name not in formats}
    lists = [column.name for column in schema if is_list(column.type)]
    plan = TablePlan(key, table, formats, lists, sql.derivation.stored_form())
    return TableReader(plan, dataset, sql, schema.names)


def _for_join(column_format: ColumnFormat, is_key: bool) -> ColumnFormat:
    if is_key or not column_format.is_huge:
        return with_all_digits(column_format)
    return replace(column_format, type="float")


def open_table(
    plan: TablePlan,
    names: Sequence[str],
    parallelism: Parallelism,
    work_dir: Path,
    files: Listing | None = None,
) -> TableReader:
    """The table as it is now, or only these `files` of it, read as training read it."""
    table, derivation = plan.table, Derivation.from_stored(plan.derivation, plan.key)
    where = InputSql.of(replace(table.sql, derive={}), list(plan.formats), plan.key).where
    unread = Dataset("", [], None)
    reader = TableReader(plan, unread, InputSql(derivation, where), names)
    sources = reader.sql.sources(reader.own_names)
    with naming(plan.key):
        files = files or find_input(table.path, quiet=True)
        options = options_for(files.files[0], table.options)
        options = replace(options, types={}, exclude=(), expected_rows=None, inference="lossless")
        scoring, folder = Scoring(sources, plan.formats), work_dir / plan.key
        dataset = plan_files(files, options, parallelism, folder, scoring=scoring)
        dataset = with_schema(dataset, ReadOptions(), parallelism, folder)
        schema: Any = dataset.schema
        if absent := [name for name in sources if name not in schema.names]:
            raise InputError(
                f"{files.files[0]} lacks {listing(absent)}, which the model uses. Check the names."
            )
    sql = reader.sql.with_input(pa.schema((n, plan.type_of(n)) for n in sources), plan.formats)
    return replace(reader, dataset=dataset, sql=sql)


def no_rows(reader: TableReader) -> pa.RecordBatch:
    """An empty batch with the reader's columns."""
    return empty_batch(pa.schema((name, reader.plan.type_of(name)) for name in reader.names))
