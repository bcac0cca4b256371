"""ExampleGen's work: plan the input, scatter it, reconcile, and link or gather the rows."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from fullcount.data.column_formats import (
    ColumnFormat,
    ColumnFormats,
    differing,
    for_tensors,
    stored_form,
    written_times,
)
from fullcount.data.examples import ExamplesWriter, link_examples, open_dataset, publish_examples
from fullcount.data.ingest.blocks import Block, BucketBlocks
from fullcount.data.ingest.copies import refuse_repeated_files
from fullcount.data.ingest.hash_split import (
    SPLIT_HASH_VERSION,
    BucketAssigner,
)
from fullcount.data.ingest.prescan import FILTERED, feature_schema, with_schema
from fullcount.data.ingest.scatter import RECORDS, Scatter
from fullcount.data.ingest.selection import Selection, is_selective, plan_selection
from fullcount.data.ingest.settings import WHERE, IngestSettings
from fullcount.data.ingest.shuffle import (
    SHUFFLE_BYTES,
    Gather,
    OutputUnit,
    equal_ranges,
)
from fullcount.data.ingest.splitting import final_blocks, ids_of_copies, scatter_groups
from fullcount.data.manifest import SHARED_PARTS
from fullcount.data.observed_formats import complete_formats
from fullcount.data.partition_profiles import publish_profiles
from fullcount.data.readers.bad_rows import save_quarantine
from fullcount.data.readers.dataset import Dataset, group_units
from fullcount.data.readers.planning import check_expected_rows, plan_files
from fullcount.data.readers.tables import find_splits
from fullcount.engine import (
    Ledger,
    Needs,
    OutputFile,
    Parallelism,
    Receipt,
    always,
    reconcile,
    run_units,
)
from fullcount.engine.kernels.columns import is_list, value_type
from fullcount.engine.kernels.packing import Packer
from fullcount.errors import InputError, listing, notify, quote, require_known
from fullcount.read_options import ReadOptions
from fullcount.storage.layout import data_path
from fullcount.storage.mirror import address
from fullcount.storage.paths import Paths

_QUARANTINE_NAME = "_quarantine.jsonl"
# Input for each output file: enough files to keep the cores busy, each shuffled in memory at once.
_FILE_BYTES = 32 * 2**20
_MAX_DEFAULT_FILES = 128


def ingest(
    inputs: Mapping[str, Paths],
    options: ReadOptions,
    settings: IngestSettings,
    uri: Path,
    parallelism: Parallelism,
    work_dir: Path,
    allows_repeated_files: bool = False,
) -> Ledger:
    """Publishes an Examples artifact at `uri` and returns its ledger.

    Args:
        inputs: One path to divide by `settings.shares` or, without shares, a path for each split.
    """
    paths = [str(path) for path in inputs.values()]
    scatter = _plan(inputs, options, settings, parallelism, work_dir)
    dataset, selection = scatter.dataset, scatter.selection
    groups = group_units(dataset.units, apart=lambda unit: scatter.file_splits.get(unit.source))
    scattered = scatter_groups(scatter, groups, parallelism, work_dir)
    by_unit = [receipt for whole in scattered for receipt in whole.value.receipts]
    ledger = reconcile(dataset.units, by_unit) + dataset.set_aside
    _check_rows(ledger, options, paths)
    if not allows_repeated_files:
        refuse_repeated_files(dataset, ledger)
    features = [receipt.value.features for receipt in scattered]
    schema = RECORDS if scatter.copies_records else dataset.schema
    schema = selection.sql.schema(schema or feature_schema(groups, features, options))
    if len(schema) == 0:
        raise InputError(f"{', '.join(paths)} has no columns to write. Check `exclude`.")

    if row_ids := ids_of_copies(scatter, schema, scattered, parallelism, work_dir / "ids"):
        scatter = replace(scatter, row_ids=row_ids, folder=work_dir / "ids" / "shuffle")
        scattered = scatter_groups(scatter, groups, parallelism, work_dir / "ids")
    batches, together = final_blocks(
        scatter, schema, groups, scattered, ledger, parallelism, work_dir
    )

    observed = [*(receipt.value.observed for receipt in scattered), *selection.observed]
    formats = complete_formats(schema, dataset.formats, observed, options)
    filled = formats_for_records(schema, formats) if settings.format == "tfrecord" else {}
    details = _details(scatter, schema, formats | filled, together)
    if per := settings.profile_per:
        profiles = [receipt.value.profiles for receipt in scattered]
        publish_profiles(uri, per, groups, by_unit, scatter.file_splits, profiles)
    targets, staging = settings.split_names(inputs), work_dir / "staging"
    splits = list(dict.fromkeys(targets))
    if settings.links_parts:
        parts = _named_parts(batches, targets, schema, work_dir)
        rows = link_examples(uri, parts, splits, "parquet", ledger, details | {SHARED_PARTS: True})
    else:
        outputs = list(_output_units(batches, scatter, targets, staging))
        written = _gather(outputs, scatter, schema, filled, options, parallelism, work_dir)
        rows = publish_examples(uri, staging, splits, settings.format, ledger, written, details)

    if dataset.quarantine:
        save_quarantine(dataset.quarantine, uri / _QUARANTINE_NAME)
        notify(f"The malformed rows are saved in {address(uri / _QUARANTINE_NAME)}.")
    for split in splits:
        if rows[split] == 0:
            notify(f"Split {quote(split)} has no rows.")
    return ledger


def _details(
    scatter: Scatter, schema: pa.Schema, formats: ColumnFormats, copies_together: int
) -> dict[str, Any]:
    """What the manifest says of the splits and the columns."""
    settings, details = scatter.settings, dict(scatter.selection.details)
    if settings.shares and not scatter.selection.time_split:
        details["split_hash_version"] = SPLIT_HASH_VERSION
    if settings.split_by:
        details["split_by"] = settings.split_by
    if copies_together > 1:
        details["copies_together"] = copies_together
    if scatter.row_ids:
        details["row_ids"] = list(scatter.row_ids)
    if not scatter.copies_records:
        details["readings"] = stored_form(formats)
        if settings.format == "tfrecord":  # Its records hold only lists.
            details["lists"] = [field.name for field in schema if is_list(field.type)]
    return details


def _gather(
    outputs: Sequence[OutputUnit],
    scatter: Scatter,
    schema: pa.Schema,
    filled: ColumnFormats,
    options: ReadOptions,
    parallelism: Parallelism,
    work_dir: Path,
) -> list[Receipt]:
    """Writes the spilled rows to their files."""
    as_stock_csv = scatter.dataset.format == "csv" and options.inference == "stock"
    packer, copies = scatter.packer if scatter.dataset.schema else None, scatter.copies_records
    gather = Gather(schema, packer, scatter.settings, copies, as_stock_csv, filled, scatter.folder)
    needs = Needs(4 * SHUFFLE_BYTES)
    receipts = run_units(
        gather,
        outputs,
        parallelism,
        work_dir,
        label="Writing",
        needs=needs,
        resume="",
        stays=always,
    )
    reconcile(outputs, receipts)
    return receipts


def _plan(
    inputs: Mapping[str, Paths],
    options: ReadOptions,
    settings: IngestSettings,
    parallelism: Parallelism,
    work_dir: Path,
) -> Scatter:
    dataset, file_splits = _open(inputs, options, settings, parallelism, work_dir)
    selection, count = Selection(), len(settings.split_names(inputs))
    if is_selective(settings) or settings.links_parts:
        dataset = with_schema(dataset, options, parallelism, work_dir)
    if is_selective(settings):
        selection = plan_selection(dataset, settings, options, parallelism, work_dir)
    if settings.split_by is not None and dataset.schema is not None:
        require_known(
            settings.split_by, [*dataset.schema.names, *settings.derive], "Cannot split by {}"
        )
    shares = selection.time_split.rows if selection.time_split else list(settings.shares.values())
    changes_features = bool(options.types or options.exclude) or is_selective(settings)
    decodes = changes_features or settings.profile_per
    copies = dataset.format == settings.format == "tfrecord" and not decodes
    files = _file_counts(dataset, settings.num_files, shares, file_splits, count)
    assigner = BucketAssigner(shares, files if settings.shuffle else [1] * count)
    # What tf.Examples hold is known only once they have all been read.
    schema = pa.schema([]) if dataset.schema is None else selection.sql.schema(dataset.schema)
    packer, parts = (
        (Packer(pa.schema([])), schema) if settings.links_parts else (Packer(schema), None)
    )
    return Scatter(
        dataset,
        settings,
        assigner,
        file_splits,
        copies,
        selection,
        packer,
        parts,
        work_dir / "shuffle",
    )


def _check_rows(ledger: Ledger, options: ReadOptions, paths: Sequence[str]) -> None:
    check_expected_rows(options, ledger, paths)
    if ledger.total.rows_out == 0 and (filtered := ledger.total.rows_dropped.get(FILTERED)):
        raise InputError(f"{WHERE}: it is true for none of the {filtered:,} rows. Correct it.")
    if ledger.total.rows_out == 0:
        raise InputError(
            f"{', '.join(paths)} holds no rows. Check the path and the input settings."
        )


def _named_parts(
    batches: Sequence[BucketBlocks], splits: Sequence[str], schema: pa.Schema, work_dir: Path
) -> dict[str, OutputFile]:
    """By their names in the artifact. A split without rows gets a part that has the columns."""
    named: dict[str, OutputFile] = {}
    for split in dict.fromkeys(splits):
        parts = [block.part for blocks in batches for at, block in blocks if splits[at] == split]
        parts = parts or [ExamplesWriter(work_dir / "empty.parquet", "parquet", schema).close()]
        named |= {str(data_path("", split, at, "parquet")): part for at, part in enumerate(parts)}
    return named


def _open(
    inputs: Mapping[str, Paths],
    options: ReadOptions,
    settings: IngestSettings,
    parallelism: Parallelism,
    work_dir: Path,
) -> tuple[Dataset, dict[str, int]]:
    """Pre-made splits are planned as one dataset, so that they get the same types."""
    if settings.shares:
        (path,) = inputs.values()
        return open_dataset(path, options, parallelism, work_dir, may_copy=True), {}
    listing, file_splits = find_splits(inputs)
    return plan_files(listing, options, parallelism, work_dir, may_copy=True), file_splits


def _file_counts(
    dataset: Dataset,
    stated: int | None,
    shares: Sequence[int],
    file_splits: Mapping[str, int],
    splits: int,
) -> list[int]:
    if stated is not None:
        return [stated] * splits
    if file_splits:
        sizes = [0] * splits
        for unit in dataset.units:
            sizes[file_splits[unit.source]] += unit.size
    else:
        total = sum(unit.size for unit in dataset.units)
        sizes = [total * share // sum(shares) for share in shares]
    return [min(max(1, math.ceil(size / _FILE_BYTES)), _MAX_DEFAULT_FILES) for size in sizes]


def formats_for_records(schema: pa.Schema, formats: ColumnFormats) -> dict[str, ColumnFormat]:
    """The conversions that tf.Example needs. Says what it cannot hold even so."""
    filled = for_tensors({**formats, **written_times(formats)})
    wide = [
        f.name
        for f in schema
        if formats[f.name].type == "float" and value_type(f.type) != pa.float32()
    ]
    gaps = [
        name
        for name, column_format in filled.items()
        if column_format.has_gaps and not column_format.fills_gaps
    ]
    for names, loss in (wide, "rounds {} to float32"), (gaps, "drops the nulls in the lists of {}"):
        if names:
            notify(f"TFRecord {loss.format(listing(names))}. Parquet would not.")
    return differing(filled, formats)


def _output_units(
    batches: Sequence[BucketBlocks],
    scatter: Scatter,
    splits: Sequence[str],
    staging: Path,
) -> Iterator[OutputUnit]:
    assigner, settings = scatter.assigner, scatter.settings
    files = _file_counts(
        scatter.dataset, settings.num_files, assigner.shares, scatter.file_splits, len(splits)
    )
    buckets: dict[tuple[int, int], list[Block]] = defaultdict(list)
    for batch in batches:
        for bucket, block in batch:
            buckets[assigner.location_of(bucket)].append(block)
    for number, (split, count) in enumerate(zip(splits, files, strict=True)):
        if settings.shuffle:
            by_file = [buckets[number, index] for index in range(count)]
            ranges = [(blocks, 0, sum(block.rows for block in blocks)) for blocks in by_file]
        else:
            ranges = list(equal_ranges(buckets[number, 0], count))  # type: ignore[arg-type]
        first = sum(files[at] for at in range(number) if splits[at] == split)
        for index, (blocks, skip, rows) in enumerate(ranges):
            path = str(data_path(staging, split, first + index, settings.format))
            size, seed = sum(block.size for block in blocks), (settings.seed, number, index, 1)
            yield OutputUnit(f"{number}-{index}", path, size, rows, blocks, skip, seed)
