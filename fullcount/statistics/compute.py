"""Statistics for a dataset: one job that summarises its units, and one that merges by column."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from tensorflow_metadata.proto.v0.statistics_pb2 import DatasetFeatureStatisticsList

from fullcount.data.readers import streams
from fullcount.data.readers.dataset import UnitGroup, group_units
from fullcount.engine import Ledger, Needs, Parallelism, Receipt, Unit, always, reconcile, run_units
from fullcount.engine.unit_cache import run_cached
from fullcount.errors import listing, notify, quote
from fullcount.statistics import merge
from fullcount.statistics.scan import Scanned, Slicer, scan, slice_totals
from fullcount.statistics.settings import SummarySettings
from fullcount.statistics.value_counts import SavedCounts
from fullcount.storage.locations import discard
from fullcount.storage.paths import StrPath

# By split, each unit's source and its result, in input order.
_Scans = dict[str, list[tuple[str, Scanned]]]


@dataclass(frozen=True)
class Statistics:
    """`columns` has each column's headline figures over all rows, in the data's order."""

    proto: Any
    ledger: Ledger
    columns: Mapping[str, Mapping[str, Any]]


class ExtendedOptions(Protocol):
    """Options that also slice the rows, or add statistics that summaries do not give."""

    settings: SummarySettings
    slicer: Slicer | None

    def add_to(self, proto: Any, dataset: Any, parallelism: Parallelism, folder: Path) -> None: ...


@dataclass(frozen=True)
class _SplitUnit(Unit):
    split: str = ""
    unit_group: UnitGroup = field(kw_only=True)

    @property
    def members(self) -> Sequence[Unit]:
        return self.unit_group.units


def compute_statistics(
    dataset: Any,
    parallelism: Parallelism,
    work_dir: StrPath,
    options: SummarySettings | ExtendedOptions | None = None,
    saved_counts: SavedCounts | None = None,
) -> Statistics:
    """Statistics for anything with `units` and `read(unit)`. Value counts go to `saved_counts`."""
    tables = {"all": saved_counts} if saved_counts else {}
    return compute_split_statistics({"all": dataset}, parallelism, work_dir, options, tables)["all"]


def compute_split_statistics(
    datasets: Mapping[str, Any],
    parallelism: Parallelism,
    work_dir: StrPath,
    options: SummarySettings | ExtendedOptions | None = None,
    saved_counts: Mapping[str, SavedCounts] | None = None,
) -> dict[str, Statistics]:
    """Statistics for each of several datasets, whose units share the workers."""
    folder, saved_counts = Path(work_dir, "statistics").absolute(), saved_counts or {}
    if options is None or isinstance(options, SummarySettings):
        settings = options or SummarySettings()
        results = _summarize(datasets, settings, None, saved_counts, parallelism, folder)
    else:
        results = _summarize(
            datasets, options.settings, options.slicer, saved_counts, parallelism, folder
        )
        for split, result in results.items():
            options.add_to(result.proto, datasets[split], parallelism, folder)
    discard([folder])
    return results


def _summarize(
    datasets: Mapping[str, Any],
    settings: SummarySettings,
    slicer: Slicer | None,
    saved_counts: Mapping[str, SavedCounts],
    parallelism: Parallelism,
    folder: Path,
) -> dict[str, Statistics]:
    needs = Needs(runs_user_code=bool(slicer or settings.histogram_filter))
    scans = _scan_splits(datasets, settings, slicer, needs, parallelism, folder)
    columns = _merge_splits(scans, settings, saved_counts, needs, parallelism, folder)
    results = {}
    for split, dataset in datasets.items():
        parts = [scanned for _, scanned in scans[split]]
        ledger = reconcile(dataset.units, [r for scanned in parts for r in scanned.receipts])
        ledger += getattr(dataset, "set_aside", Ledger())
        results[split] = _assemble(parts, columns[split], ledger, settings)
    return results


def _scan_splits(
    datasets: Mapping[str, Any],
    settings: SummarySettings,
    slicer: Slicer | None,
    needs: Needs,
    parallelism: Parallelism,
    folder: Path,
) -> _Scans:
    units = [
        _SplitUnit(
            f"{number}-{group.key}", group.source, group.size, group.rows, split, unit_group=group
        )
        for number, (split, dataset) in enumerate(datasets.items())
        for group in group_units(dataset.units)
    ]
    is_plain = slicer is None and settings == SummarySettings()
    receipts = run_cached(
        partial(_scan, datasets=datasets, settings=settings, slicer=slicer, folder=folder),
        units,
        parallelism,
        folder,
        label="Statistics",
        needs=needs,
        decided_by=(lambda unit: datasets[unit.split].reading(unit.members)) if is_plain else None,
        stays=always,
    )
    reconcile(units, receipts)
    scans: _Scans = {split: [] for split in datasets}
    for unit, receipt in zip(units, receipts, strict=True):
        scans[unit.split].append((unit.source, receipt.value))
    return scans


def _merge_splits(
    scans: _Scans,
    settings: SummarySettings,
    saved_counts: Mapping[str, SavedCounts],
    needs: Needs,
    parallelism: Parallelism,
    folder: Path,
) -> dict[str, list[merge.MergedColumn]]:
    groups = [group for split in scans for group in merge.column_groups(split, scans[split])]
    limit = merge.table_limit(parallelism.memory_bytes)
    largest = min(limit, max((group.size for group in groups), default=0))
    widths = (len(scanned.names) for split in scans.values() for _, scanned in split)
    is_wide = any(map(streams.is_wide, widths))
    needs = replace(needs, unit=merge.PEAK_PER_TABLE_BYTE * largest, holds_gil=is_wide)
    work = partial(merge.merge_group, settings=settings, limit=limit, saved_counts=saved_counts)
    receipts = run_units(work, groups, parallelism, folder, label="Merging statistics", needs=needs)
    reconcile(groups, receipts)
    columns: dict[str, list[merge.MergedColumn]] = {split: [] for split in scans}
    for group, receipt in zip(groups, receipts, strict=True):
        columns[group.split] += receipt.value
    return columns


def _scan(
    unit: _SplitUnit,
    datasets: Mapping[str, Any],
    settings: SummarySettings,
    slicer: Slicer | None,
    folder: Path,
) -> Receipt:
    scanned = scan(unit.unit_group, datasets[unit.split], settings, slicer, folder / unit.key)
    total = reconcile(unit.unit_group.units, scanned.receipts).total
    return Receipt(unit.key, total.rows_in, total.rows_out, dict(total.rows_dropped), value=scanned)


def _assemble(
    scans: Sequence[Scanned],
    columns: Sequence[merge.MergedColumn],
    ledger: Ledger,
    settings: SummarySettings,
) -> Statistics:
    rows, weights = slice_totals(scans)
    names = dict.fromkeys(name for scanned in scans for name in scanned.names)
    order = {name: position for position, name in enumerate(names)}
    proto = DatasetFeatureStatisticsList()
    # A slicer gives the slice of all rows first; the rest are sorted by name.
    keys = list(rows) or [""]
    slices = {key: proto.datasets.add(name=key) for key in [keys[0], *sorted(keys[1:])]}
    for key, dataset in slices.items():
        if settings.add_default_generators:
            dataset.num_examples = rows[key]
            dataset.weighted_num_examples = weights[key, settings.weight_feature or ""]
    figures = {}
    for column in sorted(columns, key=lambda column: order[column.name]):
        slices[column.slice].features.add().MergeFromString(column.proto)
        if column.slice == keys[0]:
            figures[column.name] = column.figures
    _report_approximations(figures, settings)
    _report_lookalikes(figures)
    if unknown := sorted(set(settings.allowlist or ()) - set(order)):
        notify(f"The feature allowlist names {listing(unknown)}, which the data lacks.")
    return Statistics(proto, ledger, figures)


def _report_approximations(
    figures: Mapping[str, Mapping[str, Any]], settings: SummarySettings
) -> None:
    bounds = {
        name: column["approximate"] for name, column in figures.items() if "approximate" in column
    }
    if bounds:
        worst = max(bound.get("quantiles_max_rank_error", 0) for bound in bounds.values())
        beyond = f", beyond epsilon={settings.epsilon}" if worst > settings.epsilon else ""
        notify(
            f"Too many distinct values for the memory budget in {listing(bounds)}: their "
            f"quantiles, top values or distinct counts are approximate{beyond}, and marked with "
            "error bounds. Raise `memory` to make them exact."
        )


def _report_lookalikes(figures: Mapping[str, Mapping[str, Any]]) -> None:
    """Text is never changed, so "Cash" and "cash " are two values. That is seldom meant."""
    for name, column in figures.items():
        seen: dict[str, str] = {}
        for value, _ in column.get("top", ()):
            plain = unicodedata.normalize("NFKC", value).casefold().strip().rstrip(".")
            if len(plain) > 1 and (other := seen.setdefault(plain, value)) != value:
                notify(
                    f"Column {quote(name)} counts {quote(other)} and {quote(value)} apart: they "
                    "differ only in case, spacing, a full stop or Unicode form."
                )
                break
