"""Recognises the format of files, and plans their work units."""

import importlib
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from fullcount import errors
from fullcount.data.column_formats import declared_formats
from fullcount.data.readers import streams
from fullcount.data.readers.bad_rows import NO_DATA
from fullcount.data.readers.dataset import Dataset, Planning, Scoring
from fullcount.data.readers.downloads import downloading
from fullcount.data.readers.matching import with_names_matched, with_zones_matched
from fullcount.data.readers.partition_types import typed
from fullcount.data.readers.schemas import with_types
from fullcount.data.readers.sniff import sniff_format
from fullcount.data.readers.streams import Source, open_source
from fullcount.data.readers.tables import Listing, partition_values
from fullcount.data.readers.text_columns import with_text_typed
from fullcount.engine import Ledger, Parallelism
from fullcount.read_options import TEXT_SETTINGS, ReadOptions
from fullcount.storage.client import concurrently
from fullcount.storage.digests import local_states
from fullcount.storage.mirror import is_unfetched
from fullcount.storage.paths import Paths, StrPath, is_remote

_PLANNERS = {
    "csv": "text.reader",
    "tfrecord": "tfrecord_reader",
    "parquet": "parquet",
    "jsonl": "jsonl",
    "avro": "avro",
}
# Small enough to spread a modest file over the cores, large enough that receipts cost nothing.
MIN_UNIT_BYTES = 16 * 2**20


def plan_files(
    listing: Listing,
    options: ReadOptions,
    parallelism: Parallelism,
    work_dir: StrPath,
    listed_rows: Mapping[str, int] | None = None,
    sampled: Mapping[str, int] | None = None,
    scoring: Scoring | None = None,
    may_copy: bool = False,
) -> Dataset:
    """Plans the files as a dataset. Text gets a prescan, which finds its types and row counts.

    Args:
        listed_rows: The count that a manifest gives for each file, whose types are then final.
        sampled: How many bytes to read, for the files that are only sampled. None if the listing
            is of the whole input, and all of it is read.
        may_copy: Fetch remote text into `work_dir` once, for both the prescan and the reading.
    """
    errors.refuse("", options.problems())
    files, limit = listing.files, streams.record_limit(parallelism.memory_bytes)
    states = local_states(filter(os.path.isfile, () if listed_rows else files))
    sources = [
        replace(source, sampled=(sampled or {}).get(source.path), record_limit=limit)
        for source in _for_each(open_source, files, files)
    ]
    format = options.format or _common_format(sources)
    _refuse_unused_settings(options, format)
    text = [source.path for source in sources] if may_copy and format in ("csv", "jsonl") else []
    with downloading(text, parallelism, work_dir):
        planner = importlib.import_module(f"fullcount.data.readers.{_PLANNERS[format]}")
    # Our own files are decoded quickly, so that a unit's fixed costs weigh more.
    unit_bytes = MIN_UNIT_BYTES * (2 if listed_rows else 1)
    planning = Planning(options, parallelism, Path(work_dir), unit_bytes, scoring, listing.schemas)
    planning = replace(planning, has_own_files=listed_rows is not None)
    dataset = replace(planner.plan(sources, planning), file_states=states)
    if is_raw := listed_rows is None and options.inference != "stock":
        wanted = planning.model_columns or [*options.types, *options.exclude]
        dataset = with_names_matched(dataset, wanted, scoring)
    dataset = _with_partitions(dataset, listing, planning)
    if dataset.schema is not None:
        if len(dataset.schema) > streams.MAX_COLUMNS:
            raise errors.InputError(
                f"{files[0]} and others: {streams.TOO_MANY_COLUMNS}. Export fewer."
            )
        check_column_settings(options, dataset.schema.names)
        schema = with_types(dataset.schema, options.types, options.exclude)
        if options.inference == "stock":
            schema = pa.schema(_as_stock(field, dataset.schema, options) for field in schema)
        declared = declared_formats(options)
        formats = {
            name: replace(
                column_format, is_index=column_format.is_index and name not in options.types
            )
            for name, column_format in dataset.formats.items()
        }
        dataset = replace(dataset, schema=schema, formats=formats | declared, conversions=declared)
        if is_raw and not scoring:
            dataset = with_zones_matched(dataset, options.types)
            dataset = with_text_typed(dataset, planning, is_sample=sampled is not None)
    return _with_listed_rows(dataset, listed_rows) if listed_rows else dataset


def options_for(file: str, trained_with: ReadOptions) -> ReadOptions:
    """Training's settings, less those for text if the file is of another format."""
    format = sniff_format(open_source(file))
    if format in (None, trained_with.format):
        return trained_with
    if format == "csv":
        return replace(trained_with, format=None)
    return ReadOptions(exclude=trained_with.exclude, date_order=trained_with.date_order)


