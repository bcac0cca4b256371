"""Runs the scatter job, and then settles the splits of rows that have copies."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from fullcount.data.ingest.blocks import BucketBlocks
from fullcount.data.ingest.copies import OVER_CHANCE_WITH_IDS, CopyJudge
from fullcount.data.ingest.hash_split import assign_copies
from fullcount.data.ingest.row_ids import share_of_copies
from fullcount.data.ingest.scatter import PROFILES_SUFFIX, Scatter
from fullcount.data.readers.dataset import UnitGroup
from fullcount.engine import Ledger, Needs, Parallelism, Receipt, reconcile
from fullcount.engine.unit_cache import run_cached
from fullcount.errors import InputError, listing, notify, quote


def scatter_groups(
    scatter: Scatter, groups: Sequence[UnitGroup], parallelism: Parallelism, work_dir: Path
) -> list[Receipt]:
    scattered = run_cached(
        scatter,
        groups,
        parallelism,
        work_dir,
        label="Splitting",
        needs=Needs(wide_unit=360 * 10**6),  # It holds the text, the rows and their parts.
        decided_by=scatter.decided_by if scatter.settings.links_parts else None,
        stays=lambda path: path.suffix != PROFILES_SUFFIX,
    )
    # Rows out are those in the blocks that the next job will be given, whatever the worker claims.
    reconcile(groups, [replace(receipt, rows_out=receipt.value.rows) for receipt in scattered])
    return scattered


def ids_of_copies(
    scatter: Scatter,
    schema: pa.Schema,
    scattered: Sequence[Receipt],
    parallelism: Parallelism,
    work_dir: Path,
) -> Sequence[str]:
    """The id columns, if more rows differ in those alone than chance explains."""
    ids, share = share_of_copies([receipt.value.sketch for receipt in scattered])
    judge = _copy_judge(replace(scatter, row_ids=ids), schema, scattered, parallelism, work_dir)
    return ids if judge(round(share * judge.rows), OVER_CHANCE_WITH_IDS) > 1 else ()


def final_blocks(
    scatter: Scatter,
    schema: pa.Schema,
    groups: Sequence[UnitGroup],
    scattered: Sequence[Receipt],
    ledger: Ledger,
    parallelism: Parallelism,
    work_dir: Path,
) -> tuple[list[BucketBlocks], int]:
    """All rows in input order and in their final buckets, and how many copies stay together."""
    settings = scatter.settings
    segments = [segment for receipt in scattered for segment in receipt.value.segments]
    _report_keyless(settings.split_by, sum(segment.keyless for segment in segments), ledger)
    is_divided = len(settings.shares) > 1 and not scatter.selection.time_split
    if is_divided or scatter.hashes_whole_rows:
        how = scatter.assigner, settings.seed, scatter.part_schema
        judge = _copy_judge(scatter, schema, scattered, parallelism, work_dir)

        def kept_together(copies: int) -> int:
            if (together := judge(copies) if scatter.hashes_whole_rows else 1) > 1:
                _report_copies(copies, scatter)
            return together

        return assign_copies(segments, *how, kept_together, parallelism, work_dir)
    batches: list[BucketBlocks] = [
        [(bucket + shift, block) for bucket, block in blocks]
        for group, receipt in zip(groups, scattered, strict=True)
        for shift in [scatter.first_split(group) - receipt.value.first_split]
        for segment in receipt.value.segments
        for blocks in segment.batches
    ]
    return batches, 1


def _copy_judge(
    scatter: Scatter,
    schema: pa.Schema,
    scattered: Sequence[Receipt],
    parallelism: Parallelism,
    work_dir: Path,
) -> CopyJudge:
    segments = (segment for receipt in scattered for segment in receipt.value.segments)
    blocks = [block for segment in segments for block in segment.blocks]
    is_packed = scatter.dataset.schema and not scatter.settings.links_parts
    packer = scatter.packer if is_packed else None
    return CopyJudge(blocks, schema, packer, scatter.unhashed, parallelism, work_dir)


def _report_copies(copies: int, scatter: Scatter) -> None:
    but_for = f" but for {listing(scatter.row_ids)}" if scatter.row_ids else ""
    place = "one split" if len(scatter.settings.shares) > 1 else "one fold of training"
    notify(
        f"{copies:,} rows are copies of earlier ones{but_for}, more than chance explains. The "
        f"copies of a row stay in {place}, so that none is held out while another is learned."
    )


def _report_keyless(key: str | None, keyless: int, ledger: Ledger) -> None:
    if key is not None and keyless == ledger.total.rows_out:
        raise InputError(
            f"Cannot split by {quote(key)}: no row has a value for it. Check the name."
        )
    if key is not None and keyless:
        notify(f"{keyless:,} rows have no {quote(key)}, and are split by all their values.")
