"""Matches the columns of files that spell their names differently, or are in different zones."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import reduce

import pyarrow as pa

from fullcount.data.column_formats import ColumnFormat
from fullcount.data.names import name_key, renames
from fullcount.data.readers.dataset import Dataset, Scoring
from fullcount.data.readers.schemas import widen
from fullcount.data.spellings import WITH_OFFSET
from fullcount.data.times import PLAIN, UTC, WRITTEN
from fullcount.engine.kernels.columns import value_type
from fullcount.errors import InputError, listing, notify, quote


def with_names_matched(
    dataset: Dataset, wanted: Collection[str], scoring: Scoring | None
) -> Dataset:
    """Names that are alike are one column, unless a file, the settings or training had both.

    The column takes the `wanted` spelling, which a setting or a model has, or else the first.
    """
    if (schema := dataset.schema) is None:
        return dataset
    columns = _names_by_column(schema.names, dataset, wanted, scoring)
    if not (aliases := {name: olds for name, olds in columns.items() if olds != [name]}):
        return dataset
    kinds = {
        n: reduce(widen, (schema.field(old).type for old in olds)) for n, olds in columns.items()
    }
    formats = {
        n: dataset.formats[o] for n, olds in aliases.items() for o in olds if o in dataset.formats
    }
    return replace(
        dataset,
        schema=pa.schema(kinds.items()),
        formats={**dataset.formats, **formats},
        aliases={name: [old for old in olds if old != name] for name, olds in aliases.items()},
    )


def _names_by_column(
    names: Sequence[str], dataset: Dataset, wanted: Collection[str], scoring: Scoring | None
) -> dict[str, list[str]]:
    trained = scoring.formats if scoring else {}
    # A model knows its columns, so each row of JSON is matched to them as it would be alone.
    files = () if scoring and dataset.format == "jsonl" else dataset.file_schemas.values()

    def are_apart(spellings: set[str]) -> bool:
        sources = (wanted, *(file.names for file in files))
        were_apart = any(trained[name].has_namesake for name in spellings & trained.keys())
        return were_apart or any(len(spellings & {*names}) > 1 for names in sources)

    alike, columns = defaultdict(list), dict[str, list[str]]()
    for name in names:
        alike[name_key(name)].append(name)
    for name in names:
        spellings = alike[name_key(name)]
        if len(spellings) == 1 or are_apart({*spellings}):
            columns[name] = [name]
            if name in spellings[1:2] and dataset.format == "jsonl" and not scoring:
                notify(f"Reading the keys {listing(spellings)} as different columns.")
        elif name == spellings[0]:
            columns[next((other for other in spellings if other in wanted), name)] = spellings
            notify(f"Reading {listing(spellings)} as one column.")
    asked = renames(columns, wanted, trained)
    return {asked.get(name, name): spellings for name, spellings in columns.items()}


def with_zones_matched(dataset: Dataset, declared: Collection[str]) -> Dataset:
    """Times without a zone are in that of the other files. With several, each keeps its offset."""
    formats = {}
    for field in dataset.schema or ():
        if field.name in declared or not pa.types.is_timestamp(value_type(field.type)):
            continue
        names = {field.name, *dataset.aliases.get(field.name, ())}
        files = dataset.file_schemas.values()
        kinds = {file.field(name).type for file in files for name in names & {*file.names}}
        zones = {ColumnFormat().typed_as(kind).zone for kind in kinds} - {None}
        named = sorted(map(str, zones - {PLAIN, UTC}))
        if len(zones) > 2 and PLAIN in zones:
            raise InputError(
                f"Column {quote(field.name)} has no time zone in some files, and several in the "
                "others. Give it one, or make it a `time` in `types`, which takes it as UTC."
            )
        if len(named) > 1:
            formats[field.name] = ColumnFormat(meaning="time", spelling=WITH_OFFSET, zone=WRITTEN)
        elif len(zones) > 1 and named:
            formats[field.name] = replace(ColumnFormat().typed_as(field.type), zone=named[0])
    return replace(dataset.read_as(formats), formats={**dataset.formats, **formats})
