"""Adds the derived columns to the input's rows, and leaves out those that `where` rejects."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import pyarrow as pa

from fullcount.errors import InputError
from fullcount.expressions.derivation import Derivation
from fullcount.ingest.settings import WHERE, IngestSettings
from fullcount.kernels.columns import empty_batch, is_list
from fullcount.readers.readings import Readings

if TYPE_CHECKING:
    from fullcount.expressions.syntax import Expression

FILTERED = "filtered"


@dataclass(frozen=True)
class Shaping:
    derivation: Derivation = field(default_factory=Derivation)
    where: "Expression | None" = None

    @classmethod
    def of(cls, settings: IngestSettings, columns: list[str]) -> "Shaping":
        """It needs `reading` before it is called."""
        derivation = Derivation.of(settings.derive, columns)
        if settings.where is None:
            return cls(derivation)
        from fullcount.expressions.syntax import compiled

        return cls(derivation, compiled(WHERE, settings.where, [*columns, *settings.derive]))

    def sources(self, names: Iterable[str] | None = None) -> list[str]:
        """The input's columns that filtering needs, and deriving `names` or else every column."""
        wanted = self.derivation.expressions if names is None else names
        return self.derivation.sources([*wanted, *(self.where.columns if self.where else ())])

    def reading(self, schema: pa.Schema, readings: Readings) -> "Shaping":
        """For input of this schema, whose `sources` were read in this way."""
        lists = [name for name in self.sources() if is_list(schema.field(name).type)]
        return replace(self, derivation=replace(self.derivation, readings=readings, lists=lists))

    def schema(self, of_input: pa.Schema) -> pa.Schema:
        """That of the result. Finding it shows whether the expressions fit their columns' types."""
        return self(empty_batch(of_input)).schema if self != Shaping() else of_input

    def __call__(self, batch: pa.RecordBatch, names: Iterable[str] | None = None) -> pa.RecordBatch:
        """The filter goes first, so that it can keep from an expression the rows it fails on."""
        if self.where is not None:
            kept = self.derivation.evaluate(self.where, batch)
            if kept.type != pa.bool_():
                raise InputError(
                    f"{WHERE}: it gives {kept.type}, not true or false. Compare it with a value."
                )
            batch = batch.filter(kept)
        return self.derivation.added(batch, self.derivation.expressions if names is None else names)
