"""Decides, before any row is assigned to a split, which rows and columns ExampleGen keeps."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fullcount.data.column_formats import ColumnFormat, ColumnFormats, stored_form
from fullcount.data.ingest.backtest import moved_back
from fullcount.data.ingest.prescan import FILTERED, InputSql, observed_columns
from fullcount.data.ingest.settings import TIME, IngestSettings
from fullcount.data.ingest.time_split import (
    IN_GAP,
    MISSING_TIME,
    NO_TIME,
    TOO_OLD,
    TimeColumn,
    TimeSplit,
    describe_latest,
    draw_boundaries,
    scan_times,
)
from fullcount.data.observed_formats import Observed, complete_formats
from fullcount.data.readers.dataset import Dataset
from fullcount.engine import Parallelism
from fullcount.engine.kernels.columns import make_batch, named_columns
from fullcount.errors import require_known
from fullcount.read_options import ReadOptions

# Carries each row's split by time from where it is found to where the row is assigned.
SPLIT_COLUMN = "\0split"


@dataclass(frozen=True)
class Selection:
    """Selects rows. `observed` comes from the prescan, and `details` go into the manifest."""

    sql: InputSql = field(default_factory=InputSql)
    time_split: TimeSplit | None = None
    observed: Sequence[Mapping[str, Observed]] = ()
    details: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self, batch: pa.RecordBatch, dropped: Counter[str]) -> pa.RecordBatch:
        """The rows to keep, with their further columns. The others are counted in `dropped`."""
        kept = self.sql(batch)
        dropped[FILTERED] += batch.num_rows - kept.num_rows
        if self.time_split is None:
            return kept
        keys = self.time_split.column.keys(kept)
        splits, missing = self.time_split.splits_of(keys), int((keys == NO_TIME).sum())
        dropped.update({MISSING_TIME: missing, TOO_OLD: int((splits < 0).sum()) - missing})
        is_kept = (splits >= 0) & (keys < np.array(self.time_split.ends)[splits])
        dropped[IN_GAP] += int((splits >= 0).sum() - is_kept.sum())
        marked = make_batch(named_columns(kept) | {SPLIT_COLUMN: pa.array(splits)}, len(splits))
        return marked if is_kept.all() else marked.filter(pa.array(is_kept))


def is_selective(settings: IngestSettings) -> bool:
    return bool(settings.derive) or (settings.where, settings.split_by_time) != (None, None)


def plan_selection(
    dataset: Dataset,
    settings: IngestSettings,
    options: ReadOptions,
    parallelism: Parallelism,
    work_dir: Path,
) -> Selection:
    """`dataset` has a schema."""
    schema: Any = dataset.schema
    sql, time = InputSql.of(settings, schema.names), settings.split_by_time
    if time is not None:
        require_known(
            time, [*schema.names, *settings.derive], f"{TIME}: the data has no column {{}}"
        )
    names = list(dict.fromkeys([*sql.sources(), *sql.sources(filter(None, [time]))]))
    observed = observed_columns(dataset, names, parallelism, work_dir)
    read = pa.schema(map(schema.field, names))
    formats = complete_formats(read, dataset.formats, observed, options)
    sql = sql.with_input(schema, formats)
    output_schema = sql.schema(schema)
    # The rows that are kept may show less of a column's meaning than all of them did.
    observed = [{n: seen for n, seen in part.items() if formats[n].meaning} for part in observed]
    details: dict[str, Any] = (
        {"derivation": sql.derivation.stored_form()} if settings.derive else {}
    )
    needed = sql.derivation.behind(
        [*(sql.where.columns if sql.where else ()), *filter(None, [time])]
    )
    # What a model keeps, to select new rows in the same way.
    kept: dict[str, Any] = {
        "where": settings.where,
        "time": time,
        "derive": {name: settings.derive[name] for name in needed if name in settings.derive},
        "readings": stored_form({name: formats[name] for name in needed if name in formats}),
    }
    if time is None:
        return Selection(sql, None, observed, details | ({"selection": kept} if needed else {}))
    column = time_column(time, output_schema, formats, options)
    timeline = scan_times(dataset, sql, column, parallelism, work_dir)
    split, described = draw_boundaries(settings, column, timeline), dict[str, Any]()
    if settings.backtest:
        split, described["period"] = moved_back(settings, split, timeline)
    shown, names = split, list(dict.fromkeys(settings.split_names(())))
    if settings.is_whole:
        shown = TimeSplit.between(column, split.starts[:1], split.ends[-1:], timeline)
    described |= {
        "column": time,
        "sources": sql.derivation.behind([time]),
        "splits": shown.describe(names, timeline),
        "latest": describe_latest(settings, split, timeline),
    }
    kept["trained_until"] = timeline.key_at(
        max(0, int(timeline.rows_before(shown.ends[:1])[0]) - 1)
    )
    return Selection(sql, split, observed, details | {"time_split": described, "selection": kept})


def time_column(
    name: str, schema: pa.Schema, formats: ColumnFormats, options: ReadOptions
) -> TimeColumn:
    kind = schema.field(name).type
    column_format = formats.get(name) or ColumnFormat().typed_as(kind)
    return TimeColumn.of(name, kind, column_format, options.date_order)
