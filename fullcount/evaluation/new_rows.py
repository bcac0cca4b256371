"""Turns raw files into the examples that an Evaluator takes, as a model's training would have.

Columns are read as `predict` reads them, and the label is derived by the model's own SQL.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path

import pyarrow as pa

from fullcount.data.column_formats import (
    ColumnFormat,
    ColumnFormats,
    stored_form,
    with_all_digits,
    with_fractions,
)
from fullcount.data.conversion import converted
from fullcount.data.examples import (
    Examples,
    ExamplesWriter,
    link_examples,
    open_dataset,
    open_examples,
)
from fullcount.data.ingest.prescan import FILTERED, InputSql, observed_columns, with_schema
from fullcount.data.ingest.settings import IngestSettings
from fullcount.data.observed_formats import complete_formats
from fullcount.data.odd_cells import OddRows, check_odd_cells, converted_or_missing, with_later
from fullcount.data.readers.dataset import Dataset, InputUnit
from fullcount.data.related.examples import joined_now
from fullcount.engine import Ledger, Parallelism, Receipt, reconcile, run_units
from fullcount.engine.kernels.columns import make_batch, named_columns
from fullcount.errors import naming
from fullcount.evaluation.slices import EVAL
from fullcount.model.input_checks import check_columns, check_header
from fullcount.model.predictor import Predictor
from fullcount.model.scoring_input import open_for_scoring
from fullcount.model.target import count_dropped
from fullcount.read_options import ReadOptions
from fullcount.storage.digests import check_unchanged
from fullcount.storage.layout import data_path
from fullcount.storage.paths import Paths


@dataclass(frozen=True)
class Columns:
    """The columns that training had, and the SQL for those that it derived."""

    formats: ColumnFormats
    derive: Mapping[str, str]
    sql_version: int

    def behind(self, names: Collection[str]) -> list[str]:
        """These columns and all that their SQL names, as it spells them."""
        found, spelled = list(names), {name.lower(): name for name in (*self.formats, *self.derive)}
        for name in found:
            read = _names_in(self.derive.get(name))
            read = [n if n in self.formats else spelled.get(n.lower(), n) for n in read]
            found += [other for other in dict.fromkeys(read) if other not in found]
        return found


def _names_in(sql: str | None) -> list[str]:
    if sql is None:
        return []
    from fullcount.data.sql import column_names

    return column_names(sql)


class NewRows:
    """Opens `input`, which must have the model's inputs and may have any of the `optional` columns.

    Those include the ones that `where` reads.
    """

    def __init__(
        self,
        input: Paths,
        options: ReadOptions,
        predictor: Predictor,
        columns: Columns,
        optional: Sequence[str],
        where: str | None,
        parallelism: Parallelism,
        work_dir: Path,
    ) -> None:
        self._input, self._options, self._predictor = input, options, predictor
        self._columns, self._parallelism, self._work_dir = columns, parallelism, work_dir
        others = columns.behind([*optional, *_names_in(where)])
        known = {
            name: with_all_digits(columns.formats[name])
            for name in others
            if name in columns.formats
        }
        label = predictor.model.target.label
        if predictor.plan and label in known and not predictor.model.target.classes:
            known[label] = with_fractions(known[label])
        self._dataset, self._formats = open_for_scoring(
            input, options, predictor, others, parallelism, work_dir, known, may_quarantine=True
        )
        if self._dataset.schema is not None:
            check_header(self._dataset, self._dataset.schema.names, predictor)
        schema = with_schema(self._dataset, ReadOptions(), parallelism, work_dir).schema
        assert schema is not None
        self.schema = schema
        self._joinable = predictor.joiner.whole.feature_formats if predictor.joiner else {}
        present = dict.fromkeys([*self.schema.names, *predictor.inputs])
        self.names = [name for name in present if name not in self._joinable]

    def has(self, name: str) -> bool:
        return name in self.names or name in self._joinable or self._derives(name)

    def can_evaluate(self, sql: str, within: Collection[str] = ()) -> bool:
        present = {name.lower() for name in self.names}
        derived = {name.lower(): name for name in self._columns.derive if name not in within}
        return all(
            name in present or (name in derived and self._derives(derived[name], within))
            for name in map(str.lower, _names_in(sql))
        )

    def _derives(self, name: str, within: Collection[str] = ()) -> bool:
        sql = self._columns.derive.get(name)
        return sql is not None and self.can_evaluate(sql, [*within, name])

    def examples(self, names: Sequence[str], where: str | None) -> tuple[Examples, Ledger]:
        """One split, eval, with the model's inputs and these columns."""
        joiner = self._predictor.joiner
        join = joiner.whole.only([*joiner.plan.feature_formats, *names]) if joiner else None
        names = [*names, *(join.row_columns if join else ())]
        needed = self._columns.behind([*self._predictor.inputs, *names, *_names_in(where)])
        derive = {name: self._columns.derive[name] for name in needed if self._derives(name)}
        present = [name for name in self.names if name not in derive]
        sql = InputSql.of(IngestSettings(derive=derive, where=where), present)
        read = [name for name in present if name in needed or name in sql.sources()]
        inferred = self._inferred([name for name in read if name not in self._formats])
        absent = [(name, pa.null()) for name in read if name not in self.schema.names]
        sql = sql.with_input(pa.schema([*self.schema, *absent]), inferred | dict(self._formats))
        sql = replace(sql, derivation=replace(sql.derivation, version=self._columns.sql_version))
        folder = self._work_dir / ("filtered" if where else "all")
        stage = _Stage(self._dataset, read, self._formats, inferred, sql, folder)
        units = self._dataset.units
        receipts = run_units(stage, units, self._parallelism, folder, label="Reading")
        check_unchanged(self._dataset.file_states)
        ledger = reconcile(units, receipts) + self._dataset.set_aside
        odd = [receipt.value.odd for receipt in receipts]
        check_odd_cells(self._dataset, odd, ledger.total.rows_in, self._formats)
        found = [(receipt.value.columns, receipt.rows_in) for receipt in receipts]
        check_columns(self._input, self._dataset, found, self._predictor)
        formats = {n: f for receipt in receipts for n, f in receipt.value.formats.items()}
        parts = [part for receipt in receipts for part in receipt.outputs]
        named = {str(data_path("", EVAL, at, "parquet")): part for at, part in enumerate(parts)}
        details = {"readings": stored_form(formats)}
        link_examples(uri := folder / "examples", named, [EVAL], "parquet", ledger, details)
        examples = open_examples(uri)
        if join and join.tables and ledger.total.rows_out:
            examples = joined_now(examples, [EVAL], join, self._parallelism, folder / "join")
        return examples, ledger

    def _inferred(self, names: Sequence[str]) -> dict[str, ColumnFormat]:
        """The formats of columns that the model does not know, found as ExampleGen finds them."""
        if not (names := [name for name in names if name in self.schema.names]):
            return {}
        types = {name: kind for name, kind in self._options.types.items() if name in names}
        options = replace(self._options, types=types, exclude=(), expected_rows=None)
        options = replace(options, columns=options.columns and self.schema.names)
        where = self._parallelism, self._work_dir / "types"
        dataset = with_schema(open_dataset(self._input, options, *where), options, *where)
        assert dataset.schema is not None
        schema = pa.schema(field for field in dataset.schema if field.name in names)
        observed = observed_columns(dataset, schema.names, *where)
        formats = complete_formats(schema, dataset.formats, observed, options)
        return dict.fromkeys(names, ColumnFormat()) | {
            n: with_all_digits(formats[n]) for n in formats
        }


