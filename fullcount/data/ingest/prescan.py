"""Applies `derive` and `where`, after a prescan for the types of the columns that they read."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from fullcount.data.column_formats import ColumnFormats, typed
from fullcount.data.derived_columns import Derivation
from fullcount.data.feature_types import BYTES, feature_type
from fullcount.data.ingest.settings import IngestSettings
from fullcount.data.observed_formats import Observed, observe
from fullcount.data.readers.dataset import Dataset, UnitGroup, group_units
from fullcount.data.readers.planning import check_column_settings
from fullcount.data.readers.schemas import with_types
from fullcount.data.readers.tfrecord_reader import merge_feature_types
from fullcount.engine import Parallelism, Receipt, reconcile
from fullcount.engine.kernels.columns import empty_batch, is_list, list_parts, named_columns
from fullcount.engine.unit_cache import run_cached
from fullcount.errors import InputError, naming
from fullcount.read_options import ReadOptions

if TYPE_CHECKING:
    from fullcount.data.sql import Expression

FILTERED = "filtered"


@dataclass(frozen=True)
class InputSql:
    """The input's SQL. Calling it filters a batch with `where`, and adds the derived columns."""

    derivation: Derivation = field(default_factory=Derivation)
    where: "Expression | None" = None

    @classmethod
    def of(cls, settings: IngestSettings, columns: list[str], section: str = "input") -> "InputSql":
        """Compiles the SQL. Call `with_input` before using the result on rows."""
        derivation = Derivation.of(settings.derive, columns, section)
        if settings.where is None:
            return cls(derivation)
        from fullcount.data.sql import compiled

        known = [*columns, *settings.derive]
        return cls(derivation, compiled(f"{section}.where", settings.where, known))

    def sources(self, names: Iterable[str] | None = None) -> list[str]:
        """The input columns needed to filter, and to derive `names` or else every column."""
        derived = self.derivation.expressions if names is None else names
        return self.derivation.sources([*derived, *(self.where.columns if self.where else ())])

    def with_input(self, schema: pa.Schema, formats: ColumnFormats) -> "InputSql":
        """A copy for input of this schema, whose `sources` were read with `formats`."""
        sources = set(self.sources())
        lists = [field.name for field in schema if field.name in sources and is_list(field.type)]
        # DuckDB's decimals have 38 digits.
        widest = (f.name for f in schema if f.name in sources and pa.types.is_decimal256(f.type))
        floats = {name: typed(formats[name]) for name in widest}
        derivation = replace(self.derivation, formats={**formats, **floats}, lists=lists)
        return replace(self, derivation=derivation)

    def schema(self, of_input: pa.Schema) -> pa.Schema:
        """The output's schema. This raises if an expression does not fit its columns' types."""
        return self(empty_batch(of_input)).schema if self != InputSql() else of_input

    def __call__(self, batch: pa.RecordBatch, names: Iterable[str] | None = None) -> pa.RecordBatch:
        """Filters first, so that `where` can remove the rows on which an expression would fail."""
        if self.where is not None:
            kept = self.derivation.evaluate(self.where, batch)
            if kept.type != pa.bool_():
                raise InputError(
                    f"{self.where.key}: it gives {kept.type}, not true or false. Compare it with "
                    "a value."
                )
            batch = batch.filter(kept)
        return self.derivation.added(batch, self.derivation.expressions if names is None else names)


@dataclass
class Features:
    """The type of each feature in some tf.Examples.

    `lists` do not always hold one value. Of those, `long_lists` hold several in some row.
    """

    kinds: dict[str, pa.DataType] = field(default_factory=dict)
    lists: set[str] = field(default_factory=set)
    long_lists: set[str] = field(default_factory=set)

    def add(self, batch: pa.RecordBatch, source: str) -> None:
        with naming(source):
            merge_feature_types(self.kinds, batch.schema)
        for name, column in named_columns(batch).items():
            lengths, values = list_parts(column)
            if lengths.max(initial=0) > 1:
                self.long_lists.add(name)
            if name in self.long_lists or len(values) != len(column) - column.null_count:
                self.lists.add(name)


def feature_schema(
    groups: Sequence[UnitGroup], features: Sequence[Features], options: ReadOptions
) -> pa.Schema:
    """The schema of TFRecord input. A feature that never has other than one value is a scalar."""
    kinds: dict[str, pa.DataType] = {}
    lists: set[str] = set()
    for group, part in zip(groups, features, strict=True):
        with naming(f"{group.source} and earlier files"):
            merge_feature_types(kinds, pa.schema(part.kinds.items()))
        lists |= part.lists
    check_column_settings(options, [*kinds, *options.exclude])
    fields = [(n, pa.large_list(kind) if n in lists else kind) for n, kind in sorted(kinds.items())]
    return with_types(pa.schema(fields), {}, ())


def with_schema(
    dataset: Dataset, options: ReadOptions, parallelism: Parallelism, work_dir: Path
) -> Dataset:
    """Gives TFRecord input a schema, which takes a pass over all of it."""
    if dataset.schema is not None:
        return dataset
    features = find_features(dataset, parallelism, work_dir)
    return replace(dataset, schema=feature_schema(group_units(dataset.units), features, options))


def find_features(dataset: Dataset, parallelism: Parallelism, work_dir: Path) -> list[Features]:
    """Those of each group of units."""
    groups, work = group_units(dataset.units), partial(_find_features, dataset=dataset)
    receipts = run_cached(
        work,
        groups,
        parallelism,
        work_dir,
        label="Finding features",
        decided_by=lambda group: dataset.reading(group.units),
    )
    reconcile(groups, receipts)
    return [receipt.value for receipt in receipts]


def observed_columns(
    dataset: Dataset, names: Sequence[str], parallelism: Parallelism, work_dir: Path
) -> list[dict[str, Observed]]:
    """Observes every value of the columns whose type alone does not say how to read them."""
    assert dataset.schema is not None
    kinds = {n: dataset.schema.field(n).type for n in names if n not in dataset.typed_text}
    unclear = [name for name, kind in kinds.items() if _may_hide_its_type(kind)]
    first: dict[str, Observed] = {}
    batches = (batch for unit in dataset.units for batch in dataset.read(unit, unclear))
    for batch in islice(batches, bool(unclear)):
        observe(first, batch)
    # One value that is plain text settles a column.
    if not (unclear := [name for name in unclear if first.get(name, Observed()).tally]):
        return []
    groups, work = group_units(dataset.units), partial(_observe, dataset=dataset, names=unclear)
    receipts = run_cached(
        work,
        groups,
        parallelism,
        work_dir,
        label="Finding types",
        decided_by=lambda group: (dataset.reading(group.units), unclear),
    )
    reconcile(groups, receipts)
    return [receipt.value for receipt in receipts]


def _may_hide_its_type(kind: pa.DataType) -> bool:
    is_text = feature_type(kind) is BYTES and not pa.types.is_temporal(kind)
    return is_text or kind == pa.uint64() or pa.types.is_decimal(kind)


def _find_features(group: UnitGroup, dataset: Dataset) -> Receipt:
    features, rows = Features(), 0
    for unit in group.units:
        for batch in dataset.read(unit):
            features.add(batch, unit.source)
            rows += batch.num_rows
    return Receipt(group.key, rows, rows, value=features)


def _observe(group: UnitGroup, dataset: Dataset, names: Sequence[str]) -> Receipt:
    observed, rows = dict[str, Observed](), 0
    for batch in group.batches(partial(dataset.read, columns=names)):
        observe(observed, batch)
        rows += batch.num_rows
    return Receipt(group.key, rows, rows, value=observed)
