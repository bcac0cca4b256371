"""Joins the related tables to the files that `predict` scores, in bounded memory."""

import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa

from fullcount.data.column_formats import ColumnFormats
from fullcount.data.ingest.settings import parse_period
from fullcount.data.odd_cells import converted_or_missing
from fullcount.data.readers.dataset import Dataset, InputUnit
from fullcount.data.related.join import Joined, Rows, join_as_now
from fullcount.data.related.matching import compare_with_training
from fullcount.data.related.plan import JoinPlan
from fullcount.data.related.settings import MOMENT
from fullcount.engine import Parallelism
from fullcount.errors import InputError, quote
from fullcount.model.joining import RowKeys, with_moments
from fullcount.model.predictor import Predictor
from fullcount.storage.listing import would_list
from fullcount.storage.paths import Location


class BatchJoin:
    """For the features that the model uses, and those to `keep`. It does nothing without tables.

    Attributes:
        features, history: The names of all the tables' features, and of those from events.
        formats: Of the input's columns that the join reads.
        further_keys: Those of them that the model itself does not need.
        add_moments: Gives rows their outcome's moment, if features are made from it too.
    """

    def __init__(
        self,
        predictor: Predictor,
        keep: Sequence[str],
        at: str | None,
        has_input: bool,
        to: Location,
    ) -> None:
        joiner = predictor.joiner
        self._whole = whole = joiner.whole if joiner else JoinPlan((), None, {})
        if not whole.outcome and (at is not None or not has_input):
            fault = "--at is for" if at is not None else "Give INPUT. It can be left out only for"
            raise InputError(f"{fault} a model that was trained with `outcome`, and this was not.")
        self._at, self._is_at_given = _moment(at), at is not None
        for name, path in whole.paths.items():
            if would_list(path, to):
                raise InputError(
                    f"{to} would be read as part of table {quote(name)}. Write it elsewhere."
                )
        self.features, self.history = whole.feature_formats.keys(), whole.history
        self._plan = whole.only([*(joiner.plan.feature_formats if joiner else ()), *keep])
        self._keys = RowKeys(self._plan)
        self.formats = self._keys.formats
        self.further_keys = [n for n in self.formats if n not in predictor.inputs and n != MOMENT]
        self.add_moments = None
        if joiner and (moment_format := joiner.moment_format):
            self.add_moments = partial(with_moments, moment_format=moment_format, at=self._at)

    def entities(self, parallelism: Parallelism, work_dir: Path) -> tuple[Sequence[str], list[str]]:
        """Files with a row for each entity of the outcome, and the columns that name it."""
        from fullcount.data.related.outcome import rows_at  # It loads DuckDB.

        outcome, self._is_at_given = self._whole.outcome, False
        assert outcome is not None
        table = self._whole.table(outcome.table)
        rows = rows_at(table, outcome, self._at, parallelism, work_dir / "entities")
        return rows.files, [name for name, _ in outcome.keys(table.table)]

    def run(
        self,
        dataset: Dataset,
        formats: ColumnFormats,
        allow_unseen: Collection[str],
        parallelism: Parallelism,
        work_dir: Path,
    ) -> Joined | None:
        if not self._plan.tables:
            return None
        if self._is_at_given and dataset.schema is not None and MOMENT in dataset.schema.names:
            raise InputError(f"--at: the input has its own {MOMENT!r}. Leave out one of them.")
        keys = {name: formats[name] for name in self.formats}
        read = partial(_read_keys, replace(dataset, schema=None), keys, self._keys, self._at)
        rows = Rows(dataset.units, read, self._plan.formats, self._plan.time)
        matches = join_as_now(self._plan, rows, parallelism, work_dir / "join")
        compare_with_training(matches, self._plan, allow_unseen)
        return matches[0].joined


def _moment(at: str | None) -> int:
    if at is None:
        return time.time_ns() // 1000
    if not isinstance(moment := parse_period(str(at)), int):
        raise InputError(
            f"--at cannot be {quote(at)}. Give a time such as 2024-06-01 or 2024-06-01T12:00Z."
        )
    return moment


def _read_keys(
    dataset: Dataset, formats: ColumnFormats, keys: RowKeys, at: int, unit: InputUnit
) -> Iterator[pa.RecordBatch]:
    """Scoring reports the odd cells, when it reads the rows again."""
    for batch in dataset.read(unit, list(formats) or None):
        yield keys(converted_or_missing(batch, formats)[0], at)
