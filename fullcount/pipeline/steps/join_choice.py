"""Chooses among the features that were proposed for the tables, on a sample of training rows."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING

from fullcount.data.feature_types import BYTES, feature_type
from fullcount.data.readers.schemas import concatenate
from fullcount.data.related.join import Rows, join_rows
from fullcount.data.related.keys import KeyedBatch
from fullcount.data.related.partitioning import PartitionedTable
from fullcount.data.related.plan import LAST, SINCE_LAST, JoinPlan, TablePlan
from fullcount.data.related.planning import Sample
from fullcount.engine import Parallelism, Unit
from fullcount.engine.kernels.columns import take
from fullcount.features.columns import Column
from fullcount.features.target_encodings import LabelCoding
from fullcount.pipeline.settings import JoinSettings

if TYPE_CHECKING:
    from fullcount.model.training.screening import Gains

# The most features that are chosen of all tables together, and the rows that each one takes.
_MOST_CHOSEN, _FEWEST_CHOSEN, _ROWS_A_FEATURE = 80, 8, 25
# So many can be judged on enough rows. More are first narrowed down on fewer rows.
_SHORTLIST = 200
_SCREENED_CELLS, _FEWEST_SCREENED_ROWS = 2**23, 2000


@dataclass(frozen=True)
class FeatureChooser:
    settings: JoinSettings
    plan: JoinPlan
    tables: Sequence[PartitionedTable]
    sample: Sample
    parallelism: Parallelism
    work_dir: Path

    def chosen(self) -> list[str]:
        """All that the user asked for, and the best of the others."""
        names, settings = list(self.plan.feature_formats), self.settings
        named = {n for pattern in settings.keep for n in _matching(pattern, names)[:_SHORTLIST]}
        ignored = {pattern: _matching(pattern, names) for pattern in settings.ignore}
        usable = set(names).difference(*ignored.values())
        screened = [table.only(usable) for table in self.plan.tables if _is_screened(table)]
        proposed = [feature.name for table in screened for feature in table.features]
        chosen = {*self._best(proposed, screened), *named, *usable.difference(proposed)}
        chosen |= usable & self.plan.recency_and_frequency
        # A setting must match a column, and a grouping's keys are checked by joining one.
        groupings = (g for table in self.plan.tables for g in table.groupings)
        for group in *ignored.values(), *([f.name for f in g.features] for g in groupings):
            chosen.update(group[:1] if chosen.isdisjoint(group) else ())
        return [name for name in names if name in chosen]

    def _best(self, names: Sequence[str], tables: Sequence[TablePlan]) -> list[str]:
        if not names:
            return []
        most = int(min(_MOST_CHOSEN, max(_FEWEST_CHOSEN, self.sample.total / _ROWS_A_FEATURE)))
        varied, gains = self._measured(names, "all")
        if gains and len(names) > _SHORTLIST:
            # On few rows the latest values lose to averages, and on many they seldom do.
            latest = {
                f.name for t in tables for f in t.features if f.aggregate in (LAST, SINCE_LAST)
            }
            ranked = sorted(varied, key=gains.learned.__getitem__, reverse=True)
            favoured = [name for name in ranked if name in latest][: _SHORTLIST // 4]
            shortlist = {*list(dict.fromkeys([*favoured, *ranked]))[:_SHORTLIST]}
            varied, gains = self._measured([name for name in names if name in shortlist], "best")
        if gains is None:
            return list(_in_turn(tables, varied))[:most]
        ranked = sorted(varied, key=gains.held_out.__getitem__, reverse=True)
        return [name for name in ranked if gains.held_out[name] > 0][:most]

    def _measured(self, names: Sequence[str], stage: str) -> tuple[Collection[str], "Gains | None"]:
        """Those that vary, and their gains if the labels can tell them."""
        from fullcount.model.training.screening import gains_of, varied  # It loads XGBoost.

        plan, rows, coding = self.plan, self.sample.rows, self._coding
        rows = take(rows, coding(rows)[1].nonzero()[0]) if coding else rows
        rows = rows.slice(0, max(_FEWEST_SCREENED_ROWS, _SCREENED_CELLS // len(names)))
        unit = Unit("sample", "the sample", rows.nbytes, len(rows))
        asked = Rows([unit], lambda _: [rows], plan.formats, plan.time)
        joined = join_rows(asked, self.tables, names, self.parallelism, self.work_dir / stage)
        features = varied(concatenate([c.features(joined.schema) for c in joined.chunks[unit.key]]))
        if coding is None:
            return features, None
        times = KeyedBatch(rows, plan.formats).times(str(plan.time), on_clock=False)
        return features, gains_of(features, coding(rows)[0], times, self.parallelism.worker_count)

    @cached_property
    def _coding(self) -> LabelCoding | None:
        """None if the rows lack the label, as where a preprocessing_fn makes it."""
        label, rows = self.settings.label, self.sample.rows
        if label is None or label not in rows.schema.names:
            return None
        kind = (feature_type(rows[label].type) or BYTES).name
        return LabelCoding.of(Column(label, kind, self.sample.formats[label]), None, rows)


def _is_screened(plan: TablePlan) -> bool:
    """A table with given windows keeps all of its features, unless its columns make too many."""
    table, is_large = plan.table, len(plan.features) > _SHORTLIST
    return bool(table.time) and (table.windows is None or (table.columns is None and is_large))


def _matching(pattern: str, names: Sequence[str]) -> list[str]:
    return [name for name in names if name == pattern or fnmatchcase(name, pattern)]


def _in_turn(tables: Sequence[TablePlan], names: Collection[str]) -> Iterator[str]:
    """Without labels to go by, each grouping gives its next feature in turn."""
    groupings = (grouping.only(names).features for table in tables for grouping in table.groupings)
    return (feature.name for turn in zip_longest(*groupings) for feature in turn if feature)
