"""A plan: plain data that says how raw columns become features, and the function that does it."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from fullcount.data.column_formats import ColumnFormat, stored_form
from fullcount.data.conversion import converted
from fullcount.data.derived_columns import Derivation
from fullcount.data.feature_types import BY_DTYPE, FLOAT
from fullcount.engine.kernels.columns import make_batch
from fullcount.errors import InputError
from fullcount.features.columns import Column
from fullcount.features.encodings import (
    Age,
    Bag,
    Category,
    Encoding,
    Indexed,
    Kept,
    Number,
    Output,
    Summary,
    Time,
)
from fullcount.features.ranks import Ranking
from fullcount.features.target_encodings import FoldedRows, LabelMean, Score, WordScore
from fullcount.features.tokens import Indexing, Vocabularies
from fullcount.storage.digests import digest_of, file_digest, folder_digests
from fullcount.storage.files import atomic_path, link_or_copy

PLAN_VERSION = 2
_PLAN_FILE = "plan.json"
_KINDS = {
    kind.__name__.lower(): kind
    for kind in (Kept, Number, Category, Bag, Summary, Time, Age, LabelMean, WordScore)
}
_COLUMN_KEYS = {"column", "moment"}
# Caps the rows of a batch, for a plan whose outputs are far wider than its inputs.
_CELLS_AT_ONCE = 2**23
# A share is far from the usual one by this much, and this many standard errors beyond.
_FAR, _STANDARD_ERRORS = 0.1, 3


class Shares(NamedTuple):
    """Of a column's rows, those without a value, and of its values, those that are unseen."""

    missing: float
    unseen: float

    def describe_gaps(self, missing: int, rows: int) -> str:
        return (
            f"{missing:,} of {rows:,} values are missing ({missing / rows:.0%}), against "
            f"{self.missing:.0%} in training"
        )


def is_far(share: float, usual: float, count: int) -> bool:
    """For a `share` of `count` values."""
    error = math.sqrt(usual * (1 - usual) / count) if count else math.inf
    return abs(share - usual) > _FAR + _STANDARD_ERRORS * error