@dataclass
class _Found:
    columns: set[str] = field(default_factory=set)
    formats: dict[str, ColumnFormat] = field(default_factory=dict)
    odd: dict[str, OddRows] = field(default_factory=dict)


@dataclass(frozen=True)
class _Stage:
    """Writes a unit's rows as Parquet. `formats` are training's, for derived columns too."""

    dataset: Dataset
    names: Sequence[str]
    formats: ColumnFormats
    inferred: ColumnFormats
    sql: InputSql
    folder: Path

    def __call__(self, unit: InputUnit) -> Receipt:
        receipt = Receipt(unit.key, value=_Found())
        with naming(unit.source):
            runs = groupby(filter(len, self._batches(unit, receipt)), lambda batch: batch.schema)
            for number, (schema, batches) in enumerate(runs):
                path = self.folder / f"{unit.key}-{number}.parquet"
                with ExamplesWriter(path, "parquet", schema) as writer:
                    for batch in batches:
                        writer.write(batch)
                    receipt.outputs.append(writer.close())
                known = {**self.inferred, **self.formats}
                receipt.value.formats |= {
                    f.name: known.get(f.name) or ColumnFormat().typed_as(f.type) for f in schema
                }
        return receipt

    def _batches(self, unit: InputUnit, receipt: Receipt) -> Iterator[pa.RecordBatch]:
        found, derived = receipt.value, self.sql.derivation.expressions
        for batch in replace(self.dataset, schema=None).read(unit, self.names):
            found.columns.update(batch.schema.names)
            columns = dict.fromkeys(self.names, pa.nulls(len(batch))) | named_columns(batch)
            typed, odd = converted_or_missing(make_batch(columns, len(batch)), self.formats)
            found.odd = with_later(found.odd, odd, receipt.rows_in)
            kept = self.sql(converted(typed, self.inferred, is_lenient=True))
            receipt.rows_in, receipt.rows_out = (
                receipt.rows_in + len(batch),
                receipt.rows_out + len(kept),
            )
            count_dropped(receipt, FILTERED, len(batch) - len(kept))
            yield converted(kept, {n: self.formats[n] for n in derived if n in self.formats})