def _with_partitions(dataset: Dataset, listing: Listing, planning: Planning) -> Dataset:
    options, scoring = planning.options, planning.scoring
    if dataset.schema is None or options.inference == "stock":
        if listing.keys:
            errors.notify(
                f"The folders named after {errors.listing(listing.keys)} do not become columns of "
                "TFRecords, nor with stock's types."
            )
        return dataset
    keys, columns = [*listing.keys, *planning.model_columns], {}
    values = partition_values(listing.files, listing.logged)
    for key in (key for key in dict.fromkeys(keys) if key in values):
        is_text = scoring or options.types.get(key) == "string" or key in declared_formats(options)
        columns[key] = (
            pa.array(values[key]) if is_text or listing.logged else typed(values[key], key)
        )
    added = [
        (key, column.type) for key, column in columns.items() if key not in dataset.schema.names
    ]
    numbers = {file: number for number, file in enumerate(listing.files)} if columns else {}
    schema = pa.schema([*dataset.schema, *added])
    return replace(dataset, schema=schema, partitions=columns, file_numbers=numbers)


def _as_stock(field: pa.Field, inferred: pa.Schema, options: ReadOptions) -> pa.Field:
    """Stock has no doubles, and gives a column with no values no type."""
    if inferred.field(field.name).type == pa.null() and field.name not in options.types:
        return field.with_type(pa.null())
    return field.with_type(pa.float32()) if field.type == pa.float64() else field


def check_column_settings(options: ReadOptions, names: Sequence[str]) -> None:
    # A stock entry point's types come from a schema, which may list features the data lacks.
    for setting in ("exclude",) if options.inference == "stock" else ("types", "exclude"):
        for name in getattr(options, setting):
            errors.require_known(name, names, f"`{setting}` names {{}}, which is not a column")


def check_expected_rows(options: ReadOptions, ledger: Ledger, path: Paths) -> None:
    """Catches what no checksum can: a missing file, or one cut between two records."""
    total = ledger.total
    rows = total.rows_in - sum(total.rows_dropped.get(reason, 0) for reason in NO_DATA)
    if options.expected_rows not in (None, rows):
        name = path if isinstance(path, str | os.PathLike) else ", ".join(map(str, path))
        raise errors.InputError(
            f"{name} holds {rows:,} rows but `expected_rows` is {options.expected_rows:,}. "
            "Look for a missing, cut or repeated file, or correct the figure."
        )


def _for_each(look: Callable[[Any], Any], items: Sequence[Any], files: Sequence[str]) -> list[Any]:
    """Remote files are looked at many at a time, since each look is mostly waiting."""
    is_far = any(is_remote(file) or is_unfetched(file) for file in files)
    return concurrently(look, items) if is_far else list(map(look, items))


def _common_format(sources: Sequence[Source]) -> str:
    paths = [source.path for source in sources]
    formats = dict(zip(paths, _for_each(sniff_format, sources, paths), strict=True))
    votes = Counter(format for format in formats.values() if format)
    if not votes:  # Only text has blank lines.
        return "csv" if any(source.head(1) for source in sources) else "tfrecord"
    common = votes.most_common(1)[0][0]
    for path, format in formats.items():
        if format not in (None, common):
            raise errors.InputError(
                f"{path} looks like {format} but the other files are {common}. Move it away, "
                "name the data files with a glob, or set `format`."
            )
    return common


def _refuse_unused_settings(options: ReadOptions, format: str) -> None:
    unused = [] if format == "csv" else list(TEXT_SETTINGS)
    if format not in ("csv", "jsonl"):
        unused.append("encoding")
    if refused := [name for name in unused if getattr(options, name) is not None]:
        raise errors.InputError(
            f"The input is {format}, which has no use for {errors.listing(refused)}. "
            "Remove the setting, or set `format` to csv."
        )


def _with_listed_rows(dataset: Dataset, listed_rows: Mapping[str, int]) -> Dataset:
    """Holds each unit to the manifest's count, now or when it is read."""
    units = [
        replace(unit, rows=listed_rows[unit.source]) if unit.rows is None else unit
        for unit in dataset.units
    ]
    counts: Counter[str] = Counter()
    for unit in units:
        counts[unit.source] += unit.rows or 0
    for path, rows in counts.items():
        if rows != listed_rows[path]:
            raise errors.LedgerError(
                f"{path} holds {rows:,} rows but its manifest says {listed_rows[path]:,}. Rerun "
                "the step that wrote it."
            )
    return replace(dataset, units=units)
