"""Accounts for a join: each table's rows, and the share of rows that found something in it."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from fullcount.data.ingest.blocks import read_block
from fullcount.data.related.index import Found
from fullcount.data.related.join import Joined, Match
from fullcount.data.related.keys import KEY, spelled_key, spelled_time
from fullcount.data.related.partitioning import PartitionedTable
from fullcount.data.related.plan import Grouping, JoinPlan, TablePlan
from fullcount.errors import InputError, listing, notify, quote

# Fewer rows may all be new by chance, and so may those of a key that seldom matched in training.
_HANDFUL, _MOSTLY = 20, 0.5
# A share that is lower than training's by this much, beyond chance, is worth a note.
_FAR, _STANDARD_ERRORS = 0.2, 2
# So is this share of rows that come long after a table's end.
_MANY_LATE = 0.02


class NoOverlap(InputError):
    """The rows and a table have no key or time in common, as samples of them may not."""


def _groupings(matches: Sequence[Match]) -> Iterator[tuple[PartitionedTable, int, Joined]]:
    for tables, joined in matches:
        for table in tables:
            numbers = range(len(table.partitions))
            yield from (
                (table, n, joined) for n in numbers if (table.plan.name, n) in joined.matched
            )


def _share(table: PartitionedTable, number: int, joined: Joined) -> float:
    return joined.matched[table.plan.name, number] / max(1, joined.rows)


def _name(table: PartitionedTable, number: int) -> str:
    return _name_of(table.plan, table.partitions[number].grouping)


def _name_of(table: TablePlan, grouping: Grouping) -> str:
    return f"{table.key} by {listing(grouping.row_columns)}"


def matched_shares(matches: Sequence[Match]) -> dict[str, float]:
    return {_name(t, n): _share(t, n, joined) for t, n, joined in _groupings(matches)}


def describe_tables(matches: Sequence[Match]) -> dict[str, Any]:
    """For the ledger, by each table's name."""
    described: dict[str, Any] = {}
    for table, number, joined in _groupings(matches):
        plan, partitions = table.plan, table.partitions[number]
        times = table.times[[0, -1]] if plan.table.time and len(table.times) else ()
        span = dict(zip(("from", "to"), map(spelled_time, times), strict=False))
        entry = described.setdefault(plan.name, {**table.ledger.to_dict(), **span, "by": []})
        entry["by"].append(
            {
                "columns": partitions.grouping.row_columns,
                "without_key": partitions.without_key,
                "matched": _share(table, number, joined),
            }
        )
    return described


def refuse_unmatched(matches: Sequence[Match]) -> None:
    """For training, where a key that nothing matches can only be a mistake."""
    for table, number, joined in _groupings(matches):
        if joined.rows and not _share(table, number, joined):
            raise NoOverlap(_no_match(table, number, joined))


def compare_with_training(
    matches: Sequence[Match], plan: JoinPlan, allowed: Collection[str] = ()
) -> None:
    """Refuses a key that no longer matches at all, unless one of its columns is `allowed`."""
    note_stale_tables(matches[0])
    for table, number, joined in _groupings(matches):
        share, usual = _share(table, number, joined), plan.matched.get(_name(table, number), 0)
        if joined.rows < _HANDFUL:
            continue
        is_allowed = set(allowed) & set(table.partitions[number].grouping.row_columns)
        if not share and usual >= _MOSTLY and not is_allowed:
            remedy = "If the keys are all new, name their column with --allow-unseen."
            raise InputError(f"{_no_match(table, number, joined)} {remedy}")
        _note_share(_name(table, number), share, usual, joined.rows)


def note_stale_tables(match: Match) -> None:
    for table in (table for table in match.tables if match.joined.late.get(table.plan.name)):
        late = match.joined.late[table.plan.name]
        note_stale(table.plan, int(table.times[-1]), late, match.joined.rows)


def note_stale(table: TablePlan, newest: int, late: int, rows: int) -> None:
    """`late` of the `rows` come long after the `newest` event, as after a failed export."""
    if late >= max(_HANDFUL, _MANY_LATE * rows):
        notify(
            f"{table.key} ends at {spelled_time(newest)}, long before {late:,} of the {rows:,} "
            "rows, to which all keys seem idle since. Check that it is up to date."
        )


def note_few_matches(plan: JoinPlan, found: Sequence[Found], rows: int) -> None:
    """For rows in memory. `found` has an entry for each of the plan's groupings."""
    names = (_name_of(table, grouping) for table in plan.tables for grouping in table.groupings)
    for name, features in zip(names, found, strict=True) if rows >= _HANDFUL else ():
        _note_share(name, features.matched / rows, plan.matched.get(name, 0), rows)


def _note_share(name: str, share: float, usual: float, rows: int) -> None:
    if share < usual - _FAR - _STANDARD_ERRORS * math.sqrt(usual * (1 - usual) / rows):
        notify(f"{name} matches {share:.0%} of the rows, against {usual:.0%} in training.")


def _no_match(table: PartitionedTable, number: int, joined: Joined) -> str:
    plan, partitions = table.plan, table.partitions[number]
    in_rows, in_table = map(
        listing, (partitions.grouping.row_columns, partitions.grouping.key_columns)
    )
    if not (blocks := [block for bucket in partitions.buckets for block in bucket]):
        needed = f"{in_table} and {quote(plan.table.time)}" if plan.table.time else in_table
        kept = " that `where` keeps" if plan.table.where else ""
        return f"{plan.key}: {plan.table.path} has no row{kept} with a value in {needed}. Check it."
    if (example := joined.example_keys.get((plan.name, number))) is None:
        return f"{plan.key}: none of the {joined.rows:,} rows has a value in {in_rows}. Check `by`."
    ours, theirs = (
        quote(spelled_key(key, plan, partitions.grouping))
        for key in (example, read_block(blocks[0])[KEY][0].as_py())
    )
    rows = f"{plan.key}: none of the {joined.rows:,} rows"
    keys = f"They have {ours} in {in_rows}, and it has {theirs} in {in_table}."
    if plan.table.time:
        return (
            f"{rows} has an event in {plan.table.path} before its moment. {keys} Its first event "
            f"is of {spelled_time(table.times[0])}, and one at the very moment does not count. "
            "Check that `input.time` is when a row is predicted, and how the keys are spelled."
        )
    return (
        f"{rows} matches {plan.table.path}. {keys} Check `by`, or `derive` a key that is spelled "
        "alike."
    )
