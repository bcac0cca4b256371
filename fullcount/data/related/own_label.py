"""Refuses a table that holds the rows themselves, if a row would see its own label in it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from fullcount.data.column_formats import ColumnFormats
from fullcount.data.derived_columns import Derivation
from fullcount.data.ingest.prescan import InputSql
from fullcount.data.ingest.time_split import NO_TIME
from fullcount.data.related.keys import key_kind
from fullcount.data.related.plan import TablePlan
from fullcount.data.related.planning import Sample, places_in, usable_columns
from fullcount.engine.kernels.columns import count_true
from fullcount.errors import InputError, listing, quote

# Enough to tell one row from another.
_COMPARED_COLUMNS = 32
# Another table with the same columns agrees on an uncommon label only now and then.
_FEWEST_COPIED_ROWS, _LEAST_AGREEMENT = 5, 0.9
# In a lookup, a list price may often be the price paid, but not this often.
_NEARLY_ALL = 0.99


@dataclass(frozen=True)
class OwnLabelCheck:
    """The input's `label`, the `time` of its moments, and a way to `sample` its columns."""

    label: str
    time: str
    formats: ColumnFormats
    derivation: Derivation
    sample: Callable[[Sequence[str]], Sample]

    def __call__(self, plan: TablePlan, table: Sample, sql: InputSql, is_the_input: bool) -> None:
        """A table in other files than the input's may still be a copy, or hold part of it."""
        derivation = Derivation.from_stored(plan.derivation, plan.key)
        if not (seen := self._seen_labels(plan, derivation, sql)):
            return
        if plan.table.time:
            self._check_events(plan, table, derivation, seen, is_the_input)
        elif self._repeats_the_label(plan, table, derivation.behind(seen)):
            raise InputError(
                f"{plan.key}: each row would see its own {listing(seen)} in {plan.table.path}. "
                "Name the other columns in `columns`, or give the table a `time` and a key that "
                "recurs, so that rows see only earlier ones."
            )

    def _check_events(
        self,
        plan: TablePlan,
        table: Sample,
        derivation: Derivation,
        seen: Sequence[str],
        is_the_input: bool,
    ) -> None:
        known_at = table.keyed.known_at(plan)
        if is_the_input and self.time in table.formats:
            moments = table.keyed.moments(self.time, plan)
        else:
            events, moments = self._copied_rows(plan, table, derivation)
            known_at = known_at[events]
        if early := int(((known_at < moments) & (known_at != NO_TIME)).sum()):
            raise InputError(
                f"{plan.key}.time: {early:,} of {len(moments):,} sampled rows would see their own "
                f"{listing(seen)}, since {quote(str(plan.table.time))} is before their "
                f"{quote(self.time)}. Name the time at which the outcome became known, or add a "
                "`delay`."
            )

    def _repeats_the_label(self, plan: TablePlan, table: Sample, used: Sequence[str]) -> bool:
        """Whether a lookup has a row for each of the input's, with all that makes its label."""
        labels = [self.label] if self.label in used else self.derivation.sources([self.label])
        if not {*labels} <= {*used} & {*self._shared_columns(plan)}:
            return False
        (grouping,) = plan.groupings
        rows = self.sample([*dict.fromkeys([*grouping.row_columns, *labels, self.label])])
        places = places_in(table, grouping, rows.keyed)
        if len(np.unique(found := places[places >= 0])) < _NEARLY_ALL * len(found):
            return False
        (compared,) = ((places >= 0) & _is_uncommon(rows, self.label)).nonzero()
        ours = rows.keyed.joined_values(labels).take(compared)
        theirs = table.keyed.joined_values(labels).take(places[compared])
        agreeing = count_true(pc.equal(ours, theirs))
        return agreeing >= max(_FEWEST_COPIED_ROWS, _NEARLY_ALL * len(compared))

    def _shared_columns(self, plan: TablePlan) -> list[str]:
        return [
            name
            for name in usable_columns(plan)
            if name in self.formats
            and name not in plan.lists
            and key_kind(self.formats[name]) == key_kind(plan.formats[name])
        ]

    def _seen_labels(self, plan: TablePlan, derivation: Derivation, sql: InputSql) -> list[str]:
        """The columns in use that are the label, part of it, or made from all its parts."""
        parts, sources = self.derivation.behind([self.label]), self.derivation.sources([self.label])
        columns = {feature.column for feature in plan.features if feature.column}
        columns.update(sql.where.columns if sql.where else ())  # Then even a count of events tells.
        return sorted(
            name
            for name in columns
            if name in parts
            or (name != plan.table.time and sources and {*sources} <= {*derivation.behind([name])})
        )

    def _copied_rows(
        self, plan: TablePlan, table: Sample, derivation: Derivation
    ) -> tuple[np.ndarray, np.ndarray]:
        """The places in `table` of events that are also rows of the input, and their moments."""
        shared = self._shared_columns(plan)
        labels = [name for name in self.derivation.behind([self.label]) if name in shared]
        times, none = derivation.sources([str(plan.table.time)]), np.zeros(0, np.int64)
        if not (labels and times and {*times} <= {*shared}):
            return none, none
        others = [*dict.fromkeys([*times, *(name for name in shared if name not in labels)])]
        others = others[: max(len(times), _COMPARED_COLUMNS)]
        rows = self.sample([*dict.fromkeys([*others, *labels, self.label, self.time])])
        events = _places(rows, table, [*others, *labels])
        is_alike = (_places(rows, table, others) >= 0) & _is_uncommon(rows, self.label)
        agreeing = int((events[is_alike] >= 0).sum())
        if agreeing < max(_FEWEST_COPIED_ROWS, _LEAST_AGREEMENT * is_alike.sum()):
            return none, none
        return events[events >= 0], rows.keyed.moments(self.time, plan)[events >= 0]


def _places(rows: Sample, table: Sample, names: Sequence[str]) -> np.ndarray:
    """For each row, an event with the same values in these columns, or -1."""
    wanted, offered = (sample.keyed.joined_values(names) for sample in (rows, table))
    return pc.index_in(wanted, offered).fill_null(-1).to_numpy()


def _is_uncommon(rows: Sample, name: str) -> np.ndarray:
    """Whether a row's value is another than the column's commonest."""
    codes = rows.keyed.joined_values([name]).dictionary_encode().indices.to_numpy()
    return codes != np.bincount(codes, minlength=1).argmax()