@dataclass(frozen=True)
class Plan:
    """Fitted encodings, with their vocabularies in `folder`. Threads may share one.

    `shares` are those that each column had when the plan was fitted. Version 1 has none.
    """

    encodings: Sequence[Encoding]
    derivation: Derivation
    folder: Path
    shares: Mapping[str, Shares] = field(default_factory=dict)

    @cached_property
    def outputs(self) -> list[Output]:
        """The transformed columns, in order of name."""
        outputs = (output for encoding in self.encodings for output in encoding.outputs)
        return sorted(outputs, key=lambda output: output.name)

    @cached_property
    def columns(self) -> dict[str, Column]:
        """The columns that the encodings read, derived ones included."""
        return {column.name: column for encoding in self.encodings for column in encoding.columns}

    @cached_property
    def numeric(self) -> set[str]:
        """The columns that are read as numbers or times, where a new value still has its place."""
        ordered = (e for e in self.encodings if isinstance(e, Number | Summary | Time | Age))
        return {column.name for encoding in ordered for column in encoding.columns}

    @property
    def ranked(self) -> list[Column]:
        """The columns whose numbers float32 would merge."""
        ordered = (e for e in self.encodings if isinstance(e, Number | Summary | Time))
        return list({e.column.name: e.column for e in ordered if e.ranking}.values())

    @cached_property
    def categories(self) -> dict[str, list[Indexed]]:
        """By column, the encodings with a vocabulary. To an amount, no value is unseen."""
        by_column: dict[str, list[Indexed]] = {}
        for encoding in (e for e in self.encodings if isinstance(e, Indexed) and e.indexing.file):
            if (column := encoding.column).meaning == "string" or column.name not in self.numeric:
                by_column.setdefault(column.name, []).append(encoding)
        return by_column

    @cached_property
    def vocabularies(self) -> Vocabularies:
        return Vocabularies(self.folder)

    @cached_property
    def output_sources(self) -> dict[str, list[str]]:
        return {
            output.name: [column.name for column in encoding.columns]
            for encoding in self.encodings
            for output in encoding.outputs
        }

    @property
    def indexings(self) -> list[Indexing]:
        return [e.indexing for e in self.encodings if isinstance(e, Indexed)]

    @property
    def batch_rows(self) -> int:
        return max(1, _CELLS_AT_ONCE // sum(output.width or 1 for output in self.outputs))

    @property
    def lookup_bytes(self) -> int:
        """The most that its vocabularies take once they are loaded."""
        return sum(map(self.vocabularies.bytes_of, self.indexings))

    @property
    def key(self) -> str:
        """A digest of the saved plan."""
        return digest_of(folder_digests(self.folder))

    @property
    def fitted_values(self) -> tuple[Any, ...]:
        """Equal for two plans whose outputs mean the same."""
        return list(map(_stored_encoding, self.encodings)), self._digests()

    def _digests(self) -> dict[str, str]:
        return {name: file_digest(str(path)) for name, path in self._files().items()}

    def _files(self) -> dict[str, Path]:
        files = filter(None, (indexing.file for indexing in self.indexings))
        paths = {file: self.vocabularies.path(file) for file in files}
        for file in (
            encoding.indexing.file for encoding in self.encodings if isinstance(encoding, Score)
        ):
            paths[f"{file}.npy"] = self.vocabularies.table_path(file)
        return paths

    def only(self, outputs: Collection[str]) -> "Plan":
        """The part of the plan that gives these outputs."""
        names = set(outputs)
        kept = [e for e in self.encodings if any(output.name in names for output in e.outputs)]
        part = replace(self, encodings=kept)
        vars(part)["vocabularies"] = self.vocabularies
        return part

    def load_vocabularies(self) -> None:
        """Loads all vocabularies and tables, after which the folder is no longer needed."""
        for file in filter(None, (indexing.file for indexing in self.indexings)):
            self.vocabularies.load(file)
        for score in (encoding for encoding in self.encodings if isinstance(encoding, Score)):
            try:
                self.vocabularies.table(score.indexing.file)
            except ValueError as error:
                raise _damaged(self.folder, error) from None

    def apply(
        self, batch: pa.RecordBatch, is_derived: bool = False, folded: FoldedRows | None = None
    ) -> pa.RecordBatch:
        """The outputs, for rows that were read as the columns' formats say.

        With `is_derived` the rows have their derived columns already, as Examples do. `folded`
        is for the rows that the plan was fitted to, which must not learn of their own labels.
        """
        batch = batch if is_derived else self.with_derived(batch)
        arrays: list[pa.Array] = []
        for encoding in self.encodings:
            if isinstance(encoding, Score):
                arrays += encoding.apply(batch, self.vocabularies, folded)
            else:
                arrays += encoding.apply(batch, self.vocabularies)
        by_name = dict(zip(self.output_sources, arrays, strict=True))
        return make_batch(
            {output.name: by_name[output.name] for output in self.outputs}, batch.num_rows
        )

    def with_derived(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Adds the derived columns that the encodings read, and gives those their formats."""
        names = {*self.derivation.expressions, *self.derivation.huge_inputs} & self.columns.keys()
        formats = {name: self.columns[name].column_format for name in names}
        return converted(self.derivation.added(batch, names), formats)

    def schema(self) -> Any:
        """The schema of the outputs, as tf.Transform would describe them."""
        from tensorflow_metadata.proto.v0 import schema_pb2  # Scoring does not need it.

        schema = schema_pb2.Schema()
        for output in self.outputs:
            kind = BY_DTYPE.get(output.dtype, FLOAT)
            feature = schema.feature.add(name=output.name, type=kind.code)
            if output.width:
                feature.presence.min_fraction = 1
                feature.shape.SetInParent()
                if output.width > 1:
                    feature.shape.dim.add(size=output.width)
        return self.with_domains(schema)

    def with_domains(self, schema: Any) -> Any:
        """Marks in the schema which outputs hold categories, and how many."""
        ranges = {output.name: output.indices for output in self.outputs}
        for feature in schema.feature:
            if indices := ranges.get(feature.name):
                feature.int_domain.min, feature.int_domain.max = indices
                feature.int_domain.is_categorical = True
        return schema

    def copy_to(self, folder: Path) -> None:
        """Saves it elsewhere. A part of a plan takes nothing of the other columns along."""
        for path in self._files().values():
            link_or_copy(path, folder / path.relative_to(self.folder))
        used = self.derivation.behind(self.columns)
        shares = {name: self.shares[name] for name in used if name in self.shares}
        replace(self, folder=folder, shares=shares).save()

    def save(self) -> None:
        formats = stored_form({name: column.column_format for name, column in self.columns.items()})
        stored = {
            "version": PLAN_VERSION,
            "derivation": self.derivation.stored_form(self.columns),
            "columns": {
                name: {"type": column.type, "is_list": column.is_list, "reading": formats[name]}
                for name, column in self.columns.items()
            },
            "encodings": list(map(_stored_encoding, self.encodings)),
            "shares": {name: shares._asdict() for name, shares in self.shares.items()},
            "digests": self._digests(),
        }
        with atomic_path(self.folder / _PLAN_FILE) as path:
            path.write_text(json.dumps(stored, indent=1) + "\n")

    @classmethod
    def load(
        cls, folder: Path, outputs: Collection[str] | None = None, derives: bool = True
    ) -> "Plan":
        """Loads the part that gives `outputs`, or all. Only derived columns import DuckDB."""
        try:
            stored = json.loads((folder / _PLAN_FILE).read_text())
            if stored["version"] > PLAN_VERSION:
                raise InputError(
                    f"{folder} has plan format {stored['version']}; this release reads up to "
                    f"{PLAN_VERSION}. Upgrade fullcount."
                )
            columns = {
                name: Column(
                    name, entry["type"], ColumnFormat(**entry["reading"]), entry["is_list"]
                )
                for name, entry in stored["columns"].items()
            }
            encodings = [_loaded_encoding(entry, columns) for entry in stored["encodings"]]
            shares = {name: Shares(**entry) for name, entry in stored.get("shares", {}).items()}
            plan = cls(encodings, Derivation(), folder, shares)
            if plan._digests() != stored["digests"]:
                raise ValueError("a vocabulary or a table was altered")
            plan, derivation = plan if outputs is None else plan.only(outputs), stored["derivation"]
            if derives and derivation and derivation["sql"].keys() & plan.columns:
                return replace(plan, derivation=Derivation.from_stored(derivation))
            return plan
        except InputError:
            raise
        except (OSError, KeyError, TypeError, ValueError) as error:
            raise _damaged(folder, error) from None


def _damaged(folder: Path, error: Exception) -> InputError:
    return InputError(f"{folder}: the plan is damaged ({error}). Train again.")


def _stored_encoding(encoding: Encoding) -> dict[str, Any]:
    """An encoding as JSON values, without the options that have their defaults."""
    values = {key: v.name if key in _COLUMN_KEYS else v for key, v in vars(encoding).items()}
    options = {f.name: values[f.name] for f in fields(encoding) if values[f.name] != f.default}
    options |= {key: asdict(options[key]) for key in ("indexing", "ranking") if key in options}
    return {"kind": type(encoding).__name__.lower(), **options}


def _loaded_encoding(stored: Mapping[str, Any], columns: Mapping[str, Column]) -> Encoding:
    values = dict(stored)
    values.update({key: columns[stored[key]] for key in stored.keys() & _COLUMN_KEYS})
    if "indexing" in values:
        values["indexing"] = Indexing(**values["indexing"])
    if "ranking" in values:
        values["ranking"] = Ranking(**values["ranking"])
    return _KINDS[values.pop("kind")](**values)
