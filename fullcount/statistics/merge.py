"""Merges the units' summaries, a group of columns at a time and always in input order."""

import pickle
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Any

import pyarrow as pa

from fullcount.data.readers.schemas import one_type
from fullcount.engine import Receipt, Unit
from fullcount.engine.kernels.columns import named_columns
from fullcount.errors import naming
from fullcount.statistics.feature_protos import column_figures, feature_proto
from fullcount.statistics.scan import SUMMARY_BYTES, Scanned, slice_totals
from fullcount.statistics.settings import SummarySettings
from fullcount.statistics.summary import Summary, merge_summaries, summarize
from fullcount.statistics.value_counts import SavedCounts
from fullcount.storage.byte_ranges import ByteRange, local_range

# Merging holds two tables' worth of parts, a hash table over them, and the result.
PEAK_PER_TABLE_BYTE = 8
# A table's share of the budget: room for three merges at once beside the process itself.
_TABLES_PER_BUDGET = 40
# Fewer bytes of summaries make one unit, since many would cost more than the merging.
_FEW_BYTES = 2**19
_ON_THIS_THREAD = pa.ipc.IpcReadOptions(use_threads=False)


@dataclass(frozen=True)
class ColumnGroup(Unit):
    """`places` gives this group's summaries, each with the input that it came from."""

    split: str = ""
    places: Sequence[tuple[str, ByteRange]] = ()
    slice_rows: Mapping[str, int] = field(default_factory=dict)
    row_weights: Mapping[tuple[str, str], float] = field(default_factory=dict)

    def reads(self) -> Iterator[ByteRange]:
        return (span for _, span in self.places)


@dataclass(frozen=True)
class MergedColumn:
    slice: str
    name: str
    proto: bytes
    figures: dict[str, Any]


def table_limit(memory: int) -> int:
    """The size beyond which a column's table is compacted. It depends only on the total budget."""
    return memory // _TABLES_PER_BUDGET


def column_groups(split: str, scans: Sequence[tuple[str, Scanned]]) -> list[ColumnGroup]:
    """`scans` pairs each unit's source with its result, in input order."""
    rows, weights = slice_totals(scanned for _, scanned in scans)
    places: dict[int, list[tuple[str, ByteRange]]] = defaultdict(list)
    sizes: Counter[int] = Counter()
    is_small = sum(scanned.sizes.total() for _, scanned in scans) < _FEW_BYTES
    for source, scanned in scans:
        path = str(scanned.path)
        for number, spans in scanned.places.items():
            group = 0 if is_small else number
            places[group] += [(source, ByteRange(path, *span)) for span in spans]
            sizes[group] += scanned.sizes[number]
    return [
        ColumnGroup(
            f"{split}-{group}", split, sizes[group], None, split, places[group], rows, weights
        )
        for group in sorted(places)
    ]


def merge_group(
    group: ColumnGroup,
    settings: SummarySettings,
    limit: int,
    saved_counts: Mapping[str, SavedCounts],
) -> Receipt:
    """`saved_counts` says where to save value counts, for the splits that need them."""
    pending: dict[tuple[str, str], list[Summary]] = defaultdict(list)
    kinds: dict[str, str | None] = {}
    unmerged = 0
    for source, key, name, summary in _summaries(group, settings):
        if kinds.setdefault(name, summary.kind) != summary.kind:
            with naming(f"{source} and earlier files"):
                kinds[name] = one_type(name, [kinds[name], summary.kind])
        unmerged += (size := summary.nbytes)
        pending[key, name].append(summary.compact(limit) if size > limit else summary)
        if unmerged > limit:
            for column, parts in pending.items():
                parts[:] = [merge_summaries(column[1], parts).compact(limit)]
            unmerged = 0
    merged = []
    for key, name in list(pending):
        summary = merge_summaries(name, pending.pop((key, name)))
        rows = group.slice_rows[key]
        if group.split in saved_counts:
            saved_counts[group.split].save(name, summary, rows)
        weight = group.row_weights.get((key, settings.weight_of(name) or ""), 0)
        proto = feature_proto(name, summary, rows, weight, settings)
        merged.append(
            MergedColumn(key, name, proto.SerializeToString(), column_figures(summary, proto, rows))
        )
    return Receipt(group.key, value=merged)


def _summaries(
    group: ColumnGroup, settings: SummarySettings
) -> Iterator[tuple[str, str, str, Summary]]:
    """Yields source, slice, column name and summary. Raw values are first gathered in bulk."""
    pending_values: dict[tuple[str, str, pa.DataType], tuple[str, list[pa.Array]]] = {}
    pending_bytes = 0

    def summarize_pending() -> Iterator[tuple[str, str, str, Summary]]:
        for (key, name, _), (source, chunks) in pending_values.items():
            is_category, is_image = name in settings.categorical, name in settings.images
            with naming(source):
                summary = summarize(
                    name, [pa.concat_arrays(chunks)], categorical=is_category, image=is_image
                )
            yield source, key, name, summary
        pending_values.clear()

    for source, key, name, content in _stored(group):
        if name is not None:
            yield source, key, name, content
            continue
        values = pa.ipc.open_stream(content, options=_ON_THIS_THREAD).read_next_batch()
        for name, column in named_columns(values).items():
            pending_values.setdefault((key, name, column.type), (source, []))[1].append(column)
        if (pending_bytes := pending_bytes + values.nbytes) >= SUMMARY_BYTES:
            yield from summarize_pending()
            pending_bytes = 0
    yield from summarize_pending()


def _stored(group: ColumnGroup) -> Iterator[tuple[str, str, str | None, Any]]:
    places = ((source, *local_range(*span)) for source, span in group.places)
    for path, in_file in groupby(places, key=itemgetter(1)):
        with open(path, "rb") as file:
            for source, _, offset in in_file:
                file.seek(offset)
                key, name, content = pickle.load(file)
                yield source, key, name, content
