"""Makes an outcome's rows: one for each entity and moment, labelled by the events that follow."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fullcount.data.column_formats import typed
from fullcount.data.examples import ExamplesWriter
from fullcount.data.ingest.blocks import Block
from fullcount.data.ingest.settings import Duration
from fullcount.data.ingest.time_split import NO_TIME, months_on
from fullcount.data.readers.schemas import concatenate
from fullcount.data.related.index import SortedEvents
from fullcount.data.related.join import with_lookups
from fullcount.data.related.keys import KEY, TIME, spelled_time
from fullcount.data.related.matching import NoOverlap
from fullcount.data.related.partitioning import (
    EVENT_CELLS,
    PartitionedTable,
    partition_table,
    read_events,
)
from fullcount.data.related.plan import LAST, NEVER, Feature, Grouping, TablePlan
from fullcount.data.related.reading import TableReader, open_table
from fullcount.data.related.settings import MOMENT, Outcome, duration_of
from fullcount.data.sql import Expression, compiled
from fullcount.data.sql_evaluation import aggregate
from fullcount.data.times import DAY
from fullcount.engine import Counts, Needs, Parallelism, Receipt, Unit, reconcile, run_units
from fullcount.engine.kernels.buffers import words_of
from fullcount.engine.kernels.columns import is_text, make_batch, take
from fullcount.errors import InputError, listing, notify, quote, require_known
from fullcount.storage.byte_ranges import ByteRange

NOT_OVER = "outcome_not_over"
_MOST_MOMENTS = 10_000
# Weeks start on Mondays, and 1970 started on a Thursday.
_WEEK, _FIRST_MONDAY = 7 * DAY, 4 * DAY
# So few rows are strays if a silence parts them from the others that is this many times longer
# than all else.
_STRAY_SHARE, _STRAY = 0.05, 3
# Events are a trickle if they come at under this share of the earlier rate, for over so many days.
_TRICKLE, _TRICKLE_DAYS = 0.01, 3
_CELL_BYTES = 32


class OutcomeRows(NamedTuple):
    """Parquet `files`, and the `counts` of their rows. `text_columns` must not be typed again."""

    files: Sequence[str]
    counts: Counts
    text_columns: Sequence[str]


def labelled_rows(
    plan: TablePlan,
    outcome: Outcome,
    readers: Mapping[str, TableReader],
    parallelism: Parallelism,
    work_dir: Path,
    after: int = NO_TIME,
) -> OutcomeRows:
    """For the moments `after` a time. Those whose outcome is not over are only counted."""
    value = compiled("outcome.value", outcome.value, plan.formats, is_aggregate=True)
    table = _partitioned(plan, outcome, value.columns, readers, parallelism, work_dir)
    first, last = (int(end) - plan.table.delay_length for end in table.times[[0, -1]])
    _refuse_strays(table, duration_of(outcome.within))
    moments = [moment for moment in _moments(outcome, first, last, plan) if moment > after]
    ends = [outcome_end(outcome, moment) for moment in moments]
    # Events may be planned ahead, but none that is to come can be known to be the last.
    last = min(last, time.time_ns() // 1000, _end_before_strays(table))
    if not moments or ends[0] > last:
        since = spelled_time(max(first, after))
        raise NoOverlap(
            f"outcome.within: {quote(plan.name)} runs from {since} to {spelled_time(last)}, so no "
            f"moment has {outcome.within} of events after it. Shorten `within` or `every`."
        )
    periods = [(m, end if end <= last else None) for m, end in zip(moments, ends, strict=True)]
    return _write(table, outcome, value, periods, parallelism, work_dir)


def rows_at(
    plan: TablePlan, outcome: Outcome, moment: int, parallelism: Parallelism, work_dir: Path
) -> OutcomeRows:
    """Every entity that is known at the moment, without a label."""
    table = _partitioned(plan, outcome, (), {}, parallelism, work_dir)
    rows, span = (
        _write(table, outcome, None, [(moment, moment)], parallelism, work_dir),
        table.times,
    )
    if not rows.counts.rows_out:
        lately = f"in the {outcome.active} " * bool(outcome.active)
        raise InputError(
            f"--at: {plan.table.path} has no event {lately}before {spelled_time(moment)}. It runs "
            f"from {spelled_time(span[0])} to {spelled_time(span[-1])}."
        )
    return rows


def _partitioned(
    plan: TablePlan,
    outcome: Outcome,
    columns: Sequence[str],
    readers: Mapping[str, TableReader],
    parallelism: Parallelism,
    work_dir: Path,
) -> PartitionedTable:
    grouping = Grouping(outcome.keys(plan.table))
    for name in grouping.key_columns:
        require_known(name, plan.formats, f"outcome.each: {quote(plan.name)} has no column {{}}")
    carried = [Feature(name, LAST, name) for name in (*grouping.key_columns, *columns)]
    plan = replace(plan, groupings=[grouping._replace(features=carried)])
    if plan.key in readers:
        reader = replace(readers[plan.key], plan=plan, names=plan.columns)
    else:
        reader = open_table(plan, plan.columns, parallelism, work_dir)
    reader, _ = with_lookups(reader, readers, parallelism, work_dir)
    table = partition_table(reader, plan, parallelism, work_dir)
    if not len(table.times):
        raise InputError(
            f"{plan.key}: {plan.table.path} has no row with a value in "
            f"{listing(plan.columns[: 1 + len(grouping.keys)])}. Check the settings."
        )
    return table


def outcome_end(outcome: Outcome, moment: int) -> int:
    return _shifted(moment, duration_of(outcome.within), 1)


def _shifted(moment: int, length: Duration, direction: int) -> int:
    return months_on(moment, direction * length.months) + direction * length.microseconds


def _refuse_strays(table: PartitionedTable, within: Duration) -> None:
    """One mistyped year would add many moments at which nothing seems to happen."""
    days, plan = np.array(sorted(table.days)), table.plan
    if len(days) < 2:
        return
    at = int((silences := np.diff(days)).argmax())
    rest = max(days[-1] - days[0] - silences[at], _shifted(0, within, 1) / DAY, 1)
    before = sum(table.days[day] for day in days[: at + 1].tolist()) / table.days.total()
    if silences[at] > _STRAY * rest and min(before, 1 - before) < _STRAY_SHARE:
        last, following = (spelled_time(day * DAY)[:10] for day in days[at : at + 2])
        raise InputError(
            f"{plan.key}: {quote(str(plan.table.time))} jumps from {last} to {following}, so every "
            "entity would seem idle between them. Leave out the stray rows with `where`."
        )


def _end_before_strays(table: PartitionedTable) -> int:
    """Where the events end, if only a trickle follows for longer than they ever paused."""
    days = np.array(sorted(table.days))
    totals = np.cumsum([0, *(table.days[day] for day in days.tolist())])
    later, remaining = totals[-1] - totals[1:], days[-1] - days
    # The events in as many days up to each day as there are after it.
    earlier = totals[1:] - totals[days.searchsorted(days - remaining, "right")]
    pauses = np.diff(days, prepend=days[0] - 1, append=days[-1])
    is_under_way = totals[:-1] > _TRICKLE * totals[-1]  # There may be strays at the start too.
    longest = np.maximum.accumulate(np.where(is_under_way, pauses[:-1], 1))
    breaks_off = (pauses[1:] > longest) & (remaining > _TRICKLE_DAYS)
    if not (is_end := breaks_off & (later < _TRICKLE * earlier)).any():
        return NEVER
    at = int(is_end.argmax())
    end, last = (spelled_time(day * DAY)[:10] for day in days[[at, -1]])
    notify(
        f"{table.plan.key} breaks off on {end}, and has only {later[at]:,} of its events from then "
        f"to {last}. They may be mistyped, so no outcome is taken to be known beyond {end}."
    )
    return int(days[at]) * DAY - table.plan.table.delay_length


def _moments(outcome: Outcome, first: int, last: int, plan: TablePlan) -> list[int]:
    """They are counted from 1970, so that more events never move them."""
    every = duration_of(outcome.every)
    if every.months:
        months = [
            int(np.datetime64(end, "us").astype("M8[M]").astype(int)) for end in (first, last)
        ]
        steps = range(months[0] // every.months + 1, months[1] // every.months + 1)
        origin = 0
    else:
        origin = _FIRST_MONDAY * (every.microseconds % _WEEK == 0)
        low, high = ((end - origin) // every.microseconds + 1 for end in (first, last))
        steps = range(low, high)
    if len(steps) > _MOST_MOMENTS:
        raise InputError(
            f"outcome.every: from {spelled_time(first)} to {spelled_time(last)} that makes "
            f"{len(steps):,} moments, and the limit is {_MOST_MOMENTS:,}. Lengthen it, or shorten "
            f"{quote(plan.name)} with `where`."
        )
    return [_shifted(origin, every * step, 1) for step in steps]


@dataclass(frozen=True, kw_only=True)
class _Bucket(Unit):
    blocks: Sequence[Block]

    def reads(self) -> Iterator[ByteRange]:
        return (block.byte_range for block in self.blocks)


# Each moment, and where its outcome ends, or None if that is yet to come.
_Periods = Sequence[tuple[int, int | None]]


def _write(
    table: PartitionedTable,
    outcome: Outcome,
    value: Expression | None,
    periods: _Periods,
    parallelism: Parallelism,
    work_dir: Path,
) -> OutcomeRows:
    (partitions,), folder = table.partitions, work_dir / "rows"
    buckets = [
        _Bucket(f"{number:05d}", table.plan.table.path, sum(b.size for b in blocks), blocks=blocks)
        for number, blocks in enumerate(partitions.buckets)
        if blocks
    ]
    events = max(sum(block.rows for block in bucket.blocks) for bucket in buckets)
    cells = events * (len(partitions.grouping.value_columns) + EVENT_CELLS)
    work = partial(_write_bucket, table.plan, outcome, value, periods, folder)
    needs = Needs(max(Needs().unit, cells * _CELL_BYTES))
    receipts = run_units(
        work, buckets, parallelism, work_dir, label="Making rows", needs=needs, resume=""
    )
    files = [output.path for receipt in receipts for output in receipt.outputs if output.rows]
    texts = [new for new, old in partitions.grouping.keys if is_text(partitions.empty[old].type)]
    return OutcomeRows(files, reconcile(buckets, receipts).total, texts)


def _write_bucket(
    plan: TablePlan,
    outcome: Outcome,
    value: Expression | None,
    periods: _Periods,
    folder: Path,
    bucket: _Bucket,
) -> Receipt:
    (grouping,), receipt = plan.groupings, Receipt(bucket.key)
    events = concatenate(list(read_events(bucket.blocks, grouping.value_columns)))
    events = take(events, words_of(events[TIME]).argsort(kind="stable"))
    by_key, known_at = SortedEvents(events), words_of(events[TIME])
    codes, firsts = by_key.codes_of(events[KEY]), by_key.order[by_key.starts[:-1]]
    entities = make_batch(
        {new: events[old].take(firsts) for new, old in grouping.keys}, len(firsts)
    )
    zone = "UTC" if typed(plan.formats[str(plan.table.time)]).is_utc and not plan.on_clock else None
    last_seen, seen, delay = np.full(len(firsts), NO_TIME), 0, plan.table.delay_length
    scalars = [name for name in value.columns if name not in plan.lists] if value else []
    scales = {name: scale for name in scalars if (scale := plan.formats[name].scale)}
    with ExamplesWriter(folder / f"{bucket.key}.parquet", "parquet") as writer:
        for moment, end in periods:
            # An event of which only the date is known may have come at any time of that day.
            known = int(known_at.searchsorted(plan.seen_until(np.array([moment], np.int64))[0]))
            np.maximum.at(last_seen, codes[seen:known], known_at[seen:known])
            since = (
                _shifted(moment, duration_of(outcome.active), -1) if outcome.active else NO_TIME + 1
            )
            seen, present = known, np.flatnonzero(last_seen >= since)
            receipt.rows_in += len(present)
            if end is None:
                receipt.dropped[NOT_OVER] = receipt.dropped.get(NOT_OVER, 0) + len(present)
                continue
            columns = {name: entities[name].take(present) for name in entities.schema.names}
            columns[MOMENT] = pa.array(np.full(len(present), moment)).view(pa.timestamp("us", zone))
            if value is not None:
                start, stop = known_at.searchsorted([moment + delay, end + delay])
                later = {name: events[name][start:stop] for name in value.columns}
                labels = aggregate(value, later, scales, codes[start:stop], len(firsts))
                columns[outcome.label] = labels.take(present)
            writer.write(make_batch(columns, len(present)))
            receipt.rows_out += len(present)
        receipt.outputs.append(writer.close())
    return receipt
