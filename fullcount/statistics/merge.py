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
from fullcount.statistics.value_counts import Counted
from fullcount.storage.spans import Span, located

# Merging holds two tables' worth of parts, a hash table over them, and the result.
PEAK_PER_TABLE_BYTE = 8
# A table's share of the budget: room for three merges at once beside the process itself.
_TABLES_PER_BUDGET = 40


@dataclass(frozen=True)
class ColumnGroup(Unit):
    """`places` gives this group's summaries, each with the input that it is of."""

    split: str = ""
    places: Sequence[tuple[str, Span]] = ()
    slice_rows: Mapping[str, int] = field(default_factory=dict)
    row_weights: Mapping[tuple[str, str], float] = field(default_factory=dict)

    def reads(self) -> Iterator[Span]:
        return (span for _, span in self.places)


@dataclass(frozen=True)
class Merged:
    slice: str
    name: str
    proto: bytes
    figures: dict[str, Any]


def table_limit(memory: int) -> int:
    """The size beyond which a column's table is thinned. It follows the total budget alone."""
    return memory // _TABLES_PER_BUDGET


def column_groups(split: str, scans: Sequence[tuple[str, Scanned]]) -> list[ColumnGroup]:
    """`scans` pairs each unit's source with its result, in input order."""
    rows, weights = slice_totals(scanned for _, scanned in scans)
    places: dict[int, list[tuple[str, Span]]] = defaultdict(list)
    sizes: Counter[int] = Counter()
    for source, scanned in scans:
        path = str(scanned.path)
        for group, found in scanned.places.items():
            places[group] += [(source, Span(path, *own)) for own in found]
            sizes[group] += sum(size for _, size in found)
    return [
        ColumnGroup(
            f"{split}-{group}", split, sizes[group], None, split, places[group], rows, weights
        )
        for group in sorted(places)
    ]


def merge_group(
    group: ColumnGroup, settings: SummarySettings, limit: int, kept: Mapping[str, Counted]
) -> Receipt:
    """The tables of a split that is in `kept` are saved there."""
    pending: dict[tuple[str, str], list[Summary]] = defaultdict(list)
    kinds: dict[str, str | None] = {}
    unmerged = 0
    for source, key, name, summary in _summaries(group, settings):
        if kinds.setdefault(name, summary.kind) != summary.kind:
            with naming(f"{source} and earlier files"):
                kinds[name] = one_type(name, [kinds[name], summary.kind])
        pending[key, name].append(summary)
        unmerged += summary.nbytes
        if unmerged > limit:
            for column, parts in pending.items():
                parts[:] = [merge_summaries(column[1], parts).compact(limit)]
            unmerged = 0
    merged = []
    for key, name in list(pending):
        summary = merge_summaries(name, pending.pop((key, name)))
        rows = group.slice_rows[key]
        if group.split in kept:
            kept[group.split].save(name, summary, rows)
        weight = group.row_weights.get((key, settings.weight_of(name) or ""), 0)
        proto = feature_proto(name, summary, rows, weight, settings)
        merged.append(
            Merged(key, name, proto.SerializeToString(), column_figures(summary, proto, rows))
        )
    return Receipt(group.key, value=merged)


def _summaries(
    group: ColumnGroup, settings: SummarySettings
) -> Iterator[tuple[str, str, str, Summary]]:
    """With the source, slice and name of each. Values are summarised once there are enough."""
    held: dict[tuple[str, str, pa.DataType], tuple[str, list[pa.Array]]] = {}
    held_bytes = 0

    def summarize_held() -> Iterator[tuple[str, str, str, Summary]]:
        for (key, name, _), (source, chunks) in held.items():
            is_category, is_image = name in settings.categorical, name in settings.images
            with naming(source):
                summary = summarize(
                    name, [pa.concat_arrays(chunks)], categorical=is_category, image=is_image
                )
            yield source, key, name, summary
        held.clear()

    for source, key, name, content in _stored(group):
        if name is not None:
            yield source, key, name, content
            continue
        for name, column in named_columns(pa.ipc.open_stream(content).read_next_batch()).items():
            held.setdefault((key, name, column.type), (source, []))[1].append(column)
        if (held_bytes := held_bytes + content.size) >= SUMMARY_BYTES:
            yield from summarize_held()
            held_bytes = 0
    yield from summarize_held()


def _stored(group: ColumnGroup) -> Iterator[tuple[str, str, str | None, Any]]:
    found = ((source, *located(*span)) for source, span in group.places)
    for path, own in groupby(found, key=itemgetter(1)):
        with open(path, "rb") as file:
            for source, _, offset in own:
                file.seek(offset)
                key, name, content = pickle.load(file)
                yield source, key, name, content
